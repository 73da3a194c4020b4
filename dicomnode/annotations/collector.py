"""Collects the marks and diagnostics of one annotation, and counts work towards the limits."""

from collections import defaultdict
from collections.abc import Sequence

from pydicom import Dataset

from dicomnode.annotations.limits import check_limit
from dicomnode.annotations.model import Mark, OrganMask
from dicomnode.dicom.values import get_items, get_value
from dicomnode.imaging.model import Diagnostic
from retrieval.errors import InputError

_MAX_LISTED_NUMBERS = 8


def require_items(dataset: Dataset, keyword: str) -> Sequence[Dataset]:
    """Return the items of a sequence. Raises InputError if it is present but malformed."""
    items = get_items(dataset, keyword)
    if keyword in dataset and not items and get_value(dataset, keyword) != []:
        raise InputError(f"its {keyword} is damaged")
    return items


class MarkCollector:
    """The marks of one object, and why its other parts (groups, segments, ROIs) gave none.

    Diagnostics identify a part by its number, since its name is free text and may be the patient's.
    """

    def __init__(self, uid: str, part_name: str) -> None:
        self.marks: list[Mark] = []
        self.organs: list[OrganMask] = []
        self._uid, self._part_name = uid, part_name
        self._counts: dict[str, int] = defaultdict(int)
        self._skipped: dict[tuple[str, bool], dict[int, None]] = defaultdict(dict)
        self._messages: dict[Diagnostic, None] = {}

    def count_work(self, limit_name: str, count: int = 1) -> None:
        """Count towards one of the `LIMITS`, before doing the work."""
        self._counts[limit_name] += count
        check_limit(limit_name, self._counts[limit_name])

    def add_mark(self, mark: Mark) -> None:
        self.count_work("marks")
        self.count_work("points", len(mark.target.image_frames))
        self.marks.append(mark)

    def skip_part(self, number: int, reason: str, *, problem: bool = False) -> None:
        self._skipped[reason, problem][number] = None

    def add_note(self, text: str) -> None:
        self._messages[Diagnostic(self._uid, text)] = None

    def list_notes(self) -> tuple[Diagnostic, ...]:
        """Return one diagnostic per reason."""
        notes = []
        for (reason, problem), numbers in self._skipped.items():
            listed = ", ".join(map(str, list(numbers)[:_MAX_LISTED_NUMBERS]))
            if len(numbers) > _MAX_LISTED_NUMBERS:
                listed += f" and {len(numbers) - _MAX_LISTED_NUMBERS} more"
            parts = f"{self._part_name}{'s' * (len(numbers) > 1)} {listed}"
            verb = "could not use" if problem else "passed over"
            notes.append(Diagnostic(self._uid, f"{verb} {parts}: {reason}", problem))
        return (*notes, *self._messages)

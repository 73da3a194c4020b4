"""Marks that are not DICOM objects: reviews, report evidence, imported calipers and collections.

They are primary data. The study job reads them, and none of them triggers a rule.
"""

import uuid
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.annotations.model import Mark, MarkShape, MarkTarget
from dicomnode.models import LesionSource
from dicomnode.storage import job_queue
from dicomnode.storage.tables import Table, Txn
from retrieval.geometry import Box, Point

type MarkEffect = Literal["confirm", "propose", "reject", "overrule"]
"""What a stored mark does at its location.

confirm: there is a confirmed lesion. It merges with any lesion or detection that is there.
propose: the same, but the lesion is unconfirmed unless another mark confirms it.
reject: there is no lesion, unless a reader, model or collection has marked one.
overrule: a mark there is a lesion, although it spans a normal structure or lies in air.
"""


class StoredMark(Struct, frozen=True):
    """`mark` has the figure, and any finding, site and Tracking UIDs."""

    mark: Mark
    source: LesionSource
    effect: MarkEffect = "confirm"
    origin: str = ""  # the feature that owns it, such as "review"; never patient data
    actor: str = ""
    collection: str = ""
    labelled_by: str = ""  # whose finding a collection's mark carries
    phase: int | None = None  # with it, the shapes are in patient mm on that stack of the series
    box: Box | None = None  # the lesion's extent, if the figure gives no outline

    @property
    def points_mm(self) -> tuple[Point, ...]:
        """The points of a mark that has a `phase`."""
        return tuple((x, y, z) for shape in self.mark.shapes for x, y, z in shape.points)

    @property
    def uid(self) -> str:
        """Resolves to its lesion in a query. Equal marks of one origin have one UID."""
        figure = [(shape.image_uid, shape.frame, *shape.points) for shape in self.mark.shapes]
        target = self.mark.target
        text = repr((target.study_uid, target.series_uid, self.phase, figure, self.origin))
        return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, text).int}"


# By study.
STORED_MARKS = Table("stored-marks", tuple[StoredMark, ...], rebuild="recover", erase="sweep")


def create_stored_mark(
    study_uid: str,
    series_uid: str,
    phase: int,
    points_mm: Sequence[Point],
    source: LesionSource,
    effect: MarkEffect = "confirm",
    origin: str = "",
) -> StoredMark:
    """Return the mark of one point, one line or one planar outline on a CT stack."""
    points = tuple(tuple(map(float, point)) for point in points_mm)
    shape = MarkShape(
        "point" if len(points) == 1 else "line" if len(points) == 2 else "area", points
    )
    mark = Mark(MarkTarget(study_uid, series_uid, modality="CT"), shapes=(shape,))
    return StoredMark(mark, source, effect, origin, phase=phase)


def list_stored_marks(txn: Txn, study_uid: str) -> tuple[StoredMark, ...]:
    return STORED_MARKS.get(txn, study_uid) or ()


def add_stored_marks(txn: Txn, study_uid: str, marks: Iterable[StoredMark]) -> None:
    """Add `marks` to a study. Each replaces any mark with its UID."""
    _put_marks(txn, study_uid, (*list_stored_marks(txn, study_uid), *marks))


def remove_stored_marks(txn: Txn, study_uid: str, uids: Iterable[str]) -> None:
    removed_uids, marks = set(uids), list_stored_marks(txn, study_uid)
    _put_marks(txn, study_uid, (mark for mark in marks if mark.uid not in removed_uids))


def set_stored_marks(txn: Txn, study_uid: str, origin: str, marks: Iterable[StoredMark]) -> None:
    """Replace all of a study's marks of `origin` by `marks`, which get that origin."""
    others = (mark for mark in list_stored_marks(txn, study_uid) if mark.origin != origin)
    _put_marks(txn, study_uid, (*others, *(replace(mark, origin=origin) for mark in marks)))


def _put_marks(txn: Txn, study_uid: str, marks: Iterable[StoredMark]) -> None:
    """Store `marks` in UID order and, if that is a change, enqueue the study's job."""
    marks_by_uid = {mark.uid: mark for mark in marks}
    ordered = tuple(marks_by_uid[uid] for uid in sorted(marks_by_uid))
    if ordered != list_stored_marks(txn, study_uid):
        STORED_MARKS.put_or_delete(txn, study_uid, ordered)
        job_queue.enqueue_job(txn, "study", study_uid, triggers_rules=False)

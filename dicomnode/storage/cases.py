"""The results of indexing each study: its stacks, annotations and searchable cases."""

import uuid

from msgspec import Struct

from dicomnode.annotations.model import Annotation, MarkSource, PendingMark
from dicomnode.imaging.model import Diagnostic, SeriesAssembly, Stack
from dicomnode.models import Case
from dicomnode.storage.catalogue import SERIES_BY_STUDY
from dicomnode.storage.lesion_analyses import LesionSeed
from dicomnode.storage.tables import SecondaryIndex, Table, Txn
from dicomnode.util.errors import NotFoundError
from retrieval.geometry import Box

LESION_GROUP_PREFIX = "lesion:"  # followed by the site, which may be empty
FOCUS_GROUP = "focus"


type CaseKey = tuple[str, int, str]
"""A case's series, phase and content digest."""


class IndexedCase(Struct, frozen=True, array_like=True):
    """A case, with its ID in the search indexes."""

    case: Case
    content_digest: str  # changes when, and only when, its box or its voxels do
    mark_uids: tuple[str, ...] = ()  # SOP Instance UIDs of its annotations, and Tracking UIDs
    finding: str = ""
    finding_is_coded: bool = False
    site_is_named: bool = False  # by a mark, rather than inferred from the voxels
    id: int = -1
    thorax_half: Box | None = None  # of a PET-CT: the half that HSM partitions
    finding_source: MarkSource = "reader"  # of the mark that gave `finding`
    has_focus: bool = False  # of a PET-CT slice: a focus intersects it
    seed: LesionSeed | None = None  # of a lesion that no DICOM object marks

    @property
    def is_confirmed(self) -> bool:
        return self.case.kind != "lesion" or self.case.confirmed

    @property
    def key(self) -> CaseKey:
        """Equal for a case that was described again and has not changed."""
        return self.case.series_uid, self.case.phase, self.content_digest

    @property
    def group(self) -> str:
        """Equal for lesions of one site, and for PET-CT slices with a focus; otherwise empty."""
        if self.case.kind == "lesion":
            return LESION_GROUP_PREFIX + self.case.site
        return FOCUS_GROUP if self.has_focus else ""


class StudyCaseIds(Struct, frozen=True, array_like=True):
    """The IDs of a study's indexed cases."""

    lesions: tuple[int, ...] = ()  # confirmed: those of DICOM marks first, each part largest first
    petct: tuple[int, ...] = ()  # the whole study, then its slices
    petct_digest: str = ""  # a fingerprint of the files and methods that gave them
    petct_diagnostics: tuple[Diagnostic, ...] = ()
    has_focus: bool = False
    detections: tuple[int, ...] = ()  # the unconfirmed lesions, largest first
    analysis_version: int = 0  # that outlined the lesions

    @property
    def all_ids(self) -> tuple[int, ...]:
        return *self.lesions, *self.detections, *self.petct


class AssembledSeries(Struct, frozen=True, array_like=True):
    input_digest: str  # a fingerprint of the series' files
    assembly: SeriesAssembly


INDEXED_CASES = Table("entries", IndexedCase, rebuild="clear", erase="custom")
STUDY_CASE_IDS = Table("descriptions", StudyCaseIds, rebuild="clear", erase="custom")  # by study
ASSEMBLED_SERIES = Table("assembled", AssembledSeries, rebuild="clear", erase="custom")  # by series
ANNOTATIONS = Table("annotations", Annotation, rebuild="clear", erase="custom")
# By study.
WAITING_MARKS = Table("waiting", tuple[PendingMark, ...], rebuild="clear", erase="sweep")
# The error message, by file name.
UNDECODABLE_FILES = Table("undecodable", str, rebuild="clear", erase="sweep")
# "lesions", "detections", "petct_studies", "bytes" on disk, and counters.
TOTALS = Table("totals", int, rebuild="recover", erase="keep")
CASES_BY_MARK_UID = SecondaryIndex("name-entries", rebuild="clear", erase="custom")
# By the marks' finding, in lower case.
CASES_BY_FINDING = SecondaryIndex("finding-entries", rebuild="clear", erase="custom")
# The unconfirmed lesions, by descending score.
DETECTIONS_BY_SCORE = SecondaryIndex("score-detections", rebuild="clear", erase="custom")


def get_indexed_case(txn: Txn, case_id: int) -> IndexedCase:
    return INDEXED_CASES.require(txn, str(case_id))


def list_cases_by_mark(txn: Txn, uid: str) -> list[IndexedCase]:
    """Return the lesions of the annotation, Tracking UID or lesion `uid`."""
    return [get_indexed_case(txn, int(key)) for key in CASES_BY_MARK_UID.list_members(txn, uid)]


def get_study_case_ids(txn: Txn, study_uid: str) -> StudyCaseIds:
    return STUDY_CASE_IDS.get(txn, study_uid) or StudyCaseIds()


def list_study_lesions(txn: Txn, study_uid: str) -> list[IndexedCase]:
    """Return a study's confirmed lesions, in the order of `StudyCaseIds.lesions`."""
    case_ids = get_study_case_ids(txn, study_uid).lesions
    return [get_indexed_case(txn, case_id) for case_id in case_ids]


def list_study_detections(txn: Txn, study_uid: str) -> list[IndexedCase]:
    """Return a study's unconfirmed lesions, largest first."""
    case_ids = get_study_case_ids(txn, study_uid).detections
    return [get_indexed_case(txn, case_id) for case_id in case_ids]


def put_study_case_ids(txn: Txn, study_uid: str, ids: StudyCaseIds) -> None:
    """Store `ids`, and update the totals."""
    old_counts = count_cases(get_study_case_ids(txn, study_uid))
    STUDY_CASE_IDS.put(txn, study_uid, ids)
    for name, count in count_cases(ids).items():
        add_to_total(txn, name, count - old_counts[name])


def count_cases(ids: StudyCaseIds) -> dict[str, int]:
    """Return what one study adds to `TOTALS`."""
    counts = {"lesions": len(ids.lesions), "detections": len(ids.detections)}
    return counts | {"petct_studies": int(bool(ids.petct))}


def count_lesions(txn: Txn, study_uid: str = "") -> int:
    """Count the lesions of one study or of all, the unconfirmed ones too."""
    if not study_uid:
        return sum(TOTALS.get(txn, name) or 0 for name in ("lesions", "detections"))
    ids = get_study_case_ids(txn, study_uid)
    return len(ids.lesions + ids.detections)


def compute_lesion_uid(lesion: IndexedCase) -> str:
    """Return a UID that is stable, across rebuilds too, while the lesion's box and voxels are."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, repr(lesion.key)).int}"


def list_series_stacks(txn: Txn, series_uid: str) -> tuple[Stack, ...]:
    assembled = ASSEMBLED_SERIES.get(txn, series_uid)
    return assembled.assembly.stacks if assembled else ()


def get_stack(txn: Txn, series_uid: str, phase: int) -> Stack:
    stack = next((s for s in list_series_stacks(txn, series_uid) if s.phase == phase), None)
    if stack is None:
        raise NotFoundError(f"unknown series or phase: {series_uid} is not, or no longer, indexed")
    return stack


def list_study_stacks(txn: Txn, study_uid: str) -> list[Stack]:
    series_uids = SERIES_BY_STUDY.list_members(txn, study_uid)
    return [stack for uid in series_uids for stack in list_series_stacks(txn, uid)]


def set_undecodable(txn: Txn, file: str, error_message: str) -> None:
    """Keep workers from decoding `file` or, with an empty `error_message`, allow it again."""
    UNDECODABLE_FILES.put_or_delete(txn, file, error_message)


def get_adoption_count(txn: Txn) -> int:
    """Count the times that `reindex` has moved the node to other models or methods."""
    return TOTALS.get(txn, "adoptions") or 0


def get_id_count(txn: Txn) -> int:
    """Return a number above every case ID."""
    return (TOTALS.get(txn, "id") or 0) + 1


def add_to_total(txn: Txn, name: str, change: int) -> int:
    total = (TOTALS.get(txn, name) or 0) + change
    TOTALS.put(txn, name, total)
    return total

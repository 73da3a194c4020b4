"""Labels and feedback that users have entered: diagnoses, and whether hits were alike.

No received file contains these, so a rebuild keeps them. They identify a lesion by its location,
which survives new IDs, corrected reports and new Tracking UIDs.
"""

from math import dist

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.models import Case
from dicomnode.storage.cases import IndexedCase, list_study_detections, list_study_lesions
from dicomnode.storage.stale_cases import mark_study_stale
from dicomnode.storage.tables import SecondaryIndex, Table, Txn
from retrieval.geometry import Box

_SAME_LESION_IOU = 0.1  # a line that was grown and an outline of one lesion overlap far more


class CaseLocator(Struct, frozen=True, array_like=True):
    """Locates a lesion or, without a `box`, a whole study."""

    study_uid: str
    series_uid: str = ""
    box: Box | None = None

    @classmethod
    def from_case(cls, case: Case) -> CaseLocator:
        return cls(case.study_uid, case.series_uid, case.box) if case.box else cls(case.study_uid)

    def compute_overlap(self, other: CaseLocator) -> float:
        """Return a score from 0 (different cases) to 1 (identical)."""
        if self == other:
            return 1.0
        if self.series_uid != other.series_uid or self.box is None or other.box is None:
            return 0.0
        iou = self.box.iou(other.box)
        return iou if iou >= _SAME_LESION_IOU else 0.0


class StoredDiagnosis(Struct, frozen=True, array_like=True):
    locator: CaseLocator
    text: str


class StoredFeedback(Struct, frozen=True, array_like=True):
    """One user's rating of one hit for one query. Format 1 has only the first three fields."""

    query: CaseLocator
    hit: CaseLocator
    alike: bool
    user: str = ""  # "" if unknown: such a rating is shown to every user who has not overridden it
    query_phase: int = 0
    query_slice_uid: str = ""  # the CT image, if the query is one slice of a PET-CT
    hit_slice_uid: str = ""
    overridden_by: tuple[str, ...] = ()  # users; only where `user` is ""


# By study.
DIAGNOSES = Table("diagnoses", tuple[StoredDiagnosis, ...], rebuild="recover", erase="custom")
# By the text, in lower case.
STUDIES_BY_DIAGNOSIS = SecondaryIndex("diagnosis-studies", rebuild="recover", erase="custom")
# By the query's study.
FEEDBACK = Table("feedback", tuple[StoredFeedback, ...], rebuild="recover", erase="custom")


def find_lesion_at(txn: Txn, locator: CaseLocator) -> IndexedCase | None:
    """Return the lesion, confirmed or not, that overlaps `locator` most; None if none does."""
    uid = locator.study_uid
    lesions = list_study_lesions(txn, uid) + list_study_detections(txn, uid)
    overlaps = [locator.compute_overlap(CaseLocator.from_case(entry.case)) for entry in lesions]
    return lesions[overlaps.index(max(overlaps))] if any(overlaps) else None


def move_labels_to_successor(txn: Txn, former: IndexedCase) -> None:
    """Keep the labels and feedback of a lesion whose new box barely overlaps its former one."""
    old = CaseLocator.from_case(former.case)
    if old.box is None or find_lesion_at(txn, old):
        return
    successors = [
        CaseLocator.from_case(entry.case)
        for entry in list_study_lesions(txn, old.study_uid)
        if entry.case.series_uid == old.series_uid and set(entry.mark_uids) & set(former.mark_uids)
        if entry.case.box and entry.case.box.compute_intersection_mm3(old.box)
    ]
    centre = old.box.centre
    if not (
        new := min(
            successors, key=lambda s: dist(s.box.centre, centre) if s.box else 0, default=None
        )
    ):
        return
    for diagnosis in DIAGNOSES.get(txn, old.study_uid) or ():
        if diagnosis.locator.compute_overlap(old) and not find_lesion_at(txn, diagnosis.locator):
            set_diagnosis(txn, diagnosis.locator, "")
            set_diagnosis(txn, new, diagnosis.text)
    for rows in list(FEEDBACK.values(txn)):
        moved = tuple(
            replace(r, query=new if r.query == old else r.query, hit=new if r.hit == old else r.hit)
            for r in rows
        )
        if moved != rows:
            FEEDBACK.put(txn, rows[0].query.study_uid, moved)


def set_diagnosis(txn: Txn, locator: CaseLocator, text: str) -> None:
    """Set the diagnosis of the lesion or study at `locator`. An empty `text` removes it."""
    before = DIAGNOSES.get(txn, locator.study_uid) or ()
    after = tuple(row for row in before if row.locator != locator)
    after += (StoredDiagnosis(locator, text),) if text else ()
    for row in before:
        STUDIES_BY_DIAGNOSIS.remove(txn, row.text.casefold(), locator.study_uid)
    for row in after:
        STUDIES_BY_DIAGNOSIS.add(txn, row.text.casefold(), locator.study_uid)
    DIAGNOSES.put_or_delete(txn, locator.study_uid, after)
    mark_study_stale(txn, locator.study_uid)


def get_user_feedback(txn: Txn, user: str, query: Case, hit: Case) -> bool | None:
    """Return the rating by `user`, or else an unattributed one that they have not overridden."""
    key = _create_feedback(user, query, hit, True)
    rows = [row for row in FEEDBACK.get(txn, query.study_uid) or () if _is_same_pair(txn, row, key)]
    visible = (row for row in rows if row.user in (user, "") and user not in row.overridden_by)
    return next((row.alike for row in visible), None)


def set_user_feedback(txn: Txn, user: str, query: Case, hit: Case, alike: bool | None) -> None:
    """Record a user's rating, or withdraw it if `alike` is None. No other rating is removed."""
    new = _create_feedback(user, query, hit, bool(alike))
    rows = []
    for row in FEEDBACK.get(txn, query.study_uid) or ():
        if not _is_same_pair(txn, row, new) or row.user not in (user, ""):
            rows.append(row)
        elif not row.user:
            rows.append(replace(row, overridden_by=tuple(sorted({*row.overridden_by, user}))))
    FEEDBACK.put_or_delete(txn, query.study_uid, tuple(rows if alike is None else [*rows, new]))


def set_feedback(txn: Txn, query: CaseLocator, hit: CaseLocator, alike: bool | None) -> None:
    """Replace all ratings of a pair, of every user and slice, by an unattributed one or by none."""
    before = FEEDBACK.get(txn, query.study_uid) or ()
    after = tuple(row for row in before if (row.query, row.hit) != (query, hit))
    after += () if alike is None else (StoredFeedback(query, hit, alike),)
    FEEDBACK.put_or_delete(txn, query.study_uid, after)


def _create_feedback(user: str, query: Case, hit: Case, alike: bool) -> StoredFeedback:
    query_uid, hit_uid = (
        case.images[0].sop_instance_uid if case.kind == "slice" else "" for case in (query, hit)
    )
    locators = CaseLocator.from_case(query), CaseLocator.from_case(hit)
    return StoredFeedback(*locators, alike, user, query.phase, query_uid, hit_uid)


def _locates_case(txn: Txn, stored: CaseLocator, current: CaseLocator) -> bool:
    """A lesion's box changes with a corrected mark, and with a new outline or detector."""
    if stored == current or not stored.compute_overlap(current):
        return stored == current
    lesion = find_lesion_at(txn, stored)
    return lesion is not None and CaseLocator.from_case(lesion.case) == current


def _is_same_pair(txn: Txn, row: StoredFeedback, key: StoredFeedback) -> bool:
    """An unattributed row records no phase, and so matches any."""
    return (
        _locates_case(txn, row.hit, key.hit)
        and _locates_case(txn, row.query, key.query)
        and (row.query_slice_uid, row.hit_slice_uid) == (key.query_slice_uid, key.hit_slice_uid)
        and (not row.user or row.query_phase == key.query_phase)
    )

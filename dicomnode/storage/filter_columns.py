"""The attributes that filter a similarity search, as columns over all case IDs.

They are derived from the catalogue, and are updated in the commit that changes it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any
from unicodedata import normalize

from dicomnode.dicom.matching import list_comparable_texts, parse_date_time_number
from dicomnode.models import Case
from dicomnode.storage import cases
from dicomnode.storage.case_labels import get_label, get_lesion_diagnosis
from dicomnode.storage.cases import INDEXED_CASES, IndexedCase
from dicomnode.storage.catalogue import (
    PATIENT_KEYWORDS,
    STUDIES,
    STUDY_KEYWORDS,
    Study,
    compute_age_years,
)
from dicomnode.storage.columns import BLOCK_SIZE, Column, NumberColumn, TextColumn, encode_texts
from dicomnode.storage.outcomes import get_derived_outcome
from dicomnode.storage.stale_cases import STALE_STUDIES
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import TRACKS, get_track

UNKNOWN_SITE = "unknown"

DATE_TIME_COLUMNS = {k: NumberColumn(k) for k in ("PatientBirthDate", "StudyDate", "StudyTime")}
TEXT_COLUMNS = {
    keyword: TextColumn(keyword)
    for keyword in (*PATIENT_KEYWORDS, *STUDY_KEYWORDS, "ModalitiesInStudy")
    if keyword not in (*DATE_TIME_COLUMNS, "StudyInstanceUID")
}
AGE_YEARS = NumberColumn("age")
PATIENT = TextColumn("patient")  # by `format_patient`
FIRST_CASE_ID = NumberColumn("first-case")  # the lowest in its study, which it thus identifies

GROUP = TextColumn("group")  # `IndexedCase.group`
SITE = TextColumn("site")  # by `normalize_text`, or `UNKNOWN_SITE`
TRACER = TextColumn("tracer")
DENSITY = TextColumn("density")
SIZE_MM = NumberColumn("size")
LONG_AXIS_MM = NumberColumn("long-axis")
FOLDED_LABEL = TextColumn("folded-label")  # by `fold_characters`
NORMALIZED_LABEL = TextColumn("normalized-label")  # by `normalize_text`
# 1 where the outcome may be known. How a user's diagnosis is classed depends on the vocabulary.
MAY_HAVE_OUTCOME = NumberColumn("outcome")

_COLUMNS: tuple[Column[Any], ...] = (  # in the order of `_list_study_values`, `_list_case_values`
    *DATE_TIME_COLUMNS.values(),
    *TEXT_COLUMNS.values(),
    *(AGE_YEARS, PATIENT, FIRST_CASE_ID),
    *(GROUP, SITE, TRACER, DENSITY, SIZE_MM, LONG_AXIS_MM),
    *(FOLDED_LABEL, NORMALIZED_LABEL, MAY_HAVE_OUTCOME),
)
_EMPTY_ROW = tuple(b"" if isinstance(column, TextColumn) else None for column in _COLUMNS)

type _Value = bytes | float | None


def normalize_text(text: str) -> str:
    """Return `text` in NFC and case folded, with one space between words."""
    return " ".join(normalize("NFC", text).casefold().split())


def fold_characters(text: str) -> str:
    """Map the characters that `re.IGNORECASE` equates to one. The length does not change."""
    if text.isascii():
        return text.lower()
    return "".join(character.lower()[0].upper()[0].lower()[0] for character in text)


def format_patient(patient_id: str, issuer: str) -> str:
    """The result for an empty `issuer` is a prefix of those for the same ID, and of no other."""
    return f"{len(patient_id)} {patient_id}{issuer}"


def get_tracer(case: Case) -> str:
    """A tracer is left unnamed only where it may be FDG, as nearly every such scan is."""
    return "" if case.kind == "lesion" else case.tracer or "FDG"


def refresh_stale_cases(txn: Txn) -> None:
    """Update the columns of the cases in `STALE_STUDIES`. `Store.write` calls it to commit."""
    if not STALE_STUDIES.count(txn):
        return
    case_ids: set[int] = set()
    for study_uid, removed_ids in STALE_STUDIES.values(txn):
        case_ids.update(removed_ids, cases.get_study_case_ids(txn, study_uid).all_ids)
        for track in TRACKS.get(txn, study_uid) or ():  # its lesions share their diagnoses
            case_ids.update(track.case_ids)
    STALE_STUDIES.clear(txn)
    for column, block_number, values_by_slot in _iterate_block_values(txn, case_ids):
        column.update_block(txn, block_number, values_by_slot)


def list_block_faults(txn: Txn, block_number: int) -> list[str]:
    """Compare one block of every column with the catalogue."""
    case_ids = range(block_number * BLOCK_SIZE, (block_number + 1) * BLOCK_SIZE)
    faults = []
    for column, _, values_by_slot in _iterate_block_values(txn, case_ids):
        try:
            is_valid = column.compute_update(txn, block_number, values_by_slot) is None
        except ValueError, IndexError:
            is_valid = False
        if not is_valid:
            faults.append(f"table {column.name} is wrong for a case from {case_ids[0]} on")
    return faults


def _iterate_block_values(
    txn: Txn, case_ids: Iterable[int]
) -> Iterator[tuple[Column[Any], int, dict[int, _Value]]]:
    """Yield each column with a block's number and the current values of `case_ids`, by slot."""

    @lru_cache(BLOCK_SIZE)
    def get_entry(case_id: int) -> IndexedCase | None:
        return INDEXED_CASES.get(txn, str(case_id))

    @lru_cache(BLOCK_SIZE)
    def is_diagnosed(case_id: int) -> bool:
        return bool((entry := get_entry(case_id)) and get_lesion_diagnosis(txn, entry))

    for block_number, block_ids in groupby(sorted(case_ids), lambda i: i // BLOCK_SIZE):
        rows: dict[int, tuple[_Value, ...]] = {}
        entries_by_study = defaultdict(list)
        for case_id in block_ids:
            if entry := get_entry(case_id):
                entries_by_study[entry.case.study_uid].append(entry)
            else:
                rows[case_id % BLOCK_SIZE] = _EMPTY_ROW
        for study_uid, entries in entries_by_study.items():
            study = STUDIES.get(txn, study_uid) or Study(study_uid, {}, from_images=False)
            study_values = _list_study_values(txn, study)
            for entry in entries:
                case_values = _list_case_values(txn, entry, is_diagnosed)
                rows[entry.id % BLOCK_SIZE] = (*study_values, *case_values)
        for column, values in zip(_COLUMNS, zip(*rows.values(), strict=True), strict=True):
            yield column, block_number, dict(zip(rows, values, strict=True))


def _list_study_values(txn: Txn, study: Study) -> list[_Value]:
    get_attribute = study.attributes.get
    return [
        *(parse_date_time_number(k, get_attribute(k, "")) for k in DATE_TIME_COLUMNS),
        *(encode_texts(list_comparable_texts(k, get_attribute(k, ""))) for k in TEXT_COLUMNS),
        compute_age_years(study),
        encode_texts([format_patient(*study.patient)]),
        min(cases.get_study_case_ids(txn, study.uid).all_ids, default=None),
    ]


def _list_case_values(
    txn: Txn, entry: IndexedCase, is_diagnosed: Callable[[int], bool]
) -> list[_Value]:
    case, label = entry.case, get_label(txn, entry)
    lesion = case if case.kind == "lesion" else None
    return [
        *_encode_categories(entry.group, case.site, get_tracer(case), lesion and lesion.density),
        max(lesion.box.widths) if lesion else None,
        lesion.long_axis_mm if lesion else None,
        encode_texts([fold_characters(label.text)]) if label else b"",
        encode_texts([normalize_text(label.text)]) if label else b"",
        1 if _may_have_outcome(txn, entry, is_diagnosed) else None,
    ]


@lru_cache
def _encode_categories(group: str, site: str, tracer: str, density: str | None) -> list[bytes]:
    texts = group, normalize_text(site) or UNKNOWN_SITE, tracer, density
    return [encode_texts([text] if text else []) for text in texts]


def _may_have_outcome(txn: Txn, entry: IndexedCase, is_diagnosed: Callable[[int], bool]) -> bool:
    """True wherever `labels.outcomes.has_known_outcome` is."""
    derived = get_derived_outcome(txn, entry)
    if derived and (derived.outcome_class != "indeterminate" or not derived.is_coded):
        return True
    return any(map(is_diagnosed, get_track(txn, entry).case_ids))

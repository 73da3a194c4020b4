"""Exports a node's lesions, outcomes and descriptors under pseudonyms.

It writes no UID, ID, name, date, coordinate or report text. A pseudonym is a keyed hash, so it is
the same in every export of one node, and cannot be computed without its data directory.
"""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np

from dicomnode.labels.outcomes import get_card_outcome
from dicomnode.research.patients import assign_patient_groups
from dicomnode.storage import cases, search_indexes
from dicomnode.storage.cases import IndexedCase, StudyCaseIds, compute_lesion_uid
from dicomnode.storage.catalogue import STUDIES, Study, compute_age_years, get_study_date
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.patients import get_identity
from dicomnode.storage.screening import may_be_hit
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import TrackUidCache
from retrieval.errors import InputError
from retrieval.metrics import Descriptor
from retrieval.paths import exists, is_dir
from retrieval.progress import ProgressCallback, track_items
from retrieval.table import get_method_entry

TABLE_NAME = "lesions.csv"
_COLUMNS = (
    *("lesion", "patient", "study", "track", "day", "age", "sex", "source", "confirmed"),
    *("collection", "site", "side", "lobe", "long_axis_mm", "short_axis_mm", "volume_mm3"),
    *("mean_hu", "density", "margin", "suv_max", "outcome_term", "outcome_class", "outcome_basis"),
)
_MAX_AGE_YEARS = 90  # greater ages are rare enough to identify someone
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class _ExportedLesion:
    study_uid: str
    study_date: date | None
    cells: dict[str, object]
    descriptors: dict[str, Descriptor]  # by method


@dataclass(frozen=True)
class ExportResult:
    lesion_count: int
    file_names: list[str]
    study_uids: list[str]  # for the audit log


def export_lesions(
    store: Store, directory: Path, progress: ProgressCallback, *, unconfirmed: bool = False
) -> ExportResult:
    """Write the export to `directory`, which must be new or empty.

    A study that may not be a hit is omitted.
    """
    if exists(directory) and (not is_dir(directory) or any(directory.iterdir())):
        raise InputError(f"{directory} exists: give a new or empty directory")
    lesions = _read_lesions(store, progress, unconfirmed)
    lesions.sort(key=lambda lesion: str(lesion.cells["lesion"]))  # the stored order is by UID
    _add_patient_cells(store, lesions)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    methods = sorted({name for lesion in lesions for name in lesion.descriptors})
    names = [_write_descriptors(directory, method, lesions) for method in methods]
    with (directory / TABLE_NAME).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows({k: _format_cell(v) for k, v in item.cells.items()} for item in lesions)
    study_uids = sorted({lesion.study_uid for lesion in lesions})
    return ExportResult(len(lesions), [TABLE_NAME, *names], study_uids)


def _read_lesions(
    store: Store, progress: ProgressCallback, unconfirmed: bool
) -> list[_ExportedLesion]:
    exclusions, open_indexes = store.exclusions.load(), search_indexes.SearchIndexes(store)
    with store.read() as txn:
        generation = GENERATIONS.get(txn, "current")
    specs = [
        search_indexes.create_method_spec(store, generation.models, name)
        for name in (generation.indexes if generation else ())
        if generation and search_indexes.is_method_usable(store, generation, name)
        if get_method_entry(name).kind == "lesion"
    ]
    indexes = {spec.name: list(open_indexes.open_for(spec).values()) for spec in specs}
    track_uids = TrackUidCache()

    def read_lesion(txn: Txn, entry: IndexedCase, study: Study) -> _ExportedLesion:
        descriptors = {
            method: descriptor
            for method in indexes
            for index in indexes[method]
            if (descriptor := search_indexes.find_descriptor(index, entry.id, txn)) is not None
        }
        cells = _describe_lesion(store, txn, entry, study, track_uids.get_track_uid(txn, entry))
        return _ExportedLesion(study.uid, get_study_date(study), cells, descriptors)

    def read_study(txn: Txn, ids: StudyCaseIds) -> list[_ExportedLesion]:
        case_ids = (*ids.lesions, *(ids.detections if unconfirmed else ()))
        entries = [cases.get_indexed_case(txn, case_id) for case_id in case_ids]
        study = STUDIES.get(txn, entries[0].case.study_uid) if entries else None
        if not (study and may_be_hit(txn, exclusions, study)):
            return []
        return [read_lesion(txn, entry, study) for entry in entries]

    studies = cases.STUDY_CASE_IDS.map_values(store.read, read_study)
    return [lesion for study in track_items(studies, "Exporting", progress) for lesion in study]


def _describe_lesion(
    store: Store, txn: Txn, entry: IndexedCase, study: Study, track_uid: str
) -> dict[str, object]:
    case, age_years = entry.case, compute_age_years(study)
    cells: dict[str, object] = {
        name: getattr(source, name)
        for source in (case, getattr(case, "measurements", None))
        for name in _COLUMNS
        if hasattr(source, name)
    }
    if outcome := get_card_outcome(txn, entry, study):
        cells |= {"outcome_term": outcome.term, "outcome_class": outcome.outcome_class}
        cells["outcome_basis"] = outcome.basis
    return cells | {
        "lesion": _derive_pseudonym(store, "lesion", compute_lesion_uid(entry)),
        "study": _derive_pseudonym(store, "study", study.uid),
        "track": _derive_pseudonym(store, "track", track_uid),
        "age": age_years and min(age_years, _MAX_AGE_YEARS),
        "sex": get_identity(study).sex,
    }


def _add_patient_cells(store: Store, lesions: Sequence[_ExportedLesion]) -> None:
    """Studies that may be one patient's share a pseudonym, so that folds never split a patient."""
    by_group = defaultdict(list)
    groups = assign_patient_groups(store, [lesion.study_uid for lesion in lesions])
    for group, lesion in zip(groups, lesions, strict=True):
        by_group[group].append(lesion)
    for group, members in by_group.items():
        first_date = min(filter(None, (lesion.study_date for lesion in members)), default=date.min)
        for lesion in members:
            lesion.cells["patient"] = _derive_pseudonym(store, "patient", group)
            lesion.cells["day"] = lesion.study_date and (lesion.study_date - first_date).days


def _derive_pseudonym(store: Store, kind: str, uid: str) -> str:
    return f"{kind[0].upper()}{store.sign(f'export {kind} {uid}'.encode()).hex()[:16]}"


def _format_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return round(value, 2) if isinstance(value, float) else value


def _write_descriptors(directory: Path, method: str, lesions: Sequence[_ExportedLesion]) -> str:
    """Write vectors as one matrix in the table's order, and sets of vectors by pseudonym."""
    by_lesion: Mapping[str, Descriptor] = {
        str(lesion.cells["lesion"]): lesion.descriptors[method]
        for lesion in lesions
        if method in lesion.descriptors
    }
    example = next(iter(by_lesion.values()))
    if example.ndim > 1:
        np.savez(directory / f"{method}.npz", allow_pickle=False, **by_lesion)
        return f"{method}.npz"
    missing = np.full_like(example, np.nan)
    rows = [lesion.descriptors.get(method, missing) for lesion in lesions]
    np.save(directory / f"{method}.npy", np.array(rows))
    return f"{method}.npy"

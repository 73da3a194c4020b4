"""The result of describing a study, and how it is written to the catalogue and the indexes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from dicomnode.annotations.model import PendingMark
from dicomnode.imaging.model import Diagnostic
from dicomnode.storage import cases
from dicomnode.storage.cases import AssembledSeries, IndexedCase
from dicomnode.storage.generations import get_tree_name
from dicomnode.storage.lesion_analyses import (
    ANALYSIS_VERSION,
    DISMISSED_MARKS,
    LESION_ANALYSES,
    DismissedMark,
    LesionAnalysis,
)
from dicomnode.storage.reference_samples import list_sample_keys
from dicomnode.storage.search_indexes import find_descriptor
from dicomnode.storage.stale_cases import mark_study_stale
from dicomnode.storage.tables import SecondaryIndex, Txn
from dicomnode.storage.user_labels import move_labels_to_successor
from retrieval.metrics import Descriptor

if TYPE_CHECKING:
    from retrieval.index.base import DescriptorIndex

type OpenIndexes = dict[str, DescriptorIndex]


@dataclass(frozen=True)
class DescribedCase:
    indexed_case: IndexedCase
    descriptors: dict[str, Descriptor]  # by index name


@dataclass(frozen=True)
class PetCtResult:
    input_digest: str
    cases: tuple[DescribedCase, ...] = ()  # the whole study, then its slices
    diagnostics: tuple[Diagnostic, ...] = ()
    has_focus: bool = False


@dataclass(frozen=True)
class StudyResult:
    assembled: dict[str, AssembledSeries]  # by series; only those assembled anew
    lesions: tuple[DescribedCase, ...]
    petct: PetCtResult | None  # None if unchanged
    waiting: tuple[PendingMark, ...]
    diagnostics: tuple[Diagnostic, ...]
    analyses: dict[str, LesionAnalysis]
    dismissed_marks: tuple[DismissedMark, ...]


def store_study_result(
    txn: Txn, indexes: OpenIndexes, study_uid: str, result: StudyResult
) -> list[Diagnostic]:
    """Replace a study's cases by those in `result`, and return the study's diagnostics."""
    old = cases.get_study_case_ids(txn, study_uid)
    is_upgraded = old.analysis_version != ANALYSIS_VERSION
    former_lesions = cases.list_study_lesions(txn, study_uid) if is_upgraded else []
    ids = replace_cases(txn, indexes, old.lesions + old.detections, result.lesions)
    pairs = list(zip(ids, (lesion.indexed_case for lesion in result.lesions), strict=True))
    new = replace(
        old,
        lesions=tuple(case_id for case_id, entry in pairs if entry.is_confirmed),
        detections=tuple(case_id for case_id, entry in pairs if not entry.is_confirmed),
        analysis_version=ANALYSIS_VERSION,
    )
    if petct := result.petct:
        ids = replace_cases(txn, indexes, old.petct, petct.cases)
        new = replace(new, petct=ids, petct_digest=petct.input_digest, has_focus=petct.has_focus)
        new = replace(new, petct_diagnostics=petct.diagnostics)
    cases.put_study_case_ids(txn, study_uid, new)
    for lesion in former_lesions:
        move_labels_to_successor(txn, lesion)
    LESION_ANALYSES.put_or_delete(txn, study_uid, result.analyses)
    DISMISSED_MARKS.put_or_delete(txn, study_uid, result.dismissed_marks)
    for series_uid, assembled in result.assembled.items():
        cases.ASSEMBLED_SERIES.put(txn, series_uid, assembled)
    cases.WAITING_MARKS.put_or_delete(txn, study_uid, result.waiting)
    waiting = [mark.diagnostic for mark in result.waiting]
    return [*result.diagnostics, *new.petct_diagnostics, *waiting]


def replace_cases(
    txn: Txn, indexes: OpenIndexes, old_ids: Sequence[int], new_cases: Sequence[DescribedCase]
) -> tuple[int, ...]:
    """Replace a study's `old_ids` by `new_cases`; return their IDs, which unchanged cases keep."""
    old_cases = [cases.get_indexed_case(txn, case_id) for case_id in old_ids]
    unmatched_ids = {old.key: old.id for old in old_cases}
    for old in old_cases:
        for lookup, key in _list_lookup_keys(old):
            lookup.remove(txn, key, str(old.id))
    if entries := [*old_cases, *(described.indexed_case for described in new_cases)]:
        mark_study_stale(txn, entries[0].case.study_uid, old_ids)
    described_by_id = {}
    for described in new_cases:
        new = described.indexed_case
        case_id = unmatched_ids.pop(new.key, None) or cases.add_to_total(txn, "id", 1)
        descriptors = described.descriptors.items()
        described_by_id[case_id] = {get_tree_name(n, new.is_confirmed): d for n, d in descriptors}
        cases.INDEXED_CASES.put(txn, str(case_id), replace(new, id=case_id))
        for lookup, key in _list_lookup_keys(new):
            lookup.add(txn, key, str(case_id))
    for case_id in unmatched_ids.values():
        cases.INDEXED_CASES.delete(txn, str(case_id))
    for name, index in indexes.items():
        added = {id_: by_name[name] for id_, by_name in described_by_id.items() if name in by_name}
        for case_id in old_ids:
            if (stored := find_descriptor(index, case_id, txn)) is None:
                continue
            if case_id in added and np.array_equal(stored, added[case_id]):
                del added[case_id]
            else:
                index.delete(case_id, txn=txn)
        if added:
            index.extend(list(added), list(added.values()), txn=txn)
    return tuple(described_by_id)


def _list_lookup_keys(indexed: IndexedCase) -> list[tuple[SecondaryIndex, str]]:
    uids = [*indexed.mark_uids, *([cases.compute_lesion_uid(indexed)] if indexed.case.box else [])]
    keys = [(cases.CASES_BY_FINDING, indexed.finding.casefold())] if indexed.finding else []
    keys += list_sample_keys(indexed)
    if indexed.case.kind == "lesion" and not indexed.case.confirmed:
        rank = f"{1 - (indexed.case.score or 0):.6f}"
        keys.append((cases.DETECTIONS_BY_SCORE, rank))
    return keys + [(cases.CASES_BY_MARK_UID, uid) for uid in uids]

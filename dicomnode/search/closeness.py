"""Decides whether a hit is close: alike in size and density, and at a small calibrated distance."""

from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from dicomnode.models import Case, LesionCase
from dicomnode.storage.cases import IndexedCase, get_indexed_case
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.exclusion_list import ExclusionList
from dicomnode.storage.reference_samples import get_stratum, list_sampled_ids
from dicomnode.storage.screening import may_be_hit
from dicomnode.storage.search_indexes import find_descriptor
from dicomnode.storage.tables import Txn
from retrieval.contract import (
    MAX_SIZE_RATIO,
    MIN_CLOSENESS,
    MIN_REFERENCE_PATIENTS,
    QUANTILES,
    DescriptorSpace,
)

if TYPE_CHECKING:
    from retrieval.index.base import DescriptorIndex

MAX_SAMPLED_CASES = 200
OPPOSITE_DENSITIES = {"solid": "ground-glass", "ground-glass": "solid"}

# By index and stratum: the sample and exclusion list that a space was calibrated with, and it.
type _CacheEntry = tuple[tuple[list[int], ExclusionList], DescriptorSpace | None]
_calibrations: WeakKeyDictionary[DescriptorIndex, dict[str, _CacheEntry]] = WeakKeyDictionary()


def have_similar_size(query: LesionCase, hit: LesionCase) -> bool:
    shorter_mm, longer_mm = sorted((query.long_axis_mm, hit.long_axis_mm))
    return longer_mm <= MAX_SIZE_RATIO * shorter_mm


def are_visually_compatible(query: Case, hit: Case) -> bool:
    """Return False if size or density class rules out that two lesions are close."""
    if query.kind != "lesion" or hit.kind != "lesion":
        return True
    return have_similar_size(query, hit) and OPPOSITE_DENSITIES.get(query.density) != hit.density


def judge_closeness(query: Case, hit: Case, closeness: float | None) -> bool | None:
    """Return `Hit.is_close`: None if only the missing `closeness` could decide."""
    if not are_visually_compatible(query, hit):
        return False
    return None if closeness is None else closeness >= MIN_CLOSENESS


def find_calibrated_space(
    txn: Txn, exclusions: ExclusionList, index: DescriptorIndex, query_entry: IndexedCase
) -> DescriptorSpace | None:
    """Return `index.space` with reference distances of real cases like `query_entry`.

    They are the model's if it was fitted on cases of that site, or else those among the node's own
    cases. Returns None if the node has such cases of fewer than `MIN_REFERENCE_PATIENTS` patients.
    """
    case, space = query_entry.case, index.space
    is_model_tracer = case.kind == "lesion" or case.tracer in ("FDG", "")
    if space.reference_site and space.reference_site == case.site and is_model_tracer:
        return space
    stratum, cached = get_stratum(query_entry), _calibrations.setdefault(index, {})
    case_ids = list_sampled_ids(txn, stratum, MAX_SAMPLED_CASES)
    entry = cached.get(stratum)
    if entry is None or entry[0] != (case_ids, exclusions):
        calibrated = _calibrate_space(txn, exclusions, index, case_ids)
        entry = cached[stratum] = (case_ids, exclusions), calibrated
    return entry[1]


def _calibrate_space(
    txn: Txn, exclusions: ExclusionList, index: DescriptorIndex, case_ids: list[int]
) -> DescriptorSpace | None:
    if len(case_ids) < MIN_REFERENCE_PATIENTS:
        return None
    descriptors, patient_ids = [], []
    for case_id in case_ids:
        study = STUDIES.require(txn, get_indexed_case(txn, case_id).case.study_uid)
        descriptor = find_descriptor(index, case_id, txn)
        if descriptor is not None and may_be_hit(txn, exclusions, study):
            descriptors.append(descriptor)
            patient_ids.append(study.attributes.get("PatientID") or study.uid)
    if len(set(patient_ids)) < MIN_REFERENCE_PATIENTS:
        return None
    patients = np.array(patient_ids)
    distances = index.space.metric.compute_pairwise_distances(descriptors)
    reference = np.quantile(distances[patients[:, None] < patients], QUANTILES)
    return replace(index.space, reference=reference)

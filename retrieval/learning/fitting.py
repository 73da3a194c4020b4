"""Fitting models that record their training cases, and finding the patients a model has seen."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from retrieval.contract import MIN_REFERENCE_PATIENTS
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Box, Volume
from retrieval.learning.cases import LazyCases
from retrieval.lesion.lung import is_in_lung
from retrieval.lesion.sampling import sample_box
from retrieval.model import ModelArrays, ModelSource, hash_arrays
from retrieval.table import get_method_entry, method

_MIN_LUNG_FRACTION = 0.95


def compute_case_fingerprint(ct: Volume, box_or_suv: Box | Volume) -> int:
    """Return an anonymous hash of a case, from a coarse sampling of its box or its PET."""
    if isinstance(box_or_suv, Box):
        values = sample_box(ct, box_or_suv, (2, 2, 2), extend=True) / 20
    else:
        values = sample_box(box_or_suv, box_or_suv.bounds, (8, 8, 8), extend=True) * 10
    # The odd offset keeps values that fall on a half from rounding either way.
    quantized = np.floor(values + 0.4137).astype(np.int32)
    widths = (box_or_suv if isinstance(box_or_suv, Box) else box_or_suv.bounds).widths
    return int(hash_arrays(quantized, np.floor(np.add(widths, 0.4137)).astype(np.int32)), 16)


def fit_method(name: str, models: ModelSource, cases: LazyCases, truth: GroundTruth) -> ModelSource:
    """Return `models` with those of method `name` refitted. Each lists its cases under `seen`."""
    fitted = method(name, models).fit(cases, truth, models)
    seen = np.unique([case.compute_cached(compute_case_fingerprint) for case in cases])
    provenance = {"seen": seen, "reference_site": np.array(_find_common_site(name, cases, truth))}
    annotated = {model: {**arrays, **provenance} for model, arrays in fitted.items()}
    return ModelSource(models.directory, {**models.fitted, **annotated})


def _find_common_site(name: str, cases: LazyCases, truth: GroundTruth) -> str:
    """Return "lung" if `cases` can calibrate closeness there. No other site is known of a crop."""
    if truth.count_patients() < MIN_REFERENCE_PATIENTS:
        return ""
    if get_method_entry(name).kind == "petct":
        return "lung"
    lung_fraction = np.mean([case.compute_cached(is_in_lung) for case in cases])
    return "lung" if lung_fraction >= _MIN_LUNG_FRACTION else ""


def find_seen_cases(
    name: str, models: ModelSource, cases: LazyCases, truth: GroundTruth
) -> NDArray[np.bool_]:
    """Return for each case whether the method was fitted on any of its patient's cases.

    A model that does not list its cases may have seen them all.
    """
    recorder = _RecordingModelSource(models.directory, models.fitted)
    method(name, recorder)
    fingerprints = [case.compute_cached(compute_case_fingerprint) for case in cases]
    seen = np.zeros(len(cases), dtype=bool)
    for model in recorder.used:
        seen |= np.isin(fingerprints, model.get("seen", fingerprints))
    return np.isin(truth.patient_indices, truth.patient_indices[seen])


@dataclass(frozen=True)
class _RecordingModelSource(ModelSource):
    used: list[ModelArrays] = field(default_factory=list)

    def __getitem__(self, name: str) -> ModelArrays:
        self.used.append(super().__getitem__(name))
        return self.used[-1]

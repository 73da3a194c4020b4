"""`evaluate`: scores a method, or any distance matrix, on the cases of `load_cases`."""

import warnings
from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from retrieval.cases.loading import Case
from retrieval.errors import InputError
from retrieval.evaluation.experiment import build_unbiased_ranker
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.evaluation.measures import Estimate, compute_chance_scores, score_rankings
from retrieval.geometry import Box, Volume
from retrieval.learning.cases import LazyCase
from retrieval.model import ModelSource
from retrieval.table import get_method_entry


def evaluate(
    cases: Sequence[Case], method: str | ArrayLike, *, models: str | PathLike[str] | None = None
) -> dict[str, Estimate]:
    """Return MAP, nDCG@10, P@1, P@5 and P@10, as each case queries those of all other patients.

    `method` is a lesion method's name, "chance", or a matrix of shape (n, n) whose row i holds the
    distances from case i. A named method that was fitted on some of these patients is refitted
    in folds. `models` is a directory of trained models, used before the shipped ones. Raises
    InputError unless the cases' ratings, or else their labels, tell rankings apart.
    """
    truth = _build_ground_truth(cases)
    truth.check_informative()
    if not isinstance(method, str):
        distances = _validate_distances(method, len(cases))
        return score_rankings(truth, distances.__getitem__).estimate_means(truth)
    if (name := method.lower()) == "chance":
        return compute_chance_scores(truth).estimate_means(truth)
    if get_method_entry(name).kind != "lesion":
        raise InputError(f"{name.upper()} is not a method for lesions")
    lazy_cases = [LazyCase(partial(_load_lesion, case)) for case in cases]
    source = ModelSource(None if models is None else Path(models))
    ranker = build_unbiased_ranker(name, source, lazy_cases, truth)
    if ranker.is_biased:
        warnings.warn(ranker.model_note, stacklevel=2)
    return ranker.score(lazy_cases, truth).estimate_means(truth)


def _load_lesion(case: Case) -> tuple[Volume, Box]:
    return case.volume, case.box


def _build_ground_truth(cases: Sequence[Case]) -> GroundTruth:
    labels = [case.label for case in cases]
    names = tuple(dict.fromkeys(name for case in cases for name in case.ratings))
    ratings = [[case.ratings.get(name, np.nan) for name in names] for case in cases]
    return GroundTruth(
        np.array([case.patient.casefold() for case in cases]),
        np.array(labels) if any(labels) else None,
        np.array(ratings) if names else None,
        names,
    )


def _validate_distances(distances: ArrayLike, case_count: int) -> np.ndarray:
    matrix, shape = np.asarray(distances), (case_count, case_count)
    if matrix.shape != shape or matrix.dtype.kind not in "iuf":
        raise InputError(f"method must be a name, or numbers of shape {shape}, not {matrix.shape}")
    if np.isnan(matrix).any():
        raise InputError("the distances hold NaN")
    return matrix

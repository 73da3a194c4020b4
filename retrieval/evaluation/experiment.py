"""Scoring a method only on patients that its model was not fitted on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retrieval.errors import ReportableError
from retrieval.evaluation.ground_truth import FOLD_COUNT, GroundTruth
from retrieval.evaluation.measures import QueryScores, score_rankings
from retrieval.geometry import Box, Volume
from retrieval.learning.cases import LazyCase, LazyCases
from retrieval.learning.fitting import find_seen_cases, fit_method
from retrieval.model import ModelSource
from retrieval.progress import ProgressCallback, ignore_progress, track_items
from retrieval.table import method

_BIAS_WARNING = "TOO HIGH:"


@dataclass(frozen=True, eq=False)
class Ranker:
    """Case i is described and ranked by `methods[folds[i]]`. `model_note` tells the user which."""

    methods: Sequence[Any]
    folds: NDArray[np.intp]
    model_note: str

    @property
    def is_biased(self) -> bool:
        return self.model_note.startswith(_BIAS_WARNING)

    def subset(self, indices: NDArray[np.intp]) -> Ranker:
        """Return the ranker of the cases at `indices`, renumbered from 0."""
        return Ranker(self.methods, self.folds[indices], self.model_note)

    def score(
        self, cases: LazyCases, truth: GroundTruth, progress: ProgressCallback = ignore_progress
    ) -> QueryScores:
        def describe_gallery(folds: Iterable[int]) -> Any:
            pairs = zip(track_items(cases, "describing", progress), folds, strict=False)
            descriptors = [self.methods[fold].describe_case(case) for case, fold in pairs]
            return np.array(descriptors) if descriptors[0].ndim == 1 else descriptors

        if self.methods[0].are_fits_comparable:
            galleries = [describe_gallery(self.folds)] * len(self.methods)
        else:
            galleries = [describe_gallery(repeat(fold)) for fold in range(len(self.methods))]

        def compute_distances(query: int) -> Any:
            fold = self.folds[query]
            return self.methods[fold].distances(galleries[fold][query], galleries[fold])

        return score_rankings(truth, compute_distances, progress)


def build_fixed_ranker(
    name: str, models: ModelSource, truth: GroundTruth, model_note: str = "as it is"
) -> Ranker:
    return Ranker([method(name, models)], np.zeros(len(truth), dtype=np.intp), model_note)


def build_cross_validated_ranker(
    name: str, models: ModelSource, cases: LazyCases, truth: GroundTruth, progress: ProgressCallback
) -> Ranker:
    """Fit the method once for each fold of patients, on the other folds."""
    folds, methods = truth.assign_folds(), []
    for fold in track_items(range(FOLD_COUNT), "fitting folds", progress):
        training = np.flatnonzero(folds != fold).tolist()
        fitted = fit_method(name, models, [cases[i] for i in training], truth.subset(training))
        methods.append(method(name, fitted))
    return Ranker(methods, folds, f"refitted in {FOLD_COUNT} folds by patient")


def build_unbiased_ranker(
    name: str,
    models: ModelSource,
    cases: LazyCases,
    truth: GroundTruth,
    progress: ProgressCallback = ignore_progress,
) -> Ranker:
    """Rank with `models` or, if they have seen any of these patients, with one fit per fold."""
    if not method(name, models).fit_changes_ranking():
        return build_fixed_ranker(name, models, truth, "nothing learned")
    seen = find_seen_cases(name, models, cases, truth)
    if not seen.any():
        return build_fixed_ranker(name, models, truth, "its model has seen none of these patients")
    try:
        return build_cross_validated_ranker(name, models, cases, truth, progress)
    except ReportableError as error:
        count = truth.count_patients(seen)
        cause = f"its model has seen {count} of these patients; not refitted ({error})"
        return build_fixed_ranker(name, models, truth, f"{_BIAS_WARNING} {cause}")


def jitter_boxes(cases: LazyCases, max_fraction: float) -> list[LazyCase[Box]]:
    """Return `cases` with each box face moved at random by up to `max_fraction` of the width."""
    offsets = np.random.default_rng(0).uniform(-max_fraction, max_fraction, (len(cases), 2, 3))

    def load(case: LazyCase[Box], offset: NDArray[np.float64]) -> tuple[Volume, Box]:
        ct, box = case.load()
        return ct, Box(*np.add((box.low, box.high), offset * box.widths))

    return [LazyCase(partial(load, case, offsets[i]), case.name) for i, case in enumerate(cases)]

"""Training a method, and validating the new models against those in use."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from retrieval.errors import InputError, ReportableError
from retrieval.evaluation.experiment import build_cross_validated_ranker, build_fixed_ranker
from retrieval.evaluation.ground_truth import FOLD_COUNT, GroundTruth
from retrieval.evaluation.measures import Estimate, compute_chance_scores, estimate_mean
from retrieval.learning.cases import LazyCases
from retrieval.learning.fitting import find_seen_cases, fit_method
from retrieval.model import ModelSource
from retrieval.progress import ProgressCallback, ignore_progress, track_items
from retrieval.table import method


@dataclass(frozen=True)
class ModelComparison:
    """MAP on the queries of `patient_count` patients, all held out from the new fit.

    `current_had_seen` counts those that the current model was fitted on, which inflates its score.
    """

    current: Estimate
    new: Estimate
    gain: Estimate
    patient_count: int
    current_had_seen: int


@dataclass(frozen=True, eq=False)
class TrainingTrial:
    """`models` are fitted on the `case_count` cases that the method applies to."""

    models: ModelSource
    case_count: int
    comparison: ModelComparison | None
    verdict: str

    @property
    def passed(self) -> bool:
        return self.comparison is not None and self.comparison.gain.mean >= 0


def train_method(
    name: str,
    models: ModelSource,
    cases: LazyCases,
    truth: GroundTruth,
    progress: ProgressCallback = ignore_progress,
) -> TrainingTrial | None:
    """Fit method `name` and compare it with `models`; None if it applies to none of `cases`."""
    current = method(name, models)
    tracked = enumerate(track_items(cases, "choosing cases", progress))
    applicable = [index for index, case in tracked if current.learns_from(case)]
    if not applicable:
        return None
    cases, truth = [cases[i] for i in applicable], truth.subset(applicable)
    try:
        comparison = _compare_models(name, models, cases, truth, progress)
        verdict = "worse than" if comparison.gain.mean < 0 else "no worse than"
        verdict += " the current model"
    except ReportableError as error:
        comparison, verdict = None, f"not compared with the current model: {error}"
    progress("fitting on all cases", 0, 1)
    fitted = fit_method(name, models, cases, truth)
    progress("fitting on all cases", 1, 1)
    return TrainingTrial(fitted, len(cases), comparison, verdict)


def _compare_models(
    name: str, models: ModelSource, cases: LazyCases, truth: GroundTruth, progress: ProgressCallback
) -> ModelComparison:
    """Omit the patients that the current model has seen, if enough others remain.

    They are omitted as hits too, since a model ranks its training cases better than a fair fit.
    """
    seen = find_seen_cases(name, models, cases, truth) & method(name, models).fit_changes_ranking()
    try:
        indices = np.flatnonzero(~seen)
        is_query = _find_valid_queries(subset := truth.subset(indices))
    except InputError:
        indices = np.arange(len(cases))
        is_query = _find_valid_queries(subset := truth)
    refitted = build_cross_validated_ranker(name, models, cases, truth, progress)
    compared_cases = [cases[i] for i in indices.tolist()]
    current, new = (
        ranker.subset(indices).score(compared_cases, subset, progress).average_precision
        for ranker in (build_fixed_ranker(name, models, truth), refitted)
    )
    old_map, new_map, gain = (estimate_mean(ap, subset) for ap in (current, new, new - current))
    seen_count = subset.count_patients(is_query & seen[indices])
    return ModelComparison(old_map, new_map, gain, subset.count_patients(is_query), seen_count)


def _find_valid_queries(truth: GroundTruth) -> NDArray[np.bool_]:
    """Return which cases have a relevant case. Raises `InputError` if too few patients do."""
    truth.check_informative()
    is_query = ~np.isnan(compute_chance_scores(truth).average_precision)
    if (count := truth.count_patients(is_query)) < FOLD_COUNT:
        raise InputError(f"too few patients: {count} have a similar case; {FOLD_COUNT} are needed")
    return is_query

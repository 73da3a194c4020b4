"""MAP, nDCG and precision, computed one query at a time so that memory is linear in the cases."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from retrieval.evaluation.ground_truth import MIN_RELEVANT_SIMILARITY, GroundTruth
from retrieval.metrics import FloatArray
from retrieval.progress import ProgressCallback, ignore_progress, track_items

MAX_RANK = 20
RECALL_LEVELS = np.linspace(0.1, 1, 10)
BOOTSTRAP_RESAMPLES = 1000
_DISCOUNTS = 1 / np.log2(np.arange(MAX_RANK) + 2)


class Estimate(NamedTuple):
    """A mean over queries, and its 95% interval. NaN where no query has a value."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class QueryScores:
    """One row per query, NaN if it has no relevant case. Column k is rank k + 1.

    `precision` is the fraction of hits with the query's label or, without labels, of relevant
    hits. `hits` holds the case indices of the first judged hits, padded with -1.
    """

    average_precision: FloatArray
    ndcg: FloatArray
    precision: FloatArray
    precision_at_recall: FloatArray
    hits: NDArray[np.intp]

    @classmethod
    def empty(cls, query_count: int) -> QueryScores:
        ndcg, precision = np.full((2, query_count, MAX_RANK), np.nan)
        curves = np.full((query_count, len(RECALL_LEVELS)), np.nan)
        return cls(np.full(query_count, np.nan), ndcg, precision, curves, np.full(ndcg.shape, -1))

    def get_main_measures(self) -> dict[str, FloatArray]:
        """Return the measures that tables show, each with one value per query."""
        return {
            "MAP": self.average_precision,
            "nDCG@10": self.ndcg[:, 9],
            "P@1": self.precision[:, 0],
            "P@5": self.precision[:, 4],
            "P@10": self.precision[:, 9],
        }

    def estimate_means(self, truth: GroundTruth) -> dict[str, Estimate]:
        return {name: estimate_mean(row, truth) for name, row in self.get_main_measures().items()}


def score_rankings(
    truth: GroundTruth,
    distances: Callable[[int], FloatArray],
    progress: ProgressCallback = ignore_progress,
) -> QueryScores:
    """Rank the judged cases of other patients for each query. `distances(query)` has shape (n,)."""
    scores = QueryScores.empty(len(truth))
    # Ties are broken at random, or a manifest sorted by class would inflate the scores.
    shuffled = np.random.default_rng(0).permutation(len(truth))
    for query in track_items(range(len(truth)), "ranking", progress):
        similarity = truth.compute_similarities(query)
        if np.isnan(similarity).all():
            continue
        order = shuffled[np.argsort(distances(query)[shuffled], kind="stable")]
        gains = _drop_nan(similarity[order])
        scores.hits[query, : len(gains)] = order[~np.isnan(similarity[order])][:MAX_RANK]
        scores.ndcg[query] = _compute_ndcg(gains, gains)
        is_correct = _mark_correct_hits(truth, query, similarity)[order]
        scores.precision[query] = _compute_precision(_drop_nan(is_correct))
        if len(ranks := np.flatnonzero(gains >= MIN_RELEVANT_SIMILARITY) + 1):
            precisions = np.arange(1, len(ranks) + 1) / ranks
            scores.average_precision[query] = precisions.mean()
            hit_counts = np.ceil(RECALL_LEVELS * len(ranks) - 1e-9).astype(int)
            scores.precision_at_recall[query] = precisions[hit_counts - 1]
    return scores


def compute_chance_scores(truth: GroundTruth) -> QueryScores:
    """Return the expected scores of a random ranking, with a flat precision-recall curve."""
    scores = QueryScores.empty(len(truth))
    for query in range(len(truth)):
        similarity = truth.compute_similarities(query)
        if not (count := len(gains := _drop_nan(similarity))):
            continue
        scores.ndcg[query] = _compute_ndcg(np.full(count, gains.mean()), gains)
        if len(is_correct := _drop_nan(_mark_correct_hits(truth, query, similarity))):
            scores.precision[query] = is_correct.mean()
        if relevant_count := np.count_nonzero(gains >= MIN_RELEVANT_SIMILARITY):
            # Each of the r − 1 hits above a relevant one at rank r is relevant with probability p.
            p = (relevant_count - 1) / max(count - 1, 1)
            mean_inverse_rank = np.mean(1 / np.arange(1, count + 1))
            scores.average_precision[query] = p + (1 - p) * mean_inverse_rank
            scores.precision_at_recall[query] = relevant_count / count
    return scores


def estimate_mean(values: FloatArray, truth: GroundTruth) -> Estimate:
    """Average `values`, one per query. It bootstraps patients, whose queries are correlated."""
    is_known = ~np.isnan(values)
    if not is_known.any():
        return Estimate(np.nan, np.nan, np.nan)
    patients = np.unique(truth.patient_indices[is_known], return_inverse=True)[1]
    sums, counts = np.bincount(patients, values[is_known]), np.bincount(patients)
    rng = np.random.default_rng(0)
    resamples = (rng.integers(len(sums), size=len(sums)) for _ in range(BOOTSTRAP_RESAMPLES))
    means = [sums[resample].sum() / counts[resample].sum() for resample in resamples]
    return Estimate(float(values[is_known].mean()), *np.quantile(means, [0.025, 0.975]).tolist())


def _drop_nan(values: FloatArray) -> FloatArray:
    return values[~np.isnan(values)]


def _mark_correct_hits(truth: GroundTruth, query: int, similarity: FloatArray) -> FloatArray:
    """Return 1 or 0 for each judged case, by whether it counts towards P@k; otherwise NaN."""
    is_relevant = similarity >= MIN_RELEVANT_SIMILARITY
    is_correct = is_relevant if truth.labels is None else truth.match_labels(query)
    return np.where(np.isnan(similarity), np.nan, is_correct)


def _accumulate_by_rank(values: FloatArray, weights: FloatArray | float = 1.0) -> FloatArray:
    return np.cumsum(np.pad(values[:MAX_RANK], (0, max(MAX_RANK - len(values), 0))) * weights)


def _compute_ndcg(ranked: FloatArray, gains: FloatArray) -> FloatArray | float:
    ideal = _accumulate_by_rank(np.sort(gains)[::-1], _DISCOUNTS)
    return _accumulate_by_rank(ranked, _DISCOUNTS) / ideal if ideal[0] else np.nan


def _compute_precision(is_correct: FloatArray) -> FloatArray | float:
    hit_counts = np.minimum(np.arange(1, MAX_RANK + 1), len(is_correct))
    return _accumulate_by_rank(is_correct) / hit_counts if len(is_correct) else np.nan

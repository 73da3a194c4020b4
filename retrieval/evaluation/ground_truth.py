"""Ground truth: labels, ratings or pair scores, each converted to a similarity from 0 to 1."""

from dataclasses import dataclass, field
from functools import cached_property
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrieval.errors import InputError

MIN_RELEVANT_SIMILARITY = 0.5
"""A hit is relevant from this similarity on: a pair score of 50, or eight ratings 4 apart."""

FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """Judgements of n cases. Pair scores take precedence, then ratings, then labels.

    `patients` and `labels` have shape (n,); an empty label is unknown. `ratings` has shape (n, r),
    with NaN rows for unrated cases. `pairs` maps two case indices, in either order, to a score
    from 0 to 100; similar and dissimilar pairs are 100 and 0.
    """

    patients: NDArray[Any]
    labels: NDArray[np.str_] | None = None
    ratings: NDArray[np.float64] | None = None
    rating_names: tuple[str, ...] = ()
    pairs: dict[tuple[int, int], float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.patients)

    @property
    def kind(self) -> str:
        if self.pairs:
            return "pair scores"
        if self.ratings is not None:
            return "ratings"
        return "none" if self.labels is None else "labels"

    @cached_property
    def patient_indices(self) -> NDArray[np.intp]:
        """Each case's patient as an index from 0, shape (n,)."""
        return np.unique(self.patients, return_inverse=True)[1]

    def count_patients(self, selection: NDArray[np.bool_] | EllipsisType = ...) -> int:
        return len(np.unique(self.patient_indices[selection]))

    def compute_similarities(self, query: int) -> NDArray[np.float64]:
        """Return each case's similarity to case `query`; NaN if unjudged or of the same patient."""
        similarity = np.full(len(self), np.nan)
        if self.pairs:
            scores = self._scores_by_case.get(query, {})
            similarity[list(scores)] = np.divide(list(scores.values()), 100)
        elif self.ratings is not None:
            mean_differences = np.abs(self.ratings - self.ratings[query]).mean(axis=1)
            similarity = np.maximum(0, 1 - mean_differences)
        elif self.labels is not None:
            similarity = self.match_labels(query)
        similarity[self.patient_indices == self.patient_indices[query]] = np.nan
        return similarity

    def check_informative(self) -> None:
        """Raise `InputError` if every ranking would score the same."""
        if self.kind == "none":
            raise InputError("nothing says which cases are alike: give labels, ratings or pairs")
        relevance_values: set[bool] = set()
        for query in range(len(self)):
            similarity = self.compute_similarities(query)
            is_relevant = similarity[~np.isnan(similarity)] >= MIN_RELEVANT_SIMILARITY
            relevance_values.update(np.unique(is_relevant).tolist())
            if len(relevance_values) == 2:
                return
        if not relevance_values:
            raise InputError(f"too few patients: the {self.kind} compare no two of them")
        if False in relevance_values:
            raise InputError(f"nothing to find: by the {self.kind}, no two patients' cases match")
        if self.kind == "labels":
            raise InputError("one class only: every labelled case has the same label")
        raise InputError(f"one class only: by the {self.kind}, every judged pair is alike")

    def match_labels(self, query: int) -> NDArray[np.float64]:
        """Return 1 for each case with the label of case `query`, 0 for another, NaN if unknown."""
        labels = self._label_indices
        return np.where(np.isnan(labels + labels[query]), np.nan, labels == labels[query])

    def subset(self, indices: ArrayLike) -> GroundTruth:
        """Return the judgements among the cases at `indices`, renumbered from 0."""
        selected = np.asarray(indices, dtype=np.intp)
        new = {old: index for index, old in enumerate(selected.tolist())}
        pairs = {(new[a], new[b]): s for (a, b), s in self.pairs.items() if a in new and b in new}
        labels = None if self.labels is None else self.labels[selected]
        ratings = None if self.ratings is None else self.ratings[selected]
        return GroundTruth(self.patients[selected], labels, ratings, self.rating_names, pairs)

    def assign_folds(self) -> NDArray[np.intp]:
        """Return each case's fold, from 0. A patient's cases share one, whatever their order."""
        if (count := self.count_patients()) < FOLD_COUNT:
            raise InputError(f"too few patients: {count}, and {FOLD_COUNT} folds need one each")
        return (np.random.default_rng(0).permutation(count) % FOLD_COUNT)[self.patient_indices]

    @cached_property
    def _scores_by_case(self) -> dict[int, dict[int, float]]:
        scores: dict[int, dict[int, float]] = {}
        for (a, b), score in self.pairs.items():
            scores.setdefault(a, {})[b] = scores.setdefault(b, {})[a] = score
        return scores

    @cached_property
    def _label_indices(self) -> NDArray[np.float64]:
        labels = np.full(len(self), "") if self.labels is None else self.labels
        return np.where(labels == "", np.nan, np.unique(labels, return_inverse=True)[1])

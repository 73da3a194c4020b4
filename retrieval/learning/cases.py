"""Training cases, and the interface of a trainable method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from retrieval.contract import QUANTILES
from retrieval.errors import InputError, ReportableError
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Box, Volume
from retrieval.metrics import Descriptor, FloatArray, Metric
from retrieval.model import ModelSource, NamedModels

MAX_REFERENCE_CASES = 1000
"""Half a million pairs determine a distribution, so no more cases than this are compared."""


@dataclass(frozen=True, eq=False)
class LazyCase[Second: (Box, Volume)]:
    """A lesion or a PET-CT. `load` returns the arguments of `describe`: CT and box, or CT and SUV.

    It may read from disk on each call, so that an archive need not fit in memory. `name` identifies
    the case in messages, and holds no patient name or ID.
    """

    load: Callable[[], tuple[Volume, Second]]
    name: str = ""
    _results: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def compute_cached[Result](self, compute: Callable[[Volume, Second], Result]) -> Result:
        """Return `compute(*self.load())`, cached so that folds share the result."""
        if compute not in self._results:
            try:
                self._results[compute] = compute(*self.load())
            except ReportableError as error:
                error.args = (f"{error} ({self.name})" if self.name else str(error),)
                raise
        return cast(Result, self._results[compute])


type LazyCases = Sequence[LazyCase[Any]]


class Trainable(ABC):
    """A method whose models can be refitted."""

    are_fits_comparable: ClassVar[bool] = True
    """Whether descriptors from two fits can be compared: true of ratings, false of codebooks."""

    @classmethod
    @abstractmethod
    def fit(cls, cases: LazyCases, truth: GroundTruth, models: ModelSource) -> NamedModels:
        """Return models by name, such that `cls(ModelSource(fitted=...))` is the trained method.

        `truth` has one entry per case; `models` are those in use, for arrays that are retained.
        The result is deterministic. Raises `InputError` if the cases are insufficient.
        """

    @abstractmethod
    def describe_case(self, case: LazyCase[Any]) -> Descriptor:
        """Return `describe(*case.load())`, caching in `case` what no model changes."""

    @classmethod
    def fit_changes_ranking(cls) -> bool:
        """False where a model holds only the reference distances for closeness."""
        return True

    @classmethod
    def learns_from(cls, case: LazyCase[Any]) -> bool:
        """Return whether the method applies to `case`. Training omits the other cases."""
        return True


def compute_pair_distances(
    metric: Metric, descriptors: Sequence[Descriptor], patients: NDArray[Any]
) -> FloatArray:
    """Return the distances between cases of different patients, shape (pairs, parts)."""
    sampled = np.random.default_rng(0).permutation(len(descriptors))[:MAX_REFERENCE_CASES]
    if len(np.unique(patients[sampled])) < 2:
        raise InputError("too few patients: distances need the cases of at least two")
    sample, patients = [descriptors[index] for index in sampled], patients[sampled]
    rows = [
        metric.compute_part_distances(sample[i], sample[:i])[patients[:i] != patients[i]]
        for i in range(1, len(sample))
    ]
    return np.concatenate(rows)


def fit_reference(
    metric: Metric, descriptors: Sequence[Descriptor], truth: GroundTruth
) -> FloatArray:
    """Return the `DescriptorSpace.reference` of `descriptors` under `metric`."""
    distances = compute_pair_distances(metric, descriptors, truth.patients).sum(axis=1)
    return np.asarray(np.quantile(distances, QUANTILES))

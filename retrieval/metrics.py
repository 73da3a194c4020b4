"""Distances between descriptors, declared by part so that an index can bound them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
# A vector, or for the set methods a matrix with one row per slice.
type Descriptor = NDArray[np.float32]
type Descriptors = Sequence[Descriptor] | NDArray[np.float32]


@dataclass(frozen=True)
class DescriptorPart:
    """Columns `start:stop` of a descriptor, and the weight of their distance."""

    name: str
    start: int
    stop: int
    weight: float = 1.0

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)


class Metric(ABC):
    """A distance that is a sum over the named parts of a descriptor."""

    parts: tuple[DescriptorPart, ...]
    descriptor_ndim: ClassVar[int] = 1
    """1 for vectors, 2 for sets with one row per slice."""

    @property
    def dimensions(self) -> int:
        return self.parts[-1].stop

    @abstractmethod
    def compute_part_distances(self, query: Descriptor, descriptors: Descriptors) -> FloatArray:
        """Return each part's weighted distance from `query` to `descriptors`, shape (n, parts)."""

    def distances(self, query: Descriptor, descriptors: Descriptors) -> FloatArray:
        """Return the distance from `query` to each of `descriptors`, shape (n,)."""
        return np.asarray(self.compute_part_distances(query, descriptors).sum(axis=1))

    def compute_pairwise_distances(self, descriptors: Descriptors) -> FloatArray:
        """Return the symmetric matrix of the distances among `descriptors`, shape (n, n)."""
        lower = np.zeros((len(descriptors), len(descriptors)))
        for index in range(1, len(descriptors)):
            lower[index, :index] = self.distances(descriptors[index], descriptors[:index])
        return lower + lower.T


@dataclass(frozen=True)
class SumOfL2(Metric):
    """The weighted sum of each part's Euclidean distance."""

    parts: tuple[DescriptorPart, ...]

    def compute_part_distances(self, query: Descriptor, descriptors: Descriptors) -> FloatArray:
        differences = np.reshape(descriptors, (-1, self.dimensions)) - np.asarray(query, float)
        norms = [p.weight * np.linalg.norm(differences[:, p.columns], axis=1) for p in self.parts]
        return np.stack(norms, axis=1)

    def compute_pairwise_distances(self, descriptors: Descriptors) -> FloatArray:
        from scipy.spatial.distance import pdist, squareform

        rows = np.asarray(descriptors, float).reshape(-1, self.dimensions)
        condensed = sum(pdist(part.weight * rows[:, part.columns]) for part in self.parts)
        return np.asarray(squareform(condensed))[: len(rows), : len(rows)]


@dataclass(frozen=True, eq=False)
class Canberra(Metric):
    """`Σ w·|a−b|/(a+b)` over non-negative vectors, with 0/0 = 0. `weights` has one w a column."""

    parts: tuple[DescriptorPart, ...]
    weights: FloatArray

    @property
    def column_weights(self) -> FloatArray:
        """Each column's weight times its part's."""
        weights = np.zeros(self.dimensions)
        for part in self.parts:
            weights[part.columns] += part.weight * self.weights[part.columns]
        return weights

    def compute_terms(self, query: Descriptor, descriptors: Descriptors) -> FloatArray:
        """Return the unweighted `|a−b|/(a+b)`, shape (n, dimensions)."""
        a, b = np.asarray(query, dtype=np.float64), np.reshape(descriptors, (-1, self.dimensions))
        total = a + b
        return np.asarray(np.abs(a - b) / np.where(total > 0, total, 1))

    def compute_part_distances(self, query: Descriptor, descriptors: Descriptors) -> FloatArray:
        terms = self.compute_terms(query, descriptors)
        sums = [p.weight * (terms[:, p.columns] @ self.weights[p.columns]) for p in self.parts]
        return np.stack(sums, axis=1)

    def compute_pairwise_distances(self, descriptors: Descriptors) -> FloatArray:
        from scipy.spatial.distance import pdist, squareform

        rows = np.asarray(descriptors, float).reshape(-1, self.dimensions)
        condensed = pdist(rows, "canberra", w=self.column_weights)
        return np.asarray(squareform(condensed))[: len(rows), : len(rows)]

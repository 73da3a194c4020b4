"""Keys: the compact projections of vectors that a tree indexes. Key distance is a lower bound."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from retrieval.metrics import Canberra, Metric, SumOfL2

CHUNK_ROWS = 4096  # rows turned to float64 at a time

MAX_COMPONENTS = 31
MAX_KEY_MAGNITUDE = 1e17  # clamping increases no distance, and keeps squares within float32

LOG_STEPS = 16  # of a logarithmic key, per factor of e
KNEES = (16, 26, 56)
"""`SLOPE · Σ min(steps, knee)` is piecewise linear, just below `tanh(steps / LOG_STEPS / 2)`."""
_STEPS = np.arange(1, 256)
SLOPE = float(min(np.tanh(_STEPS / LOG_STEPS / 2) / np.minimum.outer(_STEPS, KNEES).sum(axis=1)))


class KeyProjection(ABC):
    """A map from vectors to keys. Any fit gives exact results; a good one prunes more."""

    metric: Metric
    dtype: ClassVar[type[np.generic]]
    signed: ClassVar[bool]
    """Whether vectors may hold negative numbers."""

    @classmethod
    @abstractmethod
    def fit(cls, metric: Any, sample: NDArray[np.float32]) -> Self: ...

    @classmethod
    @abstractmethod
    def decode(cls, metric: Any, numbers: NDArray[np.float64]) -> Self:
        """Undo `encode`. Numbers past the end are padding."""

    @abstractmethod
    def encode(self) -> NDArray[np.float64]: ...

    @property
    @abstractmethod
    def axis_count(self) -> int:
        """The length of a key."""

    @abstractmethod
    def _project(self, vectors: NDArray[Any]) -> NDArray[Any]: ...

    def compute_keys(self, vectors: NDArray[Any]) -> NDArray[Any]:
        """Return the keys of `vectors`, shape (n, axis_count)."""
        keys = np.empty((len(vectors), self.axis_count), self.dtype)
        for start in range(0, len(vectors), CHUNK_ROWS):
            keys[start : start + CHUNK_ROWS] = self._project(vectors[start : start + CHUNK_ROWS])
        return keys


@dataclass(frozen=True, eq=False)
class PcaProjection(KeyProjection):
    """For each part, its leading principal components and then the norm of the residual.

    All are multiplied by the part's weight. Rotation preserves distances, and two residuals are at
    least as far apart as their norms differ. So the sum of L2 between keys is a lower bound.
    """

    dtype, signed = np.float32, True
    metric: SumOfL2
    mean: NDArray[np.float64]
    bases: tuple[NDArray[np.float64], ...]  # per part, orthonormal columns

    @classmethod
    def fit(cls, metric: SumOfL2, sample: NDArray[np.float32]) -> Self:
        mean = sample.mean(axis=0, dtype=np.float64)
        bases = []
        for part in metric.parts:
            centred = sample[:, part.columns] - mean[part.columns]
            components = np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1]
            bases.append(np.ascontiguousarray(components[:, :MAX_COMPONENTS]))
        return cls(metric, mean, tuple(bases))

    @classmethod
    def decode(cls, metric: SumOfL2, numbers: NDArray[np.float64]) -> Self:
        widths = [part.stop - part.start for part in metric.parts]
        sizes = [metric.dimensions] + [width * min(width, MAX_COMPONENTS) for width in widths]
        mean, *flat, _ = np.split(numbers, np.cumsum(sizes))
        return cls(metric, mean, tuple(f.reshape(w, -1) for f, w in zip(flat, widths, strict=True)))

    def encode(self) -> NDArray[np.float64]:
        return np.concatenate([self.mean, *self.bases], axis=None)

    @cached_property
    def stops(self) -> NDArray[np.int64]:
        """Where each part ends in a key."""
        return np.cumsum([basis.shape[1] + 1 for basis in self.bases])

    @property
    def axis_count(self) -> int:
        return int(self.stops[-1])

    def _project(self, vectors: NDArray[Any]) -> NDArray[Any]:
        columns = []
        for part, basis in zip(self.metric.parts, self.bases, strict=True):
            centred = part.weight * (vectors[:, part.columns] - self.mean[part.columns])
            leading = centred @ basis
            residual_squares = np.vecdot(centred, centred) - np.vecdot(leading, leading)
            columns += [leading, np.sqrt(np.maximum(residual_squares, 0))[:, None]]
        return np.concatenate(columns, axis=1).clip(-MAX_KEY_MAGNITUDE, MAX_KEY_MAGNITUDE)


@dataclass(frozen=True, eq=False)
class LogProjection(KeyProjection):
    """Each number's logarithm in one byte, the most discriminative columns first.

    `|a−b|/(a+b)` is `tanh(|ln a − ln b| / 2)`, so bytes n steps apart, which are at least n − 1
    steps apart before rounding, bound it. Zero maps to 0, more than the last knee from all else.
    """

    dtype, signed = np.uint8, False
    metric: Canberra
    max_value: float  # the number that becomes 255
    order: NDArray[np.intp]

    @classmethod
    def fit(cls, metric: Canberra, sample: NDArray[np.float32]) -> Self:
        max_value = float(sample.max()) or 1.0
        logs = cls(metric, max_value, np.arange(metric.dimensions)).compute_keys(sample)
        spread = np.minimum(np.abs(logs - np.median(logs, axis=0)), KNEES[-1]).mean(axis=0)
        order = np.argsort(-spread * metric.column_weights, kind="stable")
        return cls(metric, max_value, order)

    @classmethod
    def decode(cls, metric: Canberra, numbers: NDArray[np.float64]) -> Self:
        return cls(metric, numbers[0], numbers[1 : 1 + metric.dimensions].astype(np.intp))

    def encode(self) -> NDArray[np.float64]:
        return np.append(self.max_value, self.order)

    @property
    def axis_count(self) -> int:
        return self.metric.dimensions

    def _project(self, vectors: NDArray[Any]) -> NDArray[Any]:
        ordered = vectors.take(self.order, axis=1).astype(np.float64)
        steps = LOG_STEPS * np.log(np.maximum(ordered / self.max_value, 1e-300))
        return np.where(ordered > 0, np.floor(255 + steps).clip(KNEES[-1] + 1, 255), 0)


PROJECTION_BY_METRIC: dict[type, Any] = {SumOfL2: PcaProjection, Canberra: LogProjection}

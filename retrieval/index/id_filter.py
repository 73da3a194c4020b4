"""The ids that a search may return."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from retrieval.errors import InputError


@dataclass(frozen=True, eq=False)
class IdMask:
    """Allows each id for which `is_allowed[id]` is true, and none past the end of the array.

    The array is not copied, so a filter costs nothing to pass, however many ids it allows.
    """

    is_allowed: NDArray[np.bool_]

    def __post_init__(self) -> None:
        array = self.is_allowed
        if not isinstance(array, np.ndarray) or array.dtype != bool or array.ndim != 1:
            raise InputError("is_allowed must be a one-dimensional array of booleans")

    @classmethod
    def from_ids(cls, ids: NDArray[np.int64]) -> Self:
        is_allowed = np.zeros(ids.max() + 1, bool)
        is_allowed[ids] = True
        return cls(is_allowed)

    def list_ids(self) -> NDArray[np.int64]:
        return np.flatnonzero(self.is_allowed)


type IdFilter = IdMask | NDArray[np.int64]

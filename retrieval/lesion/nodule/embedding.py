"""The map from a nodule's features to its descriptor, and the two regressions behind it.

Features give estimates of traits, such as ratings, and of the answers to binary questions about
them. Together these give the probability `p` of each yes.

A descriptor holds these probabilities, then the logarithm of the size and a measure of solidity,
and last a random projection of the features. That tells apart nodules whose estimates agree only
because they are unlike all training cases. The distance is Euclidean.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from retrieval.lesion.nodule.features import get_core_hu, get_log_size
from retrieval.metrics import FloatArray

_KERNEL_GAMMA = 0.4
_RIDGE_PENALTY = 0.7
_NEWTON_STEPS = 25


def compute_kernel(points: FloatArray, centres: FloatArray) -> FloatArray:
    """Return the Gaussian kernel between `points` and `centres`, for a total variance of 1."""
    squares = (points**2).sum(axis=1)[:, None] + (centres**2).sum(axis=1) - 2 * points @ centres.T
    return np.asarray(np.exp(-_KERNEL_GAMMA * squares))


def compute_kernel_basis(points: FloatArray, centres: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return coordinates whose products approximate the kernel, and the map from kernel to them.

    This is Nyström's method, and exact where every point is a centre. The columns rise in weight.
    """
    values, vectors = np.linalg.eigh(compute_kernel(centres, centres))
    to_basis = vectors[:, values > 1e-6] / np.sqrt(values[values > 1e-6])
    return compute_kernel(points, centres) @ to_basis, to_basis


def fit_ridge(
    basis: FloatArray, targets: FloatArray, patients: NDArray[Any]
) -> tuple[FloatArray, FloatArray]:
    """Return the weights, and for each case what a fit without its patient would predict."""
    solved = np.linalg.solve(basis.T @ basis + _RIDGE_PENALTY * np.eye(basis.shape[1]), basis.T)
    weights = solved @ targets
    errors = targets - basis @ weights
    order = np.argsort(patients, kind="stable")
    for rows in np.split(order, np.unique(patients[order], return_index=True)[1][1:]):
        leverage = basis[rows] @ solved[:, rows]
        errors[rows] = np.linalg.solve(np.eye(len(rows)) - leverage, errors[rows])
    return weights, targets - errors


def fit_logistic(inputs: FloatArray, answers: FloatArray, penalties: FloatArray) -> FloatArray:
    """Return weights such that `expit(inputs @ weights)` predicts `answers`, from 0 to 1."""
    weights = np.zeros(inputs.shape[1])
    for _ in range(_NEWTON_STEPS):
        probabilities = expit(inputs @ weights)
        hessian = (inputs.T * (probabilities * (1 - probabilities))) @ inputs + np.diag(penalties)
        gradient = inputs.T @ (probabilities - answers) + penalties * weights
        weights -= np.linalg.solve(hessian, gradient)
    return weights


_MAX_STANDARD_SCORE = 4.0  # so that no outlying feature outweighs the rest
_SIZE_WEIGHT = 1.1
_DENSITY_WEIGHT, _HALF_SOLID_HU, _SOLIDITY_SCALE_HU = 1.0, -400.0, 100.0
_PROJECTION_WEIGHT = 0.035
PROJECTION_DIMENSIONS = 16


def standardise_features(features: FloatArray, mean: FloatArray, scale: FloatArray) -> FloatArray:
    return np.clip((features - mean) / scale, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)


ARRAY_NAMES = ["mean", "scale", "steadying", "centres", "weights", "slopes", "intercepts", "axes"]
ARRAY_NAMES += ["waves"]
"""The key of each field of `Embedding` in a model file. Their order enters the version."""


@dataclass(frozen=True, eq=False)
class Embedding:
    """The arrays of a model, in the order in which they are used."""

    mean: FloatArray
    scale: FloatArray
    damping: FloatArray
    centres: FloatArray
    weights: FloatArray
    slopes: FloatArray
    intercepts: FloatArray
    axes: FloatArray
    projection: FloatArray

    @property
    def dimensions(self) -> int:
        return int(self.axes.shape[1]) + 2 + PROJECTION_DIMENSIONS

    def embed(self, features: FloatArray) -> FloatArray:
        """Return a descriptor for each row of `features`."""
        kernel = compute_kernel(self._damp(features), self.centres)
        return self.build_descriptors(features, kernel @ self.weights)

    def embed_centres(self) -> FloatArray:
        """Return the descriptors of the training cases that are the kernel's centres."""
        standard = np.linalg.solve(self.damping.T, self.centres.T).T
        return self.embed(standard * self.scale + self.mean)

    def build_descriptors(self, features: FloatArray, estimates: FloatArray) -> FloatArray:
        """Return the descriptors of nodules with `features`, and the regression's `estimates`."""
        probabilities = expit(estimates @ self.slopes + self.intercepts)
        solidity = expit((get_core_hu(features) - _HALF_SOLID_HU) / _SOLIDITY_SCALE_HU)
        projected = self._damp(features) @ self.projection[:, :PROJECTION_DIMENSIONS]
        return np.column_stack(
            [
                probabilities @ self.axes,
                _SIZE_WEIGHT * get_log_size(features),
                _DENSITY_WEIGHT * solidity,
                _PROJECTION_WEIGHT * projected,
            ]
        )

    def _damp(self, features: FloatArray) -> FloatArray:
        return standardise_features(features, self.mean, self.scale) @ self.damping

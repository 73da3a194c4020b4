"""Learning the weights of a distance from triplets: an anchor, a similar and a dissimilar case."""

import numpy as np
from numpy.typing import NDArray

from retrieval.errors import InputError
from retrieval.evaluation.ground_truth import MIN_RELEVANT_SIMILARITY, GroundTruth
from retrieval.metrics import Canberra, DescriptorPart, FloatArray

MAX_TRIPLETS = 8000
_MAX_ANCHORS = 2000
_COSTS = (1.0, 10.0, 100.0, 1000.0)  # of the mean hinge loss, against ½‖w‖²
_HINGE_SMOOTHING = 0.05  # the hinge's corner is rounded over this much of the margin


def learn_weights(
    descriptors: NDArray[np.float32], truth: GroundTruth, block_size: int = 1
) -> FloatArray:
    """Return the weights of a `Canberra` distance between `descriptors`, scaled to a mean of 1.

    Each run of `block_size` columns shares one weight. The hinge cost is the one that best orders
    the triplets of every third patient when those patients are held out. Without enough of them,
    it is the lowest.
    """
    column_count = descriptors.shape[1]
    unweighted = Canberra((DescriptorPart("all", 0, column_count),), np.ones(column_count))
    triplets = sample_triplets(truth)
    anchors, near, far = descriptors[triplets.T]
    differences = unweighted.compute_terms(anchors, far) - unweighted.compute_terms(anchors, near)
    differences = differences.reshape(len(differences), -1, block_size).sum(axis=2)

    held_out = truth.patient_indices[triplets] % 3 == 0
    training, validation = differences[~held_out.any(axis=1)], differences[held_out[:, 0]]

    def count_correctly_ordered(cost: float) -> int:
        weights = solve_large_margin_weights(training, cost / len(training))
        return int((validation @ weights > 0).sum())

    cost = max(_COSTS, key=count_correctly_ordered) if len(training) else _COSTS[0]
    weights = solve_large_margin_weights(differences, cost / len(differences)).repeat(block_size)
    # If no column separates similar from dissimilar, all weights are 0, and every case would tie.
    return weights / weights.mean() if weights.any() else unweighted.weights


def sample_triplets(truth: GroundTruth) -> NDArray[np.intp]:
    """Return case indices (anchor, similar, dissimilar), shape (n, 3).

    Only an anchor's more similar half of its similar cases is used, as the less obvious pairs
    would bias the weights. Every anchor gives as many triplets, if it has them.
    """
    rng = np.random.default_rng(0)
    anchors = rng.permutation(len(truth))[:_MAX_ANCHORS]
    triplets = []
    for anchor in anchors:
        similarity = truth.compute_similarities(int(anchor))
        similar = np.flatnonzero(similarity >= MIN_RELEVANT_SIMILARITY)
        dissimilar = np.flatnonzero(similarity < MIN_RELEVANT_SIMILARITY)
        if similar.size and dissimilar.size:
            similar = similar[similarity[similar] >= np.median(similarity[similar])]
            pair_count = similar.size * dissimilar.size
            count = min(pair_count, MAX_TRIPLETS // len(anchors))
            near, far = np.divmod(rng.choice(pair_count, count, replace=False), dissimilar.size)
            triplets.append(np.column_stack([[anchor] * count, similar[near], dissimilar[far]]))
    if not triplets:
        raise InputError("nothing to learn from: no case has both a similar and a dissimilar one")
    return np.concatenate(triplets)


def solve_large_margin_weights(differences: FloatArray, cost: float) -> FloatArray:
    """Return the `w ≥ 0` that minimises `½‖w‖² + cost · Σ max(0, 1 − w·d)`.

    Each row d of `differences` holds a triplet's distance terms to the dissimilar case, minus
    those to the similar one. Smoothing the hinge makes it a differentiable problem with bounds.
    """
    from scipy.optimize import minimize

    def objective(weights: FloatArray) -> tuple[float, FloatArray]:
        shortfall = 1 + _HINGE_SMOOTHING / 2 - differences @ weights
        slope = np.clip(shortfall / _HINGE_SMOOTHING, 0, 1)
        loss = slope @ (shortfall - slope * _HINGE_SMOOTHING / 2)
        return float(weights @ weights / 2 + cost * loss), weights - cost * (slope @ differences)

    start = np.zeros(differences.shape[1])
    bounds = [(0, None)] * len(start)
    options = {"maxiter": 300, "ftol": 1e-7}
    result = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return np.asarray(result.x)

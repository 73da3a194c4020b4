from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import pdist

from retrieval.errors import InputError
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.learning.triplets import learn_weights, sample_triplets, solve_large_margin_weights


def test_training_recovers_planted_weights():
    rng = np.random.default_rng(0)
    planted = np.zeros(48)
    planted[rng.permutation(48)[:8]] = rng.uniform(1, 3, 8)
    descriptors = rng.gamma(2, size=(100, 48)).astype("f")
    distances = pdist(descriptors, "canberra", w=planted)
    similar = distances < np.quantile(distances, 0.15)
    pairs = dict(zip(combinations(range(100), 2), 100.0 * similar, strict=True))

    learned = learn_weights(descriptors, GroundTruth(np.arange(100), pairs=pairs))

    assert np.corrcoef(learned, planted)[0, 1] > 0.97
    assert set(np.argsort(learned)[-8:]) == set(np.flatnonzero(planted))


def test_tied_weights_are_equal_within_each_block():
    descriptors = np.random.default_rng(0).gamma(2, size=(80, 12)).astype("f")
    planted = np.repeat([0, 2, 1], 4)
    distances = pdist(descriptors, "canberra", w=planted)
    similar = distances < np.quantile(distances, 0.15)
    pairs = dict(zip(combinations(range(80), 2), 100.0 * similar, strict=True))

    learned = learn_weights(descriptors, GroundTruth(np.arange(80), pairs=pairs), block_size=4)

    assert not np.ptp(learned.reshape(3, 4), axis=1).any()
    np.testing.assert_allclose(learned, planted, atol=0.15)


@pytest.mark.parametrize("cost", [0.05, 1])
def test_solver_matches_the_problem_with_slack_variables(cost):
    term_differences = np.random.default_rng(1).normal([0.8, 0.3, 0, -0.5], 1, (30, 4))
    margins = np.hstack([term_differences, np.eye(30)])
    exact = minimize(
        lambda v: v[:4] @ v[:4] / 2 + cost * v[4:].sum(),
        np.ones(34),
        method="SLSQP",
        bounds=[(0, None)] * 34,
        constraints={"type": "ineq", "fun": lambda v: margins @ v - 1},
    )
    weights = solve_large_margin_weights(term_differences, cost)
    np.testing.assert_allclose(weights, exact.x[:4], atol=0.03)
    assert weights.min() == 0


def test_triplets_join_different_patients_by_their_labels():
    labels = np.array(["a", "a", "a", "b", "b", ""])
    patients = np.array([0, 0, 1, 2, 3, 4])
    anchor, near, far = sample_triplets(GroundTruth(patients, labels)).T
    assert (labels[anchor] == labels[near]).all()
    assert (labels[anchor] != labels[far]).all()
    assert (patients[anchor] != patients[near]).all()
    assert 5 not in far


def test_single_class_gives_no_triplets():
    with pytest.raises(InputError, match="nothing to learn from"):
        sample_triplets(GroundTruth(np.arange(4), np.full(4, "a")))


def test_cases_that_do_not_differ_keep_uniform_weights():
    truth = GroundTruth(np.arange(4), np.array(["a", "a", "b", "b"]))
    assert (learn_weights(np.ones((4, 5), "f"), truth) == 1).all()

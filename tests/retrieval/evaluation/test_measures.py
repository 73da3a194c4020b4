from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, ndcg_score

from retrieval import InputError
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.evaluation.measures import compute_chance_scores, estimate_mean, score_rankings


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_measures_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    patients, labels = rng.integers(12, size=24), rng.choice(["a", "b"], 24)
    ratings, table = rng.integers(1, 3, (24, 8)).astype(float), rng.random((24, 24))
    scores = score_rankings(
        GroundTruth(patients, labels, ratings), table.__getitem__
    ).get_main_measures()
    for query in range(3):
        others = patients != patients[query]
        differences, negated_distances = (
            np.abs(ratings - ratings[query]).sum(axis=1)[others],
            -table[query, others],
        )
        gains = np.maximum(0, 8 - differences)
        assert scores["MAP"][query] == pytest.approx(
            average_precision_score(differences <= 4, negated_distances)
        )
        assert scores["nDCG@10"][query] == pytest.approx(
            ndcg_score([gains], [negated_distances], k=10)
        )
        first = labels[others][np.argsort(-negated_distances)[:5]]
        assert scores["P@5"][query] == pytest.approx(np.mean(first == labels[query]))


def test_chance_is_the_mean_over_all_rankings():
    pairs = {(0, 1): 100, (0, 2): 50, (3, 0): 25, (0, 4): 0}
    truth = GroundTruth(np.arange(5), pairs=pairs)
    all_scores = [
        score_rankings(truth, lambda _, o=o: np.array([9, *o])) for o in permutations(range(4))
    ]
    for name, expected in compute_chance_scores(truth).get_main_measures().items():
        assert np.mean(
            [scores.get_main_measures()[name][0] for scores in all_scores]
        ) == pytest.approx(expected[0])


def test_unjudged_pairs_and_queries_without_relevant_cases_are_omitted():
    truth = GroundTruth(np.arange(5), pairs={(0, 3): 49, (0, 4): 50})
    scores = score_rankings(truth, lambda _: np.arange(5.0))
    assert scores.hits[0, :3].tolist() == [3, 4, -1]
    np.testing.assert_array_equal(scores.average_precision, [0.5, np.nan, np.nan, np.nan, 1])
    assert estimate_mean(scores.average_precision, truth).mean == 0.75


def test_precision_at_each_recall():
    truth = GroundTruth(np.arange(5), np.array(list("aabba")))
    curve = score_rankings(truth, lambda _: np.arange(5.0)).precision_at_recall[0]
    assert curve.tolist() == [1] * 5 + [0.5] * 5


def test_ties_do_not_favour_the_order_of_the_rows():
    truth = GroundTruth(np.arange(400), np.repeat(["a", "b"], 200))
    precision = score_rankings(truth, lambda _: np.zeros(400)).average_precision
    assert precision[:200].mean() == pytest.approx(0.5, abs=0.06)


def test_the_interval_does_not_shrink_with_more_queries_of_the_same_patients():
    values = np.random.default_rng(0).normal(size=100)
    once = estimate_mean(values, GroundTruth(np.arange(100)))
    assert once.high - once.low == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.15)
    assert estimate_mean(values.repeat(9), GroundTruth(np.arange(100).repeat(9))) == pytest.approx(
        once
    )


@given(st.lists(st.integers(0, 30)))
def test_a_patient_is_in_one_fold_and_no_fold_is_empty(extra_patients):
    patients = np.array([*range(5), *extra_patients])
    folds = GroundTruth(patients).assign_folds()
    assert set(folds) == set(range(5))
    assert len(set(zip(patients, folds, strict=True))) == len(set(patients))


def test_a_subset_keeps_its_judgements():
    truth = GroundTruth(np.arange(4), pairs={(0, 1): 10, (1, 3): 80, (2, 3): 30})
    np.testing.assert_array_equal(
        truth.subset([3, 1, 0]).compute_similarities(1), [0.8, np.nan, 0.1]
    )


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (GroundTruth(np.arange(3)), "nothing says"),
        (GroundTruth(np.arange(3), np.array(["a", "a", ""])), "one class only"),
        (GroundTruth(np.arange(3), np.array(["a", "b", "c"])), "nothing to find"),
        (GroundTruth(np.arange(3), pairs={(0, 1): 100}), "every judged pair is alike"),
        (GroundTruth(np.zeros(3), np.array(["a", "b", "a"])), "too few patients"),
    ],
)
def test_uninformative_ground_truth_is_refused(truth, message):
    with pytest.raises(InputError, match=message):
        truth.check_informative()

"""A method that only memorises must gain nothing from the way it is scored."""

import numpy as np
import pytest

from retrieval import METHODS, Box, Volume
from retrieval.contract import DescriptorSpace, LesionMethod
from retrieval.evaluation.experiment import build_fixed_ranker, build_unbiased_ranker, jitter_boxes
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.learning.cases import LazyCase, Trainable
from retrieval.learning.fitting import fit_method
from retrieval.learning.training import train_method
from retrieval.lesion import vector_methods
from retrieval.metrics import DescriptorPart, SumOfL2
from retrieval.model import ModelSource
from retrieval.table import MethodEntry

CT = Volume(np.zeros((2, 2, 2), np.int16), np.eye(4))
# A box's width is its patient's number and its height tells the patient's two lesions apart.
CASES = [LazyCase(lambda n=n: (CT, Box((0, 0, 0), (n // 2, n % 2, 1)))) for n in range(80)]
TRUTH = GroundTruth(np.arange(80) // 2, np.array(list("aabb" * 20)))


class MemorizingMethod(LesionMethod, Trainable):
    """Knows the label of each patient that it was fitted on, and nothing of any other."""

    def __init__(self, models):
        self.known = models["memorizer"]["known"]
        self.space = DescriptorSpace("1", SumOfL2((DescriptorPart("label", 0, 1),)), np.zeros(1))

    def describe(self, volume, box):
        return np.float32([self.known[int(box.widths[0])]])

    def describe_case(self, case):
        return self.describe(*case.load())

    @classmethod
    def fit(cls, cases, truth, models):
        known = np.zeros(40)
        known[truth.patients] = np.where(truth.labels == "a", 1, -1)
        return {"memorizer": {"known": known}}


@pytest.fixture(autouse=True)
def register_memorizing_method(monkeypatch):
    monkeypatch.setattr(vector_methods, "MemorizingMethod", MemorizingMethod, raising=False)
    monkeypatch.setitem(
        METHODS, "memorizer", MethodEntry("lesion", "vector_methods:MemorizingMethod", "")
    )


def fit_first_cases(count):
    blank = ModelSource(fitted={"memorizer": {"known": np.zeros(40)}})
    return fit_method("memorizer", blank, CASES[:count], TRUTH.subset(range(count)))


def compute_map(ranker):
    return ranker.score(CASES, TRUTH).average_precision.mean()


@pytest.mark.parametrize("are_comparable", [True, False])
def test_a_model_that_has_seen_the_patients_is_refitted(monkeypatch, are_comparable):
    monkeypatch.setattr(MemorizingMethod, "are_fits_comparable", are_comparable)
    models = fit_first_cases(80)
    assert compute_map(build_fixed_ranker("memorizer", models, TRUTH)) == 1
    ranker = build_unbiased_ranker("memorizer", models, CASES, TRUTH)
    assert "refitted" in ranker.model_note
    assert compute_map(ranker) < 0.6


def test_model_fitted_on_other_patients_is_not_refitted():
    ranker = build_unbiased_ranker(
        "memorizer", fit_first_cases(40), CASES[40:], TRUTH.subset(range(40, 80))
    )
    assert "seen none" in ranker.model_note


def test_score_is_flagged_if_seen_model_cannot_be_refitted():
    ranker = build_unbiased_ranker(
        "memorizer", fit_first_cases(3), CASES[:8], TRUTH.subset(range(8))
    )
    assert ranker.model_note.startswith("TOO HIGH: its model has seen 2 of these patients")


def test_training_compares_on_the_patients_that_neither_model_has_seen():
    comparison = train_method("memorizer", fit_first_cases(59), CASES, TRUTH).comparison
    assert (comparison.patient_count, comparison.current_had_seen) == (10, 0)
    assert comparison.current.mean < 0.7


def test_training_cases_of_current_model_are_omitted_as_hits():
    # It takes every new patient for an "a", and has the known "a"s to show for it.
    known = np.where(np.arange(40) < 30, TRUTH.labels[::2] != "a", 0)
    current = ModelSource(
        fitted={"memorizer": {**fit_first_cases(60)["memorizer"], "known": known}}
    )
    assert train_method("memorizer", current, CASES, TRUTH).comparison.gain == (0, 0, 0)


def test_model_does_not_pass_with_too_few_patients():
    truth = GroundTruth(TRUTH.patients, np.array([*"aaaa", *map(str, range(76))]))
    trial = train_method("memorizer", fit_first_cases(2), CASES, truth)
    assert not trial.passed and "too few patients: 2" in trial.verdict


def test_a_worse_model_does_not_pass():
    trial = train_method("memorizer", fit_first_cases(80), CASES, TRUTH)
    assert not trial.passed
    assert trial.comparison.current_had_seen == 40


def test_training_omits_inapplicable_cases(monkeypatch):
    monkeypatch.setattr(MemorizingMethod, "learns_from", staticmethod(CASES[:30].__contains__))
    assert train_method("memorizer", fit_first_cases(2), CASES, TRUTH).case_count == 30
    assert (
        train_method("memorizer", fit_first_cases(2), CASES[30:], TRUTH.subset(range(30, 80)))
        is None
    )


def test_jitter_moves_each_face_by_up_to_max_fraction():
    box = Box((0, 0, 0), (10, 20, 40))
    moved = [case.load()[1] for case in jitter_boxes([LazyCase(lambda: (CT, box))] * 200, 0.15)]
    fractions = (np.array([(b.low, b.high) for b in moved]) - (box.low, box.high)) / box.widths
    np.testing.assert_allclose(fractions.max(axis=0), 0.145, atol=0.005)
    np.testing.assert_allclose(fractions.min(axis=0), -0.145, atol=0.005)

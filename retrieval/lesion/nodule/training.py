"""Fitting an `Embedding` to boxes and ground truth. It needs no masks."""

from dataclasses import dataclass
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag, polar
from scipy.special import expit

from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Box, Volume
from retrieval.learning.cases import LazyCases
from retrieval.lesion.nodule.embedding import (
    PROJECTION_DIMENSIONS,
    Embedding,
    compute_kernel_basis,
    fit_logistic,
    fit_ridge,
    standardise_features,
)
from retrieval.lesion.nodule.features import extract_features
from retrieval.metrics import FloatArray

STEPS_PER_RATING = 4
_MAX_CLASSES = 64
_CLASS_AXES = 8
_CLASS_WEIGHT = 1.0  # a change of class counts as one step in one rating
_PAIR_AXES = 8
_PAIR_PENALTY = 0.2


@dataclass(frozen=True, eq=False)
class BinaryQuestions:
    """Ground truth as yes-or-no questions, which similar nodules answer alike.

    A rating from 1 to 5 becomes "above 1?" to "above 4?", so that the difference of two ratings is
    the number of differing answers. A class becomes "of this class?".

    `answers[case, question]`, from 0 to 1, is about column `trait_indices[question]` of `traits`.
    `axes[question]` is the displacement of the descriptor for a yes. It depends little on the
    cases, so that fits on different folds are comparable.
    """

    traits: FloatArray
    answers: FloatArray
    trait_indices: NDArray[np.intp]
    axes: FloatArray


def find_judged_cases(truth: GroundTruth) -> NDArray[np.intp]:
    """Return the indices of the cases that the kind of ground truth with precedence covers."""
    if truth.pairs:
        return np.unique(list(truth.pairs))
    if truth.ratings is not None:
        return np.flatnonzero(np.isfinite(truth.ratings).all(axis=1))
    return np.flatnonzero(truth.labels != "")


def build_questions(truth: GroundTruth, points: FloatArray) -> BinaryQuestions:
    """Return the questions for `truth`, whose cases must all be judged. `points` are features."""
    groups = []
    if truth.pairs:
        groups.append(_build_rating_questions(_fit_pair_traits(truth, points)))
    elif truth.ratings is not None:
        groups.append(_build_rating_questions(truth.ratings))
    if truth.labels is not None:
        groups.append(_build_class_questions(truth.labels))
    starts = np.cumsum([0] + [group.traits.shape[1] for group in groups[:-1]])
    return BinaryQuestions(
        np.hstack([group.traits for group in groups]),
        np.hstack([group.answers for group in groups]),
        np.hstack([group.trait_indices + starts[i] for i, group in enumerate(groups)]),
        block_diag(*(group.axes for group in groups)),
    )


def _build_rating_questions(traits: FloatArray) -> BinaryQuestions:
    """Cut the one scale that all traits share into equal steps."""
    grades = (traits - traits.min()) / (np.ptp(traits) or 1) * STEPS_PER_RATING
    answers = np.clip(grades[..., None] - np.arange(STEPS_PER_RATING), 0, 1)
    count = answers[0].size
    trait_indices = np.arange(count) // STEPS_PER_RATING
    return BinaryQuestions(grades, answers.reshape(-1, count), trait_indices, np.eye(count))


def _build_class_questions(labels: NDArray[np.str_]) -> BinaryQuestions:
    """Ask about the commonest classes. An unlabelled case answers as the average case does."""
    known = labels != ""
    names, counts = np.unique(labels[known], return_counts=True)
    names = names[np.argsort(-counts, kind="stable")[:_MAX_CLASSES]]
    answers = (labels[:, None] == names).astype(np.float64)
    answers[~known] = answers.sum(axis=0) / max(known.sum(), 1)
    # A class's axis comes from its name, so it is unchanged when a fold lacks another class.
    generators = (np.random.default_rng(crc32(name.encode())) for name in names)
    axes = np.reshape([rng.normal(size=_CLASS_AXES) for rng in generators], (-1, _CLASS_AXES))
    axes = polar(axes)[0] * np.sqrt(_CLASS_WEIGHT / 2)
    return BinaryQuestions(answers, answers, np.arange(len(names)), axes)


def _fit_pair_traits(truth: GroundTruth, points: FloatArray) -> FloatArray:
    """Return `points` under a projection in which a pair's distance predicts its score."""
    from scipy.optimize import minimize

    first, second = np.transpose(list(truth.pairs))
    similarities = np.array(list(truth.pairs.values())) / 100
    start = np.random.default_rng(0).normal(size=(points.shape[1], _PAIR_AXES))

    def loss(flat: FloatArray) -> tuple[float, FloatArray]:
        bias, projection = flat[0], flat[1:].reshape(start.shape)
        projected = points @ projection
        differences = projected[first] - projected[second]
        distances = np.sqrt((differences**2).sum(axis=1) + 0.1)
        logits = bias - distances
        errors = expit(logits) - similarities
        gradients, by_case = differences * (errors / distances)[:, None], np.zeros_like(projected)
        np.add.at(by_case, first, -gradients)
        np.add.at(by_case, second, gradients)
        penalty = _PAIR_PENALTY * len(similarities) ** 0.5
        value = np.sum(np.logaddexp(0, logits) - similarities * logits)
        value += penalty * np.sum(projection**2) / 2
        return value, np.append(errors.sum(), points.T @ by_case + penalty * projection)

    solution = minimize(loss, np.append(0, start), jac=True, method="L-BFGS-B")
    projection = solution.x[1:].reshape(start.shape)
    # Every rotation of it is as good, so take the one nearest to the start.
    return np.asarray(points @ projection @ polar(projection.T @ start)[0])


_MAX_CENTRES = 1000  # beyond this many cases, time and memory grow in proportion to them
_JITTER = 0.15
_MAX_JITTERED_CASES = 2000
_DAMPING_STRENGTH = 2.0
_OWN_PENALTY, _OTHER_PENALTY, _ANSWER_PENALTY, _INTERCEPT_PENALTY = 0.5, 100.0, 1.0, 0.01
_PROJECTION_SCALE = 2.5


def fit_embedding(cases: LazyCases, truth: GroundTruth) -> tuple[Embedding, FloatArray]:
    """Return the embedding, and the cases' descriptors from estimates made without them."""
    features = np.array([case.compute_cached(extract_features) for case in cases])
    mean, scale = features.mean(axis=0), features.std(axis=0) + 1e-3
    shuffled = np.random.default_rng(0).permutation(len(cases))
    standard, sampled = standardise_features(features, mean, scale), shuffled[:_MAX_JITTERED_CASES]
    jittered = np.array([cases[i].compute_cached(_extract_jittered_features) for i in sampled])
    changes = standardise_features(jittered, mean, scale) - standard[sampled, None]
    damping = _fit_damping(standard, changes)
    points = standard @ damping

    questions = build_questions(truth, points)
    centres = points[shuffled[:_MAX_CENTRES]]
    basis, to_basis = compute_kernel_basis(points, centres)
    targets = np.hstack([questions.traits, questions.answers])
    weights, estimates = fit_ridge(basis, targets - targets.mean(axis=0), truth.patient_indices)
    # Probabilities are fitted on held-out predictions, or they would be overconfident.
    slopes, intercepts = _fit_calibration(estimates, questions)
    shape = len(mean), PROJECTION_DIMENSIONS
    projection = np.random.default_rng(0).normal(0, _PROJECTION_SCALE, shape)
    regression = centres, to_basis @ weights, slopes, intercepts
    embedding = Embedding(mean, scale, damping, *regression, questions.axes, projection)
    return embedding, embedding.build_descriptors(features, estimates)


def _extract_jittered_features(volume: Volume, box: Box) -> FloatArray:
    """Return the nodule's features in two jittered boxes, shape (2, features)."""
    seed = np.floor(np.multiply(box.widths, 100) + 0.4137).astype(int)  # each case has its own
    offsets = np.random.default_rng(seed).uniform(-_JITTER, _JITTER, (2, 3)) * box.widths
    faces = np.array([box.low, box.high])
    return np.array([extract_features(volume, Box(*faces + sign * offsets)) for sign in (1, -1)])


def _fit_damping(standard: FloatArray, changes: FloatArray) -> FloatArray:
    """Return the matrix that damps the `changes` caused by jitter, for a total variance of 1."""
    changes = changes.reshape(-1, standard.shape[1])
    variances, directions = np.linalg.eigh(changes.T @ changes / len(changes))
    damping = directions / np.sqrt(1 + _DAMPING_STRENGTH * variances) @ directions.T
    return np.asarray(damping / np.sqrt((standard @ damping).var(axis=0).sum() + 1e-9))


def _fit_calibration(
    estimates: FloatArray, questions: BinaryQuestions
) -> tuple[FloatArray, FloatArray]:
    """Fit each probability freely to its own trait and answer, and weakly to the other traits."""
    scale = estimates.std(axis=0) + 1e-6
    inputs = np.column_stack([estimates / scale, np.ones(len(estimates))])
    trait_count = questions.traits.shape[1]
    weights = np.zeros((inputs.shape[1], len(questions.trait_indices)))
    for question, own_trait in enumerate(questions.trait_indices):
        used = [*range(trait_count), trait_count + question, -1]
        penalties = np.array([_OTHER_PENALTY] * trait_count + [_ANSWER_PENALTY, _INTERCEPT_PENALTY])
        penalties[own_trait] = _OWN_PENALTY
        answers = questions.answers[:, question]
        weights[used, question] = fit_logistic(inputs[:, used], answers, penalties)
    return weights[:-1] / scale[:, None], weights[-1]

"""NODULE: lung nodules are close when alike in size, density and radiologists' likely ratings."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from retrieval.contract import QUANTILES, DescriptorSpace, LesionMethod
from retrieval.errors import InputError
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Box, Volume
from retrieval.learning.cases import LazyCase, LazyCases, Trainable, fit_reference
from retrieval.lesion.lung import is_in_lung
from retrieval.lesion.nodule.embedding import ARRAY_NAMES, Embedding
from retrieval.lesion.nodule.features import extract_features
from retrieval.lesion.nodule.patch import MARGIN_MM
from retrieval.lesion.nodule.training import STEPS_PER_RATING, find_judged_cases, fit_embedding
from retrieval.metrics import Descriptor, DescriptorPart, FloatArray, SumOfL2
from retrieval.model import ModelSource, NamedModels, get_reference_site, hash_arrays

REVISION = 3
"""Of the features and the embedding."""
_FORMAT_1_REVISION = 2
"""Its models have the same features and regressions, and a `reference` of another distance."""


class Nodule(LesionMethod, Trainable):
    name = "nodule"
    site = "lung"
    margin_mm = MARGIN_MM

    def __init__(self, models: ModelSource) -> None:
        model = models[self.name]
        revision = model.get("revision")
        is_complete = {*ARRAY_NAMES, "reference"} <= model.keys()
        if not is_complete or revision not in (REVISION, _FORMAT_1_REVISION):
            raise InputError("the nodule model is not of this release: remove it, then train")
        arrays = [model[name] for name in ARRAY_NAMES]
        self._embedding = embedding = Embedding(*arrays)
        version = f"{REVISION}-{hash_arrays(*arrays)}"
        facets = _build_facets(embedding, [str(name) for name in model.get("ratings", ())])
        metric, site = _build_metric(embedding), get_reference_site(model)
        reference = model["reference"]
        if revision == _FORMAT_1_REVISION:
            distances = metric.compute_pairwise_distances(embedding.embed_centres().astype("f4"))
            reference = np.quantile(distances[np.triu_indices(len(distances), 1)], QUANTILES)
        self.space = DescriptorSpace(version, metric, reference, facets, site)

    def describe(self, volume: Volume, box: Box) -> Descriptor:
        return self._embed(extract_features(volume, box))

    def describe_case(self, case: LazyCase[Any]) -> Descriptor:
        return self._embed(case.compute_cached(extract_features))

    def _embed(self, features: FloatArray) -> Descriptor:
        return np.asarray(self._embedding.embed(features[None])[0], dtype=np.float32)

    @classmethod
    def learns_from(cls, case: LazyCase[Any]) -> bool:
        return case.compute_cached(is_in_lung)

    @classmethod
    def fit(cls, cases: LazyCases, truth: GroundTruth, models: ModelSource) -> NamedModels:
        if truth.kind == "none":
            raise InputError("NODULE learns from labels, ratings or pairs, and none are given")
        truth.check_informative()
        judged_indices = find_judged_cases(truth)
        truth = truth.subset(judged_indices)
        embedding, held_out = fit_embedding([cases[i] for i in judged_indices], truth)
        model = dict(zip(ARRAY_NAMES, astuple(embedding), strict=True))
        model["reference"] = fit_reference(_build_metric(embedding), list(held_out), truth)
        model["ratings"] = np.array(truth.rating_names if truth.kind == "ratings" else (), str)
        return {cls.name: model | {"revision": np.array(REVISION)}}


def _build_facets(embedding: Embedding, ratings: Sequence[str]) -> tuple[DescriptorPart, ...]:
    """Labels and pair scores have no names of their own, so they count as one facet."""
    starts = [STEPS_PER_RATING * index for index in range(len(ratings) + 1)]
    size_column = embedding.axes.shape[1]
    bounds = [*starts, *range(size_column, size_column + 3), embedding.dimensions]
    names = [*ratings, "judgements", "size", "density", "other features"]
    facets = map(DescriptorPart, names, bounds[:-1], bounds[1:], strict=True)
    return tuple(facet for facet in facets if facet.start < facet.stop)


def _build_metric(embedding: Embedding) -> SumOfL2:
    return SumOfL2((DescriptorPart("appearance", 0, embedding.dimensions),))

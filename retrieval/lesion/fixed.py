"""The base of the methods of Kriegel et al.: fixed descriptors, with fitted distance scales."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from retrieval.contract import QUANTILES, DescriptorSpace, LesionMethod
from retrieval.errors import InputError
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Box, Volume
from retrieval.learning.cases import LazyCase, LazyCases, Trainable, compute_pair_distances
from retrieval.metrics import Descriptor, DescriptorPart, FloatArray, Metric, SumOfL2
from retrieval.model import ModelSource, NamedModels, get_reference_site, hash_arrays

REVISION = 1
"""Increment this with any change to the code that changes one of these descriptors."""


class FixedMethod(LesionMethod, Trainable):
    """Its model holds `scales`, which divide the parts' distances, and `reference`."""

    parts: ClassVar[tuple[tuple[str, int, float], ...]]
    """The name, the length and the weight of each part, in the descriptor's order."""
    metric_class: ClassVar[Callable[..., Metric]] = SumOfL2

    def __init__(self, models: ModelSource) -> None:
        model = models[self.name]
        scales = model.get("scales", np.empty(0))
        is_valid = scales.shape == (len(self.parts),) and (np.isfinite(scales) & (scales > 0)).all()
        if not is_valid or "reference" not in model:
            raise InputError(f"{self.name}.npz is not a model of {self.name.upper()}")
        version = f"{self.name}-{REVISION}-{hash_arrays(scales)}"
        metric, site = self._build_metric(scales), get_reference_site(model)
        self.space = DescriptorSpace(version, metric, model["reference"], reference_site=site)

    @staticmethod
    @abstractmethod
    def describe(volume: Volume, box: Box) -> Descriptor: ...

    def describe_case(self, case: LazyCase[Box]) -> Descriptor:
        return case.compute_cached(self.describe)

    @classmethod
    def fit_changes_ranking(cls) -> bool:
        return len(cls.parts) > 1

    @classmethod
    def fit(cls, cases: LazyCases, truth: GroundTruth, models: ModelSource) -> NamedModels:
        """Scale a combination's parts by the deviation of their distances. It needs no labels."""
        scales = np.ones(len(cls.parts))
        descriptors = [case.compute_cached(cls.describe) for case in cases]
        distances = compute_pair_distances(cls._build_metric(scales), descriptors, truth.patients)
        if cls.fit_changes_ranking():
            deviations = distances.std(axis=0) / [weight for *_, weight in cls.parts]
            # A part that never varies, as when all boxes are of one size, keeps its scale.
            scales = np.where(deviations > 1e-6, deviations, models[cls.name]["scales"])
        reference = np.quantile((distances / scales).sum(axis=1), QUANTILES)
        return {cls.name: {"scales": scales, "reference": reference}}

    @classmethod
    def _build_metric(cls, scales: FloatArray) -> Metric:
        parts, start = [], 0
        for (name, length, weight), scale in zip(cls.parts, scales, strict=True):
            parts.append(DescriptorPart(name, start, start + length, weight / float(scale)))
            start += length
        return cls.metric_class(tuple(parts))

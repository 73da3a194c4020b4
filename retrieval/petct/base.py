"""The base of the PET-CT methods: thorax → features → descriptors, and model fitting."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from retrieval.contract import DescriptorSpace, PetCtMethod, SliceDescription, StudyDescription
from retrieval.errors import InputError
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Volume
from retrieval.learning.cases import LazyCase, LazyCases, Trainable, fit_reference
from retrieval.learning.triplets import learn_weights
from retrieval.metrics import Canberra, Descriptor, DescriptorPart, Metric
from retrieval.model import ModelArrays, ModelSource, NamedModels, get_reference_site, hash_arrays
from retrieval.petct.grid import FloatImage
from retrieval.petct.thorax import Thorax, ThoraxLayout, find_thorax

REVISION = 1
"""Increment this with any change to the code that changes a descriptor."""

type StudyVectors = tuple[Descriptor, FloatImage]  # the study's descriptor, and a row per slice


@dataclass(frozen=True)
class _Extraction[Features]:
    """Extracts a case's features. Equal for methods with the same `extract`, to share the cache."""

    extract: Callable[[Thorax], Features]

    def __call__(self, ct: Volume, suv: Volume) -> tuple[ThoraxLayout, Features]:
        thorax = find_thorax(ct, suv)
        return thorax.layout, self.extract(thorax)


class ThoraxMethod[Features](PetCtMethod, Trainable):
    """Its model has its name, and holds a codebook, and weights and a reference per space."""

    are_fits_comparable = False
    parts: ClassVar[tuple[DescriptorPart, ...]]
    learns_weights: ClassVar[bool] = False

    def __init__(self, models: ModelSource) -> None:
        self._model = model = models[self.name]
        try:
            self.space, self.slice_space = self._build_space("study"), self._build_space("slice")
        except KeyError as error:
            raise InputError(f"the {self.name} model lacks the array {error}") from error
        if model["study_weights"].shape != (self.parts[-1].stop,):
            raise InputError(f"the {self.name} model was fitted for another method")

    @staticmethod
    @abstractmethod
    def extract(thorax: Thorax) -> Features:
        """Return what no model changes. Methods that inherit this share its result."""

    @classmethod
    @abstractmethod
    def fit_codebook(cls, studies: Sequence[Features]) -> ModelArrays: ...

    @classmethod
    @abstractmethod
    def compute_slice_descriptors(
        cls, codebook: ModelArrays, layout: ThoraxLayout, features: Features
    ) -> FloatImage:
        """Return one descriptor per slice."""

    @classmethod
    def compute_descriptors(
        cls, codebook: ModelArrays, layout: ThoraxLayout, features: Features
    ) -> StudyVectors:
        """Return the study's descriptor, its slices' mean by origin SUV, and the slices'."""
        slices = cls.compute_slice_descriptors(codebook, layout, features)
        return np.average(slices, axis=0, weights=layout.origin_suv).astype(np.float32), slices

    @classmethod
    def build_metric(cls, weights: NDArray[np.float64]) -> Metric:
        return Canberra(cls.parts, weights)

    def describe_study(self, ct: Volume, suv: Volume) -> StudyDescription:
        return self.describe_thorax(find_thorax(ct, suv))

    def describe_thorax(self, thorax: Thorax) -> StudyDescription:
        """Describe a thorax from `find_thorax`. Methods given the same one share their work."""
        layout, key = thorax.layout, thorax.layout.key_slice
        features = thorax.compute_cached(self.extract)
        study, rows = self.compute_descriptors(self._model, layout, features)
        slices = tuple(self._describe_slice(row, layout, index) for index, row in enumerate(rows))
        suv_max = layout.focus_suv_max or slices[key].suv_max
        has_focus = layout.focus_suv_max is not None
        return StudyDescription(study, slices, slices[key].origin, suv_max, has_focus)

    def describe_case(self, case: LazyCase[Any]) -> Descriptor:
        layout, features = case.compute_cached(_Extraction(self.extract))
        return self.compute_descriptors(self._model, layout, features)[0]

    @classmethod
    def fit(cls, cases: LazyCases, truth: GroundTruth, models: ModelSource) -> NamedModels:
        studies = [case.compute_cached(_Extraction(cls.extract)) for case in cases]
        codebook = cls.fit_codebook([features for _, features in studies])
        vectors = [cls.compute_descriptors(codebook, *study) for study in studies]
        spaces = cls.fit_spaces([layout for layout, _ in studies], vectors, truth)
        return {cls.name: {**codebook, **spaces}}

    @classmethod
    def fit_spaces(
        cls,
        layouts: Sequence[ThoraxLayout],
        vectors: Sequence[StudyVectors],
        truth: GroundTruth,
        block_size: int = 1,
    ) -> ModelArrays:
        """Fit on whole studies, and on each one's key slice. With no judgements, weights are 1.

        Each run of `block_size` columns shares one weight.
        """
        by_space = {
            "study": [study for study, _ in vectors],
            "slice": [v[1][layout.key_slice] for layout, v in zip(layouts, vectors, strict=True)],
        }
        model: dict[str, NDArray[Any]] = {}
        for space, descriptors in by_space.items():
            weights = np.ones(cls.parts[-1].stop)
            if cls.learns_weights and truth.kind != "none":
                weights = learn_weights(np.array(descriptors), truth, block_size)
            reference = fit_reference(cls.build_metric(weights), descriptors, truth)
            model |= {f"{space}_weights": weights, f"{space}_reference": reference}
        return model

    def _describe_slice(self, vector: Descriptor, layout: ThoraxLayout, z: int) -> SliceDescription:
        return SliceDescription(vector, layout.get_origin_mm(z), float(layout.suv_max[z]))

    def _build_space(self, space: str) -> DescriptorSpace:
        model, metric = self._model, self.build_metric(self._model[f"{space}_weights"])
        digest = hash_arrays(*(model[key] for key in sorted(model) if key != "seen"))
        version, reference = f"{REVISION}-{space}-{digest}", model[f"{space}_reference"]
        return DescriptorSpace(version, metric, reference, reference_site=get_reference_site(model))

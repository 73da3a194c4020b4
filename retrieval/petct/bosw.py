"""Baseline: a bag of SIFT words (BoSW), 16 from the CT and 16 from the PET."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from skimage.feature import SIFT

from retrieval.metrics import DescriptorPart
from retrieval.model import ModelArrays
from retrieval.petct.base import ThoraxMethod
from retrieval.petct.grid import FloatImage
from retrieval.petct.thorax import Thorax, ThoraxLayout
from retrieval.petct.words import WORD_COUNT, find_nearest_words, fit_codebook

_SIFT_LENGTH = 128
# What SIFT takes for the step from black to white.
_CONTRAST_HU, _CONTRAST_SUV = np.float32(1200), np.float32(10)
_PARTS = DescriptorPart("ct", 0, WORD_COUNT), DescriptorPart("pet", WORD_COUNT, 2 * WORD_COUNT)


@dataclass(frozen=True, eq=False)
class Keypoints:
    slices: NDArray[np.intp]
    descriptors: NDArray[np.uint8]

    def sample(self, count: int, rng: np.random.Generator) -> FloatImage:
        return rng.permutation(self.descriptors)[:count].astype(np.float32)


type KeypointsByModality = dict[str, Keypoints]


class Bosw(ThoraxMethod[KeypointsByModality]):
    name = "bosw"
    parts = _PARTS

    @staticmethod
    def extract(thorax: Thorax) -> KeypointsByModality:
        return {
            "ct": _detect_keypoints(thorax.hu / _CONTRAST_HU),
            "pet": _detect_keypoints(thorax.suv / _CONTRAST_SUV),
        }

    @classmethod
    def fit_codebook(cls, studies: Sequence[KeypointsByModality]) -> ModelArrays:
        model: dict[str, NDArray[Any]] = {}
        for part in _PARTS:
            codebook = fit_codebook([study[part.name] for study in studies], Keypoints.sample)
            model |= {f"{part.name}_{key}": array for key, array in codebook.items()}
        return model

    @classmethod
    def compute_slice_descriptors(
        cls, codebook: ModelArrays, layout: ThoraxLayout, features: KeypointsByModality
    ) -> FloatImage:
        counts = np.zeros((len(layout.z_mm), 2 * WORD_COUNT), dtype=np.float32)
        for part in _PARTS:
            arrays = {key.removeprefix(f"{part.name}_"): codebook[key] for key in codebook}
            points = features[part.name]
            words = find_nearest_words(arrays, points.descriptors.astype(np.float32))
            np.add.at(counts, (points.slices, part.start + words), 1)
        return counts


class WeightedBosw(Bosw):
    name = "bosw_w"
    learns_weights = True


def _detect_keypoints(images: FloatImage) -> Keypoints:
    by_slice = [_extract_sift_descriptors(image) for image in images]
    slices = np.repeat(np.arange(len(by_slice)), list(map(len, by_slice)))
    return Keypoints(slices, np.concatenate(by_slice))


def _extract_sift_descriptors(image: FloatImage) -> NDArray[np.uint8]:
    sift = SIFT(upsampling=1, n_octaves=3)
    try:
        sift.detect_and_extract(image)
    except RuntimeError:  # how scikit-image says that it found no keypoint
        return np.empty((0, _SIFT_LENGTH), dtype=np.uint8)
    return np.asarray(sift.descriptors, dtype=np.uint8)

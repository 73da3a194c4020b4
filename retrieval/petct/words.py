"""Visual words: Gabor texture of the patches of CT and PET, quantised by a k-means codebook."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from retrieval.errors import InputError
from retrieval.model import ModelArrays, hash_arrays
from retrieval.petct.grid import FloatImage
from retrieval.petct.thorax import PATCH_SIZE, Thorax

WORD_COUNT = 16

_MAX_CODEBOOK_SAMPLES = 30_000
_MAX_CODEBOOK_STUDIES = 300


def fit_codebook[Study](
    studies: Sequence[Study], sample: Callable[[Study, int, np.random.Generator], FloatImage]
) -> ModelArrays:
    """Cluster feature rows by k-means. `sample(study, n, rng)` draws up to n rows of a study."""
    from sklearn.cluster import KMeans

    rng = np.random.default_rng(0)
    sampled = rng.permutation(len(studies))[:_MAX_CODEBOOK_STUDIES]
    row_count = _MAX_CODEBOOK_SAMPLES // len(sampled)
    rows = np.concatenate([sample(studies[i], row_count, rng) for i in sampled])
    if len(np.unique(rows[:, :6], axis=0)) < WORD_COUNT:
        raise InputError(f"too little texture in the studies to find {WORD_COUNT} visual words")
    scaling = fit_scaling(rows)
    clusters = KMeans(WORD_COUNT, n_init=1, max_iter=50, random_state=0)
    clusters.fit(standardise_rows(scaling, rows))
    return {**scaling, "words": clusters.cluster_centers_.astype(np.float32)}


def fit_scaling(rows: FloatImage) -> ModelArrays:
    deviations = rows.std(axis=0, dtype=np.float64).astype(np.float32)
    return {"mean": rows.mean(axis=0), "scale": np.where(deviations > 0, deviations, 1)}


def standardise_rows(scaling: ModelArrays, rows: FloatImage) -> FloatImage:
    return np.asarray((rows - scaling["mean"]) / scaling["scale"], dtype=np.float32)


def find_nearest_words(codebook: ModelArrays, rows: FloatImage) -> NDArray[np.intp]:
    """Return each row's nearest word. Standardising is folded into one matrix product."""
    words = codebook["words"]
    slopes = words / codebook["scale"]
    offsets = slopes @ codebook["mean"] + (words**2).sum(axis=1) / 2
    return np.asarray((rows @ slopes.T - offsets).argmax(axis=1))


KERNEL_SIZE = 13
WAVELENGTHS = 4 * np.sqrt(2) ** np.arange(6)
"""In pixels. The longest outgrow the kernel, and so carry brightness as well as texture."""
ANGLES = np.radians([0, 45, 90, 135])

_KERNEL_RADIUS = KERNEL_SIZE // 2


@cache
def build_gabor_kernels() -> NDArray[np.float64]:
    """Return the real, even kernels, one octave wide, shape (24, 13, 13)."""
    y, x = np.mgrid[-_KERNEL_RADIUS : _KERNEL_RADIUS + 1, -_KERNEL_RADIUS : _KERNEL_RADIUS + 1]
    bank = []
    for wavelength in WAVELENGTHS:
        envelope = np.exp(-(x**2 + y**2) / (2 * (0.56 * wavelength) ** 2))
        for angle in ANGLES:
            along = x * np.cos(angle) + y * np.sin(angle)
            bank.append(envelope / envelope.sum() * np.cos(2 * np.pi * along / wavelength))
    return np.array(bank)


def apply_gabor_filters(images: FloatImage) -> FloatImage:
    """Return `Σ σ·G / Σ σ` over the 24 responses G of each image [n, y, x], padded with zeros.

    Filtering is linear, so the weighted sum is a single filter, and Parseval's theorem gives
    every σ from the image's one spectrum.
    """
    count, rows, columns = images.shape
    full = rows + 2 * _KERNEL_RADIUS, columns + 2 * _KERNEL_RADIUS
    size = fft.next_fast_len(full[0]), 2 * fft.next_fast_len((full[1] + 1) // 2, real=True)
    gains = _compute_kernel_spectra(size)
    spectra = fft.rfft2(images, size)
    power = spectra.real**2 + spectra.imag**2
    power[..., 1:-1] *= 2  # these columns stand for their mirror images too
    squares = power.reshape(count, -1) @ (gains**2).T / np.prod(size) / np.prod(full)
    means = spectra[:, :1, 0].real * gains[:, 0] / np.prod(full)
    deviations = np.sqrt(np.maximum(squares - means**2, 0))
    weights = deviations / np.maximum(deviations.sum(axis=1, keepdims=True), 1e-30)
    spectra *= (weights.astype(np.float32) @ gains).reshape(spectra.shape)
    return np.asarray(fft.irfft2(spectra, size)[:, :rows, :columns])


def _compute_kernel_spectra(size: tuple[int, int]) -> FloatImage:
    """Return the kernels' spectra, which are real since the kernels are even; one to a row."""
    padded = np.zeros((len(build_gabor_kernels()), *size), dtype=np.float32)
    padded[:, :KERNEL_SIZE, :KERNEL_SIZE] = build_gabor_kernels()
    spectra = fft.rfft2(np.roll(padded, (-_KERNEL_RADIUS, -_KERNEL_RADIUS), axis=(1, 2)))
    return np.ascontiguousarray(spectra.real).reshape(len(padded), -1)


# Steps to the eight neighbours: backwards, and outwards from the midline.
_BACKWARDS, _OUTWARDS = np.delete(np.indices((3, 3)).reshape(2, -1) - 1, 4, axis=1)
_BATCH_SIZE = 2048


@dataclass(frozen=True, eq=False)
class PatchStatistics:
    """Mean, minimum and maximum of filtered CT, then PET, in each patch: [z, y, x, 6]."""

    statistics: FloatImage
    positions: NDArray[np.int16]
    """Slice, row and column of the patches inside the thorax, shape (n, 3)."""
    _words: dict[str, NDArray[np.int8]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_thorax(cls, thorax: Thorax) -> Self:
        statistics = []
        for images in thorax.hu, thorax.suv:
            filtered = apply_gabor_filters(images)
            offsets = np.ndindex(PATCH_SIZE, PATCH_SIZE)
            pixels = np.array([filtered[:, y::PATCH_SIZE, x::PATCH_SIZE] for y, x in offsets])
            statistics += [pixels.mean(axis=0), pixels.min(axis=0), pixels.max(axis=0)]
        positions = np.argwhere(thorax.layout.inside).astype(np.int16)
        return cls(np.stack(statistics, axis=-1), positions)

    def compute_features(self, positions: NDArray[np.int16], correlated: bool) -> FloatImage:
        """Return 6 numbers a patch or, with their products with the neighbours' 6, 294.

        Neighbours are ordered lateral and medial, so a patch and its mirror image agree.
        """
        z, y, x = positions.T
        centre: FloatImage = self.statistics[z, y, x]
        if not correlated:
            return centre
        _, rows, columns, _ = self.statistics.shape
        outwards = np.where(x < columns // 2, -1, 1)[:, None] * _OUTWARDS
        neighbours = self.statistics[
            z[:, None],
            np.clip(y[:, None] + _BACKWARDS, 0, rows - 1),
            np.clip(x[:, None] + outwards, 0, columns - 1),
        ]
        products = centre[:, :, None] * neighbours.reshape(len(centre), 1, -1)
        return np.hstack([centre, products.reshape(len(centre), -1)])

    def sample(self, count: int, rng: np.random.Generator, correlated: bool) -> FloatImage:
        positions = self.positions[rng.permutation(len(self.positions))[:count]]
        return self.compute_features(positions, correlated)

    def assign_words(self, codebook: ModelArrays) -> NDArray[np.int8]:
        """Return each patch's word [z, y, x], or -1 outside the thorax."""
        if (key := hash_arrays(codebook["words"])) not in self._words:
            correlated = len(codebook["mean"]) > self.statistics.shape[-1]
            words = np.full(self.statistics.shape[:3], -1, dtype=np.int8)
            for positions in np.array_split(self.positions, len(self.positions) // _BATCH_SIZE + 1):
                features = self.compute_features(positions, correlated)
                words[*positions.T] = find_nearest_words(codebook, features)
            self._words[key] = words
        return self._words[key]

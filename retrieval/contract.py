"""The interface of a method. Each is constructed as `cls(models)`, from `retrieval.table`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from retrieval.errors import InputError
from retrieval.geometry import Box, Point, Volume
from retrieval.metrics import Descriptor, DescriptorPart, Descriptors, Metric, SumOfL2
from retrieval.units import check_hounsfield_units, check_suv_units

MIN_CLOSENESS = 0.9
"""A hit counts as close when it is closer than this fraction of the reference pairs."""

MAX_SIZE_RATIO = 1.5
"""Two lesions are not close if their long axes differ by a greater factor."""

MIN_REFERENCE_PATIENTS = 50
"""Closeness is calibrated only on the real cases of at least this many patients."""

type DensityClass = Literal["solid", "part-solid", "ground-glass"]
type MarginClass = Literal["smooth", "irregular", "ill-defined"]

QUANTILES = np.linspace(0, 1, 1001)


@dataclass(frozen=True, eq=False)
class DescriptorSpace:
    """A set of mutually comparable descriptors, and their metric.

    `version` changes with any code or model that changes a descriptor or a distance. `reference`
    holds the `QUANTILES` of the distance between training cases of different patients. `facets`
    name ranges of columns where the metric is a single Euclidean distance, and so has one part.
    `reference_site` is the site of those cases: "" unless they are real, enough and of one site.
    """

    version: str
    metric: Metric
    reference: NDArray[np.float64]
    facets: tuple[DescriptorPart, ...] = ()
    reference_site: str = ""

    def closeness(self, distance: float) -> float:
        """Return the fraction of reference pairs, from 0 to 1, farther apart than `distance`."""
        return 1 - int(np.searchsorted(self.reference, distance)) / len(self.reference)

    def get_max_distance(self, min_closeness: float) -> float:
        """Return the greatest distance whose `closeness` is at least `min_closeness`."""
        count = len(self.reference)
        index = np.count_nonzero(1 - np.arange(count + 1) / count >= min_closeness) - 1
        return float(self.reference[index]) if index < count else np.inf

    def split_distance(self, query: Descriptor, hit: Descriptor) -> dict[str, float]:
        """Return the distance from `query` to `hit` as named terms that add up to it.

        The terms are the metric's parts, or else `facets` in proportion to their squared distance.
        """
        parts, distances = self.metric.parts, self.metric.compute_part_distances(query, [hit])[0]
        if self.facets:
            squares = SumOfL2(self.facets).compute_part_distances(query, [hit])[0] ** 2
            parts, distances = self.facets, distances.sum() * squares / (squares.sum() or 1)
        return {part.name: float(term) for part, term in zip(parts, distances, strict=True)}


class Method(ABC):
    name: str
    space: DescriptorSpace
    site: ClassVar[str] = ""
    """The only site that it is made for, if any. A query at that site has hits only there."""

    @staticmethod
    def list_partition_lines(half: Box, origin: Point) -> list[tuple[int, Point, Point]]:
        """Return the lines that explain a slice, each as its level and two ends in patient mm."""
        return []

    @property
    def version(self) -> str:
        return self.space.version

    @property
    def metric(self) -> Metric:
        return self.space.metric

    def distances(self, descriptor: Descriptor, descriptors: Descriptors) -> NDArray[np.float64]:
        """Return the distance from `descriptor` to each of `descriptors`, shape (n,).

        Raises `InputError` for a wrong shape, NaN or infinity.
        """
        query = self._convert_array(descriptor, "descriptor")
        if self.metric.descriptor_ndim == 1 and query.shape == (1, self.metric.dimensions):
            query = query[0]
        self._check_shape(query.shape, "descriptor")
        return self.metric.distances(query, self._convert_descriptors(descriptors))

    def compute_pairwise_distances(self, descriptors: Descriptors) -> NDArray[np.float64]:
        """Return the symmetric matrix of the distances among `descriptors`, shape (n, n).

        Raises `InputError` for a wrong shape, NaN or infinity.
        """
        return self.metric.compute_pairwise_distances(self._convert_descriptors(descriptors))

    def _convert_descriptors(self, descriptors: Descriptors) -> Descriptors:
        if self.metric.descriptor_ndim == 2:
            sets = [self._convert_array(item, "descriptors") for item in descriptors]
            for shape in {item.shape for item in sets}:
                self._check_shape(shape, "each item of descriptors")
            return sets
        is_object_array = isinstance(descriptors, np.ndarray) and descriptors.dtype == object
        rows = list(descriptors) if is_object_array else descriptors
        matrix = self._convert_array(rows, "descriptors")
        if matrix.size:
            self._check_shape(np.atleast_2d(matrix).shape[1:], "each item of descriptors")
        return matrix.reshape(-1, self.metric.dimensions)

    def _convert_array(self, values: Descriptors, parameter: str) -> Descriptor:
        try:
            array = np.asarray(values)
            is_finite = np.isfinite(array).all()
        except (TypeError, ValueError) as error:
            raise InputError(f"{parameter} must be numbers in rows of equal length") from error
        if not is_finite:
            raise InputError(f"{parameter} must be finite, but holds NaN or infinity")
        return array

    def _check_shape(self, shape: tuple[int, ...], parameter: str) -> None:
        dimensions, ndim = self.metric.dimensions, self.metric.descriptor_ndim
        if len(shape) != ndim or shape[-1] != dimensions or 0 in shape:
            expected = f"({dimensions},)" if ndim == 1 else f"(slices, {dimensions})"
            raise InputError(
                f"{self.name.upper()} has rows of {dimensions} numbers: "
                f"{parameter} must have shape {expected}, not {shape}"
            )


class LesionMethod(Method):
    margin_mm: float = 0.0
    """How far beyond the box `describe` reads. A crop with this margin gives the same result."""

    @abstractmethod
    def describe(self, volume: Volume, box: Box) -> Descriptor:
        """Describe the lesion in `box` of a CT in HU."""


@dataclass(frozen=True, eq=False)
class SliceDescription:
    """One axial slice of the thorax. Its `origin`, in patient mm, is its hottest patch."""

    descriptor: Descriptor
    origin: Point
    suv_max: float


@dataclass(frozen=True, eq=False)
class StudyDescription:
    """A PET-CT's thorax. `origin` and `suv_max` are those of its main focus.

    `has_focus` is false where nothing in the chest stands out, as in a normal study.
    """

    descriptor: Descriptor
    slices: tuple[SliceDescription, ...]
    origin: Point
    suv_max: float
    has_focus: bool


class PetCtMethod(Method):
    slice_space: DescriptorSpace
    """The space of slice descriptors; `space` is that of whole studies."""

    @abstractmethod
    def describe_study(self, ct: Volume, suv: Volume) -> StudyDescription:
        """Describe a CT in HU and its PET in SUVbw, each on its own grid, whole and by slice."""

    def describe(self, ct: Volume, suv: Volume) -> Descriptor:
        """Return the descriptor of the whole study."""
        check_hounsfield_units(ct)
        check_suv_units(suv)
        return self.describe_study(ct, suv).descriptor

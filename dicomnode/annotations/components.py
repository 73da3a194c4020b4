"""The connected components of a segment, found frame by frame so that no whole volume is held.

Frames without a plane position take their geometry from their source images. Which of them are
adjacent is known only once those are received, so they are stored as masks and split at placement.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet

from dicomnode.annotations.collector import MarkCollector
from dicomnode.annotations.locating import MarkLocator, StackSpace
from dicomnode.annotations.model import Mark, MarkShape, PlanarMask, SegmentMask
from dicomnode.annotations.references import ReferencedInstance, list_frames
from dicomnode.annotations.shapes import reduce_to_shape
from dicomnode.imaging.layout import convert_pixels_to_mm
from retrieval.errors import InputError
from retrieval.geometry import to_point

_PIXEL_CORNERS = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
_PIXEL_CENTRES = [(1.5, 0.5), (0.5, 1.5), (0.5, 0.5)]  # second column, second row, first pixel
# Frames this many median steps apart are not joined. Nearer gaps are judged on the scan's slices.
_MAX_STEP_RATIO = 2.5
_MIN_VOXELS = 10


@dataclass(frozen=True)
class FrameCrop:
    """The part of a frame that holds a segment, from the (row, column) `start`."""

    pixels: NDArray[Any]
    start: tuple[int, int]
    affine: NDArray[np.float64]  # takes the frame's (column, row, 1) to patient mm
    sources: list[ReferencedInstance]


@dataclass(frozen=True)
class _PlanarRegion:
    crop: FrameCrop
    mask: NDArray[np.bool_]
    start: tuple[int, int]  # in the frame

    def compute_outline(self) -> MarkShape:
        """Return the outer edge of its pixels."""
        rows = np.arange(len(self.mask))
        first = self.mask.argmax(axis=1)
        last = self.mask.shape[1] - 1 - self.mask[:, ::-1].argmax(axis=1)
        centres = np.column_stack([np.r_[first, last[::-1]], np.r_[rows, rows[::-1]]])
        corners = (centres[:, None] + self.start[::-1] + _PIXEL_CORNERS).reshape(-1, 2)
        return reduce_to_shape(corners @ self.crop.affine[:, :2].T + self.crop.affine[:, 2])

    def pack_mask(self) -> PlanarMask:
        affine, (rows, columns) = self.crop.affine, self.mask.shape
        geometry_mm = affine @ (*self.start[::-1], 1), affine[:, 1], affine[:, 0]
        origin, row_step, column_step = map(to_point, geometry_mm)
        packed_bits = np.packbits(self.mask).tobytes()
        return PlanarMask(origin, row_step, column_step, (rows, columns), packed_bits)


@dataclass(frozen=True)
class SegmentComponent:
    regions: list[_PlanarRegion]

    @property
    def voxel_count(self) -> int:
        return sum(int(np.count_nonzero(region.mask)) for region in self.regions)

    @property
    def sources(self) -> list[ReferencedInstance]:
        return [source for region in self.regions for source in region.crop.sources]

    def build_mark(self, template: Mark) -> Mark:
        """Return `template` with this component's geometry."""
        shapes = tuple(region.compute_outline() for region in self.regions)
        sections = tuple(region.pack_mask() for region in self.regions)
        return replace(template, shapes=shapes, sections=sections)


def find_components(
    crops: Sequence[FrameCrop], threshold: float, segment: int | None, collector: MarkCollector
) -> list[SegmentComponent]:
    """Return the components of the pixels that reach `threshold`, the largest first.

    Any but the largest is dropped if it is below the minimum size. `crops` must not be empty.
    """
    normal = np.cross(*crops[0].affine[:, :2].T)
    depths = np.array([crop.affine[:, 2] @ normal for crop in crops]) / np.linalg.norm(normal)
    steps = np.diff(np.unique(depths.round(2)))
    max_step_mm = _MAX_STEP_RATIO * median_low(steps.tolist() or [1.0])
    regions: list[_PlanarRegion] = []
    disjoint_set = DisjointSet()

    def label_crops() -> Iterator[tuple[float, FrameCrop, NDArray[np.int32]]]:
        for index in np.argsort(depths, kind="stable"):
            crop = crops[index]
            labels, count = ndimage.label(crop.pixels >= threshold, np.ones((3, 3)))
            collector.count_work("content items", count)
            first_index = len(regions)
            for label, window in enumerate(ndimage.find_objects(labels), 1):
                collector.count_work("pixels to decode", labels[window].size)
                start = crop.start[0] + window[0].start, crop.start[1] + window[1].start
                regions.append(_PlanarRegion(crop, labels[window] == label, start))
                disjoint_set.add(len(regions) - 1)
            yield depths[index], crop, np.where(labels, labels + first_index - 1, -1)

    for (depth, crop, labels), (next_depth, next_crop, next_labels) in pairwise(label_crops()):
        if next_depth - depth <= max_step_mm:
            for pair in _find_overlaps(labels, next_labels, _compute_offset(crop, next_crop)):
                disjoint_set.merge(*pair)
    components = [SegmentComponent([regions[i] for i in sorted(s)]) for s in disjoint_set.subsets()]
    components.sort(key=lambda component: -component.voxel_count)
    count = max(1, sum(component.voxel_count >= _MIN_VOXELS for component in components))
    if count < len(components):
        collector.add_note(f"passed over specks under {_MIN_VOXELS} voxels in segment {segment}")
    return components[:count]


def _compute_offset(crop: FrameCrop, other: FrameCrop) -> NDArray[np.int64]:
    """Return the (row, column) in one crop at which another starts; frames may be shifted."""
    start_mm = other.affine @ (*other.start[::-1], 1) - crop.affine[:, 2]
    column_row = np.linalg.lstsq(crop.affine[:, :2], start_mm)[0]
    return np.asarray(np.rint(column_row[::-1].clip(-1e6, 1e6)).astype(np.int64) - crop.start)


def _find_overlaps(
    labels: NDArray[np.int32], others: NDArray[np.int32], offset: NDArray[np.int64]
) -> list[list[int]]:
    """Return the pairs of labels that overlap. The background label is -1."""
    low, high = np.maximum(offset, 0), np.minimum(labels.shape, offset + others.shape)
    if (low >= high).any():
        return []
    below = labels[tuple(map(slice, low, high, strict=True))]
    above = others[tuple(map(slice, low - offset, high - offset, strict=True))]
    both = (below >= 0) & (above >= 0)
    pairs = np.unique(below[both].astype(np.int64) << 32 | above[both])
    return [[pair >> 32, pair & 0xFFFFFFFF] for pair in pairs.tolist()]


def create_mask(crop: FrameCrop, threshold: float, image_shape: tuple[int, int]) -> SegmentMask:
    """Return the pixels of `crop` that reach `threshold`, on its one source image."""
    if len(crop.sources) != 1 or len(crop.sources[0].frames) > 1:
        raise InputError("its frames have neither a plane position nor exactly one source image")
    [source] = crop.sources
    rows, columns = crop.pixels.shape
    packed_bits = np.packbits(crop.pixels >= threshold).tobytes()
    frame = source.frames[0] if source.frames else None
    return SegmentMask(source.uid, frame, image_shape, crop.start, (rows, columns), packed_bits)


def resolve_masks(mark: Mark, study: MarkLocator, collector: MarkCollector) -> Iterator[Mark]:
    """Yield a mark in patient mm for each component of `mark.masks` on a stack of `study`."""
    crops: dict[StackSpace, list[FrameCrop]] = defaultdict(list)
    for mask in mark.masks:
        if located := study.find_slice(mask.image_uid, mask.frame):
            scan, source_slice = located
            if mask.image_shape != (image_shape := (scan.stack.rows, scan.stack.columns)):
                raise InputError(
                    f"its frames have no plane position, and Rows x Columns is {mask.image_shape}, "
                    f"expected the source image's {image_shape}"
                )
            across, down, origin = convert_pixels_to_mm(scan.stack, source_slice, _PIXEL_CENTRES)
            affine = np.column_stack([across - origin, down - origin, origin])
            bits = np.unpackbits(np.frombuffer(mask.packed_bits, np.uint8), count=prod(mask.shape))
            source = ReferencedInstance(mask.image_uid, frames=(mask.frame,) if mask.frame else ())
            crops[scan].append(FrameCrop(bits.reshape(mask.shape), mask.start, affine, [source]))
    for scan, scan_crops in crops.items():
        for component in find_components(scan_crops, 1, mark.segment, collector):
            target = replace(
                mark.target,
                series_uid=scan.stack.series_uid,
                frame_of_reference_uid=scan.stack.frame_of_reference_uid,
                image_uids=tuple(dict.fromkeys(source.uid for source in component.sources)),
                image_frames=list_frames(component.sources),
            )
            collector.count_work("marks")
            collector.count_work("figures", len(component.regions))
            yield component.build_mark(replace(mark, target=target, masks=()))

"""Loads a stack in HU or SUVbw onto a regular grid, decoding only the slices that are needed."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from threading import Lock
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import ArrayLike
from pydicom import Dataset

from dicomnode.dicom.decoder import PixelArray, decode_greyscale_frame
from dicomnode.dicom.decoding_threads import map_on_threads
from dicomnode.dicom.transfer_syntaxes import NATIVE_SYNTAXES
from dicomnode.dicom.values import get_integer, get_string, get_transfer_syntax, get_value
from dicomnode.imaging import layout
from dicomnode.imaging.model import DatasetOpener, ImageReference, Slice, Stack
from dicomnode.imaging.retained import PixelRegion, RetainedImage
from retrieval.errors import InputError
from retrieval.geometry import MAX_VOXELS, Box, Volume

_MAX_FILLED_GAP_MM = 15.0  # a wider gap is left empty
AIR_HU = -1000
MIN_HU = -1024  # most scanners store nothing lower; the rest are clipped to match
_PADDING_HU = -1500  # no noise reaches this far below air, so these pixels were never scanned

_INT16 = np.iinfo(np.int16)
_CACHE_BYTES = 128 << 20  # 256 slices of 512 × 512
_FORMAT_KEYWORDS = ("BitsAllocated", "BitsStored", "PixelRepresentation")

type _Weights = dict[int, np.float32]
WHOLE_IMAGE: PixelRegion = np.s_[:, :]


def load_volume(
    stack: Stack, open_dataset: DatasetOpener, around: Box | None = None, margin_mm: ArrayLike = 0.0
) -> Volume:
    """Return the stack in HU or SUVbw: all of it, or the part within `margin_mm` of `around`.

    A part has exactly the voxels that the whole has there. Raises InputError if a slice is missing
    from `around`. Elsewhere a narrow gap is interpolated and a wide one is left empty, so after
    loading the whole, call `layout.check_no_gap` on the region that is measured.
    """
    whole = part = layout.compute_grid(stack)
    if around is not None:
        whole.crop(around)  # raises if only the margin would reach the scan
        layout.check_no_gap(stack, around)
        part = whole.crop(around.padded(margin_mm))
    shape = part.voxels.shape
    if shape[0] * stack.rows * stack.columns > MAX_VOXELS:
        raise InputError(
            f"the volume is too large: {shape[0]} slices of {stack.rows} × {stack.columns}, "
            f"past the limit of {MAX_VOXELS:,} voxels"
        )
    indices, region = _locate_part(whole, part)
    planes = _PlaneLoader(stack, open_dataset, whole, region)
    voxels: PixelArray = np.empty(shape, np.int16 if stack.modality == "CT" else np.float32)
    with planes.load(indices) as loaded_planes:
        for offset, plane in enumerate(loaded_planes):
            voxels = voxels.astype(np.result_type(voxels, plane), copy=False)
            voxels[offset] = plane
    return Volume(voxels, part.affine)


def list_read_regions(stack: Stack, box: Box) -> list[tuple[Slice, PixelRegion]]:
    """Return the images, and the region of each, that `load_volume` reads to cover `box`."""
    whole = layout.compute_grid(stack)
    indices, region = _locate_part(whole, whole.crop(box))
    return _PlaneLoader(stack, lambda _: Dataset(), whole, region).list_read_regions(indices)


def _locate_part(whole: Volume, part: Volume) -> tuple[range, PixelRegion]:
    first, top, left = np.rint(whole.to_indices(part.affine[:3, 3])).astype(int).tolist()
    count, rows, columns = part.voxels.shape
    return range(first, first + count), np.s_[top : top + rows, left : left + columns]


def load_slice(
    stack: Stack, index: int, open_dataset: DatasetOpener, allow_preview: bool = True
) -> Volume:
    """Return one stored slice for display, not resampled, as a volume one voxel thick.

    With `allow_preview`, a released image is exact only within its crops, and coarse elsewhere.
    """
    stack_slice, affine = stack.slices[index], layout.compute_slice_affine(stack, index)
    dataset = open_dataset(stack_slice.image.sop_instance_uid)
    if allow_preview and isinstance(dataset, RetainedImage):
        return Volume(dataset.render_preview(stack, stack_slice.image, affine)[None], affine)
    return Volume(read_pixels(stack, stack_slice, dataset)[None], affine)


def read_pixels(
    stack: Stack, stack_slice: Slice, dataset: Dataset, region: PixelRegion = WHOLE_IMAGE
) -> PixelArray:
    """Return `region` of a slice as [row, column], in HU (int16 where exact) or SUVbw (float32).

    Raises InputError, naming the image, if `dataset` cannot be decoded.
    """
    image, slope, intercept = stack_slice.image, stack_slice.slope, stack_slice.intercept
    if isinstance(dataset, RetainedImage):
        return dataset.read_region(stack, image, region)
    try:
        decode = _decode_cached if _is_compressed(dataset) else _decode_stored
        stored = decode(stack, image, dataset)
    except MemoryError:  # not an input error
        raise
    except Exception as error:  # each decoder raises its own types
        reason = " ".join(str(error).split())[:160] or type(error).__name__
        message = f"pixels cannot be decoded in image {image.sop_instance_uid}: {reason}"
        raise InputError(message) from error
    if stack.modality != "CT":
        return _rescale_to_float(stored[region], slope, intercept)
    rescaled = _rescale_to_hu(stored[region], slope, intercept)
    if rescaled.min() < MIN_HU:
        np.putmask(rescaled, rescaled <= _PADDING_HU, AIR_HU)
        np.maximum(rescaled, MIN_HU, out=rescaled)
    if padding := _find_padding(stored, stack_slice, dataset):
        rescaled[(stored[region] >= padding[0]) & (stored[region] <= padding[1])] = AIR_HU
    is_integral = float(slope).is_integer() and float(intercept).is_integer()
    is_exact = is_integral and rescaled.max() <= _INT16.max
    return rescaled.astype(np.int16, copy=False) if is_exact else rescaled


def _rescale_to_float(stored: PixelArray, slope: float, intercept: float) -> PixelArray:
    rescaled = stored.astype(np.float32)
    rescaled *= slope
    rescaled += intercept
    return rescaled


def _rescale_to_hu(stored: PixelArray, slope: float, intercept: float) -> PixelArray:
    """Return a new array. The usual rescale needs no floats, which take three times as long."""
    if slope == 1 and float(intercept).is_integer():
        low, high = int(stored.min()), int(stored.max())
        if max(map(abs, (low, high, intercept, low + intercept, high + intercept))) <= _INT16.max:
            return np.add(stored, int(intercept), dtype=np.int16, casting="unsafe")
    return _rescale_to_float(stored, slope, intercept)


def _is_compressed(dataset: Dataset) -> bool:
    return get_transfer_syntax(dataset) not in NATIVE_SYNTAXES


def _decode_stored(stack: Stack, image: ImageReference, dataset: Dataset) -> PixelArray:
    return decode_greyscale_frame(dataset, (image.frame or 1) - 1, (stack.rows, stack.columns))


def _get_cache_key(stack: Stack, image: ImageReference, dataset: Dataset) -> Hashable:
    """Return all that an image's stored values depend on: a corrected image keeps its UID."""
    pixel_hash = hash(get_value(dataset, "PixelData"))
    pixel_format = (get_string(dataset, keyword) for keyword in _FORMAT_KEYWORDS)
    return image, stack.rows, stack.columns, pixel_hash, *pixel_format


# A reader scrolls through the slices that a mark is then grown on, described by and drawn from.
_slice_cache: LRUCache[Any, PixelArray] = LRUCache(_CACHE_BYTES, lambda stored: stored.nbytes)
_decode_cached = cached(_slice_cache, _get_cache_key, Lock())(_decode_stored)


def _find_padding(stored: PixelArray, item: Slice, dataset: Dataset) -> tuple[int, int] | None:
    """Return the range of stored values outside the field of view, if they are not yet air."""
    first = get_integer(dataset, "PixelPaddingValue")
    if first is None:
        return None
    last = get_integer(dataset, "PixelPaddingRangeLimit")
    # The cast corrects a value written as unsigned for signed pixels.
    low, high = np.sort(np.array([first, first if last is None else last]).astype(stored.dtype))
    corners = stored[np.ix_([0, -1], [0, -1])]
    is_bright = corners * float(item.slope) + item.intercept > AIR_HU
    # A value that is not in the corners is left from before a rescale, and now means tissue.
    return (low, high) if ((corners >= low) & (corners <= high) & is_bright).sum() > 1 else None


class _PlaneLoader:
    """Loads one region of each plane of a stack's grid, and decodes each slice once."""

    def __init__(
        self, stack: Stack, open_dataset: DatasetOpener, grid: Volume, region: PixelRegion
    ) -> None:
        self._stack, self._region = stack, region
        self._indices = grid.to_indices(layout.get_positions(stack))  # of each slice's first pixel
        self._tolerances = [layout.compute_grid_tolerance(step_mm) for step_mm in grid.spacing]
        self._fill_value = np.int16(AIR_HU if stack.modality == "CT" else 0)
        gaps = layout.find_gaps(stack)
        self._wide_gaps = {g.after_index for g in gaps if g.high_mm - g.low_mm > _MAX_FILLED_GAP_MM}
        # A series that was sent twice, or has two phases with equal headers.
        self._is_duplicated = 2 * sum(bool(item.twins) for item in stack.slices) > len(stack.slices)
        self._open = lru_cache(maxsize=2)(open_dataset)

    @contextmanager
    def load(self, planes: range) -> Iterator[Iterator[PixelArray]]:
        """Yield the planes in order. Compressed slices are decoded on several threads."""
        weights_by_plane = [self._get_slice_weights(plane) for plane in planes]
        indices = sorted(set().union(*weights_by_plane))
        slices = [(index, image) for index in indices for image in self._get_images(index)]
        # Lazy, so that on one thread each file is opened just before it is decoded.
        opened = ((index, image, self._open(image.sop_instance_uid)) for index, image in slices)
        use_threads = len(slices) > 1 and _is_compressed(self._open(slices[0][1].sop_instance_uid))
        with map_on_threads(lambda item: self._decode(*item), opened, use_threads) as decoded:
            aligned = ((index, self._align_slice(index, decoded)) for index in indices)
            yield self._interpolate(weights_by_plane, aligned)

    def list_read_regions(self, planes: range) -> list[tuple[Slice, PixelRegion]]:
        indices = sorted(set().union(*map(self._get_slice_weights, planes)))
        return [self._locate_read(i, image) for i in indices for image in self._get_images(i)]

    def _locate_read(self, index: int, image: ImageReference) -> tuple[Slice, PixelRegion]:
        region = WHOLE_IMAGE if self._needs_whole_image(index) else self._region
        return replace(self._stack.slices[index], image=image), region

    def _get_slice_weights(self, plane: int) -> _Weights:
        """Return the weight of each slice in `plane`, by index; empty in a wide gap."""
        levels, tolerance = self._indices[:, 0], self._tolerances[0]
        nearest = int(np.abs(levels - plane).argmin())
        if abs(levels[nearest] - plane) <= tolerance or not levels[0] < plane < levels[-1]:
            return {nearest: np.float32(1)}
        below = int(np.searchsorted(levels, plane)) - 1
        if below in self._wide_gaps:
            return {}
        fraction = np.float32((plane - levels[below]) / (levels[below + 1] - levels[below]))
        return {below: 1 - fraction, below + 1: fraction}

    def _interpolate(
        self, weights_by_plane: list[_Weights], decoded_slices: Iterator[tuple[int, PixelArray]]
    ) -> Iterator[PixelArray]:
        recent: dict[int, PixelArray] = {}
        for weights in weights_by_plane:
            while not weights.keys() <= recent.keys():
                index, pixels = next(decoded_slices)
                recent = {i: array for i, array in recent.items() if i == index - 1}
                recent[index] = pixels
            if len(weights) == 2:
                below, above = (recent[index] * weight for index, weight in weights.items())
                yield below + above
            else:
                yield recent[next(iter(weights))] if weights else np.asarray(self._fill_value)

    def _get_images(self, index: int) -> tuple[ImageReference, ...]:
        stack_slice = self._stack.slices[index]
        return stack_slice.image, *(stack_slice.twins if self._is_duplicated else ())

    def _is_aligned(self, index: int) -> bool:
        return bool((np.abs(self._indices[index, 1:]) <= self._tolerances[1:]).all())

    def _needs_whole_image(self, index: int) -> bool:
        return len(self._get_images(index)) > 1 or not self._is_aligned(index)

    def _decode(self, index: int, image: ImageReference, dataset: Dataset) -> PixelArray:
        stack_slice, region = self._locate_read(index, image)
        return read_pixels(self._stack, stack_slice, dataset, region)

    def _align_slice(self, index: int, decoded: Iterator[PixelArray]) -> PixelArray:
        """Return the region of a slice, whose images are the next ones in `decoded`."""
        pixels, *duplicates = islice(decoded, len(self._get_images(index)))
        if not self._needs_whole_image(index):
            return pixels
        if not all(np.array_equal(pixels, duplicate) for duplicate in duplicates):
            raise InputError(
                "the series holds different images at the same positions, and no header tells "
                "their phases apart; send each phase as a series of its own"
            )
        if not self._is_aligned(index):
            from scipy.ndimage import shift

            offset = self._indices[index, 1:]
            pixels = shift(pixels, offset, np.float32, order=1, cval=float(self._fill_value))
        return pixels[self._region]

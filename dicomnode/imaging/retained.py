"""The pixels that remain of a released series: exact crops of its images, and coarse volumes."""

from collections.abc import Callable
from typing import Any, Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian

from dicomnode.imaging.model import CoarseVolume, ImageReference, PixelCrop, RetainedPixels, Stack
from retrieval.geometry import Volume

type PixelRegion = tuple[slice, slice]

COARSE_VOXEL_MM = 3.0
_COARSE_MIN_HU, _COARSE_STEP_HU = -1024, 16


def encode_crop(image: ImageReference, top: int, left: int, pixels: NDArray[Any]) -> PixelCrop:
    """Compress `pixels` without loss: int16 by JPEG-LS, and float32 by deflate."""
    if is_integer := pixels.dtype == np.int16:
        data = imagecodecs.jpegls_encode(np.ascontiguousarray(pixels).view(np.uint16) ^ 0x8000)
    else:
        data = imagecodecs.zlib_encode(pixels.astype("<f4").tobytes())
    rows, columns = pixels.shape
    return PixelCrop(image.frame or 1, top, left, rows, columns, bool(is_integer), bytes(data))


def _decode_crop(crop: PixelCrop) -> NDArray[Any]:
    if crop.is_integer:
        pixels = (np.asarray(imagecodecs.jpegls_decode(crop.data)) ^ 0x8000).view(np.int16)
    else:
        pixels = np.frombuffer(imagecodecs.zlib_decode(crop.data), "<f4")
    return np.asarray(pixels).reshape(crop.rows, crop.columns)


def build_coarse_volume(volume: Volume) -> Volume:
    """Return the means of blocks of about `COARSE_VOXEL_MM`, as int16 in steps of 16 HU."""
    shape = np.array(volume.voxels.shape)
    factors = np.clip(np.rint(COARSE_VOXEL_MM / volume.spacing).astype(int), 1, shape)
    counts = shape // factors
    start = (shape - counts * factors) // 2
    whole_blocks = volume.crop_indices(start, start + counts * factors)
    slabs = whole_blocks.voxels.reshape(counts[0], factors[0], counts[1], factors[1], -1)
    row_sums = np.array([slab.sum(axis=(0, 2), dtype=np.float32) for slab in slabs])
    sums = sum(row_sums[..., offset :: factors[2]] for offset in range(factors[2]))
    means = sums / np.float32(factors.prod())
    levels = np.rint((means - _COARSE_MIN_HU) / _COARSE_STEP_HU).clip(0, 255)
    affine = whole_blocks.affine @ np.diag([*factors, 1])
    affine[:3, 3] = whole_blocks.to_mm((factors - 1) / 2)
    return Volume((levels * _COARSE_STEP_HU + _COARSE_MIN_HU).astype(np.int16), affine)


def encode_coarse_volume(coarse: Volume) -> CoarseVolume:
    """`coarse` is a result of `build_coarse_volume`, which this compresses without loss."""
    levels = np.ascontiguousarray((coarse.voxels - _COARSE_MIN_HU) // _COARSE_STEP_HU, np.uint8)
    planes = tuple(bytes(imagecodecs.jpegls_encode(plane)) for plane in levels)
    return CoarseVolume(tuple(coarse.affine.ravel().tolist()), planes)


def decode_coarse_volume(encoded: CoarseVolume) -> Volume:
    levels = np.array([imagecodecs.jpegls_decode(plane) for plane in encoded.planes], np.int16)
    return Volume(levels * _COARSE_STEP_HU + _COARSE_MIN_HU, np.reshape(encoded.affine, (4, 4)))


class RetainedImage(Dataset):
    """Replaces the dataset of a deleted image. It has no elements."""

    _retained: RetainedPixels
    _create_error: Callable[[], Exception]

    @classmethod
    def create(cls, retained: RetainedPixels, create_error: Callable[[], Exception]) -> Self:
        """`create_error` returns the exception for pixels that were not retained."""
        image = cls()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image._retained, image._create_error = retained, create_error
        return image

    def read_region(self, stack: Stack, image: ImageReference, region: PixelRegion) -> NDArray[Any]:
        """Return exactly what `volume.read_pixels` returned for the image's file."""
        top, bottom, _ = region[0].indices(stack.rows)
        left, right, _ = region[1].indices(stack.columns)
        for crop in self._list_crops(image):
            has_rows = crop.top <= top and bottom <= crop.top + crop.rows
            if has_rows and crop.left <= left and right <= crop.left + crop.columns:
                rows = _decode_crop(crop)[top - crop.top : bottom - crop.top]
                return rows[:, left - crop.left : right - crop.left]
        raise self._create_error()

    def render_preview(self, stack: Stack, image: ImageReference, affine: Any) -> NDArray[Any]:
        """Return the slice with `affine` for display: exact within its crops, and else coarse."""
        from scipy.ndimage import affine_transform

        crops, shape = self._list_crops(image), (stack.rows, stack.columns)
        if whole := next((crop for crop in crops if (crop.rows, crop.columns) == shape), None):
            return _decode_crop(whole)
        if encoded := self._retained.coarse_volumes.get(stack.phase):
            coarse = decode_coarse_volume(encoded)
            matrix = np.linalg.inv(coarse.affine) @ affine
            options = {"output_shape": (1, *shape), "order": 1, "mode": "nearest"}
            pixels = affine_transform(coarse.voxels.astype(np.float32), matrix, **options)[0]
        elif crops:
            pixels = np.full(shape, _COARSE_MIN_HU, np.float32)
        else:
            raise self._create_error()
        for crop in crops:
            rows = pixels[crop.top : crop.top + crop.rows]
            rows[:, crop.left : crop.left + crop.columns] = _decode_crop(crop)
        return np.asarray(pixels)

    def _list_crops(self, image: ImageReference) -> list[PixelCrop]:
        crops = self._retained.crops.get(image.sop_instance_uid, ())
        return [crop for crop in crops if crop.frame == (image.frame or 1)]

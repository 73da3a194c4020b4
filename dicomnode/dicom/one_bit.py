"""Decodes the frames of an object with Bits Allocated 1, such as a binary segmentation.

Native frames are contiguous, so one may start within a byte (PS3.5 8.1.1). Some writers pad each
frame to a whole byte instead, and no attribute declares it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom import values
from dicomnode.dicom.decoder import (
    PixelArray,
    decode_greyscale_frame,
    unpack_bits,
    unpack_one_bit_frame,
)
from dicomnode.dicom.functional_groups import get_frame_group
from dicomnode.dicom.transfer_syntaxes import NATIVE_SYNTAXES
from retrieval.errors import InputError

_MIN_DRIFT_RATIO = 2.0  # of the padded layout's drift to the standard layout's


def decode_one_bit_frames(dataset: Dataset, indices: Iterable[int]) -> Iterator[PixelArray]:
    """Yield the frames at `indices`, from 0, as `[row, column]` arrays of 0 and 1.

    Raises InputError if native PixelData is truncated, or if its layout cannot be determined.
    """
    shape = dataset.Rows, dataset.Columns
    syntax = values.get_transfer_syntax(dataset)
    if syntax not in NATIVE_SYNTAXES:
        yield from (decode_greyscale_frame(dataset, index, shape) for index in indices)
        return
    data = dataset.PixelData
    if syntax == uid.ExplicitVRBigEndian and dataset["PixelData"].VR == "OW":
        data = np.frombuffer(data, np.uint16).byteswap().tobytes()
    stride_bits = _detect_stride_bits(dataset, data, shape)
    yield from (unpack_one_bit_frame(data, index * stride_bits, shape) for index in indices)


def _detect_stride_bits(dataset: Dataset, data: bytes, shape: tuple[int, int]) -> int:
    """Return the distance in bits from one frame's start to the next."""
    frame_count = values.get_integer(dataset, "NumberOfFrames") or 1
    packed, frame_bits = np.frombuffer(data, np.uint8), shape[0] * shape[1]
    padded_bits = -(-frame_bits // 8) * 8
    standard_length = -(-frame_bits * frame_count // 8)
    padded_length = padded_bits // 8 * frame_count
    if len(packed) < standard_length:
        raise InputError(f"its PixelData has {len(packed)} bytes, expected {standard_length}")
    # A value may have one more byte, for an even length.
    if frame_bits == padded_bits or frame_count == 1 or len(packed) - padded_length not in (0, 1):
        return frame_bits
    if len(packed) > standard_length + standard_length % 2:
        return padded_bits

    # Both layouts have this length. Padding bits are zero, which may rule one out.
    last_bytes = packed[:padded_length].reshape(frame_count, -1)[:, -1]
    may_be_padded = not (last_bytes >> frame_bits % 8).any()
    end_byte, end_bit = divmod(frame_bits * frame_count, 8)
    may_be_standard = not unpack_bits(packed[end_byte:])[end_bit:].any()
    if not may_be_padded:
        return frame_bits
    if not may_be_standard:
        return padded_bits
    if not packed[frame_bits // 8 :].any():  # only the first frame is marked, so both agree
        return frame_bits
    # The wrong layout shifts each frame further along its rows than the last.
    standard_drift, padded_drift = (
        _measure_drift(
            dataset, [unpack_one_bit_frame(data, i * stride, shape) for i in range(frame_count)]
        )
        for stride in (frame_bits, padded_bits)
    )
    if padded_drift > _MIN_DRIFT_RATIO * standard_drift + 1e-6:
        return frame_bits
    raise InputError(
        f"its {frame_count} one-bit frames of {shape[0]} x {shape[1]} pixels may each be padded to "
        "a whole byte, which would shift them; export it uncropped"
    )


def _measure_drift(dataset: Dataset, frames: list[PixelArray]) -> float:
    """Return how much the centroid's column varies between the frames of a segment, in pixels."""
    centroids: dict[int | None, list[float]] = defaultdict(list)
    for index, frame in enumerate(frames):
        if (column_counts := frame.sum(axis=0)).any():
            identification = get_frame_group(dataset, index, "SegmentIdentificationSequence")
            segment = values.get_integer(identification, "ReferencedSegmentNumber")
            centroids[segment].append(np.average(np.arange(frame.shape[1]), weights=column_counts))
    return float(sum(np.std(columns) for columns in centroids.values()))

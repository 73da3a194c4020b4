"""The package's one pixel decoder, for every transfer syntax that the node accepts.

imagecodecs decompresses, and releases the GIL while it does. pydicom unpacks native pixel data.
Damaged data raises InputError, and is never filled in.
"""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import SEEK_CUR, BytesIO
from itertools import pairwise
from math import prod
from struct import unpack_from
from typing import Any, BinaryIO, Self

import imagecodecs
import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames, get_frame
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options

from dicomnode.dicom import codestreams, transfer_syntaxes, values
from dicomnode.dicom.codestreams import CodestreamHeader
from dicomnode.dicom.decoding_threads import map_on_threads
from dicomnode.dicom.transfer_syntaxes import DEFLATED_IMAGE_FRAMES, NATIVE_SYNTAXES
from retrieval.errors import InputError

MAX_DECODED_BYTES = 1 << 30

_YBR_TO_RGB = np.array(  # the inverse of the equations in PS3.3 C.7.6.3.1.2
    [(1, 1, 1), (0, -0.114 * 1.772 / 0.587, 1.772), (1.402, -0.299 * 1.402 / 0.587, 0)], np.float32
)

type PixelArray = NDArray[Any]
"""Stored values as `[row, column]`, with a last axis for colour. One-bit pixels take a byte."""

type PixelData = bytes | BinaryIO
"""The value of a pixel data element, or a file that is positioned at its start."""


@dataclass(frozen=True)
class DecodedFrame:
    pixels: PixelArray
    photometric_interpretation: str  # of `pixels`, which may differ from the header's
    bits_stored: int

    def convert_to_rgb(self) -> DecodedFrame:
        """Return the frame with YBR converted to RGB. Any other frame is returned as it is."""
        if self.photometric_interpretation not in ("YBR_FULL", "YBR_FULL_422"):
            return self
        # pydicom's conversion takes only 8 bits, and lossy JPEG may have 12.
        chroma_zero = 1 << (self.bits_stored - 1)
        centred = self.pixels - np.array((0, chroma_zero, chroma_zero), np.float32)
        rgb = np.floor(centred @ _YBR_TO_RGB + 0.5).clip(0, 2 * chroma_zero - 1)
        return DecodedFrame(rgb.astype(self.pixels.dtype), "RGB", self.bits_stored)


@dataclass(frozen=True)
class PixelDecoder:
    """Decodes the frames of one object. Its methods may be called on several threads."""

    syntax: str
    options: dict[str, Any]  # the Image Pixel module, under pydicom's names

    @classmethod
    def from_header(cls, header: Dataset, keyword: str = "PixelData") -> Self:
        """Return the decoder for the pixel data element that `keyword` names."""
        options = as_pixel_options(header, pixel_keyword=keyword)
        if keyword in header:  # 8-bit values in big-endian words are swapped
            options["pixel_vr"] = header[keyword].VR
        return cls(values.get_transfer_syntax(header), options)

    @property
    def is_native(self) -> bool:
        return self.syntax in NATIVE_SYNTAXES

    @property
    def frame_count(self) -> int:
        return int(self.options["number_of_frames"])

    @property
    def shape(self) -> tuple[int, int, int]:
        """A frame's rows, columns and samples."""
        return self.options["rows"], self.options["columns"], self.options["samples_per_pixel"]

    def get_codestream(self, pixel_data: PixelData, index: int) -> bytes:
        """Return the encapsulated frame at `index`, from 0, as it is stored."""
        count, offsets = self.frame_count, self.options.get("extended_offsets")
        return get_frame(pixel_data, index, number_of_frames=count, extended_offsets=offsets)

    def decode_frame(self, pixel_data: PixelData, index: int) -> DecodedFrame:
        """Return the frame at `index`, from 0."""
        self._check_decodable(frame_count=1)
        if not self.is_native:
            return self._decompress(self.get_codestream(pixel_data, index))
        if self.options["bits_allocated"] == 1:
            # One-bit frames have no gap between them, which pydicom ignores when given an index.
            bits = unpack_one_bit_frame(pixel_data, index * prod(self.shape), self.shape[:2])
            return DecodedFrame(bits, "MONOCHROME2", bits_stored=1)
        decoder = get_decoder(self.syntax)
        pixels, properties = decoder.as_array(pixel_data, index=index, raw=True, **self.options)
        photometric = str(properties["photometric_interpretation"])
        return DecodedFrame(pixels, photometric, self._bits_stored)

    def decode_frames(self, pixel_data: bytes) -> Iterator[DecodedFrame]:
        """Yield every frame, in order."""
        self._check_decodable(self.frame_count)
        if self.is_native:
            yield from map(partial(self.decode_frame, pixel_data), range(self.frame_count))
            return
        encoded = list(generate_frames(pixel_data, number_of_frames=self.frame_count))
        if len(encoded) != self.frame_count:
            raise InputError(f"PixelData has {len(encoded)} of {self.frame_count} frames")
        with map_on_threads(self._decompress, encoded, len(encoded) > 1) as frames:
            yield from frames

    def _check_decodable(self, frame_count: int) -> None:
        transfer_syntaxes.check_decodable_syntax(self.syntax)
        if frame_count * prod(self.shape) * self._dtype.itemsize > MAX_DECODED_BYTES:
            raise InputError(f"PixelData is over {MAX_DECODED_BYTES >> 30} GiB when decompressed")

    @property
    def _bits_stored(self) -> int:
        return int(self.options.get("bits_stored") or self.options["bits_allocated"])

    @property
    def _dtype(self) -> np.dtype[Any]:
        kind = "i" if self.options.get("pixel_representation") else "u"
        return np.dtype(f"<{kind}{(self.options['bits_allocated'] + 7) // 8}")

    def _decompress(self, codestream: bytes) -> DecodedFrame:
        photometric = self.options["photometric_interpretation"]
        precision = self._bits_stored
        try:
            if self.syntax == uid.RLELossless:
                pixels = self._decode_rle(codestream)
            elif self.syntax == DEFLATED_IMAGE_FRAMES:
                pixels = self._inflate(codestream)
            else:
                header = self._check_codestream(codestream)
                pixels = _decode_codestream(codestream, header)
                precision = self._choose_precision(header)
                # The decoder inverts JPEG 2000's own colour transform.
                is_inverted = photometric in ("YBR_ICT", "YBR_RCT")
                photometric = "RGB" if is_inverted else header.colour_space or photometric
        except (RuntimeError, zlib.error) as error:  # every codec's own error is a RuntimeError
            raise InputError(f"the codestream is corrupt ({error})") from error
        rows, columns, samples = self.shape
        if pixels.size != prod(self.shape):
            raise InputError(f"the frame decodes to shape {pixels.shape}, expected {self.shape}")
        pixels = pixels.reshape(self.shape if samples > 1 else (rows, columns))
        pixels = _keep_low_bits(pixels.astype(self._dtype), precision)
        return DecodedFrame(pixels, photometric, self._bits_stored)

    def _check_codestream(self, codestream: bytes) -> CodestreamHeader:
        """Return its header if that fits the object's: a decoder allocates whatever it declares."""
        header = codestreams.parse_codestream_header(codestream)
        if header.shape != self.shape:
            raise InputError(
                f"the codestream has another size, {header.shape}, than Rows, Columns and "
                f"SamplesPerPixel, {self.shape}"
            )
        if header.precision > 8 * self._dtype.itemsize:
            raise InputError(f"the codestream's {header.precision} bits exceed BitsAllocated")
        return header

    def _choose_precision(self, header: CodestreamHeader) -> int:
        """Return how many low bits hold a sample, the highest being the sign if it has one.

        Where the codestream and BitsStored disagree, the codestream counts (PS3.5 8.2.4). JPEG and
        unsigned JPEG-LS are the exception, as encoders put whole words in them, overlay included.
        """
        if header.codec == "JPEG 2000" or (header.codec == "JPEG-LS" and self._dtype.kind == "i"):
            return header.precision
        return self._bits_stored

    def _decode_rle(self, codestream: bytes) -> PixelArray:
        """Decode segment by segment: `dicomrle_decode` shifts the pixels after a padded one."""
        (rows, columns, samples), sample_bytes = self.shape, self._dtype.itemsize
        segment_count, *offsets = unpack_from("<16L", codestream.ljust(64, b"\0"))
        if segment_count != (expected := samples * sample_bytes):
            raise InputError(f"the frame has {segment_count} RLE segments, expected {expected}")
        count = rows * columns
        planes = [
            _decode_packbits(codestream[start:end], max_bytes=2 * count + 128)
            for start, end in pairwise([*offsets[:segment_count], len(codestream)])
        ]
        if self.options["bits_allocated"] == 1:  # writers pack the bits, or give each a byte
            is_packed = len(planes[0]) < count
            planes = [unpack_bits(p) if is_packed else p > 0 for p in planes]
        # A sample's segments come most significant first.
        interleaved = np.stack([_take_values(plane, count) for plane in planes], axis=-1)
        return interleaved.view(self._dtype.newbyteorder(">"))

    def _inflate(self, codestream: bytes) -> PixelArray:
        byte_count = prod(self.shape) * self._dtype.itemsize
        inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(codestream, byte_count)
        data = np.frombuffer(inflated, np.uint8)
        if self.options["bits_allocated"] == 1:
            data = unpack_bits(data)
        return _take_values(data, byte_count).view(self._dtype)


def decode_pixel_array(dataset: Dataset) -> PixelArray:
    """Return all of PixelData as `[frame, row, column]`, with a last axis for RGB.

    Raises InputError, or whatever pydicom raises on a malformed header.
    """
    frames = PixelDecoder.from_header(dataset).decode_frames(dataset.PixelData)
    return np.stack([frame.convert_to_rgb().pixels for frame in frames])


def pack_bits(bits: ArrayLike) -> PixelArray:
    """Return one-bit pixels as contiguous bytes, the first in the lowest bit (PS3.5 8.1.1)."""
    return np.packbits(np.asarray(bits), bitorder="little")


def unpack_bits(packed: PixelArray) -> PixelArray:
    return np.unpackbits(packed, bitorder="little")


def unpack_one_bit_frame(data: PixelData, offset_bits: int, shape: tuple[int, int]) -> PixelArray:
    """Return the frame that starts `offset_bits` into `data`. Raises InputError if truncated."""
    (start, skipped_bits), count = divmod(offset_bits, 8), prod(shape)
    file = BytesIO(data) if isinstance(data, bytes) else data
    file.seek(start, SEEK_CUR)
    packed = np.frombuffer(file.read((skipped_bits + count + 7) // 8), np.uint8)
    return _take_values(unpack_bits(packed)[skipped_bits:], count).reshape(shape)


def _decode_codestream(codestream: bytes, header: CodestreamHeader) -> PixelArray:
    if header.codec == "JPEG 2000":
        # For HTJ2K too: `htj2k_decode` fills in a truncated codestream without an error.
        return imagecodecs.jpeg2k_decode(codestream, keepcolorspace=True, numthreads=1)
    if header.codec == "JPEG-LS":
        return _decode_jpeg_ls(codestream)
    # With equal colour spaces libjpeg converts nothing, and so guesses nothing from the markers.
    space = "RGB" if header.shape[2] == 3 else None
    decode = partial(imagecodecs.jpeg8_decode, colorspace=space, outcolorspace=space)
    pixels: PixelArray = decode(codestream)
    # libjpeg fills in missing data with only a warning, which imagecodecs discards.
    if not np.array_equal(pixels, decode(codestreams.insert_jpeg_filler(codestream, header))):
        raise InputError("the codestream is truncated: its scan ends before the image does")
    return pixels


def _decode_jpeg_ls(codestream: bytes) -> PixelArray:
    """CharLS rejects some zero padding before the end marker, so a failure is tried without it."""
    try:
        return imagecodecs.jpegls_decode(codestream)
    except imagecodecs.JpeglsError:
        for unpadded in codestreams.remove_jpeg_ls_padding(codestream):
            with suppress(imagecodecs.JpeglsError):
                return imagecodecs.jpegls_decode(unpadded)
        raise


def _decode_packbits(segment: bytes, max_bytes: int) -> PixelArray:
    try:
        decoded = imagecodecs.packbits_decode(segment, out=max_bytes)
    except imagecodecs.PackbitsError:  # the byte that pads a segment may look like a run's header
        decoded = imagecodecs.packbits_decode(segment[:-1], out=max_bytes)
    return np.frombuffer(decoded, np.uint8)


def _take_values(data: PixelArray, count: int) -> PixelArray:
    if len(data) < count:
        raise InputError(f"the frame is truncated: it decodes to {len(data)} of {count} values")
    return data[:count]


def _keep_low_bits(pixels: PixelArray, bit_count: int) -> PixelArray:
    """Clear the unused high bits in place, or fill them with the sign."""
    if (shift := 8 * pixels.itemsize - bit_count) > 0:
        pixels <<= shift
        pixels >>= shift
    return pixels


def decode_greyscale_frame(dataset: Dataset, index: int, shape: tuple[int, int]) -> PixelArray:
    """Return the stored values of one greyscale frame, from 0. One-bit pixels take a byte each.

    Raises InputError, or whatever pydicom raises on a malformed header.
    """
    if not (pixel_data := values.get_value(dataset, "PixelData")):
        raise InputError("PixelData is missing")
    decoder = PixelDecoder.from_header(dataset)
    if (actual := decoder.shape) != (*shape, 1):
        raise InputError(f"Rows, Columns and SamplesPerPixel are {actual}, expected {(*shape, 1)}")
    return decoder.decode_frame(pixel_data, index).pixels

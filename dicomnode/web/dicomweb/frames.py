"""Reads single frames without the rest of their object, in a worker process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import SEEK_CUR, BytesIO
from math import prod
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, BinaryIO, cast

from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid

from dicomnode.dicom import values
from dicomnode.dicom.decoder import PixelDecoder, pack_bits
from dicomnode.dicom.header import read_header, split_file_meta
from dicomnode.dicom.transcoding import transcode_instance
from retrieval.errors import InputError, ReportableError


@dataclass(frozen=True)
class ObjectSource:
    """A requested object as it is passed to a worker: a stored file, or one of an answer."""

    content: Path | bytes  # a whole DICOM file
    decode_error: str = ""  # why its pixels must not be decoded

    def load_header(self) -> Dataset:
        if isinstance(self.content, bytes):
            return read_header(*split_file_meta(self.content))
        with self.content.open("rb") as file:  # mapped, so that its pixels are never read
            mapped = mmap(file.fileno(), 0, access=ACCESS_READ)
        return read_header(*split_file_meta(cast(bytes, mapped)))

    def get_decodable_content(self) -> Path | bytes:
        """Return `content`. Raises InputError if the object is quarantined as undecodable."""
        if self.decode_error:
            raise InputError(f"the object is set aside: {self.decode_error}")
        return self.content


_PIXEL_KEYWORDS = {0x08: "FloatPixelData", 0x09: "DoubleFloatPixelData", 0x10: "PixelData"}
_NEEDS_TRANSCODING = {uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian}


@dataclass(frozen=True)
class _PixelLayout:
    decoder: PixelDecoder
    offset: int  # of the pixels' value in the file
    length: int  # of that value, in bytes

    @property
    def frame_bits(self) -> int:
        options = self.decoder.options
        is_halved = options["photometric_interpretation"] == "YBR_FULL_422"
        samples = 2 if is_halved else options["samples_per_pixel"]
        return int(samples * prod(options[k] for k in ("rows", "columns", "bits_allocated")))


def read_compressed_frame(source: ObjectSource, index: int) -> bytes:
    """Return a frame as it is stored."""
    with _open_pixel_data(source) as (file, layout):
        return layout.decoder.get_codestream(file, index)


def read_uncompressed_frame(source: ObjectSource, index: int) -> bytes:
    """Return a frame's stored values, little-endian and laid out as its header says."""
    with _open_pixel_data(source) as (file, layout):
        options = layout.decoder.options
        if layout.decoder.is_native and layout.frame_bits % 8 == 0:
            return _read_native_frame(file, layout, index)
        frame = layout.decoder.decode_frame(file, index).pixels
        if options["bits_allocated"] == 1:
            return pack_bits(frame).tobytes()
        is_planar = frame.ndim == 3 and options.get("planar_configuration")
        return (frame.transpose(2, 0, 1) if is_planar else frame).tobytes()


def read_frame_array(source: ObjectSource, index: int) -> NDArray[Any]:
    """Return a frame's stored values as `[row, column]`, with a last axis for RGB."""
    with _open_pixel_data(source) as (file, layout):
        return layout.decoder.decode_frame(file, index).convert_to_rgb().pixels


@contextmanager
def _open_pixel_data(source: ObjectSource) -> Iterator[tuple[BinaryIO, _PixelLayout]]:
    """Yield the file, at the start of its pixels."""
    content = source.get_decodable_content()
    try:
        layout = _read_cached_layout(content) if isinstance(content, Path) else None
        if isinstance(content, Path) and layout is None:
            content = transcode_instance(content.read_bytes(), uid.ExplicitVRLittleEndian)
        with content.open("rb") if isinstance(content, Path) else BytesIO(content) as file:
            layout = layout or _read_layout(file)
            assert layout
            file.seek(layout.offset)
            yield file, layout
    except ReportableError, OSError, MemoryError:
        raise
    except Exception as error:  # each decoder fails in its own way, and may quote the data
        raise InputError(f"the frame cannot be decoded ({type(error).__name__})") from error


@lru_cache(maxsize=16)  # a file is named by its content, and a long header is slow to read
def _read_cached_layout(path: Path) -> _PixelLayout | None:
    with path.open("rb") as file:
        return _read_layout(file)


def _read_layout(file: BinaryIO) -> _PixelLayout | None:
    """Return None for a file that is deflated or big-endian, which must be rewritten first."""
    header = dcmread(file, force=True, stop_before_pixels=True)
    syntax = values.get_transfer_syntax(header)
    if syntax in _NEEDS_TRANSCODING:
        return None
    element_header = file.read(8 if syntax == uid.ImplicitVRLittleEndian else 12)
    if not element_header:
        raise InputError("the object has no pixels")
    decoder = PixelDecoder.from_header(header, _PIXEL_KEYWORDS[element_header[2]])
    return _PixelLayout(decoder, file.tell(), int.from_bytes(element_header[-4:], "little"))


def _read_native_frame(file: BinaryIO, layout: _PixelLayout, index: int) -> bytes:
    frame_bytes = layout.frame_bits // 8
    file.seek(index * frame_bytes, SEEK_CUR)
    is_within_value = (index + 1) * frame_bytes <= layout.length
    if not is_within_value or len(frame := file.read(frame_bytes)) < frame_bytes:
        raise InputError("the pixel data is truncated")
    return frame

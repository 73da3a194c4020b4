"""Detects a truncated object from its element lengths, without decoding pixels."""

import struct
import zlib
from math import prod
from typing import Literal

from pydicom import FileMetaDataset, uid

from dicomnode.dicom import header
from dicomnode.dicom.header import PIXEL_DATA_TAGS, ElementSpan, EncodedDataset
from dicomnode.dicom.sop_classes import CT_FOR_PROCESSING_CLASSES
from dicomnode.dicom.transfer_syntaxes import ENCAPSULATED_SYNTAXES
from dicomnode.dicom.values import get_string
from retrieval.errors import InputError

_SOP_CLASS_UID, _PIXEL_DATA_PROVIDER_URL = 0x00080016, 0x00287FE0
_SAMPLES_PER_PIXEL, _PHOTOMETRIC_INTERPRETATION = 0x00280002, 0x00280004
_NUMBER_OF_FRAMES, _ROWS, _COLUMNS, _BITS_ALLOCATED = 0x00280008, 0x00280010, 0x00280011, 0x00280100
CHECKED_TAGS = PIXEL_DATA_TAGS | {
    *(_SOP_CLASS_UID, _PIXEL_DATA_PROVIDER_URL, _SAMPLES_PER_PIXEL, _PHOTOMETRIC_INTERPRETATION),
    *(_NUMBER_OF_FRAMES, _ROWS, _COLUMNS, _BITS_ALLOCATED),
}
_PADDING = b"\0\r\n"  # which some writers and multipart encoders leave after the last element

_CLASSES_WITH_PIXEL_DATA = {
    *(key for key, (name, *_) in uid.UID_dictionary.items() if "Image Storage" in name),  # type: ignore[attr-defined]
    *CT_FOR_PROCESSING_CLASSES,
    *(uid.EnhancedUSVolumeStorage, uid.ParametricMapStorage, uid.SegmentationStorage),
    "1.2.840.10008.5.1.4.1.1.66.7",  # Label Map Segmentation Storage
}


def check_complete_encoding(meta: FileMetaDataset, buffer: memoryview) -> None:
    """Raise InputError if the object, as `split_file_meta` returns it, is truncated.

    An object of a class without pixel data that ends exactly between two top-level elements is a
    well-formed shorter object, and passes.
    """
    if len(buffer) < 8:
        raise InputError("truncated object: it ends before its first element")
    syntax = get_string(meta, "TransferSyntaxUID")
    try:
        encoded = header.detect_encoding(syntax, buffer)
        if encoded.is_deflate_truncated:
            raise InputError("truncated object: it ends inside its deflate stream")
        spans, end = header.locate_elements(encoded, only=CHECKED_TAGS)
    except struct.error:
        raise InputError("truncated object: it ends inside a sequence or element") from None
    except zlib.error:
        raise InputError("the object's deflate stream is corrupt") from None
    check_located_elements(encoded, spans, end, syntax)


def check_located_elements(
    encoded: EncodedDataset, spans: dict[int, ElementSpan], end: int, syntax: str
) -> None:
    """Like `check_complete_encoding`, given what `locate_elements` returns for CHECKED_TAGS."""
    if (missing_bytes := end - len(encoded.buffer)) > 0:
        raise InputError(f"truncated object: its last element lacks {missing_bytes} bytes")
    if bytes(encoded.buffer[end : end + 8]).strip(_PADDING):
        raise InputError("truncated object: it ends inside an element's header")
    if _SOP_CLASS_UID not in spans:
        raise InputError("truncated object: it has no SOPClassUID")
    _check_pixel_data(encoded, spans, syntax in ENCAPSULATED_SYNTAXES)


def _check_pixel_data(
    encoded: EncodedDataset, spans: dict[int, ElementSpan], is_encapsulated: bool
) -> None:
    byte_order: Literal["little", "big"] = "little" if encoded.is_little_endian else "big"

    def get_bytes(tag: int) -> bytes:
        _, start, end, _ = spans.get(tag, (None, 0, 0, False))
        return bytes(encoded.buffer[start:end])

    def get_unsigned_short(tag: int) -> int:
        value = get_bytes(tag)
        return int.from_bytes(value, byte_order) if len(value) == 2 else 0

    pixel_spans = [spans[tag] for tag in PIXEL_DATA_TAGS if tag in spans]
    _, start, end, is_undefined_length = max(
        pixel_spans, key=lambda span: span[2] - span[1], default=(None, 0, 0, False)
    )
    if start == end:
        sop_class = get_bytes(_SOP_CLASS_UID).strip(b" \0").decode("latin-1")
        is_dose_grid = sop_class == uid.RTDoseStorage and get_unsigned_short(_ROWS)
        needs_pixel_data = sop_class in _CLASSES_WITH_PIXEL_DATA or is_dose_grid
        if needs_pixel_data and _PIXEL_DATA_PROVIDER_URL not in spans:
            raise InputError("truncated object: the image has no PixelData")
    elif not (is_undefined_length or is_encapsulated):
        frame_text = get_bytes(_NUMBER_OF_FRAMES).strip(b" \0+")
        frame_count = int(frame_text) if len(frame_text) <= 12 and frame_text.isdigit() else 1
        is_subsampled = get_bytes(_PHOTOMETRIC_INTERPRETATION).strip(b" \0").endswith(b"_422")
        sample_count = 2 if is_subsampled else get_unsigned_short(_SAMPLES_PER_PIXEL) or 1
        sample_bits = prod(map(get_unsigned_short, (_ROWS, _COLUMNS, _BITS_ALLOCATED)))
        expected = (sample_bits * sample_count * max(frame_count, 1) + 7) // 8
        if end - start < expected:
            raise InputError(f"truncated object: PixelData has {end - start} of {expected} bytes")

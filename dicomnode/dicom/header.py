"""Locates the elements of a file's header without parsing them, fast enough for C-STORE.

`dcmread` takes over twice as long, because it parses every sequence of undefined length, and sets
no limit on that cost. Here pydicom parses an element on first access.
"""

import zlib
from collections.abc import Container, Iterable
from dataclasses import dataclass
from struct import Struct
from struct import error as StructError
from typing import BinaryIO

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.tag import BaseTag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32, STANDARD_VR

from dicomnode.dicom.values import get_string
from retrieval.errors import InputError

MAX_ELEMENTS = 1 << 16  # outside sequences
MAX_NESTED_ELEMENTS = 1 << 22  # in sequences of undefined length
MAX_INFLATED_BYTES = 1 << 27  # of a deflated file
MAX_UID_LENGTH = 1024  # the standard allows 64

UID_KEYWORDS = ("SOPInstanceUID", "SOPClassUID", "SeriesInstanceUID", "StudyInstanceUID")

_TRANSFER_SYNTAX_UID, _PIXEL_DATA = 0x00020010, 0x7FE00010
PIXEL_DATA_TAGS = frozenset({0x7FE00008, 0x7FE00009, _PIXEL_DATA})  # float, double and integer
_IMAGE_PIXEL_TAGS = frozenset({*range(0x00280002, 0x00280122), 0x7FE00001, 0x7FE00002, _PIXEL_DATA})
_ITEM_GROUP, ITEM_DELIMITER, SEQUENCE_DELIMITER = 0xFFFE, 0xFFFEE00D, 0xFFFEE0DD
UNDEFINED_LENGTH = 0xFFFFFFFF
_ALL_TAGS = range(1 << 32)
_FIRST_READ_BYTES = 1 << 17
_VRS = frozenset(vr.encode() for vr in STANDARD_VR)
LONG_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
_SHORT_VRS = _VRS - LONG_VRS

type ElementSpan = tuple[bytes | None, int, int, bool]
"""An element's VR if explicit, its value's start and end, and whether its length is undefined."""

type RawValue = tuple[int, bytes | None, bytes, bool]
"""An element's tag, its VR if explicit, its value, and whether its length is undefined."""


@dataclass(frozen=True, slots=True)
class EncodedDataset:
    """The bytes of a dataset, inflated if they were deflated, and their encoding."""

    buffer: memoryview
    is_implicit_vr: bool
    is_little_endian: bool
    is_deflate_truncated: bool = False


def split_file_meta(content: bytes) -> tuple[FileMetaDataset, memoryview]:
    """Return a file's meta information, which may be empty, and its encoded dataset."""
    values, dataset = _split_meta_values(content, None)
    return FileMetaDataset(_create_raw_elements(values, is_little=True)), dataset


def split_transfer_syntax(content: bytes) -> tuple[str, memoryview]:
    """Like `split_file_meta`, for only the Transfer Syntax UID: "" unless it is of VR UI."""
    values, dataset = _split_meta_values(content, (_TRANSFER_SYNTAX_UID,))
    syntax = values[0][2] if values and values[0][1] == b"UI" else b""
    return syntax.decode("latin-1").strip(" \0"), dataset


def _split_meta_values(
    content: bytes, only: Container[int] | None
) -> tuple[tuple[RawValue, ...], memoryview]:
    buffer = memoryview(content)[132 if content[128:132] == b"DICM" else 0 :]
    encoded = EncodedDataset(buffer, is_implicit_vr=False, is_little_endian=True)
    spans, end = locate_elements(encoded, range(0x00020000, 0x00030000), only)
    return copy_values(encoded, spans), buffer[end:]


def read_header(
    meta: FileMetaDataset, encoded: memoryview, only: Container[int] | None = None
) -> Dataset:
    """Return the elements before the pixels, or `only` those with these tags."""
    return _read_dataset(meta, encoded, only, stop_tags=PIXEL_DATA_TAGS)


def read_header_from_file(file: BinaryIO) -> Dataset:
    """Return the elements before the pixels, without reading most of the pixel data."""
    content = file.read(_FIRST_READ_BYTES)
    while not _contains_header(content) and (more := file.read(3 * len(content))):
        content += more
    return read_header(*split_file_meta(content))


def get_instance_uids(header: Dataset) -> tuple[str, str, str, str]:
    """Return the values of `UID_KEYWORDS`. Raises InputError if one is empty or too long."""
    uid, sop_class, series, study = uids = [get_string(header, keyword) for keyword in UID_KEYWORDS]
    for keyword, value in zip(UID_KEYWORDS, uids, strict=True):
        if not 0 < len(value) <= MAX_UID_LENGTH:
            raise InputError(f"the object has no usable {keyword}")
    return uid, sop_class, series, study


def read_pixel_module(content: bytes) -> Dataset:
    """Return the pixel data of a file, with only the elements needed to decode it."""
    return _read_dataset(*split_file_meta(content), _IMAGE_PIXEL_TAGS, range(_PIXEL_DATA + 1))


def detect_encoding(syntax: str, buffer: memoryview) -> EncodedDataset:
    """Return a dataset with its encoding, which the declared `syntax` may misstate or omit."""
    is_truncated = False
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        buffer = memoryview(inflater.decompress(buffer, MAX_INFLATED_BYTES + 1))
        if len(buffer) > MAX_INFLATED_BYTES:
            limit_mib = MAX_INFLATED_BYTES >> 20
            raise InputError(f"a deflated object is over {limit_mib} MiB when inflated")
        is_truncated = not inflater.eof
    is_implicit = bytes(buffer[4:6]) not in _VRS  # by the first element
    is_little = syntax != uid.ExplicitVRBigEndian if syntax else is_implicit or buffer[1] < 4
    return EncodedDataset(buffer, is_implicit, is_little, is_truncated)


def detect_file_encoding(content: bytes) -> EncodedDataset:
    meta, buffer = split_file_meta(content)
    return detect_encoding(get_string(meta, "TransferSyntaxUID"), buffer)


def locate_elements(
    encoded: EncodedDataset,
    tag_range: range = _ALL_TAGS,
    only: Container[int] | None = None,
    stop_tags: Container[int] = (),
) -> tuple[dict[int, ElementSpan], int]:
    """Return the top-level elements by tag, or `only` some, and the offset where reading ended.

    Reading ends before a tag that is outside `tag_range` or in `stop_tags`, at zero padding, or
    when fewer than 8 bytes remain. The offset exceeds the buffer's length if the last value is
    truncated. Raises struct.error if the buffer ends in a value of undefined length, or in the
    4-byte length of an explicit VR.

    This loop runs for every element of every C-STORE, so it calls no Python function.
    """
    buffer, is_implicit = encoded.buffer, encoded.is_implicit_vr
    byte_order = "<" if encoded.is_little_endian else ">"
    unpack_header = Struct(f"{byte_order}HH2sH").unpack_from
    unpack_length = Struct(f"{byte_order}L").unpack_from
    min_tag, max_tag, last_offset = tag_range.start, tag_range.stop - 1, len(buffer) - 8
    spans: dict[int, ElementSpan] = {}
    outer_encodings: list[bool] = []  # `is_implicit` outside each open value of undefined length
    outer_tag, outer_vr, outer_start = 0, None, 0  # of the open top-level element
    offset = element_count = nested_count = 0
    while outer_encodings or offset <= last_offset:
        group, element, vr, length = unpack_header(buffer, offset)
        tag, start = group << 16 | element, offset + 8
        if is_implicit or group == _ITEM_GROUP:
            vr, (length,) = None, unpack_length(buffer, offset + 4)
        elif vr not in _SHORT_VRS:
            if vr in LONG_VRS:
                (length,), start = unpack_length(buffer, start), start + 4
            elif not b"AA" <= vr <= b"ZZ":  # some writers switch to Implicit VR midway
                vr, (length,) = None, unpack_length(buffer, offset + 4)

        if outer_encodings:
            nested_count += 1
            if nested_count > MAX_NESTED_ELEMENTS:
                raise InputError(f"the object has over {MAX_NESTED_ELEMENTS} nested elements")
            if tag == ITEM_DELIMITER or tag == SEQUENCE_DELIMITER:  # noqa: SIM109
                is_implicit = outer_encodings.pop()
                if not outer_encodings and (only is None or outer_tag in only):
                    spans[outer_tag] = outer_vr, outer_start, offset, True
                length = 0
        else:
            if tag < min_tag or tag > max_tag or tag in stop_tags or not (tag or length):
                break
            element_count += 1
            if element_count > MAX_ELEMENTS:
                raise InputError(f"the object has over {MAX_ELEMENTS} elements")
            if length == UNDEFINED_LENGTH:
                outer_tag, outer_vr, outer_start = tag, vr, start
                outer_encodings.append(is_implicit)
                is_implicit, offset = vr in (None, b"UN"), start  # PS3.5 6.2.2
                continue
            if only is None or tag in only:
                spans[tag] = vr, start, start + length, False

        if length == UNDEFINED_LENGTH:
            outer_encodings.append(is_implicit)
            is_implicit, length = is_implicit or vr == b"UN", 0
        offset = start + length
    return spans, offset


def _contains_header(prefix: bytes) -> bool:
    try:
        encoded = detect_file_encoding(prefix)
        _, end = locate_elements(encoded, only=(), stop_tags=PIXEL_DATA_TAGS)
    except StructError, zlib.error:
        return False
    return end + 8 <= len(encoded.buffer) and not encoded.is_deflate_truncated


def _read_dataset(
    meta: FileMetaDataset,
    buffer: memoryview,
    only: Container[int] | None,
    tag_range: range = _ALL_TAGS,
    stop_tags: Container[int] = (),
) -> Dataset:
    encoded = detect_encoding(get_string(meta, "TransferSyntaxUID"), buffer)
    spans, _ = locate_elements(encoded, tag_range, only, stop_tags)
    values = copy_values(encoded, spans)
    header = parse_values(values, encoded.is_implicit_vr, encoded.is_little_endian)
    header.file_meta = meta
    return header


def copy_values(encoded: EncodedDataset, spans: dict[int, ElementSpan]) -> tuple[RawValue, ...]:
    buffer = encoded.buffer
    return tuple(
        [
            (tag, vr, buffer[start:end].tobytes(), is_undefined_length)
            for tag, (vr, start, end, is_undefined_length) in spans.items()
        ]
    )


def parse_values(values: Iterable[RawValue], is_implicit_vr: bool, is_little: bool) -> Dataset:
    dataset = Dataset(_create_raw_elements(values, is_little))
    dataset.set_original_encoding(is_implicit_vr, is_little)
    return dataset


def _create_raw_elements(
    values: Iterable[RawValue], is_little: bool
) -> dict[BaseTag, DataElement | RawDataElement]:
    elements: dict[BaseTag, DataElement | RawDataElement] = {}
    for number, encoded_vr, value, is_undefined_length in values:
        vr = encoded_vr.decode("latin-1") if encoded_vr else None
        is_implicit = vr is None or (is_undefined_length and vr == "UN")
        if is_undefined_length:
            vr = "OB" if number == _PIXEL_DATA else "SQ" if is_implicit else vr
        tag = BaseTag(number)
        elements[tag] = RawDataElement(tag, vr, len(value), value, 0, is_implicit, is_little)
    return elements

"""Reads an image in one pass, and parses once what it has in common with the rest of its series.

This is the fast path of intake. It returns None for anything irregular, and leaves the errors to
`read_header` and `check_complete_encoding`.
"""

import re
import struct
from functools import lru_cache
from typing import NamedTuple

from pydicom import Dataset
from pydicom.uid import DeflatedExplicitVRLittleEndian

from dicomnode.dicom import header, truncation
from dicomnode.dicom.header import PIXEL_DATA_TAGS, EncodedDataset, RawValue
from dicomnode.dicom.transfer_syntaxes import check_decodable_syntax
from retrieval.errors import InputError

_SOP_INSTANCE_UID, _INSTANCE_NUMBER = 0x00080018, 0x00200013
_PLAIN_VALUE = re.compile(rb" *+([-+.0-9A-Za-z]{0,64}+)[ \0]*+")  # possessive, for linear time
_MAX_SHARED_BYTES = 1 << 14  # with the cache's size, it bounds the cache's memory


class SharedElements(NamedTuple):
    """Elements as they are encoded, which are equal for the images of a series. It is hashable."""

    transfer_syntax_uid: str
    is_implicit_vr: bool
    is_little_endian: bool
    values: tuple[RawValue, ...]

    def parse(self) -> Dataset:
        return header.parse_values(self.values, self.is_implicit_vr, self.is_little_endian)


class ScannedImage(NamedTuple):
    uid: str
    instance_number: str
    shared: SharedElements
    dataset: memoryview  # the file without its meta information


def scan_image(content: bytes, tags: frozenset[int]) -> ScannedImage | None:
    """Return the elements with `tags` of a complete image. They must include its UID and number."""
    try:
        syntax, dataset = header.split_transfer_syntax(content)
        if syntax == DeflatedExplicitVRLittleEndian:
            return None
        check_decodable_syntax(syntax)
        encoded = header.detect_encoding(syntax, dataset)
        spans, end = header.locate_elements(encoded, only=_add_checked_tags(tags))
        truncation.check_located_elements(encoded, spans, end, syntax)
    except InputError, IndexError, struct.error:
        return None
    pixel_start = min((spans[tag][1] for tag in PIXEL_DATA_TAGS if tag in spans), default=0)
    spans = {tag: span for tag, span in spans.items() if tag in tags}
    if any(span[1] > pixel_start for span in spans.values()):  # `read_header` stops at the pixels
        return None
    uid = _get_plain_value(encoded, spans.pop(_SOP_INSTANCE_UID, None), b"UI")
    number = _get_plain_value(encoded, spans.pop(_INSTANCE_NUMBER, None), b"IS")
    if not uid or number is None or sum(s[2] - s[1] for s in spans.values()) > _MAX_SHARED_BYTES:
        return None
    values = header.copy_values(encoded, spans)
    shared = SharedElements(syntax, encoded.is_implicit_vr, encoded.is_little_endian, values)
    return ScannedImage(uid, number, shared, dataset)


@lru_cache(maxsize=1)
def _add_checked_tags(tags: frozenset[int]) -> frozenset[int]:
    return tags | truncation.CHECKED_TAGS


def _get_plain_value(
    encoded: EncodedDataset, span: header.ElementSpan | None, expected_vr: bytes
) -> str | None:
    """Return "" if the element is absent, and None unless it is one value in plain ASCII."""
    if span is None:
        return ""
    vr, start, end, is_undefined_length = span
    match = _PLAIN_VALUE.fullmatch(encoded.buffer[start:end])
    is_plain = vr in (None, expected_vr) and not is_undefined_length
    return str(match[1], "ascii") if match and is_plain else None

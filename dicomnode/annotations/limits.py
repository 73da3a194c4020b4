"""Limits on the size of an annotation, all above real use, and their check before parsing.

pydicom builds every item of a sequence at once, at about 500 bytes and 15 µs each.
"""

from collections import Counter
from struct import Struct

from pydicom import Dataset
from pydicom.tag import Tag

from dicomnode.dicom import header
from dicomnode.dicom.header import LONG_VRS, PIXEL_DATA_TAGS, UNDEFINED_LENGTH, EncodedDataset
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError

LIMITS = {
    "levels of nesting": 32,
    "sequence items": 1_000_000,
    "elements": 5_000_000,
    "content items": 100_000,
    "marks": 5_000,
    "figures": 20_000,
    "points": 5_000_000,
    "frames": 100_000,
    "pixels in a frame": 4096**2,
    "pixels to decode": 2**30,
    "pixels around its lesions": 2**27,
}
_ITEM, _ITEM_TAG = 0xFFFEE000, b"\xfe\xff\x00\xe0"


def check_limit(limit_name: str, count: int) -> None:
    """Raise InputError if `count` exceeds `LIMITS[limit_name]`."""
    if count > LIMITS[limit_name]:
        raise InputError(f"it has more than {LIMITS[limit_name]:,} {limit_name}, the limit")


def check_item_count(dataset: Dataset) -> None:
    """Count the items at any depth in their bytes, since pydicom parses a sequence whole."""
    unparsed = (element.value for tag, element in dataset.items() if tag != 0x7FE00010)
    count = sum(value.count(_ITEM_TAG) for value in unparsed if isinstance(value, bytes))
    check_limit("sequence items", count)


_LIMIT_BY_SEQUENCE = {
    int(Tag(f"{name}Sequence")): limit_name
    for limit_name, names in {
        "content items": ("Content", "GraphicAnnotation", "GraphicObject", "CompoundGraphic"),
        "marks": ("Segment", "StructureSetROI", "ROIContour", "RTROIObservations"),
        "frames": ("PerFrameFunctionalGroups",),
    }.items()
    for name in names
}


def check_encoded_limits(content: bytes) -> None:
    """Raise InputError if the DICOM file in `content` is past a limit on items or nesting."""
    with wrap_input_errors("not readable as DICOM"):
        encoded = header.detect_file_encoding(content)
    item_tag = _ITEM_TAG if encoded.is_little_endian else b"\xff\xfe\xe0\x00"
    data = encoded.buffer.tobytes()
    # A byte search is far quicker than the walk, and holds for malformed data too.
    check_limit("sequence items", data.count(item_tag))
    _check_structure(encoded, data, item_tag)


def _check_structure(encoded: EncodedDataset, data: bytes, item_tag: bytes) -> None:
    """Walk the elements at every depth. Malformed data is left for the parser to report."""
    byte_order = "<" if encoded.is_little_endian else ">"
    unpack_header = Struct(f"{byte_order}HH2sH").unpack_from
    unpack_length = Struct(f"{byte_order}L").unpack_from
    item_counts: Counter[int] = Counter()
    # Of the innermost open sequence. An undefined length gives an end beyond the data.
    sequence_tag, sequence_end, is_implicit = 0, UNDEFINED_LENGTH, encoded.is_implicit_vr
    outer_sequences: list[tuple[int, int, bool]] = []
    offset = 0
    for _ in range(LIMITS["elements"]):
        while offset >= sequence_end and outer_sequences:
            sequence_tag, sequence_end, is_implicit = outer_sequences.pop()
        if offset + 12 > len(data):
            return
        group, element, vr, length = unpack_header(data, offset)
        tag, offset = group << 16 | element, offset + 8
        if tag == _ITEM:
            if limit_name := _LIMIT_BY_SEQUENCE.get(sequence_tag):
                item_counts[sequence_tag] += 1
                check_limit(limit_name, item_counts[sequence_tag])
            elif sequence_tag in PIXEL_DATA_TAGS:  # a fragment holds no elements
                offset += unpack_length(data, offset - 4)[0]
            continue
        if tag in (header.ITEM_DELIMITER, header.SEQUENCE_DELIMITER):
            if tag == header.SEQUENCE_DELIMITER:
                sequence_end = offset
            continue
        if is_implicit or not b"AA" <= vr <= b"ZZ":
            vr, (length,) = None, unpack_length(data, offset - 4)
        elif vr in LONG_VRS:
            (length,), offset = unpack_length(data, offset), offset + 4
        if not tag and not length:  # zero padding
            return
        may_be_sequence = vr in (b"SQ", b"UN", None) and tag not in PIXEL_DATA_TAGS
        has_items = may_be_sequence and length > 0 and data.startswith(item_tag, offset)
        if has_items or length == UNDEFINED_LENGTH:
            outer_sequences.append((sequence_tag, sequence_end, is_implicit))
            check_limit("levels of nesting", len(outer_sequences))
            sequence_tag, sequence_end = tag, offset + length
            is_implicit = is_implicit or vr == b"UN"  # PS3.5 6.2.2
        else:
            offset += length
    check_limit("elements", LIMITS["elements"] + 1)

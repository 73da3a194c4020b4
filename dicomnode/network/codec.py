"""A fast codec for flat little-endian datasets: commands, file meta and query identifiers.

pydicom takes about twenty times as long to encode them, which dominated the cost of a query.
"""

import struct
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO

from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_has_tag, dictionary_keyword, dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError

type FlatElement = tuple[int, str, str | int | bytes]
"""Tag, VR and value. Bytes are written as they are."""

_BINARY_VR_FORMATS = {"US": "<H", "UL": "<L"}
_MAX_SHORT_VALUE_BYTES = 0xFFFE
_pack_implicit_header = struct.Struct("<HHL").pack
_pack_short_header = struct.Struct("<HH2sH").pack
_pack_long_header = struct.Struct("<HH2sxxL").pack


def encode_elements(elements: Iterable[FlatElement], implicit: bool, codec: str = "utf-8") -> bytes:
    """Encode `elements`, which must be sorted by tag, with `codec` for their text."""
    parts: list[bytes] = []
    for tag, vr, value in elements:
        content = value if isinstance(value, bytes) else _encode_value(vr, value, codec)
        group, number, length = tag >> 16, tag & 0xFFFF, len(content)
        if implicit:
            header = _pack_implicit_header(group, number, length)
        elif vr in EXPLICIT_VR_LENGTH_32:
            header = _pack_long_header(group, number, vr.encode(), length)
        elif length > _MAX_SHORT_VALUE_BYTES:  # PS3.5 6.2.2
            header = _pack_long_header(group, number, b"UN", length)
        else:
            header = _pack_short_header(group, number, vr.encode(), length)
        parts += (header, content)
    return b"".join(parts)


def encode_group(group: int, elements: Iterable[FlatElement], implicit: bool) -> bytes:
    """Encode the `elements` of one `group`, preceded by its group length."""
    body = encode_elements(elements, implicit)
    return encode_elements([(group << 16, "UL", len(body))], implicit) + body


def _encode_value(vr: str, value: str | int, codec: str) -> bytes:
    if vr in _BINARY_VR_FORMATS:
        try:
            return struct.pack(_BINARY_VR_FORMATS[vr], int(value))
        except ValueError, struct.error:  # empty, or received under a wrong VR
            return b""
    content = str(value).encode(codec, "replace")
    return content + (b"\0" if vr == "UI" else b" ") if len(content) % 2 else content


MAX_KEYS = 1000
MAX_KEY_BYTES = 1 << 14  # does not apply to lists of UIDs

_CHARACTER_SET_TAG, _LEVEL_TAG = 0x00080005, 0x00080052
_ALWAYS_RETURNED = (_LEVEL_TAG, "CS", "QueryRetrieveLevel"), (0x00080054, "AE", "RetrieveAETitle")
_LATIN_1, _UTF_8 = "ISO_IR 100", "ISO_IR 192"
_DELIMITERS = set(b"\\^=\r\n\t\f")  # each ends an ISO 2022 escape


@dataclass(frozen=True)
class QueryIdentifier:
    """The keys of a C-FIND, C-MOVE or C-GET request."""

    level: str
    keys: dict[str, str]  # by keyword; empty for a return key
    private: dict[int, str]  # by tag, read as text whatever the VR
    character_set: str
    requested: tuple[tuple[int, str, str], ...]  # tag, VR and keyword of each standard key


def parse_identifier(encoded: BytesIO, implicit: bool) -> QueryIdentifier:
    """Parse `encoded`, or raise InputError. pydicom would reject it for one malformed number."""
    raw = _read_raw_values(encoded, implicit)
    character_set = raw.pop(_CHARACTER_SET_TAG, b"").decode("latin-1").rstrip("\0 ")
    try:
        encodings = convert_encodings(character_set.split("\\"))
        texts = {tag: _decode_text(tag, value, encodings) for tag, value in raw.items()}
    except (LookupError, UnicodeError) as error:
        raise InputError("the keys are not in their Specific Character Set") from error
    level = texts.pop(_LEVEL_TAG, "").upper()
    standard = [tag for tag in sorted(texts) if dictionary_has_tag(tag) and 8 <= tag >> 16 < 0xFFFE]
    requested = tuple((tag, dictionary_VR(tag)[:2], dictionary_keyword(tag)) for tag in standard)
    return QueryIdentifier(
        level,
        {keyword: texts[tag] for tag, _, keyword in requested},
        {tag: text for tag, text in texts.items() if tag >> 16 & 1 and tag & 0xFFFF},
        character_set,
        requested,
    )


def create_match_encoder(
    identifier: QueryIdentifier, implicit: bool, supported: Container[str]
) -> Callable[[Mapping[str, str], Sequence[FlatElement]], bytes]:
    """Return an encoder of responses with the requested keys in `supported` (PS3.4 C.2.2.1.3).

    Each response uses a character set that can represent its text.
    """
    returned = (key for key in identifier.requested if key[2] in supported)
    layout = sorted({*returned, *_ALWAYS_RETURNED})
    level = {"QueryRetrieveLevel": identifier.level}

    def encode_match(attributes: Mapping[str, str], private: Sequence[FlatElement]) -> bytes:
        get_value = {**attributes, **level}.get
        elements: list[FlatElement] = [
            (tag, vr, get_value(keyword, "")) for tag, vr, keyword in layout
        ]
        elements += private
        text = "".join([str(element[2]) for element in elements])
        codec = "ascii"
        if not text.isascii():
            in_latin_1 = identifier.character_set == _LATIN_1 and max(text) <= "\xff"
            name, codec = (_LATIN_1, "latin-1") if in_latin_1 else (_UTF_8, "utf-8")
            elements.append((_CHARACTER_SET_TAG, "CS", name))
        return encode_elements(sorted(elements), implicit, codec)

    return encode_match


def _read_raw_values(encoded: BytesIO, implicit: bool) -> dict[int, bytes]:
    """Sequences are left empty, since the node holds none to match or return."""
    values: dict[int, bytes] = {}
    with wrap_input_errors("the request's keys are not a DICOM dataset"):
        for count, element in enumerate(data_element_generator(encoded, implicit, True)):
            if count == MAX_KEYS:
                raise InputError(f"the request has more than {MAX_KEYS} keys")
            value = b""
            if isinstance(element, RawDataElement):
                value = element.value or b""
                if len(value) != element.length:
                    raise InputError("the request's identifier is truncated")
            values[int(element.tag)] = value
    return values


def _decode_text(tag: int, value: bytes, encodings: list[str]) -> str:
    vr = dictionary_VR(tag) if dictionary_has_tag(tag) else "UN"
    if vr == "SQ" or not value:
        return ""
    if vr != "UI" and len(value) > MAX_KEY_BYTES:
        raise InputError(f"key ({tag >> 16:04X},{tag & 0xFFFF:04X}) is too long")
    if vr == "US":
        return str(int.from_bytes(value[:2], "little"))
    return decode_bytes(value, encodings, _DELIMITERS).strip("\0 ")

"""Decodes an HL7 v2 message into segments whose fields are split only when they are read.

The `hl7` library parses the header and resolves escapes. Its full parse builds an object for every
component, which takes longer than everything else that is done with a report.
"""

import codecs
import re
from collections.abc import Iterator

import hl7

from dicomnode.reports.fields import MAX_FIELD_LENGTH
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError

MAX_MESSAGE_BYTES = 24 * 2**20  # a document of 16 MB, in Base64
MAX_LINES = 20_000
MAX_REPETITIONS = 100  # of a field that is not text

_MAX_FIELDS = 64
_MAX_HEADER_BYTES = 4096
_FRAMING = b"\x0b\x1c\r\n\t \0"
_ESCAPE_SEQUENCE = r"(?:[FSTREHNP]|[XCM][0-9A-Fa-f]{2,}|Z\w{1,16}|\.[A-Za-z]{2} ?[+-]?\d{0,9})"
_HEADER = re.compile(rb"MSH([^\w\s])(?:(?!\1)[^\w\s]){2,5}\1")

# HL7 table 0211, where Python does not know the name.
_CODEC_BY_CHARSET = {
    "UNICODE UTF-8": "utf-8",
    "UNICODE": "utf-8",
    "8859/1": "cp1252",  # a superset, which senders mislabel
    "ISO IR14": "shift_jis",
    "ISO IR87": "iso2022_jp_ext",
    "ISO IR159": "iso2022_jp_ext",
    "GB 18030-2000": "gb18030",
    "KS X 1001": "euc_kr",
    "BIG-5": "big5",
}


class Segment:
    """One segment. Field and component numbers start at 1, as in the standard."""

    __slots__ = ("_codec", "_fields", "_header", "name")

    def __init__(self, line: str, header: hl7.Message, codec: str) -> None:
        self._fields = line.split(header.separators[1], _MAX_FIELDS)
        self._header, self._codec = header, codec
        self.name = self._fields[0]
        if self.name == "MSH":
            self._fields.insert(1, header.separators[1])

    def get_raw(self, field: int) -> str:
        return self._fields[field] if field < len(self._fields) else ""

    def get_value(self, field: int, component: int = 1, subcomponent: int = 1) -> str:
        """Return one value of the field's first repetition."""
        value = self.get_raw(field).partition(self._header.separators[2])[0]
        return self._select(value, component, subcomponent) if value else ""

    def list_values(self, field: int, component: int = 1) -> list[str]:
        """Return one component of each repetition."""
        repetitions = self.get_raw(field).split(self._header.separators[2], MAX_REPETITIONS)
        if len(repetitions) > MAX_REPETITIONS:
            raise InputError(f"{self.name}-{field} has over {MAX_REPETITIONS} repetitions")
        return [self._select(value, component, 1) for value in repetitions]

    def get_text(self, field: int, first_component: int = 1) -> str:
        """Return a field from `first_component` on, with one line per repetition."""
        _, _, repetition, component, _ = self._header.separators
        parts = self.get_raw(field).split(component, first_component - 1)
        text = parts[-1] if len(parts) == first_component and parts[-1] != '""' else ""
        return self._unescape(text.replace(repetition, "\n"))

    def list_words(self, field: int) -> list[str]:
        """Return the non-empty components and subcomponents of a field."""
        pattern = f"[^{re.escape(self._header.separators)}]+"
        values = re.findall(pattern, self.get_raw(field)[: 4 * MAX_FIELD_LENGTH])
        return [self._unescape(value).strip() for value in values if value.strip()]

    def _select(self, value: str, component: int, subcomponent: int) -> str:
        separators = self._header.separators
        for separator, number in ((separators[3], component), (separators[4], subcomponent)):
            parts = value.split(separator, number)
            value = parts[number - 1] if number <= len(parts) else ""
        if len(value) > MAX_FIELD_LENGTH and self.name != "OBX":
            raise InputError(f"a value in {self.name} is over {MAX_FIELD_LENGTH} characters long")
        return "" if value == '""' else self._unescape(value).strip()

    def _unescape(self, text: str) -> str:
        escape = self._header.esc
        if escape not in text:
            return text
        if text.count(escape) > 4 * MAX_LINES:
            raise InputError(f"a field of {self.name} has over {2 * MAX_LINES:,} escape sequences")
        # The library would drop the text between two escape characters that start no sequence.
        pattern = f"{re.escape(escape)}({_ESCAPE_SEQUENCE}{re.escape(escape)})?"
        text = re.sub(pattern, lambda match: match[0] if match[1] else f"{escape}E{escape}", text)
        replacements = {"H": "", "N": "", ".br": "\n", ".BR": "\n"}
        for sequence in set(text.split(escape)[1::2]):
            if re.fullmatch(r"X(?:[0-9A-Fa-f]{2})+", sequence):
                replacements[sequence] = _decode(bytes.fromhex(sequence[1:]), self._codec, True)[0]
        return str(self._header.unescape(text, replacements))


def parse_segments(data: bytes, default_charset: str = "") -> list[Segment]:
    """Return the segments of one message, MSH first. Raises InputError if it is malformed."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise InputError(f"the message is over {MAX_MESSAGE_BYTES // 2**20} MB")
    data = data.removeprefix(codecs.BOM_UTF8).strip(_FRAMING)
    if not _HEADER.match(data) or not data[:9].isascii():
        raise InputError("the message does not start with a valid MSH segment")
    if max(data.count(b"\r"), data.count(b"\n")) > MAX_LINES:
        raise InputError(f"the message has over {MAX_LINES:,} lines")
    first_line = data[:_MAX_HEADER_BYTES].splitlines()[0].decode("latin-1")
    with wrap_input_errors("the MSH segment is malformed"):
        header = hl7.parse(first_line[: first_line.index(first_line[3], 4)])
    if len({*header.separators, header.esc}) < 6:
        raise InputError("MSH-2 repeats an encoding character")
    charsets = Segment(first_line, header, "latin-1").list_values(18)
    declared = next((name for name in reversed(charsets) if name.upper() not in ("", "ASCII")), "")
    is_plain = data.isascii() and b"\x1b" not in data and b"\\X" not in data
    codec = "utf-8" if is_plain else find_codec(declared or default_charset or "utf-8")
    text, codec = _decode(data, codec, is_assumed=not (declared or default_charset))
    start = rf"[\r\n][\r\n \t]{{0,8}}(?=[A-Z][A-Z0-9]{{2}}(?:{re.escape(first_line[3])}))"
    lines = re.split(start, text)  # any other line break belongs to a field
    segments = [Segment(line.rstrip("\r\n"), header, codec) for line in lines]
    if any(segment.name == "MSH" for segment in segments[1:]):
        raise InputError("the message has more than one MSH segment")
    return segments


def split_messages(content: bytes) -> Iterator[bytes]:
    """Yield the messages of a file, with or without batch headers and MLLP framing."""
    content = content.removeprefix(codecs.BOM_UTF8)
    for part in re.split(rb"[\r\n\x0b\x1c](?=(?:MSH|[FB][HT]S)[^\w\s])", content):
        message = part.strip(_FRAMING)
        if message and not re.match(rb"[FB][HT]S", message):
            yield message


def find_codec(charset: str) -> str:
    """Return Python's name for a character set of MSH-18 or IANA. InputError if it is unknown."""
    name = charset.strip().upper()
    name = _CODEC_BY_CHARSET.get(name) or re.sub(r"^8859/", "iso8859-", name)
    with wrap_input_errors("the character set (MSH-18 or the configured default) is unknown"):
        if b"MSH|".decode(name) != "MSH|":
            raise LookupError(name)
        return codecs.lookup(name).name


def _decode(data: bytes, codec: str, is_assumed: bool) -> tuple[str, str]:
    """Return the text and its codec. Bytes that contradict an assumed codec are Windows-1252."""
    try:
        return data.decode(codec), codec
    except UnicodeError:
        if not is_assumed:
            raise InputError(f"the message is not valid {codec}; check MSH-18") from None
        return data.decode("cp1252", "replace"), "cp1252"

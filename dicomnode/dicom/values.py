"""Lenient access to element values: an absent, empty or malformed one reads as empty or None.

`key` is a DICOM keyword or a tag. No function here raises on the content of a dataset.
"""

import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta, timezone
from functools import lru_cache
from math import isfinite
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.tag import BaseTag, Tag

type ElementKey = str | int

_TEXT_VRS = frozenset({"CS", "DA", "DS", "IS", "LO", "SH", "TM", "UI"})
_PRINTABLE = re.compile(rb"[ -~]+\0?")  # the same in every character set

# The separators are those of ACR-NEMA, which old scanners and anonymisers still write.
_DATE = r"(\d{4})[.-]?(\d\d)[.-]?(\d\d)"
_TIME = r"(\d\d)(?::?(\d\d)(?::?(\d\d)(?:\.(\d*))?)?)?"
_OFFSET = r"([+-])(\d\d):?(\d\d)"


def get_value(dataset: Dataset, key: ElementKey) -> Any:
    """Return the value as pydicom parses it, or None."""
    try:
        return dataset[key].value
    except Exception:  # pydicom parses on first access, and raises many types
        return None


def get_strings(dataset: Dataset, key: ElementKey) -> tuple[str, ...]:
    """Return each value of an element as a string, without padding."""
    tag, default_vr = _look_up_tag(key)
    element = dataset.get_item(tag, keep_deferred=True)
    if element is None:
        return ()
    if _is_raw_unsigned_short(element, default_vr):
        return (str(int.from_bytes(element.value, "little")),)
    value = element.value if _is_raw_ascii(element, default_vr) else get_value(dataset, tag)
    if isinstance(value, bytes):  # plain, or a private or overlong element whose VR is unknown
        value = value.decode("latin-1").split("\\")
    if value is None or isinstance(value, pydicom.Sequence):
        return ()
    parts = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    stripped = tuple(str(part).strip(" \0") for part in parts)
    return stripped if any(stripped) else ()


def get_string(dataset: Dataset, key: ElementKey) -> str:
    """Return an element as a string, with a backslash between values; "" if there is none."""
    return "\\".join(get_strings(dataset, key))


def get_floats(dataset: Dataset, key: ElementKey, count: int | None = None) -> tuple[float, ...]:
    """Return an element's numbers; () unless all are finite and, if given, there are `count`."""
    try:
        floats = tuple(map(float, get_strings(dataset, key)))
    except ValueError:
        return ()
    return floats if all(map(isfinite, floats)) and count in (None, len(floats)) else ()


def get_float(dataset: Dataset, key: ElementKey) -> float | None:
    """Return an element's one finite number."""
    floats = get_floats(dataset, key, 1)
    return floats[0] if floats else None


def get_integer(dataset: Dataset, key: ElementKey) -> int | None:
    """Return an element's one integer."""
    number = get_float(dataset, key)
    return int(number) if number is not None and number.is_integer() else None


def get_items(dataset: Dataset, key: ElementKey) -> Sequence[Dataset]:
    """Return the items of a sequence; none if the element is anything else."""
    value = get_value(dataset, key)
    return value if isinstance(value, pydicom.Sequence) else ()


def get_first_item(dataset: Dataset, key: ElementKey) -> Dataset:
    """Return the first item of a sequence, or an empty dataset."""
    items = get_items(dataset, key)
    return items[0] if items else Dataset()


def get_code_value(item: Dataset) -> str:
    """Return a code item's value, from whichever of its three attributes holds it (PS3.3 8.1)."""
    keywords = ("CodeValue", "LongCodeValue", "URNCodeValue")
    return next((value for keyword in keywords if (value := get_string(item, keyword))), "")


def find_private_tag(dataset: Dataset, group: int, creator: str, offset: int) -> int | None:
    """Return the tag at `offset` in the block that `creator` reserves, in any letter case.

    Anonymisers drop private creators, so the first block counts if nothing reserves it.
    """
    first_creator_tag = group << 16 | 0x10
    creator_tags = range(first_creator_tag, first_creator_tag + 0xF0)
    for tag in filter(creator_tags.__contains__, map(int, list(dataset.keys()))):
        if get_string(dataset, tag).upper() == creator.upper():
            return group << 16 | (tag & 0xFF) << 8 | offset
    return None if get_string(dataset, first_creator_tag) else group << 16 | 0x1000 | offset


def get_date(dataset: Dataset, key: ElementKey) -> date | None:
    return _parse_date(get_string(dataset, key))


def get_time(dataset: Dataset, key: ElementKey) -> time | None:
    return _parse_time(get_string(dataset, key))


def get_datetime(dataset: Dataset, key: ElementKey) -> datetime | None:
    """Return a DT value that has at least the hour. It has a time zone only if it names one."""
    match = re.fullmatch(r"(\d{8})([\d:.]+)([+-].*)?", get_string(dataset, key))
    if match and (day := _parse_date(match[1])) and (time_of_day := _parse_time(match[2])):
        return datetime.combine(day, time_of_day, _parse_timezone(match[3] or ""))
    return None


def get_timezone(dataset: Dataset) -> timezone | None:
    """Return the time zone of all the dataset's dates and times, if it names one."""
    return _parse_timezone(get_string(dataset, "TimezoneOffsetFromUTC"))


def get_transfer_syntax(dataset: Dataset) -> str:
    """Return the Transfer Syntax UID; without file meta information, the one that was detected."""
    meta = getattr(dataset, "file_meta", None)
    declared = "" if meta is None else get_string(meta, "TransferSyntaxUID")
    implicit_vr, little_endian = dataset.original_encoding
    explicit = "1.2.840.10008.1.2.2" if little_endian is False else "1.2.840.10008.1.2.1"
    return declared or ("1.2.840.10008.1.2" if implicit_vr else explicit)


@lru_cache(maxsize=4096)
def _look_up_tag(key: ElementKey) -> tuple[BaseTag, str]:
    tag = Tag(key)
    return tag, dictionary_VR(tag) if dictionary_has_tag(tag) else "UN"


def _is_raw_ascii(element: DataElement | RawDataElement, default_vr: str) -> bool:
    """Return whether the raw bytes are the string, which pydicom takes ten times as long to get."""
    is_text = isinstance(element, RawDataElement) and (element.VR or default_vr) in _TEXT_VRS
    return is_text and bool(element.value and _PRINTABLE.fullmatch(element.value))


def _is_raw_unsigned_short(element: DataElement | RawDataElement, default_vr: str) -> bool:
    """Return whether the raw bytes are one US value, such as Rows, for the same reason."""
    is_raw = isinstance(element, RawDataElement) and element.is_little_endian
    return is_raw and (element.VR or default_vr) == "US" and len(element.value or b"") == 2


def _parse_date(encoded: str) -> date | None:
    match = re.fullmatch(_DATE, encoded)
    try:
        return date(*map(int, match.groups())) if match else None
    except ValueError:
        return None


def _parse_time(encoded: str) -> time | None:
    match = re.fullmatch(_TIME, encoded)
    if not match:
        return None
    hour, minute, second, fraction = match.groups("0")
    try:
        clamped_second = 59 if second == "60" else int(second)
        return time(int(hour), int(minute), clamped_second, int(fraction[:6].ljust(6, "0")))
    except ValueError:
        return None


def _parse_timezone(encoded: str) -> timezone | None:
    match = re.fullmatch(_OFFSET, encoded)
    if not match or int(match[2]) > 14:
        return None
    offset = timedelta(hours=int(match[2]), minutes=int(match[3]))
    return timezone(-offset if match[1] == "-" else offset)

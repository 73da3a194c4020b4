"""Parses JPEG, JPEG-LS and JPEG 2000 codestream headers, which the codecs do not validate."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from struct import error as StructError
from struct import unpack_from
from typing import Literal

from retrieval.errors import InputError

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_START_OF_JPEG_2000 = b"\xff\x4f\xff\x51"  # SOC, then SIZ
_START_OF_LS_FRAME = 0xFFF7
_START_OF_FRAME = {*range(0xFFC0, 0xFFD0), _START_OF_LS_FRAME} - {0xFFC4, 0xFFC8, 0xFFCC}
_START_OF_SCAN, _APP0, _FILL = 0xFFDA, 0xFFE0, 0xFFFF
_RESTART_0 = 0xD0
_MAX_ZEROS_IN_CODE = 3  # bytes: a JPEG-LS code ends with at most 16 bits after its last 1

# A restart marker with the fill bytes before it. The lookbehind keeps a long fill linear.
_RESTART_MARKER = re.compile(rb"(\xff(?<!\xff\xff)\xff*+[\xd0-\xd7])")
_FILLER = bytes.fromhex("b5 e3 9c f6 a7 d2 6b ec 95 fb 4e c9 bd 73 ea 8f")  # arbitrary, without FF
_LAST_FILLER = _FILLER * 256  # outlasts the blocks of an MCU that lie outside the image


@dataclass(frozen=True)
class CodestreamHeader:
    codec: Literal["JPEG", "JPEG-LS", "JPEG 2000"]
    shape: tuple[int, int, int]  # rows, columns and components
    precision: int  # in bits
    colour_space: str = ""  # "RGB" or "YBR_FULL", where a JPEG's markers name it
    scan_offset: int = 0  # of a JPEG's first entropy-coded byte


def parse_codestream_header(codestream: bytes) -> CodestreamHeader:
    """Return what a codestream declares. Raises InputError if it is truncated or malformed."""
    if _END_OF_IMAGE not in codestream.rstrip(b"\0")[-8:]:
        raise InputError("the codestream is truncated: it has no end marker")
    try:
        if codestream.startswith(_START_OF_IMAGE):
            return _parse_jpeg_header(codestream)
        return _parse_jpeg_2000_header(codestream)
    except StructError, ValueError, IndexError:
        raise InputError("the codestream's header is malformed") from None


def insert_jpeg_filler(codestream: bytes, header: CodestreamHeader) -> bytes:
    """Return the JPEG with arbitrary bytes after each entropy-coded segment.

    A decoder skips them after a complete segment and consumes them after a truncated one, so the
    result decodes to the same pixels only if nothing is missing. Raises InputError if the restart
    markers show that a whole segment is missing.
    """
    scans = codestream[header.scan_offset : codestream.rindex(_END_OF_IMAGE)].rstrip(b"\xff")
    parts = _RESTART_MARKER.split(scans, maxsplit=prod(header.shape))
    next_restart = 0
    for marker in parts[1::2]:
        restart = marker[-1] - _RESTART_0
        if restart != next_restart and (restart or header.shape[2] == 1):  # a scan restarts at 0
            raise InputError("the codestream is truncated: a restart interval is missing")
        next_restart = (restart + 1) % 8
    parts[::2] = [segment + _FILLER for segment in parts[::2]]
    # One more interval is decoded only if the JPEG was cut just before a restart marker.
    tail = (_LAST_FILLER, bytes((0xFF, _RESTART_0 + next_restart)), _FILLER, _END_OF_IMAGE)
    return b"".join((codestream[: header.scan_offset], *parts, *tail))


def remove_jpeg_ls_padding(codestream: bytes) -> Iterator[bytes]:
    """Yield the codestream with fewer zero bytes before its end marker, the fewest first.

    The scan's last code may itself end in zeros, so only decoding finds the right one.
    """
    padded = codestream[: codestream.rindex(_END_OF_IMAGE)].rstrip(b"\xff")
    data = padded.rstrip(b"\0")
    for zero_count in range(min(len(padded) - len(data), _MAX_ZEROS_IN_CODE + 1)):
        yield data + bytes(zero_count) + _END_OF_IMAGE


def _parse_jpeg_header(codestream: bytes) -> CodestreamHeader:
    segments: dict[int, bytes] = {}
    offset, marker = len(_START_OF_IMAGE), 0
    while marker != _START_OF_SCAN:
        marker, length = unpack_from(">HH", codestream, offset)
        if marker == _FILL:
            offset += 1
            continue
        if marker < 0xFF00:
            raise ValueError("expected a marker")
        segments.setdefault(marker, codestream[offset + 4 : offset + 2 + length])
        offset += 2 + length
    [frame_header] = (segments[marker] for marker in _START_OF_FRAME & segments.keys())
    precision, rows, columns, components = unpack_from(">BHHB", frame_header)
    is_jfif = segments.get(_APP0, b"").startswith(b"JFIF")
    has_rgb_ids = frame_header[6::3].upper() == b"RGB"
    colour_space = "RGB" if has_rgb_ids else "YBR_FULL" if is_jfif and components == 3 else ""
    return CodestreamHeader(
        "JPEG-LS" if _START_OF_LS_FRAME in segments else "JPEG",
        (rows, columns, components),
        precision,
        colour_space,
        offset,
    )


def _parse_jpeg_2000_header(codestream: bytes) -> CodestreamHeader:
    start = codestream.index(_START_OF_JPEG_2000)  # some writers wrap it in a JP2 file
    right, bottom, left, top = unpack_from(">4I", codestream, start + 8)
    components, depth = unpack_from(">HB", codestream, start + 40)
    precision = (depth & 0x7F) + 1  # the high bit marks signed samples
    return CodestreamHeader("JPEG 2000", (bottom - top, right - left, components), precision)

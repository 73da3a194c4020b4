"""Content negotiation (PS3.18 8.7), and the UIDs in a request's path."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from fastapi import HTTPException, Request
from pydicom import uid
from python_multipart.multipart import parse_options_header

from dicomnode.web.dicomweb.json_model import DICOM_JSON

DICOM_MEDIA_TYPE = "application/dicom"
OCTET_STREAM = "application/octet-stream"
DEFAULT_SYNTAX = uid.ExplicitVRLittleEndian

FRAME_MEDIA_TYPES: dict[str, str] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "image/jpeg"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "image/jls"),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "image/jp2"),
    **dict.fromkeys((uid.JPEG2000MCLossless, uid.JPEG2000MC), "image/jpx"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "image/jphc"),
    uid.RLELossless: "image/dicom-rle",
}
"""The media type of a compressed frame, by transfer syntax."""

_UID_KEYWORDS = {
    "study": "StudyInstanceUID",
    "series": "SeriesInstanceUID",
    "instance": "SOPInstanceUID",
}
_MAX_MEDIA_RANGES = 64


@dataclass(frozen=True)
class MediaRange:
    """One media range of an Accept header. If multipart, `media_type` is that of the parts."""

    media_type: str
    transfer_syntax: str  # a UID, "*" for any, or "" for the default
    is_multipart: bool

    def accepts(self, media_type: str) -> bool:
        return self.media_type in (media_type, "*/*", f"{media_type.partition('/')[0]}/*")


def parse_accept(request: Request) -> list[MediaRange]:
    """Return the media ranges that `request` accepts, in order of preference."""
    parameter = request.query_params.get("accept", "").replace("dicom json", "dicom+json")
    header = parameter or ",".join(request.headers.getlist("accept"))
    ranked = []
    for entry in (header or "*/*").lower().split(",")[:_MAX_MEDIA_RANGES]:
        media_type, options = parse_options_header(entry.strip())
        parameters = {k.decode("latin-1"): v.decode("latin-1") for k, v in options.items()}
        is_multipart = media_type.startswith(b"multipart/")
        part_type = parameters.get("type", "*/*") if is_multipart else media_type.decode("latin-1")
        weight = float(q) if re.fullmatch(r"[01](\.[0-9]*)?", q := parameters.get("q", "")) else 1
        if weight:
            syntax = parameters.get("transfer-syntax", "")
            ranked.append((weight, MediaRange(part_type, syntax, is_multipart)))
    return [media_range for _, media_range in sorted(ranked, key=lambda pair: -pair[0])]


def select_media_type(request: Request, offered_types: Collection[str]) -> str:
    """Return the one of `offered_types` that `request` prefers. If none, raises HTTP 406."""
    for media_range in parse_accept(request):
        for media_type in filter(media_range.accepts, offered_types):
            return media_type
    raise _create_not_acceptable_error(" or ".join(offered_types))


def require_json(request: Request) -> None:
    select_media_type(request, (DICOM_JSON, "application/json"))


def select_file_syntax(media_ranges: list[MediaRange], stored_syntax: str) -> str:
    """Return the transfer syntax in which to send a file: `stored_syntax` or the default."""
    for media_range in media_ranges:
        if media_range.transfer_syntax in ("*", stored_syntax):
            return stored_syntax
        if media_range.transfer_syntax in ("", DEFAULT_SYNTAX):
            return DEFAULT_SYNTAX
    offer = f"{DICOM_MEDIA_TYPE} with the transfer-syntax * or {DEFAULT_SYNTAX}"
    raise _create_not_acceptable_error(offer)


def select_frame_type(request: Request, stored_syntax: str) -> str:
    """Return the media type of `stored_syntax`, or OCTET_STREAM if frames must be decoded."""
    stored_type = FRAME_MEDIA_TYPES.get(stored_syntax)
    for media_range in parse_accept(request):
        syntax, accepts = media_range.transfer_syntax, media_range.accepts
        is_as_stored = syntax in ("*", stored_syntax)
        if stored_type and is_as_stored and (accepts(stored_type) or accepts(OCTET_STREAM)):
            return stored_type
        if accepts(OCTET_STREAM) and syntax in ("", "*", DEFAULT_SYNTAX):
            return OCTET_STREAM
        if stored_type and accepts(stored_type) and not syntax:
            return stored_type
    raise _create_not_acceptable_error(" or ".join(filter(None, (OCTET_STREAM, stored_type))))


def _create_not_acceptable_error(available_types: str) -> HTTPException:
    return HTTPException(406, f"the Accept header cannot be met: this comes as {available_types}")


def get_path_uids(request: Request) -> dict[str, str]:
    """Return the UIDs in the path as C-FIND keys. A wildcard or a list gives HTTP 400."""
    uids = {k: v for name, k in _UID_KEYWORDS.items() if (v := request.path_params.get(name))}
    for keyword, value in uids.items():
        if re.search(r"[*?\\]|^[ \0]*$", value):
            raise HTTPException(400, f"the {keyword} in the path must be one UID")
    return uids

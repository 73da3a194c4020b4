"""The DICOM JSON model (PS3.18 annex F), for attributes that are held as text."""

from collections.abc import Iterable, Mapping
from functools import cache
from math import isfinite
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from fastapi import Query, Request, Response
from pydicom.datadict import dictionary_VR
from pydicom.tag import Tag

DICOMWEB_ROOT = "/dicom-web"
DICOM_JSON = "application/dicom+json"

type JsonObject = dict[str, Any]

IdentifyParameter = Annotated[bool, Query(description="False replaces the patient by a case code")]

_NUMERIC_VRS = {"DS", "FD", "FL", "IS", "SL", "SS", "SV", "UL", "US", "UV"}
_NAME_GROUPS = ("Alphabetic", "Ideographic", "Phonetic")
_RESOURCE_NAMES = ("studies", "series", "instances")


class DicomJsonResponse(Response):
    media_type = DICOM_JSON

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def build_json_dataset(attributes: Mapping[str, str | list[JsonObject]]) -> JsonObject:
    """Return attributes, by keyword, as a dataset. A list is the items of a sequence."""
    elements = {}
    for keyword, value in attributes.items():
        tag, vr = _get_tag_and_vr(keyword)
        if isinstance(value, str):
            elements[tag] = build_json_element(vr, value.split("\\") if value else ())
        elif value:
            elements[tag] = {"vr": vr, "Value": value}
    return dict(sorted(elements.items()))


def build_json_element(vr: str, texts: Iterable[str]) -> JsonObject:
    """Return an element. A value that is empty, or invalid for a numeric `vr`, becomes null."""
    values = [_convert_value(vr, text) if text else None for text in texts]
    return {"vr": vr, "Value": values} if values else {"vr": vr}


def build_resource_url(request: Request, *uids: str) -> str:
    """Return the URL of the study, series or instance that `uids` name, in that order."""
    segments = zip(_RESOURCE_NAMES, uids, strict=False)
    path = "".join(f"/{name}/{quote(uid, safe='')}" for name, uid in segments)
    host, is_proxied = request.headers["host"], "x-forwarded-for" in request.headers
    if ":" not in host.rpartition("]")[2] and not is_proxied:  # dicomweb-client drops the port
        host += f":{request.scope['server'][1]}"
    return f"{request.scope['scheme']}://{host}{DICOMWEB_ROOT}{path}"


@cache
def _get_tag_and_vr(keyword: str) -> tuple[str, str]:
    return f"{Tag(keyword):08X}", dictionary_VR(keyword)


def _convert_value(vr: str, text: str) -> object:
    if vr == "PN":
        return {k: group for k, group in zip(_NAME_GROUPS, text.split("="), strict=False) if group}
    if vr not in _NUMERIC_VRS:
        return text
    if text.isascii() and text.isdigit() and len(text) <= 20:  # a float would round a UV
        return int(text)
    try:
        number = float(text)
    except ValueError:
        return None
    return None if not isfinite(number) else int(number) if number.is_integer() else number

"""QIDO-RS: the queries of C-FIND, as URLs."""

import re
from difflib import get_close_matches
from functools import cache, partial
from itertools import islice
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from pydicom.datadict import dictionary_VR, keyword_for_tag, tag_for_keyword

from dicomnode.dicom.matching import is_universal
from dicomnode.search import browse
from dicomnode.search.time_slicing import time_slicer
from dicomnode.storage.catalogue import Attributes
from dicomnode.web.context import ReaderContext
from dicomnode.web.dicomweb import json_model, negotiation
from dicomnode.web.dicomweb.json_model import DicomJsonResponse, build_resource_url
from dicomnode.web.dicomweb.metadata import load_mask
from retrieval.errors import InputError

MAX_MATCHES = 10_000  # in one response; `offset` gives the rest

_MAX_AUDITED_STUDIES = 100
_LEVELS = {"studies": "STUDY", "series": "SERIES", "instances": "IMAGE"}
_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
_COSTLY_KEYWORDS = browse.COUNT_KEYWORDS & set(browse.KEYWORDS_BY_LEVEL["PATIENT"])  # on request
_MATCHING_OPTIONS = ("emptyvaluematching", "fuzzymatching", "multiplevaluematching")
_OPTIONS = ("accept", "charset", "identify", "includefield", "limit", "offset", *_MATCHING_OPTIONS)
_KEYWORDS_BY_LOWER_CASE = {name.lower(): name for name in browse.KEYWORDS_BY_LEVEL["IMAGE"]}
_MISSPELLING_SIMILARITY = 0.9
_MAX_NAMED_PARAMETERS = 10  # in a Warning header

CountParameter = Annotated[int, Query(ge=0, lt=1 << 31)]

router = APIRouter(tags=["DICOMweb"], default_response_class=DicomJsonResponse)


@router.get("/studies", name="search")
@router.get("/series", name="search")
@router.get("/instances", name="search")
@router.get("/studies/{study}/series", name="search")
@router.get("/studies/{study}/instances", name="search")
@router.get("/studies/{study}/series/{series}/instances", name="search")
def search_resources(
    context: ReaderContext,
    limit: CountParameter = MAX_MATCHES,
    offset: CountParameter = 0,
    fuzzymatching: bool = False,
    emptyvaluematching: bool = False,
    multiplevaluematching: bool = False,
    identify: json_model.IdentifyParameter = True,
) -> Response:
    """Search by attributes, each named by its keyword or tag and matched as in C-FIND.

    A date range and a time range form one period: `StudyDate=20240101-20240103` with
    `StudyTime=1800-0600` runs from 18:00 on the first day to 06:00 on the last. With
    `fuzzymatching`, each word must start a word of the name or, after a leading `*`, lie within
    one; PatientID and AccessionNumber then match in any letter case.
    """
    negotiation.require_json(request := context.request)
    level = _LEVELS[request.scope["path"].rpartition("/")[2]]
    keys, unsupported = _parse_query(request)
    limit = min(limit, MAX_MATCHES)
    keywords = [*browse.KEYWORDS_BY_LEVEL[level], browse.AVAILABILITY]
    keywords = [name for name in keywords if name in keys or name not in _COSTLY_KEYWORDS]
    matches = browse.find_matches(
        context.store,
        level,
        {browse.AVAILABILITY: ""} | keys,
        offset=offset,
        limit=limit + 1,
        fuzzy=fuzzymatching,
        combine_date_time=True,
    )
    rows, study_uids = [], {}
    get_mask = cache(partial(load_mask, context.store))
    with time_slicer:
        for match in islice(matches, limit):
            time_slicer.yield_if_expired()
            row = _build_row(request, match, keywords)
            if not identify:
                row = get_mask(match["StudyInstanceUID"]).mask_dataset(row)
            rows.append(msgspec.Raw(msgspec.json.encode(row)))
            study_uids[match["StudyInstanceUID"]] = True
        has_more = next(matches, None) is not None
    studies = list(study_uids)[:_MAX_AUDITED_STUDIES]
    context.audit_action("query", level=level, matches=len(rows), studies=studies)

    response = DicomJsonResponse(rows) if rows else Response(status_code=204)
    matched_keys = browse.select_matching_keys(level, keys)
    ignored = [k for k, key in keys.items() if k not in matched_keys and not is_universal(key)]
    warnings = {
        "There are additional results that can be requested": has_more,
        _format_unsupported_matching("Empty Value Matching"): emptyvaluematching,
        _format_unsupported_matching("Multiple Value Matching"): multiplevaluematching,
        f"These attributes were not matched: {', '.join(ignored)}": ignored,
        f"These parameters are not supported: {', '.join(unsupported)}": unsupported,
    }
    for warning in filter(warnings.get, warnings):
        response.headers.append("Warning", f"299 {build_resource_url(request)}: {warning}")
    return response


def _format_unsupported_matching(name: str) -> str:
    """Return the text of PS3.18 8.3.4.5 and 8.3.4.6."""
    parameter = name.lower().replace(" ", "")
    return f"The {parameter} parameter is not supported. {name} has not been performed."


def _parse_query(request: Request) -> tuple[dict[str, str], list[str]]:
    """Return the C-FIND keys, of which an empty one is only asked for, and the other names.

    PS3.18 8.3 has unsupported parameters ignored. A misspelt keyword is refused instead, since
    ignoring it would answer a query for one patient with all of them.
    """
    query = request.query_params
    fields = ",".join(query.getlist("includefield")).split(",")
    keys = dict.fromkeys(filter(None, map(_parse_keyword, fields)), "")
    unsupported = []
    for name, value in query.multi_items():
        if keyword := _parse_keyword(name):
            if dictionary_VR(keyword) in ("UI", "CS"):
                value = value.replace(",", "\\")
            keys[keyword] = "\\".join(filter(None, (keys.get(keyword), value)))
        elif name not in _OPTIONS:
            _check_spelling(name[:64])
            unsupported.append(re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII))
    return keys | negotiation.get_path_uids(request), unsupported[:_MAX_NAMED_PARAMETERS]


def _check_spelling(name: str) -> None:
    known = _KEYWORDS_BY_LOWER_CASE
    for close_match in get_close_matches(name.lower(), known, 1, _MISSPELLING_SIMILARITY):
        raise InputError(f"{name} is not a DICOM keyword: use {known[close_match]}")


def _parse_keyword(name: str) -> str:
    """Return "" if `name` is not an attribute. One within a sequence counts as the sequence."""
    name = name.partition(".")[0]
    if re.fullmatch(r"[0-9A-Fa-f]{8}", name):
        name = keyword_for_tag(int(name, 16))
    return name if name and tag_for_keyword(name) else ""


def _build_row(request: Request, match: Attributes, keywords: list[str]) -> json_model.JsonObject:
    url = build_resource_url(request, *(match[name] for name in _UID_KEYWORDS if name in match))
    row = {keyword: match.get(keyword, "") for keyword in keywords}
    return json_model.build_json_dataset({**row, "RetrieveURL": url})

"""Opening a study from a PACS's link."""

from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StringConstraints
from starlette.responses import RedirectResponse

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.values import get_string
from dicomnode.network.client import RequestRefusedError
from dicomnode.storage import job_queue
from dicomnode.storage.screening import is_banned
from dicomnode.storage.store import Store
from dicomnode.util.errors import NotFoundError, PeerError
from dicomnode.util.logs import describe_error
from dicomnode.web import launch
from dicomnode.web.api.schemas import RequestModel
from dicomnode.web.context import AppState, ReaderContext
from retrieval.errors import InputError

_INITIAL_WAIT_SECONDS = 0.5  # so that a complete study opens without a progress page
_EXCLUDED_DETAIL = "the patient or study is on the exclusion list, so the node does not open it"

type LaunchStatus = Literal[
    "ready",
    "fetching",
    "indexing",
    "not-found",
    "ambiguous",
    "excluded",
    "no-images",
    "unreachable",
    "failed",
]
StudyIdentifier = Annotated[str, StringConstraints(strip_whitespace=True, max_length=64)]

router = APIRouter(tags=["launch"])
link_router = APIRouter(include_in_schema=False)


class LaunchRequest(RequestModel):
    accession: StudyIdentifier = Field("", description="Matched whole; a wildcard matches nothing")
    study: StudyIdentifier = Field("", description="A Study Instance UID, which takes precedence")


class LaunchResponse(BaseModel):
    status: LaunchStatus
    detail: str = Field("", description="Why the study cannot be opened")
    study: str | None = None
    is_viewable: bool = Field(False, description="The node holds a CT or PET of the study")
    stored_count: int = Field(0, description="Objects that the node has, while it is fetching")
    total_count: int | None = None
    candidates: list[dict[str, str]] = Field([], description="Of an ambiguous accession number")


@link_router.get("/open")
async def redirect_to_console(request: Request) -> Response:
    """The link is cross-site, and so comes without the cookie. The console's own requests have it.

    `?launch` makes the console start a directory login if nobody is signed in.
    """
    parameters = {name.lower(): value for name, value in request.query_params.items()}
    query = urlencode([item for item in parameters.items() if item[0] in ("accession", "study")])
    return RedirectResponse(f"/?launch#/open?{query}", 302)


@router.post("/open")
def open_study(body: LaunchRequest, context: ReaderContext) -> LaunchResponse:
    """Find a study in the node and the PACS, and start to fetch what the node lacks of it."""
    if not (value := body.study or body.accession):
        raise InputError("the link names no study: it needs ?accession=NUMBER or ?study=UID")
    keyword: launch.SearchKeyword = "StudyInstanceUID" if body.study else "AccessionNumber"
    candidates, error = launch.find_candidates(context.store, context.node.settings, keyword, value)
    response = _start_launch(context.app, candidates, error)
    study_uids = [candidate.study_uid for candidate in candidates]
    context.audit_action("open", studies=study_uids, outcome=response.status)
    return response


@router.get("/open")
def get_launch_progress(study: StudyIdentifier, context: ReaderContext) -> LaunchResponse:
    """Follow a launch whose status is `fetching` or `indexing`."""
    fetch = context.app.study_fetcher.get_fetch(study)
    if fetch is None:
        raise NotFoundError("that study is not being fetched; the node may have been restarted")
    return _describe_fetch(context.app, fetch)


def _start_launch(
    app: AppState, candidates: list[launch.LaunchCandidate], error: Exception | None
) -> LaunchResponse:
    permitted = [candidate.match for candidate in candidates if not candidate.is_excluded]
    if candidates and not permitted:
        return LaunchResponse(status="excluded", detail=_EXCLUDED_DETAIL)
    if len(candidates) > 1:
        rows = [{k: get_string(match, k) for k in launch.CANDIDATE_KEYWORDS} for match in permitted]
        detail = "check the patient, and choose the study"
        if excluded_count := len(candidates) - len(permitted):
            detail += f". Not listed: {excluded_count} on the exclusion list"
        if error:
            detail += f". The list may be incomplete: {describe_error(error)}"
        return LaunchResponse(status="ambiguous", detail=detail, candidates=rows)
    if error:
        study_uid = candidates[0].study_uid if candidates else None
        return _describe_failure(app.node.store, study_uid, error)
    if not candidates:
        sources = " or in ".join(["the node", *launch.list_launch_peers(app.node.settings)])
        return LaunchResponse(status="not-found", detail=f"nothing matches in {sources}")
    [candidate] = candidates
    if not candidate.ae_title:
        return _describe_stored_study(app.node.store, candidate.study_uid)
    fetch = app.study_fetcher.start_fetch(candidate)
    fetch.done.wait(_INITIAL_WAIT_SECONDS)
    return _describe_fetch(app, fetch)


def _describe_fetch(app: AppState, fetch: launch.StudyFetch) -> LaunchResponse:
    store, study_uid, is_done = app.node.store, fetch.study_uid, fetch.done.is_set()
    if is_banned(store, build_dataset(StudyInstanceUID=study_uid)):  # its objects may have shown it
        return LaunchResponse(status="excluded", detail=_EXCLUDED_DETAIL)
    if fetch.error:
        return _describe_failure(store, study_uid, fetch.error)
    with store.read() as txn:
        is_indexing = fetch.has_requested_objects and job_queue.find_job(txn, "study", study_uid)
    if is_done and not is_indexing:
        return _describe_stored_study(store, study_uid)
    stored, total = app.study_fetcher.count_objects(fetch)
    status: LaunchStatus = "indexing" if is_done else "fetching"
    return LaunchResponse(status=status, study=study_uid, stored_count=stored, total_count=total)


def _describe_stored_study(store: Store, study_uid: str) -> LaunchResponse:
    if launch.has_scans(store, study_uid):
        return LaunchResponse(status="ready", study=study_uid, is_viewable=True)
    return LaunchResponse(status="no-images", detail="the node shows and searches only CT and PET")


def _describe_failure(store: Store, study_uid: str | None, error: Exception) -> LaunchResponse:
    is_unreachable = isinstance(error, PeerError) and not isinstance(error, RequestRefusedError)
    return LaunchResponse(
        status="unreachable" if is_unreachable else "failed",
        detail=describe_error(error),
        study=study_uid,
        is_viewable=study_uid is not None and launch.has_scans(store, study_uid),
    )

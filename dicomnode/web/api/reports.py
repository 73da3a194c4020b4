"""Routes of reports: the review queue, a lesion's links, and the reviewers' decisions."""

from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, BeforeValidator, Field

from dicomnode.imaging import layout
from dicomnode.labels import link_review
from dicomnode.labels.privacy import redact_sentence
from dicomnode.reports.model import Mention
from dicomnode.search.resolution import get_case_by_id
from dicomnode.search.summary import CaseSummary, summarise_case
from dicomnode.storage import cases, report_links, reports
from dicomnode.storage.catalogue import STUDIES, Study
from dicomnode.storage.report_links import REVIEW_QUEUE, Link, LinkState, SliceLocator
from dicomnode.storage.screening import may_be_hit
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import list_same_lesions
from dicomnode.storage.user_labels import CaseLocator, find_lesion_at
from dicomnode.util.errors import NotFoundError
from dicomnode.web.api.schemas import (
    BoxCorners,
    RequestModel,
    TextParameter,
    create_box,
    split_numbers,
)
from dicomnode.web.context import AdminContext, ReaderContext
from retrieval.errors import InputError
from retrieval.geometry import to_point

router = APIRouter(tags=["reports"])

_LINK = "/reports/{report}/links/{key}"

ReportId = Annotated[int, Path(ge=0, lt=10**12)]


class LinkRow(BaseModel):
    report: int
    key: str
    kind: Literal["radiology", "pathology"]
    state: LinkState
    text: str = Field(description="The report's sentence, or the specimen's diagnosis")
    site: str
    location: str = Field(description="Side, lobe and site, in words")
    outcome: dict[str, str] | None = Field(description="A specimen's `term` and `class`")
    evidence: list[str] = Field(description="Why it is, or is not, linked")
    reviewer: str
    date: str = Field(description="Of the examination or collection; empty until revealed")


class ReviewRow(LinkRow):
    attributes: dict[str, str] = Field(description="Of the patient, as the report names them")


class ReviewPage(BaseModel):
    items: list[ReviewRow]
    total: int


class ReviewStudy(BaseModel):
    study: str
    attributes: dict[str, str]


class ReviewCase(CaseSummary):
    id: int
    confirmed: bool
    fits: bool = Field(description="It agrees with what the report states")


class CitedSlice(BaseModel):
    study: str
    series: str
    phase: int
    index: int


class ReviewDetail(ReviewRow):
    report_text: str
    studies: list[ReviewStudy] = Field(description="That it may be about, newest first")
    cited: CitedSlice | None
    cases: list[ReviewCase] = Field(description="Their lesions and detections")


class SliceMark(RequestModel):
    series: TextParameter
    phase: int = 0
    image: TextParameter = Field(description="The SOP Instance UID of the slice")
    index: int = Field(ge=0)
    points: list[tuple[float, float]] = Field(
        min_length=1, max_length=4, description="Column and row of a click, line or rectangle"
    )


class DecisionRequest(RequestModel):
    action: Literal["link", "unlink", "dismiss"]
    case: int | None = Field(None, description="To link: the id of a lesion or detection")
    mark: SliceMark | None = Field(None, description="Or a mark that makes a new lesion")


class DecisionResult(BaseModel):
    state: LinkState = Field(description="A new lesion is `waiting` until it has been outlined")
    evidence: list[str]


class LesionLinkParameters(RequestModel):
    study: TextParameter
    series: TextParameter
    box: Annotated[BoxCorners, BeforeValidator(split_numbers)]
    identify: bool = Field(False, description="Return the text whole. It is audited as a reveal.")


@router.get("/review/reports")
def list_report_reviews(
    context: AdminContext,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> ReviewPage:
    """List the mentions and specimens that await a reviewer, the last received first."""
    with context.store.read() as txn:
        keys = islice(REVIEW_QUEUE.values(txn, reverse=True), offset, offset + limit)
        items = [_create_review_row(txn, link_review.require_link(txn, *key)) for key in keys]
        total = REVIEW_QUEUE.count(txn)
    context.audit_action("read report", reports=sorted({item.report for item in items}))
    return ReviewPage(items=items, total=total)


@router.get(_LINK)
def get_link_detail(report: ReportId, key: str, context: AdminContext) -> ReviewDetail:
    """Return a mention or specimen with its report, its cited image and the possible lesions."""
    with context.store.read() as txn:
        link = link_review.require_link(txn, report, key)
        studies = [study for uid in link.study_uids if (study := STUDIES.get(txn, uid))]
        studies.sort(key=lambda study: study.attributes.get("StudyDate", ""), reverse=True)
        detail = ReviewDetail(
            **dict(_create_review_row(txn, link)),
            report_text=reports.require_report(txn, report).report.text,
            studies=[ReviewStudy(study=s.uid, attributes=s.attributes) for s in studies],
            cited=link.cited and _create_cited_slice(link.cited),
            cases=[case for study in studies for case in _list_review_cases(txn, link, study)],
        )
    context.audit_action("read report", reports=[report], studies=list(link.study_uids))
    return detail


@router.put(_LINK)
def put_link_decision(
    report: ReportId, key: str, body: DecisionRequest, context: AdminContext
) -> DecisionResult:
    """Link a mention or specimen, undo its link or dismiss it. Nothing is sent to any peer."""
    if (body.case is not None) + (body.mark is not None) != (body.action == "link"):
        raise InputError("`link` takes either `case` or `mark`, and the other actions neither")
    with context.store.write() as txn:
        link = link_review.require_link(txn, report, key)
        if body.case is not None:
            link_review.link_to_lesion(txn, link, get_case_by_id(txn, body.case), context.user)
        elif body.mark:
            _link_to_mark(txn, link, body.mark, context.user)
        else:
            link_review.reject_link(txn, link, context.user, body.action == "dismiss")
        result = link_review.require_link(txn, report, key)
    context.audit_action(body.action, reports=[report], key=key, studies=list(link.study_uids))
    return DecisionResult(state=result.state, evidence=list(result.evidence))


@router.get("/lesion-links")
def list_lesion_links(
    parameters: Annotated[LesionLinkParameters, Query()], context: ReaderContext
) -> list[LinkRow]:
    """Return the report sentences and the pathology of a lesion, and of its track."""
    locator = CaseLocator(parameters.study, parameters.series, create_box(parameters.box))
    with context.store.read() as txn:
        if (lesion := find_lesion_at(txn, locator)) is None:
            raise NotFoundError("no lesion is stored there")
        study = STUDIES.require(txn, locator.study_uid)
        if not may_be_hit(txn, context.store.exclusions.load(), study):
            raise InputError("that case has since been excluded from the hits; ask again")
        track = list_same_lesions(txn, lesion)
        links = [link for entry in track for link in report_links.list_lesion_links(txn, entry)]
        rows = [
            _create_link_row(txn, link, None if parameters.identify else study) for link in links
        ]
    if rows:
        action = "reveal" if parameters.identify else "read report"
        context.audit_action(action, study=study.uid, reports=sorted({row.report for row in rows}))
    return rows


def _link_to_mark(txn: Txn, link: Link, mark: SliceMark, reviewer: str) -> None:
    stack = cases.get_stack(txn, mark.series, mark.phase)
    if stack.modality != "CT":
        raise InputError("a lesion is marked on a CT, and that series is a PET")
    planes = stack.slices[mark.index : mark.index + 1]
    if [plane.image.sop_instance_uid for plane in planes] != [mark.image]:
        raise InputError("that slice has another image: the series has changed since it was opened")
    if not all(0 <= x <= stack.columns and 0 <= y <= stack.rows for x, y in mark.points):
        raise InputError("the mark lies outside the image")
    points_mm = layout.convert_pixels_to_mm(stack, planes[0], mark.points)
    link_review.link_to_points(txn, link, stack, list(map(to_point, points_mm)), reviewer)


def _create_link_row(txn: Txn, link: Link, redacted_study: Study | None = None) -> LinkRow:
    """With a `redacted_study`, the row has no date, and none of that patient's names or IDs."""
    report, finding = (
        reports.require_report(txn, link.report_id).report,
        link.mention or link.specimen,
    )
    assert finding is not None
    text = finding.sentence if isinstance(finding, Mention) else finding.text
    lobe = finding.lobe and f"{finding.lobe} lobe"
    specimen = link.specimen
    return LinkRow(
        report=link.report_id,
        key=link.key,
        kind=report.kind,
        state=link.state,
        text=redact_sentence(text, redacted_study, report) if redacted_study else text,
        site=finding.site,
        location=" ".join(filter(None, (finding.side, lobe or finding.site))),
        outcome=specimen and {"term": specimen.term, "class": specimen.outcome_class},
        evidence=list(link.evidence),
        reviewer=link.actor,
        date="" if redacted_study else report.date,
    )


def _create_review_row(txn: Txn, link: Link) -> ReviewRow:
    patient = reports.require_report(txn, link.report_id).report.patient
    return ReviewRow(**dict(_create_link_row(txn, link)), attributes=patient.attributes)


def _create_cited_slice(cited: SliceLocator) -> CitedSlice:
    return CitedSlice(
        study=cited.study_uid, series=cited.series_uid, phase=cited.phase, index=cited.slice_index
    )


def _list_review_cases(txn: Txn, link: Link, study: Study) -> list[ReviewCase]:
    lesions = cases.list_study_lesions(txn, study.uid)
    return [
        ReviewCase(
            **dict(summarise_case(txn, entry.case)) | {"confirmed": entry in lesions},
            id=entry.id,
            fits=any(map(CaseLocator.from_case(entry.case).compute_overlap, link.candidates)),
        )
        for entry in (*lesions, *cases.list_study_detections(txn, study.uid))
    ]

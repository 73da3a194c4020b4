"""Routes of the similar-case search, and the list of its methods."""

from itertools import batched
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, BeforeValidator, Field

from dicomnode.search import query
from dicomnode.search.engine import search_similar
from dicomnode.search.methods import list_indexed_methods
from dicomnode.search.summary import RankedCase, SearchResult, summarise_answer
from dicomnode.storage.catalogue import STUDIES, Study, compute_age_years
from dicomnode.storage.user_labels import get_user_feedback
from dicomnode.tracks.planning import list_earlier_scans
from dicomnode.util.errors import NotReadyError
from dicomnode.web.api.schemas import (
    BoxCorners,
    CoordinateMm,
    DateRangeQuery,
    RequestModel,
    TextParameter,
    create_box,
    split_numbers,
)
from dicomnode.web.api.study_schemas import deidentify_case
from dicomnode.web.context import ReaderContext
from retrieval.errors import InputError
from retrieval.geometry import to_point
from retrieval.table import METHODS, import_method_class, list_applicable_methods

router = APIRouter(tags=["search"])


class SimilarityParameters(DateRangeQuery):
    to: TextParameter = Field(
        min_length=1, description="The UID of a mark, lesion, study, series or image"
    )
    count: int = Field(query.DEFAULT_COUNT, ge=1, le=query.MAX_COUNT)
    case: int | None = Field(None, description="The id of one of the cases of the study `to`")
    box: Annotated[BoxCorners | None, BeforeValidator(split_numbers)] = None
    points: Annotated[list[CoordinateMm], BeforeValidator(split_numbers)] = Field(
        [], max_length=3000, description="x, y, z of each point that `box` was grown from"
    )
    phase: int | None = Field(None, description="The stack of the series that the box is on")
    prior: bool = Field(False, description="Look for `box` in earlier CTs, which takes seconds")
    method: TextParameter = Field("", description="Empty picks the best for the query")
    same_patient: bool = Field(False, description="Include the query's own patient")
    unconfirmed: bool = Field(False, description="Include unconfirmed detections")
    known_outcome: bool = Field(False, description="Only lesions with a known outcome")
    words: TextParameter = Field("", description="Only hits whose reports have all these words")
    label: TextParameter = Field("", description="In any case, with the wildcards * and ?")
    label_match: query.LabelMatch = Field("wildcard", description="The others match literally")
    site: TextParameter = Field("", description="The hits' site, such as liver, or `unknown`")
    sex: Annotated[Literal["", "F", "M", "O"], BeforeValidator(str.upper)] = ""
    age_min: float | None = Field(None, description="Years, at the time of the study")
    age_max: float | None = None
    size_min: float | None = Field(None, description="The widest side of the box, in mm")
    size_max: float | None = None
    identify: bool = Field(True, description="With false, no hit identifies its patient")

    def build_query(self) -> query.SimilarityQuery:
        ranges = {"age": (self.age_min, self.age_max), "size": (self.size_min, self.size_max)}
        for name, (low, high) in ranges.items():
            if low is not None and high is not None and low > high:
                raise InputError(f"the {name} range ends before it starts")
        if len(self.points) % 3:
            raise InputError(f"points must be x, y, z triples, not {len(self.points)} numbers")
        return query.SimilarityQuery(
            uid=self.to.strip(),
            box=create_box(self.box) if self.box else None,
            method=self.method.strip(),
            count=self.count,
            same_patient=self.same_patient,
            known_outcome=self.known_outcome,
            words=self.words,
            label=self.label.strip(),
            keys={"PatientSex": self.sex, **self.build_date_keys()},
            age_years=ranges["age"],
            size_mm=ranges["size"],
            case_id=self.case,
            phase=self.phase,
            label_match=self.label_match,
            site=self.site,
            unconfirmed=self.unconfirmed,
            searches_prior=self.prior,
            points_mm=tuple(map(to_point, batched(self.points, 3, strict=True))),
        )


class HitSummary(RankedCase):
    age: int | None = Field(description="In years, at the time of the study")
    alike: bool | None = Field(description="The caller's rating of this hit for this query")


class DeidentifiedHit(HitSummary):
    """A hit under `identify=false`. Its `attributes` hold PatientSex alone."""

    sex: str = Field(description="F, M, O, or empty if unknown")
    label_redacted: bool = Field(description="A name, ID or date was removed from the label")


class AnswerSummary(SearchResult[DeidentifiedHit | HitSummary]):
    """As `dicomnode similar --json`, with each hit's age and the caller's rating."""

    can_search_prior: bool = Field(description="Asking again with `prior` may find one")


class MethodParameters(RequestModel):
    kind: Literal["lesion", "petct"] | None = Field(None, description="Of the case to search by")
    site: TextParameter = Field("", description="Of that case; empty if unknown")


class MethodRow(BaseModel):
    name: str
    kind: Literal["lesion", "petct"]
    summary: str
    site: str = Field(description="The only site that it is meant for; empty if any")


@router.get("/similar", name="similar")
def find_similar_cases(
    parameters: Annotated[SimilarityParameters, Query()], context: ReaderContext
) -> AnswerSummary:
    """Rank the most similar studies, as C-FIND does."""
    answer = search_similar(
        context.node,
        parameters.build_query(),
        actor=context.actor,
        is_cancelled=context.app.is_stopping,
    )
    hits: list[HitSummary] = []
    with context.store.read() as txn:
        result = summarise_answer(txn, answer)
        for hit, ranked in zip(answer.hits, result.hits, strict=True):
            study = STUDIES.get(txn, hit.case.study_uid)
            if study is None:
                raise NotReadyError("a study was forgotten during the search; ask again")
            alike = get_user_feedback(txn, context.user, answer.query, hit.case)
            summary = HitSummary(**dict(ranked), age=compute_age_years(study), alike=alike)
            hits.append(summary if parameters.identify else _deidentify_hit(summary, study))
        is_unsearched = parameters.box and not (parameters.prior or answer.prior)
        can_search = bool(is_unsearched and list_earlier_scans(txn, answer.query.study_uid))
    return AnswerSummary(**dict(result) | {"hits": hits}, can_search_prior=can_search)


@router.get("/methods", name="methods")
def list_methods(
    parameters: Annotated[MethodParameters, Query()], context: ReaderContext
) -> list[MethodRow]:
    """List the indexed methods. With `kind`, only those that apply, the default first."""
    with context.store.read() as txn:
        names = list_indexed_methods(txn)
    if parameters.kind:
        names = list_applicable_methods(parameters.kind, parameters.site.strip().lower(), names)
    elif parameters.site:
        raise InputError("the parameter site needs kind")
    return [
        MethodRow(
            name=name,
            kind=METHODS[name].kind,
            summary=METHODS[name].summary,
            site=import_method_class(name).site,
        )
        for name in names
    ]


def _deidentify_hit(hit: HitSummary, study: Study) -> DeidentifiedHit:
    redacted = deidentify_case(hit, study)
    sex = redacted.attributes["PatientSex"]
    return DeidentifiedHit(**dict(redacted), sex=sex, label_redacted=redacted.label != hit.label)

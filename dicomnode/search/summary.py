"""The JSON of a search result, for `similar --json` and, with additions, the HTTP API."""

from typing import Literal

from pydantic import BaseModel, Field

from dicomnode.dicom.provenance import derive_instance_uid
from dicomnode.models import Answer, Case, Hit, Label, LaterScan, LesionCase, Prior
from dicomnode.rendering import track_wording, wording
from dicomnode.search.methods import list_case_methods
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.tables import Txn
from retrieval.geometry import Point
from retrieval.tracking.growth import VolumeChange


class MeasurementSummary(BaseModel):
    long_axis_mm: float
    short_axis_mm: float
    volume_mm3: float
    mean_hu: float
    density: str = Field(description="Of a lung lesion: solid, part-solid or ground-glass")
    margin: str = Field(description="Of a lung lesion: smooth, irregular, ill-defined, or empty")


class CaseSummary(BaseModel):
    study: str
    series: str = Field(description="The CT")
    phase: int = Field(description="Which of the series' stacks")
    image: str = Field(description="The central CT image")
    kind: Literal["lesion", "study", "slice"]
    box: list[float] | None = Field(description="x, y, z low, then high, in patient mm (LPS)")
    centre: Point
    site: str
    site_text: str = Field(description="With its side and lobe, in words")
    source: str | None = Field(description="Of a lesion, as in `dicomnode lesions`")
    confirmed: bool = Field(description="False for a detection that nothing supports yet")
    source_text: str = Field(description="With its collection, and whether it is unconfirmed")
    pet_series: str | None
    suv_max: float | None
    measure: str = Field(description="Size or SUVmax, in words")
    measurements: MeasurementSummary | None = Field(description="Null without an outline")
    measurement_note: str = Field(description="How a lesion was measured, or why it was not")
    facts: dict[str, str] = Field(description="Size, volume, density and so on, in words")
    fact_lines: list[str] = Field(description="The same of a lesion, as lines for a narrow panel")
    attributes: dict[str, str] = Field(description="Of the patient and study, by DICOM keyword")


class ScanLesion(BaseModel):
    """A lesion in one scan of a track. It holds no patient attribute and no date."""

    study: str
    series: str = Field(description="The CT")
    phase: int
    image: str = Field(description="The central CT image")
    box: list[float]
    centre: Point
    confirmed: bool
    measure: str = Field(description="Size and volume, in words")
    measurements: MeasurementSummary | None


class ChangeSummary(BaseModel):
    kind: Literal["grew", "shrank", "unchanged"] = Field(description="unchanged: not measurably")
    volume_ratio: float = Field(description="The later volume over the earlier")
    doubling_days: float | None = Field(description="Of the volume; null unless it grew")


class PriorSummary(ScanLesion):
    date: str = Field(description="As 2024-01-31")
    interval_days: int
    automatic: bool = Field(description="Matched by registration, and not reviewed")
    change: ChangeSummary | None = Field(description="Null unless both were outlined in one way")
    change_text: str
    text: str = Field(description="The whole comparison, as a sentence")


class LaterScanSummary(ScanLesion):
    interval_days: int = Field(description="Since the hit's scan")
    interval_text: str


class LabelledCase(CaseSummary):
    label: Label | None


class RankedCase(LabelledCase):
    rank: int
    distance: float
    closeness: float | None = Field(
        description="The fraction of reference pairs that lie farther apart; null if uncalibrated"
    )
    closeness_text: str
    close: bool | None = Field(description="Null if closeness is unknown")
    case_code: str
    same_patient: bool
    kos_series: str
    kos: str
    card: str
    outcome: dict[str, str] | None = Field(description="The lesion's `term`, `class` and `basis`")
    outcome_basis: str = Field(description="Its class and basis, in words")
    labeller: str = Field(description="Whose label a collection's lesion carries, in words")
    later_scans: list[LaterScanSummary] = Field(description="The lesion's, up to four")


class SearchResult[HitT: RankedCase](BaseModel):
    query: CaseSummary
    prior: PriorSummary | None = Field(description="The lesion in its patient's previous scan")
    method: str
    methods: list[str] = Field(description="The indexed methods that apply, the default first")
    caution: str = Field(description="To be shown with the hits, unless empty")
    answer_series: str
    answer_kos: str = Field(description="Names the answer under /api/answers")
    card_series: str
    summary_series: str
    summary: str = Field(description="The summary image's SOP Instance UID")
    outcome_counts: str = Field(description="Of the close hits, in words")
    outcome_note: str = Field(description="To be shown with `outcome_counts`")
    hits: list[HitT]


def summarise_answer(txn: Txn, answer: Answer) -> SearchResult[RankedCase]:
    summary_series_uid = answer.derive_series_uid("summary")
    query, prior = answer.query, answer.prior
    return SearchResult[RankedCase](
        query=summarise_case(txn, query),
        prior=summarise_prior(prior, query) if prior and query.kind == "lesion" else None,
        method=answer.method,
        methods=list_case_methods(txn, answer.query),
        caution=wording.format_caution(answer),
        answer_series=answer.kos_series_uid,
        answer_kos=answer.kos_uid,
        card_series=answer.card_series_uid,
        summary_series=summary_series_uid,
        summary=derive_instance_uid(summary_series_uid),
        outcome_counts=wording.format_outcome_counts(answer),
        outcome_note=wording.format_count_note(answer),
        hits=[_summarise_hit(txn, hit) for hit in answer.hits],
    )


def summarise_case(txn: Txn, case: Case) -> CaseSummary:
    study = STUDIES.get(txn, case.study_uid)
    return CaseSummary(
        study=case.study_uid,
        series=case.series_uid,
        phase=case.phase,
        image=case.images[0].sop_instance_uid,
        kind=case.kind,
        box=[*case.box.low, *case.box.high] if case.box else None,
        centre=case.centre,
        site=case.site,
        site_text=wording.format_site(case),
        source=case.source if case.kind == "lesion" else None,
        confirmed=case.kind != "lesion" or case.confirmed,
        source_text=wording.format_source(case),
        pet_series=None if case.kind == "lesion" else case.pet_series_uid,
        suv_max=None if case.kind == "lesion" else case.suv_max,
        measure=wording.format_measurements(case),
        measurements=_summarise_measurements(case),
        measurement_note=wording.format_measurement_note(case),
        facts=wording.list_details(case),
        fact_lines=wording.list_fact_lines(case),
        attributes=study.attributes if study else {},
    )


def summarise_scan_lesion(case: LesionCase) -> ScanLesion:
    return ScanLesion(
        study=case.study_uid,
        series=case.series_uid,
        phase=case.phase,
        image=case.images[0].sop_instance_uid,
        box=[*case.box.low, *case.box.high],
        centre=case.centre,
        confirmed=case.confirmed,
        measure=track_wording.format_size_and_volume(case),
        measurements=_summarise_measurements(case),
    )


def summarise_change(change: VolumeChange) -> ChangeSummary:
    return ChangeSummary(
        kind=change.kind, volume_ratio=change.ratio, doubling_days=change.doubling_days
    )


def summarise_prior(prior: Prior, query: LesionCase) -> PriorSummary:
    return PriorSummary(
        **dict(summarise_scan_lesion(prior.case)),
        date=prior.study_date.isoformat(),
        interval_days=(prior.query_date - prior.study_date).days,
        automatic=prior.is_automatic,
        change=prior.change and summarise_change(prior.change),
        change_text=track_wording.format_change(prior.change, prior.case, query),
        text=track_wording.format_comparison(prior, query),
    )


def _summarise_measurements(case: Case) -> MeasurementSummary | None:
    measured = case.measurements if case.kind == "lesion" else None
    return MeasurementSummary.model_validate(measured, from_attributes=True) if measured else None


def _summarise_later_scan(scan: LaterScan) -> LaterScanSummary:
    return LaterScanSummary(
        **dict(summarise_scan_lesion(scan.case)),
        interval_days=scan.interval_days,
        interval_text=f"+{track_wording.format_interval(scan.interval_days, abbreviated=True)}",
    )


def _summarise_hit(txn: Txn, hit: Hit) -> RankedCase:
    return RankedCase(
        **dict(summarise_case(txn, hit.case)),
        rank=hit.rank,
        distance=hit.distance,
        closeness=hit.closeness,
        closeness_text=wording.format_closeness(hit),
        close=hit.is_close,
        label=hit.label,
        labeller=wording.format_labeller(hit.case, hit.label),
        case_code=hit.case_code,
        same_patient=hit.same_patient,
        kos_series=hit.kos_series_uid,
        kos=hit.kos_uid,
        card=hit.card_uid,
        outcome=hit.outcome and hit.outcome.to_json(),
        outcome_basis=wording.format_hit_basis(hit),
        later_scans=list(map(_summarise_later_scan, hit.later_scans)),
    )

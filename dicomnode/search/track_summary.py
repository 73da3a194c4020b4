"""The JSON of a lesion's track, for `tracks show` and the HTTP API."""

from collections.abc import Sequence
from datetime import date as calendar_date
from typing import Literal

from pydantic import BaseModel, Field

from dicomnode.rendering import track_wording
from dicomnode.search.summary import (
    ChangeSummary,
    PriorSummary,
    ScanLesion,
    summarise_change,
    summarise_prior,
    summarise_scan_lesion,
)
from dicomnode.storage import cases, job_queue, tracks
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.catalogue import STUDIES, Study, get_study_date
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import SearchStatus, TrackSearch
from dicomnode.tracks import planning, timeline
from dicomnode.tracks.assembly import find_searched_lesions
from dicomnode.tracks.timeline import TrackPoint
from retrieval.errors import InputError
from retrieval.geometry import Point

type StudyStatus = SearchStatus | Literal["not searched", "undated"]

_STATUS_TEXTS: dict[StudyStatus, str] = {
    "found": "a possible match, not in the track",
    "not there": "not there",
    "not covered": "not covered by that scan",
    "unsure": "unsure",
    "evicted": "its images are being fetched",
    "not searched": "not searched",
    "undated": "in the track, but the study has no date",
}


class JoinableLesion(ScanLesion):
    id: int = Field(description="Of the case")
    uid: str = Field(description="Of the lesion")


class TrackPointSummary(JoinableLesion):
    date: str | None = Field(description="As 2024-01-31; null under `identify=false`")
    interval_days: int | None = Field(description="From the lesion asked about; negative before it")
    automatic: bool = Field(description="Only an unreviewed match links it to that lesion")
    change: ChangeSummary | None = Field(description="Since the previous point, if comparable")
    change_text: str


class SearchLocation(BaseModel):
    series: str
    phase: int
    centre: Point


class OtherStudy(BaseModel):
    study: str
    date: str | None
    interval_days: int | None
    status: StudyStatus
    status_text: str
    location: SearchLocation | None = Field(description="Where the lesion is, or would be")
    match: JoinableLesion | None = Field(description="What was found there")
    lesions: list[JoinableLesion] = Field(description="The study's other confirmed lesions")


class TrackSummary(BaseModel):
    id: int = Field(description="Of the case asked about")
    points: list[TrackPointSummary] = Field(description="One for each dated study, oldest first")
    prior: PriorSummary | None
    other_studies: list[OtherStudy] = Field(description="The patient's other CTs, oldest first")
    pending: bool = Field(description="Some of the patient's studies have yet to be searched")


def summarise_track(txn: Txn, entry: IndexedCase) -> TrackSummary:
    """Raises InputError if `entry` is no lesion."""
    if entry.case.kind != "lesion":
        raise InputError(f"case {entry.id} is a PET-CT, and only a lesion has a track")
    study_uid = entry.case.study_uid
    own_date = get_study_date(STUDIES.require(txn, study_uid))
    points = timeline.list_track_points(txn, entry)
    [reviewed_ids] = [group for group in tracks.get_track(txn, entry).groups if entry.id in group]
    prior = timeline.find_prior(txn, entry)
    has_own_job = job_queue.find_job(txn, "tracking", study_uid) is not None
    return TrackSummary(
        id=entry.id,
        points=[
            _summarise_point(point, points[:index], own_date, point.entry.id not in reviewed_ids)
            for index, point in enumerate(points)
        ],
        prior=prior and summarise_prior(prior, entry.case),
        other_studies=_list_other_studies(txn, entry, points, own_date),
        pending=has_own_job or bool(planning.list_unfinished_jobs(txn, study_uid)),
    )


def _summarise_point(
    point: TrackPoint,
    earlier_points: Sequence[TrackPoint],
    own_date: calendar_date | None,
    is_automatic: bool,
) -> TrackPointSummary:
    """As for a prior, the change is measured from a scan that is at least a day older."""
    previous = next((other for other in reversed(earlier_points) if other.date < point.date), None)
    change = timeline.compare_points(previous, point) if previous else None
    change_text = track_wording.format_change(change, previous.case, point.case) if previous else ""
    return TrackPointSummary(
        **dict(_summarise_lesion(point.entry)),
        date=point.date.isoformat(),
        interval_days=_count_days(own_date, point.date),
        automatic=is_automatic,
        change=change and summarise_change(change),
        change_text=change_text,
    )


def _list_other_studies(
    txn: Txn, entry: IndexedCase, points: Sequence[TrackPoint], own_date: calendar_date | None
) -> list[OtherStudy]:
    searches = {study.uid: search for study, search in timeline.list_unlinked_searches(txn, entry)}
    tracked_uids = {member.case.study_uid for member in tracks.list_same_lesions(txn, entry)}
    listed_uids = {entry.case.study_uid, *(point.study.uid for point in points)}
    return [
        _summarise_study(txn, study, searches.get(study.uid), own_date, study.uid in tracked_uids)
        for study in planning.list_patient_studies(txn, entry.case.study_uid)
        if study.uid not in listed_uids and planning.list_target_stacks(txn, study.uid)
    ]


def _summarise_study(
    txn: Txn,
    study: Study,
    search: TrackSearch | None,
    own_date: calendar_date | None,
    is_tracked: bool,
) -> OtherStudy:
    status: StudyStatus = search.status if search else "undated" if is_tracked else "not searched"
    match = find_searched_lesions(txn, study.uid, search)[1] if search else None
    lesions = [] if is_tracked else cases.list_study_lesions(txn, study.uid)
    location, study_date = None, get_study_date(study)
    if search and search.centre_mm and status != "not covered":
        location = SearchLocation(
            series=search.series_uid, phase=search.phase, centre=search.centre_mm
        )
    return OtherStudy(
        study=study.uid,
        date=study_date.isoformat() if study_date else None,
        interval_days=_count_days(own_date, study_date),
        status=status,
        status_text=_STATUS_TEXTS["unsure" if status == "found" and not match else status],
        location=location,
        match=_summarise_lesion(match) if match else None,
        lesions=[_summarise_lesion(e) for e in lesions if not match or e.id != match.id],
    )


def _summarise_lesion(entry: IndexedCase) -> JoinableLesion:
    assert entry.case.kind == "lesion"
    fields = dict(summarise_scan_lesion(entry.case))
    return JoinableLesion(**fields, id=entry.id, uid=cases.compute_lesion_uid(entry))


def _count_days(start: calendar_date | None, end: calendar_date | None) -> int | None:
    return (end - start).days if start and end else None

"""A track in time: its measurement in each study, the prior, and the scans that followed."""

from dataclasses import dataclass
from datetime import date
from math import prod

from dicomnode.models import Case, LaterScan, LesionCase, Prior
from dicomnode.storage import tracks
from dicomnode.storage.cases import IndexedCase, compute_lesion_uid
from dicomnode.storage.catalogue import STUDIES, Study, get_study_date, get_study_sort_key
from dicomnode.storage.exclusion_list import ExclusionList
from dicomnode.storage.same_lesions import is_same_location
from dicomnode.storage.screening import may_be_hit
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import TrackSearch
from dicomnode.storage.user_labels import CaseLocator, find_lesion_at
from dicomnode.tracks.planning import list_patient_studies
from dicomnode.util.grouping import group_by
from retrieval.tracking.growth import VolumeChange, assess_change

MAX_LATER_SCANS = 4


@dataclass(frozen=True)
class TrackPoint:
    entry: IndexedCase
    case: LesionCase
    study: Study
    date: date


def list_track_points(txn: Txn, entry: IndexedCase) -> list[TrackPoint]:
    """Return one lesion for each dated study of the track, oldest first; in its own, `entry`."""

    def get_preference(other: IndexedCase) -> tuple[bool, bool, bool, float, str]:
        case = other.case
        assert isinstance(case, LesionCase)
        size = -prod(case.box.widths)
        return (
            other.id != entry.id,
            not case.measurements,
            not case.confirmed,
            size,
            case.series_uid,
        )

    points = []
    for lesions in group_by(tracks.list_same_lesions(txn, entry), lambda e: e.case.study_uid):
        best = min(lesions, key=get_preference)
        study = STUDIES.get(txn, best.case.study_uid)
        if isinstance(best.case, LesionCase) and study and (day := get_study_date(study)):
            points.append(TrackPoint(best, best.case, study, day))
    return sorted(points, key=lambda point: get_study_sort_key(point.study.attributes))


def compare_points(earlier: TrackPoint, later: TrackPoint) -> VolumeChange | None:
    return compare_lesions(earlier.case, later.case, (later.date - earlier.date).days)


def compare_lesions(
    earlier: LesionCase, later: LesionCase, interval_days: int
) -> VolumeChange | None:
    """Return None unless both were outlined in the same way, since the ways differ in volume."""
    first, second = earlier.measurements, later.measurements
    if not (first and second) or first.is_segmented_by_node != second.is_segmented_by_node:
        return None
    is_lung = "lung" in (earlier.site, later.site)
    lung_mean_hu = (first.mean_hu, second.mean_hu) if is_lung else None
    return assess_change(first.volume_mm3, second.volume_mm3, interval_days, lung_mean_hu)


def find_tracked_lesion(txn: Txn, case: Case) -> IndexedCase | None:
    """Return the stored lesion at `case`, if it is confirmed or linked, and so has its track."""
    entry = find_lesion_at(txn, CaseLocator.from_case(case))
    if entry is None or not isinstance(entry.case, LesionCase):
        return None
    is_linked = len(tracks.get_track(txn, entry).case_ids) > 1
    return entry if entry.case.confirmed or is_linked else None


def find_prior(txn: Txn, entry: IndexedCase, measured: LesionCase | None = None) -> Prior | None:
    """Return the lesion in the latest study of its track that is at least a day older.

    The change is to `measured`, a new outline of `entry`, if that is given.
    """
    if len((track := tracks.get_track(txn, entry)).case_ids) < 2:
        return None
    points = list_track_points(txn, entry)
    current = next((point for point in points if point.entry.id == entry.id), None)
    own_uids = {study.uid for study in list_patient_studies(txn, entry.case.study_uid)}
    earlier = [p for p in points if current and p.date < current.date and p.study.uid in own_uids]
    if not (current and earlier):
        return None
    prior = earlier[-1]
    is_reviewed = any({entry.id, prior.entry.id} <= set(group) for group in track.groups)
    change = compare_lesions(prior.case, measured or current.case, (current.date - prior.date).days)
    return Prior(prior.case, prior.date, current.date, change, is_automatic=not is_reviewed)


def is_still_prior(txn: Txn, query: Case, prior: Case) -> bool:
    """Return False if the two are of different patients, or known to be different lesions."""
    uids = {study.uid for study in list_patient_studies(txn, query.study_uid)}
    if entry := find_tracked_lesion(txn, query):
        uids &= {member.case.study_uid for member in tracks.list_same_lesions(txn, entry)}
    elif _are_split(txn, query, prior) or _is_tracked_elsewhere(txn, query, prior):
        return False
    return prior.study_uid in uids


def _are_split(txn: Txn, first: Case, second: Case) -> bool:
    """Return whether a user has stated that the lesions at these two locations are not one."""

    def is_at(locator: CaseLocator, case: Case) -> bool:
        if not (locator.study_uid == case.study_uid and locator.box and case.box):
            return False
        if locator.series_uid == case.series_uid:
            return locator.compute_overlap(CaseLocator.from_case(case)) > 0
        return is_same_location(txn, (locator.series_uid, locator.box), (case.series_uid, case.box))

    return any(
        is_at(edit.first, a) and is_at(edit.second, b)
        for edit in tracks.list_track_edits(txn, {first.study_uid, second.study_uid})
        if not edit.is_same
        for a, b in ((first, second), (second, first))
    )


def _is_tracked_elsewhere(txn: Txn, untracked: Case, prior: Case) -> bool:
    """Return whether the track of `prior` already has a lesion in the stack of `untracked`."""
    entry = find_lesion_at(txn, CaseLocator.from_case(prior))
    members = tracks.list_same_lesions(txn, entry) if entry else []
    stack = untracked.series_uid, untracked.phase
    return any((member.case.series_uid, member.case.phase) == stack for member in members)


def list_later_scans(
    txn: Txn, exclusions: ExclusionList, entry: IndexedCase
) -> tuple[LaterScan, ...]:
    """Return how a hit went on: up to `MAX_LATER_SCANS` scans, always with the last."""
    if len(tracks.get_track(txn, entry).case_ids) < 2:
        return ()
    points = list_track_points(txn, entry)
    day = next((point.date for point in points if point.entry.id == entry.id), date.max)
    later = [p for p in points if p.date > day and may_be_hit(txn, exclusions, p.study)]
    shown = later if len(later) <= MAX_LATER_SCANS else [*later[: MAX_LATER_SCANS - 1], later[-1]]
    return tuple(LaterScan(point.case, (point.date - day).days) for point in shown)


def list_unlinked_searches(txn: Txn, entry: IndexedCase) -> list[tuple[Study, TrackSearch]]:
    """Return what was found in each of the patient's studies that the track lacks, oldest first.

    Where several of its lesions were looked for, a result other than "not there" prevails.
    """
    members = tracks.list_same_lesions(txn, entry)
    source_uids = set(map(compute_lesion_uid, members))
    tracked_uids = {member.case.study_uid for member in members}
    precedence = ("found", "unsure", "evicted", "not there", "not covered")
    results = []
    for study in list_patient_studies(txn, entry.case.study_uid):
        rows = [] if study.uid in tracked_uids else tracks.list_target_searches(txn, study.uid)
        if own := [s for row in rows for s in row.searches if s.source_uid in source_uids]:
            results.append((study, min(own, key=lambda search: precedence.index(search.status))))
    return results

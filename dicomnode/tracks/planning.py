"""Decides which lesions to look for in a study, as a function of what is stored."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import islice

from dicomnode.imaging.model import Stack
from dicomnode.models import LesionCase
from dicomnode.storage import cases, job_queue, tracks
from dicomnode.storage.cases import ANNOTATIONS, ASSEMBLED_SERIES
from dicomnode.storage.catalogue import (
    SERIES,
    STUDIES,
    Study,
    get_study_date,
    get_study_sort_key,
    is_rejected,
)
from dicomnode.storage.conflicts import is_patient_disputed
from dicomnode.storage.eviction import RESTORE_REQUESTS, RestoreRequest, request_restore
from dicomnode.storage.eviction_files import list_evicted_instances
from dicomnode.storage.patients import (
    COLLECTION_ISSUER_PREFIX,
    get_identity,
    list_studies_with_id,
    must_be_same,
)
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import TrackSearch

TRACKING_VERSION = 1  # raising it repeats every search
MAX_SOURCE_STUDIES = 3  # the nearest before the target, and as many after it
MAX_SOURCE_LESIONS = 20  # of one study, largest first
_RESTORE_RETRY_SECONDS = 600.0


@dataclass(frozen=True)
class PlannedSearch:
    """`result` is the stored one, if that still holds."""

    key: str
    source_uid: str
    source: LesionCase
    result: TrackSearch | None


def list_patient_studies(txn: Txn, study_uid: str) -> list[Study]:
    """Return the scans that must be of this study's patient, oldest first, itself included."""
    if (study := STUDIES.get(txn, study_uid)) is None:
        return []
    identity = get_identity(study)
    if identity.issuer.startswith(COLLECTION_ISSUER_PREFIX) or is_patient_disputed(txn, study):
        return [study]
    others = [s for s in list_studies_with_id(txn, identity.patient_id) if s.uid != study_uid]
    known = {identity, *map(get_identity, others)}
    others = [s for s in others if s.from_images and must_be_same(identity, get_identity(s), known)]
    studies = [study, *(other for other in others if not is_patient_disputed(txn, other))]
    return sorted(studies, key=lambda other: get_study_sort_key(other.attributes))


def list_lesion_tracking_uids(txn: Txn, lesion: cases.IndexedCase) -> tuple[str, ...]:
    """Return those of `lesion.mark_uids` that are no annotation's SOP Instance UID."""
    return tuple(uid for uid in lesion.mark_uids if not ANNOTATIONS.has(txn, uid))


def list_tracking_uids(txn: Txn, study_uid: str) -> list[tuple[str, int]]:
    """Return a study's Tracking UIDs, each with the ID of its lesion.

    One that names two lesions of a scan, as a segment with several parts does, identifies neither.
    """
    uses = [
        ((uid, entry.case.series_uid, entry.case.phase), entry.id)
        for entry in cases.list_study_lesions(txn, study_uid)
        for uid in list_lesion_tracking_uids(txn, entry)
    ]
    counts = Counter(key for key, _ in uses)
    ambiguous_uids = {key[0] for key, count in counts.items() if count > 1}
    return [(key[0], case_id) for key, case_id in uses if key[0] not in ambiguous_uids]


def list_target_stacks(txn: Txn, study_uid: str) -> list[Stack]:
    stacks = cases.list_study_stacks(txn, study_uid)
    return [stack for stack in stacks if stack.modality == "CT" and len(stack.slices) > 2]


def list_earlier_scans(txn: Txn, study_uid: str) -> list[tuple[str, date]]:
    """Return the patient's nearest CT studies that are at least a day older, latest first."""
    days = {study.uid: get_study_date(study) for study in list_patient_studies(txn, study_uid)}
    own_day = days.get(study_uid) or date.min
    earlier = [(uid, day) for uid, day in reversed(days.items()) if day and day < own_day]
    scans = (scan for scan in earlier if list_target_stacks(txn, scan[0]))
    return list(islice(scans, MAX_SOURCE_STUDIES))


def plan_searches(txn: Txn, target_uid: str, studies: Sequence[Study]) -> list[PlannedSearch]:
    """Return the searches in `target_uid`, which is one of its patient's `studies`."""
    uids = [s.uid for s in studies if s.uid == target_uid or _has_lesions(txn, s.uid)]
    if len(uids) < 2 or not (stacks := list_target_stacks(txn, target_uid)):
        return []
    index = uids.index(target_uid)
    nearest = uids[max(index - MAX_SOURCE_STUDIES, 0) : index + MAX_SOURCE_STUDIES + 1]
    digests = [ASSEMBLED_SERIES.require(txn, stack.series_uid).input_digest for stack in stacks]
    own_uids = {uid for uid, _ in list_tracking_uids(txn, target_uid)}
    stored = {
        s.key: s for row in tracks.list_target_searches(txn, target_uid) for s in row.searches
    }
    planned = []
    for study_uid in sorted(set(nearest) - {target_uid}):
        linked_ids = {i for uid, i in list_tracking_uids(txn, study_uid) if uid in own_uids}
        for entry in cases.list_study_lesions(txn, study_uid)[:MAX_SOURCE_LESIONS]:
            if isinstance(entry.case, LesionCase) and entry.id not in linked_ids:
                uid = cases.compute_lesion_uid(entry)
                key = hashlib.sha256(repr((uid, digests, TRACKING_VERSION)).encode()).hexdigest()
                result = _select_current(txn, stored.get(key[:24]))
                planned.append(PlannedSearch(key[:24], uid, entry.case, result))
    return planned


def _has_lesions(txn: Txn, study_uid: str) -> bool:
    return bool(cases.get_study_case_ids(txn, study_uid).lesions)


def _select_current(txn: Txn, result: TrackSearch | None) -> TrackSearch | None:
    if result and result.evicted_uid:
        evicted = list_evicted_instances(txn, result.evicted_uid)
        return None if all(is_rejected(txn, image.uid) for image in evicted) else result
    return result


def is_awaiting_rebuild(txn: Txn, target_uid: str, studies: Sequence[Study]) -> bool:
    """Return whether a stored search involves one of `studies` that a rebuild has yet to index.

    Planning would discard that search, and repeating it may need evicted images.
    """
    rows = tracks.list_target_searches(txn, target_uid)
    uids = {uid for row in rows for uid in (row.source_study_uid, row.target_study_uid)}
    return any(s.uid in uids and not cases.STUDY_CASE_IDS.has(txn, s.uid) for s in studies)


def enqueue_outdated_searches(txn: Txn, studies: Sequence[Study]) -> None:
    """Enqueue the tracking job of each of a patient's `studies` whose results are outdated.

    A job that is queued already is left to run, since its commit plans again.
    """
    for study in (s for s in studies if not is_awaiting_rebuild(txn, s.uid, studies)):
        planned = [search.result for search in plan_searches(txn, study.uid, studies)]
        stored = [s for row in tracks.list_target_searches(txn, study.uid) for s in row.searches]
        if planned != stored and not job_queue.find_job(txn, "tracking", study.uid):
            job_queue.enqueue_job(txn, "tracking", study.uid, triggers_rules=False)
    request_awaited_series(txn, list_awaited_series(txn, studies), _RESTORE_RETRY_SECONDS)


def list_awaited_series(txn: Txn, studies: Sequence[Study]) -> set[str]:
    """Return the UIDs of the evicted series that the searches in `studies` need."""
    rows = (row for study in studies for row in tracks.list_target_searches(txn, study.uid))
    evicted = (search for row in rows for search in row.searches if search.evicted_uid)
    return {search.evicted_uid for search in evicted if _select_current(txn, search)}


def request_awaited_series(txn: Txn, series_uids: Iterable[str], retry_seconds: float) -> None:
    """Have the awaited series restored, but for those that failed in the last `retry_seconds`."""
    for uid in series_uids:
        earlier = RESTORE_REQUESTS.get(txn, uid)
        is_due = earlier is None or (
            earlier.error_message and abs(time.time() - earlier.failure_time) >= retry_seconds
        )
        if is_due:
            request_restore(txn, RestoreRequest(uid, SERIES.require(txn, uid).study_uid))


def is_restoring(txn: Txn, series_uids: Iterable[str]) -> bool:
    """Return whether any of the awaited series is being fetched."""
    requests = (RESTORE_REQUESTS.get(txn, uid) for uid in series_uids)
    return any(request and not request.error_message for request in requests)


def list_unfinished_jobs(txn: Txn, study_uid: str) -> list[job_queue.Job]:
    """Return the jobs that may yet change the tracks of a study's patient.

    The job of `study_uid` itself counts only if it may index the matches of a search.
    """
    uids = [study.uid for study in list_patient_studies(txn, study_uid)]
    is_searched = bool(tracks.list_target_searches(txn, study_uid))
    jobs = [job_queue.find_job(txn, "tracking", uid) for uid in uids]
    jobs += (job_queue.find_job(txn, "study", u) for u in uids if u != study_uid or is_searched)
    return list(filter(None, jobs))


def prioritize_unfinished_jobs(txn: Txn, study_uid: str) -> bool:
    """Move the jobs of `list_unfinished_jobs` ahead of bulk work; return whether there are any."""
    jobs = list_unfinished_jobs(txn, study_uid)
    for job in jobs:
        if not job.urgent:
            job_queue.prioritize_job(txn, job)
    return bool(jobs)

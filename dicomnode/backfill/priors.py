"""The "priors" task of a marked study: fetches the patient's earlier CTs, and awaits tracking.

It runs in its archive's lane, so a slow archive delays no answer. If a prior is found after the
rules have answered, they are applied again, and the new answer replaces the first.
"""

import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from datetime import date
from math import log

from msgspec.structs import replace

from dicomnode.backfill.archives import MIN_STUDY_DATE, PacsArchive, is_literal_key
from dicomnode.backfill.case_fetcher import CaseFetcher
from dicomnode.backfill.chest_selection import ChestSelector
from dicomnode.backfill.descriptions import find_body_region, is_described_as_non_axial
from dicomnode.backfill.listing import iterate_candidate_studies
from dicomnode.backfill.study_search import MatchesByUid, SplittableQuery
from dicomnode.dicom.values import get_date
from dicomnode.indexing.pipeline import NICENESS
from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.network.client import UnsupportedSopClassError
from dicomnode.network.remote_series import ExcludedStudyError
from dicomnode.node import Node
from dicomnode.routing.state_machine import Event, advance_evaluation
from dicomnode.storage import cases, screening, tasks, tracks
from dicomnode.storage.admission import get_header_identity
from dicomnode.storage.backfills import ArchiveSeries
from dicomnode.storage.catalogue import PATIENT_KEYWORDS, SERIES, STUDIES, get_study_date
from dicomnode.storage.patients import PatientIdentity, get_identity, may_be_same, must_be_same
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import PRIOR_REQUESTS, PriorRequest
from dicomnode.tracks import planning, timeline

_MAX_INSPECTED_STUDIES = 20
_MAX_SERIES_OUTSIDE_LUNG = 2  # of one study, such as two contrast phases
_TYPICAL_IMAGE_COUNT = 200
_MAX_WAIT_SECONDS = 3600.0  # for tracking, after which the request ends


def run_prior_request(node: Node, task: tasks.Task) -> None:
    """Run one step: fetch, wait for the jobs, or finish."""
    with node.store.read() as txn:
        request = PRIOR_REQUESTS.get(txn, task.subject)
    next_peers: tuple[str, ...] = ()
    if request and not request.is_fetched and not _try_archive(node, request):
        next_peers = request.peers[1:]
    with node.store.write() as txn:
        if (stored := tasks.get_current_task(txn, task)) is None:
            return
        if request and not request.is_fetched:
            tasks.record_response(txn, task)
            # The wait for tracking starts now, however long an outage has delayed the fetch.
            tracks.put_prior_request(txn, replace(request, peers=next_peers, created=time.time()))
            tasks.wake_study_tasks(txn, task.subject)
        elif request and _advance_tracking(txn, request):
            tasks.poll_task(txn, stored)
        else:
            tracks.remove_prior_request(txn, task.subject)
            if request and node.settings.rules and _has_prior(txn, task.subject):
                advance_evaluation(txn, task.subject, Event.TRIGGER_RECEIVED, request.trigger_uids)


def _has_prior(txn: Txn, study_uid: str) -> bool:
    lesions = cases.list_study_lesions(txn, study_uid)
    return any(timeline.find_prior(txn, lesion) for lesion in lesions)


def _advance_tracking(txn: Txn, request: PriorRequest) -> bool:
    """Prioritize the jobs and restores that may give a prior; return whether to wait for any."""
    age_seconds = abs(time.time() - request.created)
    if age_seconds >= _MAX_WAIT_SECONDS:
        return False
    has_jobs = planning.prioritize_unfinished_jobs(txn, request.study_uid)
    studies = planning.list_patient_studies(txn, request.study_uid)
    awaited_uids = planning.list_awaited_series(txn, studies)
    if awaited_uids and not _has_prior(txn, request.study_uid):
        planning.request_awaited_series(txn, awaited_uids, age_seconds / 2)  # a backoff
        return True
    return has_jobs or planning.is_restoring(txn, awaited_uids)


def _try_archive(node: Node, request: PriorRequest) -> bool:
    """Fetch from the request's first peer. Return False if that is no archive."""
    with node.store.read() as txn:
        study = STUDIES.get(txn, request.study_uid)
        sites = {lesion.case.site for lesion in cases.list_study_lesions(txn, request.study_uid)}
    if (peer := request.peers[0]) not in node.settings.peers:
        return False
    try:
        if study and sites and (day := get_study_date(study)):
            pacs = PacsArchive(node, peer)
            own, _ = find_patient_studies(node.store, pacs, get_identity(study), day)
            fetch_prior_scans(node, pacs, own, day, sites)
    except UnsupportedSopClassError:
        return False
    return True


def find_patient_studies(
    store: Store, pacs: PacsArchive, patient: PatientIdentity, last_day: date
) -> tuple[MatchesByUid, list[str]]:
    """Return the studies that must be the patient's, and the UIDs of those that only may be.

    Studies that are never stored are in neither.
    """
    if not is_literal_key(patient.patient_id):
        return {}, []
    query = SplittableQuery((MIN_STUDY_DATE, last_day), exact_values=(patient.patient_id,))
    matches, _ = pacs.find_studies(query, *PATIENT_KEYWORDS)
    own_uids = select_patient_studies(matches, patient)
    allowed = {
        uid: study for uid, study in matches.items() if not screening.is_banned(store, study)
    }
    others = ((uid, get_header_identity(s)) for uid, s in allowed.items() if uid not in own_uids)
    doubtful_uids = [uid for uid, identity in others if may_be_same(patient, identity)]
    return {uid: study for uid, study in allowed.items() if uid in own_uids}, doubtful_uids


def select_patient_studies(matches: MatchesByUid, patient: PatientIdentity) -> set[str]:
    """Return the studies that must be the patient's, since an archive may match an ID loosely."""
    identities = {uid: get_header_identity(study) for uid, study in matches.items()}
    known = {patient, *identities.values()}
    return {uid for uid in matches if must_be_same(patient, identities[uid], known)}


def fetch_prior_scans(
    node: Node, pacs: PacsArchive, studies: MatchesByUid, before: date, sites: Collection[str]
) -> None:
    """Fetch the series that may show `sites` from the latest `[fetch] priors` CTs of `studies`.

    Every site other than "lung", an unknown one too, is taken to lie elsewhere in the trunk.
    """
    priors = {u: s for u, s in studies.items() if (get_date(s, "StudyDate") or before) < before}
    candidates = list(iterate_candidate_studies(priors))
    candidates.sort(
        key=lambda c: get_date(priors[c.study_uid], "StudyDate") or before, reverse=True
    )
    remaining_count = node.settings.fetch.priors
    with closing(WorkerPool(1, NICENESS)) as workers:
        for study in candidates[:_MAX_INSPECTED_STUDIES]:
            if not remaining_count:
                break
            with suppress(ExcludedStudyError):
                listed, _ = pacs.list_series(study.study_uid, study.series_count)
                cts = [series for series in listed if series.modality == "CT"]
                fetcher = CaseFetcher(node.store, pacs, workers, takes_chest_cts=False)
                remaining_count -= _fetch_study(fetcher, cts, study.description, sites)


def _fetch_study(
    fetcher: CaseFetcher, cts: Sequence[ArchiveSeries], description: str, sites: Collection[str]
) -> bool:
    """Return whether the study has a series of that region."""
    with fetcher.store.read() as txn:
        stored_uids = {series.uid for series in cts if SERIES.has(txn, series.uid)}
    selected = _select_other_series(cts, description, stored_uids) if set(sites) != {"lung"} else []
    if "lung" in sites:
        selector = ChestSelector(fetcher.archive, fetcher.annotation_workers)
        chest = selector.select_series(cts, description, stored_uids)
        selected += [chest] if isinstance(chest, ArchiveSeries) else []
    for series in dict.fromkeys(selected):
        fetcher.cache_series(series)
    return bool(selected) and not fetcher.excluded_study_uids


def _select_other_series(
    cts: Sequence[ArchiveSeries], description: str, stored_uids: Collection[str]
) -> list[ArchiveSeries]:
    """Choose by descriptions alone, among the scans of the trunk; tracking does the rest."""

    def get_rank(series: ArchiveSeries) -> tuple[bool, bool, float, str]:
        count_error = abs(
            log((series.instance_count or _TYPICAL_IMAGE_COUNT) / _TYPICAL_IMAGE_COUNT)
        )
        is_chest = find_body_region(series.description, series.body_part) == "chest"
        return series.uid not in stored_uids, is_chest, count_error, series.uid

    axial = [
        series
        for series in cts
        if find_body_region(series.description, series.body_part, description) != "distant"
        if not is_described_as_non_axial(series.description) and series.instance_count not in (1, 2)
    ]
    return sorted(axial, key=get_rank)[:_MAX_SERIES_OUTSIDE_LUNG]

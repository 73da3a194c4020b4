"""Finds the study that a PACS's link names, and fetches what the node lacks of it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from cachetools import TTLCache
from pydicom import Dataset

from dicomnode.backfill.archives import PacsArchive, is_literal_key
from dicomnode.dicom.building import UTF8, build_dataset
from dicomnode.dicom.sop_classes import ANNOTATION_KIND_BY_SOP_CLASS, IMAGE_CLASSES
from dicomnode.dicom.values import get_integer, get_string
from dicomnode.network import client
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.network.remote_series import RemoteSeries
from dicomnode.network.series_fetch import fetch_series
from dicomnode.node import Node
from dicomnode.settings import Settings
from dicomnode.storage import job_queue
from dicomnode.storage.backfills import ArchiveSeries
from dicomnode.storage.case_codes import list_studies_with_accession
from dicomnode.storage.catalogue import PATIENT_KEYWORDS, STUDIES, list_series
from dicomnode.storage.screening import is_banned
from dicomnode.storage.store import Store
from dicomnode.util.errors import NotReadyError, PeerError, is_outage
from dicomnode.util.logs import describe_error

LOOKUP_TIMEOUT_SECONDS = 20  # for an unresponsive PACS, since a user is waiting
MAX_CANDIDATES = 50
MAX_CONCURRENT_FETCHES = 4
MAX_PENDING_FETCHES = 64
_STUDY_KEYWORDS = ("StudyInstanceUID", "AccessionNumber", "StudyDate", "StudyDescription")
CANDIDATE_KEYWORDS = (*PATIENT_KEYWORDS, *_STUDY_KEYWORDS)

_RESULT_TTL_SECONDS = 3600
_SCAN_MODALITIES = ("CT", "PT")
# Rejection notes and marks come before the images, so that the first index of the study is right.
_FETCH_ORDER = ("KO", "SR", "SEG", "RTSTRUCT", "PR", *_SCAN_MODALITIES, "")
_ANNOTATION_CLASSES = {uid for uid, kind in ANNOTATION_KIND_BY_SOP_CLASS.items() if kind != "dose"}
_USABLE_CLASSES = {"", *IMAGE_CLASSES, *_ANNOTATION_CLASSES}

type SearchKeyword = Literal["AccessionNumber", "StudyInstanceUID"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchCandidate:
    match: Dataset  # with the CANDIDATE_KEYWORDS
    ae_title: str  # of the PACS that has the study; empty if only the node does
    is_excluded: bool

    @property
    def study_uid(self) -> str:
        return get_string(self.match, "StudyInstanceUID")


@dataclass
class StudyFetch:
    """The progress of one fetch. Its thread writes it, and requests read it."""

    study_uid: str
    ae_title: str
    series: list[ArchiveSeries] = field(default_factory=list)  # those needed, once listed
    has_requested_objects: bool = False
    error: Exception | None = None
    done: threading.Event = field(default_factory=threading.Event)


def list_launch_peers(settings: Settings) -> list[str]:
    """Return the AE titles to query, in order. Workstations, which may not store, are omitted."""
    if settings.fetch.from_peers is not None:
        return settings.list_fetch_sources("")
    peers = {ae_title: peer for ae_title, peer in settings.peers.items() if peer.port}
    archives = [ae_title for ae_title in peers if ae_title in settings.list_archives()]
    return archives or [ae_title for ae_title, peer in peers.items() if "store" in peer.may]


def find_candidates(
    store: Store, settings: Settings, keyword: SearchKeyword, value: str
) -> tuple[list[LaunchCandidate], PeerError | None]:
    """Return the studies whose `keyword` equals `value`, in the node and the first PACS with any.

    Also return the error of a PACS that could not be queried, unless another has a match.
    """
    if not is_literal_key(value) or not value.isprintable():
        return [], None
    is_uid = keyword == "StudyInstanceUID"
    if is_uid and is_banned(store, study_key := build_dataset(StudyInstanceUID=value)):
        return [LaunchCandidate(study_key, "", is_excluded=True)], None
    candidates: dict[str, LaunchCandidate] = {}
    with store.read() as txn:
        uids = [value] if is_uid else list_studies_with_accession(txn, value)
        studies = list(filter(None, (STUDIES.get(txn, uid) for uid in uids[:MAX_CANDIDATES])))
    for study in studies:
        match = build_dataset(**{key: study.attributes.get(key, "") for key in CANDIDATE_KEYWORDS})
        candidates[study.uid] = LaunchCandidate(match, "", is_banned(store, match))
    failure = None
    for ae_title in list_launch_peers(settings):
        try:
            remote_matches = _query_peer(settings, ae_title, keyword, value)
        except client.UnsupportedSopClassError:
            continue  # it only receives answers
        except PeerError as error:
            failure = failure or error
            continue
        for uid, match in remote_matches.items():
            candidates[uid] = LaunchCandidate(match, ae_title, is_banned(store, match))
        if remote_matches:
            return list(candidates.values()), None
    return list(candidates.values()), failure


def _query_peer(
    settings: Settings, ae_title: str, keyword: SearchKeyword, value: str
) -> dict[str, Dataset]:
    """Return the matches by UID. A PACS may ignore the key, or match a part of it."""
    returned_keys = dict.fromkeys((*CANDIDATE_KEYWORDS, "NumberOfStudyRelatedSeries"))
    character_set = {} if value.isascii() else {"SpecificCharacterSet": UTF8}
    spellings = (value, value.upper(), value.lower()) if keyword == "AccessionNumber" else (value,)
    timeout = min(LOOKUP_TIMEOUT_SECONDS, settings.dicom.timeout_seconds)
    matches: dict[str, Dataset] = {}
    with client.connect_to_peer(settings, ae_title, STUDY_FIND, timeout_seconds=timeout) as pacs:
        for spelling in dict.fromkeys(spellings):
            keys = {**returned_keys, **character_set, keyword: spelling}
            for match in pacs.send_find(build_dataset(QueryRetrieveLevel="STUDY", **keys)):
                uid, returned = get_string(match, "StudyInstanceUID"), get_string(match, keyword)
                if is_literal_key(uid) and returned.casefold() == value.casefold():
                    matches[uid] = match
                if len(matches) >= MAX_CANDIDATES:
                    return matches
            if matches:
                break
    return matches


def has_scans(store: Store, study_uid: str) -> bool:
    with store.read() as txn:
        modalities = {series.attributes.get("Modality") for series in list_series(txn, study_uid)}
    return not modalities.isdisjoint(_SCAN_MODALITIES)


class StudyFetcher:
    """Runs one fetch per study, however many users wait for it. No rule answers what arrives."""

    def __init__(self, node: Node, is_stopping: Callable[[], bool]) -> None:
        self._node, self._is_stopping = node, is_stopping
        self._running: dict[str, StudyFetch] = {}
        self._finished = TTLCache[str, StudyFetch](1024, _RESULT_TTL_SECONDS)
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_CONCURRENT_FETCHES)

    def start_fetch(self, candidate: LaunchCandidate) -> StudyFetch:
        """Return the study's running fetch, or else start one."""
        study_uid = candidate.study_uid
        with self._lock:
            if study_uid not in self._running:
                if len(self._running) >= MAX_PENDING_FETCHES:
                    raise NotReadyError(f"{MAX_PENDING_FETCHES} fetches are running; retry shortly")
                fetch = StudyFetch(study_uid, candidate.ae_title)
                arguments = fetch, get_integer(candidate.match, "NumberOfStudyRelatedSeries")
                threading.Thread(target=self._run_fetch, args=arguments, daemon=True).start()
                self._running[study_uid] = fetch
            return self._running[study_uid]

    def get_fetch(self, study_uid: str) -> StudyFetch | None:
        with self._lock:
            return self._running.get(study_uid) or self._finished.get(study_uid)

    def count_objects(self, fetch: StudyFetch) -> tuple[int, int | None]:
        """Return the number of objects stored, and the total if the PACS has reported it."""
        stored_count = sum(len(self._get_stored_uids(fetch, series)) for series in fetch.series)
        counts = [series.instance_count or 0 for series in fetch.series]
        return stored_count, max(sum(counts), stored_count) if counts and all(counts) else None

    def _run_fetch(self, fetch: StudyFetch, series_count: int | None) -> None:
        try:
            self._fetch_study(fetch, series_count)
        except Exception as error:
            logger.warning("Study %s was not fetched: %s", fetch.study_uid, describe_error(error))
            fetch.error = error
        with self._lock:
            self._finished[fetch.study_uid] = self._running.pop(fetch.study_uid)
        fetch.done.set()

    def _fetch_study(self, fetch: StudyFetch, series_count: int | None) -> None:
        """Continue after a series fails, and raise the first failure at the end."""
        pacs = PacsArchive(self._node, fetch.ae_title)
        remote_series, is_truncated = pacs.list_series(fetch.study_uid, series_count)
        if not any(series.modality in (*_SCAN_MODALITIES, "") for series in remote_series):
            return
        ordered = [s for modality in _FETCH_ORDER for s in remote_series if s.modality == modality]
        needed_uids = {series: self._list_needed_uids(pacs, fetch, series) for series in ordered}
        fetch.series = [series for series in ordered if needed_uids[series] != set()]

        def is_complete(series: ArchiveSeries) -> bool:
            uids = needed_uids[series]
            return uids is not None and uids <= self._get_stored_uids(fetch, series)

        failures: list[PeerError] = []
        for series in fetch.series:
            if self._is_stopping():
                raise NotReadyError("the node is stopping")
            if is_complete(series):
                continue
            fetch.has_requested_objects = True
            try:
                with self._slots:
                    fetch_series(self._node, fetch.ae_title, fetch.study_uid, series.uid)
            except PeerError as error:
                if is_outage(error):
                    raise
                if not is_complete(series):
                    failures.append(error)
        if fetch.has_requested_objects:
            self._prioritize_indexing(fetch.study_uid)
        if failures:
            raise failures[0]
        if is_truncated:
            raise client.RequestRefusedError("a limit on C-FIND results hides some of its series")

    def _list_needed_uids(
        self, pacs: PacsArchive, fetch: StudyFetch, series: ArchiveSeries
    ) -> set[str] | None:
        """Return None if the PACS's list is incomplete. A dose screen is an unused CT series."""
        stored_uids = self._get_stored_uids(fetch, series)
        if series.instance_count and len(stored_uids) >= series.instance_count:
            return stored_uids
        classes = pacs.list_instances(series)
        if not classes or len(classes) < (series.instance_count or 0):
            return None
        return {uid for uid, sop_class_uid in classes.items() if sop_class_uid in _USABLE_CLASSES}

    def _get_stored_uids(self, fetch: StudyFetch, series: ArchiveSeries) -> set[str]:
        remote = RemoteSeries(self._node, fetch.ae_title, fetch.study_uid, series.uid)
        return remote.get_stored_uids()

    def _prioritize_indexing(self, study_uid: str) -> None:
        with self._node.store.write() as txn:
            if job := job_queue.find_job(txn, "study", study_uid):
                job_queue.prioritize_job(txn, job)
                job_queue.end_quiet_period(txn, study_uid)

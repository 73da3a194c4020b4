"""Fetches what a PACS received while it could not forward, and stores it as a live arrival."""

import time
from functools import cached_property

from msgspec.structs import replace

from dicomnode.backfill.archives import IMAGE_MODALITIES
from dicomnode.backfill.case_fetcher import may_contain_marks, wait_for_annotation_jobs
from dicomnode.backfill.gap_search import GapCandidate, GapSearch, GapTiming
from dicomnode.dicom.provenance import MANUFACTURER
from dicomnode.network.client import (
    ConnectionLostError,
    RequestRefusedError,
    UnsupportedSopClassError,
)
from dicomnode.network.remote_series import ExcludedStudyError, check_study_may_be_fetched
from dicomnode.network.series_fetch import fetch_series
from dicomnode.node import Node
from dicomnode.routing import peer_probing
from dicomnode.settings.sections import is_loopback
from dicomnode.storage import contact_gaps, outbox, tasks
from dicomnode.storage.answers import find_virtual_instances
from dicomnode.storage.backfills import ArchiveSeries
from dicomnode.storage.cases import TOTALS
from dicomnode.storage.catalogue import (
    INSTANCES,
    INSTANCES_BY_SERIES,
    SERIES,
    is_rejected,
    list_packed_instances,
)
from dicomnode.storage.contact_gaps import CONTACT_GAPS, ContactGap
from dicomnode.storage.tables import Txn
from dicomnode.storage.tasks import Task
from dicomnode.storage.triggers import LIVE_MARKS, LIVE_SERIES
from dicomnode.util.errors import PeerError, is_outage
from dicomnode.util.grouping import group_by

MAX_GAP_DAYS = 14  # answers to older marks would flood studies that were reported long ago
_MAX_FORWARDING_WAIT_SECONDS = 600.0
_MAX_SEARCH_RETRIES = 2  # before a required query that is aborted counts as refused
_REJECTION_NOTE_TIMEOUT_SECONDS = 60.0
_FETCH_ORDER = ("CT", "PT", "SEG", "RTSTRUCT", "PR", "SR")  # each may refer to those before it


def run_catch_up(node: Node, task: Task) -> None:
    if (gap := _claim_gap(node, task)) is None:
        return
    try:
        limitations, failures = _cover_gap(node, task, gap)
    except PeerError as error:
        if not (is_outage(error) and peer_probing.check_reachability(node.settings, gap.ae_title)):
            raise
        with node.store.write() as txn:  # the probe reports a peer that is down, and sees it return
            _delay_task(txn, task, peer_probing.PROBE_INTERVAL_SECONDS)
        return
    with node.store.write() as txn:
        tasks.clear_outage(txn, task)
        is_current = tasks.get_current_task(txn, task) is not None  # else a new gap has joined it
        if is_current and not failures:
            contact_gaps.remove_gap(txn, gap.key)
        if is_current and limitations and not (failures and gap.is_uncovered):
            contact_gaps.record_uncovered_gap(txn, gap, limitations[0])
    if failures:
        raise failures[0]


def _claim_gap(node: Node, task: Task) -> ContactGap | None:
    """Return the gap to cover now, or remove or reschedule the task and return None."""
    now, quiet_seconds = time.time(), contact_gaps.FORWARDING_QUIET_SECONDS
    with node.store.write(notify=False) as txn:
        if tasks.get_current_task(txn, task) is None:
            return None
        gap = CONTACT_GAPS.get(txn, task.subject)
        idle_seconds = now - (TOTALS.get(txn, "last_arrival") or 0)
        if gap is None or gap.ae_title not in peer_probing.list_catch_up_peers(node.settings):
            contact_gaps.remove_gap(txn, task.subject)
        elif 0 <= idle_seconds < quiet_seconds and now - gap.end < _MAX_FORWARDING_WAIT_SECONDS:
            _delay_task(txn, task, quiet_seconds - idle_seconds)
        else:
            return gap
    return None


def _delay_task(txn: Txn, task: Task, delay_seconds: float) -> None:
    if stored := tasks.get_current_task(txn, task):
        tasks.put_task(txn, replace(stored, state="waiting", due=time.time() + delay_seconds))


def _cover_gap(node: Node, task: Task, gap: ContactGap) -> tuple[list[str], list[PeerError]]:
    """Return the reasons why the search may be incomplete, and the fetches that failed."""
    ae_title = gap.ae_title
    if ae_title not in node.settings.list_archives() and not _has_forwarded(node, ae_title):
        return [], []
    searched_gap = replace(gap, start=max(gap.start, gap.end - MAX_GAP_DAYS * 86_400))
    search = GapSearch(node, searched_gap)
    try:
        if not node.settings.peers[ae_title].port:
            raise UnsupportedSopClassError(f"[peers.{ae_title}] has no port")
        search.run()
    except (ConnectionLostError, RequestRefusedError) as error:
        if isinstance(error, UnsupportedSopClassError) and not _has_forwarded(node, ae_title):
            return [], []  # it only receives answers
        if isinstance(error, ConnectionLostError) and task.failure_count < _MAX_SEARCH_RETRIES:
            raise
        search.limitations.insert(0, f"it cannot be queried: {error}")
    if searched_gap != gap:
        search.limitations.append(f"only the last {MAX_GAP_DAYS} days are caught up")
    fetcher = _GapFetcher(node, search)
    fetcher.fetch_candidates()
    if fetcher.is_any_missing(GapTiming.AMBIGUOUS):
        search.limitations.append(
            "it has objects from shortly before the node's first contact, or from another time zone"
        )
    return search.limitations, fetcher.failures


def _has_forwarded(node: Node, ae_title: str) -> bool:
    """Return whether a mark or an image has arrived live from the peer's host."""
    peers = node.settings.peers
    host, senders = peers[ae_title].host, {ae_title}
    if not is_loopback(host):  # which unrelated programs share
        senders |= {name for name, peer in peers.items() if peer.host == host}

    def is_from_peer(txn: Txn, key: bytes, _: bytes) -> bool:
        uid = key.partition(b"\0")[2].decode()
        instance = INSTANCES.get(txn, next(INSTANCES_BY_SERIES.iterate_range(txn, uid, uid), uid))
        return instance is not None and instance.source in senders

    tables = LIVE_MARKS, LIVE_SERIES
    return any(any(table.map_records(node.store.read, is_from_peer)) for table in tables)


class _GapFetcher:
    """A series that fails is recorded in `failures`, and does not stop the others."""

    def __init__(self, node: Node, search: GapSearch) -> None:
        self.failures: list[PeerError] = []
        self._node, self._store, self._search, self._pacs = node, node.store, search, search.pacs

    def fetch_candidates(self) -> None:
        """Rejection notes are read first, so that what they reject is not fetched or answered."""
        groups = self._group_by_series(GapTiming.INSIDE)
        notes = [group for group in groups if group[0].series.modality == "KO"]
        note_uids = [uid for group in notes for uid in self._fetch_series(group)]
        wait_for_annotation_jobs(self._store, note_uids, _REJECTION_NOTE_TIMEOUT_SECONDS)
        others = (group for group in groups if group[0].series.modality != "KO")
        for group in sorted(others, key=lambda group: _get_fetch_order(group[0].series)):
            self._fetch_series(group)

    def is_any_missing(self, timing: GapTiming) -> bool:
        return any(self._plan_fetch(group) is not None for group in self._group_by_series(timing))

    def _group_by_series(self, timing: GapTiming) -> list[list[GapCandidate]]:
        candidates = (c for c in self._search.candidates if c.timing == timing)
        return group_by(candidates, lambda candidate: candidate.series.uid)

    def _fetch_series(self, group: list[GapCandidate]) -> list[str]:
        """Return the stored instance UIDs of the series, if any was requested."""
        series = group[0].series
        try:
            if (skipped_uids := self._plan_fetch(group)) is None:
                return []
            source = self._pacs.ae_title, series.study_uid, series.uid
            fetch_series(self._node, *source, live=True, skipped_uids=skipped_uids)
        except ExcludedStudyError:
            pass
        except (ConnectionLostError, RequestRefusedError) as error:
            self.failures.append(error)
        with self._store.read() as txn:
            return INSTANCES_BY_SERIES.list_members(txn, series.uid)

    def _plan_fetch(self, group: list[GapCandidate]) -> frozenset[str] | None:
        """Return the UIDs to skip in a series; None if nothing of it is to be fetched."""
        series = group[0].series
        is_whole_series = any(not candidate.sop_classes for candidate in group)
        matched = {uid: sop_class for c in group for uid, sop_class in c.sop_classes.items()}
        with self._store.read() as txn:
            stored = SERIES.get(txn, series.uid)
        if (
            (series.modality == "KO" and group[0].manufacturer.lower() == MANUFACTURER)
            or (stored and series.instance_count and stored.instance_count >= series.instance_count)
            or not (is_whole_series or self._select_missing(series, matched))
        ):
            return None
        listed = self._pacs.list_instances(series)
        missing_uids = self._select_missing(series, listed if is_whole_series else matched)
        if not missing_uids and len(listed) >= (series.instance_count or 1):
            return None
        try:
            check_study_may_be_fetched(self._node, self._pacs.ae_title, series.study_uid)
        except ExcludedStudyError:
            return None
        return frozenset(listed.keys() - missing_uids)

    def _select_missing(self, series: ArchiveSeries, sop_classes: dict[str, str]) -> set[str]:
        """Omit what is stored or rejected, what cannot hold marks, and the node's own answers."""
        with self._store.read() as txn:
            sent_uids = {d.kos_uid for d in outbox.list_study_deliveries(txn, series.study_uid)}
            packed_uids = {instance.uid for instance in list_packed_instances(txn, series.uid)}
            uids = {
                uid
                for uid, sop_class in sop_classes.items()
                if series.modality in IMAGE_MODALITIES or may_contain_marks(sop_class)
                if not (uid in packed_uids or INSTANCES.has(txn, uid) or is_rejected(txn, uid))
                if uid not in sent_uids and not find_virtual_instances(txn, uid)
            }
        return uids and uids - self._received_uids

    @cached_property
    def _received_uids(self) -> set[str]:
        """What has arrived once and is not catalogued was quarantined, discarded or erased."""
        since = self._search.scan_window.date_range[0].isoformat()
        records = self._store.audit.iterate_records(since=since)
        return {
            record["instance"]
            for record in records
            if record["action"] == "store" and record.get("outcome") != "excluded"
        }


def _get_fetch_order(series: ArchiveSeries) -> tuple[str, int]:
    return series.study_uid, _FETCH_ORDER.index(series.modality)

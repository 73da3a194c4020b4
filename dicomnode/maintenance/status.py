"""The status of a node: stored data, pending work and problems."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import chain, islice, zip_longest
from math import inf

from dicomnode.imaging.model import Diagnostic
from dicomnode.jobs.health import PeerReachability, list_peer_reachability
from dicomnode.storage import backlog, tasks
from dicomnode.storage.cases import INDEXED_CASES, TOTALS, WAITING_MARKS
from dicomnode.storage.catalogue import INSTANCES, STUDIES, resolve_study_uid
from dicomnode.storage.conflicts import list_conflicts
from dicomnode.storage.diagnostics import PROBLEMS, REMARKS, get_diagnostics, set_diagnostics
from dicomnode.storage.disk_usage import DiskProjection, project_disk_usage
from dicomnode.storage.generations import GENERATIONS, REINDEXING
from dicomnode.storage.job_queue import JOBS
from dicomnode.storage.outbox import OUTBOX
from dicomnode.storage.peer_states import PEER_STATES
from dicomnode.storage.report_links import REVIEW_QUEUE
from dicomnode.storage.reports import REPORTS
from dicomnode.storage.store import Store, is_served
from dicomnode.storage.tables import Table, Txn
from dicomnode.util.errors import NotFoundError
from dicomnode.util.timestamps import format_timestamp

_UID_PATTERN = re.compile(r"[0-9]+(?:\.[0-9]+){2,}")
MAX_PROBLEMS = 1000
MAX_PASSED_OVER = 100
_MIN_STUDIES_FOR_CASES = 50  # without a backfill, fewer may hold no case by chance
_MIN_OBSERVED_DAYS, _MIN_DAYS_LEFT = 2, 14  # for, and below which, disk growth is a problem
_MAX_PROJECTED_DAYS = 36_500


@dataclass(frozen=True)
class DiskStatus:
    used_gb: float
    free_gb: float
    growth_gb_per_day: float | None  # None in the node's first hour
    full_on: str | None  # a date in ISO 8601; None unless that is within a century

    @classmethod
    def from_projection(cls, projection: DiskProjection) -> DiskStatus:
        rate, days_left, full_on = projection.bytes_per_day, projection.days_left, None
        if days_left is not None and days_left < _MAX_PROJECTED_DAYS:
            full_on = date.fromtimestamp(time.time() + days_left * 86_400).isoformat()
        sizes_gb = round(projection.used_bytes / 1e9, 3), round(projection.free_bytes / 1e9, 1)
        return cls(*sizes_gb, None if rate is None else round(rate / 1e9, 3), full_on)


@dataclass(frozen=True)
class NodeStatus:
    data: str
    serving: bool = False
    instances: int = 0
    studies: int = 0
    lesions: int = 0  # confirmed
    detections: int = 0  # unconfirmed lesions
    petct_studies: int = 0
    reports: int = 0  # every version counts
    reports_to_review: int = 0  # mentions and specimens
    pending: int = 0  # queued jobs, and answers and fetches in progress
    outbox: int = 0  # undelivered answers
    waiting: int = 0  # studies with a mark whose images have not arrived
    reindexing: int = 0  # studies not yet in the next generation's indexes
    methods: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    last_arrival: str | None = None  # when an object was last stored, in ISO 8601
    peers: list[PeerReachability] = field(default_factory=list)
    disk: DiskStatus | None = None


def get_status(store: Store) -> NodeStatus:
    with store.read() as txn:
        projection = project_disk_usage(store, txn)
        problems = [
            *store.disk_guard.list_problems(),
            *store.spool.list_problems(),
            *_iterate_growth_problems(projection),
            *_iterate_index_problems(txn),
            *store.exclusions.list_problems(),
            *_iterate_peer_problems(txn),
            *backlog.iterate_problems(txn),
            *(conflict.describe() for conflict in list_conflicts(txn)[:MAX_PROBLEMS]),
            *list_diagnostic_messages(txn, PROBLEMS, MAX_PROBLEMS),
        ]
        passed_over = list_diagnostic_messages(txn, REMARKS, MAX_PASSED_OVER, 10 * MAX_PASSED_OVER)
        counts, disk = get_status_counts(store, txn), DiskStatus.from_projection(projection)
        return replace(counts, problems=problems, passed_over=passed_over, disk=disk)


def get_status_counts(store: Store, txn: Txn) -> NodeStatus:
    """Return the status without its message lists, in time independent of the store's size."""
    generation = GENERATIONS.get(txn, "current")
    return NodeStatus(
        data=str(store.directory),
        serving=is_served(store),
        instances=INSTANCES.count(txn),
        studies=STUDIES.count(txn),
        lesions=TOTALS.get(txn, "lesions") or 0,
        detections=TOTALS.get(txn, "detections") or 0,
        petct_studies=TOTALS.get(txn, "petct_studies") or 0,
        reports=REPORTS.count(txn),
        reports_to_review=REVIEW_QUEUE.count(txn),
        pending=JOBS.count(txn) + backlog.count_in_progress(txn),
        outbox=OUTBOX.count(txn),
        waiting=WAITING_MARKS.count(txn),
        reindexing=REINDEXING.count(txn),
        methods=list(generation.indexes) if generation else [],
        last_arrival=format_timestamp(TOTALS.get(txn, "last_arrival")),
        peers=list_peer_reachability(txn),
    )


def _iterate_growth_problems(projection: DiskProjection) -> Iterator[str]:
    days_left, disk = projection.days_left, DiskStatus.from_projection(projection)
    is_soon = days_left is not None and days_left < _MIN_DAYS_LEFT
    if is_soon and projection.observed_days >= _MIN_OBSERVED_DAYS:
        yield (
            f"the disk will be full on {disk.full_on}, at {disk.growth_gb_per_day:g} GB a day: "
            'add space, or set [disk] retention = "cases"'
        )


def _iterate_index_problems(txn: Txn) -> Iterator[str]:
    expects_cases = TOTALS.get(txn, "backfills") or STUDIES.count(txn) >= _MIN_STUDIES_FOR_CASES
    if expects_cases and not (INDEXED_CASES.count(txn) or JOBS.count(txn)):
        yield (
            "the index is empty, so no search has a hit: no stored study has a mark, a detection "
            "or a PET-CT; `dicomnode backfill --survey` shows what an archive holds"
        )


def _iterate_peer_problems(txn: Txn) -> Iterator[str]:
    """Yield the required peers that are unreachable, unless their backlog already reports it."""
    reported = {lane.peer for lane in tasks.LANES.values(txn) if lane.outage and lane.task_count}
    for state in PEER_STATES.values(txn):
        if state.is_required and state.error_message and state.ae_title not in reported:
            yield f"{state.error_message} (checked {format_timestamp(state.checked)})"


def list_diagnostic_messages(
    txn: Txn, table: Table[tuple[Diagnostic, ...]], max_count: int, max_scanned: int | None = None
) -> list[str]:
    """Return up to `max_count` messages, one per study and cause, from `max_scanned` rows or all.

    The causes are interleaved, so that a frequent one hides no other.
    """
    by_cause: defaultdict[str, dict[str, list[Diagnostic]]] = defaultdict(dict)
    for _, study_uid, diagnostics in islice(_iterate_owners(txn, table), max_scanned):
        for diagnostic in diagnostics:
            by_study = by_cause[_UID_PATTERN.sub("", diagnostic.text)]
            by_study.setdefault(study_uid or diagnostic.uid, []).append(diagnostic)
    interleaved = chain(*zip_longest(*(by_study.values() for by_study in by_cause.values())))
    messages = []
    for first, *others in islice(filter(None, interleaved), max_count):
        suffix = f" (and {len(others)} more like it in that study)" if others else ""
        messages.append(f"{first.uid}: {first.text}{suffix}")
    if sum(map(len, by_cause.values())) > max_count or table.count(txn) > (max_scanned or inf):
        messages.append(f"only {len(messages)} are listed")
    return messages


def dismiss_problems(store: Store, uid: str, actor: str) -> int:
    """Dismiss the problems and failed tasks of the study that contains `uid`; return their count.

    They stay listed as passed over, and return if new work on the study reproduces them.
    """
    with store.read() as txn:
        study_uid = resolve_study_uid(txn, uid) or uid
        owners = [
            owner
            for owner, owner_study_uid, diagnostics in _iterate_owners(txn, PROBLEMS)
            if owner_study_uid
            and (owner_study_uid == study_uid or any(item.uid == uid for item in diagnostics))
        ]
    with store.write() as txn:
        failed_tasks = [t for t in tasks.list_study_tasks(txn, study_uid) if t.failure_count]
        count = len(failed_tasks)
        for owner in owners:
            diagnostics = get_diagnostics(txn, owner)
            count += sum(diagnostic.problem for diagnostic in diagnostics)
            set_diagnostics(txn, owner, [Diagnostic(d.uid, d.text) for d in diagnostics])
        for task in failed_tasks:
            backlog.dismiss_task(txn, task)
    if not count:
        raise NotFoundError(
            f"{uid} has no problem to dismiss; `dicomnode conflicts` resolves conflicts"
        )
    store.audit.record(actor, "dismiss", study=study_uid, count=count)
    return count


def _iterate_owners(
    txn: Txn, table: Table[tuple[Diagnostic, ...]]
) -> Iterator[tuple[str, str, tuple[Diagnostic, ...]]]:
    """Yield each owner, its study UID or other subject ("" for the node), and its diagnostics."""
    for key, value in table.iterate_records(txn):
        owner = key.partition(b"\0")[2].decode(errors="replace")
        kind, _, subject = owner.partition(" ")
        study_uid = resolve_study_uid(txn, subject) if kind == "annotation" else None
        yield owner, study_uid or subject, table.decode(value)

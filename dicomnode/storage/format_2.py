"""The migration from format 1 to format 2."""

import shutil
import time
from contextlib import suppress
from itertools import product

from msgspec.structs import replace
from pydicom import dcmread

from dicomnode.dicom.sop_classes import DOCUMENT_CLASSES
from dicomnode.storage import cases, catalogue, format_1, outbox, screening, tasks, triggers
from dicomnode.storage.answers import ANSWERS
from dicomnode.storage.cases import ANNOTATIONS, ASSEMBLED_SERIES, STUDY_CASE_IDS, add_to_total
from dicomnode.storage.catalogue import INSTANCES, INSTANCES_BY_SERIES, SERIES, STUDIES, Series
from dicomnode.storage.commitments import COMMITMENT_REQUESTS, CommitmentRequest
from dicomnode.storage.conflicts import QUARANTINE, QuarantinedInstance, put_quarantined
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.eviction import EVICTED_INSTANCES, EVICTED_TO, RESTORE_REQUESTS
from dicomnode.storage.job_queue import FAILED_JOBS, JOBS, enqueue_job, retry_failed_jobs
from dicomnode.storage.outbox import DELIVERIES, OUTBOX, QUEUED_ANSWERS, OutboxItem
from dicomnode.storage.patients import get_identity
from dicomnode.storage.prefetch_requests import PREFETCH_REQUESTS, PrefetchRequest
from dicomnode.storage.stale_cases import mark_study_stale
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Table, Txn
from dicomnode.storage.tasks import TaskKind
from dicomnode.storage.triggers import LIVE_MARKS, PendingRuleEvaluation, PendingSeriesFetch
from retrieval.paths import exists


def migrate_files(store: Store) -> None:
    """Exclude the patients whom stored headers mark confidential, and delete rendered answers."""
    with store.read() as txn:
        files = {file: s.study_uid for s in SERIES.values(txn) if (file := _find_file(txn, s))}
    for file, study_uid in files.items():
        is_confidential = False
        with suppress(Exception):  # pydicom fails in many ways; `check` reports such a file
            path, keywords = store.files.get_path(file), screening.CONFIDENTIALITY_KEYWORDS
            header = dcmread(path, force=True, specific_tags=[*keywords], stop_before_pixels=True)
            is_confidential = screening.is_confidential(header)
        if is_confidential:
            with store.read() as txn:
                identity = get_identity(STUDIES.require(txn, study_uid))
            screening.exclude_confidential(store.exclusions, identity, study_uid)
    if exists(directory := store.directory / "outbox"):
        shutil.rmtree(directory)


def migrate_tables(store: Store, txn: Txn) -> None:
    migrate_retry_tables(txn)
    _drop_unusable_live_marks(txn)
    for delivery in list(DELIVERIES.values(txn)):
        stored = ANSWERS.get(txn, delivery.kos_uid)
        if answer := QUEUED_ANSWERS.get(txn, delivery.id) or (stored.answer if stored else None):
            diagnoses = outbox.list_shown_diagnoses(answer)
            DELIVERIES.put(txn, delivery.id, replace(delivery, shown_diagnoses=diagnoses))
    _enqueue_comparisons(store, txn)
    RESTORE_REQUESTS.clear(txn)  # their callers have exited
    retry_failed_jobs(txn)
    for study in list(STUDIES.values(txn)):  # the commit fills the filter columns
        mark_study_stale(txn, study.uid)
    _enqueue_reindexing(txn)


def migrate_retry_tables(txn: Txn) -> None:
    """Move the rows of the six tables that each kept their own backoff to the one retry table."""
    for evaluation in _pop_rows(txn, format_1.RULE_EVALUATION_ROWS):
        uid = evaluation.study_uid
        fields = evaluation.causes, evaluation.serial, evaluation.is_checked
        triggers.RULE_EVALUATIONS.put(txn, uid, PendingRuleEvaluation(uid, *fields))
        _add_task(txn, "evaluate", uid, "", uid, evaluation.backoff)
    for fetch in _pop_rows(txn, format_1.SERIES_FETCH_ROWS):
        uid = fetch.study_uid
        progress = fetch.requested_series, fetch.is_in_progress
        row = PendingSeriesFetch(uid, fetch.waiting, fetch.sender, *progress)
        triggers.SERIES_FETCHES.put(txn, uid, row)
        _add_task(txn, "fetch", uid, "", uid, fetch.backoff)  # its handler picks the peer
    for item in _pop_rows(txn, format_1.OUTBOX_ROWS):
        delivery = DELIVERIES.get(txn, item.id)
        if delivery and QUEUED_ANSWERS.has(txn, item.id):
            OUTBOX.put(txn, item.id, OutboxItem(item.id, item.acknowledged_count))
            _add_task(txn, "deliver", item.id, item.peer, delivery.locator.study_uid, item.backoff)
    for commitment in _pop_rows(txn, format_1.COMMITMENT_ROWS):
        request = CommitmentRequest(commitment.peer, commitment.transaction_uid)
        COMMITMENT_REQUESTS.put(txn, request.key, request)
        _add_task(txn, "commit", request.key, request.peer, "", commitment.backoff)
    for old_row in _pop_rows(txn, format_1.PREFETCH_ROWS):
        patient = old_row.patient_id, old_row.issuer, old_row.birth_date
        prefetch = PrefetchRequest(old_row.key, old_row.day, *patient, old_row.study_uid)
        PREFETCH_REQUESTS.put(txn, old_row.key, prefetch)
        _add_task(txn, "prefetch", old_row.key, "", old_row.study_uid, old_row.backoff)
        set_diagnostics(txn, f"worklist {old_row.key}", ())
    for poll in _pop_rows(txn, format_1.POLL_ROWS):
        _add_task(txn, "poll", poll.key, "", "", format_1.BackoffRow())
        set_diagnostics(txn, f"worklist {poll.key}", ())
    format_1.DELIVERY_OUTAGES.clear(txn)
    format_1.FETCH_OUTAGES.clear(txn)


def _pop_rows[V](txn: Txn, table: Table[V]) -> list[V]:
    rows = list(table.values(txn))
    table.clear(txn)
    return rows


def _add_task(
    txn: Txn, kind: TaskKind, subject: str, peer: str, study_uid: str, backoff: format_1.BackoffRow
) -> None:
    """Every task is due at once, and keeps its failure count."""
    now = time.time()
    task = tasks.Task(kind, subject, peer, study_uid, now, now, now)
    task = replace(task, failure_count=backoff.failure_count, error_message=backoff.error_message)
    tasks.put_task(txn, task)


def _drop_unusable_live_marks(txn: Txn) -> None:
    """An old mark that only the current readers can resolve must not trigger a rule."""
    waiting = {mark.annotation_uid for marks in cases.WAITING_MARKS.values(txn) for mark in marks}
    for uid in [annotation.sop_instance_uid for annotation in ANNOTATIONS.values(txn)]:
        if LIVE_MARKS.get(txn, uid) == () and uid not in waiting:
            study_uid = catalogue.resolve_study_uid(txn, uid) or ""
            job_keys = (JOBS, FAILED_JOBS), (f"study {study_uid}", f"annotation {uid}")
            is_pending = any(table.has(txn, key) for table, key in product(*job_keys))
            if not (is_pending or tasks.list_study_tasks(txn, study_uid)):
                LIVE_MARKS.delete(txn, uid)


def _enqueue_comparisons(store: Store, txn: Txn) -> None:
    """Have quarantined instances compared by the current rules, in order of arrival."""

    def get_arrival_time(quarantined: QuarantinedInstance) -> int:
        path = store.files.get_path(quarantined.instance.file)
        return path.stat().st_mtime_ns if exists(path) else 0

    for quarantined in sorted(QUARANTINE.values(txn), key=get_arrival_time):
        file = quarantined.instance.file
        is_live = quarantined.live and JOBS.has(txn, f"aside {file}")
        serial = add_to_total(txn, "aside", 1)
        put_quarantined(txn, replace(quarantined, live=is_live, serial=serial))
        set_diagnostics(txn, f"aside {file}", ())
        enqueue_job(txn, "aside", file, triggers_rules=False)


def _enqueue_reindexing(txn: Txn) -> None:
    """Have marks and scans parsed by the current readers. These jobs trigger no rule."""
    cases.UNDECODABLE_FILES.clear(txn)
    for annotation_uid in [annotation.sop_instance_uid for annotation in ANNOTATIONS.values(txn)]:
        enqueue_job(txn, "annotation", annotation_uid, triggers_rules=False)
    for series in list(SERIES.values(txn)):
        if series.attributes.get("Modality") not in ("CT", "PT"):
            for instance in catalogue.list_instances(txn, series.uid):
                if instance.sop_class_uid in DOCUMENT_CLASSES:
                    enqueue_job(txn, "annotation", instance.uid, triggers_rules=False)
        # Assembling needs every header. An evicted CT is not worth fetching for it; a wrong SUV is.
        is_pet = series.attributes.get("Modality") == "PT"
        needs_assembly = is_pet or not EVICTED_TO.has(txn, series.uid)
        if (assembled := ASSEMBLED_SERIES.get(txn, series.uid)) and needs_assembly:
            ASSEMBLED_SERIES.put(txn, series.uid, replace(assembled, input_digest=""))
            enqueue_job(txn, "study", series.study_uid, triggers_rules=False)
        if (case_ids := STUDY_CASE_IDS.get(txn, series.study_uid)) and case_ids.petct_digest:
            STUDY_CASE_IDS.put(txn, series.study_uid, replace(case_ids, petct_digest=""))


def _find_file(txn: Txn, series: Series) -> str | None:
    uids = INSTANCES_BY_SERIES.iterate_range(txn, series.uid, series.uid)
    uid = next((uid for uid in uids if not EVICTED_INSTANCES.has(txn, uid)), "")
    return instance.file if (instance := INSTANCES.get(txn, uid)) else None

"""Catalogues files again: those that the catalogue lacks or, in a rebuild, all of them."""

from collections.abc import Iterable
from functools import partial
from typing import get_args

from msgspec.structs import replace
from pydicom import Dataset, dcmread

from dicomnode.dicom.sop_classes import IMAGE_CLASSES
from dicomnode.dicom.values import get_string
from dicomnode.storage import admission, backlog, catalogue, eviction, retention
from dicomnode.storage.cases import ASSEMBLED_SERIES, TOTALS
from dicomnode.storage.catalogue import INSTANCES, PATIENT_KEYWORDS, SERIES, STUDIES, Instance
from dicomnode.storage.conflicts import QUARANTINE, put_quarantined
from dicomnode.storage.diagnostics import PROBLEMS, REMARKS
from dicomnode.storage.eviction_files import read_stubs
from dicomnode.storage.format_2 import migrate_retry_tables
from dicomnode.storage.generations import GENERATIONS, REINDEXING
from dicomnode.storage.job_queue import JOBS, JobKind, enqueue_job
from dicomnode.storage.reindexing import mark_study_reindexed
from dicomnode.storage.report_links import remove_report
from dicomnode.storage.reports import REPORTS, index_reports
from dicomnode.storage.store import Store
from dicomnode.storage.table_registry import list_tables
from dicomnode.storage.tables import Txn
from retrieval.paths import exists
from retrieval.progress import ProgressCallback, track_items

UNKNOWN_SOURCE = "repair"

_catalogue_instance = partial(
    admission.catalogue_instance, live=False, quiet_seconds=0, triggers_rules=False
)


def admit_orphans(store: Store, txn: Txn, orphans: Iterable[Instance]) -> None:
    """Admit instances that have a valid file and no row."""
    for instance in orphans:
        if INSTANCES.has(txn, instance.uid):  # its sender is unknown, so it corrects nothing
            instance = replace(instance, source=f"{UNKNOWN_SOURCE} (a later copy)")
        header = _read_header(store, instance)
        admission.admit_instance(txn, instance, header, live=False, quiet_seconds=0)


def rebuild_tables(store: Store, orphans: list[Instance], progress: ProgressCallback) -> None:
    """Clear the derived tables and the indexes, and refill them from the files in one commit.

    Of the old rows, only each file's sender and which duplicate of a UID is current are trusted.
    """
    with store.write() as txn, store.read() as old_txn:
        _clear_derived_data(store, txn, old_txn)
        total = INSTANCES.count(old_txn)
        for instance in track_items(INSTANCES.values(old_txn), "Cataloguing", progress, total):
            is_evicted = eviction.EVICTED_INSTANCES.has(old_txn, instance.uid)
            if not is_evicted and exists(store.files.get_path(instance.file)):
                _catalogue_file(store, txn, old_txn, instance)
        _restore_patient_merges(txn, old_txn)
        for quarantined in QUARANTINE.values(old_txn):
            if exists(store.files.get_path(quarantined.instance.file)):
                put_quarantined(txn, quarantined)
                enqueue_job(txn, "aside", quarantined.instance.file, triggers_rules=False)
        admit_orphans(store, txn, track_items(orphans, "Taking up files", progress))
        _catalogue_evicted_instances(store, txn)
        retention.catalogue_released_series(store, txn, old_txn)
        index_reports(txn, REPORTS.values(old_txn))
        for stored in REPORTS.values(old_txn):
            if stored.instance_uid and not INSTANCES.has(txn, stored.instance_uid):
                remove_report(txn, stored.id)
        _suspend_queries(store, txn)


def _clear_derived_data(store: Store, txn: Txn, old_txn: Txn) -> None:
    for table in (*list_tables(rebuild="clear"), JOBS):
        table.clear(txn)
    # Jobs recreate their diagnostics. A backfill, a rule or an unfinished `forget` would not.
    for table in (PROBLEMS, REMARKS):
        for key, value in table.iterate_records(old_txn):
            owner = key.partition(b"\0")[2].partition(b" ")[0].decode()
            if owner not in (*get_args(JobKind.__value__), "repair"):
                table.put_record(txn, key, value)
    migrate_retry_tables(txn)  # the recovery copy may be of format 1
    backlog.reconcile_tasks(txn)
    txn.drop(store.trees, delete=False)
    for name in ("lesions", "detections", "petct_studies", "bytes"):
        TOTALS.delete(txn, name)
    for job in JOBS.values(old_txn):
        enqueue_job(txn, job.kind, job.subject, live=job.live, triggers_rules=job.triggers_rules)


def _catalogue_file(store: Store, txn: Txn, old_txn: Txn, instance: Instance) -> None:
    is_known = instance.sop_class_uid in IMAGE_CLASSES and SERIES.has(txn, instance.series_uid)
    header = (
        Dataset() if is_known else _read_header(store, instance)
    )  # one image describes a series
    _catalogue_instance(txn, instance, header)
    # A study's series may disagree. Keep the first value received, if this header confirms it.
    if header and (old := STUDIES.get(old_txn, instance.study_uid)):
        keys = (key for key in PATIENT_KEYWORDS + catalogue.STUDY_KEYWORDS if key in old.attributes)
        confirmed = {k: v for k in keys if (v := get_string(header, k)) == old.attributes[k]}
        new = STUDIES.require(txn, instance.study_uid)
        catalogue.put_study(txn, replace(new, attributes=new.attributes | confirmed))


def _restore_patient_merges(txn: Txn, old_txn: Txn) -> None:
    """After a patient merge, some of a study's files may still name the former patient."""
    for old in STUDIES.values(old_txn):
        if (new := STUDIES.get(txn, old.uid)) and old.from_images and new.patient != old.patient:
            others = {k: v for k, v in new.attributes.items() if k not in PATIENT_KEYWORDS}
            catalogue.put_study(txn, replace(new, attributes=old.attributes | others))


def _catalogue_evicted_instances(store: Store, txn: Txn) -> None:
    for stub in read_stubs(store.files):
        if SERIES.has(txn, stub.series_uid):
            eviction.EVICTED_TO.put(txn, stub.series_uid, stub.peer)
            if stub.assembled:
                ASSEMBLED_SERIES.put(txn, stub.series_uid, stub.assembled)
            for instance in stub.instances:
                if not INSTANCES.has(txn, instance.uid):
                    _catalogue_instance(txn, instance, Dataset())
                    eviction.mark_evicted(txn, instance)


def _suspend_queries(store: Store, txn: Txn) -> None:
    """Partial indexes would give wrong answers, so they are the next generation until complete."""
    if generation := GENERATIONS.get(txn, "next") or GENERATIONS.get(txn, "current"):
        GENERATIONS.put(txn, "next", generation)
        GENERATIONS.delete(txn, "current")
        for uid in [study.uid for study in STUDIES.values(txn)]:
            REINDEXING.put(txn, uid, True)
            enqueue_job(txn, "study", uid, triggers_rules=False)  # after every annotation job
        mark_study_reindexed(store, txn, "")  # there may be no study


def _read_header(store: Store, instance: Instance) -> Dataset:
    return dcmread(store.files.get_path(instance.file), force=True, stop_before_pixels=True)

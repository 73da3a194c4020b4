"""Removes instances from the catalogue, with everything derived from them."""

from collections.abc import Iterable

from msgspec.structs import replace

from dicomnode.storage import cases, catalogue, eviction, retention
from dicomnode.storage.annotation_index import remove_annotation
from dicomnode.storage.catalogue import SERIES, STUDIES, Instance
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.job_queue import enqueue_job
from dicomnode.storage.report_links import remove_instance_report
from dicomnode.storage.report_words import remove_study_words
from dicomnode.storage.search_indexes import SearchIndexes
from dicomnode.storage.study_results import replace_cases
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import enqueue_dependent_linking


def remove_instances(indexes: SearchIndexes, txn: Txn, instances: Iterable[Instance]) -> None:
    """Remove `instances` and enqueue the affected studies. An emptied one is unindexed at once."""
    changed_study_uids = set()
    for instance in instances:
        retention.unpack_series(txn, instance.series_uid)
        changed_study_uids |= {instance.study_uid, *remove_annotation(txn, instance.uid)}
        set_diagnostics(txn, f"annotation {instance.uid}", ())
        remove_instance_report(txn, instance.uid)
        eviction.mark_evicted(txn, instance)  # updates the byte total
        eviction.EVICTED_INSTANCES.delete(txn, instance.uid)
        catalogue.remove_instance(txn, instance)
        if not SERIES.has(txn, instance.series_uid):
            cases.ASSEMBLED_SERIES.delete(txn, instance.series_uid)
            eviction.dequeue_from_eviction(txn, instance.series_uid)
            eviction.remove_from_cache(txn, instance.series_uid)
            if retained := retention.remove_retained_row(txn, instance.series_uid):
                enqueue_job(txn, "discard", f"{retained.file} {instance.series_uid}")
    for study_uid in changed_study_uids:
        enqueue_job(txn, "study", study_uid)
        if not STUDIES.has(txn, study_uid):
            remove_cases(indexes, txn, study_uid)


def remove_cases(indexes: SearchIndexes, txn: Txn, study_uid: str) -> None:
    enqueue_dependent_linking(txn, study_uid)  # a study without a case may show one's absence
    truncate_cases(indexes, txn, study_uid, 0)
    cases.STUDY_CASE_IDS.delete(txn, study_uid)


def truncate_cases(indexes: SearchIndexes, txn: Txn, study_uid: str, stop: int) -> None:
    """Keep a study's cases `[:stop]`, counting its lesions first, and remove the others."""
    old = cases.get_study_case_ids(txn, study_uid)
    if removed_ids := old.all_ids[stop:]:
        enqueue_dependent_linking(txn, study_uid)
        remove_study_words(txn, study_uid)  # no word may lead to a removed case
        replace_cases(txn, indexes.open_active(txn), removed_ids, ())
        parts = {"lesions": old.lesions, "detections": old.detections, "petct": old.petct}
        kept = {name: tuple(i for i in parts[name] if i not in removed_ids) for name in parts}
        cases.put_study_case_ids(txn, study_uid, replace(old, **kept))

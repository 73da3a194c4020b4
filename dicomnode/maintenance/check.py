"""Verifies that the files, the tables and the indexes agree. It repairs nothing.

Every commit preserves the invariants between tables. Each is tested on a few related rows in
one short transaction, so a concurrent write cannot cause a false finding.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from dicomnode.node import Node
from dicomnode.storage import cases, catalogue, report_links, report_words, reports, retained_files
from dicomnode.storage.case_codes import CODE_BY_STUDY
from dicomnode.storage.cases import INDEXED_CASES, STUDY_CASE_IDS, TOTALS, IndexedCase, StudyCaseIds
from dicomnode.storage.catalogue import INSTANCES, SERIES, STUDIES, Instance, Series, Study
from dicomnode.storage.columns import BLOCK_SIZE
from dicomnode.storage.conflicts import QUARANTINE
from dicomnode.storage.diagnostics import PROBLEMS
from dicomnode.storage.eviction import EVICTED_INSTANCES, is_evicted
from dicomnode.storage.files import iterate_object_paths
from dicomnode.storage.filter_columns import list_block_faults
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.intake import identify_instance, is_file_referenced
from dicomnode.storage.job_queue import FAILED_JOBS, find_job
from dicomnode.storage.replication import RecordChange, replicate
from dicomnode.storage.retention import RETAINED_SERIES, RetainedSeries
from dicomnode.storage.search_indexes import create_method_spec, is_method_usable
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Table, Txn, parse_table_name
from retrieval.errors import ReportableError
from retrieval.index.batches import map_in_batches
from retrieval.paths import exists
from retrieval.progress import ProgressCallback, ignore_progress, track_items
from retrieval.table import METHODS

if TYPE_CHECKING:
    from retrieval.index.base import DescriptorIndex


_TOTAL_KEYS = {
    f"{TOTALS.name}\0{name}".encode(): name for name in cases.count_cases(StudyCaseIds())
}
MAX_FAULTS = 1000  # reported per kind
_IN_FLIGHT_SECONDS = 5  # a file is written just before its record


@dataclass
class CheckResult:
    file_count: int = 0
    corrupt_files: list[str] = field(default_factory=list)
    orphaned_instances: list[Instance] = field(default_factory=list)  # valid, uncatalogued
    lost_instances: list[Instance] = field(default_factory=list)  # without a valid file
    lost_crops: list[RetainedSeries] = field(default_factory=list)  # without a valid file
    table_faults: list[str] = field(default_factory=list)  # of the tables and the indexes
    spool_faults: list[str] = field(default_factory=list)  # which no repair fixes

    @property
    def messages(self) -> list[str]:
        return self.repairable_messages + self.spool_faults

    @property
    def repairable_messages(self) -> list[str]:
        lost_files = {instance.file for instance in self.lost_instances}
        groups = (
            (f"objects/{name} is damaged" for name in self.corrupt_files if name not in lost_files),
            (f"{i.uid}: objects/{i.file} is missing or damaged" for i in self.lost_instances),
            (f"{r.series_uid}: objects/{r.file} is missing or damaged" for r in self.lost_crops),
            (f"objects/{i.file} is not in the catalogue" for i in self.orphaned_instances),
            self.table_faults,
        )
        return [message for group in groups for message in islice(group, MAX_FAULTS)]


def check_data_directory(node: Node, progress: ProgressCallback = ignore_progress) -> CheckResult:
    """Read every file and row, and return the faults."""
    node.store.exclusions.load()  # raises if it is unreadable, which no repair can fix
    node.store.spool.try_commit()
    result = _check_files(node.store, progress)
    result.lost_crops = _list_lost_crops(node.store)
    result.table_faults = [*list_table_faults(node), *_iterate_orphaned_crops(node.store)]
    result.spool_faults = node.store.spool.list_problems()
    return result


def list_table_faults(node: Node) -> list[str]:
    """Return up to `MAX_FAULTS` faults of the tables and the indexes."""
    return list(islice(_iterate_table_faults(node), MAX_FAULTS))


def _check_files(store: Store, progress: ProgressCallback) -> CheckResult:
    result = CheckResult()
    with store.read() as txn:
        total = INSTANCES.count(txn) - EVICTED_INSTANCES.count(txn)
    paths = iterate_object_paths(store.files.objects_directory)
    for path in track_items(paths, "Reading files", progress, total or None):
        name = path.relative_to(store.files.objects_directory).as_posix()
        try:
            instance = identify_instance(path.read_bytes(), "")[1]
        except FileNotFoundError:  # deleted concurrently
            continue
        except PermissionError:  # not corruption, so a repair must not drop the instance
            raise
        except ReportableError, OSError:
            instance = None
        result.file_count += 1
        if instance is None or instance.file != name:  # a file is named by its content
            result.corrupt_files.append(name)
        elif _is_orphaned(store, instance, path):
            result.orphaned_instances.append(instance)
    result.lost_instances = _list_lost_instances(store, set(result.corrupt_files))
    return result


def _is_orphaned(store: Store, instance: Instance, path: Path) -> bool:
    def is_known() -> bool:
        with store.read() as txn:
            return bool(
                is_file_referenced(txn, instance.file, instance.uid)
                or _is_evicted(txn, instance)
                or find_job(txn, "discard", f"{instance.file} {instance.uid}")
                or not exists(path)
            )

    try:
        age_seconds = time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return False
    return not store.wait_until(is_known, min(_IN_FLIGHT_SECONDS - age_seconds, _IN_FLIGHT_SECONDS))


def _is_evicted(txn: Txn, instance: Instance) -> bool:
    stored = catalogue.find_instance(txn, instance.uid, instance.series_uid)
    return stored is not None and is_evicted(txn, stored)


def _list_lost_crops(store: Store) -> list[RetainedSeries]:
    def is_lost(row: RetainedSeries) -> bool:
        if retained_files.read_retained_file(store.files.get_path(row.file)):
            return False
        with store.write_batch() as txn:  # `forget` removes the file just before it commits
            return RETAINED_SERIES.has(txn, row.series_uid)

    return list(filter(is_lost, RETAINED_SERIES.scan_values(store.read)))


def _iterate_orphaned_crops(store: Store) -> Iterator[str]:
    """A kill may leave the retained file of a series whose images all remain, which is no fault."""
    directory = store.files.objects_directory
    known_names = {row.file for row in RETAINED_SERIES.scan_values(store.read)}
    for path in iterate_object_paths(directory, retained_files.RETAINED_SUFFIX):
        name = path.relative_to(directory).as_posix()
        if name not in known_names and (retained := retained_files.read_retained_file(path)):
            uid = retained.record.series.uid
            with store.write_batch() as txn:
                is_needed = catalogue.PACKED_INSTANCES.has(txn, uid) or not SERIES.has(txn, uid)
                is_known = RETAINED_SERIES.has(txn, uid) or find_job(
                    txn, "discard", f"{name} {uid}"
                )
                is_orphaned = is_needed and not is_known and exists(path)
            if is_orphaned:
                yield f"objects/{name} is not in the catalogue"


def _list_lost_instances(store: Store, corrupt_files: set[str]) -> list[Instance]:
    def select_lost(txn: Txn, instance: Instance) -> Instance | None:
        file = instance.file
        is_valid = file not in corrupt_files and exists(store.files.get_path(file))
        return instance if not is_valid and is_file_referenced(txn, file, instance.uid) else None

    candidates = chain(
        INSTANCES.map_values(store.read, select_lost),
        QUARANTINE.map_values(store.read, lambda txn, row: select_lost(txn, row.instance)),
    )
    # `forget` removes a file just before it commits, so only the write lock gives a stable view.
    confirmed = map_in_batches(store.write_batch, list(filter(None, candidates)), select_lost)
    return list(filter(None, confirmed))


def _iterate_table_faults(node: Node) -> Iterator[str]:
    store = node.store
    with store.read() as txn:
        is_repair_unfinished = PROBLEMS.has(txn, "repair")
    if is_repair_unfinished:
        yield "a repair was interrupted"
    yield from _verify_rows(store, STUDIES, _verify_study)
    yield from _verify_rows(store, SERIES, _verify_series)
    yield from _verify_rows(store, INSTANCES, _verify_instance)
    yield from _verify_rows(store, STUDY_CASE_IDS, _verify_case_ids)
    yield from _verify_rows(store, INDEXED_CASES, _verify_case)
    yield from _verify_rows(store, reports.REPORTS, _verify_report)
    yield from _verify_rows(store, report_links.LINKS, _verify_links)
    yield from _verify_rows(store, report_words.WORD_LESIONS, _verify_words)
    yield from _verify_filter_columns(store)
    yield from _verify_totals(store)
    yield from _verify_indexes(node)


def _verify_rows[V](
    store: Store, table: Table[V], verify: Callable[[Txn, V], Iterable[str]]
) -> Iterator[str]:
    def list_faults(txn: Txn, row: V) -> list[str]:
        try:
            return list(verify(txn, row))
        except KeyError as error:  # a row that this one refers to
            return [error.args[0]]

    return chain.from_iterable(table.map_values(store.read, list_faults))


def _verify_study(txn: Txn, study: Study) -> Iterator[str]:
    all_series = catalogue.list_series(txn, study.uid)
    counts = [
        sum(i.series_uid == series.uid for i in catalogue.list_instances(txn, series.uid))
        for series in all_series
    ]
    stored_counts = [s.instance_count for s in all_series if s.study_uid == study.uid]
    expected = len(all_series), sum(counts), counts
    if (study.series_count, study.instance_count, stored_counts) != expected:
        yield f"{study.uid}: its counts do not match its series"
    for keyword, secondary_index in catalogue.STUDIES_BY.items():
        if not secondary_index.has(txn, study.attributes.get(keyword, ""), study.uid):
            yield f"{study.uid}: it cannot be found by its {keyword}"


def _verify_series(txn: Txn, series: Series) -> Iterator[str]:
    uid = series.study_uid
    if not (STUDIES.has(txn, uid) and catalogue.SERIES_BY_STUDY.has(txn, uid, series.uid)):
        yield f"{series.uid}: the series belongs to no study"


def _verify_instance(txn: Txn, instance: Instance) -> Iterator[str]:
    uid = instance.series_uid
    if not (SERIES.has(txn, uid) and catalogue.INSTANCES_BY_SERIES.has(txn, uid, instance.uid)):
        yield f"{instance.uid}: the instance belongs to no series"


def _verify_case_ids(txn: Txn, ids: StudyCaseIds) -> Iterator[str]:
    case_ids = ids.all_ids
    study_uids = {cases.get_indexed_case(txn, case_id).case.study_uid for case_id in case_ids}
    has_same_study = all(STUDY_CASE_IDS.get(txn, uid) == ids for uid in study_uids)
    if not has_same_study or len(set(case_ids)) != len(case_ids):
        yield f"the study of case {case_ids[0]} lists a case twice, or one of another study"


def _verify_case(txn: Txn, indexed: IndexedCase) -> Iterator[str]:
    uid = indexed.case.study_uid
    ids = cases.get_study_case_ids(txn, uid)
    is_listed = indexed.id in ids.all_ids
    if not (is_listed and STUDIES.has(txn, uid) and CODE_BY_STUDY.has(txn, uid)):
        yield f"{uid}: case {indexed.id} lacks its study or its case code"


def _verify_report(txn: Txn, stored: reports.StoredReport) -> Iterator[str]:
    keys = reports.list_lookup_keys(stored)
    if not all(reports.REPORTS_BY_KEY.has(txn, key, str(stored.id)) for key in keys):
        yield f"report {stored.id}: it cannot be found by its patient or study"
    if stored.instance_uid and not INSTANCES.has(txn, stored.instance_uid):
        yield f"report {stored.id}: its instance {stored.instance_uid} is not in the catalogue"


def _verify_links(txn: Txn, links: tuple[report_links.Link, ...]) -> Iterator[str]:
    report_id, index = (
        reports.require_report(txn, links[0].report_id).id,
        report_links.REPORTS_BY_STUDY,
    )
    if not all(index.has(txn, uid, str(report_id)) for link in links for uid in link.study_uids):
        yield f"report {report_id}: its links cannot be found by their study"


def _verify_words(txn: Txn, lesions: tuple[report_words.IndexedLesion, ...]) -> Iterator[str]:
    for lesion in lesions:
        if not report_words.is_lesion_indexed(txn, lesion):
            yield f"case {lesion.case_id}: it cannot be found by its words"


def _verify_filter_columns(store: Store) -> Iterator[str]:
    with store.read() as txn:
        block_numbers = range(-(-cases.get_id_count(txn) // BLOCK_SIZE))
    return chain.from_iterable(map_in_batches(store.read, block_numbers, list_block_faults))


def _verify_totals(store: Store) -> Iterator[str]:
    """Recompute the totals from one commit's view of the whole table."""
    differences: Counter[str] = Counter()

    def apply_changes(changes: list[RecordChange]) -> None:
        for change in changes:
            for sign, value in ((-1, change.old_value), (1, change.new_value)):
                if value is not None and change.key in _TOTAL_KEYS:
                    differences[_TOTAL_KEYS[change.key]] += sign * TOTALS.decode(value)
                elif value is not None and parse_table_name(change.key) == STUDY_CASE_IDS.name:
                    for name, count in cases.count_cases(STUDY_CASE_IDS.decode(value)).items():
                        differences[name] -= sign * count

    replicate(store.environment, store.get_key_ranges([STUDY_CASE_IDS, TOTALS]), apply_changes)
    if any(differences.values()):
        yield "the totals of lesions and PET-CT studies are wrong"


def _verify_indexes(node: Node) -> Iterator[str]:
    store = node.store
    with store.read() as txn:
        generation = GENERATIONS.get(txn, "current")
    if generation is None:
        return
    for method in filter(partial(is_method_usable, store, generation), generation.indexes):
        spec = create_method_spec(store, generation.models, method)
        indexes = node.indexes.open_for(spec)
        kinds = ("lesion",) if METHODS[method].kind == "lesion" else ("study", "slice")
        for kind, (name, index) in zip(kinds, indexes.items(), strict=True):
            faults = index.verify() or _compare_ids(store, name, index, kind, True)
            for other in node.indexes.open_for(spec, is_confirmed=False).values():
                faults = faults or other.verify() or _compare_ids(store, name, other, kind, False)
            yield from (f"tree {name}: {fault}" for fault in faults)


def _compare_ids(
    store: Store, index_name: str, index: DescriptorIndex, kind: str, is_confirmed: bool
) -> list[str]:
    def belongs_in_index(indexed: IndexedCase) -> bool:
        return (indexed.case.kind, indexed.is_confirmed) == (kind, is_confirmed)

    def is_current(txn: Txn) -> bool:  # a reindex may have replaced the index meanwhile
        generation = GENERATIONS.get(txn, "current")
        return generation is not None and index_name in generation.index_names

    def is_missing(txn: Txn, indexed: IndexedCase) -> bool:
        is_absent = belongs_in_index(indexed) and not index.contains(indexed.id, txn)
        return is_absent and is_current(txn) and not _has_pending_job(txn, indexed)

    def is_orphaned(txn: Txn, case_id: int) -> bool:
        indexed = INDEXED_CASES.get(txn, str(case_id))
        return not (indexed and belongs_in_index(indexed)) and is_current(txn)

    count = sum(INDEXED_CASES.map_values(store.read, is_missing))
    count += sum(index.map_ids(store.read, is_orphaned))
    return [f"{count} cases are only in it, or only in the catalogue"] if count else []


def _has_pending_job(txn: Txn, indexed: IndexedCase) -> bool:
    uid = indexed.case.study_uid
    return bool(find_job(txn, "study", uid)) or FAILED_JOBS.has(txn, f"study {uid}")

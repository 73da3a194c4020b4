"""Deletes the rows and files of the studies in an erasure journal, in short transactions.

Each step selects its rows in read transactions, and deletes them in write transactions that
leave the catalogue consistent. The node may add rows concurrently, so the steps are repeated
until they select nothing.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import batched, chain

import msgspec

from dicomnode.dicom.provenance import derive_answer_series_uid, derive_instance_uid
from dicomnode.storage import (
    answers,
    backlog,
    cases,
    commitments,
    job_queue,
    outbox,
    patients,
    prefetch_requests,
    removal,
    report_erasure,
    report_links,
    report_words,
    reports,
    retention,
    tasks,
    user_labels,
)
from dicomnode.storage.catalogue import (
    INSTANCES,
    INSTANCES_BY_SERIES,
    PACKED_INSTANCES,
    SERIES_BY_STUDY,
    STUDIES,
)
from dicomnode.storage.conflicts import QUARANTINE, QUARANTINED_COPIES, remove_quarantined
from dicomnode.storage.files import make_directory, sync_directory, write_durably
from dicomnode.storage.reindexing import mark_study_reindexed
from dicomnode.storage.report_screening import extend_exclusions
from dicomnode.storage.search_indexes import SearchIndexes
from dicomnode.storage.store import Store
from dicomnode.storage.table_registry import iterate_backfill_tables, list_tables
from dicomnode.storage.tables import BaseTable, Table, Txn
from dicomnode.util.errors import CorruptionError
from retrieval.errors import InputError
from retrieval.index.batches import map_in_batches, run_in_batches
from retrieval.paths import exists

_JOURNAL_DIRECTORY = "forget"  # also for temporary files, which a kill may leave
_JOURNAL_FILE = "journal.json"
_MAX_PASSES = 20
_INSTANCES_PER_STEP = 16


@dataclass(frozen=True)
class DeliveredAnswer:
    """An answer that a peer holds, which is filed in an erased study or shows one."""

    peer: str
    when: str
    study: str  # in which it is filed
    kos: str
    cards: tuple[str, ...]  # and the summary image
    measurements: tuple[str, ...] = ()  # the SR and SEG, if its rule asked for them

    @classmethod
    def from_delivery(cls, delivery: outbox.Delivery) -> DeliveredAnswer:
        timestamp = datetime.fromtimestamp(delivery.sent or delivery.queued, UTC)
        image_uids = tuple(filter(None, (*delivery.card_uids, delivery.summary_uid)))
        uids = delivery.locator.study_uid, delivery.kos_uid, image_uids
        series_uids = (
            derive_answer_series_uid(delivery.kos_uid, kind) for kind in delivery.measurement_kinds
        )
        measurement_uids = tuple(map(derive_instance_uid, series_uids))
        return cls(delivery.peer, timestamp.isoformat(timespec="seconds"), *uids, measurement_uids)


class ErasureJournal(msgspec.Struct):
    """What remains to be erased. It is kept in a file, so that a later `forget` can resume.

    Each UID is saved here before the rows that refer to it are deleted.
    """

    study_uids: set[str] = set()
    instance_uids: set[str] = set()  # of those studies
    answer_uids: set[str] = set()  # of objects that show them, which a PACS may have sent back
    foreign_uids: set[str] = set()  # of the objects that are removed from other studies
    other_names: set[str] = set()  # series UIDs and file names
    sent: list[DeliveredAnswer] = []
    report_ids: set[int] = set()

    @property
    def identifiers(self) -> set[str]:
        """The UIDs and file names that no row may contain."""
        return self.study_uids | self.instance_uids | self.other_names


def load_journal(store: Store) -> ErasureJournal:
    """Return the journal of an interrupted `forget`, or an empty one."""
    if not exists(path := store.directory / _JOURNAL_DIRECTORY / _JOURNAL_FILE):
        return ErasureJournal()
    try:
        return msgspec.json.decode(path.read_bytes(), type=ErasureJournal)
    except msgspec.DecodeError as error:
        message = f"{path} is damaged; delete it, and repeat the last `forget`"
        raise CorruptionError(message) from error


def save_journal(store: Store, journal: ErasureJournal) -> None:
    make_directory(directory := store.directory / _JOURNAL_DIRECTORY)
    write_durably(directory / _JOURNAL_FILE, msgspec.json.encode(journal), directory)


def delete_journal(store: Store) -> None:
    shutil.rmtree(store.directory / _JOURNAL_DIRECTORY)
    sync_directory(store.directory)


class Erasure:
    def __init__(self, store: Store, indexes: SearchIndexes, journal: ErasureJournal) -> None:
        self._store, self._indexes, self._journal = store, indexes, journal
        self._study_uids = sorted(journal.study_uids)
        self._has_found_rows = False
        self._identities: set[patients.PatientIdentity] = set()

    def run(self) -> None:
        with self._store.read() as txn:  # loading the methods must not hold the write lock
            self._indexes.open_active(txn)
        for _ in range(_MAX_PASSES):
            self._has_found_rows = False
            self._run_pass()
            if not self._has_found_rows:
                break
        else:
            raise InputError("these studies are still being received; repeat this afterwards")
        run_in_batches(self._store.write_batch, self._identities, patients.erase_former_identity)
        self._requeue_quarantined_instances()
        with self._store.write() as txn:  # these may have been the last studies to be reindexed
            mark_study_reindexed(self._store, txn, "")

    def _run_pass(self) -> None:
        self._store.spool.commit()
        sync_directory(self._store.spool.directory)  # a killed commit may have left this undone
        self._remove_reports()  # before the lesions that tell which other reports need a review
        self._remove_cases()  # early, so that no new answer shows them
        self._withdraw_answers()
        self._remove_identities()
        self._remove_quarantined_instances()
        self._remove_study_instances()
        self._erase_deliveries()
        self._remove_returned_answers()
        self._remove_labels_and_feedback()
        self._withdraw_commitments()
        self._sweep_tables()
        self._remove_directories()

    def _read[I, R](self, items: Iterable[I], function: Callable[[Txn, I], R | None]) -> list[R]:
        """Return the results of `function` that are not None or empty."""
        return list(filter(None, map_in_batches(self._store.read, items, function)))

    def _delete[I](self, rows: Iterable[I], function: Callable[[Txn, I], object]) -> None:
        """A row may have changed since it was read, so `function` must read it again."""
        if rows := list(rows):
            self._has_found_rows = True
            save_journal(self._store, self._journal)
            run_in_batches(self._store.write_batch, rows, function)

    def _remove_reports(self) -> None:
        def select_linked(txn: Txn, study_uid: str) -> str | None:
            return study_uid if report_links.list_study_report_ids(txn, study_uid) else None

        def select_indexed(txn: Txn, study_uid: str) -> str | None:
            return study_uid if report_words.WORD_LESIONS.has(txn, study_uid) else None

        stored = self._read(self._journal.report_ids, reports.get_report)
        self._delete((report.id for report in stored), report_links.remove_report)
        self._delete(self._read(self._study_uids, select_linked), report_erasure.detach_reports)
        self._delete(self._read(self._study_uids, select_indexed), report_words.remove_study_words)

    def _remove_cases(self) -> None:
        def list_steps(txn: Txn, study_uid: str) -> list[str]:
            case_ids = cases.get_study_case_ids(txn, study_uid)
            return [study_uid] * len(case_ids.all_ids)

        def remove_last_case(txn: Txn, study_uid: str) -> None:
            _cancel_job(txn, "study", study_uid)
            removal.truncate_cases(self._indexes, txn, study_uid, -1)

        self._delete(chain(*self._read(self._study_uids, list_steps)), remove_last_case)

    def _withdraw_answers(self) -> None:
        """Delete the answers that show these studies. Undelivered ones are computed again."""

        def delete_if_stored(txn: Txn, kos_uid: str) -> None:
            if answers.ANSWERS.has(txn, kos_uid):
                answers.delete_answer(txn, kos_uid)

        run_in_batches(self._store.write_batch, self._study_uids, outbox.withdraw_study_deliveries)
        kos_uids = []
        for stored in answers.ANSWERS.scan_values(self._store.read):
            instances = list(answers.iterate_virtual_instances(stored.answer))
            shown = (stored.answer.query, *stored.answer.list_other_cases())
            if any(case.study_uid in self._journal.study_uids for case in shown):
                kos_uids.append(stored.answer.kos_uid)
                self._journal.answer_uids.update(instance.uid for instance in instances)
        self._delete(kos_uids, delete_if_stored)

    def _remove_identities(self) -> None:
        """Remove the rows that hold patient attributes outside the studies' own rows."""
        identities = set(map(patients.get_identity, self._read(self._study_uids, STUDIES.get)))
        keys = [
            request.key
            for request in prefetch_requests.PREFETCH_REQUESTS.scan_values(self._store.read)
            if any(patients.may_be_same(request.identity, identity) for identity in identities)
        ]
        self._delete(keys, prefetch_requests.remove_prefetch)
        # These studies may hold the only record of a merge that an exclusion entry follows.
        self._read(identities, lambda txn, i: extend_exclusions(txn, self._store.exclusions, [i]))
        erase = partial(patients.erase_identity_history, erased_uids=self._journal.study_uids)
        run_in_batches(self._store.write_batch, self._study_uids, erase)
        self._identities |= identities

    def _remove_quarantined_instances(self) -> None:
        def remove_instance(txn: Txn, file: str) -> None:
            self._store.files.remove(file)
            if quarantined := QUARANTINE.get(txn, file):
                remove_quarantined(txn, quarantined.instance)
            _cancel_job(txn, "aside", file)

        study_uids, names = self._journal.study_uids, self._journal.other_names
        instances = (row.instance for row in QUARANTINE.scan_values(self._store.read))
        files = [i.file for i in instances if i.study_uid in study_uids or i.file in names]
        names.update(files)
        self._delete(files, remove_instance)

    def _remove_study_instances(self) -> None:
        def select_described(txn: Txn, study_uid: str) -> str | None:
            return study_uid if cases.STUDY_CASE_IDS.has(txn, study_uid) else None

        def select_released(txn: Txn, series_uid: str) -> str | None:
            tables = PACKED_INSTANCES, retention.RETAINED_SERIES
            return series_uid if any(table.has(txn, series_uid) for table in tables) else None

        def remove_retained_file(txn: Txn, series_uid: str) -> None:
            retention.unpack_series(txn, series_uid)
            if retained := retention.remove_retained_row(txn, series_uid):
                self._store.files.remove(retained.file)

        series_uids = list(chain(*self._read(self._study_uids, SERIES_BY_STUDY.list_members)))
        self._delete(self._read(series_uids, select_released), remove_retained_file)
        members = (INSTANCES_BY_SERIES.scan_range(self._store.read, u, u) for u in series_uids)
        instances = self._read(list(chain(*members)), INSTANCES.get)
        uids = [instance.uid for instance in instances]
        self._journal.instance_uids.update(uids)
        self._journal.other_names.update(series_uids, (instance.file for instance in instances))
        self._delete(series_uids, cases.ASSEMBLED_SERIES.delete)
        self._delete(batched(uids, _INSTANCES_PER_STEP, strict=False), self._remove_instances)
        # A study that lost its instances earlier keeps an empty row of case IDs.
        study_uids = self._read(self._study_uids, select_described)
        self._delete(study_uids, partial(removal.remove_cases, self._indexes))

    def _remove_returned_answers(self) -> None:
        """Remove the node's own objects that came back from a PACS, and show these studies."""
        instances = self._read(self._journal.answer_uids, INSTANCES.get)
        for instance in instances:
            self._journal.foreign_uids.add(instance.uid)
            self._journal.other_names.update((instance.uid, instance.file))
        self._delete(([instance.uid] for instance in instances), self._remove_instances)

    def _remove_instances(self, txn: Txn, uids: Iterable[str]) -> None:
        """Delete the files before the commit, so that a repair after a kill cannot readmit them."""
        instances = [instance for uid in uids if (instance := INSTANCES.get(txn, uid))]
        removal.remove_instances(self._indexes, txn, instances)
        for instance in instances:
            self._store.files.remove(instance.file)
            _cancel_job(txn, "annotation", instance.uid)
        for study_uid in self._journal.study_uids & {instance.study_uid for instance in instances}:
            _cancel_job(txn, "study", study_uid)

    def _erase_deliveries(self) -> None:
        def remove_tasks(txn: Txn, study_uid: str) -> list[tuple[outbox.Delivery, str]]:
            return [(record, study_uid) for record in backlog.remove_study_tasks(txn, study_uid)]

        def erase(txn: Txn, row: tuple[outbox.Delivery, str]) -> None:
            if delivery := outbox.DELIVERIES.get(txn, row[0].id):
                outbox.erase_study_from_delivery(txn, delivery, row[1])

        rows = list(chain(*map_in_batches(self._store.write_batch, self._study_uids, remove_tasks)))
        delivered = (DeliveredAnswer.from_delivery(delivery) for delivery, _ in rows)
        self._journal.sent = list(dict.fromkeys((*self._journal.sent, *delivered)))
        for record in self._journal.sent:
            self._journal.answer_uids.update((record.kos, *record.cards, *record.measurements))
        self._delete(rows, erase)

    def _remove_labels_and_feedback(self) -> None:
        diagnoses = chain(*self._read(self._study_uids, user_labels.DIAGNOSES.get))
        self._delete(diagnoses, lambda txn, row: user_labels.set_diagnosis(txn, row.locator, ""))
        ratings = chain.from_iterable(user_labels.FEEDBACK.scan_values(self._store.read))
        erased = self._journal.study_uids
        rows = (r for r in ratings if r.query.study_uid in erased or r.hit.study_uid in erased)
        self._delete(rows, lambda txn, row: user_labels.set_feedback(txn, row.query, row.hit, None))

    def _withdraw_commitments(self) -> None:
        identifiers, table = self._journal.identifiers, commitments.COMMITMENT_REFERENCES

        def select_key(txn: Txn, request: commitments.CommitmentRequest) -> str | None:
            references = table.get(txn, request.key) or ()
            return request.key if any(uid in identifiers for _, uid in references) else None

        def withdraw(txn: Txn, key: str) -> None:
            if remaining := tuple(r for r in table.get(txn, key) or () if r[1] not in identifiers):
                table.put(txn, key, remaining)
            else:
                commitments.remove_commitment_request(txn, key)

        keys = commitments.COMMITMENT_REQUESTS.map_values(self._store.read, select_key)
        self._delete(filter(None, keys), withdraw)

    def _sweep_tables(self) -> None:
        """Delete all rows with one identifier, such as a row and its index entry, atomically."""
        find_identifier = partial(_find_identifier, self._journal.identifiers)
        rows_by_identifier: defaultdict[str, list[tuple[BaseTable, bytes]]] = defaultdict(list)

        def collect(table: BaseTable, _: Txn, key: bytes, value: bytes) -> None:
            if identifier := find_identifier(table, key, value):
                rows_by_identifier[identifier].append((table, key))

        def delete_rows(txn: Txn, rows: list[tuple[BaseTable, bytes]]) -> None:
            for table, key in rows:
                value = txn.get(key)
                if value is not None and find_identifier(table, key, bytes(value)):
                    table.delete_record(txn, key)

        with self._store.read() as txn:
            swept_tables = [*list_tables(erase="sweep"), *iterate_backfill_tables(txn)]
        for table in swept_tables:
            if table not in (QUARANTINE, QUARANTINED_COPIES):  # another patient's may reuse a UID
                for _ in table.map_records(self._store.read, partial(collect, table)):
                    pass
        self._delete(rows_by_identifier.values(), delete_rows)

    def _remove_directories(self) -> None:
        files = self._store.files
        for study_uid in self._study_uids:
            directory_name = files.make_name(study_uid, "").rpartition("/")[0]
            if not exists(directory := files.get_path(directory_name)):
                continue
            with self._store.write_batch() as txn:
                if STUDIES.has(txn, study_uid) or QUARANTINE.list_by_prefix(txn, directory_name):
                    self._has_found_rows = True
                else:
                    shutil.rmtree(directory)
            sync_directory(directory.parent)

    def _requeue_quarantined_instances(self) -> None:
        """Re-evaluate the quarantined instances, since what they conflicted with may be erased."""

        def requeue(txn: Txn, file: str) -> None:
            if QUARANTINE.has(txn, file):
                job_queue.enqueue_job(txn, "aside", file)

        files = (row.instance.file for row in QUARANTINE.scan_values(self._store.read))
        run_in_batches(self._store.write_batch, files, requeue)


def _cancel_job(txn: Txn, kind: job_queue.JobKind, subject: str) -> None:
    """If the job is running, its result is discarded."""
    if job := job_queue.find_job(txn, kind, subject):
        job_queue.finish_job(txn, job)
    tasks.remove_task(txn, "job", f"{kind} {subject}")


def _find_identifier(identifiers: Set[str], table: BaseTable, key: bytes, row: bytes) -> str | None:
    def search(item: object) -> str | None:
        if isinstance(item, list | dict):
            children = item.values() if isinstance(item, dict) else item
            return next(filter(None, map(search, children)), None)
        return item if isinstance(item, str) and item in identifiers else None

    in_key = search(key.decode(errors="replace").replace("\0", " ").split(" ")[1:])
    return in_key or (search(msgspec.msgpack.decode(row)) if isinstance(table, Table) else None)

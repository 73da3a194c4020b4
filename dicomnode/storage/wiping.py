"""Overwrites every remnant of deleted records in the LMDB file, while other processes use it.

LMDB keeps deleted bytes in the keys of branch pages, in the page buffers of each process, in the
gaps of pages in use, and in free pages. They are cleared in that order, since bytes move from
each of those to the later ones.

All but the buffers are overwritten in place, so the file does not grow. No write changes a record,
so the catalogue is valid wherever this is interrupted.
"""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from os.path import commonprefix

import lmdb
import numpy as np
from numpy.typing import NDArray

from dicomnode.storage.lmdb_pages import BTree, Snapshot, TreePage, read_snapshot
from dicomnode.storage.search_indexes import SearchIndexes
from dicomnode.storage.store import Store, commit_marker
from retrieval.errors import InputError
from retrieval.index import drop_other_indexes
from retrieval.index.batches import limit_duration, map_in_batches

READER_TIMEOUT_SECONDS = 600
_TRUNCATION_STEP_BYTES = 32 << 20

type _TreeSelector = Callable[[Snapshot], BTree]


def wipe_deleted_data(store: Store, indexes: SearchIndexes) -> None:
    """The caller must hold the maintenance lock, so that no other process writes in place."""
    try:
        with store.read() as txn:  # loading the methods must not hold the write lock
            active = indexes.open_active(txn)
        is_done = False
        while not is_done:  # an index of another release cannot be edited, and is never used again
            with store.write_batch() as txn:
                active = indexes.open_active(txn)
                is_done = drop_other_indexes(store.trees, active, txn)
        for index in active.values():  # its mean and axes were fitted to erased vectors too
            index.refit(store.write_batch)
        wipe_file(store)
    except lmdb.Error as error:
        raise OSError(errno.EIO, f"{error}; run `dicomnode check`, and repeat") from error


def wipe_file(store: Store) -> None:
    with read_snapshot(store.environment) as snapshot:
        snapshot.verify_page_count()
    _replace_separators(store)  # the keys of the trees' database are only numbers
    commit_marker(store, "wiped")  # each process zeroes its buffers before its next write
    for select_tree in (
        _select_records,
        partial(Snapshot.get_tree, database_name=b"trees"),
        attrgetter("main_tree"),
        attrgetter("free_tree"),
    ):
        _visit_pages(store, select_tree, partial(_zero_gaps, store))
    _truncate_file(store)
    _wait_for_readers(store)
    _zero_free_pages(store)


def _select_records(snapshot: Snapshot) -> BTree:
    return snapshot.get_tree(b"records")


def _visit_pages(
    store: Store,
    select_tree: _TreeSelector,
    visit: Callable[[Snapshot, BTree, bytes, TreePage], None],
) -> None:
    """Call `visit` with each page and its lower bound, in short read transactions."""
    start, is_done = b"", False
    while not is_done:
        with read_snapshot(store.environment) as snapshot:
            tree = select_tree(snapshot)
            pages = tree.iterate_pages(start)
            for lower_bound, page in limit_duration(pages):
                visit(snapshot, tree, lower_bound, page)
            is_done = True
            for lower_bound, page in pages:  # the next batch must start at a later key
                if lower_bound > start:
                    start, is_done = lower_bound, False
                    break
                visit(snapshot, tree, lower_bound, page)
        os.fsync(store.environment.data_descriptor)  # or the next commit would flush all of it


def _replace_separators(store: Store) -> None:
    separators: set[bytes] = set()

    def collect(snapshot: Snapshot, _tree: BTree, lower_bound: bytes, page: TreePage) -> None:
        if page.is_leaf and lower_bound and _compute_step(store, snapshot, lower_bound):
            separators.add(lower_bound)

    def apply_step(snapshot: Snapshot, separator: bytes) -> bytes | None:
        offset = _locate_separator(_select_records(snapshot), separator)
        if offset and (replacement := _compute_step(store, snapshot, separator)):
            _write_at(store, offset, replacement)
            return replacement
        return None

    _visit_pages(store, _select_records, collect)
    while separators:
        begin = partial(_lock_snapshot, store)
        separators = set(filter(None, map_in_batches(begin, sorted(separators), apply_step)))
        _wait_for_readers(store)  # so that none sees parts of two steps


def _compute_step(store: Store, snapshot: Snapshot, separator: bytes) -> bytes | None:
    cursor = snapshot.txn.cursor(store.records)
    cursor.set_range(separator)
    key_after = bytes(cursor.key())
    if key_after == separator:
        return None
    cursor.prev()
    if not (key_before := bytes(cursor.key())) or not key_before < separator < key_after:
        raise lmdb.CorruptedError("a key of a branch page is not between two records")
    replacement = compute_next_separator(separator, key_before, key_after)
    return replacement if replacement != separator else None


def compute_next_separator(separator: bytes, key_before: bytes, key_after: bytes) -> bytes:
    """Return the next step, of equal length, towards a separator derived from the two keys alone.

    LMDB keeps a deleted key in a branch page as a separator, and has no call that changes one. Any
    value in `key_before` < `separator` <= `key_after` routes searches correctly. Each step stays
    in that interval even if a reader, or a power loss, sees half of it. The third is a no-op.
    """
    if key_after.startswith(separator):
        return separator
    index = len(commonprefix([key_before, key_after]))  # noqa: RUF071
    head, tail = separator[: index + 1], separator[index + 1 :]
    if key_after.startswith(head):  # lowering any byte of the tail is safe
        return head.ljust(len(separator), b"\0")
    if len(key_before) == index:  # lowering any byte after that key is safe
        return key_before.ljust(len(separator), b"\0")
    if tail.strip(b"\xff"):  # raising any byte of the tail is safe
        return head.ljust(len(separator), b"\xff")
    candidates = (key[: index + 1] + tail for key in (key_before, key_after))  # one byte changes
    return next(
        (candidate for candidate in candidates if key_before < candidate <= key_after), separator
    )


def _locate_separator(tree: BTree, separator: bytes) -> int | None:
    for _, page in tree.iterate_pages(separator):
        if page.is_leaf:
            break
        for key, offset, _ in page.list_children()[1:]:
            if key == separator:
                return offset
    return None


def _zero_gaps(
    store: Store, _snapshot: Snapshot, tree: BTree, _bound: bytes, page: TreePage
) -> None:
    """No transaction uses these bytes, and the open snapshot keeps the page from being reused."""
    for gap in tree.iterate_gaps(page):
        if tree.file[gap.start : gap.stop] != (zeros := bytes(len(gap))):
            _write_at(store, gap.start, zeros)


def _truncate_file(store: Store) -> None:
    """A transaction that was aborted or killed may have written past the last page in use."""
    while True:
        with _lock_snapshot(store) as snapshot:
            used_bytes, file_bytes = snapshot.page_count * snapshot.page_bytes, len(snapshot.file)
            if file_bytes <= used_bytes:
                return
            remaining_bytes = max(used_bytes, file_bytes - _TRUNCATION_STEP_BYTES)
            os.ftruncate(store.environment.data_descriptor, remaining_bytes)


def _zero_free_pages(store: Store) -> None:
    """Writers move free pages from one list to another, so sweep until none is left."""
    is_pending = _find_nonzero_free_pages(store)
    while is_pending.any():
        commit_id: int | None = 0
        while commit_id is not None:
            with _lock_snapshot(store) as snapshot:
                commit_id = _zero_next_free_pages(store, snapshot, commit_id, is_pending)
        is_pending &= _read_free_mask(store, len(is_pending))


def _find_nonzero_free_pages(store: Store) -> NDArray[np.bool_]:
    """It needs no lock: a page that is all zero once can later hold only new data."""
    page_bytes = store.env.stat()["psize"]
    is_pending = _read_free_mask(store, store.env.info()["last_pgno"] + 1)
    for number in np.flatnonzero(is_pending).tolist():
        content = os.pread(store.environment.data_descriptor, page_bytes, number * page_bytes)
        is_pending[number] = content != bytes(len(content))
    return is_pending


def _read_free_mask(store: Store, page_count: int) -> NDArray[np.bool_]:
    with read_snapshot(store.environment) as snapshot:
        is_free = np.zeros(snapshot.page_count, bool)
        for _, numbers in snapshot.iterate_free_lists():
            is_free[np.asarray(numbers)] = True
    return is_free[:page_count]


def _zero_next_free_pages(
    store: Store, snapshot: Snapshot, first_commit_id: int, is_pending: NDArray[np.bool_]
) -> int | None:
    """Return the ID of the free list at which to continue; None after the last.

    A page that LMDB could not reuse yet was still in use after its gaps had been zeroed.
    """
    reusable_below = _find_oldest_reader(store, snapshot.commit_id)

    def iterate_steps() -> Iterator[int | None]:
        for commit_id, pages in snapshot.iterate_free_lists(first_commit_id):
            numbers = np.asarray(pages)
            numbers = np.sort(numbers[numbers < len(is_pending)])
            for number in numbers[is_pending[numbers]].tolist():
                if commit_id < reusable_below:
                    _write_at(store, number * snapshot.page_bytes, bytes(snapshot.page_bytes))
                is_pending[number] = False
                yield commit_id
            yield commit_id + 1
        yield None

    return list(limit_duration(iterate_steps()))[-1]


@contextmanager
def _lock_snapshot(store: Store) -> Iterator[Snapshot]:
    """Keep writers out while the last commit's file is changed in place, and then flush it."""
    with store.write_batch() as txn:
        yield Snapshot(store.environment, txn, txn.id() - 1)
    os.fsync(store.environment.data_descriptor)


def _write_at(store: Store, offset: int, content: bytes) -> None:
    if os.pwrite(store.environment.data_descriptor, content, offset) != len(content):
        raise OSError(errno.EIO, f"the catalogue cannot be overwritten at offset {offset}")


def _wait_for_readers(store: Store) -> None:
    """Return once every read transaction that is open now has ended."""
    commit_id = commit_marker(store, "freed")
    timeout = READER_TIMEOUT_SECONDS
    if not store.wait_until(lambda: _find_oldest_reader(store, commit_id) >= commit_id, timeout):
        raise InputError("a long command still reads the old records; repeat this when it is done")


def _find_oldest_reader(store: Store, last_commit_id: int) -> int:
    store.env.reader_check()
    snapshot_ids = (line.split()[-1] for line in store.env.readers().splitlines())
    return min([last_commit_id, *map(int, filter(str.isdigit, snapshot_ids))])

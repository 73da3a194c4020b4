"""Reads large parts of the catalogue as of one commit, without holding an old snapshot open.

Records are read in key order, in batches, each from the latest snapshot. Consecutive snapshots
overlap, so a page that both reach is the same in both. The pages that differ tell which of the
records already read have changed, and those changes are passed on with the next batch.
"""

import errno
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import lmdb

from dicomnode.storage.lmdb_pages import BTree, LeafNode, read_snapshot
from retrieval.index.batches import BATCH_SECONDS, iterate_key_range, limit_duration
from retrieval.index.environment import MIN_MAP_BYTES, EnvironmentHandle
from retrieval.index.records import LmdbDatabase

_PAST_ALL_KEYS = b"\xff" * 512


@dataclass(frozen=True, order=True)
class KeyRange:
    """The keys in [`start`, `stop`) of a named database; by default, all."""

    database_name: bytes
    database: LmdbDatabase = field(compare=False)
    start: bytes = b""
    stop: bytes = _PAST_ALL_KEYS


class RecordChange(NamedTuple):
    """A value is None if the record is absent, or has not been passed on before."""

    database_name: bytes
    key: bytes
    old_value: bytes | None
    new_value: bytes | None


type _Apply = Callable[[list[RecordChange]], None]


def replicate(environment: EnvironmentHandle, ranges: Iterable[KeyRange], apply: _Apply) -> None:
    """Pass `apply` batches of changes that together give the disjoint `ranges` as of one commit.

    `apply` may be slow: a thread keeps moving to the latest snapshot meanwhile.
    """
    with closing(_SnapshotFollower(environment, sorted(ranges))) as follower:
        while not follower.is_complete:
            apply(follower.read_batch())


def write_replica(environment: EnvironmentHandle, ranges: Iterable[KeyRange], path: Path) -> None:
    """Write `ranges`, as of one commit, to a new LMDB file.

    Each batch is synced, since one large flush would delay the node's commits on the same disk.
    """
    ranges = list(ranges)
    try:
        with open_standalone(path, write=True) as replica:
            names = {key_range.database_name for key_range in ranges}
            databases = {name: replica.open_db(name) for name in sorted(names)}

            def apply(changes: list[RecordChange]) -> None:
                with replica.begin(write=True) as txn:
                    for database_name, key, _, value in changes:
                        database = databases[database_name]
                        if value is None:
                            txn.delete(key, db=database)
                        elif not txn.put(key, value, append=True, db=database):
                            txn.put(key, value, db=database)

            replicate(environment, ranges, apply)
    except (lmdb.Error, ValueError) as error:
        raise OSError(errno.EIO, f"the catalogue cannot be copied to {path}: {error}") from error


def open_standalone(path: Path, write: bool) -> lmdb.Environment:
    """Open an LMDB file that no other process has open."""
    return lmdb.Environment(
        str(path),
        subdir=False,
        lock=False,
        readonly=not write,
        map_size=MIN_MAP_BYTES,
        max_dbs=2,
        mode=0o600,
        lib_version=0,
    )


class _SnapshotFollower:
    def __init__(self, environment: EnvironmentHandle, ranges: list[KeyRange]) -> None:
        self._environment, self._ranges = environment, ranges
        self._range_starts = [(key_range.database_name, key_range.start) for key_range in ranges]
        self._position = b"", b""  # the database and key from which no record has been read
        self._changes: dict[tuple[bytes, bytes], RecordChange] = {}
        self._record_counts: Counter[bytes] = Counter()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._snapshot_stack = ExitStack()
        self._snapshot = self._snapshot_stack.enter_context(read_snapshot(environment))
        self.is_complete = False
        threading.Thread(target=self._follow_commits, name="replication", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._snapshot_stack.close()

    def read_batch(self) -> list[RecordChange]:
        with self._lock:
            self._advance()
            batch, self._changes = list(self._changes.values()), {}
            for change in batch:
                self._record_counts[change.database_name] += count_added_records(change)
            batch += limit_duration(self._iterate_unread())
        if self.is_complete:
            self.close()
        return batch

    def _iterate_unread(self) -> Iterator[RecordChange]:
        for key_range in self._ranges:
            name, start = max(self._position, (key_range.database_name, key_range.start))
            if name == key_range.database_name:
                txn = self._snapshot.txn
                for key, value in iterate_key_range(txn, start, key_range.stop, key_range.database):
                    self._position = name, key + b"\0"
                    self._record_counts[name] += 1
                    yield RecordChange(name, key, None, bytes(value))
        self._verify_record_counts()
        self.is_complete = True

    def _verify_record_counts(self) -> None:
        for key_range in self._ranges:
            if key_range == KeyRange(name := key_range.database_name, key_range.database):
                actual, expected = self._record_counts[name], self._snapshot.get_tree(name)
                if actual != expected.record_count:
                    raise lmdb.CorruptedError(f"{actual} of {expected.record_count} records read")

    def _follow_commits(self) -> None:
        with suppress(Exception):  # `read_batch` advances too, and raises what persists
            while not self._closed.wait(BATCH_SECONDS):
                with self._lock:
                    if not self._closed.is_set():
                        self._advance()

    def _advance(self) -> None:
        """Move to the last commit. On an error, nothing changes."""
        if self._environment.env.info()["last_txnid"] == self._snapshot.commit_id:
            return
        with ExitStack() as stack:
            snapshot = stack.enter_context(read_snapshot(self._environment))
            changes: list[RecordChange] = []
            for name in {key_range.database_name for key_range in self._ranges}:
                changes += self._diff(name, self._snapshot.get_tree(name), snapshot.get_tree(name))
            for change in changes:
                if earlier := self._changes.get(change[:2]):
                    change = change._replace(old_value=earlier.old_value)
                self._changes[change[:2]] = change
            self._snapshot_stack.close()
            self._snapshot, self._snapshot_stack = snapshot, stack.pop_all()

    def _diff(self, name: bytes, old_tree: BTree, new_tree: BTree) -> Iterator[RecordChange]:
        old_nodes, new_nodes = _list_unshared_nodes(old_tree, new_tree)
        for key in old_nodes.keys() | new_nodes.keys():
            old, new = old_nodes.get(key), new_nodes.get(key)
            is_unchanged = old and new and old[:4] == new[:4]
            if not is_unchanged and self._was_passed(name, key):
                old_value = old_tree.read_value(old) if old else None
                yield RecordChange(name, key, old_value, new_tree.read_value(new) if new else None)

    def _was_passed(self, name: bytes, key: bytes) -> bool:
        """Return whether `key` is in a range, and before the read position."""
        index = bisect_right(self._range_starts, (name, key)) - 1
        if index < 0 or (name, key) >= self._position:
            return False
        return self._ranges[index].database_name == name and key < self._ranges[index].stop


def count_added_records(change: RecordChange) -> int:
    """Return the change in the number of records: 1, 0 or -1."""
    return (change.new_value is not None) - (change.old_value is not None)


def _list_unshared_nodes(*trees: BTree) -> list[dict[bytes, LeafNode]]:
    """Return, for each of two trees, the records in the leaves that the other does not reach."""
    levels: list[set[int]] = [set(), set()]
    for height in range(max(tree.depth for tree in trees), 0, -1):
        for tree, numbers in zip(trees, levels, strict=True):
            if tree.depth == height:
                numbers.add(tree.root)
        levels = [levels[0] - levels[1], levels[1] - levels[0]]
        if height > 1:
            levels = [
                {child for n in numbers for *_, child in tree.read_page(n, height).list_children()}
                for tree, numbers in zip(trees, levels, strict=True)
            ]
    return [
        {node.key: node for number in numbers for node in tree.read_page(number, 1).list_nodes()}
        for tree, numbers in zip(trees, levels, strict=True)
    ]

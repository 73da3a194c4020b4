"""An X-tree on LMDB: exact nearest neighbours under `SumOfL2` and `Canberra`."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lmdb
import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrieval.contract import DescriptorSpace, Method
from retrieval.errors import InputError
from retrieval.index import pages
from retrieval.index.base import DescriptorIndex, IdArray, Neighbours, to_checked_array
from retrieval.index.batches import BeginTransaction, limit_duration, map_in_batches
from retrieval.index.bulk_loading import BulkLoader
from retrieval.index.editing import TreeEditor
from retrieval.index.environment import open_environment
from retrieval.index.id_filter import IdFilter
from retrieval.index.keys import PROJECTION_BY_METRIC, KeyProjection
from retrieval.index.linear_scan import LinearScan
from retrieval.index.pages import PageAddresses, PageLayout, StoredTree, TreeHead
from retrieval.index.records import (
    IndexRecords,
    LmdbDatabase,
    LmdbTransaction,
    RecordKind,
    pack_number,
    unpack_number,
)
from retrieval.index.verification import is_in_leaf, iterate_page_defects, verify_links
from retrieval.metrics import Descriptor, Descriptors
from retrieval.paths import is_file

if TYPE_CHECKING:
    from retrieval.index.search import TreeSearcher

FIT_SAMPLE_SIZE = 16_384
"""Keys are fitted on at most this many vectors."""

MAX_DOUBLING_RELOAD_COUNT = 2**18
"""A tree is reloaded at each doubling, so that its keys suit later patients too, up to this size.

Beyond it, a reload would block other writers for more than a few seconds.
"""

RELOAD_FRACTION = 1 / 32
"""A batch above this fraction of a tree is added several times faster by a new bulk load."""


class XTree(DescriptorIndex):
    """Use `build` or `open` for a tree in its own directory, or else `open_index`."""

    def __init__(
        self,
        env: lmdb.Environment,
        db: LmdbDatabase,
        name: str,
        space: DescriptorSpace,
        page_bytes: int | None = None,
    ) -> None:
        super().__init__(env, db, name, space)
        self._dimensions = space.metric.dimensions
        self._projection_class: type[KeyProjection] = PROJECTION_BY_METRIC[type(space.metric)]
        self._page_bytes = page_bytes or pages.choose_page_bytes(self._dimensions)
        # Both are replaced whole, and compared with the transaction's head before each use.
        self._fit: tuple[int, PageLayout, KeyProjection] | None = None  # by `keys_stamp`
        self._addresses: PageAddresses | None = None

    @staticmethod
    def build(
        directory: Path | str,
        vectors: Descriptors,
        method: Method | DescriptorSpace,
        ids: ArrayLike | None = None,
    ) -> DescriptorIndex:
        """Bulk-load a new tree in `directory`. `ids` default to row numbers.

        A set method gets a linear scan. Raises `InputError` if a tree exists there.
        """
        with ExitStack() as on_error:
            index = on_error.enter_context(_open_in_directory(directory, method))
            entries = index._validate_entries(range(len(vectors)) if ids is None else ids, vectors)
            with index._open_records(None, write=True, any_version=True) as records:
                if records.get(RecordKind.IDENTITY) is not None:
                    raise InputError(f"a tree exists in {directory}; open it, or build elsewhere")
                index._add_new(records, *entries)
            on_error.pop_all()
        return index

    @staticmethod
    def open(directory: Path | str, method: Method | DescriptorSpace) -> DescriptorIndex:
        """Open the tree in `directory`. Raises `InputError` unless `method` built it."""
        if is_file(Path(directory) / "data.mdb"):
            with ExitStack() as on_error:
                index = on_error.enter_context(_open_in_directory(directory, method))
                with index._open_records(None) as records:
                    if records.get(RecordKind.IDENTITY) is not None:
                        on_error.pop_all()
                        return index
        raise InputError(f"there is no tree in {directory}")

    def refit(self, begin_write: BeginTransaction | None = None) -> None:
        begin_write = begin_write or partial(self._begin, write=True)
        if not self._is_fit_sample_present():
            self._replace_fit(begin_write)
        while self._is_refitting():
            with begin_write() as txn, self._open_records(txn) as records:
                self._recompute_next_keys(records)

    def _is_fit_sample_present(self) -> bool:
        """False also for a tree of an earlier release, which did not record its sample."""
        with self._open_records(None) as records:
            if (sample := records.get(RecordKind.SAMPLE)) is None:
                return records.get(RecordKind.KEYS) is None
            ids = np.frombuffer(sample, np.int64).tolist()
        return all(map_in_batches(self._begin, ids, lambda txn, id: self.contains(id, txn)))

    def _is_refitting(self) -> bool:
        with self._open_records(None) as records:
            return records.get(RecordKind.REFIT) is not None

    def _replace_fit(self, begin_write: BeginTransaction) -> None:
        """Store keys fitted to the present entries. The leaves keep their old keys for now."""

        def read_entry(txn: LmdbTransaction, id: int) -> tuple[int, Descriptor] | None:
            return (id, self.get(id, txn)) if self.contains(id, txn) else None

        ids = list(self.map_ids(self._begin, lambda _, id: id))
        sampled_ids = ids[:: ceil(len(ids) / FIT_SAMPLE_SIZE) or 1]
        sample = dict(filter(None, map_in_batches(self._begin, sampled_ids, read_entry)))
        vectors = np.array([*sample.values()] or np.zeros((1, self._dimensions)), np.float32)
        projection = self._projection_class.fit(self.space.metric, vectors)
        with begin_write() as txn, self._open_records(txn) as records:
            if not self.count(txn):
                for kind in set(RecordKind) - {RecordKind.IDENTITY, RecordKind.COUNT}:
                    records.drop(kind)
                return
            head = TreeHead.read(records)._replace(keys_stamp=pages.generate_stamp())
            self._write_fit(records, projection, np.array([*sample]))
            records.put(RecordKind.REFIT, 0, pack_number(0))
            head._replace(fitted_entry_count=len(ids)).write(records)

    def _recompute_next_keys(self, records: IndexRecords) -> None:
        if (next_number := records.get_number(RecordKind.REFIT)) is None:  # a reload has ended it
            return
        editor = TreeEditor(tree := self._read_tree(records))
        for number in limit_duration(range(next_number, tree.head.node_count)):
            editor.recompute_keys(number)
            next_number = number + 1
        editor.save()
        if next_number < tree.head.node_count:
            records.put(RecordKind.REFIT, 0, pack_number(next_number))
        else:
            records.delete(RecordKind.REFIT, 0)

    def _validate_query(self, descriptor: ArrayLike) -> NDArray[Any]:
        return to_checked_array(descriptor, self._dimensions, (1,), self._projection_class.signed)

    def _validate_descriptors(self, descriptors: Descriptors) -> Descriptors:
        array = to_checked_array(descriptors, self._dimensions, (2,), self._projection_class.signed)
        return array.astype(np.float32, copy=False)

    def _find_nearest(
        self, records: IndexRecords, query: NDArray[Any], k: int, allowed: IdFilter | None
    ) -> Neighbours:
        tree, cached = self._read_tree(records), self._addresses
        resolved = pages.resolve_page_addresses(tree, cached)
        # A write transaction's id is ahead of the last commit. Its new pages are not yet mapped.
        if resolved is not cached and records.txn.id() <= self._env.info()["last_txnid"]:
            self._addresses = resolved
        prune = records.get(RecordKind.REFIT) is None
        return self._searcher.search(resolved, tree.projection, query, k, allowed, prune)

    @cached_property
    def _searcher(self) -> TreeSearcher:
        from retrieval.index.search import TreeSearcher  # a process that only writes needs no numba

        return TreeSearcher()

    def _add(self, records: IndexRecords, ids: IdArray, descriptors: Descriptors) -> None:
        vectors = np.asarray(descriptors)
        if not (count := records.entry_count):
            self._bulk_load(records, ids, vectors)
            return
        tree = self._read_tree(records)
        fitted_count = tree.head.fitted_entry_count
        has_doubled = 2 * fitted_count <= count + len(ids) <= MAX_DOUBLING_RELOAD_COUNT
        if has_doubled or len(ids) > max(RELOAD_FRACTION * count, 1):
            nodes = (tree.layout.view_columns(page) for _, page in records.items(RecordKind.PAGE))
            leaves = [columns for columns in nodes if "vector" in columns]
            ids = np.concatenate([*(leaf["ref"] for leaf in leaves), ids])
            vectors = np.concatenate([*(leaf["vector"] for leaf in leaves), vectors])
            self._bulk_load(records, ids, vectors)
            return
        entries = np.empty(len(ids), tree.layout.leaf)
        entries["ref"], entries["vector"] = ids, vectors
        entries["key"] = tree.projection.compute_keys(vectors)
        editor = TreeEditor(tree)
        editor.insert(entries)
        editor.save()

    def _bulk_load(self, records: IndexRecords, ids: IdArray, vectors: NDArray[np.float32]) -> None:
        """Replace the tree by one of these entries, with keys fitted to them."""
        sample_rows = slice(None, None, ceil(len(ids) / FIT_SAMPLE_SIZE))
        projection = self._projection_class.fit(self.space.metric, vectors[sample_rows])
        records.drop(RecordKind.PAGE)
        records.delete(RecordKind.REFIT, 0)
        self._write_fit(records, projection, ids[sample_rows])
        stamp, layout = pages.generate_stamp(), self._build_layout(projection, self._page_bytes)
        head = TreeHead(0, stamp, 0, stamp, len(ids), self._page_bytes)
        BulkLoader(StoredTree(records, head, layout, projection), ids, vectors).load()

    def _remove(self, records: IndexRecords, id: int) -> None:
        editor = TreeEditor(self._read_tree(records))
        editor.delete(id)
        editor.save()

    def _read_descriptor(self, records: IndexRecords, id: int) -> Descriptor:
        number = unpack_number(records.require(RecordKind.ENTRY, id))
        page = records.require(RecordKind.PAGE, number)
        leaf = self._read_tree(records).layout.view_columns(page)
        return np.asarray(leaf["vector"][leaf["ref"] == id].reshape(self._dimensions))

    def _map_record_defects(self, begin: BeginTransaction) -> Iterator[list[str]]:
        def list_page_defects(records: IndexRecords, number: int, _: memoryview) -> list[str]:
            return list(iterate_page_defects(self._read_tree(records), number))

        def list_entry_defects(records: IndexRecords, id: int, leaf: memoryview) -> list[str]:
            is_valid = is_in_leaf(records, id, number := unpack_number(leaf))
            return [] if is_valid else [f"entry {id} is listed under page {number}, which lacks it"]

        self._fit = None  # so that the stored keys are the ones verified
        yield from self._map_records(begin, RecordKind.PAGE, list_page_defects)
        yield from self._map_records(begin, RecordKind.ENTRY, list_entry_defects)

    def _verify_structure(self, records: IndexRecords) -> tuple[list[str], int]:
        if not self.count(records.txn) and records.get(RecordKind.HEAD) is None:
            return [], 0
        return verify_links(self._read_tree(records))

    def _read_tree(self, records: IndexRecords) -> StoredTree:
        head, fit = TreeHead.read(records), self._fit
        if fit is None or fit[0] != head.keys_stamp:
            numbers = np.frombuffer(records.require(RecordKind.KEYS), np.float64).copy()
            projection = self._projection_class.decode(self.space.metric, numbers)
            layout = self._build_layout(projection, head.page_bytes)
            fit = self._fit = head.keys_stamp, layout, projection
        return StoredTree(records, head, *fit[1:])

    def _build_layout(self, projection: KeyProjection, page_bytes: int) -> PageLayout:
        key_format = projection.axis_count, projection.dtype
        return PageLayout(self._dimensions, *key_format, page_bytes, self._min_value_bytes)

    def _write_fit(self, records: IndexRecords, projection: KeyProjection, sample: IdArray) -> None:
        encoded = projection.encode().tobytes().ljust(self._min_value_bytes, b"\0")
        records.put(RecordKind.KEYS, 0, encoded)
        records.put(RecordKind.SAMPLE, 0, sample.astype(np.int64).tobytes())

    @property
    def _min_value_bytes(self) -> int:
        return self._env.stat()["psize"] // 2


def get_index_class(space: DescriptorSpace) -> type[DescriptorIndex]:
    return XTree if type(space.metric) in PROJECTION_BY_METRIC else LinearScan


def _open_in_directory(directory: Path | str, method: Method | DescriptorSpace) -> DescriptorIndex:
    space = method if isinstance(method, DescriptorSpace) else method.space
    handle = open_environment(directory)
    index = get_index_class(space)(handle.env, None, "tree", space)
    index._environment_handle = handle
    return index

"""Finds the vectors of given ids in LMDB's memory map, without a database read for each.

numba's cache tracks only this file: touch it after changing `simd` or the constants of `pages`.
"""

import threading

import numpy as np
from numba import njit

from retrieval.index import simd
from retrieval.index.base import IdArray
from retrieval.index.heap import njit_helper
from retrieval.index.pages import (
    ADDRESS,
    COUNT,
    HEADER_BYTES,
    LANES,
    LEVEL,
    STAMP,
    PageAddresses,
)

MAX_LOAD_FACTOR = 0.7
ID_ADDRESS, VECTOR_ADDRESS = range(2)
FREE = -1
SLOT_MASK = 2**32 - 1  # of a position, whose upper half is the node


class EntryLocator:
    """A hash table from id to leaf and slot, which follows whichever snapshot it is asked about.

    It keeps a copy of each leaf's ids, and reads again only leaves whose stamp differs. The table
    holds positions in that copy. So a stale position matches no id, and needs no deletion.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pages: PageAddresses | None = None
        self._stamps = np.empty(0, np.int64)  # by node
        self._ids = np.empty((0, 0), np.int64)  # by node and slot
        self._table = np.empty(0, np.int64)
        self._used_count = 0

    def locate(self, pages: PageAddresses, ids: IdArray) -> IdArray:
        """Return the addresses of the id and the vector of each of `ids` in the tree, once."""
        layout, ordered = pages.layout, np.sort(ids)
        with self._lock:
            if pages is not self._pages:
                self._synchronise(pages)
            sizes = 8 + layout.leaf["key"].itemsize, 4 * layout.dimensions
            rows: IdArray = _look_up(self._table, self._ids, pages.table, *sizes, ordered)
            return rows

    def _synchronise(self, pages: PageAddresses) -> None:
        self._pages, nodes = None, pages.table
        shape = len(nodes), pages.layout.get_capacity(0)
        if fits := shape[0] <= len(self._ids) and shape[1] == self._ids.shape[1]:
            stale = np.flatnonzero(self._stamps[: len(nodes)] != nodes[:, STAMP])
            max_used_count = self._used_count + nodes[stale, COUNT].sum()
            fits = max_used_count <= MAX_LOAD_FACTOR * len(self._table)
        if not fits:
            self._stamps, self._used_count = np.full(len(nodes) * 9 // 8 + 1, FREE), 0
            self._ids = np.full((len(self._stamps), shape[1]), FREE)
            self._table = np.full(2 << pages.entry_count.bit_length(), FREE)
            stale = np.arange(len(nodes))
        self._stamps[len(nodes) :] = self._ids[len(nodes) :] = FREE  # of another snapshot
        self._used_count += _enter_leaves(self._table, self._ids, nodes, stale)
        self._stamps[stale], self._pages = nodes[stale, STAMP], pages


@njit_helper
def _find_bucket(table: IdArray, leaf_ids: IdArray, id: int) -> int:
    """Return the index in `table` that holds the position of `id`, or else a free one."""
    bucket = (((id ^ id >> 32) * 0x2545F4914F6CDD1D) >> 32) & (len(table) - 1)
    while table[bucket] != FREE and leaf_ids[table[bucket] >> 32, table[bucket] & SLOT_MASK] != id:
        bucket = (bucket + 1) & (len(table) - 1)
    return bucket


@njit(cache=True, nogil=True)
def _enter_leaves(table: IdArray, leaf_ids: IdArray, pages: IdArray, nodes: IdArray) -> int:
    """Copy the ids of `nodes`, enter them in `table`, and return how many buckets that filled."""
    filled_count = 0
    for node in nodes:
        count = 0 if pages[node, LEVEL] else pages[node, COUNT]
        address = pages[node, ADDRESS] + HEADER_BYTES
        for slot in range(leaf_ids.shape[1]):
            leaf_ids[node, slot] = (
                simd.read_element(address, slot, np.int64) if slot < count else FREE
            )
    for node in nodes:  # only now is no id in the copy twice
        for slot in range(0 if pages[node, LEVEL] else pages[node, COUNT]):
            bucket = _find_bucket(table, leaf_ids, leaf_ids[node, slot])
            filled_count += table[bucket] == FREE
            table[bucket] = node << 32 | slot
    return filled_count


@njit(cache=True, nogil=True)
def _look_up(
    table: IdArray,
    leaf_ids: IdArray,
    pages: IdArray,
    id_and_key_bytes: int,
    vector_bytes: int,
    sorted_ids: IdArray,
) -> IdArray:
    rows, row_count, previous = np.empty((len(sorted_ids), 2), np.int64), 0, FREE
    for id in sorted_ids:
        position = table[_find_bucket(table, leaf_ids, id)]
        if id != previous and position != FREE:
            node, slot = position >> 32, position & SLOT_MASK
            width = (pages[node, COUNT] + LANES - 1) & -LANES
            refs = pages[node, ADDRESS] + HEADER_BYTES
            rows[row_count, ID_ADDRESS] = refs + 8 * slot
            rows[row_count, VECTOR_ADDRESS] = refs + width * id_and_key_bytes + slot * vector_bytes
            row_count += 1
        previous = id
    return rows[:row_count]

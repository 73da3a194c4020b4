"""A tree's nodes: in memory, as stored pages, and their addresses in LMDB's memory map.

A page is a header, then a column per field. Keys and boxes are stored axis by axis, padded to a
multiple of `LANES` entries, so that the search compares that many entries with one instruction.

    leaf        header | ids      | keys | vectors
    directory   header | children | low  | high    | stamps | split histories
"""

import secrets
import struct
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple, Self

import lmdb
import numpy as np
from numpy.typing import NDArray

from retrieval.index.keys import KeyProjection
from retrieval.index.records import IndexRecords, RecordKind

LANES = 32
# Level and count. LMDB starts a large value 16 bytes into a page, so columns start on cache lines.
HEADER = struct.Struct("=qq32x")
HEADER_BYTES = HEADER.size  # for compiled code, which reads no attribute of a Struct
HEAD = struct.Struct("=6q")

MIN_CAPACITY = 6

type NodeEntries = NDArray[np.void]
type Corners = NDArray[np.float32]


def choose_page_bytes(dimensions: int) -> int:
    return (2 if dimensions <= 8 else 16 if dimensions <= 32 else 160) << 10


def generate_stamp() -> int:
    """Return a number for one write. It is random, as a counter would repeat after an abort."""
    return secrets.randbits(63)


class TreeHead(NamedTuple):
    """A tree's root and layout parameters."""

    root: int
    stamp: int  # of the last write
    node_count: int  # node numbers allocated
    keys_stamp: int  # of the write that fitted the keys
    fitted_entry_count: int  # how many entries there were then
    page_bytes: int

    @classmethod
    def read(cls, records: IndexRecords) -> Self:
        data = records.require(RecordKind.HEAD)
        if len(data) != HEAD.size:
            raise lmdb.CorruptedError("the head of the index is damaged")
        return cls._make(HEAD.unpack(data))

    def write(self, records: IndexRecords) -> None:
        records.put(RecordKind.HEAD, 0, HEAD.pack(*self))


@dataclass(eq=False)
class TreeNode:
    """A leaf (level 0) or a directory. An entry's `ref` is an id or a child's number."""

    number: int
    level: int
    entries: NodeEntries


def get_corners(entries: NodeEntries) -> tuple[Corners, Corners]:
    """Return the low and high corners of `entries`, each (n, axes). A key is a point."""
    if "key" in (entries.dtype.names or ()):
        keys = entries["key"].astype(np.float32)
        return keys, keys
    return entries["low"].astype(np.float32), entries["high"].astype(np.float32)


@dataclass(frozen=True)
class PageLayout:
    """The sizes of one tree's pages, and their encoding."""

    dimensions: int
    axis_count: int
    key_type: type[np.generic]
    page_bytes: int
    min_value_bytes: int  # of a value that LMDB gives pages of its own, and so never moves

    @cached_property
    def leaf(self) -> np.dtype[np.void]:
        key = ("key", self.key_type, (self.axis_count,))
        return np.dtype([("ref", "i8"), key, ("vector", "f4", (self.dimensions,))], align=True)

    @cached_property
    def directory(self) -> np.dtype[np.void]:
        """`stamp` is that of the child's last write; `history` has a bit per axis it was cut on."""
        box = [(name, self.key_type, (self.axis_count,)) for name in ("low", "high")]
        history = ("history", "u1", (ceil(self.axis_count / 8),))
        return np.dtype([("ref", "i8"), *box, ("stamp", "i8"), history], align=True)

    def get_dtype(self, level: int) -> np.dtype[np.void]:
        return self.directory if level else self.leaf

    def get_capacity(self, level: int) -> int:
        """Return how many entries fit one page. A directory with more is a supernode."""
        fitting = (self.page_bytes - HEADER.size) // self.get_dtype(level).itemsize
        return max(fitting - fitting % LANES if fitting > LANES else fitting, MIN_CAPACITY)

    def build_parent_entry(self, node: TreeNode) -> NodeEntries:
        """Return a directory entry, shape (1,), whose box just covers the node."""
        entry = np.zeros(1, self.directory)
        low, high = get_corners(node.entries)
        entry["ref"], entry["low"], entry["high"] = node.number, low.min(axis=0), high.max(axis=0)
        return entry

    def encode(self, node: TreeNode) -> bytes:
        size = self._compute_page_bytes(node.level, len(node.entries))
        page = bytearray(max(size, self.min_value_bytes))
        HEADER.pack_into(page, 0, node.level, len(node.entries))
        for name, column in self.view_columns(memoryview(page)).items():
            column[...] = node.entries[name]
        return bytes(page)

    def read_node(self, records: IndexRecords, number: int) -> TreeNode:
        page = records.require(RecordKind.PAGE, number)
        level, count = self.parse_header(page)
        entries = np.empty(count, self.get_dtype(level))
        for name, column in self.view_columns(page).items():
            entries[name] = column
        return TreeNode(number, level, entries)

    def parse_header(self, page: memoryview) -> tuple[int, int]:
        """Return the level and entry count of `page`. Raises if it is too short for them."""
        level, count = HEADER.unpack_from(page) if len(page) >= HEADER.size else (-1, -1)
        if level < 0 or count < 0 or len(page) < self._compute_page_bytes(level, count):
            raise lmdb.CorruptedError("a page of the index is damaged")
        return level, count

    def view_columns(self, page: memoryview) -> dict[str, NDArray[Any]]:
        """Return a view of each field of a page, with one row per entry."""
        level, count = self.parse_header(page)
        width, offset, views = _pad_to_lanes(count), HEADER.size, {}
        for name, (field, *_) in (self.get_dtype(level).fields or {}).items():
            if name in ("key", "low", "high"):
                shape = self.axis_count, width
                views[name] = np.ndarray(shape, field.base, page, offset).T[:count]
            else:
                views[name] = np.ndarray((count, *field.shape), field.base, page, offset)
            offset += width * field.itemsize
        return views

    def _compute_page_bytes(self, level: int, count: int) -> int:
        return HEADER.size + _pad_to_lanes(count) * self.get_dtype(level).itemsize


def _pad_to_lanes(count: int) -> int:
    return ceil(count / LANES) * LANES


class StoredTree(NamedTuple):
    """A tree as one transaction sees it."""

    records: IndexRecords
    head: TreeHead
    layout: PageLayout
    projection: KeyProjection


ADDRESS, LEVEL, COUNT, STAMP = range(4)
"""The columns of `PageAddresses.table`."""
_UNLINKED_ROW = 0, 0, 0, -1


@dataclass(frozen=True, eq=False)
class PageAddresses:
    """The memory address of each node of the tree under `head`. Immutable, so thread-safe.

    LMDB never moves a committed value that has pages of its own, so a node's number and stamp
    determine its address in every transaction that sees that version of the node. After a write,
    only pages with new stamps are looked up again.
    """

    head: TreeHead
    layout: PageLayout
    anchor: int  # the address of the fitted keys, which moves only if they or the whole map do
    table: NDArray[np.int64]  # a row per node number

    @cached_property
    def max_count(self) -> int:
        """The number of entries in the largest node."""
        return int(self.table[:, COUNT].max())

    @cached_property
    def entry_count(self) -> int:
        return int(self.table[:, COUNT].sum(where=self.table[:, LEVEL] == 0))


def resolve_page_addresses(tree: StoredTree, cached: PageAddresses | None) -> PageAddresses:
    """Return the addresses of `tree`, reusing those in `cached` that are still valid."""
    records, head, layout, _ = tree
    anchor = _get_address(records.require(RecordKind.KEYS))
    if cached and (cached.anchor, cached.head.keys_stamp) != (anchor, head.keys_stamp):
        cached = None
    if cached and cached.head == head:
        return cached
    table = np.tile(_UNLINKED_ROW, (head.node_count, 1))
    if cached:
        common = slice(min(head.node_count, cached.head.node_count))
        table[common] = cached.table[common]
    links = [np.array([head.root])]
    # A recursive closure would be a reference cycle, and hold a reader slot until it is collected.
    pending: list[tuple[int, int, int | None]] = [(head.root, head.stamp, None)]
    while pending:
        number, stamp, expected_level = pending.pop()
        page = records.require(RecordKind.PAGE, number)
        level, count = layout.parse_header(page)
        if expected_level not in (None, level):
            raise lmdb.CorruptedError(f"page {number} of the index is on the wrong level")
        table[number] = _get_address(page), level, count, stamp
        if not level:
            continue
        columns = layout.view_columns(page)
        children, child_stamps = columns["ref"], columns["stamp"]
        if not ((children >= 0) & (children < head.node_count)).all():
            raise lmdb.CorruptedError(f"page {number} of the index is damaged")
        links.append(children)
        stale = (table[children, STAMP] != child_stamps) | (level > 1)
        for child, child_stamp in np.column_stack([children, child_stamps])[stale].tolist():
            pending.append((child, child_stamp, level - 1))

    link_counts = np.bincount(np.concatenate(links), minlength=head.node_count)
    if link_counts.max() > 1:  # the search's queue has one slot per node
        raise lmdb.CorruptedError("a page of the index is linked twice")
    table[link_counts == 0] = _UNLINKED_ROW
    if table[table[:, LEVEL] == 0, COUNT].max(initial=0) > layout.get_capacity(0):
        raise lmdb.CorruptedError("a leaf of the index is overfull")
    return PageAddresses(head, layout, anchor, table)


def _get_address(page: memoryview) -> int:
    if not isinstance(page, memoryview):  # a copy, which would be freed before the search
        raise TypeError("an index needs a transaction begun with buffers=True")
    return int(np.frombuffer(page, np.uint8).ctypes.data)

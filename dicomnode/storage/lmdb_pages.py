"""Reads the pages of the catalogue's file, for what LMDB's API does not expose.

The layout is that of LMDB 0.9 (data format 1, 64 bits), which `open_environment` pins. A committed
page never changes and is not reused while a transaction that can reach it is open.
"""

import mmap
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import lmdb

from dicomnode.storage.tables import Txn
from retrieval.index.environment import EnvironmentHandle

PAGE_HEADER_BYTES = 16
META_PAGE_COUNT = 2

_PAGE_HEADER = struct.Struct("=Q2xHHH")  # MDB_page: number, flags, start and end of the gap
_OVERFLOW_HEADER = struct.Struct("=Q2xHI")  # number, flags, page count
_NODE_HEADER = struct.Struct("=IHH")  # MDB_node: value size or child page, flags, key size
_TREE_HEADER = struct.Struct("=6xHQQQQQ")  # MDB_db: depth, three page counts, entries, root
_META = struct.Struct("=16xII16x48s48sQQ")  # magic, version, two MDB_db, last page, commit
_WORD = struct.Struct("=Q")
_MAGIC_AND_VERSION = 0xBEEFC0DE, 1
_P_BRANCH, _P_LEAF, _P_OVERFLOW = 1, 2, 4
_F_BIGDATA = 1


class LeafNode(NamedTuple):
    """A record in a leaf page."""

    key: bytes
    size: int  # of the value
    is_overflow: bool
    payload: bytes  # the value, or the number of its first overflow page
    payload_offset: int  # in the file


class TreePage:
    """A branch or leaf page."""

    def __init__(self, file: mmap.mmap, offset: int, page_bytes: int, is_leaf: bool) -> None:
        self.offset, self.is_leaf = offset, is_leaf
        self._content = file[offset : offset + page_bytes]
        number, flags, gap_start, gap_end = _PAGE_HEADER.unpack_from(self._content)
        is_expected = (number * page_bytes, flags) == (offset, _P_LEAF if is_leaf else _P_BRANCH)
        if not (is_expected and PAGE_HEADER_BYTES < gap_start <= gap_end <= page_bytes):
            raise lmdb.CorruptedError(f"page {offset // page_bytes} has an invalid header")
        self.gap = range(offset + gap_start, offset + gap_end)
        self._node_offsets = memoryview(self._content)[PAGE_HEADER_BYTES:gap_start].cast("H")
        if min(self._node_offsets) < gap_end:
            raise lmdb.CorruptedError(f"page {number} has a node in its free space")

    def list_nodes(self) -> list[LeafNode]:
        nodes, content = [], self._content
        for start in self._node_offsets:
            size, flags, key_size = _NODE_HEADER.unpack_from(content, start)
            key_end = start + _NODE_HEADER.size + key_size
            is_overflow = bool(flags & _F_BIGDATA)
            payload = content[key_end : key_end + (_WORD.size if is_overflow else size)]
            key = content[start + _NODE_HEADER.size : key_end]
            nodes.append(LeafNode(key, size, is_overflow, payload, self.offset + key_end))
        return nodes

    def list_children(self) -> list[tuple[bytes, int, int]]:
        """Return each child's separator key, that key's file offset, and its page number."""
        children = []
        for start in self._node_offsets:
            low_bits, high_bits, key_size = _NODE_HEADER.unpack_from(self._content, start)
            start += _NODE_HEADER.size
            key = self._content[start : start + key_size]
            children.append((key, self.offset + start, high_bits << 32 | low_bits))
        return children


@dataclass(frozen=True)
class BTree:
    """One B+tree of a snapshot. An empty one has depth 0."""

    file: mmap.mmap
    page_bytes: int
    depth: int
    root: int
    page_count: int
    record_count: int
    is_free_tree: bool  # whose keys are native integers

    def read_page(self, number: int, height: int) -> TreePage:
        """Leaves have `height` 1."""
        return TreePage(self.file, number * self.page_bytes, self.page_bytes, height == 1)

    def iterate_pages(self, start: bytes = b"") -> Iterator[tuple[bytes, TreePage]]:
        """Yield the pages that can hold keys from `start` on, parents first, in key order.

        Each comes with its lower bound, which is a separator key of an ancestor, or empty.
        """

        def visit(number: int, height: int, lower_bound: bytes) -> Iterator[tuple[bytes, TreePage]]:
            yield lower_bound, (page := self.read_page(number, height))
            if not page.is_leaf:
                children = page.list_children()
                bounds = [lower_bound, *(self.to_sort_key(key) for key, *_ in children[1:])]
                for index in range(max(bisect_right(bounds, start) - 1, 0), len(children)):
                    yield from visit(children[index][2], height - 1, bounds[index])

        return visit(self.root, self.depth, b"") if self.depth else iter(())

    def iterate_nodes(self, start: bytes = b"") -> Iterator[LeafNode]:
        leaves = (page for _, page in self.iterate_pages(start) if page.is_leaf)
        nodes = (node for leaf in leaves for node in leaf.list_nodes())
        return (node for node in nodes if self.to_sort_key(node.key) >= start)

    def to_sort_key(self, key: bytes) -> bytes:
        return _WORD.unpack(key)[0].to_bytes(8, "big") if self.is_free_tree else key

    def locate_value(self, node: LeafNode) -> range:
        """Return the file offsets that are allocated to a value, which may end earlier."""
        if not node.is_overflow:
            return range(node.payload_offset, node.payload_offset + node.size)
        (first_page,) = _WORD.unpack(node.payload)
        offset = first_page * self.page_bytes
        number, flags, page_count = _OVERFLOW_HEADER.unpack_from(self.file, offset)
        extent = range(offset + PAGE_HEADER_BYTES, offset + page_count * self.page_bytes)
        is_expected = (number, flags) == (first_page, _P_OVERFLOW)
        if not (is_expected and node.size <= len(extent) and extent.stop <= len(self.file)):
            raise lmdb.CorruptedError(f"overflow page {first_page} has an invalid header")
        return extent

    def iterate_gaps(self, page: TreePage) -> Iterator[range]:
        """Yield the file offsets in a page, and in its overflow pages, that hold no data."""
        yield page.gap
        for node in page.list_nodes() if page.is_leaf else ():
            if self.is_free_tree:  # a free list may be shorter than its record
                extent = self.locate_value(node)
                yield extent[(1 + _WORD.unpack_from(self.file, extent.start)[0]) * _WORD.size :]
            elif node.is_overflow:
                yield self.locate_value(node)[node.size :]

    def read_value(self, node: LeafNode) -> bytes:
        start = self.locate_value(node).start
        return self.file[start : start + node.size]


class Snapshot:
    """The trees of one commit. It is valid while `txn` is open, and shows none of its writes."""

    def __init__(self, environment: EnvironmentHandle, txn: Txn, commit_id: int) -> None:
        self.txn, self.page_bytes = txn, environment.env.stat()["psize"]
        self.file = mmap.mmap(environment.data_descriptor, 0, prot=mmap.PROT_READ, trackfd=False)
        meta_offset = commit_id % META_PAGE_COUNT * self.page_bytes
        self._meta = _META.unpack_from(self.file, meta_offset)
        self.commit_id, self.page_count = commit_id, self._meta[4] + 1

    @property
    def free_tree(self) -> BTree:
        """Lists, by commit ID, the pages that the commit freed."""
        return self._parse_tree(self._meta[2], is_free_tree=True)

    @property
    def main_tree(self) -> BTree:
        """Lists the named databases."""
        return self._parse_tree(self._meta[3])

    def get_tree(self, database_name: bytes) -> BTree:
        headers = {node.key: node.payload for node in self.main_tree.iterate_nodes()}
        return self._parse_tree(headers[database_name])

    def iterate_free_lists(self, first_commit_id: int = 0) -> Iterator[tuple[int, memoryview]]:
        """Yield a commit ID and the numbers of the pages that are unused from that commit on."""
        tree = self.free_tree
        for node in tree.iterate_nodes(first_commit_id.to_bytes(8, "big")):
            words = memoryview(tree.read_value(node)).cast("Q")
            yield _WORD.unpack(node.key)[0], words[1 : 1 + words[0]]

    def verify_page_count(self) -> None:
        """Raise CorruptedError unless the used and the free pages add up to the file."""
        named_trees = (self._parse_tree(node.payload) for node in self.main_tree.iterate_nodes())
        used = sum(tree.page_count for tree in (self.free_tree, self.main_tree, *named_trees))
        free = sum(len(pages) for _, pages in self.iterate_free_lists())
        if META_PAGE_COUNT + used + free != self.page_count:
            raise lmdb.CorruptedError(f"{used} used and {free} free of {self.page_count} pages")

    def _parse_tree(self, header: bytes, is_free_tree: bool = False) -> BTree:
        if (*self._meta[:2], self._meta[5]) != (*_MAGIC_AND_VERSION, self.commit_id):
            raise lmdb.CorruptedError(f"the meta page of commit {self.commit_id} is invalid")
        depth, *page_counts, record_count, root = _TREE_HEADER.unpack(header)
        sizes = sum(page_counts), record_count
        return BTree(self.file, self.page_bytes, depth, root, *sizes, is_free_tree)


@contextmanager
def read_snapshot(environment: EnvironmentHandle) -> Iterator[Snapshot]:
    """Open a read transaction on the last commit."""
    while True:
        with environment.env.begin(buffers=True) as txn:
            snapshot = Snapshot(environment, txn, txn.id())
            # The second commit after this one overwrites its meta page.
            if environment.env.info()["last_txnid"] == txn.id():
                yield snapshot
                return

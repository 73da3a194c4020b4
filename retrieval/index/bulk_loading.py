"""Bulk loading: recursively bisect the keys between clusters until each partition fills a leaf."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retrieval.index.base import IdArray
from retrieval.index.pages import NodeEntries, StoredTree, TreeNode
from retrieval.index.records import RecordKind, pack_number
from retrieval.index.splitting import SlotIndices, add_split_axis

FILL_FACTOR = 0.9  # leaves room for the next inserts
SPLIT_SAMPLE_SIZE = 512  # keys sampled to choose a split
CANDIDATE_AXIS_COUNT = 4
MIN_SPLIT_FRACTION = 1 / 8  # on either side, which bounds the recursion depth

type SplitHistory = NDArray[np.uint8]


class BulkLoader:
    """Writes a whole tree, each page once and under one stamp."""

    def __init__(self, tree: StoredTree, ids: IdArray, vectors: NDArray[np.float32]) -> None:
        self._records, self._head, self._layout, projection = tree
        self._ids, self._keys, self._vectors = ids, projection.compute_keys(vectors), vectors
        self._leaf_of_row = np.empty(len(ids), np.int64)
        self._leaf_size = int(FILL_FACTOR * tree.layout.get_capacity(0))
        self._fanout = int(FILL_FACTOR * tree.layout.get_capacity(1))
        self._node_count = 0

    def load(self) -> None:
        """Write the pages, of which the root is last, then the ENTRY records and the head."""
        leaf_count, height = ceil(len(self._ids) / self._leaf_size), 0
        while self._fanout**height < leaf_count:
            height += 1
        empty_history = np.zeros(self._layout.directory["history"].shape, np.uint8)
        self._write_subtree(np.arange(len(self._ids)), leaf_count, height, empty_history)
        order = np.argsort(self._ids)
        leaf_numbers = map(pack_number, self._leaf_of_row[order].tolist())
        self._records.put_many(RecordKind.ENTRY, self._ids[order].tolist(), leaf_numbers)
        head = self._head._replace(root=self._node_count - 1, node_count=self._node_count)
        head.write(self._records)

    def _write_subtree(
        self, rows: SlotIndices, leaf_count: int, level: int, history: SplitHistory
    ) -> NodeEntries:
        """Write `rows` as a node above `leaf_count` leaves, and return its entry for the parent."""
        if level:
            child_count = ceil(leaf_count / self._fanout ** (level - 1))
            partitions = self._partition(rows, leaf_count, child_count, history)
            children = [self._write_subtree(r, n, level - 1, h) for r, n, h in partitions]
            entries = np.concatenate(children)
        else:
            entries = np.empty(len(rows), self._layout.leaf)
            entries["ref"], entries["key"] = self._ids[rows], self._keys[rows]
            entries["vector"] = self._vectors[rows]
            self._leaf_of_row[rows] = self._node_count
        node = TreeNode(self._node_count, level, entries)
        self._node_count += 1
        self._records.put(RecordKind.PAGE, node.number, self._layout.encode(node))
        entry = self._layout.build_parent_entry(node)
        entry["stamp"], entry["history"] = self._head.stamp, history
        return entry

    def _partition(
        self, rows: SlotIndices, leaf_count: int, partition_count: int, history: SplitHistory
    ) -> Iterator[tuple[SlotIndices, int, SplitHistory]]:
        """Yield the rows, number of leaves and split history of each partition."""
        if partition_count == 1:
            yield rows, leaf_count, history
            return
        axis, fraction = _choose_split(self._keys[rows[:: ceil(len(rows) / SPLIT_SAMPLE_SIZE)]])
        left_partitions = min(max(round(fraction * partition_count), 1), partition_count - 1)
        left_leaves = leaf_count * left_partitions // partition_count
        split_index = len(rows) * left_leaves // leaf_count
        rows = rows[np.argpartition(self._keys[rows, axis], split_index)]
        history = add_split_axis(history, axis)
        right_leaves, right_partitions = leaf_count - left_leaves, partition_count - left_partitions
        yield from self._partition(rows[:split_index], left_leaves, left_partitions, history)
        yield from self._partition(rows[split_index:], right_leaves, right_partitions, history)


def _choose_split(keys: NDArray[Any]) -> tuple[int, float]:
    """Return the axis and left fraction of the split that reduces the variance most (Otsu)."""
    axes = np.argsort(keys.var(axis=0, dtype=np.float64))[-CANDIDATE_AXIS_COUNT:]
    values = np.sort(keys[:, axes], axis=0).astype(np.float64)
    min_count = ceil(MIN_SPLIT_FRACTION * len(keys))
    left_counts = np.arange(min_count, len(keys) - min_count + 1)
    sums = np.cumsum(values - values.mean(axis=0), axis=0)[left_counts - 1]
    variance_reduction = sums**2 / (left_counts * (len(keys) - left_counts))[:, None]
    split_index, axis = np.unravel_index(variance_reduction.argmax(), variance_reduction.shape)
    return int(axes[axis]), float(left_counts[split_index] / len(keys))

"""Insertion and deletion. Nodes change in memory, and each is written once at the end."""

from collections import deque

import lmdb
import numpy as np

from retrieval.index import splitting
from retrieval.index.pages import NodeEntries, StoredTree, TreeNode, generate_stamp, get_corners
from retrieval.index.records import RecordKind, pack_number, unpack_number

type NodePath = list[TreeNode]  # from the root down


class TreeEditor:
    """One change to a tree. Nothing is written before `save`."""

    def __init__(self, tree: StoredTree) -> None:
        self._records, self._head, self._layout, self._projection = tree
        self._is_refitting = tree.records.get(RecordKind.REFIT) is not None
        self._loaded: dict[int, TreeNode] = {}
        self._changed: set[int] = set()
        self._dropped: set[int] = set()
        self._moved: dict[int, int] = {}  # id: its new leaf
        self._pending: deque[tuple[int, NodeEntries]] = deque()  # level, and its new entry
        self._reinserted_levels: set[int] = set()
        self._root = self._load_node(tree.head.root)

    def insert(self, entries: NodeEntries) -> None:
        for row in range(len(entries)):
            self._enqueue(0, entries[row : row + 1])
            self._insert_pending()

    def delete(self, id: int) -> None:
        leaf = self._load_node(unpack_number(self._records.require(RecordKind.ENTRY, id)))
        is_match = leaf.entries["ref"] == id
        path = self._find_path(leaf, leaf.entries[is_match], self._root) if is_match.any() else None
        if path is None:
            raise lmdb.CorruptedError(f"entry {id} is not where the index lists it")
        leaf.entries = leaf.entries[~is_match]
        self._condense(path)
        self._insert_pending()
        while self._root.level and len(self._root.entries) == 1:
            self._dropped.add(self._root.number)
            self._root = self._load_node(int(self._root.entries["ref"][0]))

    def recompute_keys(self, number: int) -> None:
        """If node `number` is a leaf, give it keys of the current fit, and fit the boxes above."""
        page = self._records.get(RecordKind.PAGE, number)
        if page is None or self._layout.parse_header(page)[0]:
            return
        leaf = self._load_node(number)
        path = self._find_path(leaf, leaf.entries[:1], self._root)
        if path is None:
            raise lmdb.CorruptedError(f"page {number} is outside the boxes of the index")
        leaf.entries["key"] = self._projection.compute_keys(leaf.entries["vector"])
        self._changed.update(node.number for node in path)
        for parent, child in _list_edges_bottom_up(path):
            self._update_bounds(parent, child)

    def save(self) -> None:
        """Write what changed under a new stamp, which its parents record, up to the head."""
        stamp, changed = generate_stamp(), sorted(self._changed - self._dropped)
        is_changed = np.zeros(self._head.node_count, bool)
        is_changed[changed] = True
        for node in map(self._load_node, changed):
            if node.level:
                node.entries["stamp"][is_changed[node.entries["ref"]]] = stamp
            self._records.put(RecordKind.PAGE, node.number, self._layout.encode(node))
        for number in self._dropped:
            self._records.delete(RecordKind.PAGE, number)
        for id, leaf in self._moved.items():
            self._records.put(RecordKind.ENTRY, id, pack_number(leaf))
        self._head._replace(root=self._root.number, stamp=stamp).write(self._records)

    def _enqueue(self, level: int, entries: NodeEntries) -> None:
        if self._is_refitting and not level:  # they may move to a leaf that the refit has passed
            entries["key"] = self._projection.compute_keys(entries["vector"])
        self._pending.extend((level, entries[row : row + 1]) for row in range(len(entries)))

    def _insert_pending(self) -> None:
        self._reinserted_levels.clear()
        while self._pending:
            level, entry = self._pending.popleft()
            path = self._descend(level, entry)
            self._append(path[-1], entry)
            self._handle_overflow(path)

    def _descend(self, level: int, entry: NodeEntries) -> NodePath:
        """Choose the path down to `level`, extending each bounding box on it to hold `entry`."""
        (low,), (high,) = get_corners(entry)
        path = [self._root]
        while (node := path[-1]).level > level:
            slot = splitting.choose_subtree(node.entries, entry, above_leaves=node.level == 1)
            chosen = node.entries[slot]
            chosen["low"] = np.minimum(chosen["low"], low)
            chosen["high"] = np.maximum(chosen["high"], high)
            path.append(self._load_node(int(chosen["ref"])))
        self._changed.update(node.number for node in path)
        return path

    def _handle_overflow(self, path: NodePath) -> None:
        """If the last node has just outgrown its pages: reinsert, split, or leave a supernode."""
        node, capacity = path[-1], self._layout.get_capacity(path[-1].level)
        full_pages, remainder = divmod(len(node.entries), capacity)
        if not full_pages or remainder != 1:
            return
        if len(path) > 1 and full_pages == 1 and node.level not in self._reinserted_levels:
            self._reinsert(path)
        elif split := splitting.split_node(node.entries, node.level):
            self._split(path, split)

    def _reinsert(self, path: NodePath) -> None:
        node = path[-1]
        self._reinserted_levels.add(node.level)
        slots = splitting.select_outermost(node.entries)
        self._enqueue(node.level, node.entries[slots])
        node.entries = np.delete(node.entries, slots)
        for parent, child in _list_edges_bottom_up(path):
            self._update_bounds(parent, child)

    def _split(self, path: NodePath, split: splitting.NodeSplit) -> None:
        node = path[-1]
        if node is self._root:
            self._root = self._create_node(node.level + 1)
            self._append(self._root, self._layout.build_parent_entry(node))
            path = [self._root, node]
        parent, sibling = path[-2], self._create_node(node.level)
        self._append(sibling, node.entries[split.right])
        node.entries = node.entries[split.left]
        self._update_bounds(parent, node)
        old = parent.entries[_find_slot(parent, node)]
        new = self._layout.build_parent_entry(sibling)
        old["history"] = new["history"] = splitting.add_split_axis(old["history"], split.axis)
        self._append(parent, new)
        self._handle_overflow(path[:-1])

    def _condense(self, path: NodePath) -> None:
        """Dissolve the nodes on a path that have become too small, and shrink the other boxes."""
        self._changed.update(node.number for node in path)
        for parent, node in _list_edges_bottom_up(path):
            min_count = max(splitting.MIN_FANOUT * self._layout.get_capacity(node.level), 2)
            if len(node.entries) >= min_count:
                self._update_bounds(parent, node)
            else:
                parent.entries = np.delete(parent.entries, _find_slot(parent, node))
                self._dropped.add(node.number)
                self._enqueue(node.level, node.entries)

    def _find_path(self, leaf: TreeNode, entry: NodeEntries, node: TreeNode) -> NodePath | None:
        if node.level <= 1:
            if node is leaf:
                return [leaf]
            return [node, leaf] if node.level and leaf.number in node.entries["ref"] else None
        low, high = get_corners(node.entries)
        contains_key = ((low <= entry["key"]) & (entry["key"] <= high)).all(axis=1)
        for child in node.entries["ref"][contains_key].tolist():
            if path := self._find_path(leaf, entry, self._load_node(child)):
                return [node, *path]
        return None

    def _update_bounds(self, parent: TreeNode, node: TreeNode) -> None:
        entry = parent.entries[_find_slot(parent, node)]
        (bounds,) = self._layout.build_parent_entry(node)
        entry["low"], entry["high"] = bounds["low"], bounds["high"]

    def _append(self, node: TreeNode, entries: NodeEntries) -> None:
        node.entries = np.concatenate([node.entries, entries], dtype=entries.dtype)
        if not node.level:
            self._moved.update(dict.fromkeys(entries["ref"].tolist(), node.number))

    def _create_node(self, level: int) -> TreeNode:
        node = TreeNode(self._head.node_count, level, np.empty(0, self._layout.get_dtype(level)))
        self._head = self._head._replace(node_count=node.number + 1)
        self._loaded[node.number] = node
        self._changed.add(node.number)
        return node

    def _load_node(self, number: int) -> TreeNode:
        if number not in self._loaded:
            self._loaded[number] = self._layout.read_node(self._records, number)
        return self._loaded[number]


def _list_edges_bottom_up(path: NodePath) -> list[tuple[TreeNode, TreeNode]]:
    """Return each parent with its child, the lowest pair first."""
    return [(path[depth - 1], path[depth]) for depth in range(len(path) - 1, 0, -1)]


def _find_slot(parent: TreeNode, child: TreeNode) -> int:
    return int(np.flatnonzero(parent.entries["ref"] == child.number)[0])

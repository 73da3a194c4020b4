"""Checks of the invariants that make a tree exact. Each function needs only one snapshot."""

from collections.abc import Iterator

import numpy as np

from retrieval.index.pages import HEADER, StoredTree, TreeNode
from retrieval.index.records import IndexRecords, RecordKind


def verify_links(tree: StoredTree) -> tuple[list[str], int]:
    """Return the defects in the links between pages, and the number of entries in the leaves."""
    records, head, layout, _ = tree
    defects, reached, entry_count = [], set(), 0
    pending: list[tuple[int, int | None]] = [(head.root, None)]  # with the expected level
    while pending:
        number, expected_level = pending.pop()
        level, count = layout.parse_header(page := records.require(RecordKind.PAGE, number))
        is_valid = expected_level is None or (level == expected_level and count > 0)
        if number in reached or not is_valid:
            defects.append(f"page {number} is empty, on the wrong level or linked twice")
            continue
        reached.add(number)
        if level:
            pending += ((child, level - 1) for child in layout.view_columns(page)["ref"].tolist())
        else:
            entry_count += count
    for number in records.iterate_numbers(RecordKind.PAGE):
        if number not in reached or number >= head.node_count:
            defects.append(f"page {number} is not part of the tree")
    return defects, entry_count


def iterate_page_defects(tree: StoredTree, number: int) -> Iterator[str]:
    records, _, layout, _ = tree
    node = layout.read_node(records, number)
    if not node.level:
        yield from _iterate_leaf_defects(tree, node)
        return
    for entry in node.entries:
        child = layout.read_node(records, int(entry["ref"]))
        if len(child.entries):
            (bounds,) = layout.build_parent_entry(child)
            if (bounds["low"] != entry["low"]).any() or (bounds["high"] != entry["high"]).any():
                yield f"the box of page {child.number} does not fit its entries"


def is_in_leaf(records: IndexRecords, id: int, leaf_number: int) -> bool:
    page = records.get(RecordKind.PAGE, leaf_number)
    if page is None or len(page) < HEADER.size:
        return False
    level, count = HEADER.unpack_from(page)
    return not level and id in np.frombuffer(page, np.int64, count, HEADER.size)


def _iterate_leaf_defects(tree: StoredTree, leaf: TreeNode) -> Iterator[str]:
    records, _, layout, projection = tree
    if len(leaf.entries) > layout.get_capacity(0):
        yield f"page {leaf.number} is overfull"
    if len(np.unique(leaf.entries["ref"])) != len(leaf.entries):
        yield f"page {leaf.number} holds an id twice"
    for id in leaf.entries["ref"].tolist():
        if id < 0 or records.get_number(RecordKind.ENTRY, id) != leaf.number:
            yield f"entry {id} is not listed under its page {leaf.number}"
    if (refitted := records.get_number(RecordKind.REFIT)) is not None and leaf.number >= refitted:
        return
    with np.errstate(all="ignore"):  # damaged numbers are reported below
        expected = projection.compute_keys(leaf.entries["vector"]).astype(np.float64)
        errors = np.abs(expected - leaf.entries["key"]).max(axis=1)
        is_valid = errors <= 1e-6 * np.abs(expected).sum(axis=1) + 1e-30
    for id in leaf.entries["ref"][~is_valid].tolist():
        yield f"the key of entry {id} does not match its descriptor"

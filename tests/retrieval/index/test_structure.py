"""The tree is an X-tree: it reinserts, splits by history, grows supernodes, and checks itself."""

from collections import Counter

import lmdb
import numpy as np
import pytest

from retrieval import XTree
from retrieval.index import editing, splitting, xtree
from retrieval.index.pages import PageLayout, TreeHead, TreeNode
from retrieval.index.records import RecordKind, pack_number
from retrieval.metrics import DescriptorPart, SumOfL2
from tests.retrieval.index.support import (
    L2,
    TINY_PAGES,
    assert_nearest,
    generate_vectors,
    make_space,
    read_nodes,
)

LAYOUT_2D = PageLayout(
    dimensions=2, axis_count=2, key_type=np.float32, page_bytes=2048, min_value_bytes=0
)


def make_entries(*rows, history=0):
    """Make directory entries from rows of low x, low y, high x, high y."""
    entries = np.zeros(len(rows), LAYOUT_2D.directory)
    entries["low"], entries["high"] = np.split(np.array(rows), 2, axis=1)
    entries["history"] = history
    return entries


def make_striped_entries(left, right, history):
    """Two groups side by side on x. Within each, boxes overlap almost wholly."""
    rows = [(x, i / 100, x + 1, 9 + i / 100) for x, n in ((0, left), (1, right)) for i in range(n)]
    return make_entries(*rows, history=history)


def test_subtree_is_the_smallest_that_holds_the_entry():
    entries = make_entries((0, 0, 9, 9), (4, 4, 6, 6), (7, 7, 8, 8))
    assert splitting.choose_subtree(entries, make_entries((5, 5, 5, 5)), above_leaves=True) == 1


def test_above_leaves_overlap_counts_before_growth():
    # The first box is the nearest, but would have to grow across the thin second one.
    entries, new = (
        make_entries((0, 0, 4, 4), (4.2, -9, 4.3, 2), (6.5, 0, 9, 4)),
        make_entries((5, 4, 5, 4)),
    )
    assert splitting.choose_subtree(entries, new, above_leaves=False) == 0
    assert splitting.choose_subtree(entries, new, above_leaves=True) == 2


def test_topological_split_separates_two_clusters():
    split = splitting.split_node(
        make_entries(*[(i % 2 * 50, i, i % 2 * 50 + 1, i + 1) for i in range(10)]), 1
    )
    assert (split.axis, split.left.tolist(), split.overlap) == (0, [0, 2, 4, 6, 8], 0)


def test_split_history_gives_the_split_where_the_topological_one_overlaps():
    entries = make_striped_entries(4, 16, history=0b01)
    assert splitting.find_topological_split(entries).overlap > splitting.MAX_OVERLAP
    split = splitting.split_node(entries, level=1)
    assert (split.axis, split.left.tolist(), split.overlap) == (0, [0, 1, 2, 3], 0)


@pytest.mark.parametrize(
    "entries", [make_striped_entries(2, 18, history=0b01), make_striped_entries(4, 16, history=0)]
)
def test_low_fanout_or_no_common_axis_gives_supernode(entries):
    assert splitting.split_node(entries, level=1) is None


def test_the_farthest_three_tenths_are_reinserted_nearest_first():
    entries = make_entries(*[(x, 0, x, 0) for x in (-9, 0, 1, 8, 0, 1, 2, 3, 4, 9.5)])
    assert splitting.select_outermost(entries)[0] == 3
    assert set(splitting.select_outermost(entries)) == {0, 3, 9}


def test_inserts_really_reinsert_split_by_history_and_make_supernodes(env, monkeypatch):
    seen, split_node, reinsert = Counter(), splitting.split_node, editing.TreeEditor._reinsert

    def watch_split(entries, level):
        split = split_node(entries, level)
        overlapped = (
            level and splitting.find_topological_split(entries).overlap > splitting.MAX_OVERLAP
        )
        seen["supernode" if not split else "by history" if overlapped else "topological"] += 1
        return split

    def watch_reinsert(editor, path):
        seen["directory reinsertion" if path[-1].level else "leaf reinsertion"] += 1
        reinsert(editor, path)

    monkeypatch.setattr(splitting, "split_node", watch_split)
    monkeypatch.setattr(editing.TreeEditor, "_reinsert", watch_reinsert)
    monkeypatch.setattr(xtree, "MAX_DOUBLING_RELOAD_COUNT", 8)
    vector_space = make_space(SumOfL2((DescriptorPart("all", 0, 8),)))
    vectors = np.random.default_rng(0).normal(size=(1200, 8)).astype(np.float32)
    tree = XTree(env, None, "", vector_space, page_bytes=800)
    for id, vector in enumerate(vectors):
        tree.insert(id, vector)

    assert len(seen) == 5, seen
    layout, nodes = read_nodes(tree)
    assert any(len(node.entries) > layout.get_capacity(1) for node in nodes if node.level)
    assert tree.verify() == []
    assert_nearest(
        tree.nearest(vectors[0], 20), vector_space, vectors[0], dict(enumerate(vectors)), 20
    )


@pytest.mark.parametrize(("dimensions", "kilobytes"), [(3, 2), (20, 16), (203, 160)])
def test_bulk_loading_nearly_fills_pages_of_the_papers_sizes(env, dimensions, kilobytes):
    tree = XTree(env, None, "", make_space(SumOfL2((DescriptorPart("all", 0, dimensions),))))
    tree.extend(range(3000), np.random.default_rng(0).random((3000, dimensions)))
    layout, nodes = read_nodes(tree)
    assert layout.page_bytes == kilobytes * 1024
    assert max(len(layout.encode(node)) for node in nodes) <= layout.page_bytes
    assert min(len(node.entries) for node in nodes if not node.level) > 0.8 * layout.get_capacity(0)
    assert nodes[-1].entries["history"].any(axis=1).all()


def test_keys_are_refitted_at_each_doubling_up_to_the_size_limit(env, monkeypatch):
    monkeypatch.setattr(xtree, "MAX_DOUBLING_RELOAD_COUNT", 32)
    tree, fitted_on = XTree(env, None, "", L2), set()
    for id, vector in enumerate(generate_vectors(100)):
        tree.insert(id, vector)
        with tree._open_records(None) as records:
            fitted_on.add(TreeHead.read(records).fitted_entry_count)
    assert fitted_on == {1, 2, 4, 8, 16, 32}


def test_deleting_shrinks_the_tree_back_to_one_page(env):
    tree = XTree(env, None, "", L2, TINY_PAGES)
    tree.extend(range(200), generate_vectors(200))
    assert max(node.level for node in read_nodes(tree)[1]) == 3
    for id in range(199):
        tree.delete(id)
    assert [node.entries["ref"].tolist() for node in read_nodes(tree)[1]] == [[199]]


def make_page_corruption(level, change):
    def corrupt(records, layout, nodes):
        node = next(node for node in nodes if node.level == level)
        change(node.entries)
        records.put(RecordKind.PAGE, node.number, layout.encode(node))

    return corrupt


CORRUPTIONS = {
    "does not fit": make_page_corruption(1, lambda entries: entries["high"].fill(0)),
    "does not match": make_page_corruption(0, lambda entries: entries["vector"].fill(np.nan)),
    "linked twice": make_page_corruption(1, lambda entries: entries["ref"].fill(0)),
    "lacks its page": lambda records, *_: records.delete(RecordKind.PAGE, 0),
    "damaged": lambda records, *_: records.put(RecordKind.PAGE, 0, b"torn"),
    "not listed": lambda records, *_: records.delete(RecordKind.ENTRY, 7),
    "counts 9": lambda records, *_: records.put(RecordKind.COUNT, 0, pack_number(9)),
    "overfull": lambda records, layout, nodes: records.put(
        RecordKind.PAGE, 0, layout.encode(TreeNode(0, 0, np.tile(nodes[0].entries, 3)))
    ),
    "not part of": lambda records, layout, nodes: records.put(
        RecordKind.PAGE, 999, layout.encode(TreeNode(999, 0, nodes[0].entries))
    ),
}


def build_corrupt_tree(env, defect):
    tree = XTree(env, None, "", L2, TINY_PAGES)
    tree.extend(range(60), generate_vectors(60))
    with tree._open_records(None, write=True) as records:
        CORRUPTIONS[defect](records, *read_nodes(tree))
    return tree


@pytest.mark.parametrize("defect", CORRUPTIONS)
def test_verify_reports_corruption(env, defect):
    assert any(defect in line for line in build_corrupt_tree(env, defect).verify())


@pytest.mark.parametrize("defect", ["lacks its page", "damaged", "linked twice", "overfull"])
def test_corrupt_tree_is_refused_before_compiled_code_reads_it(env, defect):
    with pytest.raises(lmdb.CorruptedError):
        build_corrupt_tree(env, defect).nearest(generate_vectors(1)[0])

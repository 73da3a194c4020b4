"""The public interface of indexes, in their own directory and in a shared database."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import retrieval
from retrieval import InputError, XTree
from retrieval.index import base, drop_index, open_index, search, warm_up
from retrieval.index.id_filter import IdMask
from retrieval.index.linear_scan import LinearScan
from retrieval.metrics import DescriptorPart, SumOfL2
from tests.retrieval.index.support import (
    CANBERRA,
    DIMENSIONS,
    L2,
    SETS,
    SPACES,
    TINY_PAGES,
    assert_nearest,
    generate_vectors,
    make_space,
)

VECTORS = generate_vectors(50)
VECTOR = VECTORS[0]


@pytest.fixture(params=SPACES)
def index(request, env, db):
    index = open_index(env, db, "cases", SPACES[request.param])
    index.extend(range(50), VECTORS)
    return index


def test_builds_and_reopens_with_a_method(tmp_path):
    comb, vectors = (
        retrieval.method("comb"),
        np.random.default_rng(0).random((500, 203), np.float32),
    )
    with XTree.build(str(tmp_path / "new" / "tree"), vectors, comb) as tree:
        assert isinstance(tree, XTree)
        tree.delete(3)
    with XTree.open(tmp_path / "new" / "tree", comb) as tree:
        assert len(tree) == 499
        stored = {id: vector for id, vector in enumerate(vectors) if id != 3}
        assert_nearest(tree.nearest(vectors[3].tolist()), comb.space, vectors[3], stored, 10)
    with pytest.raises(InputError, match="closed"):
        tree.nearest(vectors[0])


def test_an_empty_tree_can_be_opened_and_filled(tmp_path):
    XTree.build(tmp_path, [], L2).close()
    with XTree.open(tmp_path, L2) as tree:
        assert [len(array) for array in tree.nearest(VECTOR)] == [0, 0]
        tree.insert(2**63 - 1, VECTOR)
        assert tree.nearest(VECTOR, k=10**30)[0].tolist() == [2**63 - 1]


def test_building_over_a_tree_is_refused_and_leaves_it(tmp_path):
    XTree.build(tmp_path, VECTORS, L2, ids=range(100, 150)).close()
    with pytest.raises(InputError, match="a tree exists"):
        XTree.build(tmp_path, VECTORS, CANBERRA)
    with XTree.open(tmp_path, L2) as tree:
        assert tree.ids().tolist() == list(range(100, 150))


def test_a_refused_build_leaves_no_tree(tmp_path):
    with pytest.raises(InputError, match="no tree"):
        XTree.open(tmp_path / "tree", L2)
    assert not (tmp_path / "tree").exists()
    with pytest.raises(InputError, match="NaN"):
        XTree.build(tmp_path / "tree", VECTORS * np.nan, L2)
    with pytest.raises(InputError, match="no tree"):
        XTree.open(tmp_path / "tree", L2)
    assert len(XTree.build(tmp_path / "tree", VECTORS, L2)) == 50


def test_another_version_distance_or_format_is_refused(tmp_path, monkeypatch):
    XTree.build(tmp_path, VECTORS, L2).close()
    with pytest.raises(InputError, match="holds version 1, not 2"):
        XTree.open(tmp_path, make_space(L2.metric, version="2"))
    with pytest.raises(InputError, match="another distance"):
        XTree.open(tmp_path, make_space(SumOfL2((DescriptorPart("all", 0, DIMENSIONS),))))
    monkeypatch.setattr(base, "FORMAT_VERSION", 99)
    with pytest.raises(InputError, match=r"format \d+, not 99"):
        XTree.open(tmp_path, L2)


def test_directory_opens_twice_also_through_symlink(tmp_path):
    first = XTree.build(tmp_path / "tree", VECTORS[1:], L2, ids=range(1, 50))
    (tmp_path / "link").symlink_to(tmp_path / "tree")
    with XTree.open(tmp_path / "link", L2) as second:
        assert second.nearest(VECTOR, 1)[1] > 0
        first.insert(0, VECTOR)
        first.close()
        assert second.nearest(VECTOR, 1) == (0, 0)


BAD_CALLS = [
    ("NaN", lambda index: index.nearest(VECTOR * np.nan)),
    ("NaN", lambda index: index.insert(50, VECTOR + np.inf)),
    ("beyond", lambda index: index.insert(50, np.full(DIMENSIONS, 1e300))),
    ("NaN", lambda index: index.extend([50, 51], [VECTOR, VECTOR * np.nan])),
    ("wrong shape", lambda index: index.nearest(VECTOR[1:])),
    ("length|wrong shape", lambda index: index.extend([50, 51], [VECTOR, VECTOR[1:]])),
    ("real numbers", lambda index: index.nearest("comb")),
    ("at least 1", lambda index: index.nearest(VECTOR, 0)),
    ("whole number", lambda index: index.nearest(VECTOR, 2.5)),
    ("whole number", lambda index: index.nearest(VECTOR, allowed=np.ones(50, bool))),
    ("booleans", lambda index: index.nearest(VECTOR, allowed=IdMask(np.arange(50)))),
    ("whole number", lambda index: index.insert(-1, VECTOR)),
    ("whole number", lambda index: index.insert(2**63, VECTOR)),
    ("whole number", lambda index: index.insert(50.5, VECTOR)),
    ("already in", lambda index: index.extend([50, 7], VECTORS[:2])),
    ("given twice", lambda index: index.extend([50, 50], VECTORS[:2])),
    ("1 ids for 2", lambda index: index.extend([50], VECTORS[:2])),
    ("not in the index", lambda index: index.delete(50)),
    ("not in the index", lambda index: index.get(50)),
]


def test_invalid_input_raises_and_changes_nothing(index):
    for message, call in BAD_CALLS:
        with pytest.raises(InputError, match=message):
            call(index)
    assert (index.count(), index.verify()) == (50, [])


def test_canberra_refuses_negative_numbers(env, db):
    with pytest.raises(InputError, match="negative"):
        open_index(env, db, "", CANBERRA).insert(0, -VECTOR)


@pytest.mark.parametrize("allowed", [[], [9, 3, 9, 777], {3, 9}, range(3, 10), [777]])
def test_a_filter_is_any_collection_of_ids(index, allowed):
    neighbours = index.nearest(VECTOR, 5, allowed)
    assert_nearest(neighbours, index.space, VECTOR, dict(enumerate(VECTORS)), 5, allowed)


@pytest.mark.parametrize("length", [0, 4, 30, 999])
def test_a_mask_allows_no_id_past_its_end(index, length):
    is_allowed = np.arange(length) % 3 == 0
    neighbours, stored = index.nearest(VECTOR, 5, IdMask(is_allowed)), dict(enumerate(VECTORS))
    assert_nearest(neighbours, index.space, VECTOR, stored, 5, range(0, length, 3))


def test_indexes_share_a_database_and_reading_writes_nothing(env, db):
    names = ["", "a", "ae", "ü" * 600]
    indexes = [open_index(env, db, name, L2) for name in names]
    with env.begin(write=True, buffers=True) as txn:
        assert (indexes[0].count(txn), indexes[0].verify(txn), txn.stat(db)["entries"]) == (
            0,
            [],
            0,
        )
        for count, index in enumerate(indexes, start=1):
            index.extend(range(count), VECTORS[:count], txn)
        drop_index(db, "a", txn)
        open_index(env, db, "ae", CANBERRA).clear(txn)
    assert [len(indexes[position]) for position in (0, 1, 3)] == [1, 0, 4]
    with env.begin(write=True, buffers=True) as txn:
        for name in names:
            drop_index(db, name, txn)
        assert txn.stat(db)["entries"] == 0


def test_sets_of_any_size_are_scanned(tmp_path):
    stored = {id: generate_vectors(1 + id % 7, seed=id) for id in range(300)}
    with XTree.build(tmp_path, list(stored.values()), SETS) as scan:
        assert isinstance(scan, LinearScan)
        assert all(np.array_equal(scan.get(id), stored[id]) for id in range(7))
        assert_nearest(scan.nearest(stored[5], 280), SETS, stored[5], stored, 280)


def test_a_transaction_that_copies_values_is_refused(env, db):
    tree = open_index(env, db, "", L2)
    tree.extend(range(50), VECTORS)
    with env.begin() as txn, pytest.raises(TypeError, match="buffers=True"):
        tree.nearest(VECTOR, txn=txn)


def test_search_follows_the_map_when_it_moves(env, db):
    tree = XTree(env, db, "", L2, TINY_PAGES)
    tree.extend(range(50), VECTORS)
    tree.nearest(VECTOR)
    env.set_mapsize(1 << 36)
    assert_nearest(tree.nearest(VECTOR), L2, VECTOR, dict(enumerate(VECTORS)), 10)


def test_threads_search_one_tree_while_it_grows(env, db):
    tree, vectors, done = (
        XTree(env, db, "", L2, TINY_PAGES),
        generate_vectors(200),
        threading.Event(),
    )

    def read():
        while True:
            with env.begin(buffers=True) as txn:
                stored = dict(enumerate(vectors[: tree.count(txn)]))
                assert_nearest(tree.nearest(vectors[-1], txn=txn), L2, vectors[-1], stored, 10)
                filtered = tree.nearest(vectors[-1], 10, range(0, 70, 2), txn)
                assert_nearest(filtered, L2, vectors[-1], stored, 10, range(0, 70, 2))
            if done.is_set():
                return

    warm_up()
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for id in range(70):
                tree.insert(id, vectors[id])
        finally:
            done.set()
    assert [reader.exception() for reader in readers] == [None, None]


def test_another_process_changes_the_tree_and_needs_no_numba(tmp_path):
    script = """if True:
        import sys
        import retrieval.index, retrieval.index.environment
        assert "numpy" not in sys.modules
        from tests.retrieval.index.support import L2, generate_vectors
        with retrieval.XTree.open(sys.argv[1], L2) as tree:
            tree.delete(0)
            tree.insert(50, generate_vectors(1)[0])
        assert "numba" not in sys.modules
    """
    with XTree.build(tmp_path, VECTORS, L2) as tree:
        assert tree.nearest(VECTOR, 1) == (0, 0)
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
        assert tree.nearest(VECTOR, 1) == (50, 0)


def test_after_warming_up_no_query_compiles(index):
    warm_up()
    index.nearest(
        VECTOR.astype(np.float64)[::-1], np.int32(3), allowed=np.arange(9, dtype=np.uint8)
    )
    index.nearest(np.broadcast_to(VECTOR[0], DIMENSIONS))
    index.nearest(VECTOR, allowed=IdMask(np.broadcast_to(True, 999)))
    assert len(search._search_best_first.signatures) == 1

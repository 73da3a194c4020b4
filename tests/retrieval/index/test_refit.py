"""A refit replaces the keys in short transactions, and the tree is exact after each of them."""

from contextlib import contextmanager

import numpy as np
import pytest

from retrieval.index import batches, drop_other_indexes, xtree
from retrieval.index.records import RecordKind
from retrieval.index.xtree import XTree
from tests.retrieval.index.support import CANBERRA, L2, TINY_PAGES, assert_nearest, generate_vectors


@pytest.fixture(autouse=True)
def _one_item_per_batch(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SECONDS", 0)


def build_tree(env, db, space, count=120, name=""):
    tree, stored = XTree(env, db, name, space, TINY_PAGES), dict(enumerate(generate_vectors(count)))
    tree.extend(list(stored), list(stored.values()))
    return tree, stored


def read_record(tree, kind):
    with tree._open_records(None) as records:
        return None if (value := records.get(kind)) is None else bytes(value)


def assert_exact(tree, stored, seed):
    assert tree.verify() == []
    query = generate_vectors(1, seed=seed)[0]
    assert_nearest(tree.nearest(query, 5), tree.space, query, stored, 5, None)


@pytest.mark.parametrize("space", [L2, CANBERRA])
def test_the_tree_is_exact_and_editable_between_the_transactions(env, db, space):
    tree, stored = build_tree(env, db, space)
    tree.delete(0)
    tree.insert(0, stored.pop(0) * 1000)  # an outlier, so that the two fits differ widely
    tree.delete(1)
    stored = {id: tree.get(id) for id in tree.ids().tolist()}
    old_keys, steps = read_record(tree, RecordKind.KEYS), []

    @contextmanager
    def begin_write():
        with env.begin(write=True, buffers=True) as txn:
            yield txn
        steps.append(seed := len(steps))
        if seed < 40:
            stored[1000 + seed] = generate_vectors(1, seed=1000 + seed)[0]
            tree.insert(1000 + seed, stored[1000 + seed])
            tree.delete(removed := 2 + 2 * seed)
            del stored[removed]
        assert_exact(tree, stored, seed)

    tree.refit(begin_write)
    assert len(steps) > 10
    assert read_record(tree, RecordKind.KEYS) != old_keys
    assert read_record(tree, RecordKind.REFIT) is None


def test_an_interrupted_refit_is_resumed(env, db):
    tree, stored = build_tree(env, db, L2)
    tree.delete(5)
    del stored[5]
    transactions = (env.begin(write=True, buffers=True) for _ in range(4))
    with pytest.raises(StopIteration):
        tree.refit(lambda: next(transactions))
    assert read_record(tree, RecordKind.REFIT)
    assert_exact(tree, stored, 0)
    tree.refit()
    assert read_record(tree, RecordKind.REFIT) is None
    assert_exact(tree, stored, 1)


def test_only_a_fit_that_may_include_a_deleted_entry_is_replaced(env, db, monkeypatch):
    monkeypatch.setattr(xtree, "FIT_SAMPLE_SIZE", 60)
    tree, _ = build_tree(env, db, L2)

    def is_fit_replaced_after(change):
        keys = read_record(tree, RecordKind.KEYS)
        change()
        tree.refit()
        return read_record(tree, RecordKind.KEYS) != keys

    def delete_sample_record():
        tree.delete(1)
        with tree._open_records(None, write=True) as records:
            records.delete(RecordKind.SAMPLE, 0)

    assert not is_fit_replaced_after(lambda: tree.delete(3))
    assert is_fit_replaced_after(lambda: tree.delete(2))
    assert is_fit_replaced_after(delete_sample_record)


def test_an_emptied_tree_keeps_no_fit(env, db):
    tree, stored = build_tree(env, db, L2, count=1)
    tree.delete(0)
    tree.refit()
    assert read_record(tree, RecordKind.KEYS) is None
    assert tree.verify() == []
    tree.insert(0, stored[0])
    assert np.array_equal(tree.get(0), stored[0])


def test_other_indexes_are_dropped_in_batches(env, db):
    trees = {name: build_tree(env, db, L2, 20, name)[0] for name in "abcd"}
    batch_count, is_done = 0, False
    while not is_done:
        with env.begin(write=True, buffers=True) as txn:
            is_done, batch_count = drop_other_indexes(db, "bc", txn), batch_count + 1
    assert batch_count > 40
    assert [len(tree.ids()) for tree in trees.values()] == [0, 20, 20, 0]
    assert all(tree.verify() == [] for tree in trees.values())

"""An index returns the result of a linear scan after any sequence of operations."""

import tempfile

import lmdb
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from retrieval import XTree
from retrieval.index import search, xtree
from retrieval.index.id_filter import IdMask
from retrieval.index.linear_scan import LinearScan
from retrieval.metrics import Canberra, DescriptorPart, SumOfL2
from tests.retrieval.index.support import (
    DISTRIBUTIONS,
    SETS,
    SPACES,
    TINY_PAGES,
    TREES,
    assert_nearest,
    generate_vectors,
    make_space,
)

seeds, distributions = st.integers(0, 999), st.sampled_from(list(DISTRIBUTIONS))


class IndexStateMachine(RuleBasedStateMachine):
    """Accumulates changes in a write transaction, while another reads an earlier snapshot."""

    def __init__(self, space):
        super().__init__()
        self.space, self.directory = space, tempfile.TemporaryDirectory()
        self.committed = {}
        self.open()

    def open(self):
        self.env = lmdb.open(self.directory.name, 1 << 30, sync=False, lib_version=0)
        arguments = self.env, None, "index", self.space
        self.index = (
            LinearScan(*arguments)
            if self.space is SETS
            else XTree(*arguments, page_bytes=TINY_PAGES)
        )
        self.reader, self.earlier = self.env.begin(buffers=True), self.committed
        self.begin()

    def begin(self):
        self.txn, self.pending = self.env.begin(write=True, buffers=True), dict(self.committed)

    def teardown(self):
        self.env.close()
        self.directory.cleanup()

    def generate_entries(self, count, distribution, seed):
        ids = np.random.default_rng(seed).permutation(2000) * 2**50
        ids = [id for id in ids.tolist() if id not in self.pending][:count]
        new = dict(
            zip(
                ids,
                generate_vectors(count, distribution or self.default_distribution, seed),
                strict=True,
            )
        )
        self.pending |= new
        return new

    @initialize(distribution=distributions)
    def start(self, distribution):
        self.default_distribution = distribution

    @rule(count=st.integers(1, 40), distribution=st.none() | distributions, seed=seeds)
    def insert(self, count, distribution, seed):
        for id, vector in self.generate_entries(count, distribution, seed).items():
            self.index.insert(id, vector, txn=self.txn)
        self.check(seed)

    @rule(count=st.integers(0, 90), seed=seeds)
    def extend(self, count, seed):
        new = self.generate_entries(count, None, seed)
        self.index.extend(list(new), list(new.values()), txn=self.txn)
        self.check(seed)

    @precondition(lambda self: self.pending)
    @rule(fraction=st.sampled_from([0.02, 0.3, 0.8, 1]), seed=seeds)
    def delete(self, fraction, seed):
        ids = np.random.default_rng(seed).permutation(list(self.pending)).tolist()
        for id in ids[: int(fraction * len(ids)) + 1]:
            assert np.array_equal(self.index.get(id, txn=self.txn), self.pending.pop(id))
            self.index.delete(id, txn=self.txn)
        self.check(seed)

    @rule(seed=seeds)
    def commit(self, seed):
        self.txn.commit()
        self.committed = self.pending
        self.begin()
        self.check(seed)

    @rule(seed=seeds)
    def abort(self, seed):
        self.txn.abort()
        self.begin()
        self.check(seed)

    @rule(seed=seeds)
    def reopen(self, seed):
        self.txn.commit()
        self.committed = self.pending
        self.env.close()
        self.open()
        self.check(seed)

    def check(self, seed):
        rng = np.random.default_rng(seed)
        assert self.index.verify(txn=self.txn) == []
        views = (self.txn, self.pending), (None, self.committed), (self.reader, self.earlier)
        for txn, stored in views:
            assert self.index.ids(txn=txn).tolist() == sorted(stored)
            query = generate_vectors(1, self.default_distribution, seed)[0]
            allowed = [id for id in (*stored, 1) if rng.random() < 0.3]
            for k, allowed_ids in (1, None), (int(rng.integers(2, 200)), None), (5, allowed):
                neighbours = self.index.nearest(query, k, allowed_ids, txn=txn)
                assert_nearest(neighbours, self.space, query, stored, k, allowed_ids)


@pytest.mark.parametrize(("name", "examples"), [("l2", 40), ("canberra", 40), ("sets", 10)])
def test_equals_a_scan_through_changes_aborts_and_reopening(name, examples, monkeypatch):
    monkeypatch.setattr(xtree, "MAX_DOUBLING_RELOAD_COUNT", 8)  # reloads hide what inserts build
    run_state_machine_as_test(
        lambda: IndexStateMachine(SPACES[name]),
        settings=settings(max_examples=examples, stateful_step_count=16),
    )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("name", TREES)
def test_bounds_lose_nothing_to_rounding(env, name, distribution):
    tree, vectors = (
        XTree(env, None, "", TREES[name], page_bytes=8192),
        generate_vectors(600, distribution),
    )
    tree.extend(range(600), vectors)
    stored = dict(enumerate(vectors))
    between = (vectors[:5].astype(np.float64) + vectors[5:10]) / 2
    for query in (
        *vectors[:5],
        *between,
        *(generate_vectors(1, other, seed=1)[0] for other in DISTRIBUTIONS),
    ):
        assert_nearest(tree.nearest(query, 7), TREES[name], query, stored, 7)


@pytest.mark.parametrize("dimensions", [1, 3, 20, 336, 1500])
@pytest.mark.parametrize("name", TREES)
def test_any_length_of_vector(env, name, dimensions):
    parts = (DescriptorPart("all", 0, dimensions),)
    vector_space = make_space(
        SumOfL2(parts) if name == "l2" else Canberra(parts, np.ones(dimensions))
    )
    vectors = np.random.default_rng(0).random((150, dimensions), np.float32)
    tree = XTree(env, None, "", vector_space)
    tree.extend(range(140), vectors[:140])
    for id in range(140, 150):
        tree.insert(id, vectors[id])
    assert_nearest(
        tree.nearest(vectors[145]), vector_space, vectors[145], dict(enumerate(vectors)), 10
    )


@pytest.mark.parametrize("fraction", [0, 0.002, 0.05, 0.5, 1])
@pytest.mark.parametrize("name", TREES)
def test_every_form_of_a_filter_gives_identical_results(env, name, fraction, monkeypatch):
    tree, vectors = XTree(env, None, "", TREES[name], 16384), generate_vectors(1500, "clusters")
    tree.extend(range(1500), vectors)
    query, stored = generate_vectors(1, "clusters", seed=1)[0], dict(enumerate(vectors))
    farthest_first = np.argsort(-tree.space.metric.distances(query, vectors))
    for order in (farthest_first, np.random.default_rng(0).permutation(1500)):
        ids = order[: int(fraction * len(order))]
        mask, results = IdMask(np.isin(np.arange(1500), ids)), []
        for factor in (0, 1000):  # through the tree, then by direct comparison
            monkeypatch.setattr(search, "DIRECT_COMPARISON_FACTOR", factor)
            results += [tree.nearest(query, 12, allowed) for allowed in (mask, np.tile(ids, 2))]
        assert_nearest(results[0], tree.space, query, stored, 12, ids)
        assert all(np.array_equal(result, results[0]) for result in results)


def test_a_filter_follows_entries_that_move_vanish_and_return(env):
    tree, stored = XTree(env, None, "", TREES["l2"], TINY_PAGES), {}
    rng = np.random.default_rng(0)
    for vector in generate_vectors(400):
        if (id := int(rng.integers(60))) in stored:
            tree.delete(id)
            del stored[id]
        else:
            tree.insert(id, vector)
            stored[id] = vector
        assert_nearest(tree.nearest(vector, 60, range(60)), tree.space, vector, stored, 60)


@pytest.mark.parametrize("name", TREES)
def test_ties_go_to_the_lowest_ids(env, name):
    tree, ids = XTree(env, None, "", TREES[name], TINY_PAGES), np.arange(200)[::-1]
    tree.extend(ids, np.repeat(generate_vectors(1), 200, axis=0))
    assert tree.nearest(generate_vectors(1, seed=1)[0], 30)[0].tolist() == list(range(30))

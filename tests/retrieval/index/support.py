"""Small spaces, degenerate data, and the brute-force search that every index must equal."""

from dataclasses import dataclass

import numpy as np

from retrieval.contract import DescriptorSpace
from retrieval.index.records import RecordKind
from retrieval.metrics import Canberra, DescriptorPart, Metric, SumOfL2

# The first part is wider than a key keeps; the last has no weight.
PARTS = (
    DescriptorPart("wide", 0, 40, 3.0),
    DescriptorPart("narrow", 40, 43, 0.25),
    DescriptorPart("idle", 43, 44, 0.0),
)
DIMENSIONS = 44
TINY_PAGES = 1  # the least capacity, so that a few dozen entries make a deep tree


@dataclass(frozen=True)
class NearestRows(Metric):
    """A distance between sets of rows."""

    parts: tuple[DescriptorPart, ...]

    def compute_part_distances(self, query, descriptors):
        query = np.atleast_2d(query).astype(float)
        differences = [
            np.abs(query[:, None] - np.atleast_2d(other)).sum(axis=2) for other in descriptors
        ]
        return np.reshape(
            [
                difference.min(axis=0).mean() + difference.min(axis=1).mean()
                for difference in differences
            ],
            (-1, 1),
        )


def make_space(metric, version="1"):
    return DescriptorSpace(version, metric, np.zeros(1))


L2 = make_space(SumOfL2(PARTS))
CANBERRA = make_space(Canberra(PARTS, np.random.default_rng(0).random(DIMENSIONS).round(1)))
SETS = make_space(NearestRows(PARTS))
TREES = {"l2": L2, "canberra": CANBERRA}
SPACES = {**TREES, "sets": SETS}

DISTRIBUTIONS = {
    "uniform": lambda random, size: random.random(size),
    "clusters": lambda random, size: (
        random.integers(4, size=(size[0], 1)) + random.random(size) / 9
    ),
    "sparse": lambda random, size: random.exponential(size=size) * (random.random(size) < 0.2),
    "duplicates": lambda random, size: np.eye(size[1])[random.integers(3, size=size[0])],
    "zeros": lambda random, size: np.zeros(size),
    "line": lambda random, size: random.random((size[0], 1)) * np.arange(size[1]),
    "last bits": lambda random, size: 2.0**23 + random.integers(3, size=size),
    "outliers": lambda random, size: (
        random.random(size) + 9e11 * random.integers(2, size=(size[0], 1)) * np.eye(size[1])[0]
    ),
    "any scale": lambda random, size: (
        random.random(size) * 10.0 ** random.integers(-44, 12, size=(size[0], 1))
    ),
}


def generate_vectors(count, distribution="uniform", seed=0):
    return DISTRIBUTIONS[distribution](np.random.default_rng(seed), (count, DIMENSIONS)).astype(
        np.float32
    )


def assert_nearest(neighbours, space, query, stored, k, allowed=None):
    """Compare `neighbours` with a linear scan of `stored`, a dict of descriptors by id."""
    ids, distances = neighbours
    candidate_ids = sorted(stored if allowed is None else set(stored) & set(allowed))
    scanned = space.metric.distances(query, [stored[id] for id in candidate_ids])
    by_id = dict(zip(candidate_ids, scanned, strict=True))
    assert (ids.dtype, distances.dtype) == (np.int64, np.float64)
    np.testing.assert_allclose(distances, np.sort(scanned)[:k], rtol=1e-12)
    np.testing.assert_allclose(distances, [by_id[id] for id in ids], rtol=1e-12)
    pairs = list(zip(distances, ids, strict=True))
    assert pairs == sorted(set(pairs))
    if len(ids):  # sums may differ in the last bit, but copies of a descriptor always tie
        last = stored[ids[-1]]
        assert {i for i in candidate_ids if i < ids[-1] and np.array_equal(stored[i], last)} <= set(
            ids
        )


def read_nodes(tree):
    """Return a tree's layout and all its nodes."""
    with tree._open_records(None) as records:
        layout = tree._read_tree(records).layout
        return layout, [
            layout.read_node(records, number) for number, _ in records.items(RecordKind.PAGE)
        ]

"""Exact search through `XTree.nearest` on LMDB, beside faiss and a compiled scan, on one thread.

Each side answers the same 200 queries one at a time, and its best of three rounds counts. No
query's patient is in the index. faiss ranks by plain L2, and the tree by the method's own metric.

- COMB describes random boxes in ten patients' CTs of the chest and abdomen, and queries come from
  four more. The search was tuned on one such set of scans, and the other was held out.
- NODULE describes 20,000 augmented nodules of `lidc-cubes`, which `expand_vectors` makes 100,000.
- A tree built by inserts gets its patients one after another. Its first half is bulk-loaded, which
  is the worst case: one more insert would double the tree, and so reload it.
- A filter is a random 1% of the ids. The tree gets them as an array in each call; faiss gets a
  selector that was built beforehand. With `IDSelectorArray` it reads only those vectors.

The first run takes 15 CPU minutes to make the vectors. If interrupted, it resumes.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import faiss
import numpy as np
from numba import njit
from threadpoolctl import threadpool_limits

from benchmarks.measurement import Measurement
from benchmarks.search_vectors import (
    CACHE_DIRECTORY,
    HELD_OUT_SCANS,
    TUNING_SCANS,
    Vectors,
    VectorSource,
    create_comb_source,
    create_hsm_source,
    create_nodule_source,
    expand_vectors,
)
from retrieval import XTree
from retrieval.contract import DescriptorSpace
from retrieval.index import open_index, warm_up
from retrieval.index.base import DescriptorIndex, IdArray
from retrieval.index.environment import open_environment
from retrieval.index.id_filter import IdMask

K = 10
QUERY_COUNT = 200
ROUNDS = 3
VERIFIED_QUERY_COUNT = 5  # compared with a float64 scan before a tree is timed
DURABLE_INSERTS = 300
EXPANSION_FACTOR = 5  # where describing every vector would take half an hour
HNSW_LINKS, HNSW_BREADTH = 32, 64

type SearchFunction = Callable[[Vectors], Any]


def run_benchmark() -> Iterator[Measurement]:
    with limit_to_one_thread():
        yield from _measure_comb(100_000)
        yield from _measure_nodule(100_000)
        yield from _measure_hsm(create_hsm_source(), 100_000)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    faiss.omp_set_num_threads(1)
    warm_up()
    with threadpool_limits(1):
        yield


def _measure_comb(count: int) -> Iterator[Measurement]:
    source, name = create_comb_source(HELD_OUT_SCANS), f"COMB, {count:,}"
    vectors, queries = _load_vectors(source, count)
    with _bulk_load_tree(source.space, vectors) as (tree, load_s):
        yield Measurement(f"{name}: bulk load", load_s)
        yield _compare_with_flat(f"{name}, held-out scans", tree, vectors, queries, "15×")
        yield from _compare_with_selectors(name, tree, vectors, queries)
        yield _compare_with_hnsw(name, tree, vectors, queries)
    yield from _measure_inserts(name, source.space, vectors, queries, "15×")

    vectors, queries = _load_vectors(create_comb_source(TUNING_SCANS), count)
    with _bulk_load_tree(source.space, vectors) as (tree, _):
        yield _compare_with_flat(f"{name}, tuning scans", tree, vectors, queries, "15×")


def _measure_nodule(count: int) -> Iterator[Measurement]:
    source, name = create_nodule_source(), f"NODULE, {count:,} semi-synthetic"
    described, queries = _load_vectors(source, count // EXPANSION_FACTOR)
    vectors = expand_vectors(described, count)
    with _bulk_load_tree(source.space, vectors) as (tree, _):
        yield _compare_with_flat(name, tree, vectors, queries, "10×")
        yield from _compare_with_selectors(name, tree, vectors, queries)
    yield from _measure_inserts(name, source.space, vectors, queries, "10×")


def measure_million() -> Iterator[Measurement]:
    source, name, count = create_comb_source(), "COMB, 1,000,000 semi-synthetic", 1_000_000
    described, queries = _load_vectors(source, count // EXPANSION_FACTOR)
    vectors = expand_vectors(described, count)
    with _bulk_load_tree(source.space, vectors) as (tree, load_s):
        yield Measurement(f"{name}: bulk load", load_s, target="60 s")
        yield _compare_with_flat(name, tree, vectors, queries, "30×")
        yield from _compare_with_selectors(name, tree, vectors, queries)
        yield _measure_slowest_mask(name, tree, vectors, queries)


def _compare_with_flat(
    name: str, tree: DescriptorIndex, vectors: Vectors, queries: Vectors, target: str
) -> Measurement:
    _verify_tree(tree, vectors, queries)
    flat = _build_flat_index(vectors)
    ours, theirs = _compare_searches(tree.nearest, lambda q: flat.search(q[None], K), queries)
    return Measurement(f"{name}: 10 nearest", ours, "faiss IndexFlatL2", theirs, target)


def _compare_with_selectors(
    name: str, tree: DescriptorIndex, vectors: Vectors, queries: Vectors
) -> Iterator[Measurement]:
    allowed = np.random.default_rng(0).choice(len(vectors), len(vectors) // 100, replace=False)
    _verify_tree(tree, vectors, queries, allowed)
    bitmap = np.packbits(np.isin(np.arange(len(vectors)), allowed), bitorder="little")
    flat = _build_flat_index(vectors)
    for selector in (
        faiss.IDSelectorBatch(allowed),
        faiss.IDSelectorBitmap(bitmap),
        faiss.IDSelectorArray(allowed),
    ):
        search = partial(flat.search, params=faiss.SearchParameters(sel=selector))
        ours, theirs = _compare_searches(
            lambda q: tree.nearest(q, K, allowed),
            lambda q, search=search: search(q[None], K),
            queries,
        )
        peer = f"faiss {type(selector).__name__}"
        yield Measurement(f"{name}: filter passing 1%", ours, peer, theirs, "2×")


def _measure_slowest_mask(
    name: str, tree: DescriptorIndex, vectors: Vectors, queries: Vectors
) -> Measurement:
    """Time masks that pass a random subset, or the vectors that are highest in one column."""
    correlated = vectors[:, vectors[:, :-3].var(axis=0).argmax()]  # a bin, not one of the widths
    scores = {"random": np.random.default_rng(0).random(len(vectors)), "correlated": correlated}
    seconds = {}
    for (kind, score), fraction in product(scores.items(), (0.001, 0.015, 0.02, 0.05, 0.5, 0.95)):
        mask = IdMask(score >= np.quantile(score, 1 - fraction))
        search = partial(tree.nearest, k=K, allowed=mask)
        seconds[f"{kind}, passing {fraction:.1%}"] = _measure_mean_seconds(search, queries[:40])
    slowest = max(seconds, key=seconds.__getitem__)
    return Measurement(f"{name}: slowest mask", seconds[slowest], target="50 ms", note=slowest)


def _measure_inserts(
    name: str, space: DescriptorSpace, vectors: Vectors, queries: Vectors, target: str
) -> Iterator[Measurement]:
    with _insert_into_tree(space, vectors) as (tree, insert_s):
        yield _compare_with_flat(f"{name}, built by inserts", tree, vectors, queries, target)
    note = f"99th percentile {1000 * np.percentile(insert_s, 99):.1f} ms"
    yield Measurement(f"{name}: one durable insert", np.mean(insert_s), target="10 ms", note=note)


def _measure_hsm(source: VectorSource, count: int) -> Iterator[Measurement]:
    vectors, queries = _load_vectors(source, count)
    weights = source.space.metric.column_weights.astype(np.float32)
    with _bulk_load_tree(source.space, vectors) as (tree, _):
        _verify_tree(tree, vectors, queries)
        _, distances = tree.nearest(queries[0])
        np.testing.assert_allclose(
            _scan_canberra(vectors, queries[0], weights)[1], distances, rtol=1e-4
        )
        ours, theirs = _compare_searches(
            tree.nearest, lambda q: _scan_canberra(vectors, q, weights), queries
        )
    work = f"HSM slices, {count:,}: 10 nearest"
    yield Measurement(work, ours, "compiled scan", theirs, "3×", "semi-synthetic")


def _compare_with_hnsw(
    name: str, tree: DescriptorIndex, vectors: Vectors, queries: Vectors
) -> Measurement:
    """HNSW knows only plain L2, so each part is scaled by its weight, which comes closest."""
    parts = tree.space.metric.parts
    scale = np.repeat([p.weight for p in parts], [p.stop - p.start for p in parts]).astype("f4")
    graph = faiss.IndexHNSWFlat(vectors.shape[1], HNSW_LINKS)
    graph.add(vectors * scale)
    graph.hnsw.efSearch = HNSW_BREADTH
    actual = graph.search(queries * scale, K)[1]
    of_l2 = _compute_recall(
        actual, _build_flat_index(vectors * scale).search(queries * scale, K)[1]
    )
    of_comb = _compute_recall(actual, [tree.nearest(query)[0] for query in queries])
    ours, theirs = _compare_searches(
        tree.nearest, lambda q: graph.search((q * scale)[None], K), queries
    )
    note = f"HNSW finds {of_l2:.0%} of the nearest by L2, and {of_comb:.0%} of those by COMB"
    return Measurement(f"{name}: 10 nearest", ours, "faiss HNSW (approximate)", theirs, note=note)


def _load_vectors(source: VectorSource, count: int) -> tuple[Vectors, Vectors]:
    workers = min(os.process_cpu_count() or 1, 4)
    return source.load_vectors(count, workers=workers), source.load_queries(QUERY_COUNT)


def _build_flat_index(vectors: Vectors) -> Any:
    flat = faiss.IndexFlatL2(vectors.shape[1])
    flat.add(vectors)
    return flat


@contextmanager
def _bulk_load_tree(
    space: DescriptorSpace, vectors: Vectors
) -> Iterator[tuple[DescriptorIndex, float]]:
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        start = time.perf_counter()
        with XTree.build(Path(directory), vectors, space) as tree:
            yield tree, time.perf_counter() - start


@contextmanager
def _insert_into_tree(
    space: DescriptorSpace, vectors: Vectors
) -> Iterator[tuple[DescriptorIndex, list[float]]]:
    """Insert the second half one by one. The last are timed, each with its own commit."""
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory, open_environment(directory) as hold:
        tree, seconds = open_index(hold.env, None, "grown", space), []
        ids, loaded_count = np.arange(len(vectors)), len(vectors) // 2 + 1
        tree.extend(ids[:loaded_count], vectors[:loaded_count])
        for batch in np.array_split(ids[loaded_count:-DURABLE_INSERTS], 100):
            with hold.env.begin(write=True, buffers=True) as txn:
                for id in batch:
                    tree.insert(id, vectors[id], txn)
        for id in ids[-DURABLE_INSERTS:]:
            start = time.perf_counter()
            tree.insert(id, vectors[id])
            seconds.append(time.perf_counter() - start)
        yield tree, seconds


def _verify_tree(
    tree: DescriptorIndex, vectors: Vectors, queries: Vectors, allowed: IdArray | None = None
) -> None:
    vectors = vectors if allowed is None else vectors[allowed]
    for query in queries[:VERIFIED_QUERY_COUNT]:
        chunks = np.array_split(vectors, len(vectors) // 4096 + 1)
        scanned = np.concatenate([tree.space.metric.distances(query, chunk) for chunk in chunks])
        distances = tree.nearest(query, K, allowed)[1]
        np.testing.assert_allclose(distances, np.sort(scanned)[:K], rtol=1e-12)


def _compare_searches(
    ours: SearchFunction, theirs: SearchFunction, queries: Vectors
) -> tuple[float, float]:
    """Return each side's mean seconds per query, in its best round. Their rounds alternate."""
    rounds = [
        [_measure_mean_seconds(search, queries) for search in (ours, theirs)] for _ in range(ROUNDS)
    ]
    our_s, their_s = np.min(rounds, axis=0).tolist()
    return our_s, their_s


def _measure_mean_seconds(search: SearchFunction, queries: Vectors) -> float:
    start = time.perf_counter()
    for query in queries:
        search(query)
    return (time.perf_counter() - start) / len(queries)


def _compute_recall(actual: Any, expected: Any) -> float:
    return float(np.mean([np.isin(b, a).mean() for a, b in zip(actual, expected, strict=True)]))


@njit(fastmath=True, error_model="numpy")
def _scan_canberra(vectors: Vectors, query: Vectors, weights: Vectors) -> tuple[Any, Any]:
    """Canberra's `K` nearest by a vectorised float32 scan in memory."""
    ids, best = np.zeros(K, np.int64), np.full(K, np.float32(1e30))
    for row in range(len(vectors)):
        total = np.float32(0)
        for column in range(len(query)):
            a, b = query[column], vectors[row, column]
            total += weights[column] * abs(a - b) / (a + b + np.float32(1e-30))
        if total < best[-1]:
            position = K - 1
            while position and total < best[position - 1]:
                ids[position], best[position], position = (
                    ids[position - 1],
                    best[position - 1],
                    position - 1,
                )
            ids[position], best[position] = row, total
    return ids, best

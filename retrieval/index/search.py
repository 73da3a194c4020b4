"""Compiled best-first search, which reads pages directly from LMDB's memory map.

Boxes and keys give lower bounds. Only an entry that its bound does not exclude is compared in full,
in float64. numba's cache tracks only this file: touch it after changing `bounds`, `heap`, `simd`
or the constants that they import.
"""

from functools import lru_cache
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from retrieval.index import bounds, heap, simd
from retrieval.index.base import IdArray, Neighbours
from retrieval.index.bounds import (
    CACHE_LINE_BYTES,
    FIRST_SLOT,
    HIGH,
    KEY_STOP,
    LOW,
    NODE,
    STRIDE,
    VECTOR_START,
    VECTOR_STOP,
    Floats32,
)
from retrieval.index.heap import njit_helper
from retrieval.index.id_filter import IdFilter, IdMask
from retrieval.index.keys import SLOPE, KeyProjection, LogProjection, PcaProjection
from retrieval.index.locator import ID_ADDRESS, VECTOR_ADDRESS, EntryLocator
from retrieval.index.pages import (
    ADDRESS,
    COUNT,
    HEADER_BYTES,
    LANES,
    LEVEL,
    PageAddresses,
    PageLayout,
    TreeHead,
)
from retrieval.metrics import DescriptorPart, FloatArray, SumOfL2

# A bound may come out too high by rounding: in its sums, relative to itself; in the keys,
# relative to their length. Both tolerances are far above the rounding error of float32.
ROUNDING_PER_AXIS = 1e-6
ROUNDING_OF_KEYS = 1e-5
UNDERFLOW = 1e-18

MAX_BATCH_BLOCKS = 32
"""Blocks that are bounded together. The first batches are smaller, while the limit still falls."""
SAMPLED_BATCH_COUNT = 3
"""Each of the first batches of leaves gives a sample from which the axes are ordered again.

The very first is skipped: the nearest leaf is close on the axes that exclude the others.
"""
PREFETCH_DISTANCE = 6  # candidates
DIRECT_COMPARISON_FACTOR = 16
"""Up to this many allowed ids per √(entry count) are compared directly, without the tree."""
MAX_MASK_BYTES_PER_ID = 256
"""Ids that are too large for a mask of this size are compared directly, however many."""

_NO_MASK, _NO_CANDIDATES = np.empty(0, bool), np.empty((0, 2), np.int64)


class MetricArrays(NamedTuple):
    """A metric and its key projection as plain arrays, for compiled code."""

    spans: IdArray  # start and stop of each part in a vector, then in a key
    weights: FloatArray  # per part for PCA keys, else per column
    log_weights: Floats32  # per axis of logarithmic keys, else empty
    fit: FloatArray  # the encoded projection


@lru_cache
def _build_metric_arrays(projection: KeyProjection) -> MetricArrays:
    if isinstance(projection, LogProjection):
        weights = projection.metric.column_weights
        per_axis = (SLOPE * weights[projection.order]).astype(np.float32)
        spans = np.array([(0, len(weights), 0, len(weights))])
        return MetricArrays(spans, weights, per_axis, projection.encode())
    assert isinstance(projection, PcaProjection)
    parts = zip(projection.metric.parts, [0, *projection.stops[:-1]], projection.stops, strict=True)
    spans = np.array([(part.start, part.stop, start, stop) for part, start, stop in parts])
    weights = np.array([part.weight for part in projection.metric.parts], np.float64)
    return MetricArrays(spans, weights, np.empty(0, np.float32), projection.encode())


class TreeSearcher:
    """Searches any snapshot of one tree, from any number of threads."""

    def __init__(self) -> None:
        self._locator = EntryLocator()

    def search(
        self,
        pages: PageAddresses,
        projection: KeyProjection,
        query: NDArray[Any],
        k: int,
        allowed: IdFilter | None,
        prune: bool = True,
    ) -> Neighbours:
        """Return the `k` nearest entries of the tree at `pages`, ascending, with ties by id.

        Without `prune`, every entry is compared in full, so the stored keys may be of any fit.
        """
        root, mask, candidates = pages.head.root, _NO_MASK, _NO_CANDIDATES
        if allowed is not None:
            allowed = _choose_filter_form(allowed, pages.entry_count)
            if isinstance(allowed, IdMask):
                mask = np.require(allowed.is_allowed, requirements=["C", "W"])
            else:
                root, candidates, prune = -1, self._locator.locate(pages, allowed), True
        query = query.astype(np.float64)
        *metric, fit = _build_metric_arrays(projection)
        if isinstance(projection, LogProjection):
            fit = projection.compute_keys(query[None])[0].astype(np.float64)
        neighbours: Neighbours = _search_best_first(
            pages.table, root, pages.max_count, *metric, fit, query, k, mask, candidates, prune
        )
        return neighbours


def _choose_filter_form(allowed: IdFilter, entry_count: int) -> IdFilter:
    """Return few ids as an array, to compare each, and many as a mask, to search the tree with."""
    max_direct_count = DIRECT_COMPARISON_FACTOR * sqrt(entry_count)
    if isinstance(allowed, IdMask):
        is_sparse = np.count_nonzero(allowed.is_allowed) <= max_direct_count
        return allowed.list_ids() if is_sparse else allowed
    if len(allowed) <= max_direct_count or allowed.max() >= MAX_MASK_BYTES_PER_ID * len(allowed):
        return allowed
    return IdMask.from_ids(allowed)


def compile_search() -> None:
    """Search a tree of one empty leaf, with a filter, which also compiles the locator."""
    point, leaf = np.zeros(1, np.float32), np.zeros(HEADER_BYTES, np.uint8)
    projection = PcaProjection.fit(SumOfL2((DescriptorPart("", 0, 1),)), point[None])
    layout = PageLayout(1, projection.axis_count, projection.dtype, 0, 0)
    table = np.array([[leaf.ctypes.data, 0, 0, 0]])
    pages = PageAddresses(TreeHead(0, 0, 1, 0, 0, 0), layout, 0, table)
    TreeSearcher().search(pages, projection, point, 1, np.empty(0, np.int64))


@njit(cache=True, nogil=True, error_model="numpy")
def _search_best_first(
    pages: IdArray,
    root: int,
    max_count: int,
    spans: IdArray,
    weights: FloatArray,
    log_weights: Floats32,
    fit: FloatArray,
    query: FloatArray,
    k: int,
    mask: NDArray[np.bool_],
    candidates: IdArray,
    prune: bool,
) -> Neighbours:
    """Compare the `candidates` with `query` or, unless `root` is -1, search the tree below it.

    `fit` is an encoded `PcaProjection` or, if there are `log_weights`, the query's key. An empty
    `mask` allows every id. Both paths get their results from one call of `_compute_distance`, so
    that they round alike.
    """
    is_pca, axis_count = not len(log_weights), spans[-1, KEY_STOP]
    key_bytes, stage_axes = (4, bounds.PCA_STAGE_AXES) if is_pca else (1, bounds.LOG_STAGE_AXES)
    key, gaps = np.empty(axis_count, np.float32), np.empty(axis_count)
    axes, stages = np.empty(axis_count, np.int64), np.empty((axis_count, 3), np.int64)
    if is_pca:
        bounds.project_query(query, fit, spans, weights, gaps)
    scale, tolerance = 1 + ROUNDING_PER_AXIS * (axis_count + 100), UNDERFLOW
    for axis in range(axis_count):
        key[axis], gaps[axis] = gaps[axis] if is_pca else fit[axis], 0
        tolerance += ROUNDING_OF_KEYS * abs(key[axis]) * is_pca

    capacity = MAX_BATCH_BLOCKS + max_count // LANES + 1
    blocks, live = np.empty((capacity, 5), np.int64), np.empty(capacity, np.int64)
    sums = np.empty((capacity, (1 + len(spans)) * LANES), np.float32)
    # Three heaps: the best entries so far, the worst on top; nodes, and rows of `candidates`, each
    # by their negated bound.
    distances, ids, result_count = np.empty(k), np.empty(k, np.int64), np.int64(0)
    node_bounds, nodes = np.empty(len(pages)), np.empty(len(pages), np.int64)
    node_bounds[0], nodes[0], node_count = 0.0, root, np.int64(root >= 0)
    row_capacity = max(capacity * LANES, axis_count, len(candidates))
    row_bounds, rows = np.empty(row_capacity), np.empty(row_capacity, np.int64)
    row_count = _queue_candidates(candidates, query, spans, weights, is_pca, row_bounds, rows)
    if root >= 0:
        candidates = np.empty((row_capacity, 2), np.int64)
    limit, stage_count, leaf_batch_count, batch_size = np.inf, np.int64(0), 0, np.int64(1)

    while True:
        while row_count and -row_bounds[0] <= limit:
            row_count = heap.pop(row_bounds, rows, row_count)
            _prefetch_columns(candidates[rows[0], VECTOR_ADDRESS], np.int64(0), len(query))
            row, worst = rows[row_count], distances[0] if result_count == k else np.inf
            address = candidates[row, VECTOR_ADDRESS]
            distance = _compute_distance(address, query, spans, weights, is_pca, np.int64(0))
            if distance <= worst:
                id = simd.read_element(candidates[row, ID_ADDRESS], 0, np.int64)
                result_count = heap.keep_least(distances, ids, result_count, distance, id)
                if result_count == k and prune:
                    limit = distances[0] * scale + tolerance

        block_count = np.int64(0)
        while node_count and -node_bounds[0] <= limit and block_count < batch_size:
            node_count = heap.pop(node_bounds, nodes, node_count)
            block_count = _append_blocks(
                pages, nodes[node_count], axis_count, key_bytes, mask, blocks, sums, block_count
            )
        if not block_count:
            break
        is_sampled = False
        if not pages[blocks[0, NODE], LEVEL]:
            is_sampled = is_pca and 0 < leaf_batch_count <= SAMPLED_BATCH_COUNT
            leaf_batch_count += 1
            batch_size = min(2 * block_count, np.int64(MAX_BATCH_BLOCKS))
        if is_sampled:
            bounds.add_squared_gaps(blocks[0, LOW], blocks[0, STRIDE], key, gaps)
        if is_sampled or not stage_count:
            stage_count = bounds.plan_stages(
                gaps, spans, stage_axes, axes, stages, row_bounds, rows
            )
        live_count = bounds.compute_bounds(
            blocks, block_count, sums, key, log_weights, axes, stages, stage_count, limit, live
        )

        row_count = np.int64(0)
        for index in range(live_count):
            block = live[index]
            node, first_slot = blocks[block, NODE], blocks[block, FIRST_SLOT]
            first_ref = pages[node, ADDRESS] + HEADER_BYTES + 8 * first_slot
            first_vector = blocks[block, LOW] + axis_count * blocks[block, STRIDE]
            first_vector += (4 * len(query) - key_bytes) * first_slot
            for lane in range(LANES):
                bound = np.float64(sums[block, lane])
                if bound <= limit and pages[node, LEVEL]:
                    child = simd.read_element(first_ref, lane, np.int64)
                    node_count = heap.push(node_bounds, nodes, node_count, -bound, child)
                elif bound <= limit:
                    candidates[row_count, ID_ADDRESS] = first_ref + 8 * lane
                    candidates[row_count, VECTOR_ADDRESS] = first_vector + 4 * len(query) * lane
                    row_count = heap.push(row_bounds, rows, row_count, -bound, row_count)

    heap.sort(distances, ids, result_count)
    return ids[:result_count], distances[:result_count]


@njit_helper
def _append_blocks(
    pages: IdArray,
    node: int,
    axis_count: int,
    key_bytes: int,
    mask: NDArray[np.bool_],
    blocks: IdArray,
    sums: Floats32,
    block: int,
) -> int:
    """Append the blocks of `node` that hold an allowed entry, from row `block`. Return the end."""
    refs, level, count = pages[node, ADDRESS] + HEADER_BYTES, pages[node, LEVEL], pages[node, COUNT]
    width = (count + LANES - 1) & -LANES
    for first in range(0, count, LANES):
        address = np.int64(sums.ctypes.data) + block * sums.strides[0]
        for offset in range(0, sums.strides[0], bounds.VECTOR_BYTES):
            simd.store(address + offset, simd.broadcast(np.float32(0)))
        allowed_count = lane_count = min(count - first, LANES)
        for lane in range(lane_count, LANES):
            sums[block, lane] = np.nan
        for lane in range(lane_count if len(mask) and not level else 0):
            id = np.uint64(simd.read_element(refs, first + lane, np.int64))
            is_allowed = id < np.uint64(len(mask)) and mask[id]
            sums[block, lane] = np.float32(0) if is_allowed else np.float32(np.nan)
            allowed_count -= not is_allowed
        if allowed_count:
            low, stride = refs + 8 * width + key_bytes * first, key_bytes * width
            blocks[block, LOW], blocks[block, STRIDE] = low, stride
            blocks[block, HIGH] = low + axis_count * stride if level else low
            blocks[block, NODE], blocks[block, FIRST_SLOT] = node, first
            block += 1
    return block


@njit_helper
def _queue_candidates(
    candidates: IdArray,
    query: FloatArray,
    spans: IdArray,
    weights: FloatArray,
    is_pca: bool,
    row_bounds: FloatArray,
    rows: IdArray,
) -> int:
    """Build a heap of the rows of `candidates`, bounded without their keys, and return its size.

    A key is spread over more cache lines than a vector. A combination's first part is its longest,
    so the bound skips two thirds of it.
    """
    start = spans[0, VECTOR_STOP] * 2 // 3 if len(spans) > 1 else 0
    for row in range(len(candidates)):
        next_row = min(row + PREFETCH_DISTANCE, len(candidates) - 1)
        _prefetch_columns(candidates[next_row, VECTOR_ADDRESS], start, len(query))
        address = candidates[row, VECTOR_ADDRESS]
        bound = _compute_distance(address, query, spans, weights, is_pca, start)
        heap.push(row_bounds, rows, row, -bound, row)
    return len(candidates)


@njit_helper
def _prefetch_columns(address: int, start: int, stop: int) -> None:
    for line in range(
        (address + 4 * start) & -CACHE_LINE_BYTES, address + 4 * stop, CACHE_LINE_BYTES
    ):
        simd.prefetch(line)


@njit_helper
def _compute_distance(
    address: int,
    query: FloatArray,
    spans: IdArray,
    weights: FloatArray,
    is_pca: bool,
    first_column: int,
) -> float:
    """Return the distance to the vector at `address`, for L2 from `first_column` on."""
    if not is_pca:
        return float(_compute_canberra(address, query, weights))
    total = 0.0
    for part in range(len(spans)):
        start, stop = max(spans[part, VECTOR_START], first_column), spans[part, VECTOR_STOP]
        total += weights[part] * np.sqrt(_sum_squared_differences(address, query, start, stop))
    return total


@njit(fastmath={"reassoc"}, **heap.HELPER_OPTIONS)
def _sum_squared_differences(address: int, query: FloatArray, start: int, stop: int) -> float:
    total = 0.0
    for column in range(np.uint64(start), np.uint64(stop)):  # unsigned, or it is not vectorised
        difference = query[column] - simd.read_element(address, column, np.float32)
        total += difference * difference
    return total


@njit(fastmath={"reassoc"}, **heap.HELPER_OPTIONS)
def _compute_canberra(address: int, query: FloatArray, weights: FloatArray) -> float:
    total = 0.0
    for column in range(len(query)):
        a, b = query[column], simd.read_element(address, column, np.float32)
        total += weights[column] * (abs(a - b) / (a + b if a + b > 0 else 1.0))
    return total

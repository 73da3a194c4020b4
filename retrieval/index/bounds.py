"""Compiled lower bounds, in float32, on the distance from a query to blocks of keys or boxes.

A block is `LANES` consecutive entries of a page. The search is limited by memory, not arithmetic,
so bounds grow in stages of a few axes. Each stage passes over all blocks that are still within the
limit and prefetches their next axes, so that many cache misses overlap.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from retrieval.index import heap, simd
from retrieval.index.base import IdArray
from retrieval.index.heap import njit_helper
from retrieval.index.keys import KNEES, MAX_KEY_MAGNITUDE
from retrieval.index.pages import LANES
from retrieval.metrics import FloatArray

type Floats32 = NDArray[np.float32]

PCA_STAGE_AXES, LOG_STAGE_AXES = 4, 16
CACHE_LINE_BYTES = 64
VECTOR_BYTES = 4 * LANES

LOW, HIGH, STRIDE, NODE, FIRST_SLOT = range(5)
"""A block's columns: the addresses of its corners on axis 0, which are equal in a leaf; the bytes
from one axis to the next; its node; and the slot of its first entry."""
PART, START, STOP = range(3)
"""A stage's columns: its part of the key, and its range in the array of ordered axes."""
VECTOR_START, VECTOR_STOP, KEY_START, KEY_STOP = range(4)
"""A part's columns in `spans`."""


@njit_helper
def project_query(
    query: FloatArray, fit: FloatArray, spans: IdArray, weights: FloatArray, key: FloatArray
) -> None:
    """Write to `key` what `PcaProjection`, encoded as `fit`, computes for `query`."""
    offset = np.uint64(len(query))
    for part in range(len(spans)):
        start, last = np.uint64(spans[part, KEY_START]), np.uint64(spans[part, KEY_STOP] - 1)
        squares = 0.0
        for axis in range(start, last):
            key[axis] = 0
        for column in range(spans[part, VECTOR_START], spans[part, VECTOR_STOP]):
            centred = weights[part] * (query[column] - fit[column])
            squares += centred * centred
            for component in range(last - start):
                key[start + component] += centred * fit[offset + component]
            offset += last - start
        for axis in range(start, last):
            squares -= key[axis] * key[axis]
        key[last] = np.sqrt(squares) if squares > 0 else 0.0
    for axis in range(len(key)):
        if abs(key[axis]) > MAX_KEY_MAGNITUDE:
            key[axis] = MAX_KEY_MAGNITUDE if key[axis] > 0 else -MAX_KEY_MAGNITUDE


@njit_helper
def add_squared_gaps(address: int, stride: int, key: Floats32, sums: FloatArray) -> None:
    """Add to `sums`, by axis, the squared differences between `key` and a block of keys."""
    for axis in range(len(key)):
        gap = simd.load(address + axis * stride, np.float32) + simd.broadcast(-key[axis])
        sums[axis] += simd.sum_lanes(simd.multiply_add(gap, gap, simd.broadcast(np.float32(0))))


@njit_helper
def plan_stages(
    gaps: FloatArray,
    spans: IdArray,
    stage_axes: int,
    axes: IdArray,
    stages: IdArray,
    values: FloatArray,
    refs: IdArray,
) -> int:
    """Order `axes` and `stages` so that a bound with these squared `gaps` grows fastest.

    Returns the number of stages. `values` and `refs` are scratch space, each as long as `axes`.
    """
    stage_count = np.int64(0)
    for part in range(len(spans)):
        start, stop, size = spans[part, KEY_START], spans[part, KEY_STOP], np.int64(0)
        for axis in range(start, stop):
            size = heap.push(values, refs, size, gaps[axis], -axis)
        for position in range(start, stop):
            size = heap.pop(values, refs, size)
            axes[position] = -refs[size]
    for part in range(len(spans)):
        start, stop, squares = spans[part, KEY_START], spans[part, KEY_STOP], 0.0
        for first in range(start, stop, stage_axes):
            before = np.sqrt(squares)
            for position in range(first, min(first + stage_axes, stop)):
                squares += gaps[axes[position]]
            ref = -(first * len(spans) + part)
            stage_count = heap.push(values, refs, stage_count, np.sqrt(squares) - before, ref)
    size = stage_count
    for stage in range(stage_count):
        size = heap.pop(values, refs, size)
        first, part = -refs[size] // len(spans), -refs[size] % len(spans)
        stages[stage, PART], stages[stage, START] = part, first
        stages[stage, STOP] = min(first + stage_axes, spans[part, KEY_STOP])
    return int(stage_count)


@njit_helper
def compute_bounds(
    blocks: IdArray,
    block_count: int,
    sums: Floats32,
    key: Floats32,
    log_weights: Floats32,
    axes: IdArray,
    stages: IdArray,
    stage_count: int,
    limit: float,
    live: IdArray,
) -> int:
    """List in `live` the blocks that have a bound within `limit`, and return their number.

    `sums[block, 0]` receives the bounds, and `sums[block, 1 + part]` each part's share. All start
    at 0, except that a bound of NaN excludes its lane. PCA keys have no `log_weights`.
    """
    limits, is_pca = simd.broadcast(np.float32(limit)), not len(log_weights)
    live_count = block_count
    for block in range(block_count):
        live[block] = block
    for stage in range(stage_count):
        part, start, stop = stages[stage, PART], stages[stage, START], stages[stage, STOP]
        following = min(stage + 1, stage_count - 1)
        kept_count = 0
        for index in range(live_count):
            block = live[index]
            low, high, stride = blocks[block, LOW], blocks[block, HIGH], blocks[block, STRIDE]
            total_address = np.int64(sums.ctypes.data) + block * sums.strides[0]
            total = simd.load(total_address, np.float32)
            if is_pca:
                norm_address = total_address + (1 + part) * VECTOR_BYTES
                norm = simd.load(norm_address, np.float32)
                grown = _extend_norm(norm, low, high, stride, key, axes, start, stop)
                simd.store(norm_address, grown)
                total += simd.subtract_saturating(grown, norm)
            else:
                total = _add_log_terms(
                    total, low, high, stride, key, log_weights, axes, start, stop
                )
            simd.store(total_address, total)
            if simd.any_within(total, limits):
                live[kept_count] = block
                kept_count += 1
                for position in range(stages[following, START], stages[following, STOP]):
                    simd.prefetch(low + axes[position] * stride)
                    if is_pca:
                        simd.prefetch(low + axes[position] * stride + CACHE_LINE_BYTES)
        live_count = kept_count
    return live_count


@njit_helper
def _extend_norm(
    norm: Any, low: int, high: int, stride: int, key: Floats32, axes: IdArray, start: int, stop: int
) -> Any:
    """Return the L2 `norm` of a part's gaps, extended by those on `axes[start:stop]`."""
    squares = simd.multiply_add(norm, norm, simd.broadcast(np.float32(0)))
    for position in range(np.uint64(start), np.uint64(stop)):
        axis = axes[position]
        value, lows = key[np.uint64(axis)], simd.load(low + axis * stride, np.float32)
        if low == high:
            gap = lows + simd.broadcast(-value)
        else:
            highs = simd.load(high + axis * stride, np.float32)
            gap = simd.subtract_saturating(lows, simd.broadcast(value))
            gap += simd.subtract_saturating(simd.broadcast(value), highs)
        squares = simd.multiply_add(gap, gap, squares)
    return simd.sqrt(squares)


@njit_helper
def _add_log_terms(
    total: Any,
    low: int,
    high: int,
    stride: int,
    key: Floats32,
    weights: Floats32,
    axes: IdArray,
    start: int,
    stop: int,
) -> Any:
    """Add to `total` the piecewise linear bound of `keys.KNEES` on each of `axes[start:stop]`."""
    for position in range(np.uint64(start), np.uint64(stop)):
        axis = axes[position]
        value, offset = simd.broadcast(np.uint8(key[np.uint64(axis)])), axis * stride
        steps = simd.subtract_saturating(simd.load(low + offset, np.uint8), value)
        steps += simd.subtract_saturating(value, simd.load(high + offset, np.uint8))
        steps = simd.subtract_saturating(steps, simd.broadcast(np.uint8(1)))
        piecewise = simd.broadcast(np.uint8(0))
        for knee in KNEES:
            piecewise += simd.minimum(steps, simd.broadcast(np.uint8(knee)))
        weight = simd.broadcast(weights[np.uint64(axis)])
        total = simd.multiply_add(simd.to_floats(piecewise), weight, total)
    return total

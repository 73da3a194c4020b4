"""The R*-tree's choice of subtree and split, and the X-tree's overlap-minimal split.

Beckmann, Kriegel, Schneider and Seeger, "The R*-tree: an efficient and robust access method for
points and rectangles"; Berchtold, Keim and Kriegel, "The X-tree: an index structure for
high-dimensional data". Boxes are sized by their margin, the sum of their widths: with dozens of
axes, some of them flat, volumes are all zero.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

from retrieval.index.pages import Corners, NodeEntries, get_corners

MIN_FILL = 0.4  # of each half of a topological split
MAX_OVERLAP = 0.2
MIN_FANOUT = 0.14
REINSERTED_FRACTION = 0.3
CANDIDATE_COUNT = 8  # subtrees weighed by overlap, and axes tried for a topological split

type SlotIndices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class NodeSplit:
    axis: int
    left: SlotIndices
    right: SlotIndices
    overlap: float  # the fraction of entries whose centre lies in both halves' boxes

    @property
    def fanout(self) -> int:
        return min(len(self.left), len(self.right))


def choose_subtree(entries: NodeEntries, new: NodeEntries, above_leaves: bool) -> int:
    """Return the slot whose box grows least by `new`; above leaves, whose overlap grows least."""
    (low, high), (new_low, new_high) = get_corners(entries), get_corners(new)
    grown_low, grown_high = np.minimum(low, new_low), np.maximum(high, new_high)
    growth = ((low - grown_low) + (grown_high - high)).sum(axis=1)
    best = np.lexsort(((high - low).sum(axis=1), growth))[:CANDIDATE_COUNT]
    if not above_leaves or not growth[best[0]]:
        return int(best[0])
    low, high = low[best], high[best]
    before = _sum_overlap_margins(low, high, low, high)
    after = _sum_overlap_margins(grown_low[best], grown_high[best], low, high)
    return int(best[np.argmin(after - before)])


def _sum_overlap_margins(
    low: Corners, high: Corners, other_low: Corners, other_high: Corners
) -> NDArray[np.float32]:
    """Return, for each box, the summed margins of its intersections with the others."""
    widths = np.minimum(high[:, None], other_high) - np.maximum(low[:, None], other_low)
    margins = np.where(widths.min(axis=2) >= 0, widths.sum(axis=2), 0)
    np.fill_diagonal(margins, 0)
    return np.asarray(margins.sum(axis=1))


def select_outermost(entries: NodeEntries) -> SlotIndices:
    """Return the slots to reinsert: those farthest from the node's centre, the nearest first."""
    low, high = get_corners(entries)
    offsets = (low + high) - (low.min(axis=0) + high.max(axis=0))
    return np.argsort(np.vecdot(offsets, offsets))[-ceil(REINSERTED_FRACTION * len(entries)) :]


def find_topological_split(entries: NodeEntries) -> NodeSplit:
    """Split on the axis with the smallest margins, at the position of least overlap."""
    low, high = get_corners(entries)
    min_count = max(int(MIN_FILL * len(entries)), 1)
    axes = np.argsort((low + high).var(axis=0, dtype=np.float64))[-CANDIDATE_COUNT:]
    candidates = [_AxisSplits(low, high, axis, min_count) for axis in axes.tolist()]
    return min(candidates, key=lambda candidate: float(candidate.margins.sum())).choose_best()


def find_overlap_minimal_split(entries: NodeEntries) -> NodeSplit | None:
    """Split on an axis on which every entry has been split before, however unevenly."""
    low, high = get_corners(entries)
    common = np.bitwise_and.reduce(entries["history"], axis=0)
    axes = np.flatnonzero(np.unpackbits(common, bitorder="little"))
    splits = [_AxisSplits(low, high, axis, min_count=1).choose_best() for axis in axes.tolist()]
    return min(splits, key=lambda s: (s.overlap, -s.fanout), default=None)


def split_node(entries: NodeEntries, level: int) -> NodeSplit | None:
    """Return how to split a full node, or None where it should grow as a supernode instead."""
    split = find_topological_split(entries)
    if not level or split.overlap <= MAX_OVERLAP:
        return split
    fallback = find_overlap_minimal_split(entries)
    return fallback if fallback and fallback.fanout >= MIN_FANOUT * len(entries) else None


def add_split_axis(history: NDArray[np.uint8], axis: int) -> NDArray[np.uint8]:
    """Return a split history that also records `axis`."""
    extended = history.copy()
    extended[axis // 8] |= 1 << axis % 8
    return extended


class _AxisSplits:
    """Every split of the boxes along `axis` that leaves at least `min_count` on each side."""

    def __init__(self, low: Corners, high: Corners, axis: int, min_count: int) -> None:
        self._axis, self._centres = axis, (low + high) / 2
        self._order = np.argsort(self._centres[:, axis], kind="stable")
        self._positions = positions = np.arange(min_count, len(low) - min_count + 1)
        low, high = low[self._order], high[self._order]
        left_low = np.minimum.accumulate(low)[positions - 1]
        left_high = np.maximum.accumulate(high)[positions - 1]
        right_low = np.minimum.accumulate(low[::-1])[::-1][positions]
        right_high = np.maximum.accumulate(high[::-1])[::-1][positions]
        self.margins = (left_high - left_low + right_high - right_low).sum(axis=1)
        self._overlap_low = np.maximum(left_low, right_low)
        self._overlap_high = np.minimum(left_high, right_high)

    def choose_best(self) -> NodeSplit:
        """Return the split whose halves overlap least on the axis; ties go to smaller margins."""
        overlap_width = np.maximum(self._overlap_high - self._overlap_low, 0)[:, self._axis]
        fanout = np.minimum(self._positions, len(self._order) - self._positions)
        # Without the division, splitting off one entry would nearly always look best.
        index = np.lexsort((-fanout, self.margins, overlap_width / fanout))[0]
        low, high = self._overlap_low[index], self._overlap_high[index]
        inside = (low <= self._centres) & (self._centres <= high)
        left, right = np.split(self._order, [self._positions[index]])
        return NodeSplit(self._axis, left, right, float(inside.all(axis=1).mean()))

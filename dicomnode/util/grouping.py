"""Grouping by equal or nearby keys."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the lists of `items` with equal `key`, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def cluster_by[T](items: Iterable[T], key: Callable[[T], float], tolerance: float) -> list[list[T]]:
    """Return `items` in order of `key`, split wherever it jumps by more than `tolerance`."""
    clusters: list[list[T]] = []
    previous = float("-inf")
    for value, item in sorted(((key(x), x) for x in items), key=lambda pair: pair[0]):
        if value - previous > tolerance:
            clusters.append([])
        clusters[-1].append(item)
        previous = value
    return clusters

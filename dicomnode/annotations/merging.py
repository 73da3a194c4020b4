"""Clusters the figures on one CT by lesion. A box is grown only for a lesion that has none."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dicomnode.annotations.locating import Figure, StackSpace
from retrieval.geometry import Box

_KIND_PRECEDENCE = ("solid", "area", "line", "point")
_MIN_RADIUS_MM = 1.5
_POINT_TOLERANCE = 1.15  # an arrow's tip often stops just short of its lesion
_MAX_LENGTH_RATIO = 2.0  # times a lesion's diagonal: a longer line only passes through it


@dataclass
class FigureCluster:
    """The figures on one lesion. The first gave the box."""

    box: Box
    figures: list[Figure]


def merge_figures(
    scan: StackSpace, figures: Sequence[Figure], grow_box: Callable[[Figure], Box | None]
) -> list[FigureCluster]:
    """Return the lesions that `figures` mark. `grow_box` gives a planar figure its box, or None."""
    clusters = _ClusterSet(scan, len(figures))
    for figure in sorted(figures, key=_rank_figure):
        cluster = clusters.find_containing(figure)
        box = figure.box if cluster or figure.kind == "solid" else grow_box(figure)
        if box is not None:
            clusters.add(figure, box, cluster or clusters.find_coincident(figure, box))
    return clusters.clusters


def _rank_figure(figure: Figure) -> tuple[object, ...]:
    box = figure.box
    return _KIND_PRECEDENCE.index(figure.kind), -round(box.diagonal, 3), box.low, box.high


class _ClusterSet:
    """The lesions so far. Each is modelled as the ellipsoid inscribed in its box."""

    def __init__(self, scan: StackSpace, capacity: int) -> None:
        self.clusters: list[FigureCluster] = []
        self._normal = scan.normal
        self._centres, self._radii = np.empty((capacity, 3)), np.empty((capacity, 3))
        self._by_tracking_uid: dict[str, dict[int, FigureCluster]] = defaultdict(dict)

    def add(self, figure: Figure, box: Box, cluster: FigureCluster | None) -> None:
        if cluster is None:
            index = len(self.clusters)
            self._centres[index], self._radii[index] = box.centre, _compute_radii(box)
            cluster = FigureCluster(box, [])
            self.clusters.append(cluster)
        elif figure.kind == "solid" and _share_segment(figure, cluster.figures[0]):
            cluster.box = Box.from_points([cluster.box.low, cluster.box.high, box.low, box.high])
        cluster.figures.append(figure)
        for uid in figure.tracking_uids:
            self._by_tracking_uid[uid][id(cluster)] = cluster

    def find_containing(self, figure: Figure) -> FigureCluster | None:
        """Return the lesion that the figure lies on as it was drawn."""
        for uid in sorted(figure.tracking_uids):
            for cluster in self._by_tracking_uid[uid].values():
                if _boxes_touch(cluster.box, figure.box):
                    return cluster
        if figure.kind == "solid":
            return None
        offsets = self._centres[: len(self.clusters)] - figure.box.centre
        radii = self._radii[: len(self.clusters)]
        distances = np.linalg.norm(offsets / radii, axis=1)
        distances[figure.radius_mm > _MAX_LENGTH_RATIO * np.linalg.norm(radii, axis=1)] = np.inf
        tolerance = _POINT_TOLERANCE if figure.kind == "point" else 1
        return self._find_nearest(figure, distances / tolerance)

    def find_coincident(self, figure: Figure, box: Box) -> FigureCluster | None:
        """Return the lesion that holds the box's centre, and whose centre the box holds."""
        offsets = self._centres[: len(self.clusters)] - box.centre
        radii = np.minimum(self._radii[: len(self.clusters)], _compute_radii(box))
        return self._find_nearest(figure, np.linalg.norm(offsets / radii, axis=1))

    def _find_nearest(self, figure: Figure, distances: np.ndarray) -> FigureCluster | None:
        within = np.flatnonzero(distances <= 1)
        for index in within[np.argsort(distances[within], kind="stable")]:
            if not self._are_side_by_side(figure, self.clusters[int(index)].figures[0]):
                return self.clusters[int(index)]
        return None

    def _are_side_by_side(self, figure: Figure, other: Figure) -> bool:
        """Return whether two planar marks were drawn apart, whatever their grown boxes are."""
        if {figure.kind, other.kind} & {"solid", "point"}:
            return False
        offset = np.subtract(figure.box.centre, other.box.centre)
        in_plane_mm = np.linalg.norm(offset - self._normal * (offset @ self._normal))
        return bool(in_plane_mm > max(figure.radius_mm, other.radius_mm))


def _compute_radii(box: Box) -> np.ndarray:
    return np.asarray(np.maximum(np.divide(box.widths, 2), _MIN_RADIUS_MM))


def _boxes_touch(box: Box, other: Box) -> bool:
    return all(box.low[i] <= other.high[i] and other.low[i] <= box.high[i] for i in range(3))


def _share_segment(figure: Figure, other: Figure) -> bool:
    """Return whether two solids are components of one segment or ROI, not independent marks."""
    a, b = figure.sources[0], other.sources[0]
    is_segment = a.mark.segment is not None
    return is_segment and (a.annotation_uid, a.mark.segment) == (b.annotation_uid, b.mark.segment)

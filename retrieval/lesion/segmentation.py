"""Approximate segmentation of the lesion in a box, by density-based clustering (GDBSCAN).

In the tight boxes of the LIDC nodules, on which the constants were chosen, its mean Dice is 0.725
and the inscribed ellipsoid's 0.731. It is the better of the two where a box is loose or off centre.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from retrieval.lesion.histograms import KNOTS_HU, SAMPLE_SHAPE, compute_histograms, compute_radii
from retrieval.metrics import Descriptor, FloatArray

CELL_SHAPE = (8, 24, 24)
SIMILARITY_QUANTILE = 0.6
"""Neighbours are similar up to this quantile of the distances between neighbours in the box."""
CENTRAL_RADIUS = 0.7
"""A cluster is central if its cells lie within this on average; the whole box has 0.96."""
LUNG_HU = -810.0
"""A cluster that is darker than this on average is air or aerated lung."""
SEED_RADIUS = 0.4
EDGE_RADIUS = 1.15

_RADII = compute_radii(CELL_SHAPE).ravel()
_CELL_INDICES = np.arange(len(_RADII)).reshape(CELL_SHAPE)
_CELL_OF_SAMPLE = np.kron(_CELL_INDICES, np.ones(np.floor_divide(SAMPLE_SHAPE, CELL_SHAPE), int))


def _list_adjacent_cells() -> NDArray[np.intp]:
    """Return every pair of cells that share a face, shape (pairs, 2)."""
    along = [np.moveaxis(_CELL_INDICES, axis, 0) for axis in range(3)]
    return np.concatenate([np.stack([a[:-1].ravel(), a[1:].ravel()], axis=1) for a in along])


_ADJACENT_CELLS = _list_adjacent_cells()


def segment_foreground(levels: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return which `levels`, of shape `SAMPLE_SHAPE`, belong to the lesion.

    If no cluster is both central and denser than air, the middle of the box is used.
    """
    textures = compute_histograms(levels, _CELL_OF_SAMPLE, len(_RADII), len(KNOTS_HU))
    distances = _compute_texture_distances(textures, _ADJACENT_CELLS)
    # A fixed limit would fragment a noisy scan, and merge all of a smooth one.
    rank = int(SIMILARITY_QUANTILE * len(distances))
    is_similar = distances <= np.partition(distances, rank)[rank] + 1e-4
    clusters = _cluster_cells(_ADJACENT_CELLS, is_similar, len(_RADII))

    hu = textures @ KNOTS_HU
    sizes = np.maximum(np.bincount(clusters), 1)
    central = np.bincount(clusters, _RADII) / sizes < CENTRAL_RADIUS
    is_lesion_cluster = central & (np.bincount(clusters, hu) / sizes > LUNG_HU)
    noise = clusters == 0
    lesion = is_lesion_cluster[clusters] & ~noise
    if not lesion.any():
        lesion = _RADII < SEED_RADIUS
    background = ~lesion & ~noise
    # The cells in no cluster are mostly the lesion's edge: each joins the side that it is like.
    if background.any():
        nearer = np.abs(hu - hu[lesion].mean()) < np.abs(hu - np.median(hu[background]))
        lesion |= noise & nearer & (_RADII < EDGE_RADIUS)
    return np.asarray(lesion[_CELL_OF_SAMPLE])


@njit(cache=True, nogil=True)
def _compute_texture_distances(textures: Descriptor, pairs: NDArray[np.intp]) -> FloatArray:
    """Return the earth mover's distance, in bins, between the histograms of each pair of cells."""
    distances = np.zeros(len(pairs))
    for pair in range(len(pairs)):
        a, b = pairs[pair, 0], pairs[pair, 1]
        moved = total = 0.0
        for k in range(textures.shape[1]):
            moved += textures[a, k] - textures[b, k]
            total += abs(moved)
        distances[pair] = total
    return distances


@njit(cache=True, nogil=True)
def _find_root(parents: NDArray[np.intp], cell: int) -> int:
    while parents[cell] != cell:
        parents[cell] = parents[parents[cell]]
        cell = parents[cell]
    return cell


@njit(cache=True, nogil=True)
def _cluster_cells(
    pairs: NDArray[np.intp], is_similar: NDArray[np.bool_], cell_count: int
) -> NDArray[np.intp]:
    """Return a cluster number above 0 for each cell that is like all its neighbours, else 0."""
    core = np.ones(cell_count, np.bool_)
    for pair in range(len(pairs)):
        if not is_similar[pair]:
            core[pairs[pair, 0]] = core[pairs[pair, 1]] = False
    parents = np.arange(cell_count)
    for pair in range(len(pairs)):
        a, b = pairs[pair, 0], pairs[pair, 1]
        if core[a] and core[b]:
            parents[_find_root(parents, a)] = _find_root(parents, b)
    clusters = np.zeros(cell_count, np.intp)
    for cell in range(cell_count):
        if core[cell]:
            clusters[cell] = _find_root(parents, cell) + 1
    return clusters

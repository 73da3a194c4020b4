"""The lungs that the detector searches."""

import numpy as np
import pytest

from retrieval import Volume
from retrieval.detection.lungs import compute_lung_distances

AFFINE = np.array([[0, 0, 4, -200], [0, 4, 0, -200], [4, 0, 0, 0], [0, 0, 0, 1]])
LUNG_POINT, BOWEL_POINT, MATTRESS_POINT = (-80, 0, 300), (0, 0, 60), (0, 150, 300)


def make_body(lung_hu=-850):
    """Return a trunk on a foam mattress, with two lungs above a loop of bowel."""
    hu = np.full((100, 100, 100), -1000)
    hu[:, 25:75, 10:90] = 30
    hu[:, 82:95, 5:95] = -920
    hu[55:95, 32:68, 16:44] = hu[55:95, 32:68, 56:84] = lung_hu
    hu[8:22, 44:56, 35:65] = -995
    return Volume(hu, AFFINE)


def get_distances_mm(ct, point):
    distances = compute_lung_distances(ct)
    return [distances.voxels[*voxel] for voxel in distances.find_nearest_voxels([point])]


@pytest.mark.parametrize("lung_hu", [-550, -850, -975])
def test_lung_is_searched_but_not_bowel_gas_or_a_mattress(lung_hu):
    ct = make_body(lung_hu)
    assert get_distances_mm(ct, LUNG_POINT) == [0]
    assert 0 not in get_distances_mm(ct, BOWEL_POINT) + get_distances_mm(ct, MATTRESS_POINT)


def test_an_abdomen_has_no_lung():
    assert compute_lung_distances(make_body().crop_indices((0, 0, 0), (50, 100, 100))) is None


@pytest.mark.parametrize(
    ("start", "stop"),
    [((0, 35, 25), (100, 70, 75)), ((75, 0, 0), (76, 100, 100)), ((70, 45, 25), (80, 55, 35))],
    ids=["cardiac field of view", "one slice", "crop"],
)
def test_lung_that_the_scan_cuts_off_is_searched(start, stop):
    assert get_distances_mm(make_body().crop_indices(start, stop), LUNG_POINT) == [0]

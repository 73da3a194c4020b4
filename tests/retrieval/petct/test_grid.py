import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from retrieval.geometry import Box, Volume
from retrieval.petct.grid import VoxelGrid, resample
from retrieval.petct.lungs import compute_convex_hulls

GRID = VoxelGrid.from_box(Box((-12, -10, -10), (12, 10, 10)), (5, 2, 4))
SLOPE = np.array([1.0, -2.0, 0.5])


def make_ramp(affine, shape):
    return (np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]) @ SLOPE


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    order=st.permutations(range(3)),
    signs=st.tuples(*[st.sampled_from([-1, 1])] * 3),
    spacing=st.tuples(*[st.floats(1.3, 6)] * 3),
    degrees=st.sampled_from([0, 0.01, 20]),
    shear=st.sampled_from([0, 0.27]),
)
def test_ramp_is_the_same_however_it_was_scanned(order, signs, spacing, degrees, shear):
    rotation = Rotation.from_euler("xz", [degrees, degrees], degrees=True).as_matrix()
    affine = np.eye(4)
    affine[:3, :3] = (
        rotation @ [[1, 0, 0], [0, 1, shear], [0, 0, 1]] @ np.eye(3)[order] * spacing * signs
    )
    affine[:3, 3] = -affine[:3, :3] @ np.full(3, 19.5)
    actual = resample(Volume(make_ramp(affine, (40, 40, 40)), affine), GRID, (-500, 500))
    np.testing.assert_allclose(actual, make_ramp(GRID.affine, GRID.shape), atol=0.6)


def test_fine_voxels_are_averaged_not_skipped():
    fine = VoxelGrid.from_box(Box((-20, -20, -20), (20, 20, 20)), (0.5, 0.5, 0.5))
    noise = np.random.default_rng(0).normal(size=fine.shape)
    assert resample(Volume(noise, fine.affine), GRID, (-9, 9)).std() < 0.08


def test_outside_the_scan_is_the_lower_limit():
    far = VoxelGrid.from_box(Box((100, 100, 100), (120, 120, 120)), (2, 2, 2))
    assert (resample(Volume(np.ones(far.shape), far.affine), GRID, (-7, 7)) == -7).all()


@pytest.mark.parametrize("seed", range(5))
def test_hulls_match_qhull(seed):
    mask = np.random.default_rng(seed).random((40, 50)) < 0.01
    faces = ConvexHull(np.argwhere(mask)).equations
    outside = (np.moveaxis(np.indices(mask.shape), 0, -1) @ faces[:, :2].T + faces[:, 2]).max(
        axis=2
    )
    hull, empty = compute_convex_hulls(np.stack([mask, mask & False]))
    assert hull[outside < 1e-9].all()
    assert outside[hull].max() < 1.5
    assert not empty.any()

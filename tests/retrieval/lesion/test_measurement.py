"""A given mask is measured as it is, on any grid."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from retrieval import Box, InputError, Volume, measure_mask
from tests.retrieval.balls import AXIAL_AFFINE, reorient_volume


def make_ellipsoid(degrees=(0, 0, 0)):
    """Return a CT and the mask of an ellipsoid with axes of 30, 18 and 40 mm, on a rotated grid."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * 0.7
    affine[:3, 3] = affine[:3, :3] @ (-34.3, -34.6, -34.4)
    indices = np.moveaxis(np.indices((70, 70, 70)), 0, -1)
    points_mm = Volume(indices[..., 0], affine).to_mm(indices)
    mask = np.linalg.norm(points_mm / (15, 9, 20), axis=-1) < 1
    return Volume(np.where(mask, 55, -800), affine), mask


@pytest.mark.parametrize("degrees", [(0, 0, 0), (0, 90, 0), (0, 0, 30), (20, 35, 10)])
def test_axes_are_axial_on_any_grid(degrees):
    outline = measure_mask(*make_ellipsoid(degrees))
    assert outline.long_axis_mm == pytest.approx(30, abs=0.8)
    assert outline.short_axis_mm == pytest.approx(18, abs=0.8)
    assert outline.volume_mm3 == pytest.approx(4 / 3 * np.pi * 15 * 9 * 20, rel=0.01)
    assert outline.mean_hu == 55
    assert outline.box.iou(Box((-15, -9, -20), (15, 9, 20))) > 0.85
    start_mm, end_mm = outline.long_axis_ends_mm
    assert start_mm[2] == pytest.approx(end_mm[2])


def test_measurements_do_not_depend_on_voxel_order():
    ct, mask = make_ellipsoid()
    expected = measure_mask(ct, mask)
    actual = measure_mask(ct, reorient_volume(Volume(mask, ct.affine), (2, 0, 1), (0, 2)))
    assert actual.short_axis_mm == pytest.approx(expected.short_axis_mm)
    np.testing.assert_allclose(actual.long_axis_ends_mm, expected.long_axis_ends_mm, atol=1e-9)


def test_long_axis_is_on_the_slice_of_largest_area():
    mask = np.zeros((2, 30, 30), bool)
    mask[0, 0, :] = mask[1, :6, :6] = True
    outline = measure_mask(Volume(np.zeros(mask.shape), AXIAL_AFFINE), mask)
    assert outline.long_axis_mm == pytest.approx(0.8 * np.hypot(5, 6))
    assert outline.mask.voxels.sum() == 66


def test_single_voxel_is_measured_edge_to_edge():
    outline = measure_mask(Volume([[[7]]], AXIAL_AFFINE), [[[1]]])
    assert (outline.long_axis_mm, outline.short_axis_mm) == pytest.approx((0.8, 0.8))
    assert outline.box.widths == pytest.approx((0.8, 0.8, 2.5))
    assert outline.volume_mm3 == pytest.approx(1.6)


def test_padding_values_count_as_air():
    ct = Volume([[[-3024, np.nan, 200]]], AXIAL_AFFINE)
    assert measure_mask(ct, np.ones((1, 1, 3))).mean_hu == pytest.approx(-600)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.zeros((2, 2, 2)), "empty"),
        (np.ones((2, 2, 3)), "shape"),
        (Volume(np.ones((2, 2, 2)), np.eye(4)), "outside the scan"),
    ],
)
def test_invalid_mask_is_rejected(mask, message):
    with pytest.raises(InputError, match=message):
        measure_mask(Volume(np.zeros((2, 2, 2)), AXIAL_AFFINE), mask)

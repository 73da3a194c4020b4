"""The patient coordinates of loaded voxels, and which slices are decoded."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from highdicom.spatial import ImageToReferenceTransformer
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from dicomnode.imaging import layout
from dicomnode.imaging.volume import load_slice, load_volume
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from tests.imaging.phantoms import (
    ENHANCED_CT,
    are_equal,
    assemble_stack,
    get_voxel_centres,
    list_problems,
    load_images,
    make_axial_affine,
    make_ct,
    make_enhanced,
    make_noise,
    make_opener,
    number_instances,
    sample_function,
    set_pixels,
)


def compute_ramp(points_mm):
    """Anatomy that linear interpolation reproduces exactly."""
    return points_mm @ (2.0, 3.0, 10.0)


def make_ramp_slices(heights_mm):
    """Return slices of the ramp at these z."""
    images = make_ct(make_noise(len(heights_mm)))
    for image, z in zip(images, heights_mm, strict=True):
        image.ImagePositionPatient = [0, 0, f"{z:.4f}"]
        set_pixels(
            image,
            np.rint(
                sample_function(compute_ramp, (1, 6, 7), make_axial_affine(origin=(0, 0, z))).voxels
            ),
        )
    return images


def accumulate_steps(steps_mm):
    return np.cumsum([0, *steps_mm])


def make_slab(low_mm, high_mm):
    return Box((1, 1, low_mm), (4, 4, high_mm))


@pytest.mark.parametrize("degrees", [-15, 15])
def test_a_ball_under_gantry_tilt_keeps_its_shape_and_position(degrees):
    affine = make_axial_affine(1.0, origin=(-12, -12, -16))
    affine[1:3, 1] = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    ball = sample_function(
        lambda p: 100 * (np.linalg.norm(p - (1, 2, -1), axis=-1) < 8), (32, 26, 26), affine
    )
    volume = load_images(make_ct(ball, GantryDetectorTilt=0))
    inside = get_voxel_centres(volume)[volume.voxels > 0]
    assert are_equal(volume, ball)
    assert inside.mean(axis=0) == pytest.approx((1, 2, -1), abs=0.1)
    assert np.cov(inside.T) == pytest.approx(np.eye(3) * 8**2 / 5, abs=0.5)


@pytest.mark.parametrize(
    "steps_mm",
    [[3] * 4 + [6] * 4, [6] * 3 + [3] * 4, [3] * 4 + [6] * 2, [2] * 4 + [5] * 4, [5, 5, 5, 1, 5]],
)
def test_uneven_steps_are_resampled_to_true_positions(steps_mm):
    images = make_ramp_slices(accumulate_steps(steps_mm))
    volume = load_images(images)
    scanned = get_voxel_centres(volume)[:, 0, 0, 2] <= sum(steps_mm)
    assert volume.voxels[scanned] == pytest.approx(
        compute_ramp(get_voxel_centres(volume))[scanned], abs=1e-3
    )
    assert volume.bounds.high[2] >= sum(steps_mm)
    assert not list_problems(images)


def test_rounded_positions_need_no_resampling():
    volume = load_images(make_ramp_slices(np.round(np.arange(40) * 0.625, 1)))
    assert volume.voxels.dtype == np.int16
    assert len(volume.voxels) == 40
    assert volume.spacing[0] == pytest.approx(0.625, abs=1e-3)


def test_a_field_of_view_that_moves_part_way_is_no_tilt():
    moved = sample_function(compute_ramp, (8, 6, 7), make_axial_affine(origin=(2, 0, 0)))
    volume = load_images(
        make_ct(sample_function(compute_ramp, (8, 6, 7), make_axial_affine()))[:5]
        + make_ct(moved)[5:]
    )
    assert volume.affine == pytest.approx(make_axial_affine())
    assert volume.voxels[:, :, 2:] == pytest.approx(
        compute_ramp(get_voxel_centres(volume))[:, :, 2:]
    )
    assert (volume.voxels[5:, :, :2] == -1000).all()


@pytest.mark.parametrize(
    ("steps_mm", "missing"),
    [
        ([3, 3, 6, 3, 3], {2: 1}),
        ([6, 3, 3, 3], {0: 1}),
        ([3, 3, 3, 9], {3: 2}),
        ([3, 6], {1: 1}),
        ([3, 3, 6, 6, 3, 3], {2: 1, 3: 1}),
        ([1, 1, 2, 1, 1, *[5] * 8], {2: 1}),
        ([1, 1, 1, 1, 5, 5, 5, 10, 5], {7: 1}),
        ([3, 3, 3, 30, 30, 30, 3, 3], {3: 9, 4: 9, 5: 9}),
        ([20] * 4, {}),
    ],
)
def test_missing_slices_are_found_and_are_a_problem(steps_mm, missing):
    images = make_ramp_slices(accumulate_steps(steps_mm))
    assert {
        gap.after_index: gap.missing_count for gap in layout.find_gaps(assemble_stack(images))
    } == missing
    assert len(list_problems(images)) == bool(missing)


def test_a_slice_missing_through_the_box_is_never_interpolated():
    images = make_ramp_slices([0, 3, 6, 12, 15, 18])
    for box in (make_slab(5, 13), make_slab(9, 9), make_slab(0, 8)):
        with pytest.raises(InputError, match=r"slice is missing between z = 6\.0 and 12\.0 mm"):
            load_images(images, box)


def test_a_lesion_beside_a_gap_is_usable_with_its_surroundings():
    volume = load_images(make_ramp_slices([0, 3, 6, 12, 15, 18]), make_slab(1.5, 7.5), 10)
    assert volume.voxels == pytest.approx(compute_ramp(get_voxel_centres(volume)))
    assert volume.bounds.high[2] > 17


def test_a_wide_gap_is_not_interpolated():
    volume = load_images(make_ramp_slices([0, 3, 6, 60, 63, 66]))
    assert (volume.voxels[3:20] == -1000).all()
    assert volume.voxels[20:] == pytest.approx(compute_ramp(get_voxel_centres(volume))[20:])


@pytest.mark.parametrize("box", [make_slab(30, 40), Box((20, 1, 3), (22, 2, 6))])
def test_a_box_outside_the_scan_is_refused_whatever_its_margin(box):
    with pytest.raises(InputError, match="the box lies outside the scan"):
        load_images(make_ct(), box, 50)


def test_only_the_slices_around_a_box_are_decoded():
    images, opened = make_ct(make_noise(40)), []

    def spy(uid):
        opened.append(uid)
        return make_opener(images)(uid)

    load_volume(assemble_stack(images), spy, make_slab(31, 35))
    assert opened == [image.SOPInstanceUID for image in images[10:13]]


def test_a_volume_past_the_limit_is_refused_before_anything_is_decoded():
    stack = replace(assemble_stack(make_ct(make_noise(65))), rows=4096, columns=4096)
    with pytest.raises(InputError, match="too large"):
        load_volume(stack, open_dataset=None)


@settings(max_examples=40)
@given(
    steps=st.lists(st.sampled_from([2.0, 2.5, 3.0, 5.0]), min_size=1, max_size=7),
    fraction=st.floats(0, 1),
    margin_mm=st.floats(0, 8),
)
def test_a_partial_load_equals_a_crop_of_the_whole(steps, fraction, margin_mm):
    images = make_ct(make_noise(len(steps) + 1))
    for image, z in zip(images, accumulate_steps(steps), strict=True):
        image.ImagePositionPatient = [0, 0, z]
    z = accumulate_steps(steps)[round(fraction * len(steps))]
    whole = load_images(images)
    assert are_equal(
        load_images(images, make_slab(z, z), margin_mm),
        whole.crop(make_slab(z, z).padded(margin_mm)),
    )


def reorient_volume(volume, axes, flips):
    """Return the same anatomy, stored along other axes."""
    voxels, affine = volume.voxels.transpose(axes), volume.affine[:, [*axes, 3]]
    for axis in np.flatnonzero(flips):
        affine[:, 3] += affine[:, axis] * (voxels.shape[axis] - 1)
        affine[:, axis] *= -1
        voxels = np.flip(voxels, axis)
    return Volume(voxels, affine)


def assert_same_in_mm(volume, original):
    indices = original.to_indices(get_voxel_centres(volume))
    assert volume.voxels.size == original.voxels.size
    assert np.abs(indices - np.rint(indices)).max() < 1e-4
    assert np.array_equal(volume.voxels, original.voxels[tuple(np.rint(indices).astype(int).T)].T)


@pytest.mark.parametrize(
    ("position", "flips"), [("HFP", (0, 1, 1)), ("FFS", (1, 0, 1)), ("FFP", (1, 1, 0))]
)
def test_prone_and_feet_first_scans_show_the_same_anatomy(position, flips):
    images = make_ct(reorient_volume(make_noise(), (0, 1, 2), flips), PatientPosition=position)
    assert_same_in_mm(load_images(images), make_noise())


@settings(max_examples=50)
@given(
    axes=st.permutations([0, 1, 2]),
    flips=st.tuples(*[st.booleans()] * 3),
    angles=st.tuples(*[st.integers(-40, 40)] * 3),
    intercept=st.sampled_from([0, -1024, -8192]),
    slope=st.sampled_from([1, 0.5, 0.25]),
    multi_frame=st.booleans(),
    shuffler=st.randoms(use_true_random=False),
)
def test_the_same_anatomy_saved_another_way_is_the_same_volume(
    axes, flips, angles, intercept, slope, multi_frame, shuffler
):
    motion = np.eye(4)
    motion[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    original = Volume(make_noise().voxels, motion @ make_axial_affine(2.5, 0.7, (-100, 40, 900)))
    stored = reorient_volume(original, axes, flips)
    images = make_ct(stored, RescaleSlope=slope, RescaleIntercept=intercept)
    for image, plane in zip(images, stored.voxels, strict=True):
        set_pixels(image, (plane - intercept) / slope, "<u2" if intercept else "<i2")
    shuffler.shuffle(images)
    images = [make_enhanced(images, ENHANCED_CT)] if multi_frame else number_instances(images)
    assert_same_in_mm(load_images(images), original)


def test_one_stored_slice_is_loaded_at_its_own_position():
    images = make_ramp_slices([0, 2, 4, 6, 11, 16, 21])
    volume = load_slice(assemble_stack(images), 4, make_opener(images))
    assert get_voxel_centres(volume)[0, 0, 0] == pytest.approx((0, 0, 11))
    assert volume.voxels == pytest.approx(compute_ramp(get_voxel_centres(volume)))


def test_the_images_in_a_box_start_with_the_central_one():
    stack = assemble_stack(make_ct())

    def indices(box):
        images = [stack_slice.image for stack_slice in stack.slices]
        return [images.index(image) for image in layout.find_images_in_box(stack, box)]

    assert indices(make_slab(4.5, 14)) == [3, 4, 2]
    assert indices(make_slab(4, 4.2)) == [1]
    assert indices(make_slab(90, 99)) == [7]
    assert layout.compute_bounds(stack) == make_noise().bounds


def test_image_coordinates_agree_with_highdicom():
    images = make_ct(
        reorient_volume(make_noise(pixel_mm=0.6, origin=(5, -7, 11)), (1, 0, 2), (0, 1, 0))
    )
    stack, points = assemble_stack(images), np.array([(0.5, 0.5), (3.2, 7.0)])
    image = make_opener(images)(stack.slices[2].image.sop_instance_uid)
    expected = ImageToReferenceTransformer.for_image(image)(points)
    assert layout.convert_pixels_to_mm(stack, stack.slices[2], points) == pytest.approx(expected)


def test_geometry_alone_does_not_import_pydicom():
    script = (
        "import sys, dicomnode.imaging.pairing, dicomnode.dicom.sop_classes; print(*sys.modules)"
    )
    assert (
        "pydicom" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )

"""Crops give the voxels that the files gave, on any geometry, and refuse what they lack."""

from dataclasses import replace

import numpy as np
import pytest
from pydicom.uid import EnhancedCTImageStorage

from dicomnode.imaging.retained import (
    build_coarse_volume,
    decode_coarse_volume,
    encode_coarse_volume,
)
from dicomnode.imaging.volume import load_slice, load_volume
from dicomnode.indexing.cropping import CROP_MARGIN_MM, crop_series, select_coarse_stacks
from dicomnode.jobs.instance_reader import InstanceEvictedError, InstanceReader
from dicomnode.models import LesionCase
from dicomnode.storage.catalogue import Series, Study
from dicomnode.storage.retained_files import (
    RetainedFile,
    SeriesRecord,
    encode_retained_file,
    make_retained_name,
)
from dicomnode.synthetic.datasets import save_datasets
from retrieval import METHODS, Box, Volume, method
from tests.imaging import phantoms


def create_volume(affine, shape=(40, 64, 64)):
    return Volume(np.random.default_rng(0).integers(-1000, 3000, shape, np.int16), affine)


def create_images(geometry):
    affine = phantoms.make_axial_affine(2.0, 1.5)
    if geometry == "tilted":
        affine[1, 0] = 0.7
    if geometry == "coronal":
        affine = affine[[0, 2, 1, 3]]
    images = phantoms.make_ct(create_volume(affine))
    if geometry == "fractional":
        phantoms.set_attributes(images, RescaleSlope=0.37)
    if geometry == "uneven":
        images = images[:20] + images[20::2]
    if geometry == "duplicated":
        images += phantoms.copy_with_new_uids(images, "again")
    if geometry == "multi-frame":
        images = [phantoms.make_enhanced(images, EnhancedCTImageStorage)]
    return images


def create_reader(images, directory):
    paths = save_datasets(images, directory)
    files = {image.SOPInstanceUID: str(path) for image, path in zip(images, paths, strict=True)}
    location = images[0].StudyInstanceUID, images[0].SeriesInstanceUID
    return InstanceReader(directory, files, {}, locations=dict.fromkeys(files, location))


def release_series(stack, cases, reader):
    """Replace the files of `reader` by a retained file, and return its size."""
    pixels = crop_series(stack.series_uid, [stack], cases, reader)
    series, study = Series(stack.series_uid, stack.study_uid, {}), Study(stack.study_uid, {}, True)
    content = encode_retained_file(RetainedFile(SeriesRecord(series, study, "", (), None), pixels))
    path = reader.directory / make_retained_name(study.uid, series.uid)
    path.parent.mkdir(parents=True)
    for name in reader.files.values():
        (reader.directory / name).unlink()
    return path.write_bytes(content)


@pytest.mark.parametrize(
    "geometry", ["axial", "tilted", "coronal", "fractional", "uneven", "duplicated", "multi-frame"]
)
def test_crops_equal_the_files_within_the_margin(tmp_path, geometry):
    images = create_images(geometry)
    stack, reader = phantoms.assemble_stack(images), create_reader(images, tmp_path)
    whole = load_volume(stack, reader.read_image)
    box = Box(whole.bounds.centre, whole.bounds.centre).padded((4, 5, 3))
    case = LesionCase(stack.study_uid, stack.series_uid, 0, box.centre, (), box)
    margins_mm = [CROP_MARGIN_MM, *np.random.default_rng(1).uniform(0, CROP_MARGIN_MM, (8, 3))]
    expected = [load_volume(stack, reader.read_image, box, margin) for margin in margins_mm]
    central_uid = stack.slices[len(stack.slices) // 2].image.sop_instance_uid
    header = reader.read_header(central_uid)

    release_series(stack, [case], reader)

    for margin, volume in zip(margins_mm, expected, strict=True):
        actual = load_volume(stack, reader.read_image, box, margin)
        assert phantoms.are_equal(actual, volume) and actual.voxels.dtype == volume.voxels.dtype
    assert reader.read_header(central_uid) == header
    assert phantoms.are_equal(reader.read_coarse_volume(stack), build_coarse_volume(whole))
    assert load_slice(stack, 0, reader.read_image).voxels.shape == (1, 64, 64)
    with pytest.raises(InstanceEvictedError):
        load_volume(stack, reader.read_image, box, 2 * CROP_MARGIN_MM)
    with pytest.raises(InstanceEvictedError):
        load_slice(stack, 0, reader.read_image, allow_preview=False)


def test_many_detections_in_a_noisy_scan_stay_under_the_budget(tmp_path):
    voxels = np.random.default_rng(0).normal(-850, 120, (100, 256, 256)).astype(np.int16)
    images = phantoms.make_ct(Volume(voxels, phantoms.make_axial_affine(0.6, 0.6)))
    stack, reader = phantoms.assemble_stack(images), create_reader(images, tmp_path)
    centres = np.random.default_rng(1).uniform(20, (130, 130, 40), (40, 3))
    boxes = [Box(centre, centre).padded(4) for centre in centres]
    location = stack.study_uid, stack.series_uid, 0
    cases = [LesionCase(*location, box.centre, (), box, confirmed=False) for box in boxes]
    margin_mm = max(method(name).margin_mm for name in METHODS if METHODS[name].kind == "lesion")
    expected = [load_volume(stack, reader.read_image, box, margin_mm) for box in boxes]

    assert release_series(stack, cases, reader) < 2_700_000

    for box, volume in zip(boxes, expected, strict=True):
        assert phantoms.are_equal(load_volume(stack, reader.read_image, box, margin_mm), volume)


def test_a_coarse_volume_keeps_its_position():
    affine = phantoms.make_axial_affine(1.25, 0.7, origin=(-20, 5, 100))
    ramp = phantoms.sample_function(lambda mm: mm @ (9, 5, 7) - 900, (31, 50, 47), affine)
    coarse = decode_coarse_volume(encode_coarse_volume(build_coarse_volume(ramp)))
    assert np.allclose(coarse.spacing, (2.5, 2.8, 2.8))
    assert (
        np.abs(coarse.voxels - (phantoms.get_voxel_centres(coarse) @ (9, 5, 7) - 900)).max() < 8.1
    )


def test_each_part_of_the_body_gets_one_coarse_volume():
    chest = phantoms.assemble_stack(phantoms.make_ct(phantoms.make_noise(40)))
    thick = replace(chest, series_uid="thick", slices=chest.slices[::3])
    lower = phantoms.make_ct(phantoms.make_noise(30, origin=(0, 0, -80)), number=2)
    stacks = [thick, phantoms.assemble_stack(lower), chest]
    assert select_coarse_stacks(stacks, []) == [chest, stacks[1]]
    case = LesionCase(chest.study_uid, "thick", 0, (0, 0, 0), (), Box((0, 0, 0), (1, 1, 1)))
    assert select_coarse_stacks(stacks, [case]) == [thick, stacks[1]]

import highdicom
import numpy as np
import pytest
from pydicom import dcmread
from scipy.spatial.transform import Rotation

from dicomnode.annotations.placement import place_marks
from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.building import encode_file
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import load_volume
from dicomnode.synthetic.datasets import (
    SyntheticStudy,
    build_ct_series,
    build_pet_series,
    save_datasets,
)
from dicomnode.synthetic.reports import build_report, get_tracking_uid
from retrieval.geometry import Box, Volume
from tests.rendering.validators import list_dciodvfy_errors, run_dsrdump

STUDY = SyntheticStudy.from_name(7, issuer="NORTH")
AFFINE = np.array([(0, 0, 0.7, -14), (0, 0.8, 0, -12), (2, 0, 0, -10), (0, 0, 0, 1)])
CT = Volume(np.random.default_rng(0).integers(-1000, 1000, (11, 30, 40)), AFFINE)
SUV = Volume(np.random.default_rng(0).uniform(0, 12, (11, 30, 40)), AFFINE)
BOX = Box((-5, -4, -3), (7, 6, 5))


def make_image_reader(images):
    return {image.SOPInstanceUID: image for image in images}.__getitem__


def load_images(images):
    (stack,) = assemble_series(images).stacks
    return load_volume(stack, make_image_reader(images))


@pytest.mark.parametrize("degrees", [(0, 0, 0), (0, 0, 180), (90, 0, 0), (10, 20, 30)])
def test_highdicom_finds_each_voxel_where_the_volume_has_it(degrees, tmp_path):
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    volume = Volume(CT.voxels, rotation @ AFFINE)
    image = dcmread(save_datasets(build_ct_series(volume, STUDY), tmp_path)[3])
    to_mm = highdicom.spatial.PixelToReferenceTransformer.for_image(image)
    assert to_mm(np.array([(31, 17)]))[0] == pytest.approx(volume.to_mm((3, 17, 31)), abs=1e-5)
    assert np.array_equal(image.pixel_array, volume.voxels[3])
    assert list_dciodvfy_errors(image, tmp_path) == []


def test_a_pet_reads_back_as_its_suv(tmp_path):
    images = build_pet_series(SUV, STUDY)
    assert load_images(images).voxels == pytest.approx(SUV.voxels, abs=1e-3)
    assert list_dciodvfy_errors(images[0], tmp_path) == []


@pytest.mark.parametrize("as_3d", [False, True])
def test_a_report_reads_back_as_its_box(as_3d):
    images = build_ct_series(CT, STUDY)
    document = build_report(images, BOX, finding="Nodule", as_3d=as_3d)
    known_uids = [image.SOPInstanceUID for image in images]
    placed = place_marks(
        [read_annotation(document)],
        assemble_series(images).stacks,
        make_image_reader(images),
        known_uids,
    )
    (lesion,) = placed.lesions
    assert lesion.box.iou(BOX) > 0.99
    assert (lesion.finding, lesion.site) == ("Nodule", "lung")
    assert lesion.tracking_uids == (get_tracking_uid(document),)


@pytest.mark.parametrize("as_3d", [False, True])
@pytest.mark.parametrize("as_line", [False, True])
def test_validators_accept_each_kind_of_report(as_3d, as_line, tmp_path):
    document = build_report(
        build_ct_series(CT, STUDY), BOX, BOX.padded(2), as_3d=as_3d, as_line=as_line
    )
    assert list_dciodvfy_errors(document, tmp_path) == []
    dump = run_dsrdump(document, tmp_path)
    assert dump.count("Measurement Group") == 2
    assert ('"Long axis")="12.00"' in dump, "SCOORD3D" in dump) == (as_line, as_3d)


def test_the_same_arguments_give_the_same_bytes_and_others_other_uids():
    assert list(map(encode_file, build_ct_series(CT, STUDY))) == list(
        map(encode_file, build_ct_series(CT, STUDY))
    )
    follow_up = SyntheticStudy.from_name(8, patient=7)
    images = [
        *build_ct_series(CT, STUDY),
        *build_ct_series(CT, STUDY, number=2),
        *build_pet_series(SUV, STUDY),
    ]
    images += build_ct_series(CT, follow_up)
    assert len({image.SOPInstanceUID for image in images}) == len(images)
    assert {str(image.PatientName) for image in images} == {"Synthetic^Case007"}


def test_changing_one_image_leaves_the_others():
    first, second, *_ = build_ct_series(CT, STUDY)
    first.PatientID = "other"
    assert second.PatientID == STUDY.patient_id

"""The shipped site network on real scans that it was not trained on."""

import numpy as np
import pytest
from pydicom import dcmread

import retrieval
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import load_volume
from dicomnode.research.scans import open_ct, read_nifti
from retrieval import Box, Location, Volume
from retrieval.sites.site_map import compute_site_region
from tests.prerequisites import require_data

NODULE = Box((106.03, -6.52, -234.0), (130.29, 21.61, -211.5))
KIDNEY_TUMOUR = Box((34.47, -11.63, 1313.0), (87.82, 47.65, 1364.0))


@pytest.fixture(scope="module")
def chest():
    return read_nifti(require_data("chest-scans/images/LIDC-IDRI-0053.nii.gz"))


def test_nodule_is_in_the_left_lung(chest):
    location = retrieval.compute_site_map(chest).locate(NODULE)
    assert (location.site, location.side) == ("lung", "left")
    assert retrieval.identify_site(chest, NODULE) == "lung"


def test_location_depends_on_neither_storage_order_nor_slab(chest):
    affine = chest.affine.copy()
    affine[:3, 3] = chest.to_mm((0, 0, chest.voxels.shape[2] - 1))
    affine[:3, 2] *= -1
    reordered = Volume(chest.voxels[:, :, ::-1].transpose(2, 0, 1), affine[:, [2, 0, 1, 3]])
    expected = retrieval.compute_site_map(chest).locate(NODULE)
    assert retrieval.compute_site_map(reordered, [NODULE]).locate(NODULE) == expected


def test_kidney_tumour_is_a_lesion_of_the_left_kidney():
    site_map = retrieval.compute_site_map(
        read_nifti(require_data("organs/images/KiTS-00045.nii.gz"))
    )
    assert site_map.locate(KIDNEY_TUMOUR) == Location("kidney", "left")
    assert site_map.find_normal_structure(KIDNEY_TUMOUR.corners) == ""


def test_crop_gives_the_right_site_or_none():
    crop = read_nifti(require_data("body-lesions/images/KiTS-00045_L1.nii.gz"))
    assert retrieval.identify_site(crop, KIDNEY_TUMOUR) in ("kidney", "")


@pytest.mark.parametrize("hu", [-1000, np.nan])
def test_volume_without_anatomy_has_no_site(hu):
    volume = Volume(np.full((40, 80, 80), hu, np.float32), np.diag([4, 4, 4, 1])[:, [2, 1, 0, 3]])
    assert retrieval.identify_site(volume, Box((150, 150, 70), (170, 170, 90))) == ""


@pytest.mark.parametrize(
    ("directory", "box", "side"),
    [
        ("ct/nlst-sybil/ct", Box((-7.4, -6.5, 1173), (14.2, 11.8, 1189)), "left"),
        ("ct/ibsi-lung", Box((-124.7, -29.9, -49.4), (-27.0, 66.8, 25.6)), "right"),
    ],
)
def test_lung_lesion_of_another_collection(directory, box, side):
    volume = open_ct(require_data(directory))(compute_site_region(box), 0)
    location = retrieval.compute_site_map(volume, [box]).locate(box)
    assert (location.site, location.side) == ("lung", side)


@pytest.mark.parametrize(
    ("directory", "lines"),
    [
        (
            "ct/nlst-sybil/ct",
            [
                [(-14.8, -13.2, 1150), (7.9, -13.2, 1150)],
                [(-40.0, -51.5, 1110), (-6.9, -51.5, 1110)],
                [(-4.3, 4.7, 1060), (18.3, 4.7, 1060)],
                [(-14.8, -28.4, 980), (7.9, -28.4, 980)],
            ],
        ),
        (
            "ct/crlm-1004",
            [
                [(-2.6, 26.9, -190), (16.6, 26.9, -190)],
                [(-1.3, 16.6, -230), (19.2, 16.6, -230)],
                [(8.9, -16.8, -330), (24.4, -16.8, -330)],
            ],
        ),
    ],
)
def test_line_across_the_aorta_is_no_lesion(directory, lines):
    box = Box.from_points(np.vstack(lines))
    site_map = retrieval.compute_site_map(
        open_ct(require_data(directory))(compute_site_region(box), 0)
    )
    assert [site_map.find_normal_structure(line) for line in lines] == ["great vessel"] * len(lines)


def test_mass_in_a_slab_is_a_liver_lesion():
    mass = Box((-158, -80, -146.25), (-60, 32, -118.75))
    images = [dcmread(path) for path in require_data("ct/hcc-two-phases").glob("*.dcm")]
    for phase in assemble_series(images).stacks:
        volume = load_volume(phase, {image.SOPInstanceUID: image for image in images}.get)
        site_map = retrieval.compute_site_map(volume)
        assert site_map.locate(mass).site == "liver"
        assert site_map.find_normal_structure([(-135, 28, -132.5), (-88, -72, -132.5)]) == ""

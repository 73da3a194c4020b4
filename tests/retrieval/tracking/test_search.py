import numpy as np
import pytest
from scipy import ndimage

import retrieval
from benchmarks.tracking_pairs import build_pair
from retrieval import Box, InputError, Volume
from retrieval.cases.nifti import read_nifti
from tests.prerequisites import require_data
from tests.retrieval.balls import reorient_volume


@pytest.fixture(scope="module")
def pair():
    """A semi-synthetic pair, in which lesions 2 (removed) and 3 (unchanged) are neighbours."""
    cases = retrieval.load_cases(require_data("lidc-cubes/lesions.csv"))
    nodules = [case for case in cases if 9 <= max(case.box.widths) <= 14][:4]
    scan = read_nifti(require_data("chest-scans/images/LIDC-IDRI-0078.nii.gz"))
    first, second, lesions = build_pair(scan, nodules, np.random.default_rng(0))
    assert [lesion.change for lesion in lesions] == ["unchanged", "doubled", "removed", "unchanged"]
    return first, second, lesions


def crop_slices(volume, low_mm, high_mm):
    return volume.crop(Box((-1000, -1000, low_mm), (1000, 1000, high_mm)))


def test_lesion_is_found_in_a_scan_of_any_orientation_and_its_growth_is_measured(pair):
    first, second, lesions = pair
    doubled = lesions[1]
    outline = retrieval.track_lesion(first, doubled.box, reorient_volume(second, (2, 0, 1), (0, 1)))
    assert np.linalg.norm(outline.box.centre - doubled.centre_mm) < 2.5
    earlier = retrieval.segment_lesion(first, [doubled.box.centre])
    assert retrieval.assess_change(earlier.volume_mm3, outline.volume_mm3, 100).kind == "grew"


def test_removed_lesion_is_not_matched_to_its_neighbour(pair):
    first, second, (*_, removed, neighbour) = pair
    assert retrieval.match_lesion(first, removed.box, second).status == "not there"
    match = retrieval.match_lesion(first, neighbour.box, second)
    assert match.is_sure and np.linalg.norm(match.centre_mm - neighbour.centre_mm) < 2.5


def test_scan_that_ends_before_the_lesion_or_shows_another_region_does_not_cover_it(pair):
    first, second, lesions = pair
    lesion = max(lesions, key=lambda lesion: lesion.centre_mm[2])
    lung_bases = crop_slices(second, -1000, lesion.centre_mm[2] - 25)
    liver = read_nifti(require_data("liver-two-dates/images/HCC_015_19981101.nii.gz"))
    for other in (lung_bases, liver):
        assert retrieval.match_lesion(first, lesion.box, other).status == "not covered"


def test_liver_lesion_that_another_phase_hides_is_unsure_and_not_absent():
    scan = read_nifti(require_data("liver-two-dates/images/HCC_015_19981101.nii.gz"))
    mean_hu = ndimage.uniform_filter(scan.voxels, 9)
    is_liver = (ndimage.minimum_filter(mean_hu, 9) > 70) & (
        ndimage.maximum_filter(mean_hu, 9) < 150
    )
    points_mm = scan.to_mm(np.argwhere(is_liver))
    centre_mm = points_mm[len(points_mm) // 2]
    box, marked = Box(centre_mm - 9, centre_mm + 9), Volume(scan.voxels.copy(), scan.affine)
    crop = marked.crop(box)
    distances_mm = crop.to_mm(np.moveaxis(np.indices(crop.voxels.shape), 0, -1)) - centre_mm
    crop.voxels[np.linalg.norm(distances_mm, axis=-1) < 9] -= 60
    unenhanced = Volume(np.where(scan.voxels > 0, scan.voxels / 2, scan.voxels), scan.affine)
    statuses = [retrieval.match_lesion(marked, box, s).status for s in (marked, scan, unenhanced)]
    assert statuses == ["found", "not there", "unsure"]


def test_featureless_scans_give_no_match_and_a_misplaced_box_is_refused():
    blank = Volume(np.full((30, 40, 40), -800, np.int16), np.eye(4))
    assert retrieval.track_lesion(blank, Box((10, 10, 10), (18, 18, 18)), blank) is None
    with pytest.raises(InputError, match="outside the scan"):
        retrieval.track_lesion(blank, Box((90, 90, 90), (99, 99, 99)), blank)

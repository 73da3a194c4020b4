"""`detect_nodules` with the shipped networks, on synthetic and real scans."""

import subprocess
import sys
from hashlib import sha256

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.detection import is_hit, iterate_cubes, match_lesion
from dicomnode.synthetic.archive import TUMOURS, generate_lesion_case, generate_petct_case
from retrieval import DEFAULT_MIN_SCORE, Box, InputError, Volume, detect_nodules
from retrieval.detection import DETECTOR_VERSION, detector, scanning
from retrieval.detection.scanning import Candidate
from retrieval.detection.stages import STAGES
from retrieval.model import SHIPPED_MODEL_DIRECTORY
from tests.prerequisites import require_data
from tests.retrieval.balls import AXIAL_AFFINE, make_ball, reorient_volume
from training.detection.dataset import TEST_FOLD, list_dicom_chests, list_read_chests


def assert_only_detection(ct, box):
    (detection,) = detect_nodules(ct, DEFAULT_MIN_SCORE)
    assert is_hit(detection, box)
    assert detection.box.iou(box) > 0.3


def test_the_version_holds_the_hash_of_the_weights():
    paths = [SHIPPED_MODEL_DIRECTORY / f"{stage.network_name}.onnx" for stage in STAGES]
    digest = sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    assert DETECTOR_VERSION.split("-")[1] == digest[:12]


def test_the_constants_import_no_numerical_library():
    script = "import sys, retrieval.detection; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", ["solid", "spiculated", "ground-glass", "calcified"])
@pytest.mark.parametrize("small", [True, False])
def test_a_synthetic_nodule_is_the_only_detection(kind, small):
    case = generate_lesion_case(3, kind, small=small)
    assert_only_detection(case.ct, case.box)


def test_a_synthetic_hilar_mass_is_one_detection():
    case = generate_petct_case(1, TUMOURS[2])
    best, *others = detect_nodules(case.ct, DEFAULT_MIN_SCORE)
    assert best.box.iou(case.box) > 0.5
    assert not any(other.box.compute_intersection_mm3(case.box) for other in others)


def test_detections_are_sorted_filtered_by_score_and_inside_the_scan():
    ct = generate_lesion_case(4, "solid").ct
    detections = detect_nodules(ct)
    scores = [detection.score for detection in detections]
    assert scores == sorted(scores, reverse=True)
    assert 0 < scores[-1] < scores[0] <= 1
    assert detect_nodules(ct, scores[0]) == detections[:1]
    for detection in detections:
        assert Box.from_points([*detection.box.corners, *ct.bounds.corners]) == ct.bounds


@pytest.mark.parametrize(("order", "flips"), [((2, 0, 1), (0,)), ((1, 2, 0), (1, 2))])
def test_the_storage_order_does_not_change_the_result(order, flips):
    ct, _ = make_ball(6)
    expected, actual = detect_nodules(ct)[0], detect_nodules(reorient_volume(ct, order, flips))[0]
    assert actual.score == pytest.approx(expected.score, abs=1e-3)
    assert actual.box.iou(expected.box) > 0.99


def test_a_nodule_is_found_in_an_oblique_scan():
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("xz", (25, 30), degrees=True).as_matrix()
    assert_only_detection(*make_ball(6, affine=rotation @ AXIAL_AFFINE))


def test_a_nodule_on_the_border_of_two_tiles_is_detected_once(monkeypatch):
    monkeypatch.setattr(scanning, "_MAX_TILE_SHAPE", np.array([24, 24, 24]))
    assert_only_detection(*make_ball(6))


def test_a_doubtful_mass_does_not_hide_a_likely_nodule_inside_it():
    mass = Candidate(0.5, np.zeros(3), np.full(3, 40.0))
    nodule, fragment = (
        Candidate(logit, np.full(3, 10 * logit - 20), np.full(3, 4.0)) for logit in (3.5, 1.0)
    )
    merged = detector._merge_masses([nodule, fragment], [mass])
    assert [(candidate.logit, candidate.width_mm) for candidate in merged] == [(3.5, 8), (1.0, 80)]


def test_padding_and_nan_count_as_air():
    ct, box = make_ball(6)
    voxels = ct.voxels.astype(np.float64)
    voxels[:, :3], voxels[:, :, :3] = np.nan, -3024
    assert_only_detection(Volume(voxels, ct.affine), box)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 60, 62), (2, 3, 62), (20, 1, 1)])
def test_a_degenerate_volume_of_clear_lung_has_no_detection(shape):
    assert detect_nodules(Volume(np.full(shape, -850), AXIAL_AFFINE), DEFAULT_MIN_SCORE) == []


@pytest.mark.parametrize("hu", [-1000, 40])
def test_no_network_runs_without_lung(monkeypatch, hu):
    monkeypatch.delattr(scanning, "load_network")
    assert detect_nodules(Volume(np.full((40, 400, 400), hu, np.int16), AXIAL_AFFINE)) == []


def test_invalid_arguments_are_refused():
    ct, _ = make_ball()
    with pytest.raises(InputError, match="min_score"):
        detect_nodules(ct, float("nan"))
    with pytest.raises(InputError, match="wider than a patient"):
        detect_nodules(Volume(ct.voxels, ct.affine * [1000, 1000, 1000, 1]))


def test_most_unseen_nodules_exceed_the_default_score():
    require_data("lidc-cubes")
    cubes = list(iterate_cubes([TEST_FOLD]))[::4]
    scores = [match_lesion(detect_nodules(ct), box)[0] for ct, box, _ in cubes]
    assert np.mean(np.greater(scores, DEFAULT_MIN_SCORE)) >= 0.75


@pytest.mark.parametrize(
    "patient_id",
    ["LIDC-IDRI-0078", "Lung_Dx-A0010", "Lung_Dx-G0007", "ACRIN-NSCLC-FDG-PET-042", "101287", "1"],
)
def test_the_lesions_of_a_real_chest_are_found_among_few_detections(patient_id):
    directory = require_data()
    chests = [*list_read_chests(directory), *list_dicom_chests(directory, non_commercial=True)]
    (chest,) = [chest for chest in chests if chest.patient_id == patient_id]
    detections = detect_nodules(chest.read_ct(), DEFAULT_MIN_SCORE)
    assert all(match_lesion(detections, lesion)[1] > 0.1 for lesion in chest.lesions)
    assert len(detections) <= len(chest.lesions) + 8  # some scans have unmarked lesions

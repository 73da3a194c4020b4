import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import retrieval
from retrieval import InputError, Volume
from tests.nifti_files import save_ball, save_nifti, write_table
from tests.prerequisites import require_data

EXAMPLE = Path(__file__).parents[3] / "examples/compare_descriptors.py"


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Twelve synthetic balls, whose class shows in their density and not in their size."""
    directory, rows = tmp_path_factory.mktemp("cases"), []
    for n in range(12):
        image, mask = f"images/{n}.nii.gz", f"masks/{n}.nii.gz"
        save_ball(directory / image, directory / mask, 5 + n // 2 * 0.6, (40, -500)[n % 2])
        label = ("Solid", "Faint")[n % 2]
        rows.append({"image": image, "mask": mask, "patient": f"SYN{n}", "label": label})
    return write_table(directory / "lesions.csv", rows)


def test_manifest_and_directory_give_the_same_lesions(manifest):
    listed, found = retrieval.load_cases(str(manifest)), retrieval.load_cases(manifest.parent)
    assert {c.image_path: c.box for c in listed} == {c.image_path: c.box for c in found}
    first = listed[0]
    assert (len(listed), listed.problems, first.patient, first.label) == (12, [], "SYN0", "solid")
    assert retrieval.measure_mask(first.volume, first.mask).mean_hu == pytest.approx(-50, abs=90)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("imagesTr/a_1.nii.gz", "labelsTr/a_1.nii.gz"),
        ("imagesTr/a_1_0000.nii.gz", "labelsTr/a_1.nii.gz"),
        ("A_1.nii", "A_1_Mask.nii.gz"),
        ("volume-7.nii", "segmentation-7.nii"),
        ("case_1/imaging.nii.gz", "case_1/segmentation.nii.gz"),
    ],
)
def test_directory_layouts(tmp_path, image, mask):
    save_ball(tmp_path / image, tmp_path / mask)
    (tmp_path / "._resource_fork.nii").write_bytes(b"\0")
    [case] = retrieval.load_cases(tmp_path)
    assert case.image_path == tmp_path / image


def test_mask_is_split_into_lesions_and_needs_a_value_if_it_has_several(tmp_path):
    labels = np.zeros((40, 40, 40), np.int16)
    labels[2:38, 2:38, 2:38] = 1  # the organ
    labels[5:10, 5:10, 5:10] = labels[20:30, 20:30, 20:30] = 2
    labels[31, 25, 25] = labels[35, 5, 35] = 2  # a voxel beside a lesion, and one far from both
    save_nifti(Volume(labels * 50, np.eye(4)), tmp_path / "a.nii")
    save_nifti(Volume(labels, np.eye(4)), tmp_path / "a_seg.nii")
    with pytest.raises(InputError, match="values from 1 to 2: give the lesions' mask_value"):
        retrieval.load_cases(tmp_path)
    cases = retrieval.load_cases(tmp_path, mask_value=2)
    assert [int(case.mask.voxels.sum()) for case in cases] == [1001, 125]


def test_bad_rows_are_listed_with_their_cause(tmp_path):
    box = save_ball(tmp_path / "a.nii", tmp_path / "a_mask.nii")
    (tmp_path / "text.nii").write_text("not an image")
    names = "x_min", "y_min", "z_min", "x_max", "y_max", "z_max"
    good = {
        "image": "a.nii",
        "patient": "SYN1",
        **dict(zip(names, box.low + box.high, strict=True)),
    }
    distant = {"x_min": 900, "x_max": 910}
    changes = [{}, {"image": "absent.nii"}, {"image": "text.nii"}, {"patient": ""}, {"x_min": "?"}]
    changes += [distant, distant | {"mask": "a_mask.nii"}]
    with pytest.warns(UserWarning, match="6 skipped"):
        cases = retrieval.load_cases(write_table(tmp_path / "a.csv", [good | c for c in changes]))
    assert [case.box for case in cases] == [box]
    causes = "missing image", "not a readable NIfTI", "patient is empty", "x_min is not a number"
    causes += "outside the scan", "misses the mask"
    for row, (problem, cause) in enumerate(zip(cases.problems, causes, strict=True), 3):
        assert cause in problem and f"row {row} of a.csv" in problem


def test_evaluate_scores_a_matrix_as_it_scores_the_method(manifest):
    cases, size = retrieval.load_cases(manifest), retrieval.method("size")
    distances = size.compute_pairwise_distances([size.describe(c.volume, c.box) for c in cases])
    assert retrieval.evaluate(cases, distances) == retrieval.evaluate(cases, "SIZE")
    labels = np.array([case.label for case in cases])
    assert retrieval.evaluate(cases, 1.0 * (labels[:, None] != labels))["MAP"].mean == 1
    with pytest.raises(InputError, match=r"shape \(12, 12\), not \(12, 3\)"):
        retrieval.evaluate(cases, distances[:, :3])


def test_example_runs(manifest):
    output = subprocess.check_output([sys.executable, EXAMPLE, manifest], text=True)
    scores = {line.split()[0]: float(line.split()[2]) for line in output.splitlines()}
    assert min(scores["histogram"], scores["comb"], scores["nodule"]) > scores["chance"]


def test_real_masks_fill_their_stated_boxes():
    cases = retrieval.load_cases(require_data("body-lesions/lesions.csv"))
    assert len(cases) == 7 and {"liver", "kidney"} <= {case.site for case in cases}
    assert all(case.box.iou(case.mask.bounds) > 0.9 for case in cases)

from pathlib import Path

import nibabel
import numpy as np
import openpyxl
import pytest

import retrieval
from dicomnode.research.manifest import read_manifest
from dicomnode.research.scans import read_petct
from dicomnode.synthetic.archive import generate_petct_case
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, save_datasets
from retrieval import InputError
from retrieval.cases.nifti import read_nifti
from tests.retrieval.balls import make_ball


def test_nifti_and_dicom_give_the_same_lesion(rows, write_table, tmp_path):
    ct, box = make_ball(5, seed=0)
    save_datasets(build_ct_series(ct, SyntheticStudy.from_name(1)), tmp_path / "scans" / "one")
    rows.append(rows[0] | {"image": "scans\\one"})
    cases, comb = read_manifest(write_table(rows)).cases, retrieval.method("comb")
    for case in (cases[0], cases[-1]):
        np.testing.assert_allclose(comb.describe_case(case), comb.describe(ct, box), atol=1e-3)


def test_directory_with_two_series_requires_series_column(rows, write_table, tmp_path):
    study = SyntheticStudy.from_name(1)
    for number, hu in ((1, 40), (2, 300)):
        save_datasets(
            series := build_ct_series(make_ball(5, hu)[0], study, number=number), tmp_path / "two"
        )
    rows[0]["image"] = "two"
    with pytest.raises(InputError, match=r"holds 2 CT volumes.*row 2"):
        read_manifest(write_table(rows))
    rows[0]["series"] = series[0].SeriesInstanceUID
    assert read_manifest(write_table(rows)).cases[0].load()[0].voxels.max() > 250


def test_petct_is_read_from_study_directory(tmp_path):
    case = generate_petct_case(1, small=True)
    save_datasets(case.datasets, tmp_path)
    ct, suv = read_petct(tmp_path, tmp_path)
    np.testing.assert_array_equal(ct.voxels.clip(-1000), case.ct.voxels.clip(-1000))
    np.testing.assert_allclose(suv.voxels, case.suv.voxels, atol=0.01)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": "SYN002.nii"}, "missing image"),
        ({"image": "x" * 5000}, "missing image"),
        ({"image": "cases.csv"}, "neither NIfTI"),
        ({"patient": ""}, "patient is empty"),
        ({"x_max": "wide"}, "x_max is not a number"),
        ({"y_min": 90}, "y_min exceeds y_max"),
        ({"z_min": 40, "z_max": 44}, "outside the scan"),
        ({"rating_edge": 99}, "is 99, and ratings are steps"),
        ({"z_max": 1e6}, "wider than a patient"),
    ],
)
def test_invalid_row_error_names_row_and_cause(rows, write_table, cells, message):
    rows[2] |= cells
    with pytest.raises(InputError, match=rf"{message}.*\(row 4 of cases.csv\)$") as error:
        read_manifest(write_table(rows))
    assert "SYN" not in str(error.value)


@pytest.mark.parametrize(
    ("cells", "message"),
    [({"label": "solid"}, "one class only"), ({"patient": "SYN001"}, "too few patients")],
)
def test_uninformative_manifest_is_refused(rows, write_table, cells, message):
    with pytest.raises(InputError, match=rf"^{message}.*cases.csv"):
        read_manifest(write_table([row | cells for row in rows]))


def test_nifti_validation_and_unit_conversion(rows, tmp_path):
    path, voxels = tmp_path / "odd.nii", np.zeros((4, 4, 4, 1), np.uint8)
    path.write_bytes(Path(rows[0]["image"]).read_bytes()[:9000])
    with pytest.raises(InputError, match="not a readable NIfTI"):
        read_nifti(path)
    for image, message in (
        (nibabel.Nifti1Image(voxels, None), "no sform or qform"),
        (nibabel.Nifti1Image(voxels.repeat(2, axis=3), np.eye(4)), "not one volume"),
    ):
        nibabel.save(image, path)
        with pytest.raises(InputError, match=message):
            read_nifti(path)
    image = nibabel.Nifti1Image(voxels, np.diag([0.001, 0.002, 0.003, 1]))
    image.header.set_xyzt_units("meter")
    nibabel.save(image, path)
    np.testing.assert_allclose(read_nifti(path).to_mm((1, 1, 1)), (-1, -2, 3), rtol=1e-6)


def test_nifti_in_other_units_is_refused(rows, write_table, tmp_path, save_nifti):
    ct, _ = make_ball(5, 40)
    mask, becquerels = (
        save_nifti(retrieval.Volume(np.float32((ct.voxels < -400) * top), ct.affine), tmp_path / to)
        for top, to in ((1, "mask.nii"), (3000, "pet.nii"))
    )
    with pytest.raises(InputError, match="not in SUVbw"):
        read_petct(Path(rows[0]["image"]), Path(becquerels))
    rows[0]["image"] = mask
    with pytest.raises(InputError, match=r"not in HU.*row 2"):
        read_manifest(write_table(rows))


def test_only_columns_named_as_ratings_are_ratings(rows, write_table):
    for n, row in enumerate(rows[1:]):
        row |= {"Rating edge": n % 3, "texture": n % 2, "age": 50 + n}
    rows[0]["label"], rows[1]["label"] = "N/A", " Faint"
    cases = read_manifest(write_table(rows))
    assert cases.truth.rating_names == ("texture", "ratingedge")
    assert np.isnan(cases.truth.ratings[0]).all()
    assert cases.truth.labels[:4].tolist() == ["", "faint", "solid", "faint"]
    assert "not used: age." in cases.notes[0]


@pytest.fixture
def read_pair_scores(rows, write_table):
    manifest = write_table([row | {"id": f"{n:03}"} for n, row in enumerate([*rows, rows[9]])])
    return lambda *pairs: read_manifest(manifest, write_table(pairs, "pairs.csv")).truth.pairs


def test_pairs_are_named_by_id_or_image_and_averaged(rows, read_pair_scores):
    scores = [("001", "000", 100), (rows[0]["image"], "001", 50), ("002", "000", 0)]
    assert read_pair_scores(*({"a": a, "b": b, "score": s} for a, b, s in scores)) == {
        (0, 1): 75,
        (0, 2): 0,
    }
    words = {"a": "000", "b": "001", "similar": "Yes"}, {"a": "000", "b": "002", "similar": "no"}
    assert read_pair_scores(*words) == {(0, 1): 100, (0, 2): 0}


def test_an_unread_sheet_of_a_pairs_file_is_named(rows, write_table, tmp_path):
    workbook = openpyxl.Workbook()
    images = [row["image"] for row in rows]
    for cells in (["a", "b", "score"], [*images[:2], 100], [*images[1:3], 0]):
        workbook.active.append(cells)
    workbook.create_sheet("reader 2").append(["a", "b", "grade"])
    workbook.save(tmp_path / "pairs.xlsx")
    [note] = read_manifest(write_table(rows), tmp_path / "pairs.xlsx").notes
    assert note.startswith("Sheet 'reader 2' of pairs.xlsx was not read")


def test_invalid_pair_error_names_row_and_cause(rows, read_pair_scores):
    for cells, message in (
        ({"b": "1", "score": 0}, "case b is no id or image.*row 2"),
        ({"b": rows[9]["image"], "score": 0}, "names 2 rows.*row 2"),
        ({"b": "001", "score": 101}, "not from 0 to 100.*row 2"),
        ({"b": "001", "similar": "maybe"}, "yes or no.*row 2"),
        ({"b": "001", "similar": "yes"}, "one class only.*pairs.csv"),
    ):
        with pytest.raises(InputError, match=message):
            read_pair_scores({"a": "000"} | cells)


def test_scan_listed_under_two_patients_is_reported(rows, write_table):
    assert not read_manifest(write_table([*rows, rows[0]])).notes
    [note] = read_manifest(write_table([*rows, rows[0] | {"patient": "SYN999"}])).notes
    assert "rows 2 and 22" in note


def test_every_sheet_of_a_manifest_is_read_or_named(rows, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported from the registry"])
    for title, part, step in (("first", rows[:12], 1), ("second", rows[12:], -1)):
        worksheet = workbook.create_sheet(title)
        for cells in (part[0], *(row.values() for row in part)):
            worksheet.append(list(cells)[::step])
    workbook.save(tmp_path / "cases.xlsx")
    collection = read_manifest(tmp_path / "cases.xlsx")
    assert collection.truth.labels.tolist() == [row["label"] for row in rows]
    [note] = collection.notes
    assert note.startswith("Sheet 'Sheet' of cases.xlsx was not read")
    workbook["second"]["B3"] = "wide"
    workbook.save(tmp_path / "cases.xlsx")
    with pytest.raises(InputError, match=r"row 3 of sheet 'second' of cases\.xlsx"):
        read_manifest(tmp_path / "cases.xlsx")

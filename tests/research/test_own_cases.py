"""Collections and calipers go in through `import`, and come out through `export`."""

import csv
import json

import numpy as np
import pytest

from dicomnode.research.collection_images import build_collection_image
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.patients import must_share_patient
from dicomnode.synthetic.datasets import save_datasets
from retrieval import InputError
from tests.local_node import create_marked_study
from tests.nifti_files import save_ball, write_table
from tests.rendering.validators import list_dciodvfy_errors
from tests.retrieval.balls import make_ball, reorient_volume
from tests.routing.helpers import RoutingNode

BOX_COLUMNS = "x_min", "y_min", "z_min", "x_max", "y_max", "z_max"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with RoutingNode(tmp_path_factory.mktemp("site"), more='methods = ["nodule", "comb"]') as node:
        yield node


def run_json(site, *arguments):
    return json.loads(site.run_command(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("collection")
    save_ball(directory / "a.nii.gz", directory / "a_mask.nii.gz", 9)
    box = save_ball(directory / "b.nii.gz", directory / "unused.nii.gz", 8)
    corners = dict(zip(BOX_COLUMNS, box.low + box.high, strict=True))
    rows = [
        {"image": "a.nii.gz", "mask": "a_mask.nii.gz", "patient": "7", "label": "Hamartoma"},
        {"image": "b.nii.gz", "patient": "8", "label": "=cmd()", **corners},
        {"image": "absent.nii", "patient": "9", **corners},
        {"image": "b.nii.gz", "patient": "8", "label": "x" * 501, **corners},
    ]
    return write_table(directory / "lesions.csv", rows)


@pytest.fixture(scope="module")
def imported(site, manifest):
    return run_json(
        site, "import", manifest, "--collection", "Atlas", "--labelled-by", "Its readers"
    )


def test_collection_is_indexed_with_its_masks_and_labels_and_bad_rows_are_listed(site, imported):
    failure, label_failure = imported["failed"]
    assert "label is over" in label_failure and "row 5" in label_failure
    assert imported["cases"] == 2 and "missing image" in failure and "row 4" in failure
    lesions = [row for row in run_json(site, "lesions")["lesions"] if row["source"] == "collection"]
    [outlined] = [row for row in lesions if row["outcome"]["class"] == "benign"]
    assert len(lesions) == 2 and all(row["confirmed"] for row in lesions)
    assert outlined["volume_mm3"] == pytest.approx(4 / 3 * np.pi * 9**3 * 0.72, rel=0.05)


def test_importing_again_adds_nothing(site, manifest, imported):
    before = run_json(site, "lesions")
    again = run_json(
        site, "import", manifest, "--collection", "Atlas", "--labelled-by", "Its readers"
    )
    assert (again["stored"], again["repeats"], run_json(site, "lesions")) == (0, 2, before)


def test_hits_name_their_collection_whose_patients_are_not_the_hospital_s(site, imported):
    study, images, marks, _ = create_marked_study("Query", kind="solid", patient_id="8")
    site.receive_live(*images, marks)
    [hit] = run_json(site, "similar", marks.SOPInstanceUID)["hits"]  # patient 8 may be the same
    assert "Atlas" in json.dumps(hit) and "Its readers" in json.dumps(hit)
    with site.node.store.read() as txn:
        own = STUDIES.require(txn, study.uid)
        assert [s.uid for s in STUDIES.values(txn) if must_share_patient(txn, own, s)] == [own.uid]


def test_calipers_become_lesions_whether_their_images_come_before_or_after(site, tmp_path):
    rows, studies = [], [create_marked_study(f"Caliper{n}", n, "solid") for n in range(2)]
    for _, images, _, box in studies:
        half_px = box.widths[0] / 2 / 1.1
        points = {"X1": 32 - half_px, "Y1": 32, "X2": 32 + half_px, "Y2": 32}
        rows.append({"SOP Instance UID": images[len(images) // 2].SOPInstanceUID, **points})
    rows += [rows[0] | change for change in ({"X2": 900}, {"SOP Instance UID": "1.2E+39"})]
    site.receive_live(*studies[0][1])
    result = run_json(site, "import", write_table(tmp_path / "calipers.csv", rows))
    assert (result["calipers"], result["waiting_calipers"]) == (2, 1)
    assert "not a UID" in result["failed"][0] and "outside the image" in result["failed"][1]
    save_datasets(studies[1][1], tmp_path / "archive")
    site.run_command("backfill", tmp_path / "archive")
    for study, _, _, box in studies:
        [lesion] = run_json(site, "lesions", "--study", study.uid)["lesions"]
        assert (lesion["source"], lesion["confirmed"]) == ("reader", True)
        assert lesion["long_axis_mm"] == pytest.approx(max(box.widths[:2]), rel=0.25)


def test_export_has_no_identifier_and_omits_excluded_patients(site, imported, tmp_path):
    kept, excluded = (create_marked_study(name, issuer="HOSPITAL") for name in ("Kept", "Excluded"))
    site.receive_live(*kept[1], kept[2], *excluded[1], excluded[2])
    site.run_command("exclude", "add", "--patient", excluded[0].patient_id)
    result = run_json(site, "export", tmp_path / "export")
    text = (tmp_path / "export/lesions.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    assert len(rows) == result["lesions"] == len(run_json(site, "lesions")["lesions"]) - 1
    assert not any(value in text for value in ("2.25.", "Kept", "SYN", kept[0].date, "cmd"))
    assert kept[0].uid in site.run_command("audit", "--action", "export", "--json").stdout
    assert "benign" in {row["outcome_class"] for row in rows}
    assert len(np.load(tmp_path / "export/nodule.npy")) == len(rows)
    with pytest.raises(InputError, match="new or empty directory"):
        site.run_command("export", tmp_path / "export")


def test_image_is_valid_dicom(tmp_path):
    assert list_dciodvfy_errors(build_collection_image(make_ball()[0], "A", "1"), tmp_path) == []


def test_image_does_not_depend_on_the_order_of_its_axes():
    ct, _ = make_ball()
    images = [
        build_collection_image(v, "A", "1") for v in (ct, reorient_volume(ct, (2, 0, 1), (1,)))
    ]
    assert images[0] == images[1]

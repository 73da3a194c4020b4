"""`dicomnode inspect` and `inspect_paths`."""

import json
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from pydicom.encaps import encapsulate, get_frame

from dicomnode.inspection.inspector import inspect_paths
from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.rendering.panel import MARK_COLOUR
from dicomnode.synthetic.datasets import SyntheticStudy, derive_uid, save_datasets
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box
from tests.annotations.drawing import REPLACED, add_predecessor
from tests.imaging.phantoms import encode_images, make_ct, make_noise, make_pet, set_attributes
from tests.prerequisites import require_data

BOX = Box((0.5, 0.5, 4.5), (4.5, 3.5, 13.5))


@pytest.fixture(scope="module")
def inspect_as_json():
    with closing(WorkerPool(1)) as workers:
        yield lambda *paths: inspect_paths(paths, workers).to_json()


def run_inspect_command(*arguments, cwd):
    command = [sys.executable, "-m", "dicomnode", "inspect", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def save_marked_pet_ct(directory):
    images = make_ct()
    return save_datasets(
        [*images, *make_pet(8), build_report(images, BOX, finding="Nodule")], directory
    )


def test_json_holds_volumes_pairs_lesions_and_problems_and_nothing_is_stored(tmp_path):
    save_marked_pet_ct(tmp_path / "scans")
    save_datasets(make_pet(number=3, PatientWeight=None), tmp_path / "scans")
    result = run_inspect_command("scans", "--json", "--png", "boxes.png", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    output = json.loads(result.stdout)
    volumes = {v["modality"]: (v["shape"], v["min"], v["max"]) for v in output["volumes"]}
    assert volumes == {
        "CT": ([8, 6, 7], make_noise().voxels.min(), make_noise().voxels.max()),
        "PT": ([8, 6, 7], 2, 2),
    }
    assert [x["box"] for x in output["lesions"]] == [pytest.approx([*BOX.low, *BOX.high])]
    assert [pair["pet_series"] for pair in output["pairs"]] == [make_pet()[0].SeriesInstanceUID]
    assert any("uptake time 110.0 min" in note for note in output["notes"])
    assert ["PatientWeight" in problem for problem in output["problems"]] == [True]
    assert (np.asarray(Image.open(tmp_path / "boxes.png")) == MARK_COLOUR).all(axis=-1).any()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["boxes.png", "scans"]


def test_the_table_matches_the_json_and_names_no_patient(tmp_path):
    save_marked_pet_ct(tmp_path)
    text = run_inspect_command(".", cwd=tmp_path).stdout
    for expected in ("8 × 6 × 7", "2.00 to 2.00 SUVbw", "0.5 0.5 4.5 4.5 3.5 13.5", "goes with"):
        assert expected in text
    assert text.endswith("Volumes: 2. Lesions: 1. Problems: 0.\n")
    assert "Reading" not in text  # the patient's name and ID


def test_a_missing_path_is_one_line(tmp_path):
    result = run_inspect_command("typo", "--json", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "dicomnode: no such file or directory: typo\n"


def test_every_skipped_file_is_listed_with_its_reason(inspect_as_json, tmp_path):
    first, second, *_ = save_datasets(make_ct(), tmp_path / "a")
    shutil.copy(first, tmp_path / "copy")
    save_datasets(
        set_attributes(make_ct()[1:2], SeriesInstanceUID=derive_uid("other")), tmp_path / "clash"
    )
    save_datasets(make_ct(number=5, SOPClassUID="1.2.840.10008.5.1.4.1.1.4"), tmp_path / "mr")
    (tmp_path / "readme").write_text("not DICOM")
    (tmp_path / "stub").write_bytes(second.read_bytes()[:200])
    output = inspect_as_json(tmp_path)
    assert len(output["volumes"]) == 1
    for lines, reasons in (
        (output["notes"], ["not a DICOM file", "a copy of", "MR Image Storage"]),
        (output["problems"], ["but other content", "stub"]),
    ):
        assert all(reason in line for reason, line in zip(reasons, lines, strict=True))


def test_a_mark_without_its_images_is_a_problem(inspect_as_json, tmp_path):
    [path] = save_datasets([build_report(make_ct(), BOX)], tmp_path)
    [problem] = inspect_as_json(path)["problems"]
    assert problem.startswith(str(path))


def test_a_mark_filed_in_another_study_finds_its_images(inspect_as_json, tmp_path):
    images = make_ct()
    marks = set_attributes(
        [build_report(images, BOX)], StudyInstanceUID=SyntheticStudy.from_name("Other").uid
    )
    save_datasets(images + marks, tmp_path)
    assert [x["study"] for x in inspect_as_json(tmp_path)["lesions"]] == [
        images[0].StudyInstanceUID
    ]


def test_a_corrected_report_replaces_its_predecessor(inspect_as_json, tmp_path):
    images, moved = make_ct(), Box((0.5, 0.5, 16.5), (2.5, 2.5, 22.5))
    before, after = build_report(images, BOX), build_report(images, moved, number=101)
    add_predecessor(after, before, REPLACED)
    save_datasets([*images, before, after], tmp_path)
    assert [x["annotations"] for x in inspect_as_json(tmp_path)["lesions"]] == [
        [after.SOPInstanceUID]
    ]


def test_a_decoder_crash_affects_only_one_slice(inspect_as_json, tmp_path):
    images = encode_images(make_ct(), "JPEG lossless", tmp_path / "work")
    stream = bytearray(get_frame(images[2].PixelData, 0))
    stream[stream.index(b"\xff\xc3") + 4] = (
        40  # an impossible precision, on which some decoders crash
    )
    images[2].PixelData = encapsulate([bytes(stream)])
    save_datasets([*images, *make_pet(8)], tmp_path / "scans")
    output = inspect_as_json(tmp_path / "scans")
    [problem] = output["problems"]
    assert images[2].SOPInstanceUID in problem
    rest = np.delete(make_noise().voxels, 2, axis=0)
    assert {v["modality"]: v["max"] for v in output["volumes"]} == {"CT": rest.max(), "PT": 2}


def test_a_real_structure_set_is_one_lesion_on_its_ct(inspect_as_json):
    output = inspect_as_json(require_data("ct/ibsi-lung"))
    [lesion] = output["lesions"]
    assert lesion["box"] == pytest.approx([-124.7, -29.9, -49.4, -27.0, 66.8, 25.6], abs=1.6)
    assert [volume["shape"] for volume in output["volumes"]] == [[60, 201, 204]]
    assert not output["problems"]

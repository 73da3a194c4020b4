"""`dicomnode inspect` on reports."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from pydicom import uid

from dicomnode.inspection.inspector import inspect_paths
from dicomnode.jobs.worker_pool import WorkerPool
from tests.prerequisites import require_data
from tests.reports.test_readers import (
    FINDING,
    build_item,
    build_obx,
    build_oru,
    build_pdf,
    build_sr,
)


@pytest.fixture(scope="module")
def inspect_as_json():
    with closing(WorkerPool(1)) as workers:
        yield lambda *paths: inspect_paths(paths, workers).to_json()


def test_the_command_shows_mentions_and_the_outcome_of_a_final_report(tmp_path):
    diagnosis = build_obx("Lung, left, wedge: Xyzoma.", "22637-3")
    messages = [build_oru(build_obx()), build_oru(diagnosis), build_oru(diagnosis, f25="P")]
    (tmp_path / "feed.hl7").write_bytes(b"\r".join([*messages, b"MSH|^~\\&|"]))
    (tmp_path / "site.toml").write_text("[diagnoses.Hamartoma]\nphrases = ['xyzoma']")
    command = [
        sys.executable,
        "-m",
        "dicomnode",
        "inspect",
        "feed.hl7",
        "--vocabulary",
        "site.toml",
    ]
    result = json.loads(subprocess.check_output([*command, "--json"], cwd=tmp_path))
    radiology, final, preliminary = result["reports"]
    keys = ("kind", "patient_id", "accession_number", "text", "outcome")
    assert [radiology[key] for key in keys] == ["radiology", "P1", "A1", FINDING, None]
    assert radiology["mentions"][0]["images"] == [{"series": 3, "image": 45, "last_image": None}]
    expected = {"term": "Hamartoma", "class": "benign", "basis": "pathology"}
    assert expected.items() <= final["outcome"].items()
    assert preliminary["outcome"] is None
    assert result["problems"] == ["feed.hl7: message 4: MSH-9 is not a message type"]
    table = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "nodule, 8 mm, series 3 image 45" in table
    assert "Hamartoma (benign)" in table


def test_dicom_reports_are_read(tmp_path, inspect_as_json):
    uids = {"StudyInstanceUID": "1", "SeriesInstanceUID": "1.1"}
    pdf = {"SOPClassUID": uid.EncapsulatedPDFStorage, "EncapsulatedDocument": build_pdf()}
    datasets = [
        build_sr(build_item("TEXT", "Finding", TextValue=FINDING), **uids),
        build_sr(SOPInstanceUID="1.3", **pdf, **uids),
    ]
    for number, dataset in enumerate(datasets):
        dataset.ensure_file_meta()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.save_as(tmp_path / f"{number}.dcm", enforce_file_format=True)
    result = inspect_as_json(tmp_path)
    assert [report["mentions"][0]["size_mm"] for report in result["reports"]] == [8, 8]
    assert not result["problems"]


def test_every_real_sample_is_understood_or_skipped_with_its_cause(inspect_as_json):
    directories = [require_data("reports/hl7"), require_data("reports/fhir")]
    result = inspect_as_json(*directories)
    by_name = {Path(report["file"]).name: report for report in result["reports"]}
    paths = [p for d in directories for p in d.rglob("*") if p.suffix in (".hl7", ".json")]
    assert not result["problems"]
    assert (len(paths), len(by_name)) == (56, 40)
    for path in paths:
        assert path.name in by_name or any(note.startswith(str(path)) for note in result["notes"])
    assert {name: r["outcome"]["term"] for name, r in by_name.items() if "naaccr" in name} == {
        "naaccr-adrenal-synoptic.hl7": "Adrenal cortical carcinoma",
        "naaccr-ft-br.hl7": "Invasive ductal carcinoma",
        "naaccr-obr15.hl7": "Invasive ductal carcinoma",
        "naaccr-spm.hl7": "Invasive ductal carcinoma",
        "naaccr-sub-ids.hl7": "Invasive ductal carcinoma",
        "naaccr-thyroid.hl7": "Papillary thyroid carcinoma",
    }
    (specimen,) = by_name["joe-z058.path.json"]["specimens"]
    assert (specimen["term"], specimen["side"], specimen["lobe"]) == (
        "Adenocarcinoma",
        "left",
        "upper",
    )
    mentions = by_name["andy-5072.petct959.json"]["mentions"]
    assert [(m["site"], m["size_mm"]) for m in mentions] == [("lung", 28), ("lymph node", 20)]

"""Real chests without marks, from Orthanc: their nodules are found, and then cost little disk."""

import csv
from collections import defaultdict

import numpy as np
import pytest
from pydicom import dcmread

from dicomnode.labels.lesion_reviews import review_lesion, undo_review
from dicomnode.maintenance.status import get_status
from dicomnode.search.answer_objects import render_contact_sheet
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.reindexing import adopt_models
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from retrieval import Box
from retrieval.cases.nifti import read_nifti
from tests.maintenance.helpers import InProcessService, is_idle, run_json_command
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.prerequisites import require_data

SYBIL_NODULE = Box((-7.4, -6.5, 1173), (14.2, 11.8, 1189))
MIN_READER_COUNT = 3  # as in LUNA16
MAX_STUDY_BYTES = 3_000_000


def upload_chests(pacs):
    """Upload the scans with no hint of their body part, and return their findings by study UID."""
    sybil_paths = sorted(require_data("ct/nlst-sybil/ct").glob("*.dcm"))
    pacs.upload(*sybil_paths)
    findings = {dcmread(sybil_paths[0]).StudyInstanceUID: [SYBIL_NODULE]}
    rows_by_image = defaultdict(list)
    with require_data("chest-scans/findings.csv").open() as file:
        for row in csv.DictReader(file):
            rows_by_image[row["image"]].append(row)
    for name, rows in rows_by_image.items():
        study = SyntheticStudy.from_name(rows[0]["patient"])
        images = build_ct_series(read_nifti(require_data("chest-scans") / name), study)
        for image in images:
            for keyword in ("BodyPartExamined", "SeriesDescription", "StudyDescription"):
                image.pop(keyword, None)
        pacs.upload(*images)
        findings[study.uid] = [
            Box(*([float(row[f"{axis}_{end}"]) for axis in "xyz"] for end in ("min", "max")))
            for row in rows
            if row["kind"] == "mass" or int(row["reader_count"]) >= MIN_READER_COUNT
        ]
    return findings


def is_found(finding, lesions):
    centres = (np.reshape(lesion["box"], (2, 3)).mean(axis=0) for lesion in lesions)
    return any(
        (finding.low <= centre).all() and (centre <= finding.high).all() for centre in centres
    )


@pytest.mark.timeout(1200)
def test_nodules_of_an_unmarked_archive_are_listed_and_outlast_their_images(tmp_path):
    with Orthanc(tmp_path / "pacs", {"DICOMNODE": 1}, SyncStorageArea=False) as pacs:
        findings = upload_chests(pacs)
        settings = format_peer_settings("PACS", pacs.port) + "[disk]\nkeep_hours = 0\n"
        served = InProcessService(
            tmp_path, settings, methods='methods = ["nodule"]\n', detection=True
        )
        report = run_json_command(served.config, "backfill", "PACS", "--rate", "0")

    assert (report["found"]["chest_cts"], report["skipped"]) == (len(findings), {})
    assert report["problems"] == []
    lesions = run_json_command(served.config, "lesions")["lesions"]
    assert {(lesion["source"], lesion["confirmed"]) for lesion in lesions} == {("detector", False)}
    missed = [
        (study_uid, finding)
        for study_uid, boxes in findings.items()
        for finding in boxes
        if not is_found(finding, [lesion for lesion in lesions if lesion["study"] == study_uid])
    ]
    assert missed == []

    sizes = [sum(f.stat().st_size for f in d.iterdir()) for d in served.data.glob("objects/*/*")]
    assert len(sizes) == len(findings) and max(sizes) < MAX_STUDY_BYTES - 200_000  # the catalogue's
    with served:
        assert adopt_models(served.node.store, ["nodule", "size"]) == len(findings)
        served.wait_until(is_idle)
        answer = served.local.search_similar(lesions[0]["uid"], method="size", unconfirmed=True)
        assert answer.hits and render_contact_sheet(served.node, answer).startswith(b"\x89PNG")
        for lesion, decision in zip(lesions, ("confirm", "reject"), strict=False):
            review = review_lesion(served.node.store, lesion["uid"], decision, "test")
            served.wait_until(is_idle)
            assert get_status(served.node.store).detections == len(lesions) - 1
            undo_review(served.node.store, lesion["study"], review.id, "test")
            served.wait_until(is_idle)
        assert [problem for problem in served.list_problems() if "PACS" not in problem] == []
        with served.node.store.read() as txn:
            assert not INSTANCES.count(txn)
    assert run_json_command(served.config, "lesions")["lesions"] == lesions

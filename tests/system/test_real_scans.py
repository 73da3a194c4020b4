"""The whole path on real scans, driven by DCMTK: C-STORE in, ranked studies and KOSs out."""

import csv
import json
import subprocess
from itertools import chain

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread

from dicomnode.research.scans import read_petct
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, build_pet_series
from dicomnode.synthetic.reports import build_report
from retrieval import Box, Volume
from retrieval.cases.nifti import read_nifti
from tests.prerequisites import require_data, require_program
from tests.running_node import RunningNode, get_private_value

NODULE_COUNT = 60
RANK, DISTANCE, HIT_SERIES, HIT_BOX, HIT_KOS_SERIES, HIT_KOS = range(0x10, 0x16)
ANSWER_STUDY, ANSWER_SERIES, ANSWER_KOS, CARD_SERIES = range(0x16, 0x1A)
MASS_MM = (-40, -26, -99)


def build_nodule_study(row, name, patient, day):
    """Return a nodule's study, and its CT series followed by its report."""
    dates = {"date": f"{2001 + day % 20}03{1 + day % 28:02}", "birth_date": f"{1900 + day}0707"}
    study = SyntheticStudy.from_name(name, patient, **dates)
    images = build_ct_series(read_nifti(require_data("lidc-nodules") / row["image"]), study)
    low, high = ([float(row[f"{axis}_{end}"]) for axis in "xyz"] for end in ("min", "max"))
    return study, [*images, build_report(images, Box(low, high), finding=row["label"], site="")]


@pytest.fixture(scope="module")
def nodules():
    """Studies by name. The first nodule also comes under another patient, and as a prior."""
    with require_data("lidc-nodules/lesions.csv").open() as file:
        rows = list(csv.DictReader(file))[::10][:NODULE_COUNT]
    studies_by_name = {
        f"N{n:02}": build_nodule_study(row, f"N{n:02}", f"P{n:02}x", n)
        for n, row in enumerate(rows)
    }
    studies_by_name["copy"] = build_nodule_study(rows[0], "copy", "Stranger", 70)
    studies_by_name["prior"] = build_nodule_study(rows[0], "prior", "P00x", 71)
    return studies_by_name, {studies_by_name[f"N{n:02}"][0].uid: row for n, row in enumerate(rows)}


@pytest.fixture(scope="module")
def node(tmp_path_factory, nodules):
    with RunningNode(tmp_path_factory.mktemp("node"), workers=2) as running:
        running.send(list(chain.from_iterable(datasets for _, datasets in nodules[0].values())))
        running.wait_until_idle()
        yield running


def fetch_answer(node, responses):
    """Return the files of the answer KOS, of its cards, and of the first hit's KOS."""
    first = responses[0]
    query_study_uid = get_private_value(first, ANSWER_STUDY)
    [answer] = node.get(
        query_study_uid,
        get_private_value(first, ANSWER_SERIES),
        get_private_value(first, ANSWER_KOS),
    )
    [hit] = node.get(
        first.StudyInstanceUID,
        get_private_value(first, HIT_KOS_SERIES),
        get_private_value(first, HIT_KOS),
    )
    return answer, node.get(query_study_uid, get_private_value(first, CARD_SERIES)), hit


def assert_valid(*paths):
    for path in paths:
        result = subprocess.run([require_program("dciodvfy"), path], capture_output=True, text=True)
        assert result.stderr
        assert not [line for line in result.stderr.splitlines() if line.startswith("Error")]


@pytest.mark.usefixtures("new_interpreters")  # so that the restart has another hash seed
def test_nodules_are_ranked_identically_after_a_kill(node, nodules):
    studies_by_name, _ = nodules
    query_uid = studies_by_name["N00"][1][-1].SOPInstanceUID
    status = node.get_status()
    assert (status["lesions"], status["pending"], status["problems"]) == (NODULE_COUNT + 2, 0, [])
    responses, _ = node.find_similar(query_uid, count=1000)
    studies = [response.StudyInstanceUID for response in responses]
    distances = [get_private_value(response, DISTANCE) for response in responses]
    assert [get_private_value(response, RANK) for response in responses] == list(
        range(1, len(responses) + 1)
    )
    assert (studies[0], distances[0]) == (studies_by_name["copy"][0].uid, 0)
    assert distances == sorted(distances)
    assert len(set(studies)) == len(studies) >= 0.95 * NODULE_COUNT
    assert not {studies_by_name["N00"][0].uid, studies_by_name["prior"][0].uid} & set(studies)

    before, _ = node.find_similar(query_uid, count=3)
    node.kill()
    node.start()
    answer, cards, hit = fetch_answer(node, before)
    assert node.find_similar(query_uid, count=3)[0] == before
    assert [
        response.StudyInstanceUID for response in node.find_similar(query_uid, options=["-xi"])[0]
    ] == studies[:10]
    assert dcmread(answer).StudyInstanceUID == studies_by_name["N00"][0].uid
    selected = [
        item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
        for item in dcmread(answer).ContentSequence
        if item.ValueType == "IMAGE"
    ]
    assert selected[1:] == [get_private_value(response, 0x1A) for response in before]
    assert {dcmread(card).SOPInstanceUID for card in cards} == set(selected[1:])
    assert dcmread(hit).PatientID == studies_by_name["copy"][0].patient_id


def test_answer_objects_are_valid_and_identify_no_other_patient(node, nodules):
    studies_by_name, _ = nodules
    responses, _ = node.find_similar(studies_by_name["N07"][0].uid, count=5)
    answer, cards, hit = fetch_answer(node, responses)
    assert_valid(answer, hit, *cards)
    filed_bytes = b"".join(path.read_bytes() for path in (answer, *cards))
    for name, (study, datasets) in studies_by_name.items():
        identifiers = [
            study.patient_id,
            study.patient_name,
            study.accession,
            study.birth_date,
            study.uid,
        ]
        identifiers += [study.frame_of_reference_uid, study.date]
        identifiers += [
            uid for item in datasets for uid in (item.SeriesInstanceUID, item.SOPInstanceUID)
        ]
        assert any(item.encode() in filed_bytes for item in identifiers) == (name == "N07")
    assert studies_by_name["N07"][0].patient_id.encode() not in hit.read_bytes()
    assert "SYN-" not in node.log.read_text()


def test_a_whole_scan_with_its_report_is_one_lesion_with_similar_hits(node, nodules, tmp_path):
    _, rows = nodules
    before = node.get_status()["lesions"]
    node.send(require_data("ct/nlst-sybil"), "-xt")
    query_uid = dcmread(require_data("ct/nlst-sybil/sr.dcm")).SOPInstanceUID
    responses, _ = node.find_similar(query_uid, count=5)  # it waits for the indexing
    assert node.get_status()["lesions"] == before + 1
    widths = [
        np.ptp(np.reshape(get_private_value(r, HIT_BOX), (2, 3)), axis=0).max() for r in responses
    ]
    assert 14 < np.median(widths) < 32  # it is 22 mm wide, and solid
    assert (
        np.median(
            [float(rows.get(r.StudyInstanceUID, {"texture": 5})["texture"]) for r in responses]
        )
        >= 4
    )

    options = ("--count", 5, "--save", tmp_path / "out", "--png", tmp_path / "cards.png")
    output = json.loads(node.run_command("similar", query_uid, "--json", *options).stdout)
    assert [hit["study"] for hit in output["hits"]] == [r.StudyInstanceUID for r in responses]
    assert output["query"]["box"] == pytest.approx([-7.4, -6.5, 1173, 14.2, 11.8, 1189], abs=1.1)
    saved = list((tmp_path / "out").iterdir())
    assert len(saved) == 12
    assert_valid(*saved)
    assert Image.open(tmp_path / "cards.png").width > 1000


def test_a_petct_is_nearer_its_mirror_image_than_copies_with_the_pet_shifted(node):
    directory = require_data("petct/acrin-nsclc-042")
    node.send(directory / "ct", "-xt")
    node.send(directory / "pet", "-xt")
    ct, suv = read_petct(directory / "ct", directory / "pet")
    chest = Box((-400, -400, -300), (400, 400, 80))
    ct, suv = ct.crop(chest), suv.crop(chest)

    def send_copy(name, ct_transform, pet_transform):
        study = SyntheticStudy.from_name(name)
        node.send(build_ct_series(Volume(ct.voxels, ct_transform @ ct.affine), study))
        node.send(build_pet_series(Volume(suv.voxels, pet_transform @ suv.affine), study))
        return study.uid

    flip, identity = np.diag([-1, 1, 1, 1]), np.eye(4)
    mirror = send_copy("mirror", flip, flip)
    shifts = [np.eye(4) + np.outer([*mm, 0], [0, 0, 0, 1]) for mm in ((-30, 0, 0), (0, 30, 0))]
    shifted = [send_copy(f"shifted{n}", identity, shift) for n, shift in enumerate(shifts)]
    node.wait_until_idle()
    query_uid = dcmread(next((directory / "pet").iterdir())).StudyInstanceUID
    responses, _ = node.find_similar(query_uid)
    distances = {item.StudyInstanceUID: get_private_value(item, DISTANCE) for item in responses}
    assert distances[mirror] < min(distances[item] for item in shifted) / 2
    query = json.loads(node.run_command("similar", query_uid, "--json").stdout)["query"]
    assert np.linalg.norm(np.subtract(query["centre"], MASS_MM)) < 15
    assert query["suv_max"] == pytest.approx(42.2, abs=0.5)
    answer, cards, hit = fetch_answer(node, responses)
    assert_valid(answer, hit, *cards)


def test_all_the_real_data_imports_beside_a_running_node_with_only_true_problems(node):
    result = json.loads(node.run_command("import", require_data(), "--json").stdout)
    assert result["failed"] == []
    node.wait_until_idle()
    problems = node.get_status()["problems"]
    assert len(problems) == 2  # two sample reports, whose images are not among the data
    assert all("waits for series" in line for line in problems)

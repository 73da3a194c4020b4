"""The summary image, SR and SEG of an answer: delivered, retrieved and forwarded back."""

from copy import deepcopy

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid

from dicomnode.dicom.building import add_file_meta
from tests.rendering.validators import list_dciodvfy_errors
from tests.system.conftest import Hospital


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    running = Hospital(tmp_path_factory.mktemp("node"))
    with running.config.open("a") as settings:  # which ends with the rule
        settings.write('measurements = ["seg", "sr"]\n')
    with running:
        running.earlier = running.add_study("earlier", date="20190708")[0]
        running.study, running.images, _ = running.add_study("query", live=True)
        yield running


def test_the_summary_is_sent_first_and_every_object_is_valid(hospital, tmp_path):
    sent = [(dataset.SeriesNumber, dataset.Modality) for dataset in hospital.accepted]
    assert sent == [(9000, "OT"), (9002, "OT"), (9005, "SEG"), (9004, "SR"), (9001, "KO")]
    other = hospital.earlier
    for dataset in hospital.accepted:
        assert dataset.PatientID == hospital.study.patient_id
        assert list_dciodvfy_errors(add_file_meta(dataset), tmp_path) == []
        text = str(dataset.to_json_dict())
        assert not [value for value in (other.uid, other.patient_id, other.date) if value in text]


def test_each_object_is_retrieved_as_it_was_sent(hospital):
    for sent in hospital.accepted:
        uids = sent.StudyInstanceUID, sent.SeriesInstanceUID, sent.SOPInstanceUID
        [path] = hospital.get(*uids, options=("-aet", "STORESCU"))
        assert dcmread(path).to_json_dict() == sent.to_json_dict()
        url = "/dicom-web/studies/{}/series/{}/instances/{}".format(*uids)
        assert hospital.request("GET", f"{url}/metadata").status_code == 200
        frame_count = int(sent.get("NumberOfFrames", "Rows" in sent))
        statuses = [
            hospital.request("GET", f"{url}/frames/{number}").status_code
            for number in range(max(frame_count, 1), frame_count + 2)
        ]
        assert statuses == ([200, 404] if frame_count else [404])


def test_the_api_gives_the_outline_and_a_sentence(hospital):
    answer = hospital.request("GET", "/api/similar", params={"to": hospital.study.uid}).json()
    path, query = f"/api/answers/{answer['answer_kos']}", answer["query"]
    assert hospital.request("GET", f"{path}/summary.png").content.startswith(b"\x89PNG")
    outline = hospital.request("GET", f"{path}/outline").json()
    [segmentation] = (dataset for dataset in hospital.accepted if dataset.Modality == "SEG")
    assert {contour[0][2] for contour in outline["contours"]} == {
        frame.PlanePositionSequence[0].ImagePositionPatient[2]
        for frame in segmentation.PerFrameFunctionalGroupsSequence
    }
    assert query["measure"] in outline["sentence"] and "(series 1, image " in outline["sentence"]
    assert hospital.request("GET", f"{path}/hits/1/outline").json()["contours"]
    assert hospital.request("GET", f"{path}/hits/2/outline").status_code == 404


def test_objects_that_a_pacs_rewrites_and_forwards_start_nothing(hospital):
    lesions, sent = hospital.run_json("lesions"), list(hospital.accepted)
    forwarded = [add_file_meta(deepcopy(dataset)) for dataset in sent * 2]
    for dataset in forwarded[: len(sent)]:
        dataset.private_block(0x0009, "A PACS", create=True).add_new(1, "LO", "routed")
    for dataset in forwarded[len(sent) :]:
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid()
    assert set(hospital.receive(*forwarded)) == {"stored"}
    assert hospital.run_json("lesions") == lesions
    assert len(hospital.list_answers(hospital.study)) == 1 and len(hospital.accepted) == len(sent)
    assert hospital.run_json("status")["problems"] == []


def test_forget_lists_every_object_that_was_sent(hospital):
    [sent] = hospital.run_json("forget", "--study", hospital.study.uid, "--yes")["sent"]
    listed_uids = {sent["kos"], *sent["cards"], *sent["measurements"]}
    assert listed_uids == {dataset.SOPInstanceUID for dataset in hospital.accepted}

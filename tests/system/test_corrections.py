"""Sequences of corrections, and answers that are made again."""

from copy import deepcopy

import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.jobs.scheduler import Scheduler
from dicomnode.routing.handlers import COMMAND_HANDLERS
from dicomnode.routing.triggers import create_pipeline
from dicomnode.storage import tasks
from dicomnode.storage.answers import ANSWERS
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.triggers import LIVE_MARKS
from retrieval import Box, InputError
from tests.local_node import LocalNode
from tests.maintenance.helpers import create_marked_scan


def copy_with(dataset, **attributes):
    copy = deepcopy(dataset)
    copy.update(attributes)
    return copy


def get_patient_id(node, study):
    with node.store.read() as txn:
        return STUDIES.require(txn, study.uid).patient[0]


def test_a_workstations_stale_copy_does_not_undo_a_correction(hospital):
    study, images, _ = hospital.add_study("stale", source="STORESCU")
    hospital.receive(copy_with(images[0], PatientID="RIGHT"))
    hospital.receive(copy_with(images[1], WindowCenter=7), source="STORESCU")
    assert get_patient_id(hospital.node, study) == "RIGHT"


def test_a_correction_by_report_can_be_undone(hospital):
    study, _, marks = hospital.add_study("undone")
    hospital.receive(copy_with(marks, PatientID="WRONG"), live=False)
    hospital.receive(marks, live=False)
    assert get_patient_id(hospital.node, study) == study.patient_id


def test_the_last_of_several_unprocessed_corrections_applies(hospital):
    returned, images, _ = hospital.add_study("returned")
    renamed, others, _ = hospital.add_study("renamed")
    hospital.stop()
    with hospital.open_node() as node:
        copies = [copy_with(images[0], PatientID="WRONG"), images[0]]
        copies += [copy_with(others[0], PatientID=name) for name in ("SECOND", "THIRD", "SECOND")]
        for copy in copies:
            node.receive(encode_file(copy), source="PACS", live=False)
        with create_pipeline(node) as pipeline:
            LocalNode(node, pipeline).wait_until_idle()
        assert get_patient_id(node, returned) == returned.patient_id
        assert get_patient_id(node, renamed) == "SECOND"


def test_imported_images_do_not_overrule_a_report_silently(hospital):
    _, images, marks = create_marked_scan("report first")
    hospital.receive(copy_with(marks, PatientID="RIGHT"))
    hospital.receive(*images, source="import", live=False)
    assert [conflict.claimed_patient_ids for conflict in hospital.list_conflicts()] == [["RIGHT"]]
    assert hospital.accepted == []


def test_an_answer_for_a_drawn_box_is_replaced_by_one_for_that_box(hospital):
    study, images, _ = hospital.add_study("drawn")
    box = Box((1, 1, 1), (7, 7, 7))
    answer = hospital.local.search_similar(images[0].SeriesInstanceUID, box=box)
    hospital.request("POST", f"/api/answers/{answer.kos_uid}/send", json={"peer": "PACS"})
    hospital.wait_until_idle()
    hospital.receive(copy_with(images[0], PatientID="RIGHT"), live=False)
    with pytest.raises(InputError, match="--replace"):
        hospital.run("resend", 1)
    [row] = hospital.run_json("resend", 1, "--replace")["answers"]
    with hospital.node.store.read() as txn:
        assert ANSWERS.require(txn, row["kos"]).answer.query.box == box
    assert (row["state"], hospital.list_accepted(study)[-1].PatientID) == ("sent", "RIGHT")


def test_accepting_a_misfiled_image_does_not_delete_another_studys_series(hospital):
    _, images, _ = hospital.add_study("host")
    hospital.receive(copy_with(images[0], StudyInstanceUID="1.2.3", SOPInstanceUID="1.2.3.4"))
    with pytest.raises(InputError, match="would delete 6 objects"):
        hospital.run("conflicts", "accept", hospital.list_conflicts()[0].id)


def test_a_rebuild_answers_no_old_mark(hospital):
    study, images, marks = create_marked_scan("old mark")
    hospital.receive(*images, marks, live=False)
    with hospital.node.store.write() as txn:
        LIVE_MARKS.put(txn, marks.SOPInstanceUID, ())  # as if it could not be placed at the time
    hospital.run("check", "--rebuild")
    hospital.wait_until_idle()
    assert hospital.list_answers(study) == []


def test_a_command_takes_no_task_from_a_serving_node(hospital):
    def fail(node, task):
        raise AssertionError

    with Scheduler(hospital.node, dict.fromkeys(COMMAND_HANDLERS, fail)):
        study, *_ = hospital.add_study("served", live=True)
    assert [row.state for row in hospital.list_answers(study)] == ["sent"]


def test_attempts_rotate_during_an_outage(hospital):
    hospital.stop()
    with hospital.open_node() as node, node.store.write() as txn:
        first, second = (tasks.schedule_task(txn, "deliver", subject) for subject in "12")
        tasks.record_outage(txn, first, "HTTP 403")
        assert tasks.find_new_task(txn, tasks.get_lane(txn, "deliver", ""), ()) == second

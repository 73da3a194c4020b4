"""Retries, expiry and fairness, as a PACS and an administrator see them."""

import threading
import time
from unittest.mock import patch

import pytest
from pydicom.uid import SecondaryCaptureImageStorage

from dicomnode.dicom.building import encode_file
from dicomnode.jobs.scheduler import Scheduler
from dicomnode.storage import backlog, tasks
from dicomnode.storage.answers import ANSWERS
from dicomnode.storage.outbox import OUTBOX
from dicomnode.storage.tasks import TASKS
from retrieval import InputError
from retrieval.errors import ReportableError
from tests.maintenance.helpers import create_marked_scan
from tests.system.conftest import OUT_OF_RESOURCES, Hospital

DAY_SECONDS = 86_400


def shift_clock(seconds):
    get_time = time.time
    return patch("time.time", lambda: get_time() + seconds)


def list_tasks(hospital, *options):
    return hospital.run_json("tasks", "list", *options)["tasks"]


def test_a_retry_that_hangs_delays_no_new_answer(hospital):
    hospital.refuse_answers()
    stuck, *_ = hospital.add_study("stuck", live=True)
    is_hanging, released = threading.Event(), threading.Event()

    def get_store_status(dataset):
        if dataset.StudyInstanceUID != stuck.uid:
            return 0
        is_hanging.set()
        released.wait(120)
        return OUT_OF_RESOURCES

    hospital.get_store_status = get_store_status
    assert is_hanging.wait(120)
    new, *_ = hospital.add_study("new", live=True)
    assert [row.state for row in hospital.list_answers(new)] == ["sent"]
    released.set()


def test_a_pacs_that_rejects_kos_still_gets_later_cards(tmp_path):
    with Hospital(tmp_path, contexts=[SecondaryCaptureImageStorage]) as hospital:
        hospital.add_study("without hits", live=True)
        second, *_ = hospital.add_study("with a hit", live=True)
        assert [dataset.Modality for dataset in hospital.list_accepted(second)] == ["OT", "OT"]


def test_a_queued_answer_writes_no_file(hospital):
    hospital.stop_pacs()
    hospital.add_study("queued", live=True)
    assert hospital.run_json("status")["outbox"] == 1
    assert {path.parts[len(hospital.data.parts)] for path in hospital.data.rglob("*.dcm")} == {
        "objects"
    }


def test_a_retry_reports_what_happened_and_clears_no_problem_beforehand(hospital):
    hospital.refuse_answers()
    study, *_ = hospital.add_study("refused", live=True)
    [task] = list_tasks(hospital, "--failed")
    assert (task["kind"], task["study"]) == ("deliver", study.uid) and "A700" in task["error"]
    with hospital.node.store.write() as txn:
        backlog.retry_failed_tasks(txn)
        assert "A700" in next(backlog.iterate_problems(txn))
    with pytest.raises(ReportableError, match=r"is failed.*A700"):
        hospital.run("tasks", "retry")
    hospital.stop()
    hospital.get_store_status = lambda dataset: 0
    assert [row["state"] for row in hospital.run_json("tasks", "retry")["tasks"]] == ["done"]
    assert len(hospital.accepted) == 4
    output = hospital.run("answer", study.uid)
    assert "Nothing was sent" in output and "already has answer 1" in output
    assert [row["new"] for row in hospital.run_json("answer", study.uid)["answers"]] == [False]


def test_a_failing_fetch_keeps_its_count_over_a_restart_then_expires_and_is_dismissed(hospital):
    study, _, marks = create_marked_scan("no images")
    hospital.receive(marks)
    hospital.wait_until(lambda txn: tasks.get_task(txn, "fetch", study.uid).failure_count > 1)
    hospital.stop()
    hospital.start()
    assert list_tasks(hospital)[0]["failures"] > 1
    with shift_clock(8 * DAY_SECONDS):
        hospital.wait_until(lambda txn: tasks.get_task(txn, "fetch", study.uid).state == "expired")
    assert any("expired" in problem for problem in hospital.list_problems())
    hospital.run("dismiss", marks.SOPInstanceUID)
    # The restart has opened a gap, about which this PACS cannot be queried.
    assert [problem for problem in hospital.list_problems() if "outage" not in problem] == []
    assert {row["kind"] for row in list_tasks(hospital)} <= {"catch-up"}


def test_a_dismissed_answer_is_not_sent(hospital):
    hospital.refuse_answers()
    hospital.add_study("dismissed", live=True)
    with pytest.raises(InputError, match="no task 123"):
        hospital.run("tasks", "dismiss", "123")
    hospital.run("tasks", "dismiss", list_tasks(hospital)[0]["id"])
    hospital.wait_until(lambda txn: not OUTBOX.count(txn) and not TASKS.count(txn))
    assert hospital.get_health()["status"] == "ok"


def test_work_queued_before_a_backward_clock_step_still_runs(hospital):
    hospital.refuse_answers()
    study, images, marks = create_marked_scan("postdated")
    with shift_clock(7200):
        refused, *_ = hospital.add_study("refused", live=True)
        hospital.stop()
        with hospital.open_node() as node:
            for dataset in (*images, marks):
                node.receive(encode_file(dataset), source="PACS", live=True)
    hospital.get_store_status = lambda dataset: 0
    with patch("dicomnode.service._resume_tasks"):  # which would retry what has failed
        hospital.start()
    hospital.wait_until(lambda _: all(len(hospital.list_accepted(s)) > 3 for s in (study, refused)))


def test_rankings_made_by_rules_expire(hospital):
    hospital.add_study("answered", live=True)
    hospital.wait_until(lambda txn: ANSWERS.count(txn) == 1)
    with shift_clock(32 * DAY_SECONDS):
        hospital.wait_until(lambda txn: not ANSWERS.count(txn))


def test_one_process_at_a_time_runs_a_kind_of_task(hospital):
    ran = {name: threading.Event() for name in ("first", "second", "other kind")}

    def create_handler(name):
        return lambda node, task: ran[name].set()

    hospital.stop()
    with hospital.open_node() as node:
        with node.store.write() as txn:
            for kind in ("deliver", "fetch"):
                tasks.schedule_task(txn, kind, "1")
        first = Scheduler(node, {"deliver": create_handler("first")}).__enter__()
        assert ran["first"].wait(60)
        handlers = {"deliver": create_handler("second"), "fetch": create_handler("other kind")}
        with Scheduler(node, handlers):
            is_shared = ran["other kind"].wait(60) and not ran["second"].is_set()
            first.__exit__()
            assert is_shared and ran["second"].wait(60)

"""A node that makes no progress is never ok, and one that can recover does."""

import errno
import threading
from unittest.mock import patch

import lmdb
import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.indexing import pipeline, study_job
from dicomnode.routing.peer_probing import probe_peer
from dicomnode.util.errors import WorkerLostError
from tests.maintenance.helpers import create_marked_scan


def wait_for_cause(hospital, text):
    hospital.wait_until(lambda _: any(text in cause for cause in hospital.get_health()["causes"]))


def wait_until_ok(hospital):
    hospital.wait_until(lambda _: hospital.get_health()["status"] == "ok")


def test_health_and_metrics_show_progress_and_each_peer(hospital):
    probe_peer(hospital.node, "PACS")
    health = hospital.get_health()
    assert (health["status"], health["oldest_job_seconds"]) == ("ok", 0)
    assert health["last_arrival"] and [peer["reachable"] for peer in health["peers"]] == [True]
    hospital.stop_pacs()
    probe_peer(hospital.node, "PACS")
    assert hospital.get_health()["causes"] == ["peer PACS is unreachable"]
    assert "PACS is down" in hospital.list_problems()[0]
    metrics = hospital.request("GET", "/metrics").text
    for line in ('peer_reachable{peer="PACS"} 0', "degraded 1", "oldest_job_seconds 0"):
        assert f"\ndicomnode_{line}" in metrics
    assert "\ndicomnode_last_arrival_timestamp_seconds 1" in metrics


def test_a_stalled_job_degrades_health(hospital):
    released = threading.Event()

    def run_slowly(*arguments):
        released.wait(120)
        return study_job.run_study_job(*arguments)

    with (
        patch.dict(pipeline.JOB_HANDLERS, study=run_slowly),
        patch("dicomnode.jobs.health.MAX_STALL_SECONDS", 1.5),
    ):
        hospital.node.receive(
            encode_file(create_marked_scan("stalled")[1][0]), source="PACS", live=True
        )
        # The fixture's last job may count as a stall until the next sample.
        hospital.wait_until(lambda _: hospital.get_health()["oldest_job_seconds"] > 1.5)
        wait_for_cause(hospital, "indexing is stalled")
        released.set()
        wait_until_ok(hospital)


def test_a_held_write_lock_gives_503(hospital):
    with (
        patch("dicomnode.jobs.health.MAX_WRITE_LOCK_SECONDS", 0.2),
        hospital.node.store.write(),
    ):
        assert hospital.node.store.wait_until(lambda: hospital.get_health()["causes"], 120)
        response = hospital.request("GET", "/health")
    assert response.status_code == 503 and "write lock" in response.text
    wait_until_ok(hospital)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_thread_degrades_health(hospital):
    with patch.object(hospital.local.pipeline, "_find_next_job", side_effect=SystemExit):
        wait_for_cause(hospital, "an indexing thread has died")


@pytest.mark.parametrize("error", [OSError(errno.EMFILE, "Too many"), lmdb.ReadersFullError()])
def test_indexing_resumes_after_resource_exhaustion(hospital, error):
    has_failed = threading.Event()

    def fail(*_):
        has_failed.set()
        raise error

    with patch.object(hospital.local.pipeline, "_find_next_job", fail):
        assert has_failed.wait(120)
    study, *_ = hospital.add_study("after the shortage", live=True)
    assert len(hospital.list_accepted(study)) == 4


def raise_error(error):
    raise error


def test_a_killed_worker_is_lack_of_memory_and_a_retry_clears_it(hospital):
    with pytest.raises(WorkerLostError, match="lack of memory") as killed:
        hospital.node.foreground_workers.call(exec, "import os; os.kill(os.getpid(), 9)", {})
    assert killed.value.file == ""
    with patch.dict(pipeline.JOB_HANDLERS, study=lambda *_: raise_error(killed.value)):
        study, *_ = hospital.add_study("large", live=True)
    assert "lack of memory" in hospital.list_problems()[0]
    assert hospital.get_health()["causes"] == ["jobs have failed: 1"]
    assert [row["state"] for row in hospital.run_json("tasks", "retry")["tasks"]] == ["done"]
    hospital.wait_until_idle()
    assert hospital.list_problems() == [] and len(hospital.list_accepted(study)) == 4


def test_a_retry_lifts_the_quarantine_of_a_file_that_crashed_the_decoder(hospital):
    study, images, marks = create_marked_scan("crashing")
    receipts = [hospital.node.receive(encode_file(i), source="PACS", live=True) for i in images]
    hospital.wait_until_idle()
    crashes = [WorkerLostError("crashed", receipts[3].instance.file)] * pipeline.MAX_ATTEMPTS
    with patch.dict(
        pipeline.JOB_HANDLERS,
        study=lambda *a: raise_error(crashes.pop()) if crashes else study_job.run_study_job(*a),
    ):
        hospital.receive(marks)
    assert "crashed a worker" in hospital.list_problems()[0]
    hospital.run("tasks", "retry")
    hospital.wait_until_idle()
    assert hospital.list_problems() == [] and len(hospital.list_accepted(study)) == 4

"""A worker that crashes or hangs affects one instance, and never the node."""

import os
import threading

import pytest

from dicomnode.indexing import pipeline, study_job
from dicomnode.indexing.worker_tasks import describe_study
from dicomnode.jobs.worker_pool import WorkerPool, WorkerTaskError
from dicomnode.util.errors import WorkerLostError
from tests.local_node import create_marked_study, start_local_node

pytestmark = pytest.mark.usefixtures("new_interpreters")


@pytest.fixture(autouse=True)
def _workers_can_import_this_module(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))


def hang():
    threading.Event().wait()


def describe_or_crash(study_input):
    for uid in sorted(study_input.reader.files.keys() - study_input.reader.undecodable.keys()):
        if study_input.reader.read_header(uid).get("ImageComments") == "crash":
            os._exit(1)
    return describe_study(study_input)


def test_a_lost_worker_is_replaced():
    workers = WorkerPool(1, stall_seconds=60)
    try:
        first = workers.call(os.getpid)
        with pytest.raises(WorkerLostError, match="crashed"):
            workers.call(os._exit, 1)
        assert workers.call(os.getpid) != first
        with pytest.raises(WorkerTaskError, match=r"^ValueError at") as failure:
            workers.call(int, "Synthetic^Name")
        assert "Synthetic" not in str(failure.value)
    finally:
        workers.close()


def test_hung_worker_is_killed():
    with pytest.raises(WorkerLostError, match="hung"):
        WorkerPool(1, stall_seconds=0.2).call(hang)


def test_instance_that_crashes_workers_is_quarantined_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(study_job, "describe_study", describe_or_crash)
    monkeypatch.setattr(pipeline, "MAX_ATTEMPTS", 2)
    study, images, marks, _ = create_marked_study("crash")
    crashing_image = images[len(images) // 2]
    crashing_image.ImageComments = "crash"
    with start_local_node(tmp_path, methods=["size"]) as node:
        node.send(*images, marks)
        [problem] = node.list_problems(crashing_image.SOPInstanceUID)
        assert "crashed a worker" in problem
        assert not node.list_lesions(study)
        assert node.list_lesions(node.add_marked_study("harmless")[0])

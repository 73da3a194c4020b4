"""Tracks depend on what is stored, and not on the order of jobs or arrivals."""

import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.indexing import detecting, detection_series
from dicomnode.indexing.context import JobContext
from dicomnode.indexing.file_import import FileImport
from dicomnode.indexing.pipeline import JOB_HANDLERS
from dicomnode.maintenance.forget import forget_selection, select_for_erasure
from dicomnode.node import Node
from dicomnode.routing.triggers import TriggerListener
from dicomnode.search.lesions import iterate_lesions
from dicomnode.storage import cases, job_queue, reindexing, tracks
from dicomnode.storage.detections import DETECTIONS
from dicomnode.storage.rebuild import rebuild_tables
from dicomnode.storage.stored_marks import add_stored_marks, create_stored_mark
from dicomnode.synthetic.reports import get_tracking_uid
from dicomnode.tracks import edits
from retrieval.detection import DETECTOR_VERSION
from retrieval.progress import ignore_progress
from tests.detections import create_detection, store_detections
from tests.local_node import create_settings
from tests.tracks.scans import create_scan


class InlineWorkers:
    def call(self, function, *arguments):
        return function(*arguments)


@pytest.fixture
def node(tmp_path):
    """A node whose jobs run only in `run_jobs`."""
    with Node(create_settings(tmp_path, methods=("size",))) as node:
        reindexing.apply_method_settings(node.store, ("size",), node.adoption_count)
        yield node


def run_jobs(node, is_selected=lambda job: True):
    context = JobContext(node, InlineWorkers(), TriggerListener(node.settings))
    for _ in range(50):
        with node.store.read() as txn:
            jobs = list(filter(is_selected, job_queue.JOBS.values(txn)))
        if not jobs:
            return
        commit = JOB_HANDLERS[jobs[0].kind](context, jobs[0])
        with node.store.write() as txn:
            assert job_queue.finish_job(txn, jobs[0])
            commit(txn)
    pytest.fail("the jobs keep enqueuing each other")


def import_datasets(node, *datasets):
    batch = FileImport(node, live=False)
    for dataset in datasets:
        batch.import_content(encode_file(dataset))
    batch.finish()
    return batch


def list_rows(node, scan):
    return list(iterate_lesions(node.store, scan.study.uid))


def store_pair(node, later_diameter_mm=12, **fields):
    """Return a marked scan and a later, unmarked one, once they are tracked."""
    first = create_scan("A", "20200101", 12, **fields)
    second = create_scan("A", "20200901", later_diameter_mm)
    import_datasets(node, *first.images, first.draw_lines(), *second.images)
    run_jobs(node)
    return first, second


def forget_study(node, scan):
    forget_selection(node, select_for_erasure(node.store, [], [scan.study.uid]), "test")
    run_jobs(node)


def test_import_waits_for_the_search_in_a_study_that_was_stored_earlier(node):
    first, second = create_scan("A", "20200101", 12), create_scan("A", "20200901", 12)
    import_datasets(node, *first.images)
    run_jobs(node)
    batch = import_datasets(node, *second.images, second.draw_lines())
    counts = []
    for skipped_uid in (first.study.uid, ""):
        run_jobs(node, lambda job, uid=skipped_uid: job.subject != uid)
        with node.store.read() as txn:
            counts.append(batch.count_pending_jobs(txn))
    assert counts == [1, 0]


def test_match_survives_a_rebuild_and_is_erased_with_its_source(node):
    first, second = store_pair(node)
    rows = list_rows(node, second)
    rebuild_tables(node.store, [], ignore_progress)
    run_jobs(node, lambda job: job.subject == second.study.uid)
    with node.store.read() as txn:
        assert tracks.list_target_searches(txn, second.study.uid)
    run_jobs(node)
    assert list_rows(node, second) == rows != []
    forget_study(node, first)
    assert list_rows(node, second) == []


def test_forgetting_the_scan_without_the_lesion_withdraws_its_outcome(node):
    first, second = store_pair(node, later_diameter_mm=0)
    assert list_rows(node, first)[0]["outcome"]["term"] == "no longer seen"
    forget_study(node, second)
    assert list_rows(node, first)[0]["outcome"] is None


def test_study_that_makes_the_patient_ambiguous_dissolves_the_track(node):
    first, second = store_pair(node, birth_date="")
    assert list_rows(node, first)[0]["track"] == list_rows(node, second)[0]["track"]
    import_datasets(node, *create_scan("A", "20190101", 12, birth_date="19300101").images)
    run_jobs(node)
    assert (list_rows(node, first)[0]["outcome"], list_rows(node, second)) == (None, [])


def test_match_never_changes_the_outline_of_a_confirmed_lesion(node):
    scans = create_scan("A", "20200101", 12), create_scan("A", "20200901", 12)
    for scan in scans:
        import_datasets(node, *scan.images)
        uids = scan.study.uid, str(scan.images[0].SeriesInstanceUID)
        box = scan.boxes[0]
        line_mm = [(corner[0], *box.centre[1:]) for corner in (box.low, box.high)]
        with node.store.write() as txn:
            add_stored_marks(txn, uids[0], [create_stored_mark(*uids, 0, line_mm, "report")])
    run_jobs(node, lambda job: job.kind != "tracking")
    lesion_uids = [list_rows(node, scan)[0]["uid"] for scan in scans]
    run_jobs(node)
    [first], [second] = (list_rows(node, scan) for scan in scans)
    assert [first["uid"], second["uid"]] == lesion_uids
    assert first["track"] == second["track"]


def test_tracking_uid_of_two_lesions_in_a_scan_does_not_swap_them(node):
    scans = create_scan("A", "20200101", 14, 11), create_scan("A", "20200901", 11.5, 13.5)
    reports = [scan.draw_lines(0, 1) for scan in scans]
    for group in (g for report in reports for g in report.ContentSequence[-1].ContentSequence):
        group.ContentSequence[1].UID = get_tracking_uid(reports[0])
    import_datasets(node, *scans[0].images, *scans[1].images, *reports)
    run_jobs(node)
    first, second = (sorted(list_rows(node, scan), key=lambda row: row["box"][1]) for scan in scans)
    assert len(first) == 2
    assert [row["track"] for row in first] == [row["track"] for row in second]


def test_new_detector_keeps_a_detection_that_a_user_has_joined(node, monkeypatch):
    first, second = create_scan("A", "20200101", 0, 12), create_scan("A", "20200901", 12)
    import_datasets(node, *first.images, *second.images, second.draw_lines())
    store_detections(node.store, first.study.uid, [create_detection(first.images, first.boxes[1])])
    run_jobs(node)
    with node.store.write() as txn:
        [detected] = cases.list_study_detections(txn, first.study.uid)
        edits.join_tracks(txn, detected, cases.list_study_lesions(txn, second.study.uid)[0], "test")
        job_queue.enqueue_job(txn, "detection", first.study.uid)
    monkeypatch.setattr(detection_series, "_MIN_EXTENT_MM", (0, 0, 0))  # the scans are crops
    monkeypatch.setattr(detecting, "find_detections", lambda *_: ([], ""))
    monkeypatch.setitem(vars(node.settings.detection), "enabled", True)
    run_jobs(node)
    with node.store.read() as txn:
        assert DETECTIONS.require(txn, first.study.uid).version == DETECTOR_VERSION
    assert [row["track"] for row in list_rows(node, first)] == [list_rows(node, second)[0]["track"]]

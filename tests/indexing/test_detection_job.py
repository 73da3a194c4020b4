"""Chest CTs and PET-CTs are searched for lesions in the background."""

from dataclasses import replace
from datetime import datetime, timedelta

import pytest
from pydicom import dcmread

from dicomnode.imaging.series import assemble_series
from dicomnode.indexing.detection_series import list_detection_stacks
from dicomnode.labels import lesion_reviews
from dicomnode.labels.diagnoses import assign_diagnosis
from dicomnode.maintenance.check import check_data_directory
from dicomnode.maintenance.status import get_status
from dicomnode.search.lesions import iterate_lesions
from dicomnode.storage import cases, job_queue
from dicomnode.storage.case_labels import get_label
from dicomnode.storage.detections import DETECTIONS
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, build_pet_series
from retrieval import Box, Volume
from retrieval.detection import DETECTOR_VERSION
from tests.detections import create_detection, store_detections
from tests.local_node import start_local_node
from tests.prerequisites import require_data
from tests.retrieval.petct.phantom import IN_LUNG, make_chest

NLST_NODULE = Box((-7.4, -6.5, 1173), (14.2, 11.8, 1189))


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("detecting")
    with start_local_node(directory, detection={"enabled": True}) as running_node:
        yield running_node


def find_lesion_near(node, study_uid, centre):
    def is_near(row):
        return Box(row["box"][:3], row["box"][3:]).centre == pytest.approx(centre, abs=6)

    [row] = filter(is_near, iterate_lesions(node.store, study_uid))
    return row


def add_phantom(node, name, **options):
    study = SyntheticStudy.from_name(name)
    images = build_ct_series(make_chest()[0], study)
    node.send(*images, **options)
    return study, images


def test_the_nodule_of_a_real_chest_is_detected_and_merges_with_its_report(node):
    images = [dcmread(path) for path in require_data("ct/nlst-sybil/ct").iterdir()]
    node.send(*images)
    uid = images[0].StudyInstanceUID
    detected = find_lesion_near(node, uid, NLST_NODULE.centre)
    assert (detected["source"], detected["confirmed"]) == ("detector", False)
    assert (detected["site"], detected["side"]) == ("lung", "left")
    assert get_status(node.store).lesions == 0
    assert check_data_directory(node.node).messages == []
    node.send(dcmread(require_data("ct/nlst-sybil/sr.dcm")))
    marked = find_lesion_near(node, uid, NLST_NODULE.centre)
    assert marked["confirmed"] and marked["source"] != "detector"


def test_a_focus_becomes_a_lesion_on_its_ct(node):
    study, (ct, suv) = SyntheticStudy.from_name("focus"), make_chest()
    node.send(*build_ct_series(ct, study), *build_pet_series(suv, study))
    lesion = find_lesion_near(node, study.uid, IN_LUNG)
    assert lesion["suv_max"] == pytest.approx(7, rel=0.2)
    assert lesion["metabolic_volume_mm3"] == pytest.approx(14_000, rel=0.25)
    assert (lesion["site"], lesion["confirmed"]) == ("lung", False)


def test_a_new_detector_replaces_detections_but_those_with_a_review_or_a_label(node):
    study, images = add_phantom(node, "upgraded")
    boxes = [Box((x, -5, -5), (x + 10, 5, 5)) for x in (50, 70, 90)]
    with node.store.write() as txn:  # defers the detection job until the reviews are stored
        job_queue.enqueue_job(txn, "detection", study.uid, delay_seconds=1000)
    store_detections(node.store, study.uid, [create_detection(images, box) for box in boxes])
    assert node.store.wait_until(lambda: not has_job(node, "study", study.uid), 200)
    confirmed, labelled, _ = (find_lesion_near(node, study.uid, box.centre) for box in boxes)
    lesion_reviews.review_lesion(node.store, confirmed["uid"], "confirm", "test")
    with node.store.write() as txn:
        assign_diagnosis(txn, cases.list_cases_by_mark(txn, labelled["uid"])[0], "Granuloma")
        job_queue.finish_job(txn, job_queue.find_job(txn, "detection", study.uid))
    node.wait_until_idle()
    with node.store.read() as txn:
        stored = DETECTIONS.require(txn, study.uid)
        assert get_label(txn, cases.list_cases_by_mark(txn, labelled["uid"])[0]).text == "Granuloma"
        assert cases.list_cases_by_mark(txn, confirmed["uid"])[0].is_confirmed
    assert stored.version == DETECTOR_VERSION
    assert [box in (d.box for d in stored.detections) for box in boxes] == [True, True, False]


def has_job(node, kind, study_uid):
    with node.store.read() as txn:
        return job_queue.find_job(txn, kind, study_uid) is not None


def test_detection_can_be_deferred_or_off_and_catches_up_afterwards(tmp_path):
    start = datetime.now() + timedelta(hours=6)
    hours = f"{start:%H:%M}-{start + timedelta(hours=1):%H:%M}"
    with start_local_node(tmp_path, methods=("size",), detection={"hours": hours}) as node:
        study, _ = add_phantom(node, "deferred", settle=False)
        assert node.store.wait_until(lambda: has_job(node, "detection", study.uid), 200)
        with node.store.read() as txn:
            job = job_queue.find_job(txn, "detection", study.uid)
            assert job.due == pytest.approx(start.timestamp(), abs=61)
            assert not job_queue.has_bulk_jobs(txn)
    with start_local_node(tmp_path, methods=("size",)) as node:
        node.wait_until_idle()
        assert not has_detections(node, study.uid)
    with start_local_node(tmp_path, methods=("size",), detection={"enabled": True}) as node:
        assert node.store.wait_until(lambda: has_detections(node, study.uid), 200)


def has_detections(node, study_uid):
    with node.store.read() as txn:
        return DETECTIONS.has(txn, study_uid)


def test_original_thin_axial_series_are_preferred_and_thick_ones_left_out():
    study, ct = SyntheticStudy.from_name("series"), make_chest()[0]

    def create_stack(step_mm, number):
        volume = Volume(ct.voxels, ct.affine * (step_mm / 5, 1, 1, 1))
        return assemble_series(build_ct_series(volume, study, number=number)).stacks[0]

    thin, medium, thick = create_stack(1.25, 1), create_stack(5, 2), create_stack(7.5, 3)
    derived = replace(thin, derived=True)
    assert list_detection_stacks([thick, derived, medium, thin]) == [thin, medium, derived]

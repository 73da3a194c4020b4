"""Each lesion is outlined once, and a study job reuses what has not changed."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from dicomnode.indexing.extraction import extract_study
from dicomnode.indexing.study_input import collect_study_input
from dicomnode.labels.diagnoses import assign_diagnosis
from dicomnode.maintenance.status import get_status
from dicomnode.storage import cases
from dicomnode.storage.case_labels import get_label
from dicomnode.storage.job_queue import enqueue_job
from dicomnode.storage.study_results import DescribedCase, replace_cases
from dicomnode.storage.user_labels import get_user_feedback, set_user_feedback
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval import Box, InputError, Volume
from tests.annotations import drawing
from tests.annotations.drawing import BALL, OTHER_BALL


def send_balls(node, name, *boxes, lung_hu=-850, **report_options):
    voxels = np.where(drawing.get_volume().voxels > 0, 30, lung_hu)
    study = SyntheticStudy.from_name(name)
    images = build_ct_series(Volume(voxels, drawing.AFFINE), study)
    report = build_report(images, *boxes, as_line=True, **report_options)
    node.send(*images, report)
    return study, images, report


def test_a_case_holds_the_line_its_slice_and_the_outline(node):
    study, images, _ = send_balls(node, "line", BALL)
    [case] = (lesion.case for lesion in node.list_lesions(study))
    [(start, end)] = case.mark_lines
    assert np.linalg.norm(np.subtract(start, end)) == pytest.approx(16, abs=0.1)
    assert case.marked_image.sop_instance_uid == images[round(start[2] / 2)].SOPInstanceUID
    mask = case.outline.to_volume()
    assert mask.bounds == case.box
    assert 2 * mask.voxels.sum() == pytest.approx(case.measurements.volume_mm3)
    assert (case.source, case.confirmed, case.measurements.density) == ("reader", True, "solid")


def test_a_drawn_line_gives_the_same_answer_as_a_stored_one(node):
    send_balls(node, "hit", OTHER_BALL)
    study, _, report = send_balls(node, "query", BALL)
    stored = node.search_similar(report.SOPInstanceUID)
    drawn = node.search_similar(study.uid, box=BALL, points_mm=stored.query.mark_points_mm)
    assert drawn.query == stored.query
    assert [hit.distance for hit in drawn.hits] == [hit.distance for hit in stored.hits] != []


def test_an_unchanged_study_is_indexed_again_without_its_images(node):
    study, *_ = send_balls(node, "unchanged", BALL, OTHER_BALL)
    with node.store.read() as txn:
        study_input = collect_study_input(node.store, node.node.indexes, txn, study.uid)
    result = extract_study(replace(study_input, reader=replace(study_input.reader, files={})))
    assert [lesion.indexed_case.case for lesion in result.lesions] == [
        lesion.case for lesion in node.list_lesions(study)
    ]
    assert [len(lesion.descriptors) for lesion in result.lesions] == [2, 2]


def test_a_mark_in_air_is_no_lesion_and_says_so(node):
    air = Box((44, 6, 17), (52, 14, 23))
    study, _, report = send_balls(node, "air", air, lung_hu=-1000)
    assert not node.list_lesions(study)
    status = get_status(node.store)
    assert f"{report.SOPInstanceUID}: a mark is no lesion: it lies in air" in status.passed_over
    assert not status.problems
    with pytest.raises(InputError, match="lies in air"):
        node.search_similar(study.uid, box=air)


@pytest.mark.parametrize("former_box", [BALL.padded(1), Box((22, 18, 19), (25, 21, 21))])
def test_labels_and_feedback_follow_a_lesion_to_its_new_outline(node, former_box):
    study, *_ = send_balls(node, f"former {former_box.low}", BALL)
    other_study, *_ = send_balls(node, f"other {former_box.low}", BALL)
    [[lesion], [other]] = map(node.list_lesions, (study, other_study))
    former_case = msgspec.structs.replace(lesion.case, box=former_box, outline=None)
    former = msgspec.structs.replace(lesion, case=former_case, content_digest="former")
    with node.store.write() as txn:
        indexes = node.node.indexes.open_active(txn)
        ids = replace_cases(txn, indexes, [lesion.id], [DescribedCase(former, {})])
        cases.put_study_case_ids(txn, study.uid, cases.StudyCaseIds(ids))
        assign_diagnosis(txn, cases.get_indexed_case(txn, ids[0]), "Hamartoma")
        set_user_feedback(txn, "reader", former_case, other.case, True)
        set_user_feedback(txn, "reader", other.case, former_case, False)
        enqueue_job(txn, "study", study.uid, triggers_rules=False)
    node.wait_until_idle()
    [upgraded] = node.list_lesions(study)
    assert upgraded.case == lesion.case
    with node.store.read() as txn:
        assert get_label(txn, upgraded).text == "Hamartoma"
        assert get_user_feedback(txn, "reader", upgraded.case, other.case) is True
        assert get_user_feedback(txn, "reader", other.case, upgraded.case) is False

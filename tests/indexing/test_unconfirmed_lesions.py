"""Detections are indexed apart from confirmed lesions, and merge with marks and reviews."""

import pytest
from msgspec.structs import replace

from dicomnode.labels import lesion_reviews
from dicomnode.maintenance.status import get_status
from dicomnode.search.lesions import iterate_lesions
from dicomnode.storage import stored_marks
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from dicomnode.util.errors import NotFoundError
from retrieval import InputError
from tests.annotations import drawing
from tests.annotations.drawing import BALL, OTHER_BALL
from tests.detections import create_detection, store_detections


def add_detected_study(node, name, **other_fields):
    """Return a study whose two balls are detected, and its images. The small one is likelier."""
    study = SyntheticStudy.from_name(name)
    images = build_ct_series(drawing.get_volume(), study)
    node.send(*images)
    other = create_detection(images, OTHER_BALL, 0.9, **other_fields)
    store_detections(node.store, study.uid, [other, create_detection(images, BALL, 0.6)])
    node.wait_until_idle()
    return study, images


def list_states(node, study):
    node.wait_until_idle()
    return [(row["source"], row["confirmed"]) for row in iterate_lesions(node.store, study.uid)]


def test_a_detection_is_measured_counted_apart_and_a_hit_only_on_request(node):
    before = get_status(node.store)
    study, _ = add_detected_study(node, "detected")
    after = get_status(node.store)
    assert (after.lesions, after.detections) == (before.lesions, before.detections + 2)
    large, small = iterate_lesions(node.store, study.uid)
    assert (large["site"], large["side"], large["lobe"], large["score"]) == (
        "lung",
        "right",
        "upper",
        0.6,
    )
    assert (large["long_axis_mm"], small["long_axis_mm"]) == pytest.approx((16, 12), abs=2)
    with pytest.raises(InputError, match=r"no lesion is marked there.*unconfirmed"):
        node.search_similar(study.uid)
    assert not node.search_similar(large["uid"]).query.confirmed

    _, _, report, _ = node.add_marked_study("marked")
    keys = {"StudyInstanceUID": study.uid}
    assert not node.find_hit_studies(report.SOPInstanceUID, keys=keys)
    assert study.uid not in node.find_hit_studies(report.SOPInstanceUID)
    [hit] = node.search_similar(report.SOPInstanceUID, keys=keys, unconfirmed=True).hits
    assert (hit.case.source, hit.case.confirmed) == ("detector", False)


def test_a_mark_merges_with_a_detection_and_resolves_before_a_larger_one(node):
    study, images = add_detected_study(node, "merged")
    large, _ = iterate_lesions(node.store, study.uid)
    lesion_reviews.review_lesion(node.store, large["uid"], "confirm", "test")
    node.send(build_report(images, OTHER_BALL, as_line=True))
    assert list_states(node, study) == [("reader", True), ("detector", True)]
    answer = node.search_similar(study.uid)
    assert (answer.query.source, answer.subject) == ("reader", "")
    marked, _ = iterate_lesions(node.store, study.uid)
    with pytest.raises(InputError, match="only a detection"):
        lesion_reviews.review_lesion(node.store, marked["uid"], "reject", "test")


def test_a_mark_on_another_reconstruction_merges_too(node):
    study, _ = add_detected_study(node, "two series")
    others = build_ct_series(drawing.get_volume(), study, number=7)
    node.send(*others, build_report(others, BALL, as_line=True))
    assert list_states(node, study) == [("reader", True), ("detector", False)]


def test_reviews_outlast_the_detections_and_can_be_undone(node):
    study, images = add_detected_study(node, "reviewed")
    large, small = (row["uid"] for row in iterate_lesions(node.store, study.uid))

    def list_unreviewed_scores():
        with node.store.read() as txn:
            entries = lesion_reviews.iterate_unreviewed(txn)
            return [e.case.score for e in entries if e.case.study_uid == study.uid]

    assert list_unreviewed_scores() == [0.9, 0.6]
    lesion_reviews.review_lesion(node.store, large, "confirm", "test")
    rejection = lesion_reviews.review_lesion(node.store, small, "reject", "test")
    assert list_unreviewed_scores() == []
    assert list_states(node, study) == [("detector", True)]

    store_detections(
        node.store, study.uid, [create_detection(images, OTHER_BALL.padded((1, 0, 1)))]
    )
    assert list_states(node, study) == [("detector", True)]
    assert next(iterate_lesions(node.store, study.uid))["uid"] == large
    lesion_reviews.undo_review(node.store, study.uid, rejection.id, "test")
    assert list_states(node, study) == [("detector", True), ("detector", False)]
    with pytest.raises(NotFoundError):
        lesion_reviews.undo_review(node.store, study.uid, rejection.id, "test")


def test_report_evidence_confirms_a_candidate_below_the_threshold_until_it_is_removed(node):
    study, images = add_detected_study(node, "cited", is_above_threshold=False)
    assert list_states(node, study) == [("detector", False)]
    mark = create_detection(images, OTHER_BALL).create_mark(study.uid, "report")
    with node.store.write() as txn:
        stored_marks.set_stored_marks(txn, study.uid, "test", [mark])
    assert list_states(node, study) == [("report", True), ("detector", False)]
    with node.store.write() as txn:
        stored_marks.set_stored_marks(txn, study.uid, "test", [])
    assert list_states(node, study) == [("detector", False)]


def test_a_stored_click_confirms_the_detection_under_it(node):
    study, images = add_detected_study(node, "clicked")
    location = study.uid, str(images[0].SeriesInstanceUID), 0
    click = stored_marks.create_stored_mark(*location, [(22, 19, 20)], "report")
    click = replace(click, collection="Teaching file")
    with node.store.write() as txn:
        stored_marks.add_stored_marks(txn, study.uid, [click])
    assert list_states(node, study) == [("report", True), ("detector", False)]
    assert node.search_similar(click.uid).query.collection == "Teaching file"


def test_a_focus_gives_its_suv_to_the_lesion_at_its_location(node):
    study, images = add_detected_study(node, "focus")
    focus = create_detection(images, BALL.padded(2), suv_max=7.5, metabolic_volume_mm3=3000.0)
    store_detections(node.store, study.uid, [focus, create_detection(images, BALL)])
    node.wait_until_idle()
    [row] = iterate_lesions(node.store, study.uid)
    assert (row["suv_max"], row["metabolic_volume_mm3"], row["confirmed"]) == (7.5, 3000, False)

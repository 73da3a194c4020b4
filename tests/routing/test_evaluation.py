"""What is answered, how often, and what is not."""

import json

import pytest

from dicomnode.dicom.building import build_dataset
from dicomnode.storage import backlog, outbox
from dicomnode.synthetic.datasets import save_datasets
from dicomnode.synthetic.reports import build_report
from retrieval import Box, InputError
from tests.indexing.test_arrival import create_rejection_kos
from tests.local_node import create_marked_study
from tests.routing.helpers import ONE_ANSWER, count_answer_modalities, filter_answer_instances


def create_correction(predecessor, images, *boxes, number):
    document = build_report(images, *boxes, number=number)
    reference = build_dataset(
        ReferencedSOPClassUID=predecessor.SOPClassUID,
        ReferencedSOPInstanceUID=predecessor.SOPInstanceUID,
    )
    series = build_dataset(
        SeriesInstanceUID=predecessor.SeriesInstanceUID, ReferencedSOPSequence=[reference]
    )
    document.PredecessorDocumentsSequence = [
        build_dataset(
            StudyInstanceUID=predecessor.StudyInstanceUID, ReferencedSeriesSequence=[series]
        )
    ]
    return document


def create_disjoint_boxes(box, count):
    """Return `count` disjoint boxes of decreasing size around the centre of `box`."""
    x, y, z = box.centre
    corners = [(x - 12, y - 12), (x + 3, y - 12), (x - 12, y + 3), (x + 3, y + 3)][:count]
    return [Box((a, b, z - 3), (a + 9 - n, b + 9 - n, z + 3)) for n, (a, b) in enumerate(corners)]


def test_an_answer_is_replaced_only_when_its_box_changes(site, peers):
    study, images, marks, box = create_marked_study("Replaced", 5, description="SINK")
    site.receive_live(*images, marks)
    [first] = site.list_outbox_rows(study)

    _, twin_images, twin_marks, _ = create_marked_study("Twin", 5)
    site.receive_live(*twin_images, twin_marks)  # the index grows by a perfect hit
    same = create_correction(marks, images, box, number=101)
    site.receive_live(marks, same)
    site.run_command("answer", study.uid)
    assert (
        site.list_outbox_rows(study) == [first]
        and count_answer_modalities(peers.received, study) == ONE_ANSWER
    )

    wider = Box(box.low, (box.high[0] + 3, *box.high[1:]))
    site.receive_live(create_correction(same, images, wider, number=102))
    assert [row.replaces for row in site.list_outbox_rows(study)] == ["", first.kos]
    kos = filter_answer_instances(peers.received, study)[-1]
    assert any(first.kos in item.get("TextValue", "") for item in kos.ContentSequence)


def test_an_answer_is_replaced_when_late_images_change_its_voxels(site):
    study, images, _, box = create_marked_study("Late", 6, description="SINK")
    site.receive_live(*images[::2], build_report(images[::2], box))
    site.receive_live(*images[1::2])
    rows = site.list_outbox_rows(study)
    assert [(row.state, row.replaces) for row in rows] == [("sent", ""), ("sent", rows[0].kos)]


def test_each_new_lesion_gets_its_own_answer_up_to_the_cap(site, peers):
    study, images, _, box = create_marked_study("Many", 7, description="SINK")
    *three, fourth = create_disjoint_boxes(box, 4)
    marks = build_report(images, *three)
    site.receive_live(*images, marks)
    cards = [
        item for item in filter_answer_instances(peers.received, study) if item.SeriesNumber == 9002
    ]
    assert len(cards) == 6
    descriptions = sorted({card.SeriesDescription.lower() for card in cards})
    assert ["1 of 3" in descriptions[0], "2 of 3" in descriptions[1]] == [True, True]
    assert "max_lesions" in site.run_command("status", "--all").stdout

    again = create_correction(marks, images, *three, number=101)
    site.receive_live(again)
    assert len(site.list_outbox_rows(study)) == 2
    site.receive_live(create_correction(again, images, *three, fourth, number=102))
    assert [row.replaces for row in site.list_outbox_rows(study)] == ["", "", ""]


def test_a_mark_that_no_rule_matches_is_indexed_and_not_answered(site):
    study, images, marks, _ = create_marked_study("Unmatched", 8)
    site.receive_live(*images, marks)
    assert "no rule matches" in site.run_command("answer", marks.SOPInstanceUID).stdout
    assert site.list_outbox_rows(study) == []


def test_an_import_sends_nothing_unless_asked(site, peers, tmp_path):
    study, images, marks, _ = create_marked_study("Imported", 9, description="SINK")
    save_datasets([*images, marks], tmp_path)
    site.run_command("import", tmp_path)
    site.wait_until_idle()
    assert site.list_outbox_rows(study) == []
    for _ in range(2):
        site.run_command("import", tmp_path, "--answer")
        assert count_answer_modalities(peers.received, study) == ONE_ANSWER


def test_resend_sends_the_same_instances(site, peers):
    study, images, marks, _ = create_marked_study("Again", 10, description="SINK")
    site.receive_live(*images, marks)
    [row] = json.loads(site.run_command("outbox", study.uid, "--json").stdout)["answers"]
    site.run_command("resend", row["id"])
    received = filter_answer_instances(peers.received, study)
    assert len(received) == 10 and received[:5] == received[5:]
    with pytest.raises(InputError, match="no answer 999999"):
        site.run_command("resend", 999999)


def test_forgetting_a_hit_stops_an_unsent_answer_and_lists_the_sent_ones(site):
    study, images, marks, _ = create_marked_study("Recalled", 11, description="SINK DOWN")
    site.receive_live(*images, marks)
    with site.node.store.write() as txn:
        sent, unsent = outbox.list_study_deliveries(txn, study.uid)
        delivered = backlog.remove_study_tasks(txn, unsent.hit_studies[0])
    assert sent in delivered and unsent.id not in [item.id for item in delivered]
    site.wait_until_idle()
    _, requeued = site.list_outbox_rows(study)
    assert requeued.peer == "DOWN" and requeued.id > int(unsent.id)
    with site.node.store.write() as txn:
        assert sent in backlog.remove_study_tasks(txn, study.uid)
    site.wait_until_idle()
    assert [row.peer for row in site.list_outbox_rows(study)] == ["SINK"]


def test_an_unsent_answer_is_stopped_when_its_mark_is_rejected(site):
    study, images, marks, _ = create_marked_study("Rejected", 27, description="DOWN")
    site.receive_live(*images, marks)
    assert len(site.list_outbox_rows(study)) == 1
    site.receive_live(create_rejection_kos(study, marks, [marks]))
    site.run_command("resend")
    assert site.list_outbox_rows(study) == []


def test_a_rule_is_tried_on_a_file_without_sending(site, tmp_path):
    study, images, marks, _ = create_marked_study("Tried", 12, description="SINK")
    paths = save_datasets([marks, images[0]], tmp_path)
    marks_report, image_report = json.loads(site.run_command("try-rules", *paths, "--json").stdout)[
        "files"
    ]
    assert [item["send_to"] for item in marks_report["rules"] if item["sends"]] == ["SINK"]
    assert marks_report["rules"][1]["text"] == "StudyDescription is 'SINK', not '*FLAKY*'"
    assert not any(item["sends"] for item in image_report["rules"])
    assert marks.SOPInstanceUID not in site.get_instances() and site.list_outbox_rows(study) == []
    (tmp_path / "text").write_text("not DICOM")
    with pytest.raises(InputError, match="DICOM"):
        site.run_command("try-rules", tmp_path / "text")

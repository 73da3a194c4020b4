"""Later versions of a report in a running node: arrival order, rejection, removal and rereading."""

from dataclasses import replace
from itertools import permutations

import pytest

from dicomnode.storage.annotation_index import ANNOTATIONS_BY_REFERENCE, add_annotation
from dicomnode.storage.cases import ANNOTATIONS
from dicomnode.storage.catalogue import INSTANCES, WITHDRAWN, Withdrawal, is_rejected
from dicomnode.storage.job_queue import JOBS, enqueue_job
from dicomnode.storage.removal import remove_instances
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box
from tests.annotations.drawing import ADDENDED, REPLACED, add_predecessor
from tests.indexing.test_arrival import create_rejection_kos
from tests.local_node import create_marked_study


def make_versions(name, *purposes):
    """Return a study, its images and a chain of reports, each with a lesion beside the last."""
    study, images, _, box = create_marked_study(name)
    x, y, z = box.centre
    reports = []
    for index in range(len(purposes) + 1):
        left = x - 14 + 10 * index
        lesion = Box((left, y - 4, z - 3), (left + 7, y + 4, z + 3))
        reports.append(build_report(images, lesion, number=100 + index))
    for earlier, later, purpose in zip(reports, reports[1:], purposes, strict=False):
        add_predecessor(later, earlier, purpose)
    return study, images, reports


def list_marking_reports(node, study, reports):
    names = {name for lesion in node.list_lesions(study) for name in lesion.mark_uids}
    return [index for index, document in enumerate(reports) if document.SOPInstanceUID in names]


def remove_object(node, document):
    with node.store.write() as txn:
        remove_instances(node.node.indexes, txn, [INSTANCES.require(txn, document.SOPInstanceUID)])
    node.wait_until_idle()


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_a_chain_gives_its_last_version_in_any_order(node, order):
    study, images, reports = make_versions(f"chain {order}", None, REPLACED)
    node.send(*images)
    for index in order:
        node.send(reports[index])
    assert list_marking_reports(node, study, reports) == [2]


def test_an_addendum_and_a_follow_up_keep_the_earlier_lesions(node):
    study, images, reports = make_versions("baseline", ADDENDED)
    later_study, later_images, follow_up, _ = create_marked_study("follow-up")
    node.send(*images, *reports, *later_images, add_predecessor(follow_up, reports[0]))
    assert list_marking_reports(node, study, reports) == [0, 1]
    assert len(node.list_lesions(later_study)) == 1


@pytest.mark.parametrize("purpose", [None, REPLACED], ids=["revised", "replaced"])
@pytest.mark.parametrize("cause", ["rejected", "rejected first", "removed"])
def test_a_predecessor_returns_without_its_successor(node, purpose, cause):
    study, images, reports = make_versions(f"undone {bool(purpose)} {cause}", purpose, purpose)
    note = create_rejection_kos(study, reports[0], reports[2:])
    if cause == "rejected first":
        node.send(note)
    node.send(*images, *reports, live=False)  # as a backfill fetches them
    if cause == "rejected":
        node.send(note)
    elif cause == "removed":
        remove_object(node, reports[2])
    assert list_marking_reports(node, study, reports) == [1]


def test_a_report_stays_withdrawn_while_any_object_withdraws_it(node):
    study, images, reports = make_versions("two successors", REPLACED, None)
    del reports[2].PredecessorDocumentsSequence
    note = create_rejection_kos(study, reports[0], reports[:1])
    node.send(*images, *reports[:2], add_predecessor(reports[2], reports[0], REPLACED), note)
    for removed, expected in [(note, [1, 2]), (reports[1], [2]), (reports[2], [0])]:
        remove_object(node, removed)
        assert list_marking_reports(node, study, reports) == expected


def test_a_chain_may_pass_through_another_study(node):
    study, images, reports = make_versions("detour", None)
    _, other_images, middle, _ = create_marked_study("detour middle")
    del reports[1].PredecessorDocumentsSequence
    node.send(*images, reports[0], add_predecessor(reports[1], middle))
    assert list_marking_reports(node, study, reports) == [0, 1]
    node.send(*other_images, add_predecessor(middle, reports[0]))
    assert list_marking_reports(node, study, reports) == [1]
    remove_object(node, middle)
    assert list_marking_reports(node, study, reports) == [0, 1]


def test_reading_an_annotation_again_undoes_its_earlier_reading(node):
    study, images, reports = make_versions("reread", ADDENDED, ADDENDED)
    first_uid, second_uid, third_uid = (str(document.SOPInstanceUID) for document in reports)
    node.send(*images, *reports, create_rejection_kos(study, reports[0], reports[2:]))
    with node.store.write() as txn:
        current = ANNOTATIONS.require(txn, second_uid)
        stale_mark = replace(current.marks[0], tracking_uids=("1.2.3.4",))
        stale = replace(current, marks=(stale_mark,), replaces=(first_uid, third_uid))
        add_annotation(txn, stale, live=False, triggers_rules=False)
        assert [job.triggers_rules for job in JOBS.values(txn)] == [False]
        assert WITHDRAWN.get(txn, first_uid) == Withdrawal(second_uid, False)
        for uid in (first_uid, third_uid):  # format 1 did not index withdrawals
            for member in ANNOTATIONS_BY_REFERENCE.list_members(txn, uid):
                ANNOTATIONS_BY_REFERENCE.remove(txn, uid, member)
        enqueue_job(txn, "annotation", second_uid, triggers_rules=False)
    node.wait_until_idle()
    assert list_marking_reports(node, study, reports) == [0, 1]
    with node.store.read() as txn:
        assert not WITHDRAWN.has(txn, first_uid)
        assert is_rejected(txn, third_uid)
        assert ANNOTATIONS_BY_REFERENCE.list_members(txn, "1.2.3.4") == []


def test_uid_of_a_superseded_report_queries_its_last_version(node):
    study, images, reports = make_versions("asked by an old UID", None, None)
    node.send(*images, *reports)
    [lesion] = node.list_lesions(study)
    assert node.search_similar(reports[0].SOPInstanceUID).query == lesion.case

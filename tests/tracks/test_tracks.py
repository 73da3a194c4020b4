from datetime import date

import pytest

from dicomnode.labels.diagnoses import assign_diagnosis
from dicomnode.maintenance.forget import forget_selection, select_for_erasure
from dicomnode.search.lesions import iterate_lesions
from dicomnode.storage.cases import list_study_detections
from dicomnode.storage.catalogue import STUDIES
from dicomnode.synthetic.reports import get_tracking_uid
from dicomnode.tracks import edits, timeline
from retrieval import InputError
from tests.local_node import start_local_node
from tests.tracks.scans import create_scan


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with start_local_node(tmp_path_factory.mktemp("node"), methods=("nodule",)) as local_node:
        yield local_node


def store_scans(node, *scans, marked=()):
    for scan in scans:
        node.send(*scan.images, *([scan.draw_lines()] if scan in marked else []), live=False)


def list_rows(node, scan):
    return list(iterate_lesions(node.store, scan.study.uid))


def get_outcome(node, scan):
    outcome = list_rows(node, scan)[0]["outcome"]
    return outcome and (outcome["term"], outcome["class"], outcome["basis"])


def find_prior(node, scan):
    with node.store.read() as txn:
        return timeline.find_prior(txn, node.list_lesions(scan.study)[0])


@pytest.fixture(scope="module")
def growing(node):
    """The unmarked baseline arrives last."""
    scans = create_scan("Grows", "20230101", 11), create_scan("Grows", "20230521", 14)
    store_scans(node, *scans[::-1], marked=scans[1:])
    return scans


def test_late_unmarked_prior_joins_the_track_and_stays_unconfirmed(node, growing):
    [earlier], [later] = (list_rows(node, scan) for scan in growing)
    assert earlier["track"] == later["track"]
    assert (earlier["confirmed"], later["confirmed"]) == (False, True)
    prior = find_prior(node, growing[1])
    assert (prior.study_date, prior.is_automatic) == (date(2023, 1, 1), True)
    assert prior.change.doubling_days == pytest.approx(135, rel=0.4)
    term = f"grew, doubling in {prior.change.doubling_days:.0f} days"
    assert get_outcome(node, growing[1]) == (term, "indeterminate", "follow-up")


def test_user_splits_and_joins(node, growing):
    [later] = node.list_lesions(growing[1].study)
    with node.store.write() as txn:
        [earlier] = list_study_detections(txn, growing[0].study.uid)
        edits.split_track(txn, later, "test")
    node.wait_until_idle()
    assert (find_prior(node, growing[1]), get_outcome(node, growing[1])) == (None, None)
    with node.store.write() as txn:
        edits.join_tracks(txn, earlier, later, "test")
    node.wait_until_idle()
    assert not find_prior(node, growing[1]).is_automatic


def test_forgetting_the_marked_study_removes_what_was_found_from_it(node, growing):
    forget_selection(node.node, select_for_erasure(node.store, [], [growing[1].study.uid]), "test")
    node.wait_until_idle()
    assert list_rows(node, growing[0]) == []


@pytest.fixture(scope="module")
def stable(node):
    scans = [create_scan("Stable", day, 12) for day in ("20200110", "20210110", "20220320")]
    store_scans(node, *scans, marked=scans[:2])
    return scans


def test_track_is_one_hit_and_shows_its_later_scans(node, stable):
    query = create_scan("Query", "20240101", 12)
    store_scans(node, query, marked=[query])
    hits = node.search_similar(query.study.uid).hits
    [hit] = [hit for hit in hits if hit.case.study_uid in {scan.study.uid for scan in stable}]
    assert [scan.interval_days for scan in hit.later_scans] in ([366, 800], [434])
    assert hit.outcome.term == "unchanged for 26 months"


def test_stability_is_benign_unless_the_patient_has_a_malignancy(node, stable):
    assert get_outcome(node, stable[0]) == ("unchanged for 26 months", "benign", "follow-up")
    with node.store.write() as txn:
        assign_diagnosis(txn, STUDIES.require(txn, stable[2].study.uid), "Adenocarcinoma")
    node.wait_until_idle()
    assert get_outcome(node, stable[0])[1] == "indeterminate"
    with node.store.write() as txn:
        assign_diagnosis(txn, node.list_lesions(stable[1].study)[0], "Hamartoma")
    assert get_outcome(node, stable[0])[::2] == get_outcome(node, stable[1])[::2]
    assert get_outcome(node, stable[0])[2] == "manual"


def test_removed_lesion_is_no_longer_seen_and_its_neighbour_keeps_its_own_track(node):
    first, second = create_scan("Two", "20200101", 13, 12), create_scan("Two", "20200901", 0, 12)
    node.send(*first.images, first.draw_lines(0, 1), *second.images, live=False)
    removed, neighbour = sorted(list_rows(node, first), key=lambda row: -row["box"][1])
    [found] = list_rows(node, second)
    assert found["track"] == neighbour["track"] != removed["track"]
    assert removed["outcome"]["term"] == "no longer seen"
    assert neighbour["outcome"]["term"] == "unchanged for 8 months"


def test_tracking_uid_links_without_a_search_and_never_across_patients(node):
    first, second = (create_scan("Uid", day, 12) for day in ("20200101", "20200601"))
    namesake = create_scan("Uid", "20190101", 12, birth_date="19300101")
    reports = [scan.draw_lines() for scan in (first, second, namesake)]
    for report in reports:
        group = report.ContentSequence[-1].ContentSequence[0]
        group.ContentSequence[1].UID = get_tracking_uid(reports[0])
    node.send(*first.images, *second.images, *namesake.images, *reports, live=False)
    assert not find_prior(node, second).is_automatic
    assert find_prior(node, first) is None
    [own], [other] = node.list_lesions(first.study), node.list_lesions(namesake.study)
    with pytest.raises(InputError, match="one patient"), node.store.write() as txn:
        edits.join_tracks(txn, own, other, "test")

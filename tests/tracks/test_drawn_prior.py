"""The prior of a mark that is drawn and not stored."""

import pytest
from msgspec.structs import replace

from dicomnode.tracks import edits, timeline
from tests.local_node import start_local_node
from tests.tracks.scans import create_scan


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with start_local_node(tmp_path_factory.mktemp("node"), methods=("nodule",)) as local_node:
        yield local_node


def search_line(node, scan, lesion_index=0, **options):
    box = scan.boxes[lesion_index]
    ends_mm = tuple((x_mm, *box.centre[1:]) for x_mm in (box.low[0], box.high[0]))
    options = {"box": box, "points_mm": ends_mm, "searches_prior": True, **options}
    return node.search_similar(scan.study.uid, **options)


def test_line_finds_its_prior_in_unmarked_scans_and_a_new_neighbour_finds_none(node):
    diameters_mm = {
        "20220101": (9, 0),
        "20230101": (11, 0),
        "20230521": (14, 12),
        "20240101": (16,),
    }
    scans = [create_scan("Drawn", day, *mm) for day, mm in diameters_mm.items()]
    namesake = create_scan("Drawn", "20230301", 12, birth_date="19300101")
    node.send(*(image for scan in (*scans, namesake) for image in scan.images), live=False)
    answer = search_line(node, scans[2])
    prior = answer.prior
    assert (prior.case.study_uid, prior.is_automatic) == (scans[1].study.uid, True)
    assert prior.case.centre == pytest.approx(scans[1].boxes[0].centre, abs=2.5)
    assert prior.change.kind == "grew"
    assert prior.change.ratio == pytest.approx((14 / 11) ** 3, rel=0.3)
    unsearched = search_line(node, scans[2], searches_prior=False)
    assert unsearched.prior is None
    assert unsearched.kos_uid != answer.kos_uid
    assert search_line(node, scans[2], lesion_index=1).prior is None
    assert search_line(node, scans[0]).prior is None
    with node.store.read() as txn:
        assert timeline.is_still_prior(txn, answer.query, prior.case)
        assert not timeline.is_still_prior(txn, search_line(node, namesake).query, prior.case)


def test_line_on_a_stored_lesion_follows_its_track_and_a_users_split(node):
    first, second = create_scan("Split", "20230101", 11), create_scan("Split", "20230521", 14)
    node.send(*first.images, *second.images, second.draw_lines(), live=False)
    assert search_line(node, second).prior.case.study_uid == first.study.uid
    [lesion] = node.list_lesions(second.study)
    with node.store.write() as txn:
        edits.split_track(txn, lesion, "test")
    assert search_line(node, second).prior is None


def test_line_on_a_match_that_a_user_has_split_off_has_no_prior(node):
    first, second = create_scan("Match", "20230101", 11), create_scan("Match", "20230521", 14)
    node.send(*first.images, *second.images, first.draw_lines(), live=False)
    [lesion] = node.list_lesions(first.study)
    answer = search_line(node, second)
    other_lesion = replace(answer.query, box=second.boxes[0].padded(40))
    with node.store.write() as txn:
        assert timeline.is_still_prior(txn, answer.query, lesion.case)
        assert not timeline.is_still_prior(txn, other_lesion, lesion.case)
        edits.split_track(txn, lesion, "test")
        assert not timeline.is_still_prior(txn, answer.query, lesion.case)
    assert search_line(node, second).prior is None

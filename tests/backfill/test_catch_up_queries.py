"""Catch-up against archives that support more or less of C-FIND. Nothing is indexed here."""

import time
from contextlib import suppress
from datetime import datetime, timedelta

import pytest

from dicomnode.backfill import catch_up
from dicomnode.dicom.building import encode_file
from dicomnode.dicom.provenance import KOS_CLASS, MANUFACTURER
from dicomnode.maintenance import resolution
from dicomnode.maintenance.exclusions import add_exclusions
from dicomnode.maintenance.status import get_status
from dicomnode.network.dimse import StatusCode
from dicomnode.node import Node
from dicomnode.routing.peer_probing import probe_peer
from dicomnode.storage import backlog, contact_gaps, tasks
from dicomnode.storage.contact_gaps import CONTACT_GAPS, PEER_CONTACTS, PeerContact
from dicomnode.util.errors import PeerError
from tests.backfill.helpers import copy_to_new_series, get_instance_uids, get_stored_uids
from tests.backfill.outage import create_new_mark, set_timestamp
from tests.backfill.query_archive import QueryArchive
from tests.backfill.test_dcmqrscp import run_dcmqrscp
from tests.local_node import create_settings
from tests.maintenance.helpers import create_marked_scan
from tests.network.helpers import run_storage_scp
from tests.ports import find_free_port

HOUR_SECONDS, DAY_SECONDS = 3600, 86_400
STORAGE = "1.2.840.10008.5.1.4.1.1."
_, OLD_IMAGES, OLD_MARKS = create_marked_scan("old study")


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(contact_gaps, "FORWARDING_QUIET_SECONDS", 0)
    monkeypatch.setattr(catch_up, "_REJECTION_NOTE_TIMEOUT_SECONDS", 0)


@pytest.fixture
def port():
    return find_free_port()


def open_node(directory, port, **settings):
    peers = {"PACS": {"port": port, "fetch_by": "get"}}
    return Node(
        create_settings(
            directory,
            **{"peers": peers, "rules": [{"send_to": "PACS", "min_closeness": 0}], **settings},
        )
    )


@pytest.fixture
def node(tmp_path, port):
    with open_node(tmp_path / "data", port) as opened:
        yield opened


def open_gap(node, seconds=HOUR_SECONDS, age_seconds=100 * DAY_SECONDS):
    """Start as a node that was installed `age_seconds` ago, and has been down for `seconds`."""
    with node.store.write() as txn:
        now = time.time()
        PEER_CONTACTS.put(txn, "PACS", PeerContact("PACS", now - age_seconds, now - seconds))
    probe_peer(node, "PACS")


def get_task(node, subject="PACS"):
    with node.store.read() as txn:
        return tasks.get_task(txn, "catch-up", subject)


def run_until_done(node, subject="PACS"):
    """Attempt the task as the scheduler would, and return the problems that are left."""
    for _ in range(4):
        if (task := get_task(node, subject)) and task.state != "expired":
            try:
                catch_up.run_catch_up(node, task)
            except PeerError as error:
                with node.store.write() as txn:
                    tasks.record_task_failure(txn, task, str(error))
    return get_status(node.store).problems


def create_new_study(name="new study"):
    _, images, marks = create_marked_scan(name)
    return set_timestamp([*images, marks], "Study", "Series", "Content")


def test_each_kind_of_mark_is_found_by_the_date_that_it_has(node, port):
    def create_mark(modality, sop_class, prefix, name=""):
        mark = copy_to_new_series(
            OLD_MARKS, modality + name, Modality=modality, SOPClassUID=STORAGE + sop_class
        )
        if modality == "SEG":
            mark.add_new("PixelData", "OB", b"\0\0")
        return set_timestamp([mark], prefix)[0]

    expected = [
        create_mark("SR", "88.33", "Content"),
        create_mark("SR", "88.33", "Series", "copied content date"),
        create_mark("KO", "88.59", "Content"),
        create_mark("SEG", "66.4", "InstanceCreation"),
        create_mark("RTSTRUCT", "481.3", "StructureSet"),
        create_mark("PR", "11.1", "PresentationCreation"),
        create_new_mark(OLD_MARKS, "appended", SeriesInstanceUID=OLD_MARKS.SeriesInstanceUID),
        create_new_mark(OLD_MARKS, "western zone", datetime.now() - timedelta(hours=9)),
    ]
    others = [
        create_mark("SR", "88.67", "Content", "dose report"),
        create_new_mark(OLD_MARKS, "earlier", datetime.now() - timedelta(hours=15)),
        create_new_mark(
            OLD_MARKS, "answer", Modality="KO", SOPClassUID=KOS_CLASS, Manufacturer=MANUFACTURER
        ),
        *create_new_study()[:-1],
    ]
    with QueryArchive([*OLD_IMAGES, OLD_MARKS, *expected, *others]).serve(port) as archive:
        open_gap(node)
        assert run_until_done(node) == []
        assert sorted(archive.sent_uids) == sorted(get_instance_uids(expected))
        archive.queries.clear()
        open_gap(node)
        assert run_until_done(node) == []
        assert len(archive.sent_uids) == len(expected)
        assert len(archive.queries) <= 20


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"relational": "refuse"}, "does not answer a C-FIND"),
        ({"relational": "abort"}, "aborts a C-FIND"),
        ({"relational": "empty"}, "no matches to a relational C-FIND"),
        ({"unsupported_keywords": ("ContentDate",)}, "SR objects by ContentDate"),
        ({"unmatched_keywords": ("ContentDate",)}, "SR objects by ContentDate"),
    ],
)
def test_limited_c_find_yields_new_studies_and_one_problem(node, port, options, reason):
    *_, new_mark = new_study = create_new_study()
    datasets = [*OLD_IMAGES, OLD_MARKS, create_new_mark(OLD_MARKS, "added"), *new_study]
    with QueryArchive(datasets, **options).serve(port) as archive:
        open_gap(node)
        [problem] = run_until_done(node)
    assert reason in problem
    assert archive.sent_uids == [new_mark.SOPInstanceUID]


def test_dcmqrscp_has_one_problem_for_all_gaps_which_can_be_dismissed(tmp_path):
    *_, new_mark = new_study = create_new_study()
    datasets = [*OLD_IMAGES, OLD_MARKS, create_new_mark(OLD_MARKS, "added"), *new_study]
    with (
        run_dcmqrscp(tmp_path / "pacs", datasets) as port,
        open_node(tmp_path / "data", port) as node,
    ):
        open_gap(node)
        start = datetime.now() - timedelta(hours=1)
        run_until_done(node)
        open_gap(node, 5)
        [problem] = run_until_done(node)
        assert get_stored_uids(node.store) == get_instance_uids([new_mark])
        task = get_task(node, "PACS\\uncovered")
        assert "dicomnode backfill PACS" in problem and f"dismiss task {task.id}" in problem
        listed_start = datetime.fromisoformat(problem.partition("between ")[2][:19])
        assert abs(listed_start - start) < timedelta(minutes=5)
        resolution.dismiss_tasks(node.store, [task.id], "test")
        with node.store.read() as txn:
            assert (CONTACT_GAPS.count(txn), list(backlog.iterate_problems(txn))) == (0, [])


def test_retry_covers_a_gap_once_relational_queries_work(node, port):
    added = create_new_mark(OLD_MARKS, "added")
    with QueryArchive([OLD_MARKS, added], relational="refuse").serve(port) as archive:
        open_gap(node)
        assert len(run_until_done(node)) == 1
        resolution.retry_tasks(node.store, [], "test")
        assert len(run_until_done(node, "PACS\\uncovered")) == 1
        archive.relational = "match"
        resolution.retry_tasks(node.store, [], "test")
        assert run_until_done(node, "PACS\\uncovered") == []
    assert get_stored_uids(node.store) == get_instance_uids([added])


@pytest.mark.parametrize(
    ("find_limit", "limit_status"),
    [(10, 0), (3, StatusCode.CANCELLED), (3, StatusCode.OUT_OF_RESOURCES)],
)
@pytest.mark.parametrize("interval_seconds", [60, 0])
def test_a_limit_on_results_is_split_by_time_or_reported(
    node, port, find_limit, limit_status, interval_seconds
):
    now = datetime.now()
    moments = (now - timedelta(seconds=n * interval_seconds) for n in range(find_limit + 2))
    marks = [create_new_mark(OLD_MARKS, f"mark {n}", moment) for n, moment in enumerate(moments)]
    with QueryArchive(marks, find_limit=find_limit, limit_status=limit_status).serve(port):
        open_gap(node)
        problems = run_until_done(node)
    if interval_seconds:
        assert (get_stored_uids(node.store), problems) == (get_instance_uids(marks), [])
    else:
        assert len(get_stored_uids(node.store)) == find_limit
        assert ["limit on C-FIND results" in problem for problem in problems] == [True]


def test_an_undated_object_that_matches_any_date_is_reported_and_not_fetched(node, port):
    undated = copy_to_new_series(
        OLD_MARKS, "undated", Modality="RTSTRUCT", SOPClassUID=STORAGE + "481.3"
    )
    with QueryArchive([undated], matches_empty_values=True).serve(port) as archive:
        open_gap(node)
        [problem] = run_until_done(node)
    assert "RTSTRUCT objects without StructureSetDate" in problem and not archive.sent_uids


@pytest.mark.parametrize("datasets", [[], [*OLD_IMAGES, OLD_MARKS]])
def test_gap_without_new_instances_is_no_problem(node, port, datasets):
    with QueryArchive(datasets).serve(port) as archive:
        open_gap(node)
        assert (run_until_done(node), archive.sent_uids) == ([], [])


@pytest.mark.parametrize(
    ("gap", "age", "reason"),
    [
        ({"seconds": 5, "age_seconds": 10}, timedelta(hours=1), "before the node's first contact"),
        ({"seconds": 30 * DAY_SECONDS}, timedelta(days=20), "only the last 14 days"),
    ],
)
def test_instance_before_the_window_is_reported_and_not_fetched(node, port, gap, age, reason):
    early = create_new_mark(OLD_MARKS, "early", datetime.now() - age)
    new = create_new_mark(OLD_MARKS, "new")
    with QueryArchive([early, new]).serve(port):
        open_gap(node, **gap)
        [problem] = run_until_done(node)
    assert reason in problem and get_stored_uids(node.store) == get_instance_uids([new])


def test_failed_series_keeps_the_gap_open_and_blocks_no_other(node, port):
    marks = [create_new_mark(OLD_MARKS, f"mark {number}") for number in range(3)]
    with QueryArchive(marks, withheld_uids=get_instance_uids(marks[:1])).serve(port) as archive:
        open_gap(node)
        assert len(run_until_done(node)) == 1
        assert get_stored_uids(node.store) == get_instance_uids(marks[1:])
        archive.withheld_uids.clear()
        assert run_until_done(node) == []
    assert sorted(archive.sent_uids) == sorted(get_instance_uids(marks))


def test_a_gap_stays_open_without_a_failure_while_the_pacs_is_down(node, port):
    archive = QueryArchive([added := create_new_mark(OLD_MARKS, "added")])
    with archive.serve(port):
        open_gap(node)
    assert (run_until_done(node), get_task(node).state) == ([], "waiting")
    with archive.serve(port):
        assert (run_until_done(node), get_stored_uids(node.store)) == (
            [],
            get_instance_uids([added]),
        )


def test_a_banned_patient_is_not_fetched(node, port):
    add_exclusions(node.store, [OLD_MARKS.PatientID], [], "", "never-stored", "test")
    with QueryArchive([create_new_mark(OLD_MARKS, "added")]).serve(port) as archive:
        open_gap(node)
        assert (run_until_done(node), archive.sent_uids) == ([], [])


def test_a_peer_without_c_find_has_a_problem_only_if_it_forwards(tmp_path):
    with run_storage_scp() as (port, _), open_node(tmp_path / "data", port) as node:
        open_gap(node)
        assert run_until_done(node) == []
        node.receive(encode_file(OLD_IMAGES[0]), source="PACS", live=True)
        open_gap(node)
        [problem] = run_until_done(node)
    assert "cannot be queried" in problem


def test_a_gap_opens_after_a_start_or_an_outage_and_keeps_its_start(node, port):
    def probe(in_contact):
        probe_peer(node, "PACS", in_contact)
        with node.store.read() as txn:
            return CONTACT_GAPS.get(txn, "PACS"), PEER_CONTACTS.require(txn, "PACS").last_contact

    in_contact = set()
    with QueryArchive([]).serve(port) as archive:
        assert probe(in_contact)[0] is None  # a first start
        gap, last_contact = probe(in_contact)
        assert (gap, archive.queries) == (None, [])
    assert probe(in_contact) == (None, last_contact)
    with QueryArchive([]).serve(port):
        first_gap, _ = probe(in_contact)
        superseded_task = get_task(node)
        gap, end = probe(set())  # a restart before the gap is covered
        catch_up.run_catch_up(node, superseded_task)
        assert (first_gap.start, gap.start, gap.end) == (last_contact, last_contact, end)
        assert probe(in_contact)[0] == gap
        assert run_until_done(node) == []
        with suppress(OSError), node.store.disk_guard.guard_write(1 << 60):  # a full disk
            pass
        assert probe(in_contact)[0] is None
        with node.store.disk_guard.guard_write(0):
            pass
        assert probe(in_contact)[0] is not None


@pytest.mark.parametrize("change", ["from_peers", "may", "catch_up"])
def test_no_gap_opens_for_a_peer_that_may_not_forward_or_be_fetched_from(tmp_path, port, change):
    settings = {
        "from_peers": {"fetch": {"from_peers": []}},
        "catch_up": {"peers": {"PACS": {"port": port, "catch_up": False}}},
        "may": {"peers": {"PACS": {"port": port, "may": ["query"]}}},
    }
    with (
        QueryArchive([]).serve(port),
        open_node(tmp_path / "data", port, **settings[change]) as node,
    ):
        open_gap(node)
        assert get_task(node) is None


def test_catch_up_waits_while_objects_arrive(node, port, monkeypatch):
    with QueryArchive([]).serve(port) as archive:
        open_gap(node)
        monkeypatch.setattr(contact_gaps, "FORWARDING_QUIET_SECONDS", 1000)
        node.receive(encode_file(OLD_IMAGES[0]), source="PACS", live=True)
        catch_up.run_catch_up(node, get_task(node))
    assert archive.queries == [] and get_task(node).due > time.time()

"""A serving node catches up with a real Orthanc that forwards nothing."""

import time

import pytest

from dicomnode.routing import listing
from dicomnode.storage import contact_gaps, tasks
from dicomnode.storage.contact_gaps import CONTACT_GAPS
from dicomnode.synthetic.archive import generate_petct_case
from tests.backfill.helpers import get_instance_uids, list_received_uids
from tests.backfill.outage import (
    create_new_mark,
    create_rejection_note,
    has_contact,
    set_timestamp,
    wait_for_catch_up,
)
from tests.backfill.query_archive import QueryArchive
from tests.maintenance.helpers import METHOD_SETTINGS, InProcessService, create_marked_scan
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.routing.helpers import count_answer_modalities, format_rule, run_command


@pytest.fixture(autouse=True)
def short_quiet_time(monkeypatch):
    monkeypatch.setattr(contact_gaps, "FORWARDING_QUIET_SECONDS", 0.1)


def start_and_catch_up(node):
    since = time.time()
    node.start()
    wait_for_catch_up(node, since)


@pytest.mark.parametrize(("model", "has_petct"), [("get", False), ("move", True)])
def test_instances_created_during_an_outage_are_answered_once(tmp_path, model, has_petct):
    pacs = Orthanc(tmp_path / "pacs")
    settings = format_peer_settings("PACS", pacs.port, more=f'fetch_by = "{model}"') + format_rule(
        "PACS"
    )
    methods = 'methods = ["size", "hsm"]\n' if has_petct else METHOD_SETTINGS
    node = InProcessService(tmp_path / "node", settings + "[fetch]\nwait_seconds = 0\n", methods)
    pacs.modalities = {"DICOMNODE": node.port}
    hit, rejected, unforwarded, marked_later, withdrawn = map(create_marked_scan, range(5))
    with pacs:
        for _, images, marks in (hit, rejected, unforwarded):
            pacs.upload(*images, marks)
        pacs.upload(*marked_later[1], *withdrawn[1])
        with node:
            node.wait_until(has_contact)
            node.local.send(*hit[1], hit[2], *rejected[1], rejected[2], live=False)
            earlier_uids = list_received_uids(node.node.store)

        petct = generate_petct_case(1, small=True)
        withdrawn_mark = create_new_mark(withdrawn[2], "withdrawn")
        new_instances = [
            create_new_mark(marked_later[2], "new mark"),
            create_rejection_note(rejected[0], rejected[2], rejected[1]),
            create_rejection_note(withdrawn[0], withdrawn[2], [withdrawn_mark]),
            *(set_timestamp(petct.datasets, "Study") if has_petct else ()),
        ]
        pacs.upload(withdrawn_mark, *new_instances)
        expected_uids = sorted(
            [*earlier_uids, *get_instance_uids([*new_instances, *marked_later[1]])]
        )
        answered = [marked_later[0], *[petct.study] * has_petct]
        for _ in range(2):  # the second start finds the node's own answers in the PACS
            try:
                start_and_catch_up(node)
                assert node.local.find_hit_studies(marked_later[0].uid) == [hit[0].uid]
                assert sorted(list_received_uids(node.node.store)) == expected_uids
                assert node.list_problems() == []
                with node.node.store.read() as txn:
                    assert [row.state for row in listing.list_outbox_rows(txn)] == ["sent"] * len(
                        answered
                    )
            finally:
                node.stop()
        assert [
            count_answer_modalities(pacs.list_instances(study.uid))["KO"] for study in answered
        ] == [1] * len(answered)


@pytest.mark.parametrize("damage", ["rebuild", "lost task", "salvage"])
def test_open_gap_survives_a_repair(tmp_path, damage):
    port, (_, _, marks) = find_free_port(), create_marked_scan("repaired")
    node = InProcessService(tmp_path, format_peer_settings("PACS", port) + format_rule("PACS"))
    with QueryArchive([]).serve(port), node:
        node.wait_until(has_contact)
        with node.node.store.write() as txn:
            contact_gaps.record_contact(txn, "PACS", was_interrupted=True)
            gap = CONTACT_GAPS.require(txn, "PACS")
            tasks.remove_task(txn, "catch-up", "PACS")
            if damage != "lost task":
                tasks.schedule_task(txn, "catch-up", "PACS", peer="PACS", delay_seconds=1000)
        node.local.send(marks, live=False)
    if damage == "salvage":
        (node.data / "catalogue" / "data.mdb").unlink()
    run_command(node.config, "check", "--repair", *["--rebuild"] * (damage != "salvage"))
    with node.open_store() as store, store.read() as txn:
        assert CONTACT_GAPS.get(txn, "PACS") == gap and has_contact(txn)
        assert list(tasks.iterate_lane(txn, tasks.get_lane(txn, "catch-up", "PACS")))

"""Backfills from a real Orthanc, which truncates every C-FIND result."""

import json
import subprocess
import sys
from contextlib import contextmanager
from datetime import date

import pytest

from dicomnode.backfill.runner import run_backfill
from dicomnode.backfill.throttle import Clock, Throttle
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.storage.backfills import BACKFILLS, BackfillRequest, BackfillState
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.outbox import DELIVERIES
from dicomnode.synthetic.datasets import SyntheticStudy
from dicomnode.util.errors import PeerError
from retrieval import InputError
from tests.backfill.helpers import (
    LESION_COUNT,
    METHODS,
    create_marked_study,
    get_instance_uids,
    get_stored_uids,
    list_expected_datasets,
    list_received_uids,
)
from tests.local_node import create_settings
from tests.running_node import RunningNode

OLD_STUDY_REQUEST = BackfillRequest("PACS", date(2019, 1, 1), date(2019, 1, 1))


def open_node(directory, pacs, peer_settings=(), **extra_settings):
    dicom = {"port": pacs.modalities["DICOMNODE"], "quiet_seconds": 0.1}
    peers = {"PACS": {"port": pacs.port, **dict(peer_settings)}}
    return Node(create_settings(directory, ("size",), dicom=dicom, peers=peers, **extra_settings))


@contextmanager
def revoke_permission(pacs, permission):
    entry = {"AET": "DICOMNODE", "Host": "127.0.0.1", "Port": pacs.modalities["DICOMNODE"]}
    pacs.call_rest("/modalities/DICOMNODE", entry | {permission: False}, "PUT")
    try:
        yield
    finally:
        pacs.call_rest("/modalities/DICOMNODE", entry, "PUT")


def test_killed_backfill_resumes_beside_a_serving_node_and_sends_nothing(pacs, tmp_path):
    extra_settings = (
        f"methods = {list(METHODS)}\n[peers.PACS]\nport = {pacs.port}\n[[rules]]\nsend_to = 'PACS'"
        "\nmin_closeness = 0"
    )
    with RunningNode(tmp_path, extra_settings) as node:
        arguments = ["backfill", "PACS", "--from", "2019", "--to", "March 2022", "--json"]
        command = [sys.executable, "-m", "dicomnode", *arguments, "--config", node.config]
        with subprocess.Popen([*command, "--rate", "200"], stderr=subprocess.DEVNULL) as first:
            node.wait_until(
                lambda txn: (
                    first.poll()
                    or any(progress.instance_count for progress in BACKFILLS.values(txn))
                )
            )
            first.kill()
        with node.open_store() as store:
            before = get_stored_uids(store)
        assert before < get_instance_uids(list_expected_datasets())

        result = node.run_command(*arguments, "--rate", "0")

        report = json.loads(result.stdout)
        assert (report["lesions"], report["petct_studies"]) == (LESION_COUNT, 1)
        assert (report["failed"], report["problems"]) == (0, [])
        assert "Fetching studies" in result.stderr
        assert "Listing" not in result.stderr
        with node.open_store() as store, store.read() as txn:
            assert get_stored_uids(store) == get_instance_uids(list_expected_datasets())
            received_uids = list_received_uids(store)
            refetched_series = {
                INSTANCES.require(txn, u).series_uid
                for u in received_uids
                if received_uids.count(u) > 1
            }
            assert len(refetched_series) <= 1  # the series that the kill cut off
            assert not DELIVERIES.count(txn)
            assert not BACKFILLS.count(txn)


def test_c_move_without_a_serving_node_through_an_outage_and_then_answers(pacs, tmp_path):
    rules = [{"send_to": "PACS", "count": 1, "min_closeness": 0}]
    request, old_study_uid = (
        BackfillRequest("PACS", date(2019, 1, 1), date(2021, 3, 4)),
        SyntheticStudy.from_name("Old").uid,
    )
    pauses = []

    def report_progress(stage, done, total):
        if stage == "Fetching studies" and done == 1:
            pacs.stop()

    def sleep(seconds):
        if seconds >= 1:
            pauses.append(seconds)
            if len(pauses) == 3:
                pacs.start()

    with open_node(tmp_path, pacs, {"fetch_by": "move"}, rules=rules) as node:
        progress = run_backfill(node, request, Throttle(clock=Clock(sleep=sleep)), report_progress)
        assert (progress.failure_count, pauses, get_status(node.store).lesions) == (
            0,
            [1, 2, 4],
            LESION_COUNT,
        )
        assert len(pacs.list_instances(old_study_uid)) == len(create_marked_study("Old"))

        second_progress = run_backfill(node, OLD_STUDY_REQUEST, Throttle(), answer=True)

        assert (second_progress.study_count, second_progress.instance_count) == (1, 0)
    added = [
        instance.Modality
        for instance in pacs.list_instances(old_study_uid)
        if instance.Modality not in ("CT", "SR")
    ]
    assert (len(added), added.count("KO")) == (3, 1)


def test_refused_study_is_a_problem_until_it_is_fetched(pacs, tmp_path):
    with open_node(tmp_path, pacs, {"fetch_by": "move"}) as node:
        with revoke_permission(pacs, "AllowMove"):
            progress = run_backfill(node, OLD_STUDY_REQUEST, Throttle())
        [problem] = get_status(node.store).problems
        assert progress.failure_count == 1
        assert problem.startswith(
            f"{SyntheticStudy.from_name('Old').uid}: the backfill did not get all of it"
        )

        assert run_backfill(node, OLD_STUDY_REQUEST, Throttle()).failure_count == 0
        assert (get_status(node.store).problems, get_status(node.store).lesions) == ([], 1)


def test_c_move_is_used_if_the_pacs_accepts_but_forbids_c_get(pacs, tmp_path):
    with revoke_permission(pacs, "AllowGet"), open_node(tmp_path, pacs) as node:
        assert run_backfill(node, OLD_STUDY_REQUEST, Throttle()).failure_count == 0
        assert get_stored_uids(node.store) >= get_instance_uids(create_marked_study("Old"))


def test_full_disk_stops_the_backfill_and_skips_no_study(pacs, tmp_path, monkeypatch):
    with open_node(tmp_path, pacs) as node:
        monkeypatch.setattr(node.store.disk_guard, "has_space_for", lambda size: False)
        with pytest.raises(InputError, match="the disk is full"):
            run_backfill(node, OLD_STUDY_REQUEST, Throttle())
        with node.store.read() as txn:
            assert (
                BackfillState(OLD_STUDY_REQUEST).pending_studies.count(txn),
                BACKFILLS.require(txn, OLD_STUDY_REQUEST.id).failure_count,
            ) == (1, 0)


def test_a_pacs_that_is_down_from_the_start_is_not_waited_for(pacs, tmp_path):
    unreachable_peer = {"port": pacs.modalities["DICOMNODE"]}
    with (
        open_node(tmp_path, pacs, unreachable_peer) as node,
        pytest.raises(PeerError, match="PACS is down"),
    ):
        run_backfill(node, OLD_STUDY_REQUEST, Throttle())

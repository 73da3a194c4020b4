"""No fetch requests, waits for or reports as failed a study that is never stored."""

import json
from datetime import date

import pytest

from dicomnode.backfill.prefetch import prefetch_priors
from dicomnode.backfill.runner import run_backfill
from dicomnode.backfill.throttle import Throttle
from dicomnode.maintenance.exclusions import add_exclusions
from dicomnode.maintenance.status import get_status
from dicomnode.network.remote_series import ExcludedStudyError
from dicomnode.network.series_fetch import fetch_series
from dicomnode.node import Node
from dicomnode.settings.sections import WorklistSettings
from dicomnode.storage import eviction
from dicomnode.storage.backfills import BackfillRequest
from dicomnode.storage.catalogue import list_instances
from dicomnode.storage.patients import PatientIdentity
from dicomnode.storage.prefetch_requests import PrefetchRequest
from dicomnode.storage.triggers import SERIES_FETCHES
from dicomnode.synthetic.datasets import save_datasets
from dicomnode.util.errors import NotReadyError
from tests.backfill.helpers import get_instance_uids, get_stored_uids, list_received_uids
from tests.local_node import create_settings, start_local_node
from tests.maintenance.helpers import InProcessService, create_marked_scan, is_idle
from tests.network.helpers import InProcessNode, format_peer_settings
from tests.network.scripted_archive import PENDING, ScriptedArchive
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.routing.helpers import format_rule
from tests.running_node import RunningNode


def create_instances(name, **fields):
    _, images, marks = create_marked_scan(name, **fields)
    return [*images, marks]


NO_WAIT = "[fetch]\nwait_seconds = 0\n"
BANNED = create_instances("banned", patient="Ann", issuer="HERE")
NAMESAKE = create_instances("namesake", patient="Ann", issuer="THERE", patient_name="Other^Person")
ALLOWED, BANNED_STUDY = (create_instances(name, patient="Bob") for name in ("allowed", "by uid"))


def ban_subjects(store):
    exclusions = store.exclusions.load()
    subjects = PatientIdentity("SYN-Ann", "HERE", "ann synthetic"), BANNED_STUDY[0].StudyInstanceUID
    store.exclusions.add_entries(
        [exclusions.create_entry(subject, "never-stored", "manual") for subject in subjects]
    )


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with Orthanc(tmp_path_factory.mktemp("pacs"), {"DICOMNODE": 1}) as pacs:
        pacs.upload(*BANNED, *NAMESAKE, *ALLOWED, *BANNED_STUDY)
        yield pacs


def test_backfill_from_a_pacs_requests_no_banned_study(orthanc, tmp_path):
    settings = create_settings(tmp_path / "data", ("size",), peers={"PACS": {"port": orthanc.port}})
    with Node(settings) as node:
        ban_subjects(node.store)
        progress = run_backfill(
            node, BackfillRequest("PACS", date(2024, 1, 1), date(2024, 1, 1)), Throttle()
        )
        assert (progress.study_count, progress.excluded_count, progress.failure_count) == (4, 2, 0)
        assert (
            set(list_received_uids(node.store))
            == get_stored_uids(node.store)
            == get_instance_uids([*NAMESAKE, *ALLOWED])
        )
        assert get_status(node.store).problems == []


def test_backfill_from_a_directory_counts_the_banned_studies(tmp_path):
    anonymous_mark = create_instances("anonymous mark", patient="Ann")
    anonymous_mark[-1].PatientID = ""
    unnamed_first = create_instances("unnamed first image", patient="Ann")
    unnamed_first[-1].PatientID = unnamed_first[0].PatientID = ""
    save_datasets(
        [*BANNED, *ALLOWED, *BANNED_STUDY, *anonymous_mark, *unnamed_first], tmp_path / "files"
    )
    node = RunningNode(tmp_path / "node", 'methods = ["size"]')
    with node.open_store() as store:
        ban_subjects(store)
    output = node.run_command("backfill", tmp_path / "files").stdout
    assert "on the exclusion list, and not fetched: 4" in output
    summary = json.loads(node.run_command("backfill", tmp_path / "files", "--json").stdout)
    assert (summary["excluded"], summary["failed"], summary["lesions"]) == (4, 0, 1)
    with node.open_store() as store:
        assert get_instance_uids([*BANNED, *BANNED_STUDY]).isdisjoint(list_received_uids(store))


def test_prefetch_requests_no_banned_study(orthanc, tmp_path):
    worklist = WorklistSettings(peer="PACS", fetch_from="PACS")
    peers = {"PACS": {"port": orthanc.port}}
    with start_local_node(tmp_path / "data", methods=("size",), peers=peers) as local:
        ban_subjects(local.store)
        for patient_id, issuer in (("SYN-Ann", "HERE"), ("SYN-Bob", "")):
            request = PrefetchRequest("", date(2025, 1, 1), patient_id, issuer, None, "")
            prefetch_priors(local.node, worklist, request)
        assert set(list_received_uids(local.store)) == get_instance_uids(ALLOWED)


def test_missing_and_evicted_series_of_a_banned_study_are_not_fetched(orthanc, tmp_path):
    with InProcessService(
        tmp_path, format_peer_settings("PACS", orthanc.port) + format_rule("PACS") + NO_WAIT
    ) as served:
        store = served.node.store
        served.local.send(*BANNED_STUDY, live=False)
        ban_subjects(store)
        with store.write() as txn:
            images = list_instances(txn, BANNED_STUDY[0].SeriesInstanceUID)
            eviction.mark_evicted(txn, images[0])
        with pytest.raises(NotReadyError, match="on the exclusion list"):
            eviction.restore_evicted_instances(store, images)

        anonymous_mark = create_marked_scan("banned", patient="Ann", patient_id="")[2]
        served.local.send(anonymous_mark)
        served.wait_until(lambda txn: is_idle(txn) and not SERIES_FETCHES.count(txn))
        assert sorted(list_received_uids(store)) == sorted(
            get_instance_uids([*BANNED_STUDY, anonymous_mark])
        )
        assert not [problem for problem in served.list_problems() if "fetch" in problem]


@pytest.mark.parametrize("model", ["get", "move"])
def test_a_retrieval_is_aborted_once_intake_refuses_an_object(tmp_path, model):
    def send_one_and_stall(retrieve):
        retrieve.respond(PENDING, remaining=len(retrieve.matches))
        retrieve.send(retrieve.matches[:1])
        retrieve.respond_pending()

    port, images, study_uid = find_free_port(), BANNED[:-1], BANNED[0].StudyInstanceUID
    with InProcessNode(
        tmp_path, more=format_peer_settings("PACS", port, more=f'fetch_by = "{model}"')
    ) as local:
        add_exclusions(local.node.store, ["SYN-Ann"], [], "", "never-stored", "test")
        archive = ScriptedArchive(local.port, images, send_one_and_stall, supports_find=False)
        with archive.serve(port):
            for _ in range(2):
                with pytest.raises(ExcludedStudyError):
                    fetch_series(local.node, "PACS", study_uid, images[0].SeriesInstanceUID)
        assert (len(archive.requests), local.get_instances()) == (1, {})

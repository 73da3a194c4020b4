"""Worklists from DCMTK's wlmscpfs, with earlier studies in a real Orthanc."""

from datetime import date, timedelta

import pytest

from dicomnode.backfill.priors import select_patient_studies
from dicomnode.dicom.building import build_dataset
from dicomnode.network.peer_check import check_peers
from dicomnode.settings import Settings
from dicomnode.storage import backlog
from dicomnode.storage.cases import list_study_lesions
from dicomnode.storage.outbox import DELIVERIES, OUTBOX
from dicomnode.storage.prefetch_requests import (
    COMPLETED_PREFETCHES,
    PREFETCH_REQUESTS,
    PrefetchRequest,
)
from dicomnode.storage.tasks import TASKS
from dicomnode.synthetic.datasets import SyntheticStudy, derive_uid
from tests.backfill.helpers import (
    create_marked_study,
    get_instance_uids,
    get_stored_uids,
    list_received_uids,
)
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.routing.helpers import run_dcmtk_server
from tests.running_node import RunningNode


def write_worklist_item(directory, patient_id, modality="CT", days_ahead=1, issuer="HERE"):
    step = build_dataset(
        Modality=modality,
        ScheduledProcedureStepStartDate=f"{date.today() + timedelta(days_ahead):%Y%m%d}",
    )
    item = build_dataset(PatientID=patient_id, IssuerOfPatientID=issuer)
    item.StudyInstanceUID, item.ScheduledProcedureStepSequence = derive_uid(patient_id), [step]
    (directory / "RIS").mkdir(parents=True, exist_ok=True)
    (directory / "RIS" / "lockfile").touch()
    path = directory / "RIS" / f"{item.StudyInstanceUID}.wl"
    item.save_as(path, implicit_vr=False, little_endian=True)


def run_worklist_server(directory, port):
    options = ["--single-process", "--disable-file-reject", "--data-files-path", directory]
    return run_dcmtk_server("wlmscpfs", *options, port=port)


def format_problems(txn):
    return " ".join(backlog.iterate_problems(txn))


def test_prior_cases_of_a_scheduled_patient_are_answered_once_despite_outages(tmp_path):
    prior_datasets = create_marked_study("Prior", patient="Ann", issuer="HERE")
    other_datasets = [
        *create_marked_study("Namesake", patient="Ann", issuer="THERE"),
        *create_marked_study("ForMr", patient="Bob", issuer="HERE"),
        *create_marked_study("Later", patient="Cy", issuer="HERE"),
    ]
    live, prior, worklist_directory = (
        create_marked_study("Live", 2),
        SyntheticStudy.from_name("Prior").uid,
        tmp_path / "lists",
    )
    for scheduled in [("SYN-Ann",), ("SYN-Bob", "MR"), ("SYN-Cy", "CT", 9), ("*",), ("",)]:
        write_worklist_item(worklist_directory, *scheduled)
    port = find_free_port()
    with Orthanc(tmp_path / "pacs", {"DICOMNODE": 1}) as pacs:
        pacs.upload(*prior_datasets, *other_datasets)
        pacs.stop()
        extra_settings = f"""
            methods = ["size"]
            [peers]
            PACS.port = {pacs.port}
            RIS = {{ port = {port}, may = [] }}
            STORESCU = {{}}
            [[rules]]
            when = {{ PatientID = "SYN-Ann" }}
            send_to = "PACS"
            min_closeness = 0
            [[worklists]]
            peer = "RIS"
            fetch_from = "PACS"
            every_seconds = 0.2
        """
        with RunningNode(tmp_path / "node", extra_settings) as node:
            node.wait_until(lambda txn: "RIS is down" in format_problems(txn))
            with run_worklist_server(worklist_directory, port):
                node.wait_until(lambda txn: "PACS is down" in format_problems(txn))
                node.send(live)
                node.wait_until(
                    lambda txn: list_study_lesions(txn, SyntheticStudy.from_name("Live").uid)
                )
                [problem] = node.get_status()["problems"]
                assert problem.startswith("the earlier studies of 1 scheduled patients")

                pacs.start()
                node.wait_until(lambda txn: DELIVERIES.count(txn) and not OUTBOX.count(txn))
                polls = set()
                node.wait_until(lambda txn: polls.update(TASKS.values(txn)) or len(polls) > 2)

                with node.open_store() as store, store.read() as txn:
                    assert get_stored_uids(store) == get_instance_uids([*prior_datasets, *live])
                    assert len(list_received_uids(store)) == len(get_stored_uids(store))
                    assert [
                        t.count(txn) for t in (PREFETCH_REQUESTS, COMPLETED_PREFETCHES, DELIVERIES)
                    ] == [
                        0,
                        1,
                        1,
                    ]
                final_status = node.get_status()
            assert final_status["problems"] == []
            assert any("PatientID is empty" in line for line in final_status["passed_over"])
            assert "SYN-" not in node.log.read_text()
        assert [item.Modality for item in pacs.list_instances(prior)].count("KO") == 1


def test_peer_check_distinguishes_a_worklist_server_from_an_archive(tmp_path):
    write_worklist_item(tmp_path, "SYN-Ann", days_ahead=0)
    port = find_free_port()
    worklists = [{"peer": "RIS", "fetch_from": "RIS"}]
    with run_worklist_server(tmp_path, port):
        findings = check_peers(Settings(peers={"RIS": {"port": port}}, worklists=worklists))
    results = {item.service: item.ok for item in findings}
    assert results == {"echo": True, "worklist": True, "query": False, "fetch": False}


@pytest.mark.parametrize(
    ("issuer", "stored", "expected"),
    [
        ("A", [("7", "A"), ("7", "B"), ("7", ""), ("70", "A")], [0]),
        ("A", [("7", "", "19600101"), ("7", "", "19990101")], [0]),
        ("A", [("7", ""), ("7", "", "19990101")], []),  # two known patients fit the first
        ("", [("7", "A"), ("7", "")], [0, 1]),
        ("", [("7", "A"), ("7", "B"), ("7", "")], [2]),
    ],
)
def test_a_patient_is_an_id_with_its_issuer(issuer, stored, expected):
    keywords = ("PatientID", "IssuerOfPatientID", "PatientBirthDate")
    matches = {
        n: build_dataset(**dict(zip(keywords, s, strict=False))) for n, s in enumerate(stored)
    }
    request = PrefetchRequest("", date.max, "7", issuer, date(1960, 1, 1), "")
    assert sorted(select_patient_studies(matches, request.identity)) == expected


def test_a_worklist_must_name_peers_that_can_be_called():
    with pytest.raises(ValueError, match=r"list \[peers.RIS\], with a port"):
        Settings(worklists=[{"peer": "RIS", "fetch_from": "RIS"}], peers={"RIS": {}})

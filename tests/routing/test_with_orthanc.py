"""`serve` beside a real Orthanc that runs the shipped forwarding rule."""

import os

import httpx
import pytest

from dicomnode.routing import listing
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.commitments import is_committed
from dicomnode.storage.job_queue import JOBS
from dicomnode.storage.outbox import DELIVERIES, OUTBOX
from dicomnode.storage.tasks import get_lane
from dicomnode.synthetic.archive import TUMOURS, generate_petct_case
from dicomnode.synthetic.datasets import save_datasets
from tests.local_node import create_marked_study
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.routing.helpers import (
    FORWARD_SCRIPT,
    ONE_ANSWER,
    count_answer_modalities,
    create_modalities,
    filter_answer_instances,
    format_rule,
    is_idle,
    is_sent,
    run_command,
    wait_until,
)
from tests.running_node import RunningNode

# Opening a named pipe blocks, so while there is one Orthanc hangs on an answer's third card.
BLOCKING_SCRIPT = """
function ReceivedInstanceFilter(tags)
  if tags.Modality == 'OT' and tonumber(tags.InstanceNumber) == 3 then io.open('%s') end
  return true
end
"""


@pytest.fixture(scope="module")
def node_and_pacs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")
    pacs = Orthanc(
        directory / "orthanc",
        lua=FORWARD_SCRIPT + BLOCKING_SCRIPT % (directory / "orthanc" / "hang"),
    )
    settings = 'methods = ["comb", "hsm"]\n' + format_peer_settings("PACS", pacs.port)
    settings += format_rule("PACS", "count = 3", Modality="SR") + format_rule(
        "PACS", "count = 1", Modality="PT"
    )
    node = RunningNode(directory / "node", more=settings, quiet_seconds=1)
    pacs.modalities = create_modalities(node.port)
    earlier = [
        (*images, marks) for _, images, marks, _ in (create_marked_study(n, n) for n in range(4))
    ]
    earlier.append(generate_petct_case(50, TUMOURS[0], small=True).datasets)
    save_datasets([instance for study in earlier for instance in study], directory / "earlier")
    with node, pacs:
        run_command(node.config, "import", directory / "earlier")
        pacs.upload(*earlier[0])  # so that it holds a study that is shown as a hit
        yield node, pacs


@pytest.fixture(scope="module")
def answered_study(node_and_pacs):
    node, pacs = node_and_pacs
    study, images, marks, _ = create_marked_study("New", 0)
    pacs.upload(*images, marks)
    node.wait_until(is_sent(study))
    node.wait_until(is_idle)
    return study


def test_one_kos_and_three_cards_are_stored_in_the_marked_study_only(node_and_pacs, answered_study):
    node, pacs = node_and_pacs
    pacs_instances = pacs.list_instances()
    assert (
        count_answer_modalities(pacs_instances, answered_study)
        == count_answer_modalities(pacs_instances)
        == ONE_ANSWER
    )
    [kos] = (
        instance
        for instance in filter_answer_instances(pacs_instances)
        if instance.Modality == "KO"
    )
    selected = {
        item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
        for item in kos.ContentSequence
        if item.ValueType == "IMAGE"
    }
    assert {
        instance.SeriesNumber
        for instance in filter_answer_instances(pacs_instances)
        if instance.SOPInstanceUID not in selected
    } == {9000, 9001}
    assert {instance.PatientID for instance in filter_answer_instances(pacs_instances)} == {
        answered_study.patient_id
    }
    status = node.get_status()
    assert (status["pending"], status["outbox"], status["problems"]) == (0, 0, [])
    assert status["instances"] == len(list((node.directory.parent / "earlier").iterdir())) + len(
        pacs.list_instances(answered_study.uid)
    ) - len(filter_answer_instances(pacs_instances)), "the shipped rule sends no answer back"


def test_answers_forwarded_back_trigger_nothing(node_and_pacs, answered_study):
    node, pacs = node_and_pacs
    orthanc_study_id = pacs.call_rest("/tools/lookup", answered_study.uid.encode())[0]["ID"]
    with node.open_store() as store:
        with store.read() as txn:
            before = INSTANCES.count(txn), DELIVERIES.count(txn)
        pacs.call_rest("/modalities/DICOMNODE/store", [orthanc_study_id])
        with store.read() as txn:
            assert not JOBS.count(txn) and is_idle(txn)
            assert (INSTANCES.count(txn) - 5, DELIVERIES.count(txn)) == before


def test_orthanc_gets_its_storage_commitment_on_a_new_association(node_and_pacs, answered_study):
    node, pacs = node_and_pacs
    image = next(
        instance
        for instance in pacs.list_instances(answered_study.uid)
        if instance.Modality == "CT"
    )
    references = [[image.SOPClassUID, uid] for uid in (image.SOPInstanceUID, "2.25.404")]
    path = pacs.call_rest(
        "/modalities/DICOMNODE/storage-commitment", {"DicomInstances": references}
    )["Path"]
    report = wait_until(
        lambda: (response := pacs.call_rest(path))["Status"] != "Pending" and response
    )
    assert [instance["SOPInstanceUID"] for instance in report["Success"]] == [image.SOPInstanceUID]
    assert [(f["SOPInstanceUID"], f["FailureReason"]) for f in report["Failures"]] == [
        ("2.25.404", 0x0112)
    ]
    node.wait_until(lambda txn: is_committed(txn, image.SOPInstanceUID))


def test_a_petct_is_answered_without_a_mark(node_and_pacs, answered_study):
    node, pacs = node_and_pacs
    case = generate_petct_case(51, TUMOURS[1], small=True)
    pacs.upload(*case.datasets)
    node.wait_until(is_sent(case.study))
    assert count_answer_modalities(pacs.list_instances(case.study.uid)) == {"KO": 1, "OT": 2}


def test_each_instance_is_sent_once_though_orthanc_stops_and_the_node_is_killed(
    node_and_pacs, answered_study
):
    node, pacs = node_and_pacs
    (partly_sent, images, marks, _), (unindexed, more_images, more_marks, _) = (
        create_marked_study("Half", 1),
        create_marked_study("Cut", 2),
    )
    os.mkfifo(pacs.directory / "hang")
    pacs.upload(*images, marks)
    node.wait_until(
        lambda txn: [instance.acknowledged_count for instance in OUTBOX.values(txn)] == [2]
    )
    pacs.stop()
    (pacs.directory / "hang").unlink()
    node.wait_until(
        lambda txn: (outage := get_lane(txn, "deliver", "PACS").outage) and outage.failure_count > 1
    )
    [problem] = node.get_status()["problems"]
    assert "waiting for PACS: 1" in problem and "PACS is down" in problem
    health = httpx.get(f"http://127.0.0.1:{node.web_port}/health", trust_env=False, timeout=60)
    assert "answers are stuck in the outbox" in health.json()["causes"]

    node.send([*more_images, more_marks], "-aet", "PACS")
    node.kill()
    node.start()
    node.wait_until(
        lambda txn: [row.state for row in listing.list_outbox_rows(txn, unindexed.uid)] == ["stuck"]
    )
    pacs.start()
    node.wait_until(lambda txn: is_sent(partly_sent)(txn) and is_sent(unindexed)(txn))
    pacs_instances = pacs.list_instances()
    assert (
        count_answer_modalities(pacs_instances, partly_sent)
        == count_answer_modalities(pacs_instances, unindexed)
        == ONE_ANSWER
    )
    audit = "".join(
        path.read_text() for path in (node.directory / "dicomnode-data/audit").iterdir()
    )
    sends = [line for line in audit.splitlines() if '"send"' in line]
    assert len(sends) == len(filter_answer_instances(pacs_instances))
    assert node.get_status()["problems"] == []

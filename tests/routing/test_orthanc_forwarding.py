"""The shipped forward.lua in a real Orthanc, across outages of the node and of Orthanc."""

import socket
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from pydicom.uid import CTImageStorage, generate_uid
from pynetdicom import AE, evt

from dicomnode.network.client import connect_to_peer
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.routing.peer_probing import resume_forwarding
from tests.network.helpers import create_identifier, create_images
from tests.network.test_client import create_client_settings
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.routing.helpers import FORWARD_SCRIPT, create_modalities, wait_until

OTHER_SCRIPT = """
function OnStoredInstance(instanceId, tags) print('other script saw ' .. tags.SOPInstanceUID) end
function IncomingFindRequestFilter(query)
  if query['0010,0020'] == 'ALIAS' then query['0010,0020'] = 'SYN-chained' end
  return query
end
"""


@pytest.fixture
def pacs(tmp_path):
    """Not yet started. It has no time to retry in, so only the node's C-FIND ends an outage."""
    node_port = find_free_port()
    script = FORWARD_SCRIPT.replace("OUTAGE_PAUSE_SECONDS = 10", "OUTAGE_PAUSE_SECONDS = 600")
    script = script.replace("FIRST_RETRY_SECONDS = 5", "FIRST_RETRY_SECONDS = 1")
    orthanc = Orthanc(tmp_path, create_modalities(node_port), script, SyncStorageArea=False)
    orthanc.node_port = node_port
    yield orthanc
    orthanc.stop()


@contextmanager
def serve_node(pacs):
    """Stand in for the node, which accepts CT alone. `replies` holds statuses by instance UID."""
    node = SimpleNamespace(stored=[], offered=Counter(), replies={})

    def on_store(event):
        uid = event.request.AffectedSOPInstanceUID
        node.offered[uid] += 1
        if (reply := node.replies.get(uid, 0)) == "abort":
            event.assoc.abort()
        elif not reply:
            node.stored.append(uid)
        return 0 if reply == "abort" else reply

    entity = AE("DICOMNODE")
    entity.add_supported_context(CTImageStorage)
    handlers = [(evt.EVT_C_STORE, on_store)]
    server = entity.start_server(("127.0.0.1", pacs.node_port), False, evt_handlers=handlers)
    try:
        yield node
    finally:
        server.shutdown()


def create_tiny_images(name, count=2, **attributes):
    series = create_images(name, count=count, size=2)
    for image in series:
        image.update(attributes)
    return series


def get_uids(datasets):
    return [dataset.SOPInstanceUID for dataset in datasets]


def count_failed_jobs(pacs):
    return sum(job["State"] == "Failure" for job in pacs.call_rest("/jobs?expand"))


def resume_orthanc(pacs):
    resume_forwarding(create_client_settings(pacs.port), "PACS")


def wait_for_instances(node, datasets):
    wait_until(lambda: set(node.stored) >= set(get_uids(datasets)), 60)


def test_backlog_arrives_in_order_after_an_outage_and_a_kill_of_orthanc(pacs):
    before, during, after = (create_tiny_images(name) for name in ("before", "during", "after"))
    other_modality = create_tiny_images("mr", count=210, Modality="MR")  # over two pages of changes
    answers = create_tiny_images("answers", Manufacturer="dicomnode-retrieval")
    pacs.start()
    with serve_node(pacs) as node:
        pacs.upload(*before)
        wait_for_instances(node, before)
        wait_until(lambda: all(job["State"] == "Success" for job in pacs.call_rest("/jobs?expand")))
    pacs.upload(*during, *other_modality, *answers)
    assert wait_until(lambda: count_failed_jobs(pacs)) == 1
    [deleted_id] = pacs.upload(create_tiny_images("deleted")[0])
    pacs.call_rest(f"/instances/{deleted_id}", method="DELETE")
    pacs.stop()
    pacs.start()
    pacs.upload(*after)
    with serve_node(pacs) as node:
        resume_orthanc(pacs)
        wait_for_instances(node, after)
    assert node.stored == get_uids([*during, *after])
    assert "forward.lua" not in pacs.read_log()


def test_first_instance_after_the_install_is_kept_and_older_ones_are_left(pacs):
    old, new = create_tiny_images("old"), create_tiny_images("new")
    script, pacs.lua = pacs.lua, ""
    with pacs:
        pacs.upload(*old)
        upload_time = pacs.call_rest("/tools/now")
        wait_until(lambda: pacs.call_rest("/tools/now") > upload_time)
    pacs.lua = script
    with pacs:
        pacs.upload(*new)
        wait_until(lambda: count_failed_jobs(pacs))
    with serve_node(pacs) as node, pacs:
        wait_for_instances(node, new)
    assert set(node.stored) == set(get_uids(new))


def test_position_in_a_database_that_was_replaced_is_not_used(pacs):
    series = create_tiny_images("replaced")
    (pacs.directory / "storage").mkdir()
    (pacs.directory / "storage" / "forward-to-dicomnode.txt").write_text("5000 0 0\n")
    with serve_node(pacs) as node, pacs:
        pacs.upload(*series)
        wait_for_instances(node, series)


def test_refused_instances_block_no_other_and_are_retried_across_a_restart(pacs):
    series = create_tiny_images("refused", count=8)
    unsupported = create_tiny_images("unsupported", SOPClassUID="1.2.840.10008.5.1.4.1.1.4")
    uids = get_uids(series)
    replies = {uids[1]: 0xC000, uids[2]: 0xA700, uids[5]: "abort"}
    pacs.start()
    pacs.upload(*unsupported, *series)
    with serve_node(pacs) as node:
        node.replies |= replies
        resume_orthanc(pacs)
        wait_until(lambda: set(node.stored) == set(uids) - set(replies), 60)
        offer_count = node.offered[uids[1]]
        wait_until(lambda: resume_orthanc(pacs) or node.offered[uids[1]] > offer_count, 60)
        pacs.stop()
        node.replies.clear()
        del node.stored[:]
        pacs.start()
        wait_until(lambda: set(node.stored) >= set(replies), 60)
    assert uids[0] not in node.stored


def test_orthanc_serves_requests_while_the_node_hangs(pacs):
    series = create_tiny_images("hanging", count=5)
    pacs.settings["DicomScuTimeout"] = 600
    with socket.create_server(("127.0.0.1", pacs.node_port)) as listener:
        pacs.start()
        pacs.upload(series[0])
        with listener.accept()[0]:
            pacs.upload(*series[1:])
            resume_orthanc(pacs)
            assert [job["State"] for job in pacs.call_rest("/jobs?expand")] == ["Running"]
    with serve_node(pacs) as node:
        resume_orthanc(pacs)
        wait_for_instances(node, series)


@pytest.mark.parametrize("other_script", ["", OTHER_SCRIPT], ids=["alone", "with another script"])
def test_queries_and_callbacks_of_other_scripts_work_as_before(pacs, other_script):
    pacs.lua = other_script + pacs.lua
    series = create_tiny_images(
        "chained", SpecificCharacterSet="ISO_IR 192", PatientName="Müller^Jö"
    )
    series[0].AccessionNumber = "007"
    patient_id = "ALIAS" if other_script else "SYN-chained"
    queries = [
        create_identifier(
            PatientID=patient_id, StudyDate="19000101-", StudyInstanceUID="", AccessionNumber="007"
        ),
        create_identifier(
            SpecificCharacterSet="ISO_IR 100", PatientName="Mül*", ProcedureCodeSequence=[]
        ),
        create_identifier(StudyInstanceUID=generate_uid()),
    ]
    with serve_node(pacs) as node, pacs:
        pacs.upload(*series)
        wait_for_instances(node, series)
        with connect_to_peer(create_client_settings(pacs.port), "PACS", STUDY_FIND) as connection:
            assert [len(list(connection.send_find(query))) for query in queries] == [1, 1, 0]
    assert (f"other script saw {series[0].SOPInstanceUID}" in pacs.read_log()) == bool(other_script)

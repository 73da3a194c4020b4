"""Authentication, and the handling of idle, slow, concurrent and malformed connections."""

import random
import select
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from pydicom.uid import CTImageStorage

from dicomnode.network import listener
from dicomnode.network.negotiation import STUDY_FIND, STUDY_GET, STUDY_MOVE, VERIFICATION
from dicomnode.util.rate_limit import RateLimiter
from retrieval.errors import InputError
from tests.network.helpers import (
    ABORTED,
    ACCEPTED,
    REJECTED,
    InProcessNode,
    create_identifier,
    create_images,
    encode_association_request,
    encode_command_pdu,
    format_peer_settings,
    open_socket,
    read_pdu,
    run_storage_scp,
)

TRANSIENT_LIMIT, UNKNOWN_CALLER = b"\0\2\3\2", b"\0\1\1\3"


def send_and_read_pdu(node, request):
    with open_socket(node.port, request) as connection:
        return read_pdu(connection)


def test_a_hundred_idle_connections_use_no_association_slot(start_node):
    node = start_node(dicom="max_associations = 1")
    with ExitStack() as stack:
        for index in range(100):
            stack.enter_context(open_socket(node.port, encode_association_request()[: index % 20]))
        node.send(create_images("a"))
    assert len(node.get_instances()) == 2


def test_idle_callers_time_out_and_leak_no_thread(start_node):
    node = start_node(dicom="max_associations = 2\ntimeout_seconds = 4")
    before = set(threading.enumerate())
    with open_socket(node.port) as unassociated, ExitStack() as stack:
        idle = [
            stack.enter_context(open_socket(node.port, encode_association_request()))
            for _ in range(2)
        ]
        assert [read_pdu(connection)[0] for connection in idle] == [ACCEPTED] * 2
        threads = set(threading.enumerate()) - before
        assert [read_pdu(connection)[0] for connection in idle] == [ABORTED] * 2
        assert [read_pdu(connection)[0] for connection in (unassociated, *idle)] == [None] * 3
    for thread in threads:
        thread.join(30)
    assert threads
    assert not any(thread.is_alive() for thread in threads)
    node.run_dcmtk("echoscu")


def test_sending_byte_by_byte_does_not_extend_the_timeout(start_node):
    node = start_node(dicom="timeout_seconds = 0.3")
    with open_socket(node.port) as connection:
        for byte in encode_association_request():
            with suppress(OSError):
                connection.send(bytes([byte]))
            if select.select([connection], [], [], 0.05)[0]:
                break
        assert read_pdu(connection)[0] is None


def test_the_oldest_pending_connection_is_closed_at_the_limit(node, monkeypatch):
    monkeypatch.setattr(listener, "MAX_PENDING_CONNECTIONS", 2)
    with open_socket(node.port) as oldest, open_socket(node.port), open_socket(node.port):
        oldest.settimeout(10)  # less than it would otherwise be given
        assert read_pdu(oldest)[0] is None
        node.run_dcmtk("echoscu")


def test_32_concurrent_senders_lose_nothing(node):
    studies = [create_images(number, count=3) for number in range(32)]
    with ExitStack() as stack, ThreadPoolExecutor(32) as pool:
        connections = [
            stack.enter_context(open_socket(node.port, encode_association_request()))
            for _ in range(32)
        ]
        assert {read_pdu(connection)[0] for connection in connections} == {ACCEPTED}
        list(pool.map(node.send, studies))
    assert set(node.get_instances()) == {
        image.SOPInstanceUID for study in studies for image in study
    }


def test_a_caller_that_may_not_retrieve_moves_nothing(start_node):
    with run_storage_scp() as (port, received):
        node = start_node(
            more=format_peer_settings("VIEWER", more='may = ["query"]')
            + format_peer_settings("SINK", port)
        )
        node.store_datasets(objects := create_images("a"))
        study = create_identifier(StudyInstanceUID=objects[0].StudyInstanceUID)
        with node.associate(STUDY_MOVE) as association:
            ((status, _),) = association.send_c_move(study, "SINK", STUDY_MOVE)
    assert (status.Status, received) == (0x0124, [])


def test_an_association_over_the_limit_gets_a_transient_rejection(start_node, caplog):
    node = start_node(dicom="max_associations = 1")
    with open_socket(node.port, encode_association_request()) as first:
        assert read_pdu(first)[0] == ACCEPTED
        assert send_and_read_pdu(node, encode_association_request()) == (REJECTED, TRANSIENT_LIMIT)
    assert "dicom.max_associations" in caplog.text


def test_requests_past_the_rate_are_refused_but_stores_are_not(start_node):
    node = start_node(dicom="max_requests_per_minute = 2")
    with node.associate(STUDY_FIND, CTImageStorage) as association:
        statuses = [
            list(association.send_c_find(create_identifier(), STUDY_FIND))[-1][0] for _ in range(2)
        ]
        assert [status.Status for status in statuses] == [0, 0xA700]
        assert "max_requests_per_minute" in statuses[1].ErrorComment
        assert association.send_c_store(create_images("a")[0]).Status == 0
    assert send_and_read_pdu(node, encode_association_request()) == (REJECTED, TRANSIENT_LIMIT)


def test_a_rate_limit_recovers_and_counts_per_caller():
    now = 0
    limit = RateLimiter(2, lambda: now)
    assert [limit.try_acquire(caller) for caller in "aaab"] == [True, True, False, True]
    now = 30
    assert [limit.try_acquire(caller) for caller in "aa"] == [True, False]


@pytest.mark.parametrize(
    "title", [b"PACS".ljust(16, b"\0"), b"  PACS".ljust(16), b"PACS \0" + 10 * b" "]
)
def test_the_padding_of_a_title_is_ignored(start_node, title):
    node = start_node(more=format_peer_settings("PACS"))
    assert (
        send_and_read_pdu(node, encode_association_request(title, b"DICOMNODE".ljust(16, b"\0")))[0]
        == ACCEPTED
    )


@pytest.mark.parametrize("padding", [b" ", b"\0"])
def test_a_blank_calling_title_is_refused_and_logged(node, caplog, padding):
    assert send_and_read_pdu(node, encode_association_request(padding * 16)) == (
        REJECTED,
        UNKNOWN_CALLER,
    )
    assert "blank" in caplog.text


def test_once_peers_are_listed_only_they_are_admitted(start_node, caplog):
    node = start_node(
        more=format_peer_settings("PACS", host="localhost")
        + format_peer_settings("MOVED", host="127.0.0.2")
    )
    node.run_dcmtk("echoscu", "-aet", "PACS")
    for title, error_message in [
        ("STRANGER", "not among the [peers]"),
        ("MOVED", "host is 127.0.0.2"),
    ]:
        refused = node.run_dcmtk("echoscu", "-aet", title, check=False)
        assert "Calling AE Title Not Recognized" in refused.stdout + refused.stderr
        assert error_message in caplog.text
        assert (
            f'"who": "{title}", "action": "refuse", "address": "127.0.0.1"' in node.read_audit_log()
        )


@pytest.mark.parametrize("right", ["store", "query", "retrieve"])
def test_a_peer_has_only_its_configured_rights(start_node, right):
    node = start_node(more=format_peer_settings("VIEWER", more=f'may = ["{right}"]'))
    old, new = create_images("a")
    node.store_datasets([old])
    study = create_identifier(StudyInstanceUID=old.StudyInstanceUID)
    with node.associate(VERIFICATION, CTImageStorage, STUDY_FIND, STUDY_GET) as association:
        assert association.send_c_echo().Status == 0
        statuses = {
            "query": list(association.send_c_find(study, STUDY_FIND))[-1][0],
            "retrieve": list(association.send_c_get(study, STUDY_GET))[-1][0],
            "store": association.send_c_store(new),
        }
    refused = {name: s.ErrorComment for name, s in statuses.items() if s.Status == 0x0124}
    assert refused == {name: f"VIEWER may not {name}" for name in statuses if name != right}
    assert all(error_message in node.read_audit_log() for error_message in refused.values())
    assert (new.SOPInstanceUID in node.get_instances()) == (right == "store")


def test_a_port_in_use_is_named(node, tmp_path):
    second = InProcessNode(tmp_path / "second")
    second.config.write_text(f"[dicom]\nport = {node.port}")
    with pytest.raises(InputError, match=f"port {node.port} .* in use"):
        second.start()
    second.stop()


def test_stopping_finishes_the_store_in_flight_and_ends_idle_associations(node, monkeypatch):
    arrived, resume = threading.Event(), threading.Event()
    receive = node.node.receive

    def receive_after_resume(*args, **kwargs):
        arrived.set()
        resume.wait(30)
        return receive(*args, **kwargs)

    monkeypatch.setattr(node.node, "receive", receive_after_resume)
    with (
        open_socket(node.port, encode_association_request()) as idle,
        node.associate(CTImageStorage) as association,
        ThreadPoolExecutor(2) as pool,
    ):
        assert read_pdu(idle)[0] == ACCEPTED
        storing = pool.submit(association.send_c_store, create_images("a")[0])
        assert arrived.wait(30)
        stopping = pool.submit(node.stop)
        assert read_pdu(idle)[0] == ABORTED
        assert not stopping.done()
        resume.set()
        assert storing.result().Status == 0


def test_an_oversized_pdu_is_refused_before_it_is_sent(node):
    assert send_and_read_pdu(node, struct.pack(">BxL", 1, 2**31))[0] is None
    with open_socket(node.port, encode_association_request()) as connection:
        assert read_pdu(connection)[0] == ACCEPTED
        connection.sendall(struct.pack(">BxL", 4, 2**31))
        assert read_pdu(connection)[0] == ABORTED


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupt_pdu_streams_neither_hang_nor_crash(node, caplog):
    echo = encode_command_pdu(
        AffectedSOPClassUID=VERIFICATION, CommandField=0x30, MessageID=1, CommandDataSetType=0x101
    )
    stream = encode_association_request() + echo + b"\5\0\0\0\0\4\0\0\0\0"
    rng = random.Random(0)
    outcomes = set()
    for _ in range(400):
        corrupt = bytearray(stream)
        for _ in range(rng.randint(1, 3)):
            corrupt[rng.randrange(len(corrupt))] = rng.choice([0, 1, 4, 255, rng.randrange(256)])
        with open_socket(node.port, corrupt) as connection:
            with suppress(OSError):
                connection.shutdown(1)
            outcomes.add(tuple(iter(lambda: read_pdu(connection)[0], None)))
    assert {(ACCEPTED, 4, 6), (ACCEPTED, ABORTED), (REJECTED,), ()} <= outcomes
    assert "raised" not in caplog.text
    node.run_dcmtk("echoscu")

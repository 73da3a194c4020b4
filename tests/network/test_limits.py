"""Input past a limit is refused cheaply, and the log names no patient."""

import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO

import pytest
from pydicom import uid
from pynetdicom import dsutils

from dicomnode.network import admission, server
from dicomnode.network.dimse import DimseStatus
from dicomnode.network.negotiation import STUDY_FIND, STUDY_MOVE, VERIFICATION
from tests.network.helpers import (
    ABORTED,
    ACCEPTED,
    create_identifier,
    create_images,
    encode_association_request,
    encode_command_pdu,
    encode_data_pdu,
    format_peer_settings,
    open_socket,
    read_pdu,
    run_storage_scp,
)
from tests.network.limited_node import MEMORY_LIMIT_MB, ResourceLimitedNode

STORE, FIND, ECHO = 0x01, 0x20, 0x30  # command fields
MEGABYTE = encode_data_pdu(bytes(1_000_000))


@pytest.fixture(scope="module")
def limited_node(tmp_path_factory):
    def refuse(event):
        return DimseStatus(0xA700, f"{event.dataset.PatientName}?").to_dataset()

    with run_storage_scp(get_status=refuse) as (port, _):
        peers = format_peer_settings("VIEWER") + format_peer_settings(
            "SINK", port, more='may = ["query"]'
        )
        directory = tmp_path_factory.mktemp("capped")
        with ResourceLimitedNode(directory, more=peers, dicom="max_object_mb = 8") as node:
            yield node
        assert node.process.returncode == 0


@contextmanager
def begin_request(node, field=STORE, sop_class=uid.CTImageStorage, calling=b"VIEWER"):
    """Yield a connection on which a request has been sent, all but its dataset."""
    with open_socket(
        node.port, encode_association_request(calling, sop_class=sop_class)
    ) as connection:
        assert read_pdu(connection)[0] == ACCEPTED
        instance = {"AffectedSOPInstanceUID": "1.2"} if field == STORE else {}
        fields = {"CommandField": field, "MessageID": 1, "Priority": 0, "CommandDataSetType": 1}
        connection.sendall(encode_command_pdu(AffectedSOPClassUID=sop_class, **fields, **instance))
        yield connection


def read_status(connection):
    return dsutils.decode(BytesIO(read_pdu(connection)[1][6:]), True, True)


def finish_request(connection, remainder=b"\0\0"):
    connection.sendall(encode_data_pdu(remainder, flags=2))
    return read_status(connection)


def send_move(node, objects):
    with node.associate(STUDY_MOVE) as association:
        study = create_identifier(StudyInstanceUID=objects[0].StudyInstanceUID)
        return list(association.send_c_move(study, "SINK", STUDY_MOVE))[-1][0]


def send_store(node, image):
    with node.associate(image.SOPClassUID, syntax=image.file_meta.TransferSyntaxUID) as association:
        return association.send_c_store(image)


@pytest.mark.parametrize(
    ("calling", "error_message"), [(b"VIEWER", "max_object_mb"), (b"SINK", "may not store")]
)
def test_an_object_larger_than_memory_is_refused(limited_node, calling, error_message):
    with begin_request(limited_node, calling=calling) as connection:
        for _ in range(MEMORY_LIMIT_MB + 100):
            connection.sendall(MEGABYTE)
        assert error_message in finish_request(connection).ErrorComment


def test_an_oversized_query_ends_its_association(limited_node):
    with begin_request(limited_node, FIND, STUDY_FIND) as connection:
        connection.sendall(MEGABYTE * 9 + encode_data_pdu(b"\0\0", flags=2))
        assert read_pdu(connection)[0] == ABORTED


def test_inflation_of_a_deflated_object_is_bounded(limited_node):
    syntax = uid.DeflatedExplicitVRLittleEndian.encode()
    deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    megabyte = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    claim = struct.pack("<HH2sH", 2, 0x10, b"UI", len(syntax)) + syntax
    with begin_request(limited_node) as connection:
        assert "when inflated" in finish_request(connection, claim + megabyte * 900).ErrorComment


@pytest.mark.parametrize(
    ("claim", "error_message"),
    [
        ({"NumberOfFrames": 1 << 20}, "over 1 GiB when decompressed"),
        ({"Rows": 20_000, "Columns": 20_000}, "cannot be decoded"),
    ],
)
def test_an_image_with_oversized_dimensions_is_not_decoded(limited_node, claim, error_message):
    image = create_images(error_message, size=64)[0]
    image.compress(uid.JPEG2000Lossless, generate_instance_uid=False)
    image.update(claim)
    assert send_store(limited_node, image).Status == 0
    assert error_message in send_move(limited_node, [image]).ErrorComment


def test_the_log_names_no_patient_even_if_a_peer_does(limited_node):
    image = create_images("Secret")[0]
    assert send_store(limited_node, image).Status == 0
    assert "Synthetic^Secret" in send_move(limited_node, [image]).ErrorComment
    with limited_node.associate(STUDY_FIND) as association:
        for level in ("STUDY", "SECRET"):
            identifier = create_identifier(level, PatientName="*Secret", PatientID=image.PatientID)
            list(association.send_c_find(identifier, STUDY_FIND))
    assert "SINK refused CT Image Storage: status A700" in limited_node.log.read_text()
    assert "secret" not in (limited_node.log.read_text() + limited_node.read_audit_log()).lower()


def test_pipelined_requests_past_the_rate_limit_are_refused(start_node):
    node = start_node(dicom="max_requests_per_minute = 10")
    echo = encode_command_pdu(
        AffectedSOPClassUID=VERIFICATION, CommandField=ECHO, MessageID=1, CommandDataSetType=0x101
    )
    with open_socket(node.port, encode_association_request() + echo * 300) as connection:
        assert read_pdu(connection)[0] == ACCEPTED
        codes = [read_status(connection).Status for _ in range(300)]
    assert codes[:9] == [0] * 9
    assert codes.count(0xA700) > 280


def test_large_objects_wait_for_a_slot_and_small_ones_do_not(start_node, monkeypatch):
    monkeypatch.setattr(admission, "LARGE_OBJECT_BYTES", 100_000)
    monkeypatch.setattr(admission, "MAX_CONCURRENT_LARGE_OBJECTS", 1)
    monkeypatch.setattr(
        server, "ReceiveQuota", lambda *arguments: admission.ReceiveQuota(*arguments[:2], 0.1)
    )
    node = start_node()
    arrived, resume, receive = threading.Event(), threading.Event(), node.node.receive

    def receive_after_resume(content, **options):
        if not arrived.is_set():
            arrived.set()
            resume.wait(30)
        return receive(content, **options)

    monkeypatch.setattr(node.node, "receive", receive_after_resume)
    (first, second), small = create_images("a", size=300), create_images("b")[0]
    with ThreadPoolExecutor(1) as pool:
        storing = pool.submit(send_store, node, first)
        assert arrived.wait(30)
        assert send_store(node, small).Status == 0
        assert "other large objects" in send_store(node, second).ErrorComment
        resume.set()
    assert (storing.result().Status, send_store(node, second).Status) == (0, 0)

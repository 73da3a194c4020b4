"""How the C-STORE and STOW-RS clients classify duplicates and unsupported SOP classes."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from pydicom.uid import MRImageStorage

from dicomnode.dicom.transcoding import transcode_instance
from dicomnode.network import stow_client
from dicomnode.network.client import (
    RequestRefusedError,
    UnsupportedSopClassError,
    connect_to_peer,
)
from dicomnode.network.negotiation import VERIFICATION
from dicomnode.util.errors import is_outage
from tests.network.helpers import create_images, run_storage_scp
from tests.network.test_client import create_client_settings, to_outgoing
from tests.ports import find_free_port
from tests.routing.helpers import run_dcmtk_server

CT_IMAGE = to_outgoing(create_images("statuses")[0])
MR_ONLY_PROFILE = """
[[TransferSyntaxes]]
[Plain]
TransferSyntax1 = LittleEndianImplicit
[[PresentationContexts]]
[MR]
PresentationContext1 = MRImageStorage\\Plain
PresentationContext2 = VerificationSOPClass\\Plain
[[Profiles]]
[MR]
PresentationContexts = MR
"""


def store_by_dimse(port):
    with connect_to_peer(
        create_client_settings(port), "PACS", outgoing_instances=[CT_IMAGE]
    ) as connection:
        return connection.send_store(CT_IMAGE, transcode_instance)


def test_duplicate_sop_instance_status_counts_as_stored():
    with run_storage_scp(get_status=lambda _: 0x0111) as (port, _):
        assert store_by_dimse(port).code == 0x0111


@pytest.mark.parametrize(
    "options",
    [
        {"contexts": [MRImageStorage]},
        {"contexts": [VERIFICATION]},
        {"get_status": lambda _: 0x0122},
    ],
    ids=["no context", "verification only", "status 0122"],
)
def test_unsupported_sop_class_is_not_an_outage(options):
    with (
        run_storage_scp(**options) as (port, _),
        pytest.raises(UnsupportedSopClassError, match="CT Image Storage") as raised,
    ):
        store_by_dimse(port)
    assert not is_outage(raised.value)
    assert "Verification" not in str(raised.value)


def test_peer_that_rejects_associations_without_a_context_reports_the_sop_class(tmp_path):
    port, profile_path = find_free_port(), tmp_path / "profile.cfg"
    profile_path.write_text(MR_ONLY_PROFILE)
    with (
        run_dcmtk_server("dcmrecv", "-xf", profile_path, "MR", "-od", tmp_path, port=port),
        pytest.raises(UnsupportedSopClassError, match="CT Image Storage"),
    ):
        store_by_dimse(port)


def encode_json_reply(*reasons):
    items = [{"00081197": {"vr": "US", "Value": [reason]}} for reason in reasons]
    return json.dumps({"00081198": {"vr": "SQ", "Value": items}})


def encode_xml_reply(reason):
    return (
        '<?xml version="1.0"?><NativeDicomModel xmlns="http://dicom.nema.org/PS3.19/models/'
        'NativeDICOM"><DicomAttribute tag="00081198" vr="SQ"><Item number="1">'
        f'<DicomAttribute tag="00081197" vr="US"><Value number="1">{reason}</Value>'
        "</DicomAttribute></Item></DicomAttribute></NativeDicomModel>"
    )


@contextmanager
def connect_to_stow_server(http_status, reply):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(http_status)
            self.end_headers()
            self.wfile.write(reply.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        settings = create_client_settings(None, url=f"http://127.0.0.1:{server.server_port}")
        with stow_client.connect_stow(settings, "PACS") as client:
            yield client


@pytest.mark.parametrize("http_status", [409, 202])
@pytest.mark.parametrize("reason", [45070, 0x0111, "45070"])
@pytest.mark.parametrize("encode_reply", [encode_json_reply, encode_xml_reply])
def test_duplicate_failure_reason_counts_as_stored(http_status, reason, encode_reply):
    with connect_to_stow_server(http_status, encode_reply(reason)) as client:
        assert client.store(CT_IMAGE) is None


@pytest.mark.parametrize(
    ("reply", "expected_type", "expected_message"),
    [
        (encode_json_reply(0x0122), UnsupportedSopClassError, "Failure Reason 0122"),
        (encode_xml_reply(0x0122), UnsupportedSopClassError, "Failure Reason 0122"),
        (
            encode_json_reply(45071),
            RequestRefusedError,
            "Failure Reason B00F",
        ),  # still being created
        (encode_json_reply(45070, 0xA700), RequestRefusedError, "Failure Reason A700"),
        (encode_json_reply(None), RequestRefusedError, "HTTP 409$"),
        ('{"00081197": 45070}', RequestRefusedError, "HTTP 409$"),
        ("<html>45070", RequestRefusedError, "HTTP 409$"),
        ("", RequestRefusedError, "HTTP 409$"),
    ],
)
def test_other_conflicts_are_refusals(reply, expected_type, expected_message):
    with (
        connect_to_stow_server(409, reply) as client,
        pytest.raises(RequestRefusedError, match=expected_message) as raised,
    ):
        client.store(CT_IMAGE)
    assert type(raised.value) is expected_type

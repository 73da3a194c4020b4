"""The MLLP listener: acknowledgements, bad input, and the peer rules."""

import random
import ssl
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from dicomnode.network import mllp
from dicomnode.network.mllp import MllpServer
from dicomnode.node import Node
from dicomnode.settings import Settings
from dicomnode.storage.migrations import open_store
from dicomnode.storage.reports import REPORTS
from tests.labels.hl7_messages import (
    END_BLOCK,
    START_BLOCK,
    build_message,
    build_pathology,
    connect_mllp,
    format_pid,
)
from tests.prerequisites import require_data, require_program

PID = format_pid("MRN-4711", "Quimby^Zelda")


def build_report(number, text="Lung, right: Adenocarcinoma.", **header):
    return build_pathology(
        PID, "20240201", text, number=f"S-{number}", control_id=str(number), **header
    )


@contextmanager
def start_server(directory, **settings):
    settings = Settings(**{"data": directory, "hl7": {"port": 0}, **settings})
    with Node(settings) as node, MllpServer(node) as server:
        server.store = node.store
        yield server


def list_reports(store):
    with store.read() as txn:
        return list(REPORTS.values(txn))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mllp, "MAX_MESSAGE_BYTES", 1 << 20)
        with start_server(tmp_path_factory.mktemp("mllp")) as running:
            yield running


@pytest.fixture
def client(server):
    with connect_mllp(server.port) as connected:
        yield connected


def test_the_listener_is_off_by_default(tmp_path):
    with Node(Settings(data=tmp_path)) as node, MllpServer(node) as server:
        assert (server.port, server.tls_port) == (None, None)


def test_an_accepted_report_is_committed_and_a_repeat_adds_nothing(server, client):
    before = len(list_reports(server.store))
    for _ in range(2):
        assert client.send_message(build_report(1))["MSA"][1:3] == ["AA", "1"]
        with open_store(server.store.directory) as store:
            assert len(list_reports(store)) == before + 1


def test_every_sample_is_accepted_with_its_control_id(client):
    paths = sorted(require_data("reports/hl7").glob("*.hl7"))
    assert len(paths) > 20
    for path in paths:
        control_id = path.read_bytes().decode("latin-1").split("|")[9]
        assert client.send_message(path.read_bytes())["MSA"][1:3] == ["AA", control_id], path.name


@pytest.mark.parametrize(
    ("block", "control_id", "cause"),
    [
        (START_BLOCK + b"Quimby", "", "valid MSH"),
        (START_BLOCK, "", "valid MSH"),
        (build_report(2), "", "0x0B"),
        (START_BLOCK + build_message("ORU^R01", PID, control_id="3"), "3", "OBR"),
        (START_BLOCK + build_message("ADT^A40", PID, control_id="4"), "4", "MRG"),
        (START_BLOCK + build_report(5, "Quimby " * 500_000), "5", "over 1 MB"),
    ],
    ids=range(6),
)
def test_a_bad_message_gets_an_error_and_the_next_is_stored(
    server, client, caplog, block, control_id, cause
):
    ack = client.send_bytes(block + END_BLOCK)
    assert [*ack["MSA"], ""][1:3] == ["AE", control_id]
    assert cause in "|".join(ack["ERR"]) and cause in caplog.text
    assert client.send_message(build_report(6))["MSA"][1] == "AA"
    audit_text = str(list(server.store.audit.iterate_records()))
    assert not any(word in f"{ack} {caplog.text} {audit_text}" for word in ("Quimby", "MRN-4711"))


def test_every_corrupted_message_gets_an_ack(client):
    generator, codes = random.Random(0), set()
    for _ in range(150):
        message = bytearray(build_report(7))
        for _ in range(generator.randint(1, 4)):
            index = generator.randrange(generator.choice((12, 70, len(message))))
            message[index : index + generator.randint(0, 3)] = [
                generator.choice(b"|^~\\&\r\0\xff9M")
            ]
        codes.add(client.send_message(bytes(message))["MSA"][1])
    assert codes == {"AA", "AE"}


def test_an_abandoned_message_is_not_joined_to_the_next(server, client):
    ack = client.send_bytes(
        START_BLOCK + build_report(8)[:-20] + START_BLOCK + build_report(9) + END_BLOCK
    )
    assert ack["MSA"][1:3] == ["AA", "9"]
    assert "S-8" not in {stored.report.identifier for stored in list_reports(server.store)}


def test_a_message_in_an_http_request_is_not_stored(server, client):
    request = b"POST / HTTP/1.1\r\n\r\n" + START_BLOCK + build_report(10) + END_BLOCK
    assert client.send_bytes(request) is None
    assert "S-10" not in {stored.report.identifier for stored in list_reports(server.store)}


def test_a_full_disk_rejects_a_message_until_there_is_room(server, client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.store.disk_guard, "has_space_for", lambda _: False)
        ack = client.send_message(build_report(11))
    assert (ack["MSA"][1], ack["ERR"][8]) == ("AR", "the node's disk is full")
    assert client.send_message(build_report(11))["MSA"][1] == "AA"


def test_idle_connections_do_not_keep_a_sender_out(server):
    with ExitStack() as stack:
        for _ in range(mllp.MAX_CONNECTIONS + 2):
            client = stack.enter_context(connect_mllp(server.port))
            assert client.send_message(build_report(12))["MSA"][1] == "AA"


@pytest.mark.parametrize("peer", [{"host": "127.0.0.2"}, {"may": ["query"]}, {"tls": True}])
def test_only_a_listed_peer_that_may_store_is_served(tmp_path, peer):
    with start_server(tmp_path, peers={"RIS": peer}) as server, connect_mllp(server.port) as client:
        assert client.send_message(build_report(1)) is None
        assert not list_reports(server.store)
        assert [record["action"] for record in server.store.audit.iterate_records()] == ["refuse"]


def test_tls_needs_a_trusted_certificate_and_each_peer_has_its_own_rules(tmp_path):
    certificate, key = tmp_path / "node.pem", tmp_path / "node.key"
    options = "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=node"
    options += f" -addext subjectAltName=IP:127.0.0.1 -out {certificate} -keyout {key}"
    subprocess.run(
        [require_program("openssl"), "req", *options.split()], check=True, capture_output=True
    )
    settings = {
        "dicom": {"tls": {"certificate": certificate, "key": key, "trusted": certificate}},
        "hl7": {"port": 0, "tls_port": 0},
        "peers": {"LAB": {"tls": True, "charset": "8859/5"}, "RIS": {}},
    }
    message = build_report(1, "TEXT", sender="LAB").replace(b"TEXT", "Аденома".encode("iso8859-5"))
    context = ssl.create_default_context(cafile=certificate)
    with start_server(tmp_path / "data", **settings) as server:
        with connect_mllp(server.port) as client:
            assert client.send_message(message)["MSA"][1] == "AR"
        with connect_mllp(server.tls_port, context) as client:
            assert client.send_message(message) is None
        context.load_cert_chain(certificate, key)
        with connect_mllp(server.tls_port, context) as client:
            assert client.send_message(message)["MSA"][1] == "AA"
        [stored] = list_reports(server.store)
    assert stored.source == "LAB" and "Аденома" in stored.report.text


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"port": 2575, "host": "0.0.0.0"}, "hl7.host"),
        ({"tls_port": 2576}, "dicom.tls"),
        ({"charset": "runes"}, "character set"),
    ],
)
def test_unsafe_or_invalid_settings_are_refused(section, message):
    with pytest.raises(ValueError, match=message):
        Settings(hl7=section)

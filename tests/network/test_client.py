"""Calling peers, and TLS in both directions."""

import socket
import subprocess
import threading
from contextlib import contextmanager
from functools import partial

import pytest
from pydicom import dcmread, uid

from dicomnode.dicom.building import encode_file
from dicomnode.dicom.transcoding import transcode_instance
from dicomnode.network.client import RequestRefusedError, connect_to_peer
from dicomnode.network.negotiation import (
    STUDY_FIND,
    STUDY_GET,
    STUDY_MOVE,
    VERIFICATION,
    negotiate_contexts,
)
from dicomnode.search.outgoing import OutgoingInstance
from dicomnode.settings import Settings
from dicomnode.util.errors import PeerError
from retrieval.errors import InputError
from tests.network.helpers import (
    InProcessNode,
    create_identifier,
    create_images,
    format_peer_settings,
    open_socket,
    read_pdu,
    run_storage_scp,
)
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.prerequisites import require_program
from tests.running_node import run_dcmtk


def create_client_settings(port, dicom=(), **peer_settings):
    return Settings.model_validate(
        {"dicom": dict(dicom), "peers": {"PACS": {"port": port, **peer_settings}}}
    )


def to_outgoing(image):
    syntax = image.file_meta.TransferSyntaxUID
    read = partial(encode_file, image)
    return OutgoingInstance(
        image.SOPInstanceUID, image.SOPClassUID, syntax, image.StudyInstanceUID, read
    )


@contextmanager
def run_scripted_peer(script):
    """Serve one connection with `script(connection, association_request)`."""

    def serve():
        connection, _ = server.accept()
        with connection:
            _, body = read_pdu(connection)
            script(connection, b"\1\0" + len(body).to_bytes(4) + body)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield server.getsockname()[1]
        thread.join(30)


def test_every_operation_against_orthanc(node, tmp_path):
    objects = create_images("a", count=3)
    study = create_identifier(StudyInstanceUID=objects[0].StudyInstanceUID, PatientID="")
    sent, fetched = [to_outgoing(instance) for instance in objects], []
    services = (VERIFICATION, STUDY_FIND, STUDY_MOVE)
    with Orthanc(tmp_path / "orthanc", {"DICOMNODE": node.port}) as pacs:
        with connect_to_peer(
            create_client_settings(pacs.port), "PACS", *services, outgoing_instances=sent
        ) as connection:
            connection.send_echo()
            assert [
                connection.send_store(instance, transcode_instance).code for instance in sent
            ] == [0, 0, 0]
            assert [match.PatientID for match in connection.send_find(study)] == ["SYN-a"]
            assert connection.send_move(study, "DICOMNODE").NumberOfCompletedSuboperations == 3
            with pytest.raises(RequestRefusedError, match="PACS refused the C-MOVE: status"):
                connection.send_move(study, "NOBODY")
            with pytest.raises(RequestRefusedError, match=r"does not accept Study Root .* GET"):
                connection.send_get(study, fetched.append)
        assert connection.association.is_released
        with connect_to_peer(
            create_client_settings(pacs.port),
            "PACS",
            STUDY_GET,
            receive_classes=[uid.CTImageStorage],
        ) as other:
            other.send_get(study, partial(node.node.receive, source="PACS", live=False))
            other.send_get(study, fetched.append)
        with connect_to_peer(create_client_settings(pacs.port), "PACS", STUDY_FIND) as abandoned:
            next(abandoned.send_find(study))
        assert abandoned.association.is_aborted
        unknown_caller = create_client_settings(pacs.port, {"ae_title": "STRANGER"})
        with (
            pytest.raises(PeerError),
            connect_to_peer(unknown_caller, "PACS", VERIFICATION) as connection,
        ):
            connection.send_echo()
    assert len(fetched) == len(node.get_instances()) == 3


def get_echo_error(settings, title="PACS"):
    with (
        pytest.raises(PeerError) as raised,
        connect_to_peer(settings, title, VERIFICATION) as connection,
    ):
        connection.send_echo()
    return str(raised.value)


def test_each_connection_failure_has_its_own_message(start_node):
    port = find_free_port()
    assert (
        get_echo_error(create_client_settings(port))
        == f"PACS is down: nothing listens at 127.0.0.1:{port}"
    )
    assert get_echo_error(create_client_settings(None)) == "PACS has no port in the settings"
    assert get_echo_error(create_client_settings(port), "OTHER") == "OTHER is not among the [peers]"
    closed = start_node(more=format_peer_settings("SOMEONE"))
    assert "rejected the association: Calling AE title not" in get_echo_error(
        create_client_settings(closed.port)
    )
    with run_storage_scp(contexts=[uid.CTImageStorage]) as (port, _):
        assert (
            get_echo_error(create_client_settings(port))
            == "PACS does not accept Verification SOP Class"
        )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = create_client_settings(silent.getsockname()[1], {"timeout_seconds": 0.1})
        assert get_echo_error(settings) == "PACS gave no association: no answer within 0.1 s"


def test_an_acceptance_padded_with_nuls_is_read_and_a_lost_connection_is_reported():
    def accept_then_drop(connection, request):
        reply = negotiate_contexts(request, frozenset([VERIFICATION])).accept_pdu
        titles = reply[10:42].replace(b" ", b"\0")
        connection.sendall(reply[:10] + titles + reply[42:-1] + b"\0")  # the version's name too
        read_pdu(connection)

    with run_scripted_peer(accept_then_drop) as port:
        assert (
            get_echo_error(create_client_settings(port))
            == "PACS broke off: the connection was closed"
        )


def test_a_refused_object_leaves_the_connection_usable():
    sent = [to_outgoing(instance) for instance in create_images("a")]
    codes = iter([0xA700, 0xB000])
    with (
        run_storage_scp(get_status=lambda _: next(codes)) as (port, _),
        connect_to_peer(
            create_client_settings(port), "PACS", outgoing_instances=sent
        ) as connection,
    ):
        with pytest.raises(
            RequestRefusedError, match="PACS refused CT Image Storage: status A700"
        ) as raised:
            connection.send_store(sent[0], transcode_instance)
        assert (raised.value.code, connection.send_store(sent[1], transcode_instance).code) == (
            0xA700,
            0xB000,
        )


@pytest.fixture(scope="module")
def pem_directory(tmp_path_factory):
    """A directory with a self-signed certificate and a key for each of three parties."""
    directory = tmp_path_factory.mktemp("pem")
    for name in ("node", "pacs", "stranger"):
        command = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -out {name}.crt "
        command += f"-keyout {name}.key -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [require_program("openssl"), *command.split()],
            cwd=directory,
            check=True,
            capture_output=True,
        )
    return directory


def format_tls_settings(pem_directory, trusted="pacs.crt", key="node.key"):
    files = {"certificate": "node.crt", "key": key, "trusted": trusted}
    lines = [f'{setting} = "{pem_directory / name}"' for setting, name in files.items()]
    return "\n".join(["[dicom.tls]", "port = 0", *lines])


def get_dcmtk_tls_options(pem_directory, name):
    return [
        "+tls",
        pem_directory / f"{name}.key",
        pem_directory / f"{name}.crt",
        "+cf",
        pem_directory / "node.crt",
    ]


def test_callers_need_a_trusted_certificate_and_stalled_ones_block_nobody(
    start_node, pem_directory, tmp_path
):
    node = start_node(
        dicom=format_tls_settings(pem_directory),
        more=format_peer_settings("PACS", more="tls = true"),
    )
    image = create_images("a", size=512)[0]
    (tmp_path / "image.dcm").write_bytes(encode_file(image))
    endpoint = ["-aet", "PACS", "127.0.0.1", node.server.tls_port]
    with open_socket(node.server.tls_port), open_socket(node.server.tls_port, b"\x16\3\1\2\0"):
        run_dcmtk(
            "storescu",
            *get_dcmtk_tls_options(pem_directory, "pacs"),
            *endpoint,
            tmp_path / "image.dcm",
        )
    assert list(node.get_instances()) == [image.SOPInstanceUID]
    for options in (
        get_dcmtk_tls_options(pem_directory, "stranger"),
        ["+tla", "+cf", pem_directory / "node.crt"],
        [],
    ):
        assert run_dcmtk("echoscu", *options, *endpoint, check=False).returncode
    assert node.run_dcmtk("echoscu", "-aet", "PACS", check=False).returncode  # on the plain port


def test_the_node_presents_its_certificate_and_verifies_the_peers(
    start_node, pem_directory, tmp_path
):
    port = find_free_port()
    sent = to_outgoing(image := create_images("a", size=512)[0])
    trusting, untrusting = (
        start_node(
            dicom=format_tls_settings(pem_directory, trusted),
            more=format_peer_settings("PACS", port, more="tls = true"),
        ).node
        for trusted in ("pacs.crt", "stranger.crt")
    )
    command = [
        require_program("storescp"),
        *get_dcmtk_tls_options(pem_directory, "pacs"),
        "-od",
        tmp_path,
        str(port),
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as provider:
        try:
            while "is down" in (error_message := get_echo_error(untrusting.settings)):
                with pytest.raises(subprocess.TimeoutExpired):
                    provider.wait(0.02)
            assert error_message.startswith("PACS failed the TLS handshake: self")
            with connect_to_peer(
                trusting.settings, "PACS", outgoing_instances=[sent]
            ) as connection:
                connection.send_store(sent, transcode_instance)
        finally:
            provider.kill()
    assert dcmread(next(tmp_path.glob("CT.*"))) == image


@pytest.mark.parametrize(
    ("changes", "error_message"),
    [
        ({"key": "missing.key"}, "dicom.tls.key: there is no file"),
        ({"key": "pacs.key"}, "not a readable PEM certificate and its unencrypted key"),
        ({"trusted": "pacs.key"}, "holds no readable PEM certificate"),
        (None, "the settings have no .dicom.tls."),
    ],
)
def test_invalid_tls_settings_fail_at_startup(tmp_path, pem_directory, changes, error_message):
    settings = format_tls_settings(pem_directory, **changes) if changes else ""
    node = InProcessNode(
        tmp_path, dicom=settings, more=format_peer_settings("PACS", more="tls = true")
    )
    with pytest.raises(InputError, match=error_message):
        node.start()
    node.stop()

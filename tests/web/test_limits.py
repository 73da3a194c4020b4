"""A node with HTTPS, a generated token and low limits."""

import socket
import ssl
import subprocess

import httpx
import pytest

from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.web.server import WebServer
from retrieval.errors import InputError
from tests.prerequisites import require_program
from tests.running_node import RunningNode
from tests.web.objects import (
    MULTIPART_HEADERS,
    build_instance_path,
    build_multipart_body,
    create_capture,
    create_noise,
    post_instances,
)

MAX_REQUESTS_PER_MINUTE = 60
HTTPS_SETTINGS = f"""
max_upload_mb = 3
max_requests_per_minute = {MAX_REQUESTS_PER_MINUTE}
tls = {{ certificate = "node.pem", key = "node.key" }}
"""
SELF_SIGN = (
    "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout node.key -out node.pem "
    "-subj /CN=node -addext subjectAltName=IP:127.0.0.1"
)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("https")
    command = [require_program("openssl"), *SELF_SIGN.split()]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    with RunningNode(directory, web=HTTPS_SETTINGS, dicom="max_object_mb = 1") as running:
        running.token_file = directory / "dicomnode-data" / "web-token"
        yield running


@pytest.fixture
def https(node):
    with httpx.Client(
        base_url=f"https://127.0.0.1:{node.web_port}",
        headers={"Authorization": f"Bearer {node.token_file.read_text().strip()}"},
        verify=ssl.create_default_context(cafile=node.directory / "node.pem"),
        timeout=120,
        trust_env=False,
    ) as client:
        yield client


def test_the_generated_token_is_for_the_owner_alone(node):
    assert node.token_file.stat().st_mode & 0o777 == 0o600
    assert len(node.token_file.read_text()) > 40


def test_with_a_certificate_there_is_only_https(node, https):
    response = https.post("/api/session", json={"token": node.token_file.read_text()})
    assert "Secure" in response.headers["Set-Cookie"].split("; ")
    assert (
        post_instances(https, create_capture())[1]
        .ReferencedSOPSequence[0]
        .RetrieveURL.startswith("https://")
    )
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{node.web_port}/health", trust_env=False)


def test_an_object_over_the_limit_fails_alone(https):
    status, result = post_instances(
        https, create_capture(create_noise(800, 800)), small := create_capture()
    )
    assert (status, result.FailedSOPSequence[0].FailureReason) == (202, 0xA700)
    assert "max_object_mb" in result.FailedSOPSequence[0].ErrorComment
    assert https.get(build_instance_path(small)).status_code == 200


@pytest.mark.parametrize("states_its_length", [True, False])
def test_an_upload_over_the_limit_is_refused(https, states_its_length):
    multipart_body = build_multipart_body(
        *[create_capture(create_noise(600, 600))] * 5, last := create_capture()
    )
    content = multipart_body if states_its_length else iter([multipart_body])
    response = https.post("/dicom-web/studies", content=content, headers=MULTIPART_HEADERS)
    assert (response.status_code, "max_upload_mb" in response.text) == (413, True)
    assert https.get(build_instance_path(last)).status_code == 404


def test_idle_connections_block_no_request(node, https):
    idle_connections = [socket.create_connection(("127.0.0.1", node.web_port)) for _ in range(100)]
    assert https.get("/api/session").status_code == 200
    for connection in idle_connections:
        connection.close()


def test_too_many_requests_are_refused_until_later(https):
    """It comes last, since it exhausts the rate limit."""
    responses = (https.get("/api/session") for _ in range(10 * MAX_REQUESTS_PER_MINUTE))
    refused = next(response for response in responses if response.status_code != 200)
    assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)


@pytest.mark.parametrize(
    ("web", "cause"),
    [
        ('tls = { certificate = "none.pem", key = "none.key" }', "web.tls"),
        ('ohif = "."', "web.ohif"),
    ],
)
def test_a_missing_file_prevents_startup(tmp_path, web, cause):
    settings = load_settings(RunningNode(tmp_path, web=web).config)
    with Node(settings) as node, pytest.raises(InputError, match=cause), WebServer(node):
        pass

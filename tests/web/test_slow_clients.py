"""Clients that stop reading, and requests that wait, hold little and delay no others."""

import re
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread, dcmwrite, uid

from dicomnode.search import resolution
from dicomnode.web import middleware, transport
from retrieval.errors import InputError
from tests.web.objects import build_instance_path, create_capture
from tests.web.servers import TOKEN, run_local_server

OBJECT_BYTES = 32 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_local_server(tmp_path_factory.mktemp("slow")) as server:
        server.image = create_capture(np.zeros((4096, 4096), np.uint16))
        server.image.PixelData = np.random.default_rng(0).bytes(OBJECT_BYTES)
        server.image.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        dcmwrite(file := BytesIO(), server.image, enforce_file_format=True)
        server.node.receive(file.getvalue(), source="test", live=False)
        yield server


def open_stalled_request(server, path, accept="*/*"):
    """Return a connection that has read the status line of a successful response, and no more."""
    connection = socket.create_connection(("127.0.0.1", server.web_port), timeout=60)
    head = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nAccept: {accept}"
    connection.sendall(f"GET {path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
    assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
    return connection


def limit_class(monkeypatch, name, limit):
    classes = [c._replace(limit=limit) if c.name == name else c for c in middleware.REQUEST_CLASSES]
    monkeypatch.setattr(middleware, "REQUEST_CLASSES", classes)


@pytest.mark.parametrize(
    ("suffix", "accept"),
    [
        ("", 'multipart/related; type="application/dicom"; transfer-syntax=*'),
        ("", "application/dicom"),
        ("/frames/1", "*/*"),
        ("/bulk/7FE00010", "*/*"),
    ],
)
def test_stalled_readers_do_not_hold_their_objects_in_memory(server, suffix, accept):
    assert server.http.get("/health").is_success  # the application is loaded
    with ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(3):
            stack.enter_context(
                open_stalled_request(server, build_instance_path(server.image) + suffix, accept)
            )
        assert tracemalloc.get_traced_memory()[0] < OBJECT_BYTES


def test_a_large_transcoded_object_arrives_whole(server):
    response = server.http.get(
        build_instance_path(server.image), headers={"Accept": "application/dicom"}
    )
    dataset = dcmread(BytesIO(response.content))
    assert dataset.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
    assert dataset.PixelData == server.image.PixelData


@pytest.mark.parametrize("suffix", ["", "/rendered?accept=image/png"], ids=["streamed", "buffered"])
def test_a_stalled_reader_is_disconnected_and_frees_its_slot(server, monkeypatch, suffix):
    monkeypatch.setattr(transport, "WRITE_TIMEOUT_SECONDS", 0.2)
    limit_class(monkeypatch, "WADO-RS", 1)
    path = build_instance_path(server.image)

    def has_free_slot():
        return server.http.get(f"{path}/metadata").is_success

    assert server.node.store.wait_until(has_free_slot, 30)
    with open_stalled_request(server, path + suffix) as connection:
        assert server.node.store.wait_until(has_free_slot, 30)
        received_bytes = 0
        with suppress(ConnectionResetError):
            while chunk := connection.recv(1 << 20):
                received_bytes += len(chunk)
    assert received_bytes < OBJECT_BYTES / 3


def test_a_class_at_its_limit_is_refused_and_the_others_are_served(server, monkeypatch):
    limit_class(monkeypatch, "WADO-RS", 2)
    path = build_instance_path(server.image)
    with open_stalled_request(server, path), open_stalled_request(server, path):
        refused = server.http.get(path)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
        assert "2 WADO-RS requests" in refused.text
        for other_path in ("/dicom-web/studies", "/api/studies", "/metrics", "/"):
            assert server.http.get(other_path).status_code == 200


def test_waiting_queries_hold_up_no_other_request_and_are_limited(server, monkeypatch):
    excess_count = 6
    path = f"/api/similar?to={server.image.StudyInstanceUID}"
    with ThreadPoolExecutor(resolution.MAX_WAITING_QUERIES + excess_count) as pool:
        queries = [
            pool.submit(server.http.get, path)
            for _ in range(resolution.MAX_WAITING_QUERIES + excess_count)
        ]
        for query in islice(as_completed(queries), excess_count):
            assert (query.result().status_code, "queries wait" in query.result().text) == (
                503,
                True,
            )
        for other_path in ("/dicom-web/studies", "/api/studies", "/metrics", "/"):
            assert server.http.get(other_path).status_code == 200
        assert sum(not query.done() for query in queries) == resolution.MAX_WAITING_QUERIES

        def fail_lookup(*_):
            raise InputError("the test has ended")

        monkeypatch.setattr(resolution, "_find_pending_jobs", fail_lookup)


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[2] / "docs" / "http.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \| (\d+) \|$", manual, re.MULTILINE)
    documented = {name: int(limit) for names, limit in rows for name in names.split(", ")}
    assert documented == {name: limit for name, _, limit in middleware.REQUEST_CLASSES}

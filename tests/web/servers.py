"""Nodes for web tests, in their own process or in the test's, and HTTP clients for them."""

import json
from contextlib import contextmanager

import httpx

from dicomnode.dicom.building import encode_file
from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.web.server import WebServer
from tests.running_node import RunningNode

TOKEN = "the-administrators-token"
READER_TOKEN = "the-readers-token"
WEB_SETTINGS = f"""
token = "{TOKEN}"
names = ["similar.example.org"]
tokens.reading-room = {{ token = "{READER_TOKEN}" }}
"""


class WebNode(RunningNode):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.web_port}"

    def create_client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def read_audit_log(self):
        paths = sorted((self.directory / "dicomnode-data" / "audit").iterdir())
        return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def require_json(response):
    """Assert that `response` has status 200, and return its JSON."""
    assert response.status_code == 200, response.text
    return response.json()


class LocalServer(WebNode):
    def store_datasets(self, *datasets):
        for dataset in datasets:
            self.node.receive(encode_file(dataset), source="test", live=False)


@contextmanager
def run_local_server(directory):
    server = LocalServer(directory, web=WEB_SETTINGS)
    with (
        Node(load_settings(server.config)) as server.node,
        WebServer(server.node),
        server.create_client(TOKEN) as server.http,
    ):
        yield server

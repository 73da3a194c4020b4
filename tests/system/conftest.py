"""A serving node with a rule, a mock PACS and two earlier cases. All scans are synthetic."""

from contextlib import ExitStack

import httpx
import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.node import Node
from dicomnode.routing import listing
from dicomnode.settings import load_settings
from dicomnode.storage.conflicts import list_conflicts
from tests.maintenance.helpers import (
    InProcessService,
    create_marked_scan,
    is_idle,
    run_json_command,
)
from tests.network.helpers import format_peer_settings, run_storage_scp
from tests.routing.helpers import format_rule, run_command

OUT_OF_RESOURCES = 0xA700


class Hospital(InProcessService):
    """`get_store_status(dataset)` is the PACS's response. `accepted` is what it has stored."""

    def __init__(self, directory, **provider_options):
        self.accepted, self.get_store_status = [], lambda dataset: 0
        self._pacs = ExitStack()
        provider = run_storage_scp(get_status=self._handle_store, **provider_options)
        port, _ = self._pacs.enter_context(provider)
        super().__init__(
            directory,
            format_peer_settings("PACS", port)
            + format_peer_settings("STORESCU")
            + format_rule("PACS"),
        )

    def __exit__(self, *_):
        self.stop()
        self.stop_pacs()

    def _handle_store(self, event):
        if not (status := self.get_store_status(event.dataset)):
            self.accepted.append(event.dataset)
        return status

    def open_node(self):
        """Open the data directory without serving it, for a `with` block."""
        return Node(load_settings(self.config))

    def stop_pacs(self):
        self._pacs.close()

    def refuse_answers(self):
        self.get_store_status = lambda dataset: OUT_OF_RESOURCES

    def accept_answers(self):
        self.get_store_status = lambda dataset: 0
        self.request("POST", "/api/admin/retry")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.wait_until(is_idle)

    def receive(self, *datasets, source="PACS", live=True):
        """Store objects, wait for all that follows from them, and return their outcomes."""
        receipts = [self.node.receive(encode_file(d), source=source, live=live) for d in datasets]
        self.wait_until_idle()
        return [receipt.outcome for receipt in receipts]

    def add_study(self, name, *, source="PACS", live=False, attributes=None, **fields):
        """Store a marked study, with `attributes` set on each object, and return it."""
        study, images, marks = create_marked_scan(name, **fields)
        for dataset in (*images, marks):
            dataset.update(attributes or {})
        self.receive(*images, marks, source=source, live=live)
        return study, images, marks

    def list_hits(self, study):
        return set(self.local.find_hit_studies(study.uid, count=100))

    def list_answers(self, study):
        with self.node.store.read() as txn:
            return listing.list_outbox_rows(txn, study.uid)

    def list_accepted(self, study):
        return [dataset for dataset in self.accepted if dataset.StudyInstanceUID == study.uid]

    def list_conflicts(self):
        with self.node.store.read() as txn:
            return list_conflicts(txn)

    def run(self, *arguments):
        return run_command(self.config, *arguments).output

    def run_json(self, *arguments):
        return run_json_command(self.config, *arguments)

    def request(self, method, path, **options):
        headers = {"Authorization": f"Bearer {(self.data / 'web-token').read_text().strip()}"}
        url = f"http://127.0.0.1:{self.web_port}{path}"
        headers |= options.pop("headers", {})
        return httpx.request(method, url, headers=headers, trust_env=False, timeout=120, **options)

    def get_health(self):
        return self.request("GET", "/health").json()


@pytest.fixture
def hospital(tmp_path):
    with Hospital(tmp_path / "node") as running:
        running.earlier = [running.add_study(f"earlier {n}")[0] for n in range(2)]
        yield running

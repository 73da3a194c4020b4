"""An in-process node with rules, and helpers that inspect what peers received."""

import json
import socket
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from typer.testing import CliRunner

from dicomnode.cli.main import create_cli_app
from dicomnode.dicom.building import encode_file
from dicomnode.dicom.provenance import is_answer_object
from dicomnode.jobs.scheduler import Scheduler
from dicomnode.maintenance.status import get_status
from dicomnode.routing import listing
from dicomnode.routing.handlers import SERVER_HANDLERS
from dicomnode.storage import backlog
from dicomnode.storage.job_queue import JOBS
from tests.network.helpers import InProcessNode
from tests.prerequisites import require_program

ORTHANC_CONFIG_DIRECTORY = Path(__file__).parents[2] / "config" / "orthanc"
FORWARD_SCRIPT = (ORTHANC_CONFIG_DIRECTORY / "forward.lua").read_text()
ONE_ANSWER = {"KO": 1, "OT": 4}  # the summary and three cards


def format_rule(send_to, extra_toml="", min_closeness=0, **when):
    """Return a rule that files every hit. With `min_closeness=None`, it has the default."""
    if min_closeness is not None:
        extra_toml += f"\nmin_closeness = {min_closeness}"
    keys = ", ".join(f'{keyword} = "{key}"' for keyword, key in when.items())
    return f'[[rules]]\nwhen = {{ {keys} }}\nsend_to = "{send_to}"\n{extra_toml}\n'


def create_modalities(port):
    """Return the shipped entry for the node, on another port."""
    shipped = json.loads((ORTHANC_CONFIG_DIRECTORY / "dicomnode.json").read_text())[
        "DicomModalities"
    ]
    return {name: entry | {"Port": port} for name, entry in shipped.items()}


def filter_answer_instances(datasets, study=None):
    answer_instances = [dataset for dataset in datasets if is_answer_object(dataset)]
    return [
        dataset
        for dataset in answer_instances
        if study is None or dataset.StudyInstanceUID == study.uid
    ]


def count_answer_modalities(datasets, study=None):
    return Counter(dataset.Modality for dataset in filter_answer_instances(datasets, study))


def is_idle(txn):
    return not JOBS.count(txn) and not backlog.count_in_progress(txn)


def is_sent(study, count=1):
    return lambda txn: (
        [row.state for row in listing.list_outbox_rows(txn, study.uid)] == ["sent"] * count
    )


def run_command(config, *arguments):
    """Run a command in this process. A user's mistake is raised."""
    arguments = [*map(str, arguments), "--config", str(config)]
    return CliRunner().invoke(create_cli_app(), arguments, catch_exceptions=False)


def wait_until(predicate, timeout_seconds=120):
    """Poll `predicate` and return its first true value, for programs that signal no event."""
    deadline = time.monotonic() + timeout_seconds
    while not (outcome := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return outcome


@contextmanager
def run_dcmtk_server(name, *arguments, port):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [require_program(name), *map(str, arguments), str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_listening)
            yield
        finally:
            server.kill()


class RoutingNode(InProcessNode):
    """Everything that `serve` runs, except the web server."""

    indexing = True

    def start(self):
        super().start()
        self._stack.enter_context(Scheduler(self.node, SERVER_HANDLERS))
        return self

    def wait_until(self, predicate, timeout_seconds=120):
        def is_satisfied():
            with self.node.store.read() as txn:
                return predicate(txn)

        assert self.node.store.wait_until(is_satisfied, timeout_seconds), self.list_problems()

    def wait_until_idle(self):
        self.wait_until(is_idle)

    def receive_live(self, *datasets, sender="MODALITY"):
        for dataset in datasets:
            self.node.receive(encode_file(dataset), source=sender, live=True)
        self.wait_until_idle()

    def list_outbox_rows(self, study):
        with self.node.store.read() as txn:
            return listing.list_outbox_rows(txn, study.uid)

    def list_problems(self, substring=""):
        return [line for line in get_status(self.node.store).problems if substring in line]

    def run_command(self, *arguments):
        return run_command(self.config, *arguments)

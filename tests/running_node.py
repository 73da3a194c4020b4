"""Runs a real node in its own process, and talks to it as an administrator and DCMTK would."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from pydicom import Dataset, dcmread

from dicomnode.settings import load_settings
from dicomnode.storage.job_queue import JOBS
from dicomnode.storage.migrations import open_store
from dicomnode.synthetic.datasets import save_datasets
from tests.ports import find_free_port
from tests.prerequisites import require_program

CREATOR = "DICOMNODE SIMILARITY 1"
PRIVATE_KEYS = {
    "to": (1, "UI"),
    "box": (2, "DS"),
    "method": (3, "CS"),
    "count": (4, "IS"),
    "same_patient": (5, "CS"),
    "label": (6, "LO"),
    "unconfirmed": (8, "CS"),
    "known_outcome": (0x0A, "CS"),
}


def run_cli(*arguments, check=True, **options):
    command = [sys.executable, "-m", "dicomnode", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert not check or process.returncode == 0, process.stderr
    return process


def run_dcmtk(name, *arguments, check=True):
    process = subprocess.run(
        [require_program(name), *map(str, arguments)],
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"TCP_NODELAY": "1"},
    )
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


def get_private_value(response, element):
    """Return the value of one of the node's keys in a C-FIND response."""
    return response.private_block(0x0077, CREATOR)[element].value


class RunningNode:
    """`more` is added to the settings file, and `dicom` and `web` to those sections."""

    program = ("-m", "dicomnode")  # Python's arguments

    def __init__(
        self, directory, more="", dicom="", web="", quiet_seconds=0.2, workers=1, detection=False
    ):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port, self.web_port = find_free_port(), find_free_port()
        self.config = self.directory / "dicomnode.toml"
        self.config.write_text(
            f"[dicom]\nport = {self.port}\nquiet_seconds = {quiet_seconds}\n{dicom}\n"
            f"[detection]\nenabled = {json.dumps(detection)}\n"
            f"[web]\nport = {self.web_port}\n{web}\n"
            f"[index]\nworkers = {workers}\n{more}\n"
        )
        self.log = self.directory / "node.log"
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        command = [sys.executable, *self.program, "serve", "--config", self.config]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        assert any(line.startswith("DICOM on") for line in self.process.stdout), (
            self.log.read_text()
        )
        return self

    def stop(self, signal_number=signal.SIGTERM):
        """Stop the node, and return its exit status."""
        self.process.send_signal(signal_number)
        self.process.communicate(timeout=60)
        return self.process.returncode

    def kill(self):
        self.stop(signal.SIGKILL)

    def open_store(self):
        """Open the node's data directory in this process, for a `with` block."""
        return open_store(load_settings(self.config).data)

    def wait_until(self, predicate, timeout_seconds=180):
        """Wait until `predicate(txn)` is true in the node's catalogue."""
        with self.open_store() as store:

            def is_satisfied():
                with store.read() as txn:
                    return predicate(txn)

            assert store.wait_until(is_satisfied, timeout_seconds), self.log.read_text()

    def wait_until_idle(self):
        self.wait_until(lambda txn: not JOBS.count(txn))

    def run_command(self, *arguments, check=True):
        return run_cli(*arguments, "--config", self.config, check=check)

    def get_status(self):
        return json.loads(self.run_command("status", "--json").stdout)

    def run_dcmtk(self, name, *arguments, title="DICOMNODE", check=True):
        return run_dcmtk(name, "-aec", title, "127.0.0.1", self.port, *arguments, check=check)

    def send(self, source, *options):
        """Send `source` by storescu: datasets, a file or a directory."""
        path = source if isinstance(source, Path) else self._create_temp_directory()
        if path is not source:
            save_datasets(source, path)
        self.run_dcmtk("storescu", "+sd", "+r", "-R", *options, path)

    def find(self, *keys, options=(), title="DICOMNODE"):
        """Ask findscu, with keys such as "PatientID=1". Returns the responses and its log."""
        directory = self._create_temp_directory()
        keys = [part for key in keys for part in ("-k", key)]
        process = self.run_dcmtk(
            "findscu", "-d", "-S", "-X", "-od", directory, *options, *keys, title=title
        )
        return [
            dcmread(path) for path in sorted(directory.iterdir())
        ], process.stdout + process.stderr

    def find_similar(self, to, *keys, options=(), **private_keys):
        """Send the similarity C-FIND, with private keys by the names in `PRIVATE_KEYS`."""
        query = Dataset()
        query.QueryRetrieveLevel, query.StudyInstanceUID = "STUDY", ""
        block = query.private_block(0x0077, CREATOR, create=True)
        for name, value in {"to": to, **private_keys}.items():
            block.add_new(*PRIVATE_KEYS[name], value)
        file = self._create_temp_directory() / "query.dcm"
        query.save_as(file, implicit_vr=False, little_endian=True)
        return self.find(*keys, options=(*options, file))

    def get(self, study, series=None, instance=None, options=()):
        """Fetch by getscu, and return the files."""
        directory = self._create_temp_directory()
        level = "IMAGE" if instance else "SERIES" if series else "STUDY"
        keys = {"StudyInstanceUID": study, "SeriesInstanceUID": series, "SOPInstanceUID": instance}
        keys = [part for k, v in keys.items() if v for part in ("-k", f"{k}={v}")]
        self.run_dcmtk(
            "getscu", "-S", "-od", directory, "-k", f"QueryRetrieveLevel={level}", *keys, *options
        )
        return sorted(directory.iterdir())

    def _create_temp_directory(self):
        return Path(tempfile.mkdtemp(dir=self.directory))

"""Extracts the format 1 fixture, and serves it beside a mock PACS."""

import hashlib
import json
import re
import tarfile
from contextlib import contextmanager
from pathlib import Path
from string import Template

import httpx
from pydicom import dcmread

from tests.maintenance.helpers import InProcessService, run_json_command
from tests.maintenance.mock_pacs import MockPacs
from tests.routing.helpers import wait_until
from tests.web.servers import TOKEN, require_json

FORMATS_DIRECTORY = Path(__file__).with_name("formats")
EXPECTED = json.loads((FORMATS_DIRECTORY / "1.json").read_text())
UNMODIFIED_DICOM = 'multipart/related; type="application/dicom"; transfer-syntax=*'


def compute_digest(dicom_file):
    """Hash the bytes after the File Meta Information, whose length is at offset 140."""
    start = 144 + int.from_bytes(dicom_file[140:144], "little")
    return hashlib.sha256(dicom_file[start:]).hexdigest()[:32]


class ReleasedNode(InProcessService):
    """A node on a copy of the fixture, with the settings that the fixture was written with."""

    def __init__(self, directory):
        super().__init__(directory)
        with tarfile.open(FORMATS_DIRECTORY / "1.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        self.settings_template = Template(self.config.read_text())
        self.write_settings(pacs_port=self.port)  # no command calls a peer before `serve`

    def write_settings(self, pacs_port, disk_settings=""):
        ports = {"dicom_port": self.port, "web_port": self.web_port, "pacs_port": pacs_port}
        self.config.write_text(self.settings_template.substitute(ports) + disk_settings)

    @contextmanager
    def serve(self, disk_settings=""):
        """`disk_settings` is appended to the last section of the settings, which is [disk]."""
        datasets = map(dcmread, (self.directory / "pacs").iterdir())
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self.web_port}",
            headers={"Authorization": f"Bearer {TOKEN}"},
            timeout=120,
            trust_env=False,
        )
        with MockPacs(datasets, self.port) as self.pacs, self.http:
            self.write_settings(self.pacs.port, disk_settings)
            with self:
                yield self

    def run_json_command(self, *arguments):
        return run_json_command(self.config, *arguments)

    def get_json(self, path, **parameters):
        return require_json(self.http.get(path, params=parameters))

    def get_status(self):
        return self.get_json("/api/admin")["status"]

    def retrieve_digests(self, path):
        """Return the digest of each instance that WADO-RS gives for `path`; none on an error."""
        response = self.http.get(f"/dicom-web/{path}", headers={"Accept": UNMODIFIED_DICOM})
        if response.is_error:
            return set()
        boundary = re.search(r'boundary="?([^";]+)', response.headers["Content-Type"])[1]
        parts = (b"\r\n" + response.content).split(f"\r\n--{boundary}".encode())[1:-1]
        return {compute_digest(part.partition(b"\r\n\r\n")[2]) for part in parts}

    def compute_file_digests(self):
        return {compute_digest(path.read_bytes()) for path in self.data.glob("objects/**/*.dcm")}

    def wait_for_lesions(self, study_uid, lesion_count):
        path = f"/api/studies/{study_uid}"
        wait_until(lambda: self.http.get(path).json().get("lesion_count") == lesion_count)

    def wait_for_answer(self, study_uid):
        """Wait until the PACS has received an answer KOS for the study."""
        wait_until(
            lambda: any(
                (dataset.StudyInstanceUID, dataset.Modality) == (study_uid, "KO")
                for _, dataset in self.pacs.stored
            )
        )

    def wait_until_idle(self):
        def is_idle():
            status = self.get_status()
            return not (status["pending"] or status["reindexing"] or status["outbox"])

        wait_until(is_idle)

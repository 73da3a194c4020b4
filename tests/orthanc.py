"""A real Orthanc on free ports, which refuses every other host.

with Orthanc(directory, modalities={"DICOMNODE": port}, lua=script) as pacs:
    pacs.upload(*paths)
    pacs.stop()
    pacs.start()
"""

import json
import os
import subprocess
import time
import urllib.request
from io import BytesIO
from pathlib import Path

import pydicom
import pytest

from dicomnode.dicom.building import encode_file
from tests.ports import find_free_port
from tests.prerequisites import require_program

PLUGINS = Path("/usr/share/orthanc/plugins")
DCMTK_AE_TITLES = (
    "STORESCU",
    "FINDSCU",
    "GETSCU",
    "MOVESCU",
    "ECHOSCU",
)  # DCMTK's default AE titles

_opener_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Orthanc:
    """`modalities` maps AE titles to loopback ports, or to Orthanc's own form of a modality.

    `lua` is a script's text, `plugins` are names such as "OrthancDicomWeb" or
    "ModalityWorklists", and `settings` go into its configuration as they are. The ports are known
    before it starts, and stay the same when it starts again.
    """

    def __init__(self, directory, modalities=None, lua="", plugins=(), ae_title="PACS", **settings):
        self.directory = Path(directory)
        self.ae_title = ae_title
        self.port, self.http_port = find_free_port(), find_free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.modalities = dict(modalities or {})
        self.lua = lua
        self.settings = settings
        self._plugins = [PLUGINS / f"lib{name}.so" for name in plugins]
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        command = require_program("Orthanc")
        for plugin in self._plugins:
            if not plugin.exists():
                pytest.skip(f"needs {plugin}: apt-get install orthanc orthanc-dicomweb")
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "script.lua").write_text(self.lua)
        (self.directory / "orthanc.json").write_text(json.dumps(self._build_configuration()))
        with (self.directory / "orthanc.log").open("ab") as log:
            self._process = subprocess.Popen(
                [command, self.directory / "orthanc.json"],
                stdout=log,
                stderr=log,
                env=os.environ | {"TCP_NODELAY": "1"},
            )
        deadline = time.monotonic() + 60
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"Orthanc did not start:\n{self.read_log()}")
            time.sleep(0.02)

    def stop(self):
        """Kill it, as an outage would. What it has acknowledged is on disk."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def read_log(self):
        return (self.directory / "orthanc.log").read_text(errors="replace")

    def call_rest(self, path, body=None, method=None):
        """GET a path, or POST bytes or JSON to it. Returns decoded JSON, or else bytes."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, method=method)
        with _opener_without_proxy.open(request, timeout=120) as response:
            content = response.read()
            return json.loads(content) if "json" in response.headers.get_content_type() else content

    def upload(self, *objects):
        """Store files or datasets through its REST interface, and return their Orthanc IDs."""
        return [self.call_rest("/instances", _read_content(instance))["ID"] for instance in objects]

    def list_instances(self, study_uid=""):
        """Return the stored instances, of `study_uid` or of all studies, as datasets."""
        query = {"Level": "Instance", "Query": {"StudyInstanceUID": study_uid}}
        orthanc_ids = self.call_rest("/tools/find", query)
        return [
            pydicom.dcmread(BytesIO(self.call_rest(f"/instances/{orthanc_id}/file")))
            for orthanc_id in orthanc_ids
        ]

    def _is_ready(self):
        try:
            return bool(self.call_rest("/system"))  # its DICOM port opens first
        except OSError:
            return False

    def _build_configuration(self):
        modalities = dict.fromkeys(DCMTK_AE_TITLES, 1) | self.modalities
        return {
            "StorageDirectory": str(self.directory / "storage"),
            "IndexDirectory": str(self.directory / "storage"),
            "HttpPort": self.http_port,
            "DicomPort": self.port,
            "DicomAet": self.ae_title,
            # It cannot be bound to loopback, so it is told to refuse whatever is not.
            "RemoteAccessAllowed": False,
            "DicomAlwaysAllowEcho": False,
            "DicomAlwaysAllowStore": False,
            "DicomCheckModalityHost": True,
            "DicomModalities": {
                ae_title: [ae_title, "127.0.0.1", target] if isinstance(target, int) else target
                for ae_title, target in modalities.items()
            },
            "LuaScripts": [str(self.directory / "script.lua")] if self.lua else [],
            "Plugins": [str(plugin) for plugin in self._plugins],
        } | self.settings


def _read_content(instance):
    return (
        encode_file(instance)
        if isinstance(instance, pydicom.Dataset)
        else Path(instance).read_bytes()
    )

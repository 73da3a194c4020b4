"""The demo's directory and its settings file."""

import re
import socket
from pathlib import Path

from dicomnode.cli.demo.client import DEMO_AE_TITLE
from dicomnode.settings import Settings, load_settings
from dicomnode.storage.store import try_lock_file
from retrieval.errors import InputError
from retrieval.paths import exists, is_dir

_SETTINGS_HEADING = "# Written by `dicomnode demo`. All the scans in this node are synthetic.\n"
_SETTINGS_TEMPLATE = f"""{_SETTINGS_HEADING}data = "data"

[dicom]
port = {Settings().dicom.port}
quiet_seconds = 1

[web]
port = {Settings().web.port}

[hl7]
port = 2575
"""


def prepare_demo_directory(directory: Path) -> Settings:
    """Return settings with free ports. A second run keeps `directory` and any edits in it."""
    config = directory / "dicomnode.toml"
    if not (exists(config) and config.read_bytes().startswith(_SETTINGS_HEADING.encode())):
        if exists(directory) and any(directory.iterdir()):
            raise InputError(f"{directory} holds something else; give the demo an empty --folder")
        directory.mkdir(parents=True, exist_ok=True)
        config.write_text(_SETTINGS_TEMPLATE)
    settings, text = load_settings(config), config.read_bytes()
    if is_dir(settings.data):
        if not (lock := try_lock_file(settings.data, "serve")):
            raise InputError(f"the demo is already running in {directory}")
        lock.close()
    for port in filter(None, (settings.dicom.port, settings.web.port, settings.hl7.port)):
        replacement = b"port = %d" % _find_free_port(port)
        text = re.sub(rb"(?m)^port = %d\b" % port, replacement, text, count=1)
    config.write_bytes(text)
    return _enable_hl7(_add_demo_peer(load_settings(config)))


def _enable_hl7(settings: Settings) -> Settings:
    """Listen on any free port if the file sets no `hl7.port`, since the reports come by MLLP."""
    listener = settings.hl7.model_copy(update={"port": settings.hl7.port or 0})
    return settings.model_copy(update={"hl7": listener})


def _add_demo_peer(settings: Settings) -> Settings:
    """Add the demo's client to the peers if any are listed, since only those are then admitted."""
    if not settings.peers:
        return settings
    demo_peer = {DEMO_AE_TITLE: {"host": "127.0.0.1", "may": ["store", "query"]}}
    peers = {**settings.peers, **Settings.model_validate({"peers": demo_peer}).peers}
    return settings.model_copy(update={"peers": peers})


def _find_free_port(preferred: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])

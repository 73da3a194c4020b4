"""Real data and peer programs. Without them a test skips and says why; in CI it fails."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(
    os.environ.get("DICOMNODE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
)


def require_data(relative=""):
    """Return the path `relative` under the directory of real scans."""
    if not (DATA_DIRECTORY / relative).exists():
        pytest.skip(
            f"needs the real scans in {DATA_DIRECTORY / relative} (set DICOMNODE_TEST_DATA)"
        )
    return DATA_DIRECTORY / relative


def require_ohif():
    """Return the directory of a prebuilt OHIF with the node's configuration."""
    directory = Path(__file__).parents[1] / "build" / "ohif"
    if not (directory / "app-config.js").exists():
        pytest.skip("needs OHIF: install npm, and run `make ohif`")
    return directory


def require_program(name):
    """Return the path of the program `name`, ignoring pynetdicom's scripts of the same names."""
    for directory in [*os.get_exec_path(), "/usr/sbin"]:
        path = shutil.which(name, path=directory)
        if path and directory != sysconfig.get_path("scripts") and not _is_python_script(path):
            return path
    pytest.skip(f"needs {name}: apt-get install dcmtk dicom3tools orthanc chromium-headless-shell")


def _is_python_script(path):
    with Path(path).open("rb") as file:
        start = file.read(1024)
    return start.startswith(b"#!") and (b"python" in start or b"pyenv" in start)

"""Runs dciodvfy and dsrdump on a dataset."""

import subprocess

from dicomnode.dicom.building import encode_file
from tests.prerequisites import require_program


def _run_program(name, instance, directory):
    path = directory / "checked.dcm"
    path.write_bytes(encode_file(instance))
    return subprocess.run(
        [require_program(name), path], capture_output=True, text=True, errors="replace"
    )


def list_dciodvfy_errors(instance, directory):
    lines = _run_program("dciodvfy", instance, directory).stderr.splitlines()
    assert lines, "dciodvfy prints at least the name of the IOD"
    return [line for line in lines if "Error" in line]


def run_dsrdump(instance, directory):
    result = _run_program("dsrdump", instance, directory)
    assert result.returncode == 0 and "E: " not in result.stderr, result.stderr
    return result.stdout

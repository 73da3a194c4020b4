"""An unreadable directory is never treated as empty or missing."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from dicomnode.cli.commands import evaluate
from tests.maintenance.helpers import run_json_command
from tests.prerequisites import require_program


def run_python(*arguments):
    """Run Python subject to file permissions, even as root."""
    privilege_prefix = (
        []
        if os.geteuid()
        else [require_program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    )
    return subprocess.run(
        [*privilege_prefix, sys.executable, *arguments], capture_output=True, text=True
    )


@contextmanager
def revoke_permissions(*directories):
    for directory in directories:
        directory.chmod(0)
    yield
    for directory in directories:
        directory.chmod(0o700)


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("", "status"),
        ("audit", "audit"),
        ("objects/*/*", "check --repair"),
        ("objects/*/*", "backup {0}/backup"),
        ("objects/*", "forget --yes --study {1}"),
    ],
)
def test_command_reports_permission_denied(archive, tmp_path, pattern, command):
    arguments = command.format(tmp_path, archive.studies[0].uid).split()
    with revoke_permissions(*tmp_path.glob(f"{archive.data.name}/{pattern}")):
        result = run_python("-m", "dicomnode", *arguments, "--config", archive.config)
    assert result.returncode == 1
    assert "Permission denied" in result.stderr
    assert "Traceback" not in result.stderr
    if arguments[0] != "forget":
        assert run_json_command(archive.config, "status")["studies"] == len(archive.studies)


def test_unreadable_trained_model_does_not_fall_back_to_the_shipped_one(tmp_path):
    with revoke_permissions(tmp_path):
        result = run_python("-c", f"import retrieval; retrieval.method('comb', {str(tmp_path)!r})")
    assert "Permission denied" in result.stderr


def test_evaluate_reports_a_model_directory_that_cannot_be_listed(tmp_path):
    with (
        patch("os.scandir", side_effect=OSError(errno.EIO, "Input/output error")),
        pytest.raises(OSError, match="Input/output error"),
    ):
        evaluate.command(tmp_path / "cases.csv", models=tmp_path)

"""`make` names a missing C++ compiler before pip fails on it."""

import subprocess
import sys
import venv

from tests.prerequisites import require_program


def test_make_stops_with_a_plain_message_without_a_compiler(tmp_path, pytestconfig):
    venv.create(tmp_path, symlinks=True)
    variables = [f"VENV={tmp_path}", f"PYTHON={sys.executable}", "CXX=no-such-compiler"]
    command = [require_program("make"), "-C", pytestconfig.rootpath, *variables, tmp_path / ".run"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "No C++ compiler (no-such-compiler) was found" in result.stderr
    assert "pip install" not in result.stdout

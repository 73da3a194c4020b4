"""`make lint-js` checks a new script by default, and reports nothing in an unchecked one."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.prerequisites import require_program

ROOT = Path(__file__).parents[1]
CONSOLE = "dicomnode/web/console"
IMPORT = 'import { api } from "./lib/api.js";\n'


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("export const getSession = () => api.get('session', {}, undefined);", None),
        ("export const getResource = (path) => api.get(path, {}, undefined);", "TS7006"),
        ("export const count = 1;", "no-unused-vars"),
    ],
)
def test_a_new_script_that_imports_an_unchecked_one(tmp_path, source, expected_error):
    for pattern in ("Makefile", ".python-version", "*.json", "*.js", ".ci/*"):
        for path in ROOT.glob(pattern):
            copy = tmp_path / path.relative_to(ROOT)
            copy.parent.mkdir(exist_ok=True)
            shutil.copy(path, copy)
    (tmp_path / "node_modules").symlink_to(ROOT / "node_modules")
    (tmp_path / CONSOLE / "lib").mkdir(parents=True)
    (tmp_path / CONSOLE / "new.js").write_text(IMPORT + source)
    (tmp_path / CONSOLE / "lib/api.js").write_text(
        "const unused = 1; export const api = { get: (path, query, signal) => missing(path) };"
    )
    command = [require_program("make"), "--assume-old=node_modules/.package-lock.json", "lint-js"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert (result.returncode == 0) == (expected_error is None), output
    assert (expected_error or "") in output
    assert "api.js" not in output

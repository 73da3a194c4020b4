"""Loading settings, and the error messages that an administrator gets from commands."""

import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.settings import load_settings
from dicomnode.storage.store import FORMAT_VERSION
from retrieval import InputError
from tests.running_node import RunningNode, run_cli

EXAMPLE = """\
data = "store"
[dicom]
ae_title = "NODE"
port = 104
[peers.PACS]
host = "127.0.0.1"
may = ["Store", "query"]
"""


def load_settings_text(tmp_path, text):
    (path := tmp_path / "node.toml").write_bytes(text.encode())
    return load_settings(path)


def get_error_line(result):
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


def test_settings_are_read_as_windows_saves_them_with_paths_beside_the_file(tmp_path):
    settings = load_settings_text(tmp_path, "\ufeff" + EXAMPLE.replace("\n", "\r\n"))
    assert settings.data == tmp_path / "store"
    assert (settings.dicom.port, settings.dicom.quiet_seconds) == (104, 5)
    assert settings.peers["PACS"].may == ("store", "query")
    assert load_settings_text(tmp_path, "").data == tmp_path / "dicomnode-data"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[dicom]\nprot = 1", "'dicom.prot'; did you mean 'dicom.port'"),
        ("[dicom]\nAE_Title = 'X'", "did you mean 'dicom.ae_title'"),
        ("quiet_seconds = 1", "did you mean 'dicom.quiet_seconds'"),
        ("[peers.A]\nhots = 'x'", "'peers.A.hots'; did you mean 'peers.host'"),
        ("[dicom]\nport = 70000", "dicom.port: .*65535"),
        ("[dicom]\nhost = '0.0.0.0'", "loopback only"),
        ("[peers.A]\nmay = ['fly']", "peers.A.may.1: .*'store'"),
        ("[peers.SEVENTEEN_LETTERS]", "1 to 16"),
        ("[index]\nmethods = ['sift']", "unknown method 'sift'"),
        ("data = ", "not valid TOML"),
        ("a = " + "[" * 10_000, "not valid TOML"),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_settings_text(tmp_path, text)


@given(st.integers(0, len(EXAMPLE)), st.integers(0, 6), st.text('[]="\\.\n\0 a1~-', max_size=4))
def test_any_typo_gives_settings_or_a_one_line_error(tmp_path, index, deleted_count, inserted):
    try:
        assert load_settings_text(
            tmp_path, EXAMPLE[:index] + inserted + EXAMPLE[index + deleted_count :]
        ).dicom.ae_title
    except InputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "--config", "absent.toml"], "absent.toml"),
        (["import", "absent"], "no such file"),
        (["similar", "1.2.3"], "is --config right?"),
        (["console"], "is --config right?"),
        (["similar", "1.2.3", "--config", "empty.toml"], "unknown UID"),
        (["similar", "1.2.3", "--count", "0"], "Count"),
        (["similar", "1.2.3", "--count", "many"], "--count"),
        (["similar"], "UID"),
        (["label", "absent.csv", "--config", "empty.toml"], "no file"),
    ],
)
def test_a_usage_error_prints_one_line(tmp_path, arguments, message):
    (tmp_path / "empty.toml").touch()
    assert message in get_error_line(run_cli(*arguments, check=False, cwd=tmp_path))


def test_a_port_in_use_and_a_second_node_are_refused(tmp_path):
    node = RunningNode(tmp_path)
    with socket.create_server(("127.0.0.1", node.port)):
        assert str(node.port) in get_error_line(node.run_command("serve", check=False))
    with node:
        assert "already serving" in get_error_line(node.run_command("serve", check=False))
        node.run_dcmtk("echoscu")
    assert node.process.returncode == 0


def test_a_newer_data_directory_is_refused(tmp_path):
    (tmp_path / "dicomnode-data").mkdir()
    (tmp_path / "dicomnode-data" / "format").write_text(f"{FORMAT_VERSION + 1}\n")
    assert "upgrade" in get_error_line(run_cli("status", check=False, cwd=tmp_path))


def test_help_loads_no_heavy_library():
    code = "import sys, dicomnode.cli.main as m; m.create_cli_app(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pydantic", "pydicom"} & set(modules)


def test_status_does_not_load_pydicom():
    code = "import sys, dicomnode.maintenance.status; print(*sys.modules)"
    assert "pydicom" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()

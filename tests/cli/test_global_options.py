"""Options that come before the command."""

from importlib.metadata import version

from tests.running_node import run_cli


def test_the_version_is_printed():
    assert run_cli("--version").stdout == f"dicomnode {version('dicomnode-retrieval')}\n"


def test_config_before_the_command_gets_a_hint():
    process = run_cli("--config", "site.toml", "status", check=False)
    assert process.returncode == 1
    assert "dicomnode COMMAND --config site.toml" in process.stderr

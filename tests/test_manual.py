"""Checks the manual and the deployment files against the code."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import typer.main
from pydantic import TypeAdapter

from dicomnode.cli.main import create_cli_app
from dicomnode.settings import Settings, load_settings
from dicomnode.settings.sections import Section
from tests.prerequisites import require_program

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.M | re.S)


def find_section_type(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(find_section_type, get_args(annotation))), None)


def iterate_settings_fields(section, prefix=""):
    for name, field in section.model_fields.items():
        if inner := find_section_type(field.annotation):
            yield from iterate_settings_fields(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def test_the_settings_reference_has_every_key_with_its_default():
    listed, prefix = {}, ""
    for line in (ROOT / "docs/settings.md").read_text().splitlines():
        if heading := re.fullmatch(r"## `\[+([a-z0-9.]+?)(\.[A-Z]+)?\]+`", line):
            prefix = f"{heading[1]}."
        elif row := re.match(r"\| `(\w+)` \| (.*?) \|", line):
            listed[prefix + row[1]] = row[2]
    fields = dict(iterate_settings_fields(Settings))
    assert listed.keys() == fields.keys()
    del fields["index.workers"]  # its default depends on the CPU count
    for name, field in fields.items():
        if field.is_required() or field.default is None:
            assert listed[name] == ("needed" if field.is_required() else "none"), name
        else:
            default = TypeAdapter(type(field.default)).dump_python(field.default, mode="json")
            assert tomllib.loads(f"v = {listed[name].strip('`')}")["v"] == default, name


@pytest.mark.parametrize("file", ["config/dicomnode.toml", "deploy/compose/dicomnode.toml"])
def test_the_example_settings_load_also_when_uncommented(file, tmp_path):
    assert load_settings(ROOT / file).rules
    text = re.sub(r"^# (?=\[|\w+ = )", "", (ROOT / file).read_text(), flags=re.M)
    (tmp_path / "all.toml").write_text(text)
    assert load_settings(tmp_path / "all.toml").peers


@for_each_page
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []


def test_every_command_in_the_manual_parses():
    group = typer.main.get_command(create_cli_app())
    lines = [
        line
        for page in PAGES
        for block in extract_code_blocks(page, "sh")
        for line in block.splitlines()
    ]
    commands = [shlex.split(line, comments=True) for line in map(str.strip, lines)]
    invocations = [words[1:] for words in commands if words[:1] == ["dicomnode"]]
    assert len(invocations) > 20
    for name, *arguments in invocations:
        command = group.commands[name]
        if subcommands := getattr(command, "commands", None):
            command = subcommands[arguments.pop(0)]
        with command.make_context(name, arguments) as context:
            assert context.args == []


def test_the_python_example_runs(tmp_path):
    [code] = extract_code_blocks(ROOT / "docs/python.md", "python")
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "balls").is_dir()


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    text = (ROOT / "deploy/dicomnode.service").read_text()
    unit = tmp_path / "dicomnode.service"
    unit.write_text(text.replace("/opt/dicomnode/bin", str(Path(sys.executable).parent)))
    analyze = require_program("systemd-analyze")
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0
    assert "dicomnode.service" not in verified.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=20", unit], check=True)

import re
import socket
import subprocess
import sys
from itertools import takewhile

import pytest
from playwright.sync_api import expect

from dicomnode.cli.demo.directory import prepare_demo_directory
from dicomnode.storage.store import try_lock_file
from retrieval import InputError
from tests.web.browser import launch_chromium, open_tab


def test_a_second_run_keeps_edits_and_replaces_a_port_in_use(tmp_path):
    first = prepare_demo_directory(tmp_path)
    with (tmp_path / "dicomnode.toml").open("a") as file:
        file.write('[peers.VIEWER]\nhost = "127.0.0.1"\nmay = ["query"]\n')
    with socket.create_server(("127.0.0.1", first.dicom.port)):
        second = prepare_demo_directory(tmp_path)
    assert second.dicom.port != first.dicom.port
    assert second.peers.keys() == {"VIEWER", "DEMO"}


def test_settings_without_an_hl7_port_get_a_free_one(tmp_path):
    prepare_demo_directory(tmp_path)
    config = tmp_path / "dicomnode.toml"
    config.write_text(config.read_text().partition("[hl7]")[0])
    assert prepare_demo_directory(tmp_path).hl7.port == 0


def test_a_running_demo_keeps_its_settings(tmp_path):
    settings = prepare_demo_directory(tmp_path)
    settings.data.mkdir()
    with try_lock_file(settings.data, "serve"), pytest.raises(InputError, match="already running"):
        prepare_demo_directory(tmp_path)


def test_a_directory_with_other_content_is_refused(tmp_path):
    (tmp_path / "dicomnode.toml").write_text("")
    with pytest.raises(InputError, match="holds something else"):
        prepare_demo_directory(tmp_path)


@pytest.mark.usefixtures("new_interpreters")
def test_the_demo_ends_with_a_link_to_the_answer_for_one_line(tmp_path):
    command = [sys.executable, "-m", "dicomnode", "demo"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = "".join(takewhile(lambda line: "signed in:" not in line, process.stdout))
            link = process.stdout.readline().strip()
            assert_steps_are_printed(output)
            assert_console_shows_answer(link)
        finally:
            process.terminate()
    assert process.returncode == 0
    for name in ("lesion.png", "lesion/summary.dcm", "petct.png", "petct/card-1.dcm"):
        assert (tmp_path / "dicomnode-demo" / name).stat().st_size


def assert_steps_are_printed(output):
    archive, radiology, pathology, petct, line, _ = output.split("\n\n", 5)
    assert "holds 0 confirmed lesions" in archive
    assert "holds 9 confirmed lesions" in radiology
    assert "1 benign by follow-up, 2 benign by pathology, 4 malignant by pathology" in pathology
    assert re.search(r"^ +1 .*right upper lobe", petct, re.MULTILINE)
    assert re.search(r"\d+ × \d+ mm, [\d.]+ mL, solid.*right upper lobe, reader's mark", line)
    assert re.search(r"prior of 2024-11-04.*\s+grew", line)
    assert line.count("by pathology)") == 4 and "(benign, by follow-up)" in line


def assert_console_shows_answer(link):
    with launch_chromium() as browser, open_tab(browser, link.partition("#")[0]) as page:
        page.goto(link)
        expect(page.get_by_text("Why it matched")).to_be_visible()
        hits = page.get_by_role("list", name="Hits", exact=True)
        expect(hits.get_by_role("listitem")).to_have_count(5)
        expect(page.locator(".track")).to_contain_text("doubling time")
        counts = page.get_by_role("list", name="Labels among the hits")
        expect(counts).to_contain_text(re.compile(r"Unchanged for 26 months\s*By follow-up"))
        assert "token" not in page.url

"""Words in a serving node: every interface, a peer's permission, exclusion and `forget`."""

import pytest
from playwright.sync_api import expect

from dicomnode.settings import load_settings
from dicomnode.storage import report_words
from dicomnode.storage.migrations import open_store
from tests.labels.hl7_messages import build_pathology, connect_mllp, format_pid
from tests.maintenance.helpers import create_marked_scan, run_json_command
from tests.ports import find_free_port
from tests.web.browser import save_screenshot
from tests.web.console_page import open_console
from tests.web.servers import READER_TOKEN, WEB_SETTINGS, WebNode, require_json

HL7_PORT = find_free_port()
DIAGNOSES = {"first": "Adenocarcinoma, <b>lepidic</b>.", "second": "Hamartoma, chondroid."}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    settings = f'methods = ["hist"]\n[hl7]\nport = {HL7_PORT}'
    with WebNode(tmp_path_factory.mktemp("words"), web=WEB_SETTINGS, more=settings) as running:
        running.uids, running.patient_ids = {}, {}
        for name in ("query", *DIAGNOSES):
            study, images, marks = create_marked_scan(name, date="20240101")
            running.uids[name], running.patient_ids[name] = study.uid, study.patient_id
            running.send([*images, marks])
        with connect_mllp(HL7_PORT) as client:
            for name, diagnosis in DIAGNOSES.items():
                pid = format_pid(running.patient_ids[name])
                client.send_message(build_pathology(pid, "20240201", f"Lung, wedge: {diagnosis}"))
        running.wait_until_idle()
        yield running


def test_the_api_and_the_command_line_filter_and_find(node):
    query_uid, expected = node.uids["query"], [node.uids["second"]]
    with node.create_client(READER_TOKEN) as reader:
        parameters = {"to": query_uid, "words": "chondroid"}
        hits = require_json(reader.get("/api/similar", params=parameters))["hits"]
        cases = require_json(reader.get("/api/cases", params={"words": "chondroid"}))["cases"]
        assert reader.get("/api/cases", params={"words": "no tumour"}).status_code == 400
        assert not require_json(reader.get("/api/similar", params=parameters | {"words": "xy"}))[
            "hits"
        ]
    with node.create_client("invalid") as stranger:
        assert stranger.get("/api/cases", params={"words": "chondroid"}).status_code == 401
    command_hits = run_json_command(node.config, "similar", query_uid, "--words", "chondroid")[
        "hits"
    ]
    command_cases = run_json_command(node.config, "find", "chondroid", "hamartoma")["cases"]
    for rows in (hits, cases, command_hits, command_cases):
        assert [row["study"] for row in rows] == expected
    records = node.read_audit_log()
    assert [r["studies"] for r in records if r["action"] == "words"] == [expected] * 2
    assert "chondroid" not in f"{records} {node.log.read_text()}"


def test_the_console_finds_a_case_and_filters_hits(node, browser, tmp_path):
    with open_console(browser, node) as console:
        page = console.page
        page.goto("/#/")
        page.get_by_role("link", name="Cases", exact=True).click()
        page.get_by_label("Words in the reports").fill("lepidic lung")
        item = page.get_by_role("list", name="Cases").get_by_role("listitem")
        expect(item).to_contain_text("<b>lepidic</b>")
        save_screenshot(page, tmp_path / "cases.png")
        with console.expect_answer() as answer:
            item.get_by_role("link", name="Adenocarcinoma").click()
        assert (answer["query"]["study"], len(answer["hits"])) == (node.uids["first"], 2)
        console.get_button("Filters").click()
        page.get_by_label("Words in reports").fill("chondroid")
        with console.expect_answer() as answer:
            page.keyboard.press("Tab")
        assert [hit["study"] for hit in answer["hits"]] == [node.uids["second"]]


def test_an_excluded_case_is_not_found_and_forget_empties_the_index(node):
    run_json_command(node.config, "exclude", "add", "--patient", node.patient_ids["first"])
    assert run_json_command(node.config, "find", "lepidic")["cases"] == []
    run_json_command(node.config, "forget", "--study", node.uids["first"])
    run_json_command(node.config, "forget", "--patient", node.patient_ids["second"])
    tables = (
        report_words.WORD_BITMAPS,
        report_words.WORD_SORT_KEYS,
        report_words.WORD_LESIONS,
        report_words.WORD_STUDIES_BY_REPORT,
    )
    with open_store(load_settings(node.config).data) as store, store.read() as txn:
        assert not any(any(table.iterate_records(txn)) for table in tables)

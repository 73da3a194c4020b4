"""Reports in the console: reviewing a mention and its pathology, and reading them on a hit."""

import pytest
from playwright.sync_api import expect

from tests.labels.hl7_messages import build_pathology, build_radiology, connect_mllp, format_pid
from tests.maintenance.helpers import create_marked_scan
from tests.ports import find_free_port
from tests.system.test_reports import CANCER, SCAN_DATE
from tests.web.browser import save_screenshot
from tests.web.console_page import open_console
from tests.web.servers import READER_TOKEN, WEB_SETTINGS, WebNode, require_json

HL7_PORT = find_free_port()
SENTENCE = "Mrs Quimby has a 10 mm lung nodule <b>as on 12/03/2023</b> (image 4)"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    settings = f'methods = ["hist"]\n[hl7]\nport = {HL7_PORT}'
    with WebNode(tmp_path_factory.mktemp("reports"), web=WEB_SETTINGS, more=settings) as running:
        running.query_study, images, marks = create_marked_scan("query", slices=8, size=48)
        running.study, unmarked, _ = create_marked_scan("hit", slices=8, size=48, date=SCAN_DATE)
        running.send([*images, marks, *unmarked])
        pid = format_pid(running.study.patient_id, "Quimby^Zelda")
        with connect_mllp(HL7_PORT) as client:
            client.send_message(build_pathology(pid, "20290101", CANCER))
            client.send_message(build_radiology(pid, running.study.accession, SENTENCE))
        running.wait_until_idle()
        yield running


def test_only_an_administrator_reviews_and_bad_decisions_change_nothing(node, http):
    mention, _ = require_json(http.get("/api/review/reports"))["items"]
    path = f"/api/reports/{mention['report']}/links/{mention['key']}"
    with node.create_client(READER_TOKEN) as reader:
        responses = reader.get("/api/review/reports"), reader.get(path)
        responses += (reader.put(path, json={"action": "dismiss"}),)
    assert {response.status_code for response in responses} == {403}
    other = require_json(http.get(f"/api/studies/{node.query_study.uid}"))
    [stack] = require_json(http.get(f"/api/studies/{node.study.uid}"))["stacks"]
    mark = {"series": stack["series"], "image": stack["images"][0], "index": 0, "points": [[1, 1]]}
    for body in (
        {"action": "link"},
        {"action": "dismiss", "case": 1},
        {"action": "link", "case": other["lesions"][0]["id"]},
        {"action": "link", "mark": mark | {"index": 1}},
        {"action": "link", "mark": mark | {"points": [[-5, 1]]}},
    ):
        assert http.put(path, json=body).status_code == 400, body
    assert http.put(f"{path}x", json={"action": "dismiss"}).status_code == 404
    assert require_json(http.get("/api/review/reports"))["total"] == 2


def test_one_click_makes_the_lesion_whose_reports_a_hit_then_shows(node, http, browser, tmp_path):
    with open_console(browser, node) as console:
        page = console.page
        page.goto("/#/")
        page.get_by_role("link", name="Review", exact=True).click()
        current = page.get_by_role("region", name="Under review")
        expect(current.locator("blockquote")).to_have_text(SENTENCE)
        assert console.query.z_mm == 12  # image 4
        save_screenshot(page, tmp_path / "review.png")
        console.query.canvas.click()
        expect(current).to_contain_text("Adenocarcinoma (malignant)")
        node.wait_until_idle()
        page.reload()
        console.query.wait_until_rendered()
        current.get_by_role("button", name="Link to").click()
        expect(page.get_by_text("No report awaits review")).to_be_visible()

        console.open_study(node.query_study.uid)
        console.get_button("Filters").click()
        with console.expect_answer() as answer:
            page.get_by_label("Known outcome only").check()
        assert [(h["source"], h["outcome"]["basis"]) for h in answer["hits"]] == [
            ("report", "pathology")
        ]
        console.hits.first.locator(".opener").click()
        reports = page.get_by_role("region", name="Reports", exact=True)
        expect(reports).to_contain_text("Mrs […] has a 10 mm lung nodule <b>as on […]</b>")
        console.hits.first.get_by_role("button", name="Reveal").click()
        expect(reports).to_contain_text(SENTENCE)
        save_screenshot(page, tmp_path / "hit.png")
        reports.get_by_role("listitem").filter(has_text="Pathology").get_by_role("button").click()
        expect(console.hits).to_have_count(0)
    [item] = require_json(http.get("/api/review/reports"))["items"]
    assert (item["kind"], item["reviewer"]) == ("pathology", "administrator")
    actions = {record["action"] for record in node.read_audit_log() if record.get("reports")}
    assert actions == {"report", "read report", "link", "unlink", "reveal"}
    assert "Quimby" not in f"{node.read_audit_log()} {node.log.read_text()}"

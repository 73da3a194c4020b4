"""Detections in the console and the other interfaces, against a node in its own process."""

import json

import pytest
from playwright.sync_api import expect

from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval import Box, Volume
from tests.annotations import drawing
from tests.annotations.drawing import BALL, OTHER_BALL
from tests.detections import create_detection, store_detections
from tests.running_node import get_private_value
from tests.web.console_page import open_console
from tests.web.servers import READER_TOKEN, WEB_SETTINGS, WebNode, require_json

DETECTED, MARKED = map(SyntheticStudy.from_name, ("detected", "marked"))
HIT_SOURCE, HIT_CONFIRMED = 0x24, 0x25


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """One study has two detections. The other has a mark on a ball, and one in air."""
    volume = drawing.get_volume()
    detected = build_ct_series(volume, DETECTED)
    voxels = volume.voxels.copy()
    voxels[:, :22, 38:] = -1000
    marked = build_ct_series(Volume(voxels, volume.affine), MARKED)
    report = build_report(marked, BALL, Box((48, 6, 17), (56, 14, 23)), as_line=True)
    more = 'methods = ["nodule"]\n[peers.STORESCU]\n[peers.FINDSCU]\n[peers.PACS]\nport = 1'
    with WebNode(tmp_path_factory.mktemp("review"), web=WEB_SETTINGS, more=more) as running:
        running.send([*detected, *marked, report])
        running.wait_until_idle()
        detections = create_detection(detected, OTHER_BALL), create_detection(detected, BALL, 0.6)
        with running.open_store() as store:
            store_detections(store, DETECTED.uid, detections)
        running.wait_until_idle()
        yield running


def list_confirmations(node, http):
    node.wait_until_idle()
    study = require_json(http.get(f"/api/studies/{DETECTED.uid}"))
    return len(study["lesions"]), len(study["detections"])


def test_every_interface_gives_detections_only_on_request(node, http):
    assert require_json(http.get("/api/similar", params={"to": MARKED.uid}))["hits"] == []
    parameters = {"to": MARKED.uid, "unconfirmed": True}
    answer = require_json(http.get("/api/similar", params=parameters))
    assert [(hit["source"], hit["confirmed"]) for hit in answer["hits"]] == [("detector", False)]
    require_json(http.get(f"/api/answers/{answer['answer_kos']}/hits/1/why"))
    assert node.find_similar(MARKED.uid)[0] == []
    [response], _ = node.find_similar(MARKED.uid, unconfirmed="YES")
    values = [get_private_value(response, element) for element in (HIT_SOURCE, HIT_CONFIRMED)]
    assert values == ["DETECTOR", "NO"]
    output = node.run_command("similar", MARKED.uid, "--unconfirmed", "--json").stdout
    assert [hit["study"] for hit in json.loads(output)["hits"]] == [DETECTED.uid]


def test_an_answer_about_a_detection_is_not_sent(node, http):
    uid = require_json(http.get("/api/detections"))["detections"][0]["uid"]
    answer = require_json(http.get("/api/similar", params={"to": uid}))
    refusal = http.post(f"/api/answers/{answer['answer_kos']}/send", json={"peer": "PACS"})
    assert refusal.status_code == 400 and "unconfirmed" in refusal.text
    with node.create_client(READER_TOKEN) as reader:
        review = reader.put(f"/api/detections/{uid}/review", json={"decision": "reject"})
    assert review.status_code == 403


def test_the_reading_screen_shows_detections_on_request(browser, node):
    with open_console(browser, node, READER_TOKEN) as console:
        console.page.goto(f"/#/study/{DETECTED.uid}")
        console.query.wait_until_rendered()
        detections = console.page.get_by_role("button", name="Unconfirmed detection")
        expect(detections).to_have_count(0)
        console.press_keys("d")
        expect(detections).to_have_count(2)
        with console.expect_answer() as answer:
            detections.first.click()
        assert not answer["query"]["confirmed"]


def test_one_key_reviews_each_detection_and_another_undoes_that(browser, node, http):
    with open_console(browser, node) as console:
        page = console.page

        def wait_for_detection(score):
            expect(page.locator(".detections dl")).to_contain_text(f"Detector score{score}")
            page.wait_for_function("() => [...document.images].every((image) => image.complete)")

        def press_key(key):
            with page.expect_response(lambda response: "/review" in response.url):
                console.press_keys(key)

        page.goto("/#/detections")
        wait_for_detection("0.90")
        press_key("n")
        wait_for_detection("0.60")
        assert list_confirmations(node, http) == (0, 1)
        press_key("u")
        wait_for_detection("0.90")
        press_key("y")
        wait_for_detection("0.60")
        press_key("n")
        expect(page.get_by_text("No detection is left to review")).to_be_visible()
    assert list_confirmations(node, http) == (1, 0)
    decisions = [row["decision"] for row in node.read_audit_log() if row["action"] == "review"]
    assert decisions == ["reject", "undo", "confirm", "reject"]

    reviews = json.loads(node.run_command("lesion", "reviews", DETECTED.uid, "--json").stdout)
    [rejection] = (review for review in reviews["reviews"] if review["decision"] == "reject")
    node.run_command("lesion", "undo", DETECTED.uid, rejection["id"])
    assert list_confirmations(node, http) == (1, 1)


def test_an_administrator_overrules_a_dismissed_mark(browser, node, http):
    with open_console(browser, node) as console:
        console.open_study(MARKED.uid)
        note = console.page.get_by_text("A mark is not searched, as it lies in air.")
        expect(note).to_be_visible()
        console.get_button("It is a lesion").click()
        expect(note).to_have_count(0)
    assert len(require_json(http.get(f"/api/studies/{MARKED.uid}"))["lesions"]) == 2
    refusal = node.run_command("lesion", "overrule", MARKED.uid, check=False)
    assert "names no mark" in refusal.stderr

"""Tracks in the API, the console and the command line."""

import json
import re
from io import BytesIO
from math import log2

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.ports import find_free_port
from tests.tracks.scans import create_scan
from tests.web.browser import save_screenshot
from tests.web.console_page import ViewportPane, open_console
from tests.web.servers import READER_TOKEN, WEB_SETTINGS, WebNode, require_json

AUTOMATIC = "automatic match, not reviewed"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """One patient's nodule appears and grows. Another's is stable, and marked in its first scan."""
    peer = f'[peers.STORESCU]\nhost = "127.0.0.1"\nport = {find_free_port()}'
    settings = f'methods = ["nodule"]\n{peer}\n[fetch]\npriors = 0'
    with WebNode(tmp_path_factory.mktemp("tracks"), web=WEB_SETTINGS, more=settings) as running:
        diameters_mm = {"20220101": 0, "20230101": 11, "20230521": 14}
        running.growing = [create_scan("Grows", day, mm) for day, mm in diameters_mm.items()]
        running.stable = [create_scan("Stable", day, 13) for day in ("20200110", "20220320")]
        images = [image for scan in running.growing + running.stable for image in scan.images]
        running.send([*images, running.growing[-1].draw_lines(), running.stable[0].draw_lines()])
        running.wait_until_idle()
        yield running


def search_similar(http, scan, **parameters):
    return require_json(http.get("/api/similar", params={"to": scan.study.uid, **parameters}))


def get_track(http, scan, **parameters):
    [lesion] = require_json(http.get(f"/api/studies/{scan.study.uid}"))["lesions"]
    return require_json(http.get(f"/api/cases/{lesion['id']}/track", params=parameters))


def list_audited(node, action):
    return [record for record in node.read_audit_log() if record["action"] == action]


def test_answer_has_the_prior_and_later_scans_without_their_dates(node, http, tmp_path):
    answer = search_similar(http, node.growing[-1], identify=False)
    prior, [hit], path = answer["prior"], answer["hits"], f"/api/answers/{answer['answer_kos']}"
    assert (prior["date"], prior["interval_days"], prior["automatic"]) == ("2023-01-01", 140, True)
    earlier_mm3, later_mm3 = (c["measurements"]["volume_mm3"] for c in (prior, answer["query"]))
    assert prior["change"]["doubling_days"] == pytest.approx(140 / log2(later_mm3 / earlier_mm3))
    assert require_json(http.get(f"{path}/outline"))["sentence"].endswith(prior["text"])
    assert [scan["interval_days"] for scan in hit["later_scans"]] == [800]
    assert not re.search("2020-?01-?10|2022-?03-?20|Stable", json.dumps(hit))
    for name in ("summary.png", "cards.png", "hits/1/scans/1/picture"):
        Image.open(BytesIO(http.get(f"{path}/{name}").content)).save(tmp_path / f"{name[:4]}.png")
    assert http.get(f"{path}/hits/1/scans/2/picture").status_code == 404
    assert "2020-01-10" not in json.dumps(get_track(http, node.stable[0], identify=False))
    assert prior["text"] in node.run_command("similar", node.growing[-1].study.uid).stdout


def test_prior_is_sent_without_hits(node, http):
    answer = search_similar(http, node.growing[-1], label="none has this")
    assert (answer["hits"], answer["prior"]["date"]) == ([], "2023-01-01")
    response = http.post(f"/api/answers/{answer['answer_kos']}/send", json={"peer": "STORESCU"})
    assert response.status_code == 202


def test_refused_corrections_change_nothing(node, http):
    track, other_id = get_track(http, node.growing[-1]), get_track(http, node.stable[0])["id"]
    path = f"/api/cases/{track['id']}"
    with node.create_client(READER_TOKEN) as reader:
        assert require_json(reader.get(f"{path}/track")) == track
        assert reader.post(f"{path}/split").status_code == 403
        assert reader.post(f"{path}/join", json={"case": other_id}).status_code == 403
    for case_id, status in ((other_id, 400), (track["id"], 400), (10**9, 404)):
        assert http.post(f"{path}/join", json={"case": case_id}).status_code == status
    assert get_track(http, node.growing[-1]) == track
    assert list_audited(node, "split") == list_audited(node, "join") == []


def test_console_plots_the_track_and_scrolls_its_scans_together(node, browser, tmp_path):
    with open_console(browser, node, READER_TOKEN) as console:
        page, other = console.page, ViewportPane(console.page, "Other scan")
        console.open_study(node.growing[-1].study.uid)
        track = page.get_by_role("region", name="Track")
        expect(track.get_by_role("img", name="Growth curve").locator("circle")).to_have_count(2)
        expect(console.get_button("Split")).to_have_count(0)
        track.get_by_role("button", name="2023-01-01").click()
        expect(other.element).to_contain_text(AUTOMATIC, ignore_case=True)
        assert other.pixel_counts["outline"] > 0
        assert other.z_mm == pytest.approx(node.growing[1].boxes[0].centre[2], abs=2.5)
        save_screenshot(page, tmp_path / "prior.png")
        start_mm = console.query.z_mm, other.z_mm
        console.press_keys("ArrowDown", "ArrowDown")
        assert console.query.z_mm - start_mm[0] == pytest.approx(-5, abs=0.2)
        assert other.z_mm - start_mm[1] == pytest.approx(-5, abs=0.2)
        page.reload()
        expect(other.element).to_contain_text("2023-01-01")
        track.get_by_role("button", name="2022-01-01 Not there").click()
        expect(other.element).to_contain_text("Not there")
        assert other.pixel_counts["outline"] == 0
        console.press_keys("j")
        expect(console.hit.element).to_contain_text("Other patient")
        strip = page.get_by_role("group", name="Later scans")
        expect(strip).to_contain_text("+26 mo")
        expect(strip).not_to_contain_text("2022")
        console.press_keys("r")
        expect(strip).to_contain_text("2022-03-20")
        strip.scroll_into_view_if_needed()
        save_screenshot(page, tmp_path / "hit.png")
        track.get_by_role("button", name="2023-01-01").click()
        expect(other.canvas).to_be_visible()
        expect(console.explanation).to_be_hidden()
        console.press_keys("Escape")
        expect(other.canvas).to_be_hidden()


def test_administrator_splits_and_joins_in_the_console(node, http, browser, tmp_path):
    with open_console(browser, node) as console:
        page = console.page
        console.open_study(node.growing[-1].study.uid)
        row = page.get_by_role("list", name="Studies").locator("li", has_text="2023-01-01")
        expect(row).to_contain_text(AUTOMATIC, ignore_case=True)
        save_screenshot(page, tmp_path / "administrator.png")
        for verb, has_prior in (("Split", False), ("Join", True)):
            row.get_by_role("button", name=verb).click()
            with console.expect_answer() as answer:
                page.get_by_role("dialog").get_by_role("button", name=verb).click()
            assert bool(answer["prior"]) == has_prior
            assert len(list_audited(node, verb.lower())) == 1
        expect(row.get_by_role("button", name="Split")).to_be_visible()
        expect(row).not_to_contain_text(AUTOMATIC, ignore_case=True)


def test_command_line_splits_and_joins(node, http):
    first, second = (point["uid"] for point in get_track(http, node.stable[0])["points"])
    shown = node.run_command("tracks", "show", first).stdout
    assert re.search(f"2022-03-20 .* no measurable change; {AUTOMATIC}", shown)
    track = json.loads(node.run_command("tracks", "split", second, "--json").stdout)
    assert [point["uid"] for point in track["points"]] == [second]
    refused = node.run_command("tracks", "split", second, check=False)
    assert refused.returncode == 1 and "only one in its track" in refused.stderr
    track = json.loads(node.run_command("tracks", "join", first, second, "--json").stdout)
    assert [point["automatic"] for point in track["points"]] == [False, False]


def test_drawn_line_gets_its_prior_after_the_hits_and_is_sent_with_it(
    node, http, browser, tmp_path
):
    earlier, scan = create_scan("Drawn", "20230101", 11), create_scan("Drawn", "20230521", 14)
    node.send([*earlier.images, *scan.images])
    node.wait_until_idle()
    [stack] = require_json(http.get(f"/api/studies/{scan.study.uid}"))["stacks"]
    with open_console(browser, node) as console:
        page, box = console.page, scan.boxes[0]
        page.goto(f"/#/study/{scan.study.uid}")
        console.query.slider.fill(str(sum(z > box.centre[2] for *_, z in stack["positions"])))
        console.query.wait_until_rendered()
        with page.expect_response(re.compile("prior=true")) as response:
            with console.expect_answer() as first:
                console.query.drag(*console.list_mark_gestures(stack, box)["line"][1:])
            assert (first["prior"], first["can_search_prior"]) == (None, True)
        second, track = response.value.json(), page.get_by_role("region", name="Track")
        assert (second["prior"]["date"], second["can_search_prior"]) == ("2023-01-01", False)
        for text in (second["prior"]["change_text"], second["prior"]["measure"], AUTOMATIC):
            expect(track).to_contain_text(text, ignore_case=True)
        expect(track.locator("img").first).to_have_js_property("naturalWidth", 128)
        save_screenshot(page, tmp_path / "drawn-prior.png")
        console.get_button("Send to PACS").click()
        expect(page.get_by_role("dialog")).to_contain_text("the prior of 2023-01-01")
        with page.expect_response(f"**/answers/{second['answer_kos']}/send") as sent:
            page.get_by_role("dialog").get_by_role("button", name="Send").click()
        assert sent.value.status == 202
    assert http.get(f"/api/answers/{first['answer_kos']}/prior/0/picture").status_code == 404

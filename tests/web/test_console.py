"""The console in headless Chromium, against a node and a PACS in their own processes."""

import re
from base64 import b64encode

import numpy as np
import pytest
from playwright.sync_api import expect
from pydicom import dcmread

from dicomnode.dicom.building import encode_file
from dicomnode.models import DISCLAIMER, Label
from dicomnode.rendering import wording
from dicomnode.research.stored_cases import load_stored_cases
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box, Volume
from retrieval.progress import ignore_progress
from tests import prerequisites
from tests.ports import find_free_port
from tests.routing.helpers import run_dcmtk_server
from tests.web.browser import open_tab
from tests.web.console_page import NLST_NODULE, ConsolePage, open_console
from tests.web.servers import READER_TOKEN, WEB_SETTINGS, WebNode, require_json

PACS_PORT = find_free_port()
MARKUP = "<script>alert(1)</script><img src=x>"


@pytest.fixture(scope="module")
def node(tmp_path_factory, lesions, petcts):
    """A node of its own, since these tests add studies to it."""
    extra_settings = (
        f'methods = ["nodule", "comb", "hsm"]\n[peers.STORESCU]\n[peers.PACS]\nport = {PACS_PORT}'
    )
    with WebNode(
        tmp_path_factory.mktemp("console"), web=WEB_SETTINGS, more=extra_settings
    ) as running:
        running.send([dataset for case in lesions + petcts for dataset in case.datasets])
        running.wait_until_idle()
        yield running


@pytest.fixture(scope="module")
def shared_console(browser, node):
    with open_console(browser, node) as console:
        yield console


@pytest.fixture
def console(shared_console):
    shared_console.page.unroute_all()  # left by a test that failed
    shared_console.page.goto("/#/blank")
    yield shared_console
    errors, shared_console.page.errors[:] = shared_console.page.errors[:], []
    assert not errors


def get_first_stack(http, study_uid):
    return require_json(http.get(f"/api/studies/{study_uid}"))["stacks"][0]


def get_query_box(answer):
    return Box(answer["query"]["box"][:3], answer["query"]["box"][3:])


def test_a_token_signs_in_and_keeps_the_deep_link(browser, node, lesions):
    with open_tab(browser, node.url) as page:
        console = ConsolePage(page)
        page.goto(f"/#/study/{lesions[0].study.uid}")
        expect(page.get_by_role("contentinfo")).to_have_text(DISCLAIMER)
        page.get_by_label("Token").fill("a guess")
        console.press_keys("Enter")
        expect(page.get_by_role("alert")).to_contain_text("token is wrong")
        with console.expect_answer():
            page.get_by_label("Token").fill(READER_TOKEN)
            console.press_keys("Enter")
        for admin_control in ("Administration", "Edit label", "Add files"):
            expect(page.get_by_text(admin_control)).to_have_count(0)
        page.context.clear_cookies()  # as when the session ends
        console.press_keys("j")
        expect(page.get_by_role("alert")).to_contain_text("session has ended")
        assert "SYN" not in page.content()
        console.expect_failed_request(401)


def test_the_printed_link_signs_in_and_is_removed_from_the_url(browser, node):
    with open_tab(browser, node.url) as page:
        page.goto(node.run_command("console").stdout.strip())
        expect(page.get_by_role("table", name="Studies")).to_be_visible()
        assert "token" not in page.url
        ConsolePage(page).get_button("Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        ConsolePage(page).expect_failed_request(401)


def test_a_real_nodule_is_marked_and_compared(console, node, http):
    page, directory = console.page, prerequisites.require_data("ct/nlst-sybil/ct")
    with page.expect_file_chooser() as chooser:
        console.get_button("Add folder").click()
    chooser.value.set_files(directory)
    expect(page.get_by_text("Added 143 files to 1 study")).to_be_visible()
    node.wait_until_idle()
    page.get_by_role("link", name="Open", exact=True).click()
    expect(console.get_button("Dismiss")).to_have_count(0)
    expect(page.get_by_role("heading", name="Mark a lesion")).to_be_visible()

    stack = get_first_stack(http, dcmread(directory / "0041.dcm").StudyInstanceUID)
    above = sum(z > NLST_NODULE.centre[2] for *_, z in stack["positions"])
    console.query.slider.fill(str(above))
    assert console.query.z_mm == pytest.approx(NLST_NODULE.centre[2], abs=2)
    assert console.query.element.locator(".side").all_inner_texts() == ["R", "L", "A", "P"]
    for tool, start, end in console.list_mark_gestures(stack, NLST_NODULE).values():
        console.get_button(tool).click()
        with console.expect_answer() as answer:
            console.query.drag(start, end)
        assert get_query_box(answer).iou(NLST_NODULE) > 0.4 and len(answer["hits"]) >= 5

    first = answer["hits"][0]
    for text in (first["measure"], first["label"]["text"], first["closeness_text"]):
        expect(console.hits.first).to_contain_text(text, ignore_case=True)
    expect(console.hits.first.locator("img")).to_have_js_property("naturalWidth", 112)
    console.hits.first.click()
    expect(console.explanation).to_contain_text("Spiculation")
    expect(console.hit.element).to_contain_text(first["case_code"])
    assert console.query.pixel_counts["outline"] and console.hit.pixel_counts["outline"]
    assert console.hit.z_mm == pytest.approx(first["centre"][2], abs=1.3)

    before = console.query.z_mm, console.hit.z_mm
    console.query.canvas.hover()
    page.mouse.wheel(0, 240)
    expect(console.query.element).not_to_contain_text(f"z {before[0]:.1f}")
    moved = np.subtract((console.query.z_mm, console.hit.z_mm), before)
    assert moved == pytest.approx([-4, -5], abs=0.11)  # two slices of 2 mm, and of 2.5 mm


def test_display_orientation_does_not_depend_on_stored_orientation(console, node, http, lesions):
    case = lesions[0]
    voxels = np.repeat(case.ct.voxels, 2, axis=1)  # into pixels half as tall as they are wide
    affine = case.ct.affine @ np.diag([1, 0.5, 1, 1])
    rotation = np.diag([1.0, -1, -1, 1])
    rotation[1:3, 3] = np.subtract(voxels.shape[1:], 1)
    prone = SyntheticStudy.from_name("prone")
    node.send(build_ct_series(Volume(voxels[:, ::-1, ::-1], affine @ rotation), prone))
    node.wait_until_idle()
    console.page.goto(f"/#/study/{prone.uid}")
    console.query.wait_until_rendered()
    stack, corners = (
        get_first_stack(http, prone.uid),
        np.add(case.box.centre[:2], [[-9, -4], [5, 8]]),
    )
    console.get_button("Box").click()
    with console.expect_answer() as answer:
        console.query.drag(*(console.query.convert_to_screen(stack, *corner) for corner in corners))
    points = np.array(console.url_parameters["points"].split(","), float).reshape(4, 3)
    assert points[::2, :2] == pytest.approx(corners, abs=0.3)
    assert answer["query"]["centre"][:2] == pytest.approx(corners.mean(axis=0), abs=2)
    assert console.query.element.locator(".side").all_inner_texts() == ["R", "L", "A", "P"]


def test_measurements_are_copied_compared_and_hits_filtered_by_site(console, lesions):
    page, answer = console.page, console.open_study(lesions[0].study.uid)
    query, first = answer["query"], answer["hits"][0]
    expect(page.get_by_role("region", name="Measurements")).to_contain_text(query["measure"])
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    console.get_button("Copy").click()
    expect(page.locator(".notice").last).to_contain_text("Copied")
    sentence = page.evaluate("navigator.clipboard.readText()")
    assert f"{query['measure']}, volume {query['facts']['Volume']}" in sentence
    console.get_button("Dismiss").last.click()

    expect(console.hits.first).to_contain_text(first["site_text"], ignore_case=True)
    console.hits.first.click()
    rows = console.explanation.get_by_role("row")
    expect(rows).to_contain_text(["Density", query["measure"], first["measure"]])

    console.get_button("Filters").click()
    for site, expected_count in (("liver", 0), ("lung", len(answer["hits"]))):
        with console.expect_answer() as filtered:
            page.get_by_role("combobox", name="Site").select_option(site)
        assert len(filtered["hits"]) == expected_count


def test_a_pet_ct_is_fused_and_shows_its_partition(console, petcts):
    answer = console.open_study(petcts[0].study.uid)
    expect(console.hits.first).to_contain_text(answer["hits"][0]["measure"])
    assert console.query.pixel_counts["hot"] > 100
    console.press_keys("f")
    assert console.query.pixel_counts["hot"] == 0
    console.press_keys("f", "j")
    expect(console.explanation).to_contain_text("16 blocks")
    assert (
        console.query.pixel_counts["partition"] > 500
        and console.hit.pixel_counts["partition"] > 500
    )
    with console.expect_answer() as answer:
        console.press_keys("t")
    assert answer["query"]["kind"] == "slice"


def test_everything_can_be_done_by_keyboard(console, lesions):
    page, case = console.page, lesions[1]
    console.press_keys("/")
    page.keyboard.type(case.study.accession)
    with console.expect_answer() as answer:
        console.press_keys("Enter")
    z_mm, lung = console.query.z_mm, console.query.pixel_counts["grey"]
    console.press_keys("ArrowUp", "1")
    assert console.query.z_mm == pytest.approx(z_mm + 2.5, abs=0.11)
    assert console.query.pixel_counts["grey"] < lung - 20
    console.press_keys("c", "o")
    assert console.query.z_mm == z_mm and not console.query.pixel_counts["outline"]
    with console.expect_answer() as answer:
        console.press_keys("Shift+ArrowLeft", "Shift+ArrowRight", "Enter")
    assert "box" in console.url_parameters and get_query_box(answer).iou(case.box) > 0.4
    console.press_keys("j", "j", "j", "k")
    expect(console.hit.element).to_contain_text(answer["hits"][1]["case_code"])
    console.press_keys("?")
    expect(page.get_by_role("dialog")).to_contain_text("Window presets")
    console.press_keys("Escape")
    expect(console.hit.canvas).to_be_visible()
    console.press_keys("Escape")
    expect(console.hit.canvas).to_be_hidden()
    console.press_keys("i")
    unnamed_controls = re.findall(
        r"- (?:button|link|\w+box|slider|spinbutton)(?! \").*", page.locator("body").aria_snapshot()
    )
    assert not unnamed_controls


def test_dragging_changes_the_window_and_the_pointer_reads_hu(console, http, lesions):
    case = lesions[0]
    console.open_study(case.study.uid)
    stack, index = get_first_stack(http, case.study.uid), len(case.ct.voxels) // 2
    point = console.query.convert_to_screen(stack, *case.ct.to_mm((index, 20, 41))[:2])
    console.page.mouse.move(*point)
    expect(console.query.element).to_contain_text(f"{case.ct.voxels[index, 20, 41]} HU")
    before = console.query.pixel_counts["grey"]
    console.query.drag(point, np.add(point, (0, 100)).tolist(), button="right")
    expect(console.query.element).to_contain_text("W 1500  L -300")
    assert console.query.pixel_counts["grey"] < before - 10


def test_filters_and_method_follow_the_history(console, lesions):
    page = console.page
    unfiltered_hits = console.open_study(lesions[0].study.uid)["hits"]
    counts = page.get_by_role("list", name="Labels among the hits").locator("b").all_inner_texts()
    assert sum(map(int, counts)) == len(unfiltered_hits)
    with console.expect_answer(), page.expect_request(re.compile(r"similar\?.*label=Spic[^*]*$")):
        page.get_by_title("Show only this label").filter(has_text="Spiculated").first.click()
    with console.expect_answer():
        page.go_back()
    with console.expect_answer() as answer:
        page.get_by_label("Method").select_option("comb")
    assert answer["method"] == "comb"
    console.get_button("Filters").click()
    with console.expect_answer() as answer:
        page.get_by_label("Label contains").fill("spic")
        console.press_keys("Enter")
    assert [hit["study"] for hit in answer["hits"]] == [lesions[2].study.uid]
    console.hits.first.click()
    expect(console.explanation).to_contain_text("Size")
    with console.expect_answer():
        page.reload()
    expect(console.hit.element).to_contain_text(answer["hits"][0]["case_code"])
    page.go_back()
    expect(console.hit.canvas).to_be_hidden()
    with console.expect_answer() as answer:
        page.go_back()
    assert len(answer["hits"]) == len(unfiltered_hits)

    console.get_button("Filters").click()
    expect(page.get_by_label("Label contains")).to_have_value("")
    with console.expect_answer():
        page.get_by_label("Sex").select_option("F")
    for name, value in (
        ("Age in years, from", "150"),
        ("Study date, to", "2030-01-01"),
        ("Size in mm, to", "40"),
    ):
        with console.expect_answer():
            page.get_by_label(name).fill(value)
            page.get_by_label(name).blur()
    assert console.url_parameters.keys() == {"method", "sex", "age_min", "date_to", "size_max"}
    expect(page.get_by_text("None passes the filters")).to_be_visible()


def test_a_case_code_or_a_date_finds_its_study(console, http, lesions):
    study = require_json(http.get(f"/api/studies/{lesions[3].study.uid}"))
    day = re.sub(r"(....)(..)(..)", r"\1-\2-\3", study["attributes"]["StudyDate"])
    console.press_keys("/")
    for text in (study["case_code"].lower(), day):
        console.page.get_by_label("Find a study").fill("nobody")
        expect(console.page.get_by_text("No study matches")).to_be_visible()
        console.page.get_by_label("Find a study").fill(text)
        expect(console.page.locator("tbody tr")).to_contain_text([study["case_code"]])
        expect(console.page.locator("tbody tr")).to_have_count(1)


def test_a_label_shows_its_provenance(console, lesions):
    page = console.page
    console.open_study(lesions[0].study.uid)
    console.press_keys("j")
    expect(console.explanation).to_contain_text("%")
    for scope, text, label in [
        ("lesion", MARKUP, Label(MARKUP, "diagnosis", "lesion")),
        ("lesion", "", Label("", "finding", "lesion")),
        ("study", "Sarcoid", Label("Sarcoid", "diagnosis", "study")),
        ("study", "", Label("", "finding", "lesion")),
    ]:
        console.press_keys("e")
        page.get_by_role("dialog").get_by_role("combobox").select_option(scope)
        page.get_by_label("Confirmed diagnosis").fill(text)
        with console.expect_answer(), page.expect_response(re.compile("/why")):
            console.press_keys("Enter")
        expect(console.hits.first).to_contain_text(
            label.text + wording.capitalize_first(wording.format_provenance(label))
        )


def test_training_uses_feedback_on_a_drawn_mark(console, node, lesions):
    unmarked = SyntheticStudy.from_name("unmarked")
    node.send(build_ct_series(lesions[2].ct, unmarked))
    node.wait_until_idle()
    console.page.goto(f"/#/study/{unmarked.uid}")
    console.query.wait_until_rendered()
    with console.expect_answer() as answer:
        console.query.canvas.click()
    for rank, name in ((0, "Alike"), (1, "Not alike"), (2, "Alike")):
        rating_button = console.hits.nth(rank).get_by_role("button", name=name, exact=True)
        rating_button.click()
        expect(rating_button).to_have_attribute("aria-pressed", "true")
    rating_button.click()  # takes it back
    expect(rating_button).to_have_attribute("aria-pressed", "false")

    with node.open_store() as store:
        training_set = load_stored_cases(store, "lesion", ignore_progress)
    names = [case.name.removeprefix("study ") for case in training_set.cases]
    pairs = {
        frozenset(names[i] for i in pair): score for pair, score in training_set.truth.pairs.items()
    }
    first, second = (frozenset((unmarked.uid, hit["study"])) for hit in answer["hits"][:2])
    assert {p: score for p, score in pairs.items() if unmarked.uid in p} == {first: 100, second: 0}


def test_dropped_files_are_added_and_markup_in_them_stays_text(console, node, lesions):
    page, case = console.page, lesions[3]
    study = SyntheticStudy.from_name("markup", patient_name=MARKUP, description=MARKUP)
    images = build_ct_series(case.ct, study)
    marks = build_report(images, case.box, finding=MARKUP, site="Lung")
    contents = [*map(encode_file, [*images, marks]), b"no DICOM", encode_file(images[0])[:200]]
    dropped = page.evaluate_handle(
        """contents => {
          const dropped = new DataTransfer();
          const file = (each) => new File([Uint8Array.fromBase64(each)], "IM");
          for (const each of contents) dropped.items.add(file(each));
          return dropped;
        }""",
        [b64encode(item).decode() for item in contents],
    )
    page.locator("main").dispatch_event("drop", {"dataTransfer": dropped})
    for text in (
        f"Added {len(images) + 1} files to 1 study",
        "Passed over 1 file",
        "Refused 1 file",
    ):
        expect(page.get_by_text(text)).to_be_visible()
    node.wait_until_idle()
    console.open_study(study.uid)
    expect(console.query.element).to_contain_text(MARKUP)
    hits = console.open_study(case.study.uid)["hits"]
    console.hits.nth([hit["study"] for hit in hits].index(study.uid)).click()
    console.hit.element.get_by_role("button", name="Reveal").click()
    expect(console.hits.filter(has_text=MARKUP)).to_have_count(1)
    expect(console.hit.element).to_contain_text(MARKUP)
    console.press_keys("/")
    page.get_by_label("Find a study").fill("<script>")
    spelling = MARKUP.partition("=")[0]  # in a name, "=" starts the next
    expect(page.get_by_role("link", name=spelling)).to_be_visible()
    expect(page.locator("main script, main img[src=x]")).to_have_count(0)
    console.get_button("Dismiss").click()


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_url_delimiters_in_a_uid_are_escaped(console, node, lesions):
    images = build_ct_series(
        lesions[3].ct, SyntheticStudy.from_name("odd UIDs", patient_name="Odd^UIDs")
    )
    for image in images:
        image.StudyInstanceUID, image.SeriesInstanceUID = "1.2?a#b%20", "1.3?c#d"
    node.send(images)
    node.wait_until_idle()
    console.page.goto("/#/")
    console.page.get_by_label("Find a study").fill("Odd")
    with console.page.expect_response(re.compile("/slices/")) as response:
        console.page.get_by_role("link", name="Odd, UIDs").click()
    assert response.value.ok
    assert console.query.pixel_counts["grey"] > 3  # lung in a soft-tissue window is nearly black


def test_errors_are_shown_inline(console, lesions):
    page = console.page
    page.goto("/#/study/1.2.3")
    expect(page.get_by_text("no such study is stored")).to_be_visible()
    console.expect_failed_request(404)
    page.route(
        re.compile("/slices/"), lambda r: r.fulfill(status=500, json={"detail": "disk error"})
    )
    page.goto(f"/#/study/{lesions[0].study.uid}?method=hsm")
    expect(page.get_by_text("That method compares PET-CTs")).to_be_visible()
    expect(console.query.element).to_contain_text("Disk error.")
    page.unroute_all(behavior="wait")
    console.get_button("Try again").click()
    assert console.query.pixel_counts["grey"] > 10
    console.expect_failed_request(400)
    console.expect_failed_request(500)


def test_an_answer_waits_for_the_pacs_and_is_retried(console, lesions, tmp_path):
    page = console.page
    answer = console.open_study(lesions[0].study.uid)
    for _ in range(2):  # the second time adds nothing, since the first is still waiting
        console.get_button("Send to PACS").click()
        expect(page.get_by_label("Destination")).to_have_text("PACS")
        console.get_button("Send").click()
        expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_role("link", name="Administration").click()
    outbox, peers = (page.get_by_role("table", name=name) for name in ("Outbox", "Peers"))
    expect(outbox).to_contain_text("Stuck")
    expect(outbox.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("table", name="Problems")).to_contain_text("waiting for PACS")
    expect(page.get_by_text("Disk free")).to_be_visible()
    with run_dcmtk_server("storescp", "-od", tmp_path, port=PACS_PORT):
        console.get_button("Check peers").click()
        expect(peers).to_contain_text("Echo: it answers")
        console.get_button("Retry now").click()
        expect(outbox).to_contain_text("Sent")
    received = {dcmread(path).SOPInstanceUID for path in tmp_path.iterdir()}
    cards = (hit["card"] for hit in answer["hits"])
    assert received == {answer["answer_kos"], answer["summary"], *cards}

"""A stock OHIF with config/ohif.js, in Chromium. Screenshots go to `tmp_path`."""

import re
from copy import deepcopy
from datetime import date

import numpy as np
import pytest
from playwright.sync_api import expect
from pydicom import dcmread

from dicomnode.synthetic.archive import generate_lesion_case
from dicomnode.synthetic.datasets import build_ct_series
from dicomnode.web.app import CONSOLE_DIRECTORY
from retrieval.geometry import Volume
from tests import prerequisites
from tests.tracks.scans import create_scan
from tests.web.browser import open_tab, replace_timer_delay, save_screenshot
from tests.web.ohif_page import OhifPage
from tests.web.oidc_provider import READER, SAME_NAME_READER, OidcProvider, submit_account
from tests.web.servers import READER_TOKEN, TOKEN, WEB_SETTINGS, WebNode, require_json

MARKUP = '<img src=x onerror="document.title=1">'
SESSION_POLL_MS = 15_000  # as in session-monitor.js
STOW_URL = "**/dicom-web/studies"
NO_RESPONSE = re.compile(r"The node at 127\.0\.0\.1:\d+ does not respond")
IS_PREFETCH_DONE = "!Object.values(cornerstone.imageLoadPoolManager.numRequests).some(Boolean)"
GET_CAMERA = """(({ viewport }) => [viewport.getCurrentImageId(), viewport.getZoom().toFixed(3)])(
    cornerstone.getEnabledElements()[0])"""
IS_SERIES_LOADED = """cornerstone.getEnabledElements()[0].viewport.getImageIds()
    .every((id) => cornerstone.cache.isLoaded(id))"""
IS_BRUSH_ACTIVE = "services.toolGroupService.getActivePrimaryMouseButtonTool()?.includes('Brush')"
HAS_SEGMENT_VOXELS = """services.segmentationService.getSegmentations()[0]
    ?.representationData.Labelmap.imageIds
    .some((id) => cornerstone.cache.getImage(id)?.getPixelData().some(Boolean))"""
STORE_SEGMENTATION = """void commandsManager.run("storeSegmentation",
    { segmentationId: services.segmentationService.getSegmentations()[0].segmentationId })"""
RESET_STORAGE = """sessionStorage.clear(); localStorage.clear(); localStorage.setItem(
    "investigationalUseDialog", JSON.stringify({ expiryDate: "9999-01-01" }))"""


@pytest.fixture(scope="module")
def scout(petcts):
    """A coronal localizer in the first PET-CT."""
    ct = petcts[0].ct
    row = ct.voxels.shape[1] // 2
    affine = ct.affine[:, [1, 0, 2, 3]].copy()
    affine[:3, 3] = ct.to_mm((0, row, 0))
    volume = Volume(ct.voxels[None, :, row], affine)
    [image] = build_ct_series(volume, petcts[0].study, number=9, description="Scout")
    image.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    return image


@pytest.fixture(scope="module")
def node(tmp_path_factory, lesions, petcts, scout):
    directory = tmp_path_factory.mktemp("ohif")
    provider = OidcProvider(directory)
    web = f'{WEB_SETTINGS}{provider.format_settings()}ohif = "{prerequisites.require_ohif()}"'
    with provider, WebNode(directory, web=web) as running:
        provider.start(running.url)
        cases = [*lesions[:3], *petcts]
        datasets = deepcopy([dataset for case in cases for dataset in case.datasets])
        report = next(dataset for dataset in datasets if dataset.Modality == "SR")
        [device] = (item for item in report.ContentSequence if "UID" in item)
        device.UID = "1.2.3"  # not that of the simulated reader, so the first case is model-made
        running.send([scout, *datasets])
        running.wait_until_idle()
        yield running


@pytest.fixture(scope="module")
def shared_page(node, browser):
    """OHIF loads in half the time in a tab that has compiled it before."""
    with open_tab(browser, node.url, other_origins=["http://localhost:"]) as page:
        # A poll would lock the page between clearing its cookies and the action under test.
        replace_timer_delay(page, SESSION_POLL_MS, 10**9)
        open_blank_page(page)
        yield page


def open_blank_page(page):
    """With the node's origin and opener policy, the tab keeps its process."""
    headers = {"Content-Type": "text/html", "Cross-Origin-Opener-Policy": "same-origin"}
    body = '<link rel="icon" href="data:,">'
    page.route("**/blank", lambda route: route.fulfill(body=body, headers=headers))
    page.goto("/blank")
    page.unroute_all()


@pytest.fixture
def viewer(shared_page):
    """A tab with a reader's session, and nothing left of another test."""
    page = shared_page
    page.evaluate(RESET_STORAGE)
    assert page.request.post("/api/session", data={"token": READER_TOKEN}).ok
    yield OhifPage(page)
    errors = page.errors[:]
    for other_page in page.context.pages[1:]:
        other_page.close()
    open_blank_page(page)
    page.context.clear_cookies()
    page.errors.clear()
    assert not errors, errors


@pytest.fixture(scope="module")
def real_scan():
    """The top of the chest, where the nodule is."""
    images = [dcmread(path) for path in prerequisites.require_data("ct/nlst-sybil/ct").iterdir()]
    return [image for image in images if image.InstanceNumber <= 32]


@pytest.fixture(scope="module")
def real_nodule(real_scan):
    """An image with one of the dataset's own boxes, and the ends of a line across that box."""
    report = dcmread(prerequisites.require_data("ct/nlst-sybil/sr.dcm"))
    items = (item for member in report.iterall() if member.VR == "SQ" for item in member.value)
    box = [item for item in items if "GraphicData" in item][4]
    uid = box.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID
    [image] = (member for member in real_scan if member.SOPInstanceUID == uid)
    columns, rows = np.reshape(box.GraphicData, (-1, 2)).T
    ends = [(column, (min(rows) + max(rows)) / 2, 0) for column in (min(columns), max(columns))]
    return image, image.ImagePositionPatient + np.array(ends) * image.PixelSpacing[0]


def get_central_image(case, modality="CT"):
    images = [dataset for dataset in case.datasets if dataset.Modality == modality]
    return min(images, key=lambda image: abs(image.ImagePositionPatient[2] - case.box.centre[2]))


def get_diameter(case, offset_mm=0):
    """Return the ends of a left-right line through the lesion, `offset_mm` behind its centre."""
    _, y, z = case.box.centre
    return [(case.box.low[0], y + offset_mm, z), (case.box.high[0], y + offset_mm, z)]


def store_unmarked_case(node, number):
    case = generate_lesion_case(number, "spiculated", small=True)
    node.send(case.datasets[:-1])
    return case


def count_objects(node, study_uid, modality="SR"):
    with node.create_client(TOKEN) as http:
        response = http.get(f"/dicom-web/studies/{study_uid}/instances?Modality={modality}")
    return 0 if response.status_code == 204 else len(require_json(response))


def discard_request_errors(page, *toast_texts):
    """Remove what a failed request logs, and assert that the toasts are the expected ones."""
    toasts = [error for error in page.errors if error.startswith("error toast")]
    assert len(toasts) == len(toast_texts), toasts
    assert all(re.search(text, toast) for text, toast in zip(toast_texts, toasts, strict=True))
    assert not [error for error in page.errors if error.startswith("uncaught")]
    page.errors.clear()


def test_a_reader_measures_finds_compares_and_saves(
    node, viewer, real_scan, real_nodule, lesions, tmp_path
):
    image, ends = real_nodule
    node.send(real_scan, "-xt")
    with node.create_client(TOKEN) as http:
        require_json(http.put("/api/label", json={"study": lesions[1].study.uid, "text": MARKUP}))

    page = viewer.page
    page.context.clear_cookies()
    page.evaluate("localStorage.clear()")
    study, uid = image.StudyInstanceUID, image.SOPInstanceUID
    page.goto(f"/viewer?StudyInstanceUIDs={study}&initialSOPInstanceUID={uid}")
    viewer.sign_in(READER_TOKEN)
    viewer.wait_for_images(uid)
    assert "401" in page.errors.pop(0)
    page.get_by_role("button", name="Confirm and hide").click()

    viewer.measure(ends)
    drawn = viewer.find_similar()
    low, high = np.reshape(drawn["query"]["box"], (2, 3))
    middle = ends.mean(axis=0)
    assert (low < middle).all() and (middle < high).all() and 12 < max(high - low) < 30
    expect(page.locator(".similar-outline polygon").first).to_be_visible()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    viewer.panel.get_by_role("button", name="Copy measurements").click()
    expect(viewer.panel.get_by_role("button", name="Copied")).to_be_visible()
    assert drawn["query"]["measure"] in page.evaluate("navigator.clipboard.readText()")
    in_lung = viewer.get_answer(lambda: viewer.panel.get_by_label("Site").select_option("lung"))
    assert in_lung["hits"] == drawn["hits"]
    outcome_filter = viewer.panel.get_by_label("Known outcome only")
    assert viewer.get_answer(outcome_filter.check)["hits"] == []  # a study's diagnosis is none
    assert viewer.get_answer(outcome_filter.uncheck)["hits"] == drawn["hits"]
    assert {hit["study"] for hit in drawn["hits"]} >= {c.study.uid for c in lesions[:3]}
    expect(viewer.hits.filter(has_text=MARKUP)).to_have_count(1)
    expect(viewer.hits.filter(has_text="Model-made finding, lesion")).to_have_count(1)
    for picture in viewer.hits.locator("img").all():
        expect(picture).to_have_js_property("naturalWidth", 96)
    save_screenshot(page, tmp_path / "hits.png")

    comparison = viewer.open_hit_in_new_tab(1)
    comparison.wait_for_comparison(drawn, 1)
    assert "hangingProtocolId=%40ohif%2FhpCompare" in comparison.page.url
    expect(comparison.viewports).to_contain_text(["ASKED ABOUT", "OTHER PATIENT"])
    expect(comparison.panel.get_by_label("Why it matched")).to_contain_text("Margin")
    save_screenshot(comparison.page, tmp_path / "comparison.png")
    comparison.page.close()

    saved = viewer.save()
    assert saved["query"]["box"] == pytest.approx(drawn["query"]["box"], abs=1)
    assert [hit["study"] for hit in saved["hits"]] == [hit["study"] for hit in drawn["hits"]]
    viewer.wait_for_images(uid)
    viewer.assert_has_pixels()
    save_screenshot(page, tmp_path / "saved.png")

    responses, _ = node.find_similar(study)
    assert [item.StudyInstanceUID for item in responses] == [hit["study"] for hit in saved["hits"]]


def test_saves_confirm_repeat_and_load(node, viewer, tmp_path):
    case, page = store_unmarked_case(node, 21), viewer.page
    image = get_central_image(case)
    viewer.open_image(image)
    for count in (1, 2):
        viewer.measure(get_diameter(case, offset_mm=4 * (count - 1)))
        assert viewer.save()["query"]["study"] == case.study.uid
        assert count_objects(node, case.study.uid) == viewer.count_measurements() == count
        viewer.assert_has_pixels()
        page.wait_for_function(
            "([text, count]) => "
            "[...successToasts].filter((item) => item.textContent.includes(text)).length >= count",
            arg=["Measurements saved successfully", count],
        )
    save_screenshot(page, tmp_path / "saved.png")

    for _ in range(2):
        viewer.open_image(case.datasets[0])
        viewer.reports.dblclick()  # the second save was added to the first one's series
        viewer.wait_for_measurements(2)
        viewer.wait_for_images(image.SOPInstanceUID)
        viewer.assert_has_pixels()
    save_screenshot(page, tmp_path / "loaded.png")

    # Loading a report offers to save new measurements first. Cancelling must keep them.
    viewer.measure(get_diameter(case, offset_mm=-4))
    viewer.reports.dblclick()
    page.get_by_role("button", name="Yes").click()
    page.get_by_role("dialog").get_by_role("button", name="Close").click()
    viewer.save()
    assert count_objects(node, case.study.uid) == viewer.count_measurements() == 3


def test_the_automatic_report_and_segmentation_open(node, viewer, tmp_path):
    case, page = generate_lesion_case(40, "solid", small=True), viewer.page
    node.send(case.datasets)
    node.run_command("similar", case.study.uid, "--count", 1, "--save", tmp_path, "--measurements")
    report, segmentation = (dcmread(tmp_path / f"{name}.dcm") for name in ("sr", "seg"))
    node.send([report, segmentation])
    [reference] = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    image_uid = reference.ReferencedSOPSequence[0].ReferencedSOPInstanceUID

    viewer.open_image(case.datasets[0])
    viewer.reports.filter(has_text="Automatic measurements").dblclick()
    expect(viewer.viewports).to_contain_text(re.compile(r"Long axis ?: [\d.]+ mm"))
    assert image_uid in page.evaluate(GET_CAMERA)[0]
    save_screenshot(page, tmp_path / "report.png")

    viewer.open_image(case.datasets[0])
    viewer.reports.filter(has_text="Automatic outline").dblclick()
    page.wait_for_function(HAS_SEGMENT_VOXELS, polling=100)
    save_screenshot(page, tmp_path / "segmentation.png")


def test_a_report_is_listed_only_once_it_is_stored(node, viewer, tmp_path):
    case, page = store_unmarked_case(node, 22), viewer.page
    viewer.open_image(get_central_image(case))
    held_uploads = []
    page.route(STOW_URL, lambda route: held_uploads.append(route))

    def hold_upload(action):
        with page.expect_request(STOW_URL):
            action()
        expect(page.get_by_text("Saving…")).to_be_visible()
        return held_uploads.pop()

    # A quarantined object has status 202, which OHIF's client takes for success.
    quarantined = {"00081199": {"Value": [{"00000902": {"Value": ["it is quarantined"]}}]}}
    failures = [
        (lambda upload: upload.abort(), NO_RESPONSE),
        (lambda upload: upload.fulfill(status=202, json=quarantined), "it is quarantined"),
    ]
    for stored_count, (fail, cause) in enumerate(failures):
        viewer.measure(get_diameter(case, offset_mm=4 * stored_count))
        for _ in range(2):
            upload = hold_upload(viewer.open_save_dialog().click)
            with page.expect_console_message(lambda message: "error toast" in message.text):
                fail(upload)
        save_screenshot(page, tmp_path / "failed.png")
        discard_request_errors(page, cause, cause)

        page.context.clear_cookies()
        hold_upload(viewer.open_save_dialog().click).continue_()
        viewer.assert_locked()
        upload = hold_upload(lambda: viewer.sign_in(READER_TOKEN))
        discard_request_errors(page)
        assert viewer.count_listed_reports() == count_objects(node, case.study.uid) == stored_count
        assert viewer.get_answer(upload.continue_)["query"]["study"] == case.study.uid
        assert viewer.count_listed_reports() == viewer.count_measurements() == stored_count + 1
        viewer.assert_has_pixels()


def test_a_locked_tab_keeps_measurements_for_their_reader_alone(node, viewer, lesions, tmp_path):
    page, image = viewer.page, get_central_image(lesions[0])
    directory_link = page.get_by_role("link", name="Sign in with your hospital account")

    def end_session():
        page.context.clear_cookies()
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # a poll
        viewer.assert_locked()

    def log_in_beside(subject):
        with page.context.expect_page() as opened:
            directory_link.click()
        submit_account(opened.value, subject)

    page.context.clear_cookies()
    page.goto(f"/viewer?StudyInstanceUIDs={image.StudyInstanceUID}")
    directory_link.click()
    submit_account(page, READER)
    viewer.wait_for_images(image.SeriesInstanceUID)
    for count in (1, 2):
        viewer.measure(get_diameter(lesions[0], offset_mm=4 * count))
        camera = page.evaluate(GET_CAMERA)
        end_session()
        save_screenshot(page, tmp_path / "expired.png")
        page.keyboard.press("Backspace")  # OHIF's hotkey that deletes a measurement
        log_in_beside(SAME_NAME_READER)
        expect(page.get_by_role("alert")).to_contain_text("another user")
        viewer.assert_locked()
        save_screenshot(page, tmp_path / "other-user.png")
        log_in_beside(READER)
        expect(viewer.viewports).to_be_visible()
        viewer.assert_has_pixels()
        assert (viewer.count_measurements(), page.evaluate(GET_CAMERA)) == (count, camera)
    save_screenshot(page, tmp_path / "resumed.png")

    end_session()
    viewer.sign_in(READER_TOKEN)
    page.get_by_role("button", name="Discard them and continue").click()
    expect(page.get_by_text(lesions[1].study.accession)).to_be_visible()  # the study list
    assert viewer.count_measurements() == 0
    discard_request_errors(page)


def test_a_segmentation_is_stored_by_the_same_function(node, viewer):
    case, page = store_unmarked_case(node, 24), viewer.page
    page.goto(f"/ohif/segmentation?StudyInstanceUIDs={case.study.uid}")
    viewer.wait_for_images(case.datasets[0].SeriesInstanceUID)
    page.wait_for_function(IS_SERIES_LOADED, polling=100)  # else OHIF fails on segment statistics
    page.get_by_text("Add segmentation").first.click()
    expect(page.get_by_text("Segment 1", exact=True)).to_be_visible()
    page.get_by_role("button", name="Brush", exact=True).click()
    page.wait_for_function(IS_BRUSH_ACTIVE, polling=100)
    viewer.drag(get_diameter(case))
    for count in (1, 2):
        page.evaluate(STORE_SEGMENTATION)
        with page.expect_response(STOW_URL):
            page.get_by_role("dialog").get_by_role("button", name="Save").click()
        expect(page.get_by_text("Saving…")).to_be_hidden()
        assert count_objects(node, case.study.uid, "SEG") == count
    viewer.assert_has_pixels()


def test_opening_hits_loses_no_image_and_no_measurement(viewer, lesions):
    case = lesions[2]
    viewer.open_image(get_central_image(case))
    viewer.measure(get_diameter(case))
    answer = viewer.find_similar()
    comparison = viewer.open_hit_in_new_tab(1)
    comparison.wait_for_comparison(answer, 1)
    for source, rank in ((viewer, 2), (comparison, 1), (comparison, 2)):
        source.hits.nth(rank - 1).click()
        comparison.wait_for_comparison(answer, rank)
    assert len(viewer.page.context.pages) == 2

    # A tab with a measurement is never reused, from whichever tab the next hit is opened.
    tabs = [viewer, comparison]
    for source_index in (0, 2):
        tabs[-1].measure(get_diameter(case))
        tabs.append(tabs[source_index].open_hit_in_new_tab(1))
        tabs[-1].wait_for_comparison(answer, 1)
    assert [item.count_measurements() for item in tabs] == [1, 1, 1, 0]
    for item in tabs:
        item.assert_has_pixels()

    for item in (tabs.pop(1), tabs.pop(1)):
        item.page.close()
    tabs[-1].panel.get_by_role("button", name="Sign out").click()
    for item in tabs:
        item.page.wait_for_url("**/ohif/")
        item.assert_locked()
    discard_request_errors(viewer.page)


def test_the_query_stays_the_readers_in_a_comparison(node, viewer, lesions, tmp_path):
    case = store_unmarked_case(node, 23)
    viewer.open_image(get_central_image(case))
    viewer.measure(get_diameter(case))
    answer = viewer.find_similar()
    ranks = {hit["study"]: hit["rank"] for hit in answer["hits"]}
    hit_case = lesions[2]
    comparison = viewer.open_hit_in_new_tab(ranks[hit_case.study.uid])
    comparison.wait_for_comparison(answer, ranks[hit_case.study.uid])

    hit = answer["hits"][ranks[hit_case.study.uid] - 1]
    expected_text = f"Case {hit['case_code']} · {hit_case.study.sex} {hit['age']} y"
    expect(comparison.panel.locator(".hit").nth(hit["rank"] - 1)).to_contain_text(expected_text)

    comparison.page.locator("[data-cy=seriesList-btn]").click()
    comparison.page.get_by_text("Multiple Patients").click()
    expect(comparison.page.get_by_text(f"Case {hit['case_code']} CT chest")).to_be_visible()
    save_screenshot(comparison.page, tmp_path / "study-browser.png")
    for item in (viewer, comparison):
        item.assert_shows_no_identity(hit_case.study)

    comparison.activate_viewport(1)
    assert comparison.find_similar()["query"] == answer["query"]
    comparison.measure(get_diameter(hit_case), viewport_index=1)
    assert comparison.find_similar()["query"] == answer["query"]
    expect(comparison.panel.get_by_role("note")).to_contain_text("other study")

    comparison.measure(get_diameter(case, offset_mm=4))
    comparison.measure(get_diameter(hit_case, offset_mm=4), viewport_index=1)
    second = comparison.find_similar()  # another line, which may give the same outline
    assert second["query"]["study"] == case.study.uid
    assert second["answer_kos"] != answer["answer_kos"]
    expect(comparison.frames).to_have_count(2)
    save_screenshot(comparison.page, tmp_path / "comparison.png")

    # The button under a study saves that study, whichever was measured last, and clears nothing.
    comparison.show_measurement_panel()
    save_screenshot(comparison.page, tmp_path / "masked.png")
    with comparison.page.expect_console_message(lambda message: "error toast" in message.text):
        comparison.open_save_dialog().click()  # the hit's, whose patient is masked
    discard_request_errors(viewer.page, "Press Reveal")
    comparison.page.locator("[data-cy=similar-btn]").click()
    for count, item in enumerate((viewer, comparison), start=1):
        expect(item.reveal_hit(hit["rank"])).to_contain_text(hit_case.study.patient_id)
        reveals = [line for line in node.read_audit_log() if line["action"] == "reveal"]
        assert [line["study"] for line in reveals] == [hit_case.study.uid] * count
    save_screenshot(comparison.page, tmp_path / "revealed.png")
    with comparison.page.expect_response(STOW_URL) as response:
        comparison.open_save_dialog().click()
    assert response.value.status == 200
    with node.create_client(TOKEN) as http:
        headers = require_json(http.get(f"/dicom-web/studies/{hit_case.study.uid}/metadata"))
    patients = {
        str([item[tag] for tag in ("00100010", "00100020", "00100030")]) for item in headers
    }
    assert len(patients) == 1

    for heading in (f"{date.fromisoformat(c.study.date):%d-%b-%Y}" for c in (hit_case, case)):
        comparison.measurement_panel.get_by_text(heading).click()  # collapse, and then expand
    assert comparison.save()["query"]["study"] == case.study.uid
    assert [count_objects(node, item.study.uid) for item in (case, hit_case)] == [1, 2]
    assert comparison.count_measurements() == 3
    comparison.assert_has_pixels()


def test_the_petct_mode_searches_by_study_and_by_measurement(viewer, petcts, tmp_path):
    case, page = petcts[0], viewer.page
    series_uids = [get_central_image(case, modality).SeriesInstanceUID for modality in ("CT", "PT")]
    page.goto(f"/ohif/tmtv?StudyInstanceUIDs={case.study.uid}")
    viewer.wait_for_images(series_uids[0])
    answer = viewer.find_similar()
    assert answer["query"]["kind"] == "study"
    for offset_mm in (0, 12):
        expect(page.locator(".similar-frame.focus")).to_have_count(10)
        viewer.measure(get_diameter(case, offset_mm), viewport_index=3)  # the axial PET
        query = viewer.find_similar()["query"]
        assert (query["kind"], query["series"]) == ("lesion", series_uids[0])
        expect(viewer.viewports.nth(3).locator(".similar-frame:not(.focus)")).to_be_visible()
        assert viewer.get_answer(page.get_by_text("Whole PET-CT").click) == answer
    viewer.assert_has_pixels()
    save_screenshot(page, tmp_path / "petct.png")


def test_a_measurement_on_a_scout_leaves_the_petct_query(viewer, petcts, scout, tmp_path):
    viewer.open_image(scout)
    _, y, _ = scout.ImagePositionPatient
    for z in (0, -40):
        viewer.measure([(-30, y, z), (30, y, z)])
        answer = viewer.find_similar()
        assert answer["query"]["kind"] == "study"
        expect(viewer.panel.get_by_role("note")).to_contain_text("scout")
        comparison = viewer.open_hit_in_new_tab(1)
        cases = (answer["query"], answer["hits"][0])
        comparison.wait_for_images(*(c[key] for key in ("image", "pet_series") for c in cases))
        comparison.wait_for_comparison(answer, 1)
        expect(comparison.viewports).to_contain_text(["ASKED ABOUT", "OTHER PATIENT"] * 2)
        save_screenshot(comparison.page, tmp_path / "comparison.png")
        comparison.page.close()


def test_the_study_list_finds_a_name_as_shown_and_an_id_in_lower_case(viewer, lesions, tmp_path):
    page = viewer.page
    page.goto("/ohif/")
    name_filter, id_filter, accession_filter = (
        page.locator("table input").nth(index) for index in (0, 1, -1)
    )
    rows = page.get_by_role("row").filter(has_text="Synthetic CT chest")
    for study in (case.study for case in lesions[:2]):
        searches = [
            (name_filter, study.patient_name.replace("^", ", ")),
            (id_filter, study.patient_id.lower()),
            (accession_filter, study.accession.lower()),
        ]
        for text_box, text in searches:
            text_box.fill(text)
            expect(rows).to_have_text([re.compile(f"{study.patient_id}.*{study.accession}")])
            save_screenshot(page, tmp_path / "list.png")
            text_box.clear()
            expect(rows.nth(1)).to_be_visible()


def test_a_stopped_node_is_named_as_the_cause(node, viewer, petcts, tmp_path):
    page, pet = viewer.page, get_central_image(petcts[1], "PT")
    viewer.open_image(get_central_image(petcts[1]))
    viewer.measure(get_diameter(petcts[1]))
    with page.context.expect_page() as opened:
        page.evaluate("void open('/ohif/')")
    study_list = opened.value
    expect(study_list.get_by_text(petcts[1].study.accession)).to_be_visible()
    page.wait_for_function(IS_PREFETCH_DONE, polling=100)
    node.stop()
    try:
        for name in ("Synthetic", "Case"):
            page.locator("[data-cy=FindSimilar]").click()
            expect(viewer.panel.get_by_role("alert")).to_contain_text(NO_RESPONSE)
            study_list.locator("table input").first.fill(name)
            expect(study_list.get_by_role("dialog")).to_contain_text(NO_RESPONSE)
            study_list.keyboard.press("Escape")
        page.locator("[data-cy=study-browser-thumbnail]", has_text="PET").dblclick()
        expect(page.locator("[data-sonner-toast]")).to_contain_text(NO_RESPONSE)
        save_screenshot(page, tmp_path / "stopped.png")
    finally:
        node.start()
    assert page.request.get("/api/session").ok  # it has survived the restart

    # Without a session, the next image waits for a sign-in. The list has nothing to keep.
    page.context.clear_cookies()
    page.locator("[data-cy=viewport-pane]").hover()
    page.mouse.wheel(0, 100)
    study_list.wait_for_url("**/ohif/")
    OhifPage(study_list).assert_locked()
    viewer.sign_in(READER_TOKEN)
    viewer.wait_for_images(pet.SeriesInstanceUID)
    assert viewer.get_answer(page.get_by_text("Whole PET-CT").click)["query"]["kind"] == "study"
    viewer.assert_has_pixels()
    expect(study_list.locator("table input").first).to_have_value("Case")
    discard_request_errors(page, NO_RESPONSE)


def test_serving_ohif_changes_neither_the_console_nor_authentication(node):
    with node.create_client() as anonymous_client:
        for file in CONSOLE_DIRECTORY.rglob("*.*"):
            assert (
                anonymous_client.get(f"/{file.relative_to(CONSOLE_DIRECTORY)}").content
                == file.read_bytes()
            )
        assert "OHIF Viewer" in anonymous_client.get("/ohif/viewer").text
        assert "eval" not in anonymous_client.get("/").headers["Content-Security-Policy"]
        assert anonymous_client.get("/dicom-web/studies").status_code == 401
        assert anonymous_client.get("/assets/%2E%2E/%2E%2E/%2E%2E/Makefile").status_code == 404
        assert anonymous_client.get("/ohif-extension/%2E%2E/ohif.py").status_code == 404


def test_an_unsaved_measurement_gets_its_prior(node, viewer):
    earlier, scan = create_scan("Drawn", "20230101", 11), create_scan("Drawn", "20230521", 14)
    node.send([*earlier.images, *scan.images])
    node.wait_until_idle()
    box = scan.boxes[0]
    image = min(scan.images, key=lambda i: abs(i.ImagePositionPatient[2] - box.centre[2]))
    viewer.open_image(image)
    z_mm = float(image.ImagePositionPatient[2])
    viewer.measure([(x_mm, box.centre[1], z_mm) for x_mm in (box.low[0], box.high[0])])
    assert viewer.find_similar()["prior"] is None
    expect(viewer.panel).to_contain_text("Compared with the prior of 2023-01-01")

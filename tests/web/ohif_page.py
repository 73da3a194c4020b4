"""A reader's actions in one tab of OHIF, and assertions on what it shows."""

from datetime import date

import numpy as np
from playwright.sync_api import expect

_GET_VIEWPORTS = """[...services.viewportGridService.getState().viewports.keys()]
    .map((id) => services.cornerstoneViewportService.getCornerstoneViewport(id))"""
_SHOWS_IMAGES = f"""(uids) => uids.every((uid, index) => {{
    if (!window.cornerstone?.getEnabledElements().length) return false;
    const viewport = {_GET_VIEWPORTS}[index];
    return viewport?.viewportStatus === "rendered" && viewport.getCurrentImageId()?.includes(uid);
}})"""
_TO_SCREEN = f"""([index, point]) => {{
    const viewport = {_GET_VIEWPORTS}[index];
    const {{ left, top }} = viewport.element.getBoundingClientRect();
    const [x, y] = viewport.worldToCanvas(point);
    return [left + x, top + y];
}}"""
# A canvas keeps its last picture after its WebGL context is lost, so each is rendered anew.
_COUNT_GREY_LEVELS = f"""() => Promise.all({_GET_VIEWPORTS}.map(async (viewport) => {{
    await new Promise((resolve) => {{
        viewport.element.addEventListener("CORNERSTONE_IMAGE_RENDERED", resolve, {{ once: true }});
        viewport.render();
    }});
    const {{ width, height }} = viewport.canvas;
    const {{ data }} = viewport.canvas.getContext("2d").getImageData(0, 0, width, height);
    return new Set(data.filter((_, index) => index % 4 === 0)).size;
}}))"""
_REPORT_COUNT = """services.displaySetService.getActiveDisplaySets()
    .filter(({ Modality }) => Modality === "SR").flatMap(({ instances }) => instances).length"""
_DUMP_HEADERS = """JSON.stringify(services.displaySetService.getActiveDisplaySets()
    .map(({ instances }) => instances[0]))"""
_MEASUREMENT_COUNT = "services.measurementService.getMeasurements().length"


class OhifPage:
    def __init__(self, page):
        self.page = page
        self.panel = page.get_by_label("Similar cases").and_(page.locator("section"))
        self.hits = self.panel.locator("a.case")
        self.frames = page.locator(".similar-frame:visible")
        self.viewports = page.locator(".viewport-wrapper")
        self.reports = page.locator("[data-cy=study-browser-thumbnail-no-image]")
        self.measurement_panel = page.locator("[data-cy=trackedMeasurements-panel]").first

    def open_image(self, image):
        uid = image.SOPInstanceUID
        self.page.goto(
            f"/viewer?StudyInstanceUIDs={image.StudyInstanceUID}&initialSOPInstanceUID={uid}"
        )
        self.wait_for_images(uid)

    def wait_for_images(self, *uids):
        """Wait until each viewport, in grid order, shows that image or an image of that series."""
        self.page.wait_for_function(_SHOWS_IMAGES, arg=list(uids), polling=100)

    def wait_for_comparison(self, answer, rank):
        self.wait_for_images(answer["query"]["image"], answer["hits"][rank - 1]["image"])
        expect(self.hits.nth(rank - 1)).to_have_attribute("aria-current", "true")
        expect(self.frames).to_have_count(self.viewports.count())
        self.assert_has_pixels()

    def assert_has_pixels(self):
        level_counts = self.page.evaluate(_COUNT_GREY_LEVELS)
        assert min(level_counts) > 20, level_counts

    def count_listed_reports(self):
        return self.page.evaluate(_REPORT_COUNT)

    def count_measurements(self):
        return self.page.evaluate(_MEASUREMENT_COUNT)

    def wait_for_measurements(self, count):
        self.page.wait_for_function(f"{_MEASUREMENT_COUNT} === {count}", polling=100)

    def activate_viewport(self, index):
        """OHIF takes the first click in a viewport for this, and passes it to no tool."""
        pane = self.page.locator("[data-cy=viewport-pane]").nth(index)
        if pane.get_attribute("data-is-active") != "true":
            pane.click()
        expect(pane).to_have_attribute("data-is-active", "true")

    def drag(self, ends_mm, viewport_index=0):
        start, end = (
            self.page.evaluate(_TO_SCREEN, [viewport_index, point])
            for point in np.asarray(ends_mm).tolist()
        )
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up()

    def measure(self, ends_mm, viewport_index=0):
        count = self.count_measurements()
        self.activate_viewport(viewport_index)
        length_tool = self.page.locator("[data-cy=Length]")
        if length_tool.get_attribute("data-active") != "true":
            length_tool.click()
        self.drag(ends_mm, viewport_index)
        self.wait_for_measurements(count + 1)

    def get_answer(self, action):
        """Return the search result that `action` causes, once the panel shows it."""
        with self.page.expect_response("**/api/similar?*") as response:
            action()
        assert response.value.ok, response.value.text()
        answer = response.value.json()
        expect(self.hits).to_have_count(len(answer["hits"]))
        expect(self.panel.locator("div.case")).to_contain_text(answer["query"]["measure"])
        return answer

    def find_similar(self):
        return self.get_answer(self.page.locator("[data-cy=FindSimilar]").click)

    def open_hit_in_new_tab(self, rank):
        with self.page.context.expect_page() as opened:
            self.hits.nth(rank - 1).click()
        return OhifPage(opened.value)

    def show_measurement_panel(self):
        if not self.measurement_panel.is_visible():
            self.page.locator("[data-cy=trackedMeasurements-btn]").click()

    def open_save_dialog(self):
        """Return the dialog's button that saves."""
        self.show_measurement_panel()
        self.measurement_panel.get_by_role("button", name="Create SR").click()
        return self.page.get_by_role("dialog").get_by_role("button", name="Save")

    def save(self):
        return self.get_answer(self.open_save_dialog().click)

    def assert_shows_no_identity(self, study):
        """Check the page, and the headers from which OHIF fills it."""
        content = self.page.content() + self.page.evaluate(_DUMP_HEADERS)
        name = study.patient_name.partition("^")[2]
        shown_date = f"{date.fromisoformat(study.date):%d-%b-%Y}"
        identifiers = (study.patient_id, name, study.accession, study.birth_date, shown_date)
        assert [text for text in identifiers if text in content] == []

    def reveal_hit(self, rank):
        row = self.panel.locator(".hit").nth(rank - 1)
        row.get_by_role("button", name="Reveal").click()
        expect(row.locator(".revealed")).to_be_visible()
        return row

    def assert_locked(self):
        expect(self.page.get_by_label("Token")).to_be_visible()
        expect(self.page.locator("canvas:visible, img:visible")).to_have_count(0)
        assert "Synthetic" not in self.page.locator("body").inner_text()

    def sign_in(self, token):
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")

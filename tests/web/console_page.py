"""Page objects of the console, which act and observe only as a user can."""

import re
from contextlib import contextmanager
from urllib.parse import parse_qsl

import numpy as np
from playwright.sync_api import expect

from retrieval.geometry import Box
from tests.web.browser import open_tab
from tests.web.servers import TOKEN

NLST_NODULE = Box((-7.4, -6.5, 1173), (14.2, 11.8, 1189))  # as radiologists boxed it

_COUNT_PIXELS = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let [outline, partition, hot, grey] = [0, 0, 0, 0];
  for (let i = 0; i < data.length; i += 4) {
    const [r, g, b] = [data[i], data[i + 1], data[i + 2]];
    outline += g > r + 100 && g > b + 60;
    partition += b > r + 80 && b > g;
    hot += r > b + 80;
    grey += g;
  }
  return { outline, partition, hot, grey: (4 * grey) / data.length };
}"""

_REPORT_ERROR_TOASTS = """
new MutationObserver((mutations) => {
    for (const node of mutations.flatMap((mutation) => [...mutation.addedNodes])) {
        const isErrorToast = node.matches?.(".notice") && node.querySelector("span.error");
        if (isErrorToast) console.error(`error toast: ${node.textContent}`);
    }
}).observe(document, { childList: true, subtree: true });
"""


class ConsolePage:
    def __init__(self, page):
        self.page = page
        self.hits = page.get_by_role("list", name="Hits", exact=True).get_by_role("listitem")
        self.explanation = page.get_by_role("region", name="Why it matched")
        self.query, self.hit = (ViewportPane(page, name) for name in ("This study", "Similar case"))

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def open_study(self, study_uid):
        """Open a study that has a case to search by, and return the answer."""
        with self.expect_answer() as answer:
            self.page.goto(f"/#/study/{study_uid}")
        return answer

    @contextmanager
    def expect_answer(self):
        """Yield a dict that holds the answer once the block has searched and the page shows it."""
        answer = {}
        with self.page.expect_response(re.compile("/api/similar")) as response:
            yield answer
        assert response.value.ok, response.value.text()
        answer.update(response.value.json())
        expect(self.page.locator(".similar > header")).to_contain_text(re.compile(r"\d s"))
        expect(self.hits).to_have_count(len(answer["hits"]))
        self.query.wait_until_rendered()

    def list_mark_gestures(self, stack, box):
        """Return the tool and the ends of the drag for each way to mark a lesion."""
        low, middle, high = (
            self.query.convert_to_screen(stack, *p[:2]) for p in (box.low, box.centre, box.high)
        )
        line = [low[0], middle[1]], [high[0], middle[1]]
        return {
            "click": ("Mark", middle, middle),
            "line": ("Mark", *line),
            "box": ("Box", low, high),
        }

    @property
    def url_parameters(self):
        return dict(parse_qsl(self.page.url.partition("?")[2]))

    def expect_failed_request(self, status):
        """Chromium logs each failed request as an error. There must have been one."""
        expected = [error for error in self.page.errors if f"status of {status}" in error]
        assert expected
        self.page.errors[:] = [error for error in self.page.errors if error not in expected]


class ViewportPane:
    def __init__(self, page, name):
        self.page = page
        self.canvas = page.get_by_role("application", name=name)
        self.element = page.locator(".pane").filter(has=self.canvas)
        self.slider = self.element.get_by_role("slider")

    def wait_until_rendered(self):
        expect(self.canvas).to_be_visible()
        self.page.evaluate("new Promise(requestAnimationFrame)")
        expect(self.element.locator(".viewport")).to_have_attribute("aria-busy", "false")

    @property
    def z_mm(self):
        self.wait_until_rendered()
        return float(re.search(r"z (\S+)", self.element.inner_text())[1].replace("−", "-"))

    @property
    def pixel_counts(self):
        """Count the pixels of outlines, of HSM's lines and of PET, and give the mean grey."""
        self.wait_until_rendered()
        return self.canvas.evaluate(_COUNT_PIXELS)

    def convert_to_screen(self, stack, x_mm, y_mm):
        """Return the screen position of a point of an axial stack, at the default zoom."""
        frame = self.canvas.bounding_box()
        corner, size = np.array([[frame["x"], frame["y"]], [frame["width"], frame["height"]]])
        steps = np.multiply(stack["orientation"], np.repeat(stack["pixel_spacing"][::-1], 3))
        steps, counts = steps.reshape(2, 3)[:, :2], np.array([stack["columns"], stack["rows"]])
        centre_mm = stack["positions"][0][:2] + (counts - 1) / 2 @ steps
        px_per_mm = min(size / abs(counts @ steps))
        return (corner + size / 2 + ([x_mm, y_mm] - centre_mm) * px_per_mm).tolist()

    def drag(self, start, end, button="left"):
        mouse = self.page.mouse
        mouse.move(*start)
        mouse.down(button=button)
        mouse.move(*end, steps=2)
        mouse.up(button=button)


@contextmanager
def open_console(browser, node, token=TOKEN, size=(1366, 768)):
    with open_tab(browser, node.url, size) as page:
        page.add_init_script(_REPORT_ERROR_TOASTS)
        assert page.request.post("/api/session", data={"token": token}).ok
        yield ConsolePage(page)

"""From letting go of the mouse to seeing similar cases, in Chromium, on a real JPEG-LS chest CT."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks.copies import copy_marked_ct
from benchmarks.cpu_time import get_tree_cpu_seconds
from benchmarks.measurement import Measurement, format_duration
from tests.synthetic.marked_archive import generate_marked_archive
from tests.web.browser import launch_chromium
from tests.web.console_page import NLST_NODULE, ConsolePage, open_console
from tests.web.servers import WEB_SETTINGS, WebNode

KINDS = ("click", "line", "box")
MARKS_PER_KIND = 5  # of each kind, each on a copy of the scan that the node has not yet shown

_TIMER = """() => {
  window.shown = 0;
  addEventListener("pointerup", ({ timeStamp }) => {
    new MutationObserver((_, observer) => {
      observer.disconnect();
      requestAnimationFrame(() => (window.shown = (performance.now() - timeStamp) / 1000));
    }).observe(document.querySelector(".results"), { childList: true });
  }, { once: true });
}"""


def run_benchmark() -> Iterator[Measurement]:
    with (
        TemporaryDirectory() as directory,
        WebNode(directory, web=WEB_SETTINGS) as site,
        launch_chromium() as browser,
    ):
        site.send([dataset for case in generate_marked_archive() for dataset in case.datasets])
        copies = Path(directory, "copies")
        studies = [copy_marked_ct(copies, NLST_NODULE) for _ in range(len(KINDS) * MARKS_PER_KIND)]
        site.run_command("import", copies)
        site.wait_until_idle()
        with open_console(browser, site) as console:
            yield from _measure_marking(console, psutil.Process(site.process.pid), studies)


def _measure_marking(
    console: ConsolePage, node: psutil.Process, studies: list[str]
) -> Iterator[Measurement]:
    page, rng = console.page, np.random.default_rng(0)
    for number, name in enumerate(KINDS):
        latencies, cpu_times = [], []
        for uid in studies[number :: len(KINDS)]:
            [stack] = page.request.get(f"/api/studies/{uid}").json()["stacks"]
            console.open_study(uid)
            tool, *ends = console.list_mark_gestures(stack, NLST_NODULE)[name]
            console.get_button(tool).click()
            page.wait_for_timeout(1500)  # as a reader looks, and the last pictures come
            page.evaluate(_TIMER)
            before = get_tree_cpu_seconds(node)
            console.query.drag(*np.add(ends, rng.uniform(-2, 2, 2)).tolist())
            latencies.append(page.wait_for_function("() => window.shown").json_value())
            cpu_times.append(get_tree_cpu_seconds(node) - before)
        note = f"the node's CPU time: {format_duration(statistics.median(cpu_times))}"
        yield Measurement(
            f"A {name} to ten hits", statistics.median(latencies), target="500 ms", note=note
        )

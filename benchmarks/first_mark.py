"""The first mark on a JPEG-LS CT, to ten ranked hits, on the node with 100,000 lesions.

Each mark is made on a new copy of a real scan, of which no worker has decoded a slice. A line or a
click is grown by `/api/grow` and then searched by `/api/similar`, as the console does it. A box is
searched by `/api/similar` or by C-FIND. Each mark is outlined, measured, located and described.

The lung mark is on a real nodule of 22 mm, and the other is a synthetic one in the liver. The thin
series repeat the slices of the thick ones. Figures are medians.
"""

import os
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydicom.uid import generate_uid

from benchmarks.copies import copy_series
from benchmarks.large_node import start_large_node
from benchmarks.measurement import Measurement, measure_seconds
from benchmarks.node_client import find_similar, format_box
from retrieval import Box
from tests.web.console_page import NLST_NODULE
from tests.web.servers import TOKEN, WebNode

RUN_COUNT = int(os.environ.get("DICOMNODE_BENCH_RUNS", "3"))
LIVER_BOX = Box((-91, -21, -266), (-69, 1, -244))
SCANS = {  # the directory, the slice count and the mark
    "lung, 2 mm slices": ("ct/nlst-sybil/ct", 143, NLST_NODULE),
    "lung, 1 mm slices": ("ct/nlst-sybil/ct", 285, NLST_NODULE),
    "liver, 3.3 mm slices": ("petct/acrin-nsclc-042/ct", 135, LIVER_BOX),
    "liver, 1 mm slices": ("petct/acrin-nsclc-042/ct", 439, LIVER_BOX),
}
KINDS = ("line", "click", "box", "box by C-FIND")


def run_benchmark() -> Iterator[Measurement]:
    with start_large_node() as large:
        for name in SCANS:
            yield from measure_first_marks(large.node, name, import_copies(large.node, name))


def import_copies(node: WebNode, scan_name: str) -> list[str]:
    """Return the UIDs of a series for each run of each kind, and of one to warm up on."""
    source, slice_count, _ = SCANS[scan_name]
    with TemporaryDirectory() as directory:
        uids = [
            copy_series(source, Path(directory), generate_uid(), slice_count).SeriesInstanceUID
            for _ in range(len(KINDS) * RUN_COUNT + 1)
        ]
        node.run_command("import", directory)
    node.wait_until_idle()
    return uids


def measure_first_marks(node: WebNode, scan_name: str, uids: list[str]) -> Iterator[Measurement]:
    box = SCANS[scan_name][2]
    half_line_mm = np.array([box.widths[0] / 2, 0, 0])
    figures = {
        "line": [box.centre - half_line_mm, box.centre + half_line_mm],
        "click": [box.centre],
    }
    with node.create_client(TOKEN) as web:

        def search(kind: str, uid: str) -> None:
            if kind == "box by C-FIND":
                assert len(find_similar(node, uid, Box=format_box(box))) == 10
                return
            keys = {"to": uid, "box": ",".join(format_box(box))}
            if kind in figures:
                points = np.array(figures[kind])
                grown = web.post("/api/grow", json={"to": uid, "points": points.tolist()})
                keys["box"] = ",".join(map(str, grown.raise_for_status().json()["box"]))
                keys["points"] = ",".join(map(str, points.ravel()))
            assert len(web.get("/api/similar", params=keys).raise_for_status().json()["hits"]) == 10

        warm_up_uid = uids.pop()
        for kind in KINDS:
            search(kind, warm_up_uid)
        for kind in KINDS:
            times = [measure_seconds(partial(search, kind, uids.pop())) for _ in range(RUN_COUNT)]
            yield Measurement(f"A {kind}: {scan_name}", statistics.median(times), target="300 ms")

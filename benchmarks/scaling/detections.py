"""Detection and review in a synthetic chest CT with few nodules, and with ten times as many.

`inspect --detect` reads the real NLST chest, resampled to few slices and to ten times as many.
"""

from itertools import islice, product
from pathlib import Path

import numpy as np
from pydicom.uid import generate_uid

from benchmarks.copies import copy_series
from benchmarks.measurement import measure_median_seconds, measure_seconds
from benchmarks.scaling.timing import Timings, measure_command, measure_routes
from dicomnode.synthetic.anatomy import AxialGrid, Phantom
from dicomnode.synthetic.archive import LESION_TYPES, SyntheticLesion, generate_ct
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, save_datasets
from retrieval import Volume
from tests.running_node import run_cli
from tests.web.servers import TOKEN, WEB_SETTINGS, WebNode

NODULE_COUNT, SLICE_COUNT = 4, 64  # at the usual size

_CENTRES_MM = list(product((-20, 0, 20), (-20, 5, 30, 55), (-95, -68, 68, 95)))  # z, y, x


def measure_at_scale(directory: Path, factor: int) -> Timings:
    copy_series("ct/nlst-sybil/ct", directory / "real", generate_uid(), SLICE_COUNT * factor)
    yield (
        f"`inspect --detect`, {SLICE_COUNT * factor} slices",
        measure_seconds(lambda: run_cli("inspect", directory / "real", "--detect")),
    )
    _write_chest(directory / "synthetic", NODULE_COUNT * factor)
    node = WebNode(directory / "node", web=WEB_SETTINGS, workers=2, detection=True)
    size = f"{NODULE_COUNT * factor} nodules"
    yield (
        f"`import` and detection, {size}",
        measure_command(node, "import", directory / "synthetic"),
    )
    with node, node.create_client(TOKEN) as web:
        node.wait_until_idle()
        first, *others = web.get("/api/detections?limit=4").json()["detections"]
        routes = {
            f"Console: the detections to review, {size}": "/api/detections",
            f"Console: a detection's slice, {size}": f"/api/detections/{first['id']}/picture",
        }
        yield from measure_routes(web, routes)

        def confirm_detection(row: dict) -> None:
            path = f"/api/detections/{row['uid']}/review"
            web.put(path, json={"decision": "confirm"}).raise_for_status()
            node.wait_until_idle()

        yield (
            f"Console: confirming a detection, until indexed, {size}",
            measure_median_seconds(confirm_detection, others),
        )
    yield f"`lesion reject`, {size}", measure_command(node, "lesion", "reject", first["uid"])


def _write_chest(directory: Path, nodule_count: int) -> None:
    first, *others = (
        SyntheticLesion(LESION_TYPES["solid"], centre_mm[::-1], 7 + seed % 5, seed)
        for seed, centre_mm in enumerate(islice(_CENTRES_MM, nodule_count))
    )
    grid = AxialGrid((0, 0, 0), (48, 256, 336), 1.5, 1.0)
    ct = generate_ct(Phantom(1), first, grid, np.random.default_rng(1))
    ct = Volume(ct.voxels.astype(np.float32), ct.affine)
    for lesion in others:
        lesion.add_to_ct(ct)
    save_datasets(build_ct_series(ct, SyntheticStudy.from_name("Nodules")), directory)

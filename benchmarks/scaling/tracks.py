"""One synthetic nodule through a patient's small CTs, with a line on the first and on the last."""

import json
from datetime import date, timedelta
from pathlib import Path

from benchmarks.measurement import measure_median_seconds, measure_seconds
from benchmarks.scaling.timing import Timings, measure_command, measure_routes
from dicomnode.storage.cases import list_study_lesions
from dicomnode.synthetic.datasets import save_datasets
from tests.tracks.scans import create_scan
from tests.web.servers import TOKEN, WEB_SETTINGS, WebNode

SCAN_COUNT = 2  # earlier ones, at the usual size


def measure_at_scale(directory: Path, factor: int) -> Timings:
    count = SCAN_COUNT * factor
    days = (date(2010, 1, 1) + timedelta(days=182 * index) for index in range(count + 1))
    *earlier, latest = (create_scan("P", f"{day:%Y%m%d}", 12) for day in days)
    images = [image for scan in earlier for image in scan.images]
    save_datasets([*images, earlier[0].draw_lines()], directory / "scans")
    node, size = WebNode(directory / "node", web=WEB_SETTINGS, workers=2), f"{count} scans"
    yield f"`import` and tracking, {size}", measure_command(node, "import", directory / "scans")
    with node, node.create_client(TOKEN) as web:
        mark = latest.draw_lines()
        node.send(latest.images)
        node.wait_until_idle()
        yield (
            f"C-STORE of a line, to its whole track of {size}",
            measure_seconds(lambda: (node.send([mark]), node.wait_until_idle())),
        )
        with node.open_store() as store, store.read() as txn:
            [entry] = list_study_lesions(txn, latest.study.uid)
        track_path = f"/api/cases/{entry.id}/track"
        assert len(web.get(track_path).json()["points"]) == count + 1
        routes = {
            f"Console: a track of {size}": track_path,
            f"HTTP: an answer with a prior, {size}": f"/api/similar?to={mark.SOPInstanceUID}",
        }
        yield from measure_routes(web, routes)
        yield (
            f"C-FIND: an answer with a prior, {size}",
            measure_median_seconds(node.find_similar, [mark.SOPInstanceUID] * 3),
        )
    listing = node.run_command("lesions", "--study", latest.study.uid, "--json")
    uid = json.loads(listing.stdout)["lesions"][0]["uid"]
    for name in ("show", "split"):
        yield f"`tracks {name}`, {size}", measure_command(node, "tracks", name, uid)

"""Latencies on a node with 100,000 lesions. Figures are medians over distinct queries."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import psutil
from pydicom import Dataset

import retrieval
from benchmarks.copies import copy_petct
from benchmarks.large_node import QUIET_SECONDS, LargeNode, start_large_node
from benchmarks.measurement import Measurement, measure_median_seconds, measure_seconds
from benchmarks.node_client import connect_to_node, find_similar, format_box, read_memory_mb
from dicomnode.dicom.provenance import CARD_CLASS, KOS_CLASS
from dicomnode.network import similarity_keys
from dicomnode.network.negotiation import STUDY_GET
from dicomnode.research.scans import open_ct
from dicomnode.storage.cases import get_study_case_ids
from dicomnode.storage.job_queue import JOBS
from tests.prerequisites import DATA_DIRECTORY
from tests.running_node import RunningNode, get_private_value, run_cli
from tests.web.servers import TOKEN

QUERY_COUNT = 40
HEIGHTS_MM = range(-105, 106, 35)  # of boxes


def run_benchmark() -> Iterator[Measurement]:
    with start_large_node() as large:
        for measure in (
            _measure_startup,
            _measure_queries,
            _measure_card_retrieval,
            _measure_commands,
            _measure_petct_indexing,
            _measure_during_backfill,
        ):
            yield from measure(large)
        yield from _measure_descriptors(large)


def _measure_startup(large: LargeNode) -> Iterator[Measurement]:
    node = large.node
    box = format_box(large.sample_box())
    _find_hits(node, large.uncompressed.series_uid, Box=box)  # caches all compiled code
    node.stop()
    started_s = measure_seconds(lambda: node.start().run_dcmtk("echoscu"))
    yield Measurement("`serve` to first echo", started_s, target="2 s")
    first_s = measure_seconds(partial(_find_hits, node, *large.sample_studies(1)))
    yield Measurement("A similarity C-FIND at that very moment", first_s)
    _wait_until_idle(node)


def _measure_queries(large: LargeNode) -> Iterator[Measurement]:
    node = large.node
    for method in ("NODULE", "COMB"):
        query_s = measure_median_seconds(
            partial(_find_hits, node, Method=method), large.sample_studies(QUERY_COUNT)
        )
        yield Measurement(f"Similarity C-FIND, {method}", query_s, target="30 ms")
    query_s = measure_median_seconds(partial(_find_hits, node, Count=1000), large.sample_studies(5))
    yield Measurement("Similarity C-FIND, 1,000 hits", query_s)
    boxes = [format_box(large.sample_box(height_mm=mm)) for mm in HEIGHTS_MM]
    box_s = measure_median_seconds(
        lambda box: _find_hits(node, large.uncompressed.series_uid, Box=box), boxes
    )
    yield Measurement("A new 30 mm box on 500 uncompressed slices", box_s, target="150 ms")
    with node.create_client(TOKEN) as web:
        http_s = measure_median_seconds(
            lambda uid: web.get("/api/similar", params={"to": uid}).raise_for_status(),
            large.sample_studies(QUERY_COUNT),
        )
    yield Measurement("`/api/similar`", http_s)


def _measure_card_retrieval(large: LargeNode) -> Iterator[Measurement]:
    def fetch(hit: Dataset) -> None:
        keys, files = Dataset(), []
        keys.QueryRetrieveLevel = "SERIES"
        keys.StudyInstanceUID = get_private_value(
            hit, similarity_keys.SIMILARITY_KEYS["AnswerStudy"][0]
        )
        keys.SeriesInstanceUID = [get_private_value(hit, element) for element in (0x17, 0x19)]
        with connect_to_node(
            large.node, STUDY_GET, receive_classes=(KOS_CLASS, CARD_CLASS)
        ) as connection:
            connection.send_get(keys, files.append)
        assert len(files) == 6

    answers = [_find_hits(large.node, uid, Count=5)[0] for uid in large.sample_studies(11)]
    yield Measurement(
        "C-GET of an answer KOS with five cards",
        measure_median_seconds(fetch, answers),
        target="300 ms",
    )


def _measure_commands(large: LargeNode) -> Iterator[Measurement]:
    node, five = large.node, range(5)
    python_s = measure_median_seconds(lambda _: subprocess.run([sys.executable, "-c", ""]), five)
    help_s = measure_median_seconds(lambda _: run_cli("--help"), five)
    yield Measurement(
        "`dicomnode --help`", help_s, target="0.3 s", note=f"Python alone: {python_s:.2f} s"
    )
    yield Measurement(
        "`dicomnode status`",
        measure_median_seconds(lambda _: node.get_status(), five),
        target="0.7 s",
    )
    similar_s = measure_median_seconds(
        partial(node.run_command, "similar"), large.sample_studies(5)
    )
    yield Measurement("`dicomnode similar`", similar_s)


def _measure_petct_indexing(large: LargeNode) -> Iterator[Measurement]:
    node = large.node

    def measure_indexing(ct_slices: int = 0) -> float:
        directory = Path(mkdtemp(dir=node.directory))
        uid = copy_petct(directory, ct_slices)
        node.send(directory, "-xt")
        return (
            measure_seconds(lambda: node.wait_until(lambda txn: get_study_case_ids(txn, uid).petct))
            - QUIET_SECONDS
        )

    baseline_s = statistics.median(measure_indexing() for _ in range(3))
    yield Measurement(
        "A PET-CT, from whole to searchable", baseline_s, target="5 s", note="JPEG-LS"
    )
    large_s = measure_indexing(2000)
    listener = psutil.Process(node.process.pid)
    worker_mb = max(read_memory_mb(process, "VmHWM") for process in listener.children())
    note = f"worker peak {worker_mb:.0f} MB; listener {read_memory_mb(listener, 'RssAnon'):.0f} MB"
    yield Measurement("The same with 2,000 CT slices", large_s, target="2 GB; 300 MB", note=note)


def _measure_during_backfill(large: LargeNode) -> Iterator[Measurement]:
    node, directory = large.node, large.node.directory / "archive"
    for number in range(12):
        copy_petct(directory / str(number))
    _wait_until_idle(node)
    idle_s = measure_median_seconds(partial(_find_hits, node), large.sample_studies(QUERY_COUNT))
    backfill = [sys.executable, "-m", "dicomnode", "backfill", directory, "--config", node.config]
    with subprocess.Popen(backfill, stdout=subprocess.DEVNULL) as running:
        node.wait_until(JOBS.count)
        times = []
        while running.poll() is None:
            times.append(measure_seconds(partial(_find_hits, node, *large.sample_studies(1))))
    assert running.returncode == 0
    note = f"95th percentile {1000 * np.percentile(times, 95):.0f} ms"
    work = "Similarity C-FIND during a backfill"
    yield Measurement(work, statistics.median(times), "when idle", idle_s, "0.5×", note)


def _measure_descriptors(large: LargeNode) -> Iterator[Measurement]:
    boxes = [large.sample_box() for _ in range(QUERY_COUNT)]
    ct = open_ct(DATA_DIRECTORY / "ct" / "nlst-sybil" / "ct")(boxes[0], 1000)
    for name, entry in retrieval.METHODS.items():
        if entry.kind == "lesion":
            describing_s = measure_median_seconds(
                partial(retrieval.method(name).describe, ct), boxes
            )
            target = {"comb": "2 ms", "nodule": "50 ms"}.get(name, "")
            yield Measurement(
                f"{name.upper()} of a 30 mm box, in Python", describing_s, target=target
            )


def _find_hits(node: RunningNode, uid: str, **keys: object) -> list[Dataset]:
    hits = find_similar(node, uid, **keys)
    assert len(hits) == keys.get("Count", 10)
    return hits


def _wait_until_idle(node: RunningNode) -> None:
    node.wait_until_idle()
    while psutil.cpu_percent(interval=0.5) > 10:
        pass

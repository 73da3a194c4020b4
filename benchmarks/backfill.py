"""Backfill of unmarked chest CTs from Orthanc, extrapolated to a 10-hour night.

`dicomnode backfill --rate 0` runs with default settings on an empty node, from its start until it
has exited with every detection indexed. `chest_archive` describes the scans.

Orthanc shares the cores, so its CPU time divided by the number of cores is subtracted from the
wall time. Any time for which the node waits for Orthanc with idle cores is still counted.

`DICOMNODE_BENCH_SCANS` replaces the 100 scans of the first row. The other rows take a fifth as
many, so the start of the command weighs more in them. With Dask, the scheduler and the workers
share the same cores, and their CPU time counts as the node's.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil
from distributed import LocalCluster

from benchmarks.chest_archive import AE_TITLE, format_backfill_arguments, start_chest_archive
from benchmarks.cpu_time import get_tree_cpu_seconds
from benchmarks.measurement import Measurement
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.running_node import run_cli

SCAN_COUNT = int(os.environ.get("DICOMNODE_BENCH_SCANS", "100"))
SHORT_SCAN_COUNT = max(SCAN_COUNT // 5, min(SCAN_COUNT, 9))
NIGHT_SECONDS = 10 * 3600
TARGET = "3.6 s: 10,000 a night"


def run_benchmark() -> Iterator[Measurement]:
    with start_chest_archive(SCAN_COUNT) as pacs:
        yield measure_backfill("A scan, uncompressed", pacs, SCAN_COUNT, target=TARGET)
        yield measure_backfill(
            "The same, and released to its crops at once",
            pacs,
            SHORT_SCAN_COUNT,
            settings="[disk]\nkeep_hours = 0\n",
        )
        for worker_count, name in enumerate(("one Dask worker", "two Dask workers"), start=1):
            with start_cluster(worker_count) as address:
                options = "--scheduler", address
                yield measure_backfill(f"A scan, on {name}", pacs, SHORT_SCAN_COUNT, *options)
    with start_chest_archive(SHORT_SCAN_COUNT, is_compressed=True) as pacs:
        yield measure_backfill("A scan in JPEG-LS", pacs, SHORT_SCAN_COUNT, target=TARGET)


@contextmanager
def start_cluster(worker_count: int) -> Iterator[str]:
    """Yield the address of a scheduler whose workers are processes of one thread."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        TemporaryDirectory() as directory,
        LocalCluster(None, worker_count, 1, local_directory=directory, **options) as cluster,
    ):
        yield cluster.scheduler_address


def measure_backfill(
    name: str, pacs: Orthanc, scan_count: int, *options: str, settings: str = "", target: str = ""
) -> Measurement:
    """Return the seconds per scan."""
    process, core_count = psutil.Process(), os.process_cpu_count()
    [orthanc] = (child for child in process.children() if child.name() == "Orthanc")

    def read_clocks() -> tuple[float, float, float]:
        pacs_seconds = get_tree_cpu_seconds(orthanc)
        return perf_counter(), pacs_seconds, get_tree_cpu_seconds(process) - pacs_seconds

    with TemporaryDirectory() as directory:
        config = Path(directory, "dicomnode.toml")
        config.write_text(format_peer_settings(AE_TITLE, pacs.port) + settings)
        start = read_clocks()
        command = run_cli(*format_backfill_arguments(scan_count), *options, "--config", config)
        wall_s, pacs_s, node_s = (
            (after - before) / scan_count
            for before, after in zip(start, read_clocks(), strict=True)
        )
    report = json.loads(command.stdout)
    assert (report["found"]["chest_cts"], report["problems"]) == (scan_count, []), report
    net_s = wall_s - pacs_s / core_count
    note = (
        f"{NIGHT_SECONDS / net_s:,.0f} a night, from {scan_count} scans with "
        f"{report['detections']} detections; a scan takes {wall_s:.2f} s of wall time, "
        f"{node_s:.2f} s of the node's CPU and {pacs_s:.2f} s of Orthanc's; "
        f"the cores are {(node_s + pacs_s) / (core_count * wall_s):.0%} busy"
    )
    return Measurement(name, net_s, target=target, note=note)

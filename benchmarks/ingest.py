"""Durable C-STORE of 5,000 real 512 × 512 CT images by storescu, against Orthanc.

For each number of senders, both servers start empty and get the same 20 studies of 250 images
without a pause, in one association per sender. Both keep their default durability. A server's time
ends when a `sync` returns after the last association, so whatever it has deferred is counted. The
node indexes each study meanwhile, five seconds after its last image, with detection deferred.
Orthanc's turn begins once the node is idle.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measurement import Measurement, measure_seconds
from benchmarks.orthanc import DicomEndpoint, start_comparison, write_series
from dicomnode.storage.catalogue import INSTANCES

STUDY_COUNT, IMAGES_PER_STUDY = 20, 250
IMAGE_COUNT = STUDY_COUNT * IMAGES_PER_STUDY
TARGETS = {1: "2.5×", 4: "2×"}  # by number of senders


def run_benchmark() -> Iterator[Measurement]:
    """Yield a row for each number of senders. Times are wall-clock seconds per image."""
    return map(compare_store, TARGETS)


def compare_store(sender_count: int) -> Measurement:
    with start_comparison() as comparison:
        directories = [comparison.temp_directory / f"study {n:02}" for n in range(STUDY_COUNT)]
        for directory in directories:
            write_series(directory, IMAGES_PER_STUDY)
        shares = [directories[sender::sender_count] for sender in range(sender_count)]
        ours_seconds = _measure_store(comparison.ours, shares)
        comparison.node.wait_until(lambda txn: INSTANCES.count(txn) == IMAGE_COUNT, 0)
        comparison.wait_until_idle()
        peer_seconds = _measure_store(comparison.theirs, shares)
    return Measurement(
        f"C-STORE of a 512² CT image, {sender_count} sending at once",
        ours_seconds / IMAGE_COUNT,
        "Orthanc",
        peer_seconds / IMAGE_COUNT,
        TARGETS[sender_count],
        f"mean of {IMAGE_COUNT:,}; each image on disk before Success",
    )


def _measure_store(server: DicomEndpoint, shares: list[list[Path]]) -> float:
    def send_all() -> None:
        with ThreadPoolExecutor(len(shares)) as pool:
            list(pool.map(lambda directories: server.store_files(*directories), shares))
        os.sync()

    os.sync()  # or the server's first fsync would pay for earlier writes
    return measure_seconds(send_all)

"""From a whole study to its summary in Orthanc, on an idle node and during a backfill.

Orthanc forwards each study by the shipped script. A study is whole when its quiet period ends. The
clock stops when the node has recorded Orthanc's acknowledgement of the summary, which is sent
first; the note gives the time until five cards and the KOS are stored too. Figures are medians.

The marked study is a real chest CT of 143 JPEG-LS slices, with a synthetic mark on its nodule. Its
prior is a copy a year older, either in Orthanc alone or already on the node. The backfill is that
of the `backfill` benchmark, from a second Orthanc on the same cores, with no rate limit.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from pydicom.uid import generate_uid

from benchmarks import chest_archive
from benchmarks.copies import copy_marked_ct, copy_petct, copy_series
from benchmarks.measurement import Measurement, format_duration
from dicomnode.storage import job_queue, outbox
from dicomnode.storage.tables import Txn
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.routing.helpers import FORWARD_SCRIPT, create_modalities, format_rule
from tests.running_node import RunningNode
from tests.web.console_page import NLST_NODULE

CARD_COUNT = 5
RUN_COUNT = int(os.environ.get("DICOMNODE_BENCH_RUNS", "3"))
BACKFILL_SCAN_COUNT = 9 * RUN_COUNT  # enough to outlast the runs
QUIET_SECONDS = 2
PRIOR_DATE = "19980102"
MARK, STORED_PRIOR, FETCHED_PRIOR, PETCT = KINDS = (
    "A mark",
    "A mark whose prior is on the node",
    "A mark whose prior is in the PACS",
    "A PET-CT",
)


@dataclass(frozen=True)
class Site:
    node: RunningNode
    pacs: Orthanc
    studies: dict[str, list[tuple[str, Path]]]  # the UID and directory of those to send, by kind


def run_benchmark() -> Iterator[Measurement]:
    with start_site(2 * RUN_COUNT + 1) as site:
        for kind in KINDS:  # the workers load their code
            measure_answer(site, kind)
        for kind in KINDS:
            yield measure_kind(site, kind, is_idle=True)
        with start_backfill(site.node):
            for kind in KINDS:
                yield measure_kind(site, kind, is_idle=False)


@contextmanager
def start_site(study_count: int) -> Iterator[Site]:
    """Yield a running node and PACS, with `study_count` studies of each kind ready to send."""
    with (
        TemporaryDirectory() as name,
        chest_archive.start_chest_archive(BACKFILL_SCAN_COUNT) as archive,
    ):
        directory = Path(name)
        studies = {k: [_copy_study(directory, k) for _ in range(study_count)] for k in KINDS}
        for _ in range(CARD_COUNT):
            copy_marked_ct(directory / "stored", NLST_NODULE)
            copy_petct(directory / "stored")
        with Orthanc(directory / "orthanc") as pacs:  # the script forwards only later arrivals
            pacs.upload(*(directory / "archived").iterdir())
        settings = (
            format_peer_settings("PACS", pacs.port)
            + format_peer_settings(archive.ae_title, archive.port)
            + format_rule("PACS", f"count = {CARD_COUNT}")
        )
        options = {"quiet_seconds": QUIET_SECONDS, "workers": 2, "detection": True}
        with RunningNode(directory / "node", settings, **options) as node:
            node.run_command("import", directory / "stored")
            node.wait_until_idle()
            pacs.lua, pacs.modalities = FORWARD_SCRIPT, create_modalities(node.port)
            with pacs:
                yield Site(node, pacs, studies)


@contextmanager
def start_backfill(node: RunningNode) -> Iterator[None]:
    """Yield once a detection job is queued. The backfill must outlast the block."""
    node.wait_until_idle()
    arguments = chest_archive.format_backfill_arguments(BACKFILL_SCAN_COUNT)
    command = [sys.executable, "-m", "dicomnode", *arguments, "--config", node.config]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            node.wait_until(lambda txn: job_queue.find_next_detection_job(txn, ()))
            yield
            assert process.poll() is None, "the backfill ended before the measurements did"
        finally:
            process.terminate()


def measure_kind(site: Site, kind: str, is_idle: bool) -> Measurement:
    runs = []
    for _ in range(RUN_COUNT):
        if is_idle:
            site.node.wait_until_idle()
        runs.append(measure_answer(site, kind))
    summary_times, answer_times, has_priors = zip(*runs, strict=True)
    note = (
        f"slowest {format_duration(max(summary_times))}; whole answer "
        f"{format_duration(statistics.median(answer_times))}; "
        f"{sum(has_priors)} of {RUN_COUNT} show a prior"
    )
    name, target = (
        kind if is_idle else f"{kind}, during a backfill",
        "6 s" if kind == PETCT else "3 s",
    )
    return Measurement(name, statistics.median(summary_times), target=target, note=note)


def measure_answer(site: Site, kind: str) -> tuple[float, float, bool]:
    """Return the seconds to the first summary and to its KOS, and whether it shows a prior."""
    (uid, directory), whole_time, summary_time = site.studies[kind].pop(), inf, inf
    deliveries = []

    def is_sent(txn: Txn) -> bool:
        nonlocal whole_time, summary_time
        if (job := job_queue.find_job(txn, "study", uid)) and job.live:
            whole_time = job.due
        rows = outbox.list_study_deliveries(txn, uid)
        deliveries[:] = (row for row in rows if row.locator.study_uid == uid)
        if not deliveries:
            return False
        if deliveries[0].sent or outbox.OUTBOX.require(txn, deliveries[0].id).acknowledged_count:
            summary_time = min(summary_time, time.time())
        return bool(deliveries[0].sent)

    site.pacs.upload(*directory.rglob("*.dcm"))
    site.node.wait_until(is_sent)
    delivery = deliveries[0]
    assert len(delivery.card_uids) == CARD_COUNT
    return summary_time - whole_time, delivery.sent - whole_time, delivery.trigger.has_prior


def _copy_study(directory: Path, kind: str) -> tuple[str, Path]:
    """Write a study to send, and any prior of it under "stored" or "archived"."""
    output_directory, patient_id = Path(mkdtemp(dir=directory)), generate_uid()
    if kind == PETCT:
        return copy_petct(output_directory), output_directory
    if kind != MARK:
        prior_directory = directory / ("stored" if kind == STORED_PRIOR else "archived")
        attributes = {"PatientID": patient_id, "StudyDate": PRIOR_DATE}
        copy_series("ct/nlst-sybil/ct", prior_directory, generate_uid(), **attributes)
    return copy_marked_ct(output_directory, NLST_NODULE, PatientID=patient_id), output_directory

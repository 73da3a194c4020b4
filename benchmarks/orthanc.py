"""A node and an Orthanc side by side, driven by the same DCMTK commands.

Both keep their default durability, and both sides of every connection have TCP_NODELAY.
"""

import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import pydicom
from pydicom.uid import generate_uid

from benchmarks.measurement import Measurement
from dicomnode.storage.job_queue import count_awaited_jobs
from tests.network.helpers import format_peer_settings
from tests.orthanc import DCMTK_AE_TITLES, Orthanc
from tests.ports import find_free_port
from tests.prerequisites import DATA_DIRECTORY, require_program
from tests.running_node import RunningNode, run_dcmtk

MAX_PDU_BYTES = 131072  # that DCMTK, and so Orthanc, can do
MOVE_DESTINATION = "STORESCP"
ROUNDS = 5


@dataclass(frozen=True)
class DicomEndpoint:
    ae_title: str
    port: int

    def run_dcmtk(self, tool: str, *arguments: object) -> str:
        endpoint = ("-aec", self.ae_title, "127.0.0.1", self.port)
        process = run_dcmtk(tool, "--max-pdu", MAX_PDU_BYTES, *endpoint, *arguments)
        return process.stdout + process.stderr

    def store_files(self, *directories: Path, options: Sequence[str] = ()) -> None:
        self.run_dcmtk("storescu", "--required", "--scan-directories", *options, *directories)


@dataclass(frozen=True)
class ServerComparison:
    temp_directory: Path
    node: RunningNode
    ours: DicomEndpoint
    theirs: DicomEndpoint
    move_port: int  # of MOVE_DESTINATION

    def wait_until_idle(self) -> None:
        self.node.wait_until(lambda txn: not count_awaited_jobs(txn))

    @contextmanager
    def run_move_destination(self, directory: Path) -> Iterator[None]:
        """Run a storescp that accepts every transfer syntax, and writes to `directory`."""
        directory.mkdir(exist_ok=True)
        options = ["--accept-all", "--bit-preserving", "--max-pdu", MAX_PDU_BYTES, "-od", directory]
        command = [require_program("storescp"), *map(str, options), str(self.move_port)]
        with subprocess.Popen(command, env=os.environ | {"TCP_NODELAY": "1"}) as process:
            try:
                while run_dcmtk("echoscu", "127.0.0.1", self.move_port, check=False).returncode:
                    assert process.poll() is None, "storescp did not start"
                yield
            finally:
                process.terminate()

    def measure_both(
        self, name: str, measure: Callable[[DicomEndpoint], float], target: str, note: str = ""
    ) -> Measurement:
        """Time each server in turn, once the node has finished indexing, and take the medians."""
        times: dict[DicomEndpoint, list[float]] = {self.ours: [], self.theirs: []}
        for _ in range(ROUNDS):
            for server, samples in times.items():
                self.wait_until_idle()
                samples.append(measure(server))
        ours_s, peer_s = map(statistics.median, times.values())
        return Measurement(name, ours_s, "Orthanc", peer_s, target, note)


@contextmanager
def start_comparison(data_directory: Path | None = None) -> Iterator[ServerComparison]:
    """Start both servers: empty, or with what an earlier run stored in `data_directory`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = data_directory or Path(temp_directory)
        move_port = find_free_port()
        peers = format_peer_settings(MOVE_DESTINATION, move_port)
        peers += "".join(map(format_peer_settings, DCMTK_AE_TITLES))
        node = RunningNode(directory / "node", peers, quiet_seconds=5, detection=True)
        _defer_detection(node.config)
        options = {"MaximumPduLength": MAX_PDU_BYTES, "StorageAccessOnFind": "Never"}
        with (
            node,
            Orthanc(directory / "orthanc", {MOVE_DESTINATION: move_port}, **options) as orthanc,
        ):
            ours, theirs = (
                DicomEndpoint("DICOMNODE", node.port),
                DicomEndpoint(orthanc.ae_title, orthanc.port),
            )
            yield ServerComparison(Path(temp_directory), node, ours, theirs, move_port)


def _defer_detection(config: Path) -> None:
    hour = (datetime.now().hour + 12) % 24
    section = f'[detection]\nhours = "{hour:02}:00-{hour:02}:30"\n'
    config.write_text(config.read_text().replace("[detection]\n", section))


@cache
def read_slices(scan_name: str = "crlm-1004") -> list[pydicom.Dataset]:
    """Return the slices of a real CT; by default, uncompressed ones of 512 × 512."""
    paths = sorted((DATA_DIRECTORY / "ct" / scan_name).glob("*.dcm"))
    return [pydicom.dcmread(path) for path in paths]


def write_series(
    directory: Path, count: int, slices: Sequence[pydicom.Dataset] = ()
) -> pydicom.Dataset:
    """Write `slices`, or else `read_slices()`, repeatedly as a new study. Return the last one."""
    directory.mkdir(parents=True, exist_ok=True)
    study, series = generate_uid(), generate_uid()
    for number, image in enumerate(islice(cycle(slices or read_slices()), count)):
        image.StudyInstanceUID, image.SeriesInstanceUID = study, series
        image.SOPInstanceUID, image.InstanceNumber = generate_uid(), number
        image.ImagePositionPatient[2] = number
        image.save_as(directory / f"{number:04}.dcm", enforce_file_format=True)
    return deepcopy(image)

"""A chest CT of 300 slices, from its stored files to its indexed detections."""

import resource
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from pydicom.uid import generate_uid

from benchmarks.copies import copy_series
from benchmarks.cpu_time import get_tree_cpu_seconds
from benchmarks.measurement import Measurement
from dicomnode.indexing.file_import import FileImport
from dicomnode.settings.sections import IndexSettings
from dicomnode.storage.cases import list_study_detections
from tests.local_node import LocalNode, start_local_node

SLICE_COUNT = 300


def run_benchmark() -> Iterator[Measurement]:
    """Times are the CPU time of the node and all its workers, and so those of one core."""
    options = {"detection": {"enabled": True}, "dicom": {"quiet_seconds": 3600}}
    with TemporaryDirectory() as name:
        directory = Path(name)
        with start_local_node(
            directory / "data", methods=IndexSettings().methods, **options
        ) as node:
            _measure_indexing(node, directory, 80, decompress=True)  # starts the workers
            results = {
                encoding: _measure_indexing(node, directory, SLICE_COUNT, encoding != "JPEG-LS")
                for encoding in ("uncompressed", "JPEG-LS")
            }
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    for encoding, (seconds, count) in results.items():
        note = f"{count} detections; at most {peak_gb:.1f} GB in a worker"
        yield Measurement(f"{SLICE_COUNT} slices, {encoding}", seconds, target="6 s", note=note)


def _measure_indexing(
    node: LocalNode, directory: Path, slice_count: int, decompress: bool
) -> tuple[float, int]:
    uid, importer = generate_uid(), FileImport(node.node, live=False)
    copy_series("ct/nlst-sybil/ct", directory / uid, uid, slice_count, decompress=decompress)
    for path in (directory / uid).iterdir():
        importer.import_file(path)
    start_seconds = get_tree_cpu_seconds(psutil.Process())
    importer.finish()
    node.wait_until_idle()
    with node.store.read() as txn:
        return get_tree_cpu_seconds(psutil.Process()) - start_seconds, len(
            list_study_detections(txn, uid)
        )

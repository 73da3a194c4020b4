"""One marked lesion, tracked into a stored prior of 300 slices."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

from pydicom.uid import generate_uid

from benchmarks.copies import copy_series
from benchmarks.measurement import Measurement
from dicomnode.indexing.file_import import FileImport
from dicomnode.indexing.track_matching import run_searches
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.storage.cases import list_study_detections, list_study_stacks
from dicomnode.tracks.planning import PlannedSearch
from tests.local_node import LocalNode, start_local_node

SLICE_COUNT = 300


def run_benchmark() -> Iterator[Measurement]:
    """Times are the CPU time of the worker's function, from the stored files to the match."""
    options = {"detection": {"enabled": True}, "dicom": {"quiet_seconds": 3600}}
    with TemporaryDirectory() as name, start_local_node(Path(name) / "data", **options) as node:
        for encoding in ("uncompressed", "JPEG-LS"):
            uids = [_store_copy(node, Path(name), encoding != "JPEG-LS") for _ in range(2)]
            with node.store.read() as txn:
                [source], [prior] = (list_study_stacks(txn, uid) for uid in uids)
                lesion = list_study_detections(txn, uids[0])[0].case
                reader = InstanceReader.from_stacks(node.store, txn, source, prior)
            searches = [(PlannedSearch("", "", lesion, None), source)]
            if encoding == "uncompressed":  # loads the networks and the compiled code
                run_searches(searches, [prior], reader)
            start_seconds = process_time()
            [result] = run_searches(searches, [prior], reader)
            seconds = process_time() - start_seconds
            yield Measurement(f"One lesion, {encoding}", seconds, target="2 s", note=result.status)


def _store_copy(node: LocalNode, directory: Path, decompress: bool) -> str:
    uid, importer = generate_uid(), FileImport(node.node, live=False)
    copy_series("ct/nlst-sybil/ct", directory / uid, uid, SLICE_COUNT, decompress=decompress)
    for path in (directory / uid).iterdir():
        importer.import_file(path)
    importer.finish()
    node.wait_until_idle()
    return uid

"""An Orthanc that holds unmarked chest CTs of 300 slices of 512², one study a day. It is cached.

The uncompressed archive repeats nine real chests: one as scanned, and eight that are resampled.
The JPEG-LS archive repeats the first, since resampled slices would decode faster than real ones.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydicom import Dataset
from pydicom.uid import generate_uid

from benchmarks.copies import copy_series
from benchmarks.search_vectors import CACHE_DIRECTORY
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, save_datasets
from retrieval import Box, Volume
from retrieval.cases.nifti import read_nifti
from retrieval.lesion.sampling import AIR_HU, sample_box
from tests.orthanc import Orthanc
from tests.prerequisites import DATA_DIRECTORY

AE_TITLE = "ARCHIVE"
SLICE_COUNT, SIDE_PIXELS = 300, 512
_FIRST_DAY = date(2020, 1, 1)


@contextmanager
def start_chest_archive(scan_count: int, is_compressed: bool = False) -> Iterator[Orthanc]:
    """Yield the archive, once it holds at least `scan_count` scans."""
    directory = CACHE_DIRECTORY / f"chests-{'jpeg-ls' if is_compressed else 'uncompressed'}"
    with Orthanc(directory, {"DICOMNODE": 1}, ae_title=AE_TITLE, SyncStorageArea=False) as pacs:
        for number in range(scan_count):
            if not (done_path := directory / f"{number}.done").exists():
                _upload_scan(pacs, number, is_compressed)
                done_path.touch()
        yield pacs


def format_backfill_arguments(scan_count: int) -> list[str]:
    """Return the command that backfills the first `scan_count` scans with no rate limit."""
    days = "--from", _format_day(0), "--to", _format_day(scan_count - 1)
    return ["backfill", AE_TITLE, *days, "--rate", "0", "--json"]


def _format_day(number: int) -> str:
    return f"{_FIRST_DAY + timedelta(number):%Y%m%d}"


def _upload_scan(pacs: Orthanc, number: int, is_compressed: bool) -> None:
    for study_id in pacs.call_rest(
        "/tools/find", {"Level": "Study", "Query": {"StudyDate": _format_day(number)}}
    ):
        pacs.call_rest(f"/studies/{study_id}", method="DELETE")  # of an interrupted upload
    paths = [None, *sorted((DATA_DIRECTORY / "chest-scans" / "images").iterdir())]
    path = None if is_compressed else paths[number % len(paths)]
    with TemporaryDirectory() as name, ThreadPoolExecutor(2) as executor:
        directory, day = Path(name), _format_day(number)
        if path:
            save_datasets(_build_resampled_series(path, number), directory)
        else:
            source, uid, decompress = "ct/nlst-sybil/ct", generate_uid(), not is_compressed
            copy_series(source, directory, uid, SLICE_COUNT, decompress=decompress, StudyDate=day)
        list(executor.map(pacs.upload, directory.iterdir()))


def _build_resampled_series(path: Path, number: int) -> list[Dataset]:
    study = SyntheticStudy.from_name(f"Chest{number:03}", date=_format_day(number))
    return build_ct_series(_resample_chest(path), study)


@cache
def _resample_chest(path: Path) -> Volume:
    """Return the scan with a margin of air, in a square field of view."""
    ct = read_nifti(path)
    widths_mm = np.array([*[max(ct.bounds.widths[:2]) + 20] * 2, ct.bounds.widths[2]])
    box = Box(ct.bounds.centre - widths_mm / 2, ct.bounds.centre + widths_mm / 2)
    shape = SLICE_COUNT, SIDE_PIXELS, SIDE_PIXELS
    steps_mm = widths_mm / shape[::-1]
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.diag(steps_mm)[:, ::-1], box.low + steps_mm / 2])
    return Volume(np.nan_to_num(sample_box(ct, box, shape), nan=AIR_HU).astype(np.int16), affine)

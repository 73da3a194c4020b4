"""Study C-FIND among 10,000 synthetic studies, and retrieval of real series, against Orthanc.

The first run fills both servers, which takes minutes. They are kept for later runs. Each figure is
the median of five rounds, in which the servers take turns. A retrieve is timed from the start of
getscu or movescu to its exit, with its writing of the files. Each server sends what it has stored
just before, and from the second round on has its files in the page cache.
"""

import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset, dcmread

from benchmarks.measurement import Measurement, measure_seconds
from benchmarks.orthanc import (
    MOVE_DESTINATION,
    DicomEndpoint,
    ServerComparison,
    read_slices,
    start_comparison,
    write_series,
)
from benchmarks.search_vectors import CACHE_DIRECTORY
from dicomnode.dicom.building import build_dataset
from dicomnode.storage.job_queue import end_quiet_period
from dicomnode.storage.store import FORMAT_VERSION
from dicomnode.synthetic.datasets import derive_uid
from tests.network.helpers import create_images

STUDY_COUNT = 10_000
STUDIES_PER_PATIENT = 4
DAYS = 1000
SERIES_IMAGES = 200

_FIRST_DAY = date(2022, 1, 1)
_RETURN_KEYS = (  # the columns of a viewer's list of studies
    "StudyInstanceUID",
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "AccessionNumber",
    "StudyDescription",
    "ModalitiesInStudy",
)


def _get_study_attributes(number: int) -> dict[str, str]:
    patient = number // STUDIES_PER_PATIENT
    return {
        "StudyInstanceUID": derive_uid("archive", number),
        "PatientName": f"Synthetic{patient:04}^Case{patient:04}",
        "PatientID": f"SYN{patient:04}",
        "AccessionNumber": f"A{number:05}",
        "StudyDate": _format_day(number),
    }


def _format_day(number: int) -> str:
    return f"{_FIRST_DAY + timedelta(number % DAYS):%Y%m%d}"


def _format_month_range(number: int) -> str:
    first = number % (DAYS - 30)
    return f"{_format_day(first)}-{_format_day(first + 29)}"


# By kind: the keyword, its key for a study's number, the matches, and the queries in a round.
_KINDS: dict[str, tuple[str, Callable[[int], str], int, int]] = {
    "accession number": (
        "AccessionNumber",
        lambda n: _get_study_attributes(n)["AccessionNumber"],
        1,
        300,
    ),
    "patient ID": ("PatientID", lambda n: _get_study_attributes(n)["PatientID"], 4, 200),
    "start of a name": (
        "PatientName",
        lambda n: _get_study_attributes(n)["PatientName"][:13] + "*",
        4,
        20,
    ),
    "part of a name": (
        "PatientName",
        lambda n: f"*{_get_study_attributes(n)['PatientName'][-8:]}*",
        4,
        20,
    ),
    "one day": ("StudyDate", _format_day, 10, 100),
    "30 days": ("StudyDate", _format_month_range, 300, 5),
    "no key": ("PatientName", lambda _: "", STUDY_COUNT, 1),
}


def run_benchmark() -> Iterator[Measurement]:
    """Yield a row for each kind of query and of retrieve. Times are wall-clock seconds."""
    archive = CACHE_DIRECTORY / f"archive-{STUDY_COUNT}-{FORMAT_VERSION}"
    if not (archive / "filled").exists():
        _populate_archive(archive)
    with start_comparison(archive) as comparison:
        yield from _compare_finds(comparison)
    with start_comparison() as comparison:
        yield from compare_retrieves(comparison)


def _populate_archive(archive: Path) -> None:
    shutil.rmtree(archive, ignore_errors=True)
    image = create_images("archive", count=1, size=4)[0]
    image.SOPClassUID = "1.2.840.10008.5.1.4.1.1.7"  # Secondary Capture: nothing to index
    with start_comparison(archive) as comparison:
        for number in range(STUDY_COUNT):
            image.update(_get_study_attributes(number))
            image.SeriesInstanceUID = derive_uid("archive series", number)
            image.SOPInstanceUID = derive_uid("archive image", number)
            image.save_as(comparison.temp_directory / f"{number}.dcm", enforce_file_format=True)
        for server in (comparison.ours, comparison.theirs):
            server.store_files(comparison.temp_directory)
        comparison.wait_until_idle()
    (archive / "filled").touch()


def _compare_finds(comparison: ServerComparison) -> Iterator[Measurement]:
    rng = random.Random(0)
    for kind, (keyword, get_key, matches, count) in _KINDS.items():
        queries = [comparison.temp_directory / f"{kind} {index}.dcm" for index in range(count)]
        for path in queries:
            keys = dict.fromkeys(_RETURN_KEYS, "") | {keyword: get_key(rng.randrange(STUDY_COUNT))}
            query = build_dataset(QueryRetrieveLevel="STUDY", **keys)
            query.save_as(path, implicit_vr=False, little_endian=True)
        ours, theirs = (
            _find_study_uids(comparison.temp_directory, queries[0], s)
            for s in (comparison.ours, comparison.theirs)
        )
        assert ours == theirs, kind
        assert len(ours) == matches, kind
        yield comparison.measure_both(
            f"Study C-FIND among {STUDY_COUNT:,}, by {kind}",
            partial(_measure_find, queries),
            target="2×",
            note=f"{matches:,} found; mean of {count} by one findscu, with its start",
        )


def _find_study_uids(temp_directory: Path, query: Path, server: DicomEndpoint) -> set[str]:
    directory = temp_directory / f"{query.stem} {server.ae_title}"
    directory.mkdir()
    server.run_dcmtk("findscu", "--study", "--extract", "--output-directory", directory, query)
    return {dcmread(path).StudyInstanceUID for path in directory.iterdir()}


def _measure_find(queries: list[Path], server: DicomEndpoint) -> float:
    return measure_seconds(
        lambda: server.run_dcmtk("findscu", "--study", "--quiet", *queries)
    ) / len(queries)


class _StoredSeries(NamedTuple):
    study_uid: str
    uid: str
    image_count: int


def compare_retrieves(comparison: ServerComparison) -> Iterator[Measurement]:
    directory = comparison.temp_directory / "series"

    def store_series(count: int, slices: Sequence[Dataset], *options: str) -> _StoredSeries:
        last = write_series(directory, count, slices)
        for server in (comparison.ours, comparison.theirs):
            server.store_files(directory, options=options)
        shutil.rmtree(directory)
        with comparison.node.open_store() as store, store.write() as txn:
            end_quiet_period(txn, last.StudyInstanceUID)
        return _StoredSeries(last.StudyInstanceUID, last.SeriesInstanceUID, count)

    def compare_get(name: str, series: _StoredSeries, target: str = "") -> Measurement:
        command = ("getscu", "--bit-preserving", "--output-directory", directory)
        measure = partial(_measure_retrieve, series, directory, command)
        return comparison.measure_both(f"C-GET of {name}", measure, target, "by getscu")

    def compare_move(name: str, series: _StoredSeries) -> Measurement:
        command = ("movescu", "--move", MOVE_DESTINATION)
        measure = partial(_measure_retrieve, series, directory, command)
        with comparison.run_move_destination(directory):
            return comparison.measure_both(f"C-MOVE of {name}", measure, "", "to storescp")

    name = f"a series of {SERIES_IMAGES} 512² CT images"
    series = store_series(SERIES_IMAGES, read_slices())
    yield compare_get(name, series, target="1.5×")
    yield compare_move(name, series)
    compressed = read_slices("nlst-sybil/ct"), "--propose-jls-lossless"
    yield compare_move(f"{name} in JPEG-LS", store_series(SERIES_IMAGES, *compressed))
    yield compare_get("50 JPEG-LS images, decompressed", store_series(50, *compressed))
    yield compare_get("500 images of 8 kB", store_series(500, [_resize_slice(64)]))
    yield compare_get("4 images of 32 MB", store_series(4, [_resize_slice(4096)]))


def _resize_slice(side: int) -> Dataset:
    """Return a real slice, subsampled or enlarged to `side` × `side`."""
    image = deepcopy(read_slices()[0])
    indices = np.arange(side) * image.Rows // side
    image.PixelData = image.pixel_array[np.ix_(indices, indices)].tobytes()
    image.Rows = image.Columns = side
    return image


def _measure_retrieve(
    series: _StoredSeries, directory: Path, command: Sequence[Any], server: DicomEndpoint
) -> float:
    directory.mkdir(exist_ok=True)
    keys = [
        *("--key", "QueryRetrieveLevel=SERIES"),
        *("--key", f"StudyInstanceUID={series.study_uid}"),
        *("--key", f"SeriesInstanceUID={series.uid}"),
    ]
    elapsed_seconds = measure_seconds(lambda: server.run_dcmtk(*command, "--study", *keys))
    assert len(list(directory.iterdir())) == series.image_count
    shutil.rmtree(directory)
    return elapsed_seconds

"""Extracts the findings of a large import in worker processes, ahead of its commits.

Linking extracts whatever is missing, so this changes only the speed of an import, and how long it
holds the write lock.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, compress
from os import process_cpu_count

from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.labels.report_findings import extract_findings
from dicomnode.reports.model import Report
from dicomnode.storage import reports
from dicomnode.storage.patients import list_studies_with_id
from dicomnode.storage.report_links import Extraction
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn

MIN_REPORT_COUNT = 500  # fewer take less time than the start of a worker

_REPORTS_PER_TASK = 100
_MAX_WORKER_COUNT = 2  # which outpace the thread that commits


class ExtractionPool:
    def __init__(self, store: Store) -> None:
        self._store, self._report_count = store, 0
        worker_count = min(process_cpu_count() or 1, _MAX_WORKER_COUNT)
        self._workers, self._threads = WorkerPool(worker_count), ThreadPoolExecutor(worker_count)

    def submit_reports(self, batch: Sequence[Report]) -> Iterable[Extraction | None]:
        """Start extracting, and return the `extractions` for `ReportIntake.receive_batch`."""
        self._report_count += len(batch)
        if self._report_count < MIN_REPORT_COUNT:
            return ()
        chunks = batched(batch, _REPORTS_PER_TASK, strict=False)
        return chain.from_iterable(self._threads.map(self._extract_chunk, chunks))

    def close(self) -> None:
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)

    def _extract_chunk(self, chunk: Sequence[Report]) -> list[Extraction | None]:
        with self._store.read() as txn:
            extension = reports.get_vocabulary_extension(txn)
            flags = [_is_likely_linked(txn, report) for report in chunk]
        selected = list(compress(chunk, flags))
        results = iter(self._workers.call(extract_reports, selected, extension) if selected else [])
        return [next(results) if flag else None for flag in flags]


def extract_reports(batch: Sequence[Report], vocabulary_extension: str) -> list[Extraction]:
    """Runs in a worker."""
    from dicomnode.reports.vocabulary import parse_vocabulary  # slow to import

    vocabulary = parse_vocabulary(vocabulary_extension)
    return [extract_findings(report, vocabulary) for report in batch]


def _is_likely_linked(txn: Txn, report: Report) -> bool:
    """Return whether `report` is new, and about a stored study or a biopsy of its patient."""
    studies = list_studies_with_id(txn, report.patient.patient_id)
    if report.kind == "radiology":
        number = report.accession_number
        studies = [study for study in studies if study.attributes.get("AccessionNumber") == number]
    return bool(studies) and not reports.list_report_ids(
        txn, "digest", reports.compute_report_digest(report)
    )

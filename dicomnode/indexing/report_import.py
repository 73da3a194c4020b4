"""Imports report files from disk, through the same intake as MLLP."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, pairwise
from operator import itemgetter
from pathlib import Path

from dicomnode.indexing.report_extraction import ExtractionPool
from dicomnode.indexing.report_intake import REPORTS_PER_COMMIT, ReportIntake
from dicomnode.reports.files import read_report_files
from dicomnode.reports.model import ReportBatch
from retrieval.progress import ProgressCallback, ignore_progress, track_items


def import_report_files(
    intake: ReportIntake,
    paths: Sequence[Path],
    default_charset: str,
    progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Store the reports and merges in `paths`. Return what is skipped, each with its cause."""
    files = groupby(read_report_files(paths, default_charset), itemgetter(0))
    tracked_files = track_items(files, "Reading reports", progress, len(paths))
    batches = _join_batches(chain.from_iterable(parts for _, parts in tracked_files))
    skipped = []
    with closing(ExtractionPool(intake.store)) as pool:
        submitted = ((batch, pool.submit_reports(batch.reports)) for batch in batches)
        # One batch ahead, so that its findings are extracted while the previous one is stored.
        for (batch, extractions), _ in pairwise(chain(submitted, [(ReportBatch(), ())])):
            intake.receive_batch(batch, extractions)
            skipped += batch.skipped
    return skipped


def _join_batches(parts: Iterable[tuple[Path, ReportBatch]]) -> Iterator[ReportBatch]:
    """Join small batches, so that they share a commit. A merge ends its batch."""
    pending = ReportBatch()
    for path, batch in parts:
        pending.skipped += (f"{path}: {cause}" for cause in batch.skipped)
        pending.reports += batch.reports
        pending.merges += batch.merges
        if pending.merges or len(pending.reports) >= REPORTS_PER_COMMIT:
            yield pending
            pending = ReportBatch()
    yield pending

"""The first stage of a backfill: records the studies that may contain cases."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import batched
from pathlib import Path

from dicomnode.backfill import archives
from dicomnode.backfill.study_search import MatchesByUid, SplittableQuery
from dicomnode.backfill.throttle import Throttle
from dicomnode.dicom.files import DicomFile, find_dicom_files, identify_files
from dicomnode.dicom.values import get_date, get_integer, get_string
from dicomnode.imaging.model import Diagnostic
from dicomnode.node import Node
from dicomnode.storage.backfills import (
    ArchiveFile,
    ArchiveSeries,
    BackfillRequest,
    BackfillState,
    PendingStudy,
    make_archive_key,
)
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.store import Store
from retrieval.progress import ProgressCallback

_TARGET_MATCH_COUNT = 200  # per query; the date span adapts to reach it
_MAX_SPAN_DAYS = 3650
_MAX_UNDATED_QUERY_STUDIES = 10_000  # a larger PACS is not queried without a date range
_FILES_PER_COMMIT = 256
_MAX_FULLY_LISTED_STUDIES = 5000  # by a survey, which then lists one span in `_SURVEY_STRIDE`
_SURVEY_STRIDE = 29  # no multiple of 7, so that single days cover the whole week


def iterate_candidate_studies(matches: MatchesByUid) -> Iterator[PendingStudy]:
    """Yield the studies that may contain cases: all, if the PACS omits ModalitiesInStudy."""
    for uid, study in matches.items():
        modalities = archives.get_study_modalities(study)
        if archives.is_literal_key(uid) and (
            not modalities or archives.may_contain_cases(modalities)
        ):
            series_count = get_integer(study, "NumberOfStudyRelatedSeries")
            description = get_string(study, "StudyDescription")
            yield PendingStudy(uid, get_date(study, "StudyDate"), series_count, description)


def _count_other_studies(matches: MatchesByUid, are_dated: bool = True) -> int:
    """Count the studies without cases. An undated one may match every range of dates."""
    own = {u: m for u, m in matches.items() if bool(get_date(m, "StudyDate")) == are_dated}
    return len(own) - sum(1 for _ in iterate_candidate_studies(own))


def _adapt_span_days(span_days: int, match_count: int) -> int:
    is_dense = match_count > _TARGET_MATCH_COUNT
    return max(span_days // 2, 1) if is_dense else min(span_days * 2, _MAX_SPAN_DAYS)


def _create_pending_study(file: DicomFile) -> PendingStudy | None:
    if file.modality not in (*archives.MARK_MODALITIES, *archives.IMAGE_MODALITIES):
        return None
    return PendingStudy(file.study_uid, file.study_date, description=file.study_description)


def list_pacs_studies(
    store: Store, state: BackfillState, pacs: archives.PacsArchive, throttle: Throttle
) -> Iterator[tuple[int, int]]:
    """List from the last date backwards. Yields the number of days done, and their total."""
    first = state.request.first or archives.MIN_STUDY_DATE
    last = state.request.last or throttle.clock.now().date()
    with store.read() as txn:
        start = state.get_progress(txn).listed_from or last + timedelta(1)
    span_days = 1
    while start > first:
        throttle.wait()
        start, end = max(start - timedelta(span_days), first), start - timedelta(1)
        matches, truncated_dates = pacs.find_studies(SplittableQuery((start, end)))
        with store.write() as txn:
            state.add_studies(txn, iterate_candidate_studies(matches))
            for day in (start + timedelta(offset) for offset in range((end - start).days + 1)):
                message = f"its limit on C-FIND results may hide studies of {day}; raise the limit"
                problems = [Diagnostic(pacs.ae_title, message, problem=True)]
                owner = f"backfill {pacs.ae_title} {day}"
                set_diagnostics(txn, owner, problems if day in truncated_dates else ())
            state.add_to_counts(txn, failure_count=len(truncated_dates), scanned_count=len(matches))
            state.count_studies(txn, (), {"no_ct": _count_other_studies(matches)})
            state.set_progress(txn, listed_from=start)
        span_days = _adapt_span_days(span_days, len(matches))
        yield (last - start).days + 1, (last - first).days + 1
    with store.read() as txn:
        is_small = state.get_progress(txn).scanned_count <= _MAX_UNDATED_QUERY_STUDIES
    if state.request.includes_date(None) and is_small:
        matches = pacs.find_undated_studies()
        with store.write() as txn:
            state.add_studies(txn, iterate_candidate_studies(matches))
            state.count_studies(txn, (), {"no_ct": _count_other_studies(matches, are_dated=False)})


def list_directory_studies(store: Store, state: BackfillState, throttle: Throttle) -> Iterator[int]:
    """Read the header of each file that is not yet listed. Yields the number of listed files."""
    unreadable: dict[Path, str] = {}

    def record_skipped(path: Path, reason: str, problem: bool) -> None:
        if problem:
            unreadable[path] = f"{path}: {reason}".encode(errors="replace").decode()

    def is_new(path: Path) -> bool:
        with store.read() as txn:
            return not state.paths.has(txn, make_archive_key(path))

    paths = filter(is_new, find_dicom_files([Path(state.request.source)], record_skipped))
    for batch in batched(paths, _FILES_PER_COMMIT, strict=False):
        throttle.wait()
        files = list(identify_files(batch, record_skipped))
        with store.write() as txn:
            for file in files:
                if state.request.includes_date(file.study_date):
                    is_new_study = not state.has_study_files(txn, file.study_uid)
                    state.add_to_counts(txn, scanned_count=is_new_study)
                    state.add_studies(txn, filter(None, [_create_pending_study(file)]))
                state.add_file(txn, file)
            file_count = state.paths.count(txn)
        yield file_count
    with store.write() as txn:
        problems = [Diagnostic("backfill", text, problem=True) for text in unreadable.values()]
        set_diagnostics(txn, f"backfill {state.request.id}", problems)
        state.add_to_counts(txn, failure_count=len(problems))
        other_count = state.get_progress(txn).scanned_count - state.pending_studies.count(txn)
        state.count_studies(txn, (), {"no_ct": other_count})


@dataclass
class StudyListing:
    """A survey's listing, which is held in memory."""

    weights: dict[PendingStudy, int] = field(default_factory=dict)  # how many each stands for
    other_count: int = 0  # of studies that can contain no case


def sample_pacs_studies(
    request: BackfillRequest,
    pacs: archives.PacsArchive,
    throttle: Throttle,
    report_progress: ProgressCallback,
) -> StudyListing:
    """List a small PACS whole, and of a large one the latest studies and spans of the rest."""
    first, last = request.first or archives.MIN_STUDY_DATE, request.last or date.today()
    listing, end, span_days, match_count = StudyListing(), last, 1, 0
    while end >= first:
        throttle.wait()
        start = max(end - timedelta(span_days - 1), first)
        matches, _ = pacs.find_studies(SplittableQuery((start, end)))
        is_sampled = match_count > _MAX_FULLY_LISTED_STUDIES and matches and span_days < 7
        weight = (
            min(_SURVEY_STRIDE, ((end - first).days + 1) // span_days or 1) if is_sampled else 1
        )
        for study in iterate_candidate_studies(matches):
            listing.weights[study] = weight if study.study_date else 1
        listing.other_count += weight * _count_other_studies(matches)
        end, match_count = end - timedelta(weight * span_days), match_count + len(matches)
        span_days = _adapt_span_days(span_days, len(matches))
        day_count = (last - first).days + 1
        report_progress("Listing days", min((last - end).days, day_count), day_count)
    if request.includes_date(None) and match_count <= _MAX_FULLY_LISTED_STUDIES:
        matches = pacs.find_undated_studies()
        listing.weights |= dict.fromkeys(iterate_candidate_studies(matches), 1)
        listing.other_count += _count_other_studies(matches, are_dated=False)
    return listing


class _MemoryDirectoryIndex:
    def __init__(self) -> None:
        self._first_files: dict[str, dict[str, DicomFile]] = defaultdict(dict)  # by study, series
        self._files: dict[tuple[str, str], dict[str, ArchiveFile]] = defaultdict(dict)

    def add_file(self, file: DicomFile) -> None:
        self._first_files[file.study_uid].setdefault(file.series_uid, file)
        self._files[file.study_uid, file.series_uid][file.uid] = ArchiveFile.from_file(file)

    def list_series(self, study_uid: str) -> list[ArchiveSeries]:
        files = self._first_files[study_uid].items()
        return [ArchiveSeries.from_file(f, len(self._files[study_uid, uid])) for uid, f in files]

    def list_files(self, series: ArchiveSeries, *instance_uid: str) -> list[ArchiveFile]:
        files = self._files[series.study_uid, series.uid]
        return [files[uid] for uid in instance_uid or files if uid in files]


def scan_directory(
    node: Node, request: BackfillRequest, report_progress: ProgressCallback
) -> tuple[archives.DirectoryArchive, StudyListing]:
    """Read every header for a survey, since a directory's layout says nothing of its studies."""
    index, studies = _MemoryDirectoryIndex(), dict[str, PendingStudy | None]()
    files = identify_files(find_dicom_files([Path(request.source)]), lambda *_: None)
    for count, file in enumerate(files, 1):
        if request.includes_date(file.study_date):
            index.add_file(file)
            studies[file.study_uid] = studies.get(file.study_uid) or _create_pending_study(file)
        report_progress("Reading headers", count, None)
    weights = dict.fromkeys(filter(None, studies.values()), 1)
    return archives.DirectoryArchive(node, index), StudyListing(
        weights, len(studies) - len(weights)
    )

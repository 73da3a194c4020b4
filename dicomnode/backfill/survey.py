"""Samples an archive and predicts a backfill's cases, time and disk. It stores no instance."""

import random
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from io import BytesIO
from statistics import fmean

from pydicom import dcmread

from dicomnode.annotations.limits import check_encoded_limits
from dicomnode.backfill import listing
from dicomnode.backfill.archives import IMAGE_MODALITIES, MARK_MODALITIES, Archive, PacsArchive
from dicomnode.backfill.case_fetcher import may_contain_marks
from dicomnode.backfill.chest_selection import ChestSelector
from dicomnode.backfill.petct_selection import select_petct_series
from dicomnode.backfill.runner import listen_if_required
from dicomnode.backfill.throttle import Throttle
from dicomnode.indexing.pipeline import NICENESS
from dicomnode.jobs.worker_pool import WorkerPool, WorkerTaskError
from dicomnode.network.client import ConnectionLostError, RequestRefusedError
from dicomnode.network.remote_series import ExcludedStudyError
from dicomnode.node import Node
from dicomnode.settings.sections import WorkingHours
from dicomnode.storage.backfills import ArchiveSeries, BackfillRequest, PendingStudy
from dicomnode.util.errors import WorkerLostError, wrap_input_errors
from retrieval.errors import InputError
from retrieval.progress import ProgressCallback, ignore_progress

SAMPLE_STUDY_COUNT = 100
_MAX_SAMPLED_MARK_INSTANCES = 3  # per series
_MAX_INSTANCES_PER_SECOND = 100  # of a typical PACS, where no rate limits the backfill
_DEFAULT_IMAGE_BYTES = 530_000  # 512 × 512, uncompressed
_DETECTIONS_PER_CHEST = 2.0  # about one nodule, and one false positive
# By kind of study: the CPU time to index it, and what stays after its release.
_CPU_SECONDS = {"chest_cts": 6.0, "marked_studies": 2.0, "petct_studies": 10.0}
_RETAINED_BYTES = {"chest_cts": 1.5e6, "marked_studies": 1e6, "petct_studies": 25e6}


@dataclass(frozen=True)
class SurveyResult:
    """All but `sampled` are predictions for the whole request."""

    studies: int
    sampled: int
    found: dict[str, int]  # studies by kind; one may be of several
    skipped: dict[str, int]  # studies by cause
    cases: int
    images: int
    hours: float
    transfer_gb: float
    disk_gb: float  # once the cache is released
    peak_disk_gb: float
    free_disk_gb: float


@dataclass
class _StudySample:
    kinds: set[str] = field(default_factory=set)
    skip_cause: str = ""
    image_count: int = 0
    size: float = 0  # bytes
    selection_seconds: float = 0


def survey_archive(
    node: Node,
    request: BackfillRequest,
    throttle: Throttle,
    report_progress: ProgressCallback = ignore_progress,
) -> SurveyResult:
    """The survey keeps to the rate of `throttle`, and only its prediction to the hours."""
    hours, throttle = throttle.hours, Throttle(throttle.rate, clock=throttle.clock)
    with ExitStack() as stack:
        stack.enter_context(listen_if_required(node, request.source))
        workers = stack.enter_context(closing(WorkerPool(1, NICENESS)))
        archive: Archive
        if request.source in node.settings.peers:
            archive = pacs = PacsArchive(node, request.source, throttle.record_work)
            listed = listing.sample_pacs_studies(request, pacs, throttle, report_progress)
        else:
            archive, listed = listing.scan_directory(node, request, report_progress)
        studies, weights = _draw_sample(listed.weights)
        samples: list[_StudySample] = []
        for study in studies:
            report_progress("Sampling studies", len(samples), len(studies))
            throttle.wait()
            samples.append(_sample_study(archive, workers, study, node.settings.detection.enabled))
        report_progress("Sampling studies", len(samples), len(studies))
    return _extrapolate(node, request, listed, samples, weights, throttle.rate, hours)


def _draw_sample(weights: dict[PendingStudy, int]) -> tuple[list[PendingStudy], list[float]]:
    """Return studies, and the number of the archive's that each stands for."""
    studies, total = list(weights), sum(weights.values())
    if len(studies) <= SAMPLE_STUDY_COUNT:
        return studies, list(weights.values())
    drawn = Counter(random.Random(0).sample(studies, SAMPLE_STUDY_COUNT, counts=weights.values()))
    return list(drawn), [count * total / SAMPLE_STUDY_COUNT for count in drawn.values()]


def _sample_study(
    archive: Archive, workers: WorkerPool, study: PendingStudy, takes_chest_cts: bool
) -> _StudySample:
    start_time = time.monotonic()
    try:
        sample = _select_study_series(archive, workers, study, takes_chest_cts)
    except ExcludedStudyError:
        sample = _StudySample(skip_cause="excluded")
    except ConnectionLostError, RequestRefusedError:
        sample = _StudySample(skip_cause="refused")
    sample.selection_seconds = time.monotonic() - start_time
    return sample


def _select_study_series(
    archive: Archive, workers: WorkerPool, study: PendingStudy, takes_chest_cts: bool
) -> _StudySample:
    """Mirrors `CaseFetcher`, but assumes that marks are on the chest or else the longest CT."""
    all_series, _ = archive.list_series(study.study_uid, study.series_count)
    images = [series for series in all_series if series.modality in IMAGE_MODALITIES]
    cts = [series for series in images if series.modality == "CT"]
    sample, selector, selected = _StudySample(), ChestSelector(archive, workers), []
    if {series.modality for series in images} == IMAGE_MODALITIES:
        sample.kinds.add("petct_studies")
        selected = select_petct_series(archive, workers, images)
    elif not takes_chest_cts:
        sample.skip_cause = "detection_off"
    elif isinstance(chest := selector.select_series(cts, study.description, ()), ArchiveSeries):
        sample.kinds.add("chest_cts")
        selected = [chest]
    else:
        sample.skip_cause = chest
    marks = (series for series in all_series if series.modality in MARK_MODALITIES)
    if any(_has_marks(archive, workers, series) for series in marks):
        sample.kinds.add("marked_studies")
        selected = selected or sorted(cts, key=lambda series: series.instance_count or 0)[-1:]
        sample.skip_cause = ""
    for series in selected:
        uids = archive.list_ordered_uids(series)
        count = series.instance_count or len(uids)
        contents = archive.read_samples(series, [uids[len(uids) // 2]]) if uids else []
        sample.image_count += count
        sample.size += count * (len(contents[0]) if contents else _DEFAULT_IMAGE_BYTES)
    return sample


def _has_marks(archive: Archive, workers: WorkerPool, series: ArchiveSeries) -> bool:
    """Most SRs hold only text. Any other object that cannot be read is assumed to have marks."""
    sop_classes = archive.list_instances(series)
    uids = [uid for uid in sop_classes if may_contain_marks(sop_classes[uid])]
    if uids and (contents := archive.read_samples(series, uids[:_MAX_SAMPLED_MARK_INSTANCES])):
        with suppress(WorkerLostError, WorkerTaskError, InputError):
            return workers.call(_contain_marks, contents)
    return series.modality != "SR"


def _contain_marks(contents: Sequence[bytes]) -> bool:
    from dicomnode.annotations.reader import read_annotation  # only workers load it

    for content in contents:
        check_encoded_limits(content)
    with wrap_input_errors("a sample is unreadable"):
        return any(read_annotation(dcmread(BytesIO(c), force=True)).marks for c in contents)


def _extrapolate(
    node: Node,
    request: BackfillRequest,
    listed: listing.StudyListing,
    samples: Sequence[_StudySample],
    weights: Sequence[float],
    rate: float,
    hours: WorkingHours,
) -> SurveyResult:
    disk, is_pacs = node.settings.disk, request.source in node.settings.peers
    found, skipped, totals = (dict[str, float]() for _ in range(3))
    skipped["no_ct"] = listed.other_count

    def add(counts: dict[str, float], **amounts: float) -> None:
        counts.update({key: counts.get(key, 0) + amount for key, amount in amounts.items()})

    for sample, weight in zip(samples, weights, strict=True):
        add(found, **dict.fromkeys(sample.kinds, weight))
        add(skipped, **{sample.skip_cause: weight} if sample.skip_cause else {})
        is_released = disk.retention == "cases" or (is_pacs and sample.kinds == {"chest_cts"})
        retained_size = max((_RETAINED_BYTES[kind] for kind in sample.kinds), default=0)
        add(
            totals,
            images=weight * sample.image_count,
            size=weight * sample.size,
            kept_size=weight * (min(retained_size, sample.size) if is_released else sample.size),
            selection_seconds=weight * sample.selection_seconds,
            cpu_seconds=weight * sum(_CPU_SECONDS[kind] for kind in sample.kinds),
        )
    image_count, size, kept_size = (totals.get(key, 0) for key in ("images", "size", "kept_size"))
    fetch_seconds = totals.get("selection_seconds", 0)
    fetch_seconds += image_count / (rate or _MAX_INSTANCES_PER_SECOND)
    cpu_seconds = totals.get("cpu_seconds", 0) / node.settings.index.workers
    elapsed_hours = max(fetch_seconds, cpu_seconds) / 3600 / _compute_working_fraction(hours)
    cached_fraction = min(disk.keep_hours / elapsed_hours, 1) if elapsed_hours else 1
    case_count = sum(found.values()) + (_DETECTIONS_PER_CHEST - 1) * found.get("chest_cts", 0)
    return SurveyResult(
        studies=listed.other_count + sum(listed.weights.values()),
        sampled=len(samples),
        found={kind: round(found.get(kind, 0)) for kind in _CPU_SECONDS},
        skipped={cause: round(count) for cause, count in skipped.items() if count},
        cases=round(case_count),
        images=round(image_count),
        hours=round(elapsed_hours, 4),
        transfer_gb=round(size / 1e9, 4),
        disk_gb=round(kept_size / 1e9, 4),
        peak_disk_gb=round((kept_size + cached_fraction * (size - kept_size)) / 1e9, 4),
        free_disk_gb=round(shutil.disk_usage(node.store.directory).free / 1e9, 1),
    )


def _compute_working_fraction(hours: WorkingHours) -> float:
    """Return the fraction of a week's minutes that `hours` includes."""
    monday = datetime(2024, 1, 1)
    return fmean(hours.includes(monday + timedelta(minutes=m)) for m in range(7 * 24 * 60))

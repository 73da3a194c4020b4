"""Chooses the one series of a study on which to detect lung nodules, without fetching the others.

Descriptions only rule series out, or confirm the sole candidate. Otherwise a few images of each
candidate decide, so that an archive's language and missing attributes do not matter.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import log
from typing import Literal

from dicomnode.backfill.archives import Archive
from dicomnode.backfill.descriptions import BodyRegion, find_body_region, is_described_as_non_axial
from dicomnode.dicom.sop_classes import MULTI_FRAME_CT_CLASSES
from dicomnode.imaging.series_sample import SeriesEstimate, estimate_series
from dicomnode.jobs.worker_pool import WorkerPool, WorkerTaskError
from dicomnode.storage.backfills import ArchiveSeries
from dicomnode.util.errors import WorkerLostError
from retrieval.detection import MAX_SLICE_MM

type SkipCause = Literal["no_ct", "other_region", "no_lung", "unsuitable_series", "detection_off"]

SAMPLE_IMAGE_COUNT = 7
_MIN_IMAGE_COUNT = 20  # 100 mm in slices of `MAX_SLICE_MM`
_MIN_UNSAMPLED_IMAGE_COUNT = 60  # a chest in fewer images may have slices that are too thick
_MAX_SAMPLED_SERIES = 12
_MIN_LUNG_LENGTH_MM = 100.0  # an abdomen's scan includes less
_MIN_COVERAGE_FRACTION = 0.6  # of the longest lung in the study
_BEST_STEP_MM, _BEST_IMAGE_COUNT = 1.25, 280


@dataclass
class ChestSelector:
    archive: Archive
    workers: WorkerPool

    def select_series(
        self,
        ct_series: Sequence[ArchiveSeries],
        study_description: str,
        stored_uids: Collection[str],
    ) -> ArchiveSeries | SkipCause:
        """Return the series to detect on, or why there is none. `stored_uids` cost no fetch."""
        if not ct_series:
            return "no_ct"
        regions = {series: _find_series_region(series, study_description) for series in ct_series}
        possible = [series for series in ct_series if regions[series] in ("chest", "unknown")]
        if not possible:
            return "other_region"

        def get_metadata_rank(series: ArchiveSeries) -> tuple[bool, bool, float, str]:
            count_error = abs(log((series.instance_count or _BEST_IMAGE_COUNT) / _BEST_IMAGE_COUNT))
            return (
                regions[series] != "chest",
                series.uid not in stored_uids,
                count_error,
                series.uid,
            )

        possible = [s for s in possible if not is_described_as_non_axial(s.description)]
        possible.sort(key=get_metadata_rank)
        candidates = [
            s for s in possible if (s.instance_count or _MIN_IMAGE_COUNT) >= _MIN_IMAGE_COUNT
        ]
        if not candidates:
            multi_frame = (series for series in possible if self._is_multi_frame(series))
            return next(multi_frame, "unsuitable_series")
        first = candidates[0]
        is_long = (first.instance_count or 0) >= _MIN_UNSAMPLED_IMAGE_COUNT
        if len(candidates) == 1 and is_long and regions[first] == "chest":
            return first
        estimates = {series: self._estimate(series) for series in candidates[:_MAX_SAMPLED_SERIES]}
        suitable = {s: e for s, e in estimates.items() if e and _is_suitable(e)}
        chests = {series: estimate for series, estimate in suitable.items() if _is_chest(estimate)}
        if chests := chests or {s: e for s, e in suitable.items() if regions[s] == "chest"}:
            return _select_best(chests, stored_uids)
        unsampled = (series for series, estimate in estimates.items() if estimate is None)
        return next(unsampled, "no_lung" if suitable else "unsuitable_series")

    def _is_multi_frame(self, series: ArchiveSeries) -> bool:
        return not MULTI_FRAME_CT_CLASSES.isdisjoint(self.archive.list_instances(series).values())

    def _estimate(self, series: ArchiveSeries) -> SeriesEstimate | None:
        """Return None if single images are not listed, not sent or unreadable."""
        uids = self.archive.list_ordered_uids(series)
        if not uids or len(uids) < (series.instance_count or 0):
            return None
        if len(uids) < _MIN_IMAGE_COUNT:
            return None if self._is_multi_frame(series) else SeriesEstimate(is_axial=False)
        parts = range(SAMPLE_IMAGE_COUNT)
        sample_uids = [uids[len(uids) * (2 * part + 1) // (2 * len(parts))] for part in parts]
        contents = self.archive.read_samples(series, sample_uids)
        if len(contents) < len(sample_uids):
            return None
        try:
            return self.workers.call(estimate_series, contents, len(uids))
        except WorkerLostError, WorkerTaskError:  # indexing finds the file at fault
            return None


def _find_series_region(series: ArchiveSeries, study_description: str) -> BodyRegion:
    """Scanners often label a whole chest and abdomen by the latter, so that rules nothing out."""
    study_region = find_body_region(study_description)
    own_region = find_body_region(series.description, series.body_part)
    if own_region == "unknown":
        return study_region
    is_labelled_only = (
        own_region == "adjacent" and find_body_region(series.description) == "unknown"
    )
    if own_region != "chest" and study_region == "chest":
        return "unknown"
    return "unknown" if is_labelled_only and study_region == "unknown" else own_region


def _is_suitable(estimate: SeriesEstimate) -> bool:
    # The step is an estimate, and the thickness may be rounded.
    is_thin = estimate.step_mm <= 1.2 * MAX_SLICE_MM and estimate.thickness_mm <= MAX_SLICE_MM + 0.1
    return estimate.is_axial and is_thin and estimate.length_mm > 0


def _is_chest(estimate: SeriesEstimate) -> bool:
    min_length_mm = min(_MIN_LUNG_LENGTH_MM, 0.7 * estimate.length_mm)
    return estimate.has_whole_lung or estimate.lung_length_mm >= min_length_mm


def _select_best(
    estimates: dict[ArchiveSeries, SeriesEstimate], stored_uids: Collection[str]
) -> ArchiveSeries:
    min_length_mm = _MIN_COVERAGE_FRACTION * max(e.lung_length_mm for e in estimates.values())

    def get_rank(series: ArchiveSeries) -> tuple[bool, bool, bool, float]:
        estimate = estimates[series]
        is_partial = estimate.lung_length_mm < min_length_mm
        step_error = abs(log(max(estimate.step_mm, estimate.thickness_mm) / _BEST_STEP_MM))
        return is_partial, series.uid not in stored_uids, estimate.is_derived, round(step_error, 1)

    return min(estimates, key=get_rank)

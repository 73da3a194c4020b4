"""Leaves out the series of a PET-CT that form no volume: scouts, MIPs and uncorrected PET."""

from collections.abc import Sequence

from dicomnode.backfill.archives import IMAGE_MODALITIES, Archive
from dicomnode.imaging.series_sample import is_skipped_image
from dicomnode.jobs.worker_pool import WorkerPool, WorkerTaskError
from dicomnode.storage.backfills import ArchiveSeries
from dicomnode.util.errors import WorkerLostError


def select_petct_series(
    archive: Archive, workers: WorkerPool, all_series: Sequence[ArchiveSeries]
) -> list[ArchiveSeries]:
    """Where a modality has several series, one image of each decides. In doubt a series stays."""

    def is_skipped(series: ArchiveSeries) -> bool:
        uids = archive.list_ordered_uids(series)
        contents = archive.read_samples(series, [uids[len(uids) // 2]]) if uids else []
        try:
            return bool(contents) and workers.call(is_skipped_image, contents[0])
        except WorkerLostError, WorkerTaskError:
            return False

    selected = []
    for modality in sorted(IMAGE_MODALITIES):
        own = [series for series in all_series if series.modality == modality]
        selected += [series for series in own if len(own) > 1 and not is_skipped(series)] or own
    return selected

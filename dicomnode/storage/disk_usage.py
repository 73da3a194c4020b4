"""Samples of the data directory's size, and the day on which its growth would fill the disk."""

import shutil
import time
from dataclasses import dataclass

from msgspec import Struct

from dicomnode.storage.cases import TOTALS
from dicomnode.storage.files import RESERVE_BYTES
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Table, Txn
from retrieval.paths import iterate_files

SAMPLE_INTERVAL_SECONDS = 3600
_DAY_SECONDS = 86_400
_WINDOW_SECONDS = 14 * _DAY_SECONDS  # so that each half has every day of the week


class UsageSample(Struct, frozen=True, array_like=True):
    time: float
    used_bytes: int

    @property
    def key(self) -> str:
        return f"{self.time:012.0f}"


USAGE_SAMPLES = Table("usage-samples", UsageSample, rebuild="keep", erase="keep")


@dataclass(frozen=True)
class DiskProjection:
    used_bytes: int
    free_bytes: int
    bytes_per_day: float | None  # None until there is a sample of an hour ago
    observed_days: float

    @property
    def days_left(self) -> float | None:
        """None if the data directory is not growing."""
        if not self.bytes_per_day:
            return None
        return max(self.free_bytes - RESERVE_BYTES, 0) / self.bytes_per_day


def _measure_usage(store: Store, txn: Txn) -> UsageSample:
    catalogue_bytes = store.env.info()["last_pgno"] * store.env.stat()["psize"]
    audit_bytes = sum(path.stat().st_size for path in iterate_files(store.audit.directory))
    return UsageSample(time.time(), (TOTALS.get(txn, "bytes") or 0) + catalogue_bytes + audit_bytes)


def record_usage_sample(store: Store) -> None:
    """Add a sample, and drop those that are before the window or, after a clock step, ahead."""
    with store.write(notify=False) as txn:
        current = _measure_usage(store, txn)
        samples = list(USAGE_SAMPLES.values(txn))
        expired = [sample for sample in samples if sample.time < current.time - _WINDOW_SECONDS]
        for sample in (*expired[:-1], *(s for s in samples if s.time > current.time)):
            USAGE_SAMPLES.delete(txn, sample.key)
        USAGE_SAMPLES.put(txn, current.key, current)


def project_disk_usage(store: Store, txn: Txn) -> DiskProjection:
    """Extrapolate the lower of the growth rates over the whole window and over its later half.

    A cache that has filled, or a backfill that has ended, then stops counting as growth.
    """
    current, free_bytes = _measure_usage(store, txn), shutil.disk_usage(store.directory).free
    latest_time = current.time - SAMPLE_INTERVAL_SECONDS
    samples = [sample for sample in USAGE_SAMPLES.values(txn) if sample.time <= latest_time]
    if not samples:
        return DiskProjection(current.used_bytes, free_bytes, None, 0)
    middle = min(samples, key=lambda s: abs(s.time - (samples[0].time + current.time) / 2))
    rate = min(
        (current.used_bytes - sample.used_bytes) / (current.time - sample.time)
        for sample in (samples[0], middle)
    )
    observed_days = (current.time - samples[0].time) / _DAY_SECONDS
    return DiskProjection(
        current.used_bytes, free_bytes, max(rate, 0) * _DAY_SECONDS, observed_days
    )

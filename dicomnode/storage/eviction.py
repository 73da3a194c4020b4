"""Evicted images: their files are deleted, their rows stay, and they are restored on demand.

A caller that needs one stores a `RestoreRequest`, and the serving node fetches the series.
"""

import threading
import time
from collections.abc import Callable, Iterable

from msgspec import Struct

from dicomnode.storage import tasks
from dicomnode.storage.cases import add_to_total
from dicomnode.storage.catalogue import INSTANCES, PACKED_INSTANCES, Instance
from dicomnode.storage.store import Store, is_served
from dicomnode.storage.tables import SecondaryIndex, Table, Txn
from dicomnode.util.errors import NotReadyError

RESTORE_TIMEOUT_SECONDS = 300
MAX_WAITERS = 64  # so that they leave threads to the requests for images that are on disk
_RECENT_FAILURE_SECONDS = 30
_WAITER_SLOTS = threading.BoundedSemaphore(MAX_WAITERS)


class RestoreRequest(Struct, frozen=True, array_like=True):
    series_uid: str
    study_uid: str
    error_message: str = ""
    failure_time: float = 0.0


class CachedSeries(Struct, frozen=True, array_like=True):
    """A series that was fetched from `peer` only to detect or track lesions."""

    study_uid: str
    peer: str


# By instance, unless it is packed.
EVICTED_INSTANCES = Table("gone", bool, rebuild="clear", erase="custom")
# By series: the peer that was last seen to hold it.
EVICTED_TO = Table("evicted-to", str, rebuild="clear", erase="sweep")
RESTORE_REQUESTS = Table("fetch-requests", RestoreRequest, rebuild="clear", erase="sweep")
# By series, until it is considered for eviction.
RESIDENT_SINCE = Table("held-since", float, rebuild="clear", erase="custom")
SERIES_BY_AGE = SecondaryIndex("age-series", rebuild="clear", erase="custom")
CACHED_SERIES = Table("cached-series", CachedSeries, rebuild="recover", erase="sweep")  # by series
_CACHED_SERIES_BY_AGE = SecondaryIndex("age-cached-series", rebuild="clear", erase="custom")


def has_evicted_instances(txn: Txn) -> bool:
    return bool(EVICTED_INSTANCES.count(txn) or PACKED_INSTANCES.count(txn))


def is_evicted(txn: Txn, instance: Instance) -> bool:
    """Return whether a catalogued instance, which may be packed, has no file."""
    is_packed = PACKED_INSTANCES.has(txn, instance.series_uid)
    is_packed = is_packed and not INSTANCES.has(txn, instance.uid)
    return is_packed or EVICTED_INSTANCES.has(txn, instance.uid)


def mark_evicted(txn: Txn, instance: Instance) -> None:
    if not EVICTED_INSTANCES.has(txn, instance.uid):
        EVICTED_INSTANCES.put(txn, instance.uid, True)
        add_to_total(txn, "bytes", -instance.size)


def mark_restored(txn: Txn, instance: Instance) -> None:
    if EVICTED_INSTANCES.has(txn, instance.uid):
        EVICTED_INSTANCES.delete(txn, instance.uid)
        add_to_total(txn, "bytes", instance.size)
        enqueue_for_eviction(txn, instance.series_uid)


def enqueue_for_eviction(txn: Txn, series_uid: str) -> None:
    """Move a series to the end of the eviction queue."""
    dequeue_from_eviction(txn, series_uid)
    now = time.time()
    RESIDENT_SINCE.put(txn, series_uid, now)
    SERIES_BY_AGE.add(txn, _format_time_key(now), series_uid)
    if CACHED_SERIES.has(txn, series_uid):
        _CACHED_SERIES_BY_AGE.add(txn, _format_time_key(now), series_uid)


def dequeue_from_eviction(txn: Txn, series_uid: str) -> None:
    if (since := RESIDENT_SINCE.get(txn, series_uid)) is not None:
        RESIDENT_SINCE.delete(txn, series_uid)
        SERIES_BY_AGE.remove(txn, _format_time_key(since), series_uid)
        _CACHED_SERIES_BY_AGE.remove(txn, _format_time_key(since), series_uid)


def remove_from_cache(txn: Txn, series_uid: str) -> None:
    """Treat a series like a forwarded one from now on."""
    if CACHED_SERIES.has(txn, series_uid):
        CACHED_SERIES.delete(txn, series_uid)
        if (since := RESIDENT_SINCE.get(txn, series_uid)) is not None:
            _CACHED_SERIES_BY_AGE.remove(txn, _format_time_key(since), series_uid)


def find_oldest_series(txn: Txn, before: float) -> str | None:
    """Return the oldest queued series that is not cached."""
    uids = SERIES_BY_AGE.iterate_range(txn, "", _format_time_key(before))
    return next((uid for uid in uids if not CACHED_SERIES.has(txn, uid)), None)


def find_oldest_cached_series(txn: Txn, before: float) -> str | None:
    return next(_CACHED_SERIES_BY_AGE.iterate_range(txn, "", _format_time_key(before)), None)


def restore_evicted_instances(
    store: Store, instances: Iterable[Instance], is_cancelled: Callable[[], bool] = lambda: False
) -> bool:
    """Wait until all `instances` are on disk, or raise NotReadyError. False if none was evicted."""
    with store.read() as txn:
        evicted = (instance for instance in instances if is_evicted(txn, instance))
        study_by_series = {instance.series_uid: instance.study_uid for instance in evicted}
    if not study_by_series:
        return False
    if not _WAITER_SLOTS.acquire(blocking=False):
        raise NotReadyError(
            f"{MAX_WAITERS} requests are waiting for evicted images; ask again shortly"
        )
    try:
        for series_uid, study_uid in study_by_series.items():
            _wait_for_series(store, RestoreRequest(series_uid, study_uid), is_cancelled)
    finally:
        _WAITER_SLOTS.release()
    return True


def has_failed_recently(txn: Txn, series_uid: str) -> bool:
    """Return whether a restore of the series has just failed, so that another would too."""
    request = RESTORE_REQUESTS.get(txn, series_uid)
    return request is not None and abs(time.time() - request.failure_time) < _RECENT_FAILURE_SECONDS


def request_restore(txn: Txn, request: RestoreRequest) -> None:
    RESTORE_REQUESTS.put(txn, request.series_uid, request)
    tasks.ensure_task(txn, "restore", request.series_uid, study_uid=request.study_uid)


def _wait_for_series(
    store: Store, request: RestoreRequest, is_cancelled: Callable[[], bool]
) -> None:
    def read_request() -> RestoreRequest | None:
        with store.read() as txn:
            return RESTORE_REQUESTS.get(txn, request.series_uid)

    if not is_served(store):
        raise NotReadyError("the images were evicted, and only a serving node fetches them again")
    with store.write() as txn:
        request_restore(txn, request)
    store.wait_until(lambda: read_request() != request or is_cancelled(), RESTORE_TIMEOUT_SECONDS)
    if (remaining := read_request()) == request:
        raise NotReadyError(
            "the images were evicted and are still being fetched; ask again shortly"
        )
    if remaining and remaining.error_message:
        raise NotReadyError(f"evicted, and not fetched again: {remaining.error_message}")


def _format_time_key(seconds: float) -> str:
    return f"{seconds:017.6f}"


def finish_restore(txn: Txn, request: RestoreRequest, error_message: str) -> None:
    """Delete `request` or, after a failure, leave `error_message` in it for those who wait."""
    if error_message and RESTORE_REQUESTS.has(txn, request.series_uid):
        failed = RestoreRequest(request.series_uid, request.study_uid, error_message, time.time())
        RESTORE_REQUESTS.put(txn, request.series_uid, failed)
    else:
        RESTORE_REQUESTS.delete(txn, request.series_uid)

"""Single instances that the node requests by C-MOVE only to look at, and does not store.

They arrive through the listener, possibly in another process, which passes them on in `incoming/`.
"""

import hashlib
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from dicomnode.storage.catalogue import SERIES
from dicomnode.storage.eviction import remove_from_cache
from dicomnode.storage.expected_series import expect_series, is_expected, remove_expected_series
from dicomnode.storage.files import write_durably
from dicomnode.storage.retention import mark_cached
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Table, Txn


class SampleRequest(Struct, frozen=True, array_like=True):
    uid: str
    study_uid: str
    series_uid: str
    peer: str
    expiry_time: float  # in case the requester is killed


SAMPLE_REQUESTS = Table("sample-requests", SampleRequest, rebuild="clear", erase="sweep")  # by UID


def add_sample_requests(txn: Txn, requests: Iterable[SampleRequest]) -> bool:
    """Return whether their series was already expected, for `remove_sample_requests`.

    A peer that ignores the IMAGE level sends the whole series, which is then cached and not live.
    """
    for stale in [row for row in SAMPLE_REQUESTS.values(txn) if row.expiry_time < time.time()]:
        SAMPLE_REQUESTS.delete(txn, stale.uid)
    for request in requests:
        SAMPLE_REQUESTS.put(txn, request.uid, request)
    was_expected = is_expected(txn, request.series_uid)
    expect_series(txn, request.series_uid)
    mark_cached(txn, request.study_uid, request.series_uid, request.peer)
    return was_expected


def remove_sample_requests(
    store: Store, requests: Iterable[SampleRequest], may_deliver_more: bool
) -> None:
    with store.write(notify=False) as txn:
        for request in requests:
            SAMPLE_REQUESTS.delete(txn, request.uid)
            get_sample_path(store, request.uid).unlink(missing_ok=True)
        if not (may_deliver_more or SERIES.has(txn, request.series_uid)):
            remove_from_cache(txn, request.series_uid)
        if not may_deliver_more:
            remove_expected_series(txn, request.series_uid)


def get_sample_path(store: Store, uid: str) -> Path:
    name = hashlib.sha256(uid.encode(errors="replace")).hexdigest()[:32]
    return store.files.incoming_directory / f"sample-{name}"


def divert_sample(store: Store, uid: str, content: bytes) -> bool:
    """Pass the file `content` to the process that requested it; False if none did."""
    with store.read() as txn:
        request = SAMPLE_REQUESTS.get(txn, uid)
    if request is None or request.expiry_time < time.time():
        return False
    write_durably(get_sample_path(store, uid), content, store.files.incoming_directory)
    return True

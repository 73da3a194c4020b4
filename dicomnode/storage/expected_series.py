"""Series that the node has requested by C-MOVE, and whose arrival therefore triggers no rule.

They arrive through the listener, possibly in another process than the requester. Not every
archive sends the Move Originator AE Title, so the request is stored beforehand.
"""

import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.storage.store import Store
from dicomnode.storage.tables import Table, Txn

_LIFETIME_SECONDS = 6 * 3600  # in case the end of the C-MOVE is never seen
_REPEAT_RESOLUTION_SECONDS = 0.25  # bounds the commits that repeats cause


class ExpectedSeries(Struct, frozen=True, array_like=True):
    series_uid: str
    expiry_time: float
    last_repeat_time: float = 0.0  # when an object last arrived that added nothing to the series


EXPECTED_SERIES = Table("expected", ExpectedSeries, rebuild="keep", erase="sweep")  # by series


def expect_series(txn: Txn, series_uid: str) -> None:
    now = time.time()
    for stale in [row for row in EXPECTED_SERIES.values(txn) if row.expiry_time < now]:
        EXPECTED_SERIES.delete(txn, stale.series_uid)
    EXPECTED_SERIES.put(txn, series_uid, ExpectedSeries(series_uid, now + _LIFETIME_SECONDS))


def is_expected(txn: Txn, series_uid: str) -> bool:
    expected = EXPECTED_SERIES.get(txn, series_uid)
    return expected is not None and time.time() <= expected.expiry_time


def get_last_repeat_time(txn: Txn, series_uid: str) -> float:
    expected = EXPECTED_SERIES.get(txn, series_uid)
    return expected.last_repeat_time if expected else 0.0


def record_repeat(store: Store, series_uid: str) -> None:
    """Record that a duplicate has arrived, so that the requester sees its C-MOVE make progress."""
    now = time.time()
    with store.read() as txn:
        elapsed_seconds = abs(now - get_last_repeat_time(txn, series_uid))
        if not is_expected(txn, series_uid) or elapsed_seconds < _REPEAT_RESOLUTION_SECONDS:
            return
    with suppress(OSError), store.write(notify=False) as txn:  # the object itself is on disk
        if expected := EXPECTED_SERIES.get(txn, series_uid):
            EXPECTED_SERIES.put(txn, series_uid, replace(expected, last_repeat_time=now))


def remove_expected_series(txn: Txn, series_uid: str) -> None:
    EXPECTED_SERIES.delete(txn, series_uid)

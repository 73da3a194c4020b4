"""Splits long work into short transactions.

LMDB reuses no page that was freed after the oldest open read transaction began, so the file grows
with every commit while one stays open. A long write transaction blocks all other writers.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice

from retrieval.index.records import LmdbDatabase, LmdbTransaction

BATCH_SECONDS = 0.02
"""A transaction ends after the first item that exceeds this duration."""

type BeginTransaction = Callable[[], AbstractContextManager[LmdbTransaction]]


def map_in_batches[T, I, R](
    begin: Callable[[], AbstractContextManager[T]],
    items: Iterable[I],
    function: Callable[[T, I], R],
) -> Iterator[R]:
    """Yield `function(txn, item)` for each item. No transaction is open at a yield."""
    remaining = iter(items)
    while first := list(islice(remaining, 1)):
        with begin() as txn:
            results = [function(txn, item) for item in limit_duration(chain(first, remaining))]
        yield from results


def run_in_batches[I](
    begin: BeginTransaction, items: Iterable[I], function: Callable[[LmdbTransaction, I], object]
) -> None:
    """Call `function(txn, item)` for each item. `items` is consumed before the first call."""
    for _ in map_in_batches(begin, list(items), function):
        pass


def map_key_range[R](
    begin: BeginTransaction,
    start: bytes,
    stop: bytes,
    function: Callable[[LmdbTransaction, bytes, memoryview], R],
    database: LmdbDatabase = None,
) -> Iterator[R]:
    """Yield `function(txn, key, value)` for the keys in [`start`, `stop`), in ascending order.

    No transaction is open at a yield, so a result must not refer to `value`. A record that exists
    throughout is visited exactly once; one that is added or deleted meanwhile, at most once.
    """
    is_done = False
    while not is_done:
        results = []
        with begin() as txn:
            records = iterate_key_range(txn, start, stop, database)
            for key, value in limit_duration(records):
                results.append(function(txn, key, value))
                start = key + b"\0"
            is_done = next(records, None) is None  # or a writer that appends could prolong the scan
        yield from results


def iterate_key_range(
    txn: LmdbTransaction, start: bytes, stop: bytes, database: LmdbDatabase = None
) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the records with keys in [`start`, `stop`). Raises ValueError if they are unsorted."""
    cursor = txn.cursor(database)
    for key_view, value in cursor if cursor.set_range(start) else ():
        if (key := bytes(key_view)) >= stop:
            return
        if key < start:
            raise ValueError("the keys of the database are out of order")
        start = key + b"\0"
        yield key, value


def limit_duration[I](items: Iterable[I]) -> Iterator[I]:
    """Yield at least one item, and stop once `BATCH_SECONDS` have passed."""
    deadline = time.monotonic() + BATCH_SECONDS
    for item in items:
        yield item
        if time.monotonic() >= deadline:
            return

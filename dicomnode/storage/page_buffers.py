"""Overwrites the page buffers that LMDB pools in a process.

LMDB reuses them uncleared, so a later commit would write bytes of an erased record back into
the file, in the unused part of some page. The pool is a stack that is as deep as the process's
largest transaction, and only a transaction of that size reaches all of it.
"""

import ctypes
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice

import lmdb

from dicomnode.storage.lmdb_pages import PAGE_HEADER_BYTES
from dicomnode.storage.tables import Txn

_FILL_BYTE = b"\xee"
_ROUND_COUNT = 3  # a few buffers serve as leaf pages, and they are others in each round
_BUFFERS_PER_PROBE = 256
_ZERO_PROBES_AT_BOTTOM = 1024  # a used buffer may end in zeros too, but not so many in a row

_lock = threading.Lock()


def overwrite_page_buffers(env: lmdb.Environment) -> int:
    """Fill the used buffers with a constant, in aborted transactions, and return their number."""
    filler = _FILL_BYTE * (env.stat()["psize"] - PAGE_HEADER_BYTES)
    with _lock:  # a second thread would mistake a partial overwrite for a complete one
        with _begin_aborted_write(env) as txn:
            buffer_count = _count_used_buffers(txn, filler, env.max_key_size())
        for round_number in range(1, _ROUND_COUNT + 1):
            with _begin_aborted_write(env) as txn:
                _fill_buffers(txn, range(buffer_count + 37 * round_number), filler)
    return buffer_count


@contextmanager
def _begin_aborted_write(env: lmdb.Environment) -> Iterator[Txn]:
    txn = env.begin(write=True, buffers=True)
    try:
        yield txn
    finally:
        txn.abort()


def _count_used_buffers(txn: Txn, filler: bytes, max_key_bytes: int) -> int:
    """Take buffers until they are newly allocated (zero), or unused since the last overwrite."""
    numbers, zero_count = count(), 0
    while zero_count < _ZERO_PROBES_AT_BOTTOM:
        key = _make_key(next(numbers)).ljust(max_key_bytes, b"\0")
        branch_count = txn.stat()["branch_pages"]
        unused_bytes = _probe_buffer(txn, key, len(filler))
        if (split_count := txn.stat()["branch_pages"] - branch_count) > 0:
            # Each split has returned a scratch buffer to the pool, which is no sample of it.
            _fill_buffers(txn, islice(numbers, split_count), filler)
        elif filler.endswith(unused_bytes):
            break
        elif unused_bytes.strip(b"\0"):
            _fill_buffers(txn, islice(numbers, _BUFFERS_PER_PROBE), filler)
            zero_count = 0
        else:
            zero_count += 1
    sizes = txn.stat()
    return sizes["branch_pages"] + sizes["leaf_pages"] + sizes["overflow_pages"]


def _probe_buffer(txn: Txn, key: bytes, capacity_bytes: int) -> bytes:
    """Store the shortest value that gets a page to itself, and return the rest of that page."""
    import numpy as np

    value_bytes = capacity_bytes // 2 - len(key)
    txn.put(key, bytes(value_bytes), append=True)
    address = np.frombuffer(txn.get(key) or b"", np.uint8).ctypes.data
    return ctypes.string_at(address + value_bytes, capacity_bytes - value_bytes)


def _fill_buffers(txn: Txn, numbers: Iterable[int], filler: bytes) -> None:
    txn.cursor().putmulti(((_make_key(number), filler) for number in numbers), append=True)


def _make_key(number: int) -> bytes:
    return b"\xff" + number.to_bytes(8, "big")

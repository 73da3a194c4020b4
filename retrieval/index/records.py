"""The records of one index in an LMDB database, as one transaction sees them."""

from collections.abc import Iterable, Iterator
from enum import Enum
from hashlib import blake2b
from typing import Any

import lmdb

type LmdbTransaction = lmdb.Transaction[memoryview]
type LmdbDatabase = Any  # py-lmdb keeps the class of its handles private


class RecordKind(bytes, Enum):
    """What a record holds. Its key is the index's prefix, this letter and a number."""

    IDENTITY = b"v"  # stored format, method version and metric
    COUNT = b"n"
    ENTRY = b"e"  # by id: in a scan the descriptor, in a tree the number of its leaf
    HEAD = b"h"
    KEYS = b"k"
    PAGE = b"p"  # by node number
    SAMPLE = b"s"  # the ids of the entries that the keys were fitted on
    REFIT = b"r"  # during a refit: the first node number whose keys may be of the old fit


PREFIX_BYTES = 8


def compute_key_prefix(name: str) -> bytes:
    """Return a fixed-length prefix for `name`, so that no name is too long or begins another."""
    return blake2b(name.encode(), digest_size=PREFIX_BYTES).digest()


def pack_number(number: int) -> bytes:
    return number.to_bytes(8, "big")


def unpack_number(data: bytes | memoryview) -> int:
    return int.from_bytes(data, "big")


class IndexRecords:
    """Values are views of LMDB's memory, and last until the next write or the transaction's end."""

    def __init__(self, txn: LmdbTransaction, db: LmdbDatabase, prefix: bytes) -> None:
        self.txn, self._db, self._prefix = txn, db, prefix

    def get(self, kind: RecordKind, number: int = 0) -> memoryview | None:
        return self.txn.get(self._build_key(kind, number), db=self._db)

    def require(self, kind: RecordKind, number: int = 0) -> memoryview:
        value = self.get(kind, number)
        if value is None:
            raise lmdb.CorruptedError(f"the index lacks its {kind.name.lower()} record {number}")
        return value

    def put(self, kind: RecordKind, number: int, value: bytes) -> None:
        self.txn.put(self._build_key(kind, number), value, db=self._db)

    def put_many(self, kind: RecordKind, numbers: Iterable[int], values: Iterable[bytes]) -> None:
        with self.txn.cursor(self._db) as cursor:
            keys = (self._build_key(kind, number) for number in numbers)
            cursor.putmulti(zip(keys, values, strict=True))

    def get_number(self, kind: RecordKind, number: int = 0) -> int | None:
        return None if (value := self.get(kind, number)) is None else unpack_number(value)

    def delete(self, kind: RecordKind, number: int) -> None:
        self.txn.delete(self._build_key(kind, number), db=self._db)

    def items(self, kind: RecordKind) -> Iterator[tuple[int, memoryview]]:
        """Yield the number and value of each record of a kind, in order of number."""
        start = self._prefix + kind
        with self.txn.cursor(self._db) as cursor:
            for key, value in cursor if cursor.set_range(start) else ():
                if key[: len(start)] != start:
                    break
                yield unpack_number(key[len(start) :]), value

    def iterate_numbers(self, kind: RecordKind) -> Iterator[int]:
        """Yield the number of each record of a kind, ascending, without reading its value."""
        start = self._prefix + kind
        with self.txn.cursor(self._db) as cursor:
            for key in cursor.iternext(values=False) if cursor.set_range(start) else ():
                if key[: len(start)] != start:
                    break
                yield unpack_number(key[len(start) :])

    def drop(self, kind: bytes = b"") -> None:
        """Delete every record, or those of one kind."""
        start = self._prefix + kind
        with self.txn.cursor(self._db) as cursor:
            cursor.set_range(start)
            while cursor.key()[: len(start)] == start:
                cursor.delete()

    @property
    def entry_count(self) -> int:
        return self.get_number(RecordKind.COUNT) or 0

    def _build_key(self, kind: RecordKind, number: int) -> bytes:
        return self._prefix + kind + pack_number(number)

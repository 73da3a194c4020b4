"""Typed tables in one LMDB database, distinguished by a key prefix.

A table is a constant of the module that owns it, and every call takes the transaction.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Literal

import msgspec

from retrieval.index.batches import BeginTransaction, map_key_range
from retrieval.index.records import LmdbTransaction

type Txn = LmdbTransaction

type RebuildPolicy = Literal["clear", "recover", "keep"]
"""What `check --repair` does with a table.

clear: it is derived, so a rebuild clears it and fills it again from the files.
recover: no file has its data, so a rebuild keeps it, and the recovery copy includes it.
keep: it tracks work that can be repeated, so a rebuild keeps it, but it has no recovery copy.
"""

type ErasePolicy = Literal["sweep", "custom", "keep"]
"""What `forget` does with a table.

sweep: a row is deleted if its key or one of its values is an erased UID or file name.
custom: erasure or removal has code of its own for it.
keep: it has no patient data.
"""

MAX_KEY_PART_BYTES = 200  # two parts and a prefix fit LMDB's 511 bytes
_SCAN_BATCH_SIZE = 4096  # keys per transaction, where a clock check per key would cost too much
_encode = msgspec.msgpack.Encoder().encode


def _encode_part(key: str) -> bytes:
    """Encode any string for use in a key: separator-free, bounded, distinct and in order."""
    raw = key.encode(errors="backslashreplace").replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")
    if len(raw) <= MAX_KEY_PART_BYTES:
        return raw
    return raw[: MAX_KEY_PART_BYTES - 63] + hashlib.sha256(raw).hexdigest().encode()


def _scan_values(txn: Txn, start: bytes, stop: bytes, reverse: bool = False) -> Iterator[Any]:
    """Yield the values whose keys are in [`start`, `stop`)."""
    cursor = txn.cursor()
    if reverse:
        is_positioned = cursor.prev() if cursor.set_range(stop) else cursor.last()
    else:
        is_positioned = cursor.set_range(start)
    if is_positioned:
        for key, value in cursor.iterprev() if reverse else cursor.iternext():
            if not start <= bytes(key) < stop:
                return
            yield value


TABLES: dict[str, BaseTable] = {}
"""The tables of the modules imported so far. `table_registry.list_tables` has them all."""


def parse_table_name(key: bytes) -> str:
    """Return the name of the table that a stored key belongs to; "#name" for its row count."""
    return key.partition(b"\0")[0].decode(errors="replace")


class BaseTable:
    """The records whose keys start with `name`, which is stored and so must never change."""

    def __init__(self, name: str, *, rebuild: RebuildPolicy, erase: ErasePolicy) -> None:
        TABLES[name] = self
        self.name, self.rebuild, self.erase = name, rebuild, erase
        self._prefix = name.encode() + b"\0"
        self._end = name.encode() + b"\1"

    @property
    def key_ranges(self) -> list[tuple[bytes, bytes]]:
        """The start and stop of all keys that belong to the table."""
        return [(self._prefix, self._end)]

    def clear(self, txn: Txn) -> None:
        cursor = txn.cursor()
        cursor.set_range(self._prefix)
        while bytes(cursor.key()).startswith(self._prefix):
            cursor.delete()

    def iterate_records(self, txn: Txn) -> Iterator[tuple[bytes, bytes]]:
        """Yield each key and value as they are stored."""
        cursor = txn.cursor()
        for key, value in cursor if cursor.set_range(self._prefix) else ():
            if key[: len(self._prefix)] != self._prefix:
                return
            yield bytes(key), bytes(value)

    def map_records[R](
        self, begin: BeginTransaction, function: Callable[[Txn, bytes, bytes], R]
    ) -> Iterator[R]:
        """Yield `function(txn, key, value)` for each stored record, like `Table.map_values`."""
        return map_key_range(
            begin, self._prefix, self._end, lambda txn, key, value: function(txn, key, bytes(value))
        )

    def decode(self, stored: bytes) -> object:
        return stored.decode()

    def verify(self, txn: Txn) -> int:
        """Count the records. Raises ValueError if one is unreadable or out of order."""
        count, last = 0, b""
        for key, value in self.iterate_records(txn):
            self.decode(value)
            if key <= last:
                raise ValueError(f"the keys of table {self.name} are out of order")
            count, last = count + 1, key
        return count

    def get_record(self, txn: Txn, key: str) -> tuple[bytes, bytes] | None:
        """Return a key and its value as they are stored."""
        value = txn.get(stored_key := self._make_key(key))
        return None if value is None else (stored_key, bytes(value))

    def put_record(self, txn: Txn, key: bytes, value: bytes) -> None:
        if txn.replace(key, value) is None:
            self._adjust_count(txn, +1)

    def delete_record(self, txn: Txn, key: bytes) -> None:
        if txn.delete(key):
            self._adjust_count(txn, -1)

    def _make_key(self, key: str) -> bytes:
        return self._prefix + _encode_part(key)

    def _adjust_count(self, txn: Txn, change: int) -> None:
        """Only a `Table` stores its row count."""


class Table[V](BaseTable):
    """Values by a string key, in key order. `count` needs no scan."""

    def __init__(
        self, name: str, value_type: type[V], *, rebuild: RebuildPolicy, erase: ErasePolicy
    ) -> None:
        super().__init__(name, rebuild=rebuild, erase=erase)
        self._decode = msgspec.msgpack.Decoder(value_type).decode
        self._count_key = b"#" + name.encode()

    @property
    def key_ranges(self) -> list[tuple[bytes, bytes]]:
        return [*super().key_ranges, (self._count_key, self._count_key + b"\0")]

    def decode(self, stored: bytes) -> V:
        return self._decode(stored)

    def verify(self, txn: Txn) -> int:
        if (count := super().verify(txn)) != self.count(txn):
            raise ValueError(f"table {self.name} has lost records")
        return count

    def get(self, txn: Txn, key: str) -> V | None:
        stored = txn.get(self._make_key(key))
        return None if stored is None else self._decode(stored)

    def require(self, txn: Txn, key: str) -> V:
        """Return a value that another row references. Raises KeyError if it is missing."""
        if (value := self.get(txn, key)) is None:
            raise KeyError(f"table {self.name} has no key {key}")
        return value

    def has(self, txn: Txn, key: str) -> bool:
        return txn.get(self._make_key(key)) is not None

    def put(self, txn: Txn, key: str, value: V) -> None:
        self.put_record(txn, self._make_key(key), _encode(value))

    def put_or_delete(self, txn: Txn, key: str, value: V) -> None:
        """Store a collection, or remove its key if it is empty."""
        if value:
            self.put(txn, key, value)
        else:
            self.delete(txn, key)

    def delete(self, txn: Txn, key: str) -> None:
        self.delete_record(txn, self._make_key(key))

    def values(self, txn: Txn, start: str = "", reverse: bool = False) -> Iterator[V]:
        """Yield the values whose keys are at or after `start`."""
        return map(self._decode, _scan_values(txn, self._make_key(start), self._end, reverse))

    def map_values[R](
        self, begin: BeginTransaction, function: Callable[[Txn, V], R]
    ) -> Iterator[R]:
        """Yield `function(txn, value)` for each value, in key order and in short transactions.

        `begin` is normally `store.read`. `function` runs in the transaction that read the value,
        and none is open at a yield, so the consumer may be slow. A row that exists throughout is
        visited exactly once; one that is added or deleted meanwhile, at most once.
        """
        return self.map_records(begin, lambda txn, _, stored: function(txn, self._decode(stored)))

    def scan_values(self, begin: BeginTransaction) -> Iterator[V]:
        """Yield each value, reading in short transactions like `map_values`."""
        return self.map_values(begin, lambda _, value: value)

    def list_by_prefix(self, txn: Txn, prefix: str) -> list[V]:
        """Return the values whose keys start with `prefix`, which must be short."""
        start = self._make_key(prefix)
        return list(map(self._decode, _scan_values(txn, start, start + b"\xff")))

    def count(self, txn: Txn) -> int:
        return int(bytes(txn.get(self._count_key) or b"0"))

    def clear(self, txn: Txn) -> None:
        super().clear(txn)
        txn.delete(self._count_key)

    def _adjust_count(self, txn: Txn, change: int) -> None:
        txn.put(self._count_key, b"%d" % (self.count(txn) + change))


class SecondaryIndex(BaseTable):
    """Maps each key to an ordered set of strings."""

    def add(self, txn: Txn, key: str, member: str) -> None:
        txn.put(self._make_prefix(key) + _encode_part(member), member.encode())

    def remove(self, txn: Txn, key: str, member: str) -> None:
        txn.delete(self._make_prefix(key) + _encode_part(member))

    def has(self, txn: Txn, key: str, member: str) -> bool:
        return txn.get(self._make_prefix(key) + _encode_part(member)) is not None

    def list_members(self, txn: Txn, key: str) -> list[str]:
        return list(self.iterate_range(txn, key, key))

    def iterate_range(
        self, txn: Txn, first: str, last: str, reverse: bool = False
    ) -> Iterator[str]:
        """Yield the members of every key from `first` to `last`, inclusive."""
        start, stop = self._make_prefix(first), self._make_key(last) + b"\1"
        return (str(value, "utf-8") for value in _scan_values(txn, start, stop, reverse))

    def scan_range(self, begin: BeginTransaction, first: str, last: str) -> Iterator[str]:
        """Like `iterate_range`, but reading in short transactions like `Table.map_values`."""
        start, stop = self._make_prefix(first), self._make_key(last) + b"\1"
        return map_key_range(begin, start, stop, lambda _txn, _key, value: str(value, "utf-8"))

    def iterate_matching(self, txn: Txn, predicate: Callable[[str], bool]) -> Iterator[str]:
        """Yield the members of each key that satisfies `predicate`, or is too long to decode."""
        cursor, start = txn.cursor(), self._prefix
        while cursor.set_range(start) and (key := bytes(cursor.key())).startswith(self._prefix):
            part = key.split(b"\0")[1]
            start = self._prefix + part + b"\1"
            if len(part) > MAX_KEY_PART_BYTES or predicate(part.decode()):
                members = _scan_values(txn, self._prefix + part + b"\0", start)
                yield from (str(value, "utf-8") for value in members)

    def scan_matching(
        self, begin: BeginTransaction, predicate: Callable[[str], bool]
    ) -> Iterator[str]:
        """Like `iterate_matching`, in short transactions, for an index with few members per key."""
        start, is_done, last_part, is_match = self._prefix, False, None, False
        while not is_done:
            members = []
            with begin() as txn:
                cursor = txn.cursor()
                views = cursor.iternext(values=False) if cursor.set_range(start) else ()
                keys = list(map(bytes, islice(views, _SCAN_BATCH_SIZE)))
                del keys[bisect_left(keys, self._end) :]
                for key in keys:
                    if (part := key.split(b"\0")[1]) != last_part:
                        is_opaque = len(part) > MAX_KEY_PART_BYTES or 1 in part
                        last_part, is_match = part, is_opaque or predicate(part.decode())
                    if is_match:
                        members.append(str(txn.get(key) or b"", "utf-8"))
            if not (is_done := len(keys) < _SCAN_BATCH_SIZE):
                start = keys[-1] + b"\0"
            yield from members

    def _make_prefix(self, key: str) -> bytes:
        return self._make_key(key) + b"\0"

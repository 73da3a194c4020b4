"""The base class of indexes: transactions, versions, ids and input validation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, Self

import lmdb
import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrieval.contract import DescriptorSpace
from retrieval.errors import InputError
from retrieval.index.batches import BeginTransaction, map_key_range
from retrieval.index.environment import EnvironmentHandle
from retrieval.index.id_filter import IdFilter, IdMask
from retrieval.index.records import (
    IndexRecords,
    LmdbDatabase,
    LmdbTransaction,
    RecordKind,
    compute_key_prefix,
    pack_number,
    unpack_number,
)
from retrieval.metrics import Canberra, Descriptor, Descriptors, Metric
from retrieval.model import hash_arrays

type IdArray = NDArray[np.int64]
type RecordFunction[R] = Callable[[IndexRecords, int, memoryview], R]
type Neighbours = tuple[IdArray, NDArray[np.float64]]

FORMAT_VERSION = 1
MAX_MAGNITUDE = 1e12  # far above any descriptor, and far below where float32 bounds would overflow


def _to_id_array(ids: ArrayLike | Set[int]) -> IdArray:
    array = np.asarray(list(ids) if isinstance(ids, Set) else ids)
    if array.ndim != 1:
        raise InputError(f"ids must be a flat list, not of shape {array.shape}")
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**63):
        raise InputError("an id must be a whole number from 0 to 2**63 - 1")
    return np.array(array, dtype=np.int64)


def to_checked_array(
    values: Any, dimensions: int, ndims: tuple[int, ...], signed: bool = True
) -> NDArray[Any]:
    """Return `values` as an array with one of `ndims` axes, the last of length `dimensions`.

    Raises `InputError` for another shape, a magnitude over `MAX_MAGNITUDE`, or a negative number
    unless `signed`.
    """
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError("the descriptors differ in length") from None
    if array.dtype.kind not in "fiub":
        raise InputError("a descriptor must be an array of real numbers")
    if array.ndim not in ndims or array.shape[-1] != dimensions or not array.size:
        expected = "a vector" if ndims == (1,) else "rows"
        raise InputError(f"wrong shape {array.shape}: expected {expected} of {dimensions} numbers")
    minimum, maximum = float(array.min()), float(array.max())
    if not -MAX_MAGNITUDE <= minimum <= maximum <= MAX_MAGNITUDE:
        raise InputError(f"a descriptor holds NaN or a number beyond ±{MAX_MAGNITUDE:.0e}")
    if minimum < 0 and not signed:
        raise InputError("a descriptor holds a negative number, which this distance cannot compare")
    return array


class DescriptorIndex(ABC):
    """Descriptors by id, searched exactly.

    Each method works in `txn`, which must have been begun with `buffers=True`, or else in a
    transaction of its own. Bad input is refused before anything is written. Any number of threads
    and processes may use one index.
    """

    def __init__(
        self, env: lmdb.Environment, db: LmdbDatabase, name: str, space: DescriptorSpace
    ) -> None:
        self.space = space
        self._env, self._db, self._prefix = env, db, compute_key_prefix(name)
        self._identity = f"{FORMAT_VERSION} {_hash_metric(space.metric)} {space.version}".encode()
        self._environment_handle: EnvironmentHandle | None = None  # if it has its own directory
        self._closed = False

    def nearest(
        self,
        descriptor: ArrayLike,
        k: int = 10,
        allowed: ArrayLike | Set[int] | IdMask | None = None,
        txn: LmdbTransaction | None = None,
    ) -> Neighbours:
        """Return the ids and distances of the `k` nearest entries, ascending, with ties by id.

        With `allowed`, only those ids count. Where there are fewer than `k`, all are returned.
        """
        query = self._validate_query(descriptor)
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be a whole number of at least 1, not {k!r}")
        if allowed is not None and not isinstance(allowed, IdMask):
            allowed = _to_id_array(allowed)
        with self._open_records(txn) as records:
            if not (k := int(min(k, records.entry_count))):
                return np.empty(0, np.int64), np.empty(0)
            return self._find_nearest(records, query, k, allowed)

    def insert(self, id: int, descriptor: ArrayLike, txn: LmdbTransaction | None = None) -> None:
        """Add a descriptor under an id that is not in use."""
        self.extend([id], [self._validate_query(descriptor)], txn)

    def extend(
        self, ids: ArrayLike, descriptors: Descriptors, txn: LmdbTransaction | None = None
    ) -> None:
        """Add many descriptors, all or none."""
        new_ids, checked = self._validate_entries(ids, descriptors)
        with self._open_records(txn, write=True) as records:
            self._add_new(records, new_ids, checked)

    def delete(self, id: int, txn: LmdbTransaction | None = None) -> None:
        with self._open_records(txn, write=True) as records:
            self._remove(records, _require_id(records, id))
            records.delete(RecordKind.ENTRY, int(id))
            records.put(RecordKind.COUNT, 0, pack_number(records.entry_count - 1))

    def get(self, id: int, txn: LmdbTransaction | None = None) -> Descriptor:
        """Return a copy of the descriptor stored under `id`."""
        with self._open_records(txn) as records:
            return self._read_descriptor(records, _require_id(records, id))

    def count(self, txn: LmdbTransaction | None = None) -> int:
        with self._open_records(txn) as records:
            return records.entry_count

    def ids(self, txn: LmdbTransaction | None = None) -> IdArray:
        """Return every id, ascending."""
        with self._open_records(txn) as records:
            return np.fromiter(records.iterate_numbers(RecordKind.ENTRY), np.int64)

    def contains(self, id: int, txn: LmdbTransaction | None = None) -> bool:
        with self._open_records(txn) as records:
            return records.get(RecordKind.ENTRY, id) is not None

    def map_ids[R](
        self, begin: BeginTransaction, function: Callable[[LmdbTransaction, int], R]
    ) -> Iterator[R]:
        """Yield `function(txn, id)` for every id, ascending, in short transactions."""
        return self._map_records(begin, RecordKind.ENTRY, lambda r, id, _: function(r.txn, id))

    @abstractmethod
    def refit(self, begin_write: BeginTransaction | None = None) -> None:
        """Replace whatever was fitted to an entry that has since been deleted.

        It works in short transactions, beside other readers and writers. Call it again if it was
        interrupted: until then searches stay exact, but are slow.
        """

    def clear(self, txn: LmdbTransaction | None = None) -> None:
        """Remove every entry, whichever version wrote it."""
        with self._open_records(txn, write=True, any_version=True) as records:
            records.drop()
            records.put(RecordKind.IDENTITY, 0, self._identity)

    def verify(self, txn: LmdbTransaction | None = None) -> list[str]:
        """Read the whole index, and return one message per defect.

        Without `txn` it reads in short transactions, and others may write meanwhile.
        """
        begin: BeginTransaction = self._begin if txn is None else lambda: nullcontext(txn)
        try:
            with self._open_records(txn):  # raises for another version
                pass
            defects = list(chain.from_iterable(self._map_record_defects(begin)))
            with self._open_records(txn) as records:
                structure_defects, stored_count = self._verify_structure(records)
                if not structure_defects and stored_count != (count := records.entry_count):
                    defects.append(f"the index counts {count} entries but lists {stored_count}")
            return defects + structure_defects
        except (ValueError, OverflowError, lmdb.CorruptedError) as error:
            return [str(error)]

    def close(self) -> None:
        """Close the index. Searches in progress in other threads finish first."""
        self._closed, self._environment_handle = True, None  # released with its last reference

    def __len__(self) -> int:
        return self.count()

    def __bool__(self) -> bool:
        return True  # an empty index is still an index, and testing for one reads nothing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _open_records(
        self, txn: LmdbTransaction | None, write: bool = False, any_version: bool = False
    ) -> Iterator[IndexRecords]:
        handle = self._environment_handle  # keeps the pages mapped if another thread closes it
        if self._closed:
            raise InputError("the index is closed")
        try:
            if txn is None:
                with self._env.begin(write=write, buffers=True) as own_txn:
                    yield self._check_identity(own_txn, any_version)
            else:
                yield self._check_identity(txn, any_version)
        finally:
            del handle

    @contextmanager
    def _begin(self, write: bool = False) -> Iterator[LmdbTransaction]:
        with self._open_records(None, write) as records:
            yield records.txn

    def _map_records[R](
        self, begin: BeginTransaction, kind: RecordKind, function: RecordFunction[R]
    ) -> Iterator[R]:
        """Yield `function(records, number, value)` for each record of a kind, in batches."""
        start = self._prefix + kind

        def visit(txn: LmdbTransaction, key: bytes, value: memoryview) -> R:
            records = IndexRecords(txn, self._db, self._prefix)
            return function(records, unpack_number(key[len(start) :]), value)

        return map_key_range(begin, start, start + b"\xff", visit, self._db)

    def _check_identity(self, txn: LmdbTransaction, any_version: bool) -> IndexRecords:
        records = IndexRecords(txn, self._db, self._prefix)
        stored = records.get(RecordKind.IDENTITY)
        if stored is not None and stored != self._identity and not any_version:
            raise InputError(_describe_mismatch(bytes(stored).decode(), self.space.version))
        return records

    def _validate_entries(
        self, ids: ArrayLike, descriptors: Descriptors
    ) -> tuple[IdArray, Descriptors]:
        new_ids = _to_id_array(ids)
        if len(new_ids) != len(descriptors):
            raise InputError(f"there are {len(new_ids)} ids for {len(descriptors)} descriptors")
        ordered = np.sort(new_ids)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise InputError(f"id {repeated[0]} is given twice")
        return new_ids, self._validate_descriptors(descriptors) if len(new_ids) else []

    def _add_new(self, records: IndexRecords, ids: IdArray, descriptors: Descriptors) -> None:
        count = records.entry_count
        for id in ids.tolist() if count else ():
            if records.get(RecordKind.ENTRY, id) is not None:
                raise InputError(f"id {id} is already in the index")
        if not count:
            records.put(RecordKind.IDENTITY, 0, self._identity)
        if len(ids):
            self._add(records, ids, descriptors)
            records.put(RecordKind.COUNT, 0, pack_number(count + len(ids)))

    @abstractmethod
    def _validate_query(self, descriptor: ArrayLike) -> NDArray[Any]: ...

    @abstractmethod
    def _validate_descriptors(self, descriptors: Descriptors) -> Descriptors: ...

    @abstractmethod
    def _find_nearest(
        self, records: IndexRecords, query: NDArray[Any], k: int, allowed: IdFilter | None
    ) -> Neighbours:
        """Return the `k` nearest allowed entries, ascending, with ties by id."""

    @abstractmethod
    def _add(self, records: IndexRecords, ids: IdArray, descriptors: Descriptors) -> None:
        """Store new descriptors, each with an ENTRY record. The COUNT record is not yet updated."""

    @abstractmethod
    def _remove(self, records: IndexRecords, id: int) -> None:
        """Remove whatever is stored for `id` besides its ENTRY record."""

    @abstractmethod
    def _read_descriptor(self, records: IndexRecords, id: int) -> Descriptor: ...

    @abstractmethod
    def _map_record_defects(self, begin: BeginTransaction) -> Iterator[list[str]]:
        """Yield the defects of each record, as seen by the transaction that reads it."""

    @abstractmethod
    def _verify_structure(self, records: IndexRecords) -> tuple[list[str], int]:
        """Return the defects that need a single snapshot to detect, and the number of entries."""


def _require_id(records: IndexRecords, id: int) -> int:
    checked_id: int = _to_id_array([id]).item()
    if records.get(RecordKind.ENTRY, checked_id) is None:
        raise InputError(f"id {checked_id} is not in the index")
    return checked_id


def _hash_metric(metric: Metric) -> str:
    """Return a hash of `metric`, since a tree's bounding boxes are valid for no other."""
    parts = np.array([(part.start, part.stop, part.weight) for part in metric.parts], np.float64)
    weights = [metric.weights] if isinstance(metric, Canberra) else []
    return hash_arrays(parts, *weights)


def _describe_mismatch(identity: str, expected: str) -> str:
    stored_format, _, rest = identity.partition(" ")
    version = rest.partition(" ")[2]
    if stored_format != str(FORMAT_VERSION):
        return f"the index has format {stored_format}, not {FORMAT_VERSION}; build it again"
    if version == expected:
        return f"the index was built for another distance under version {version}; build it again"
    return f"the index holds version {version}, not {expected}; use that method or build it again"

"""A linear scan, for distances that no box can bound, such as those between sets of slices."""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrieval.index.base import DescriptorIndex, IdArray, Neighbours, to_checked_array
from retrieval.index.batches import BeginTransaction
from retrieval.index.id_filter import IdFilter, IdMask
from retrieval.index.records import IndexRecords, RecordKind
from retrieval.metrics import Descriptor, Descriptors

BATCH_SIZE = 256  # descriptors in memory at a time
ROW_COUNT = struct.Struct("<I")  # before the numbers; 0 for a plain vector


class LinearScan(DescriptorIndex):
    """Keeps each descriptor under its id, and compares a query with all of them."""

    def refit(self, begin_write: BeginTransaction | None = None) -> None:
        """A scan fits nothing to its entries."""

    def _validate_query(self, descriptor: ArrayLike) -> NDArray[Any]:
        return to_checked_array(descriptor, self.space.metric.dimensions, ndims=(1, 2))

    def _validate_descriptors(self, descriptors: Descriptors) -> Descriptors:
        return [self._validate_query(d).astype(np.float32, copy=False) for d in descriptors]

    def _find_nearest(
        self, records: IndexRecords, query: NDArray[Any], k: int, allowed: IdFilter | None
    ) -> Neighbours:
        stored = _iterate_entries(
            records, allowed.list_ids() if isinstance(allowed, IdMask) else allowed
        )
        ids: list[int] = []
        distances = [np.empty(0)]
        while batch := {id: self._decode(data) for id, data in islice(stored, BATCH_SIZE)}:
            ids += batch
            distances.append(self.space.metric.distances(query, list(batch.values())))
        all_ids, all_distances = np.array(ids, np.int64), np.concatenate(distances)
        order = np.lexsort((all_ids, all_distances))[:k]
        return all_ids[order], all_distances[order]

    def _add(self, records: IndexRecords, ids: IdArray, descriptors: Descriptors) -> None:
        records.put_many(RecordKind.ENTRY, ids.tolist(), map(_encode, descriptors))

    def _remove(self, records: IndexRecords, id: int) -> None:
        """The ENTRY record is all there is."""

    def _read_descriptor(self, records: IndexRecords, id: int) -> Descriptor:
        return self._decode(records.require(RecordKind.ENTRY, id))

    def _map_record_defects(self, begin: BeginTransaction) -> Iterator[list[str]]:
        def list_defects(_: IndexRecords, id: int, data: memoryview) -> list[str]:
            try:
                self._validate_query(self._decode(data))
            except ValueError, struct.error:
                return [f"entry {id} is damaged"]
            return []

        return self._map_records(begin, RecordKind.ENTRY, list_defects)

    def _verify_structure(self, records: IndexRecords) -> tuple[list[str], int]:
        return [], sum(1 for _ in records.iterate_numbers(RecordKind.ENTRY))

    def _decode(self, data: memoryview) -> Descriptor:
        (rows,), columns = ROW_COUNT.unpack_from(data), self.space.metric.dimensions
        numbers = np.frombuffer(data, np.float32, offset=ROW_COUNT.size)
        return numbers.reshape((rows, columns) if rows else columns).copy()


def _encode(descriptor: Descriptor) -> bytes:
    return ROW_COUNT.pack(len(descriptor) if descriptor.ndim == 2 else 0) + descriptor.tobytes()


def _iterate_entries(records: IndexRecords, ids: IdArray | None) -> Iterator[tuple[int, Any]]:
    if ids is None:
        return records.items(RecordKind.ENTRY)
    entries = ((id, records.get(RecordKind.ENTRY, id)) for id in np.unique(ids).tolist())
    return ((id, data) for id, data in entries if data is not None)

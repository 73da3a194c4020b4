"""Columns: one value for each case ID, stored in blocks so that a scan of all cases is fast."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from dicomnode.storage.tables import BaseTable, Txn

BLOCK_SIZE = 1000  # case IDs; a block of numbers then fills two pages
CODE_BYTES = 2 * BLOCK_SIZE
LENGTH_BYTES = 4

type IdMaskArray = NDArray[np.bool_]
"""Indexed by case ID."""


class Column[V](BaseTable):
    """A block whose values are all empty has no row, so a removed case leaves nothing behind."""

    def __init__(self, name: str) -> None:
        super().__init__(f"column-{name}", rebuild="clear", erase="custom")

    def decode(self, stored: bytes) -> bytes:
        return stored

    def iterate_blocks(self, txn: Txn) -> Iterator[tuple[int, memoryview]]:
        """Yield the first case ID and the stored bytes of each block."""
        cursor, prefix = txn.cursor(), self._prefix
        for key, value in cursor if cursor.set_range(prefix) else ():
            if key[: len(prefix)] != prefix:
                return
            yield int(bytes(key[len(prefix) :])) * BLOCK_SIZE, value

    def compute_update(
        self, txn: Txn, block_number: int, values_by_slot: Mapping[int, V]
    ) -> tuple[bytes, bytes] | None:
        """Return the block's key and its new bytes, which may be empty; None if it is unchanged."""
        key = self._make_key(f"{block_number:010}")
        before = bytes(txn.get(key) or b"")
        after = self._replace_values(before, values_by_slot)
        return None if after == before else (key, after)

    def update_block(self, txn: Txn, block_number: int, values_by_slot: Mapping[int, V]) -> None:
        if update := self.compute_update(txn, block_number, values_by_slot):
            if update[1]:
                self.put_record(txn, *update)
            else:
                self.delete_record(txn, update[0])

    def _replace_values(self, block: bytes, values_by_slot: Mapping[int, V]) -> bytes:
        raise NotImplementedError


class NumberColumn(Column[float | None]):
    """A block is `BLOCK_SIZE` float64 numbers. None is stored as NaN, which fails every limit."""

    def read_values(self, txn: Txn, id_count: int) -> NDArray[np.float64]:
        """Return the values of the IDs below `id_count`."""
        values = np.empty(id_count + -id_count % BLOCK_SIZE, "<f8")
        target, end = memoryview(values).cast("B"), 0
        for start, block in self.iterate_blocks(txn):
            if start >= id_count:
                break
            if start > end:
                values[end:start] = np.nan
            end = start + BLOCK_SIZE
            target[8 * start : 8 * end] = block
        values[end:] = np.nan
        return values[:id_count]

    def _replace_values(self, block: bytes, values_by_slot: Mapping[int, float | None]) -> bytes:
        values = np.frombuffer(block, "<f8").copy() if block else np.full(BLOCK_SIZE, np.nan, "<f8")
        values[list(values_by_slot)] = np.array(list(values_by_slot.values()), np.float64)
        return b"" if np.isnan(values).all() else values.tobytes()


class TextColumn(Column[bytes]):
    """Each case has any number of texts, given as the result of `encode_texts`.

    A block is dictionary-encoded: a uint16 code for each slot, the uint32 offsets at which each
    distinct value starts and the last one ends, and those values in ascending order.
    """

    def _replace_values(self, block: bytes, values_by_slot: Mapping[int, bytes]) -> bytes:
        values, codes = [b""], np.zeros(BLOCK_SIZE, np.intp)
        if block:
            first_offset = int.from_bytes(block[CODE_BYTES : CODE_BYTES + 4], "little")
            offsets = np.frombuffer(block[CODE_BYTES:first_offset], "<u4").tolist()
            values = [block[start:end] for start, end in pairwise(offsets)]
            codes = np.frombuffer(block, "<u2", BLOCK_SIZE).astype(np.intp)
        if all(values[codes[slot]] == value for slot, value in values_by_slot.items()):
            return block
        code_by_value = {value: code for code, value in enumerate(values)}
        codes[list(values_by_slot)] = [
            code_by_value.setdefault(value, len(code_by_value)) for value in values_by_slot.values()
        ]
        values = list(code_by_value)
        used_codes = sorted(np.flatnonzero(np.bincount(codes)).tolist(), key=values.__getitem__)
        new_codes = np.zeros(len(values), "<u2")
        new_codes[used_codes] = np.arange(len(used_codes))
        if (values := [values[code] for code in used_codes]) == [b""]:
            return b""
        ends = np.cumsum([CODE_BYTES + 4 * (len(values) + 1), *map(len, values)], dtype="<u4")
        return b"".join([new_codes[codes].tobytes(), ends.tobytes(), *values])


def encode_texts(texts: Sequence[str]) -> bytes:
    """Return a value of a `TextColumn`: each text in UTF-8, after its length."""
    value = b""
    for text in texts:
        encoded = text.encode(errors="surrogatepass")
        value += len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded
    return value

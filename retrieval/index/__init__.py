"""Exact nearest-neighbour indexes on LMDB. Importing this loads neither NumPy nor numba."""

from collections.abc import Iterable
from itertools import count
from typing import TYPE_CHECKING

import lmdb

from retrieval.index import records
from retrieval.index.batches import limit_duration
from retrieval.index.records import LmdbDatabase, LmdbTransaction

if TYPE_CHECKING:
    from retrieval.contract import DescriptorSpace
    from retrieval.index.base import DescriptorIndex


def open_index(
    env: lmdb.Environment, db: LmdbDatabase, name: str, space: DescriptorSpace
) -> DescriptorIndex:
    """Return the index called `name` in `db`: an X-tree where the metric allows, else a scan.

    Any number of indexes may share `db`. Nothing is written, and an unknown name is empty.
    """
    from retrieval.index.xtree import get_index_class

    return get_index_class(space)(env, db, name, space)


def drop_index(db: LmdbDatabase, name: str, txn: LmdbTransaction) -> None:
    """Delete the index called `name`, whichever method or release wrote it."""
    records.IndexRecords(txn, db, records.compute_key_prefix(name)).drop()


def drop_other_indexes(db: LmdbDatabase, names: Iterable[str], txn: LmdbTransaction) -> bool:
    """Delete one batch of records of the indexes not in `names`. True once none is left."""
    retained, start = set(map(records.compute_key_prefix, names)), b""
    with txn.cursor(db) as cursor:
        for _ in limit_duration(count()):
            while cursor.set_range(start):
                if (prefix := bytes(cursor.key()[: records.PREFIX_BYTES])) not in retained:
                    break
                start = prefix + b"\xff"
            else:
                return True
            cursor.delete()
    return False


def warm_up() -> None:
    """Compile the search, or load it from numba's cache, so that no query waits for that."""
    from retrieval.index.search import compile_search

    compile_search()

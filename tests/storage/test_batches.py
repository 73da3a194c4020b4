"""Tables are read in short transactions, while others write."""

import pytest

from dicomnode.storage.cases import TOTALS
from dicomnode.storage.catalogue import SERIES_BY_STUDY
from dicomnode.storage.migrations import open_store
from retrieval.index import batches


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        with store.write() as txn:
            for number in range(0, 20, 2):
                TOTALS.put(txn, f"{number:02}", number)
        yield store


def count_open_readers(store):
    return sum(line.split()[-1].isdigit() for line in store.env.readers().splitlines())


@pytest.mark.parametrize("batch_seconds", [0, 60])
def test_no_transaction_is_open_while_the_consumer_runs(store, monkeypatch, batch_seconds):
    monkeypatch.setattr(batches, "BATCH_SECONDS", batch_seconds)
    rows = TOTALS.map_values(store.read, lambda _, value: (value, count_open_readers(store)))
    observed = [(*row, count_open_readers(store)) for row in rows]
    assert observed == [(number, 1, 0) for number in range(0, 20, 2)]
    values = batches.map_in_batches(store.read, ["04", "05", "00"], TOTALS.get)
    assert [(value, count_open_readers(store)) for value in values] == [(4, 0), (None, 0), (0, 0)]


def test_a_scan_resumes_after_its_last_key_is_deleted(store, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SECONDS", 0)
    visited = []
    for value in TOTALS.scan_values(store.read):
        visited.append(value)
        with store.write() as txn:
            TOTALS.delete(txn, f"{value:02}")
            if value == 4:
                TOTALS.put(txn, "01", 1)
                TOTALS.put(txn, "05", 5)
                TOTALS.delete(txn, "06")
    assert visited == [0, 2, 4, 5, 8, 10, 12, 14, 16, 18]


def test_a_secondary_index_range_is_scanned(store, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SECONDS", 0)
    with store.write() as txn:
        for key in ("a", "b", "c", "cc"):
            for member in ("1", "2"):
                SERIES_BY_STUDY.add(txn, key, key + member)
    assert list(SERIES_BY_STUDY.scan_range(store.read, "b", "c")) == ["b1", "b2", "c1", "c2"]

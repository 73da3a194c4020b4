"""The typed tables behave as sorted dictionaries, whatever their keys hold."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.storage import job_queue
from dicomnode.storage.migrations import open_store
from dicomnode.storage.tables import SecondaryIndex, Table

POLICIES = {"rebuild": "clear", "erase": "keep"}
KEYS = st.text("a\0\1é", max_size=3) | st.text("ab", min_size=1, max_size=2).map(
    lambda end: "x" * 600 + end
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("store")) as opened:
        yield opened


@given(st.lists(st.tuples(KEYS, st.none() | st.integers(0, 9))))
def test_a_table_is_a_dictionary(store, changes):
    table, neighbour, expected = (
        Table("test", tuple[str, int], **POLICIES),
        Table("test2", int, **POLICIES),
        {},
    )
    with store.write() as txn:
        table.clear(txn)
        neighbour.put(txn, "", 1)
        for key, value in changes:
            if value is None:
                table.delete(txn, key)
                expected.pop(key, None)
            else:
                table.put(txn, key, (key, value))
                expected[key] = value
        assert dict(table.values(txn)) == expected
        assert table.count(txn) == len(expected)
        short_keys = [key for key, _ in table.values(txn, reverse=True) if len(key) < 9]
        assert short_keys == sorted(short_keys, reverse=True)
        assert neighbour.get(txn, "") == 1


@given(st.sets(st.tuples(KEYS, KEYS)))
def test_a_secondary_index_separates_keys(store, pairs):
    index = SecondaryIndex("links", **POLICIES)
    with store.write() as txn:
        index.clear(txn)
        for pair in pairs:
            index.add(txn, *pair)
        for key, _ in pairs:
            assert sorted(index.list_members(txn, key)) == sorted(b for a, b in pairs if a == key)


def test_live_jobs_run_first_and_a_job_enqueued_while_running_runs_again(store):
    with store.write() as txn:
        job_queue.enqueue_job(txn, "study", "bulk")
        job_queue.enqueue_job(txn, "study", "not quiet", live=True, delay_seconds=3600)
        job_queue.enqueue_job(txn, "study", "live", live=True)
        running = job_queue.find_next_job(txn, ())
        assert running.subject == "live"
        assert job_queue.find_next_job(txn, {running.key}).subject == "bulk"
    with store.write() as txn:
        job_queue.enqueue_job(txn, "study", "live")
        assert not job_queue.finish_job(txn, running)
        assert job_queue.finish_job(txn, job_queue.find_next_job(txn, ()))
        assert job_queue.JOBS.count(txn) == 2


@given(st.lists(st.tuples(st.text("ab", max_size=3), st.sampled_from("xyz"))), st.integers(1, 5))
def test_scan_matching_is_independent_of_the_batch_size(store, rows, batch_size):
    index = SecondaryIndex("test-scan", **POLICIES)
    with store.write() as txn:
        index.clear(txn)
        for key, member in rows:
            index.add(txn, key, member)
    with patch("dicomnode.storage.tables._SCAN_BATCH_SIZE", batch_size):
        members = list(index.scan_matching(store.read, lambda key: "b" in key))
    assert members == [member for key, member in sorted(set(rows)) if "b" in key]

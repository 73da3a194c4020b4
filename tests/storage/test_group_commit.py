import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dicomnode.storage.migrations import open_store
from dicomnode.storage.store import META


def commit_during_slow_commit(store, names):
    """Commit each name from its own thread, while the first change keeps the others waiting."""
    started = threading.Event()

    def block_until_all_pending(_):
        started.set()
        assert store.wait_until(lambda: len(store.group_commit._pending) == len(names), 60)

    def make_change(name):
        def put(txn):
            META.put(txn, name, "written")
            if name == "faulty":
                raise ValueError(name)
            return txn.id()

        return put

    with ThreadPoolExecutor(len(names) + 1) as pool:
        pool.submit(store.group_commit.commit, block_until_all_pending)
        started.wait()
        return [pool.submit(store.group_commit.commit, make_change(name)) for name in names]


def test_pending_changes_share_one_commit(tmp_path):
    with open_store(tmp_path) as store:
        futures = commit_during_slow_commit(store, "abc")
        assert len({future.result() for future in futures}) == 1
        with store.read() as txn:
            assert all(META.has(txn, name) for name in "abc")


def test_a_failing_change_does_not_fail_the_others(tmp_path):
    with open_store(tmp_path) as store:
        first, faulty, last = commit_during_slow_commit(store, ["a", "faulty", "b"])
        with pytest.raises(ValueError, match="faulty"):
            faulty.result()
        assert first.result() != last.result()
        with store.read() as txn:
            assert [META.has(txn, name) for name in ("a", "faulty", "b")] == [True, False, True]

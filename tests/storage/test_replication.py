"""A replica equals one commit, although every batch is read from another."""

import random

import pytest

from dicomnode.storage import replication
from dicomnode.storage.migrations import open_store
from dicomnode.storage.replication import KeyRange, open_standalone, replicate, write_replica
from retrieval.index import batches


def write_randomly(store, generator, change_count):
    with store.write() as txn:
        for _ in range(change_count):
            database = generator.choice([store.records, store.trees])
            key = b"%03d" % generator.randrange(600) * 40
            if generator.random() < 0.4:
                txn.delete(key, db=database)
            else:
                txn.put(key, generator.randbytes(generator.choice([0, 9, 700, 9000])), db=database)


def read_ranges(env, ranges):
    with env.begin() as txn:
        return {
            (key_range.database_name, key): value
            for key_range in ranges
            for key, value in txn.cursor(key_range.database)
            if key_range.start <= key < key_range.stop
        }


@pytest.mark.parametrize("seed", range(4))
def test_the_changes_add_up_to_the_last_commit(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(batches, "BATCH_SECONDS", 0)
    generator, replica = random.Random(seed), {}
    with open_store(tmp_path) as store:
        ranges = [
            KeyRange(b"records", store.records, b"05", b"12"),
            KeyRange(b"records", store.records, b"30", b"35"),
            KeyRange(b"trees", store.trees, *([b"50"] if seed % 2 else [])),
        ]
        write_randomly(store, generator, 1000)
        expected = {}

        def apply(changes):
            nonlocal expected
            for change in changes:
                assert replica.pop(change[:2], None) == change.old_value
                if change.new_value is not None:
                    replica[change[:2]] = change.new_value
            expected = read_ranges(store.env, ranges)
            if generator.random() < 0.03:  # the depth of the tree changes
                with store.write() as txn:
                    txn.drop(store.trees, delete=False)
            for _ in range(generator.randrange(3)):
                write_randomly(store, generator, generator.choice([1, 5, 60]))

        replicate(store.environment, ranges, apply)
    assert replica == expected
    assert len(replica) > 20


def test_a_stalled_consumer_holds_no_old_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SECONDS", 0)
    with open_store(tmp_path) as store:

        def has_only_current_readers():
            snapshot_ids = {line.split()[-1] for line in store.env.readers().splitlines()}
            last_commit = store.env.info()["last_txnid"]
            return all(
                int(snapshot_id) == last_commit
                for snapshot_id in snapshot_ids
                if snapshot_id.isdigit()
            )

        def apply(changes):
            batch_sizes.append(len(changes))
            for number in range(3):
                with store.write() as txn:
                    txn.put(b"other", b"%d" % number, db=store.trees)
                assert store.wait_until(has_only_current_readers, 60)

        batch_sizes = []
        replicate(store.environment, [KeyRange(b"records", store.records)], apply)
    assert len(batch_sizes) > 1


def test_a_written_replica_has_the_rows_that_changed_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SECONDS", 0)
    generator = random.Random(0)
    with open_store(tmp_path / "data") as store:
        ranges = [KeyRange(b"records", store.records), KeyRange(b"trees", store.trees)]
        write_randomly(store, generator, 150)

        def replicate_under_writes(environment, ranges, apply):
            def apply_and_write(changes):
                states.append(read_ranges(store.env, ranges))
                apply(changes)
                write_randomly(store, generator, 2)

            replicate(environment, ranges, apply_and_write)

        states = []
        monkeypatch.setattr(replication, "replicate", replicate_under_writes)
        write_replica(store.environment, ranges, tmp_path / "replica.mdb")
    with open_standalone(tmp_path / "replica.mdb", write=False) as env:
        names = b"records", b"trees"
        copied = [KeyRange(name, env.open_db(name, create=False)) for name in names]
        assert read_ranges(env, copied) == states[-1] != states[0]

"""Wiping overwrites the file in place: no deleted byte stays, and no record changes."""

import random
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lmdb.verify import verify

from dicomnode.storage import wiping
from dicomnode.storage.migrations import open_store
from dicomnode.storage.page_buffers import overwrite_page_buffers
from dicomnode.storage.store import META
from dicomnode.storage.wiping import compute_next_separator
from retrieval.index import batches

# It writes the secrets, so its page buffers hold them, and then other rows until stdin closes.
WRITER_SCRIPT = """
import random, select, sys
from pathlib import Path
from dicomnode.storage.migrations import open_store
from dicomnode.storage.store import META
store, generator, rows = open_store(Path(sys.argv[1])), random.Random(0), {}
for operation in (META.put, lambda txn, key, _: META.delete(txn, key)):
    with store.write() as txn:
        for number in range(12_000):
            operation(txn, f"{number:05} SECRET", "SECRET" * (number % 500))
print(flush=True)
while True:
    is_last = select.select([sys.stdin], [], [], 0.002)[0]
    with store.write() as txn:
        for key, value in rows.items():
            assert META.get(txn, key) == value
        for number in range(14_000) if is_last else generator.sample(range(300), 5):
            key = f"{number:05} live"
            META.put(txn, key, value := "v" * generator.choice([1, 300, 2100, 2100, 2100, 5000]))
            rows[key] = value
    if is_last:
        break
"""


def read_file(store):
    return (store.directory / "catalogue" / "data.mdb").read_bytes()


def assert_valid(store, rows):
    assert verify(str(store.directory / "catalogue")) == []
    with store.read() as txn:
        assert {key: META.get(txn, key) for key in rows} == rows


def fill_and_delete(store, seed):
    """Keys count up, as patient IDs do, and are long, so that the tree is four levels deep."""
    generator = random.Random(seed)
    rows = {f"P{number:05}" + "." * 180: f"<{number:05}>" for number in range(3000)}
    rows = {key: text * generator.choice([1, 40, 40, 400, 900]) for key, text in rows.items()}
    with store.write() as txn:
        for key in generator.sample(list(rows), len(rows)):
            META.put(txn, key, rows[key])
    with store.write() as txn:
        for key in generator.sample(list(rows), 900):
            META.delete(txn, key)
            del rows[key]
    return rows


def find_numbers(store):
    """Return the numbers in the keys, and in the values, that the file holds anywhere."""
    content = read_file(store)
    return [set(re.findall(pattern, content)) for pattern in (rb"P(\d{5})", rb"<(\d{5})>")]


keys = st.lists(st.sampled_from(b"\0ab\xff"), min_size=1, max_size=5).map(bytes)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sets(keys, min_size=3, max_size=3), st.randoms(use_true_random=False))
def test_every_mix_of_a_separator_and_its_next_step_is_valid(three_keys, generator):
    key_before, separator, key_after = sorted(three_keys)
    for _ in range(2):
        step = compute_next_separator(separator, key_before, key_after)
        for _ in range(8):
            mixed = bytes(map(generator.choice, zip(separator, step, strict=True)))
            assert key_before < mixed <= key_after
        separator = step
    assert compute_next_separator(separator, key_before, key_after) == separator


@pytest.mark.parametrize("batch_seconds", [0.0005, 60])
def test_no_deleted_key_or_value_stays_and_the_file_does_not_grow(
    tmp_path, monkeypatch, batch_seconds
):
    monkeypatch.setattr(batches, "BATCH_SECONDS", batch_seconds)
    with open_store(tmp_path) as store:
        rows = fill_and_delete(store, seed=int(batch_seconds))
        with pytest.raises(ZeroDivisionError), store.write() as txn:
            META.put(txn, "aborted", "<99999>" * 1000)
            raise ZeroDivisionError
        with (tmp_path / "catalogue" / "data.mdb").open("ab") as file:  # as by a killed commit
            file.write(b"<99999>".ljust(store.env.stat()["psize"] * 99, b"\0"))
        expected, size = {key[1:6].encode() for key in rows}, len(read_file(store))
        assert all(numbers > expected for numbers in find_numbers(store))
        wiping.wipe_file(store)
        assert find_numbers(store) == [expected] * 2
        assert len(read_file(store)) < size
        assert_valid(store, rows)


def test_an_interruption_at_any_write_loses_nothing(tmp_path, monkeypatch):
    write_at, write_count = wiping._write_at, 0

    def write_half_and_fail(store, offset, content):
        nonlocal write_count
        write_count += 1
        if write_count in (20, 150, 400, 900, 1500):
            write_at(store, offset, content[: len(content) // 2])
            raise InterruptedError
        write_at(store, offset, content)

    monkeypatch.setattr(wiping, "_write_at", write_half_and_fail)
    with open_store(tmp_path) as store:
        rows = fill_and_delete(store, seed=2)
        for _ in range(5):
            with pytest.raises(InterruptedError):
                wiping.wipe_file(store)
            assert_valid(store, rows)
        wiping.wipe_file(store)
        assert find_numbers(store) == [{key[1:6].encode() for key in rows}] * 2
        assert_valid(store, rows)


@contextmanager
def run_writer(directory):
    command = [sys.executable, "-c", WRITER_SCRIPT, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        yield
    assert writer.returncode == 0


def test_a_concurrent_writer_loses_nothing_and_brings_nothing_back(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SECONDS", 0.002)
    with open_store(tmp_path) as store:
        with run_writer(tmp_path):
            assert b"SECRET" in read_file(store)
            wiping.wipe_file(store)
        assert read_file(store).count(b"SECRET") == 0
        assert_valid(store, {})


def test_pages_of_an_open_snapshot_are_left_alone(tmp_path, monkeypatch):
    find_nonzero_free_pages, readers = wiping._find_nonzero_free_pages, []

    def open_reader_and_free_its_pages(store):
        readers.append(store.read())
        for _ in range(3):
            with store.write() as txn:
                for key in rows:
                    META.put(txn, key, "new")
        return find_nonzero_free_pages(store)

    monkeypatch.setattr(wiping, "_find_nonzero_free_pages", open_reader_and_free_its_pages)
    with open_store(tmp_path) as store:
        rows = fill_and_delete(store, seed=3)
        wiping.wipe_file(store)
        with readers[0] as txn:
            assert {key: META.get(txn, key) for key in rows} == rows


def test_zeroing_covers_the_page_buffers_used_since_the_last_call(tmp_path):
    with open_store(tmp_path) as store:
        assert overwrite_page_buffers(store.env) < 2000
        with store.write() as txn:
            for number in range(8000):
                txn.put(b"%d" % number, b"vector".ljust(2048, b"\0"), db=store.trees)
        assert 8000 < overwrite_page_buffers(store.env) < 11_000
        assert overwrite_page_buffers(store.env) < 2000

"""Ctrl-Z stops a command only while none of its threads holds the write lock."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from dicomnode.storage.migrations import open_store
from dicomnode.storage.store import META

COMMAND = """
import itertools, os, signal, sys, threading
from pathlib import Path
from dicomnode.cli import main
from dicomnode.storage.migrations import open_store
from dicomnode.storage.store import META

def write_on_request(store):
    with store.write() as txn:
        META.put(txn, "written", "yes")
        print("locked", flush=True)
        sys.stdin.readline()
    sys.stdin.readline()

def write_forever(store):
    print("locked", flush=True)
    for number in itertools.count():
        with store.write() as txn:
            META.put(txn, "written", str(number))

def run_command(*_, **__):
    store, scenario = open_store(Path(sys.argv[1])), sys.argv[2]
    if scenario == "main thread":
        return write_on_request(store)
    targets = [write_on_request] if scenario == "other thread" else [write_forever] * 3
    for target in targets:
        (thread := threading.Thread(target=target, args=[store])).start()
    thread.join()

main.create_cli_app = lambda: run_command
main.main()
"""


@contextmanager
def start_writer(directory, scenario):
    """The process gets a group of its own, as a shell's job does."""
    command = [sys.executable, "-c", COMMAND, directory, scenario]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, process_group=0, **pipes) as process:
        try:
            assert process.stdout.readline().startswith(b"locked")
            yield process
        finally:
            process.kill()


def wait_for_stop(process):
    _, status = os.waitpid(process.pid, os.WUNTRACED)
    assert os.WIFSTOPPED(status) and os.WSTOPSIG(status) == signal.SIGTSTP


def read_under_write_lock(directory):
    with open_store(directory) as store, store.write() as txn:
        return META.get(txn, "written")


@pytest.mark.parametrize("scenario", ["main thread", "other thread"])
def test_the_stop_follows_the_commit(tmp_path, scenario):
    with start_writer(tmp_path, scenario) as process:
        process.send_signal(signal.SIGTSTP)
        process.stdin.write(b"commit\n")
        wait_for_stop(process)
        assert read_under_write_lock(tmp_path) == "yes"
        process.send_signal(signal.SIGCONT)
        process.stdin.write(b"exit\n")
        assert process.wait() == 0


def test_threads_that_write_without_a_pause_do_not_prevent_the_stop(tmp_path):
    with start_writer(tmp_path, "busy threads") as process, open_store(tmp_path) as store:
        for _ in range(10):
            last_commit = store.env.info()["last_txnid"]
            assert store.wait_until(
                lambda n=last_commit: store.env.info()["last_txnid"] > n + 3, 60
            )
            process.send_signal(signal.SIGTSTP)
            wait_for_stop(process)
            assert read_under_write_lock(tmp_path)
            process.send_signal(signal.SIGCONT)

"""Runs a node through storing, indexing, sending and reindexing, with kills at seeded times.

Nodes are forked from a process that has loaded the libraries, so that a restart is fast.
"""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from pydicom import dcmread

from dicomnode import service
from dicomnode.cli import serving
from dicomnode.cli.commands import serve
from dicomnode.dicom.building import encode_file
from dicomnode.maintenance.check import check_data_directory
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.storage import backlog
from dicomnode.storage.generations import REINDEXING
from dicomnode.storage.job_queue import JOBS
from dicomnode.storage.reindexing import adopt_models
from dicomnode.storage.store import META
from tests.maintenance.helpers import is_idle
from tests.network.helpers import format_peer_settings, run_storage_scp
from tests.prerequisites import require_program
from tests.routing.helpers import format_rule
from tests.running_node import RunningNode, get_private_value

PHASES = ("store", "index", "send", "reindex")
CALLER_SETTINGS = "".join(map(format_peer_settings, ("STORESCU", "FINDSCU", "GETSCU")))

_forkserver = multiprocessing.get_context("forkserver")
_forkserver.set_forkserver_preload([__name__, "dicomnode.web.app", "retrieval.index.search"])


def _serve(config, ready):
    service._warm_up = lambda *_: None
    serving.print_endpoints = lambda _: ready.send(True)
    serve.command(config)


def list_child_pids(pid):
    child_pids = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
            child_pids += [int(stat.parent.name)] if int(parent) == pid and state != "Z" else []
    return child_pids


def has_sent_all(txn):
    """An answer whose worker was killed is retried after a second, while the node is idle."""
    return is_idle(txn) and not any(backlog.iterate_problems(txn))


class FaultInjectionRun(RunningNode):
    """`planned_kills` holds the number of kills per phase, and `performed_kills` counts them."""

    def __init__(self, directory, pacs_port, seed, planned_kills):
        settings = (
            CALLER_SETTINGS
            + format_peer_settings("PACS", pacs_port)
            + format_rule("PACS", "count = 2", Modality="SR")
        )
        super().__init__(directory, f'methods = ["size", "hist"]\n{settings}', quiet_seconds=0.05)
        self.generator, self.planned_kills, self.performed_kills = (
            random.Random(seed),
            Counter(planned_kills),
            Counter(),
        )
        self.node = Node(load_settings(self.config))
        with self.node.store.write() as txn:
            META.put(txn, "secret", "shared by all runs, so that their UIDs can be compared")

    def start(self):
        parent_end, child_end = _forkserver.Pipe()
        self.process = _forkserver.Process(target=_serve, args=(self.config, child_end))
        self.process.start()
        child_end.close()
        assert parent_end.recv()
        return self

    def stop(self, signal_number=signal.SIGTERM):
        os.kill(self.process.pid, signal_number)
        self.process.join()

    def __exit__(self, *_):
        self.stop()
        self.node.__exit__()

    def run_phases(self, scans):
        for number, (_, images, marks) in enumerate(scans):
            self._store_datasets([*images, marks])
            self._run_phase("index", 1, lambda txn: not JOBS.count(txn))
            self._run_phase("send", 5, has_sent_all)
            if number:
                self._switch_method(("hist", "ehist")[number % 2])
                self._run_phase("reindex", number, lambda txn: not REINDEXING.count(txn))

    def collect_results(self, scans):
        """Return every instance and every answer, as DCMTK retrieves them."""
        assert (get_status(self.node.store).problems, check_data_directory(self.node).messages) == (
            [],
            [],
        )
        instances, answers = {}, []
        for study, *_ in scans:
            instances |= {
                instance.SOPInstanceUID: instance for instance in map(dcmread, self.get(study.uid))
            }
            for method in load_settings(self.config).index.methods:
                hits, _ = self.find_similar(study.uid, method=method.upper())
                assert len(hits) == len(scans) - 1
                answers.append(
                    [[get_private_value(hit, key) for key in range(0x10, 0x19)] for hit in hits]
                )
        return instances, answers

    def _store_datasets(self, datasets):
        """As a modality does: what has been acknowledged is never sent again."""

        def send():
            directory = self._create_temp_directory()
            files = [directory / f"{n}.dcm" for n in range(len(datasets))]
            for file, instance in zip(files, datasets, strict=True):
                file.write_bytes(encode_file(instance))
            command = [require_program("storescu"), "-v", "-R", "127.0.0.1", str(self.port), *files]
            with Popen(command, stdout=PIPE, stderr=STDOUT, env={"TCP_NODELAY": "1"}) as storescu:
                for line in storescu.stdout:
                    if b"Received Store Response (Success)" in line:
                        del datasets[0]

        with ThreadPoolExecutor(1) as executor:
            max_count = len(datasets) - 1
            future = executor.submit(send)
            if self._wait_for_kill_point(
                "store", max_count, lambda _: not datasets, lambda _: -len(datasets)
            ):
                self.stop(signal.SIGKILL)
                self.performed_kills["store", "node"] += 1
                future.result()
                self.start()
                future = executor.submit(send)
            future.result()
        assert not datasets

    def _run_phase(self, phase, max_commits, is_finished):
        if self._wait_for_kill_point(phase, max_commits, is_finished):
            worker_pids = list_child_pids(self.process.pid)
            target = self.generator.choice(["node", "workers"]) if worker_pids else "node"
            self.performed_kills[phase, target] += 1
            if target == "node":
                self.stop(signal.SIGKILL)
            for pid in worker_pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            if target == "node":
                self.start()
        self._wait_until(is_finished)

    def _wait_for_kill_point(self, phase, max_steps, is_finished, get_step=methodcaller("id")):
        """Wait for a random number of steps. Return whether work is pending and a kill due.

        A step is by default a commit. Spooled images share one, so storing counts responses.
        """
        if self.planned_kills[phase] <= sum(
            n for (killed_phase, _), n in self.performed_kills.items() if killed_phase == phase
        ):
            return False
        with self.node.store.read() as txn:
            target_step = get_step(txn) + self.generator.randint(0, max_steps)
        self._wait_until(lambda txn: get_step(txn) >= target_step or is_finished(txn))
        time.sleep(self.generator.uniform(0, 0.01))
        with self.node.store.read() as txn:
            return not is_finished(txn)

    def _wait_until(self, condition):
        deadline = time.monotonic() + 240
        while True:
            with self.node.store.read() as txn:
                if condition(txn):
                    return
            assert time.monotonic() < deadline, get_status(self.node.store)
            time.sleep(0.005)

    def _switch_method(self, method):
        """Change the second method, as an administrator does with the settings and `reindex`."""
        old_method = load_settings(self.config).index.methods[1]
        self.config.write_text(self.config.read_text().replace(f'"{old_method}"', f'"{method}"'))
        adopt_models(self.node.store, ["size", method])


def run_with_faults(directory, scans, seed=0, kills=()):
    """Return the performed kills, the instances, the answers and what the PACS received."""
    with (
        run_storage_scp() as (port, received),
        FaultInjectionRun(directory, port, seed, kills) as run,
    ):
        run.run_phases(scans)
        instances, answers = run.collect_results(scans)
    delivered = {}
    for instance in received:
        assert (
            delivered.setdefault(instance.SOPInstanceUID, instance) == instance
        )  # if twice, then the same
    return (
        run.performed_kills,
        instances,
        answers,
        {uid: instance.get("PixelData") for uid, instance in delivered.items()},
    )

"""A full disk, killed readers, file permissions and SIGTERM."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import AE, build_context, evt

from dicomnode.dicom.building import encode_file
from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.migrations import open_store
from dicomnode.storage.store import META, acquire_presence_lock, is_served
from retrieval.errors import InputError
from retrieval.index.environment import open_environment
from tests.local_node import create_settings
from tests.maintenance.helpers import METHOD_SETTINGS, create_marked_scan, is_private
from tests.routing.helpers import wait_until
from tests.running_node import RunningNode

pytestmark = pytest.mark.usefixtures("new_interpreters")

MAIN_WITHOUT_WARM_UP = """
from dicomnode import service
from dicomnode.cli.main import main
service._warm = lambda *_: None
main()
"""
WRITER_SCRIPT = """
import sys
from retrieval.index.environment import open_environment
with open_environment(sys.argv[1]) as environment:
    for n in range(40):
        with environment.env.begin(write=True) as txn:
            txn.put(f"{sys.argv[2]} {n}".encode(), bytes([n]) * 300_000)
"""
READERS_SCRIPT = """
import os, signal, sys
from retrieval.index.environment import open_environment
read_end, write_end, readers = *os.pipe(), []
for _ in range(130):
    readers.append(os.fork())
    if not readers[-1]:
        environment = open_environment(sys.argv[1], max_dbs=2)
        with environment.env.begin():
            os.write(write_end, b".")
            signal.pause()
for _ in readers:
    os.read(read_end, 1)
for pid in readers:
    os.kill(pid, signal.SIGKILL)
for pid in readers:
    print(os.waitpid(pid, 0)[0])
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """It compiles and caches nothing. A limit on file size would leave half a .pyc, or a numba
    index that names stale code, for every later run."""
    running = RunningNode(tmp_path_factory.mktemp("node"), METHOD_SETTINGS, quiet_seconds=600)
    running.program = ("-B", "-c", MAIN_WITHOUT_WARM_UP)
    with running:
        yield running


def store_by_dicom(node, image, handlers=()):
    contexts = [build_context(CTImageStorage, ExplicitVRLittleEndian)]
    association = AE().associate(
        "127.0.0.1", node.port, contexts, ae_title="DICOMNODE", evt_handlers=list(handlers)
    )
    try:
        return association.send_c_store(image).get("Status")
    finally:
        association.release()


@pytest.mark.parametrize(("stage", "max_bytes"), [("file", 1000), ("commit", 8192)])
def test_a_full_disk_refuses_leaves_nothing_and_recovers(node, stage, max_bytes):
    """The kernel refuses the node's writes past `max_bytes` into any file."""
    image = create_marked_scan(stage)[1][0]
    assert (len(encode_file(image)) > max_bytes) == (stage == "file")
    with node.open_store() as store:
        before, instance_count = set(store.directory.rglob("*.dcm")), get_status(store).instances
        limits = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
        assert store_by_dicom(node, image) == 0xA700
        assert "the disk is full" in get_status(store).problems[0]
        assert set(store.directory.rglob("*.dcm")) == before
        assert get_status(store).instances == instance_count
        wait_until(lambda: not any(store.files.incoming_directory.iterdir()))
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: not get_status(store).problems)
        assert store_by_dicom(node, image) == 0
        assert get_status(store).instances == instance_count + 1
        assert get_status(store).serving


def test_disk_reserve_is_kept_for_the_catalogue(tmp_path, monkeypatch):
    with Node(create_settings(tmp_path)) as node:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e12, free=1e8))
        with pytest.raises(OSError, match="No space"):
            node.receive(
                encode_file(create_marked_scan("reserve")[1][0]), source="PACS", live=False
            )
        assert get_status(node.store).problems


def test_the_slots_of_killed_readers_are_freed_and_the_file_stops_growing(node):
    with node.open_store() as store:
        file = store.directory / "catalogue" / "data.mdb"
        command = [sys.executable, "-c", READERS_SCRIPT, file.parent]
        killed = set(subprocess.check_output(command, text=True).split())
        assert len(killed) == 130
        wait_until(
            lambda: killed.isdisjoint(r.split()[0] for r in store.env.readers().splitlines())
        )
        size = file.stat().st_size
        for _ in range(100):
            with store.write() as txn:
                META.put(txn, "churn", "x" * 100_000)
        assert file.stat().st_size - size < 5_000_000  # half of what a pinned snapshot would cost


def test_concurrent_presence_checks_are_not_mistaken_for_a_serving_node(tmp_path):
    with open_store(tmp_path) as store, ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(is_served, [store] * 2000))
        with acquire_presence_lock(store):
            assert is_served(store)


def test_data_directory_is_accessible_only_to_its_owner(node, tmp_path):
    assert store_by_dicom(node, create_marked_scan("private")[1][0]) == 0
    assert is_private(node.directory / "dicomnode-data")
    tmp_path.chmod(0o755)
    with open_store(tmp_path):
        assert is_private(tmp_path)


def test_root_may_not_use_the_data_directory_of_another_user(tmp_path, monkeypatch):
    with open_store(tmp_path):
        if not os.getuid():
            os.chown(tmp_path / "format", 10001, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(InputError, match="as that user"):
        open_store(tmp_path)


def test_sigterm_completes_the_store_in_progress(node):
    image, signalled = create_marked_scan("large", size=128)[1][0], []

    def refuses_callers():
        return node.run_dcmtk("echoscu", check=False).returncode

    def stop_halfway(event):
        signalled.append(event.pdu)
        if len(signalled) == 2:  # the association request and the command, but no data yet
            node.process.send_signal(signal.SIGTERM)
            wait_until(refuses_callers)

    assert store_by_dicom(node, image, [(evt.EVT_PDU_SENT, stop_halfway)]) == 0
    assert len(signalled) > 2
    assert node.process.wait(60) == 0
    with node.open_store() as store, store.read() as txn:
        assert INSTANCES.has(txn, image.SOPInstanceUID)
        assert not get_status(store).serving


def test_the_file_grows_under_two_writers_and_a_reader(tmp_path):
    with open_environment(tmp_path) as environment, ThreadPoolExecutor() as pool:
        assert environment.env.info()["map_size"] >= min(shutil.disk_usage(tmp_path).total, 1 << 44)
        commands = ([sys.executable, "-c", WRITER_SCRIPT, tmp_path, name] for name in "ab")
        writers = [pool.submit(subprocess.run, command, check=True) for command in commands]

        def count_complete_records():
            with environment.env.begin() as txn:
                return sum(v == bytes([int(k.split()[1])]) * 300_000 for k, v in txn.cursor())

        wait_until(lambda: count_complete_records() == 80)
        for writer in writers:
            writer.result()


def test_worker_start_and_exit_keep_the_parent_reader_slot(tmp_path):
    with open_store(tmp_path) as store, store.read() as txn:
        secret, workers = META.get(txn, "secret"), WorkerPool(1)
        assert workers.call(os.getpid) != os.getpid()
        workers.close()
        assert META.get(txn, "secret") == secret
        assert str(os.getpid()) in store.env.readers()

"""No acknowledged image is lost, and no torn one stored, if all unflushed writes are dropped.

The power fails before each fsync, link and unlink of the node, and after each response.
DICOMNODE_FAULT_FILE_SYSTEMS selects other kinds from `FILE_SYSTEMS`, separated by commas.
"""

import os
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pytest
from pydicom import dcmread
from pydicom.uid import CTImageStorage

from dicomnode.maintenance.check import check_data_directory
from dicomnode.maintenance.forget import forget_selection, select_for_erasure
from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.storage import spool
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.job_queue import find_job
from tests.network.helpers import InProcessNode, create_images
from tests.system.power_loss import LoopFileSystem

KINDS = os.environ.get("DICOMNODE_FAULT_FILE_SYSTEMS", "ext4,ext4-nojournal").split(",")


@pytest.fixture(autouse=True)
def commit_only_in_the_writer(monkeypatch):
    """One thread at a time then uses the disk, so a snapshot is of one instant."""
    monkeypatch.setattr(spool, "MAX_PENDING_COUNT", 2)
    monkeypatch.setattr(spool, "_MAX_DELAY_SECONDS", 600)


@contextmanager
def serve_on(disk):
    with disk.mount_image(disk.image_path) as root, InProcessNode(root, quiet_seconds=3600) as node:
        yield node


@contextmanager
def reopen_after_power_loss(disk, snapshot_path):
    """Open the data directory as a command does."""
    with disk.boot_snapshot(snapshot_path) as root:
        (config := root / "recovered.toml").write_text("")
        with Node(load_settings(config)) as node:
            yield node


def store_with_snapshots(disk, images, is_flushed=lambda _: True):
    """Return each snapshot with the count of images acknowledged before it."""
    snapshots, acknowledged = [], []

    def snapshot_before(function):
        def call(target, *arguments, **options):
            snapshots.append((disk.take_snapshot(), len(acknowledged)))
            if function is fsync and not is_flushed(Path(f"/proc/self/fd/{fileno(target)}")):
                return None
            return function(target, *arguments, **options)

        return call

    def fileno(file):
        return file if isinstance(file, int) else file.fileno()

    fsync = os.fsync
    with serve_on(disk) as node, pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "link", "unlink"):
            patch.setattr(os, name, snapshot_before(getattr(os, name)))
        with node.associate(CTImageStorage) as association:
            for image in images:
                assert association.send_c_store(image).Status == 0
                acknowledged.append(image)
                snapshots.append((disk.take_snapshot(), len(acknowledged)))
        snapshots.append((disk.take_snapshot(), len(acknowledged)))
    return snapshots


def list_faults(node, images, acknowledged_count):
    sent = {image.SOPInstanceUID: image.PixelData for image in images}
    with node.store.read() as txn:
        paths = {row.uid: node.store.files.get_path(row.file) for row in INSTANCES.values(txn)}
        has_job = find_job(txn, "study", images[0].StudyInstanceUID)
    stored = {
        uid: dcmread(BytesIO(path.read_bytes()), force=True).get("PixelData")
        for uid, path in paths.items()
        if path.exists()
    }
    faults = [f"{uid} is lost" for uid in list(sent)[:acknowledged_count] if uid not in stored]
    faults += [f"{uid} is corrupt" for uid in paths if stored.get(uid) != sent[uid]]
    if acknowledged_count:  # before that, the first image's file may be an orphan
        faults += check_data_directory(node).messages + ([] if has_job else ["the job is lost"])
    return faults


def iterate_faults(disk, images, snapshots):
    for snapshot_path, acknowledged_count in snapshots:
        with reopen_after_power_loss(disk, snapshot_path) as node:
            faults = list_faults(node, images, acknowledged_count)
        yield from (f"{snapshot_path.name}: {fault}" for fault in faults)


@pytest.mark.parametrize("kind", KINDS)
def test_acknowledged_images_survive_a_power_loss_at_every_step(tmp_path, kind):
    disk, images = LoopFileSystem(tmp_path, kind), create_images("power", count=4, size=96)
    snapshots = store_with_snapshots(disk, images)
    assert len(snapshots) > 4 * len(images)
    assert list(iterate_faults(disk, images, snapshots)) == []


@pytest.mark.parametrize(
    ("kind", "skipped_path"),
    [("ext4", "spool/*"), ("ext4-nojournal", "objects/*/*")],
    ids=["a spooled file", "a study's directory"],
)
def test_a_missing_fsync_is_detected(tmp_path, kind, skipped_path):
    """The negative control of the test above."""
    disk, images = LoopFileSystem(tmp_path, kind), create_images("power", count=2, size=96)
    snapshots = store_with_snapshots(disk, images, lambda fd: not fd.resolve().match(skipped_path))
    after_second = [snapshot for snapshot in snapshots if snapshot[1] == len(images)]
    faults = iterate_faults(disk, images, after_second)
    assert any(f"{images[1].SOPInstanceUID} is lost" in fault for fault in faults)


@pytest.mark.parametrize("kind", KINDS)
def test_a_power_loss_does_not_undo_forget(tmp_path, kind):
    disk, images = LoopFileSystem(tmp_path, kind), create_images("power", count=3)
    with serve_on(disk) as served, served.associate(CTImageStorage) as association:
        assert [association.send_c_store(image).Status for image in images] == [0] * len(images)
        assert served.node.store.spool.list_file_names()
        selection = select_for_erasure(served.node.store, [images[0].PatientID], [])
        forget_selection(served.node, selection, "test")
        snapshot_path = disk.take_snapshot()
    with reopen_after_power_loss(disk, snapshot_path) as node, node.store.read() as txn:
        assert INSTANCES.count(txn) == 0
        files = [path for path in node.store.directory.rglob("*") if path.is_file()]
        assert [path for path in files if images[0].PatientID.encode() in path.read_bytes()] == []

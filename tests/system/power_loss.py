"""A file system on a loop device, and what a power loss would leave of it.

The loop device's backing file has only what the kernel has written to the device. So a copy of it
lacks all that is still in the page cache, and mounting the copy is the boot after a power loss.
"""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.prerequisites import require_program

# The command that creates each, and its size in MiB. Without a journal, ext4 persists only what an
# fsync names, and no earlier change beside it. With one, `commit` stops its timer from helping.
FILE_SYSTEMS = {
    "ext4": (["mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0"], 48),
    "ext4-nojournal": (["mkfs.ext4", "-q", "-b", "4096", "-O", "^has_journal"], 48),
    "xfs": (["mkfs.xfs", "-q"], 320),
    "btrfs": (["mkfs.btrfs", "-q"], 320),
}
_MOUNT_OPTIONS = {"ext4": ",commit=600", "xfs": ",nouuid", "btrfs": ",commit=300"}
_FSCK_CORRECTED = 1


def _run(name, *arguments, max_status=0):
    command = [require_program(name), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert 0 <= process.returncode <= max_status, process.stdout + process.stderr


class LoopFileSystem:
    """An image file in `directory`, with an empty file system of `kind`."""

    def __init__(self, directory, kind):
        if os.geteuid() or not os.access("/dev/loop-control", os.W_OK):
            pytest.skip("needs root and /dev/loop-control, to mount a file system of its own")
        self.directory, self.kind = directory, kind
        self.image_path = directory / "disk.img"
        command, size_mib = FILE_SYSTEMS[kind]
        with self.image_path.open("wb") as file:
            file.truncate(size_mib << 20)
        _run(*command, self.image_path)
        self._snapshot_count = 0

    def take_snapshot(self):
        """Return a copy of the image. Nothing else may use the file system meanwhile."""
        self._snapshot_count += 1
        path = self.directory / f"snapshot-{self._snapshot_count}.img"
        _run("cp", "--sparse=always", self.image_path, path)
        return path

    @contextmanager
    def mount_image(self, image_path):
        """Yield the mount point. Unmounting also detaches the loop device."""
        (mount_point := Path(self.directory, "mount")).mkdir(exist_ok=True)
        options = f"loop{_MOUNT_OPTIONS.get(self.kind, '')}"
        _run("mount", "-o", options, image_path, mount_point)
        try:
            yield mount_point
        finally:
            _run("umount", "--lazy", mount_point)  # a failed test may have left a file open

    @contextmanager
    def boot_snapshot(self, snapshot_path):
        """Mount a snapshot as a boot would, and then delete it."""
        if self.kind == "ext4-nojournal":
            _run("e2fsck", "-f", "-y", snapshot_path, max_status=_FSCK_CORRECTED)
        with self.mount_image(snapshot_path) as mount_point:
            yield mount_point
        snapshot_path.unlink()

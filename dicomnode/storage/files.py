"""Durable file writes, the content-addressed files of received instances, and disk space."""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from retrieval.paths import exists, is_dir, iterate_files

RESERVE_BYTES = 256 << 20  # for the catalogue, so that indexing and queries continue
_RESERVE_FRACTION = 0.02  # of a small disk


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents durably, with mode 0700."""
    if not is_dir(directory):
        make_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        sync_directory(directory.parent)


def write_all(descriptor: int, content: bytes) -> None:
    """Write without a file object, whose creation takes three more system calls."""
    unwritten = memoryview(content)
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]


def drop_cached_pages(descriptor: int) -> None:
    """Free the file's clean pages, and start the writeback of its dirty ones.

    Few images are read again soon. Left in memory, they would crowd out the index, and each new
    one would have to be given fresh pages, which slows C-STORE by a quarter.
    """
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def write_durably(path: Path, content: bytes | memoryview, temporary_directory: Path) -> None:
    """Write `content` to `path` atomically and durably, with mode 0600.

    `temporary_directory` must be on the file system of `path`.
    """
    descriptor, temporary = tempfile.mkstemp(dir=temporary_directory)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
            drop_cached_pages(descriptor)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    sync_directory(path.parent)


def iterate_object_paths(objects_directory: Path, suffix: str = ".dcm") -> Iterator[Path]:
    """Yield the files with `suffix` in each study's directory."""
    return iterate_files(objects_directory, suffix, depth=2)


def compute_digest(encoded_dataset: memoryview) -> str:
    return hashlib.sha256(encoded_dataset).hexdigest()[:32]


class ObjectFiles:
    """`objects/` has a directory per study. A file is written in `incoming/` and then renamed."""

    def __init__(self, data_directory: Path) -> None:
        self.objects_directory = data_directory / "objects"
        self.incoming_directory = data_directory / "incoming"
        make_directory(self.objects_directory)
        make_directory(self.incoming_directory)

    @staticmethod
    def make_name(study_uid: str, digest: str) -> str:
        study = hashlib.sha256(study_uid.encode()).hexdigest()
        return f"{study[:2]}/{study[2:24]}/{digest}.dcm"

    def get_path(self, name: str) -> Path:
        return self.objects_directory / name

    def write(self, name: str, content: bytes | memoryview) -> None:
        make_directory(self.get_path(name).parent)
        write_durably(self.get_path(name), content, self.incoming_directory)

    def remove_stale_files(self, min_age_seconds: float) -> None:
        """Remove the temporary files that a killed process has left in `incoming/`."""
        for path in self.incoming_directory.iterdir():
            with suppress(FileNotFoundError):  # another process has just moved it
                if time.time() - path.stat().st_mtime > min_age_seconds:
                    path.unlink()

    def remove(self, name: str) -> None:
        self.get_path(name).unlink(missing_ok=True)


class DiskSpaceGuard:
    """Keeps a reserve of free space. A failed write is recorded in an empty marker file."""

    def __init__(self, data_directory: Path) -> None:
        self._data_directory = data_directory
        self._marker = data_directory / "disk-refused"

    def has_space_for(self, size_bytes: int) -> bool:
        disk = shutil.disk_usage(self._data_directory)
        return disk.free - size_bytes >= min(RESERVE_BYTES, _RESERVE_FRACTION * disk.total)

    @property
    def has_write_failed(self) -> bool:
        return exists(self._marker)

    @contextmanager
    def guard_write(self, size_bytes: int) -> Iterator[None]:
        """Guard a block that writes `size_bytes`. Raises OSError(ENOSPC) if they do not fit."""
        try:
            if not self.has_space_for(size_bytes):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            yield
        except OSError:
            with suppress(OSError):
                self._marker.touch(mode=0o600)
            raise
        if os.access(self._marker, os.F_OK):  # cheaper than an exception for every image
            self._marker.unlink(missing_ok=True)

    def list_problems(self) -> list[str]:
        if self.has_write_failed or not self.has_space_for(0):
            return ["the disk is full or failing, so new objects are refused until there is room"]
        return []

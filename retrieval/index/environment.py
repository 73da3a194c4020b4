"""Opening LMDB environments. LMDB allows one per directory and process, so handles share it."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import lmdb

from retrieval.errors import CorruptionError, InputError
from retrieval.paths import exists

# The map is address space only, in which the file grows. It spans the disk from the start, so it
# is never resized under a reader, and its pages stay where they are.
MIN_MAP_BYTES, MAX_MAP_BYTES = 1 << 40, 1 << 44
READER_SLOTS = 2048
MOUNTS = Path("/proc/self/mounts")
NETWORK_FILESYSTEMS = {"afs", "ceph", "cifs", "fuse.glusterfs", "fuse.sshfs", "nfs", "nfs4", "smb3"}
_READ_ALL_SCRIPT = """
import lmdb, os, sys
env = lmdb.open(sys.argv[1], map_size=int(sys.argv[2]), readonly=True, lib_version=0)
try:
    env.copyfd(1, compact=True)
except (lmdb.ReadersFullError, lmdb.MemoryError):
    raise
except lmdb.Error:
    sys.exit(os.EX_DATAERR)
"""
_CORRUPT_EXIT_CODES = (os.EX_DATAERR, -signal.SIGBUS, -signal.SIGSEGV)  # of that script


class CorruptDatabaseError(CorruptionError):
    """The data file is not a valid LMDB database."""


@dataclass
class _SharedEnvironment:
    env: lmdb.Environment
    data_descriptor: int
    resources: ExitStack
    opener_pid: int
    handle_count: int = 0


_lock = threading.RLock()  # reentrant, since the garbage collector may close a handle under it
_open_environments: dict[tuple[int, int], _SharedEnvironment] = {}


class EnvironmentHandle:
    """A reference-counted handle on an environment, which closes with its last handle."""

    def __init__(self, file_id: tuple[int, int]) -> None:
        _open_environments[file_id].handle_count += 1
        self.env = _open_environments[file_id].env
        self.data_descriptor = _open_environments[file_id].data_descriptor  # of `data.mdb`
        self._release = weakref.finalize(self, _release, file_id)
        self._release.atexit = False  # a daemon thread may still be reading the map

    def close(self) -> None:
        """Release this handle. Closing twice does nothing."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_environment(directory: Path | str, max_dbs: int = 64) -> EnvironmentHandle:
    """Open or create the environment in `directory`. The first caller's `max_dbs` applies to all.

    Raises `CorruptDatabaseError`, or `InputError` if the directory cannot be used.
    """
    directory = Path(directory).resolve()
    _refuse_network_filesystem(directory)
    with _lock:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            file_id = _get_file_id(directory)
            if file_id not in _open_environments:
                _open_environments[file_id] = _open_shared(directory, max_dbs)
        except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError) as error:
            raise CorruptDatabaseError(f"the database in {directory} is damaged") from error
        except (OSError, lmdb.Error) as error:
            raise InputError(f"cannot open the database in {directory}: {error}") from error
        if _open_environments[file_id].opener_pid != os.getpid():
            raise InputError(f"a forked process cannot use its parent's {directory}; use spawn")
        return EnvironmentHandle(file_id)


def _get_file_id(directory: Path) -> tuple[int, int]:
    """Identify `directory` by a file in it: a path may have aliases, or be recreated."""
    marker = directory / "processes.lock"
    if not exists(marker):  # closing any descriptor of it would drop this process's lock
        marker.touch(mode=0o600)
    status = marker.stat()
    return status.st_dev, status.st_ino


def _open_shared(directory: Path, max_dbs: int) -> _SharedEnvironment:
    with ExitStack() as resources:
        # LMDB knows readers by process ID, and on closing frees all slots that bear its own. A
        # process with the same ID in another container must be refused before LMDB sees it.
        lock_file = resources.enter_context((directory / "processes.lock").open("r+b"))
        try:
            fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, os.getpid())
        except BlockingIOError, PermissionError:
            raise InputError(
                f"a process in another container has this one's ID and is using {directory}; "
                "run the command in that container, for example with `docker exec`"
            ) from None
        disk_bytes = 1 << shutil.disk_usage(directory).total.bit_length()
        env = lmdb.Environment(
            str(directory),
            map_size=min(max(disk_bytes, MIN_MAP_BYTES), MAX_MAP_BYTES),
            max_dbs=max_dbs,
            max_readers=READER_SLOTS,
            mode=0o600,
            writemap=False,  # so that a full disk is an error and not a bus error
            lib_version=0,
        )
        resources.enter_context(env)
        _check_not_truncated(env, directory)
        env.reader_check()  # a killed reader's slot would pin old pages for ever
        data_file = resources.enter_context((directory / "data.mdb").open("r+b", buffering=0))
        return _SharedEnvironment(env, data_file.fileno(), resources.pop_all(), os.getpid())


def _check_not_truncated(env: lmdb.Environment, directory: Path) -> None:
    """Reading past the end of the file is a bus error, so a subprocess reads it first.

    A valid file can also be short, by free pages that were never written. It is then extended.
    """
    file, page_bytes = directory / "data.mdb", env.stat()["psize"]
    expected_bytes = (env.info()["last_pgno"] + 1) * page_bytes
    if (actual_bytes := file.stat().st_size) >= expected_bytes:
        return
    map_bytes = env.info()["map_size"]
    command = [sys.executable, "-P", "-c", _READ_ALL_SCRIPT, str(directory), str(map_bytes)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as copy:
        while copy.stdout and copy.stdout.read(1 << 20):
            pass
    # The missing part of a partial page would read as zeros.
    if actual_bytes % page_bytes or copy.returncode in _CORRUPT_EXIT_CODES:
        raise CorruptDatabaseError(f"the database in {directory} is cut short")
    if copy.returncode:
        raise OSError(f"the process that checks it ended with status {copy.returncode}")
    with env.begin(write=True):  # as a lock
        os.truncate(file, max(file.stat().st_size, expected_bytes))


def _release(file_id: tuple[int, int]) -> None:
    with _lock:
        _open_environments[file_id].handle_count -= 1
        if not _open_environments[file_id].handle_count:
            _open_environments.pop(file_id).resources.close()


def _refuse_network_filesystem(directory: Path) -> None:
    if not exists(MOUNTS):
        return
    rows = (line.split() for line in os.fsdecode(MOUNTS.read_bytes()).splitlines())
    kinds = {Path(row[1].replace("\\040", " ")): row[2] for row in rows}
    kind = next((kinds[path] for path in (directory, *directory.parents) if path in kinds), None)
    if kind in NETWORK_FILESYSTEMS:
        raise InputError(
            f"a network filesystem ({kind}) holds {directory}, where the database would be "
            "corrupted; choose a directory on a local disk"
        )

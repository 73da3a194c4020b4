"""An open data directory: its files, catalogue, audit log, locks and transactions."""

import errno
import fcntl
import hmac
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

import lmdb

from dicomnode.storage import files
from dicomnode.storage.audit import AuditLog
from dicomnode.storage.exclusion_list import ExclusionStore
from dicomnode.storage.files import DiskSpaceGuard, ObjectFiles, make_directory
from dicomnode.storage.page_buffers import overwrite_page_buffers
from dicomnode.storage.replication import KeyRange
from dicomnode.storage.spool import Spool, SpooledInstance
from dicomnode.storage.suspension import defer_suspension
from dicomnode.storage.tables import BaseTable, Table, Txn
from dicomnode.util.errors import CorruptionError
from retrieval.errors import InputError
from retrieval.index.environment import CorruptDatabaseError, open_environment
from retrieval.paths import exists

FORMAT_VERSION = 2
META = Table("meta", str, rebuild="recover", erase="keep")

_REPAIR_HINT = "run `dicomnode check --repair`"
_POLL_SECONDS = 0.05  # how soon a commit by another process is noticed
_BATCH_PAUSE_SECONDS = 0.01
_PRESENCE_LOCK = "presence"


class GroupCommit:
    """Lets threads share a commit, so that concurrent senders need one fsync between them."""

    def __init__(self, write: Callable[[], AbstractContextManager[Txn]]) -> None:
        self._write = write
        self._leader_lock = threading.Lock()
        self._pending: deque[tuple[Callable[[Txn], Any], list[Any]]] = deque()

    def commit[T](self, change: Callable[[Txn], T]) -> T:
        """Return the result of `change` once it is durable. The leader commits all pending ones.

        If a shared commit fails, each change is run again alone, so only the faulty one raises.
        """
        outcome: list[T] = []
        self._pending.append((change, outcome))
        with self._leader_lock:
            if not outcome:
                with suppress(Exception):
                    self._commit_pending()
        if outcome:
            return outcome[0]
        with self._write() as txn:
            return change(txn)

    def _commit_pending(self) -> None:
        batch = [self._pending.popleft() for _ in range(len(self._pending))]
        with self._write() as txn:
            results = [change(txn) for change, _ in batch]
        for (_, outcome), result in zip(batch, results, strict=True):
            outcome.append(result)


class Store:
    """Opened by `migrations.open_store`, by any number of threads and processes at once."""

    def __init__(
        self,
        directory: Path,
        migrate: Callable[[Store], None],
        before_commit: Callable[[Txn], None],
        commit_spooled_files: Callable[[Store, list[SpooledInstance]], dict[str, str]],
    ) -> None:
        self.directory, self._before_commit = directory, before_commit
        make_directory(directory)
        check_format_version(directory / "format")
        if (status := directory.stat()).st_mode & 0o077 and status.st_uid == os.getuid():
            directory.chmod(0o700)  # it was created manually, or restored
        self.files = ObjectFiles(directory)
        self.audit = AuditLog(directory / "audit")
        self.spool = Spool(directory, partial(commit_spooled_files, self))
        self.disk_guard = DiskSpaceGuard(directory)
        if is_catalogue_missing(directory):
            raise CorruptionError(f"{directory} has objects but no catalogue; {_REPAIR_HINT}")
        with defer_suspension():  # opening takes the write lock
            try:
                self.environment = open_environment(directory / "catalogue", max_dbs=2)
            except CorruptDatabaseError as error:
                raise CorruptionError(f"{error}; {_REPAIR_HINT}") from error
            self.env = self.environment.env
            # On its own, open_db waits for the write lock with the GIL held, and so deadlocks
            # with any thread of this process that is in a write transaction.
            with self.env.begin(write=True) as txn:
                self.records = self.env.open_db(b"records", txn=txn)
                self.trees = self.env.open_db(b"trees", txn=txn)
        self._changed = threading.Condition()
        with self.read() as txn:
            self._wipe_token = META.get(txn, "wiped")
        self._secret = self._load_secret()
        self.group_commit = GroupCommit(lambda: self.write(notify=False))
        self.exclusions = ExclusionStore(directory, lambda: self.sign(b"exclusions").hex())
        self.exclusions.merge_replaced_directories()
        migrate(self)
        self.spool.try_commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.spool.close()
        self.environment.close()

    def read(self) -> Txn:
        """Begin a read transaction, for a `with` block. Keep it short: it pins old pages."""
        return self.env.begin(db=self.records, buffers=True)

    @contextmanager
    def write(self, notify: bool = True) -> Iterator[Txn]:
        """Commit the block durably, or not at all. Raises OSError if the disk is full or fails."""
        try:
            with defer_suspension(), self._begin_write() as txn:
                yield txn
                self._before_commit(txn)
        except (lmdb.DiskError, lmdb.MapFullError) as error:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        except lmdb.Error as error:
            raise OSError(errno.EIO, f"the catalogue cannot be written: {error}") from error
        if notify:
            self.notify_waiters()

    @contextmanager
    def write_batch(self) -> Iterator[Txn]:
        """Like `write`, for one of many in a row. It then sleeps, as LMDB's lock is not fair."""
        with self.write(notify=False) as txn:
            yield txn
        time.sleep(_BATCH_PAUSE_SECONDS)

    def _begin_write(self) -> Txn:
        """After a `forget`, every process overwrites its page buffers before it writes again."""
        while True:
            txn = self.env.begin(db=self.records, write=True, buffers=True)
            with ExitStack() as undo:
                undo.callback(txn.abort)
                if (wipe_token := META.get(txn, "wiped")) == self._wipe_token:
                    undo.pop_all()
                    return txn
            overwrite_page_buffers(self.env)
            self._wipe_token = wipe_token

    def get_key_ranges(self, tables: Iterable[BaseTable]) -> list[KeyRange]:
        """Return the key ranges of `tables`, for `replicate`."""
        ranges = (bounds for table in tables for bounds in table.key_ranges)
        return [KeyRange(b"records", self.records, *bounds) for bounds in ranges]

    def notify_waiters(self) -> None:
        """Wake the threads in `wait_until`."""
        with self._changed:
            self._changed.notify_all()

    def wait_until(self, condition: Callable[[], object], timeout_seconds: float) -> bool:
        """Wait until `condition()` is true. Return False after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                return False
            with self._changed:
                self._changed.wait(min(remaining_seconds, _POLL_SECONDS))
        return True

    def sign(self, content: bytes) -> bytes:
        """Return the HMAC-SHA256 of `content` under this data directory's secret."""
        return hmac.digest(self._secret, content, "sha256")

    def try_lock(self, name: str) -> IO[bytes] | None:
        return try_lock_file(self.directory, name)

    def is_locked(self, name: str) -> bool:
        """Probe with a shared lock, so that concurrent probes do not see each other as holders."""
        if probe := try_lock_file(self.directory, name, fcntl.LOCK_SH):
            probe.close()
        return probe is None

    def _load_secret(self) -> bytes:
        with self.read() as txn:
            secret = META.get(txn, "secret")
        if secret is None:
            with self.write() as txn:
                secret = META.get(txn, "secret") or secrets.token_hex(32)
                META.put(txn, "secret", secret)
        return secret.encode()


def try_lock_file(directory: Path, name: str, operation: int = fcntl.LOCK_EX) -> IO[bytes] | None:
    """Take a lock that lasts until it is closed or the process exits; None if it is held."""
    file = os.fdopen(os.open(directory / f"{name}.lock", os.O_CREAT | os.O_RDWR, 0o600), "rb")
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_catalogue_missing(directory: Path) -> bool:
    """Creating an empty catalogue would hide the loss, and give every case a new code."""
    file = directory / "catalogue" / "data.mdb"
    is_empty = not (exists(file) and file.stat().st_size)
    return is_empty and any(files.iterate_object_paths(directory / "objects"))


def check_format_version(path: Path) -> None:
    """Write the format file `path` if it is absent. Raises InputError if it is unusable."""
    if os.geteuid() == 0 and exists(path) and (owner := path.stat().st_uid):
        raise InputError(
            f"{path.parent} belongs to user {owner}, who could not use files that root adds: "
            "run this as that user"
        )
    content = path.read_bytes().strip() if exists(path) else b""
    if not content:
        with os.fdopen(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600), "w") as file:
            print(FORMAT_VERSION, file=file, flush=True)
            os.fsync(file)
    elif not content.isdigit():
        raise InputError(f"{path.parent} is not a data directory: {path} holds no format version")
    elif int(content) > FORMAT_VERSION:
        raise InputError(
            f"the data directory {path.parent} has format {int(content)}, and this release reads "
            f"up to {FORMAT_VERSION}: upgrade dicomnode"
        )


def acquire_presence_lock(store: Store) -> IO[bytes]:
    """Return the lock that `is_served` probes. The caller must hold the "serve" lock.

    It is a second lock so that a probe cannot keep a node from starting.
    """
    while (lock := store.try_lock(_PRESENCE_LOCK)) is None:  # a probe holds it briefly
        time.sleep(0.01)
    return lock


def is_served(store: Store) -> bool:
    return store.is_locked(_PRESENCE_LOCK)


def set_metadata(txn: Txn, key: str, value: str) -> None:
    META.put(txn, key, value)


def commit_marker(store: Store, key: str) -> int:
    """Commit a write that no query reads, and return the ID of its transaction."""
    with store.write(notify=False) as txn:
        META.put(txn, key, str(commit_id := txn.id()))
    return commit_id

"""`spool/` holds the images that are acknowledged and await their catalogue commit.

Each costs one fsync, which on Linux's local file systems also persists the name of a new file.
The name has all that the commit needs beside the content, so any process can commit the file, also
after a crash. Whatever takes a request from outside calls `Spool.try_commit` first.
"""

import fcntl
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self
from urllib.parse import quote, unquote

from dicomnode.storage.catalogue import Instance
from dicomnode.storage.files import drop_cached_pages, make_directory, write_all
from dicomnode.util.logs import describe_error

if TYPE_CHECKING:
    from pydicom import Dataset

SPOOL_DIRECTORY = "spool"
# Past either limit a writer commits first. They bound memory, and the time of a replay.
MAX_PENDING_COUNT, MAX_PENDING_BYTES = 512, 256 << 20
_MAX_DELAY_SECONDS = 0.25  # from an acknowledgement to the start of its commit
_RETRY_SECONDS = 2.0
_MAX_ENCODED_SOURCE_LENGTH = 160  # a file name has at most 255 bytes

logger = logging.getLogger(__name__)


class Arrival(NamedTuple):
    """What the commit needs to know of an instance, beside its content."""

    source: str
    live: bool
    quiet_seconds: float

    @property
    def fits_file_name(self) -> bool:
        """False also if `source` has a lone surrogate, which the catalogue could not encode."""
        source = self.source
        return source.isprintable() and len(_encode_source(source)) <= _MAX_ENCODED_SOURCE_LENGTH

    def make_file_name(self, checksum: int) -> str:
        """Return a unique name that sorts by time. `checksum` is the content's CRC-32."""
        serial = f"{time.time_ns():020}-{random.getrandbits(32):x}"
        fields = serial, checksum, int(self.live), self.quiet_seconds, _encode_source(self.source)
        return ",".join(map(str, fields))

    @classmethod
    def parse_file_name(cls, name: str) -> tuple[Self, int]:
        """Return the arrival and the checksum. Raises ValueError if `name` has another form."""
        _, checksum, live, quiet_seconds, source = name.split(",")
        return cls(unquote(source), live == "1", float(quiet_seconds)), int(checksum)


@lru_cache(maxsize=64)
def _encode_source(source: str) -> str:
    return quote(source, safe=":@")


class SpooledInstance(NamedTuple):
    file_name: str  # in `spool/`
    arrival: Arrival
    instance: Instance
    header: Dataset  # entries with the same object differ only in UID, number and pixels


class Spool:
    """`commit_files` commits and deletes every complete file, given the entries already parsed.

    It returns the error of each file that it cannot read. Those stay, and block no other file.
    """

    def __init__(
        self, data_directory: Path, commit_files: Callable[[list[SpooledInstance]], dict[str, str]]
    ) -> None:
        self.directory = data_directory / SPOOL_DIRECTORY
        self.has_failed = False  # whether the last commit did
        self._read_errors: dict[str, str] = {}  # of the last commit, by file name
        make_directory(self.directory)
        self._commit_files = commit_files
        self._commit_lock = threading.Lock()
        self._state_lock = threading.Lock()  # of the next three
        self._pending: dict[str, SpooledInstance] = {}  # of this process, by SOP Instance UID
        self._pending_bytes = 0
        self._committer: threading.Thread | None = None
        self._closing = threading.Event()

    def list_file_names(self) -> list[str]:
        """Return the names in order of arrival, with those of the files still being written."""
        return sorted(os.listdir(self.directory))  # noqa: PTH208

    def list_problems(self) -> list[str]:
        if self.has_failed:
            return [f"the images in {SPOOL_DIRECTORY}/ cannot be added to the catalogue"]
        return [
            f"{SPOOL_DIRECTORY}/{name} cannot be read ({message}); correct its owner and mode "
            "or, if it is damaged, delete it and have its series sent again"
            for name, message in self._read_errors.items()
        ]

    def is_pending(self, uid: str) -> bool:
        """Return whether this process has spooled instance `uid`, and not yet committed it."""
        return uid in self._pending

    @contextmanager
    def write_file(self, file_name: str, content: bytes) -> Iterator[None]:
        """Write a file durably. The block runs during the writeback; if it raises, no file remains.

        The file is locked meanwhile, which tells a commit that it is incomplete and not torn.
        """
        if len(self._pending) >= MAX_PENDING_COUNT or self._pending_bytes >= MAX_PENDING_BYTES:
            self.commit()
        path = f"{self.directory}/{file_name}"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            write_all(descriptor, content)
            drop_cached_pages(descriptor)  # which starts the writeback of the dirty ones
            yield
            os.fsync(descriptor)
            drop_cached_pages(descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that is being spawned shares the lock
        except BaseException:
            Path(path).unlink(missing_ok=True)
            raise
        finally:
            os.close(descriptor)

    def schedule_commit(self, entry: SpooledInstance) -> None:
        """Have a thread commit `entry`, whose file is written, well within its quiet period."""
        with self._state_lock:
            self._pending.setdefault(entry.instance.uid, entry)
            self._pending_bytes += entry.instance.size
            if self._committer is None:
                delay_seconds = min(_MAX_DELAY_SECONDS, entry.arrival.quiet_seconds / 4)
                committer = threading.Thread(
                    target=self._commit_until_idle, args=(delay_seconds,), name="spool", daemon=True
                )
                committer.start()
                self._committer = committer

    def commit(self) -> None:
        """Put all that any process has acknowledged into the catalogue, or raise.

        The caller must hold no lock that a write transaction may wait for.
        """
        with self._commit_lock:
            with self._state_lock:
                entries, size_bytes = list(self._pending.values()), self._pending_bytes
            try:
                has_files = entries or self.list_file_names()
                self._read_errors = self._commit_files(entries) if has_files else {}
            except Exception:
                self.has_failed = True
                raise
            self.has_failed = False
            with self._state_lock:
                self._pending_bytes -= size_bytes
                for entry in entries:
                    del self._pending[entry.instance.uid]

    def try_commit(self) -> bool:
        """Like `commit`, but return False on failure: a full disk must not block read access."""
        had_failed = self.has_failed
        try:
            self.commit()
        except Exception as error:
            if not had_failed:
                logger.error("%s cannot be committed: %s", self.directory, describe_error(error))
            return False
        return True

    def commit_own(self) -> None:
        """Like `try_commit`, but do nothing unless this process has pending entries."""
        if self._pending:
            self.try_commit()

    def close(self) -> None:
        """Commit the pending entries now, and wait for the thread."""
        self._closing.set()
        if committer := self._committer:
            committer.join()

    def _commit_until_idle(self, delay_seconds: float) -> None:
        while True:
            is_closing = self._closing.wait(_RETRY_SECONDS if self.has_failed else delay_seconds)
            self.try_commit()
            with self._state_lock:
                if is_closing or not self._pending:
                    self._committer = None
                    return

"""Writes the recovery copy of the primary tables, and reads them from a corrupt catalogue."""

import errno
import os
import struct
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import lmdb

from dicomnode.storage import replication
from dicomnode.storage.files import make_directory, sync_directory
from dicomnode.storage.lmdb_pages import read_snapshot
from dicomnode.storage.replication import KeyRange, RecordChange, replicate, write_replica
from dicomnode.storage.store import Store, try_lock_file
from dicomnode.storage.suspension import defer_suspension, install_suspension_handlers
from dicomnode.storage.table_registry import list_tables
from dicomnode.storage.tables import BaseTable, Table, Txn, parse_table_name
from retrieval.errors import InputError
from retrieval.index.environment import CorruptDatabaseError, EnvironmentHandle, open_environment

RECOVERY_COPY_FILE = "spare.mdb"
CORRUPT_CATALOGUE_FILE = "damaged.mdb"  # the last catalogue that had to be replaced
MAINTENANCE_LOCK = "upkeep"  # serialises backup, repair, erasure, eviction and the recovery copy
_LOCK_TIMEOUT_SECONDS = 60  # longer than any periodic task


def acquire_maintenance_lock(directory: Path) -> IO[bytes]:
    """Return the lock as a context manager. Raises InputError if it is not free in 60 s."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while (lock := try_lock_file(directory, MAINTENANCE_LOCK)) is None:
        if time.monotonic() > deadline:
            raise InputError("a backup, repair or forget is under way; try again when it is done")
        time.sleep(0.1)
    return lock


def save_recovery_copy(store: Store) -> None:
    """The caller must hold the maintenance lock, or the copy may include records being erased."""
    primary_tables = list_tables(rebuild="recover")
    with replace_atomically(store.directory, store.directory / RECOVERY_COPY_FILE) as new_path:
        write_replica(store.environment, store.get_key_ranges(primary_tables), new_path)
        try:
            with begin_standalone(new_path) as txn:
                for table in primary_tables:
                    table.verify(txn)
        except (lmdb.Error, ValueError) as error:  # the previous copy is kept
            message = f"the recovery copy cannot be written: {error}; run `dicomnode check`"
            raise OSError(errno.EIO, message) from error


def try_save_recovery_copy(store: Store) -> bool:
    """Save the recovery copy. Return False, without saving, if the maintenance lock is held."""
    if lock := store.try_lock(MAINTENANCE_LOCK):
        with lock:
            save_recovery_copy(store)
    return lock is not None


def recover_tables(source: Path, target: Path) -> bool:
    """Copy the primary tables, each in a fork that it may crash. Return whether all were intact."""
    are_intact = True
    for table in list_tables(rebuild="recover"):
        if not (child_pid := os.fork()):
            try:
                os._exit(not _recover_table(source, target, table))
            finally:
                os._exit(1)
        are_intact &= not os.waitpid(child_pid, 0)[1]
    return are_intact


def _recover_table(source: Path, target: Path, table: BaseTable) -> bool:
    """Replace `table` in `target` if it is intact in `source`, or else add its readable rows."""
    for is_replacing in (True, False):
        with (
            suppress(lmdb.Error, ValueError),
            begin_standalone(source) as source_txn,
            begin_standalone(target, write=True) as target_txn,
        ):
            if is_replacing:
                table.verify(source_txn)
                table.clear(target_txn)
            with nullcontext() if is_replacing else suppress(lmdb.Error, ValueError):
                for key, value in table.iterate_records(source_txn):
                    table.decode(value)
                    table.put_record(target_txn, key, value)
            return is_replacing
    return False


def is_catalogue_readable(directory: Path) -> bool:
    """An error that only prevents opening is raised, since it is no reason to replace the file."""
    install_suspension_handlers()  # Ctrl-Z reaches this worker too
    try:
        with defer_suspension():  # opening takes the write lock
            environment = open_environment(directory / "catalogue", max_dbs=2)
    except CorruptDatabaseError:
        return False
    try:
        with environment:
            with defer_suspension():
                names = b"records", b"trees"
                ranges = [KeyRange(name, environment.env.open_db(name)) for name in names]
            _verify_records(environment, ranges)
            with read_snapshot(environment) as snapshot:
                snapshot.verify_page_count()
    except lmdb.ReadersFullError as error:
        raise OSError(errno.EAGAIN, f"the catalogue cannot be read: {error}") from error
    except lmdb.Error, ValueError, struct.error:
        return False
    return True


def _verify_records(environment: EnvironmentHandle, ranges: list[KeyRange]) -> None:
    """Read every record. Raises ValueError if one is undecodable, or a table's size is wrong."""
    known_tables = {table.name: table for table in list_tables()}
    row_counts: Counter[str] = Counter()
    stored_sizes: Counter[str] = Counter()

    def apply_changes(changes: list[RecordChange]) -> None:
        for change in (item for item in changes if item.database_name == b"records"):
            name = parse_table_name(change.key)
            if name.startswith("#"):
                stored_sizes[name[1:]] = int(change.new_value or 0)
            elif table := known_tables.get(name):
                row_counts[name] += replication.count_added_records(change)
                if change.new_value is not None:
                    table.decode(change.new_value)

    replicate(environment, ranges, apply_changes)
    for name, table in known_tables.items():
        if isinstance(table, Table) and row_counts[name] != stored_sizes[name]:
            raise ValueError(f"{name} has {row_counts[name]} rows, expected {stored_sizes[name]}")


@contextmanager
def begin_standalone(path: Path, write: bool = False) -> Iterator[Txn]:
    """Begin a transaction on the records in a file that nothing else has open."""
    with replication.open_standalone(path, write) as env:
        records = env.open_db(b"records", create=write)
        with env.begin(db=records, write=write, buffers=True) as txn:
            yield txn


@contextmanager
def replace_atomically(directory: Path, final_path: Path) -> Iterator[Path]:
    """Yield a temporary path whose file replaces `final_path` if the block succeeds."""
    make_directory(directory / "incoming")
    new_path = directory / "incoming" / f"draft-{final_path.name}"
    new_path.unlink(missing_ok=True)
    try:
        yield new_path
        new_path.replace(final_path)
        sync_directory(final_path.parent)
    finally:
        new_path.unlink(missing_ok=True)

"""Moves the files of `spool/` into `objects/` and the catalogue, in one transaction.

The steps are: link each file into `objects/`, fsync those directories, commit, and unlink it from
`spool/`. A crash between any two leaves the file in `spool/`, and the steps are idempotent.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from imagecodecs import zlibng_crc32

from dicomnode.storage import screening
from dicomnode.storage.admission import (
    admit_instance,
    admit_siblings,
    get_header_identity,
    is_new_instance,
)
from dicomnode.storage.cases import TOTALS
from dicomnode.storage.catalogue import INSTANCES, Instance
from dicomnode.storage.conflicts import QuarantinedInstance, put_quarantined
from dicomnode.storage.exclusion_list import ExclusionList
from dicomnode.storage.files import sync_directory
from dicomnode.storage.intake import identify_instance, is_file_referenced
from dicomnode.storage.spool import Arrival, SpooledInstance
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.grouping import group_by
from dicomnode.util.logs import describe_error
from retrieval.errors import InputError, is_resource_exhaustion
from retrieval.paths import exists

_ABANDONED_SECONDS = 3600  # a newer empty file may belong to a writer that has yet to lock it

logger = logging.getLogger(__name__)


class _UnreadableFileError(Exception):
    """The message is the cause, and holds no patient data."""


def commit_spooled_files(store: Store, parsed_entries: list[SpooledInstance]) -> dict[str, str]:
    """Commit every complete file, and return the error message of each unreadable one, by name.

    Files that are not among `parsed_entries` are read first.
    """
    parsed = {entry.file_name: entry for entry in parsed_entries}
    entries, read_errors = [], {}
    for name in store.spool.list_file_names():
        try:
            if entry := parsed.get(name) or _read_entry(store.spool.directory / name):
                entries.append(entry)
        except _UnreadableFileError as error:
            read_errors[name] = str(error)
    if entries:
        _commit_entries(store, entries)
    return read_errors


def _commit_entries(store: Store, entries: list[SpooledInstance]) -> None:
    directory = store.spool.directory
    with store.write(notify=False) as txn:
        exclusions = store.exclusions.load()
        groups = group_by(entries, lambda entry: (id(entry.header), entry.arrival))
        refused = [row for group in groups for row in _admit_group(store, txn, exclusions, group)]
        TOTALS.put(txn, "last_arrival", int(time.time()))
        for name in {entry.instance.file.rpartition("/")[0] for entry in entries}:
            with suppress(FileNotFoundError):  # the study was erased, and none of it is admitted
                sync_directory(store.files.get_path(name))
    for instance, outcome in refused:  # it was audited as "stored"
        store.audit.record_store(instance, outcome)
    for entry in entries:
        with suppress(FileNotFoundError):
            os.unlink(f"{directory}/{entry.file_name}")  # noqa: PTH108 (a Path takes longer)
    sync_directory(directory)


@contextmanager
def _wrap_read_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError, BlockingIOError:
        raise
    except (OSError, InputError) as error:
        if is_resource_exhaustion(error):
            raise
        raise _UnreadableFileError(describe_error(error)) from error


def _read_entry(path: Path) -> SpooledInstance | None:
    """Return None if the file is gone or is being written, or is torn, which deletes it."""
    try:
        arrival, checksum = Arrival.parse_file_name(path.name)
        with ExitStack() as stack:
            with _wrap_read_errors():
                file = stack.enter_context(path.open("rb"))
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                content = file.read()
            if not content and time.time() - path.stat().st_mtime < _ABANDONED_SECONDS:
                return None
            os.fsync(file)  # its writer may have been killed before its own fsync
    except ValueError, FileNotFoundError, BlockingIOError:
        return None
    if content and zlibng_crc32(content) == checksum:
        with _wrap_read_errors():
            header, instance = identify_instance(content, arrival.source)
        return SpooledInstance(path.name, arrival, instance, header)
    logger.warning("An incomplete object from %s is deleted from the spool", arrival.source)
    path.unlink(missing_ok=True)
    return None


def _admit_group(
    store: Store, txn: Txn, exclusions: ExclusionList, entries: Sequence[SpooledInstance]
) -> list[tuple[Instance, str]]:
    """Admit entries of one header and arrival. Return those that are excluded or quarantined."""
    _, (_, live, quiet_seconds), _, header = entries[0]
    if screening.is_header_banned(txn, exclusions, header):
        instances = (entry.instance for entry in entries)
        banned = [i for i in instances if not is_file_referenced(txn, i.file, i.uid)]
        for instance in banned:
            store.files.remove(instance.file)  # the link of an interrupted commit
        return [(instance, "excluded") for instance in banned]
    quarantined: list[tuple[Instance, str]] = []
    siblings: dict[str, Instance] = {}
    has_stored_one = False
    for entry in entries:
        instance = entry.instance
        is_new = instance.uid not in siblings and is_new_instance(txn, instance.uid)
        if is_new and has_stored_one:
            if _link_file(store, entry):
                siblings[instance.uid] = instance
            continue
        if siblings:
            admit_siblings(txn, siblings.values())
            siblings.clear()
        if not is_file_referenced(txn, instance.file, instance.uid) and _link_file(store, entry):
            if not is_new and _has_later_copy(store, txn, instance):
                row = QuarantinedInstance(instance, live, "content", get_header_identity(header))
                put_quarantined(txn, row)  # as a conflict, since it may undo a correction
                quarantined.append((instance, "aside"))
                continue
            outcome = admit_instance(txn, instance, header, live=live, quiet_seconds=quiet_seconds)
            has_stored_one |= is_new and outcome == "stored"
            quarantined += [(instance, outcome)] if outcome == "aside" else []
    if siblings:
        admit_siblings(txn, siblings.values())
    return quarantined


def _has_later_copy(store: Store, txn: Txn, instance: Instance) -> bool:
    """Return whether another version was stored while the file of `instance` was unreadable."""
    stored = INSTANCES.get(txn, instance.uid)
    if stored is None or stored.digest == instance.digest:
        return False
    stored_path, path = map(store.files.get_path, (stored.file, instance.file))
    return not exists(stored_path) or stored_path.stat().st_mtime_ns > path.stat().st_mtime_ns


def _link_file(store: Store, entry: SpooledInstance) -> bool:
    """Return False if another process has committed the file, which may have been erased since."""
    source = f"{store.spool.directory}/{entry.file_name}"
    target = f"{store.files.objects_directory}/{entry.instance.file}"
    try:
        os.link(source, target)
    except OSError:  # `target` exists, its directory does not, or there are no hard links
        try:
            if exists(Path(target)) and Path(target).samefile(source):  # of an interrupted commit
                return True
            content = Path(source).read_bytes()
        except FileNotFoundError:
            if exists(Path(source)):
                raise
            return False
        store.files.write(entry.instance.file, content)
    return True

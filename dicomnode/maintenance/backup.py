"""Copies a consistent snapshot of a data directory. The backup is itself a data directory."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from pathlib import Path

from dicomnode.storage import eviction_files, recovery_copy, retained_files
from dicomnode.storage.catalogue import INSTANCES, PACKED_INSTANCES, SERIES, find_instance
from dicomnode.storage.conflicts import QUARANTINE
from dicomnode.storage.eviction import EVICTED_INSTANCES
from dicomnode.storage.files import (
    ObjectFiles,
    iterate_object_paths,
    make_directory,
    sync_directory,
    write_durably,
)
from dicomnode.storage.intake import identify_instance, is_file_referenced, matches_digest
from dicomnode.storage.replication import KeyRange, write_replica
from dicomnode.storage.retention import RETAINED_SERIES
from dicomnode.storage.spool import SPOOL_DIRECTORY
from dicomnode.storage.store import Store
from dicomnode.util.errors import CorruptionError
from retrieval.errors import InputError, ReportableError
from retrieval.index.batches import map_in_batches
from retrieval.paths import exists, is_dir, is_file, iterate_files
from retrieval.progress import ProgressCallback, ignore_progress, track_items

_MARKER_FILE = "backup-of"
_COPY_FILES = {recovery_copy.RECOVERY_COPY_FILE, recovery_copy.CORRUPT_CATALOGUE_FILE}
_OBJECT_DIRECTORIES = {"objects", "incoming", SPOOL_DIRECTORY}
_NOT_AUXILIARY = {"catalogue", "disk-refused", _MARKER_FILE, *_OBJECT_DIRECTORIES, *_COPY_FILES}


@dataclass
class BackupResult:
    folder: str
    instances: int = 0
    copied: int = 0  # instance files; the others were already in the backup
    problems: list[str] = field(default_factory=list)


def create_backup(
    store: Store, target: Path, progress: ProgressCallback = ignore_progress
) -> BackupResult:
    """Create or update a backup in `target`. An earlier backup stays valid until the last step.

    Raises InputError if `target` is not empty and not a backup of this node.
    """
    store.exclusions.load()  # an unreadable list must not replace the backup's
    _prepare_target(store, target)
    files, result = ObjectFiles(target), BackupResult(str(target))
    new_path, catalogue_path = files.incoming_directory / "data.mdb", target / "catalogue/data.mdb"
    with recovery_copy.acquire_maintenance_lock(store.directory):
        for path in files.incoming_directory.iterdir():
            path.unlink()
        while not _copy_snapshot(store, new_path, files, result, progress):
            pass
        names = _list_auxiliary_files(store.directory)
        for name in names:
            _copy_file(store.directory / name, target / name, files)
        make_directory(catalogue_path.parent)
        catalogue_path.with_name("lock.mdb").unlink(missing_ok=True)
        new_path.replace(catalogue_path)
        sync_directory(catalogue_path.parent)
        for name in _list_auxiliary_files(target) - names | set(map(Path, _COPY_FILES)):
            (target / name).unlink(missing_ok=True)
        result.problems += [
            f"objects/{name}: the node has lost it, so the backup keeps it; copy it back into "
            "the data directory and run `dicomnode check --repair`"
            for prune in (_prune_retained_files, _prune_files)
            for name in prune(store, files, catalogue_path)
        ]
    return result


def _prepare_target(store: Store, target: Path) -> None:
    """Verify that `target` is empty or this node's backup, because an update deletes files."""
    source, resolved = store.directory.resolve(), target.resolve()
    if resolved.is_relative_to(source) or source.is_relative_to(resolved):
        raise InputError(f"the backup directory {target} must be outside the data directory")
    if exists(target) and not is_dir(target):
        raise InputError(f"{target} is a file, expected a directory")
    make_directory(target)
    node_signature, marker = store.sign(b"backup").hex().encode(), target / _MARKER_FILE
    if not {path.name for path in target.iterdir()} - {"lost+found"}:
        target.chmod(0o700)
        write_durably(marker, node_signature, target)
    elif not exists(marker) or marker.read_bytes() != node_signature:
        raise InputError(f"{target} is neither empty nor a backup of this node")
    elif exists(target / "serve.lock"):
        raise InputError(f"a node has served {target}, so it is no longer a backup")


def _copy_snapshot(
    store: Store, path: Path, files: ObjectFiles, result: BackupResult, progress: ProgressCallback
) -> bool:
    """Copy the catalogue to `path`, and its files. False if a file was replaced meanwhile."""
    path.unlink(missing_ok=True)
    store.spool.try_commit()
    spool_problems = store.spool.list_problems()
    databases = KeyRange(b"records", store.records), KeyRange(b"trees", store.trees)
    write_replica(store.environment, databases, path)
    missing = []
    with recovery_copy.begin_standalone(path) as txn:
        result.instances = INSTANCES.count(txn)
        total = result.instances - EVICTED_INSTANCES.count(txn) + QUARANTINE.count(txn)
        resident = (i for i in INSTANCES.values(txn) if not EVICTED_INSTANCES.has(txn, i.uid))
        quarantined = (row.instance for row in QUARANTINE.values(txn))
        for instance in track_items(chain(resident, quarantined), "Copying", progress, total):
            target = files.get_path(instance.file)
            if not exists(target) or target.stat().st_size != instance.size:
                source = store.files.get_path(instance.file)
                if _copy_file(source, target, files, partial(matches_digest, instance)):
                    result.copied += 1
                else:
                    missing.append(instance)
        failed_uids = [instance.uid for instance in missing]
        for row in RETAINED_SERIES.values(txn):
            paths = store.files.get_path(row.file), files.get_path(row.file)
            if not _copy_file(*paths, files, _is_valid_retained_file):
                failed_uids.append(row.series_uid)
    result.problems = [f"{uid}: not copied: its file is missing or damaged" for uid in failed_uids]
    result.problems += (f"not copied: {problem}" for problem in spool_problems)
    return all(
        map_in_batches(store.read, missing, lambda txn, i: is_file_referenced(txn, i.file, i.uid))
    )


def _list_auxiliary_files(directory: Path) -> set[Path]:
    """Return models, tokens, the audit log, the outbox and whatever a later release may add."""
    roots = [p for p in directory.iterdir() if p.name not in _NOT_AUXILIARY and p.suffix != ".lock"]
    stubs = iterate_object_paths(directory / "objects", eviction_files.STUB_SUFFIX)
    paths = chain(roots, *map(iterate_files, roots), stubs)
    return {path.relative_to(directory) for path in paths if is_file(path)}


def _copy_file(
    source: Path,
    target: Path,
    files: ObjectFiles,
    is_valid: Callable[[bytes], bool] = lambda _: True,
) -> bool:
    """Copy a file with its mtime, by which a rebuild orders two instances with the same UID.

    False if `source` is missing or fails `is_valid`: a corrupt copy is never replaced.
    """
    get_version = attrgetter("st_size", "st_mtime_ns")
    try:
        stat = source.stat()
        if exists(target) and get_version(target.stat()) == get_version(stat):
            return True
        content = source.read_bytes()
    except FileNotFoundError:
        return False
    if not is_valid(content):
        return False
    make_directory(target.parent)
    write_durably(target, content, files.incoming_directory)
    os.utime(target, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    return True


def _is_valid_retained_file(content: bytes) -> bool:
    try:
        return bool(retained_files.decode_retained_file(content))
    except CorruptionError:
        return False


def _prune_retained_files(store: Store, files: ObjectFiles, catalogue_path: Path) -> list[str]:
    """Like `_prune_files`, for the retained files of released series."""
    lost_names, get_erased_uids = [], cache(partial(_read_erased_uids, store))
    with recovery_copy.begin_standalone(catalogue_path) as txn:
        known_names = {row.file for row in RETAINED_SERIES.values(txn)}
        for path in iterate_object_paths(files.objects_directory, retained_files.RETAINED_SUFFIX):
            if (name := path.relative_to(files.objects_directory).as_posix()) in known_names:
                continue
            if retained := retained_files.read_retained_file(path):
                series = retained.record.series
                is_needed = PACKED_INSTANCES.has(txn, series.uid) or not SERIES.has(txn, series.uid)
                if is_needed and series.study_uid not in get_erased_uids():
                    lost_names.append(name)
                    continue
            _delete_file(path)
    return lost_names


def _delete_file(path: Path) -> None:
    path.unlink()
    if not any(path.parent.iterdir()):
        shutil.rmtree(path.parent)


def _prune_files(store: Store, files: ObjectFiles, catalogue_path: Path) -> list[str]:
    """Delete the files that were erased, evicted or corrected since the previous backup.

    Returns the names of the files that the node lacks for any other reason, which are kept.
    """
    lost_names, get_erased_uids = [], cache(partial(_read_erased_uids, store))
    with recovery_copy.begin_standalone(catalogue_path) as txn:
        for path in iterate_object_paths(files.objects_directory):
            name = path.relative_to(files.objects_directory).as_posix()
            if exists(store.files.get_path(name)):
                continue
            try:
                instance = identify_instance(path.read_bytes(), "")[1]
            except ReportableError:
                pass  # a copy that is not valid DICOM is deleted
            else:
                if is_file_referenced(txn, name, instance.uid):
                    continue
                uids = {instance.uid, instance.study_uid}
                is_catalogued = find_instance(txn, instance.uid, instance.series_uid)
                if not (is_catalogued or uids & get_erased_uids()):
                    lost_names.append(name)
                    continue
            _delete_file(path)
    return lost_names


def _read_erased_uids(store: Store) -> set[str]:
    """Return the erased study and instance UIDs, which only the audit log still records."""
    actions = "forget", "forget begun"
    records = (record for record in store.audit.iterate_records() if record["action"] in actions)
    return {uid for record in records for uid in (*record["studies"], *record["elsewhere"])}

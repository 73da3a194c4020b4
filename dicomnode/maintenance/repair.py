"""`dicomnode check --repair`: replaces a corrupt catalogue, and makes it agree with the files."""

import fcntl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from dicomnode.imaging.model import Diagnostic
from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.maintenance.check import CheckResult
from dicomnode.node import Node
from dicomnode.storage import recovery_copy
from dicomnode.storage.catalogue import INSTANCES, Instance
from dicomnode.storage.conflicts import remove_quarantined
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.eviction import RestoreRequest, request_restore
from dicomnode.storage.files import make_directory
from dicomnode.storage.rebuild import UNKNOWN_SOURCE, admit_orphans, rebuild_tables
from dicomnode.storage.removal import remove_instances
from dicomnode.storage.retention import remove_retained_row
from dicomnode.storage.store import Store, is_catalogue_missing, try_lock_file
from dicomnode.util.errors import WorkerLostError
from retrieval.errors import InputError
from retrieval.paths import exists
from retrieval.progress import ProgressCallback, ignore_progress

_READ_TIMEOUT_SECONDS = 6 * 3600


def repair_data_directory(
    node: Node,
    result: CheckResult,
    actor: str,
    rebuild: bool,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Fix the faults in `result` in one transaction, and enqueue the indexing that follows.

    Faults of files are fixed individually. Any other, or `rebuild`, rebuilds all derived tables.
    """
    store = node.store
    corrupt_names = *result.corrupt_files, *(row.file for row in result.lost_crops)
    for path in filter(exists, map(store.files.get_path, corrupt_names)):
        path.replace(path.with_suffix(".damaged"))
    orphans = _restore_arrival_order(store, result.orphaned_instances)
    if rebuild := rebuild or bool(result.table_faults):
        rebuild_tables(store, orphans, progress)
    else:
        with store.write() as txn:
            lost = [i for i in result.lost_instances if not exists(store.files.get_path(i.file))]
            for instance in lost:
                remove_quarantined(txn, instance)
            remove_instances(node.indexes, txn, [i for i in lost if INSTANCES.get(txn, i.uid) == i])
            admit_orphans(store, txn, orphans)
            for row in result.lost_crops:  # they are cut again from the source's images
                remove_retained_row(txn, row.series_uid)
                request_restore(txn, RestoreRequest(row.series_uid, row.study_uid))
    lost_uids = [instance.uid for instance in result.lost_instances]
    store.audit.record(actor, "repair", rebuilt=rebuild, found=len(orphans), lost=lost_uids)


def _restore_arrival_order(store: Store, orphans: list[Instance]) -> list[Instance]:
    """Return the instances oldest first, each with the sender that the audit log records."""
    senders: dict[str, str] = {}
    uids = {orphan.uid for orphan in orphans}
    for record in store.audit.iterate_records() if uids else ():
        if record["action"] == "store" and record.get("instance") in uids:
            senders.setdefault(record["instance"], record["who"])
    orphans = [replace(i, source=senders.get(i.uid, UNKNOWN_SOURCE)) for i in orphans]
    return sorted(orphans, key=lambda orphan: store.files.get_path(orphan.file).stat().st_mtime_ns)


def is_catalogue_corrupt(directory: Path) -> bool:
    """Read the whole catalogue in a worker process, since a corrupt file can crash its reader."""
    if is_catalogue_missing(directory):
        return True
    with closing(WorkerPool(1, stall_seconds=_READ_TIMEOUT_SECONDS)) as reader:
        try:
            return not reader.call(recovery_copy.is_catalogue_readable, directory)
        except WorkerLostError:
            return True


def recover_catalogue(directory: Path) -> tuple[str, bool]:
    """Replace the catalogue by one that has all recoverable primary data.

    Returns a message that names the source, and whether every primary table was recovered.
    """
    path = directory / "catalogue" / "data.mdb"
    copy_path = directory / recovery_copy.RECOVERY_COPY_FILE
    with (
        _lock_data_directory(directory),
        closing(WorkerPool(1, stall_seconds=_READ_TIMEOUT_SECONDS)) as reader,
        recovery_copy.replace_atomically(directory, path) as new_path,
    ):
        sources = filter(exists, (copy_path, path))  # the newer one is copied last
        intact = [s for s in sources if reader.call(recovery_copy.recover_tables, s, new_path)]
        with recovery_copy.begin_standalone(new_path, write=True) as txn:
            message = "the catalogue is not yet rebuilt: run `dicomnode check --repair`"
            set_diagnostics(txn, "repair", [Diagnostic("catalogue", message, problem=True)])
        if exists(path):
            (directory / recovery_copy.CORRUPT_CATALOGUE_FILE).unlink(missing_ok=True)
            (directory / recovery_copy.CORRUPT_CATALOGUE_FILE).hardlink_to(path)
        path.with_name("lock.mdb").unlink(missing_ok=True)
    subject = "Labels, feedback, case codes and the record of what was sent"
    if path in intact:
        return f"{subject} were read intact.", True
    if copy_path in intact:
        saved = f"{datetime.fromtimestamp(copy_path.stat().st_mtime):%Y-%m-%d %H:%M}"
        return f"{subject} come from the recovery copy of {saved}; later ones may be lost.", True
    return f"{subject} are partly lost, with no valid recovery copy: restore a backup.", False


@contextmanager
def _lock_data_directory(directory: Path) -> Iterator[None]:
    """Keep out `serve` and every command, or raise InputError if one has the catalogue open."""
    message = "the catalogue must be replaced: stop the node and its commands, and repeat"
    make_directory(directory / "catalogue")
    lock_path = directory / "catalogue" / "processes.lock"
    lock_path.touch(mode=0o600)
    if (serve_lock := try_lock_file(directory, "serve")) is None:
        raise InputError(message)
    with serve_lock, lock_path.open("r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            raise InputError(message) from None
        yield

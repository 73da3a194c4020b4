"""Opens a data directory, and migrates it if it has an earlier format version."""

from pathlib import Path

from dicomnode.storage.files import write_durably
from dicomnode.storage.filter_columns import refresh_stale_cases
from dicomnode.storage.spool import SpooledInstance
from dicomnode.storage.store import FORMAT_VERSION, META, Store
from dicomnode.storage.tables import Txn
from retrieval.errors import InputError


def open_store(directory: Path) -> Store:
    """Open or create the data directory `directory`, for a `with` block.

    Raises CorruptionError if its catalogue needs a repair, and InputError if it is unusable.
    """
    return Store(directory, _migrate_catalogue, refresh_stale_cases, _commit_spooled_files)


def _commit_spooled_files(store: Store, parsed_entries: list[SpooledInstance]) -> dict[str, str]:
    from dicomnode.storage.spool_commit import commit_spooled_files  # slow to import

    return commit_spooled_files(store, parsed_entries)


def _get_format_version(txn: Txn) -> int:
    """Return the format version of the tables. Format 1 did not record it."""
    return int(META.get(txn, "format") or 1)


def _migrate_catalogue(store: Store) -> None:
    """Bring the tables to `FORMAT_VERSION`. A current catalogue is not written to.

    The tables change in one transaction and every other step is idempotent, so a migration that
    is interrupted runs again at the next start.
    """
    with store.read() as txn:
        if _get_format_version(txn) == FORMAT_VERSION:
            return
    from dicomnode.storage import format_2  # slow to import

    path = store.directory / "format"
    is_served = store.is_locked("serve")  # first, since a node of this release rewrites the file
    if int(path.read_bytes()) < FORMAT_VERSION:
        if is_served:
            raise InputError(f"an earlier release is serving {path.parent}: stop it, and repeat")
        write_durably(path, b"%d\n" % FORMAT_VERSION, store.files.incoming_directory)
    format_2.migrate_files(store)
    with store.write() as txn:
        if _get_format_version(txn) < FORMAT_VERSION:
            format_2.migrate_tables(store, txn)
            META.put(txn, "format", str(FORMAT_VERSION))

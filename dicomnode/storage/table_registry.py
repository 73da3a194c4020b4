"""Lists the tables by their rebuild and erasure policies. It imports each module that has one."""

from collections.abc import Iterator

from dicomnode.storage import (  # noqa: F401 (the others are imported by these)
    annotation_index,
    backfills,
    backlog,
    calipers,
    case_codes,
    detections,
    disk_usage,
    expected_series,
    filter_columns,
    format_1,
    generations,
    outcomes,
    pending_labels,
    reference_samples,
    report_links,
    retention,
    samples,
    web_sessions,
)
from dicomnode.storage.tables import TABLES, BaseTable, ErasePolicy, RebuildPolicy, Table, Txn

_BACKFILL_PREFIX = "backfill-"  # each backfill creates tables of its own


def list_tables(
    rebuild: RebuildPolicy | None = None, erase: ErasePolicy | None = None
) -> list[BaseTable]:
    """Return the tables, other than a backfill's, that have the given policies."""
    tables = (TABLES[name] for name in sorted(TABLES) if not name.startswith(_BACKFILL_PREFIX))
    return [t for t in tables if rebuild in (None, t.rebuild) and erase in (None, t.erase)]


def iterate_backfill_tables(txn: Txn) -> Iterator[BaseTable]:
    """Yield the tables of the unfinished backfills."""
    cursor, prefix = txn.cursor(), _BACKFILL_PREFIX.encode()
    start = prefix
    while cursor.set_range(start) and (key := bytes(cursor.key())).startswith(prefix):
        name = key.partition(b"\0")[0]
        yield Table(name.decode(), object, rebuild="keep", erase="sweep")
        start = name + b"\1"

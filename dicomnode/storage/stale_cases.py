"""The cases whose filter columns a transaction has outdated.

`filter_columns.refresh_stale_cases` empties this table before each commit, so no reader sees a row.
"""

from collections.abc import Iterable

from dicomnode.storage.tables import Table, Txn

# By study: its UID, and the IDs of cases that it may no longer have.
STALE_STUDIES = Table("stale-studies", tuple[str, tuple[int, ...]], rebuild="clear", erase="custom")


def mark_study_stale(txn: Txn, study_uid: str, removed_ids: Iterable[int] = ()) -> None:
    """Call it with any change to a study's attributes, cases, diagnoses, outcomes or tracks."""
    _, earlier_ids = STALE_STUDIES.get(txn, study_uid) or (study_uid, ())
    STALE_STUDIES.put(txn, study_uid, (study_uid, (*earlier_ids, *removed_ids)))

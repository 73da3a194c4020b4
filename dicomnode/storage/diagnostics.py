"""Stored diagnostics: problems and remarks, each kept until its owner runs again."""

from collections.abc import Iterable

from dicomnode.imaging.model import Diagnostic
from dicomnode.storage.tables import Table, Txn

PROBLEMS = Table("problems", tuple[Diagnostic, ...], rebuild="clear", erase="sweep")
REMARKS = Table("remarks", tuple[Diagnostic, ...], rebuild="clear", erase="sweep")


def set_diagnostics(txn: Txn, owner: str, diagnostics: Iterable[Diagnostic]) -> None:
    """Replace the diagnostics of `owner`. A job's owner is its key, such as "study 1.2.3"."""
    distinct = dict.fromkeys(diagnostics)
    for table, is_problem in ((PROBLEMS, True), (REMARKS, False)):
        table.put_or_delete(txn, owner, tuple(n for n in distinct if n.problem == is_problem))


def get_diagnostics(txn: Txn, owner: str) -> tuple[Diagnostic, ...]:
    """Return the diagnostics of `owner`, problems first."""
    return (PROBLEMS.get(txn, owner) or ()) + (REMARKS.get(txn, owner) or ())

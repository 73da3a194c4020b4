"""The indexed methods, and those of them that readers are offered for a case."""

from dicomnode.models import Case
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.tables import Txn
from retrieval.table import METHODS, list_applicable_methods


def list_indexed_methods(txn: Txn) -> list[str]:
    generation = GENERATIONS.get(txn, "current")
    return [name for name in (generation.indexes if generation else ()) if name in METHODS]


def list_case_methods(txn: Txn, case: Case) -> list[str]:
    """Return the indexed methods that apply to the kind and site of `case`, the default first."""
    kind = "lesion" if case.kind == "lesion" else "petct"
    return list_applicable_methods(kind, case.site, list_indexed_methods(txn))

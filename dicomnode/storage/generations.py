"""The methods and models that the search indexes were built with.

Queries use the "current" generation. While there is a "next" one, every study is described for
both, and the two swap in the transaction that describes the last study in `REINDEXING`.
"""

from msgspec import Struct

from dicomnode.storage.tables import Table


class Generation(Struct, frozen=True):
    models: str  # a directory under `generations/`; "" if only shipped models are used
    indexes: dict[str, tuple[str, ...]]  # by method: the index of its cases, then of its slices

    @property
    def index_names(self) -> set[str]:
        return {name for names in self.indexes.values() for name in names}


def get_tree_name(index_name: str, is_confirmed: bool) -> str:
    """Unconfirmed lesions have a tree of their own, so that they slow no other search."""
    return index_name if is_confirmed else f"{index_name} unconfirmed"


GENERATIONS = Table("generations", Generation, rebuild="recover", erase="keep")
REINDEXING = Table("reindexing", bool, rebuild="clear", erase="sweep")  # by study

"""The methods of a generation, loaded once per process, and their search indexes."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import retrieval
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.generations import GENERATIONS, Generation, get_tree_name
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from retrieval.contract import DescriptorSpace, LesionMethod, Method, PetCtMethod
from retrieval.errors import ReportableError
from retrieval.metrics import Descriptor

if TYPE_CHECKING:
    from retrieval.index.base import DescriptorIndex


@dataclass(frozen=True)
class MethodSpec:
    """Names a method and its models, so that any process can load the same one."""

    name: str
    model_directory: Path | None

    def load(self) -> Any:
        return _load_method(self.name, self.model_directory)


@lru_cache(maxsize=128)
def _load_method(name: str, model_directory: Path | None) -> Any:
    return retrieval.method(name, model_directory)  # a generation's directory is immutable


def get_index_spaces(method: Method) -> dict[str, DescriptorSpace]:
    """Return a method's spaces by the names of their indexes: cases first, then any slices."""
    spaces = {f"{method.name} {method.version}": method.space}
    if isinstance(method, PetCtMethod):
        spaces[f"{method.name} slices {method.slice_space.version}"] = method.slice_space
    return spaces


def create_method_spec(store: Store, models: str, name: str) -> MethodSpec:
    return MethodSpec(name, store.directory / "generations" / models if models else None)


def is_method_usable(store: Store, generation: Generation, name: str) -> bool:
    """Return False if a release has changed or removed method `name` since it was indexed."""
    if name not in retrieval.METHODS:
        return False
    method = create_method_spec(store, generation.models, name).load()
    return tuple(get_index_spaces(method)) == generation.indexes[name]


def list_active_methods(store: Store, txn: Txn) -> tuple[MethodSpec, ...]:
    """Return the methods of the current and the next generation, each version once."""
    method_specs = {
        indexes: create_method_spec(store, generation.models, name)
        for generation in GENERATIONS.values(txn)
        for name, indexes in generation.indexes.items()
        if is_method_usable(store, generation, name)
    }
    return tuple(method_specs.values())


def find_descriptor(index: DescriptorIndex, case_id: int, txn: Txn) -> Descriptor | None:
    try:
        return index.get(case_id, txn=txn)
    except ReportableError:
        return None


class SearchIndexes:
    """A store's open indexes, by name."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._open_indexes: dict[str, DescriptorIndex] = {}

    def open_active(self, txn: Txn) -> dict[str, DescriptorIndex]:
        """Return the indexes of the current and the next generation, the unconfirmed too."""
        specs = list_active_methods(self._store, txn)
        return self.open_for(*specs) | self.open_for(*specs, is_confirmed=False)

    def find_case_descriptor(
        self, txn: Txn, index_name: str, entry: IndexedCase
    ) -> Descriptor | None:
        """Return the descriptor of `entry`, from whichever tree of an active index holds it."""
        tree_name = get_tree_name(index_name, entry.is_confirmed)
        tree = self._open_indexes.get(tree_name)
        tree = self.open_active(txn).get(tree_name) if tree is None else tree
        return None if tree is None else find_descriptor(tree, entry.id, txn)

    def open_for(self, *specs: MethodSpec, is_confirmed: bool = True) -> dict[str, DescriptorIndex]:
        from retrieval.index import open_index

        env, trees = self._store.env, self._store.trees
        methods = (
            m for m in map(MethodSpec.load, specs) if is_confirmed or isinstance(m, LesionMethod)
        )
        pairs = (pair for method in methods for pair in get_index_spaces(method).items())
        spaces = {get_tree_name(name, is_confirmed): space for name, space in pairs}
        for name in spaces.keys() - self._open_indexes.keys():
            self._open_indexes[name] = open_index(env, trees, name, spaces[name])
        return {name: self._open_indexes[name] for name in spaces}

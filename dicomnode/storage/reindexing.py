"""Reindexes with other methods or models, while queries use the current generation."""

import hashlib
from collections.abc import Iterable

from dicomnode.storage.cases import add_to_total, get_adoption_count, get_study_case_ids
from dicomnode.storage.catalogue import STUDIES, Study
from dicomnode.storage.files import make_directory, write_durably
from dicomnode.storage.generations import GENERATIONS, REINDEXING, Generation, get_tree_name
from dicomnode.storage.job_queue import enqueue_job, find_job
from dicomnode.storage.search_indexes import create_method_spec, get_index_spaces
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from retrieval.paths import iterate_files


def apply_method_settings(store: Store, methods: Iterable[str], adoption_count: int) -> None:
    """Start reindexing if `methods` or a new release require other indexes. Models are unchanged.

    Does nothing if `adoption_count` is outdated, since a later adoption used newer settings.
    """
    with store.read() as txn:
        latest = GENERATIONS.get(txn, "next") or GENERATIONS.get(txn, "current")
    models = latest.models if latest else _snapshot_models(store)
    target = _create_generation(store, models, methods)
    with store.write() as txn:
        if get_adoption_count(txn) == adoption_count:
            _set_next_generation(store, txn, target)


def adopt_models(store: Store, methods: Iterable[str]) -> int:
    """Reindex `methods` with the models in `models/`; return the count of studies left."""
    target = _create_generation(store, _snapshot_models(store), methods)
    with store.write() as txn:
        add_to_total(txn, "adoptions", 1)
        _set_next_generation(store, txn, target)
        return REINDEXING.count(txn)


def mark_study_reindexed(store: Store, txn: Txn, study_uid: str) -> None:
    """Record that a study is in the next generation, and activate that after the last study."""
    REINDEXING.delete(txn, study_uid)
    _activate_if_complete(store, txn)


def _create_generation(store: Store, models: str, methods: Iterable[str]) -> Generation:
    loaded = {name: create_method_spec(store, models, name).load() for name in methods}
    return Generation(models, {name: tuple(get_index_spaces(loaded[name])) for name in loaded})


def _set_next_generation(store: Store, txn: Txn, target: Generation) -> None:
    current, upcoming = GENERATIONS.get(txn, "current"), GENERATIONS.get(txn, "next")
    if target == (upcoming or current):
        return
    current_names = current.index_names if current else set()
    GENERATIONS.put(txn, "next", target)
    REINDEXING.clear(txn)
    if upcoming:
        _drop_indexes(store, txn, upcoming.index_names - current_names - target.index_names)
    if current and not target.index_names <= current_names:
        for study in STUDIES.values(txn):
            if _may_have_cases(txn, study):
                REINDEXING.put(txn, study.uid, True)
                enqueue_job(txn, "study", study.uid, triggers_rules=False)
    _activate_if_complete(store, txn)


def _may_have_cases(txn: Txn, study: Study) -> bool:
    has_pet = "PT" in study.attributes.get("ModalitiesInStudy", "").split("\\")
    lesion_ids = get_study_case_ids(txn, study.uid).all_ids
    return bool(has_pet or lesion_ids or find_job(txn, "study", study.uid))


def _activate_if_complete(store: Store, txn: Txn) -> None:
    upcoming = GENERATIONS.get(txn, "next")
    if upcoming and not REINDEXING.count(txn):
        if old := GENERATIONS.get(txn, "current"):
            _drop_indexes(store, txn, old.index_names - upcoming.index_names)
        GENERATIONS.put(txn, "current", upcoming)
        GENERATIONS.delete(txn, "next")


def _drop_indexes(store: Store, txn: Txn, names: Iterable[str]) -> None:
    from retrieval.index import drop_index

    for name in names:
        for is_confirmed in (True, False):
            drop_index(store.trees, get_tree_name(name, is_confirmed), txn)


def _snapshot_models(store: Store) -> str:
    """Copy the site's models to an immutable directory; return its name, their digest."""
    paths = sorted(iterate_files(store.directory / "models", ".npz", depth=0))
    models = {path.name: path.read_bytes() for path in paths}
    if not models:
        return ""
    digest = hashlib.sha256(b"".join(name.encode() + data for name, data in models.items()))
    directory = store.directory / "generations" / digest.hexdigest()[:16]
    make_directory(directory)
    for name, data in models.items():
        write_durably(directory / name, data, store.files.incoming_directory)
    return directory.name

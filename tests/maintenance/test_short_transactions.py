"""Commands that read the whole catalogue tolerate any commit between their transactions."""

from contextlib import contextmanager
from itertools import cycle

import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.maintenance.check import check_data_directory, list_table_faults
from dicomnode.maintenance.repair import is_catalogue_corrupt
from dicomnode.node import Node
from dicomnode.research.stored_cases import _read_judged_cases
from dicomnode.settings import load_settings
from dicomnode.storage.cases import (
    STUDY_CASE_IDS,
    TOTALS,
    StudyCaseIds,
    add_to_total,
    list_study_lesions,
)
from dicomnode.storage.catalogue import INSTANCES, SERIES_BY_STUDY, STUDIES
from dicomnode.storage.migrations import open_store
from dicomnode.storage.removal import remove_cases, remove_instances
from dicomnode.storage.search_indexes import list_active_methods
from dicomnode.storage.store import Store
from dicomnode.storage.study_results import DescribedCase, replace_cases
from retrieval.index import batches
from tests.maintenance.helpers import create_marked_scan


@contextmanager
def write_before_each_read(write):
    """Every row is read in a transaction of its own, and `write` runs before each."""
    read, state = Store.read, {"is_writing": False, "write_count": 0}

    def read_after_write(store):
        if not state["is_writing"]:
            state["is_writing"] = True
            write()
            state.update(is_writing=False, write_count=state["write_count"] + 1)
        return read(store)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "BATCH_SECONDS", 0)
        patch.setattr(Store, "read", read_after_write)
        yield state


def make_case_toggle(node, study_uid):
    """Return a function that removes a study's lesion, or adds it again under a new id."""
    with node.store.read() as txn:
        indexes, [entry] = (
            node.indexes.open_for(*list_active_methods(node.store, txn)),
            list_study_lesions(txn, study_uid),
        )
        described = DescribedCase(
            entry, {name: i.get(entry.id, txn) for name, i in indexes.items()}
        )

    def toggle():
        with node.store.write() as txn:
            if STUDY_CASE_IDS.has(txn, study_uid):
                remove_cases(node.indexes, txn, study_uid)
            else:
                ids = replace_cases(txn, indexes, (), [described])
                STUDY_CASE_IDS.put(txn, study_uid, StudyCaseIds(ids))
                add_to_total(txn, "lesions", 1)

    return toggle


def test_check_finds_no_fault_during_concurrent_writes(archive):
    images = create_marked_scan("transient")[1][:2]
    with Node(load_settings(archive.config)) as node:

        def receive_images():
            for image in images:
                node.receive(encode_file(image), source="PACS", live=False)

        def remove_images():
            with node.store.write() as txn:
                instances = [INSTANCES.require(txn, image.SOPInstanceUID) for image in images]
                remove_instances(node.indexes, txn, instances)
                for instance in instances:
                    node.store.files.remove(instance.file)

        toggles = [make_case_toggle(node, study.uid) for study in archive.studies[:2]]
        writes = cycle([receive_images, toggles[0], remove_images, toggles[1], toggles[0]])
        with write_before_each_read(lambda: next(writes)()) as state:
            assert check_data_directory(node).messages == []
    assert state["write_count"] > 100


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda txn, study, _: STUDIES.delete(txn, study.uid), "belongs to no study"),
        (lambda txn, study, uid: SERIES_BY_STUDY.remove(txn, study.uid, uid), "counts do not"),
        (lambda txn, *_: TOTALS.put(txn, "lesions", 5), "totals"),
        (lambda txn, study, _: STUDY_CASE_IDS.delete(txn, study.uid), "lacks its study"),
        (lambda txn, *_: STUDY_CASE_IDS.put(txn, "1.2", StudyCaseIds((1, 2))), "of another study"),
    ],
)
def test_check_finds_rows_that_contradict_each_other(archive, damage, expected):
    study, images, _ = archive.scans[0]
    with Node(load_settings(archive.config)) as node:
        with node.store.write() as txn:
            damage(txn, study, images[0].SeriesInstanceUID)
        assert any(expected in line for line in list_table_faults(node))


def test_table_with_a_lost_row_is_corrupt(archive):
    with open_store(archive.data) as store, store.write() as txn:
        txn.delete(next(INSTANCES.iterate_records(txn))[0])
    assert is_catalogue_corrupt(archive.data)


def test_training_data_is_read_during_concurrent_writes(archive):
    with Node(load_settings(archive.config)) as node:
        toggle_case = make_case_toggle(node, archive.studies[0].uid)
        with write_before_each_read(toggle_case) as state:
            cases, labels, pairs = _read_judged_cases(node.store, "lesion")
    assert state["write_count"] > 12
    assert {study.uid for study in archive.studies[1:]} <= {row.case.study_uid for row in cases}
    assert len(labels) == len(cases) and len(pairs) >= 2
    assert all(index < len(cases) for pair in pairs for index in pair)

"""`check` finds faults, and `--repair` fixes them without losing primary data."""

import errno
import shutil
from copy import deepcopy
from pathlib import Path

import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.imaging.model import Diagnostic
from dicomnode.maintenance.check import CheckResult, check_data_directory
from dicomnode.maintenance.repair import (
    is_catalogue_corrupt,
    recover_catalogue,
    repair_data_directory,
)
from dicomnode.maintenance.resolution import resolve_conflict
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.search.engine import search_similar
from dicomnode.search.query import SimilarityQuery
from dicomnode.settings import load_settings
from dicomnode.storage.catalogue import INSTANCES, SERIES, STUDIES_BY
from dicomnode.storage.conflicts import list_conflicts
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.migrations import open_store
from dicomnode.storage.recovery_copy import save_recovery_copy
from dicomnode.storage.search_indexes import list_active_methods
from dicomnode.storage.user_labels import DIAGNOSES
from dicomnode.util.errors import CorruptionError, NotReadyError
from retrieval.errors import InputError
from tests.maintenance.helpers import (
    InProcessService,
    create_marked_scan,
    is_idle,
    run_json_command,
    take_snapshot,
)


def get_file_path(store, dataset):
    with store.read() as txn:
        return store.files.get_path(INSTANCES.require(txn, dataset.SOPInstanceUID).file)


def test_faults_are_found_and_repaired_while_serving(archive):
    with InProcessService(archive.data.parent) as served:
        node, (_, images, marks) = served.node, archive.scans[1]
        assert run_json_command(served.config, "check")["problems"] == []
        corrupt_path = get_file_path(node.store, images[0])
        corrupt_path.write_bytes(corrupt_path.read_bytes()[:-1] + b"!")
        get_file_path(node.store, marks).unlink()
        lines = "\n".join(run_json_command(served.config, "check", exit_code=1)["problems"])
        assert all(name in lines for name in (corrupt_path.name, marks.SOPInstanceUID))
        assert "lost 2 objects" in run_json_command(served.config, "check", "--repair")["notes"][0]
        assert (get_status(node.store).lesions, check_data_directory(node).messages) == (3, [])
        served.add_scans(archive.scans[1])
        assert take_snapshot(node, archive.studies) == archive.before

        with node.store.write() as txn:
            SERIES.delete(txn, images[0].SeriesInstanceUID)
        assert "series has no" in check_data_directory(node).messages[0]
        run_json_command(served.config, "check", "--repair")
        with node.store.write() as txn:
            index = next(
                iter(node.indexes.open_for(*list_active_methods(node.store, txn)).values())
            )
            index.delete(index.ids(txn)[0], txn)
        assert "tree hist" in check_data_directory(node).messages[0]
        run_json_command(served.config, "check", "--repair")
        assert take_snapshot(node, archive.studies) == archive.before
        assert served.list_problems() == []


def test_search_is_refused_during_a_rebuild(archive):
    with Node(load_settings(archive.config)) as node:
        repair_data_directory(node, CheckResult(), "test", rebuild=True)
        with pytest.raises(NotReadyError):
            search_similar(
                node, SimilarityQuery(archive.studies[0].uid), actor="test", timeout_seconds=0
            )


def test_missing_catalogue_is_rebuilt_and_never_recreated_empty(archive):
    conflicting_image = deepcopy(archive.scans[0][1][2])
    conflicting_image.PatientID = "someone else"
    with Node(load_settings(archive.config)) as node:
        assert (
            node.receive(encode_file(conflicting_image), source="OTHER", live=False).outcome
            == "aside"
        )
    shutil.rmtree(archive.data / "catalogue")
    with pytest.raises(CorruptionError, match="check --repair"):
        open_store(archive.data)
    assert run_json_command(archive.config, "check", exit_code=1)["problems"]
    assert "recovery copy" in run_json_command(archive.config, "check", "--repair")["notes"][0]
    with Node(load_settings(archive.config)) as node:
        [problem] = get_status(node.store).problems
        assert "kept aside" in problem
        with node.store.read() as txn:
            [conflict] = list_conflicts(txn)
        resolve_conflict(node, conflict.id, "discard", "test")  # until then, its study is no hit
        assert take_snapshot(node, archive.studies) == archive.before


def zero_pages_containing(text):
    def corrupt(content):
        pages = (content[offset : offset + 4096] for offset in range(0, len(content), 4096))
        return b"".join(bytes(4096) if text in page else page for page in pages)

    return corrupt


@pytest.mark.parametrize(
    ("corrupt", "has_recovery_copy", "expected_message"),
    [
        (lambda content: b"\xaa" * len(content), True, "recovery copy of"),
        (zero_pages_containing(b"diagnoses\0"), True, "recovery copy of"),
        (lambda content: content.replace(b"SOPClassUID", b"\xff" * 11), False, "read intact"),
        (lambda content: content[:8192], False, "restore a backup"),
    ],
    ids=["overwritten", "some pages", "some bytes", "truncated"],
)
def test_primary_data_is_recovered_from_a_corrupt_catalogue(
    archive, corrupt, has_recovery_copy, expected_message
):
    file = archive.data / "catalogue" / "data.mdb"
    file.write_bytes(corrupt(file.read_bytes()))
    if not has_recovery_copy:
        (archive.data / "spare.mdb").unlink()
    is_lost = expected_message == "restore a backup"
    report = run_json_command(archive.config, "check", "--repair", exit_code=int(is_lost))
    assert expected_message in report["problems" if is_lost else "notes"][0]
    with Node(load_settings(archive.config)) as node:
        after = take_snapshot(node, archive.studies)
    assert after["objects"] == archive.before["objects"]
    assert after == archive.before or is_lost


def test_a_catalogue_is_not_replaced_under_a_running_node(archive):
    with InProcessService(archive.data.parent) as served:
        served.wait_until(is_idle)
        shutil.rmtree(archive.data / "catalogue")
        assert is_catalogue_corrupt(archive.data)
        with pytest.raises(InputError, match="stop the node"):
            recover_catalogue(archive.data)


def test_access_error_is_not_treated_as_corruption(archive, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    with Node(load_settings(archive.config)) as node:
        (lock := archive.data / "catalogue" / "lock.mdb").unlink()
        lock.mkdir()
        with pytest.raises(InputError, match="cannot open"):
            is_catalogue_corrupt(archive.data)
        monkeypatch.setattr(Path, "read_bytes", refuse)
        with pytest.raises(PermissionError):
            check_data_directory(node)


def test_check_refuses_a_directory_without_data(tmp_path):
    (config := tmp_path / "dicomnode.toml").write_text('data = "."')
    with pytest.raises(InputError, match="no data directory"):
        run_json_command(config, "check")
    assert list(tmp_path.iterdir()) == [config]


def test_status_creates_no_data_directory(tmp_path):
    (config := tmp_path / "dicomnode.toml").touch()
    assert run_json_command(config, "status")["instances"] == 0
    assert list(tmp_path.iterdir()) == [config]


def test_a_rebuild_keeps_the_problems_that_no_job_would_find_again(archive):
    with Node(load_settings(archive.config)) as node:
        with node.store.write() as txn:
            for owner in ("forget", "backfill 1", "study 1.2", "repair"):
                set_diagnostics(txn, owner, [Diagnostic(owner, "noted", problem=True)])
        repair_data_directory(node, CheckResult(), "test", rebuild=True)
        assert get_status(node.store).problems == ["backfill 1: noted", "forget: noted"]


@pytest.mark.parametrize("order", ["12", "21"])
def test_rebuild_keeps_the_study_attributes_of_the_first_series(archive, order):
    image = create_marked_scan("disagreeing")[1][0]
    with Node(load_settings(archive.config)) as node:
        for n in order:
            image.SOPInstanceUID, image.SeriesInstanceUID = f"1.{n}", f"2.{n}"
            image.AccessionNumber = n
            node.receive(encode_file(image), source="PACS", live=False)
        repair_data_directory(node, CheckResult(), "test", rebuild=True)
        with node.store.read() as txn:
            assert STUDIES_BY["AccessionNumber"].list_members(txn, order[0]) == [
                image.StudyInstanceUID
            ]


def test_catalogue_with_lost_records_does_not_replace_the_recovery_copy(archive):
    before = (archive.data / "spare.mdb").read_bytes()
    with open_store(archive.data) as store:
        with store.write() as txn:
            txn.delete(next(DIAGNOSES.iterate_records(txn))[0])
        with pytest.raises(OSError, match="lost records"):
            save_recovery_copy(store)
    assert (archive.data / "spare.mdb").read_bytes() == before

"""A backup is a consistent snapshot of a running node, from which a node can start."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest

from dicomnode.maintenance.backup import create_backup
from dicomnode.maintenance.check import check_data_directory
from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.migrations import open_store
from retrieval.errors import InputError
from tests.local_node import create_settings
from tests.maintenance.helpers import (
    InProcessService,
    create_marked_scan,
    is_idle,
    is_private,
    run_json_command,
    take_snapshot,
)


def list_faults(directory):
    with Node(create_settings(directory)) as node:
        return check_data_directory(node).messages


def test_a_restored_node_has_its_labels_feedback_and_trained_model(tmp_path):
    scans = [create_marked_scan(n) for n in range(8)]
    studies = [study for study, *_ in scans]
    methods, labels = 'methods = ["comb"]\n', tmp_path / "labels.csv"
    labels.write_text(
        "StudyInstanceUID,label\n"
        + "".join(f"{s.uid},kind {n % 2}\n" for n, s in enumerate(studies))
    )
    with InProcessService(tmp_path / "old", methods=methods) as old:
        old.add_scans(*scans)
        old.add_labels_and_feedback(studies[:2])
        run_json_command(old.config, "label", labels)
        assert run_json_command(old.config, "train", "--method", "comb", "--force")["reindex"]
        run_json_command(old.config, "reindex")
        before = take_snapshot(old.node, studies)
        assert run_json_command(old.config, "backup", tmp_path / "backup")["instances"] == len(
            before["objects"]
        )
        assert is_private(old.data)
    assert is_private(tmp_path / "backup")
    shutil.rmtree(tmp_path / "old")
    new = InProcessService(tmp_path / "new", methods=methods)
    shutil.copytree(tmp_path / "backup", new.data)
    with new:
        assert take_snapshot(new.node, studies) == before
        with new.node.store.read() as txn:
            assert GENERATIONS.require(txn, "current").models
        assert run_json_command(new.config, "reindex")["studies"] == 0
        assert run_json_command(new.config, "audit", "--action", "label", "--uid", studies[3].uid)


def test_backup_is_consistent_while_instances_arrive_and_are_corrected(archive, tmp_path):
    with InProcessService(tmp_path) as served, ThreadPoolExecutor() as pool:
        future = pool.submit(served.add_scans, *(create_marked_scan(f"late {n}") for n in range(4)))
        for n in range(3):
            create_backup(served.node.store, tmp_path / f"backup {n}")
            assert list_faults(tmp_path / f"backup {n}") == []
        future.result()

        corrections = deepcopy(archive.scans[0][1])
        for image in corrections:
            image.PatientID = "merged"

        def correct_during_copy(stage, done, total):
            if not done:
                served.local.send(*corrections)

        assert not create_backup(
            served.node.store, tmp_path / "corrected", correct_during_copy
        ).problems
        assert list_faults(tmp_path / "corrected") == []
        served.wait_until(is_idle)


def test_second_backup_copies_new_files_and_deletes_erased_ones(archive, tmp_path):
    backup, (study, images, _) = tmp_path / "backup", create_marked_scan("new")
    run_json_command(archive.config, "backup", backup)
    with InProcessService(tmp_path) as served:
        served.local.send(*images, settle=False)
    run_json_command(archive.config, "forget", "--study", archive.studies[0].uid)
    assert run_json_command(archive.config, "backup", backup)["copied"] == len(images)
    contents = b"".join(path.read_bytes() for path in backup.rglob("*") if path.is_file())
    assert study.patient_id.encode() in contents
    assert archive.studies[0].patient_id.encode() not in contents
    assert list_faults(backup) == []


def test_backup_refuses_a_target_that_is_not_its_own_backup(archive, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis").touch()
    with (
        open_store(load_settings(archive.config).data) as store,
        open_store(tmp_path / "other") as other,
    ):
        create_backup(other, tmp_path / "theirs")
        create_backup(store, tmp_path / "restored")
        (tmp_path / "restored" / "serve.lock").touch()
        messages = {"papers": "neither", "theirs": "neither", "restored": "no longer"}
        for name, message in (messages | {"dicomnode-data/in": "outside"}).items():
            with pytest.raises(InputError, match=message):
                create_backup(store, tmp_path / name)
    assert (tmp_path / "papers" / "thesis").exists()


def test_corrupt_file_is_reported_and_copied_only_when_valid(archive, tmp_path):
    backup, file = tmp_path / "backup", next(archive.data.glob("objects/*/*/*.dcm"))
    valid_content = file.read_bytes()
    file.write_bytes(valid_content[:-1] + b"!")
    [problem] = run_json_command(archive.config, "backup", backup, exit_code=1)["problems"]
    assert "damaged" in problem
    file.write_bytes(valid_content)
    assert run_json_command(archive.config, "backup", backup)["copied"] == 1
    assert list_faults(backup) == []


def test_a_file_that_is_no_longer_dicom_is_reported_and_not_copied(archive, tmp_path):
    (corrupt_path := next(archive.data.glob("objects/*/*/*.dcm"))).write_bytes(b"no DICOM")
    assert (
        len(
            run_json_command(archive.config, "backup", tmp_path / "backup", exit_code=1)["problems"]
        )
        == 1
    )
    assert not (tmp_path / "backup" / corrupt_path.relative_to(archive.data)).exists()


def test_truncated_copy_is_replaced(archive, tmp_path):
    run_json_command(archive.config, "backup", backup := tmp_path / "backup")
    os.truncate(next(backup.glob("objects/*/*/*.dcm")), 100)
    assert run_json_command(archive.config, "backup", backup)["copied"] == 1
    assert list_faults(backup) == []
    assert run_json_command(archive.config, "backup", backup)["copied"] == 0


@pytest.mark.parametrize("with_catalogue", [False, True])
def test_a_backup_keeps_what_the_node_has_lost(archive, tmp_path, with_catalogue):
    run_json_command(archive.config, "backup", backup := tmp_path / "backup")
    with open_store(archive.data) as store, store.read() as txn:
        name = f"objects/{INSTANCES.require(txn, archive.scans[0][1][0].SOPInstanceUID).file}"
    (archive.data / name).unlink()
    if with_catalogue:
        shutil.rmtree(archive.data / "catalogue")
    run_json_command(archive.config, "check", "--repair")
    [problem] = run_json_command(archive.config, "backup", backup, exit_code=1)["problems"]
    assert problem.startswith(f"{name}: the node has lost it")
    shutil.copy(backup / name, archive.data / name)
    run_json_command(archive.config, "check", "--repair")
    assert run_json_command(archive.config, "backup", backup)["instances"] == len(
        archive.before["objects"]
    )

"""`forget` commits in small steps, and tolerates a kill or a concurrent write after each."""

import shutil
from contextlib import contextmanager
from itertools import count

import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.maintenance import forget
from dicomnode.maintenance.check import check_data_directory, list_table_faults
from dicomnode.maintenance.forget import forget_selection, select_for_erasure
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.storage import erasure, recovery_copy, wiping
from dicomnode.storage.catalogue import INSTANCES, STUDIES
from dicomnode.storage.commitments import COMMITTED
from dicomnode.storage.store import Store
from retrieval.index import batches
from tests.local_node import create_settings
from tests.maintenance.released_node import EXPECTED, ReleasedNode
from tests.maintenance.test_forget import find_files_containing


class SimulatedKill(BaseException):
    pass


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(erasure, "_INSTANCES_PER_STEP", 3)
    monkeypatch.setattr("dicomnode.storage.store._BATCH_PAUSE_SECONDS", 0)


def forget_patient(node, study):
    return forget_selection(node, select_for_erasure(node.store, [study.patient_id], []), "test")


def list_traces(archive):
    study, images, marks = archive.scans[0]
    uids = [study.uid, *(instance.SOPInstanceUID for instance in (*images, marks))]
    return [text.encode() for text in (study.patient_id, marks.SeriesInstanceUID, *uids)]


@contextmanager
def intercept_commits(before_commit=lambda txn: None, after_commit=lambda: None):
    """Make each item of the erasure a transaction of its own, and observe those."""
    write_batch = Store.write_batch

    @contextmanager
    def write_observed_batch(store):
        with write_batch(store) as txn:
            yield txn
            before_commit(txn)
        after_commit()

    with pytest.MonkeyPatch.context() as patch:

        def wipe_unobserved(*arguments):
            patch.undo()
            wiping.wipe_deleted_data(*arguments)

        patch.setattr(batches, "BATCH_SECONDS", 0)
        patch.setattr(Store, "write_batch", write_observed_batch)
        patch.setattr(forget, "wipe_deleted_data", wipe_unobserved)
        yield


def test_forget_resumes_after_a_kill_before_any_commit(archive, tmp_path):
    for kill_index in count():
        shutil.copytree(archive.data, directory := tmp_path / "killed")
        commit_indexes = count()

        def kill(_, indexes=commit_indexes, kill_index=kill_index):
            if next(indexes) == kill_index:
                raise SimulatedKill

        with Node(create_settings(directory)) as node:
            try:
                with intercept_commits(before_commit=kill):
                    forget_patient(node, archive.studies[0])
                break
            except SimulatedKill:
                assert list_table_faults(node) == []
                assert "not finished" in get_status(node.store).problems[0]
            result = forget_patient(node, archive.studies[0])
            assert (result.instances, len(result.sent)) == (7, 1)
            assert check_data_directory(node).messages == get_status(node.store).problems == []
        assert find_files_containing(directory, list_traces(archive)) == {"audit"}
        shutil.rmtree(directory)
    assert kill_index > 12


def test_instances_received_between_steps_are_erased(archive):
    study, images, _ = archive.scans[0]
    pending_images = images[:3]
    with Node(load_settings(archive.config)) as node:

        def receive_again():
            with node.store.read() as txn:
                is_removed = not STUDIES.has(txn, study.uid)
            if is_removed and pending_images:
                node.receive(encode_file(pending_images.pop()), source="PACS", live=False)

        with intercept_commits(after_commit=receive_again):
            forget_patient(node, study)
        assert not pending_images
        assert check_data_directory(node).messages == []
    assert find_files_containing(archive.data, list_traces(archive)) == {"audit"}


def test_no_transaction_covers_a_whole_study_or_table(archive, monkeypatch):
    with Node(load_settings(archive.config)) as node:
        with node.store.write() as txn:
            for instance in list(INSTANCES.values(txn)):
                COMMITTED.put(txn, instance.uid, "PACS")
            counts = [(INSTANCES.count(txn), COMMITTED.count(txn))]
        monkeypatch.setattr(type(COMMITTED), "iterate_records", None)  # scans in one transaction
        monkeypatch.setattr(recovery_copy, "save_recovery_copy", lambda _: None)
        with intercept_commits(lambda t: counts.append((INSTANCES.count(t), COMMITTED.count(t)))):
            forget_patient(node, archive.studies[0])
    assert sorted({instances for instances, _ in counts}) == [21, 22, 25, 28]
    assert sorted({committed for _, committed in counts}) == list(range(21, 29))


def test_every_table_of_a_format_1_node_is_emptied_and_stays_consistent(tmp_path):
    """It has PET-CTs, evicted series, queued answers, commitments and interrupted backfills."""
    released, studies = ReleasedNode(tmp_path), EXPECTED["studies"]
    with Node(load_settings(released.config)) as node:
        petct_uid = next(uid for uid, study in studies.items() if study["has_petct"])
        faults = []
        with intercept_commits(after_commit=lambda: faults.extend(list_table_faults(node))):
            forget_selection(node, select_for_erasure(node.store, [], [petct_uid]), "test")
        assert faults == []
        forget_selection(node, select_for_erasure(node.store, [], list(studies)), "test")
        assert check_data_directory(node).messages == []
    traces = [text for uid, study in studies.items() for text in (uid, *study["digests"])]
    assert find_files_containing(released.data, [text.encode() for text in traces]) == {"audit"}

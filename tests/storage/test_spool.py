"""Spooled images end as they would in a commit of their own, whoever commits them and whenever."""

import errno
import os
import shutil
from contextlib import ExitStack
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import Mock, patch

import httpx
import pytest
from pydicom.uid import CTImageStorage

from dicomnode.dicom.building import encode_file
from dicomnode.maintenance.backup import create_backup
from dicomnode.maintenance.check import check_data_directory
from dicomnode.maintenance.forget import forget_selection, select_for_erasure
from dicomnode.maintenance.periodic import PeriodicMaintenance
from dicomnode.maintenance.repair import recover_catalogue, repair_data_directory
from dicomnode.maintenance.status import get_status
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.node import Node
from dicomnode.routing.triggers import create_pipeline
from dicomnode.settings import load_settings
from dicomnode.storage import spool
from dicomnode.storage.cases import TOTALS
from dicomnode.storage.catalogue import INSTANCES, SERIES, STUDIES
from dicomnode.storage.commitments import commit_instances
from dicomnode.storage.conflicts import QUARANTINE, list_conflicts
from dicomnode.storage.job_queue import JOBS, find_job
from dicomnode.storage.migrations import open_store
from dicomnode.storage.triggers import LIVE_SERIES
from dicomnode.web.authentication import TOKEN_FILE
from dicomnode.web.server import WebServer
from retrieval.errors import InputError
from tests.maintenance.helpers import run_json_command
from tests.network.helpers import InProcessNode, create_identifier, create_images
from tests.routing.helpers import run_command
from tests.running_node import RunningNode


@pytest.fixture
def start_node(tmp_path, monkeypatch):
    """These nodes commit their spool only when something requires it."""
    monkeypatch.setattr(spool, "_MAX_DELAY_SECONDS", 600)
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(InProcessNode(tmp_path / name, quiet_seconds=3600))


@pytest.fixture
def served(start_node):
    return start_node("node")


@pytest.fixture
def images():
    return create_images("spool", count=4)


def receive_all(served, images, may_spool=True, source="PACS"):
    outcomes = []
    for image in images:
        content = image if isinstance(image, bytes) else encode_file(image)
        try:
            receipt = served.node.receive(content, source=source, live=True, may_spool=may_spool)
            outcomes.append(receipt.outcome)
        except InputError as error:
            outcomes.append(str(error))
    return outcomes


def copy_with(image, **attributes):
    copy = deepcopy(image)
    copy.update(attributes)
    return copy


def read_state(store):
    with store.read() as txn:
        state = [list(table.values(txn)) for table in (INSTANCES, SERIES, STUDIES, QUARANTINE)]
        state += [TOTALS.get(txn, "bytes"), LIVE_SERIES.count(txn)]
        state += [[(job.key, job.live, job.delay_seconds) for job in JOBS.values(txn)]]
    files = store.files.objects_directory.rglob("*.dcm")
    return [*state, {path.name: path.read_bytes() for path in files}]


def count_instances(store):
    with store.read() as txn:
        return INSTANCES.count(txn)


def test_outcomes_and_rows_equal_those_of_separate_commits(start_node):
    images, others = create_images("spool", count=12), create_images("other", count=3)
    sequence = [
        *(images[0], others[0], images[1], others[1], images[2], others[2]),
        images[2],  # a duplicate of a spooled image
        images[3],
        copy_with(images[3], ImageComments="a correction of a spooled image"),
        copy_with(images[4], PatientID="ANOTHER"),
        copy_with(images[5], StudyInstanceUID=others[0].StudyInstanceUID),
        encode_file(images[6])[:-2],
        copy_with(images[7], InstanceNumber=None),
        copy_with(images[8], SeriesDescription="another header"),
        *images[9:11],
        copy_with(images[11], ConfidentialityCode="V"),
    ]
    spooled, plain = start_node("spooled"), start_node("plain")
    outcomes = receive_all(spooled, sequence)
    assert outcomes == receive_all(plain, sequence, may_spool=False)
    assert {"stored", "repeat", "aside"} < set(outcomes)
    assert read_state(spooled.node.store) == read_state(plain.node.store)
    assert len(spooled.node.store.exclusions.load().entries) == 1
    records = [
        [record | {"time": ""} for record in served.node.store.audit.iterate_records()]
        for served in (spooled, plain)
    ]
    assert records[0] == records[1]


def test_a_further_image_costs_one_fsync_and_no_commit(served, images):
    receive_all(served, images[:1])
    commit_id = served.node.store.env.info()["last_txnid"]
    with patch("os.fsync", wraps=os.fsync) as fsync:
        assert receive_all(served, images[1:]) == ["stored"] * 3
    assert (fsync.call_count, served.node.store.env.info()["last_txnid"]) == (3, commit_id)


def test_the_commit_follows_without_a_request(tmp_path, images):
    with InProcessNode(tmp_path) as served:
        receive_all(served, images)
        store = served.node.store
        assert store.wait_until(lambda: count_instances(store) == len(images), 60)


@pytest.mark.parametrize(("limit", "value"), [("MAX_PENDING_COUNT", 1), ("MAX_PENDING_BYTES", 9)])
def test_the_spool_is_bounded(served, images, monkeypatch, limit, value):
    monkeypatch.setattr(spool, limit, value)
    assert receive_all(served, images) == ["stored"] * len(images)
    assert len(served.node.store.spool.list_file_names()) == 1


def test_a_query_and_a_release_see_every_acknowledged_image(served, images):
    with served.associate(CTImageStorage, STUDY_FIND) as association:
        assert [association.send_c_store(image).Status for image in images[:3]] == [0] * 3
        assert count_instances(served.node.store) == 1
        query = create_identifier(NumberOfStudyRelatedInstances="")
        (_, match), _ = association.send_c_find(query, STUDY_FIND)
        assert match.NumberOfStudyRelatedInstances == 3
        assert association.send_c_store(images[3]).Status == 0
    assert count_instances(served.node.store) == 4


def test_an_http_request_sees_every_acknowledged_image(served, images):
    receive_all(served, images)
    with WebServer(served.node):
        token = (served.node.store.directory / TOKEN_FILE).read_text().strip()
        url = f"http://127.0.0.1:{served.web_port}/dicom-web/instances"
        response = httpx.get(
            url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=120
        )
    assert len(response.json()) == len(images)


def test_a_command_sees_what_a_killed_node_has_acknowledged(tmp_path, images):
    running = RunningNode(tmp_path, quiet_seconds=3600)
    running.program = (
        "-c",
        "import runpy; from dicomnode import service; from dicomnode.storage import spool;"
        "spool._MAX_DELAY_SECONDS, service._warm_up = 600, lambda *_: None;"
        "service.PeriodicMaintenance._commit_spool = lambda _: 600;"
        "runpy.run_module('dicomnode', run_name='__main__')",
    )
    with running, ExitStack() as stack:
        association = stack.enter_context(InProcessNode.associate(running, CTImageStorage))
        assert [association.send_c_store(image).Status for image in images] == [0] * len(images)
        running.process.kill()
        running.process.wait()
        association.abort()
        assert len(list(tmp_path.glob("*/spool/*"))) == len(images) - 1
        assert running.get_status()["instances"] == len(images)
    with running.open_store() as store, store.read() as txn:
        assert {instance.source for instance in INSTANCES.values(txn)} == {"VIEWER"}


@pytest.mark.parametrize("source", ["web:a, b/ü%2F@::1", "x" * 300])
def test_another_store_replays_the_files_with_their_arrival(start_node, images, source):
    spooled, plain = start_node("spooled"), start_node("plain")
    receive_all(spooled, images, source=source)
    receive_all(plain, images, may_spool=False, source=source)
    with spooled.open_store() as store:
        assert read_state(store) == read_state(plain.node.store)
    spooled.node.store.spool.commit()
    assert read_state(spooled.node.store) == read_state(plain.node.store)


def test_a_replay_after_the_commit_changes_nothing(served, images):
    store = served.node.store
    receive_all(served, images)
    with patch("os.unlink", side_effect=OSError(errno.EIO, "")):
        assert not store.spool.try_commit()
    state = read_state(store)
    assert count_instances(store) == len(images) == len(store.spool.list_file_names()) + 1
    with served.open_store():
        assert (read_state(store), store.spool.list_file_names()) == (state, [])


def test_torn_files_are_deleted_and_files_being_written_are_kept(served, images):
    store = served.node.store
    receive_all(served, images)
    first, second, _ = (store.spool.directory / name for name in store.spool.list_file_names())
    first.write_bytes(first.read_bytes()[:-100] + bytes(100))
    os.truncate(second, 300)
    name = spool.Arrival("PACS", True, 0).make_file_name(checksum=0)
    with store.spool.write_file(name, b"the first part"), served.open_store():
        assert store.spool.list_file_names() == [name]
    assert set(served.get_instances()) == {images[0].SOPInstanceUID, images[3].SOPInstanceUID}


def test_a_ban_applies_to_spooled_images_and_to_later_ones(served, images):
    store = served.node.store
    receive_all(served, images[:3])
    ban = store.exclusions.load().create_entry(images[0].StudyInstanceUID, "never-stored", "manual")
    store.exclusions.add_entries([ban])
    assert receive_all(served, images[3:]) == ["excluded"]
    assert (count_instances(store), store.spool.list_file_names()) == (1, [])
    assert served.read_audit_log().count('"excluded"') == 3


def test_forget_erases_spooled_images_and_a_late_commit_restores_none(served, images):
    receive_all(served, images)
    with served.open_store() as store:  # as another process, of which the node knows nothing
        node = SimpleNamespace(store=store, indexes=served.node.indexes)
        forget_selection(node, select_for_erasure(store, [images[0].PatientID], []), "test")
    served.node.store.spool.commit()
    files = [path for path in store.directory.rglob("*") if path.is_file()]
    files = [path for path in files if path.suffix != ".lock" and path.name != "lock.mdb"]
    assert [path for path in files if images[0].PatientID.encode() in path.read_bytes()] == []
    assert count_instances(served.node.store) == 0


def test_backup_and_check_cover_spooled_images(served, images, tmp_path):
    receive_all(served, images[:3])
    assert create_backup(served.node.store, tmp_path / "backup").instances == 3
    with open_store(tmp_path / "backup") as backup:
        assert read_state(backup) == read_state(served.node.store)
    receive_all(served, images[3:])
    result = check_data_directory(served.node)
    assert (result.file_count, result.messages) == (4, [])


def test_a_full_disk_refuses_an_image_of_a_stored_series(served, images, monkeypatch):
    receive_all(served, images[:1])
    with patch("os.fsync", side_effect=OSError(errno.ENOSPC, "")), pytest.raises(OSError):
        receive_all(served, images[1:2])
    assert served.node.store.disk_guard.list_problems()
    assert list(served.node.store.audit.iterate_records())[-1]["outcome"] == "failed"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e12, free=1e8))
    with pytest.raises(OSError, match="No space"):
        receive_all(served, images[1:2])
    assert served.node.store.spool.list_file_names() == []


def test_a_failed_commit_loses_nothing_and_refuses_further_images(served, images):
    store = served.node.store
    receive_all(served, images[:3])
    with patch.object(store, "write", side_effect=OSError(errno.ENOSPC, "No space")):
        assert not store.spool.try_commit()
        (problem,) = served.node.health.create_report().causes
        assert "spool/" in problem
        assert problem in get_status(store).problems
        with pytest.raises(OSError, match="No space"):
            receive_all(served, images[3:])
    assert receive_all(served, images[3:]) == ["stored"]
    assert (count_instances(store), check_data_directory(served.node).messages) == (4, [])


def test_an_unreadable_file_is_kept_and_reported_and_blocks_no_other(served, images, tmp_path):
    store = served.node.store
    receive_all(served, images[:2])
    (name,) = store.spool.list_file_names()
    content = (store.spool.directory / name).read_bytes()
    (path := store.spool.directory / f"0{name}").mkdir()  # which even root cannot read
    store.spool.commit()
    assert receive_all(served, images[2:]) == ["stored"] * 2
    assert create_backup(store, tmp_path / "backup").instances == 4
    (problem,) = store.spool.list_problems()
    assert path.name in problem and problem in get_status(store).problems
    health = served.node.health.create_report()
    assert (health.can_store, health.causes) == (True, ["a file in spool/ cannot be read"])
    result = run_json_command(served.config, "check", "--repair", exit_code=1)
    assert (result["problems"], result["repaired"]) == ([problem], [])
    with pytest.raises(InputError, match=f"not erased: spool/{path.name}"):
        run_command(served.config, "forget", "--patient", images[0].PatientID)
    assert count_instances(store) == 0
    path.rmdir()
    path.write_bytes(content)
    store.spool.commit()
    assert (count_instances(store), store.spool.list_problems(), path.exists()) == (0, [], False)


def test_a_file_that_becomes_readable_does_not_undo_a_later_correction(served, images):
    store = served.node.store
    receive_all(served, images[:2])
    (path,) = store.spool.directory.iterdir()
    content = path.read_bytes()
    path.unlink()
    assert receive_all(served, [copy_with(images[1], ImageComments="corrected")], False)
    corrected = served.get_instances()[images[1].SOPInstanceUID]
    path.write_bytes(content)
    os.utime(path, (0, 0))
    store.spool.commit()
    with store.read() as txn:
        assert INSTANCES.get(txn, corrected.uid) == corrected
        assert [conflict.instances for conflict in list_conflicts(txn)] == [[corrected.uid]]
    assert check_data_directory(served.node).messages == []


def test_a_failed_flush_of_a_replay_is_no_read_error(served, images):
    receive_all(served, images[:2])
    with patch("os.fsync", side_effect=OSError(errno.ENOSPC, "")), served.open_store() as store:
        assert store.spool.has_failed


def test_a_file_system_without_hard_links_gets_copies(start_node, images):
    spooled, plain = start_node("spooled"), start_node("plain")
    receive_all(plain, images, may_spool=False)
    with patch("os.link", side_effect=OSError(errno.EPERM, "")):
        receive_all(spooled, images)
        spooled.node.store.spool.commit()
    assert read_state(spooled.node.store) == read_state(plain.node.store)


def test_a_commit_keeps_an_earlier_link_and_replaces_any_other_file(served, images):
    store = served.node.store
    receive_all(served, images)
    with patch.object(store, "_before_commit", side_effect=OSError(errno.ENOSPC, "")):
        assert not store.spool.try_commit()
    linked = [p for p in store.files.objects_directory.rglob("*.dcm") if p.stat().st_nlink == 2]
    linked[0].unlink()
    linked[0].write_bytes(b"corrupt")
    with patch.object(store.files, "write", wraps=store.files.write) as write:
        store.spool.commit()
    assert (len(linked), write.call_count) == (3, 1)
    assert (count_instances(store), check_data_directory(served.node).messages) == (4, [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("field", ["source", "attribute"])
def test_a_row_that_cannot_be_encoded_is_refused_and_blocks_no_commit(served, images, field):
    receive_all(served, images[:1])
    source, content = "web:\udc80", encode_file(images[1])
    if field == "attribute":
        images[1].SpecificCharacterSet = "ISO_IR 100"
        images[1].add_new("NumberOfFrames", "LO", "é+3IA-")  # a lone surrogate in UTF-7
        content = encode_file(images[1]).replace(b"ISO_IR 100", b"utf_7     ")
        source, content = "PACS", content.replace("é".encode("latin-1") + b"+3IA", b"\t+3IA")
    with pytest.raises(UnicodeEncodeError):
        receive_all(served, [content], source=source)
    assert receive_all(served, images[2:]) == ["stored"] * 2
    assert served.node.store.spool.try_commit()


def test_a_serving_node_commits_the_files_of_another_process(start_node, images):
    served = start_node("node")
    receive_all(served, images[:1])
    tasks = PeriodicMaintenance(served.node).list_periodic_tasks()
    (task,) = (task for task in tasks if task.name == "spool")
    assert not task.is_needed(None)
    with Node(load_settings(served.config)) as importer:
        receive_all(SimpleNamespace(node=importer), images[1:])
        assert task.is_needed(None)
        task.run()
        assert count_instances(served.node.store) == len(images)


def test_a_study_result_is_discarded_if_an_image_is_spooled(served, images):
    receive_all(served, images)
    store, commit = served.node.store, Mock(return_value=[])
    with store.read() as txn:
        job = find_job(txn, "study", images[0].StudyInstanceUID)
    create_pipeline(served.node)._commit_job(job, commit)
    with store.read() as txn:
        assert (commit.call_count, JOBS.has(txn, job.key)) == (0, True)


def test_a_commitment_report_covers_spooled_images(served, images):
    receive_all(served, images)
    references = [(image.SOPClassUID, image.SOPInstanceUID) for image in images]
    assert commit_instances(served.node.store, "PACS", references) == {}


def test_a_repair_of_a_lost_catalogue_keeps_spooled_images(served, images, tmp_path, monkeypatch):
    monkeypatch.setattr("dicomnode.maintenance.check._IN_FLIGHT_SECONDS", 0)
    receive_all(served, images)
    shutil.copytree(served.config.parent, copy_directory := tmp_path / "copy")
    (config := copy_directory / "repair.toml").write_text("")
    settings = load_settings(config)
    shutil.rmtree(settings.data / "catalogue")
    recover_catalogue(settings.data)
    with Node(settings) as node:
        repair_data_directory(node, check_data_directory(node), "test", rebuild=False)
        assert (count_instances(node.store), check_data_directory(node).messages) == (4, [])

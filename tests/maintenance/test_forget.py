"""After `forget`, nothing in the data directory identifies the patient but audit log UIDs."""

import os
import pty
import random
import re
from copy import deepcopy
from io import BytesIO

import pytest
from pydicom import dcmread

from dicomnode.dicom.building import encode_file
from dicomnode.maintenance.check import check_data_directory
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.search.answer_objects import render_instance
from dicomnode.settings import load_settings
from dicomnode.storage import outbox, wiping
from dicomnode.storage.answers import delete_answer, find_virtual_instances
from dicomnode.storage.catalogue import INSTANCES, STUDIES
from dicomnode.storage.outbox import OUTBOX
from dicomnode.storage.search_indexes import list_active_methods
from dicomnode.storage.store import META
from dicomnode.storage.tasks import get_lane
from retrieval.errors import InputError
from tests.local_node import LocalNode, create_settings
from tests.maintenance.helpers import (
    InProcessService,
    create_marked_scan,
    is_idle,
    make_diagnosis,
    run_json_command,
)
from tests.running_node import run_cli


def find_files_containing(directory, traces):
    contents = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return {
        path.relative_to(directory).parts[0]
        for path, content in contents.items()
        if any(trace in content for trace in traces)
    }


def find_marker_words(directory):
    return set(re.findall(rb"x[0-9a-f]{16}x", (directory / "catalogue" / "data.mdb").read_bytes()))


def get_descriptors(node, entry):
    with node.store.read() as txn:
        indexes = node.indexes.open_for(*list_active_methods(node.store, txn)).values()
        return [index.get(entry.id, txn) for index in indexes]


def test_a_patient_is_forgotten_everywhere_while_the_node_runs(archive, tmp_path):
    scans = [create_marked_scan(name, patient="Leaving") for name in ("first", "second")]
    studies, query_study = [study for study, *_ in scans], archive.studies[0]
    misfiled = deepcopy(archive.scans[1][1][0])
    misfiled.PatientID, misfiled.PatientName = studies[0].patient_id, studies[0].patient_name
    duplicate = deepcopy(scans[0][1][0])
    duplicate.PixelData = bytes(len(duplicate.PixelData))
    with InProcessService(tmp_path) as served:
        node, store = served.node, served.node.store
        served.add_scans(*scans)
        assert served.local.send(misfiled, duplicate, source="OTHER") == ["aside"] * 2
        served.add_labels_and_feedback(
            [query_study, archive.studies[1], *studies, archive.studies[2]]
        )
        own_answer, other_answer = (
            served.local.search_similar(studies[0].uid),
            served.local.search_similar(query_study.uid),
        )
        hit = next(hit for hit in other_answer.hits if hit.case.study_uid == studies[0].uid)
        with store.write() as txn:
            for answer in (own_answer, other_answer):
                outbox.close_delivery(
                    txn, outbox.enqueue_answer(txn, answer, "PACS", "test"), sent=True
                )
            waiting = outbox.enqueue_answer(txn, other_answer, "DOWN", "test")
            [card] = find_virtual_instances(txn, hit.card_uid)
        served.wait_until(lambda txn: get_lane(txn, "deliver", waiting.peer).outage)
        served.local.send(dcmread(BytesIO(render_instance(node, card))))  # a PACS forwards it back
        vector = get_descriptors(node, served.local.list_lesions(studies[0])[0])[0]
        personal = [studies[0].patient_id, studies[0].patient_name, studies[0].patient_name.lower()]
        personal += [studies[0].accession, hit.case_code, make_diagnosis(studies[0])]
        traces = [text.encode() for text in personal] + [vector.astype("f4").tobytes()]
        traces.append(scans[0][1][3].PixelData)
        uids = [study.frame_of_reference_uid for study in studies] + [s.uid for s in studies]
        for _, images, marks in scans:
            uids += [
                uid for d in (*images, marks) for uid in (d.SOPInstanceUID, d.SeriesInstanceUID)
            ]
        uids = [uid.encode() for uid in uids]
        assert find_files_containing(archive.data, traces) >= {"catalogue", "objects"}

        output = served.run_command("forget", "--patient", studies[0].patient_id).stdout

        assert find_files_containing(archive.data, traces) == set()
        assert find_files_containing(archive.data, uids) == {"audit"}
        assert all(
            text in output for text in ("2 studies", own_answer.kos_uid, other_answer.kos_uid)
        )
        served.wait_until(is_idle)
        with store.read() as txn:
            assert not find_virtual_instances(txn, hit.card_uid)
            assert not INSTANCES.has(txn, hit.card_uid)
            assert not OUTBOX.has(txn, waiting.id)  # a replacement without the hit may be
        assert sorted(served.local.find_hit_studies(query_study.uid)) == sorted(
            s.uid for s in archive.studies[1:]
        )
        replacement_problem = "answers waiting for DOWN: 1."
        problems = [p for p in served.list_problems() if not p.startswith(replacement_problem)]
        assert problems == check_data_directory(node).messages == []
        [line] = run_json_command(
            served.config, "audit", "--action", "forget", "--uid", studies[0].uid
        )
        assert len(line["sent"]) == 2
        served.run_command("exclude", "remove", "--patient", studies[0].patient_id)
        served.add_scans(scans[0])  # it may be sent again, and comes without its label
        assert make_diagnosis(studies[0]) not in str(served.local.search_similar(query_study.uid))


def test_cards_are_forgotten_though_their_answer_has_expired(archive):
    with Node(load_settings(archive.config)) as node:
        answer = LocalNode(node).search_similar(archive.studies[1].uid, count=2)
        for instance in outbox.list_instances_to_send(answer):
            node.receive(render_instance(node, instance), source="PACS", live=False)
        with node.store.write() as txn:
            delete_answer(txn, answer.kos_uid)
    erased_hit, kept_hit = answer.hits
    run_json_command(archive.config, "forget", "--study", erased_hit.case_code)
    assert not find_files_containing(archive.data, [erased_hit.case_code.encode()])
    with Node(load_settings(archive.config)) as node, node.store.read() as txn:
        assert INSTANCES.has(txn, kept_hit.card_uid)
        assert check_data_directory(node).messages == []


def test_index_axes_are_refitted(tmp_path):
    """A tree of one vector has that vector as its mean."""
    first, second = create_marked_scan("first"), create_marked_scan("second")
    with InProcessService(tmp_path, methods='methods = ["ehist"]\n') as served:
        served.add_scans(first)
        [vector] = get_descriptors(served.node, served.local.list_lesions(first[0])[0])
        assert find_files_containing(served.data, [vector.astype("f8").tobytes()]) == {"catalogue"}
        served.add_scans(second)
        run_json_command(served.config, "forget", "--study", first[0].accession)
        assert not find_files_containing(
            served.data, [vector.astype(kind).tobytes() for kind in ("f4", "f8")]
        )


@pytest.mark.parametrize("seed", range(2))
def test_wiping_removes_deleted_records_and_keeps_the_others(tmp_path, seed):
    generator = random.Random(seed)
    words = [f"x{generator.randbytes(8).hex()}x" for _ in range(3000)]
    records = {key: key[::-1] * generator.choice([1] * 20 + [40, 200, 700]) for key in words}
    deleted_keys = generator.sample(words, 300)
    with Node(create_settings(tmp_path)) as node:
        for batch in (words[:1000], words[1000:]):
            with node.store.write() as txn:
                for key in batch:
                    META.put(txn, key, records[key])
        with node.store.write() as txn:
            for key in deleted_keys:
                META.delete(txn, key)
                del records[key]
        traces = {text.encode() for key in deleted_keys for text in (key, key[::-1])}
        assert traces & find_marker_words(tmp_path)
        wiping.wipe_deleted_data(node.store, node.indexes)
        with node.store.write() as txn:  # LMDB's buffers must not bring anything back
            for key in records:
                META.put(txn, key, records[key])
        assert not traces & find_marker_words(tmp_path)
        with node.store.read() as txn:
            assert {key: META.get(txn, key) for key in records} == records


def test_blocked_forget_is_a_problem_until_repeated(archive, monkeypatch):
    monkeypatch.setattr(wiping, "READER_TIMEOUT_SECONDS", 0)
    patient = archive.studies[0].patient_id
    with Node(load_settings(archive.config)) as node:
        with node.store.read(), pytest.raises(InputError, match="repeat"):
            run_json_command(archive.config, "forget", "--patient", patient)
        assert "not finished" in get_status(node.store).problems[0]
        run_json_command(archive.config, "forget", "--patient", patient)
        assert get_status(node.store).problems == []
    assert not find_files_containing(archive.data, [patient.encode()])


def test_patient_id_must_match_exactly_one_patient(archive):
    with Node(load_settings(archive.config)) as node:
        for issuer in "AB":
            image = create_marked_scan(issuer, patient_id="7", issuer=issuer)[1][0]
            node.receive(encode_file(image), source="PACS", live=False)
        for name, message in {"7": "--issuer", "*": "nothing is stored", " ": "nobody"}.items():
            with pytest.raises(InputError, match=message):
                run_json_command(archive.config, "forget", "--patient", name)
        assert (
            run_json_command(archive.config, "forget", "--patient", "7", "--issuer", "A")[
                "instances"
            ]
            == 1
        )
        assert get_status(node.store).studies == 5


def test_forget_asks_for_confirmation_on_a_terminal(archive):
    uid, (keyboard, terminal) = archive.studies[0].uid, pty.openpty()
    os.write(keyboard, b"n\n")
    result = run_cli("forget", "--study", uid, check=False, cwd=archive.data.parent, stdin=terminal)
    for descriptor in (keyboard, terminal):
        os.close(descriptor)
    assert result.returncode and "1 study with 7 objects" in result.stderr
    with Node(load_settings(archive.config)) as node, node.store.read() as txn:
        assert STUDIES.has(txn, uid)

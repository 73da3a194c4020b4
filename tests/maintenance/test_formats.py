"""A data directory that the release of format 1 (commit 779c1f6) wrote must open whole.

`formats/1.tar.xz` holds that directory, its settings, and the instances that its PACS held.
`formats/1.json` holds the expected values. Neither file may change.

A node of that commit, with its clock set to March 2025, received synthetic scans, was labelled,
trained and reindexed through HTTP and the command line, and evicted two series. Its peers then
refused, aborted or were offline, two backfills were killed, and its workers were suspended. It was
stopped by SIGTERM with work left in every queue. No row was written by hand. The generator runs
only against that commit: `git log -- tests/maintenance/make_format.py` finds it.

The assertions use the command line, HTTP and DICOM, so that they survive changes to the tables.
"""

import time
from collections import Counter
from operator import itemgetter

import lmdb
import pytest

import retrieval
from tests.maintenance.released_node import EXPECTED, ReleasedNode
from tests.routing.helpers import wait_until

STUDIES, PENDING = EXPECTED["studies"], EXPECTED["pending"]
BACKFILL_TABLE_SUFFIXES = {"todo", "to-answer", "paths", "series", "files"}

get_answer_record = itemgetter("id", "peer", "study", "kos", "replaces", "who")


@pytest.fixture(scope="module", autouse=True)
def _set_clock_to_time_of_upgrade():
    """Start one minute after the fixture's node stopped, so that none of its work has expired."""
    get_real_time = time.time
    offset = EXPECTED["stop_time"] + 60 - get_real_time()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(time, "time", lambda: get_real_time() + offset)
        yield


def recover_from_recovery_copy(node):
    (node.data / "catalogue" / "data.mdb").write_bytes(b"destroyed" * 4096)
    report = node.run_json_command("check", "--repair")
    assert report["repaired"]
    assert any("recovery copy" in note for note in report["notes"])


@pytest.fixture(scope="module", params=["upgraded", "recovered"])
def node(request, tmp_path_factory):
    """A serving node, on the fixture as it is or on what `check --repair` recovers of it."""
    node = ReleasedNode(tmp_path_factory.mktemp(request.param))
    if request.param == "recovered":
        recover_from_recovery_copy(node)
    with node.serve():
        node.wait_until_idle()
        yield node


only_upgraded = pytest.mark.parametrize("node", ["upgraded"], indirect=True)


def count_rows_by_table(path):
    with lmdb.open(str(path), subdir=False, readonly=True, lock=False, max_dbs=2) as environment:
        records = environment.open_db(b"records", create=False)
        with environment.begin(db=records) as txn:
            keys = txn.cursor().iternext(values=False)
            return Counter(key.partition(b"\0")[0].decode() for key in keys if b"\0" in key)


def test_fixture_has_rows_in_every_table(tmp_path):
    data_directory = ReleasedNode(tmp_path).data
    assert (data_directory / "format").read_text() == "1\n"
    row_counts = count_rows_by_table(data_directory / "catalogue" / "data.mdb")
    primary_tables, other_tables = EXPECTED["tables"]["primary"], EXPECTED["tables"]["other"]
    backfill_tables = {name for name in row_counts if name.startswith("backfill-")}
    assert row_counts.keys() - backfill_tables == {*primary_tables, *other_tables}
    assert len(primary_tables) + len(other_tables) == 63
    assert {name.split("-", 2)[2] for name in backfill_tables} == BACKFILL_TABLE_SUFFIXES
    primary_row_counts = {name: row_counts[name] for name in primary_tables}
    assert count_rows_by_table(data_directory / "spare.mdb") == primary_row_counts


def test_commands_read_fixture_before_it_is_served(tmp_path):
    node = ReleasedNode(tmp_path)
    assert len(node.run_json_command("audit")) == EXPECTED["audit_line_count"]
    status = node.run_json_command("status")
    assert {key: status[key] for key in EXPECTED["status"]} == EXPECTED["status"]
    rows = node.run_json_command("outbox")["answers"]
    assert {get_answer_record(row): row["state"] == "sent" for row in rows} == {
        get_answer_record(answer): not answer["unsent_instances"] for answer in EXPECTED["answers"]
    }
    assert node.run_json_command("check")["problems"] == []


def test_queued_answers_are_delivered_with_their_uids(node):
    stored = [(ae_title, dataset.SOPInstanceUID) for ae_title, dataset in node.pacs.stored]
    for answer in EXPECTED["answers"]:
        uids = {*answer["cards"], answer["kos"]}
        assert [(ae_title, uid) for ae_title, uid in stored if uid in uids] == [
            (answer["peer"], uid) for uid in answer["unsent_instances"]
        ]


def test_record_of_sent_answers_is_kept(node):
    rows = node.run_json_command("outbox")["answers"]
    states = {get_answer_record(row): row["state"] for row in rows}
    assert {states.get(get_answer_record(answer)) for answer in EXPECTED["answers"]} == {"sent"}
    # No rule answers a study again, except for the mark whose job had failed.
    answered_studies = {answer["study"] for answer in EXPECTED["answers"]}
    new_rows = [row for row in rows if row["id"] > len(EXPECTED["answers"])]
    assert answered_studies & {row["study"] for row in new_rows} <= {PENDING["failed_job"]}


@pytest.mark.parametrize("work", sorted(PENDING.keys() - {"backfill_jobs"}))
def test_pending_work_ends_in_an_answer(node, work):
    node.wait_for_answer(PENDING[work])


def test_pending_storage_commitment_is_reported(node):
    [report] = wait_until(lambda: node.pacs.commitment_reports)
    expected = EXPECTED["pending_commitment"]
    assert report.TransactionUID == expected["transaction"]
    uids = [item.ReferencedSOPInstanceUID for item in report.ReferencedSOPSequence]
    assert uids == expected["instances"]


def test_missing_series_are_fetched(node):
    for study_uid in (PENDING["missing_series"], PENDING["partly_fetched_series"]):
        node.wait_for_answer(study_uid)
        [stack] = node.get_json(f"/api/studies/{study_uid}")["stacks"]
        images = (image for image in node.pacs.datasets if image.StudyInstanceUID == study_uid)
        assert set(stack["images"]) == {image.SOPInstanceUID for image in images}


@only_upgraded
def test_prior_study_of_scheduled_patient_is_fetched(node):
    node.wait_for_lesions(EXPECTED["worklist_prior"], 1)


def test_instances_are_retrieved_unchanged_even_if_evicted(node):
    for study_uid, study in STUDIES.items():
        expected = {
            digest
            for uid, digest in study["digests"].items()
            if uid != EXPECTED["rejected_instance"]
        }
        actual = node.retrieve_digests(f"studies/{study_uid}")
        assert actual >= expected if study_uid in PENDING.values() else actual == expected


def test_quarantined_instance_stays_on_disk_and_is_a_problem(node):
    quarantined = EXPECTED["quarantined"]
    assert quarantined["digest"] in node.compute_file_digests()
    problems = " ".join(node.get_status()["problems"])
    assert quarantined["instance"] in problems or quarantined["study"] in problems


def test_case_codes_resolve_to_their_studies(node):
    for study_uid, study in STUDIES.items():
        if study["case_code"]:
            row = node.get_json(f"/api/codes/{study['case_code']}")
            assert (row["study"], row["case_code"]) == (study_uid, study["case_code"])
            assert row["attributes"]["PatientID"] == study["patient_id"]


def test_cases_keep_their_labels_and_pending_jobs_add_lesions(node):
    new_lesion_studies = [
        PENDING[work] for work in ("live_jobs", "backfill_jobs", "failed_job", "missing_series")
    ]
    new_lesion_studies += EXPECTED["backfill"]["fetched_studies"]
    for study_uid in new_lesion_studies:
        node.wait_for_lesions(study_uid, len(STUDIES[study_uid]["lesion_labels"]) + 1)
    for study_uid, study in STUDIES.items():
        if study_uid == EXPECTED["undecodable"]["study"]:  # a rebuild reads its report again
            continue
        detail = node.get_json(f"/api/studies/{study_uid}")
        labels = [lesion["label"]["text"] for lesion in detail["lesions"]]
        assert labels == study["lesion_labels"] + ["Nodule"] * (study_uid in new_lesion_studies)
        assert detail["diagnosis"] == study["diagnosis"]
        assert detail["has_petct"] == study["has_petct"]


@only_upgraded
def test_stored_lesions_gain_measurements(node):
    lesions = node.run_json_command("lesions")["lesions"]
    measured_studies = {lesion["study"] for lesion in lesions if lesion["volume_mm3"]}
    assert measured_studies >= {uid for uid, study in STUDIES.items() if study["lesion_labels"]}


def test_feedback_is_kept(node):
    for feedback in EXPECTED["feedback"]:
        hits = node.get_json("/api/similar", to=feedback["query"], count=100)["hits"]
        assert {hit["study"]: hit["alike"] for hit in hits}[feedback["hit"]] is feedback["alike"]


def test_objects_of_an_unsent_answer_can_be_retrieved(node):
    answer = EXPECTED["unsent_answer"]
    for series_uid, count in ((answer["kos_series"], 1), (answer["card_series"], 2)):
        assert len(node.retrieve_digests(f"studies/{answer['study']}/series/{series_uid}")) == count


def test_reindex_completes_and_every_method_finds_hits(node):
    assert node.get_status()["methods"] == EXPECTED["methods"]
    petct_uid, other_petct_uid = (uid for uid, study in STUDIES.items() if study["has_petct"])
    hits = node.get_json("/api/similar", to=petct_uid, method="hsm")["hits"]
    assert [hit["study"] for hit in hits] == [other_petct_uid]
    for method in ("comb", "size"):
        query_uid = EXPECTED["feedback"][0]["query"]
        hits = node.get_json("/api/similar", to=query_uid, method=method, count=100)["hits"]
        labelled_studies = {uid for uid, study in STUDIES.items() if study["lesion_labels"]}
        assert {hit["study"] for hit in hits} >= labelled_studies - {query_uid}


def test_indexes_use_the_site_models(node):
    result = node.run_json_command("reindex")
    assert result["studies"] == 0
    site_version = retrieval.method("comb", node.data / "models").version
    assert site_version != retrieval.method("comb").version
    assert any(site_version in index_name for index_name in result["indexes"])


@only_upgraded
def test_interrupted_backfill_resumes_where_it_stopped(node):
    backfill = EXPECTED["backfill"]
    result = node.run_json_command("backfill", *backfill["arguments"])
    # A backfill that started again would not count the instances of the first study.
    assert itemgetter("studies", "fetched", "failed")(result) == (3, backfill["instance_count"], 0)
    requested_studies = {identifier.get("StudyInstanceUID") for identifier in node.pacs.identifiers}
    assert requested_studies.isdisjoint(backfill["fetched_studies"])
    for study_uid in (*backfill["fetched_studies"], *backfill["remaining_studies"]):
        node.wait_for_answer(study_uid)


def test_check_finds_no_fault_after_serving(node):
    node.wait_until_idle()
    assert node.run_json_command("check")["problems"] == []


@pytest.mark.parametrize("is_recovered", [False, True])
def test_committed_instances_are_not_evicted(tmp_path, is_recovered):
    node, committed = ReleasedNode(tmp_path), EXPECTED["committed"]
    if is_recovered:
        recover_from_recovery_copy(node)
    with node.serve("budget_gb = 1e-6\n"):
        arguments = "audit", "--action", "evict", "--uid", committed["series"]
        wait_until(lambda: node.run_json_command(*arguments))
    digests = node.compute_file_digests()
    expected_digests = STUDIES[committed["study"]]["digests"]
    kept_uids = {uid for uid, digest in expected_digests.items() if digest in digests}
    assert kept_uids == set(committed["instances"])

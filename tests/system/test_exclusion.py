"""The exclusion list, on every input and output path."""

import shutil

import openpyxl
import pytest
from pydicom import Dataset
from pydicom.uid import CTImageStorage

from dicomnode.dicom.building import encode_file
from dicomnode.search.answer_objects import render_instance
from dicomnode.storage.answers import iterate_virtual_instances
from dicomnode.storage.commitments import CommitmentFailure, commit_instances
from dicomnode.synthetic.datasets import save_datasets
from retrieval import InputError
from tests.maintenance.helpers import create_marked_scan
from tests.network.helpers import InProcessNode


def count_studies(hospital):
    return hospital.run_json("status")["studies"]


def test_a_forgotten_patient_is_not_stored_again_by_any_route(hospital, tmp_path):
    study, *_ = hospital.add_study("first", patient="Leaving")
    hospital.run("forget", "--patient", study.patient_id)
    _, images, _ = create_marked_scan("second", patient="Leaving")

    with InProcessNode.associate(hospital, CTImageStorage, calling="PACS") as association:
        assert association.send_c_store(images[0]).Status == 0xB006
    body = b"--b\r\nContent-Type: application/dicom\r\n\r\n" + encode_file(images[1]) + b"\r\n--b--"
    headers = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=b'}
    response = hospital.request("POST", "/dicom-web/studies", content=body, headers=headers)
    assert response.status_code == 202 and "exclusion list" in response.text
    save_datasets(images, tmp_path / "files")
    assert hospital.run_json("import", tmp_path / "files")["excluded"] == len(images)
    hospital.run("backfill", tmp_path / "files")

    assert count_studies(hospital) == 2
    reference = images[0].SOPClassUID, images[0].SOPInstanceUID
    assert commit_instances(hospital.node.store, "PACS", [reference]) == {
        reference: CommitmentFailure.NO_SUCH_OBJECT
    }
    for path in filter(lambda path: path.is_file(), hospital.data.rglob("*")):
        if path.suffix != ".lock" and path.name != "lock.mdb":  # closing one would drop its lock
            assert study.patient_id.encode() not in path.read_bytes()


def test_forget_can_skip_the_list_and_an_entry_can_be_removed(hospital):
    study, *_ = hospital.add_study("returning")
    hospital.run("forget", "--study", study.uid, "--no-exclude")
    hospital.add_study("returning")
    assert count_studies(hospital) == 3
    hospital.run("forget", "--study", study.accession)
    hospital.add_study("returning")
    assert count_studies(hospital) == 2
    hospital.run("exclude", "remove", "--study", study.uid)
    hospital.add_study("returning")
    assert count_studies(hospital) == 3


def test_a_ban_follows_a_merge_and_not_a_move_to_another_person(hospital):
    born = {"PatientBirthDate": "19600101"}
    for name in ("merged", "moved"):
        study, *_ = hospital.add_study(name, patient="Leaving", attributes=born)
    hospital.run("forget", "--patient", study.patient_id)
    merged, other_person = (
        born | {"PatientID": "NEW"},
        {"PatientID": "OTHER", "PatientBirthDate": "19990909"},
    )
    hospital.add_study("merged", attributes=merged)
    hospital.add_study("moved", attributes=other_person)
    hospital.add_study("later", attributes=merged)
    assert count_studies(hospital) == 2
    hospital.add_study("their own", attributes=other_person)
    assert count_studies(hospital) == 3


def test_an_excluded_patient_is_no_hit_under_either_id_and_still_gets_answers(hospital):
    query = hospital.earlier[0]
    study, images, _ = hospital.add_study("excluded")
    answer = hospital.local.search_similar(query.uid)
    [entry] = hospital.run_json("exclude", "add", "--patient", study.patient_id)["exclusions"]
    assert (entry["level"], entry["studies"]) == ("never-hit", [study.uid])
    with pytest.raises(InputError, match="has since been excluded"):
        render_instance(hospital.node, next(iterate_virtual_instances(answer)))
    for image in images:
        image.PatientID = "NEW"
    hospital.receive(*images, live=False)
    later, *_ = hospital.add_study("later", attributes={"PatientID": "NEW"}, live=True)
    assert hospital.list_hits(query) == {hospital.earlier[1].uid}
    assert len(hospital.list_accepted(later)) == 4
    hospital.run("exclude", "remove", "--entry", entry["id"])
    assert {study.uid, later.uid} <= hospital.list_hits(query)


def test_a_queued_answer_loses_a_hit_that_is_excluded(hospital):
    hospital.refuse_answers()
    hospital.add_study("query", live=True)
    hospital.run("exclude", "add", "--study", hospital.earlier[0].accession)
    hospital.accept_answers()
    assert [dataset.Modality for dataset in hospital.accepted] == ["OT", "OT", "KO"]


def create_request(**attributes):
    item = Dataset()
    item.update(attributes)
    return {"RequestAttributesSequence": [item]}


def test_a_confidential_patient_is_no_hit_in_any_study(hospital):
    constraint = "ConfidentialityConstraintOnPatientDataDescription"
    restricted = [{"ConfidentialityCode": "V"}, {"ConfidentialityCode": "r"}, {constraint: "VIP"}]
    restricted.append(create_request(ConfidentialityCode="R"))
    for number, attributes in enumerate(restricted):
        hospital.add_study(f"unflagged {number}", patient=f"Restricted{number}")
        hospital.add_study(
            f"flagged {number}", patient=f"Restricted{number}", attributes=attributes
        )
    usual, *_ = hospital.add_study(
        "usual", attributes={"ConfidentialityCode": "U", constraint: "None"}
    )
    assert hospital.list_hits(hospital.earlier[0]) == {hospital.earlier[1].uid, usual.uid}


def test_sync_adds_at_once_and_lifts_only_its_own_entries_after_confirmation(hospital, tmp_path):
    query, forgotten = hospital.earlier
    padded, *_ = hospital.add_study("padded", attributes={"PatientID": "0012345"})
    lettered, *_ = hospital.add_study("lettered", attributes={"PatientID": "AB7"})
    hospital.run("forget", "--patient", forgotten.patient_id)
    workbook = openpyxl.Workbook()
    for row in (["Opt-outs"], [], ["Name", "MRN"], ["A", 12345], ["B", forgotten.patient_id]):
        workbook.active.append(row)
    workbook.create_sheet().append(["Patient ID"])
    workbook.worksheets[1].append(["ab7"])
    workbook.save(tmp_path / "list.xlsx")
    assert hospital.run_json("exclude", "sync", tmp_path / "list.xlsx")["added"] == 3
    assert hospital.list_hits(query) == set()

    (path := tmp_path / "list.csv").write_text("name;patient id\nC;AB7\n")
    result = hospital.run_json("exclude", "sync", path)
    assert (result["added"], result["lifted"], result["not_lifted"]) == (0, 0, 2)
    assert hospital.list_hits(query) == set()
    assert hospital.run_json("exclude", "sync", path, "--yes")["lifted"] == 2
    assert hospital.list_hits(query) == {padded.uid}
    origins = {
        e["origin"]: e["studies"] for e in hospital.run_json("exclude", "list")["exclusions"]
    }
    assert origins == {"forget": [], "sync": [lettered.uid]}

    path.write_text("mrn\n1.23457E+11\n")
    with pytest.raises(InputError, match=r"rounded.*row 2"):
        hospital.run("exclude", "sync", path, "--yes")


def test_restoring_an_older_backup_does_not_shorten_the_list(hospital, tmp_path):
    query, forgotten = hospital.earlier
    hospital.run("backup", tmp_path / "backup")
    hospital.run("forget", "--patient", forgotten.patient_id)
    hospital.stop()
    hospital.data.rename(hospital.data.with_name("dicomnode-data.old"))
    shutil.copytree(tmp_path / "backup", hospital.data)
    hospital.start()
    assert hospital.list_hits(query) == set()
    [entry] = hospital.run_json("exclude", "list")["exclusions"]
    assert (entry["level"], entry["studies"]) == ("never-stored", [forgotten.uid])
    hospital.run("exclude", "remove", "--entry", entry["id"])
    assert hospital.run_json("exclude", "list")["exclusions"] == []


@pytest.mark.parametrize("state", ["corrupt", "missing"])
def test_an_unreadable_list_fails_closed_until_it_is_restored(hospital, tmp_path, state):
    hospital.run("exclude", "add", "--patient", hospital.earlier[1].patient_id.lower())
    hospital.run("backup", tmp_path / "backup")
    path = hospital.data / "exclusions.json"
    path.write_text("{") if state == "corrupt" else path.unlink()
    for action in (
        lambda: hospital.list_hits(hospital.earlier[0]),
        lambda: hospital.run("backup", tmp_path / "backup"),
        lambda: hospital.run("check"),
    ):
        with pytest.raises(OSError, match=f"exclusions.json is {state}"):
            action()
    assert hospital.request("GET", "/health").status_code == 503
    assert state in hospital.list_problems()[0]
    hospital.run("exclude", "merge", tmp_path / "backup")
    assert hospital.list_hits(hospital.earlier[0]) == set()


def test_no_spelling_of_an_id_lifts_its_opt_out(hospital, tmp_path):
    hospital.add_study("listed", attributes={"PatientID": "1234567"})
    path = tmp_path / "list.csv"
    cells = ["1234567", "1234567.0", "1,234,567", "'1234567", "7654321, 1234567", "1234567^^^HOSP"]
    for cell in [*cells, "123-4567", "123 4567"]:
        path.write_text(f'ID,Patient MRN\n1,"{cell}"\n')
        assert hospital.run_json("exclude", "sync", path, "--yes")["studies"] == 1, cell
    path.write_text("mrn\n")
    with pytest.raises(InputError, match="holds no patient ID"):
        hospital.run("exclude", "sync", path, "--yes")


def test_a_manual_ban_does_not_spread_to_another_person(hospital):
    hospital.run("exclude", "add", "--patient", "BANNED", "--never-stored")
    hospital.add_study("misfiled", attributes={"PatientID": "BANNED"})
    other = {"PatientID": "OTHER", "PatientName": "Roe^Ann", "PatientBirthDate": "19990909"}
    hospital.add_study("misfiled", attributes=other)
    hospital.add_study("their own", attributes=other)
    assert count_studies(hospital) == 3


def test_forgetting_the_merged_study_keeps_the_exclusion_of_the_new_id(hospital):
    merged, images, _ = hospital.add_study("merged")
    hospital.run("exclude", "add", "--patient", merged.patient_id)
    for image in images:
        image.PatientID = "NEW"
    hospital.receive(*images, live=False)
    hospital.run("forget", "--study", merged.uid)
    hospital.add_study("later", attributes={"PatientID": "NEW"})
    assert hospital.list_hits(hospital.earlier[0]) == {hospital.earlier[1].uid}


def test_a_correction_to_a_forgotten_patient_holds_the_studys_answers(hospital):
    forgotten = hospital.earlier[0]
    study, images, _ = hospital.add_study("misfiled")
    hospital.run("forget", "--patient", forgotten.patient_id)
    images[0].PatientID = forgotten.patient_id
    assert hospital.receive(images[0]) == ["excluded"]
    with pytest.raises(InputError, match="disputed"):
        hospital.run("answer", study.uid)
    [conflict] = hospital.list_conflicts()
    with pytest.raises(InputError, match="forget --study"):
        hospital.run("conflicts", "accept", conflict.id)
    hospital.run("conflicts", "discard", conflict.id)
    assert study.uid in hospital.list_hits(hospital.earlier[1])


def test_lifting_one_issuers_patient_leaves_the_others(hospital):
    for issuer in "AB":
        hospital.run("exclude", "add", "--patient", "77", "--issuer", issuer)
    with pytest.raises(InputError, match="several excluded patients"):
        hospital.run("exclude", "remove", "--patient", "77")
    hospital.run("exclude", "remove", "--patient", "77", "--issuer", "A")
    assert len(hospital.run_json("exclude", "list")["exclusions"]) == 1


def test_forget_erases_a_report_that_is_filed_in_another_patients_study(hospital):
    _, images, marks = create_marked_scan("host")
    marks.PatientID = "MISFILED"
    hospital.receive(*images, marks, live=False)
    hospital.run("forget", "--patient", "MISFILED")
    hospital.wait_until_idle()
    assert hospital.list_conflicts() == [] and count_studies(hospital) == 3
    assert all(b"MISFILED" not in path.read_bytes() for path in hospital.data.rglob("*.dcm"))

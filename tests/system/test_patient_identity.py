"""No patient is shown their own prior as another's, and no answer goes to the wrong patient."""

import pytest

from dicomnode.search.answer_objects import render_instance
from dicomnode.storage.answers import iterate_virtual_instances
from retrieval import InputError
from tests.maintenance.helpers import create_marked_scan

JANE = {"PatientID": "12345", "PatientName": "Doe^Jane", "PatientBirthDate": "19600101"}


def set_patient_id(datasets, patient_id):
    for dataset in datasets:
        dataset.PatientID = patient_id
    return datasets


def test_a_prior_is_no_hit_unless_issuer_and_person_both_differ(hospital):
    query, *_ = hospital.add_study("query", attributes=JANE | {"IssuerOfPatientID": "HOSPITAL"})
    hospital.add_study("no issuer", attributes=JANE | {"PatientName": "Smith^Jane"})
    respelled = {"IssuerOfPatientID": "ARCHIVE", "PatientName": "DOE^JANE^M^^"}
    hospital.add_study("other issuer", attributes=JANE | respelled)
    other_person = {"IssuerOfPatientID": "CLINIC", "PatientBirthDate": "19710203"}
    namesake, *_ = hospital.add_study("namesake", attributes=JANE | other_person)
    assert hospital.list_hits(query) == {namesake.uid, *(s.uid for s in hospital.earlier)}


def test_a_merge_joins_the_studies_that_still_have_the_former_id(hospital):
    unmerged, *_ = hospital.add_study("unmerged", attributes=JANE)
    _, images, _ = hospital.add_study("merged", attributes=JANE)
    survivor, *_ = hospital.add_study("survivor", attributes=JANE | {"PatientID": "777"})
    assert unmerged.uid in hospital.list_hits(survivor)
    hospital.receive(*set_patient_id(images, "777"), live=False)
    assert unmerged.uid not in hospital.list_hits(survivor)
    assert survivor.uid not in hospital.list_hits(unmerged)


@pytest.mark.parametrize("source", ["import", "web:token@127.0.0.1", "STORESCU"])
def test_the_pacs_corrects_a_study_that_came_another_way(hospital, source):
    study, images, _ = hospital.add_study("corrected", source=source)
    hospital.receive(*set_patient_id(images[:1], "RIGHT"))  # and not the marked image
    hospital.run("answer", study.uid)
    assert {dataset.PatientID for dataset in hospital.list_accepted(study)} == {"RIGHT"}
    assert hospital.list_problems() == []


def test_a_corrected_report_corrects_its_study(hospital):
    study, _, marks = hospital.add_study("report corrected")
    hospital.receive(*set_patient_id([marks], "RIGHT"))
    hospital.run("answer", study.uid)
    assert {dataset.PatientID for dataset in hospital.list_accepted(study)} == {"RIGHT"}


@pytest.mark.parametrize(("decision", "is_corrected"), [("accept", True), ("discard", False)])
@pytest.mark.parametrize("disputed_by", ["image", "report"])
def test_a_disputed_study_is_answered_once_resolved(hospital, disputed_by, decision, is_corrected):
    study, images, marks = create_marked_scan("disputed")
    hospital.receive(*images, live=False)
    if disputed_by == "image":  # a workstation may not overrule the archive
        hospital.receive(*set_patient_id(images, "CLAIMED"), source="STORESCU")
    else:
        marks.PatientID = "CLAIMED"
    hospital.receive(marks)
    assert hospital.accepted == []
    assert study.uid not in hospital.list_hits(hospital.earlier[0])
    with pytest.raises(InputError, match="disputed"):
        render_instance(
            hospital.node, next(iterate_virtual_instances(hospital.local.search_similar(study.uid)))
        )
    with pytest.raises(InputError, match="disputed"):
        hospital.run("answer", study.uid)
    [problem] = hospital.list_problems()
    assert "answers are held" in problem and "CLAIMED" not in problem

    [conflict] = hospital.run_json("conflicts", "list")["conflicts"]
    assert conflict["claimed_patient_ids"] == ["CLAIMED"]
    hospital.run("conflicts", decision, conflict["id"])
    hospital.wait_until(lambda _: any(dataset.Modality == "KO" for dataset in hospital.accepted))
    expected_id = "CLAIMED" if is_corrected else study.patient_id
    assert {dataset.PatientID for dataset in hospital.accepted} == {expected_id}
    hospital.wait_until_idle()
    assert hospital.list_problems() == hospital.run_json("check")["problems"] == []


@pytest.mark.parametrize("queued_by", ["rule", "reader"])
def test_a_queued_answer_is_rebuilt_after_a_correction(hospital, queued_by):
    hospital.refuse_answers()
    study, images, marks = hospital.add_study("queued", live=queued_by == "rule")
    if queued_by == "reader":
        kos_uid = hospital.local.search_similar(study.uid).kos_uid
        hospital.request("POST", f"/api/answers/{kos_uid}/send", json={"peer": "PACS"})
        hospital.wait_until_idle()
    [before] = hospital.list_answers(study)
    hospital.receive(*set_patient_id([*images, marks], "RIGHT"))
    hospital.accept_answers()
    sent = [(dataset.Modality, dataset.PatientID) for dataset in hospital.accepted]
    assert sent == [*[("OT", "RIGHT")] * 3, ("KO", "RIGHT")]
    assert hospital.accepted[-1].SOPInstanceUID != before.kos


def test_forget_erases_what_must_be_the_patient_and_lists_what_may_be(hospital):
    own, *_ = hospital.add_study("own", attributes=JANE | {"IssuerOfPatientID": "HOSPITAL"})
    no_issuer, *_ = hospital.add_study("bare", attributes=JANE)
    other, *_ = hospital.add_study(
        "other birth date", attributes=JANE | {"PatientBirthDate": "19600102"}
    )
    with pytest.raises(InputError, match=r"several patients.*--birth-date"):
        hospital.run("forget", "--patient", "12345")
    result = hospital.run_json("forget", "--patient", "12345", "--issuer", "HOSPITAL")
    assert (set(result["studies"]), result["review"]) == ({own.uid, no_issuer.uid}, [other.uid])


def test_a_corrected_diagnosis_lists_and_replaces_the_answers_that_showed_it(hospital, tmp_path):
    def import_label(diagnosis, *options):
        path = tmp_path / "labels.csv"
        path.write_text(f"accession,diagnosis\n{hospital.earlier[0].accession},{diagnosis}\n")
        return hospital.run_json("label", path, *options)

    assert import_label("Hamartoma")["outdated_answers"] == []
    study, *_ = hospital.add_study("answered", live=True)
    [first] = hospital.list_answers(study)
    assert import_label("Hamartoma")["outdated_answers"] == []
    assert import_label("Adenocarcinoma")["outdated_answers"] == [first.id]
    assert hospital.list_answers(study)[0].outdated
    hospital.accepted.clear()

    [second] = import_label("Adenocarcinoma", "--replace-answers")["replacements"]
    assert (second["state"], second["replaces"], second["cards"]) == ("sent", first.kos, 2)
    comments = " ".join(dataset.get("ImageComments", "") for dataset in hospital.accepted)
    assert "Adenocarcinoma" in comments and "Hamartoma" not in comments
    assert import_label("Adenocarcinoma")["outdated_answers"] == []
    assert "Nothing was sent" in hospital.run("answer", study.uid)


def test_lesions_are_listed_and_named_by_uid_accession_number_or_case_code(hospital):
    study = hospital.earlier[0]
    assert len(hospital.run_json("lesions")["lesions"]) == 2
    [lesion] = hospital.run_json("lesions", "--study", study.uid)["lesions"]
    box = hospital.local.list_lesions(study)[0].case.box
    assert lesion["box"] == pytest.approx([*box.low, *box.high], abs=0.01)
    assert (lesion["source"], lesion["site"], lesion["outcome"]) == ("reader", "lung", None)
    case_code = hospital.local.search_similar(hospital.earlier[1].uid).hits[0].case_code
    for name in (lesion["uid"], study.accession.lower(), case_code, f"Case {case_code.lower()}"):
        [hit] = hospital.run_json("similar", name)["hits"]
        assert hit["study"] == hospital.earlier[1].uid

"""Pathology gives an outcome to the single confirmed lesion that fits, in any order of arrival."""

from functools import partial
from itertools import permutations
from unittest.mock import Mock

import pytest

from dicomnode.labels import link_review, linking
from dicomnode.labels.label_file import import_label_file
from dicomnode.labels.outcomes import get_outcome
from dicomnode.models import Outcome
from dicomnode.storage import cases, report_links
from dicomnode.storage.conflicts import list_conflicts
from dicomnode.storage.user_labels import DIAGNOSES
from retrieval.errors import InputError
from tests.labels.catalogue_builder import Nodule
from tests.labels.hl7_messages import build_merge, build_pathology, build_radiology, format_pid

PID, COLLECTED = format_pid("P1"), "20240201"
CANCER = "Lung, right upper lobe, biopsy: Adenocarcinoma."
HAMARTOMA = "Lung, right upper lobe, biopsy: Hamartoma."
MENTION = "A 12 mm nodule in the right upper lobe (series 4, image 20)."


@pytest.mark.parametrize(
    ("nodules", "date", "is_linked"),
    [
        ([Nodule()], COLLECTED, True),
        ([Nodule()], "20240101", True),
        ([Nodule()], "20240629", True),
        ([Nodule()], "20240630", False),
        ([Nodule()], "20231231", False),
        ([Nodule()], "", False),
        ([Nodule(), Nodule(35, side="left"), Nodule(5, site="liver")], COLLECTED, True),
        ([Nodule(), Nodule(35, score=0.9)], COLLECTED, True),
        ([Nodule(), Nodule(35, lobe="lower")], COLLECTED, False),
        ([Nodule(), Nodule(35, side="")], COLLECTED, False),
        ([Nodule(side="")], COLLECTED, False),
        ([Nodule(side="left")], COLLECTED, False),
        ([Nodule(lobe="lower")], COLLECTED, False),
        ([Nodule(score=0.9)], COLLECTED, False),
    ],
)
def test_pathology_links_only_to_the_single_confirmed_lesion(archive, nodules, date, is_linked):
    archive.add_study("1", *nodules)
    archive.receive(build_pathology(PID, date, CANCER))
    outcomes = {image: term for image, term in archive.get_terms("1").items() if term}
    assert outcomes == ({20: "Adenocarcinoma"} if is_linked else {})
    assert len(archive.list_review_links()) == (not is_linked)


def test_a_second_lesion_withdraws_the_outcome_unless_it_is_the_same_track(archive):
    archive.add_study("1", Nodule(tracking_uid="9.9"))
    archive.receive(build_pathology(PID, COLLECTED, CANCER))
    archive.add_study("2", Nodule(tracking_uid="9.9"), date="20240115")
    archive.add_study("3", Nodule(tracking_uid="9.9"), date="20200101")
    assert [archive.get_terms(uid) for uid in "123"] == [{20: "Adenocarcinoma"}] * 3
    archive.add_study("4", Nodule(), date="20240120")
    assert [archive.get_terms(uid) for uid in "1234"] == [{20: None}] * 4


@pytest.mark.parametrize("order", list(permutations(range(2))), ids=str)
@pytest.mark.parametrize(
    ("addendum", "expected"),
    [("The side should read left.", None), ("EGFR is wild type.", "Adenocarcinoma")],
)
def test_a_correction_in_an_addendum_withdraws_the_outcome(archive, order, addendum, expected):
    archive.add_study("1", Nodule())
    messages = (
        build_pathology(PID, COLLECTED, CANCER),
        build_pathology(PID, COLLECTED, addendum, status="Addendum").replace(
            b"22637-3^Final diagnosis", b"22639-9"
        ),
    )
    for index in order:
        archive.receive(messages[index])
    assert archive.get_terms("1") == {20: expected}


def test_a_positive_lymph_node_rules_out_a_benign_follow_up(archive, monkeypatch):
    monkeypatch.setattr(linking, "iterate_follow_up_outcomes", follow_up := Mock(return_value=()))
    archive.add_study("1", Nodule())
    text = "A. Skin, excision: Scar.~B. Lymph node, axilla, excision: Metastatic melanoma."
    archive.receive(build_pathology(PID, COLLECTED, text))
    *_, has_malignancy = follow_up.call_args.args
    assert has_malignancy


def test_a_laboratory_number_alone_identifies_no_patient(archive):
    archive.add_study("1", Nodule())
    archive.receive(build_pathology(format_pid(""), COLLECTED, CANCER, number="A1"))
    assert archive.get_terms("1") == {20: None}
    assert len(archive.list_review_links()) == 1


def test_a_reported_lesion_that_was_not_found_is_a_rival(archive):
    archive.add_study("1", Nodule(score=0.9))
    text = f"{MENTION} A second 25 mm nodule in the right upper lobe (series 4, image 5)."
    archive.receive(build_radiology(PID, "A1", text), build_pathology(PID, COLLECTED, CANCER))
    assert archive.get_terms("1") == {20: None}
    [mention] = [link for link in archive.list_review_links() if link.mention]
    with archive.store.write() as txn:
        link_review.reject_link(txn, mention, "reviewer", is_dismissed=True)
    assert archive.get_terms("1") == {20: "Adenocarcinoma"}


def test_specimens_of_two_lesions_give_the_only_stored_one_no_outcome(archive):
    archive.add_study("1", Nodule(lobe=""))
    text = f"A. {CANCER}~B. {HAMARTOMA.replace('upper', 'lower')}"
    archive.receive(build_pathology(PID, COLLECTED, text))
    assert (archive.get_terms("1"), len(archive.list_review_links())) == ({20: None}, 2)


def test_a_cancer_outranks_a_later_negative_sample(archive):
    archive.add_study("1", Nodule())
    negative = "Lung, right upper lobe, lobectomy: Negative for malignancy."
    archive.receive(
        build_pathology(PID, COLLECTED, CANCER),
        build_pathology(PID, "20240301", negative, number="S-2"),
    )
    assert archive.get_terms("1") == {20: "Adenocarcinoma"}


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ([("P", 1, CANCER)], None),
        ([("P", 3, CANCER), ("F", 2, HAMARTOMA)], "Hamartoma"),
        ([("P", 1, CANCER), ("F", 2, CANCER), ("C", 3, HAMARTOMA)], "Hamartoma"),
        ([("F", 1, CANCER), ("C", 1, HAMARTOMA)], "Hamartoma"),
        ([("F", 1, CANCER), ("C", 2, HAMARTOMA), ("F", 3, CANCER)], "Hamartoma"),  # a resend
        ([("F", 1, CANCER), ("C", 2, HAMARTOMA), ("X", 3, "")], None),
        ([("F", 1, CANCER), ("X", 2, ""), ("F", 3, HAMARTOMA)], "Hamartoma"),
        ([("F", 1, CANCER), ("C", 2, CANCER.replace("right", "left"))], None),
        ([("F", 1, CANCER), ("F", 1, HAMARTOMA)], None),
    ],
)
def test_the_current_version_decides_in_every_order(archive, versions, expected):
    for number, order in enumerate(permutations(versions), 1):
        pid = format_pid(f"P{number}")
        archive.add_study(str(number), Nodule(), patient_id=f"P{number}")
        for status, day, text in order:
            archive.receive(build_pathology(pid, COLLECTED, text, status, f"2024021{day}"))
        assert archive.get_terms(str(number)) == {20: expected}, order


@pytest.mark.parametrize("order", [1, -1])
def test_a_correction_may_move_a_report_to_another_patient(archive, order):
    archive.add_study("1", Nodule())
    archive.add_study("2", Nodule(), patient_id="P2")
    corrected = build_pathology(format_pid("P2"), COLLECTED, CANCER, "C", "20240301")
    archive.receive(*[build_pathology(PID, COLLECTED, CANCER), corrected][::order])
    assert [archive.get_terms(uid) for uid in "12"] == [{20: None}, {20: "Adenocarcinoma"}]


def test_images_reports_and_a_merge_may_come_in_any_order(archive):
    for number, order in enumerate(permutations(range(4)), 1):
        uid, old_id, new_id = str(number), f"OLD{number}", f"NEW{number}"
        steps = [
            partial(archive.add_study, uid, Nodule(score=0.2), patient_id=old_id),
            partial(archive.receive, build_radiology(format_pid(old_id), f"A{uid}", MENTION)),
            partial(archive.receive, build_pathology(format_pid(new_id), COLLECTED, CANCER)),
            partial(archive.receive, build_merge(old_id, format_pid(new_id))),
        ]
        for index in order:
            steps[index]()
        assert archive.get_terms(uid) == {20: "Adenocarcinoma"}, order
        assert archive.get_patient_id(uid) == new_id
    assert not archive.list_review_links()


def test_merges_chain_and_can_be_reversed(archive):
    archive.receive(build_merge("B", format_pid("C")), build_merge("A", format_pid("B")))
    archive.add_study("1", patient_id="A")
    assert archive.get_patient_id("1") == "C"
    archive.receive(build_merge("C", format_pid("A")))
    archive.add_study("2", patient_id="B")
    assert [archive.get_patient_id(uid) for uid in "12"] == ["A", "A"]


def test_a_merge_moves_only_the_patient_that_it_must_mean(archive):
    archive.add_study("1", PatientBirthDate="19500101")
    archive.add_study("2", PatientBirthDate="19600101")
    archive.receive(build_merge("P1", format_pid("P9", birth_date="19600101")))
    assert [archive.get_patient_id(uid) for uid in "12"] == ["P1", "P9"]
    archive.receive(build_merge("P1", format_pid("P8", birth_date="19700101")))
    with archive.store.read() as txn:
        [conflict] = list_conflicts(txn)
    assert (conflict.study, conflict.claimed_patient_ids) == ("1", ["P8"])


@pytest.mark.parametrize(
    ("pid", "linked_uids"),
    [
        (format_pid("P1"), ""),
        (format_pid("P1", birth_date="19500101"), "1"),
        (format_pid("P1^^^SOUTH"), "2"),
        (format_pid("P1^^^EAST"), ""),
        (format_pid("P1^^^SOUTH", birth_date="19500101"), ""),
        (format_pid("X7^^^LAB~P1"), ""),
        (format_pid(""), ""),
    ],
)
def test_pathology_never_picks_one_of_two_patients(archive, pid, linked_uids):
    archive.add_study("1", Nodule(), IssuerOfPatientID="NORTH", PatientBirthDate="19500101")
    archive.add_study("2", Nodule(), IssuerOfPatientID="SOUTH", PatientBirthDate="19600101")
    archive.receive(build_pathology(pid, COLLECTED, CANCER))
    assert "".join(uid for uid in "12" if archive.get_terms(uid)[20]) == linked_uids


def test_a_decision_survives_a_correction_and_can_be_undone(archive):
    archive.add_study("1", Nodule(), Nodule(35))
    archive.add_study("2", Nodule(), patient_id="P2")
    archive.receive(build_pathology(PID, COLLECTED, CANCER))
    [link] = archive.list_review_links()
    with archive.store.write() as txn:
        with pytest.raises(InputError, match="not one that the report may be about"):
            link_review.link_to_lesion(txn, link, cases.list_study_lesions(txn, "2")[0], "ann")
        link_review.link_to_lesion(
            txn, link, lesion := cases.list_study_lesions(txn, "1")[1], "ann"
        )
    assert archive.get_terms("1") == {20: None, 35: "Adenocarcinoma"}
    archive.receive(build_pathology(PID, COLLECTED, HAMARTOMA, "C", "20240301"))
    assert archive.get_terms("1") == {20: None, 35: "Hamartoma"}
    with archive.store.write() as txn:
        [link] = report_links.list_lesion_links(txn, lesion)
        link_review.reject_link(txn, link, "ann", is_dismissed=False)
    assert (archive.get_terms("1"), len(archive.list_review_links())) == ({20: None, 35: None}, 1)


def import_csv(archive, *lines, dry_run=False):
    (path := archive.store.directory.parent / "labels.csv").write_text("\n".join(lines))
    return import_label_file(archive.store, path, "test", dry_run)


def test_a_label_row_with_mrn_date_and_site_links_like_pathology(archive):
    archive.add_study("1", Nodule(), Nodule(35, side="left"))
    header, row = "MRN,Date,Site,Diagnosis", "P1,2024-02-01,RUL,invasive adenocarcinoma"
    rows = row, "P2,2024-02-01,RUL,Zebra disease", "P1,soon,RUL,Cyst", "P1,2024-02-01,Ward 4,Cyst"
    preview = import_csv(archive, header, *rows, dry_run=True)
    assert archive.get_terms("1") == {20: None, 35: None}
    assert import_csv(archive, header, *rows) == preview
    assert (preview.lesions, preview.kept, len(preview.unmatched)) == (1, 1, 3)
    archive.add_study("2", Nodule(), patient_id="P2")
    with archive.store.read() as txn:
        outcomes = [get_outcome(txn, cases.list_study_lesions(txn, uid)[0]) for uid in "12"]
    assert outcomes == [
        Outcome("Adenocarcinoma", "malignant", "manual", "8140/3"),
        Outcome("Zebra disease", "indeterminate", "manual", is_coded=False),
    ]
    import_csv(archive, header, "P1,2024-02-01,right upper lobe,Hamartoma")
    assert archive.get_terms("1") == {20: "Hamartoma", 35: None}


def test_a_label_row_is_kept_until_its_study_arrives(archive):
    assert import_csv(archive, "accession,diagnosis", "A1,Cyst", "A2,Scar", "A2,Abscess").kept == 1
    import_csv(archive, "accession,lesion,diagnosis", "A1,,Sarcoidosis", ",9.9.9,Hamartoma")
    archive.add_study("1")
    archive.add_study("2", Nodule(tracking_uid="9.9.9"))
    with archive.store.read() as txn:
        texts = [[row.text for row in DIAGNOSES.get(txn, uid)] for uid in "12"]
    assert texts == [["Sarcoidosis"], ["Hamartoma"]]

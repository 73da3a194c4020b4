"""Label files with several sheets, descriptive columns or many rows."""

from contextlib import contextmanager

import pytest
from openpyxl import Workbook

from dicomnode.labels import label_file
from dicomnode.labels.label_file import import_label_file
from dicomnode.storage.catalogue import STUDIES, Study, put_study
from dicomnode.storage.migrations import open_store
from dicomnode.storage.user_labels import DIAGNOSES


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path / "data") as store:
        with store.write() as txn:
            for number in range(10):
                uid = f"2.25.{number}"
                attributes = {"StudyInstanceUID": uid, "AccessionNumber": f"A{number}"}
                put_study(txn, Study(uid, attributes | {"PatientID": f"P{number}"}, True))
        yield store


def read_diagnoses(store):
    with store.read() as txn:
        return {d.locator.study_uid: d.text for group in DIAGNOSES.values(txn) for d in group}


def apply_csv(store, text):
    (path := store.directory.parent / "labels.csv").write_text(text)
    return import_label_file(store, path, "test")


def test_every_sheet_is_read_or_named(store, tmp_path):
    sheets = {
        "2023": [["accession", "diagnosis"], ["A1", "Hamartoma"], ["A3", "Scar"]],
        "2024": [["Export"], ["Dx", "Acc no"], ["Cyst", "A2"], ["Cyst", "A3"]],
        "Empty": [],
        "2025": [["accession", "result"], ["A4", "Cyst"]],
        "Draft": [["accession", "diagnosis"], ["A5", "Cyst"]],
    }
    workbook = Workbook()
    for title, rows in sheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    workbook["Draft"].sheet_state = "hidden"
    workbook.save(tmp_path / "labels.xlsx")
    result = import_label_file(store, tmp_path / "labels.xlsx", "test")
    assert read_diagnoses(store) == {"2.25.1": "Hamartoma", "2.25.2": "Cyst"}
    locations = [line.split(":")[0] for line in result.unmatched]
    assert locations == ["row 3 of sheet '2023'", "row 4 of sheet '2024'"]
    assert result.unread_sheets == [
        "Sheet '2025' of labels.xlsx was not read: it has no column 'diagnosis'.",
        "Sheet 'Draft' of labels.xlsx was not read: it is hidden.",
    ]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Accession,Study,Lesion", "A1,CT Chest,RUL nodule"),
        ("Accession,Study,Lesion", "A1,5.1.2 Chest routine,1"),
        ("Accession,Study,Lesion", "A1,1.2.2024,1.5"),
        ("Accession,Study UID,Lesion UID,MRN", "A1,N/A,NULL,#N/A"),
        ("Study,Study Instance UID", "CT Chest,2.25.1"),
        ("Study,Lesion", "2.25.1,RUL nodule"),
    ],
)
def test_descriptions_and_placeholders_are_not_keys(store, header, cells):
    result = apply_csv(store, f"{header},Diagnosis\n{cells},Hamartoma\n")
    assert (result.unmatched, read_diagnoses(store)) == ([], {"2.25.1": "Hamartoma"})


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("Accession,Lesion", "A1,1.2.3", "no lesion has the UID"),
        ("Accession,Lesion", "A1,urn:oid:2.25.123456789012345", "no lesion has the UID"),
        ("Accession,Tracking UID", "A1,2.25E+38", "no lesion has the UID"),
        ("Accession,Study", "A1,2.25.2", "another AccessionNumber"),
        ("Study", "CT Chest", "names no accession number, study UID"),
    ],
)
def test_a_wrong_uid_does_not_fall_back_to_the_accession_number(store, header, cells, message):
    [line] = apply_csv(store, f"{header},Diagnosis\n{cells},Hamartoma\n").unmatched
    assert message in line
    assert not read_diagnoses(store)


def test_a_formula_error_is_not_a_diagnosis(store):
    assert apply_csv(store, "accession,diagnosis\nA1,#REF!\nA2,#VALUE!\n").empty == 2
    assert not read_diagnoses(store)


def test_a_large_file_is_written_in_batches_that_skip_erased_studies(store, monkeypatch):
    begin_write, committed_counts = store.write, []

    @contextmanager
    def erase_study_then_write():
        with begin_write() as txn:
            STUDIES.delete(txn, "2.25.9")
        with begin_write() as txn:
            yield txn
        committed_counts.append(len(read_diagnoses(store)))

    monkeypatch.setattr(label_file, "BATCH_SIZE", 4)
    monkeypatch.setattr(store, "write", erase_study_then_write)
    apply_csv(store, "accession,diagnosis\n" + "".join(f"A{n},Cyst\n" for n in range(10)))
    assert committed_counts == [4, 8, 9]
    audited = [uid for line in store.audit.iterate_records() for uid in line["studies"]]
    assert audited == list(read_diagnoses(store))

"""Confirmed diagnoses: their import, the cases that they attach to, and their text on cards."""

import random

import pytest
from openpyxl import Workbook

from dicomnode.labels.label_file import import_label_file
from dicomnode.labels.privacy import WITHHELD, remove_identifiers
from dicomnode.models import Label
from dicomnode.storage.catalogue import Study
from dicomnode.synthetic.reports import build_report, get_tracking_uid
from retrieval import InputError


@pytest.fixture(scope="module")
def query_study(node):
    return node.add_marked_study("query")[0]


def get_hit(node, query_study, study):
    [hit] = node.search_similar(query_study.uid, keys={"StudyInstanceUID": study.uid}).hits
    return hit


def import_csv(node, tmp_path, text):
    (path := tmp_path / "labels.csv").write_text(text, encoding="utf-8")
    return import_label_file(node.store, path, "test")


def test_label_precedence_is_lesion_diagnosis_then_study_diagnosis_then_finding(
    node, query_study, tmp_path
):
    study, images, document, box = node.add_marked_study("ranks", finding="Nodule")
    assert get_hit(node, query_study, study).label == Label("Nodule", "finding", "lesion")
    import_csv(node, tmp_path, f"study,diagnosis\n{study.uid},Sarcoidosis\n")
    assert get_hit(node, query_study, study).label == Label("Sarcoidosis", "diagnosis", "study")
    import_csv(node, tmp_path, f"lesion,diagnosis\n{get_tracking_uid(document)},Hamartoma\n")
    node.send(build_report(images, box.padded(2), number=101))  # drawn again, a little wider
    assert get_hit(node, query_study, study).label == Label("Hamartoma", "diagnosis", "lesion")
    assert node.find_hit_studies(query_study.uid, label="hamart*") == [study.uid]


def test_exported_csv_and_excel_files_are_imported(node, query_study, tmp_path):
    study, *_ = node.add_marked_study("zeros", accession="00420")
    text = "\ufeffPathology export\r\n\r\nAccession Number;DIAGNOSIS\r\n;\r\n00420; Abscess \r\n"
    assert import_csv(node, tmp_path, text).studies == 1
    assert get_hit(node, query_study, study).label.text == "Abscess"
    workbook = Workbook()
    for row in (["Accession", "Label"], [420, "Infarct"]):
        workbook.active.append(row)
    workbook.active["A2"].number_format = "00000"
    workbook.save(tmp_path / "labels.xlsx")
    import_label_file(node.store, tmp_path / "labels.xlsx", "test")
    assert get_hit(node, query_study, study).label.text == "Infarct"


def test_unmatched_and_ambiguous_rows_are_listed_and_change_nothing(node, query_study, tmp_path):
    study, *_ = node.add_marked_study("padded", accession="0077")
    for name in ("twin", "other twin"):
        node.add_marked_study(name, accession="SHARED")
    rows = ["NOPE,a", "77,b", "SHARED,c", "0077,d", "0077,e", "0077,"]
    result = import_csv(node, tmp_path, "\n".join(["accession,diagnosis", *rows]))
    messages = ["no study has", "leading zeros", "several patients", "different", "different"]
    assert [line.split(":")[0] for line in result.unmatched] == [f"row {n}" for n in range(2, 7)]
    assert all(message in line for message, line in zip(messages, result.unmatched, strict=True))
    assert (result.studies, result.empty) == (0, 1)
    assert get_hit(node, query_study, study).label.source == "finding"
    with pytest.raises(InputError, match="no column named diagnosis"):
        import_csv(node, tmp_path, "accession,colour\n0077,red\n")


def test_a_card_shows_free_text_only_once_it_is_a_term_that_patients_share(
    node, query_study, tmp_path
):
    studies = [node.add_marked_study(f"term{n}")[0] for n in range(3)]
    for count, study in enumerate(studies, 1):
        import_csv(node, tmp_path, f"study,diagnosis\n{study.uid},Rundherd\n")
        hit = get_hit(node, query_study, studies[0])
        assert (hit.label.text, hit.card_label.text) == (
            "Rundherd",
            "Rundherd" if count == 3 else WITHHELD,
        )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Non-small cell lung cancer, pT2aN0M0", "Non-small cell lung cancer, pT2aN0M0"),
        ("kein Karzinom", "kein Karzinom"),
        ("Adenocarcinoma - Mrs Synthetik, MRN AB-12", "Adenocarcinoma"),
        ("Hamartoma (Cäse SYNTHETIK, DOB 01.01.1960)", "Hamartoma"),
        ("Granuloma, biopsy 2021-03-04, acc 000123", "Granuloma, biopsy"),
        ("Adenoma, Mr Synthetik, resected (AB-12); .5 cm", "Adenoma, resected; .5 cm"),
        ("Synthetick adenocarcinoma", ""),  # misspelt
        ("Synthetikadenocarcinoma", ""),
        ("Carcinoma ausgeschlossen", ""),  # leaving out the unknown word would reverse it
    ],
)
def test_free_text_never_names_its_patient(text, expected):
    header = {"PatientName": "Synthetik^Case", "PatientID": "AB-12", "AccessionNumber": "000123"}
    assert remove_identifiers(text, Study("1", header, True), is_term=False) == expected


def test_a_name_that_is_also_a_medical_word_withholds_the_label():
    study = Study("1", {"PatientName": "Small^Synthetic"}, True)
    assert remove_identifiers("Small cell carcinoma", study, is_term=True) == ""


def test_a_cell_may_be_an_excel_string_formula_or_hold_control_characters(
    node, query_study, tmp_path
):
    study, *_ = node.add_marked_study("wrapped", accession="00815")
    import_csv(node, tmp_path, 'accession,diagnosis\n="00815",Me\u0301tastase\0\n')
    assert get_hit(node, query_study, study).label.text == "Métastase"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_corrupt_file_is_read_or_raises_input_error(node, query_study, tmp_path, suffix):
    rows = [
        ["study", "accession", "lesion", "diagnosis"],
        [query_study.uid, "", "", '"Cyst, simple"'],
    ]
    rows += [["", "0077", "", "Scar"], ["", "", "1.2.3", "Scar"]]
    path, rng, outcomes = tmp_path / f"labels.{suffix}", random.Random(suffix), set()
    if suffix == "csv":
        path.write_text("\n".join(map(",".join, rows)))
    else:
        workbook = Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
    valid = path.read_bytes()
    for _ in range(100):
        corrupt = bytearray(valid)
        for _ in range(rng.randint(1, 2)):
            corrupt[rng.randrange(len(valid))] = rng.choice(b'\0\xff\r\n",;=0 ')
        path.write_bytes(corrupt)
        try:
            outcomes.add(type(import_label_file(node.store, path, "test", dry_run=True)))
        except InputError:
            outcomes.add(InputError)
    assert len(outcomes) == 2

"""Finding lesions by the words of their reports, in a catalogue without pixels."""

from types import SimpleNamespace

import pytest

from dicomnode.search.words import find_cases
from dicomnode.storage import removal, report_links, report_words
from dicomnode.storage.migrations import open_store
from tests.labels.catalogue_builder import CatalogueBuilder, Nodule
from tests.labels.hl7_messages import build_pathology, build_radiology, format_pid

PID = format_pid("P1", "Quimby^Zelda")
FINDINGS = (
    "History: Melanoma.\nFindings: Ms Quimby has a spiculated 12 mm RUL nodule without cavitation. "
    "A calcified 12 mm nodule in the left lower lobe. Severe emphysema."
)
DIAGNOSIS = "Lung, right upper lobe, wedge: Adenocarcinoma."
RIGHT, LEFT = Nodule(tracking_uid="7"), Nodule(30, side="left", lobe="lower")


@pytest.fixture
def archive(tmp_path):
    with open_store(tmp_path / "data") as store:
        builder = CatalogueBuilder(store)
        builder.add_study("1", RIGHT, LEFT)
        builder.receive(build_radiology(PID, "A1", FINDINGS))
        builder.receive(build_pathology(PID, "20240201", DIAGNOSIS))
        yield builder


def find_sides(archive, words):
    cases = find_cases(archive.store, words, 10, "test").cases
    return sorted("right" if case.centre[0] < 0 else "left" for case in cases)


def test_a_lesion_is_found_by_its_own_words_and_by_what_its_reports_say_of_neither(archive):
    expected = {
        "spiculated adenocarcinoma upper lobe": ["right"],
        "RUL malignant": ["right"],
        "calcified": ["left"],
        "nodules emphysema": ["left", "right"],
        "calcified adenocarcinoma": [],
        "cavitation": [],
        "melanoma": [],
    }
    assert {words: find_sides(archive, words) for words in expected} == expected


def test_a_result_identifies_no_patient_and_says_if_there_are_more(archive):
    result = find_cases(archive.store, "spiculated", 1, "test")
    assert result.cases[0].sentences[0].startswith("Ms […] has a spiculated")
    assert (result.cases[0].outcome["term"], result.more) == ("Adenocarcinoma", False)
    assert "Quimby" not in result.model_dump_json()
    assert "P1" not in result.cases[0].attributes.values()
    assert find_cases(archive.store, "nodule", 1, "test").more


def test_the_index_follows_corrections_and_cancellations(archive):
    corrected = DIAGNOSIS.replace("Adenocarcinoma", "Hamartoma")
    archive.receive(build_pathology(PID, "20240201", corrected, "C", "20240301000000"))
    assert find_sides(archive, "adenocarcinoma") == []
    assert find_sides(archive, "spiculated hamartoma") == ["right"]
    archive.receive(build_radiology(PID, "A1", FINDINGS, "X", "20240301000000"))
    assert (find_sides(archive, "spiculated"), find_sides(archive, "hamartoma")) == ([], ["right"])


def test_a_track_shares_its_words_is_listed_once_and_loses_them_with_their_report(archive):
    archive.add_study("2", RIGHT, date="20230101")
    assert [case.study for case in find_cases(archive.store, "spiculated", 9, "t").cases] == ["1"]
    with archive.store.write() as txn:
        assert report_words.WORD_LESIONS.has(txn, "2")
        for report_id in report_links.list_study_report_ids(txn, "1"):
            report_links.remove_report(txn, report_id)
        assert not any(report_words.WORD_BITMAPS.iterate_records(txn))
        assert report_words.WORD_LESIONS.count(txn) == 0


def test_removed_lesions_are_not_found_while_the_job_of_their_study_is_pending(archive):
    indexes = SimpleNamespace(open_active=lambda _: {})
    with archive.store.write() as txn:
        removal.remove_cases(indexes, txn, "1")
    assert find_sides(archive, "nodule") == []

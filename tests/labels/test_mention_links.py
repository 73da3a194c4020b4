"""A radiology mention confirms the one lesion or detection that fits, or goes to review."""

import pytest

from tests.labels.catalogue_builder import Nodule
from tests.labels.hl7_messages import build_radiology, format_pid

PID = format_pid("P1")
CITED = "A 12 mm nodule in the right upper lobe (series 4, image 20)."
UNCITED = "A 12 mm nodule in the right upper lobe."
DETECTED, FAINT = Nodule(score=0.9), Nodule(score=0.1)


@pytest.mark.parametrize(
    ("text", "nodules", "confirmed_images", "review_count"),
    [
        (CITED, [DETECTED, Nodule(35, score=0.9)], [20], 0),
        (CITED, [FAINT, Nodule(35, score=0.9)], [20], 0),
        (CITED, [Nodule(21, score=0.9), Nodule(score=0.1, y_mm=40)], [21], 0),
        (CITED, [DETECTED, Nodule(21, score=0.8, y_mm=40)], [], 1),
        (CITED, [Nodule(35, score=0.9)], [], 1),
        (CITED, [Nodule(side="left", score=0.9)], [], 1),
        (CITED, [Nodule(size_mm=40, score=0.9)], [], 1),
        (CITED.replace("20", "90"), [DETECTED], [], 1),
        (CITED.replace("series 4", "series 7"), [DETECTED], [20], 0),
        (UNCITED, [DETECTED, Nodule(35, lobe="lower", score=0.9)], [20], 0),
        (UNCITED, [DETECTED, Nodule(35, size_mm=4, score=0.9)], [20], 0),
        (UNCITED, [DETECTED, Nodule(35, lobe="", score=0.9)], [], 1),
        (UNCITED, [FAINT], [], 1),
        (f"{UNCITED}~ADDENDUM: The side should read left.", [DETECTED], [], 1),
        (f"{UNCITED}~ADDENDUM: Discussed with the surgeon.", [DETECTED], [20], 0),
        ("A 12 mm pulmonary nodule.", [DETECTED], [], 1),
        ("A 12 mm liver lesion (series 4, image 20).", [DETECTED], [], 1),
        ("A 12 mm paratracheal lymph node (series 4, image 20).", [DETECTED], [], 1),
        ("No nodule in the right upper lobe.", [DETECTED], [], 0),
        ("Scattered small pulmonary nodules.", [], [], 0),
        ("Rundherd, 12 mm (Serie 4, Bild 20).", [DETECTED], [20], 0),
        (
            "An 11 mm right upper lobe nodule. A 14 mm right lower lobe nodule.",
            [Nodule(lobe="", score=0.9)],
            [],
            2,
        ),
    ],
)
def test_a_mention_confirms_only_the_single_fit(
    archive, text, nodules, confirmed_images, review_count
):
    archive.add_study("1", *nodules)
    archive.receive(build_radiology(PID, "A1", text))
    assert list(archive.get_terms("1")) == confirmed_images
    assert len(archive.list_review_links()) == review_count


def test_an_image_number_may_be_the_position_in_the_series(archive):
    archive.add_study("1", FAINT, first_number=501)
    archive.receive(build_radiology(PID, "A1", CITED))
    assert list(archive.get_terms("1")) == [20]


def test_a_review_has_the_cited_slice(archive):
    archive.add_study("1")
    archive.receive(build_radiology(PID, "A1", CITED))
    [link] = archive.list_review_links()
    assert (link.cited.series_uid, link.cited.slice_index) == ("1.1", 20)


@pytest.mark.parametrize(
    ("pid", "accession", "date", "is_confirmed"),
    [
        (format_pid("P1", birth_date="19500101"), "A1", "", True),
        (format_pid(""), "A1", "", True),
        (format_pid("X7^^^OTHER~P1^^^HOSPITAL"), "A1", "", True),
        (format_pid("P1"), "", "20240101", True),
        (format_pid("P1"), "A2", "20240101", False),
        (format_pid("P2"), "A1", "20240101", False),
        (format_pid("P1", birth_date="19600101"), "A1", "", False),
    ],
)
def test_a_report_must_be_of_the_patient_and_the_study(archive, pid, accession, date, is_confirmed):
    archive.receive(build_radiology(pid, accession, CITED, date=date))
    archive.add_study("1", DETECTED, PatientBirthDate="19500101")
    assert bool(archive.get_terms("1")) == is_confirmed


@pytest.mark.parametrize("order", [1, -1])
def test_a_correction_moves_the_confirmation(archive, order):
    archive.add_study("1", DETECTED, Nodule(35, score=0.9))
    corrected = build_radiology(PID, "A1", CITED.replace("20", "35"), "C", "20240102120000")
    archive.receive(*[build_radiology(PID, "A1", CITED), corrected][::order])
    assert list(archive.get_terms("1")) == [35]
    archive.receive(build_radiology(PID, "A1", "", "X", "20240103120000"))
    assert not archive.get_terms("1")

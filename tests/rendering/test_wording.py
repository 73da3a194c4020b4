from dataclasses import astuple

import pytest

from dicomnode.models import Label, LesionMeasurements, Outcome
from dicomnode.rendering import wording
from retrieval.geometry import Box
from tests.rendering.factories import make_answer, make_hit, make_lesion, make_petct

CASE = make_lesion(Box((0, 0, 0), (21.2, 17.6, 16)))
MEASURED = make_lesion(
    CASE.box,
    side="right",
    lobe="upper",
    measurements=LesionMeasurements(21.4, 13.6, 2310, -412.2, density="part-solid"),
)


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [
        (0.99, "very close in appearance"),
        (0.9899, "close in appearance"),
        (0.9, "close in appearance"),
        (0.8999, "not close"),
    ],
)
def test_closeness_is_worded_without_a_figure(fraction, expected):
    assert wording.format_closeness(make_hit(CASE, closeness=fraction)) == expected


def test_measurements_list_the_available_values():
    assert wording.format_measurements(MEASURED) == "21 × 14 mm"
    assert wording.format_measurements(CASE) == "box 21 × 18 × 16 mm"
    assert wording.format_size(Box((0, 0, 0), (5, 4, 0))) == "5 × 4 × <1 mm"
    assert wording.format_measurements(make_petct(CASE.centre, suv_max=0.0)) == "SUVmax 0.0"


def test_the_sentence_states_only_what_is_known():
    assert wording.format_measurement_sentence(MEASURED, "4", "87") == (
        "Part-solid lesion in the right upper lobe (series 4, image 87), 21 × 14 mm, "
        "volume 2.3 mL, mean attenuation −412 HU including the edge (measured automatically)."
    )
    unplaced = make_lesion(CASE.box, site="", measurements=LesionMeasurements(6.4, 5, 98.6, -0.3))
    assert wording.format_measurement_sentence(unplaced, "", "") == (
        "Lesion, 6 × 5 mm, volume 99 mm³, mean attenuation 0 HU (measured automatically)."
    )
    assert wording.format_measurement_sentence(CASE, "4", "87") == ""


def test_a_comparison_judges_only_what_both_lesions_have():
    measurements = LesionMeasurements(33, 20, 9000, 10, density="part-solid", margin="smooth")
    larger = make_lesion(CASE.box, site="", measurements=measurements)
    assert [astuple(row) for row in wording.list_comparison_rows(MEASURED, larger)] == [
        ("Size", "21 × 14 mm", "33 × 20 mm", False),
        ("Density", "part-solid, mean −412 HU", "part-solid, mean 10 HU", True),
        ("Margin", "uncertain", "smooth", None),
        ("Site", "right upper lobe", "unknown", None),
    ]


def test_a_source_names_its_collection_and_says_if_it_is_unconfirmed():
    collected = make_lesion(CASE.box, source="collection", collection="LIDC-IDRI")
    assert wording.format_source(collected) == "collection LIDC-IDRI"
    detected = make_lesion(CASE.box, source="detector", confirmed=False)
    assert wording.format_source(detected) == "detector, unconfirmed"


def test_only_the_own_outcomes_of_close_hits_are_counted():
    malignant = Outcome("Adenocarcinoma", "malignant", "pathology")
    of_study = Label("NSCLC", "diagnosis", "study")
    answer = make_answer(
        CASE,
        make_hit(CASE, outcome=malignant),
        make_hit(CASE, outcome=Outcome("Stable nodule", "benign", "follow-up")),
        make_hit(CASE, card_label=of_study),
        make_hit(CASE, outcome=malignant, closeness=0.4),
    )
    assert wording.format_outcome_counts(answer) == "Outcomes: 1 malignant, 1 benign, 1 unknown"
    assert "is not counted" in wording.format_count_note(answer)
    assert wording.format_grid_title(answer, 3) == "OTHER PATIENTS: 3 close cases"
    assert wording.format_outcome_counts(make_answer(CASE)) == ""


def test_labels_that_name_a_class_are_counted_apart_from_outcomes():
    texts = "Malignant", "malignant", "benign", "Nodule"
    hits = [make_hit(CASE, card_label=Label(text, "finding", "lesion")) for text in texts]
    hits.append(make_hit(CASE, card_label=Label("benign", "model", "lesion")))
    assert wording.format_outcome_counts(make_answer(CASE, *hits)) == (
        "Outcomes: 5 unknown (label only: 2 malignant, 1 benign)"
    )


def test_a_hit_of_unknown_closeness_is_counted_and_named_so():
    hit = make_hit(CASE, closeness=None)
    assert wording.format_closeness(hit) == "closeness unknown"
    assert "Closeness unknown" in wording.list_tile_facts(hit)
    title = wording.format_grid_title(make_answer(CASE, make_hit(CASE), hit), 2)
    assert title == "OTHER PATIENTS: 1 close case, 1 case of unknown closeness"


def test_a_petct_counts_the_diagnoses_of_whole_studies():
    petct, diagnosis = make_petct(CASE.centre), Label("NSCLC", "diagnosis", "study")
    answer = make_answer(petct, make_hit(petct, card_label=diagnosis), make_hit(petct))
    assert wording.format_outcome_counts(answer) == "Study diagnoses: 1 NSCLC, 1 unknown"


def test_a_label_states_its_source_and_scope():
    assert (
        wording.format_label(Label("Cyst", "finding", "lesion"))
        == "Cyst (reader's finding, lesion)"
    )
    confirmed = Label("NSCLC", "diagnosis", "study")
    assert wording.format_label(confirmed) == "NSCLC (confirmed diagnosis, whole study)"
    assert wording.format_label(None) == "No label"


def test_an_unknown_site_is_stated():
    assert wording.list_facts(make_lesion(CASE.box, site=""))["Site"] == "unknown"


def test_caution_is_for_answers_with_no_close_hit():
    far, near = make_hit(CASE, closeness=0.4), make_hit(CASE)
    assert wording.format_caution(make_answer(CASE, near, far)) == ""
    assert wording.format_caution(make_answer(CASE, far)) == wording.NONE_CLOSE
    assert wording.format_caution(make_answer(CASE)) == wording.NO_HITS

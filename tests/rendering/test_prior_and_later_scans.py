"""A prior and a hit's later scans, in words, pictures and DICOM objects."""

from copy import replace
from datetime import date

import numpy as np
import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.dicom.provenance import derive_instance_uid
from dicomnode.models import LaterScan, Prior
from dicomnode.rendering import dicom_objects, track_wording
from dicomnode.rendering.card import CARD_PX, draw_card
from dicomnode.rendering.display import Scene
from dicomnode.rendering.summary import draw_summary
from retrieval.geometry import Volume
from retrieval.tracking.growth import assess_change
from tests.rendering.factories import make_answer, make_hit, make_outlined_lesion
from tests.rendering.test_dicom_objects import (
    HIT_STUDY,
    PICTURE,
    QUERY_STUDY,
    encode_and_read,
    list_identifiers,
    list_selected_instances,
    make_case,
    make_header,
)
from tests.rendering.validators import list_dciodvfy_errors

LESION_HU, LESION_GREY = -300, 179  # in the lung window


def create_scene(diameter_mm, study=QUERY_STUDY):
    affine = np.eye(4)[[2, 1, 0, 3]]
    mask = np.linalg.norm(np.indices((81, 81, 81)) - 40, axis=0) <= diameter_mm / 2
    volume, stored = Volume(np.where(mask, LESION_HU, -900.0), affine), make_case(study)
    fields = {name: getattr(stored, name) for name in ("study_uid", "series_uid", "images")}
    return Scene(volume, None, make_outlined_lesion(volume, Volume(mask, affine), **fields))


EARLIER_STUDY = replace(QUERY_STUDY, uid="1.2.3.99", date="20230101")
EARLIER, CURRENT = create_scene(16, EARLIER_STUDY), create_scene(32)
GROWTH = assess_change(1000, 4000, 280)
PRIOR = Prior(EARLIER.case, date(2023, 1, 1), date(2023, 10, 8), GROWTH, is_automatic=True)
ANSWER = make_answer(CURRENT.case, prior=PRIOR)


def count_lesion_pixels(image):
    return int((np.abs(np.asarray(image, int) - LESION_GREY) <= 1).all(axis=-1).sum())


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (GROWTH, "grew, volume +300%, doubling time 140 days"),
        (assess_change(1000, 500, 280), "shrank, volume −50%"),
        (assess_change(1000, 1100, 280), "no measurable change"),
        (None, "not comparable, outlined in different ways"),
    ],
)
def test_comparison_states_the_change(change, expected):
    prior = replace(PRIOR, change=change, is_automatic=False)
    assert track_wording.format_comparison(prior, CURRENT.case) == (
        f"Compared with the prior of 2023-01-01, 9 months earlier (17 × 17 mm, 2.1 mL): {expected}."
    )


def test_prior_without_an_outline_is_not_comparable():
    prior = replace(PRIOR, case=replace(EARLIER.case, measurements=None), change=None)
    assert track_wording.format_comparison(prior, CURRENT.case).endswith(
        "not comparable, not outlined in both scans (automatic match, not reviewed)."
    )


def test_summary_shows_the_prior_on_the_left_at_the_same_scale():
    image = draw_summary(ANSWER, CURRENT, [], EARLIER)
    prior, current = (image.crop((left, 160, left + 324, 480)) for left in (16, 344))
    assert count_lesion_pixels(current) / count_lesion_pixels(prior) == pytest.approx(4, rel=0.2)
    reviewed = replace(ANSWER, prior=replace(PRIOR, is_automatic=False))
    assert draw_summary(reviewed, CURRENT, [], EARLIER) != image


def test_objects_state_the_comparison_and_stay_in_the_query_study(tmp_path):
    header, prior_image = make_header(QUERY_STUDY), EARLIER.case.images[0]
    kos = dicom_objects.build_answer_kos(ANSWER, header)
    summary = encode_and_read(dicom_objects.build_summary_instance(ANSWER, PICTURE, header))
    for text in (kos.ContentSequence[0].TextValue, summary.ImageComments):
        assert "doubling time 140 days (automatic match, not reviewed)" in text
        assert "No close case of another patient was found." in text
    assert prior_image.sop_instance_uid in kos.ContentSequence[0].TextValue
    series_uid = ANSWER.derive_series_uid("summary")
    assert list_selected_instances(kos)[1:] == [
        (QUERY_STUDY.uid, series_uid, derive_instance_uid(series_uid))
    ]
    assert summary.SourceImageSequence[0].ReferencedSOPInstanceUID == prior_image.sop_instance_uid
    assert summary.RelatedSeriesSequence[0].StudyInstanceUID == EARLIER_STUDY.uid
    assert list_dciodvfy_errors(kos, tmp_path) == list_dciodvfy_errors(summary, tmp_path) == []


def test_card_shows_later_scans_at_one_scale_and_identifies_none():
    first, *later = (create_scene(mm, HIT_STUDY) for mm in (16, 16, 32))
    scans = LaterScan(later[0].case, 45), LaterScan(later[1].case, 800)
    hit = make_hit(first.case, later_scans=scans)
    answer = make_answer(CURRENT.case, hit)
    card = draw_card(answer, hit, CURRENT, first, *later)
    assert card.size == (CARD_PX, CARD_PX)
    areas = [count_lesion_pixels(card.crop((x, 359, x + 72, 431))) for x in (388, 463, 538, 613)]
    assert 0 < areas[0] == areas[1] < areas[2] / 3 and areas[3] == 0
    instance = dicom_objects.build_card_instance(answer, hit, PICTURE, make_header(QUERY_STUDY))
    assert instance.ImageComments.endswith(
        "later scans: 17 × 17 mm after 45 days, 33 × 33 mm after 26 months"
    )
    encoded = encode_file(instance)
    assert not [value for value in list_identifiers(HIT_STUDY) if value.encode() in encoded]

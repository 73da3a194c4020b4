from itertools import permutations

import pytest

from dicomnode.imaging.pairing import select_ct, select_pet_ct
from dicomnode.imaging.series import assemble_series
from dicomnode.synthetic.datasets import derive_uid
from retrieval.geometry import Box
from tests.imaging.phantoms import STUDY, assemble_stack, make_ct, make_noise, make_pet

OTHER_FRAME_UID = derive_uid("another frame")


def make_ct_stack(number, slices=20, grid=None, **attributes):
    return assemble_stack(make_ct(make_noise(slices, **grid or {}), number, **attributes))


def make_pet_stack(number=20, **attributes):
    return assemble_stack(make_pet(20, number, **attributes))


def test_the_corrected_pet_is_paired_with_the_ct_in_its_frame():
    own, foreign, corrected = (
        make_ct_stack(1),
        make_ct_stack(2, FrameOfReferenceUID=OTHER_FRAME_UID),
        make_pet_stack(),
    )
    uncorrected = assemble_series(make_pet(20, 19, CorrectedImage=["DECY"])).stacks
    paired, notes = select_pet_ct([*uncorrected, foreign, corrected, own])
    assert (paired.ct, paired.pet, notes) == (own, corrected, ())


ALTERNATIVES = {
    "shorter": {"slices": 6},
    "reformatted": {"ImageType": ["DERIVED", "SECONDARY", "AXIAL"]},
    "thin": {"slices": 60, "grid": {"step_mm": 1}},
}


@pytest.mark.parametrize("alternative", ALTERNATIVES.values(), ids=ALTERNATIVES)
@pytest.mark.parametrize("numbers", [(1, 2), (2, 1)])
def test_the_ct_made_for_the_pet_is_preferred(alternative, numbers):
    own = make_ct_stack(numbers[0])
    assert (
        select_pet_ct([make_ct_stack(numbers[1], **alternative), own, make_pet_stack()])[0].ct
        == own
    )


def test_the_choice_among_equals_does_not_depend_on_their_order():
    stacks = [make_ct_stack(1), make_ct_stack(2), make_pet_stack(20), make_pet_stack(21)]
    [(paired, [note])] = {select_pet_ct(order) for order in permutations(stacks)}
    assert paired.pet.series_uid in note.text
    assert not note.problem


@pytest.mark.parametrize(
    ("ct_attributes", "pet_attributes", "reason"),
    [
        ({"FrameOfReferenceUID": OTHER_FRAME_UID}, {}, "shares its FrameOfReferenceUID"),
        ({"FrameOfReferenceUID": None}, {"FrameOfReferenceUID": None}, "is missing"),
        ({"grid": {"origin": (0, 0, 50)}}, {}, "covers it"),
    ],
)
def test_a_ct_that_may_not_be_aligned_is_never_paired(ct_attributes, pet_attributes, reason):
    paired, [note] = select_pet_ct(
        [make_ct_stack(1, **ct_attributes), make_pet_stack(**pet_attributes)]
    )
    assert paired is None
    assert note.problem
    assert reason in note.text


def test_a_pet_or_a_ct_alone_is_no_problem():
    assert select_pet_ct([make_ct_stack(1)]) == (None, ())
    assert [note.problem for note in select_pet_ct([make_pet_stack()])[1]] == [False]


def test_a_mark_gets_the_thinnest_complete_ct_that_contains_it():
    box, frame = Box((1, 1, 20), (4, 4, 26)), STUDY.frame_of_reference_uid
    thick, thin = make_ct_stack(1), make_ct_stack(2, 30, {"step_mm": 2})
    short = make_ct_stack(3, 24, {"step_mm": 1})
    images = make_ct(make_noise(40, step_mm=1), 4)
    with_gap = assemble_stack(images[:22] + images[23:])
    assert select_ct([thick, short, with_gap, thin, make_pet_stack()], frame, box) == thin
    assert select_ct([short, with_gap], frame, box) == short
    assert select_ct([thick], OTHER_FRAME_UID, box) is None
    assert select_ct([thick], frame, Box((1, 1, 200), (2, 2, 210))) is None


@pytest.mark.parametrize("numbers", [(2, 3), (3, 2)])
def test_a_pet_with_stated_corrections_is_preferred(numbers):
    stated, unstated = make_pet(4, numbers[0]), make_pet(8, numbers[1], CorrectedImage="")
    stacks = [assemble_stack(images) for images in (make_ct(), stated, unstated)]
    assert select_pet_ct(stacks)[0].pet is stacks[1]

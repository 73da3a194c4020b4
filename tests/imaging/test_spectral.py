"""Multi-energy CT: maps are skipped, and monoenergetic series rank last."""

import pytest

from dicomnode.dicom.building import build_dataset
from dicomnode.imaging.pairing import select_ct, select_pet_ct
from dicomnode.imaging.series import assemble_series
from retrieval.geometry import Box
from tests.imaging.phantoms import (
    ENHANCED_CT,
    assemble_stack,
    join_notes,
    make_ct,
    make_enhanced,
    make_noise,
    make_pet,
)

AXIAL = ["ORIGINAL", "PRIMARY", "AXIAL"]
MAP_TYPES = [
    "MAT_SPECIFIC",
    "MAT_REMOVED",
    "MAT_FRACTIONAL",
    "MAT_MODIFIED",
    "MAT_VALUE_BASED",
    "EFF_ATOMIC_NUM",
    "ELECTRON_DENSITY",
]


@pytest.mark.parametrize("rescale_type", ["HU", "US", None])
@pytest.mark.parametrize("map_type", MAP_TYPES)
def test_a_spectral_map_is_skipped_whatever_its_rescale_type(map_type, rescale_type):
    images = make_ct(ImageType=[*AXIAL, map_type], RescaleType=rescale_type)
    assembly = assemble_series(images)
    assert (assembly.stacks, [note.problem for note in assembly.notes]) == ((), [False])
    assert f"a spectral map, with ImageType {map_type}" in join_notes(images)


def test_an_enhanced_ct_keeps_only_its_frames_that_are_no_map():
    volume_type = ["DERIVED", "PRIMARY", "VOLUME", "NONE"]
    image = make_enhanced(make_ct(ImageType=[*volume_type, "MIXED"]), ENHANCED_CT)
    for index, groups in enumerate(image.PerFrameFunctionalGroupsSequence):
        frame_type = [*volume_type, "VMI" if index < 5 else "MAT_SPECIFIC"]
        groups.CTImageFrameTypeSequence = [build_dataset(FrameType=frame_type)]
    stack = assemble_stack([image])
    assert (len(stack.slices), stack.monoenergetic) == (5, True)


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": [*AXIAL, "VMI"]},
        {
            "MultienergyCTCharacteristicsSequence": [
                build_dataset(MonoenergeticEnergyEquivalent=40.0)
            ]
        },
    ],
    ids=["ImageType", "energy"],
)
def test_a_conventional_series_ranks_before_a_finer_monoenergetic_one(attributes):
    conventional = assemble_stack(
        make_ct(make_noise(4, step_mm=6), ImageType=["DERIVED", "PRIMARY", "AXIAL"])
    )
    monoenergetic = assemble_stack(make_ct(number=3, **attributes))
    pet_stack = assemble_stack(make_pet(8))
    frame, box = conventional.frame_of_reference_uid, Box((1, 1, 5), (3, 3, 9))
    assert select_ct([monoenergetic, conventional], frame, box) == conventional
    assert select_pet_ct([monoenergetic, conventional, pet_stack])[0].ct == conventional
    assert select_ct([monoenergetic], frame, box) == monoenergetic
    assert select_pet_ct([monoenergetic, pet_stack])[0].ct == monoenergetic

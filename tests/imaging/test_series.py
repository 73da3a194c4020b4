"""Which images of a series form which volumes."""

import random

import msgspec
import numpy as np
import pytest
from pydicom import Dataset

from dicomnode.imaging.model import SeriesAssembly
from dicomnode.imaging.series import assemble_series
from dicomnode.synthetic.datasets import derive_uid
from retrieval import InputError
from retrieval.geometry import Volume
from tests.imaging.phantoms import (
    ENHANCED_CT,
    LEGACY_CT,
    are_equal,
    assemble_stack,
    copy_with_new_uids,
    join_notes,
    list_problems,
    load_all_volumes,
    load_images,
    make_ct,
    make_enhanced,
    make_noise,
    number_instances,
    round_trip,
    set_attributes,
    set_pixels,
    set_raw_value,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CORONAL = [1, 0, 0, 0, 0, -1]


def make_second_phase(volume, **attributes):
    return number_instances(copy_with_new_uids(make_ct(volume), "later", **attributes), first=100)


def are_all_equal(actual, expected):
    return len(actual) == len(expected) and all(map(are_equal, actual, expected, strict=True))


def test_slices_are_ordered_by_position_alone():
    images = make_ct()
    random.Random(1).shuffle(images)
    assert are_equal(
        load_images(number_instances(set_attributes(images, SliceLocation=0))), make_noise()
    )


def test_the_result_does_not_depend_on_the_order_of_arrival():
    images = [
        *make_ct(),
        *make_second_phase(make_noise(seed=1)),
        *copy_with_new_uids(make_ct()[2:4], "again"),
    ]
    expected = assemble_series(images)
    for seed in range(5):
        random.Random(seed).shuffle(images)
        assert assemble_series(images) == expected


def test_an_assembly_round_trips_through_msgpack():
    assembly = assemble_series([*make_ct(), *copy_with_new_uids(make_ct()[:1], "again")])
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(assembly), type=SeriesAssembly) == assembly


def test_half_a_series_is_a_volume_and_the_rest_completes_it():
    images = make_ct()
    assert np.array_equal(load_images(images[:4]).voxels, make_noise().voxels[:4])
    assert assemble_series(images[4:] + images[:4]) == assemble_series(images)


@pytest.mark.parametrize("attributes", [{"AcquisitionNumber": 2}, {}], ids=["numbered", "not"])
def test_two_phases_at_the_same_positions_stay_apart(attributes):
    images = make_ct() + make_second_phase(make_noise(seed=1), **attributes)
    assert are_all_equal(load_all_volumes(images), [make_noise(), make_noise(seed=1)])
    assert [stack.phase for stack in assemble_series(images).stacks] == [0, 1]
    assert not assemble_series(images).notes


def test_phases_numbered_position_by_position_stay_apart():
    pairs = zip(make_ct(), make_second_phase(make_noise(seed=1)), strict=True)
    images = number_instances([image for pair in pairs for image in pair])
    assert are_all_equal(load_all_volumes(images), [make_noise(), make_noise(seed=1)])


@pytest.mark.parametrize("attributes", [{"AcquisitionNumber": 2}, {"AcquisitionTime": "1001"}])
def test_phases_whose_slices_fall_between_each_other_stay_apart(attributes):
    offset = make_noise(seed=1, origin=(0, 0, 1.5))
    assert are_all_equal(
        load_all_volumes(make_ct() + make_second_phase(offset, **attributes)),
        [make_noise(), offset],
    )


def test_one_pass_numbered_odd_then_even_stays_whole():
    images = make_ct()
    assert are_equal(load_images(number_instances(images[::2] + images[1::2])), make_noise())


@pytest.mark.parametrize("attributes", [{"AcquisitionNumber": 2}, {}], ids=["numbered", "not"])
@pytest.mark.parametrize("direction", [1, -1])
def test_slices_of_a_longer_phase_do_not_extend_a_shorter_one(attributes, direction):
    longer = make_noise(12, seed=1, origin=(0, 0, -6))
    later = number_instances(make_second_phase(longer, **attributes)[::direction], first=100)
    assert are_all_equal(load_all_volumes(make_ct() + later), [make_noise(), longer])


def test_a_slice_missing_from_one_phase_is_not_taken_from_the_other():
    images = make_ct() + make_second_phase(make_noise(seed=1))
    del images[3]
    assert [len(stack.slices) for stack in assemble_series(images).stacks] == [7, 8]
    assert "a slice is missing" in list_problems(images)[0]


def test_phases_that_differ_only_in_content_time_stay_apart():
    later = copy_with_new_uids(make_ct(make_noise(seed=1)), "later", ContentTime="100100")
    assert are_all_equal(
        load_all_volumes(later + make_ct(ContentTime="100000")), [make_noise(), make_noise(seed=1)]
    )


def test_two_reconstructions_in_one_series_stay_apart():
    sharp = copy_with_new_uids(make_ct(make_noise(seed=1)), "sharp", ConvolutionKernel="LUNG")
    assert are_all_equal(
        load_all_volumes(make_ct(ConvolutionKernel="B") + sharp), [make_noise(), make_noise(seed=1)]
    )


@pytest.mark.parametrize("numbers", ["11112222", "22221111", "31527486", "11121111"])
def test_a_stack_whose_acquisition_number_changes_stays_whole(numbers):
    images = make_ct()
    for image, number in zip(images, numbers, strict=True):
        image.AcquisitionNumber = number
    assert are_equal(load_images(images), make_noise())


def test_two_phases_of_two_slabs_each_are_two_volumes():
    images = make_ct() + make_second_phase(make_noise(seed=1))
    for index, image in enumerate(images):
        image.AcquisitionNumber = 1 + index // 4
    assert are_all_equal(load_all_volumes(images), [make_noise(), make_noise(seed=1)])


def test_slabs_that_share_their_end_slice_are_one_volume():
    images = make_ct()[:5] + make_second_phase(make_noise(), AcquisitionNumber=2)[4:]
    assert are_equal(load_images(images), make_noise())


def test_an_image_given_twice_counts_once():
    assert assemble_series(make_ct() + make_ct()[:2]) == assemble_series(make_ct())


@pytest.mark.parametrize(("count", "renumber"), [(1, False), (1, True), (8, False)])
def test_images_sent_again_under_new_uids_count_once_and_can_be_found(count, renumber):
    again = copy_with_new_uids(make_ct()[-count:], "again")
    images = make_ct() + (number_instances(again, first=50) if renumber else again)
    assert are_equal(load_images(images), make_noise())
    named = [
        i
        for stack_slice in assemble_stack(images).slices
        for i in (stack_slice.image, *stack_slice.twins)
    ]
    assert {image.sop_instance_uid for image in named} == {i.SOPInstanceUID for i in images}
    assert "repeats" in join_notes(images)
    assert not list_problems(images)


def test_indistinguishable_phases_are_rejected_and_never_mixed():
    with pytest.raises(InputError, match="no header tells their phases apart"):
        load_images(make_ct() + copy_with_new_uids(make_ct(make_noise(seed=1)), "later"))


NON_SLICES = {
    "scout": {
        "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"],
        "ImageOrientationPatient": CORONAL,
    },
    "scout that does not say so": {"ImageOrientationPatient": CORONAL},
    "dose sheet": {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
    "dose sheet without a place": {
        "ImageType": ["DERIVED", "SECONDARY", "OTHER"],
        "ImagePositionPatient": None,
        "RescaleSlope": None,
    },
    "secondary capture": {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.7"},
    "colour picture": {"SamplesPerPixel": 3},
    "MIP": {"ImageType": ["DERIVED", "SECONDARY", "MIP"]},
    "iodine map": {"RescaleType": "MGML"},
    "picture of another size": {"Rows": 64},
}


@pytest.mark.parametrize("attributes", NON_SLICES.values(), ids=NON_SLICES)
def test_a_non_slice_image_is_skipped(attributes):
    [non_slice] = copy_with_new_uids(make_ct()[:1], "intruder", InstanceNumber=0, **attributes)
    images = [non_slice, *make_ct()]
    [note] = assemble_series(images).notes
    assert are_equal(load_images(images), make_noise())
    assert (note.uid, note.problem) == (non_slice.SOPInstanceUID, False)


def test_a_series_of_scouts_or_of_bolus_tracking_has_no_volume():
    scouts = make_ct(ImageOrientationPatient=CORONAL)[:2]
    for images in (scouts, make_ct(ImagePositionPatient=[0, 0, 0])):
        assert not assemble_series(images).stacks
        assert "passed over" in join_notes(images)
        assert not list_problems(images)


def test_a_single_axial_slice_uses_slice_thickness():
    assert are_equal(
        load_images(make_ct()[:1]), Volume(make_noise().voxels[:1], make_noise().affine)
    )


def test_rounding_in_the_orientation_and_an_unrelated_thickness_change_nothing():
    images = make_ct(SliceThickness=5)
    for index, image in enumerate(images):
        tilt = (index % 3 - 1) * 1e-4
        image.ImageOrientationPatient = [1, tilt, 0, -tilt, 1, 0]
    assert are_equal(load_images(images), make_noise())


@pytest.mark.parametrize("sop_class", [ENHANCED_CT, LEGACY_CT])
def test_shuffled_frames_of_one_object_read_as_single_images_do(sop_class):
    images = make_ct(RescaleIntercept=-1024)
    for image, plane in zip(images, make_noise().voxels, strict=True):
        set_pixels(image, plane + 1024, "<u2")
    multi_frame = [round_trip(make_enhanced(images, sop_class, order=[3, 0, 7, 1, 6, 2, 5, 4]))]
    assert are_equal(load_images(multi_frame), make_noise())
    assert [stack_slice.image.frame for stack_slice in assemble_stack(multi_frame).slices] == [
        2,
        4,
        6,
        1,
        8,
        7,
        5,
        3,
    ]


def test_phases_within_one_object_follow_their_temporal_index():
    order = random.Random(0).sample(range(16), 16)
    multi_frame = make_enhanced(make_ct() + make_ct(make_noise(seed=1)), ENHANCED_CT, order)
    for index, groups in zip(order, multi_frame.PerFrameFunctionalGroupsSequence, strict=True):
        groups.FrameContentSequence = set_attributes(
            [Dataset()], TemporalPositionIndex=1 + index // 8
        )
    assert are_all_equal(
        load_all_volumes([round_trip(multi_frame)]), [make_noise(), make_noise(seed=1)]
    )


@pytest.mark.parametrize(("count", "reason"), [(9, "8 of 9 frames"), (10**9, "past the limit")])
def test_an_invalid_frame_count_is_a_problem(count, reason):
    [problem] = list_problems(
        set_attributes([make_enhanced(make_ct(), ENHANCED_CT)], NumberOfFrames=count)
    )
    assert reason in problem


@pytest.mark.parametrize(
    ("keyword", "text"),
    [
        ("SliceThickness", b""),
        ("SliceThickness", b"thin"),
        ("InstanceNumber", b"one "),
        ("AcquisitionNumber", b"1.5x"),
        ("ImageType", b""),
        ("SpecificCharacterSet", b"ISO IR 192"),
        ("PatientName", b"M\xfcller^Synthetic"),
    ],
)
def test_a_malformed_optional_value_is_ignored(keyword, text):
    images = make_ct()
    set_raw_value(images[2], keyword, text)
    assert are_equal(load_images(images), make_noise())
    assert not assemble_series(images).notes


@pytest.mark.parametrize(
    ("keyword", "text"),
    [
        ("RescaleIntercept", b""),
        ("RescaleSlope", b"one "),
        ("RescaleSlope", b"0 "),
        ("PixelSpacing", b"1.0,1.0 "),
        ("PixelSpacing", b"0\\0 "),
        ("ImagePositionPatient", b"0\\0\\nan "),
        ("ImageOrientationPatient", b"1\\0\\0\\1\\0\\0 "),
        ("Rows", b"\xff\xff"),
    ],
)
def test_a_malformed_required_value_is_a_problem_that_names_it(keyword, text):
    images = make_ct()
    set_raw_value(images[0], keyword, text)
    [note] = assemble_series(images).notes
    assert (note.uid, note.problem) == (images[0].SOPInstanceUID, True)
    assert note.text.startswith(keyword)
    assert len(assemble_stack(images).slices) == 7


def test_a_fault_of_every_image_is_one_problem_of_the_series():
    images = make_ct(RescaleIntercept=None)
    [note] = assemble_series(images).notes
    assert note.uid == images[0].SeriesInstanceUID
    assert "8 images" in note.text


def test_a_series_without_one_frame_of_reference_is_still_a_volume():
    scrambled = make_ct()
    for index, image in enumerate(scrambled):
        image.FrameOfReferenceUID = derive_uid("frame", index)
    for images in (scrambled, make_ct(FrameOfReferenceUID=None)):
        assert are_equal(load_images(images), make_noise())
        assert assemble_stack(images).frame_of_reference_uid == ""


def test_no_headers_give_an_empty_assembly():
    assert assemble_series([]) == SeriesAssembly((), ())


def test_scattered_slices_with_deviant_headers_stay_in_their_stack():
    images = make_ct(make_noise(16), AcquisitionNumber=1)
    set_attributes(images[2::4], AcquisitionNumber=None)
    assert len(assemble_stack(images).slices) == 16


def test_phases_that_differ_only_in_their_contrast_agent_stay_apart():
    images = make_ct()
    assert (
        len(
            assemble_series(
                [*images, *copy_with_new_uids(images, "later", ContrastBolusAgent="I")]
            ).stacks
        )
        == 2
    )

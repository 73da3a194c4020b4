"""Marks that depend on the images they name: for geometry, frame of reference or phase."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from pydicom import uid

from dicomnode.annotations.model import Annotation
from dicomnode.annotations.placement import place_marks
from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.building import build_dataset
from dicomnode.rendering.content import build_sop_reference
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box
from tests.annotations import drawing
from tests.annotations.drawing import BALL, OTHER_BALL

ENHANCED_UID, SLICE_COUNT = "1.2.3.99", drawing.SHAPE[0]


def reference_slice(index):
    return drawing.make_sop_reference(drawing.get_ct()[index])


def make_segmentation(voxels, make_reference=reference_slice, kind="BINARY"):
    """Return a SEG whose frames have both a plane position and a source image."""
    segmentation = drawing.make_seg(voxels, kind)
    for groups in segmentation.PerFrameFunctionalGroupsSequence:
        index = int(groups.PlanePositionSequence[0].ImagePositionPatient[2]) // 2
        groups.DerivationImageSequence = [
            build_dataset(SourceImageSequence=[make_reference(index)])
        ]
    return segmentation


def make_structure_set(box, make_reference=reference_slice):
    structure_set = drawing.make_rtstruct(("GTV", "GTV", drawing.make_contours(box)))
    contours = structure_set.ROIContourSequence[0].ContourSequence
    for contour, index in zip(contours, drawing.get_slice_indices(box), strict=True):
        contour.ContourImageSequence = [make_reference(index)]
    return structure_set


def remove_positions(segmentation):
    for groups in segmentation.PerFrameFunctionalGroupsSequence:
        del groups.PlanePositionSequence
    return segmentation


def regenerate_frame_of_reference(instance):
    for element in instance.iterall():
        if element.keyword in ("FrameOfReferenceUID", "ReferencedFrameOfReferenceUID"):
            element.value = "1.2.3.4"
    return instance


def list_problems(placement):
    assert not placement.lesions
    return [note.text for note in placement.notes if note.problem]


@pytest.mark.parametrize(
    "make_mark",
    [
        lambda: make_segmentation(drawing.make_mask(BALL)),
        lambda: make_structure_set(BALL),
        lambda: build_report(drawing.get_ct(), BALL, as_3d=True),
    ],
    ids=["SEG", "RTSTRUCT", "SCOORD3D"],
)
def test_a_generated_frame_of_reference_is_accepted_where_the_geometry_fits(make_mark):
    document = regenerate_frame_of_reference(make_mark())
    assert drawing.find_boxes(document) == [BALL]
    assert drawing.place_objects(document, images=[]).pending_marks


@pytest.mark.parametrize("shift_mm", [(0, 0, 1), (0, 0, 4), (10, 0, 0)], ids=str)
def test_another_frame_of_reference_with_other_geometry_is_a_problem(shift_mm):
    segmentation = regenerate_frame_of_reference(make_segmentation(drawing.make_mask(BALL)))
    for groups in segmentation.PerFrameFunctionalGroupsSequence:
        plane = groups.PlanePositionSequence[0]
        plane.ImagePositionPatient = np.add(plane.ImagePositionPatient, shift_mm).tolist()
    [problem] = list_problems(drawing.place_objects(segmentation))
    assert "frame of reference" in problem


@pytest.mark.parametrize("seed", range(6))
def test_frames_without_a_position_give_the_same_lesions_as_with_one(seed):
    generator = np.random.default_rng(seed)
    lows = np.add(generator.integers((2, 2, 2), (50, 48, 34), (8, 3)), (0, 0, 0.5))
    voxels = drawing.make_mask(*(Box(low, low + generator.integers(1, 12, 3) + 1) for low in lows))
    kind = ("BINARY", "LABELMAP", "FRACTIONAL")[seed % 3]
    expected = drawing.find_boxes(make_segmentation(voxels, kind=kind))
    assert expected
    assert drawing.find_boxes(remove_positions(make_segmentation(voxels, kind=kind))) == expected


def test_frames_without_a_position_are_stored_and_wait_for_their_images():
    segmentation = remove_positions(make_segmentation(drawing.make_mask(BALL)))
    annotation = read_annotation(segmentation)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(annotation), type=Annotation) == annotation
    document = drawing.make_sr(
        drawing.make_group(
            drawing.make_image_item(segmentation, "CONTAINS"), finding=drawing.NODULE
        )
    )
    placement = drawing.place_objects(segmentation, document, images=drawing.get_ct()[:10])
    assert (len(placement.pending_marks), placement.lesions, placement.notes) == (1, (), ())
    [lesion] = drawing.place_objects(segmentation, document).lesions
    assert (lesion.box, lesion.finding) == (BALL, "Nodule")


def test_source_images_may_be_listed_once_in_the_order_of_the_frames():
    segmentation = remove_positions(drawing.make_seg(drawing.make_mask(BALL)))
    segmentation.SourceImageSequence = list(
        map(reference_slice, drawing.get_slice_indices(BALL)[::-1])
    )
    assert drawing.find_boxes(segmentation) == [BALL]


def test_frames_without_a_position_must_cover_their_source_images():
    cropped = remove_positions(make_segmentation(drawing.make_mask(BALL)[:, :40, :40]))
    [problem] = list_problems(drawing.place_objects(cropped))
    assert "Rows x Columns is (40, 40)" in problem
    reoriented = remove_positions(make_segmentation(drawing.make_mask(BALL)))
    derivation = reoriented.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0]
    derivation.SourceImageSequence[0].SpatialLocationsPreserved = "REORIENTED_ONLY"
    for segmentation in (reoriented, remove_positions(drawing.make_seg(drawing.make_mask(BALL)))):
        [note] = read_annotation(segmentation).notes
        assert note.problem and "neither a plane position" in note.text


def reference_frames(*frame_numbers):
    item = build_sop_reference(uid.EnhancedCTImageStorage, ENHANCED_UID)
    if frame_numbers:
        item.ReferencedFrameNumber = list(frame_numbers)
    return item


def place_on_enhanced_ct(document, phase_count=2):
    [stack] = drawing.assemble_stacks(drawing.get_ct())
    image = replace(stack.slices[0].image, sop_instance_uid=ENHANCED_UID)
    stacks = []
    for phase in range(phase_count):
        numbered = enumerate(stack.slices, phase * SLICE_COUNT + 1)
        slices = tuple(replace(s, image=replace(image, frame=number)) for number, s in numbered)
        stacks.append(replace(stack, phase=phase, slices=slices))
    return place_marks(
        [read_annotation(drawing.round_trip(document))], stacks, None, {ENHANCED_UID}
    )


def make_surface(make_reference):
    faces = [
        drawing.make_scoord3d("POLYGON", [(*xy, z) for xy in drawing.get_corners(OTHER_BALL)])
        for z in (19, 29)
    ]
    source = drawing.make_image_item(drawing.get_ct()[0], "CONTAINS")
    source.ReferencedSOPSequence = [make_reference(12)]
    return drawing.make_sr(drawing.make_group(*faces, source))


def make_structure_set_with_listed_frames(make_reference):
    structure_set = drawing.make_rtstruct(("GTV", "GTV", drawing.make_contours(OTHER_BALL)))
    series = build_dataset(ContourImageSequence=list(map(make_reference, range(SLICE_COUNT))))
    structure_set.ReferencedFrameOfReferenceSequence = [
        build_dataset(
            FrameOfReferenceUID=drawing.STUDY.frame_of_reference_uid,
            RTReferencedStudySequence=[build_dataset(RTReferencedSeriesSequence=[series])],
        )
    ]
    return structure_set


WRITERS = {
    "SEG": lambda make_reference: make_segmentation(drawing.make_mask(OTHER_BALL), make_reference),
    "SEG without positions": lambda make_reference: remove_positions(
        make_segmentation(drawing.make_mask(OTHER_BALL), make_reference)
    ),
    "RTSTRUCT": lambda make_reference: make_structure_set(OTHER_BALL, make_reference),
    "RTSTRUCT, frames listed by series": make_structure_set_with_listed_frames,
    "SCOORD3D": make_surface,
}


@pytest.mark.parametrize("phase", [0, 1])
@pytest.mark.parametrize("writer", WRITERS)
def test_the_referenced_frame_number_selects_the_phase(writer, phase):
    document = WRITERS[writer](lambda index: reference_frames(phase * SLICE_COUNT + index + 1))
    [lesion] = place_on_enhanced_ct(document).lesions
    assert (lesion.phase, lesion.box) == (phase, OTHER_BALL)


@pytest.mark.parametrize("writer", WRITERS)
def test_without_a_frame_number_several_phases_are_a_problem(writer):
    [problem] = list_problems(place_on_enhanced_ct(WRITERS[writer](lambda _: reference_frames())))
    assert "ReferencedFrameNumber" in problem or "names no frame" in problem


def test_one_phase_needs_no_frame_number_and_both_phases_select_none():
    [lesion] = place_on_enhanced_ct(WRITERS["SEG"](lambda _: reference_frames()), 1).lesions
    assert lesion.box == OTHER_BALL
    on_both = WRITERS["SEG"](lambda index: reference_frames(index + 1, SLICE_COUNT + index + 1))
    assert len(list_problems(place_on_enhanced_ct(on_both))) == 1

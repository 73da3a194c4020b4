"""Whether a lesion and its finding come from a reader or a model."""

import pytest
from pydicom import uid

from dicomnode.dicom.building import build_dataset
from dicomnode.rendering.content import CodedEntry, build_content_item
from tests.annotations import drawing
from tests.annotations.drawing import BALL, OTHER_BALL

PERSON, DEVICE = CodedEntry("121006", "DCM", "Person"), CodedEntry("121007", "DCM", "Device")


def make_segmentation(algorithm_type, finding=drawing.MASS):
    segmentation = drawing.make_seg(drawing.make_mask(BALL), finding=finding)
    segmentation.SegmentSequence[0].SegmentAlgorithmType = algorithm_type
    return segmentation


def make_context(*observer_types):
    return [drawing.make_code_item("121005", observer_type) for observer_type in observer_types]


def make_algorithm():
    return build_content_item(
        "HAS CONCEPT MOD", "TEXT", CodedEntry("111001", "DCM", "Algorithm Name"), TextValue="Net"
    )


def list_sources(*documents):
    return [
        (lesion.source, lesion.finding_source)
        for lesion in drawing.place_objects(*documents).lesions
    ]


@pytest.mark.parametrize(
    ("algorithm_type", "expected"),
    [("AUTOMATIC", "model"), ("SEMIAUTOMATIC", "reader"), ("MANUAL", "reader"), ("", "reader")],
)
def test_the_algorithm_type_gives_the_source_of_segments_and_rois(algorithm_type, expected):
    structure_set = drawing.make_rtstruct(("GTV", "GTV", drawing.make_contours(BALL)))
    structure_set.StructureSetROISequence[0].ROIGenerationAlgorithm = algorithm_type
    for document in (make_segmentation(algorithm_type), structure_set):
        assert list_sources(document) == [(expected, expected)]


@pytest.mark.parametrize(
    ("make_root_context", "make_group_context", "expected"),
    [
        (list, list, "reader"),
        (lambda: make_context(DEVICE), list, "model"),
        (lambda: make_context(PERSON, DEVICE), list, "reader"),
        (lambda: make_context(PERSON), lambda: make_context(DEVICE), "model"),
        (lambda: make_context(DEVICE), lambda: make_context(PERSON), "reader"),
        (list, lambda: [make_algorithm()], "model"),
        (lambda: make_context(PERSON), lambda: [make_algorithm()], "reader"),
    ],
)
def test_the_nearest_observer_gives_the_source_of_a_report(
    make_root_context, make_group_context, expected
):
    group = drawing.make_group(
        *drawing.make_rectangles(BALL), *make_group_context(), finding=drawing.NODULE
    )
    assert list_sources(drawing.make_sr(*make_root_context(), group)) == [(expected, expected)]


@pytest.mark.parametrize(
    "attributes",
    [
        {"SOPClassUID": uid.ChestCADSRStorage},
        {"AuthorObserverSequence": [build_dataset(ObserverType="DEV")]},
    ],
    ids=["CAD", "author"],
)
def test_a_reports_header_may_say_that_a_device_made_it(attributes):
    document = drawing.make_sr(
        drawing.make_group(*drawing.make_rectangles(BALL), finding=drawing.NODULE)
    )
    document.update(build_dataset(**attributes))
    assert list_sources(document) == [("model", "model")]


@pytest.mark.parametrize(("finding", "expected"), [(None, "model"), (drawing.NODULE, "reader")])
def test_a_readers_mark_confirms_a_lesion_but_not_the_models_finding(finding, expected):
    groups = [
        drawing.make_group(*drawing.make_rectangles(box), finding=finding)
        for box in (BALL, OTHER_BALL)
    ]
    sources = list_sources(make_segmentation("AUTOMATIC"), drawing.make_sr(*groups))
    assert sources == [("reader", expected), ("reader", "reader")]


@pytest.mark.parametrize(
    ("algorithm_type", "observer", "finding", "expected"),
    [
        ("AUTOMATIC", PERSON, drawing.MASS, "model"),
        ("AUTOMATIC", PERSON, None, "model"),
        ("AUTOMATIC", PERSON, drawing.NODULE, "reader"),
        ("MANUAL", DEVICE, drawing.MASS, "reader"),
    ],
)
def test_a_report_that_only_repeats_a_segment_has_its_source(
    algorithm_type, observer, finding, expected
):
    segmentation = make_segmentation(algorithm_type)
    group = drawing.make_group(drawing.make_image_item(segmentation, "CONTAINS"), finding=finding)
    document = drawing.make_sr(*make_context(observer), group)
    assert list_sources(segmentation, document) == [(expected, expected)]

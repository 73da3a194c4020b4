"""Damaged and oversized objects."""

import random
from io import BytesIO

import pytest
from pydicom import dcmread

from dicomnode.annotations import limits
from dicomnode.annotations.placement import place_marks
from dicomnode.annotations.reader import read_annotation
from dicomnode.rendering.content import build_content_item
from tests.annotations import drawing
from tests.annotations.drawing import BALL

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDS = 100
OBJECTS = {
    "SR": lambda: drawing.make_sr(
        drawing.make_group(*drawing.make_rectangles(BALL)[:3], finding=drawing.NODULE),
        drawing.make_group(
            drawing.make_measurement(
                drawing.make_scoord3d("POLYLINE", [(42, 46, 24), (54, 46, 24)])
            )
        ),
    ),
    "SEG": lambda: drawing.make_seg(drawing.make_mask(BALL)[:, :29, :30]),
    "label map": lambda: drawing.make_seg(drawing.make_mask(BALL)[:, :15, :15], "LABELMAP"),
    "RTSTRUCT": lambda: drawing.make_rtstruct(("GTV", "GTV", drawing.make_contours(BALL))),
    "GSPS": lambda: drawing.make_gsps(
        {10: [drawing.make_graphic("CIRCLE", [(0.25, 0.3), (0.4, 0.3)], "DISPLAY")]}
    ),
}
EXTREME_NUMBERS = [0, -1, 1, 2, 7, 1e-30, 9e4, 65535, 1e30, float("nan"), float("inf")]


def corrupt_values(data, rng):
    corrupt = dcmread(BytesIO(data))
    for element in rng.sample(list(corrupt.iterall()), 2):
        values = list(element.value) if element.VM > 1 else [element.value]
        values[rng.randrange(len(values))] = rng.choice(EXTREME_NUMBERS)
        options = [None, values, values, values[1:], rng.choice(EXTREME_NUMBERS), "x", b"\1\2\3"]
        try:
            element.value = rng.choice(options)
        except TypeError, ValueError, OverflowError:
            element.clear()
    return corrupt


def corrupt_bytes(data, rng):
    corrupt = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        corrupt[rng.randrange(400, len(data))] = rng.choice(b"\0\xff\x7f\\-.09e")
    try:
        return dcmread(BytesIO(corrupt))
    except Exception:  # it would be refused before it reached a reader
        return dcmread(BytesIO(data))


@pytest.mark.parametrize("kind", OBJECTS)
def test_a_damaged_object_gives_lesions_or_a_reason(kind):
    file, rng = BytesIO(), random.Random(kind)
    OBJECTS[kind]().save_as(file, enforce_file_format=True)
    stacks, images = (
        drawing.assemble_stacks(drawing.get_ct()),
        {image.SOPInstanceUID: image for image in drawing.get_ct()},
    )
    for damage in [corrupt_values, corrupt_bytes] * (ROUNDS // 2):
        annotation = read_annotation(damage(file.getvalue(), rng))
        placement = place_marks([annotation], stacks, images.__getitem__, set(images))
        assert placement.lesions or placement.pending_marks or placement.notes or annotation.notes


def assert_refused(instance, reason):
    annotation = read_annotation(instance)
    assert not annotation.marks
    assert [(note.problem, reason in note.text) for note in annotation.notes] == [(True, True)]


def test_deep_nesting_is_refused():
    content = drawing.make_group(*drawing.make_rectangles(BALL))
    for _ in range(2000):
        content = build_content_item("CONTAINS", "CONTAINER", None, ContentSequence=[content])
    assert_refused(drawing.make_sr(content), "levels of nesting")


def test_a_huge_segmentation_is_refused_before_decoding():
    segmentation = OBJECTS["SEG"]()
    segmentation.Rows = segmentation.Columns = 60_000
    assert_refused(segmentation, "pixels in a frame")


def test_a_corrupt_sequence_is_not_mistaken_for_a_text_report():
    document = drawing.make_sr()
    document.add_new("ContentSequence", "OB", b"\1\2")
    assert_refused(document, "damaged")


@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        *(("SR", limit) for limit in ("content items", "marks", "figures", "points")),
        *(("SEG", limit) for limit in ("frames", "pixels to decode", "pixels around its lesions")),
        ("RTSTRUCT", "points"),
    ],
)
def test_each_limit_is_enforced(kind, limit, monkeypatch):
    monkeypatch.setitem(limits.LIMITS, limit, 1)
    assert_refused(drawing.round_trip(OBJECTS[kind]()), limit)

"""Lesions are measured by their drawn 3D outline, or else by a segmented one."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from dicomnode.annotations.model import Annotation
from dicomnode.annotations.outlines import build_mask, pack_contour
from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.building import encode_file
from dicomnode.indexing.lesion_analysis import LesionAnalyser
from dicomnode.indexing.lesion_merging import LesionCollector
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.maintenance.status import get_status
from dicomnode.search.lesions import iterate_lesions
from dicomnode.storage.diagnostics import get_diagnostics
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval import Box, InputError, Volume, measure_mask
from tests.annotations import drawing
from tests.annotations.drawing import BALL, OTHER_BALL

BALL_VOLUME_MM3 = np.pi / 6 * np.prod(BALL.widths)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ct")
    for image in drawing.get_ct():
        (directory / image.SOPInstanceUID).write_bytes(encode_file(image))
    return InstanceReader(directory, {path.name: path.name for path in directory.iterdir()}, {})


def measure_objects(reader, *objects):
    stacks = drawing.assemble_stacks(drawing.get_ct())
    collector = LesionCollector(stacks, reader, reader.files, LesionAnalyser(reader))
    annotations = [read_annotation(drawing.round_trip(dataset)) for dataset in objects]
    return [lesion.case.measurements for lesion in collector.collect_lesions(annotations)]


def make_line_report():
    line = drawing.make_scoord("POLYLINE", [(12, 20), (28, 20)], 10)
    return drawing.make_sr(drawing.make_group(line))


@pytest.mark.parametrize("flipped", [False, True])
def test_a_segment_is_measured_voxel_for_voxel(reader, flipped):
    voxels = drawing.make_mask(BALL) & ~drawing.make_mask(Box((19, 17, 0), (40, 24, 23)))
    expected = measure_mask(drawing.get_volume(), voxels)
    [actual] = measure_objects(
        reader, drawing.make_seg(voxels, flipped=flipped), make_line_report()
    )
    assert msgspec.structs.astuple(actual)[:5] == pytest.approx(
        (expected.long_axis_mm, expected.short_axis_mm, 2 * voxels.sum(), expected.mean_hu, False)
    )


def test_a_rotated_segment_keeps_every_voxel(reader):
    voxels = (drawing.get_volume().voxels > 0) & drawing.make_mask(BALL)
    segmentation = drawing.make_seg(voxels)
    [orientation] = segmentation.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence
    orientation.ImageOrientationPatient = [0.96, -0.28, 0, 0.28, 0.96, 0]
    [actual] = measure_objects(reader, segmentation)
    assert actual.volume_mm3 == pytest.approx(2 * voxels.sum())


def test_a_segment_on_one_slice_has_that_thickness(reader):
    segmentation = drawing.make_seg(drawing.make_mask(Box((18, 18, 19), (22, 23, 21))))
    [actual] = measure_objects(reader, segmentation)
    assert (actual.volume_mm3, actual.mean_hu) == pytest.approx((4 * 5 * 2, 30))


def test_each_component_of_an_roi_is_measured_without_its_holes(reader):
    hole = Box((16, 16, 17), (24, 24, 23))
    contours = [c for box in (BALL, BALL, hole, OTHER_BALL) for c in drawing.make_contours(box)]
    first, second = measure_objects(reader, drawing.make_rtstruct(("GTV", "GTV", contours)))
    assert first.volume_mm3 == pytest.approx(np.prod(BALL.widths) - np.prod(hole.widths), rel=0.01)
    assert second.volume_mm3 == pytest.approx(np.prod(OTHER_BALL.widths), rel=0.01)
    assert second.long_axis_mm == pytest.approx(np.hypot(12, 12), abs=0.2)


def test_oblique_contours_keep_their_volume_and_must_be_parallel():
    angles = np.linspace(0, 2 * np.pi, 5000, endpoint=False)
    circle = np.column_stack([10 * np.cos(angles), 10 * np.sin(angles), 0 * angles])
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    sections = [pack_contour(np.add(circle, (0, 0, z)) @ rotation + 900) for z in (0, 3, 6)]
    mask = build_mask(sections, ())
    assert measure_mask(mask, mask).volume_mm3 == pytest.approx(np.pi * 100 * 9, rel=0.01)
    with pytest.raises(InputError, match="not parallel"):
        build_mask([*sections, pack_contour(circle + 900)], ())


def test_sections_survive_the_catalogue_encoding():
    structure_set = drawing.make_rtstruct(("GTV", "GTV", drawing.make_contours(BALL)))
    for dataset in (structure_set, drawing.make_seg(drawing.make_mask(BALL))):
        annotation = read_annotation(drawing.round_trip(dataset))
        assert annotation.marks[0].sections
        encoded = msgspec.msgpack.encode(annotation)
        assert msgspec.msgpack.decode(encoded, type=Annotation) == annotation


@pytest.mark.parametrize("kind", ["point", "line", "rectangles"])
def test_other_marks_are_segmented(reader, kind):
    graphics = {
        "point": [drawing.make_scoord("POINT", [(20, 20)], 10)],
        "line": [drawing.make_scoord("POLYLINE", [(12, 20), (28, 20)], 10)],
        "rectangles": drawing.make_rectangles(BALL),
    }[kind]
    [actual] = measure_objects(reader, drawing.make_sr(drawing.make_group(*graphics)))
    assert actual.is_segmented_by_node
    assert actual.long_axis_mm == pytest.approx(16, abs=2)
    assert actual.volume_mm3 == pytest.approx(BALL_VOLUME_MM3, rel=0.25)


def test_evicted_slices_are_not_read(reader):
    uids = [image.SOPInstanceUID for image in drawing.get_ct()]
    evicted_uids = frozenset(uids[:5] + uids[16:])
    files = reader.files | dict.fromkeys(evicted_uids, "missing")
    [actual] = measure_objects(
        replace(reader, files=files, evicted=evicted_uids), make_line_report()
    )
    assert actual.volume_mm3 == pytest.approx(BALL_VOLUME_MM3, rel=0.25)


def test_lesions_are_listed_with_measurements_or_null(node):
    voxels = np.where(drawing.get_volume().voxels > 0, 30, -850)
    study = SyntheticStudy.from_name("measured")
    images = build_ct_series(Volume(voxels, drawing.AFFINE), study)
    node.send(*images, build_report(images, BALL, Box((44, 6, 17), (52, 14, 23))))
    ball, lung = iterate_lesions(node.store, study.uid)
    assert ball["long_axis_mm"] == pytest.approx(16, abs=2)
    assert ball["volume_mm3"] == pytest.approx(BALL_VOLUME_MM3, rel=0.25)
    assert (lung["long_axis_mm"], lung["volume_mm3"]) == (None, None)
    with node.store.read() as txn:
        [diagnostic] = get_diagnostics(txn, f"study {study.uid}")
    assert "without measurements: no lesion could be outlined" in diagnostic.text
    assert not get_status(node.store).problems

"""Marks that other software wrote, and marks on real scans."""

import csv
from functools import cache

import numpy as np
import pytest
from pydicom import dcmread

from dicomnode.annotations.reader import read_annotation
from dicomnode.synthetic.datasets import build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box, Volume
from tests import prerequisites
from tests.annotations import drawing

pytestmark = pytest.mark.filterwarnings("ignore")

SYBIL = Box((-7.4, -6.5, 1173), (14.2, 11.8, 1189))
MARK_COUNTS = {
    "ohif-sr-axial.dcm": 8,
    "ohif-sr-coronal-mpr.dcm": 5,
    "dcmjs/sample-sr.dcm": 1,
    "dcmjs/structured_report.dcm": 6,
    "highdicom/sr_document.dcm": 0,
    "highdicom/sr_document_with_multiple_groups.dcm": 1,
    "prostatex-point/sr.dcm": 0,
    "weasis-kos/kos-1.dcm": 0,
}


@cache
def read_directory(directory):
    return [dcmread(path) for path in sorted(prerequisites.require_data(directory).glob("*.dcm"))]


def read_sample(path):
    return dcmread(prerequisites.require_data(path))


@pytest.mark.parametrize("name", MARK_COUNTS)
def test_each_sample_is_read_or_skipped(name):
    annotation = read_annotation(read_sample(f"marks/{name}"))
    assert len(annotation.marks) == MARK_COUNTS[name]
    assert annotation.marks or annotation.notes
    assert not any(note.problem for note in annotation.notes)


def test_eight_rectangles_are_one_nodule():
    [lesion] = drawing.place_objects(
        read_sample("ct/nlst-sybil/sr.dcm"), images=read_directory("ct/nlst-sybil/ct")
    ).lesions
    assert lesion.box.iou(SYBIL) > 0.98
    assert (lesion.site, len(lesion.tracking_uids)) == ("lung", 8)


@pytest.mark.parametrize("name", ["ohif-sr-axial.dcm", "ohif-sr-coronal-mpr.dcm"])
def test_ohifs_tools_on_one_nodule_are_one_lesion(name):
    [box] = drawing.find_boxes(
        read_sample(f"marks/{name}"), images=read_directory("ct/nlst-sybil/ct")
    )
    assert box.iou(SYBIL) > 0.4


def test_a_planning_systems_gtv():
    [box] = drawing.find_boxes(
        read_sample("ct/ibsi-lung/rtstruct.dcm"), images=read_directory("ct/ibsi-lung/ct")
    )
    assert box.low + box.high == pytest.approx((-124.7, -29.9, -50.9, -27, 66.8, 27.1), abs=0.1)


def test_a_segmentation_on_the_pet_grid_gives_lesions_on_the_ct():
    ct, pet, [seg] = (
        read_directory(f"petct/acrin-nsclc-042/{name}") for name in ("ct", "pet", "seg")
    )
    mass, other = drawing.place_objects(seg, images=ct + pet).lesions
    assert {mass.series_uid, other.series_uid} == {ct[0].SeriesInstanceUID}
    assert np.all(np.less(mass.box.low, (-40, -26, -99)) & np.less((-40, -26, -99), mass.box.high))


def test_a_mark_picks_the_phase_it_was_drawn_on():
    images = read_directory("ct/hcc-two-phases")
    by_uid = {image.SOPInstanceUID: image for image in images}
    for stack in drawing.assemble_stacks(images):
        phase = [by_uid[stack_slice.image.sop_instance_uid] for stack_slice in stack.slices]
        square = [(150, 200), (200, 200), (200, 250), (150, 250)]
        document = drawing.make_sr(
            drawing.make_group(*(drawing.make_scoord("POLYLINE", square, k, phase) for k in (4, 5)))
        )
        assert [x.phase for x in drawing.place_objects(document, images=images).lesions] == [
            stack.phase
        ]


@pytest.mark.parametrize("as_3d", [False, True])
def test_lidc_boxes_round_trip_through_a_report(as_3d):
    import nibabel

    directory = prerequisites.require_data("lidc-nodules")
    for row in list(csv.DictReader((directory / "lesions.csv").read_text().splitlines()))[::40]:
        scan = nibabel.load(directory / row["image"])
        affine = np.diag([-1, -1, 1, 1]) @ scan.affine[:, [2, 1, 0, 3]]
        images = build_ct_series(Volume(np.asarray(scan.dataobj).T, affine), drawing.STUDY)
        box = Box(*([float(row[f"{axis}_{end}"]) for axis in "xyz"] for end in ("min", "max")))
        [actual] = drawing.find_boxes(build_report(images, box, as_3d=as_3d), images=images)
        assert actual.low + actual.high == pytest.approx(box.low + box.high, abs=0.05)

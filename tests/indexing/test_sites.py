"""A lesion's site comes from the scan, unless a mark or an organ segmentation names it."""

import numpy as np
import pytest
from scipy import ndimage

from dicomnode.labels import lesion_reviews
from dicomnode.maintenance.status import get_status
from dicomnode.rendering.content import CodedEntry
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval import Box, InputError
from retrieval.cases.nifti import read_nifti
from tests.annotations import drawing
from tests.annotations.drawing import BALL, OTHER_BALL
from tests.prerequisites import require_data

RENAL_TUMOUR = Box((34.47, -11.63, 1313), (87.82, 47.65, 1364))
GREAT_VESSELS = 13


def find_aorta_box(patient):
    """Return the box of the descending aorta's section, at 40% of the labelled height."""
    labels = read_nifti(require_data(f"organs/labels/{patient}.nii.gz"))
    points_mm = labels.to_mm(np.argwhere(labels.voxels == GREAT_VESSELS))
    level_mm = np.quantile(points_mm[:, 2], 0.15, method="nearest")
    plane = labels.crop(Box((-999, -999, level_mm), (999, 999, level_mm)))
    regions, _ = ndimage.label(plane.voxels == GREAT_VESSELS)
    boxes = (
        Box.from_points(plane.to_mm(np.argwhere(regions == n))) for n in np.unique(regions)[1:]
    )
    return max(boxes, key=lambda box: box.centre[1]).padded(1.5)


def test_the_scan_gives_the_site_and_a_coded_site_overrules_it(node):
    study = SyntheticStudy.from_name("renal")
    images = build_ct_series(read_nifti(require_data("organs/images/KiTS-00045.nii.gz")), study)
    node.send(*images, build_report(images, RENAL_TUMOUR, site=""))
    [inferred] = node.list_lesions(study)
    assert (inferred.case.site, inferred.case.side) == ("kidney", "left")
    assert inferred.case.measurements.density == ""
    drawn = node.search_similar(images[0].SeriesInstanceUID, box=RENAL_TUMOUR.padded(1)).query
    assert (drawn.site, drawn.box) == ("kidney", RENAL_TUMOUR.padded(1))
    assert drawn.measurements.long_axis_mm == pytest.approx(58, abs=10)

    node.send(build_report(images, RENAL_TUMOUR, site="Liver", number=101))
    [coded] = node.list_lesions(study)
    assert (coded.case.site, coded.case.side, coded.id) == ("liver", "", inferred.id)


def test_an_organ_segmentation_names_the_site_of_the_lesions_in_it(node):
    images = drawing.get_ct()
    node.send(*images, build_report(images, BALL, OTHER_BALL, site=""))
    assert [lesion.case.site for lesion in node.list_lesions(drawing.STUDY)] == ["lung", "lung"]
    around_ball = drawing.make_mask(BALL.padded(9)) & ~drawing.make_mask(BALL)
    kidney = CodedEntry("64033007", "SCT", "Kidney")
    segmentation = drawing.make_seg(around_ball, label="kidney_left", finding=kidney)
    segmentation.SeriesInstanceUID, segmentation.PatientID = "1.2.3.99", images[0].PatientID
    node.send(segmentation)
    inside, outside = (lesion.case for lesion in node.list_lesions(drawing.STUDY))
    assert (inside.site, inside.side, outside.site) == ("kidney", "left", "lung")


def test_an_uncoded_caliper_across_the_aorta_is_no_lesion_until_overruled(node):
    study, aorta = SyntheticStudy.from_name("aorta"), find_aorta_box("LIDC-IDRI-0018")
    images = build_ct_series(read_nifti(require_data("organs/images/LIDC-IDRI-0018.nii.gz")), study)
    caliper = build_report(images, aorta, finding="", site="", as_line=True)
    node.send(*images, caliper)
    message = "a mark is no lesion: it spans a normal great vessel"
    assert not node.list_lesions(study)
    assert f"{caliper.SOPInstanceUID}: {message}" in get_status(node.store).passed_over
    with pytest.raises(InputError, match=message):
        node.search_similar(caliper.SOPInstanceUID)

    uid = caliper.SOPInstanceUID
    [review] = lesion_reviews.overrule_dismissal(node.store, [study.uid], uid, "test")
    node.wait_until_idle()
    assert node.search_similar(uid).query.mark_lines
    lesion_reviews.undo_review(node.store, study.uid, review.id, "test")
    node.wait_until_idle()
    assert not node.list_lesions(study)

    node.send(build_report(images, aorta, finding="Mass", site="", as_line=True, number=101))
    assert [lesion.finding for lesion in node.list_lesions(study)] == ["Mass"]

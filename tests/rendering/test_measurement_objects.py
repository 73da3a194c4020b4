from dataclasses import replace
from io import BytesIO

import highdicom
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import EnhancedCTImageStorage, ImplicitVRLittleEndian
from scipy.spatial.transform import Rotation

from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.building import encode_file
from dicomnode.dicom.provenance import MANUFACTURER, is_answer_object
from dicomnode.imaging.series import assemble_series
from dicomnode.rendering.measurement_objects import build_report, build_segmentation
from dicomnode.synthetic import reports
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from retrieval.errors import InputError
from retrieval.geometry import Volume
from tests.rendering.factories import make_answer, make_lesion, make_outlined_lesion
from tests.rendering.validators import list_dciodvfy_errors, run_dsrdump

AXIAL_STEPS = np.array([(0, 0, 2.0), (0, 0.8, 0), (0.7, 0, 0)])
ORIENTATIONS = {
    "axial": AXIAL_STEPS,
    "tilted": Rotation.from_euler("x", 20, degrees=True).apply(AXIAL_STEPS),
    "coronal": np.array([(0, 2.0, 0), (0, 0, -0.8), (0.7, 0, 0)]),
}
BUILDERS = pytest.mark.parametrize("build", [build_report, build_segmentation])


class MeasuredScan:
    """A CT of an off-centre ellipsoid, and an answer for it. Rows times Columns is odd."""

    def __init__(self, steps=AXIAL_STEPS):
        affine = np.eye(4)
        affine[:3] = np.column_stack([*steps, (-20, -18, -15)])
        grid = Volume(np.zeros((15, 45, 51)), affine)
        points_mm = grid.to_mm(np.moveaxis(np.indices(grid.voxels.shape), 0, -1))
        offsets = (points_mm - grid.to_mm((8, 18, 30))) / (10, 6, 7)
        self.mask = np.linalg.norm(offsets, axis=-1) <= 1
        self.volume = Volume(np.where(self.mask, -35, -900).astype(np.int16), affine)
        self.images = build_ct_series(self.volume, SyntheticStudy.from_name("Müller"))
        [self.stack] = assemble_series(self.images).stacks
        self.case = make_outlined_lesion(self.volume, self.mask, side="right")
        self.answer = make_answer(self.case)

    def build_object(self, build):
        return dcmread(BytesIO(encode_file(build(self.answer, self.stack, self.images[0]))))


@pytest.fixture(scope="module")
def scan():
    return MeasuredScan()


@BUILDERS
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_objects_are_valid_and_reproducible(build, orientation, tmp_path):
    scan = MeasuredScan(ORIENTATIONS[orientation])
    instance = scan.build_object(build)
    assert list_dciodvfy_errors(instance, tmp_path) == []
    assert encode_file(instance) == encode_file(scan.build_object(build))
    for keyword in ("PatientID", "PatientName", "StudyInstanceUID"):
        assert instance[keyword].value == scan.images[0][keyword].value
    assert (instance.ContentDate, instance.ContentTime) == ("20250304", "050607")
    assert "Automatic" in instance.SeriesDescription


def test_the_report_holds_the_measurements_of_a_device(scan, tmp_path):
    instance = scan.build_object(build_report)
    assert "Device" in run_dsrdump(instance, tmp_path)
    assert instance.VerificationFlag == "UNVERIFIED"
    content = highdicom.sr.srread(BytesIO(encode_file(instance))).content
    assert content[0].template_id == "1500"
    [group] = content.get_image_measurement_groups()
    measurements = {item.name.meaning: item for item in group.get_measurements()}
    measured = scan.case.measurements
    assert {name: item.value for name, item in measurements.items()} == pytest.approx(
        {
            "Long axis": measured.long_axis_mm,
            "Short axis": measured.short_axis_mm,
            "Volume": round(measured.volume_mm3),
            "Attenuation Coefficient": -35,
        },
        abs=0.05,
    )
    [site] = group.finding_sites
    assert (site.value.meaning, site.laterality.meaning) == ("Lung", "Right")
    [line] = measurements["Long axis"].referenced_coordinates
    uid = line.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID
    [image] = (image for image in scan.images if image.SOPInstanceUID == uid)
    ends_mm = highdicom.spatial.ImageToReferenceTransformer.for_image(image)(line.value)
    assert ends_mm == pytest.approx(np.array(measured.long_axis_ends_mm), abs=1e-3)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_the_segmentation_is_the_outline_on_its_source_images(orientation):
    scan = MeasuredScan(ORIENTATIONS[orientation])
    segmentation = highdicom.seg.Segmentation.from_dataset(scan.build_object(build_segmentation))
    indices = np.flatnonzero(scan.mask.any(axis=(1, 2)))
    uids = [scan.images[index].SOPInstanceUID for index in indices]
    pixels = segmentation.get_pixels_by_source_instance(uids, combine_segments=True)
    assert np.array_equal(pixels, scan.mask[indices])
    assert segmentation.NumberOfFrames == len(indices)
    assert segmentation.FrameOfReferenceUID == scan.images[0].FrameOfReferenceUID
    assert segmentation.SegmentSequence[0].SegmentAlgorithmType == "AUTOMATIC"


@BUILDERS
def test_frames_of_a_multi_frame_image_are_referenced(scan, build, tmp_path):
    def convert_to_frame(number, stack_slice):
        fields = {"sop_class_uid": EnhancedCTImageStorage, "sop_instance_uid": "1.2.3"}
        return replace(stack_slice, image=replace(stack_slice.image, **fields, frame=number))

    slices = tuple(convert_to_frame(*item) for item in enumerate(scan.stack.slices, 1))
    instance = build(scan.answer, replace(scan.stack, slices=slices), scan.images[0])
    assert list_dciodvfy_errors(instance, tmp_path) == []
    elements = list(instance.iterall())
    assert {e.value for e in elements if e.keyword == "ReferencedSOPInstanceUID"} == {"1.2.3"}
    assert 9 in {e.value for e in elements if e.keyword == "ReferencedFrameNumber"}


@BUILDERS
@pytest.mark.parametrize(
    "changes", [{}, {"Manufacturer": "A PACS"}, {"SOPInstanceUID": "1.2", "SeriesInstanceUID": "3"}]
)
def test_a_rewritten_object_is_recognized_and_holds_no_mark(scan, build, changes):
    instance, file = scan.build_object(build), BytesIO()
    instance.update(changes)
    instance.private_block(0x0009, "A PACS", create=True).add_new(1, "LO", "routed")
    instance.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    instance.save_as(file)
    forwarded = dcmread(BytesIO(file.getvalue()))
    assert is_answer_object(forwarded)
    assert read_annotation(forwarded).marks == ()


def test_a_readers_report_in_our_series_is_a_mark(scan):
    report = reports.build_report(scan.images, scan.case.box)
    report.SeriesInstanceUID = scan.answer.derive_series_uid("sr")
    report.Manufacturer = MANUFACTURER
    assert read_annotation(report).marks


@BUILDERS
def test_a_lesion_without_an_outline_has_no_such_object(scan, build):
    answer = make_answer(make_lesion(scan.case.box))
    assert answer.list_derived_kinds() == ["summary"]
    with pytest.raises(InputError, match="no outline"):
        build(answer, scan.stack, scan.images[0])

"""Boxes as a TID 1500 measurement report, as a viewer would save it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.uid import Comprehensive3DSRStorage, ComprehensiveSRStorage

from dicomnode.dicom.building import add_file_meta, build_dataset
from dicomnode.imaging.model import ImageReference
from dicomnode.rendering.content import (
    CodedEntry,
    build_code_sequence,
    build_content_item,
    build_evidence_sequence,
    build_image_item,
    build_root_container,
)
from dicomnode.synthetic.datasets import SyntheticStudy, derive_uid
from retrieval.geometry import Box

_SNOMED = {
    "lesion": "52988006",
    "nodule": "27925004",
    "mass": "4147007",
    "lung": "39607008",
    "liver": "10200004",
    "kidney": "64033007",
}
_REPORT = CodedEntry("126000", "DCM", "Imaging Measurement Report")
_LANGUAGE = CodedEntry("121049", "DCM", "Language of Content Item and Descendants")
_OBSERVER_TYPE = CodedEntry("121005", "DCM", "Observer Type")
_DEVICE_UID = CodedEntry("121012", "DCM", "Device Observer UID")
_PROCEDURE = CodedEntry("121058", "DCM", "Procedure reported")
_MEASUREMENTS = CodedEntry("126010", "DCM", "Imaging Measurements")
_GROUP = CodedEntry("125007", "DCM", "Measurement Group")
_TRACKING_NAME = CodedEntry("112039", "DCM", "Tracking Identifier")
_TRACKING_UID = CodedEntry("112040", "DCM", "Tracking Unique Identifier")
_FINDING = CodedEntry("121071", "DCM", "Finding")
_SITE = CodedEntry("363698007", "SCT", "Finding Site")
_REGION = CodedEntry("111030", "DCM", "Image Region")
_SURFACE = CodedEntry("121231", "DCM", "Volume Surface")
_SOURCE_SERIES = CodedEntry("121232", "DCM", "Source series for segmentation")
_SOURCE = CodedEntry("121112", "DCM", "Source of Measurement")
_ENGLISH = CodedEntry("en-US", "RFC5646", "English (United States)")
_DEVICE = CodedEntry("121007", "DCM", "Device")
_CT = CodedEntry("25045-6", "LN", "CT unspecified body region")
_LONG_AXIS = CodedEntry("103339001", "SCT", "Long axis")


@dataclass(frozen=True, eq=False)
class _ImagePlane:
    """An image's geometry. The columns of `axes` are the steps in mm across, down and out of it."""

    image: ImageReference
    frame_of_reference_uid: str
    corner_mm: NDArray[np.float64]  # the outer corner, from which SCOORD counts
    axes: NDArray[np.float64]

    @classmethod
    def from_dataset(cls, image: Dataset) -> Self:
        across, down = np.array(image.ImageOrientationPatient, dtype=float).reshape(2, 3)
        row_mm, column_mm = map(float, image.PixelSpacing)
        axes = np.column_stack([across * column_mm, down * row_mm, np.cross(across, down)])
        corner = np.array(image.ImagePositionPatient, dtype=float) - axes @ (0.5, 0.5, 0)
        reference = ImageReference(image.SeriesInstanceUID, image.SOPClassUID, image.SOPInstanceUID)
        return cls(reference, image.FrameOfReferenceUID, corner, axes)

    def project_box(self, box: Box) -> Box:
        """Return the box's extent in columns, rows and mm out of the plane."""
        return Box.from_points(np.linalg.solve(self.axes, (box.corners - self.corner_mm).T).T)

    def build_graphic_item(
        self, relationship: str, name: CodedEntry, points: list[tuple[float, float]], as_3d: bool
    ) -> Dataset:
        """Return the content item for a path of (column, row) points."""
        item = build_content_item(relationship, "SCOORD3D" if as_3d else "SCOORD", name)
        item.GraphicType = "POLYGON" if as_3d and points[0] == points[-1] else "POLYLINE"
        if as_3d:
            points_mm = np.array(points) @ self.axes[:, :2].T + self.corner_mm
            item.GraphicData = points_mm.ravel().tolist()
            item.ReferencedFrameOfReferenceUID = self.frame_of_reference_uid
        else:
            item.GraphicData = np.ravel(points).tolist()
            item.ContentSequence = [build_image_item("SELECTED FROM", self.image)]
        return item


def build_report(
    images: Sequence[Dataset],
    *boxes: Box,
    finding: str = "Lesion",
    site: str = "Lung",
    as_3d: bool = False,
    as_line: bool = False,
    number: int = 100,
) -> Dataset:
    """Return a report that marks each box on the single-frame `images` of one series.

    A box becomes a rectangle on each image that cuts it, or with `as_line` one long axis on the
    central image. `as_3d` writes SCOORD3D instead of SCOORD. An empty `finding` or `site` is
    omitted. UIDs are derived from the study and the series `number`; see `get_tracking_uid`.
    """
    planes = [_ImagePlane.from_dataset(image) for image in images]
    document = _read_study(images[0]).build_series_header("SR", number, "Synthetic measurements")
    document.SOPInstanceUID = derive_uid(str(document.SeriesInstanceUID), "report")
    labels = [_build_code_item("CONTAINS", _FINDING, _get_code(finding))] if finding else []
    if site:
        labels.append(_build_code_item("HAS CONCEPT MOD", _SITE, _get_code(site)))
    build_graphics = _build_long_axis if as_line else _build_rectangles
    groups = []
    for index, box in enumerate(boxes):
        name, uid = f"Lesion {index + 1}", get_tracking_uid(document, index)
        tracking = [
            build_content_item("HAS OBS CONTEXT", "TEXT", _TRACKING_NAME, TextValue=name),
            build_content_item("HAS OBS CONTEXT", "UIDREF", _TRACKING_UID, UID=uid),
        ]
        graphics = build_graphics(planes, box, as_3d)
        groups.append(_build_container(_GROUP, [*tracking, *labels, *graphics]))
    content = [
        _build_code_item("HAS CONCEPT MOD", _LANGUAGE, _ENGLISH),
        _build_code_item("HAS OBS CONTEXT", _OBSERVER_TYPE, _DEVICE),
        build_content_item("HAS OBS CONTEXT", "UIDREF", _DEVICE_UID, UID=derive_uid("device")),
        _build_code_item("HAS CONCEPT MOD", _PROCEDURE, _CT),
        _build_container(_MEASUREMENTS, groups),
    ]
    evidence = build_evidence_sequence(document.StudyInstanceUID, (plane.image for plane in planes))
    document.update(build_root_container(_REPORT, "1500", content))
    document.SOPClassUID = Comprehensive3DSRStorage if as_3d else ComprehensiveSRStorage
    document.InstanceNumber = 1
    document.ContentDate, document.ContentTime = document.StudyDate or "20240101", "120000"
    document.CompletionFlag, document.VerificationFlag = "COMPLETE", "UNVERIFIED"
    document.PerformedProcedureCodeSequence = []
    document.ReferencedPerformedProcedureStepSequence = []
    document.CurrentRequestedProcedureEvidenceSequence = evidence
    return add_file_meta(document)


def get_tracking_uid(document: Dataset, index: int = 0) -> str:
    """Return the Tracking UID that `build_report` gave to the box at `index` in `document`."""
    return derive_uid(str(document.SOPInstanceUID), index)


def _read_study(image: Dataset) -> SyntheticStudy:
    keywords = {
        "uid": "StudyInstanceUID",
        "frame_of_reference_uid": "FrameOfReferenceUID",
        "patient_id": "PatientID",
        "patient_name": "PatientName",
        "accession": "AccessionNumber",
        "issuer": "IssuerOfPatientID",
        "sex": "PatientSex",
        "birth_date": "PatientBirthDate",
        "date": "StudyDate",
        "description": "StudyDescription",
    }
    return SyntheticStudy(**{name: str(image.get(key) or "") for name, key in keywords.items()})


def _get_code(meaning: str) -> CodedEntry:
    if meaning.lower() in _SNOMED:
        return CodedEntry(_SNOMED[meaning.lower()], "SCT", meaning)
    return CodedEntry(derive_uid(meaning)[-8:], "99SYNTHETIC", meaning)


def _build_container(name: CodedEntry, content: list[Dataset]) -> Dataset:
    return build_content_item(
        "CONTAINS", "CONTAINER", name, ContinuityOfContent="SEPARATE", ContentSequence=content
    )


def _build_code_item(relationship: str, name: CodedEntry, value: CodedEntry) -> Dataset:
    code_sequence = build_code_sequence(value)
    return build_content_item(relationship, "CODE", name, ConceptCodeSequence=code_sequence)


def _find_central_plane(planes: list[_ImagePlane], box: Box) -> _ImagePlane:
    return min(planes, key=lambda plane: abs(plane.project_box(box).centre[2]))


def _build_rectangles(planes: list[_ImagePlane], box: Box, as_3d: bool) -> list[Dataset]:
    extents = [(plane, plane.project_box(box)) for plane in planes]
    intersecting = [plane for plane, extent in extents if extent.low[2] <= 0 <= extent.high[2]]
    items, name = [], _SURFACE if as_3d else _REGION
    for plane in intersecting or [_find_central_plane(planes, box)]:
        extent = plane.project_box(box)
        (left, top, _), (right, bottom, _) = extent.low, extent.high
        path = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        items.append(plane.build_graphic_item("CONTAINS", name, path, as_3d))
    if as_3d:
        series_uid = planes[0].image.series_uid
        items.append(build_content_item("CONTAINS", "UIDREF", _SOURCE_SERIES, UID=series_uid))
    return items


def _build_long_axis(planes: list[_ImagePlane], box: Box, as_3d: bool) -> list[Dataset]:
    plane = _find_central_plane(planes, box)
    extent = plane.project_box(box)
    (left, top, _), (right, bottom, _), (column, row, _) = extent.low, extent.high, extent.centre
    width_mm, height_mm, _ = extent.widths * np.linalg.norm(plane.axes, axis=0)
    is_wide = width_mm >= height_mm
    path = [(left, row), (right, row)] if is_wide else [(column, top), (column, bottom)]
    value = build_dataset(
        NumericValue=f"{max(width_mm, height_mm):.2f}",
        MeasurementUnitsCodeSequence=build_code_sequence(CodedEntry("mm", "UCUM", "millimeter")),
    )
    line = plane.build_graphic_item("INFERRED FROM", _SOURCE, path, as_3d)
    item = build_content_item("CONTAINS", "NUM", _LONG_AXIS, MeasuredValueSequence=[value])
    item.ContentSequence = [line]
    return [item]

"""Builds the TID 1500 SR and the SEG that hold the query lesion's automatic measurements.

As in `dicom_objects`, the same arguments give the same bytes, and highdicom sees only placeholders.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from highdicom import AlgorithmIdentificationSequence, seg, sr
from highdicom.color import CIELabColor
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.provenance import (
    MANUFACTURER,
    MEASUREMENT_MODEL_NAME,
    derive_instance_uid,
    derive_uid_from,
)
from dicomnode.imaging import layout
from dicomnode.imaging.model import ImageReference, Stack
from dicomnode.models import Answer, LesionCase, LesionMeasurements, MeasurementKind
from dicomnode.rendering.content import build_evidence_sequence
from dicomnode.rendering.dicom_objects import (
    PLACEHOLDER_UID,
    build_identity_arguments,
    build_placeholder_image,
    file_in_study,
    format_series_title,
)
from dicomnode.rendering.outline import sample_mask
from dicomnode.rendering.theme import MARK_COLOUR
from retrieval.errors import InputError
from retrieval.geometry import Point, Volume

_SERIES_NUMBERS = {"sr": 9004, "seg": 9005}
_OBJECT_VERSION = "1"  # not the package's, which would change an object's bytes under its UID
_DEVICE_UID = derive_uid_from("", "device")
_MAX_OUT_OF_PLANE_MM = 0.5
_CT_IMAGE_CLASS = "1.2.840.10008.5.1.4.1.1.2"

_LESION = Code("52988006", "SCT", "Lesion")
_ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_LONG_AXIS = Code("103339001", "SCT", "Long axis")
_SHORT_AXIS = Code("103340004", "SCT", "Short axis")
_VOLUME = Code("118565006", "SCT", "Volume")
_ATTENUATION = Code("112031", "DCM", "Attenuation Coefficient")
_MEAN = Code("373098007", "SCT", "Mean")
_COMMENT = Code("121106", "DCM", "Comment")
_MM = Code("mm", "UCUM", "millimeter")
_MM3 = Code("mm3", "UCUM", "cubic millimeter")
_HU = Code("[hnsf'U]", "UCUM", "Hounsfield unit")
_DEVICE = sr.CodedConcept("121007", "DCM", "Device")
_CT_PROCEDURE = Code("25045-6", "LN", "CT unspecified body region")
_ALGORITHM_FAMILY = Code("123110", "DCM", "Artificial Intelligence")
_SITES = {
    "lung": Code("39607008", "SCT", "Lung"),
    "liver": Code("10200004", "SCT", "Liver"),
    "kidney": Code("64033007", "SCT", "Kidney"),
    "spleen": Code("78961009", "SCT", "Spleen"),
    "bone": Code("272673000", "SCT", "Bone"),
    "lymph node": Code("59441001", "SCT", "Lymph node"),
    "adrenal": Code("23451007", "SCT", "Adrenal gland"),
    "pancreas": Code("15776009", "SCT", "Pancreas"),
    "brain": Code("12738006", "SCT", "Brain"),
}
_SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}


def build_report(answer: Answer, stack: Stack, header: Dataset) -> Dataset:
    """Return the SR of the query lesion, which lies in `stack`. `header` is of an image in it."""
    case, measured = _require_measurements(answer)
    image, coordinates = _locate_long_axis(stack, measured.long_axis_ends_mm, case.centre)
    source = sr.SourceImageForRegion(
        image.sop_class_uid,
        build_placeholder_image(image).SOPInstanceUID,
        None if image.frame is None else [image.frame],
    )
    graphic_type = "POLYLINE" if len(coordinates) > 1 else "POINT"
    location = sr.CoordinatesForMeasurement(graphic_type, coordinates, source)
    measurements = [
        sr.Measurement(
            _LONG_AXIS, round(measured.long_axis_mm, 1), _MM, referenced_coordinates=[location]
        ),
        sr.Measurement(_SHORT_AXIS, round(measured.short_axis_mm, 1), _MM),
        sr.Measurement(_VOLUME, round(measured.volume_mm3), _MM3),
        sr.Measurement(_ATTENUATION, round(measured.mean_hu), _HU, derivation=_MEAN),
    ]
    site = _SITES.get(case.site)
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(*_get_tracking_identifiers(answer)),
        finding_type=_LESION,
        finding_sites=[sr.FindingSite(site, _SIDES.get(case.side))] if site else None,
        algorithm_id=sr.AlgorithmIdentification(MEASUREMENT_MODEL_NAME, _OBJECT_VERSION),
        measurements=measurements,
    )
    comment = sr.TextContentItem(_COMMENT, "Automatic, unverified", "CONTAINS")
    group[0].ContentSequence.append(comment)  # which OHIF prints beside the line
    device = sr.DeviceObserverIdentifyingAttributes(
        _DEVICE_UID, manufacturer_name=MANUFACTURER, model_name=MEASUREMENT_MODEL_NAME
    )
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(_DEVICE, device))
    report = sr.ComprehensiveSR(
        [build_placeholder_image(image)],
        sr.MeasurementReport(context, _CT_PROCEDURE, [group]),
        is_complete=True,
        manufacturer_model_name=MEASUREMENT_MODEL_NAME,
        **_build_identity(answer, "sr"),
    )
    report.ContinuityOfContent = "SEPARATE"
    title = format_series_title(answer, "Automatic measurements, unverified")
    return file_in_study(report, header, answer, title)


def build_segmentation(answer: Answer, stack: Stack, header: Dataset) -> Dataset:
    """Return the query lesion's outline as a SEG on the slices of `stack`."""
    case, measured = _require_measurements(answer)
    frames = _resample_mask(stack, case.outline.to_volume()) if case.outline else {}
    if not frames:
        raise InputError("the lesion's outline lies on no slice of its series")
    tracking_uid, tracking_id = _get_tracking_identifiers(answer)
    site = _SITES.get(case.site)
    description = seg.SegmentDescription(
        1,
        tracking_id,
        _ABNORMAL_STRUCTURE,
        _LESION,
        "AUTOMATIC" if measured.is_segmented_by_node else "SEMIAUTOMATIC",
        AlgorithmIdentificationSequence(MEASUREMENT_MODEL_NAME, _ALGORITHM_FAMILY, _OBJECT_VERSION),
        tracking_uid=tracking_uid,
        tracking_id=tracking_id,
        anatomic_regions=[site] if site else None,
        display_color=CIELabColor.from_rgb(*MARK_COLOUR),
    )
    sources = [_build_source_image(stack, index) for index in frames]
    segmentation = seg.Segmentation(
        sources,
        np.stack(list(frames.values())),
        "BINARY",
        [description],
        manufacturer_model_name=MEASUREMENT_MODEL_NAME,
        software_versions=_OBJECT_VERSION,
        device_serial_number="0",
        content_label="AUTOMATIC",
        content_description="Automatic lesion outline, unverified",
        **_build_identity(answer, "seg"),
    )
    _replace_source_references(segmentation, stack, sources, list(frames))
    organization_uid = derive_uid_from(segmentation.SOPInstanceUID, "dimensions")
    for item in (*segmentation.DimensionOrganizationSequence, *segmentation.DimensionIndexSequence):
        item.DimensionOrganizationUID = organization_uid
    title = format_series_title(answer, "Automatic outline, unverified")
    return file_in_study(segmentation, header, answer, title)


def _require_measurements(answer: Answer) -> tuple[LesionCase, LesionMeasurements]:
    if answer.query.kind != "lesion" or answer.query.measurements is None:
        raise InputError("the query case has no outline, and so no measurements")
    return answer.query, answer.query.measurements


def _build_identity(answer: Answer, kind: MeasurementKind) -> dict[str, Any]:
    series_uid = answer.derive_series_uid(kind)
    uid = derive_instance_uid(series_uid)
    return build_identity_arguments(series_uid, _SERIES_NUMBERS[kind], uid, 1)


def _get_tracking_identifiers(answer: Answer) -> tuple[str, str]:
    """Return the Tracking UID and Tracking ID that join the SR's group to the SEG's segment."""
    return derive_uid_from(answer.kos_uid, "tracking"), f"{answer.subject or 'Lesion'} (automatic)"


def _locate_long_axis(
    stack: Stack, ends_mm: Sequence[Point], centre_mm: Point
) -> tuple[ImageReference, NDArray[np.float64]]:
    """Return an image and the axis's ends on it as (column, row).

    The axis is axial, so it crosses the slices of any other stack: then return the centre.
    """
    normal, depths_mm = layout.compute_normal(stack.orientation), layout.compute_depths(stack)
    points_mm = np.reshape(ends_mm, (-1, 3))
    if not len(points_mm) or np.ptp(points_mm @ normal) > _MAX_OUT_OF_PLANE_MM:
        points_mm = np.array([centre_mm])
    index = int(np.abs(depths_mm - points_mm[0] @ normal).argmin())
    plane = Volume(np.zeros((1, 1, 1)), layout.compute_slice_affine(stack, index))
    points_px = plane.to_indices(points_mm)[:, :0:-1] + 0.5
    return stack.slices[index].image, points_px.clip(0, (stack.columns, stack.rows))


def _resample_mask(stack: Stack, mask: Volume) -> dict[int, NDArray[np.bool_]]:
    """Return `mask` at the pixel centres of each slice that it covers, by slice index."""
    frames, shape = {}, (1, stack.rows, stack.columns)
    for index in range(len(stack.slices)):
        plane = Volume(np.zeros(shape, bool), layout.compute_slice_affine(stack, index))
        corners = plane.to_indices(mask.bounds.corners)
        if not corners[:, 0].min() <= 0 <= corners[:, 0].max():
            continue
        region = plane.crop(mask.bounds)  # a view, so filling it fills `plane`
        pixels = np.moveaxis(np.indices(region.voxels.shape), 0, -1)
        region.voxels[:] = sample_mask(mask, region.to_mm(pixels)) >= 0.5
        if region.voxels.any():
            frames[index] = plane.voxels[0]
    return frames


def _build_source_image(stack: Stack, index: int) -> Dataset:
    """Return a single-frame placeholder with the geometry of slice `index`, even of a frame."""
    placeholder = ImageReference(PLACEHOLDER_UID, _CT_IMAGE_CLASS, f"{PLACEHOLDER_UID}.{index}")
    image = build_placeholder_image(placeholder)
    geometry = build_dataset(
        Modality="CT",
        FrameOfReferenceUID=PLACEHOLDER_UID,
        Rows=stack.rows,
        Columns=stack.columns,
        ImageOrientationPatient=list(map(format_number_as_ds, stack.orientation)),
        ImagePositionPatient=list(map(format_number_as_ds, stack.slices[index].position)),
        PixelSpacing=list(map(format_number_as_ds, stack.pixel_spacing)),
        SliceThickness=format_number_as_ds(stack.thickness_mm or layout.compute_step_mm(stack)),
    )
    image.update(geometry)
    return image


def _replace_source_references(
    segmentation: Dataset, stack: Stack, sources: list[Dataset], indices: list[int]
) -> None:
    """Make `segmentation` reference the slices of `stack` at `indices` in place of `sources`."""
    images = {
        source.SOPInstanceUID: stack.slices[index].image
        for source, index in zip(sources, indices, strict=True)
    }
    for frame in segmentation.PerFrameFunctionalGroupsSequence:
        [reference] = frame.DerivationImageSequence[0].SourceImageSequence
        image = images[reference.ReferencedSOPInstanceUID]
        reference.ReferencedSOPClassUID = image.sop_class_uid
        reference.ReferencedSOPInstanceUID = image.sop_instance_uid
        if image.frame is not None:
            reference.ReferencedFrameNumber = image.frame
    [study] = build_evidence_sequence(stack.study_uid, images.values())
    for series in study.ReferencedSeriesSequence:
        series.ReferencedInstanceSequence = series.pop("ReferencedSOPSequence").value
    segmentation.ReferencedSeriesSequence = study.ReferencedSeriesSequence
    segmentation.pop("SourceImageSequence", None)  # optional, and repeats the frames' references
    segmentation.FrameOfReferenceUID = stack.frame_of_reference_uid or PLACEHOLDER_UID

"""Marks in an RT Structure Set: the ROIs that are tumours, contour by contour."""

from collections import defaultdict
from dataclasses import replace

from pydicom import Dataset

from dicomnode.annotations import references, semantics, shapes
from dicomnode.annotations.collector import MarkCollector, require_items
from dicomnode.annotations.limits import check_limit
from dicomnode.annotations.outlines import pack_contour
from dicomnode.annotations.references import EvidenceIndex, ReferencedInstance, read_references
from dicomnode.annotations.semantics import ANATOMY, AUXILIARY, MarkDescription, read_code
from dicomnode.dicom.values import get_integer, get_items, get_string

type _ItemsByRoi = dict[int | None, Dataset]


def read_structure_set(dataset: Dataset, collector: MarkCollector) -> None:
    rois = require_items(dataset, "StructureSetROISequence")
    check_limit("marks", len(rois))
    contours = _index_by_roi(dataset, "ROIContourSequence")
    observations = _index_by_roi(dataset, "RTROIObservationsSequence")
    evidence_by_frame = _index_evidence(dataset)
    any_frame_uid = next(iter(evidence_by_frame), "") or get_string(dataset, "FrameOfReferenceUID")
    no_evidence = EvidenceIndex(get_string(dataset, "StudyInstanceUID"), []), ""
    described = [_describe_roi(roi, observations) for roi in rois]
    reasons = (description.get_roi_skip_reason(roi_type) for description, roi_type in described)
    is_in_plan = any(reason in (AUXILIARY, ANATOMY) for reason in reasons)
    for roi, (description, roi_type) in zip(rois, described, strict=True):
        number = get_integer(roi, "ROINumber")
        if number is None:
            collector.skip_part(0, "no ROINumber", problem=True)
            continue
        if reason := description.get_roi_skip_reason(roi_type, is_in_plan=is_in_plan):
            collector.skip_part(number, reason)
            continue
        items = require_items(contours.pop(number, Dataset()), "ContourSequence")
        collector.count_work("figures", len(items))
        try:
            paths = [shapes.read_points(item, "ContourData", 3, collector) for item in items]
        except shapes.MalformedShapeError as error:  # a missing contour could shrink the box
            collector.skip_part(number, str(error), problem=True)
            continue
        figures = [shapes.reduce_to_shape(points) for points in paths if len(points)]
        frame_uid = get_string(roi, "ReferencedFrameOfReferenceUID") or any_frame_uid
        evidence, series_uid = evidence_by_frame.get(frame_uid, no_evidence)
        images = [ref for item in items for ref in read_references(item, "ContourImageSequence")]
        if not figures:
            collector.skip_part(number, "no contours")
        elif target := evidence.build_target(images, frame_uid, series_uid):
            tracking_uids = [get_string(roi, "TrackingUID")]
            mark = description.build_mark(target, figures, tracking_uids, number)
            contours_mm = (
                points
                for item, points in zip(items, paths, strict=True)
                if len(points) > 2 and "OPEN" not in get_string(item, "ContourGeometricType")
            )
            # A repeated contour would cancel itself under the even-odd rule.
            sections = tuple(dict.fromkeys(map(pack_contour, contours_mm)))
            collector.add_mark(replace(mark, sections=sections))
        else:
            collector.skip_part(number, references.OTHER_MODALITY)


def _describe_roi(roi: Dataset, observations: _ItemsByRoi) -> tuple[MarkDescription, str]:
    """Return an ROI's description, and its RT ROI Interpreted Type."""
    observation = observations.get(get_integer(roi, "ROINumber"), Dataset())
    description = MarkDescription(
        finding=read_code(observation, "RTROIIdentificationCodeSequence"),
        site=read_code(observation, "AnatomicRegionSequence"),
        name=get_string(roi, "ROIName") or get_string(observation, "ROIObservationLabel"),
        source=semantics.get_source(roi, "ROIGenerationAlgorithm"),
    )
    return description, get_string(observation, "RTROIInterpretedType").upper()


def _index_by_roi(dataset: Dataset, keyword: str) -> _ItemsByRoi:
    items = require_items(dataset, keyword)
    return {get_integer(item, "ReferencedROINumber"): item for item in items}


def _index_evidence(dataset: Dataset) -> dict[str, tuple[EvidenceIndex, str]]:
    """Return the images of each frame of reference, and their series if there is only one."""
    evidence_by_frame = {}
    for frame in get_items(dataset, "ReferencedFrameOfReferenceSequence"):
        listed: dict[str, list[ReferencedInstance]] = defaultdict(list)
        study_uid = ""
        for study in get_items(frame, "RTReferencedStudySequence"):
            study_uid = get_string(study, "ReferencedSOPInstanceUID")
            for series in get_items(study, "RTReferencedSeriesSequence"):
                uid = get_string(series, "SeriesInstanceUID")
                listed[uid] += read_references(series, "ContourImageSequence", uid, study_uid)
        images = [image for images in listed.values() for image in images]
        evidence = EvidenceIndex(study_uid or get_string(dataset, "StudyInstanceUID"), images)
        series_uid = next(iter(listed)) if len(listed) == 1 else ""
        evidence_by_frame[get_string(frame, "FrameOfReferenceUID")] = evidence, series_uid
    return evidence_by_frame

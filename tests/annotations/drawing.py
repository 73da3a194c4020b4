"""A synthetic CT with balls in it, and marks on it as viewers and planning systems write them."""

from functools import cache
from io import BytesIO

import numpy as np
from pydicom import dcmread, uid

from dicomnode.annotations.placement import place_marks
from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.building import add_file_meta, build_dataset
from dicomnode.imaging.series import assemble_series
from dicomnode.rendering.content import (
    CodedEntry,
    build_code_sequence,
    build_content_item,
    build_sop_reference,
)
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from retrieval.geometry import Box, Volume

STUDY = SyntheticStudy.from_name("Marks")
# Pixels are 1 mm and slices 2 mm apart: SCOORD (column, row) is (x, y), and slice k is at z = 2k.
AFFINE = np.array([[0, 0, 1, 0.5], [0, 1, 0, 0.5], [2, 0, 0, 0], [0, 0, 0, 1]], float)
SHAPE = (24, 63, 66)
BALL, OTHER_BALL = Box((12, 12, 13), (28, 28, 27)), Box((42, 40, 19), (54, 52, 29))
NODULE, MASS = CodedEntry("27925004", "SCT", "Nodule"), CodedEntry("4147007", "SCT", "Mass")
LESION, TISSUE = CodedEntry("52988006", "SCT", "Lesion"), CodedEntry("T-D0050", "SRT", "Tissue")
LIVER, LENGTH = CodedEntry("10200004", "SCT", "Liver"), CodedEntry("G-D7FE", "SRT", "Length")
REPLACED = CodedEntry("121360", "DCM", "Replaced report")
ADDENDED = CodedEntry("121361", "DCM", "Addended report")


def make_mask(*boxes):
    """Return the voxels in the boxes."""
    points = Volume(np.zeros(SHAPE), AFFINE).to_mm(np.moveaxis(np.indices(SHAPE), 0, -1))
    return np.any([((points > box.low) & (points < box.high)).all(-1) for box in boxes], axis=0)


@cache
def get_volume():
    points = Volume(np.zeros(SHAPE), AFFINE).to_mm(np.moveaxis(np.indices(SHAPE), 0, -1))
    radii = [np.linalg.norm((points - b.centre) / b.widths, axis=-1) for b in (BALL, OTHER_BALL)]
    return Volume(np.where(np.minimum(*radii) <= 0.5, 30, -850), AFFINE)


@cache
def get_ct():
    return build_ct_series(get_volume(), STUDY)


def round_trip(instance):
    """Return the object as it is read from a file."""
    file = BytesIO()
    instance.save_as(file, enforce_file_format=True)
    return dcmread(BytesIO(file.getvalue()))


def assemble_stacks(images):
    series = {image.SeriesInstanceUID for image in images}
    groups = [[image for image in images if image.SeriesInstanceUID == member] for member in series]
    return [stack for group in groups for stack in assemble_series(group).stacks]


def place_objects(*objects, images=None):
    images = get_ct() if images is None else images
    by_uid = {image.SOPInstanceUID: image for image in images}
    annotations = [read_annotation(round_trip(member)) for member in objects]
    return place_marks(annotations, assemble_stacks(images), by_uid.__getitem__, set(by_uid))


def find_boxes(*objects, images=None):
    placement = place_objects(*objects, images=images)
    assert not placement.pending_marks
    assert not [note for note in placement.notes if note.problem]
    return [Box(np.round(x.box.low, 2), np.round(x.box.high, 2)) for x in placement.lesions]


def make_instance(sop_class_uid, **attributes):
    header = build_dataset(SOPClassUID=sop_class_uid, StudyInstanceUID=STUDY.uid, **attributes)
    header.SOPInstanceUID = uid.generate_uid()
    return add_file_meta(header)


def make_sop_reference(target):
    return build_sop_reference(target.SOPClassUID, target.SOPInstanceUID)


def make_image_item(image, relationship="SELECTED FROM"):
    return build_content_item(
        relationship, "IMAGE", None, ReferencedSOPSequence=[make_sop_reference(image)]
    )


def make_scoord(kind, points, k, images=None):
    children = [make_image_item((images or get_ct())[k])]
    data = np.ravel(points).astype(float).tolist()
    return build_content_item(
        "CONTAINS", "SCOORD", None, GraphicType=kind, GraphicData=data, ContentSequence=children
    )


def make_scoord3d(kind, points, frame_uid=STUDY.frame_of_reference_uid):
    figure = build_content_item(
        "CONTAINS", "SCOORD3D", None, ReferencedFrameOfReferenceUID=frame_uid
    )
    figure.GraphicType, figure.GraphicData = kind, np.ravel(points).astype(float).tolist()
    return figure


def get_corners(box):
    (x0, y0, _), (x1, y1, _) = box.low, box.high
    return [(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)]


def get_slice_indices(box):
    return [k for k in range(SHAPE[0]) if box.low[2] < 2 * k < box.high[2]]


def make_rectangles(box, images=None):
    return [make_scoord("POLYLINE", get_corners(box), k, images) for k in get_slice_indices(box)]


def make_measurement(figure):
    return build_content_item("CONTAINS", "NUM", LENGTH, ContentSequence=[figure])


def make_code_item(concept, value):
    return build_content_item(
        "CONTAINS",
        "CODE",
        CodedEntry(concept, "DCM", "-"),
        ConceptCodeSequence=build_code_sequence(value),
    )


def make_group(*content, finding=None, tool="", tracking_uid=None):
    name, uid_name = CodedEntry("112039", "DCM", "-"), CodedEntry("112040", "DCM", "-")
    head = [
        build_content_item(
            "HAS OBS CONTEXT", "TEXT", name, TextValue=f"Cornerstone3DTools@^0.1.0:{tool}"
        ),
        build_content_item(
            "HAS OBS CONTEXT", "UIDREF", uid_name, UID=tracking_uid or uid.generate_uid()
        ),
        *([make_code_item("121071", finding)] if finding else []),
    ]
    title = CodedEntry("125007", "DCM", "Measurement Group")
    return build_content_item("CONTAINS", "CONTAINER", title, ContentSequence=[*head, *content])


def make_sr(*content, replaces=None):
    document = make_instance(uid.EnhancedSRStorage, ContentSequence=list(content))
    return add_predecessor(document, replaces, REPLACED) if replaces else document


def add_predecessor(document, predecessor, purpose=None):
    item = make_sop_reference(predecessor)
    if purpose:
        item.PurposeOfReferenceCodeSequence = build_code_sequence(purpose)
    study = build_dataset(ReferencedSeriesSequence=[build_dataset(ReferencedSOPSequence=[item])])
    studies = document.get("PredecessorDocumentsSequence", [])
    document.PredecessorDocumentsSequence = [*studies, study]
    return document


def make_contours(box):
    return [[(x, y, 2 * k) for x, y in get_corners(box)[:4]] for k in get_slice_indices(box)]


def make_rtstruct(*rois):
    """Each ROI is (name, type, contours); None leaves it out of the contour sequence."""
    frame_uid, numbered = STUDY.frame_of_reference_uid, list(enumerate(rois, 1))
    return make_instance(
        uid.RTStructureSetStorage,
        SpecificCharacterSet="ISO_IR 192",
        StructureSetROISequence=[
            build_dataset(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame_uid)
            for n, (name, _, _) in numbered
        ],
        RTROIObservationsSequence=[
            build_dataset(ReferencedROINumber=n, RTROIInterpretedType=kind)
            for n, (_, kind, _) in numbered
        ],
        ROIContourSequence=[
            build_dataset(
                ReferencedROINumber=n,
                ContourSequence=[
                    build_dataset(ContourData=np.round(p, 6).ravel().tolist()) for p in paths
                ],
            )
            for n, (_, _, paths) in reversed(numbered)
            if paths is not None
        ],
    )


def make_seg(
    voxels, kind="BINARY", label="Segment 1", finding=MASS, *, flipped=False, padded=False
):
    """Return a SEG of the frames that are not empty, last first, that refers to no image."""
    indices = np.flatnonzero(voxels.any(axis=(1, 2)))[::-1]
    frames = (voxels[indices, ::-1] if flipped else voxels[indices]).astype(np.uint8)
    rows = frames.reshape(len(indices) if padded else 1, -1)
    bits = 1 if kind == "BINARY" else 8
    data = (np.packbits(rows, axis=1, bitorder="little") if bits == 1 else rows).tobytes()
    y, down = (voxels.shape[1] - 0.5, -1) if flipped else (0.5, 1)
    shared = build_dataset(
        PlaneOrientationSequence=[build_dataset(ImageOrientationPatient=[1, 0, 0, 0, down, 0])],
        PixelMeasuresSequence=[build_dataset(PixelSpacing=[1, 1], SliceThickness=5)],
        SegmentIdentificationSequence=[build_dataset(ReferencedSegmentNumber=1)],
    )
    segment = build_dataset(SegmentNumber=1, SegmentLabel=label)
    segment.SegmentedPropertyTypeCodeSequence = build_code_sequence(finding)
    return make_instance(
        uid.SegmentationStorage,
        FrameOfReferenceUID=STUDY.frame_of_reference_uid,
        SegmentationType=kind,
        MaximumFractionalValue=255,
        SegmentSequence=[segment],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            build_dataset(
                PlanePositionSequence=[build_dataset(ImagePositionPatient=[0.5, y, 2 * int(k)])]
            )
            for k in indices
        ],
        NumberOfFrames=len(indices),
        Rows=voxels.shape[1],
        Columns=voxels.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=bits,
        BitsStored=bits,
        HighBit=bits - 1,
        PixelRepresentation=0,
        PixelData=data,
    )


def make_graphic(kind, points, units="PIXEL"):
    data = np.ravel(points).astype(float).tolist()
    return build_dataset(GraphicType=kind, GraphicData=data, GraphicAnnotationUnits=units)


def make_gsps(graphics_by_slice, **attributes):
    area = build_dataset(
        DisplayedAreaTopLeftHandCorner=[11, 6], DisplayedAreaBottomRightHandCorner=[50, 55]
    )
    return make_instance(
        uid.GrayscaleSoftcopyPresentationStateStorage,
        DisplayedAreaSelectionSequence=[area],
        GraphicAnnotationSequence=[
            build_dataset(
                ReferencedImageSequence=[make_sop_reference(get_ct()[k])],
                GraphicObjectSequence=graphics,
            )
            for k, graphics in graphics_by_slice.items()
        ],
        **attributes,
    )

"""Converts the CT of a reference collection's case to one multi-frame DICOM object.

The node then stores, draws, backs up and erases it like any other study.
"""

import hashlib
from uuid import NAMESPACE_OID, uuid5

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGLSLossless, LegacyConvertedEnhancedCTImageStorage

from dicomnode.dicom.building import UTF8, add_file_meta, build_dataset, format_decimals
from dicomnode.storage.patients import COLLECTION_ISSUER_PREFIX
from retrieval.errors import InputError
from retrieval.geometry import Volume

_MIN_HU, _MAX_HU = -4096, 30_000  # scanners pad the field of view with as little as -3024
_MAX_ID_LENGTH = 64
_MAX_SKEW = 0.01  # the cosine between rows and columns, as the node accepts it
_FRAME_TYPE = ["DERIVED", "PRIMARY", "VOLUME", "NONE"]
_UNKNOWN_KEYWORDS = (
    *("PatientName", "PatientBirthDate", "PatientSex", "PatientPosition", "Manufacturer"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
    *("PositionReferenceIndicator", "Laterality"),
)


def build_collection_image(volume: Volume, collection: str, patient_id: str) -> Dataset:
    """Return `volume`, in HU, as a study of its own. Equal arguments give equal UIDs and bytes."""
    if len(patient_id) > _MAX_ID_LENGTH or "\\" in patient_id or not patient_id.isprintable():
        raise InputError(f"patient must be up to {_MAX_ID_LENGTH} characters, without a backslash")
    volume = orient_axially(volume)
    if not np.isfinite(volume.voxels).all():
        raise InputError("the image holds NaN or infinity")
    pixels = (np.rint(np.clip(volume.voxels, _MIN_HU, _MAX_HU)) - _MIN_HU).astype("<u2", order="C")
    digest = hashlib.sha256(pixels.data)
    digest.update(repr((volume.affine.round(4).tolist(), collection, patient_id)).encode())

    def derive_uid(purpose: str) -> str:
        return f"2.25.{uuid5(NAMESPACE_OID, digest.hexdigest() + purpose).int}"

    image = build_dataset(
        SpecificCharacterSet=UTF8,
        SOPClassUID=LegacyConvertedEnhancedCTImageStorage,
        SOPInstanceUID=derive_uid("image"),
        StudyInstanceUID=derive_uid("study"),
        SeriesInstanceUID=derive_uid("series"),
        FrameOfReferenceUID=derive_uid("frame of reference"),
        PatientID=patient_id,
        IssuerOfPatientID=COLLECTION_ISSUER_PREFIX + collection,
        StudyDescription=f"Collection {collection}",
        Modality="CT",
        SeriesNumber=1,
        InstanceNumber=1,
        ContentDate="19000101",  # required, and unknown
        ContentTime="000000",
        ImageType=_FRAME_TYPE,
        AcquisitionContextSequence=[],
        PresentationLUTShape="IDENTITY",
    )
    for keyword in _UNKNOWN_KEYWORDS:
        setattr(image, keyword, None)
    image.update(_build_frame_description())
    image.update(_build_functional_groups(volume))
    image.update(_build_pixel_module(pixels))
    add_file_meta(image).file_meta.TransferSyntaxUID = JPEGLSLossless
    return image


def orient_axially(volume: Volume) -> Volume:
    """Permute and flip the axes, so that slices, rows and columns run along +z, +y and +x."""
    directions = volume.affine[:3, :3] / volume.spacing
    slice_axis = int(np.argmax(np.abs(directions[2])))
    others = [axis for axis in range(3) if axis != slice_axis]
    row_axis, column_axis = sorted(others, key=lambda axis: -abs(directions[1, axis]))
    if abs(directions[:, row_axis] @ directions[:, column_axis]) > _MAX_SKEW:
        raise InputError("the image's rows and columns are not at right angles")
    order = [slice_axis, row_axis, column_axis]
    voxels, affine = volume.voxels.transpose(order), volume.affine[:, [*order, 3]]
    for axis in range(3):
        if affine[2 - axis, axis] < 0:
            affine[:, 3] += affine[:, axis] * (voxels.shape[axis] - 1)
            affine[:, axis] *= -1
            voxels = np.flip(voxels, axis)
    return Volume(voxels, affine)


def _build_frame_description() -> Dataset:
    return build_dataset(
        PixelPresentation="MONOCHROME",
        VolumetricProperties="VOLUME",
        VolumeBasedCalculationTechnique="NONE",
    )


def _build_functional_groups(volume: Volume) -> Dataset:
    _, down, across = (volume.affine[:3, :3] / volume.spacing).T
    measures = build_dataset(
        PixelSpacing=format_decimals(volume.spacing[1:]),
        SliceThickness=format_decimals(np.abs([volume.affine[:3, 0] @ np.cross(across, down)])),
    )
    orientation = build_dataset(ImageOrientationPatient=format_decimals([*across, *down]))
    rescale = build_dataset(RescaleIntercept=_MIN_HU, RescaleSlope=1, RescaleType="HU")
    frame_type = _build_frame_description()
    frame_type.FrameType = _FRAME_TYPE
    shared = build_dataset(
        PixelMeasuresSequence=[measures],
        PlaneOrientationSequence=[orientation],
        PixelValueTransformationSequence=[rescale],
        CTImageFrameTypeSequence=[frame_type],
        FrameVOILUTSequence=[build_dataset(WindowCenter=40, WindowWidth=400)],
        UnassignedSharedConvertedAttributesSequence=[Dataset()],
    )
    positions = (volume.to_mm((index, 0, 0)) for index in range(len(volume.voxels)))
    frames = [
        build_dataset(
            FrameContentSequence=[Dataset()],
            PlanePositionSequence=[build_dataset(ImagePositionPatient=format_decimals(position))],
            UnassignedPerFrameConvertedAttributesSequence=[Dataset()],
        )
        for position in positions
    ]
    return build_dataset(
        SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=frames
    )


def _build_pixel_module(pixels: NDArray[np.uint16]) -> Dataset:
    module = build_dataset(
        NumberOfFrames=len(pixels),
        Rows=pixels.shape[1],
        Columns=pixels.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=0,
    )
    module.add_new("PixelData", "OB", encapsulate(list(map(_encode_frame, pixels))))
    module["PixelData"].is_undefined_length = True
    return module


def _encode_frame(frame: NDArray[np.uint16]) -> bytes:
    """Return the JPEG-LS codestream without the SPIFF header, which DICOM does not allow."""
    encoded = bytes(imagecodecs.jpegls_encode(frame, out=2 * frame.nbytes + 1024))
    return b"\xff\xd8" + encoded[encoded.index(b"\xff\xf7") :]

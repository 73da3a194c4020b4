"""Synthetic studies, and volumes as their CT and PET series, one image per slice.

The same arguments give the same objects, UIDs included.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any, Self
from uuid import NAMESPACE_OID, uuid5

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.filereader import read_dataset
from pydicom.uid import CTImageStorage, PositronEmissionTomographyImageStorage

from dicomnode.dicom.building import UTF8, add_file_meta, build_dataset, format_decimals
from dicomnode.rendering.content import CodedEntry, build_code_sequence
from retrieval.geometry import Volume

_WEIGHT_KG = 70
_DOSE_BQ = 350_000_000
_HALF_LIFE_S = 6586.2
_UPTAKE_S = 3600  # from the injection at 09:00 to the series at 10:00
_INT16 = np.iinfo(np.int16)


def derive_uid(*parts: object) -> str:
    """Return a UID that depends on `parts` alone."""
    return f"2.25.{uuid5(NAMESPACE_OID, repr(('synthetic', *parts))).int}"


@dataclass(frozen=True)
class SyntheticStudy:
    uid: str
    frame_of_reference_uid: str
    patient_id: str
    patient_name: str
    accession: str
    issuer: str = ""
    sex: str = "O"
    birth_date: str = "19600101"
    date: str = "20240101"
    description: str = "Synthetic study"

    @classmethod
    def from_name(cls, name: str | int, patient: str | int | None = None, **fields: Any) -> Self:
        """Return the study called `name`, where 7 means "Case007". `fields` override the defaults.

        Studies with the same `patient` share a patient. By default each has its own.
        """
        study_name = _format_name(name)
        patient_name = study_name if patient is None else _format_name(patient)
        default = cls(
            uid=derive_uid(study_name, "study"),
            frame_of_reference_uid=derive_uid(study_name, "frame"),
            patient_id=f"SYN-{patient_name}",
            patient_name=f"Synthetic^{patient_name}",
            accession=f"A{int(derive_uid(study_name)[-8:]):08}",
        )
        return replace(default, **fields)

    def build_series_header(self, modality: str, number: int, description: str) -> Dataset:
        """Return the patient, study, series and equipment attributes of one of its series."""
        header = build_dataset(
            SpecificCharacterSet=UTF8,
            PatientID=self.patient_id,
            PatientName=self.patient_name,
            PatientSex=self.sex,
            PatientBirthDate=self.birth_date,
            StudyInstanceUID=self.uid,
            StudyID="1",
            StudyDate=self.date,
            StudyTime="100000",
            StudyDescription=self.description,
            AccessionNumber=self.accession,
            ReferringPhysicianName="",
            Modality=modality,
            SeriesInstanceUID=derive_uid(self.uid, modality, number),
            SeriesNumber=number,
            SeriesDescription=description,
            SeriesDate=self.date,
            SeriesTime="100000",
            Manufacturer="Synthetic",
        )
        if self.issuer:
            header.IssuerOfPatientID = self.issuer
        return header


def _format_name(name: str | int) -> str:
    return f"Case{name:03}" if isinstance(name, int) else name


def build_ct_series(
    volume: Volume, study: SyntheticStudy, *, number: int = 1, description: str = "Synthetic CT"
) -> list[Dataset]:
    """Return `volume`, in HU rounded to integers, as CT images in slice order.

    UIDs are derived from `study` and the series `number`.
    """
    shared = build_dataset(
        SOPClassUID=CTImageStorage,
        ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
        PatientPosition="HFS",
        KVP=120,
        AcquisitionNumber=1,
        RescaleSlope=1,
        WindowCenter=40,
        WindowWidth=400,
    )
    shared.update(study.build_series_header("CT", number, description))
    return _build_images(shared, study, volume, volume.voxels)


def build_pet_series(
    suv: Volume, study: SyntheticStudy, *, number: int = 2, description: str = "Synthetic FDG PET"
) -> list[Dataset]:
    """Return `suv`, in SUVbw, as attenuation-corrected FDG images in Bq/ml."""
    bq_ml_per_suv = _DOSE_BQ * 0.5 ** (_UPTAKE_S / _HALF_LIFE_S) / (_WEIGHT_KG * 1000)
    slope = f"{max(float(suv.voxels.max()), 1) * bq_ml_per_suv / _INT16.max:.8g}"
    tracer = build_dataset(
        Radiopharmaceutical="Fluorodeoxyglucose",
        RadiopharmaceuticalStartTime="090000",
        RadionuclideTotalDose=_DOSE_BQ,
        RadionuclideHalfLife=_HALF_LIFE_S,
        RadionuclideCodeSequence=build_code_sequence(CodedEntry("77004003", "SCT", "^18^Fluorine")),
        RadiopharmaceuticalCodeSequence=build_code_sequence(
            CodedEntry("35321007", "SCT", "Fluorodeoxyglucose F^18^")
        ),
    )
    header = study.build_series_header("PT", number, description)
    shared = build_dataset(
        SOPClassUID=PositronEmissionTomographyImageStorage,
        ImageType=["ORIGINAL", "PRIMARY"],
        PatientWeight=_WEIGHT_KG,
        Units="BQML",
        CountsSource="EMISSION",
        SeriesType=["STATIC", "IMAGE"],
        NumberOfSlices=len(suv.voxels),
        CorrectedImage=["DECY", "ATTN", "SCAT"],
        DecayCorrection="START",
        DecayFactor=1,
        CollimatorType="NONE",
        RadiopharmaceuticalInformationSequence=[tracer],
        PatientOrientationCodeSequence=[],
        PatientGantryRelationshipCodeSequence=[],
        AcquisitionDate=study.date,
        AcquisitionTime=header.SeriesTime,
        ActualFrameDuration=120_000,
        FrameReferenceTime=60_000,
        RescaleSlope=slope,
    )
    shared.update(header)
    images = _build_images(shared, study, suv, suv.voxels * (bq_ml_per_suv / float(slope)))
    for image in images:
        image.ImageIndex = image.InstanceNumber
    return images


def _build_images(
    shared: Dataset, study: SyntheticStudy, volume: Volume, stored_values: NDArray[Any]
) -> list[Dataset]:
    _, down, across = (volume.affine[:3, :3] / volume.spacing).T
    thickness_mm = abs(float(volume.affine[:3, 0] @ np.cross(across, down)))
    common = build_dataset(
        FrameOfReferenceUID=study.frame_of_reference_uid,
        PositionReferenceIndicator="",
        BodyPartExamined="CHESTABDOMEN",
        ImageOrientationPatient=format_decimals([*across, *down]),
        PixelSpacing=format_decimals(volume.spacing[1:]),
        SliceThickness=format_decimals([thickness_mm]),
        Rows=stored_values.shape[1],
        Columns=stored_values.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=1,
        RescaleIntercept=0,
    )
    shared.update(common)
    # Reading the shared attributes back is many times faster than copying them, and leaves each
    # image with its own, which a caller may then change.
    encoded = BytesIO()
    shared.save_as(encoded, implicit_vr=False, little_endian=True)
    images = []
    for index, pixels in enumerate(stored_values):
        encoded.seek(0)
        image = read_dataset(encoded, is_implicit_VR=False, is_little_endian=True)
        image.SOPInstanceUID = derive_uid(str(shared.SeriesInstanceUID), index)
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = format_decimals(volume.to_mm((index, 0, 0)))
        rounded = np.clip(np.rint(pixels), _INT16.min, _INT16.max).astype("<i2")
        image.add_new("PixelData", "OW", rounded.tobytes())
        images.append(add_file_meta(image))
    return images


def save_datasets(datasets: Iterable[Dataset], directory: Path) -> list[Path]:
    """Write `datasets` to `directory`, named by SOP Instance UID, and return the paths in order."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for instance in datasets:
        paths.append(directory / f"{instance.SOPInstanceUID}.dcm")
        instance.save_as(paths[-1], enforce_file_format=True)
    return paths

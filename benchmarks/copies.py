"""Copies of the real scans, under new UIDs and with any number of slices."""

import csv
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.uid import generate_uid

from dicomnode.synthetic.datasets import save_datasets
from dicomnode.synthetic.reports import build_report
from retrieval import Box, Volume
from retrieval.cases.nifti import read_nifti
from tests.prerequisites import DATA_DIRECTORY

NODULES_DIRECTORY = DATA_DIRECTORY / "lidc-nodules"


def iterate_nodules() -> Iterator[tuple[dict[str, str], Volume, Box]]:
    """Yield each lung nodule's row of the manifest, its crop and its box."""
    with (NODULES_DIRECTORY / "lesions.csv").open() as file:
        for row in csv.DictReader(file):
            corners = ([float(row[f"{axis}_{end}"]) for axis in "xyz"] for end in ("min", "max"))
            yield row, read_nifti(NODULES_DIRECTORY / row["image"]), Box(*corners)


def copy_series(
    source: str,
    output_directory: Path,
    study_uid: str,
    count: int = 0,
    *,
    decompress: bool = False,
    **attributes: str,
) -> Dataset:
    """Spread `count` slices over the length of a series, each a copy of the nearest real one.

    The study's UID is also the PatientID, unless `attributes` have one. Returns the last image.
    """
    images = sorted(map(dcmread, (DATA_DIRECTORY / source).iterdir()), key=_get_z_mm)
    ends, count = (_get_z_mm(images[0]), _get_z_mm(images[-1])), count or len(images)
    nearest = np.linspace(0, len(images) - 1, count).round().astype(int)
    for image in images if decompress else ():
        image.decompress()
    series_uid = generate_uid()
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, height in zip(nearest, np.linspace(*ends, count), strict=True):
        image = images[index]
        image.PatientID = image.StudyInstanceUID = study_uid
        image.update(attributes)
        image.SeriesInstanceUID, image.SOPInstanceUID = series_uid, generate_uid()
        image.FrameOfReferenceUID = generate_uid(entropy_srcs=[study_uid])
        image.ImagePositionPatient[2] = f"{height:.4f}"
        image.save_as(output_directory / f"{image.SOPInstanceUID}.dcm", enforce_file_format=True)
    return image


def copy_petct(output_directory: Path, ct_slices: int = 0) -> str:
    """Write the real lung PET-CT as a new study, and return its UID."""
    study_uid = generate_uid()
    copy_series("petct/acrin-nsclc-042/ct", output_directory, study_uid, ct_slices)
    copy_series("petct/acrin-nsclc-042/pet", output_directory, study_uid)
    return study_uid


def copy_marked_ct(output_directory: Path, box: Box | None = None, **attributes: str) -> str:
    """Write the real chest CT as a new study. Its synthetic mark is `box`, or at its centre."""
    uid = generate_uid()
    copy_series("ct/nlst-sybil/ct", output_directory / uid, uid, **attributes)
    images = [dcmread(path, stop_before_pixels=True) for path in (output_directory / uid).iterdir()]
    x, y, z = map(statistics.median, zip(*(i.ImagePositionPatient for i in images), strict=True))
    half_mm = images[0].Rows * images[0].PixelSpacing[0] / 2
    low = (x + half_mm - 15, y + half_mm - 15, z - 15)
    save_datasets(
        [build_report(images, box or Box(low, tuple(mm + 30 for mm in low)))],
        output_directory / uid,
    )
    return uid


def _get_z_mm(image: Dataset) -> float:
    return float(image.ImagePositionPatient[2])

"""Builds pydicom datasets from keywords, and encodes them as DICOM files."""

from collections.abc import Iterable
from io import BytesIO
from typing import Any

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import PYDICOM_IMPLEMENTATION_UID, ExplicitVRLittleEndian

UTF8 = "ISO_IR 192"


def build_dataset(**attributes: Any) -> Dataset:
    """Return a dataset with `attributes`, named by DICOM keyword."""
    result = Dataset()
    for keyword, value in attributes.items():
        setattr(result, keyword, value)
    return result


def format_decimals(numbers: Iterable[float]) -> list[str]:
    """Format `numbers` within the 16 characters of a Decimal String."""
    return [f"{round(number, 9) + 0.0:.10g}" for number in numbers]


def add_file_meta(instance: Dataset) -> Dataset:
    """Add a preamble and Explicit VR Little Endian file meta to `instance`, and return it."""
    meta = FileMetaDataset()
    meta.FileMetaInformationGroupLength = 0  # filled in when written
    meta.FileMetaInformationVersion = b"\0\1"
    meta.MediaStorageSOPClassUID = instance.SOPClassUID
    meta.MediaStorageSOPInstanceUID = instance.SOPInstanceUID
    meta.TransferSyntaxUID = ExplicitVRLittleEndian
    meta.ImplementationClassUID = PYDICOM_IMPLEMENTATION_UID
    instance.file_meta = meta
    instance.preamble = bytes(128)
    return instance


def encode_file(instance: Dataset) -> bytes:
    """Return `instance`, which must have file meta information, as the bytes of a DICOM file."""
    buffer = BytesIO()
    instance.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()

"""Identifies the objects that a node writes, so that it recognizes them when it receives them."""

import hashlib
from typing import TYPE_CHECKING
from uuid import UUID

if TYPE_CHECKING:
    from pydicom import Dataset


MANUFACTURER = "dicomnode-retrieval"
MEASUREMENT_MODEL_NAME = "Automatic lesion measurement"  # of the SR and the SEG
KOS_CLASS = "1.2.840.10008.5.1.4.1.1.88.59"
CARD_CLASS = "1.2.840.10008.5.1.4.1.1.7"  # of the summary image too
MEASUREMENT_CLASSES = {
    "sr": "1.2.840.10008.5.1.4.1.1.88.33",
    "seg": "1.2.840.10008.5.1.4.1.1.66.4",
}
IDENTIFYING_KEYWORDS = ("Manufacturer", "ManufacturerModelName")
"""What `is_answer_object` reads, beside the UIDs."""


def derive_uid_from(source_uid: str, purpose: str) -> str:
    """Return the UID that `source_uid` and `purpose` determine."""
    digest = hashlib.sha256(f"{MANUFACTURER} {purpose} {source_uid}".encode()).digest()
    return f"2.25.{UUID(bytes=digest[:16], version=4).int}"


def derive_answer_series_uid(kos_uid: str, kind: str) -> str:
    """Return the Series Instance UID of an answer's "summary", "sr" or "seg"."""
    return derive_uid_from(kos_uid, f"{kind} series")


def derive_instance_uid(series_uid: str) -> str:
    """Return the SOP Instance UID of the summary image, SR or SEG in series `series_uid`."""
    return derive_uid_from(series_uid, "instance")


def is_answer_object(dataset: Dataset) -> bool:
    """Return whether `dataset` is a KOS, card, summary image, SR or SEG written by any node.

    A viewer may copy a card's Manufacturer into a reader's report, so an SR or SEG must have our
    model name too. If an archive has rewritten either, its derived UID still identifies it.
    """
    from dicomnode.dicom.values import get_string  # the constants do not need its pydicom

    sop_class_uid = get_string(dataset, "SOPClassUID")
    is_measurement_class = sop_class_uid in MEASUREMENT_CLASSES.values()
    if not is_measurement_class and sop_class_uid not in (KOS_CLASS, CARD_CLASS):
        return False
    expected_uid = derive_instance_uid(get_string(dataset, "SeriesInstanceUID"))
    if get_string(dataset, "SOPInstanceUID") == expected_uid:
        return True
    has_our_model = get_string(dataset, "ManufacturerModelName") == MEASUREMENT_MODEL_NAME
    has_our_manufacturer = get_string(dataset, "Manufacturer").lower() == MANUFACTURER
    return has_our_manufacturer and (has_our_model or not is_measurement_class)

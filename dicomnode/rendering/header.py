"""Copies an image's patient and study attributes, made valid, for a new object in that study.

An invalid value is corrected where its meaning is unambiguous, and otherwise left empty. The
archive's filing keys (patient ID, issuer and study UID) are never altered, even if invalid:
a changed value would file the object under another patient.
"""

import re
from collections.abc import Callable

from pydicom import DataElement, Dataset
from pydicom.config import IGNORE
from pydicom.datadict import dictionary_VR

from dicomnode.dicom import values
from dicomnode.dicom.building import UTF8, build_dataset

_MAX_LENGTH_BY_VR = {"SH": 16, "LO": 64, "PN": 64}  # of a name, in each group
_NAME_GROUP_COUNT = 3  # alphabetic, ideographic, phonetic
_NAME_COMPONENT_COUNT = 5


def replace_control_characters(text: str) -> str:
    """Return `text` with one space for each run of control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", text).strip()


def to_long_string(text: str) -> str:
    """Return `text` as one LO value of at most 64 bytes, since some readers count bytes."""
    return _to_single_value(text).encode()[: _MAX_LENGTH_BY_VR["LO"]].decode(errors="ignore")


def _to_single_value(text: str) -> str:
    return replace_control_characters(text).replace("\\", "/")


def _read_valid_string(header: Dataset, keyword: str) -> str:
    """Return "" for an invalid value: a truncated accession number may be another study's."""
    text = values.get_string(header, keyword)
    max_length = _MAX_LENGTH_BY_VR[dictionary_VR(keyword)]
    return text if len(text) <= max_length and text == to_long_string(text) else ""


def _read_person_name(header: Dataset, keyword: str) -> str:
    groups = []
    for group in values.get_string(header, keyword).split("=")[:_NAME_GROUP_COUNT]:
        *components, last = group.split("^", _NAME_COMPONENT_COUNT - 1)
        name = _to_single_value("^".join([*components, last.replace("^", " ")]))
        groups.append(name[: _MAX_LENGTH_BY_VR["PN"]])
    return "=".join(groups)


def _read_sex(header: Dataset, keyword: str) -> str:
    sex = values.get_string(header, keyword).upper()
    return sex[0] if sex in ("M", "F", "O", "MALE", "FEMALE", "OTHER") else ""


def _read_date(header: Dataset, keyword: str) -> str:
    date = values.get_date(header, keyword)
    return f"{date:%Y%m%d}" if date and 1000 <= date.year < 3000 else ""


def _read_time(header: Dataset, keyword: str) -> str:
    text = values.get_string(header, keyword).replace(":", "")
    match = re.match(r"\d+(\.\d{1,6})?", text) if values.get_time(header, keyword) else None
    return match[0] if match else ""


_AttributeReader = Callable[[Dataset, str], str]

_REQUIRED_ATTRIBUTES: dict[str, _AttributeReader] = {
    "PatientID": values.get_string,
    "PatientName": _read_person_name,
    "PatientBirthDate": _read_date,
    "PatientSex": _read_sex,
    "StudyInstanceUID": values.get_string,
    "StudyID": _read_valid_string,
    "StudyDate": _read_date,
    "StudyTime": _read_time,
    "AccessionNumber": _read_valid_string,
    "ReferringPhysicianName": _read_person_name,
}
REQUIRED_KEYWORDS = frozenset(_REQUIRED_ATTRIBUTES)
_OPTIONAL_ATTRIBUTES: dict[str, _AttributeReader] = {
    "IssuerOfPatientID": values.get_string,
    "StudyDescription": _read_valid_string,
}
_LOCAL_KEYWORDS_BY_ISSUER = {
    "IssuerOfPatientIDQualifiersSequence": (),
    "IssuerOfAccessionNumberSequence": ("LocalNamespaceEntityID",),
}
_UNIVERSAL_KEYWORDS = ("UniversalEntityID", "UniversalEntityIDType")  # both, or neither


def copy_patient_and_study(header: Dataset) -> Dataset:
    """Return a new dataset, in UTF-8, with the patient and study attributes of `header`."""
    result = build_dataset(SpecificCharacterSet=UTF8)
    for keyword, read in (_REQUIRED_ATTRIBUTES | _OPTIONAL_ATTRIBUTES).items():
        if (text := read(header, keyword)) or keyword in _REQUIRED_ATTRIBUTES:
            _add_unvalidated(result, keyword, text)
    for keyword, local_keywords in _LOCAL_KEYWORDS_BY_ISSUER.items():
        source, issuer = values.get_first_item(header, keyword), Dataset()
        has_universal_id = all(values.get_string(source, part) for part in _UNIVERSAL_KEYWORDS)
        for part in (*local_keywords, *_UNIVERSAL_KEYWORDS) if has_universal_id else local_keywords:
            if text := values.get_string(source, part):
                _add_unvalidated(issuer, part, text)
        if issuer:
            setattr(result, keyword, [issuer])
    return result


def _add_unvalidated(target: Dataset, keyword: str, text: str) -> None:
    # pydicom's validation warnings would log the value.
    target.add(DataElement(keyword, dictionary_VR(keyword), text, validation_mode=IGNORE))

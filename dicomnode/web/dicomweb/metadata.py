"""Headers in the DICOM JSON model, optionally without the patient's identity.

All but `load_mask` can run in a worker process.
"""

import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path

import msgspec
from pydicom import Dataset, dcmread
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian
from pydicom.valuerep import BYTES_VR

from dicomnode.dicom import values
from dicomnode.dicom.transcoding import transcode_instance
from dicomnode.storage.case_codes import CODE_BY_STUDY
from dicomnode.storage.catalogue import STUDIES, Study
from dicomnode.storage.store import Store
from dicomnode.web.dicomweb.frames import ObjectSource
from dicomnode.web.dicomweb.json_model import JsonObject, build_json_element


def _format_tags(*keywords: str) -> frozenset[str]:
    return frozenset(f"{Tag(keyword):08X}" for keyword in keywords)


MAX_INLINE_BYTES = 4096  # a longer binary value at the top level is named by a BulkDataURI
_PIXEL_DATA_TAG = 0x7FE00010

_CHARACTER_SET_TAG, _TRANSFER_SYNTAX_TAG = 0x00080005, 0x00083002
_FREE_TEXT_VRS = ("LT", "ST", "UT")
_STUDY_DESCRIPTION, _PATIENT_NAME = "00081030", "00100010"
_EMPTIED_GROUPS = ("0010", "0012", "0032", "0038")  # patient, trial, study request, visit
_KEPT_TAGS = _format_tags(  # a viewer needs weight and size for SUV
    "PatientSex", "PatientAge", "PatientSize", "PatientWeight", "AnatomicalOrientationType"
)
_EMPTIED_TAGS = _format_tags(
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "PerformedProcedureStepID"),
    *("InstitutionName", "InstitutionAddress", "OriginalAttributesSequence"),
    *("RequestAttributesSequence", "ReferencedRequestSequence"),
)
_TEXT_VRS = ("LO", "LT", "SH", "ST", "UC", "UT")


@dataclass(frozen=True)
class IdentityMask:
    """Removes a patient's identity from DICOM JSON, for a viewer that shows a hit by case code.

    This is not de-identification for export: UIDs, pixels and acquisition dates remain.
    """

    study: Study
    case_code: str

    def mask_dataset(self, dataset: JsonObject) -> JsonObject:
        masked, case_name = self._mask_item(dataset), f"Case {self.case_code}".strip()
        [description, *_] = masked.get(_STUDY_DESCRIPTION, {}).get("Value", [None])
        masked[_PATIENT_NAME] = build_json_element("PN", [case_name])
        description = f"{case_name} {description or ''}".strip()
        masked[_STUDY_DESCRIPTION] = build_json_element("LO", [description])
        return dict(sorted(masked.items()))

    def _mask_item(self, item: JsonObject) -> JsonObject:
        return {tag: self._mask_element(tag, original) for tag, original in item.items()}

    def _mask_element(self, tag: str, original: JsonObject) -> JsonObject:
        vr, items = original["vr"], original.get("Value")
        is_private_binary = vr in BYTES_VR and int(tag[:4], 16) % 2
        is_identifying = vr == "PN" or tag in _EMPTIED_TAGS or tag.startswith(_EMPTIED_GROUPS)
        if is_private_binary or (is_identifying and tag not in _KEPT_TAGS):
            return {"vr": vr}
        if items and vr == "SQ":
            return {"vr": vr, "Value": [self._mask_item(item) for item in items]}
        if items and vr in _TEXT_VRS:
            return {"vr": vr, "Value": [self._mask_text(text) for text in items]}
        return original

    def _mask_text(self, text: str | None) -> str | None:
        if not (text and self._identifiers.search(text)):
            return text
        return self._identifiers.sub("", text).strip(" ,;^") or None

    @cached_property
    def _identifiers(self) -> re.Pattern[str]:
        attributes = self.study.attributes
        words = re.findall(r"[^\W_]{2,}", attributes.get("PatientName", ""))
        keywords = ("PatientID", "AccessionNumber", "PatientBirthDate")
        words += [value for key in keywords if len(value := attributes.get(key, "")) > 2]
        alternatives = "|".join(map(re.escape, words)) or "(?!)"
        return re.compile(rf"(?<![^\W_])({alternatives})(?![^\W_])", re.IGNORECASE)


def load_mask(store: Store, study_uid: str) -> IdentityMask:
    with store.read() as txn:
        study = STUDIES.get(txn, study_uid) or Study(study_uid, {}, from_images=False)
        return IdentityMask(study, CODE_BY_STUDY.get(txn, study_uid) or "")


def encode_headers(
    sources: Sequence[ObjectSource], urls: Sequence[str], mask: IdentityMask | None = None
) -> bytes:
    """Return the objects' headers as JSON, with commas between them."""
    cache: dict[object, JsonObject] = {}
    encoded = []
    for source, url in zip(sources, urls, strict=True):
        dataset = _convert_header(source.load_header(), url, cache)
        encoded.append(msgspec.json.encode(mask.mask_dataset(dataset) if mask else dataset))
    return b",".join(encoded)


def load_transcoded_file(path: Path, syntax: str) -> bytes:
    return transcode_instance(path.read_bytes(), syntax)


def read_bulk_value(source: ObjectSource, tag: int) -> bytes | None:
    """Return a binary value, uncompressed and little-endian."""
    file = source.get_decodable_content()
    content = file if isinstance(file, bytes) else file.read_bytes()
    dataset = dcmread(BytesIO(transcode_instance(content, ExplicitVRLittleEndian)))
    value = values.get_value(dataset, tag)
    return value if isinstance(value, bytes) else None


def _convert_header(header: Dataset, url: str, cache: dict[object, JsonObject]) -> JsonObject:
    """The images of a series differ in few elements, so the rest are converted only once."""
    syntax = values.get_transfer_syntax(header)
    raw_elements = [(int(tag), raw) for tag, raw in header.items()]
    character_set = values.get_string(header, _CHARACTER_SET_TAG)
    encoding = syntax, character_set, values.get_string(header, "PixelRepresentation")
    elements = {_TRANSFER_SYNTAX_TAG: build_json_element("UI", [syntax])}
    creators = {}
    for tag, raw in raw_elements:
        if not tag & 0xFFFF:  # a group's length
            continue
        if isinstance(raw, RawDataElement) and raw.length <= MAX_INLINE_BYTES:
            if tag & 0x1FF00 == 0x10000:
                creators[tag >> 16, tag & 0xFF] = raw.value
            key = tag, raw.VR, raw.value, creators.get((tag >> 16, tag >> 8 & 0xFF)), encoding
            if key not in cache:
                cache[key] = _convert_element(header, tag)
            elements[tag] = cache[key]
        else:
            elements[tag] = _convert_element(header, tag, f"{url}/bulk/{tag:08X}")
    if "Rows" in header and "PixelRepresentation" in header:
        elements[_PIXEL_DATA_TAG] = {"vr": "OW", "BulkDataURI": f"{url}/bulk/{_PIXEL_DATA_TAG:08X}"}
    if _CHARACTER_SET_TAG in elements:
        elements[_CHARACTER_SET_TAG] = build_json_element("CS", ["ISO_IR 192"])
    return {f"{tag:08X}": elements[tag] for tag in sorted(elements)}


def _convert_element(dataset: Dataset, tag: int, bulk_url: str = "") -> JsonObject:
    value = values.get_value(dataset, tag)
    parsed = dataset.get_item(tag, keep_deferred=True)
    if isinstance(parsed, RawDataElement):  # malformed, which must not hide the rest
        return {"vr": "UN"}
    vr = str(parsed.VR)[-2:]  # of "US or OW", the one that bytes can be
    if vr == "SQ":
        json_items = [
            {f"{t:08X}": _convert_element(item, t) for t in sorted(item.keys()) if t.element}
            for item in values.get_items(dataset, tag)
        ]
        return {"vr": vr, "Value": json_items} if json_items else {"vr": vr}
    if vr in BYTES_VR and isinstance(value, bytes) and value:
        if bulk_url and len(value) > MAX_INLINE_BYTES:
            return {"vr": vr, "BulkDataURI": bulk_url}
        return {"vr": vr, "InlineBinary": b64encode(value).decode()}
    strings = values.get_strings(dataset, tag)
    if vr == "AT":
        strings = tuple(text.strip("()").replace(",", "") for text in strings)
    return build_json_element(vr, [str(value)] if strings and vr in _FREE_TEXT_VRS else strings)

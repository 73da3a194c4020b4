"""Interprets the fields that every report format has: kind, status, dates and identifier."""

import hashlib
import re
from collections.abc import Collection
from datetime import datetime
from unicodedata import normalize

from dicomnode.reports.model import ReportKind, ReportStatus

UNKNOWN_KIND = "it is neither a radiology nor a pathology report"
NO_TEXT = "it has no report text"
NO_NARRATIVE = "it is a measurement or dose report, with no narrative"
NO_REPORT = "it holds no report"
OTHER_MESSAGE = "is neither a report nor a patient merge"
HARMLESS_CAUSES = (UNKNOWN_KIND, NO_TEXT, NO_NARRATIVE, NO_REPORT, OTHER_MESSAGE)
"""How the cause for skipping something ends, if that was valid and of no use."""

MAX_FIELD_LENGTH = 256

HEADING_BY_LOINC = {
    "22633-2": "Specimen",
    "22634-0": "Gross description",
    "22635-7": "Microscopic description",
    "22636-5": "Clinical history",
    "22637-3": "Final diagnosis",
    "22638-1": "Comment",
    "22639-9": "Addendum",
    "34574-4": "Final diagnosis",
    "35265-8": "Addendum",
}
"""The sections of a pathology report, by NAACCR Volume V."""

# Diagnostic service sections (HL7 table 0074), and LOINC, SNOMED CT and DICOM codes.
_PATHOLOGY_CODES = frozenset(
    {"SP", "PAT", "PATH", "CP", "CYT", "AP", "LP7839-6", "11526-1", "11529-5", "60568-3"}
    | {"60567-5", "47527-7", "33716-2", "22633-2", "22634-0", "22635-7", "22637-3", "34574-4"}
)
_RADIOLOGY_CODES = frozenset(
    {"RAD", "CT", "MR", "NMR", "NMS", "RX", "RUS", "US", "XRC", "PT", "IMG", "LP29684-5"}
    | {"18748-4", "11528-7", "18747-6", "24627-2", "394914008", "113014"}
)
_OTHER_CODES = frozenset({"BG", "BLB", "CH", "EC", "HM", "IMM", "MB", "MCB", "SR", "TX", "VR"})

_PATHOLOGY_TITLE = re.compile(r"pat?h?olog|pathol|[cz]ytolog|citolog|h?istolog|\bpath\b")
_RADIOLOGY_TITLE = re.compile(
    r"\b(l?d?cta?|mri?|mrt|pet|petct|us|xr|cxr|tc|tac|tdm|tk|dxa|scan)\b"
    r"|radiolog|tomogra|imaging|x-ray|ultraso"
)
_PATHOLOGY_WORDS = re.compile(
    r"\b(?:(?:final|pathologic(?:al)?) diagnos|diagnosis:|specimen|gross\b|m[ai][ck]ros[ck]op"
    r"|histolog|histopath|cytolog|pathology|formalin|immunohisto|frozen section|negative for"
    r"|(?:biopsy|resection|ectomy|excision|aspiration) ?:|differentiated|margins? (?:is|are|free))"
)
_RADIOLOGY_WORDS = re.compile(
    r"\b(?:findings|impression|technique|comparison|contrast|ct\b|mri\b|series|images? #?\d"
    r"|effusion|enhanc|attenuat|opacit|hypodens|uptake|axial)"
)
_TIMESTAMP = re.compile(r"(\d{4})-?(\d\d)-?(\d\d)(?:[T ]?(\d\d)(?::?(\d\d)(?::?(\d\d))?)?)?", re.A)

_STATUS_WORDS: dict[ReportStatus, str] = {
    "final": "[fu]|final.*|signed.*|verified|completed?|approved|authori[sz]ed|re(ported|leased)|",
    "corrected": "c|correct.*|amend.*|revised|modified|edited.*|appended",
    "addendum": "b|addend.*",
    "cancelled": "[xdw]|cancel.*|deleted?|entered.in.error|retracted|withdrawn|void(ed)?",
}


def classify_report(codes: Collection[str], title: str, text: str) -> ReportKind | None:
    """Decide a report's kind from its codes, or else its title, or else its wording."""
    if not _PATHOLOGY_CODES.isdisjoint(codes):
        return "pathology"
    if not _RADIOLOGY_CODES.isdisjoint(codes):
        return "radiology"
    if not _OTHER_CODES.isdisjoint(codes):
        return None
    title, text = title.lower(), text[:4000].lower()
    if _PATHOLOGY_TITLE.search(title):
        return "pathology"
    is_sample = re.search(r"biops|resection|ectomy|aspirat|\bfna\b|\bbxs?\b", title)
    is_imaging = _RADIOLOGY_TITLE.search(title)
    if is_imaging and not is_sample:
        return "radiology"
    pathology_score = len(set(_PATHOLOGY_WORDS.findall(text))) + bool(is_sample)
    radiology_score = len(set(_RADIOLOGY_WORDS.findall(text))) + bool(is_imaging)
    if pathology_score > radiology_score:
        return "pathology"
    return "radiology" if radiology_score or re.search(r"\b(nodul|lesion|mass\b)", text) else None


def list_kinds(kind: ReportKind | None, status: ReportStatus) -> tuple[ReportKind, ...]:
    """A cancellation may have too little content to show its kind, and then applies to both."""
    if kind:
        return (kind,)
    return ("radiology", "pathology") if status == "cancelled" else ()


def parse_status(value: str) -> ReportStatus:
    """Interpret an HL7 or FHIR status, or its name. No status is final; an unknown one is not."""
    value = normalize("NFKC", value).strip().lower()
    matches = (status for status, words in _STATUS_WORDS.items() if re.fullmatch(words, value))
    return next(matches, "preliminary")


def parse_timestamp(value: str) -> str:
    """Return an HL7, DICOM or ISO 8601 time as local YYYYMMDDHHMMSS; "" if it names no day."""
    if not (match := _TIMESTAMP.match(value.strip())):
        return ""
    try:
        datetime(int(match[1]), int(match[2]), int(match[3]))
    except ValueError:
        return ""
    return "".join(match.groups("00"))


def parse_date(value: str) -> str:
    return parse_timestamp(value)[:8]


def parse_sex(value: str) -> str:
    return {"f": "F", "female": "F", "m": "M", "male": "M"}.get(value.lower(), "")


def derive_identifier(*values: str) -> str:
    """Return an identifier for a report that has none, so that a second copy is recognised."""
    return hashlib.sha256("\0".join(values).encode(errors="replace")).hexdigest()[:32]

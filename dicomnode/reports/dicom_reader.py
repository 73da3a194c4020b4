"""Reads reports from DICOM text SRs and encapsulated PDF and CDA documents."""

from collections.abc import Iterator
from itertools import islice

from pydicom import Dataset, uid

from dicomnode.dicom.provenance import is_answer_object
from dicomnode.dicom.values import get_code_value, get_first_item, get_items, get_string, get_value
from dicomnode.reports.documents import clean_text, extract_document_text
from dicomnode.reports.fields import (
    NO_NARRATIVE,
    NO_TEXT,
    classify_report,
    parse_date,
    parse_sex,
    parse_timestamp,
)
from dicomnode.reports.model import Report, ReportBatch, ReportPatient, ReportStatus
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError

MAX_DEPTH = 32
MAX_CONTENT_ITEMS = 10_000

_MEDIA_TYPE_BY_SOP_CLASS: dict[str, str] = {
    uid.EncapsulatedPDFStorage: "application/pdf",
    uid.EncapsulatedCDAStorage: "text/xml",
}
REPORT_SOP_CLASSES: frozenset[str] = frozenset(_MEDIA_TYPE_BY_SOP_CLASS) | {
    uid.BasicTextSRStorage,
    uid.EnhancedSRStorage,
    uid.ComprehensiveSRStorage,
    uid.Comprehensive3DSRStorage,
}

# Document titles of measurement and dose reports, whose text items are labels and not prose.
_NON_NARRATIVE_TITLES = frozenset({"126000", "126001", "126002", "126003", "113701", "113500"})


def read_dicom_report(dataset: Dataset) -> ReportBatch:
    """Read an instance of `REPORT_SOP_CLASSES`. InputError if it is corrupt or over a limit."""
    with wrap_input_errors("the report is not readable as DICOM"):
        concept = get_first_item(dataset, "ConceptNameCodeSequence")
        if is_answer_object(dataset) or get_code_value(concept) in _NON_NARRATIVE_TITLES:
            return ReportBatch(skipped=[NO_NARRATIVE])
        if not (text := clean_text(_extract_text(dataset))):
            return ReportBatch(skipped=[NO_TEXT])
        return ReportBatch([_build_report(dataset, concept, text)])


def _build_report(dataset: Dataset, concept: Dataset, text: str) -> Report:
    title = get_string(dataset, "DocumentTitle") or get_string(concept, "CodeMeaning")
    patient = ReportPatient(
        get_string(dataset, "PatientID"),
        get_string(dataset, "IssuerOfPatientID"),
        get_string(dataset, "PatientName"),
        parse_date(get_string(dataset, "PatientBirthDate")),
        parse_sex(get_string(dataset, "PatientSex")),
    )
    predecessor_uids = tuple(
        get_string(instance, "ReferencedSOPInstanceUID")
        for study in get_items(dataset, "PredecessorDocumentsSequence")
        for series in get_items(study, "ReferencedSeriesSequence")
        for instance in get_items(series, "ReferencedSOPSequence")
    )
    flags = {get_string(dataset, keyword) for keyword in ("PreliminaryFlag", "CompletionFlag")}
    status: ReportStatus = "corrected" if predecessor_uids else "final"
    requests = [dataset, *get_items(dataset, "ReferencedRequestSequence")]
    numbers = filter(None, (get_string(item, "AccessionNumber") for item in requests))
    accession_number, *other_numbers = dict.fromkeys(numbers) or [""]
    return Report(
        classify_report({get_code_value(concept)}, title, text) or "radiology",
        patient,
        get_string(dataset, "SOPInstanceUID"),
        "preliminary" if flags & {"PRELIMINARY", "PARTIAL"} else status,
        text,
        accession_number,
        tuple(other_numbers),
        get_string(dataset, "StudyInstanceUID"),
        parse_date(get_string(dataset, "StudyDate")),
        parse_timestamp(get_string(dataset, "ContentDate") + get_string(dataset, "ContentTime")),
        title,
        replaces=predecessor_uids,
    )


def _extract_text(dataset: Dataset) -> str:
    if media_type := _MEDIA_TYPE_BY_SOP_CLASS.get(get_string(dataset, "SOPClassUID")):
        content = get_value(dataset, "EncapsulatedDocument")
        return extract_document_text(content.rstrip(b"\0"), media_type) if content else ""
    items = list(islice(_iterate_content(dataset, 1), MAX_CONTENT_ITEMS + 1))
    if len(items) > MAX_CONTENT_ITEMS:
        raise InputError(f"the SR has over {MAX_CONTENT_ITEMS:,} content items")
    if not any(get_string(item, "TextValue") for item in items):
        return ""
    lines, previous_name = [], ""
    for item in items:
        name = get_string(get_first_item(item, "ConceptNameCodeSequence"), "CodeMeaning")
        if get_string(item, "ValueType") == "CONTAINER":
            lines.append(f"\n{name}:" if name else "")
        elif value := _format_value(item):
            is_implied = previous_name.lower().startswith(name.lower())
            lines.append(value if is_implied else f"{name}: {value}")
        previous_name = name
    return "\n".join(lines)


def _iterate_content(parent: Dataset, depth: int) -> Iterator[Dataset]:
    """Yield the content items in document order, without observer context and modifiers."""
    if depth > MAX_DEPTH:
        raise InputError(f"the SR's content is nested over {MAX_DEPTH} levels deep")
    for item in get_items(parent, "ContentSequence"):
        if get_string(item, "RelationshipType") in ("CONTAINS", "INFERRED FROM", "HAS PROPERTIES"):
            yield item
            yield from _iterate_content(item, depth + 1)


def _format_value(item: Dataset) -> str:
    measurement = get_first_item(item, "MeasuredValueSequence")
    unit = get_code_value(get_first_item(measurement, "MeasurementUnitsCodeSequence"))
    return (
        get_string(item, "TextValue")
        or get_string(get_first_item(item, "ConceptCodeSequence"), "CodeMeaning")
        or f"{get_string(measurement, 'NumericValue')} {unit}".strip()
    )

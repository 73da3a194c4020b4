"""Reads FHIR DiagnosticReport resources (STU3, R4 and R5), alone or in Bundles."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from dicomnode.reports import documents
from dicomnode.reports.fields import (
    HEADING_BY_LOINC,
    MAX_FIELD_LENGTH,
    NO_TEXT,
    UNKNOWN_KIND,
    classify_report,
    derive_identifier,
    list_kinds,
    parse_date,
    parse_sex,
    parse_status,
    parse_timestamp,
)
from dicomnode.reports.model import Report, ReportBatch, ReportPatient
from retrieval.errors import InputError

MAX_JSON_BYTES = 64 * 2**20  # of one document, or one line of NDJSON
MAX_BUNDLE_DEPTH = 8
MAX_ATTACHMENTS = 10
MAX_REFERENCES = 1000  # in one element of a report

type Resource = dict[str, Any]

# The elements of the resources that a report refers to, which is all that an index keeps of them.
_INDEXED_ELEMENTS = {
    "Patient": ("identifier", "name", "birthDate", "gender"),
    "ImagingStudy": ("identifier", "accession", "uid"),
    "ServiceRequest": ("identifier",),
    "Specimen": ("accessionIdentifier", "collection"),
    "Observation": ("code", "status", "valueString", "valueCodeableConcept"),
}
_OTHER_ID_TYPES = frozenset({"SS", "DL", "PPN", "AN", "VN", "MA", "MC", "SB"})


class ResourceIndex:
    """The resources that reports may refer to, by relative and by full URL."""

    def __init__(self) -> None:
        self._resources: dict[str, Resource] = {}
        self._restricted_urls: set[str] = set()  # one labelled copy of a resource suffices

    def add_document(self, document: object) -> None:
        for url, resource in _iterate_resources(document):
            resource_type = _get_string(resource, "resourceType")
            if elements := _INDEXED_ELEMENTS.get(resource_type):
                kept = {name: resource[name] for name in elements if name in resource}
                resource_id = _get_string(resource, "id")
                for key in filter(None, (url, resource_id and f"{resource_type}/{resource_id}")):
                    if self._resources.setdefault(key, kept) != kept:
                        self._resources[key] = {}  # two sources use one id, so it names neither
                    if _is_restricted(resource):
                        self._restricted_urls.add(key)

    def resolve(self, reference: object, owner: Resource) -> Resource:
        """Return the resource that `reference` names, or else only the identifier that it gives."""
        url = _get_string(reference, "reference").partition("/_history/")[0]
        key = url if self._resources.get(url) else "/".join(url.split("/")[-2:])
        if url.startswith("#"):
            contained = _list_values(owner, "contained")
            target = next((r for r in contained if _get_string(r, "id") == url[1:]), None)
        else:
            target = self._resources.get(key)
        if conditional := re.fullmatch(r"\w+\?identifier=(?:[^|&]*\|)?([^|&%]+)", url):
            return {"identifier": {"value": conditional[1]}}
        target = target or {"identifier": _list_values(reference, "identifier")}
        return _add_restricted_label(target) if key in self._restricted_urls else target


def parse_json(content: bytes) -> object:
    if len(content) > MAX_JSON_BYTES:
        raise InputError(f"the JSON is over {MAX_JSON_BYTES // 2**20} MB; export it as NDJSON")
    try:
        return msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        position = re.search(r" \(byte \d+\)", str(error))
        raise InputError(f"it is not valid UTF-8 JSON{position[0] if position else ''}") from None


def read_fhir_document(document: object, index: ResourceIndex) -> ReportBatch:
    """Read the reports in a resource, a Bundle or an array. `index` resolves their references."""
    batch = ReportBatch()
    for _, resource in _iterate_resources(document):
        if resource.get("resourceType") == "DiagnosticReport":
            try:
                batch.reports += _read_report(resource, index)
            except InputError as error:
                batch.skipped.append(str(error))
    return batch


def _iterate_resources(
    node: object, url: str = "", depth: int = 0
) -> Iterator[tuple[str, Resource]]:
    if depth > MAX_BUNDLE_DEPTH:
        raise InputError(f"Bundles are nested over {MAX_BUNDLE_DEPTH} levels deep")
    if isinstance(node, list):
        for item in node:
            yield from _iterate_resources(item, "", depth + 1)
    elif isinstance(node, dict) and node.get("resourceType") == "Bundle":
        is_restricted = _is_restricted(node)
        for entry in _list_values(node, "entry"):
            for resource in _list_values(entry, "resource"):
                if is_restricted and isinstance(resource, dict):
                    resource = _add_restricted_label(resource)
                yield from _iterate_resources(resource, _get_string(entry, "fullUrl"), depth + 1)
    elif isinstance(node, dict):
        yield url, node


def _list_values(node: object, path: str) -> list[Any]:
    """Return the values at a dotted path, through any arrays, as FHIRPath does."""
    values: list[Any] = node if isinstance(node, list) else [node]
    for name in path.split("."):
        children = (value[name] for value in values if isinstance(value, dict) and name in value)
        values = [v for child in children for v in (child if isinstance(child, list) else [child])]
    return values


def _list_strings(node: object, *paths: str) -> list[str]:
    values = (value for path in paths for value in _list_values(node, path))
    return [str(v).strip() for v in values if type(v) in (str, int) and str(v).strip()]


def _get_string(node: object, *paths: str) -> str:
    return next(iter(_list_strings(node, *paths)), "")


def _read_report(resource: Resource, index: ResourceIndex) -> list[Report]:
    def resolve_all(*names: str) -> list[Resource]:
        references = [value for name in names for value in _list_values(resource, name)]
        if max(len(references), len(_list_values(resource, "contained"))) > MAX_REFERENCES:
            raise InputError(f"it has over {MAX_REFERENCES:,} references or contained resources")
        return [index.resolve(reference, resource) for reference in references]

    status = parse_status(_get_string(resource, "status"))
    observations, specimens = resolve_all("result"), resolve_all("specimen")
    title = _get_string(resource, "code.text", "code.coding.display")
    codes = _list_strings([resource, *observations], "category.coding.code", "code.coding.code")
    category = _get_string(resource, "category.text", "category.coding.display")
    body, conclusion = _read_body(resource, observations), _get_string(resource, "conclusion")
    studies = resolve_all("imagingStudy", "study")
    kind = classify_report(codes, f"{category} {title}", f"{body}\n{conclusion}")
    if not (kinds := list_kinds(kind or ("radiology" if studies else None), status)):
        raise InputError(UNKNOWN_KIND)
    if kind == "pathology" and not conclusion:
        conclusion = _get_string(resource, "conclusionCode.text", "conclusionCode.coding.display")
    text = documents.clean_text(_append_conclusion(body, conclusion, kind == "pathology"))
    if not text and status != "cancelled":
        raise InputError(NO_TEXT)
    requests = resolve_all("basedOn")
    identifiers = _list_values([resource, *studies, *requests], "identifier")
    study_uids = {
        value.removeprefix("urn:oid:")
        for value in _list_strings(studies, "identifier.value", "uid")
        if value.startswith("urn:oid:")
    }
    typed = [item for item in identifiers if "ACSN" in _list_strings(item, "type.coding.code")]
    numbers = _list_strings(typed + identifiers, "value") + _list_strings(
        studies, "accession.value"
    )
    numbers = [number for number in numbers if not number.startswith("urn:")]
    accession_number, *other_numbers = dict.fromkeys(numbers or [""])
    collected = _list_strings(
        specimens, "collection.collectedDateTime", "collection.collectedPeriod.start"
    )
    effective = _get_string(resource, "effectiveDateTime", "effectivePeriod.start")
    date = parse_date(stated_date := next(iter(collected), effective))
    if not date and not re.fullmatch(r"(\d{4}(-\d\d)?)?", stated_date):
        raise InputError("the effective or collection date is not YYYY-MM-DD")
    sources = _list_strings(
        specimens, "collection.bodySite.text", "collection.bodySite.coding.display"
    )
    subject = next(iter(resolve_all("subject")), {})
    referenced = subject, *observations, *specimens, *studies, *requests
    report = Report(
        kinds[0],
        _read_patient(subject),
        _get_string(resource, "identifier.value", "id") or derive_identifier(date, title, text),
        status,
        text,
        accession_number,
        tuple(other_numbers),
        study_uids.pop() if len(study_uids) == 1 else "",
        date,
        parse_timestamp(_get_string(resource, "issued", "meta.lastUpdated")),
        title,
        "; ".join(dict.fromkeys(sources))[:1000],
        is_confidential=any(map(_is_restricted, (resource, *referenced))),
    )
    keys = (report.identifier, report.patient.patient_id, report.study_uid, *numbers)
    if max(map(len, keys)) > MAX_FIELD_LENGTH:
        raise InputError(f"an identifier is over {MAX_FIELD_LENGTH} characters long")
    return [replace(report, kind=kind) for kind in kinds]


def _is_restricted(resource: Resource) -> bool:
    """Return whether a security label is R or V of HL7's Confidentiality code system."""
    return not {"R", "V"}.isdisjoint(_list_strings(resource, "meta.security.code"))


def _add_restricted_label(resource: Resource) -> Resource:
    """Return a labelled copy. The label is a second `meta`, since paths traverse arrays."""
    return resource | {"meta": [*_list_values(resource, "meta"), {"security": {"code": "R"}}]}


def _read_patient(resource: Resource) -> ReportPatient:
    """A resource's own id is the server's and not a record number, so it is never used."""

    def compute_rank(identifier: object) -> tuple[bool, bool]:
        is_record_number = "MR" in _list_strings(identifier, "type.coding.code")
        return not is_record_number, _get_string(identifier, "use") != "usual"

    ids = [
        (value, _get_string(item, "assigner.identifier.value", "assigner.display"))
        for item in sorted(_list_values(resource, "identifier"), key=compute_rank)
        if (value := _get_string(item, "value"))
        and _OTHER_ID_TYPES.isdisjoint(_list_strings(item, "type.coding.code"))
        and not _get_string(item, "system").endswith("us-ssn")
        and _get_string(item, "use") != "old"
    ]
    (patient_id, issuer), *other_ids = dict.fromkeys(ids or [("", "")])
    name = _list_values(resource, "name")[:1]
    return ReportPatient(
        patient_id,
        issuer,
        "^".join([_get_string(name, "family"), *_list_strings(name, "given")[:2]]),
        parse_date(_get_string(resource, "birthDate")),
        parse_sex(_get_string(resource, "gender")),
        tuple(other_ids),
    )


def _read_body(resource: Resource, observations: list[Resource]) -> str:
    """Return the text of the first attachment that has any, the observations or the narrative."""
    attachments = [a for a in _list_values(resource, "presentedForm") if _get_string(a, "data")]
    attachments.sort(key=lambda attachment: "text/" not in _get_string(attachment, "contentType"))
    for attachment in attachments[:MAX_ATTACHMENTS]:
        content = documents.decode_base64(_get_string(attachment, "data"))
        text = documents.extract_document_text(content, _get_string(attachment, "contentType"))
        if text.strip():
            return text
    narrative = documents.extract_markup_text(_get_string(resource, "text.div"))
    narrative = documents.clean_text(narrative)
    blocks = [] if narrative.startswith("Generated Narrative") else [narrative]
    narrative_words = " ".join(narrative.split()) if blocks else ""
    for item in observations:
        paths = "valueString", "valueCodeableConcept.text", "valueCodeableConcept.coding.display"
        value = _get_string(item, *paths)
        heading = HEADING_BY_LOINC.get(_get_string(item, "code.coding.code"))
        heading = heading or _get_string(item, "code.text", "code.coding.display")
        is_withdrawn = parse_status(_get_string(item, "status")) == "cancelled"
        if not is_withdrawn and " ".join(value.split()) not in narrative_words:
            blocks.append(f"{heading}: {value}" if heading else value)
    return "\n\n".join(blocks)


def _append_conclusion(body: str, conclusion: str, is_pathology: bool) -> str:
    if "".join(conclusion.split()) in "".join(body.split()):
        return body
    if not body.strip() or re.match(
        r"(?i)[\w ]{0,20}(impression|conclusion|diagnosis)", conclusion
    ):
        return f"{body}\n\n{conclusion}"
    return f"{body}\n\n{'Final diagnosis' if is_pathology else 'Impression'}:\n{conclusion}"

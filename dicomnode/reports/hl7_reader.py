"""Reads reports from HL7 v2 ORU messages, and patient merges from ADT messages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from dicomnode.reports import documents
from dicomnode.reports.fields import (
    HEADING_BY_LOINC,
    NO_TEXT,
    OTHER_MESSAGE,
    UNKNOWN_KIND,
    classify_report,
    derive_identifier,
    list_kinds,
    parse_date,
    parse_sex,
    parse_status,
    parse_timestamp,
)
from dicomnode.reports.hl7_segments import MAX_MESSAGE_BYTES as MAX_MESSAGE_BYTES
from dicomnode.reports.hl7_segments import Segment, parse_segments
from dicomnode.reports.model import PatientMerge, Report, ReportBatch, ReportPatient, ReportStatus
from dicomnode.util.errors import wrap_input_errors
from dicomnode.util.grouping import group_by
from retrieval.errors import InputError

MAX_ORDERS = 200
MAX_DOCUMENTS = 10

_MERGE_EVENTS = frozenset({"A18", "A30", "A34", "A36", "A39", "A40", "A46", "A47"})
_RECORD_ID_TYPES = ("MR", "MRN", "PI", "PT", "")  # HL7 table 0203, in order of preference
_OTHER_ID_TYPES = frozenset({"SS", "SSN", "DL", "PPN", "AN", "VN", "BA", "MA", "MC", "SN"})
# The protection indicator, the VIP indicator and the confidentiality code (HL7 table 0177).
_CONFIDENTIALITY_FIELDS = {"PD1": 12, "PV1": 16, "ORC": 28}
_CONFIDENTIAL_VALUES = frozenset({"Y", "YES", "VIP", "V", "R"})
_HEADING_BY_SUFFIX = {"IMP": "Impression", "ADT": "Addendum", "ADN": "Addendum", "TCM": "Technique"}
_CODED_TYPES = frozenset({"CE", "CWE", "CNE", "CF"})
_TEXT_TYPES = frozenset({"TX", "FT", "ST", ""})
_NOTE_REFERENCE = re.compile(
    r"\W{0,8}(?:(?:please )?(?:see )?(?:notes?|comments?|below|text|report)(?: below)?\W{0,8})?",
    re.I,
)
_REPORT_HEADING = re.compile(r"\b(?:findings|impression|conclusion|diagnosis)\b", re.I)
_LINE_BREAK_TAG = re.compile(r"<br ?/?>", re.I)
_SPECIMEN_LABEL = re.compile(r"\s*(?:(?:part|specimen) )?[(#]?(?:\d\d?|[a-z])[.):](?!\d)", re.I)


@dataclass(frozen=True, slots=True)
class _Observation:
    """What one OBX adds to a report."""

    code: str
    suffix: str  # of OBX-3, such as IMP
    name: str
    sub_id: str
    status: ReportStatus
    text: str

    @property
    def section(self) -> str:
        return HEADING_BY_LOINC.get(self.code) or _HEADING_BY_SUFFIX.get(self.suffix, "")


@dataclass(slots=True)
class _Order:
    """An OBR, with its PID and ORC and the segments that follow it."""

    patient: ReportPatient
    request: Segment
    control: Segment | None
    details: list[Segment] = field(default_factory=list)

    def list_numbers(self) -> list[str]:
        """The filler's order number, then OBR-18, then the placer's."""
        filler, placer = (
            self.request.get_value(number) or (self.control and self.control.get_value(number))
            for number in (3, 2)
        )
        return [number for number in (filler, self.request.get_value(18), placer) if number]


def read_hl7_message(data: bytes, default_charset: str = "") -> ReportBatch:
    """Read one message. Raises InputError if it is malformed or over a limit.

    `default_charset` applies if MSH-18 is empty. With neither, UTF-8 is tried, then Windows-1252.
    """
    segments = parse_segments(data, default_charset)
    header = segments[0]
    message_type, event = header.get_value(9).upper(), header.get_value(9, 2).upper()
    if not re.fullmatch(r"[A-Z0-9]{3}", message_type) or not re.fullmatch(r"[A-Z0-9]{0,3}", event):
        raise InputError("MSH-9 is not a message type")
    if message_type == "ORU":
        return _read_results(segments)
    event = event or next((s.get_value(1) for s in segments if s.name == "EVN"), "")
    if message_type == "ADT" and event in _MERGE_EVENTS:
        return ReportBatch(merges=list(_read_merges(segments)))
    name = "^".join(filter(None, (message_type, header.get_value(9, 2))))
    return ReportBatch(skipped=[f"{name} {OTHER_MESSAGE}"])


def _list_ids(segment: Segment, *fields: int) -> list[tuple[str, str]]:
    """Return the (ID, issuer) pairs of the first field that has any, record numbers first."""
    for number in fields:
        values, issuers, types = (segment.list_values(number, index) for index in (1, 4, 5))
        ranked = [
            (_RECORD_ID_TYPES.index(kind) if kind in _RECORD_ID_TYPES else 9, (value, issuer))
            for value, issuer, kind in zip(values, issuers, map(str.upper, types), strict=True)
            if value and kind not in _OTHER_ID_TYPES
        ]
        if ranked:
            return list(dict.fromkeys(pair for _, pair in sorted(ranked, key=lambda r: r[0])))
    return []


def _read_name(segment: Segment, number: int) -> str:
    return "^".join(segment.get_value(number, component) for component in (1, 2, 3)).rstrip("^")


def _read_patient(pid: Segment) -> ReportPatient:
    (patient_id, issuer), *other_ids = _list_ids(pid, 3, 2, 4) or [("", "")]
    birth_date, sex = parse_date(pid.get_value(7)), parse_sex(pid.get_value(8))
    return ReportPatient(patient_id, issuer, _read_name(pid, 5), birth_date, sex, tuple(other_ids))


def _read_merges(segments: list[Segment]) -> Iterator[PatientMerge]:
    """Pair each former ID with the current ID of the same issuer."""
    if not any(segment.name == "MRG" for segment in segments):
        raise InputError("the merge has no MRG segment")
    patient = ReportPatient()
    for segment in segments:
        if segment.name == "PID":
            patient = _read_patient(segment)
        elif segment.name == "MRG":
            former_ids = _list_ids(segment, 1, 4)
            if not (patient.patient_id and former_ids):
                raise InputError("the merge lacks a patient ID in PID-3 or MRG-1")
            current_ids = [(patient.patient_id, patient.issuer), *patient.other_ids]
            for index, former_id in enumerate(former_ids):
                same_issuer = [pair for pair in current_ids if pair[1] == former_id[1]]
                if former_id not in current_ids and (same_issuer or index == 0):
                    patient_id, issuer = (same_issuer or current_ids)[0]
                    current = replace(patient, patient_id=patient_id, issuer=issuer, other_ids=())
                    yield PatientMerge(ReportPatient(*former_id, _read_name(segment, 7)), current)
            patient = ReportPatient()


def _read_results(segments: list[Segment]) -> ReportBatch:
    orders: list[_Order] = []
    patient, control, order = ReportPatient(), None, None
    confidential_patients = set()
    for segment in segments:
        number = _CONFIDENTIALITY_FIELDS.get(segment.name)
        if number and segment.get_value(number).upper() in _CONFIDENTIAL_VALUES:
            confidential_patients.add(patient)
        if segment.name == "PID":
            patient, control, order = _read_patient(segment), None, None
        elif segment.name == "ORC":
            control, order = segment, None
        elif segment.name == "OBR":
            orders.append(order := _Order(patient, segment, control))
            control = None
        elif order:
            order.details.append(segment)
    if not any(segment.name == "PID" for segment in segments):
        raise InputError("the ORU message has no PID segment")
    if not 0 < len(orders) <= MAX_ORDERS:
        raise InputError(f"the ORU message has {len(orders)} OBR segments, not 1 to {MAX_ORDERS}")
    if sum(s.name == "OBX" and s.get_raw(2) == "ED" for s in segments) > MAX_DOCUMENTS:
        raise InputError(f"the message has over {MAX_DOCUMENTS} embedded documents")
    batch = ReportBatch()
    for parts in group_by(orders, lambda o: (o.patient, *(o.list_numbers()[:1] or [str(id(o))]))):
        result = _read_report(segments[0], parts)
        if isinstance(result, str):
            batch.skipped.append(result)
        elif parts[0].patient in confidential_patients:
            batch.reports += (replace(report, is_confidential=True) for report in result)
        else:
            batch.reports += result
    return batch


def _read_report(header: Segment, orders: list[_Order]) -> list[Report] | str:
    """Return the report of the orders that share one number, or the cause for skipping it."""
    order, request = orders[0], orders[0].request
    details = [segment for part in orders for segment in (part.request, *part.details)]
    observations, study_uid = _read_observations(details)
    status = _combine_statuses(orders, observations)
    text = _join_observations([item for item in observations if item.status != "cancelled"])
    if not text and status != "cancelled":
        return NO_TEXT
    title = request.get_value(4, 2) or request.get_value(4)
    codes = {request.get_value(24).upper(), request.get_value(4), *(o.code for o in observations)}
    kind = classify_report(codes, title, text)
    if not kind and (study_uid or any(item.suffix in ("GDT", "IMP") for item in observations)):
        kind = "radiology"
    if not (kinds := list_kinds(kind, status)):
        return UNKNOWN_KIND
    numbers = order.list_numbers()
    candidates = numbers if kind == "pathology" else [request.get_value(18), *numbers]
    # One feed puts the body part in OBR-18.
    candidates = sorted(filter(None, candidates), key=lambda value: not re.search(r"\d", value))
    accession_number, *other_numbers = dict.fromkeys(candidates or [""])
    specimens = [segment for segment in details if segment.name == "SPM"]
    dates = (
        parse_date(s.get_value(n)) for n, group in ((17, specimens), (7, [request])) for s in group
    )
    date = next(filter(None, dates), "")
    sources = [request.list_words(15), *(s.list_words(8) + s.list_words(9) for s in specimens)]
    report = Report(
        kinds[0],
        order.patient,
        next(iter(numbers), "") or study_uid or derive_identifier(date, title, text),
        status,
        text,
        accession_number,
        tuple(other_numbers),
        study_uid,
        date,
        parse_timestamp(request.get_value(22)) or parse_timestamp(header.get_value(7)),
        title,
        "; ".join(dict.fromkeys(" ".join(words) for words in sources if words))[:1000],
    )
    return [replace(report, kind=kind) for kind in kinds]


def _read_observations(segments: list[Segment]) -> tuple[list[_Observation], str]:
    """Return the observations, and the Study Instance UID if there is exactly one.

    NTE segments are comments, unless their OBX refers to them or no OBX has any text.
    """
    observations, order_notes, study_uids = [], [], set()
    for segment, notes in _group_notes(segments):
        if segment.name == "ZDS":
            study_uids.add(segment.get_value(1))
        elif segment.name == "OBX":
            code, name = segment.get_value(3), segment.get_value(3, 2)
            if code == "113014" or re.search(r"(?i)study ?(instance ?)?uid", f"{code} {name}"):
                study_uids.add(segment.get_value(5))
            elif "Instance UID" not in name and (text := _read_value(segment)) is not None:
                text = notes if notes and _NOTE_REFERENCE.fullmatch(text) else text
                suffix, status = segment.get_value(3, 1, 2), _read_status(segment)
                sub_id = segment.get_value(4)
                observations.append(_Observation(code, suffix, name, sub_id, status, text))
        elif segment.name == "OBR" and _REPORT_HEADING.search(notes):
            order_notes.append(_Observation("", "", "", "", "final", notes))
    if not any(item.text.strip() or item.status == "cancelled" for item in observations):
        observations += order_notes
    valid_uids = [uid for uid in study_uids if re.fullmatch(r"[0-9.]{3,128}", uid)]
    return observations, valid_uids[0] if len(valid_uids) == 1 else ""


def _group_notes(segments: list[Segment]) -> Iterator[tuple[Segment, str]]:
    """Yield each segment other than an NTE, with the text of the NTE segments that follow it."""
    indexes = [index for index, segment in enumerate(segments) if segment.name != "NTE"]
    for index, stop in pairwise([*indexes, len(segments)]):
        yield segments[index], "\n".join(note.get_text(3) for note in segments[index + 1 : stop])


def _read_status(obx: Segment) -> ReportStatus:
    """O (a detail of the order) and N (not asked) say nothing about the report's status."""
    value = obx.get_value(11)
    return parse_status("" if value in ("O", "N") else value)


def _read_value(obx: Segment) -> str | None:
    """Return OBX-5 as text; None for a type that holds none."""
    value_type = obx.get_value(2).upper()
    if value_type in _TEXT_TYPES:
        return _LINE_BREAK_TAG.sub("\n", obx.get_text(5))
    if value_type in _CODED_TYPES:
        return ", ".join(filter(None, obx.list_values(5, 2))) or obx.get_value(5)
    if value_type == "NM":
        return f"{obx.get_value(5)} {obx.get_value(6)}"
    if value_type != "ED" or not (data := obx.get_text(5, first_component=5)):
        return None
    media_type, encoding = f"{obx.get_value(5, 2)}/{obx.get_value(5, 3)}", obx.get_value(5, 4)
    if encoding.lower() == "base64":
        return documents.extract_document_text(documents.decode_base64(data), media_type)
    if encoding.lower() == "hex":
        with wrap_input_errors("the embedded document is not valid hexadecimal"):
            content = bytes.fromhex(data)
        return documents.extract_document_text(content, media_type)
    return documents.extract_markup_text(data) if data.lstrip().startswith("<") else data


def _combine_statuses(orders: list[_Order], observations: list[_Observation]) -> ReportStatus:
    """OBR-25 and OBX-11 must both allow a report to be final."""
    requested = {parse_status(order.request.get_value(25)) for order in orders}
    observed = {item.status for item in observations if item.text.strip()}
    observed = observed or {item.status for item in observations}
    is_order_cancelled = any(o.control and o.control.get_value(1) in ("CA", "OC") for o in orders)
    if requested == {"cancelled"} or observed == {"cancelled"} or is_order_cancelled:
        return "cancelled"
    statuses = requested | observed
    if "preliminary" in statuses:
        return "preliminary"
    body = [o for o in observations if o.text.strip() and o.section != "Addendum"]
    is_whole_report = any(o.suffix == "GDT" or o.section == "Final diagnosis" for o in body)
    if all(o.status == "addendum" for o in body) or (
        "addendum" in requested and not is_whole_report
    ):
        return "addendum"
    return "final" if statuses == {"final"} else "corrected"


def _join_observations(observations: list[_Observation]) -> str:
    """Return the report's text, with the headings and specimen numbers that OBX-3 and 4 imply."""
    has_several_names = len({item.name for item in observations}) > 1
    specimen_ids = {item.sub_id for item in observations if item.section == "Specimen"}
    blocks = []
    for _, group in groupby(observations, lambda o: (o.code, o.suffix, o.name)):
        items = list(group)
        heading = items[0].section or (items[0].name if has_several_names else "")
        is_numbered = len(specimen_ids) > 1 and heading in ("Specimen", "Final diagnosis")
        lines = []
        for sub_id, parts in groupby(items, lambda item: item.sub_id):
            text = "\n".join(item.text for item in parts)
            needs_label = is_numbered and sub_id and not _SPECIMEN_LABEL.match(text)
            lines.append(f"{sub_id}. {text}" if needs_label and sub_id in specimen_ids else text)
        if (text := "\n".join(lines).strip()) and not text.startswith("{\\rtf"):
            opening = text[: len(heading) + 1].lower()
            has_heading = not heading or opening in (f"{heading.lower()}{end}" for end in ":\n")
            separator = "\n" if items[0].section else " "
            blocks.append(text if has_heading else f"{heading}:{separator}{text}")
    is_sectioned = has_several_names or any(item.section for item in observations)
    return documents.clean_text(("\n\n" if is_sectioned else "\n").join(blocks))

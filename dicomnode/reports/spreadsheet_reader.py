"""Reads reports from a CSV or Excel export."""

import re
from collections import Counter
from dataclasses import replace
from datetime import date, timedelta
from functools import lru_cache
from pathlib import Path

from dicomnode.reports.documents import clean_text
from dicomnode.reports.fields import (
    MAX_FIELD_LENGTH,
    NO_TEXT,
    UNKNOWN_KIND,
    classify_report,
    derive_identifier,
    list_kinds,
    parse_sex,
    parse_status,
    parse_timestamp,
)
from dicomnode.reports.model import Report, ReportBatch, ReportKind, ReportPatient
from dicomnode.util.grouping import group_by
from retrieval.errors import InputError
from retrieval.spreadsheets import (
    MISSING_VALUES,
    ColumnName,
    Sheet,
    Spreadsheet,
    SpreadsheetRow,
    read_spreadsheet,
)

PATIENT_COLUMN = (
    *("patient id", "mrn", "medical record number", "patient mrn", "patient number"),
    *("pat mrn id", "med rec no", "medical record no", "hospital number"),
)
DATE_COLUMN = (
    *("collection date", "date collected", "collected", "specimen date", "biopsy date"),
    *("date of collection", "collected date", "date of exam", "examination date"),
    *("exam date", "study date", "procedure date", "date of service", "date"),
)
SITE_COLUMN = ("site", "specimen site", "specimen source", "specimen", "body site", "organ")

_TEXT_COLUMN = (
    *("report text", "text", "report", "report body", "narrative", "result text"),
    *("full report", "radiology report", "pathology report"),
)
_DIAGNOSIS_COLUMN = ("final diagnosis", "diagnosis", "pathologic diagnosis")
_COLUMN_BY_HEADING: dict[str, tuple[str, ...]] = {
    "Clinical history": ("clinical history", "history", "indication"),
    "Findings": ("findings",),
    "Impression": ("impression", "conclusion"),
    "Final diagnosis": _DIAGNOSIS_COLUMN,
}
_CONTENT_COLUMN = (*_TEXT_COLUMN, "findings", "impression", *_DIAGNOSIS_COLUMN)
_ACCESSION_COLUMN = (
    "accession",
    "accession number",
    "accession no",
    "accession num",
    "acc",
    "acc no",
)
_IDENTIFIER_COLUMN = ("report id", "report number", "case number", "case id")
_ISSUED_COLUMN = ("issued", "report date", "signed", "signed date", "result date")
_KIND_COLUMN = ("kind", "report type", "type", "department", "modality")
_TITLE_COLUMN = ("title", "procedure", "exam", "examination", "study description", "description")

_NUMERIC_DATE = re.compile(r"(\d{1,4})([./-])(\d\d?)\2(\d{1,4})(?!\d)", re.A)
_TIME = re.compile(r"[T ](\d\d?):(\d\d)(?::(\d\d))?(?:\.\d+)? ?([ap]m)?", re.A | re.I)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_EXCEL_EPOCH = date(1899, 12, 30)


def load_report_table(path: Path) -> Spreadsheet:
    """Read a spreadsheet. Raises InputError unless it is an export of reports."""
    table = read_spreadsheet(path, _CONTENT_COLUMN, fallback_encoding="cp1252")
    has_text = (*_TEXT_COLUMN, "findings", "impression") in table
    is_manifest = ("image", "mask", "path", "file") in table
    if is_manifest or not (has_text or (PATIENT_COLUMN in table and DATE_COLUMN in table)):
        raise InputError(f"{path.name} is no export of reports: it needs a column 'report text'")
    return table


def read_report_table(table: Spreadsheet) -> ReportBatch:
    """Read every row. One whose kind nothing shows takes the kind of most other rows."""
    batch, rows = ReportBatch(skipped=list(table.unread_sheets)), []
    for row in table:
        try:
            report, has_kind = _read_row(row)
        except InputError as error:
            batch.skipped.append(f"row {row.location}: {error}")
            continue
        rows.append((report, has_kind))
    kinds = Counter(report.kind for report, has_kind in rows if has_kind)
    usual_kind: ReportKind = "pathology" if kinds["pathology"] > kinds["radiology"] else "radiology"
    reports: list[Report] = []
    for report, has_kind in rows:
        possible = () if has_kind else list_kinds(None, report.status) or (usual_kind,)
        reports += [replace(report, kind=kind) for kind in possible] or [report]
    for parts in group_by(reports, lambda report: replace(report, text="", specimen_source="")):
        try:
            batch.reports.append(_join_rows(list(dict.fromkeys(parts))))
        except InputError as error:
            batch.skipped.append(f"{len(parts)} rows of one report: {error}")
    return batch


def _join_rows(parts: list[Report]) -> Report:
    """Join the rows of an export that has one for each specimen, or for each line of a report."""
    if len({part.specimen_source for part in parts}) == 1:
        return replace(parts[0], text=clean_text("\n".join(part.text for part in parts)))
    sources = "\n".join(f"{n}. {part.specimen_source}" for n, part in enumerate(parts, 1))
    heading = "Final diagnosis:\n"
    texts = (part.text.replace(heading, f"{heading}{n}. ", 1) for n, part in enumerate(parts, 1))
    text = "\n\n".join([f"Specimen:\n{sources}", *texts])
    return replace(parts[0], text=clean_text(text), specimen_source="")


def get_row_timestamp(row: SpreadsheetRow, column: ColumnName) -> str:
    """Return a cell as YYYYMMDDHHMMSS, or "" if it is empty. InputError if invalid or ambiguous.

    01/02/2024 is read only if another date in its column shows which number is the day.
    """
    if not (text := _get_cell(row, column)):
        return ""
    name = column if isinstance(column, str) else column[-1]
    candidates = _list_date_readings(text)
    if len(set(candidates.values())) > 1:
        orders = _list_date_orders(row.sheet, row.sheet.find_column(column) or 0)
        if len(orders) != 1:
            raise InputError(f"the {name} may have the day or the month first; use YYYY-MM-DD")
        candidates = {order: candidates[order] for order in orders}
    if not candidates:
        raise InputError(f"the {name} is not a date with a four-digit year; use YYYY-MM-DD")
    timestamp = next(iter(candidates.values()))
    if time := _TIME.search(text):
        hour = int(time[1]) % 12 + 12 * (time[4].lower() == "pm") if time[4] else int(time[1])
        return f"{timestamp[:8]}{hour:02}{time[2]}{time[3] or '00'}"
    return timestamp


def _list_date_readings(text: str) -> dict[str, str]:
    """Return the valid timestamps that `text` may mean, by the order of year, month and day."""
    readings = {"ymd": text}
    if re.fullmatch(r"[1-6]\d{4}(\.\d+)?", text, re.A):  # a date cell that lost its format
        readings = {"ymd": (_EXCEL_EPOCH + timedelta(int(text[:5]))).isoformat()}
    elif match := _NUMERIC_DATE.match(text):
        first, second, third = (match[group].zfill(2) for group in (1, 3, 4))
        readings = {"ymd": f"{first}-{second}-{third}"}
        if len(third) == 4:
            readings = {"dmy": f"{third}-{second}-{first}", "mdy": f"{third}-{first}-{second}"}
            if match[2] == ".":
                readings = {"dotted": readings["dmy"]}
    elif month := re.search("|".join(_MONTHS), text.lower()):
        numbers = sorted(re.findall(r"\d+", text, re.A)[:2], key=len)
        day, year = numbers if len(numbers) == 2 else ("", "")
        readings = {"named": f"{year}-{_MONTHS.index(month[0]) + 1:02}-{day.zfill(2)}"}
    timestamps = {order: parse_timestamp(value) for order, value in readings.items()}
    return {order: value for order, value in timestamps.items() if "18" <= value < "22"}


@lru_cache(maxsize=4)
def _list_date_orders(sheet: Sheet, position: int) -> set[str]:
    cells = {line[position] for _, line in sheet.lines if position < len(line)}
    readings = (reading for reading in map(_list_date_readings, cells) if len(reading) == 1)
    return {order for reading in readings for order in reading} & {"dmy", "mdy"}


def _get_cell(row: SpreadsheetRow, column: ColumnName) -> str:
    text = row.get_string(column)
    return "" if len(text) < 10 and text.casefold() in MISSING_VALUES else text


def _read_row(row: SpreadsheetRow) -> tuple[Report, bool]:
    """Return the row's report, and whether anything shows its kind."""
    body = _get_cell(row, _TEXT_COLUMN)
    sections = {heading: _get_cell(row, column) for heading, column in _COLUMN_BY_HEADING.items()}
    title, kind_name = _get_cell(row, _TITLE_COLUMN), _get_cell(row, _KIND_COLUMN)
    narrative = "\n".join([body, sections["Findings"], sections["Impression"]]).strip()
    kind = classify_report((), kind_name, "") or classify_report(
        {kind_name.upper()}, title, narrative
    )
    if not kind and sections["Final diagnosis"]:
        kind = "pathology"
    if not kind and re.match(r"(?i)lab|microbio|chemi|cardio|ha?emato", kind_name):
        raise InputError(UNKNOWN_KIND)
    if kind != "pathology":  # where a diagnosis is the reason for the examination
        del sections["Final diagnosis"]
    blocks = [f"{heading}:\n{value}" for heading, value in sections.items() if value not in body]
    text = clean_text("\n\n".join([body, *blocks]).replace("_x000D_", ""))
    status = parse_status(_get_cell(row, ("report status", "result status", "status")))
    if not text and status != "cancelled":
        raise InputError(NO_TEXT)
    patient = ReportPatient(
        _get_cell(row, PATIENT_COLUMN),
        _get_cell(row, ("issuer", "issuer of patient id")),
        _get_cell(row, ("patient name", "name")),
        get_row_timestamp(row, ("date of birth", "dob", "patient birth date", "birth date"))[:8],
        parse_sex(_get_cell(row, ("sex", "gender", "patient sex"))),
    )
    accession_number = _get_cell(row, _ACCESSION_COLUMN)
    study_uid = _get_cell(row, ("study instance uid", "study uid"))
    identifier = _get_cell(row, _IDENTIFIER_COLUMN) or accession_number or _get_cell(row, "id")
    if (
        max(map(len, (patient.patient_id, identifier, accession_number, study_uid)))
        > MAX_FIELD_LENGTH
    ):
        raise InputError(f"an identifier is over {MAX_FIELD_LENGTH} characters long")
    day = get_row_timestamp(row, DATE_COLUMN)[:8]
    source = " ".join(
        _get_cell(row, c) for c in (("side", "laterality"), "lobe", SITE_COLUMN)
    ).strip()
    report = Report(
        kind or "radiology",
        patient,
        identifier or study_uid or derive_identifier(day, source, text),
        status,
        text,
        accession_number,
        study_uid=study_uid,
        date=day,
        issued=get_row_timestamp(row, _ISSUED_COLUMN),
        title=title,
        specimen_source=source,
    )
    return report, kind is not None

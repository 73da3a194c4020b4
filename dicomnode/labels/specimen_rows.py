"""The rows of a label file that give a patient ID, a date and a site. They link like pathology."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched

from dicomnode.labels.linking import link_reports
from dicomnode.reports.anatomy import parse_location
from dicomnode.reports.model import Report, ReportPatient
from dicomnode.reports.spreadsheet_reader import (
    DATE_COLUMN,
    PATIENT_COLUMN,
    SITE_COLUMN,
    get_row_timestamp,
)
from dicomnode.reports.vocabulary import Vocabulary
from dicomnode.storage import report_links, reports
from dicomnode.storage.report_screening import is_report_banned
from dicomnode.storage.reports import StoredReport
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.grouping import group_by
from retrieval.errors import InputError
from retrieval.spreadsheets import MISSING_VALUES, SpreadsheetRow

_PATIENTS_PER_COMMIT = 50


@dataclass(frozen=True)
class RowResult:
    case_id: int | None = None  # of the lesion that it labels
    cause: str = ""  # otherwise, why it labels none
    is_kept: bool = True
    study_uids: tuple[str, ...] = ()


class _DryRunError(Exception):
    """Aborts the transaction."""


def read_specimen_row(row: SpreadsheetRow, diagnosis: str, vocabulary: Vocabulary) -> Report:
    """Return the row as a report. Raises InputError unless it has a patient ID, date and site."""
    patient_id = row.get_string(PATIENT_COLUMN)
    if patient_id.casefold() in MISSING_VALUES or SITE_COLUMN not in row.sheet:
        keys = "accession number, study UID or lesion UID, and no patient ID with date and site"
        raise InputError(f"it names no {keys}")
    if not (date := get_row_timestamp(row, DATE_COLUMN)[:8]):
        raise InputError("it has a patient ID and no date of collection")
    cells = (row.get_string(column) for column in (("side", "laterality"), "lobe", SITE_COLUMN))
    source = " ".join(filter(None, cells))
    if not (location := parse_location(source, vocabulary))[0]:
        raise InputError("its site is empty, or names no organ in the vocabulary")
    patient = ReportPatient(patient_id, row.get_string(("issuer", "issuer of patient id")))
    identifier = " ".join(filter(None, ("label", date, *location)))
    return Report(
        "pathology", patient, identifier, "final", diagnosis, date=date, specimen_source=source
    )


def store_specimen_rows(
    store: Store, rows: Mapping[SpreadsheetRow, Report], actor: str, dry_run: bool
) -> Iterator[tuple[SpreadsheetRow, RowResult]]:
    """Store and link `rows`. They replace an earlier file's rows of that patient, date and site."""
    by_patient = group_by(rows, lambda row: rows[row].patient.patient_id)
    for groups in batched(by_patient, _PATIENTS_PER_COMMIT, strict=False):
        batch = [row for group in groups for row in group]
        with suppress(_DryRunError), store.write_batch() as txn:
            exclusions = store.exclusions.load()
            allowed = [row for row in batch if not is_report_banned(txn, exclusions, rows[row])]
            report_ids = dict(
                zip(allowed, _replace_rows(txn, [rows[r] for r in allowed], actor), strict=True)
            )
            results = [_get_result(txn, report_ids.get(row)) for row in batch]
            if dry_run:
                raise _DryRunError
        if not dry_run:
            study_uids = sorted({uid for result in results for uid in result.study_uids})
            store.audit.record(actor, "label", studies=study_uids, reports=[*report_ids.values()])
        yield from zip(batch, results, strict=True)


def _replace_rows(txn: Txn, new_reports: Sequence[Report], actor: str) -> list[int]:
    """Store the reports, and return their IDs. An unchanged row keeps its ID and its decisions."""
    stored_by_report, keys = {}, {(report.patient, report.identifier) for report in new_reports}
    decisions = {}
    for patient_id in {report.patient.patient_id for report in new_reports}:
        for old in reports.list_reports(txn, "patient", patient_id):
            if old.is_label and (key := (old.report.patient, old.report.identifier)) in keys:
                if old.report in new_reports:
                    stored_by_report[old.report] = old
                else:
                    decisions[key] = report_links.get_decisions(txn, old.id)
                    report_links.remove_report(txn, old.id)
    for report in new_reports:
        if report not in stored_by_report:
            stored = StoredReport(reports.allocate_report_id(txn), report, actor, is_label=True)
            reports.put_report(txn, stored)
            report_links.put_decisions(
                txn, stored.id, decisions.get((report.patient, report.identifier), ())
            )
            stored_by_report[report] = stored
    link_reports(txn, stored_by_report.values())
    return [stored_by_report[report].id for report in new_reports]


def _get_result(txn: Txn, report_id: int | None) -> RowResult:
    if report_id is None:
        return RowResult(cause="its patient is on the exclusion list", is_kept=False)
    if not (links := report_links.get_links(txn, report_id)):
        return RowResult(cause="no study has its patient ID")
    [link] = links
    return RowResult(link.case_id, " ".join(link.evidence), study_uids=link.study_uids)

"""Received reports, in every version, and the keys by which their patients' studies find them.

No file holds a report that came by HL7, FHIR or spreadsheet, so these rows are primary data.
"""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dicomnode.reports.model import Report
from dicomnode.storage.cases import add_to_total
from dicomnode.storage.patients import PatientIdentity
from dicomnode.storage.tables import SecondaryIndex, Table, Txn

if TYPE_CHECKING:
    from dicomnode.reports.vocabulary import Vocabulary


class StoredReport(Struct, frozen=True):
    id: int
    report: Report
    source: str  # its first sender
    instance_uid: str = ""  # of the DICOM instance that it was read from
    is_label: bool = False  # a row of `dicomnode label`, whose text is one diagnosis
    needs_review: bool = False  # `forget` erased a study that it may be about

    @property
    def identities(self) -> list[PatientIdentity]:
        return list_report_identities(self.report)


REPORTS = Table("reports", StoredReport, rebuild="recover", erase="custom")
# By "patient ID", "study UID", "accession NUMBER", "instance UID", or "digest", "content"
# or "correction" and a hash.
REPORTS_BY_KEY = SecondaryIndex("key-reports", rebuild="clear", erase="custom")
# The text of the site's "extension", and the "version" that the reports were last linked with.
VOCABULARY = Table("vocabulary", str, rebuild="recover", erase="keep")


def format_report_key(report_id: int) -> str:
    return f"{report_id:012}"


def get_report(txn: Txn, report_id: int) -> StoredReport | None:
    return REPORTS.get(txn, format_report_key(report_id))


def require_report(txn: Txn, report_id: int) -> StoredReport:
    return REPORTS.require(txn, format_report_key(report_id))


def list_report_ids(txn: Txn, kind: str, value: str) -> list[int]:
    """Return the reports with a key of `REPORTS_BY_KEY`. An empty `value` matches none."""
    return list(map(int, REPORTS_BY_KEY.list_members(txn, f"{kind} {value}"))) if value else []


def list_reports(txn: Txn, kind: str, value: str) -> list[StoredReport]:
    return [require_report(txn, report_id) for report_id in list_report_ids(txn, kind, value)]


def list_report_identities(report: Report) -> list[PatientIdentity]:
    """Return the report's patient under each of their IDs, the primary one first."""
    primary = PatientIdentity.from_attributes(report.patient.attributes)
    others = report.patient.other_ids
    return [primary, *(replace(primary, patient_id=id_, issuer=issuer) for id_, issuer in others)]


def compute_report_digest(report: Report) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(report)).hexdigest()[:32]


def compute_content_digest(report: Report) -> str:
    """Return a digest that is equal for one report that is filed under two patients."""
    content = msgspec.msgpack.encode((report.identifier, report.date, report.text))
    return hashlib.sha256(content).hexdigest()[:32]


def allocate_report_id(txn: Txn) -> int:
    while get_report(txn, report_id := add_to_total(txn, "report", 1)):
        pass  # a repair may have recovered the counter from an older copy than the reports
    return report_id


def put_report(txn: Txn, stored: StoredReport) -> None:
    """Store `stored`, in place of any report with its ID."""
    delete_report(txn, stored.id)
    REPORTS.put(txn, format_report_key(stored.id), stored)
    index_reports(txn, [stored])


def delete_report(txn: Txn, report_id: int) -> None:
    """Delete a report's row and index entries. `report_links.remove_report` also unlinks it."""
    if stored := get_report(txn, report_id):
        REPORTS.delete(txn, format_report_key(report_id))
        for key in list_lookup_keys(stored):
            REPORTS_BY_KEY.remove(txn, key, str(report_id))


def index_reports(txn: Txn, reports: Iterable[StoredReport]) -> None:
    """Add `reports` to the derived indexes, which a rebuild clears."""
    for stored in reports:
        for key in list_lookup_keys(stored):
            REPORTS_BY_KEY.add(txn, key, str(stored.id))


def list_lookup_keys(stored: StoredReport) -> set[str]:
    """An accession number is a key only without a patient ID, since issuers reuse numbers."""
    report = stored.report
    keys = [("patient", identity.patient_id) for identity in stored.identities]
    keys += [("study", report.study_uid), ("instance", stored.instance_uid)]
    keys.append(("accession", "" if report.patient.patient_id else report.accession_number.upper()))
    keys.append(("digest", compute_report_digest(report)))
    keys.append(("content", content_digest := compute_content_digest(report)))
    keys.append(("correction", content_digest if report.status == "corrected" else ""))
    return {f"{kind} {value}" for kind, value in keys if value}


def get_vocabulary(txn: Txn) -> Vocabulary:
    """Return the vocabulary with the site's extension, as the pipeline last stored it."""
    from dicomnode.reports.vocabulary import parse_vocabulary  # slow to import

    return parse_vocabulary(get_vocabulary_extension(txn))


def get_vocabulary_extension(txn: Txn) -> str:
    """Return the text of the site's extension; "" without one."""
    return VOCABULARY.get(txn, "extension") or ""


def set_vocabulary(txn: Txn, key: Literal["extension", "version"], value: str) -> None:
    VOCABULARY.put(txn, key, value)

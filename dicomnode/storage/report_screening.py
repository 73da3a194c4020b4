"""Applies the exclusion list to arriving reports and patient merges."""

from collections.abc import Iterable, Mapping

from dicomnode.reports.model import Report, ReportPatient
from dicomnode.storage import patients
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.exclusion_list import Exclusion, ExclusionList, ExclusionStore
from dicomnode.storage.patients import PatientIdentity
from dicomnode.storage.pending_labels import LabelRow
from dicomnode.storage.report_patients import PatientMatcher
from dicomnode.storage.reports import StoredReport, get_report, list_report_identities
from dicomnode.storage.screening import exclude_confidential, find_storage_bans
from dicomnode.storage.tables import Txn


def format_order_subject(patient_id: str, number: str) -> str:
    """Return what the list holds, in place of a study UID, for an accession or report number."""
    return f"order {patient_id} {number.upper()}"


def is_report_banned(txn: Txn, exclusions: ExclusionList, report: Report) -> bool:
    """Return whether the report may be of a "never-stored" patient, study or order."""
    if not exclusions.entries:
        return False
    identities = list_report_identities(report)
    numbers = report.identifier, report.accession_number, *report.other_accession_numbers
    subjects = [format_order_subject(i.patient_id, n) for i in identities for n in numbers if n]
    entries = [entry for subject in subjects for entry in exclusions.find_entries((), subject)]
    examined_uids = PatientMatcher(txn).match_report(StoredReport(0, report, "")).examined_uids
    return any(entry.level == "never-stored" for entry in entries) or any(
        find_storage_bans(txn, exclusions, identity, study_uid)
        for identity in identities
        for study_uid in (report.study_uid, *examined_uids)
    )


def exclude_confidential_report(txn: Txn, store: ExclusionStore, report: Report) -> None:
    """Exclude the report's patient from hits or, if it has no PatientID, the examined studies."""
    for identity in list_report_identities(report):
        exclude_confidential(store, identity, report.study_uid)
        if not identity.patient_id:
            matched = PatientMatcher(txn).match_report(StoredReport(0, report, ""))
            for study_uid in matched.examined_uids:
                exclude_confidential(store, identity, study_uid)


def is_label_banned(txn: Txn, exclusions: ExclusionList, row: LabelRow) -> bool:
    patient, number = ReportPatient(row.patient_id), row.accession_number
    report = Report("pathology", patient, number, "final", row.text, study_uid=row.study_uid)
    return is_report_banned(txn, exclusions, report)


def ban_orders(
    txn: Txn,
    exclusions: ExclusionList,
    entries_by_study: Mapping[str, Exclusion],
    report_ids: Iterable[int],
) -> None:
    """Extend `forget`'s entries to the accession and report numbers of what it erases."""
    for uid, entry in entries_by_study.items():
        study = STUDIES.get(txn, uid)
        if study and (number := study.attributes.get("AccessionNumber")):
            for patient_id in ("", study.patient[0]):
                subject = format_order_subject(patient_id, number)
                exclusions.add(exclusions.derive_entry(entry, subject))
    matcher = PatientMatcher(txn)
    for stored in filter(None, (get_report(txn, report_id) for report_id in report_ids)):
        if not is_report_banned(txn, exclusions, report := stored.report):
            subject = format_order_subject(report.patient.patient_id, report.identifier)
            uids = sorted(matcher.match_report(stored).certain_uids & entries_by_study.keys())
            exclusions.add(
                exclusions.derive_entry(entries_by_study[uids[0]], subject)
                if uids
                else exclusions.create_entry(subject, "never-stored", "forget")
            )


def extend_exclusions(
    txn: Txn, store: ExclusionStore, merged: Iterable[PatientIdentity]
) -> list[Exclusion]:
    """Extend each entry that covers one of the `merged` identities to all, and return them."""
    exclusions = store.load()
    aliases = {alias for identity in merged for alias in patients.list_aliases(txn, identity)}
    entries = exclusions.find_entries(aliases)
    store.add_entries(
        exclusions.derive_entry(entry, alias)
        for entry in entries
        for alias in aliases
        if entry not in exclusions.find_entries([alias])
    )
    return entries

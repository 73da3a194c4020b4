"""Selects and deletes the reports of the patients and studies that `forget` erases."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from dicomnode.storage import patients, pending_labels, report_links, reports
from dicomnode.storage.patients import PatientIdentity
from dicomnode.storage.pending_labels import LabelRow
from dicomnode.storage.report_patients import PatientMatcher
from dicomnode.storage.reports import StoredReport
from dicomnode.storage.tables import Txn


def list_recorded_identities(txn: Txn, patient_id: str) -> set[PatientIdentity]:
    """Return the patients with this ID whom reports, merges or kept label rows name."""
    stored = _list_possible_reports(txn, PatientIdentity(patient_id))
    identities = {patients.resolve_merges(txn, report.identities[0]) for report in stored}
    identities.update(record.current for record in patients.MERGES.get(txn, patient_id) or ())
    if not identities and _list_label_rows(txn, {patient_id}):
        identities.add(PatientIdentity(patient_id))
    return {identity for identity in identities if identity.patient_id == patient_id}


def select_patient_reports(
    txn: Txn, identity: PatientIdentity, study_uids: Collection[str]
) -> tuple[set[int], set[int]]:
    """Return the reports that must be of the patient with these studies, and those that may be."""
    matcher, certain_ids, possible_ids = PatientMatcher(txn), set[int](), set[int]()
    known = matcher.list_known_identities(identity)
    for stored in _list_possible_reports(txn, identity):
        current = patients.resolve_merges(txn, stored.identities[0])
        has_own_study = not matcher.match_report(stored).certain_uids.isdisjoint(study_uids)
        is_certain = has_own_study or patients.must_be_same(identity, current, known)
        (certain_ids if is_certain else possible_ids).add(stored.id)
    return certain_ids, possible_ids


def _list_possible_reports(txn: Txn, identity: PatientIdentity) -> list[StoredReport]:
    aliases = patients.list_aliases(txn, identity)
    named = (r for alias in aliases for r in reports.list_reports(txn, "patient", alias.patient_id))
    return [
        stored
        for stored in {stored.id: stored for stored in named}.values()
        if any(patients.may_be_same(a, b) for a in aliases for b in stored.identities)
    ]


def erase_patient_records(txn: Txn, identity: PatientIdentity) -> None:
    """Delete the merges and the kept label rows that name a patient."""
    aliases = patients.list_aliases(txn, identity)
    for row in _list_label_rows(txn, {alias.patient_id for alias in aliases}):
        pending_labels.remove_pending_label(txn, row)
    for alias in aliases:
        for record in patients.MERGES.get(txn, alias.patient_id) or ():
            if any(patients.are_compatible(record.current, other) for other in aliases):
                patients.remove_merge(txn, record)


def _list_label_rows(txn: Txn, patient_ids: Collection[str]) -> list[LabelRow]:
    rows = (row for group in pending_labels.PENDING_LABELS.values(txn) for _, row in group)
    return [row for row in rows if row.patient_id in patient_ids]


def select_study_reports(txn: Txn, study_uids: Collection[str]) -> set[int]:
    """Return every version of the reports that are about these studies, and about no other."""
    _, matches = PatientMatcher(txn).collect_patients(study_uids)
    selected = set()
    for matched in matches:
        stored, uids = matched.stored, set(matched.examined_uids)
        links = report_links.get_links(txn, stored.id)
        uids.update(link.locator.study_uid for link in links if link.locator)
        uids.update(filter(None, [stored.report.study_uid]))
        if uids and uids <= matched.certain_uids and all(uid in study_uids for uid in uids):
            selected.add(stored.id)
    by_identifier = {m.stored.report.identifier: m for m in matches if m.stored.id in selected}
    return selected | {
        matched.stored.id
        for matched in matches
        if (first := by_identifier.get(matched.stored.report.identifier))
        and not first.certain_uids.isdisjoint(matched.studies)
    }


def detach_reports(txn: Txn, study_uid: str) -> None:
    """Unlink the reports that stay when a study is erased.

    One that may have been about it needs a review from now on, as it would otherwise be linked to
    whichever lesion or patient is left.
    """
    for report_id in report_links.list_study_report_ids(txn, study_uid):
        stored = reports.get_report(txn, report_id)
        links = report_links.get_links(txn, report_id)
        candidate_uids = {locator.study_uid for link in links for locator in link.candidates}
        if stored and study_uid in candidate_uids:
            hold_reports(txn, [report_id])
        decisions = report_links.get_decisions(txn, report_id)
        report_links.put_decisions(
            txn,
            report_id,
            (
                replace(decision, action="unlink", locator=None, mark=None)
                if decision.locator and decision.locator.study_uid == study_uid
                else decision
                for decision in decisions
            ),
        )
        report_links.unlink_report(txn, report_id)


def hold_reports(txn: Txn, report_ids: Iterable[int]) -> None:
    """Keep reports from being linked by anything but a reviewer."""
    for stored in filter(None, (reports.get_report(txn, i) for i in report_ids)):
        reports.put_report(txn, replace(stored, needs_review=True))

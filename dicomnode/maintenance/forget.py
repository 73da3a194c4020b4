"""`dicomnode forget`: selects the data of patients or studies, and erases it everywhere."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations

import msgspec
from pydicom import Dataset

from dicomnode.dicom.provenance import CARD_CLASS, KOS_CLASS, is_answer_object
from dicomnode.dicom.values import get_items, get_string
from dicomnode.imaging.model import Diagnostic
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.node import Node
from dicomnode.storage import (
    erasure,
    patients,
    recovery_copy,
    report_erasure,
    report_screening,
    reports,
)
from dicomnode.storage.admission import get_header_identity
from dicomnode.storage.annotation_index import ANNOTATIONS_BY_REFERENCE
from dicomnode.storage.case_codes import CODE_BY_STUDY, find_study_uid
from dicomnode.storage.catalogue import SERIES, STUDIES, Instance, Series, list_instances
from dicomnode.storage.conflicts import PATIENT_CLAIMS, QUARANTINE
from dicomnode.storage.diagnostics import PROBLEMS, set_diagnostics
from dicomnode.storage.exclusion_list import Exclusion
from dicomnode.storage.patients import PatientIdentity, are_compatible
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.wiping import wipe_deleted_data
from retrieval.errors import InputError, ReportableError
from retrieval.index.batches import map_in_batches, run_in_batches

_MAX_WRITE_SECONDS = 5  # an older file in `incoming/` was left by a kill, and may be theirs


@dataclass
class ErasureSelection:
    study_uids: set[str] = field(default_factory=set)
    quarantined: list[Instance] = field(default_factory=list)  # theirs, in whatever study
    answer_uids: set[str] = field(default_factory=set)  # their cards, KOSs and reports elsewhere
    instance_count: int = 0
    unmatched_names: list[str] = field(default_factory=list)  # requested, and matching nothing
    patients: dict[PatientIdentity, set[str]] = field(default_factory=dict)  # with their studies
    review_uids: list[str] = field(default_factory=list)  # may be theirs, and are kept
    report_ids: set[int] = field(default_factory=set)
    review_report_ids: set[int] = field(default_factory=set)  # may be theirs, and are kept


@dataclass(frozen=True)
class ForgetResult:
    studies: list[str]
    instances: int
    sent: list[erasure.DeliveredAnswer]
    referring: list[str]  # marks that are filed in other studies
    reports: int = 0


def select_for_erasure(
    store: Store,
    patient_ids: Sequence[str],
    study_names: Sequence[str],
    issuer: str | None = None,
    birth_date: str = "",
    report_ids: Sequence[int] = (),
) -> ErasureSelection:
    """Select the data of `patient_ids` and `study_names`. No name is a wildcard pattern.

    A study is named by its UID, accession number or case code. Of a patient, only what must be
    theirs is selected. `birth_date` is YYYYMMDD. Raises InputError if several patients match.
    """
    if not all(name.strip() for name in (*patient_ids, *study_names)):
        raise InputError("an empty ID names nobody")
    selection, files, review_uids = ErasureSelection(), set(), set()
    with store.read() as txn:
        quarantined = [row.instance for row in QUARANTINE.values(txn)]
        for name in study_names:
            is_quarantined = any(instance.study_uid == name.strip() for instance in quarantined)
            if uid := name.strip() if is_quarantined else find_study_uid(txn, name.strip()):
                selection.study_uids.add(uid)
            else:
                selection.unmatched_names.append(f"study {name}")
        by_file = _read_identities(store, txn, quarantined if patient_ids else [])
        by_report = {c.instance_uid: c.identity for row in PATIENT_CLAIMS.values(txn) for c in row}
        for report_id in report_ids:
            if reports.get_report(txn, report_id):
                selection.report_ids.add(report_id)
            else:
                selection.unmatched_names.append(f"report {report_id}")
        for typed_id in map(str.strip, patient_ids):
            requested = PatientIdentity(typed_id, issuer or "", "", birth_date)
            patient_id = patients.resolve_merges(txn, requested).patient_id
            studies = patients.list_studies_with_id(txn, patient_id)
            by_study = {study.uid: patients.get_identity(study) for study in studies}
            known = {*by_study.values(), *by_file.values(), *by_report.values()}
            known.update(_list_moved_identities(txn, patient_id))
            known = {identity for identity in known if identity.patient_id == patient_id}
            requested = PatientIdentity(patient_id, issuer or "", "", birth_date)
            if not any(are_compatible(requested, identity) for identity in known):
                known |= report_erasure.list_recorded_identities(txn, patient_id)
            target = _identify_patient(requested, known, issuer, by_study)
            aliases = patients.list_aliases(txn, target)
            for alias in aliases:
                studies = patients.list_studies_with_id(txn, alias.patient_id)
                review_uids |= {s.uid for s in studies if patients.may_share_patient(aliases, s)}
            if certain := {i for i in known if patients.must_be_same(target, i, known)}:
                selection.patients[target] = {uid for uid in by_study if by_study[uid] in certain}
                selection.study_uids |= selection.patients[target]
                selection.answer_uids |= {uid for uid in by_report if by_report[uid] in certain}
                files |= {file for file in by_file if by_file[file] in certain}
                own_ids, possible_ids = report_erasure.select_patient_reports(
                    txn, target, selection.patients[target]
                )
                selection.report_ids |= own_ids
                selection.review_report_ids |= possible_ids
            else:
                selection.unmatched_names.append(f"patient {typed_id}")
        selection.report_ids |= report_erasure.select_study_reports(txn, selection.study_uids)
    selection.review_report_ids -= selection.report_ids
    uids = selection.study_uids
    selection.quarantined = [i for i in quarantined if i.study_uid in uids or i.file in files]
    selection.answer_uids.update(_iterate_answer_uids(store, uids))
    stored_studies = filter(None, map_in_batches(store.read, uids, STUDIES.get))
    selection.instance_count = sum(study.instance_count for study in stored_studies)
    selection.review_uids = sorted(review_uids - uids)
    return selection


def _list_moved_identities(txn: Txn, patient_id: str) -> list[PatientIdentity]:
    """Return what is recorded of a patient whose studies were moved to other people."""
    uids = patients.STUDIES_BY_FORMER_ID.list_members(txn, patient_id)
    former = (i for uid in uids for i in patients.FORMER_IDENTITIES.get(txn, uid) or ())
    return [identity for identity in former if patients.list_aliases(txn, identity) == {identity}]


def _read_identities(
    store: Store, txn: Txn, instances: list[Instance]
) -> dict[str, PatientIdentity]:
    """Return the patient in the header of each quarantined instance, by file name."""
    identities = {}
    for instance in instances:
        with suppress(ReportableError):  # an interrupted `forget` has removed the file
            reader = InstanceReader.from_instances(store, txn, [instance])
            identities[instance.file] = get_header_identity(reader.read_header(instance.uid))
    return identities


def _identify_patient(
    requested: PatientIdentity,
    known: set[PatientIdentity],
    issuer: str | None,
    by_study: dict[str, PatientIdentity],
) -> PatientIdentity:
    """Complete `requested` from the compatible identities. Raises InputError if ambiguous."""
    matches = [i for i in dict.fromkeys(by_study.values()) if are_compatible(requested, i)]
    matches = matches or [i for i in known if are_compatible(requested, i)]
    matches = [i for i in matches if i.issuer == issuer] or matches
    matches = [i for i in matches if i.birth_date == requested.birth_date != ""] or matches
    if not all(are_compatible(a, b) for a, b in combinations(matches, 2)):
        issuers = sorted({identity.issuer for identity in matches})
        option = f"--issuer from {issuers}" if len({*issuers} - {""}) > 1 else "--birth-date"
        uids = ", ".join(sorted(uid for uid, identity in by_study.items() if identity in matches))
        raise InputError(
            f"several patients have that ID; choose with {option}, or by --study from {uids}"
        )
    return patients.combine_identities([requested, *matches])


def _iterate_answer_uids(store: Store, study_uids: set[str]) -> Iterator[str]:
    """Match the case codes in cards and KOSs, which outlive the node's record of an answer."""
    codes = set(filter(None, map_in_batches(store.read, study_uids, CODE_BY_STUDY.get)))

    def create_reader(txn: Txn, series: Series) -> InstanceReader | None:
        if series.attributes.get("Modality") not in ("OT", "KO") or series.study_uid in study_uids:
            return None
        instances = list_instances(txn, series.uid)
        answers = (i for i in instances if i.sop_class_uid in (CARD_CLASS, KOS_CLASS))
        return InstanceReader.from_instances(store, txn, answers)

    for reader in filter(None, SERIES.map_values(store.read, create_reader) if codes else ()):
        for uid in reader.files:
            with suppress(ReportableError):  # `check` reports a file that cannot be read
                text = _get_answer_text(reader.read_header(uid))
                if any(code in text for code in codes):
                    yield uid


def _get_answer_text(header: Dataset) -> str:
    if not is_answer_object(header):
        return ""
    lines = (get_string(item, "TextValue") for item in get_items(header, "ContentSequence"))
    return " ".join([get_string(header, "ImageComments"), *lines])


def exclude_erased_subjects(store: Store, selection: ErasureSelection) -> None:
    """Exclude `selection` as never stored. Study entries detect a later merge to another ID."""
    with store.exclusions.edit() as exclusions, store.read() as txn:
        remaining_uids = set(selection.study_uids)
        parents: dict[str, Exclusion] = {}  # by study
        for identity, study_uids in selection.patients.items():
            entry = exclusions.create_entry(identity, "never-stored", "forget")
            exclusions.add(entry)
            for alias in patients.list_aliases(txn, identity) - {identity}:
                exclusions.add(exclusions.derive_entry(entry, alias))
            for study_uid in study_uids:
                exclusions.add(exclusions.derive_entry(entry, study_uid, identity))
            remaining_uids -= study_uids
            parents |= dict.fromkeys(study_uids, entry)
        for study_uid in remaining_uids:
            parents[study_uid] = exclusions.create_entry(study_uid, "never-stored", "forget")
            exclusions.add(parents[study_uid])
        report_screening.ban_orders(txn, exclusions, parents, selection.report_ids)


def is_forget_unfinished(store: Store) -> bool:
    with store.read() as txn:
        return PROBLEMS.has(txn, "forget")


def forget_selection(node: Node, selection: ErasureSelection, actor: str) -> ForgetResult:
    """Erase `selection`, and whatever an interrupted `forget` left. The node may be serving."""
    store, message = node.store, "a `forget` is not finished; if none runs, repeat it"
    with recovery_copy.acquire_maintenance_lock(store.directory):
        with store.write() as txn:
            set_diagnostics(txn, "forget", [Diagnostic("catalogue", message, problem=True)])
        journal = _extend_journal(store, selection)
        _audit_journal(store, actor, "forget begun", journal)
        with store.write() as txn:
            report_erasure.hold_reports(txn, selection.review_report_ids)
        erasure.Erasure(store, node.indexes, journal).run()
        run_in_batches(store.write_batch, selection.patients, patients.erase_former_identity)
        run_in_batches(store.write_batch, selection.patients, report_erasure.erase_patient_records)
        _audit_journal(store, actor, "forget", journal)
        erasure.delete_journal(store)
        (store.directory / recovery_copy.CORRUPT_CATALOGUE_FILE).unlink(missing_ok=True)
        recovery_copy.save_recovery_copy(store)
        wipe_deleted_data(store, node.indexes)
        store.files.remove_stale_files(_MAX_WRITE_SECONDS)
        with store.write() as txn:
            set_diagnostics(txn, "forget", ())
    groups = map_in_batches(store.read, journal.identifiers, ANNOTATIONS_BY_REFERENCE.list_members)
    study_uids, referring_uids = sorted(journal.study_uids), sorted(set().union(*groups))
    instance_count, report_count = len(journal.instance_uids), len(journal.report_ids)
    return ForgetResult(study_uids, instance_count, journal.sent, referring_uids, report_count)


def _extend_journal(store: Store, selection: ErasureSelection) -> erasure.ErasureJournal:
    journal = erasure.load_journal(store)
    journal.study_uids |= selection.study_uids
    journal.answer_uids |= selection.answer_uids
    journal.report_ids |= selection.report_ids
    for instance in selection.quarantined:
        journal.other_names.add(instance.file)
        if instance.study_uid not in journal.study_uids:
            journal.foreign_uids.add(instance.uid)
    erasure.save_journal(store, journal)
    return journal


def _audit_journal(store: Store, actor: str, action: str, journal: erasure.ErasureJournal) -> None:
    study_uids, foreign_uids = sorted(journal.study_uids), sorted(journal.foreign_uids)
    sent = msgspec.to_builtins(journal.sent)
    store.audit.record(
        actor,
        action,
        studies=study_uids,
        elsewhere=foreign_uids,
        sent=sent,
        reports=sorted(journal.report_ids),
    )

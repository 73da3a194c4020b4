"""Adds, removes and lists exclusion entries, and synchronises them with an opt-out list."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dicomnode.storage import patients
from dicomnode.storage.case_codes import find_study_uid
from dicomnode.storage.catalogue import STUDIES, STUDIES_BY
from dicomnode.storage.exclusion_list import (
    Exclusion,
    ExclusionLevel,
    ExclusionList,
    ExclusionOrigin,
)
from dicomnode.storage.patients import PatientIdentity, are_compatible, combine_identities
from dicomnode.storage.screening import find_study_exclusions
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import NotFoundError
from dicomnode.util.timestamps import format_timestamp
from retrieval.errors import InputError
from retrieval.index.batches import map_in_batches
from retrieval.spreadsheets import MISSING_VALUES, read_spreadsheet

PATIENT_ID_COLUMN = (
    *("patient id", "mrn", "medical record number", "hospital number"),
    *("patient number", "patient no", "patient mrn", "pid"),
)
ISSUER_COLUMN = ("issuer", "issuer of patient id", "assigning authority")

_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+e\+?\d+|\de\+\d+", re.IGNORECASE)
_DECIMAL_SUFFIX = re.compile(r"(?<=\d)[.,]00?$")
_MIN_LISTED_ID_LENGTH = 5  # above a group of digits in one formatted number


@dataclass(frozen=True)
class ExclusionRow:
    """An entry for display. The list holds only hashes, so its stored studies identify it."""

    id: str
    scope: str  # "patient" or "study"
    level: ExclusionLevel
    origin: ExclusionOrigin
    added: str | None  # in ISO 8601
    studies: list[str]  # UIDs of the stored studies that it covers
    other_ids: int  # how many more IDs of the patient it covers, through merges


def list_exclusion_rows(
    store: Store, entries: Sequence[Exclusion] | None = None
) -> list[ExclusionRow]:
    """Describe `entries`, or all, oldest first. A derived entry counts as its parent."""
    exclusions = store.exclusions.load()
    other_id_counts = Counter(e.parent_id for e in exclusions.entries.values() if e.patient)
    study_uids_by_entry: defaultdict[str, set[str]] = defaultdict(set)

    def find_root_ids(txn: Txn, uid: str) -> tuple[str, set[str]]:
        study = STUDIES.get(txn, uid)
        matches = find_study_exclusions(txn, exclusions, study) if study else []
        return uid, {entry.parent_id or entry.id for entry in matches}

    listed = list(exclusions.entries.values() if entries is None else entries)
    root_ids = {entry.id for entry in listed}
    relevant = (e for e in exclusions.entries.values() if (e.parent_id or e.id) in root_ids)
    uids = _list_candidate_studies(store, ExclusionList(exclusions.key, relevant))
    for uid, ids in map_in_batches(store.read, uids, find_root_ids):
        for entry_id in ids:
            study_uids_by_entry[entry_id].add(uid)
    return [
        ExclusionRow(
            entry.id,
            "patient" if entry.patient else "study",
            entry.level,
            entry.origin,
            format_timestamp(entry.added),
            sorted(study_uids_by_entry[entry.id]),
            other_id_counts[entry.id],
        )
        for entry in listed
        if not entry.parent_id
    ]


def _list_candidate_studies(store: Store, exclusions: ExclusionList) -> set[str]:
    """Return every study that `exclusions` covers, and few others, from index keys alone."""
    index, entries, uids = STUDIES_BY["PatientID"], exclusions.entries.values(), set[str]()
    if any(entry.patient for entry in entries):
        merged_ids = set(patients.iterate_merged_patient_ids(store.read))

        def may_be_listed(patient_id: str) -> bool:
            identities = [PatientIdentity(patient_id)]
            return patient_id in merged_ids or bool(exclusions.find_entries(identities))

        uids.update(index.scan_matching(store.read, may_be_listed))
    if any(entry.study_digest for entry in entries):
        all_uids = index.scan_matching(store.read, lambda _: True)
        uids.update(uid for uid in all_uids if exclusions.find_entries((), uid))
    return uids


def add_exclusions(
    store: Store,
    patient_ids: Sequence[str],
    study_names: Sequence[str],
    issuer: str,
    level: ExclusionLevel,
    actor: str,
) -> list[Exclusion]:
    """Exclude patients and studies, stored or not. A study that is not stored needs its UID."""
    subjects = _resolve_subjects(store, patient_ids, study_names, issuer)
    with store.exclusions.edit() as exclusions:
        entries = [exclusions.create_entry(subject, level, "manual") for subject in subjects]
        for entry in entries:
            exclusions.add(entry)
    store.audit.record(actor, "exclude", level=level, entries=[entry.id for entry in entries])
    return entries


def remove_exclusions(
    store: Store,
    patient_ids: Sequence[str],
    study_names: Sequence[str],
    issuer: str,
    entry_ids: Sequence[str],
    actor: str,
) -> list[ExclusionRow]:
    """Remove the entries for these patients or studies, or with these `entry_ids`.

    Raises NotFoundError, and removes nothing, if any of them is not on the list.
    """
    exclusions, entries = store.exclusions.load(), []
    for subject in _resolve_subjects(store, patient_ids, study_names, issuer):
        if isinstance(subject, str):
            matches = exclusions.find_entries((), subject)
        else:
            with store.read() as txn:
                matches = exclusions.find_entries(patients.list_aliases(txn, subject))
            matches = _select_issuer(exclusions, matches, subject)
        roots = [exclusions.entries[entry.parent_id or entry.id] for entry in matches]
        if isinstance(subject, str) and any(root.patient for root in roots):
            raise InputError(f"study {subject} is excluded through its patient: remove the patient")
        if not roots:
            raise NotFoundError(
                "a patient or study that was named is not on the list; nothing was removed"
            )
        entries += roots
    for entry_id in (entry_id.strip().lower() for entry_id in entry_ids):
        if entry_id not in exclusions.entries:
            raise NotFoundError(f"the list has no entry {entry_id}; nothing was removed")
        entries.append(exclusions.entries[entry_id])
    return delete_exclusion_entries(store, list(dict.fromkeys(entries)), actor)


def _select_issuer(
    exclusions: ExclusionList, entries: list[Exclusion], identity: PatientIdentity
) -> list[Exclusion]:
    """Drop the entries of other issuers. Raises InputError if several issuers match."""
    issuer = exclusions.hash_identity(identity).issuer
    matches = [e for e in entries if e.patient and (not issuer or e.patient.issuer in ("", issuer))]
    if len({e.patient.issuer for e in matches if e.patient and not e.parent_id} - {""}) > 1:
        raise InputError("several excluded patients have that ID: choose with --issuer or --entry")
    return matches


def delete_exclusion_entries(
    store: Store, entries: Sequence[Exclusion], actor: str
) -> list[ExclusionRow]:
    """Remove entries, and return them with the studies that they covered."""
    rows = list_exclusion_rows(store, entries)
    with store.exclusions.edit() as exclusions:
        exclusions.remove(entry.id for entry in entries)
    store.audit.record(actor, "unexclude", entries=[entry.id for entry in entries])
    return rows


def _resolve_subjects(
    store: Store, patient_ids: Sequence[str], study_names: Sequence[str], issuer: str
) -> list[PatientIdentity | str]:
    if not all(name.strip() for name in (*patient_ids, *study_names)):
        raise InputError("an empty ID names nobody")
    with store.read() as txn:
        identities = [_resolve_patient(txn, name.strip(), issuer.strip()) for name in patient_ids]
        return [*identities, *(_resolve_study(txn, name.strip()) for name in study_names)]


def _resolve_patient(txn: Txn, patient_id: str, issuer: str) -> PatientIdentity:
    """Add the stored name and birth date, which distinguish this patient from another issuer's."""
    identity = PatientIdentity(patient_id, issuer)
    stored = [patients.get_identity(s) for s in patients.list_studies_with_id(txn, patient_id)]
    same_issuer = [candidate for candidate in stored if issuer and candidate.issuer == issuer]
    combined = combine_identities([identity, *same_issuer])
    return combined if all(are_compatible(combined, other) for other in same_issuer) else identity


def _resolve_study(txn: Txn, name: str) -> str:
    is_uid = name.count(".") > 1 and name.replace(".", "").isdigit()
    if study_uid := find_study_uid(txn, name) or (name if is_uid else None):
        return study_uid
    raise NotFoundError(f"no stored study is named {name}; give its Study Instance UID")


@dataclass(frozen=True)
class OptOutSyncResult:
    patient_count: int  # in the file
    added_count: int
    absent: list[Exclusion]  # entries of an earlier sync that the file no longer holds
    warnings: list[str]
    unread_sheets: list[str]  # why each was not read; it may hold opt-outs


def sync_opt_outs(store: Store, path: Path, actor: str) -> OptOutSyncResult:
    """Exclude each patient in a CSV or Excel file as never a hit. The caller removes `absent`."""
    table = read_spreadsheet(path, PATIENT_ID_COLUMN)
    identities, warnings = [], []
    for row in table:
        patient_id = row.get_string(PATIENT_ID_COLUMN)
        if _ROUNDED_NUMBER.fullmatch(patient_id):
            raise row.make_error(
                "a spreadsheet has rounded the patient ID: export the column as text"
            )
        if patient_id.casefold() in MISSING_VALUES:
            warnings.append(f"row {row.location} has no patient ID, and excludes nobody")
        else:
            identities.append(PatientIdentity(patient_id, row.get_string(ISSUER_COLUMN)))
    if not identities:  # more likely a failed export than a list that everyone has left
        raise InputError(f"{path} holds no patient ID; `dicomnode exclude remove` lifts entries")
    with store.exclusions.edit() as exclusions:
        added_ids, listed_ids = set(), set()
        for identity in identities:
            for patient_id in _list_candidate_ids(identity.patient_id):
                candidate = PatientIdentity(patient_id, identity.issuer)
                entry = exclusions.create_entry(candidate, "never-hit", "sync")
                listed_ids.add(entry.id)
                if exclusions.add(entry):
                    added_ids.add(entry.id)
        synced = (e for e in exclusions.entries.values() if e.origin == "sync" and not e.parent_id)
        absent = [entry for entry in synced if entry.id not in listed_ids]
    store.audit.record(actor, "exclude", level="never-hit", entries=sorted(added_ids))
    unread_sheets = list(table.unread_sheets)
    return OptOutSyncResult(len(set(identities)), len(added_ids), absent, warnings, unread_sheets)


def _list_candidate_ids(cell: str) -> set[str]:
    """Return each ID that `cell` may denote, since excluding too much discloses nothing.

    It may hold a number with decimals, the components of an HL7 identifier, or several IDs.
    """
    parts = re.split(r"[\s,;/|~]+", cell)
    listed_ids = parts if all(len(part) >= _MIN_LISTED_ID_LENGTH for part in parts) else []
    ids = (_DECIMAL_SUFFIX.sub("", value.partition("^")[0]) for value in (cell, *listed_ids))
    return {cell, *ids} - {""}

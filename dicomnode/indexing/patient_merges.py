"""Applies ADT merges: files a patient's studies under their surviving ID.

A merge is stored, so it also moves what arrives later. Reports keep the ID that they came with,
and `patients.resolve_merges` gives their current one.
"""

from msgspec.structs import replace

from dicomnode.indexing.quarantine_job import correct_patient
from dicomnode.reports.model import PatientMerge
from dicomnode.storage import patients
from dicomnode.storage.catalogue import STUDIES, Attributes, Study, select_patient
from dicomnode.storage.conflicts import PatientClaim, add_patient_claim
from dicomnode.storage.patients import MergeRecord, PatientIdentity, get_identity
from dicomnode.storage.report_screening import extend_exclusions
from dicomnode.storage.screening import find_storage_bans
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn

_CLAIM_NAME = "an ADT merge"  # stands for the instance UID in a conflict


def receive_merge(store: Store, txn: Txn, merge: PatientMerge, source: str) -> list[str] | None:
    """Apply `merge`, and return the UIDs of the patient's studies; None if they are never stored.

    A study whose birth date, sex or issuer leaves its patient in doubt becomes a conflict.
    """
    attributes = {keyword: value for keyword, value in merge.current.attributes.items() if value}
    current = PatientIdentity.from_attributes(attributes)
    named = PatientIdentity.from_attributes(merge.former.attributes)
    former = replace(named, birth_date=current.birth_date, sex=current.sex)
    studies = [
        s for i in (named, current) for s in patients.list_studies_with_id(txn, i.patient_id)
    ]
    exclusions = store.exclusions.load()
    allowed = [s for s in studies if not find_storage_bans(txn, exclusions, get_identity(s), s.uid)]
    entries = extend_exclusions(txn, store.exclusions, (named, current))
    if any(entry.level == "never-stored" for entry in entries):
        for study in (s for s in allowed if patients.may_share_patient({named, current}, s)):
            add_patient_claim(txn, study.uid, PatientClaim(_CLAIM_NAME, source, {}))
        return None
    record = MergeRecord(former, attributes)
    is_new = patients.add_merge(txn, record)
    moved = [study for study in studies if apply_merges(txn, study.uid)]
    for study in studies if is_new and not moved else ():
        identity = get_identity(study)
        if patients.may_be_same(named, identity) and patients.names_other_patient(
            identity, current
        ):
            claim = PatientClaim(_CLAIM_NAME, source, _merge_attributes(study, attributes))
            add_patient_claim(txn, study.uid, claim)
    aliases = patients.list_aliases(txn, current)
    return [s.uid for a in aliases for s in patients.list_studies_with_id(txn, a.patient_id)]


def apply_merges(txn: Txn, study_uid: str) -> bool:
    """File a study under the ID that its patient was merged into. Return whether it moved."""
    study = STUDIES.get(txn, study_uid)
    if study is None or not (record := patients.find_last_merge(txn, get_identity(study))):
        return False
    attributes = _merge_attributes(study, record.attributes)
    is_moved = attributes != select_patient(study.attributes)
    if is_moved:
        correct_patient(txn, study, attributes)
    return is_moved


def _merge_attributes(study: Study, attributes: Attributes) -> Attributes:
    """A PACS that sends no issuer may file an answer that has one under a new patient."""
    merged = select_patient(study.attributes) | attributes
    return {k: v for k, v in merged.items() if k != "IssuerOfPatientID" or study.patient[1]}

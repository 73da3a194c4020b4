"""Instances that contradict the catalogue, grouped by study and cause for a user to resolve."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from msgspec import Struct

from dicomnode.storage import patients
from dicomnode.storage.catalogue import STUDIES, Attributes, Instance, Study, is_rejected
from dicomnode.storage.files import ObjectFiles
from dicomnode.storage.patients import PatientIdentity, get_identity, names_other_patient
from dicomnode.storage.tables import SecondaryIndex, Table, Txn

type ConflictCause = Literal[
    "series", "study", "content", "header", "patient", "report", "excluded"
]

CONFLICT_MESSAGES: dict[ConflictCause, str] = {
    "series": "its UID is already stored in another series",
    "study": "its series is stored in another study",
    "content": "its UID is already stored with other content",
    "header": "it came with a changed header from a sender that may not correct it",
    "patient": "its study is stored under another PatientID or issuer",
    "report": "it names another PatientID or issuer than the study's images",
    "excluded": "it names a patient who is never stored; if the study is theirs, forget it",
}


class QuarantinedInstance(Struct, frozen=True, array_like=True):
    """An instance that is on disk, but not in the catalogue."""

    instance: Instance
    live: bool
    cause: ConflictCause | None = None  # None until a worker has compared it
    identity: PatientIdentity | None = None  # of its header
    serial: int = 0  # orders the copies of one instance by arrival


class PatientClaim(Struct, frozen=True, array_like=True):
    """A catalogued report that arrived after its study's images, and names another patient.

    With empty `attributes`, it represents an instance that was refused as an excluded patient's.
    """

    instance_uid: str
    source: str
    attributes: Attributes  # of the patient

    @property
    def identity(self) -> PatientIdentity:
        return PatientIdentity.from_attributes(self.attributes)


QUARANTINE = Table("aside", QuarantinedInstance, rebuild="clear", erase="sweep")  # by file name
# File names, by SOP Instance UID.
QUARANTINED_COPIES = SecondaryIndex("uid-asides", rebuild="clear", erase="sweep")
# By study.
PATIENT_CLAIMS = Table("patient-claims", tuple[PatientClaim, ...], rebuild="recover", erase="sweep")


@dataclass(frozen=True)
class Conflict:
    """All the instances of one study that conflict in one way."""

    id: str
    study: str
    cause: ConflictCause
    instances: list[str]  # SOP Instance UIDs
    senders: list[str]
    stored_patient_id: str
    claimed_patient_ids: list[str]  # of the instances that dispute it

    @property
    def disputes_patient(self) -> bool:
        """True if no answer may be sent for the study, and it may not be a hit."""
        return bool(self.claimed_patient_ids) or self.cause == "excluded"

    def describe(self) -> str:
        others = f" and {len(self.instances) - 1} more" if self.instances[1:] else ""
        states = {"report": "indexed", "excluded": "not stored"}
        state = states.get(self.cause, "kept aside, and not indexed")
        effect = "; the study's answers are held" if self.disputes_patient else ""
        return (
            f"{self.instances[0]}: this object{others} of study {self.study}, from "
            f"{', '.join(self.senders)}, is {state}: {CONFLICT_MESSAGES[self.cause]}{effect} "
            f"(accept or discard conflict {self.id})"
        )


def put_quarantined(txn: Txn, quarantined: QuarantinedInstance) -> None:
    QUARANTINE.put(txn, quarantined.instance.file, quarantined)
    QUARANTINED_COPIES.add(txn, quarantined.instance.uid, quarantined.instance.file)


def remove_quarantined(txn: Txn, instance: Instance) -> None:
    QUARANTINE.delete(txn, instance.file)
    QUARANTINED_COPIES.remove(txn, instance.uid, instance.file)


def list_quarantined_copies(txn: Txn, instance_uid: str) -> list[QuarantinedInstance]:
    files = QUARANTINED_COPIES.list_members(txn, instance_uid)
    return [quarantined for file in files if (quarantined := QUARANTINE.get(txn, file))]


def add_patient_claim(txn: Txn, study_uid: str, claim: PatientClaim) -> None:
    claims = PATIENT_CLAIMS.get(txn, study_uid) or ()
    if claim not in claims:
        PATIENT_CLAIMS.put(txn, study_uid, (*claims, claim))


def iterate_quarantined(txn: Txn, study_uid: str) -> Iterator[QuarantinedInstance]:
    prefix = ObjectFiles.make_name(study_uid, "").rpartition("/")[0]
    rows = QUARANTINE.values(txn, start=prefix)
    return takewhile(lambda row: row.instance.file.startswith(prefix), rows)


def list_open_claims(txn: Txn, study: Study) -> list[PatientClaim]:
    """Return the claims that no correction or rejection note has resolved."""
    return [
        claim
        for claim in PATIENT_CLAIMS.get(txn, study.uid) or ()
        if not claim.attributes or disputes_patient(txn, study, claim.instance_uid, claim.identity)
    ]


def disputes_patient(txn: Txn, study: Study, uid: str, identity: PatientIdentity | None) -> bool:
    """Return whether instance `uid` names neither the study's current patient nor a former one."""
    if identity is None or is_rejected(txn, uid):
        return False
    known = (get_identity(study), *patients.get_former_identities(txn, study.uid))
    named = [other for other in known if other.patient_id]
    return bool(named) and all(names_other_patient(identity, other) for other in named)


def is_patient_disputed(txn: Txn, study: Study) -> bool:
    quarantined = iterate_quarantined(txn, study.uid) if QUARANTINE.count(txn) else ()
    disputes = (disputes_patient(txn, study, row.instance.uid, row.identity) for row in quarantined)
    return bool(list_open_claims(txn, study)) or any(disputes)


def list_conflicts(txn: Txn, study_uid: str = "") -> list[Conflict]:
    """Return the conflicts of `study_uid`, or of all studies if it is empty."""
    groups: defaultdict[tuple[str, ConflictCause], list[_ConflictMember]] = defaultdict(list)
    for row in iterate_quarantined(txn, study_uid) if study_uid else QUARANTINE.values(txn):
        if row.cause:
            member = _ConflictMember(row.instance.uid, row.instance.source, row.identity)
            groups[row.instance.study_uid, row.cause].append(member)
    claim_keys = (key for key, _ in PATIENT_CLAIMS.iterate_records(txn))
    for uid in [study_uid] if study_uid else (k.partition(b"\0")[2].decode() for k in claim_keys):
        for claim in list_open_claims(txn, study) if (study := STUDIES.get(txn, uid)) else ():
            member = _ConflictMember(claim.instance_uid, claim.source, claim.identity)
            groups[uid, "report" if claim.attributes else "excluded"].append(member)
    return [_create_conflict(txn, uid, cause, members) for (uid, cause), members in groups.items()]


class _ConflictMember(NamedTuple):
    uid: str
    sender: str
    identity: PatientIdentity | None


def _create_conflict(
    txn: Txn, study_uid: str, cause: ConflictCause, members: list[_ConflictMember]
) -> Conflict:
    study = STUDIES.get(txn, study_uid)
    claims = (m for m in members if study and disputes_patient(txn, study, m.uid, m.identity))
    return Conflict(
        id=hashlib.sha256(f"{study_uid} {cause}".encode()).hexdigest()[:12],
        study=study_uid,
        cause=cause,
        instances=sorted(member.uid for member in members),
        senders=sorted({member.sender for member in members}),
        stored_patient_id=_format_patient_id(get_identity(study)) if study else "",
        claimed_patient_ids=sorted({_format_patient_id(m.identity) for m in claims if m.identity}),
    )


def _format_patient_id(identity: PatientIdentity) -> str:
    return f"{identity.patient_id} ({identity.issuer})" if identity.issuer else identity.patient_id


def remove_patient_claims(txn: Txn, study_uid: str, uids: Container[str]) -> list[PatientClaim]:
    """Delete and return a study's claims that were made by the instances `uids`."""
    claims = PATIENT_CLAIMS.get(txn, study_uid) or ()
    remaining = tuple(claim for claim in claims if claim.instance_uid not in uids)
    PATIENT_CLAIMS.put_or_delete(txn, study_uid, remaining)
    return [claim for claim in claims if claim.instance_uid in uids]

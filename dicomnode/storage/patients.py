"""Patient identity: the two matching rules, and their use on the catalogue and its corrections.

There are two rules because the errors differ. `may_be_same` avoids showing a patient's own prior
as another's; `must_be_same` avoids erasing, linking or fetching another patient's data.
"""

import itertools
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import astuple, replace

from dicomnode.storage.catalogue import (
    STUDIES,
    STUDIES_BY,
    Attributes,
    Study,
    put_study,
    with_patient,
)
from dicomnode.storage.tables import SecondaryIndex, Table, Txn
from retrieval.index.batches import BeginTransaction, map_in_batches

COLLECTION_ISSUER_PREFIX = "collection:"  # followed by the name of a reference collection


class PatientIdentity(Struct, frozen=True, array_like=True):
    """Normalised attributes. An empty one is unknown, and so differs from nothing."""

    patient_id: str
    issuer: str = ""
    name: str = ""
    birth_date: str = ""  # YYYYMMDD
    sex: str = ""  # "F" or "M"

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, str]) -> PatientIdentity:
        """Normalise values that are keyed by DICOM keyword."""
        birth_date = attributes.get("PatientBirthDate", "").replace(".", "").replace("-", "")
        sex = attributes.get("PatientSex", "").upper()
        return cls(
            attributes.get("PatientID", ""),
            attributes.get("IssuerOfPatientID", ""),
            _normalise_name(attributes.get("PatientName", "")),
            birth_date if re.fullmatch(r"(18|19|20)[0-9]{6}", birth_date) else "",
            sex if sex in ("F", "M") else "",
        )


def may_be_same(a: PatientIdentity, b: PatientIdentity) -> bool:
    """The same ID, unless the issuers differ and so do name or birth date."""
    is_other_person = _differ(a.name, b.name) or _differ(a.birth_date, b.birth_date)
    return _has_same_id(a, b) and not (_differ(a.issuer, b.issuer) and is_other_person)


def must_be_same(a: PatientIdentity, b: PatientIdentity, known: Iterable[PatientIdentity]) -> bool:
    """The same ID, no conflict, and no `known` identity that could be only one of the two."""
    candidates = (other for other in known if other.patient_id == a.patient_id)
    is_ambiguous = (are_compatible(other, a) != are_compatible(other, b) for other in candidates)
    return are_compatible(a, b) and not any(is_ambiguous)


def are_compatible(a: PatientIdentity, b: PatientIdentity) -> bool:
    """The same ID, and no conflict in issuer, birth date or sex."""
    return _has_same_id(a, b) and not _have_issuer_conflict(a, b) and has_same_demographics(a, b)


def _have_issuer_conflict(a: PatientIdentity, b: PatientIdentity) -> bool:
    """A collection's IDs are its own, so its issuer conflicts with an unknown one too."""
    has_collection = any(p.issuer.startswith(COLLECTION_ISSUER_PREFIX) for p in (a, b))
    return a.issuer != b.issuer if has_collection else _differ(a.issuer, b.issuer)


def has_same_demographics(a: PatientIdentity, b: PatientIdentity) -> bool:
    """Distinguish a merge of one person's two IDs from the move of a study to another person."""
    return not _differ(a.birth_date, b.birth_date) and not _differ(a.sex, b.sex)


def names_other_patient(a: PatientIdentity, b: PatientIdentity) -> bool:
    """Return whether an instance of patient `a` would be misfiled under `b`."""
    return _differ(a.patient_id, b.patient_id) or _differ(a.issuer, b.issuer)


def combine_identities(identities: Iterable[PatientIdentity]) -> PatientIdentity:
    """Return the first known value of each attribute. There must be at least one identity."""
    columns = zip(*map(astuple, identities), strict=True)
    return PatientIdentity(*(next(filter(None, values), "") for values in columns))


def _has_same_id(a: PatientIdentity, b: PatientIdentity) -> bool:
    return bool(a.patient_id) and a.patient_id == b.patient_id


def _differ(a: str, b: str) -> bool:
    return bool(a and b) and a != b


def _normalise_name(person_name: str) -> str:
    """Keep the family name and the first given name, without order, case, accents or hyphens."""
    letters = unicodedata.normalize("NFKD", person_name.casefold())
    group = next(filter(None, letters.split("=")), "")
    plain = "".join(letter for letter in group if not unicodedata.combining(letter))
    plain = re.sub(r"(?<=[aou])e", "", plain if "^" in plain else plain.replace(",", "^"))  # ü, ue
    components = f"{plain}^".replace("'", "").split("^")
    family, given = (re.findall(r"\w+", component) for component in components[:2])
    return " ".join(sorted([*family, *given[:1]]))


# By study, oldest first.
FORMER_IDENTITIES = Table(
    "former-identities", tuple[PatientIdentity, ...], rebuild="recover", erase="custom"
)
STUDIES_BY_FORMER_ID = SecondaryIndex("former-id-studies", rebuild="recover", erase="custom")


class MergeRecord(Struct, frozen=True, array_like=True):
    """An ADT merge. `former` has the birth date and sex of the surviving patient."""

    former: PatientIdentity
    attributes: Attributes  # of the surviving patient

    @property
    def current(self) -> PatientIdentity:
        return PatientIdentity.from_attributes(self.attributes)


# By the former ID, and by the current one.
MERGES = Table("patient-merges", tuple[MergeRecord, ...], rebuild="recover", erase="custom")


def get_identity(study: Study) -> PatientIdentity:
    return PatientIdentity.from_attributes(study.attributes)


def get_former_identities(txn: Txn, study_uid: str) -> tuple[PatientIdentity, ...]:
    return FORMER_IDENTITIES.get(txn, study_uid) or ()


def get_identity_revision(txn: Txn, study_uid: str) -> int:
    """Count the corrections of a study's patient."""
    return len(get_former_identities(txn, study_uid))


def list_studies_with_id(txn: Txn, patient_id: str) -> list[Study]:
    uids = STUDIES_BY["PatientID"].list_members(txn, patient_id) if patient_id else ()
    return [STUDIES.require(txn, uid) for uid in uids]


def list_aliases(txn: Txn, identity: PatientIdentity) -> set[PatientIdentity]:
    """Return an identity, and those that a chain of merges has joined it with."""
    has_merges = FORMER_IDENTITIES.count(txn) or MERGES.count(txn)
    aliases, unvisited = {identity}, [identity] if has_merges else []
    while unvisited and (current := unvisited.pop()).patient_id:
        uids = STUDIES_BY["PatientID"].list_members(txn, current.patient_id)
        uids += STUDIES_BY_FORMER_ID.list_members(txn, current.patient_id)
        groups = [_list_merged_identities(txn, uid) for uid in set(uids)]
        groups += ({m.former, m.current} for m in MERGES.get(txn, current.patient_id) or ())
        for merged in groups:
            if any(may_be_same(current, entry) for entry in merged):
                unvisited += merged - aliases
                aliases |= merged
    return aliases


def iterate_merged_patient_ids(begin: BeginTransaction) -> Iterator[str]:
    """Yield every ID to which `list_aliases` may add another."""

    def list_ids(txn: Txn, study_uid: str) -> list[str]:
        return [identity.patient_id for identity in _list_merged_identities(txn, study_uid)]

    study_uids = STUDIES_BY_FORMER_ID.scan_matching(begin, lambda _: True)
    yield from itertools.chain.from_iterable(map_in_batches(begin, study_uids, list_ids))
    for record in itertools.chain.from_iterable(MERGES.scan_values(begin)):
        yield from (record.former.patient_id, record.current.patient_id)


def _list_merged_identities(txn: Txn, study_uid: str) -> set[PatientIdentity]:
    """Return a study's identities; none if it was never merged, or only moved to another person."""
    study, former = STUDIES.get(txn, study_uid), FORMER_IDENTITIES.get(txn, study_uid)
    if not (study and former):
        return set()
    current = get_identity(study)
    merged = {old for old in former if old.patient_id and has_same_demographics(old, current)}
    return {current, *merged} if merged and current.patient_id else set()


def add_merge(txn: Txn, record: MergeRecord) -> bool:
    """Store `record`, and return whether it is new. It replaces a merge that it reverses."""
    if record in (MERGES.get(txn, record.former.patient_id) or ()):
        return False
    chain = _list_merge_chain(txn, record.current)
    if any(are_compatible(earlier.current, record.former) for earlier in chain):
        remove_merge(txn, chain[0])
    for patient_id in {record.former.patient_id, record.current.patient_id}:
        MERGES.put(txn, patient_id, (*(MERGES.get(txn, patient_id) or ()), record))
    return True


def remove_merge(txn: Txn, record: MergeRecord) -> None:
    for patient_id in {record.former.patient_id, record.current.patient_id}:
        others = tuple(other for other in MERGES.get(txn, patient_id) or () if other != record)
        MERGES.put_or_delete(txn, patient_id, others)


def find_last_merge(txn: Txn, identity: PatientIdentity) -> MergeRecord | None:
    """Return the ADT merge that gave a patient their current ID; None if it is `identity`'s."""
    return next(reversed(_list_merge_chain(txn, identity)), None)


def resolve_merges(txn: Txn, identity: PatientIdentity) -> PatientIdentity:
    record = find_last_merge(txn, identity)
    return combine_identities([record.current, identity]) if record else identity


def _list_merge_chain(txn: Txn, identity: PatientIdentity) -> list[MergeRecord]:
    """Follow the merges that must be of this patient. Of two from one ID, the later holds."""
    chain: list[MergeRecord] = []
    while records := MERGES.get(txn, patient_id := identity.patient_id):
        known = list(map(get_identity, list_studies_with_id(txn, patient_id)))
        for uid in STUDIES_BY_FORMER_ID.list_members(txn, patient_id):
            known += get_former_identities(txn, uid)
        matches = [r for r in records if r not in chain and must_be_same(r.former, identity, known)]
        if not matches:
            break
        chain.append(matches[-1])
        identity = combine_identities([matches[-1].current, identity])
    return chain


def may_share_patient(aliases: set[PatientIdentity], study: Study) -> bool:
    """Return whether `study` may be of the patient with these `aliases` (see `list_aliases`)."""
    identity = get_identity(study)
    return any(may_be_same(alias, identity) for alias in aliases)


def must_share_patient(txn: Txn, a: Study, b: Study) -> bool:
    known = map(get_identity, list_studies_with_id(txn, get_identity(a).patient_id))
    return a.uid == b.uid or must_be_same(get_identity(a), get_identity(b), known)


def add_former_identity(txn: Txn, study_uid: str, former: PatientIdentity) -> None:
    FORMER_IDENTITIES.put(txn, study_uid, (*get_former_identities(txn, study_uid), former))
    if former.patient_id:
        STUDIES_BY_FORMER_ID.add(txn, former.patient_id, study_uid)


def replace_patient(txn: Txn, study: Study, attributes: Mapping[str, str]) -> None:
    """File a study under the patient attributes among `attributes`."""
    corrected = replace(study, attributes=with_patient(study.attributes, attributes))
    if get_identity(study) != get_identity(corrected):
        add_former_identity(txn, study.uid, get_identity(study))
    put_study(txn, corrected)


def erase_identity_history(txn: Txn, study_uid: str, erased_uids: Container[str]) -> None:
    """Erase a study's former identities. A merge among them moves to a study that stays."""
    if merged := _list_merged_identities(txn, study_uid):
        study = STUDIES.require(txn, study_uid)
        same_id = list_studies_with_id(txn, study.patient[0])
        others = (other for other in same_id if other.uid not in erased_uids)
        if successor := next((s for s in others if must_share_patient(txn, study, s)), None):
            for former in merged - {get_identity(study)}:
                add_former_identity(txn, successor.uid, former)
    for former in get_former_identities(txn, study_uid):
        STUDIES_BY_FORMER_ID.remove(txn, former.patient_id, study_uid)
    FORMER_IDENTITIES.delete(txn, study_uid)


def erase_former_identity(txn: Txn, identity: PatientIdentity) -> None:
    """Blank a patient who has no study left in the studies that were moved to someone else."""
    if list_studies_with_id(txn, patient_id := identity.patient_id):
        return
    for study_uid in STUDIES_BY_FORMER_ID.list_members(txn, patient_id):
        history = get_former_identities(txn, study_uid)
        blanked = (PatientIdentity("") if old.patient_id == patient_id else old for old in history)
        FORMER_IDENTITIES.put(txn, study_uid, tuple(blanked))
        STUDIES_BY_FORMER_ID.remove(txn, patient_id, study_uid)

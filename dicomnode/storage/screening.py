"""Applies the exclusion list to arriving instances, to stored studies and to answers."""

import re
import struct

from pydicom import Dataset

from dicomnode.dicom.values import get_items, get_string, get_strings
from dicomnode.models import Answer
from dicomnode.storage import patients
from dicomnode.storage.admission import get_header_identity
from dicomnode.storage.catalogue import STUDIES, Study
from dicomnode.storage.conflicts import is_patient_disputed
from dicomnode.storage.exclusion_list import Exclusion, ExclusionList, ExclusionStore
from dicomnode.storage.patients import PatientIdentity, get_identity, list_aliases
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import NotReadyError
from retrieval.errors import InputError

_REQUEST_SEQUENCES = ("RequestAttributesSequence", "ReferencedRequestSequence")
_CODE, _CONSTRAINT = "ConfidentialityCode", "ConfidentialityConstraintOnPatientDataDescription"
CONFIDENTIALITY_KEYWORDS = (_CODE, _CONSTRAINT, *_REQUEST_SEQUENCES)

_ENCODED_TAGS = [
    struct.pack(f"{order}HH", 0x0040, tag) for order in "<>" for tag in (0x1008, 0x3001)
]
_MAX_SEQUENCE_BYTES = 1 << 20
_RESTRICTED_CODES = {"v", "r", "very restricted", "restricted"}  # HL7 table 0177
_NO_CONSTRAINT = re.compile(
    r"|-+|[nu]|n/?a|no|none|normal|usual( control)?|unrestricted|not (restricted|confidential)"
    r"|no (known )?(restrictions?|constraints?)"
)


def is_confidential(dataset: Dataset) -> bool:
    """Return whether an instance or a worklist item restricts the use of its patient's data."""
    sequences = (key for key in _REQUEST_SEQUENCES if _may_hold_restriction(dataset, key))
    parts = [dataset, *(item for key in sequences for item in get_items(dataset, key))]
    return any(
        not _NO_CONSTRAINT.fullmatch(_get_code(get_string(part, _CONSTRAINT)))
        or any(_get_code(code) in _RESTRICTED_CODES for code in get_strings(part, _CODE))
        for part in parts
    )


def _get_code(value: str) -> str:
    """Return a value in lower case; of an HL7 coded element, its first component."""
    return value.partition("^")[0].strip(" .").casefold()


def _may_hold_restriction(dataset: Dataset, keyword: str) -> bool:
    """Search a sequence's bytes for the two tags, since parsing it would slow every C-STORE."""
    element = dataset.get_item(keyword)
    if element is None or not isinstance(element.value, bytes):
        return element is not None
    encoded = element.value
    return len(encoded) <= _MAX_SEQUENCE_BYTES and any(tag in encoded for tag in _ENCODED_TAGS)


def exclude_confidential(store: ExclusionStore, identity: PatientIdentity, study_uid: str) -> None:
    """Exclude a patient from hits or, if `identity` has no PatientID, only `study_uid`."""
    if subject := identity if identity.patient_id else study_uid:
        store.add_entries([store.load().create_entry(subject, "never-hit", "confidentiality")])


def find_study_exclusions(txn: Txn, exclusions: ExclusionList, study: Study) -> list[Exclusion]:
    """Return the entries that cover a stored study. Any of them keeps it out of the hits."""
    if not exclusions.entries:
        return []
    return exclusions.find_entries(list_aliases(txn, get_identity(study)), study.uid)


def find_storage_bans(
    txn: Txn, exclusions: ExclusionList, identity: PatientIdentity, study_uid: str
) -> list[Exclusion]:
    """Return the "never-stored" entries that cover an instance of this patient and study."""
    if not exclusions.entries:
        return []
    matches = exclusions.find_entries(list_aliases(txn, identity), study_uid)
    if study := STUDIES.get(txn, study_uid):
        matches += find_study_exclusions(txn, exclusions, study)
    return [entry for entry in matches if entry.level == "never-stored"]


def is_banned(store: Store, dataset: Dataset) -> bool:
    """Return whether a C-FIND match or a header names a "never-stored" patient or study."""
    with store.read() as txn:
        return is_header_banned(txn, store.exclusions.load(), dataset)


def is_header_banned(txn: Txn, exclusions: ExclusionList, dataset: Dataset) -> bool:
    """Like `is_banned`, in the caller's transaction."""
    if not exclusions.entries:
        return False
    identity, study_uid = get_header_identity(dataset), get_string(dataset, "StudyInstanceUID")
    return bool(find_storage_bans(txn, exclusions, identity, study_uid))


def extend_bans(
    store: ExclusionStore, bans: list[Exclusion], identity: PatientIdentity, study_uid: str
) -> None:
    """Derive further entries from the `bans` that have just refused an instance.

    The study is banned too, since its other instances may name no patient. A banned study that
    arrives under a new ID shows a merge, if birth date or name confirm that it is the same person.
    """
    exclusions = store.load()
    hashed, derived = exclusions.hash_identity(identity), []
    for ban in bans:
        if ban.patient:
            derived.append(exclusions.derive_entry(ban, study_uid, identity))
        elif (former := ban.filed_under) and hashed.patient_id not in ("", former.patient_id):
            has_same_birth_date = hashed.birth_date == former.birth_date != ""
            is_confirmed = has_same_birth_date or hashed.name == former.name != ""
            if is_confirmed and patients.has_same_demographics(former, hashed):
                derived.append(exclusions.derive_entry(ban, identity))
    store.add_entries(derived)


def may_be_hit(txn: Txn, exclusions: ExclusionList, study: Study) -> bool:
    """A study whose patient is disputed may be the query's patient, or an excluded one."""
    return not find_study_exclusions(txn, exclusions, study) and not is_patient_disputed(txn, study)


def has_ineligible_hit(txn: Txn, exclusions: ExclusionList, answer: Answer) -> bool:
    cases = (c for hit in answer.hits for c in (hit.case, *(s.case for s in hit.later_scans)))
    studies = (STUDIES.get(txn, case.study_uid) for case in cases)
    return not all(study and may_be_hit(txn, exclusions, study) for study in studies)


def check_hits_eligible(txn: Txn, exclusions: ExclusionList, answer: Answer) -> None:
    """Raise InputError if a hit of the stored `answer` has since become ineligible."""
    if has_ineligible_hit(txn, exclusions, answer):
        raise InputError("a case in that answer has since been excluded; ask again")


def check_patient_undisputed(txn: Txn, study_uid: str) -> None:
    """Raise NotReadyError if an answer for `study_uid` could be filed under the wrong patient."""
    if (study := STUDIES.get(txn, study_uid)) and is_patient_disputed(txn, study):
        raise NotReadyError("the study's patient is disputed: see `dicomnode conflicts list`")

"""Case codes, and the lookup of a study by UID, accession number or case code.

A case code names a study on a card, and is meaningless without this data directory.
"""

import re
from itertools import count

from dicomnode.storage.catalogue import STUDIES, STUDIES_BY
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Table, Txn
from retrieval.errors import InputError

STUDY_BY_CODE = Table("case-codes", str, rebuild="recover", erase="sweep")
CODE_BY_STUDY = Table("study-codes", str, rebuild="recover", erase="sweep")

_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's, which has no I, L, O or U
_NORMALISE_CODE = str.maketrans("ILO", "110", "- ")


def assign_case_code(store: Store, txn: Txn, study_uid: str) -> None:
    if CODE_BY_STUDY.has(txn, study_uid):
        return
    digests = (store.sign(f"case {attempt} {study_uid}".encode()) for attempt in count())
    codes = ("".join(_ALPHABET[byte % 32] for byte in digest[:8]) for digest in digests)
    code = next(code for code in codes if not STUDY_BY_CODE.has(txn, code))
    STUDY_BY_CODE.put(txn, code, study_uid)
    CODE_BY_STUDY.put(txn, study_uid, f"{code[:4]}-{code[4:]}")


def find_study_by_code(txn: Txn, code: str) -> str | None:
    return STUDY_BY_CODE.get(txn, code.upper().translate(_NORMALISE_CODE))


def find_study_uid(txn: Txn, name: str) -> str | None:
    """Return the study that `name` identifies, or None. Raises InputError if it is ambiguous."""
    if STUDIES.has(txn, name) or CODE_BY_STUDY.has(txn, name):
        return name
    coded_uid = find_study_by_code(txn, re.sub(r"(?i)^case\s+", "", name))
    uids = {*list_studies_with_accession(txn, name), *filter(None, [coded_uid])}
    if len(uids) > 1:
        raise InputError(f"{name} names {len(uids)} studies; give a UID: {', '.join(sorted(uids))}")
    return next(iter(uids), None)


def list_studies_with_accession(txn: Txn, accession_number: str) -> list[str]:
    """Return study UIDs for the number as typed or, if none has it, in upper or lower case."""
    spellings = (accession_number, accession_number.upper(), accession_number.lower())
    matches = (STUDIES_BY["AccessionNumber"].list_members(txn, key) for key in spellings if key)
    return next(filter(None, matches), [])

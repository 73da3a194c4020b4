"""Finds studies by one line of text: a name, an identifier, a date or a label."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from functools import cache
from heapq import merge
from itertools import groupby, islice

from dicomnode.dicom.matching import QueryKeys, build_name_matcher
from dicomnode.search import browse
from dicomnode.search.candidates import scan_candidates
from dicomnode.storage.case_codes import find_study_uid
from dicomnode.storage.cases import CASES_BY_FINDING, INDEXED_CASES, get_study_case_ids
from dicomnode.storage.catalogue import get_study_sort_key
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import DIAGNOSES, STUDIES_BY_DIAGNOSIS
from retrieval.errors import InputError
from retrieval.index.batches import map_in_batches

MIN_LABEL_TEXT_LENGTH = 3  # a shorter text would match most labels
MAX_SORTED_MATCHES = 2000  # beyond this, scanning the newest studies is faster


def find_study_uids(store: Store, text: str, date_keys: QueryKeys, max_count: int) -> list[str]:
    """Return the studies that match `text` in any way and lie within `date_keys`, newest first."""
    key_sets = _list_key_sets(store, text.strip(), date_keys, max_count)
    matches = [
        list(browse.find_matches(store, "STUDY", keys, limit=max_count, fuzzy=True))
        for keys in key_sets
    ]
    newest = merge(*matches, key=get_study_sort_key, reverse=True)
    distinct = groupby(study["StudyInstanceUID"] for study in newest)
    return [uid for uid, _ in islice(distinct, max_count)]


def _list_key_sets(
    store: Store, text: str, date_keys: QueryKeys, max_count: int
) -> list[QueryKeys]:
    """Return sets of C-FIND keys, of which a study must match one. Each can use an index."""
    if not text:
        return [date_keys]
    name = text.replace("\\", " ")
    keys = [("PatientName", f"*{name}"), ("PatientID", f"{text}*"), ("AccessionNumber", f"{text}*")]
    uids = _find_labelled_study_uids(store, text, date_keys, max_count)
    # An accession number that several studies share raises, and is matched by its key.
    with store.read() as txn, suppress(InputError):
        uids.update(filter(None, [find_study_uid(txn, text)]))
    if uids:
        keys.append(("StudyInstanceUID", "\\".join(uids)))
    first, _, last = date_keys.get("StudyDate", "").partition("-")
    keys += (("StudyDate", day) for day in _parse_dates(text) if first <= day <= (last or day))
    return [{**date_keys, keyword: value} for keyword, value in keys]


def _find_labelled_study_uids(
    store: Store, text: str, date_keys: QueryKeys, max_count: int
) -> set[str]:
    """Return studies with a diagnosis or a finding that holds every word of `text`.

    They include the newest `max_count` within `date_keys`.
    """
    if len(text) < MIN_LABEL_TEXT_LENGTH:
        return set()
    matches = cache(build_name_matcher(f"*{text}"))
    with store.read() as txn:  # the indexes also yield every label that is too long for a key
        study_uids = set(STUDIES_BY_DIAGNOSIS.iterate_matching(txn, matches))
        case_ids = set(CASES_BY_FINDING.iterate_matching(txn, matches))

    def select_labelled(txn: Txn, uid: str) -> str:
        labels = [row.text for row in DIAGNOSES.get(txn, uid) or ()] if uid in study_uids else []
        own_ids = map(str, get_study_case_ids(txn, uid).all_ids) if case_ids else ()
        labels += (INDEXED_CASES.require(txn, i).finding for i in case_ids.intersection(own_ids))
        return uid if any(map(matches, labels)) else ""

    def get_study_uid(txn: Txn, case_id: str) -> str:
        indexed = INDEXED_CASES.get(txn, case_id)
        return indexed.case.study_uid if indexed else ""

    def find_labelled(uids: Iterable[str]) -> set[str]:
        return set(map_in_batches(store.read, uids, select_labelled)) - {""}

    if len(study_uids) + len(case_ids) <= MAX_SORTED_MATCHES:
        return find_labelled(study_uids.union(map_in_batches(store.read, case_ids, get_study_uid)))
    newest: set[str] = set()
    for group in scan_candidates(store.read, date_keys):
        if uids := find_labelled(group):
            keys = {**date_keys, "StudyInstanceUID": "\\".join(uids)}
            newest.update(s["StudyInstanceUID"] for s in browse.find_matches(store, "STUDY", keys))
        if len(newest) >= max_count:
            break
    return newest


def _parse_dates(text: str) -> set[str]:
    """Return each DICOM date that `text` can mean: 03/04/2024 gives both March 4 and April 3."""
    if match := re.fullmatch(r"([0-9]{4})([0-9]{2})([0-9]{2})", text) or re.fullmatch(
        r"([0-9]{4})[-./ ]+([0-9]{1,2})[-./ ]+([0-9]{1,2})\.?", text
    ):
        candidates = [match.group(1, 2, 3)]
    elif match := re.fullmatch(r"([0-9]{1,2})[-./ ]+([0-9]{1,2})[-./ ]+([0-9]{4})\.?", text):
        candidates = [match.group(3, 2, 1), match.group(3, 1, 2)]
    else:
        return set()
    dates = set()
    for year, month, day in candidates:
        with suppress(ValueError):
            dates.add(date(int(year), int(month), int(day)).isoformat().replace("-", ""))
    return dates

"""Chooses the most selective secondary index for a query, and scans it in short transactions."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from dicomnode.dicom.matching import QueryKeys, build_name_prefilter, get_exact_values
from dicomnode.storage.catalogue import STUDIES, STUDIES_BY, STUDIES_BY_NAME
from dicomnode.storage.tables import MAX_KEY_PART_BYTES, SecondaryIndex, Txn
from retrieval.index.batches import BeginTransaction

_MAX_CHARACTER = "\U0010ffff"  # sorts after any text
_MAX_RUN_LENGTH = 32  # characters of a name that are looked up; the rest is left to matching
_STUDIES_PER_GROUP = 128


def scan_candidates(
    begin: BeginTransaction, keys: QueryKeys, fuzzy: bool = False
) -> Iterable[Iterable[str]]:
    """Return groups of study UIDs that include every match of `keys`.

    Each group holds older days than the one before. No transaction is open at a yield.
    """
    uids = _scan_identifiers(begin, keys, fuzzy)
    if uids is None and not keys.get("StudyDate", "").isdigit():
        uids = _scan_names(begin, keys.get("PatientName", ""), fuzzy)
    if uids is not None:
        return [uids]
    span = re.fullmatch(r"(\d{8})?(-?)(\d{8})?", keys.get("StudyDate", ""))
    first, dash, last = span.groups("") if span else ("", "-", "")
    in_span = _scan_days(begin, first, (last if dash else first) or _MAX_CHARACTER)
    # A date in the old form, 2024.02.29, sorts before all others of its year.
    dotted = _scan_days(begin, f"{first[:4]}.", f"{first[:4]}.{_MAX_CHARACTER}") if first else ()
    return chain(in_span, dotted)


def _scan_identifiers(
    begin: BeginTransaction, keys: QueryKeys, fuzzy: bool
) -> Iterable[str] | None:
    if uids := get_exact_values(keys.get("StudyInstanceUID", "")):
        return uids
    for keyword in ("AccessionNumber", "PatientID"):
        index, key = STUDIES_BY[keyword], keys.get(keyword, "")
        if values := get_exact_values(key):
            suffix = ""
        elif prefix := re.fullmatch(r" *([^*?\\ ]{1,48})[^\\]*", key):
            values, suffix = [prefix[1]], _MAX_CHARACTER
        else:
            continue
        if fuzzy:
            with begin() as txn:
                values = [v for value in values for v in _list_case_variants(txn, index, value)]
        return chain.from_iterable(index.scan_range(begin, v, v + suffix) for v in values)
    return None


def _list_case_variants(txn: Txn, index: SecondaryIndex, text: str) -> list[str]:
    """Return the spellings of `text`, in any letter case, that some key starts with."""
    if len(text.encode(errors="replace")) > MAX_KEY_PART_BYTES // 2:  # its key may be hashed
        return [text, text.upper(), text.lower()]
    variants = [""]
    for character in text:
        cases = {character, character.lower(), character.upper()}
        longer = (variant + case for variant in variants for case in cases)
        variants = [v for v in longer if any(index.iterate_range(txn, v, v + _MAX_CHARACTER))]
    return variants


def _scan_names(begin: BeginTransaction, key: str, fuzzy: bool) -> Iterable[str] | None:
    """Return the studies whose names have the key's start or its longest run, if that narrows."""
    key = key.strip(" \0").casefold()
    runs = [run[:_MAX_RUN_LENGTH].rstrip("^ \0") for run in re.split(r"[*?=]", key)]
    longest = max((run.strip(" \0") for run in runs), key=len)
    if "\\" in key or len(longest) < 2:
        return None
    if fuzzy:
        return STUDIES_BY_NAME.scan_matching(begin, build_name_prefilter(key))
    if len(runs[0]) >= min(len(longest), 3):
        return STUDIES_BY_NAME.scan_range(begin, runs[0], runs[0] + _MAX_CHARACTER)
    return STUDIES_BY_NAME.scan_matching(begin, lambda name: longest in name)


def _scan_days(begin: BeginTransaction, first: str, last: str) -> Iterator[list[str]]:
    """Yield the studies from `last` back to `first`, in groups that never split a day."""
    dates = STUDIES_BY["StudyDate"]
    last_day_uids: set[str] = set()
    while True:
        with begin() as txn:
            remaining = dates.iterate_range(txn, first, last, reverse=True)
            unseen = (uid for uid in remaining if uid not in last_day_uids)
            if not (uids := list(islice(unseen, _STUDIES_PER_GROUP))):
                return
            last = STUDIES.require(txn, uids[-1]).attributes.get("StudyDate", "")
        previous, last_day_uids = last_day_uids, set(dates.scan_range(begin, last, last))
        yield [*uids, *(last_day_uids - previous - set(uids))]

"""A uniform sample of the indexed cases of each kind and site, for calibrating closeness."""

from hashlib import sha256
from itertools import islice

from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.tables import SecondaryIndex, Txn

# By a case's stratum and then a hash of its content, so that arrival order has no effect.
CASES_BY_SAMPLE_KEY = SecondaryIndex("sample-entries", rebuild="clear", erase="custom")


def get_stratum(entry: IndexedCase) -> str:
    """Return a name that is equal for cases of one kind and site, or of one kind and tracer."""
    case = entry.case
    if case.kind == "lesion":
        return entry.group
    return f"{case.kind}:{entry.group}:{case.tracer or 'FDG'}"


def list_sample_keys(entry: IndexedCase) -> list[tuple[SecondaryIndex, str]]:
    """Return the index and key of `entry`; nothing for a detection, which may be no lesion."""
    if entry.case.kind == "lesion" and not entry.case.confirmed:
        return []
    digest = sha256(entry.content_digest.encode()).hexdigest()[:16]
    return [(CASES_BY_SAMPLE_KEY, f"{get_stratum(entry)}/{digest}")]


def list_sampled_ids(txn: Txn, stratum: str, max_count: int) -> list[int]:
    """Return the IDs of up to `max_count` cases of `stratum`."""
    members = CASES_BY_SAMPLE_KEY.iterate_range(txn, f"{stratum}/", f"{stratum}/~")
    return list(map(int, islice(members, max_count)))

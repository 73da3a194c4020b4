"""Instances with the timestamps that catch-up matches on."""

from datetime import datetime

from dicomnode.storage.contact_gaps import CONTACT_GAPS, PEER_CONTACTS
from tests.backfill.helpers import copy_to_new_series
from tests.indexing.test_arrival import create_rejection_kos
from tests.maintenance.helpers import is_idle


def set_timestamp(datasets, *prefixes, timestamp=None):
    """Set, say, ContentDate and ContentTime for the prefix "Content". By default to now."""
    timestamp = timestamp or datetime.now()
    for instance in datasets:
        for prefix in prefixes:
            instance.update(
                {f"{prefix}Date": f"{timestamp:%Y%m%d}", f"{prefix}Time": f"{timestamp:%H%M%S}"}
            )
    return datasets


def create_new_mark(marks, name, timestamp=None, **values):
    """Return a copy of a report that, like those of many writers, has no SeriesDate."""
    mark = copy_to_new_series(marks, name, **values)
    del mark.SeriesDate, mark.SeriesTime
    return set_timestamp([mark], "Content", timestamp=timestamp)[0]


def create_rejection_note(study, marks, rejected):
    note = create_rejection_kos(study, marks, rejected)
    return set_timestamp([note], "Content")[0]


def has_contact(txn):
    return PEER_CONTACTS.has(txn, "PACS")


def wait_for_catch_up(node, since):
    """Wait until the gap that a start after `since` has opened is closed, and all work is done."""

    def is_caught_up(txn):
        has_probed = PEER_CONTACTS.require(txn, "PACS").last_contact > since
        return has_probed and not CONTACT_GAPS.has(txn, "PACS") and is_idle(txn)

    node.wait_until(is_caught_up)

"""The periods in which a peer could not forward to the node, until catch-up has covered them.

A gap is opened in the transaction that advances the peer's last contact, so no kill loses it.
Times are seconds since 1970.
"""

import time

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.storage import tasks
from dicomnode.storage.tables import Table, Txn
from dicomnode.storage.tasks import EXPIRED_RETENTION_SECONDS

MAX_SILENCE_SECONDS = 60.0
"""A longer time between two contacts is a gap, as when the node's process was suspended."""

FORWARDING_QUIET_SECONDS = 5.0
"""Catch-up starts after this long without an arrival, so that a peer's own queue goes first."""


class PeerContact(Struct, frozen=True, array_like=True):
    ae_title: str
    first_contact: float
    last_contact: float


class ContactGap(Struct, frozen=True, array_like=True):
    ae_title: str
    start: float
    end: float
    first_contact: float  # what the peer held before this is left to a backfill
    is_uncovered: bool = False  # the peer's C-FIND responses may have been incomplete

    @property
    def key(self) -> str:
        """Also the subject of its "catch-up" task. No AE title holds a backslash."""
        return f"{self.ae_title}\\uncovered" if self.is_uncovered else self.ae_title


PEER_CONTACTS = Table("peer-contacts", PeerContact, rebuild="recover", erase="keep")  # by AE title
# By `ContactGap.key`.
CONTACT_GAPS = Table("contact-gaps", ContactGap, rebuild="recover", erase="keep")


def record_first_contact(txn: Txn, ae_title: str) -> PeerContact:
    """Return a peer's row. A new one starts now, so nothing earlier is ever caught up."""
    if (contact := PEER_CONTACTS.get(txn, ae_title)) is None:
        contact = PeerContact(ae_title, now := time.time(), now)
        PEER_CONTACTS.put(txn, ae_title, contact)
    return contact


def record_contact(txn: Txn, ae_title: str, was_interrupted: bool) -> None:
    """Advance a peer's last contact, and schedule catch-up for any gap since the previous one."""
    was_known = PEER_CONTACTS.has(txn, ae_title)
    contact, now = record_first_contact(txn, ae_title), time.time()
    first_contact = min(contact.first_contact, now)  # the clock may have been set back
    PEER_CONTACTS.put(txn, ae_title, PeerContact(ae_title, first_contact, now))
    if was_known and (was_interrupted or now - contact.last_contact > MAX_SILENCE_SECONDS):
        gap = ContactGap(ae_title, min(contact.last_contact, now), now, first_contact)
        _merge_gap(txn, gap)
        tasks.schedule_task(
            txn, "catch-up", gap.key, peer=ae_title, delay_seconds=FORWARDING_QUIET_SECONDS
        )


def record_uncovered_gap(txn: Txn, gap: ContactGap, reason: str) -> None:
    """Record one problem for all gaps in which the peer's new instances could not be listed.

    It is an expired task, which runs again only on request and can be dismissed.
    """
    gap = _merge_gap(txn, replace(gap, is_uncovered=True))
    start, end = (
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
        for seconds in (gap.start, gap.end)
    )
    error_message = (
        f"between {start} and {end}, since {reason}. Have it send the marks, rejection notes and "
        f"PET-CTs of that period again, or run `dicomnode backfill {gap.ae_title}`"
    )
    task = tasks.schedule_task(
        txn,
        "catch-up",
        gap.key,
        peer=gap.ae_title,
        delay_seconds=EXPIRED_RETENTION_SECONDS,
        state="expired",
    )
    tasks.put_task(txn, replace(task, failure_count=1, error_message=error_message))


def remove_gap(txn: Txn, key: str) -> None:
    CONTACT_GAPS.delete(txn, key)
    tasks.remove_task(txn, "catch-up", key)


def _merge_gap(txn: Txn, gap: ContactGap) -> ContactGap:
    if stored := CONTACT_GAPS.get(txn, gap.key):
        gap = replace(gap, start=min(gap.start, stored.start), end=max(gap.end, stored.end))
    CONTACT_GAPS.put(txn, gap.key, gap)
    return gap


def retain_contacts(txn: Txn, ae_titles: list[str]) -> None:
    """Delete the last contact of all peers but `ae_titles`."""
    for ae_title in {contact.ae_title for contact in PEER_CONTACTS.values(txn)} - set(ae_titles):
        PEER_CONTACTS.delete(txn, ae_title)

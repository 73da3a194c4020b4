"""Whether each peer responded when it was last called."""

import time

from msgspec import Struct

from dicomnode.storage.tables import Table, Txn


class PeerState(Struct, frozen=True, array_like=True):
    """Times are seconds since 1970."""

    ae_title: str
    is_required: bool  # rules, fetching, eviction or a worklist depend on it
    checked: float
    last_reached: float | None
    error_message: str  # "" if it was reached


PEER_STATES = Table("peer-states", PeerState, rebuild="keep", erase="keep")  # by AE title


def record_peer_check(txn: Txn, ae_title: str, is_required: bool, error_message: str) -> bool:
    """Store the result of a call, and return whether it ends an outage."""
    now, previous = time.time(), PEER_STATES.get(txn, ae_title)
    last_reached = (previous.last_reached if previous else None) if error_message else now
    state = PeerState(ae_title, is_required, now, last_reached, error_message)
    PEER_STATES.put(txn, ae_title, state)
    return bool(previous and previous.error_message and not error_message)


def record_peer_response(txn: Txn, ae_title: str) -> None:
    """End a recorded outage without waiting for the next probe."""
    if (state := PEER_STATES.get(txn, ae_title)) and state.error_message:
        record_peer_check(txn, ae_title, state.is_required, "")


def retain_peer_states(txn: Txn, ae_titles: list[str]) -> None:
    """Delete the rows of all peers but `ae_titles`."""
    for ae_title in {state.ae_title for state in PEER_STATES.values(txn)} - set(ae_titles):
        PEER_STATES.delete(txn, ae_title)

"""The state machine that takes a newly received mark to its delivered answer.

It has three kinds of subject: a study's series fetch, a study's rule evaluation, and the delivery
of each answer that the evaluation yields. A state is encoded in the subject's rows. Each
`advance_*` function decodes it, looks up the next one in `TRANSITIONS`, and encodes that. An event
with no transition is ignored, since another transaction has moved its subject meanwhile.
"""

from collections.abc import Iterable
from enum import Enum

from msgspec.structs import replace

from dicomnode.storage import outbox, triggers
from dicomnode.storage.tables import Txn


class State(Enum):
    NONE = "the subject has no row"
    IMAGES_MISSING = "a live mark references images that are not stored"
    FETCHING = "the images are expected, so no answer is computed on a partial series"
    PARTIAL = "a source sent only part of a series; answers proceed, and the fetch is retried"
    TRIGGERED = "the rules have yet to be applied"
    CHECKED = "as TRIGGERED, and the archive has been asked for the rest of the series"
    QUEUED = "the answer is in the outbox, and the peer has none of it"
    SENDING = "the answer is in the outbox, and the peer may have some of it"
    SENT = "the peer has acknowledged every card and the KOS"
    RESENDING = "the answer was sent, and is in the outbox again"
    STOPPED = "the answer was cancelled, and the peer may have some of it"
    UNFILED = "the answer had nothing to show, or its rule is in shadow mode; it is never sent"


class Event(Enum):
    MARK_UNPLACED = "the study job could not place a live mark"
    SERIES_PROGRESSED = "the retrieval of one series started or completed"
    FETCH_INTERRUPTED = "an attempt failed, and the source of the stored part may send the rest"
    FETCH_INCOMPLETE = "an attempt failed, and its source will not send the rest of a series"
    FETCH_REFUSED = "an attempt failed, and left no partial series"
    FETCH_ENDED = "nothing is missing, there is no source, or the study is excluded"
    TRIGGER_RECEIVED = "a live mark or PET-CT was indexed, or a user asked for answers"
    SERIES_CHECKED = "the archive was asked for the rest of the marked series"
    SERIES_COMPLETED = "the rest of a partial series arrived"
    RULES_APPLIED = "the rules ran; each answer starts in QUEUED, in the same transaction"
    PEER_CONNECTED = "the association or HTTP client is open"
    CARD_ACKNOWLEDGED = "the peer stored a card, or another object that precedes the KOS"
    KOS_ACKNOWLEDGED = "the peer stored the KOS, which is sent last"
    CANCELLED = "the answer is outdated, or a user dropped it"
    RESEND_REQUESTED = "a user asked to send the answer again"


_FETCH_STATES = (State.IMAGES_MISSING, State.FETCHING, State.PARTIAL)
_EVALUATION_STATES = (State.TRIGGERED, State.CHECKED)

TRANSITION_ROWS: tuple[tuple[tuple[State, ...], Event, State], ...] = (
    ((State.NONE,), Event.MARK_UNPLACED, State.IMAGES_MISSING),
    ((State.IMAGES_MISSING, State.FETCHING), Event.SERIES_PROGRESSED, State.FETCHING),
    ((State.PARTIAL,), Event.SERIES_PROGRESSED, State.PARTIAL),
    (_FETCH_STATES, Event.FETCH_INTERRUPTED, State.FETCHING),
    (_FETCH_STATES, Event.FETCH_INCOMPLETE, State.PARTIAL),
    (_FETCH_STATES, Event.FETCH_REFUSED, State.IMAGES_MISSING),
    ((State.NONE, *_FETCH_STATES), Event.FETCH_ENDED, State.NONE),
    ((State.NONE, *_EVALUATION_STATES), Event.TRIGGER_RECEIVED, State.TRIGGERED),
    (_EVALUATION_STATES, Event.SERIES_CHECKED, State.CHECKED),
    ((State.NONE, *_EVALUATION_STATES), Event.SERIES_COMPLETED, State.CHECKED),
    (_EVALUATION_STATES, Event.RULES_APPLIED, State.NONE),
    ((State.QUEUED, State.SENDING), Event.PEER_CONNECTED, State.SENDING),
    ((State.RESENDING,), Event.PEER_CONNECTED, State.RESENDING),
    ((State.SENDING,), Event.CARD_ACKNOWLEDGED, State.SENDING),
    ((State.RESENDING,), Event.CARD_ACKNOWLEDGED, State.RESENDING),
    ((State.SENDING, State.RESENDING), Event.KOS_ACKNOWLEDGED, State.SENT),
    ((State.QUEUED,), Event.CANCELLED, State.NONE),
    ((State.SENDING,), Event.CANCELLED, State.STOPPED),
    ((State.RESENDING,), Event.CANCELLED, State.SENT),
    ((State.SENT,), Event.RESEND_REQUESTED, State.RESENDING),
    ((State.STOPPED,), Event.RESEND_REQUESTED, State.SENDING),
)
TRANSITIONS = {(old, event): new for states, event, new in TRANSITION_ROWS for old in states}


def get_fetch_state(txn: Txn, study_uid: str) -> State:
    if (fetch := triggers.SERIES_FETCHES.get(txn, study_uid)) is None:
        return State.NONE
    if fetch.is_resuming:
        return State.FETCHING
    return State.PARTIAL if triggers.list_partial_series(txn, fetch) else State.IMAGES_MISSING


def advance_fetch(
    txn: Txn, study_uid: str, event: Event, fetch: triggers.PendingSeriesFetch | None = None
) -> None:
    """Apply `event` to a study's series fetch. `fetch`, if given, is its new row."""
    state = TRANSITIONS.get((get_fetch_state(txn, study_uid), event))
    if state is State.NONE:
        triggers.remove_series_fetch(txn, study_uid)
    elif state:
        fetch = fetch or triggers.SERIES_FETCHES.require(txn, study_uid)
        triggers.put_series_fetch(txn, replace(fetch, is_resuming=state is State.FETCHING))


def get_evaluation_state(txn: Txn, study_uid: str) -> State:
    if (evaluation := triggers.RULE_EVALUATIONS.get(txn, study_uid)) is None:
        return State.NONE
    return State.CHECKED if evaluation.is_checked else State.TRIGGERED


def advance_evaluation(
    txn: Txn, study_uid: str, event: Event, trigger_uids: Iterable[str] = ()
) -> None:
    """Apply `event` to a study's rule evaluation, and add `trigger_uids` to its triggers."""
    state = TRANSITIONS.get((get_evaluation_state(txn, study_uid), event))
    if state is State.NONE:
        triggers.remove_evaluation(txn, study_uid)
    elif state:
        triggers.schedule_evaluation(txn, study_uid, trigger_uids, state is State.CHECKED)


def request_answers(txn: Txn, study_uid: str) -> None:
    """Apply the rules to all marks of a study and its PET-CT. No peer gets an answer twice."""
    advance_evaluation(txn, study_uid, Event.TRIGGER_RECEIVED, [triggers.ALL_TRIGGERS])


def get_delivery_state(txn: Txn, delivery_id: str) -> State:
    if (delivery := outbox.DELIVERIES.get(txn, delivery_id)) is None:
        return State.NONE
    if delivery.unfiled_reason:
        return State.UNFILED
    if not outbox.OUTBOX.has(txn, delivery_id):
        return State.SENT if delivery.sent else State.STOPPED
    if delivery.sent:
        return State.RESENDING
    return State.SENDING if delivery.is_started else State.QUEUED


def advance_delivery(txn: Txn, delivery_id: str, event: Event) -> bool:
    """Apply `event` to a delivery. Return False if it has no transition, and so was ignored."""
    if (state := TRANSITIONS.get((get_delivery_state(txn, delivery_id), event))) is None:
        return False
    delivery = outbox.DELIVERIES.require(txn, delivery_id)
    if state not in (State.SENDING, State.RESENDING):
        outbox.close_delivery(txn, delivery, sent=event is Event.KOS_ACKNOWLEDGED)
    elif event is Event.RESEND_REQUESTED:
        outbox.requeue_delivery(txn, delivery)
    elif event is Event.CARD_ACKNOWLEDGED:
        outbox.record_acknowledgement(txn, delivery_id)
    else:
        outbox.mark_started(txn, delivery)
    return True

"""The stored rows follow the transition table."""

from contextlib import contextmanager, suppress

import pytest
from msgspec.structs import replace

from dicomnode.annotations.model import MarkTarget, PendingMark
from dicomnode.routing import state_machine
from dicomnode.routing.state_machine import TRANSITIONS, Event, State
from dicomnode.storage import backlog, outbox, tasks
from dicomnode.storage.triggers import PendingSeriesFetch
from tests.local_node import create_marked_study

STUDY_UID = "2.25.1"
DELIVERY_PATHS = {
    State.QUEUED: [],
    State.SENDING: [Event.PEER_CONNECTED],
    State.STOPPED: [Event.PEER_CONNECTED, Event.CANCELLED],
    State.SENT: [Event.PEER_CONNECTED, Event.KOS_ACKNOWLEDGED],
    State.RESENDING: [Event.PEER_CONNECTED, Event.KOS_ACKNOWLEDGED, Event.RESEND_REQUESTED],
    State.NONE: [Event.CANCELLED],
}
EVALUATION_PATHS = {
    State.NONE: [],
    State.TRIGGERED: [Event.TRIGGER_RECEIVED],
    State.CHECKED: [Event.TRIGGER_RECEIVED, Event.SERIES_CHECKED],
}
EVENTS = list(Event)
EVALUATION_EVENTS = EVENTS[
    EVENTS.index(Event.TRIGGER_RECEIVED) : EVENTS.index(Event.PEER_CONNECTED)
]
DELIVERY_EVENTS = EVENTS[EVENTS.index(Event.PEER_CONNECTED) :]


class RollbackError(Exception):
    pass


@contextmanager
def write_and_roll_back(store):
    with suppress(RollbackError), store.write() as txn:
        yield txn
        raise RollbackError


@pytest.fixture(scope="module")
def answer(node):
    node.add_marked_study("hit")
    study, *_ = node.add_marked_study("query")
    return node.search_similar(study.uid)


def create_delivery(txn, answer, state):
    delivery_id = outbox.enqueue_answer(txn, answer, "PACS", "test").id
    for event in DELIVERY_PATHS[state]:
        assert state_machine.advance_delivery(txn, delivery_id, event)
    assert state_machine.get_delivery_state(txn, delivery_id) is state
    return delivery_id


@pytest.mark.parametrize("state", DELIVERY_PATHS)
def test_delivery_rows_follow_the_table(node, answer, state):
    for event in DELIVERY_EVENTS:
        with write_and_roll_back(node.store) as txn:
            delivery_id = create_delivery(txn, answer, state)
            is_applied = state_machine.advance_delivery(txn, delivery_id, event)
            expected = TRANSITIONS.get((state, event), state)
            assert is_applied == ((state, event) in TRANSITIONS)
            assert state_machine.get_delivery_state(txn, delivery_id) is expected
            has_task = tasks.get_task(txn, "deliver", delivery_id) is not None
            assert has_task == (expected in (State.QUEUED, State.SENDING, State.RESENDING))


@pytest.mark.parametrize("state", [State.QUEUED, State.SENDING, State.RESENDING])
def test_dismissal_and_erasure_have_the_effect_of_cancellation(node, answer, state):
    for cancel in (
        backlog.dismiss_task,
        lambda txn, task: outbox.withdraw_study_deliveries(txn, task.study_uid),
    ):
        with write_and_roll_back(node.store) as txn:
            delivery_id = create_delivery(txn, answer, state)
            cancel(txn, tasks.get_task(txn, "deliver", delivery_id))
            expected = TRANSITIONS[state, Event.CANCELLED]
            assert state_machine.get_delivery_state(txn, delivery_id) is expected


@pytest.mark.parametrize("state", EVALUATION_PATHS)
def test_evaluation_rows_follow_the_table(node, state):
    for event in EVALUATION_EVENTS:
        with write_and_roll_back(node.store) as txn:
            for step in (*EVALUATION_PATHS[state], event):
                state_machine.advance_evaluation(txn, STUDY_UID, step, ["2.25.2"])
            expected = TRANSITIONS.get((state, event), state)
            assert state_machine.get_evaluation_state(txn, STUDY_UID) is expected
            assert bool(tasks.get_task(txn, "evaluate", STUDY_UID)) == (expected is not State.NONE)


def test_fetch_rows_follow_the_table(node):
    _, images, *_ = create_marked_study("partial")
    node.send(*images[:2], live=False)
    fetch = PendingSeriesFetch(STUDY_UID, (PendingMark("2.25.2", MarkTarget()),), "PACS")
    partial_fetch = replace(fetch, started_uids=(str(images[0].SeriesInstanceUID),))
    with write_and_roll_back(node.store) as txn:
        for event, row, expected in [
            (Event.SERIES_PROGRESSED, fetch, State.NONE),
            (Event.MARK_UNPLACED, fetch, State.IMAGES_MISSING),
            (Event.SERIES_PROGRESSED, fetch, State.FETCHING),
            (Event.FETCH_REFUSED, None, State.IMAGES_MISSING),
            (Event.FETCH_INTERRUPTED, partial_fetch, State.FETCHING),
            (Event.FETCH_INCOMPLETE, None, State.PARTIAL),
            (Event.SERIES_PROGRESSED, None, State.PARTIAL),
            (Event.FETCH_ENDED, None, State.NONE),
        ]:
            state_machine.advance_fetch(txn, STUDY_UID, event, row)
            assert state_machine.get_fetch_state(txn, STUDY_UID) is expected

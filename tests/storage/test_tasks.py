"""The retry table's indexes, against a scan of its rows."""

import time
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dicomnode.imaging.model import Diagnostic
from dicomnode.maintenance.status import list_diagnostic_messages
from dicomnode.storage import tasks
from dicomnode.storage.diagnostics import PROBLEMS, set_diagnostics
from dicomnode.storage.migrations import open_store
from dicomnode.storage.tasks import LANES, NEW_TASK_SECONDS, TASKS

OPERATIONS = {
    "remove": lambda txn, task: tasks.remove_task(txn, task.kind, task.subject),
    "fail": lambda txn, task: tasks.record_task_failure(txn, task, "refused"),
    "retry": tasks.request_retry,
    "postpone": lambda txn, task: tasks.postpone_task(txn, task, "waiting"),
    "wake": lambda txn, task: tasks.wake_study_tasks(txn, task.study_uid),
    "move": lambda txn, task: tasks.move_task(txn, task, "B"),
}
STEPS = st.tuples(
    st.sampled_from(["schedule", "schedule", *OPERATIONS]),
    st.sampled_from("12345"),
    st.sampled_from([0.25, 2, 70, 8 * 86_400]),
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("tasks")) as opened:
        yield opened


@settings(max_examples=60)
@given(st.lists(STEPS, max_size=30))
def test_lane_counts_and_selection_match_a_full_scan(store, steps):
    now = 1e9
    with store.write() as txn, patch("time.time", lambda: now):
        TASKS.clear(txn)
        tasks.rebuild_task_indexes(txn)
        for operation, subject, elapsed_seconds in steps:
            if operation == "schedule":
                tasks.schedule_task(txn, "fetch", subject, peer="A", study_uid=subject)
            elif task := tasks.get_task(txn, "fetch", subject):
                OPERATIONS[operation](txn, task)
            now += elapsed_seconds
            for lane in LANES.values(txn):
                rows = [task for task in TASKS.values(txn) if task.peer == lane.peer]
                assert lane.task_count == len(rows)
                assert lane.pending_count == sum(task.state == "pending" for task in rows)
                assert lane.failing_count == sum(task.failure_count > 0 for task in rows)
                due = sorted((task for task in rows if task.due <= now), key=lambda t: t.due)
                new = [t for t in due if not t.failure_count and t.due >= now - NEW_TASK_SECONDS]
                for find, expected in (
                    (tasks.find_new_task, new),
                    (tasks.find_backlog_task, [task for task in due if task not in new]),
                ):
                    actual = find(txn, lane, ())
                    assert (actual and actual.due) == (expected[0].due if expected else None)


def test_tasks_that_are_not_due_are_not_read(store):
    with store.write() as txn:
        for number in range(2000):
            tasks.schedule_task(txn, "deliver", str(number), delay_seconds=3600)
        with patch("time.time", lambda real=time.time: real() - 1):
            due = tasks.schedule_task(txn, "deliver", "due")
        lane = tasks.get_lane(txn, "deliver", "")
        with patch.object(TASKS, "_decode", wraps=TASKS._decode) as decode:
            assert tasks.find_new_task(txn, lane, ()) == due
            assert tasks.find_backlog_task(txn, lane, ()) is None
            assert tasks.count_failing_tasks(txn)["deliver"] == 0
    assert decode.call_count == 1


def test_neither_one_study_nor_one_cause_hides_another_problem(store):
    with store.write() as txn:
        unreadable = [
            Diagnostic(f"1.1.{n}", f"object 1.1.{n} is unreadable", True) for n in range(1500)
        ]
        set_diagnostics(txn, "study 1.1", unreadable)
        for n in range(1500):
            set_diagnostics(
                txn, f"study 2.{n}", [Diagnostic(f"2.{n}", f"a mark waits for 2.1.{n}", True)]
            )
        set_diagnostics(txn, "study 9.9", [Diagnostic("9.9", "a slice is missing", True)])
        lines = list_diagnostic_messages(txn, PROBLEMS, 1000)
    assert "9.9: a slice is missing" in lines and len(lines) == 1001
    [line] = [line for line in lines if "unreadable" in line]
    assert "1499 more" in line

"""Limits a backfill to a rate, to off-peak hours, and to the throughput of indexing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from dicomnode.settings.sections import WorkingHours

_CLOCK_POLL_SECONDS = 20.0  # the wall clock may be adjusted during a wait
_BACKLOG_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Clock:
    now: Callable[[], datetime] = datetime.now  # local
    monotonic: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep


@dataclass
class Throttle:
    rate: float = 0  # instances and queries per second; 0 for no limit
    hours: WorkingHours = WorkingHours()  # noqa: RUF009 (frozen)
    has_queue_capacity: Callable[[], bool] = lambda: True
    report_wait: Callable[[str], None] = lambda reason: None  # "" when the wait is over
    clock: Clock = Clock()
    _next_allowed_time: float = float("-inf")

    def record_work(self, count: int = 1) -> None:
        """Count work that has been done since the last `wait`."""
        if self.rate:
            self._next_allowed_time += count / self.rate

    def wait(self) -> None:
        """Block until more may be fetched. Idle time is never compensated by a burst."""
        self.clock.sleep(max(self._next_allowed_time - self.clock.monotonic(), 0))
        while pause := self._get_pause():
            self.report_wait(pause[0])
            self.clock.sleep(pause[1])
        self.report_wait("")
        self._next_allowed_time = self.clock.monotonic()

    def _get_pause(self) -> tuple[str, float] | None:
        if not self.hours.includes(self.clock.now()):
            return "waits for its hours", _CLOCK_POLL_SECONDS
        return None if self.has_queue_capacity() else ("waits for indexing", _BACKLOG_POLL_SECONDS)

"""Progress of work that takes days: bars on a terminal, and periodic lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import Progress, TaskID

from dicomnode.cli.output import create_progress_bars, strip_control_characters

_LOG_INTERVAL_SECONDS = 60
_SPEED_WINDOW_SECONDS = 3600  # long, since one study can take minutes


class StageProgress:
    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, TaskID] = {}
        self._stage, self._wait_reason = "", ""
        self._last_logged, self._logged_at = "", time.monotonic()

    def update(self, stage: str, done: int, total: int | None) -> None:
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, total=total, completed=done)
        self._stage = stage
        self._bars.update(self._tasks[stage], completed=done, total=total)
        if time.monotonic() - self._logged_at >= _LOG_INTERVAL_SECONDS:
            seconds = self._bars.tasks[self._tasks[stage]].time_remaining
            estimate = "" if seconds is None else f", {timedelta(seconds=round(seconds))} left"
            self._log_line(f"{stage}: {done} of {total or '?'}{estimate}")

    def set_wait_reason(self, reason: str) -> None:
        """Show `reason` beside the current stage; "" clears it."""
        if reason == self._wait_reason or not self._stage:
            return
        self._wait_reason = reason
        line = strip_control_characters(f"{self._stage} ({reason})" if reason else self._stage)
        self._bars.update(self._tasks[self._stage], description=line)
        if reason and line != self._last_logged:
            self._last_logged = line
            self._log_line(line)

    def _log_line(self, line: str) -> None:
        self._logged_at = time.monotonic()
        if not self._bars.console.is_terminal:
            print(line, file=sys.stderr, flush=True)


@contextmanager
def show_stage_progress() -> Iterator[StageProgress]:
    bars = create_progress_bars()
    bars.speed_estimate_period = _SPEED_WINDOW_SECONDS
    with bars:
        yield StageProgress(bars)

"""Runs long queries one time slice at a time.

Each runnable thread lengthens every other thread's wait for the GIL, so a few dozen scans would
delay the web server's event loop and every C-STORE by seconds. A query's first slice takes no lock,
so a short query never queues behind the long ones.
"""

import threading
import time

SLICE_SECONDS = 0.02
_MIN_CPU_SECONDS = 0.005  # after the first slice; on a busy machine, wall time alone proves little

_run_lock = threading.Lock()


class TimeSlicer(threading.local):
    """A re-entrant `with` block that may hold the run lock, and so must not wait on a peer."""

    _depth = 0
    _holds_lock = False
    _next_check = 0.0
    _slice_start: float | None = None  # CPU time, which is costly to read and so read late

    def __enter__(self) -> None:
        if not self._depth:
            self._next_check, self._slice_start = time.monotonic() + SLICE_SECONDS, None
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._release_lock()

    def yield_if_expired(self) -> None:
        """Let the other long queries run if the slice is used up. Call it outside transactions."""
        if not self._depth or time.monotonic() < self._next_check:
            return
        if self._slice_start is None:
            self._slice_start = time.thread_time()
        elif self._holds_lock or time.thread_time() - self._slice_start >= _MIN_CPU_SECONDS:
            self._release_lock()
            self._holds_lock = _run_lock.acquire()
            self._next_check = time.monotonic() + SLICE_SECONDS

    def _release_lock(self) -> None:
        if self._holds_lock:
            self._holds_lock = False
            _run_lock.release()


time_slicer = TimeSlicer()

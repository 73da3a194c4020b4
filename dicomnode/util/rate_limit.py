"""A per-caller request rate limit."""

import threading
import time
from collections.abc import Callable

_MAX_CALLERS = 10_000  # the least recently seen is evicted first


class RateLimiter:
    """A token bucket per caller, which holds a minute's worth of requests."""

    def __init__(self, per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_minute = per_minute
        self._clock = clock
        self._buckets: dict[str, tuple[float, float]] = {}  # token count, and its time
        self._lock = threading.Lock()

    def try_acquire(self, caller: str) -> bool:
        """Count a request, and return whether it is within the limit."""
        with self._lock:
            now = self._clock()
            tokens, last_time = self._buckets.pop(caller, (self._per_minute, now))
            tokens = min(tokens + (now - last_time) * self._per_minute / 60, self._per_minute)
            self._buckets[caller] = (tokens - 1 if tokens >= 1 else tokens, now)
            if len(self._buckets) > _MAX_CALLERS:
                del self._buckets[next(iter(self._buckets))]
            return tokens >= 1

"""Reads, renders, transcodes and encodes the next requests of a retrieve while the peer works."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

from dicomnode.node import FOREGROUND_WORKERS
from dicomnode.search.outgoing import OutgoingInstance

_MAX_PREFETCHED_COUNT = FOREGROUND_WORKERS + 1  # so that no worker is idle during a send
_MAX_PREFETCHED_BYTES = 8 << 20  # of each instance; a larger one is read when it is sent


class RequestPrefetcher:
    """Returns `encode_request(instance)` for each of `instances`, within a `with` block."""

    def __init__(
        self,
        instances: Sequence[OutgoingInstance],
        encode_request: Callable[[OutgoingInstance], Iterable[bytes]],
    ) -> None:
        self._encode_request, self._unread = encode_request, deque(instances)
        self._prefetched = deque[Callable[[], Iterable[bytes]]]()
        self._executor = ThreadPoolExecutor(FOREGROUND_WORKERS, "prefetch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def pop_request(self) -> Iterable[bytes]:
        """Return the PDUs of the next instance, or raise the error of `encode_request`."""
        if self._prefetched:
            return self._prefetched.popleft()()
        return self._encode_request(self._unread.popleft())

    def prefetch_requests(self) -> None:
        """Start on the next instances. Call it while awaiting a response, as it takes the GIL."""
        while self._unread and len(self._prefetched) < _MAX_PREFETCHED_COUNT:
            instance = self._unread.popleft()
            if instance.size_bytes > _MAX_PREFETCHED_BYTES:
                self._prefetched.append(partial(self._encode_request, instance))
            else:
                self._prefetched.append(self._executor.submit(self._list_pdus, instance).result)

    def _list_pdus(self, instance: OutgoingInstance) -> list[bytes]:
        return list(self._encode_request(instance))

"""The threads that decode frames. There are none outside `run_with_decoding_threads`."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

DEFAULT_THREAD_COUNT = min(os.process_cpu_count() or 1, 4)

SEVERAL_FILES = "*"
"""What a worker reports in place of a file name while its threads decode several at once."""

_thread_count = ContextVar("decoding_thread_count", default=1)
_is_concurrent = ContextVar("is_decoding_concurrently", default=False)


def run_with_decoding_threads[**P, T](
    thread_count: int, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call `function`, and let it decode on up to `thread_count` threads."""
    with _thread_count.set(thread_count):
        return function(*args, **kwargs)


def is_decoding_concurrently() -> bool:
    """Return whether the calling thread is inside a `map_on_threads` that uses threads."""
    return _is_concurrent.get()


@contextmanager
def map_on_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], use_threads: bool
) -> Iterator[Iterator[R]]:
    """Yield the results of `function`, in order. No thread outlives the block.

    `items` is consumed on the calling thread, and only a few items ahead of the results.
    """
    thread_count = _thread_count.get() if use_threads else 1
    if thread_count == 1:
        yield map(function, items)
        return
    with _is_concurrent.set(True), ThreadPoolExecutor(thread_count) as executor:
        yield executor.map(function, items, buffersize=2 * thread_count)

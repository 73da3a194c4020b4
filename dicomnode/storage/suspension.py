"""Defers Ctrl-Z (SIGTSTP) until no thread of the process holds LMDB's write lock.

A process that stopped inside a write transaction would block every C-STORE until it was resumed.
Python runs signal handlers in the main thread, between any two bytecodes, so they never block:
a writer registers before it reads the request flag, and the handler sets the flag before it reads
the registrations.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_WAKE_SIGNAL = signal.SIGURG  # otherwise unused, and ignored by default
_POLL_SECONDS = 0.01

_writer_thread_ids: set[int] = set()
_is_stop_requested = False
_stopping = threading.Lock()


def install_suspension_handlers() -> None:
    """Make SIGTSTP respect `defer_suspension`. The caller must be the main thread."""
    if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(_WAKE_SIGNAL, _stop_if_idle)
        signal.signal(signal.SIGCONT, _cancel_stop)
        signal.signal(signal.SIGTSTP, _request_stop)


@contextmanager
def defer_suspension() -> Iterator[None]:
    """Delay a stop until the block ends. While a stop is pending, no new block begins."""
    thread_id = threading.get_ident()
    if thread_id in _writer_thread_ids:
        yield
        return
    try:
        _writer_thread_ids.add(thread_id)
        while _is_stop_requested:
            _unregister_writer(thread_id)
            time.sleep(_POLL_SECONDS)
            _writer_thread_ids.add(thread_id)
        yield
    finally:
        _unregister_writer(thread_id)


def _unregister_writer(thread_id: int) -> None:
    _writer_thread_ids.discard(thread_id)
    if _is_stop_requested and (main_thread_id := threading.main_thread().ident):
        signal.pthread_kill(main_thread_id, _WAKE_SIGNAL)


def _request_stop(*_: object) -> None:
    global _is_stop_requested
    _is_stop_requested = True
    _stop_if_idle()


def _cancel_stop(*_: object) -> None:
    global _is_stop_requested
    _is_stop_requested = False


def _stop_if_idle(*_: object) -> None:
    """Stop by SIGTSTP's default action, which the kernel skips if no shell could resume the job."""
    # Handlers can nest. A nested call that passed the same test would stop the process twice.
    if _is_stop_requested and not _writer_thread_ids and _stopping.acquire(blocking=False):
        try:
            if _is_stop_requested:
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTSTP)
        finally:
            signal.signal(signal.SIGTSTP, _request_stop)
            _cancel_stop()
            _stopping.release()

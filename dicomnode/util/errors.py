"""Error types, and messages that any interface may show because they hold no patient data."""

import errno

from retrieval.errors import CorruptionError as CorruptionError
from retrieval.errors import InputError, ReportableError
from retrieval.errors import is_resource_exhaustion as is_resource_exhaustion
from retrieval.errors import wrap_input_errors as wrap_input_errors


class NotFoundError(InputError):
    """Nothing is stored under the requested identifier."""


class NotReadyError(InputError):
    """The same request will succeed once indexing has caught up."""


class PeerError(ReportableError):
    """A request to a peer failed. This class itself means an outage: see `is_outage`."""


class WorkerLostError(ReportableError):
    """A worker process crashed or hung. `file` is the file that it was reading, or ""."""

    def __init__(self, reason: str, file: str) -> None:
        super().__init__(f"a worker process {reason}")
        self.reason = reason
        self.file = file


def is_outage(error: Exception) -> bool:
    """Return whether `error` would affect every request to the peer, not just this one."""
    return type(error) is PeerError


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def describe_disk_error(error: OSError) -> str:
    return "the node's disk is full" if is_disk_full(error) else f"disk error: {error.strerror}"

"""The errors for invalid input and for corruption, and the base of all that may be shown."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class ReportableError(Exception):
    """An expected failure. Its message is one plain line that is safe to show and to log.

    It starts with the cause, since DICOM cuts an Error Comment at 64 characters, and it holds no
    patient name or ID.
    """


class InputError(ReportableError, ValueError):
    """Input that cannot be used. The message is one plain line that names the cause."""


class CorruptionError(ReportableError):
    """A stored file or record is missing or corrupt."""


@contextmanager
def wrap_input_errors(error_message: str) -> Iterator[None]:
    """Re-raise any exception but resource exhaustion as `InputError(error_message)`.

    DICOM, NIfTI and Excel readers raise almost any type on a corrupt file, and quote its data.
    """
    try:
        yield
    except ReportableError:
        raise
    except Exception as error:
        if is_resource_exhaustion(error):
            raise
        raise InputError(f"{error_message} ({type(error).__name__})") from error


def is_resource_exhaustion(error: Exception) -> bool:
    """Return whether `error` is a lack of memory or file descriptors, which is never bad input."""
    codes = errno.ENOMEM, errno.EMFILE, errno.ENFILE
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in codes)

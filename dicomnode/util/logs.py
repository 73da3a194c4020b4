"""Keeps patient data out of logs."""

import logging
import re
import threading
import traceback
import warnings
from pathlib import Path

from dicomnode.util.errors import describe_disk_error
from retrieval.errors import ReportableError

_LIBRARIES = ("pydicom", "pynetdicom", "highdicom")


def silence_libraries() -> None:
    """The DICOM libraries quote the values that they warn of, and those include names."""
    warnings.filterwarnings("ignore", module="|".join(_LIBRARIES))
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("dicomnode").setLevel(logging.INFO)
    for handler in logging.getLogger().handlers:
        handler.addFilter(_redact_record)
    threading.excepthook = _log_thread_failure


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    logging.getLogger(__name__).error("A thread failed", exc_info=failure.exc_value)


def _redact_record(record: logging.LogRecord) -> bool:
    """Reduce `record` to one line, without exception messages or DICOM status comments.

    Either may name a patient.
    """
    line = "".join(c if c.isprintable() else " " for c in record.getMessage().strip())
    line = re.sub(r"(status [0-9A-F]{4}), .*", r"\1", line)
    if record.exc_info and record.exc_info[1]:
        line += f": {format_error_location(record.exc_info[1])}"
    record.msg, record.args, record.exc_info, record.exc_text = line, (), None, None
    return True


def describe_error(error: Exception) -> str:
    """Return an error message that holds no patient data."""
    if isinstance(error, ReportableError):
        return str(error)
    if isinstance(error, OSError):
        return describe_disk_error(error)
    return format_error_location(error)


def format_error_location(error: BaseException) -> str:
    """Return the type and location of `error`, without its message, which may quote data."""
    frames = traceback.extract_tb(error.__traceback__)[:-5:-1]
    locations = (f"{'/'.join(Path(f.filename).parts[-2:])}:{f.lineno}" for f in frames)
    return f"{type(error).__name__} at {' < '.join(locations)}"

"""The entry point of a worker process: runs the tasks that it receives on its connection."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from dicomnode.jobs import instance_reader
from dicomnode.jobs.worker_pool import WorkerTaskError
from dicomnode.util.errors import CorruptionError
from dicomnode.util.imports import defer_garbage_collection
from dicomnode.util.logs import format_error_location, silence_libraries
from retrieval.errors import InputError


def serve_tasks(connection: Connection) -> None:
    instance_reader.READ_LISTENERS.append(lambda file: connection.send(("reading", file)))
    while True:
        function, args, kwargs = connection.recv()
        connection.send(capture_outcome(function, *args, **kwargs))
        del args, kwargs  # an idle worker holds no scan


def capture_outcome(
    function: Callable[..., object], /, *args: Any, **kwargs: Any
) -> tuple[str, object]:
    """Call `function`, and return ("returned", value) or ("raised", a picklable exception)."""
    try:
        return "returned", function(*args, **kwargs)
    except CorruptionError as error:
        return "raised", CorruptionError(str(error))
    except InputError as error:  # as the base class, since a subclass may not unpickle
        return "raised", InputError(str(error))
    except instance_reader.InstanceEvictedError as error:
        return "raised", error
    except OSError as error:
        return "raised", OSError(error.errno, error.strerror, error.filename)
    except MemoryError:
        return "raised", WorkerTaskError("a worker process ran out of memory")
    except Exception as error:
        return "raised", WorkerTaskError(format_error_location(error))


if __name__ == "__main__":
    # Ctrl-C and systemd signal the whole group; the parent ends its workers when it is ready.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.nice(int(sys.argv[2]))
    silence_libraries()
    defer_garbage_collection()
    with suppress(EOFError, ConnectionError):  # the parent is gone
        serve_tasks(Connection(int(sys.argv[1])))

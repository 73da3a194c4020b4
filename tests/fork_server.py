"""Forks the node's commands and workers from a process that has already loaded their code.

The suite starts over 600 of them, and each would spend seconds on imports and compiled code.
A forked one is still a process of its own, with its own descriptors, signals and exit status.
"""

import fcntl
import gc
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from inspect import signature
from multiprocessing import reduction
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from unittest.mock import patch

_ENTRY_MODULES = ("dicomnode", "dicomnode.jobs.worker_main")
_THREAD_LIMITS = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_STARTUP_VARIABLE_PREFIXES = ("PYTHON", "LANG", "LC_", "TZ")  # read only by a new interpreter
_REQUIRED_OPTIONS = {"start_new_session": False, "process_group": -1, "umask": -1}
_REQUIRED_OPTIONS |= dict.fromkeys(("preexec_fn", "uid", "gid", "gids"))


class ForkingPopen(Popen):
    """Has the server fork `python -m` of an entry module, and executes any other command."""

    get_address = None  # returns the path of the server's socket
    startup_variables = None  # those of the server
    _connection = None

    def _execute_child(self, *arguments):
        options = signature(super()._execute_child).bind(*arguments).arguments
        command, environment = options["args"], options["env"] or dict(os.environ)
        if not (
            (argv := _find_module_argv(command))
            and all(options[name] == value for name, value in _REQUIRED_OPTIONS.items())
            and _select_startup_variables(environment) == self.startup_variables
        ):
            return super()._execute_child(*arguments)
        streams = enumerate(options[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        descriptors = {number: number if source < 0 else source for number, source in streams}
        descriptors |= {number: number for number in options["pass_fds"]}
        self._connection = Client(type(self).get_address())
        self._connection.send((argv, environment, options["cwd"] or Path.cwd(), [*descriptors]))
        for source in descriptors.values():
            reduction.send_handle(self._connection, source, None)
        self.pid, self._status_lock = self._connection.recv(), threading.Lock()
        pipe_names = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        return self._close_pipe_fds(*(options[name] for name in pipe_names))

    def poll(self):
        return self._receive_status(0) if self._connection else super().poll()

    def wait(self, timeout=None):
        if not self._connection:
            return super().wait(timeout)
        if self._receive_status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _receive_status(self, timeout):
        if self.returncode is None and self._connection.poll(timeout):
            with self._status_lock:
                if self.returncode is None:
                    self.returncode = self._connection.recv()
        return self.returncode


def _find_module_argv(command):
    match command:
        case [sys.executable, "-m", *argv] | [sys.executable, "-P", "-m", *argv]:
            return list(map(str, argv)) if argv[0] in _ENTRY_MODULES else None


def _select_startup_variables(environment):
    return {k: v for k, v in environment.items() if k.startswith(_STARTUP_VARIABLE_PREFIXES)}


def _patch_popen(get_address):
    ForkingPopen.get_address = get_address
    ForkingPopen.startup_variables = _select_startup_variables(os.environ)
    return patch("subprocess.Popen", ForkingPopen)


@contextmanager
def fork_entry_modules():
    """Replace `subprocess.Popen` in a `with` block. The server starts when it is first needed."""
    with TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{directory}/socket")
        listener.listen()
        start_server = partial(
            Popen,
            [sys.executable, "-m", __name__, str(listener.fileno())],
            cwd=Path(__file__).parents[1],
            env=os.environ | _THREAD_LIMITS,
            stdin=subprocess.PIPE,  # the server exits when this closes
            stdout=subprocess.PIPE,  # so that no child takes `sys.stdout` for seekable
            pass_fds=[listener.fileno()],
        )
        lock = threading.Lock()

        def get_address():
            with lock:
                if listener.fileno() >= 0:
                    with listener:
                        stack.enter_context(start_server())
            return address

        with ExitStack() as stack, _patch_popen(get_address):
            yield


def _load_code():
    import retrieval
    from dicomnode.indexing.worker_tasks import warm_up_worker
    from dicomnode.search.text_matching import compile_matching
    from retrieval.index import warm_up

    for package in map(import_module, ("dicomnode", "retrieval")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__"):
                import_module(module.name)
    warm_up()
    compile_matching()
    warm_up_worker(retrieval.METHODS)
    gc.freeze()  # so that a collection in a child copies no page


def _serve_requests(listener):
    """Return only in a requested child, with its connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in wait([0, listener]):
        connection = Connection(listener.accept()[0].detach())
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (pid := os.fork()) == 0:
                return connection
            try:
                status = os.waitpid(pid, 0)[1]
                connection.send(os.waitstatus_to_exitcode(status))
            finally:
                os._exit(0)
        connection.close()
    os._exit(0)


def _run_request(connection):
    with connection:
        argv, environment, directory, numbers = connection.recv()
        sources = []
        for _ in numbers:
            received = reduction.recv_handle(connection)
            sources.append(fcntl.fcntl(received, fcntl.F_DUPFD, max(numbers) + 1))
            os.close(received)
        connection.send(os.getpid())
    for source, number in zip(sources, numbers, strict=True):
        os.dup2(source, number)
        os.close(source)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.argv = argv
    if not hasattr(sys.modules[argv[0]], "__path__"):  # runpy warns of a module that is imported
        del sys.modules[argv[0]]
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    server_socket = socket.socket(fileno=int(sys.argv[1]))
    server_address = server_socket.getsockname()
    _load_code()
    with _patch_popen(lambda: server_address):
        _run_request(_serve_requests(server_socket))

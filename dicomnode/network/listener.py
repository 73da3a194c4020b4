"""Accepts TCP connections, and serves each in a blocking thread of its own."""

import errno
import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable

from dicomnode.network.pdu import PduSocket
from retrieval.errors import InputError

MAX_PENDING_CONNECTIONS = 256  # not yet associated; past this limit the oldest is closed
_BACKLOG = 1024
_RETRY_DELAY_SECONDS = 0.1  # when the process is out of descriptors or threads

logger = logging.getLogger(__name__)

type ConnectionHandler = Callable[[PduSocket, str], None]
"""Serves one connection, given the caller's address."""


def bind_port(host: str, port: int, purpose: str) -> socket.socket:
    """Return a listening socket, or raise InputError. `purpose` names the port in its message."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        reason = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise InputError(f"cannot listen on {purpose} port {port} of {host}: {reason}") from error


class Listener:
    def __init__(self, first_pdu_seconds: float) -> None:
        self.stop_socket, self._stop_trigger = socket.socketpair()  # stays readable after close
        self._timeout_seconds = first_pdu_seconds
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.stop_socket, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run_accept_loop, name="dicom", daemon=True)
        self._condition = threading.Condition()
        self._connections: set[PduSocket] = set()
        self._pending: dict[PduSocket, None] = {}  # oldest first

    def listen(self, host: str, port: int, handler: ConnectionHandler) -> int:
        """Bind a port, and return its number."""
        server_socket = bind_port(host, port, "DICOM")
        server_socket.setblocking(False)
        self._selector.register(server_socket, selectors.EVENT_READ, (server_socket, handler))
        return int(server_socket.getsockname()[1])

    def start(self) -> None:
        self._thread.start()

    def mark_associated(self, pdu_socket: PduSocket) -> None:
        """Exempt `pdu_socket` from the limit on pending connections."""
        with self._condition:
            self._pending.pop(pdu_socket, None)

    def close(self, grace_seconds: float) -> None:
        """Stop accepting, and give the requests in flight `grace_seconds` to finish."""
        self._stop_trigger.close()
        if self._thread.is_alive():
            self._thread.join()
        for key in self._selector.get_map().values():
            if key.data:
                key.data[0].close()
        self._selector.close()
        with self._condition:
            for pdu_sockets, seconds in ((self._pending, grace_seconds), (self._connections, 1)):
                for pdu_socket in pdu_sockets:
                    pdu_socket.shut_down()
                self._condition.wait_for(lambda: not self._connections, seconds)
        self.stop_socket.close()

    def _run_accept_loop(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.data is None:
                    return
                try:
                    self._accept_connection(*key.data)
                except BlockingIOError, ConnectionError:
                    continue  # the caller has already disconnected
                except (OSError, RuntimeError) as error:
                    logger.error("A DICOM connection cannot be accepted: %s", error)
                    time.sleep(_RETRY_DELAY_SECONDS)

    def _accept_connection(self, server_socket: socket.socket, handler: ConnectionHandler) -> None:
        connection, (address, *_) = server_socket.accept()
        pdu_socket = PduSocket(connection, self._timeout_seconds)
        with self._condition:
            arguments = handler, pdu_socket, address
            threading.Thread(target=self._run_handler, args=arguments, daemon=True).start()
            self._connections.add(pdu_socket)
            self._pending[pdu_socket] = None
            if len(self._pending) > MAX_PENDING_CONNECTIONS:
                oldest = next(iter(self._pending))
                del self._pending[oldest]
                oldest.shut_down()

    def _run_handler(self, handler: ConnectionHandler, pdu_socket: PduSocket, address: str) -> None:
        try:
            handler(pdu_socket, address)
        finally:
            with self._condition:
                pdu_socket.close()
                self._connections.discard(pdu_socket)
                self._pending.pop(pdu_socket, None)
                self._condition.notify_all()

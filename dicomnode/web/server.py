"""The web server, in a thread of the node's process."""

import logging
import socket
import ssl
import threading
from typing import Self

from dicomnode.network.listener import bind_port
from dicomnode.network.tls import load_certificate_chain
from dicomnode.node import Node
from dicomnode.settings.sections import HttpsSettings, is_loopback
from dicomnode.web.authentication import TokenAuthenticator, build_base_url
from retrieval.errors import InputError
from retrieval.paths import is_file

logger = logging.getLogger(__name__)


class WebServer:
    """Listens within a `with` block. `port` is the number that was bound.

    The port is bound at once. FastAPI loads in the thread, so DICOM does not wait for it, and the
    first callers wait in the socket's backlog.
    """

    def __init__(self, node: Node) -> None:
        self.port = 0
        self._node = node
        self._settings = node.settings.web
        self._stopping = threading.Event()
        self._error: BaseException | None = None

    @property
    def base_url(self) -> str:
        return build_base_url(self._settings, self.port)

    def __enter__(self) -> Self:
        host, https, ohif = self._settings.host, self._settings.tls, self._settings.ohif
        if ohif and not all(is_file(ohif / name) for name in ("index.html", "app-config.js")):
            raise InputError(f"web.ohif: {ohif} lacks OHIF's index.html and app-config.js")
        self._authenticator = TokenAuthenticator(self._settings, self._node.store)
        self._tls_context = _create_tls_context(https) if https else None
        listening_socket = bind_port(host, self._settings.port, "web")
        # asyncio sets this only on sockets that it creates. Without it, each reply waits 40 ms.
        listening_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listening_socket.getsockname()[1]
        if not https and not is_loopback(host):
            logger.warning("The web port is not encrypted: set [web.tls], or use an HTTPS proxy")
        self._thread = threading.Thread(target=self._run, args=(listening_socket,), name="web")
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Finish the requests in flight, and stop."""
        self._stopping.set()
        self._thread.join()

    def raise_if_failed(self) -> None:
        """Raise the exception that ended the server's thread, if any."""
        if self._error:
            raise self._error

    def _run(self, listening_socket: socket.socket) -> None:
        try:
            from dicomnode.web.app import create_application
            from dicomnode.web.transport import serve_http

            with listening_socket:
                app = create_application(self._node, self._authenticator, self._stopping.is_set)
                serve_http(app, listening_socket, self._tls_context, self._stopping.is_set)
        except BaseException as error:
            self._error = error


def _create_tls_context(https: HttpsSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_certificate_chain(context, https.certificate, https.key, "web.tls")
    return context

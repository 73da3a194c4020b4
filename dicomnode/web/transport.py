"""Runs the application under uvicorn, with timeouts for idle and stalled connections."""

import asyncio
import socket
import ssl
from collections.abc import Callable

import uvicorn
from anyio.to_thread import current_default_thread_limiter
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from dicomnode.web.middleware import THREAD_COUNT

SHUTDOWN_TIMEOUT_SECONDS = 25  # for the requests in flight when the node stops
IDLE_TIMEOUT_SECONDS = 30  # for a connection to send a complete request head
WRITE_TIMEOUT_SECONDS = 60  # for the client to read the buffered part of a response
MAX_HEAD_BYTES = 64 << 10
MAX_IDLE_CONNECTIONS = 256  # so that they cannot exhaust the node's file descriptors


class _HttpConnection(H11Protocol):
    """Adds timeouts: uvicorn never closes a connection that sends nothing or stops reading."""

    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=1)  # so that any unsent data starts the write timer
        self._start_idle_timer()
        if len(self.connections) > MAX_IDLE_CONNECTIONS:
            idle = [c for c in self.connections if isinstance(c, _HttpConnection) and c._is_idle()]
            if len(idle) > MAX_IDLE_CONNECTIONS:
                min(idle, key=lambda connection: connection._idle_timer.when())._close_if_idle()

    def on_response_complete(self) -> None:
        self._idle_timer.cancel()
        self._start_idle_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        self._cancel_write_timer()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(WRITE_TIMEOUT_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        self._cancel_write_timer()
        super().resume_writing()

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()

    def _start_idle_timer(self) -> None:
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_SECONDS, self._close_if_idle)

    def _is_idle(self) -> bool:
        has_responded = self.cycle is None or self.cycle.response_complete
        return has_responded and not self.transport.is_closing()

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.close()


class _StoppableServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, is_stopping: Callable[[], bool]) -> None:
        super().__init__(config)
        self._is_stopping = is_stopping

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        current_default_thread_limiter().total_tokens = THREAD_COUNT
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._is_stopping()


def serve_http(
    app: ASGIApp,
    listening_socket: socket.socket,
    tls_context: ssl.SSLContext | None,
    is_stopping: Callable[[], bool],
) -> None:
    """Serve `app` on `listening_socket` until `is_stopping()` is true."""
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http=_HttpConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,  # a query string may hold a patient's name
        server_header=False,
        timeout_keep_alive=IDLE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
    )
    _StoppableServer(config, is_stopping).run([listening_socket])

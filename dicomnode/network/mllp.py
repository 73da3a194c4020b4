"""The HL7 listener: receives messages over MLLP, and acknowledges each once it is on disk."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Self

import hl7
from hl7.ack import AckCode, AckError, ErrorCode
from hl7.mllp import InvalidBlockError, MessageTooLargeError, MLLPStreamReader
from hl7.mllp.streams import CARRIAGE_RETURN, END_BLOCK, START_BLOCK

from dicomnode.indexing.report_intake import ReportIntake
from dicomnode.jobs.worker_pool import WorkerPool, WorkerTaskError
from dicomnode.network.admission import RejectedError, list_peers_at
from dicomnode.network.listener import bind_port
from dicomnode.network.tls import create_tls_context
from dicomnode.node import Node
from dicomnode.reports.hl7_reader import MAX_MESSAGE_BYTES, read_hl7_message
from dicomnode.settings.sections import Peer
from dicomnode.util.errors import WorkerLostError
from dicomnode.util.logs import describe_error
from dicomnode.util.rate_limit import RateLimiter
from retrieval.errors import InputError

MAX_CONNECTIONS = 32  # past this limit, the one that has been idle longest is closed
UNLISTED_SOURCE = "hl7"  # the sender's name while no peers are listed

_PARSE_TIMEOUT_SECONDS = 30
_MAX_HEADER_BYTES = 4096
_MAX_WARNINGS_PER_MINUTE = 60  # about one address
_UNKNOWN_HEADER = r"MSH|^~\&|||||||||P|2.5.1"

logger = logging.getLogger(__name__)


class _BlockReader(MLLPStreamReader):  # type: ignore[misc]
    """Keeps the start of an oversized block, whose ACK must echo its MSH-10."""

    oversized_prefix = b""

    async def readuntil(self, separator: bytes) -> bytes:
        try:
            block = bytes(await super().readuntil(separator))
        except asyncio.LimitOverrunError:
            prefix = bytes(self._buffer[:_MAX_HEADER_BYTES])
            self.oversized_prefix = self.oversized_prefix or prefix
            _reject_http(prefix)
            raise
        _reject_http(block)
        return block


def _reject_http(content: bytes) -> None:
    """A web page could otherwise make a browser post a message, since a block may follow junk."""
    if content.startswith((b"POST /", b"PUT /", b"GET /")):
        raise ConnectionError("the caller speaks HTTP")


class MllpServer:
    """Listens within a `with` block. `port` and `tls_port` are None unless they are set."""

    def __init__(self, node: Node) -> None:
        self.port: int | None = None
        self.tls_port: int | None = None
        self.host = node.settings.hl7.host or node.settings.dicom.host
        self._node = node
        self._stack = ExitStack()
        self._writers: dict[asyncio.StreamWriter, None] = {}  # least recently active first
        self._warning_limit = RateLimiter(_MAX_WARNINGS_PER_MINUTE)
        # A message may embed a PDF, whose parser could hang or exhaust memory.
        self._parser = WorkerPool(1, stall_seconds=_PARSE_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        settings = self._node.settings
        listeners: list[tuple[socket.socket, ssl.SSLContext | None]] = []
        with ExitStack() as stack:
            if settings.hl7.port is not None:
                plain = stack.enter_context(bind_port(self.host, settings.hl7.port, "HL7"))
                self.port = plain.getsockname()[1]
                listeners.append((plain, None))
            if settings.hl7.tls_port is not None:
                context = create_tls_context(settings.dicom.tls, as_server=True)
                secure = stack.enter_context(bind_port(self.host, settings.hl7.tls_port, "HL7"))
                self.tls_port = secure.getsockname()[1]
                listeners.append((secure, context))
            if listeners:
                self._start_thread(stack, listeners)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop at once. A sender repeats a message that has no ACK, and a repeat is harmless."""
        self._stack.close()

    def _start_thread(
        self, stack: ExitStack, listeners: list[tuple[socket.socket, ssl.SSLContext | None]]
    ) -> None:
        loop, stop = asyncio.new_event_loop(), asyncio.Event()
        run = partial(asyncio.run, self._serve(listeners, stop), loop_factory=lambda: loop)
        (thread := threading.Thread(target=run, name="hl7", daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(self._parser.close)
        stack.callback(loop.call_soon_threadsafe, stop.set)

    async def _serve(
        self, listeners: list[tuple[socket.socket, ssl.SSLContext | None]], stop: asyncio.Event
    ) -> None:
        def create_protocol() -> asyncio.StreamReaderProtocol:
            reader = _BlockReader(MAX_MESSAGE_BYTES)
            return asyncio.StreamReaderProtocol(
                reader, lambda _, writer: self._serve_connection(reader, writer)
            )

        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            for server_socket, context in listeners:
                server = await loop.create_server(create_protocol, sock=server_socket, ssl=context)
                stack.callback(server.abort_clients)
                stack.enter_context(closing(server))
            await stop.wait()

    async def _serve_connection(self, reader: _BlockReader, writer: asyncio.StreamWriter) -> None:
        address = writer.get_extra_info("peername")[0]
        is_secure = writer.get_extra_info("sslcontext") is not None
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            try:
                peers = await asyncio.to_thread(self._authenticate_caller, address, is_secure)
            except RejectedError as error:
                self._record_refusal(address, str(error))
                return
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            handle = partial(self._handle_message, peers, address, is_secure)
            try:
                while True:
                    self._mark_active(writer)
                    ack = await self._answer_block(reader, handle, address)
                    writer.write(START_BLOCK + ack + END_BLOCK + CARRIAGE_RETURN)
                    await writer.drain()
            finally:
                self._writers.pop(writer, None)

    def _mark_active(self, writer: asyncio.StreamWriter) -> None:
        self._writers.pop(writer, None)
        self._writers[writer] = None
        if len(self._writers) > MAX_CONNECTIONS:
            del self._writers[oldest := next(iter(self._writers))]
            oldest.transport.abort()

    async def _answer_block(
        self, reader: _BlockReader, handle: Callable[[bytes], bytes], address: str
    ) -> bytes:
        try:
            block: bytes = await reader.readblock()
        except MessageTooLargeError:
            prefix, reader.oversized_prefix = reader.oversized_prefix, b""
            cause = f"the message is over {MAX_MESSAGE_BYTES >> 20} MB"
            return self._refuse_message(
                prefix, address, AckCode.AE, ErrorCode.VALUE_TOO_LONG, cause
            )
        except InvalidBlockError:
            cause = "the block does not start with the MLLP byte 0x0B"
            return self._refuse_message(b"", address, AckCode.AE, ErrorCode.DATA_TYPE_ERROR, cause)
        # A sender that gave up in the middle of a message starts a new block.
        return await asyncio.to_thread(handle, block[block.rfind(START_BLOCK + b"MSH") + 1 :])

    def _authenticate_caller(self, address: str, is_secure: bool) -> dict[str, Peer]:
        """Return the peers that the caller may be. With none listed, the host is loopback."""
        if not self._node.settings.peers:
            return {UNLISTED_SOURCE: Peer()}
        peers = list_peers_at(self._node.settings, address)
        allowed = {name: peer for name, peer in peers.items() if _may_send(peer, is_secure)}
        if not allowed:
            raise RejectedError("no peer that may store on this port has that address")
        return allowed

    def _handle_message(
        self, peers: dict[str, Peer], address: str, is_secure: bool, message: bytes
    ) -> bytes:
        """Store one message, and return its ACK. AR asks the sender to try again; AE does not."""
        header, settings = _parse_header(message), self._node.settings
        refuse = partial(self._refuse_message, message, address)
        name = str(header.extract_field("MSH", field_num=3))
        if name in settings.peers and name not in peers:
            cause = "the peer that MSH-3 names may not store from this address, or on this port"
            return refuse(AckCode.AR, ErrorCode.APPLICATION_INTERNAL_ERROR, cause)
        name = name if name in peers else min(peers)
        try:
            charset = peers[name].charset or settings.hl7.charset
            batch = self._parser.call(read_hl7_message, message, charset)
            self._node.store.spool.try_commit()
            ReportIntake(self._node.store, name).receive_batch(batch)
        except (InputError, WorkerTaskError) as error:
            return refuse(AckCode.AE, ErrorCode.DATA_TYPE_ERROR, str(error))
        except Exception as error:
            is_unreadable = isinstance(error, WorkerLostError) and error.reason in (
                "hung",
                "crashed",
            )
            code = AckCode.AE if is_unreadable else AckCode.AR
            return refuse(code, ErrorCode.APPLICATION_INTERNAL_ERROR, describe_error(error))
        if batch.skipped:
            self._node.store.audit.record(name, "report", skipped=batch.skipped)
        return _encode_ack(header.create_ack(AckCode.AA))

    def _refuse_message(
        self, message: bytes, address: str, ack_code: AckCode, error_code: ErrorCode, cause: str
    ) -> bytes:
        self._record_refusal(address, cause)
        error = AckError(error_code, text=cause)
        return _encode_ack(_parse_header(message).create_ack(ack_code, error=error))

    def _record_refusal(self, address: str, cause: str) -> None:
        if self._warning_limit.try_acquire(address):
            logger.warning("Refused HL7 from %s: %s", address, cause)
            self._node.store.audit.record(UNLISTED_SOURCE, "refuse", address=address, cause=cause)


def _may_send(peer: Peer, is_secure: bool) -> bool:
    return "store" in peer.may and (is_secure or not peer.tls)


def _parse_header(message: bytes) -> hl7.Message:
    """Return the MSH segment, or an empty one if it is malformed. Latin-1 echoes any bytes."""
    prefix = message[:_MAX_HEADER_BYTES]
    with suppress(Exception):  # the library fails in many ways on bad bytes
        header = hl7.parse(prefix[prefix.index(b"MSH") :].splitlines()[0].decode("latin-1"))
        header.extract_field("MSH", field_num=3)
        _encode_ack(header.create_ack(AckCode.AE, error=AckError(text="^")))
        return header
    return hl7.parse(_UNKNOWN_HEADER)


def _encode_ack(ack: hl7.Message) -> bytes:
    return str(ack).encode("latin-1", "replace").translate(None, START_BLOCK + END_BLOCK)

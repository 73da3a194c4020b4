"""PDUs on a socket (PS3.8 section 9.3), each with a timeout and a size limit."""

import contextlib
import select
import socket
import ssl
import struct
import time
from collections.abc import Buffer, Callable, Iterator, Sequence
from io import BytesIO
from typing import Any, NamedTuple

from dicomnode.network.socket_owner import find_peer_uid

MAX_PDU_BYTES = 1 << 20
MAX_CONTROL_BYTES = 1 << 18  # of an association request, or of a command

_P_DATA = 4
_PDU_TYPES = range(1, 8)
_IS_COMMAND, _IS_LAST = 1, 2
_PDU_HEADER = struct.Struct(">BxL")  # type, length
_PDV_HEADER = struct.Struct(">LBB")  # length, presentation context, flags
_BUFFER_BYTES = 1 << 17
_MAX_BUFFER_BYTES = 1 << 20  # once a dataset has filled it: a typical image is then one read


type ReserveBytes = Callable[[int], bool]
"""Returns whether a dataset may grow to the given size. It may block."""


class ProtocolError(ConnectionError):
    """The remote side violated the DICOM upper layer protocol."""


class ControlPdu(NamedTuple):
    """A whole PDU that requests, accepts, rejects, releases or aborts."""

    content: bytes


class MessagePart(NamedTuple):
    """A command or a dataset, reassembled from its fragments."""

    context_id: int
    content: BytesIO | None  # None if it was over the limit


class PduSocket:
    """A connection, used by one thread. Every failure is an OSError."""

    def __init__(self, connection: socket.socket, timeout_seconds: float) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.timeout_seconds = timeout_seconds  # for each PDU, sent or received
        self._socket = connection
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._unread = self._buffer[:0]
        self._pdu_bytes_left = 0
        self._deadline = 0.0

    def start_tls(self, context: ssl.SSLContext, host: str | None = None) -> None:
        """Run the TLS handshake: as the client of `host`, or without one as the server."""
        self._socket = tls_socket = context.wrap_socket(
            self._socket, host is None, do_handshake_on_connect=False, server_hostname=host
        )
        self._reset_deadline()
        self._retry(tls_socket.do_handshake, select.POLLIN)

    def wait_readable(self, seconds: float, stop_socket: socket.socket | None = None) -> bool:
        """Return whether data arrives within `seconds`, and before `stop_socket` is readable."""
        if self._unread or (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
            return True
        return self._poll(select.POLLIN, seconds, stop_socket)

    def receive_part(self, reserve_bytes: ReserveBytes | None = None) -> ControlPdu | MessagePart:
        """Read the next control PDU or command or, given `reserve_bytes`, dataset."""
        content: BytesIO | None = BytesIO()
        while True:
            if not self._pdu_bytes_left and (control := self._read_pdu_header()):
                return control
            length, context_id, flags = _PDV_HEADER.unpack(self._read_bytes(_PDV_HEADER.size))
            self._pdu_bytes_left -= length + 4
            if length < 2 or self._pdu_bytes_left < 0:
                raise ProtocolError(f"a PDV length of {length} bytes does not fit its PDU")
            if bool(flags & _IS_COMMAND) == bool(reserve_bytes):
                raise ProtocolError("a command and its dataset arrived out of order")
            size = content.tell() + length - 2 if content else 0
            if not reserve_bytes and size > MAX_CONTROL_BYTES:
                raise ProtocolError(f"a command is over {MAX_CONTROL_BYTES} bytes")
            if reserve_bytes and content:
                start_time = time.monotonic()
                if not reserve_bytes(size):
                    content = None  # discard the rest, so that the sender still gets a status
                self._deadline += time.monotonic() - start_time
                if size > len(self._buffer) < _MAX_BUFFER_BYTES and content:
                    self._buffer = memoryview(bytearray(_MAX_BUFFER_BYTES))
            self._copy_bytes(length - 2, content)
            if flags & _IS_LAST:
                return MessagePart(context_id, content)

    def send_bytes(self, content: bytes) -> None:
        self._reset_deadline()
        unsent = memoryview(content)
        while unsent:
            unsent = unsent[self._retry(self._socket.send, select.POLLOUT, unsent) :]

    def find_peer_uid(self) -> int | None:
        """Return the Unix user at the other end; None unless it is on this machine, and open."""
        return find_peer_uid(self._socket)

    def shut_down(self) -> None:
        """Make the thread that uses the socket fail at once. Any thread may call this."""
        with contextlib.suppress(OSError):
            # Not SSLSocket's own shutdown, after which it would go on in plain text.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read_pdu_header(self) -> ControlPdu | None:
        self._reset_deadline()
        header = self._read_bytes(_PDU_HEADER.size)
        pdu_type, length = _PDU_HEADER.unpack(header)
        if pdu_type not in _PDU_TYPES:
            raise ProtocolError(f"PDU type {pdu_type} is not DICOM; is only one side using TLS?")
        if length > (MAX_PDU_BYTES if pdu_type == _P_DATA else MAX_CONTROL_BYTES):
            raise ProtocolError(f"a PDU of {length} bytes is over the limit")
        if pdu_type != _P_DATA:
            return ControlPdu(header + self._read_bytes(length))
        self._pdu_bytes_left = length
        return None

    def _read_bytes(self, count: int) -> bytes:
        if len(self._unread) >= count:
            chunk, self._unread = self._unread[:count], self._unread[count:]
            return chunk.tobytes()
        self._copy_bytes(count, target := BytesIO())
        return target.getvalue()

    def _copy_bytes(self, count: int, target: BytesIO | None) -> None:
        """Append the next `count` bytes to `target`, or discard them."""
        while count:
            if not self._unread:
                size = self._retry(self._socket.recv_into, select.POLLIN, self._buffer)
                if not size:
                    raise ConnectionError("the connection was closed")
                self._unread = self._buffer[:size]
            chunk, self._unread = self._unread[:count], self._unread[count:]
            count -= len(chunk)
            if target:
                target.write(chunk)

    def _reset_deadline(self) -> None:
        self._deadline = time.monotonic() + self.timeout_seconds

    def _retry[T](self, operation: Callable[..., T], event_mask: int, *arguments: Any) -> T:
        """Call the non-blocking `operation` until it succeeds, or raise TimeoutError."""
        while True:
            try:
                return operation(*arguments)
            except BlockingIOError:
                awaited = event_mask
            except ssl.SSLWantReadError:
                awaited = select.POLLIN
            except ssl.SSLWantWriteError:
                awaited = select.POLLOUT
            if hasattr(socket, "TCP_QUICKACK"):
                # A sender that keeps Nagle's algorithm on would wait 40 ms for our delayed ACK.
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            remaining_seconds = self._deadline - time.monotonic()
            if remaining_seconds <= 0 or not self._poll(awaited, remaining_seconds):
                raise TimeoutError(f"no answer within {self.timeout_seconds:g} s")

    def _poll(self, event_mask: int, seconds: float, stop: socket.socket | None = None) -> bool:
        poller = select.poll()
        poller.register(self._socket, event_mask)
        if stop:
            poller.register(stop, select.POLLIN)
        return self._socket.fileno() in dict(poller.poll(seconds * 1000))


def encode_messages(
    context_id: int, command: bytes, datasets: Sequence[Buffer], max_pdu_bytes: int
) -> Iterator[bytes]:
    """Yield the PDUs of `command` before each of `datasets`, joined in batches for one write."""
    pdu_bytes = min(max_pdu_bytes or MAX_PDU_BYTES, MAX_PDU_BYTES)
    fragment_bytes = max(pdu_bytes - _PDV_HEADER.size, 2) & ~1
    pdus = _split_into_pdus(context_id, _IS_COMMAND, command, fragment_bytes)
    command_pdus = b"".join([header + fragment for header, fragment in pdus])
    batch: list[Buffer] = []
    size = 0
    for dataset in datasets:
        batch.append(command_pdus)
        for header, fragment in _split_into_pdus(context_id, 0, dataset, fragment_bytes):
            if size >= _BUFFER_BYTES // 2:
                yield b"".join(batch)
                batch, size = [], 0
            batch += (header, fragment)
            size += len(fragment)
    yield b"".join(batch)


def _split_into_pdus(
    context_id: int, base_flags: int, content: Buffer, fragment_bytes: int
) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the headers and the fragment of each PDU that carries a command or a dataset."""
    view = memoryview(content)
    for start in range(0, len(view), fragment_bytes):
        fragment = view[start : start + fragment_bytes]
        flags = base_flags | (_IS_LAST if start + fragment_bytes >= len(view) else 0)
        pdu = _PDU_HEADER.pack(_P_DATA, len(fragment) + _PDV_HEADER.size)
        yield pdu + _PDV_HEADER.pack(len(fragment) + 2, context_id, flags), fragment

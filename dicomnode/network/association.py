"""The only module that uses pynetdicom's internals; pyproject.toml bounds the version.

pynetdicom runs an association in two threads that poll with sleeps, and builds every command as
a pydicom dataset. `BlockingAssociation` replaces that lowest layer: it reads and writes a
`PduSocket` in the calling thread, which gives backpressure and makes an idle association free.
The PDUs, negotiation, DIMSE primitives and services above it are the library's.
"""

import contextlib
import logging
import socket
import struct
import threading
from collections import deque
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from functools import cached_property
from io import BytesIO
from types import SimpleNamespace
from typing import Any

from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.uid import UID
from pynetdicom import AE, _config, dimse, dimse_messages, dimse_primitives, pdu, utils
from pynetdicom._validators import validate_ae
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_CANCEL, C_STORE
from pynetdicom.dul import _PDU_TYPES
from pynetdicom.pdu_primitives import A_ASSOCIATE, A_RELEASE
from pynetdicom.presentation import PresentationContext

from dicomnode.network.codec import encode_group
from dicomnode.network.negotiation import IMPLEMENTATION_NAME, IMPLEMENTATION_UID, NegotiationResult
from dicomnode.network.pdu import (
    MAX_PDU_BYTES,
    ControlPdu,
    PduSocket,
    ProtocolError,
    ReserveBytes,
    encode_messages,
)

MAX_QUERY_BYTES = 1 << 23  # of any dataset but that of a C-STORE
MAX_QUEUED_MESSAGES = 16
WATCHDOG_SECONDS = 0.25

type DimseMessage = Any
"""One of pynetdicom's DIMSE primitives, whose attributes are named by DICOM keyword."""

# The library's log prints identifiers, and it would refuse names that are padded with NULs.
logging.getLogger("pynetdicom").setLevel(logging.CRITICAL + 1)
_config.LOG_HANDLER_LEVEL = "none"
_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
_config.VALIDATORS["AE"] = lambda title: validate_ae(title.rstrip("\0 "))


def _convert_uid(value: object, *arguments: Any, **options: Any) -> UID | None:
    """Replace `set_uid`, which rejects only by length, and spends its time on a warning."""
    if isinstance(value, str) and 0 < len(value) <= 64:
        return str.__new__(UID, value.strip())
    return utils.set_uid(value, *arguments, **options)  # type: ignore[arg-type]


dimse_primitives.set_uid = _convert_uid  # type: ignore[attr-defined]

_NO_DATASET = 0x0101
_COMMAND_HEADER = struct.Struct("<HHL")  # of an element: group, number, length
_ABORT_PDU = b"\7\0\0\0\0\4\0\0\0\0"
_COMMAND_FIELDS = {cls: field for field, (_, cls) in dimse_messages._MESSAGE_TYPES.items()}
_COMMAND_ELEMENTS = {  # tag, VR and keyword, without group lengths and lists of tags
    message_type: sorted(
        (tag, dictionary_VR(tag), keyword)
        for keyword in dimse_messages._COMMAND_SET_KEYWORDS[name]
        if (tag := tag_for_keyword(keyword)) and dictionary_VR(tag) != "AT"
    )
    for name, message_type in dimse_messages._MESSAGE_TYPES.values()
}


class BlockingAssociation(Association):
    """An association in either role, used by one thread. `abort_reason` is set when it fails.

    A `watchdog` replaces the timeout between messages. While a response is awaited it is called
    at least every WATCHDOG_SECONDS, and returns a reason to abort, or "" to keep waiting.
    """

    def __init__(self, pdu_socket: PduSocket, mode: str, reserve_bytes: ReserveBytes) -> None:
        super().__init__(AE(), mode)
        self.abort_reason = ""
        self.watchdog: Callable[[], str] | None = None
        self._provider = _Provider(self, pdu_socket, reserve_bytes)
        self.dul = self.dimse = self._provider  # type: ignore[assignment]
        self._is_paused = True  # there is no reactor thread to wait for

    def send_request(
        self,
        ae_titles: tuple[str, str],
        contexts: list[PresentationContext],
        extensions: Sequence[Any],
    ) -> None:
        """Request the association, with the extended negotiation items `extensions`.

        `ae_titles` are the calling and the called AE title.
        """
        self.requestor.ae_title, self.acceptor.ae_title = ae_titles
        self.requestor.maximum_length = MAX_PDU_BYTES
        self.requestor.implementation_class_uid = IMPLEMENTATION_UID
        self.requestor.implementation_version_name = IMPLEMENTATION_NAME
        for index, context in enumerate(contexts):
            context.context_id = 2 * index + 1
        self.requestor.requested_contexts = contexts
        for item in extensions:
            self.requestor.add_negotiation_item(item)
        self.acse.negotiate_association()
        if self.is_established:
            self._provider.max_pdu_bytes = self.acceptor.maximum_length or 0

    def send_acceptance(self, ae_titles: tuple[str, str], negotiation: NegotiationResult) -> None:
        """Accept the association. `ae_titles` are the calling and the called AE title."""
        self.requestor.ae_title, self.acceptor.ae_title = ae_titles
        self._accepted_cx = dict(negotiation.accepted_contexts)
        self._provider.max_pdu_bytes = negotiation.max_pdu_bytes
        self.is_established = True
        self._provider.write_or_abort(negotiation.accept_pdu)

    def iterate_requests(
        self, stop: socket.socket, on_release: Callable[[], object]
    ) -> Iterator[tuple[PresentationContext, DimseMessage]]:
        """Yield each request until release, abort or timeout, or until `stop` becomes readable.

        `on_release` is called before a release is confirmed.
        """
        provider, pdu_socket = self._provider, self._provider.pdu_socket
        while self.is_established:
            if provider.requests:
                request = provider.requests.popleft()
                provider.responses.clear()
                yield self._accepted_cx[request._context_id], request
            elif self.acse.is_release_requested():
                on_release()
                self.acse.send_release(is_response=True)
                self.is_established, self.is_released = False, True
            elif pdu_socket.wait_readable(pdu_socket.timeout_seconds, stop):
                provider.read_next()
            else:
                provider.abort_association("it was idle for too long, or the node is stopping")

    def is_cancelled(self, message_id: int) -> bool:
        """Return whether the caller has cancelled this request, or no longer waits for it."""
        self._provider.read_if_ready()
        has_ended = not self.is_established or bool(self._provider.acse_primitives)
        return has_ended or message_id == self._provider.cancelled_message_id

    def stays_idle(self, seconds: float) -> bool:
        """Return whether the association is established and receives nothing for `seconds`."""
        provider = self._provider
        is_busy = provider.requests or provider.acse_primitives or not self.is_established
        return not (is_busy or provider.pdu_socket.wait_readable(seconds))

    def send_message(self, context_id: int, message: DimseMessage, *datasets: Buffer) -> None:
        """Send a message once with each dataset, which is already encoded, or once without."""
        self.send_pdus(self.encode_message(context_id, message, *datasets))

    def encode_message(
        self, context_id: int, message: DimseMessage, *datasets: Buffer
    ) -> Iterator[bytes]:
        """Return the PDUs that `send_message` sends. Any thread may call this."""
        command = _encode_command(message, bool(datasets and datasets[0]))
        return encode_messages(context_id, command, datasets or [b""], self._provider.max_pdu_bytes)

    def send_pdus(self, pdus: Iterable[bytes]) -> None:
        for content in pdus:
            self._provider.write_or_abort(content)

    def receive_response(self) -> DimseMessage | None:
        """Wait for the response to the last request; None if the connection was lost."""
        return self._provider.get_msg()[1]

    def get_context_ids(self, sop_class: str) -> dict[str, int]:
        """Return the accepted contexts of a SOP class, by transfer syntax."""
        return self._ids_by_class.get(sop_class, {})

    @cached_property
    def _ids_by_class(self) -> dict[str | None, dict[str, int]]:
        ids: dict[str | None, dict[str, int]] = {}
        for context_id, context in self._accepted_cx.items():
            ids.setdefault(context.abstract_syntax, {})[context.transfer_syntax[0]] = context_id
        return ids

    def release_or_abort(self) -> None:
        """Release the association, or abort it if responses are still being waited for."""
        if self._reactor_checkpoint.is_set():
            self.release()
        else:
            self.abort()

    def abort(self, block: bool = True) -> None:
        self._provider.abort_association("the association was aborted")

    _abort_blocking = _abort_nonblocking = abort

    def kill(self) -> None:
        self.is_established = False

    def _handle_no_response(self) -> None:
        """Do nothing: the provider has already dealt with the cause."""


class _Provider:
    """Stands in for both of pynetdicom's service providers, DUL and DIMSE."""

    def __init__(
        self, association: BlockingAssociation, pdu_socket: PduSocket, reserve_bytes: ReserveBytes
    ) -> None:
        self.pdu_socket = pdu_socket
        self.max_pdu_bytes = 0
        self.acse_primitives: deque[Any] = deque()
        self.requests: deque[DimseMessage] = deque()
        self.responses: deque[DimseMessage] = deque()  # with the C-STOREs of our own C-GET
        self.cancelled_message_id: int | None = None
        self.socket = SimpleNamespace(_ready=threading.Event(), _is_connected=True)
        self.socket._ready.set()
        self._association = association
        self._reserve_bytes = reserve_bytes

    # Called by pynetdicom.

    def send_pdu(self, primitive: Any) -> None:
        if isinstance(primitive, A_ASSOCIATE):
            self.write_or_abort(pdu.A_ASSOCIATE_RQ(primitive).encode())
        elif isinstance(primitive, A_RELEASE):
            pdu_class = pdu.A_RELEASE_RP if primitive.result else pdu.A_RELEASE_RQ
            self.write_or_abort(pdu_class().encode())
        else:
            self._association.abort()

    def receive_pdu(self, wait: bool = False, timeout: float | None = None) -> Any:
        while wait and not (self.acse_primitives or self._association.abort_reason):
            self.read_next()
        return self.acse_primitives.popleft() if self.acse_primitives else None

    def peek_next_pdu(self) -> Any:
        return self.acse_primitives[0] if self.acse_primitives else None

    def kill_dul(self) -> None:
        """Do nothing: there is no thread, and the owner of the socket closes it."""

    def send_msg(self, message: DimseMessage, context_id: int) -> None:
        keyword = dimse_messages._DATASET_KEYWORDS.get(_get_message_type(message).__name__, "")
        dataset = getattr(message, keyword, None)
        self._association.send_message(context_id, message, dataset.getvalue() if dataset else b"")

    def get_msg(self, block: bool = True) -> tuple[int | None, DimseMessage | None]:
        watchdog = self._association.watchdog
        while not (self.responses or self.acse_primitives or self._association.abort_reason):
            if watchdog and (abort_reason := watchdog()):
                self.abort_association(abort_reason)
            elif not watchdog or self.pdu_socket.wait_readable(WATCHDOG_SECONDS):
                self.read_next()
        if not self.responses:
            return None, None
        message = self.responses.popleft()
        return message._context_id, message

    # Called by BlockingAssociation.

    def write_or_abort(self, content: bytes) -> None:
        if not self._association.abort_reason:
            try:
                self.pdu_socket.send_bytes(content)
            except OSError as error:
                self.pdu_socket.shut_down()  # part of a PDU may have gone, so no abort can follow
                self.abort_association(error.strerror or str(error))

    def read_if_ready(self) -> None:
        if not self._association.abort_reason and self.pdu_socket.wait_readable(0):
            self.read_next()

    def abort_association(self, error_message: str) -> None:
        if not self._association.abort_reason:
            self._association.abort_reason = error_message
            self._association.is_established, self._association.is_aborted = False, True
            self.pdu_socket.timeout_seconds = 0
            with contextlib.suppress(OSError):
                self.pdu_socket.send_bytes(_ABORT_PDU)

    def read_next(self) -> None:
        try:
            part = self.pdu_socket.receive_part()
            if isinstance(part, ControlPdu):
                self._handle_control_pdu(part)
            else:
                self._handle_command(part.context_id, part.content or BytesIO())
        except OSError as error:
            self.abort_association(error.strerror or str(error))
        except Exception as error:  # pynetdicom and pydicom fail in many ways on bad bytes
            self.abort_association(f"a message is malformed ({type(error).__name__})")

    def _handle_control_pdu(self, control: ControlPdu) -> None:
        received = _PDU_TYPES[control.content[:1]][0]()
        if isinstance(received, pdu.A_ABORT_RQ):
            self.pdu_socket.shut_down()
            raise ConnectionError("the other side aborted the association")
        is_release = isinstance(received, pdu.A_RELEASE_RQ)
        if self.acse_primitives or (self._association.is_acceptor and not is_release):
            raise ProtocolError(f"unexpected {type(received).__name__} PDU")
        received.decode(control.content)
        self.acse_primitives.append(received.to_primitive())

    def _handle_command(self, context_id: int, command: BytesIO) -> None:
        if context_id not in self._association._accepted_cx:
            raise ProtocolError(f"presentation context {context_id} was not accepted")
        message, dataset_keyword = _decode_command(command)
        message._context_id = context_id
        is_store = isinstance(message, C_STORE)
        if dataset_keyword is not None:
            reserve_bytes = self._reserve_bytes if is_store else _is_within_query_limit
            part = self.pdu_socket.receive_part(reserve_bytes)
            if isinstance(part, ControlPdu):
                self._handle_control_pdu(part)
                raise ProtocolError("a control PDU arrived in place of a command's dataset")
            if part.content is None and not is_store:
                raise ProtocolError(f"a dataset is over the limit of {MAX_QUERY_BYTES >> 20} MiB")
            setattr(message, dataset_keyword, part.content)
        elif is_store and message.MessageID is not None:
            raise ProtocolError("a C-STORE request has no dataset")
        if isinstance(message, C_CANCEL):
            self.cancelled_message_id = message.MessageIDBeingRespondedTo
        elif message.MessageIDBeingRespondedTo is not None or self._association.is_requestor:
            self.responses.append(message)
        else:
            self.cancelled_message_id = None  # it came too late for an earlier request
            self.requests.append(message)
        if len(self.requests) + len(self.responses) > MAX_QUEUED_MESSAGES:
            raise ProtocolError(f"over {MAX_QUEUED_MESSAGES} messages are outstanding")


def _is_within_query_limit(size_bytes: int) -> bool:
    return size_bytes <= MAX_QUERY_BYTES


def _get_message_type(message: DimseMessage) -> Any:
    is_request = message.MessageIDBeingRespondedTo is None
    return (dimse._RQ_TO_MESSAGE if is_request else dimse._RSP_TO_MESSAGE)[type(message)]


def _encode_command(message: DimseMessage, has_dataset: bool) -> bytes:
    message_type = _get_message_type(message)
    fixed = {
        "CommandField": _COMMAND_FIELDS[message_type],
        "CommandDataSetType": 1 if has_dataset else _NO_DATASET,
    }
    elements = [
        (tag, vr, value)
        for tag, vr, keyword in _COMMAND_ELEMENTS[message_type]
        if (value := fixed.get(keyword) or getattr(message, keyword, None)) is not None
    ]
    return encode_group(0, elements, implicit=True)


def _decode_command(command: BytesIO) -> tuple[DimseMessage, str | None]:
    """Return the message, and if a dataset follows, the attribute that is to hold it."""
    encoded, raw, offset = command.getvalue(), {}, 0
    while offset + _COMMAND_HEADER.size <= len(encoded):
        group, number, length = _COMMAND_HEADER.unpack_from(encoded, offset)
        offset += _COMMAND_HEADER.size + length
        raw[group << 16 | number] = encoded[offset - length : offset]
    _, message_type = dimse_messages._MESSAGE_TYPES[int.from_bytes(raw[0x0100], "little")]
    message = dimse_messages._MSG_TO_PRIMITVE[message_type.__name__.rpartition("_")[0]]()
    for tag, vr, keyword in _COMMAND_ELEMENTS[message_type]:
        if (value := raw.get(tag)) and hasattr(message, keyword):
            if vr == "US":
                setattr(message, keyword, int.from_bytes(value[:2], "little"))
            elif text := value.decode("ascii", "replace").strip("\0 "):
                setattr(message, keyword, text)
    if int.from_bytes(raw[0x0800], "little") == _NO_DATASET:
        return message, None
    return message, dimse_messages._DATASET_KEYWORDS.get(message_type.__name__, "unexpected")

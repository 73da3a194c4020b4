"""The DIMSE client (SCU) for the configured peers.

with connect_to_peer(settings, "PACS", STUDY_FIND) as pacs:
    studies = list(pacs.send_find(identifier))
"""

import socket
import ssl
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import count
from typing import Any, Protocol

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import build_role, evt
from pynetdicom.pdu_primitives import SOPClassExtendedNegotiation
from pynetdicom.presentation import build_context

from dicomnode.network import c_store
from dicomnode.network.association import BlockingAssociation
from dicomnode.network.c_store import MAX_CONTEXTS, StorageEncoding, Transcoder
from dicomnode.network.dimse import DimseStatus
from dicomnode.network.negotiation import (
    STUDY_FIND,
    STUDY_GET,
    STUDY_MOVE,
    UNCOMPRESSED_SYNTAXES,
    VERIFICATION,
)
from dicomnode.network.pdu import PduSocket
from dicomnode.network.tls import create_tls_context
from dicomnode.search.outgoing import OutgoingInstance
from dicomnode.settings import Settings
from dicomnode.util.errors import PeerError
from retrieval.errors import InputError

CONNECT_TIMEOUT_SECONDS = 10

DUPLICATE_SOP_INSTANCE = 0x0111  # PS3.7 C.5.8
SOP_CLASS_NOT_SUPPORTED = 0x0122  # PS3.7 C.5.23


class ConnectionLostError(PeerError):
    """An established association was closed or timed out. Other requests may still succeed."""


class RequestRefusedError(PeerError):
    """A peer refused one request. The association remains usable."""

    def __init__(self, error_message: str, code: int | None = None) -> None:
        super().__init__(error_message)
        self.code = code  # the peer's status; None if it accepted no presentation context


class UnsupportedSopClassError(RequestRefusedError):
    """The peer does not accept a SOP class. It is reachable, and may accept other classes."""


class RetrieveMonitor(Protocol):
    """Decides how long a C-MOVE or C-GET may go on, in place of the timeout between responses."""

    def record_response(self, status: Dataset) -> None: ...

    def get_abort_reason(self) -> str:
        """Return why the association is to be aborted, or "" to keep waiting."""


class PeerConnection:
    """An established association. Use `association` for the services that have no method here.

    Methods raise RequestRefusedError on a failure status, or ConnectionLostError.
    """

    def __init__(self, ae_title: str, association: BlockingAssociation) -> None:
        self.ae_title = ae_title
        self.association = association
        self._message_ids = count(1)

    def send_echo(self) -> None:
        self._require_context(VERIFICATION)
        self.check_response("the C-ECHO", self.association.send_c_echo())

    def send_store(self, outgoing: OutgoingInstance, transcode: Transcoder) -> DimseStatus:
        """Send `outgoing`, and return Success, a warning, or Duplicate SOP Instance.

        A duplicate counts as stored: it is the response to a retry after a lost response.
        `transcode` is called only if the peer does not accept the stored transfer syntax.
        """
        self.association.send_pdus(self.encode_store(outgoing, transcode))
        return self.receive_store_status(outgoing)

    def encode_store(
        self,
        outgoing: OutgoingInstance,
        transcode: Transcoder,
        originator: tuple[str, int] | None = None,
    ) -> Iterator[bytes]:
        """Return the PDUs that `send_store` sends. Any thread may call this."""
        self._require_context(outgoing.sop_class_uid)
        message_id = next(self._message_ids)
        return c_store.encode_request(self.association, outgoing, transcode, message_id, originator)

    def receive_store_status(self, outgoing: OutgoingInstance) -> DimseStatus:
        status = c_store.receive_status(self.association)
        if status and status.code == DUPLICATE_SOP_INSTANCE:
            return status
        return self._check_status(outgoing.sop_class_name, status)

    def send_find(self, identifier: Dataset, model: str = STUDY_FIND) -> Iterator[Dataset]:
        """Yield each match of `identifier`. To stop early, leave the connection's `with` block."""
        self._require_context(model)
        for status, match in self.association.send_c_find(identifier, model):
            self.check_response("the C-FIND", status)
            if match is not None:
                yield match

    def send_move(
        self, identifier: Dataset, destination: str, monitor: RetrieveMonitor | None = None
    ) -> Dataset:
        """Move instances to the AE title `destination`. Returns the final status, with counts."""
        self._require_context(STUDY_MOVE)
        responses = self.association.send_c_move(identifier, destination, STUDY_MOVE)
        return self._wait_for_final_status("the C-MOVE", responses, monitor)

    def send_get(
        self,
        identifier: Dataset,
        on_instance: Callable[[bytes], object],
        monitor: RetrieveMonitor | None = None,
    ) -> Dataset:
        """Pass each instance to `on_instance` as a DICOM file, and return the final status."""
        self._require_context(STUDY_GET)
        handler = partial(c_store.receive_suboperation, on_instance, self.ae_title)
        self.association.bind(evt.EVT_C_STORE, handler)
        responses = self.association.send_c_get(identifier, STUDY_GET)
        return self._wait_for_final_status("the C-GET", responses, monitor)

    def check_response(self, operation: str, status: Dataset) -> None:
        """Raise unless pynetdicom's `status` for `operation` is Success, Pending or a warning."""
        parsed = DimseStatus(status.Status, status.get("ErrorComment", "")) if status else None
        self._check_status(operation, parsed)

    def _check_status(self, operation: str, status: DimseStatus | None) -> DimseStatus:
        if status is None:
            raise self._create_lost_error()
        if status.is_failure:
            is_unsupported = status.code == SOP_CLASS_NOT_SUPPORTED
            error_type = UnsupportedSopClassError if is_unsupported else RequestRefusedError
            raise error_type(f"{self.ae_title} refused {operation}: {status}", status.code)
        return status

    def _wait_for_final_status(
        self,
        operation: str,
        responses: Iterator[tuple[Dataset, Any]],
        monitor: RetrieveMonitor | None,
    ) -> Dataset:
        self.association.watchdog = monitor.get_abort_reason if monitor else None
        try:
            for status, _ in responses:
                if monitor and status:
                    monitor.record_response(status)
                self.check_response(operation, status)
        finally:
            self.association.watchdog = None
        return status

    def _require_context(self, sop_class: str) -> None:
        if not self.association.is_established:
            raise self._create_lost_error()
        if not self.association.get_context_ids(sop_class):
            raise UnsupportedSopClassError(f"{self.ae_title} does not accept {UID(sop_class).name}")

    def _create_lost_error(self) -> ConnectionLostError:
        reason = self.association.abort_reason or "it released early"
        return ConnectionLostError(f"{self.ae_title} broke off: {reason}")


def get_probe_timeout_seconds(settings: Settings) -> float:
    """Return the short timeout for requests that only test or ask a peer, and may be skipped."""
    return min(settings.dicom.timeout_seconds, CONNECT_TIMEOUT_SECONDS)


def connect_for_probe(
    settings: Settings, ae_title: str, *services: str
) -> AbstractContextManager[PeerConnection]:
    timeout_seconds = get_probe_timeout_seconds(settings)
    return connect_to_peer(settings, ae_title, *services, timeout_seconds=timeout_seconds)


@contextmanager
def connect_to_peer(
    settings: Settings,
    ae_title: str,
    *services: str,
    outgoing_instances: Iterable[OutgoingInstance] = (),
    receive_classes: Sequence[str] = (),
    encodings: Sequence[StorageEncoding] = (),
    scp_classes: Sequence[str] = (),
    timeout_seconds: float | None = None,
    relational: bool = False,
) -> Iterator[PeerConnection]:
    """Open an association with the peer `ae_title`, or raise PeerError.

    `services` are the SOP classes to use, `outgoing_instances` those to store, and
    `receive_classes` the storage classes of a C-GET: uncompressed, or in one of `encodings`.
    For `scp_classes` the node proposes the SCP role, as for a storage commitment report.
    `timeout_seconds` applies to each PDU. `relational` proposes relational Study Root queries.
    """
    syntaxes: list[str | UID] = list(UNCOMPRESSED_SYNTAXES)
    storage_contexts = c_store.build_send_contexts(outgoing_instances)
    proposed = [build_context(sop_class, syntaxes) for sop_class in (*services, *scp_classes)]
    proposed += c_store.build_receive_contexts(receive_classes, encodings) + storage_contexts
    if not proposed:
        raise InputError("there is nothing that can be sent")
    if storage_contexts and VERIFICATION not in services and len(proposed) < MAX_CONTEXTS:
        # Some peers reject an association with no acceptable context, which looks like an outage.
        proposed.append(build_context(VERIFICATION, syntaxes))
    roles = [build_role(sop_class, scp_role=True) for sop_class in (*receive_classes, *scp_classes)]
    extensions = [*roles, _build_relational_negotiation()] if relational else roles
    max_bytes = settings.dicom.max_object_mb << 20
    with _open_socket(settings, ae_title, timeout_seconds) as pdu_socket:
        association = BlockingAssociation(pdu_socket, "requestor", lambda size: size <= max_bytes)
        association.send_request((settings.dicom.ae_title, ae_title), proposed, extensions)
        if not association.is_established:
            raise _create_negotiation_error(association, ae_title)
        try:
            yield PeerConnection(ae_title, association)
        except BaseException:
            association.abort()
            raise
        association.release_or_abort()


def _build_relational_negotiation() -> SOPClassExtendedNegotiation:
    item = SOPClassExtendedNegotiation()
    item.sop_class_uid = UID(STUDY_FIND)
    item.service_class_application_information = b"\x01"  # PS3.4 C.5.1.1
    return item


@contextmanager
def _open_socket(settings: Settings, ae_title: str, timeout: float | None) -> Iterator[PduSocket]:
    peer = settings.peers.get(ae_title)
    if peer is None:
        raise PeerError(f"{ae_title} is not among the [peers]")
    if not peer.port:
        raise PeerError(f"{ae_title} has no port in the settings")
    tls = create_tls_context(settings.dicom.tls, as_server=False) if peer.tls else None
    address, timeout = f"{peer.host}:{peer.port}", timeout or settings.dicom.timeout_seconds
    try:
        connect_timeout = min(timeout, CONNECT_TIMEOUT_SECONDS)
        connection = socket.create_connection((peer.host, peer.port), connect_timeout)
    except (socket.gaierror, UnicodeError) as error:
        raise PeerError(f"{ae_title}'s host, {peer.host}, cannot be looked up") from error
    except ConnectionRefusedError as error:
        raise PeerError(f"{ae_title} is down: nothing listens at {address}") from error
    except OSError as error:
        reason = _get_reason(error)
        raise PeerError(f"{ae_title} cannot be reached at {address}: {reason}") from error
    with closing(PduSocket(connection, timeout)) as pdu_socket:
        try:
            if tls:
                pdu_socket.start_tls(tls, peer.host)
        except OSError as error:
            raise PeerError(f"{ae_title} failed the TLS handshake: {_get_reason(error)}") from error
        yield pdu_socket


def _create_negotiation_error(association: BlockingAssociation, ae_title: str) -> PeerError:
    if association.is_rejected and (rejection := association.acceptor.primitive):
        return PeerError(f"{ae_title} rejected the association: {rejection.reason_str}")
    if association.rejected_contexts:
        proposed = association.requestor.requested_contexts
        sop_classes = dict.fromkeys(context.abstract_syntax or "" for context in proposed)
        names = [UID(uid).name for uid in sop_classes if uid != VERIFICATION or len(proposed) == 1]
        return UnsupportedSopClassError(f"{ae_title} does not accept {' or '.join(names[:3])}")
    return PeerError(f"{ae_title} gave no association: {association.abort_reason}")


def _get_reason(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message
    return error.strerror or str(error)

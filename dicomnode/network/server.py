"""The DIMSE server: accepts associations, and dispatches each request to its handler.

A new service is one handler and one row of `SERVICES`.
"""

import logging
import ssl
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from pynetdicom.dimse_primitives import C_ECHO, C_FIND, C_GET, C_MOVE, C_STORE, N_ACTION

from dicomnode.network import admission, dimse, negotiation
from dicomnode.network.admission import (
    AssociationRequest,
    ReceiveQuota,
    RejectedError,
    RejectionReason,
)
from dicomnode.network.association import BlockingAssociation
from dicomnode.network.c_store import extract_file
from dicomnode.network.commitment import handle_commitment
from dicomnode.network.dimse import DimseError, DimseRequest, DimseStatus, StatusCode
from dicomnode.network.find import handle_find
from dicomnode.network.listener import Listener
from dicomnode.network.pdu import PduSocket, ProtocolError
from dicomnode.network.retrieve import handle_get, handle_move
from dicomnode.network.tls import MISSING_TLS_MESSAGE, create_tls_context
from dicomnode.node import Node
from dicomnode.settings.sections import Peer, PeerPermission
from dicomnode.storage.expected_series import record_repeat
from dicomnode.storage.samples import divert_sample
from dicomnode.util.rate_limit import RateLimiter
from retrieval.errors import InputError

HANDSHAKE_TIMEOUT_SECONDS = 15  # for a TLS handshake, and then for the association request
SHUTDOWN_GRACE_SECONDS = 25  # for the requests in flight when the node stops

_RATE_LIMIT_MESSAGE = "over dicom.max_requests_per_minute"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DimseService:
    sop_classes: Collection[str]
    operation: type  # of pynetdicom's primitive
    required_right: PeerPermission | None  # one of the peer's `may`
    handler: Callable[[Node, DimseRequest], None]  # if it raises, the server responds


def _handle_echo(node: Node, request: DimseRequest) -> None:
    request.send_response(DimseStatus(StatusCode.SUCCESS))


def _handle_store(node: Node, request: DimseRequest) -> None:
    """Store the instance unchanged. It is on disk before Success is sent."""
    sender = request.calling_ae_title
    content = extract_file(request.message, request.context.transfer_syntax[0], sender)
    if divert_sample(node.store, request.message.AffectedSOPInstanceUID or "", content):
        request.send_response(DimseStatus(StatusCode.SUCCESS))
        return
    receipt = node.receive(content, source=sender, live=True, may_spool=True)
    if receipt.outcome != "stored":
        record_repeat(node.store, receipt.instance.series_uid)
    status = DimseStatus(StatusCode.SUCCESS)
    if receipt.outcome == "excluded":
        # A warning, since a sender would retry a failure for ever and block its queue.
        status = DimseStatus(StatusCode.ELEMENTS_DISCARDED, "not stored: on the exclusion list")
    request.send_response(status)


SERVICES = (
    DimseService([negotiation.VERIFICATION], C_ECHO, None, _handle_echo),
    DimseService(negotiation.STORAGE_CLASSES, C_STORE, "store", _handle_store),
    DimseService([negotiation.STUDY_FIND, negotiation.PATIENT_FIND], C_FIND, "query", handle_find),
    DimseService(
        [negotiation.STUDY_MOVE, negotiation.PATIENT_MOVE], C_MOVE, "retrieve", handle_move
    ),
    DimseService([negotiation.STUDY_GET, negotiation.PATIENT_GET], C_GET, "retrieve", handle_get),
    DimseService([negotiation.COMMITMENT], N_ACTION, "store", handle_commitment),
)
_SERVICES_BY_CLASS = {uid: service for service in SERVICES for uid in service.sop_classes}
_SUPPORTED_CLASSES = frozenset(_SERVICES_BY_CLASS)


class DicomServer:
    """Listens within a `with` block. `port` and `tls_port` are the numbers that were bound."""

    def __init__(self, node: Node) -> None:
        self.port = 0
        self.tls_port: int | None = None
        self._node = node
        self._settings = node.settings.dicom
        self._association_slots = threading.Semaphore(self._settings.max_associations)
        self._large_object_slots = threading.Semaphore(admission.MAX_CONCURRENT_LARGE_OBJECTS)
        self._rate_limit = RateLimiter(self._settings.max_requests_per_minute)

    def __enter__(self) -> Self:
        host, tls = self._settings.host, self._settings.tls
        if not tls and any(peer.tls for peer in self._node.settings.peers.values()):
            raise InputError(MISSING_TLS_MESSAGE)
        self._listener = Listener(min(HANDSHAKE_TIMEOUT_SECONDS, self._settings.timeout_seconds))
        try:
            handler = partial(self._serve_connection, None)
            self.port = self._listener.listen(host, self._settings.port, handler)
            if tls:
                handler = partial(self._serve_connection, create_tls_context(tls, as_server=True))
                self.tls_port = self._listener.listen(host, tls.port, handler)
        except BaseException:
            self._listener.close(0)
            raise
        self._listener.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close(SHUTDOWN_GRACE_SECONDS)

    def _serve_connection(
        self, tls: ssl.SSLContext | None, pdu_socket: PduSocket, address: str
    ) -> None:
        try:
            if tls:
                pdu_socket.start_tls(tls)
            caller = AssociationRequest.from_pdu(
                pdu_socket.receive_part(), address, tls is not None
            )
        except (ProtocolError, ssl.SSLError) as error:
            if not isinstance(error, ssl.SSLEOFError):
                logger.warning("A connection from %s failed: %s", address, error)
            return
        except OSError:  # a port scan, or a load balancer's check
            return
        try:
            if not self._rate_limit.try_acquire(address):
                raise RejectedError(f"too many calls, {_RATE_LIMIT_MESSAGE}", RejectionReason.BUSY)
            peer = admission.authenticate_peer(self._node.settings, caller, pdu_socket)
            with self._acquire_association_slot():
                self._serve_association(pdu_socket, caller, peer)
        except RejectedError as error:
            logger.warning("Refused %r at %s: %s", caller.calling_ae_title, address, error)
            if error.reason is RejectionReason.UNKNOWN_CALLER:
                self._audit_refusal(caller, str(error))
            with suppress(OSError):
                pdu_socket.send_bytes(error.reason.encode())

    @contextmanager
    def _acquire_association_slot(self) -> Iterator[None]:
        if not self._association_slots.acquire(blocking=False):
            limit = self._settings.max_associations
            message = f"{limit} associations are open (dicom.max_associations)"
            raise RejectedError(message, RejectionReason.BUSY)
        try:
            yield
        finally:
            self._association_slots.release()

    def _serve_association(
        self, pdu_socket: PduSocket, caller: AssociationRequest, peer: Peer
    ) -> None:
        try:
            negotiated = negotiation.negotiate_contexts(caller.pdu, _SUPPORTED_CLASSES)
        except Exception as error:  # pynetdicom fails in many ways on bad bytes
            message = "its association request is malformed"
            raise RejectedError(message, RejectionReason.MALFORMED) from error
        self._listener.mark_associated(pdu_socket)
        pdu_socket.timeout_seconds = timeout = self._settings.timeout_seconds
        max_bytes = self._settings.max_object_mb << 20 if "store" in peer.may else 0
        ae_title = caller.calling_ae_title
        with closing(ReceiveQuota(max_bytes, self._large_object_slots, timeout / 2)) as quota:
            association = BlockingAssociation(pdu_socket, "acceptor", quota.reserve_bytes)
            association.send_acceptance((ae_title, caller.called_ae_title), negotiated)
            stop, commit_spool = self._listener.stop_socket, self._node.store.spool.commit_own
            for context, primitive in association.iterate_requests(stop, commit_spool):
                request = DimseRequest(caller, association, context, primitive, peer)
                try:
                    self._dispatch_request(request, peer, quota)
                except Exception as error:
                    status = dimse.report_failure(error, ae_title)
                    if status.code in (StatusCode.NOT_AUTHORISED, StatusCode.UNKNOWN_DESTINATION):
                        self._audit_refusal(caller, status.error_message)
                    request.send_response(status)
                quota.close()
        if association.abort_reason:
            logger.info("The association with %s ended: %s", ae_title, association.abort_reason)

    def _dispatch_request(self, request: DimseRequest, peer: Peer, quota: ReceiveQuota) -> None:
        service = _SERVICES_BY_CLASS[request.sop_class]
        if not isinstance(request.message, service.operation):
            message = "that operation is not of that SOP class"
            raise DimseError(StatusCode.UNRECOGNISED_OPERATION, message)
        is_allowed = not service.required_right or service.required_right in peer.may
        is_counted = service.operation is not C_STORE or not is_allowed
        if is_counted and not self._rate_limit.try_acquire(request.caller.address):
            message = f"too many requests, {_RATE_LIMIT_MESSAGE}"
            raise DimseError(StatusCode.OUT_OF_RESOURCES, message)
        if not is_allowed:
            message = f"{request.calling_ae_title} may not {service.required_right}"
            raise DimseError(StatusCode.NOT_AUTHORISED, message)
        if quota.timed_out:
            message = "other large objects are arriving: try again"
            raise DimseError(StatusCode.OUT_OF_RESOURCES, message)
        if service.operation not in (C_STORE, C_ECHO):
            self._node.store.spool.try_commit()
        service.handler(self._node, request)

    def _audit_refusal(self, caller: AssociationRequest, reason: str) -> None:
        audit = self._node.store.audit
        audit.record(caller.calling_ae_title, "refuse", address=caller.address, cause=reason)

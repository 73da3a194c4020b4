"""Admission control: which callers get an association, and how much memory each may use.

A caller is authenticated before the rest of its A-ASSOCIATE-RQ is parsed.
"""

import os
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from typing import Self

from pynetdicom.pdu import A_ASSOCIATE_RJ

from dicomnode.network.pdu import ControlPdu, MessagePart, PduSocket, ProtocolError
from dicomnode.network.socket_owner import parse_address
from dicomnode.settings import Settings
from dicomnode.settings.sections import Peer

LARGE_OBJECT_BYTES = 1 << 24
MAX_CONCURRENT_LARGE_OBJECTS = 2  # further senders block

_AE_TITLE_FIELDS = slice(26, 42), slice(10, 26)  # calling and called, in an A-ASSOCIATE-RQ


class RejectionReason(Enum):
    """Result, source and reason of an A-ASSOCIATE-RJ (PS3.8 table 9-21)."""

    MALFORMED = (1, 1, 1)
    UNKNOWN_CALLER = (1, 1, 3)
    BUSY = (2, 3, 2)

    def encode(self) -> bytes:
        pdu = A_ASSOCIATE_RJ()
        pdu.result, pdu.source, pdu.reason_diagnostic = self.value
        return pdu.encode()


class RejectedError(Exception):
    """The association is to be rejected with `reason`."""

    def __init__(self, message: str, reason: RejectionReason = RejectionReason.UNKNOWN_CALLER):
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class AssociationRequest:
    """An A-ASSOCIATE-RQ and its origin."""

    calling_ae_title: str
    called_ae_title: str
    address: str
    is_secure: bool
    pdu: bytes

    @classmethod
    def from_pdu(cls, pdu: ControlPdu | MessagePart, address: str, is_secure: bool) -> Self:
        if not isinstance(pdu, ControlPdu) or pdu.content[0] != 1:
            raise ProtocolError("the first PDU is not an A-ASSOCIATE-RQ")
        calling, called = (pdu.content[f].decode("latin-1").strip("\0 ") for f in _AE_TITLE_FIELDS)
        return cls(calling, called, address, is_secure, pdu.content)


def authenticate_peer(
    settings: Settings, request: AssociationRequest, pdu_socket: PduSocket
) -> Peer:
    """Return the peer that sent `request`, or raise RejectedError.

    With no peers listed, only the node's own Unix user may query and retrieve.
    """
    if not request.calling_ae_title:
        raise RejectedError("its calling AE title is blank")
    if not settings.peers:
        is_own_user = pdu_socket.find_peer_uid() == os.geteuid()
        return Peer(may=("store", "query", "retrieve", "reports") if is_own_user else ("store",))
    peer = settings.peers.get(request.calling_ae_title)
    if peer is None:
        raise RejectedError("its AE title is not among the [peers]")
    if parse_address(request.address) not in _resolve_host(peer.host):
        raise RejectedError(f"that peer's host is {peer.host}")
    if peer.tls and not request.is_secure:
        raise RejectedError("that peer must use the TLS port")
    return peer


def list_peers_at(settings: Settings, address: str) -> dict[str, Peer]:
    """Return the peers whose host has `address`, by name."""
    hosts = set()
    for host in {peer.host for peer in settings.peers.values()}:
        with suppress(RejectedError):  # another peer's name may not resolve
            hosts.update([host] if parse_address(address) in _resolve_host(host) else [])
    return {name: peer for name, peer in settings.peers.items() if peer.host in hosts}


def _resolve_host(host: str) -> set[IPv4Address | IPv6Address]:
    """Resolve `host` on every call, so that a peer's address may change."""
    try:
        return {parse_address(str(entry[4][0])) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError) as error:
        message = f"that peer's host, {host}, cannot be looked up"
        raise RejectedError(message, RejectionReason.BUSY) from error


@dataclass
class ReceiveQuota:
    """Bounds one association's memory, since each object is buffered whole.

    All associations share `large_object_slots`.
    """

    max_bytes: int
    large_object_slots: threading.Semaphore
    timeout_seconds: float
    has_slot: bool = False
    timed_out: bool = False

    def reserve_bytes(self, size_bytes: int) -> bool:
        """Return whether an object may grow to `size_bytes`. A large one waits for a slot."""
        if size_bytes > self.max_bytes:
            return False
        if size_bytes > LARGE_OBJECT_BYTES and not self.has_slot:
            self.has_slot = self.large_object_slots.acquire(timeout=self.timeout_seconds)
            self.timed_out = not self.has_slot
        return not self.timed_out

    def close(self) -> None:
        """Release the slot, once the object has been freed."""
        if self.has_slot:
            self.large_object_slots.release()
        self.has_slot = self.timed_out = False

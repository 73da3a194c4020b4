"""Finds the Unix user at the other end of a loopback TCP connection, from Linux's /proc/net."""

import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_TCP_ESTABLISHED = 1
_MAX_READS = 5  # a table is no snapshot, and can skip a row while other sockets come and go


def parse_address(text: str) -> IPv4Address | IPv6Address:
    """Return an IP address without its zone, and as IPv4 if it is IPv4-mapped."""
    address = ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def find_peer_uid(connection: socket.socket) -> int | None:
    """Return the UID that owns the other end of `connection`, or None if that cannot be proven."""
    with suppress(OSError):
        local_endpoints = _encode_endpoint(*connection.getpeername()[:2])
        remote_endpoints = _encode_endpoint(*connection.getsockname()[:2])
        for _ in range(_MAX_READS):
            uid = _look_up_uid(local_endpoints, remote_endpoints)
            # Checked after the lookup: once this end is closed, another user may reuse the ports.
            if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_ESTABLISHED:
                break
            if uid is not None:
                return uid
    return None


def _encode_endpoint(host: str, port: int) -> set[str]:
    """Return an endpoint as the tables print it. An IPv6 socket can have an IPv4 address too."""
    address = parse_address(host)
    forms = [address, IPv6Address(f"::ffff:{address}")] if address.version == 4 else [address]
    return {
        "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", form.packed)) + f":{port:04X}"
        for form in forms
    }


def _look_up_uid(local_endpoints: set[str], remote_endpoints: set[str]) -> int | None:
    for path in _SOCKET_TABLES:
        with suppress(FileNotFoundError), path.open() as table:  # tcp6 is absent without IPv6
            for row in table:
                _, local, remote, state, _, _, _, uid, _, inode, *_ = row.split()
                is_match = local in local_endpoints and remote in remote_endpoints
                # A socket that its process has closed has inode 0, and is listed as root's.
                if is_match and int(state, 16) == _TCP_ESTABLISHED and inode != "0":
                    return int(uid)
    return None

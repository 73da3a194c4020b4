"""The owner of a loopback connection is found while it is open, and never after."""

import os
import select
import socket
import struct
from contextlib import contextmanager

import pytest

from dicomnode.network import socket_owner
from dicomnode.network.socket_owner import find_peer_uid


@contextmanager
def open_connection(server_host="127.0.0.1", client_host="127.0.0.1"):
    """Yield the listening socket, the client's end and the server's end."""
    family = socket.AF_INET6 if ":" in server_host else socket.AF_INET
    is_dual_stack = server_host.startswith("::ffff:")
    with socket.create_server(
        (server_host, 0), family=family, dualstack_ipv6=is_dual_stack
    ) as listener:
        client = socket.create_connection((client_host, listener.getsockname()[1]))
        with client, listener.accept()[0] as accepted:
            yield listener, client, accepted


def reset_connection(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


@pytest.mark.parametrize(
    ("server_host", "client_host"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
        ("::1", "::1"),
    ],
)
def test_owner_of_the_other_end_is_found(server_host, client_host):
    with open_connection(server_host, client_host) as (_, client, accepted):
        expected_uid = os.geteuid() or 4242  # root can give the client's socket to another user
        os.fchown(client.fileno(), expected_uid, -1)
        assert find_peer_uid(accepted) == expected_uid
        assert find_peer_uid(client) == os.geteuid()


@pytest.mark.parametrize("close_client", [socket.socket.close, reset_connection])
def test_closed_connection_has_no_owner(close_client):
    with open_connection() as (_, client, accepted):
        close_client(client)
        select.select([accepted], [], [], 30)
        assert find_peer_uid(accepted) is None


def test_new_connection_on_the_same_ports_does_not_own_the_old_one(monkeypatch):
    look_up_uid = socket_owner._look_up_uid
    with open_connection() as (listener, client, accepted), socket.socket() as successor:

        def reuse_ports_then_look_up(*endpoints):
            client_address = client.getsockname()
            reset_connection(client)
            successor.bind(client_address)
            successor.connect(listener.getsockname())
            with listener.accept()[0]:
                uid = look_up_uid(*endpoints)
                assert uid == os.geteuid()
                return uid

        monkeypatch.setattr(socket_owner, "_look_up_uid", reuse_ports_then_look_up)
        assert find_peer_uid(accepted) is None


def test_owner_is_unknown_without_the_socket_tables(monkeypatch, tmp_path):
    for unreadable_path in (tmp_path / "absent", tmp_path):
        monkeypatch.setattr(socket_owner, "_SOCKET_TABLES", (unreadable_path,))
        with open_connection() as (_, _, accepted):
            assert find_peer_uid(accepted) is None

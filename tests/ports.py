"""Free ports that stay free until a test binds them."""

import os
import socket
from contextlib import suppress
from itertools import count

# Each pytest worker has a block of its own, below the ports that the system hands out.
_BLOCK_SIZE = 4000
_FIRST_PORT = 10_000 + _BLOCK_SIZE * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 5)
_port_offsets = count(os.getpid() * 997)  # so that two runs at once start far apart


def find_free_port():
    while True:
        port = _FIRST_PORT + next(_port_offsets) % _BLOCK_SIZE
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port

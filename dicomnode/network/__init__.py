"""DIMSE over TCP and TLS: the server (SCP) starts at `server`, and the client (SCU) at `client`."""

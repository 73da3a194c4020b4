"""Authentication by bearer token or sign-in link. `sessions` and `oidc` handle browsers."""

import hashlib
import secrets
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from hmac import compare_digest

from dicomnode.node import Node
from dicomnode.settings.sections import OidcSettings, Role, WebSettings, is_loopback
from dicomnode.storage.files import write_durably
from dicomnode.storage.store import Store
from retrieval.errors import InputError
from retrieval.paths import exists

TOKEN_FILE = "web-token"  # in the data directory

type TimeSource = Callable[[], float]


@dataclass(frozen=True)
class Caller:
    name: str  # a token's name, or "oidc:USERNAME#ID" for a directory user
    role: Role


OWNER_CALLER = Caller("administrator", "administrator")  # holds `[web] token`


class TokenAuthenticator:
    """Verifies the tokens in the settings, which change only at a restart."""

    def __init__(self, web: WebSettings, store: Store, clock: TimeSource = time.time) -> None:
        self.session_seconds = round(web.session_hours * 3600)
        # Cookies are shared by all the ports of a host, where another node may run.
        self.cookie_name = f"dicomnode-{store.sign(b'cookie').hex()[:8]}"
        self._store, self._clock = store, clock
        self._owner_digest = _hash_secret(_load_owner_token(web, store))
        self.token_digests = [(self._owner_digest, OWNER_CALLER)] + [
            (_hash_secret(named.token.get_secret_value()), Caller(name, named.role))
            for name, named in web.tokens.items()
        ]
        self.provider_tls_context = _load_provider_trust(web.oidc) if web.oidc else None

    def verify_token(self, token: str) -> Caller | None:
        """Return the holder of `token`, or None. The time taken does not depend on `token`."""
        digest = _hash_secret(token)
        matches = [caller for known, caller in self.token_digests if compare_digest(known, digest)]
        return matches[0] if matches else None

    def create_ticket(self) -> str:
        """Return a substitute for the owner's token that expires, and is valid only to sign in."""
        return self._sign_ticket(str(int(self._clock()) + self.session_seconds))

    def verify_ticket(self, ticket: str) -> Caller | None:
        """Return the owner, or None if `ticket` is forged or has expired."""
        expiry = ticket.partition(".")[0]
        is_authentic = compare_digest(_hash_secret(ticket), _hash_secret(self._sign_ticket(expiry)))
        return OWNER_CALLER if is_authentic and self._clock() < int(expiry) else None

    def _sign_ticket(self, expiry: str) -> str:
        signature = self._store.sign(b"sign in" + _hash_secret(expiry) + self._owner_digest)
        return f"{expiry}.{signature.hex()[:32]}"


def _load_owner_token(web: WebSettings, store: Store) -> str:
    """Return `[web] token`, or else the one in the data directory, which is created if missing."""
    if web.token:
        return web.token.get_secret_value()
    path = store.directory / TOKEN_FILE
    if not (exists(path) and path.read_text().strip()):
        with store.write(notify=False):  # as a lock: a command may start beside `serve`
            if not (exists(path) and path.read_text().strip()):
                token = f"{secrets.token_urlsafe(32)}\n"
                write_durably(path, token.encode(), store.files.incoming_directory)
    return path.read_text().strip()


def build_base_url(web: WebSettings, port: int) -> str:
    """Return the node's URL for a browser. On loopback, `web.names` belong to a proxy."""
    host = socket.gethostname() if web.host in ("", "0.0.0.0", "::") else web.host
    if web.names and not is_loopback(web.host):
        host = web.names[0]
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if web.tls else 'http'}://{host}:{port}/"


def create_sign_in_link(node: Node, port: int | None = None, route: str = "") -> str:
    """Return a link that signs in, and opens the console at `route`, such as "/study/UID".

    Its secret is in the fragment, which no server or log sees.
    """
    web = node.settings.web
    ticket = TokenAuthenticator(web, node.store).create_ticket()
    return f"{build_base_url(web, port or web.port)}#token={ticket}{route and f'&route={route}'}"


def _load_provider_trust(oidc: OidcSettings) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=oidc.trusted)
    except OSError as error:
        raise InputError(f"web.oidc.trusted: {oidc.trusted} is not a readable PEM file") from error


def _hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()

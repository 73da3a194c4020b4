"""Opens, verifies and ends the sessions of browsers, and keeps them across a restart."""

import asyncio
import hmac
import logging
import secrets
import threading
from base64 import urlsafe_b64encode
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
from anyio import to_thread
from cryptography.fernet import Fernet
from msgspec.structs import replace

from dicomnode.storage.files import write_durably
from dicomnode.storage.store import Store
from dicomnode.storage.web_sessions import WEB_SESSIONS, WebSession, update_web_sessions
from dicomnode.util.errors import describe_disk_error
from dicomnode.web.authentication import Caller, TimeSource, TokenAuthenticator
from dicomnode.web.oidc import (
    IdentityProvider,
    LoginRefusedError,
    OidcGrant,
    ProviderUnavailableError,
)
from retrieval.paths import exists

# `backup` copies nothing else of this directory than data.mdb. So a restored backup resumes no
# session, which might have been signed out since.
KEY_FILE = Path("catalogue", "session-key")
MAX_SESSIONS_PER_CALLER = 1000  # the oldest is ended first

logger = logging.getLogger(__name__)


class SessionManager:
    """Requests read an in-memory copy, so a full disk blocks no sign-in. Only `serve` has one."""

    def __init__(
        self,
        store: Store,
        tokens: TokenAuthenticator,
        provider: IdentityProvider | None,
        clock: TimeSource,
    ) -> None:
        self.provider = provider
        self._store, self._clock = store, clock
        self._session_seconds = tokens.session_seconds
        self._key = _load_key(store)
        self._token_hashes = {
            caller: self._compute_hash("token", f"{caller!r} {digest.hex()}")
            for digest, caller in tokens.token_digests
        }
        self._oidc_hash = self._compute_hash("oidc", _format_admission_settings(provider))
        self._write_lock = threading.Lock()
        self._recheck_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._outage_times: dict[str, float] = {}  # by session: its last unanswered recheck
        with store.read() as txn:
            self._saved = {session.id: session for session in WEB_SESSIONS.values(txn)}
        valid_hashes = {self._oidc_hash, *self._token_hashes.values()}
        self._live = {s.id: s for s in self._saved.values() if s.credential_hash in valid_hashes}
        self._save_changes()

    def create_cipher(self, purpose: str) -> Fernet:
        return Fernet(urlsafe_b64encode(bytes.fromhex(self._compute_hash("cipher", purpose))))

    def open_session(self, caller: Caller, grant: OidcGrant | None = None) -> str:
        """Return the secret for the cookie. `grant` is None for the holder of a token."""
        secret, now = secrets.token_urlsafe(32), self._clock()
        session = WebSession(
            id=self.get_session_id(secret),
            name=caller.name,
            role=caller.role,
            credential_hash=self._oidc_hash if grant else self._token_hashes[caller],
            expiry_time=now + self._session_seconds,
            verified_time=now,
            encrypted_grant=self._encrypt_grant(secret, grant) if grant else b"",
        )
        with self._write_lock:
            own_sessions = [s for s in self._live.values() if s.name == caller.name]
            if len(own_sessions) >= MAX_SESSIONS_PER_CALLER:
                del self._live[min(own_sessions, key=attrgetter("expiry_time")).id]
            self._live[session.id] = session
            self._save_changes()
        return secret

    def close_session(self, session_id: str) -> None:
        with self._write_lock:
            self._live.pop(session_id, None)
            self._save_changes()

    def get_session_id(self, secret: str) -> str:
        return self._compute_hash("id", secret)

    def get_remaining_seconds(self, session: WebSession) -> float:
        return session.expiry_time - self._clock()

    async def verify_session(self, secret: str) -> WebSession | None:
        """Return the cookie's live session, once the provider has confirmed its user if due."""
        session_id = self.get_session_id(secret)
        if self._is_recheck_due(session_id):
            # One request at a time, since a refresh token may be valid for a single use.
            async with self._recheck_locks.setdefault(session_id, asyncio.Lock()):
                if self._is_recheck_due(session_id):
                    await self._recheck_user(session_id, secret)
        return self._get_live_session(session_id)

    def _get_live_session(self, session_id: str) -> WebSession | None:
        session = self._live.get(session_id)
        return session if session and self.get_remaining_seconds(session) > 0 else None

    def _is_recheck_due(self, session_id: str) -> bool:
        session = self._get_live_session(session_id)
        if not (session and session.encrypted_grant and self.provider):
            return False
        attempt_time = self._outage_times.get(session_id, session.verified_time)
        return not 0 <= self._clock() - attempt_time < self.provider.settings.recheck_seconds

    async def _recheck_user(self, session_id: str, secret: str) -> None:
        session, provider, start_time = self._live.get(session_id), self.provider, self._clock()
        if not (session and provider):
            return
        encoded_grant = self.create_cipher(f"grant {secret}").decrypt(session.encrypted_grant)
        grant = msgspec.json.decode(encoded_grant, type=OidcGrant)
        try:
            role = await provider.fetch_role(grant)
        except LoginRefusedError as error:
            hint = "" if grant.refresh_token else "; the provider issued no refresh token"
            await to_thread.run_sync(self._revoke_session, session, f"{error}{hint}")
            return
        except ProviderUnavailableError as error:
            logger.warning("A session cannot be rechecked: %s", error)
            if start_time - session.verified_time >= provider.settings.outage_minutes * 60:
                await to_thread.run_sync(self._revoke_session, session, str(error))
                return
            self._outage_times[session_id] = self._clock()
        else:
            session = replace(session, role=role, verified_time=start_time)
            self._outage_times.pop(session_id, None)
        session = replace(session, encrypted_grant=self._encrypt_grant(secret, grant))
        await to_thread.run_sync(self._update_session, session)

    def _update_session(self, session: WebSession) -> None:
        with self._write_lock:
            if session.id in self._live:  # else it was signed out during the recheck
                self._live[session.id] = session
                self._save_changes()

    def _revoke_session(self, session: WebSession, cause: str) -> None:
        self.close_session(session.id)
        self._store.audit.record(f"web:{session.name}@", "session revoked", cause=cause)

    def _save_changes(self) -> None:
        """The caller must hold `_write_lock`. After a failure, the next call writes the rest."""
        self._live = {s.id: s for s in self._live.values() if self.get_remaining_seconds(s) > 0}
        for session_id in self._saved.keys() - self._live.keys():
            self._outage_times.pop(session_id, None)
        if self._live == self._saved:
            return
        try:
            with self._store.write(notify=False) as txn:
                update_web_sessions(txn, self._saved, self._live)
        except OSError as error:
            logger.error("The web sessions cannot be saved: %s", describe_disk_error(error))
            with suppress(OSError):  # or a restart would resume those that have just ended
                (self._store.directory / KEY_FILE).unlink()
        else:
            self._saved = dict(self._live)

    def _encrypt_grant(self, secret: str, grant: OidcGrant) -> bytes:
        return self.create_cipher(f"grant {secret}").encrypt(msgspec.json.encode(grant))

    def _compute_hash(self, purpose: str, text: str) -> str:
        message = f"{purpose} {text}".encode(errors="backslashreplace")
        return hmac.digest(self._key, message, "sha256").hex()


def _format_admission_settings(provider: IdentityProvider | None) -> str:
    """Return the settings whose change ends every directory user's session."""
    fields = {"issuer", "client_id", "roles", "groups_claim"}
    return provider.settings.model_dump_json(include=fields) if provider else ""


def _load_key(store: Store) -> bytes:
    path = store.directory / KEY_FILE
    if exists(path) and (key := path.read_bytes()):
        return key
    key = secrets.token_bytes(32)
    with suppress(OSError):  # a full disk must not keep the node from starting
        write_durably(path, key, store.files.incoming_directory)
    return key

"""The sessions of signed-in browsers. No row holds a cookie or a token in usable form."""

from typing import Literal

from msgspec import Struct

from dicomnode.storage.tables import Table, Txn


class WebSession(Struct, frozen=True, array_like=True):
    id: str  # a keyed hash of the cookie
    name: str
    role: Literal["reader", "administrator"]
    credential_hash: str  # of the token, or of the OpenID Connect settings, that it was opened by
    expiry_time: float
    verified_time: float  # when the OpenID provider last confirmed the user
    encrypted_grant: bytes  # the provider's tokens, under a key that needs the cookie; else empty


WEB_SESSIONS = Table("web-sessions", WebSession, rebuild="keep", erase="keep")  # by id


def update_web_sessions(txn: Txn, old: dict[str, WebSession], new: dict[str, WebSession]) -> None:
    """Change the table from `old` to `new`, both by ID, writing only the rows that differ."""
    for session_id in old.keys() - new.keys():
        WEB_SESSIONS.delete(txn, session_id)
    for session_id, session in new.items():
        if session != old.get(session_id):
            WEB_SESSIONS.put(txn, session_id, session)

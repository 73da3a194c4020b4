"""The STOW-RS client (PS3.18 10.5). It sends one instance per request."""

import json
import secrets
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from dicomnode.network.client import (
    DUPLICATE_SOP_INSTANCE,
    SOP_CLASS_NOT_SUPPORTED,
    ConnectionLostError,
    RequestRefusedError,
    UnsupportedSopClassError,
    get_probe_timeout_seconds,
)
from dicomnode.search.outgoing import OutgoingInstance
from dicomnode.settings import Settings
from dicomnode.util.errors import PeerError

if TYPE_CHECKING:
    import httpx


_MAX_REPLY_BYTES = 1 << 20
_FAILURE_REASON = "00081197"  # spelled alike in a JSON and an XML reply
_DUPLICATE_REASONS = {DUPLICATE_SOP_INSTANCE, 45070}  # 45070 is Azure's "already stored"
_INSTANCE_FAILURE_STATUSES = (400, 409, 413, 415, 422, 500)
_HINTS = {
    401: "check its user and password, or its token",
    403: "that user may not store",
    404: "check its url",
    405: "check its url",
}


@dataclass(frozen=True)
class StowClient:
    ae_title: str
    client: httpx.Client

    def store(self, outgoing: OutgoingInstance) -> None:
        """Return once the peer holds the object, also from an earlier try, or raise PeerError."""
        status, reply = self._post(outgoing.read_file())
        if status in _INSTANCE_FAILURE_STATUSES or _FAILURE_REASON.encode() in reply:
            reasons = _parse_failure_reasons(reply)
            if reasons and reasons <= _DUPLICATE_REASONS:
                return
            is_unsupported = SOP_CLASS_NOT_SUPPORTED in reasons
            error_type = UnsupportedSopClassError if is_unsupported else RequestRefusedError
            details = "".join(f", Failure Reason {reason:04X}" for reason in sorted(reasons))
            message = f"{self.ae_title} refused {outgoing.sop_class_name}: HTTP {status}{details}"
            raise error_type(message, status)
        # A sign-in page comes with a 200 too.
        if outgoing.uid.encode() not in reply and (status != 200 or reply.strip()):
            raise PeerError(f"{self.ae_title} did not acknowledge the object: check its url")

    def check(self) -> None:
        """Post an empty request, which tests the URL and the credentials. Raises PeerError."""
        if self._post()[0] == 500:
            raise RequestRefusedError(f"{self.ae_title} answered HTTP 500")

    def _post(self, *files: bytes) -> tuple[int, bytes]:
        import httpx

        boundary = secrets.token_hex(16)
        part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        parts = (part_header + file + b"\r\n" for file in files)
        body = b"".join([*parts, f"--{boundary}--\r\n".encode()])
        content_type = f'multipart/related; type="application/dicom"; boundary={boundary}'
        headers, reply, peer = {"Content-Type": content_type}, b"", self.ae_title
        try:
            with self.client.stream("POST", "studies", content=body, headers=headers) as response:
                for chunk in response.iter_raw():
                    if len(reply := reply + chunk) > _MAX_REPLY_BYTES:
                        break
        except httpx.HTTPError as error:
            reason = str(error) or type(error).__name__
            if isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout)):
                raise PeerError(f"{peer} cannot be reached by STOW-RS: {reason}") from error
            raise ConnectionLostError(f"{self.ae_title} broke off: {reason}") from error
        status = response.status_code
        if status in (502, 504):  # a proxy says that the server failed on this request
            raise ConnectionLostError(f"{self.ae_title} answered HTTP {status}")
        if not response.is_success and status not in _INSTANCE_FAILURE_STATUSES:
            hint = "redirects are not followed" if status // 100 == 3 else _HINTS.get(status)
            raise PeerError(f"{peer} answered HTTP {status}" + (f": {hint}" if hint else ""))
        return status, reply


def _parse_failure_reasons(reply: bytes) -> set[int]:
    """Return every Failure Reason in a JSON or XML reply, or none if the reply is malformed."""
    values = []

    def collect_values(attributes: dict[str, Any]) -> dict[str, Any]:
        values.extend(attributes.get(_FAILURE_REASON, {}).get("Value", ()))
        return attributes

    try:
        if reply.lstrip().startswith(b"<"):
            elements = ElementTree.fromstring(reply).iterfind(f".//*[@tag='{_FAILURE_REASON}']/*")
            values.extend(element.text for element in elements)
        else:
            json.loads(reply, object_hook=collect_values)
        return {int(value) for value in values}
    except Exception:  # a reply can be malformed in syntax, encoding, nesting or value type
        return set()


@contextmanager
def connect_stow(settings: Settings, ae_title: str) -> Iterator[StowClient]:
    """Yield a client for the `url` of `ae_title`. It uses no proxy and follows no redirect."""
    import httpx

    peer = settings.peers[ae_title]
    try:
        tls = ssl.create_default_context(cafile=peer.trusted)
    except OSError as error:
        raise PeerError(f"{ae_title}: {peer.trusted} holds no readable PEM certificate") from error
    if peer.trusted:  # a site's own authority, made by `openssl req -x509`, names no key usage
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    headers = {"Accept": "application/dicom+json", "Accept-Encoding": "identity"}
    if peer.token:
        headers["Authorization"] = f"Bearer {peer.token.get_secret_value()}"
    password = peer.password.get_secret_value() if peer.password else ""
    connect_seconds = get_probe_timeout_seconds(settings)
    with httpx.Client(
        base_url=peer.url or "",
        auth=(peer.user, password) if peer.user else None,
        headers=headers,
        verify=tls,
        timeout=httpx.Timeout(settings.dicom.timeout_seconds, connect=connect_seconds),
        follow_redirects=False,
        trust_env=False,
    ) as client:
        yield StowClient(ae_title, client)

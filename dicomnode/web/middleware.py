"""Middleware for every request: authentication, limits, security headers and error responses."""

import asyncio
import logging
import re
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import NamedTuple

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dicomnode.util import errors
from dicomnode.util.errors import NotFoundError, NotReadyError, WorkerLostError
from dicomnode.util.logs import format_error_location
from dicomnode.util.rate_limit import RateLimiter
from dicomnode.web.authentication import Caller
from dicomnode.web.context import AppState, RequestContext
from retrieval import spreadsheets
from retrieval.errors import ReportableError

MAX_JSON_BYTES = 64 << 10
BODY_TIMEOUT_SECONDS = 60  # for the next chunk of a request's body
MAX_WRITE_BYTES = 256 << 10  # per write to the transport, which copies what it cannot send

_PROTECTED_PREFIXES = ("/api", "/dicom-web")
_SIGN_IN_ROUTE = ("POST", "/api/session")
_SECURITY_HEADERS = {  # a route may set its own instead
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATUS_BY_ERROR_TYPE = {NotFoundError: 404, NotReadyError: 503, WorkerLostError: 500}  # else 400
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "5"},
    503: {"Retry-After": "5"},
}

logger = logging.getLogger(__name__)


class RequestClass(NamedTuple):
    name: str
    pattern: str  # matched against the start of "METHOD /path"
    limit: int


REQUEST_CLASSES = (  # the first that matches applies
    RequestClass("monitoring", r"\w+ /(health|metrics)$", 64),
    RequestClass("sign-in", r"POST /api/session$", 64),
    RequestClass("peer check", r"POST /api/admin/peers/check$", 16),
    RequestClass("similarity", r"\w+ /api/(similar|grow)$", 128),
    RequestClass("image", r"\w+ /api/(series/|.*/(picture|cards\.png|why)$)", 128),
    RequestClass("STOW-RS", r"POST /dicom-web/", 64),
    RequestClass("QIDO-RS", r"\w+ /dicom-web/(.*/)?(studies|series|instances)$", 128),
    RequestClass("WADO-RS", r"\w+ /dicom-web/", 128),
    RequestClass("API", r"\w+ /api/", 128),
    RequestClass("static file", r"", 128),
)
THREAD_COUNT = sum(request_class.limit for request_class in REQUEST_CLASSES)
"""Enough that an admitted request never waits for a thread. Threads start on demand."""


class ConcurrencyLimiter:
    """Limits the requests in progress per class, so that a slow class cannot starve the others.

    Not thread-safe: use it on the event loop.
    """

    def __init__(self) -> None:
        self._in_progress: Counter[str] = Counter()

    @contextmanager
    def admit_request(self, method: str, path: str) -> Iterator[None]:
        """Count a request until its response is sent, or refuse it with 503."""
        line = f"{method} {path}"
        name, _, limit = next(c for c in REQUEST_CLASSES if re.match(c.pattern, line))
        if self._in_progress[name] >= limit:
            raise HTTPException(503, f"{limit} {name} requests are in progress; retry shortly")
        self._in_progress[name] += 1
        try:
            yield
        finally:
            self._in_progress[name] -= 1


class ErrorResponse(BaseModel):
    detail: str


def _classify_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and message for `error`. An internal error is also logged."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(
            f"{'.'.join(map(str, item['loc'][1:] or item['loc']))}: {item['msg']}"
            for item in error.errors()[:5]
        )
    if isinstance(error, ClientDisconnect):
        return 400, "the client disconnected before the request body was complete"
    if isinstance(error, ReportableError):
        statuses = (s for kind, s in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, kind))
        return next(statuses, 400), str(error)
    if isinstance(error, OSError):
        logger.error("A web request failed: %s", message := errors.describe_disk_error(error))
        return 507 if errors.is_disk_full(error) else 500, message
    logger.error("A web request raised %s", format_error_location(error))
    return 500, "internal error: see the node's log"


def build_error_response(error: Exception) -> JSONResponse:
    status, message = _classify_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse({"detail": message}, status, headers or _HEADERS_BY_STATUS.get(status))


def requires_authentication(method: str, path: str) -> bool:
    """Decide by `path` alone, so that a new route is protected by default."""
    return path.startswith(_PROTECTED_PREFIXES) and (method, path) != _SIGN_IN_ROUTE


class SecurityMiddleware:
    """ASGI middleware. It sets `request.state.caller`, and `.session` (None for a token)."""

    def __init__(self, app: ASGIApp, app_state: AppState) -> None:
        self._app = app
        self._web = web = app_state.node.settings.web
        self._state = app_state
        self._rate_limit = RateLimiter(web.max_requests_per_minute)
        self._concurrency = ConcurrencyLimiter()
        self._host_names = {"localhost", web.host.lower(), socket.gethostname().lower(), *web.names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                self._state.status_counts[message["status"]] += 1
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            body = message.get("body", b"")
            while len(body) > MAX_WRITE_BYTES:
                body = memoryview(body)
                await send({**message, "body": bytes(body[:MAX_WRITE_BYTES]), "more_body": True})
                body = body[MAX_WRITE_BYTES:]
            await send({**message, "body": bytes(body)} if body else message)

        try:
            request = Request(scope)
            await self._check_request(request)
            with self._concurrency.admit_request(request.method, scope["path"]):
                await self._commit_spool(request)
                await self._app(scope, self._limit_body(request, receive), send_with_headers)
        except Exception as error:
            response = build_error_response(error)
            if not has_started:  # else the connection closes, so truncation is detectable
                await response(scope, receive, send_with_headers)

    async def _commit_spool(self, request: Request) -> None:
        """Let `request` see every acknowledged instance. A public route reads none."""
        spool = self._state.node.store.spool
        if hasattr(request.state, "caller") and spool.list_file_names():
            await run_in_threadpool(spool.try_commit)

    async def _check_request(self, request: Request) -> None:
        is_protected = requires_authentication(request.method, request.scope["path"])
        if not self._rate_limit.try_acquire(request.client.host if request.client else ""):
            raise HTTPException(429, "too many requests, over web.max_requests_per_minute")
        if not self._is_allowed_host(request.headers.get("host", "")):
            raise HTTPException(400, "the node has no such Host name: add it to [web] names")
        if _is_cross_origin(request) and (is_protected or request.method not in ("GET", "HEAD")):
            raise HTTPException(403, "requests from other sites are refused")
        if is_protected:
            request.state.caller = await self._authenticate(request)

    def _is_allowed_host(self, host: str) -> bool:
        """Prevent DNS rebinding, which needs a host name: an IP address is always allowed."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            ip_address(name)
        except ValueError:
            return name.lower().removesuffix(".") in self._host_names
        return True

    async def _authenticate(self, request: Request) -> Caller:
        request.state.session = None
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            # Starlette reads a header as Latin-1, and a token in the settings is UTF-8.
            token = token.encode("latin-1").decode(errors="replace").strip()
            if (caller := self._state.authenticator.verify_token(token)) is None:
                RequestContext(request).audit_refusal("a wrong token")
        else:
            secret = request.cookies.get(self._state.authenticator.cookie_name, "")
            request.state.session = session = await self._state.sessions.verify_session(secret)
            caller = Caller(session.name, session.role) if session else None
        if caller is None:
            raise HTTPException(401, "sign in, or send a valid token as Authorization: Bearer")
        return caller

    def _limit_body(self, request: Request, receive: Receive) -> Receive:
        """Wrap `receive` so that it enforces the body's size limit and timeout."""
        if request.scope["path"].startswith("/dicom-web"):
            remaining_bytes = self._web.max_upload_mb << 20
            error_message = f"the upload is over {self._web.max_upload_mb} MB (web.max_upload_mb)"
        elif request.scope["path"] == "/api/admin/exclusions/sync":
            remaining_bytes = spreadsheets.MAX_BYTES
            error_message = f"the file is over {remaining_bytes >> 20} MB"
        else:
            remaining_bytes = MAX_JSON_BYTES
            error_message = f"the request is over {remaining_bytes >> 10} kB"
        if int(request.headers.get("content-length", 0)) > remaining_bytes:
            raise HTTPException(413, error_message)
        has_more_body = True

        async def receive_within_limits() -> Message:
            nonlocal remaining_bytes, has_more_body
            try:  # after the body, a streamed response listens here for as long as it lasts
                async with asyncio.timeout(BODY_TIMEOUT_SECONDS if has_more_body else None):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"no data arrived for {BODY_TIMEOUT_SECONDS} s") from None
            remaining_bytes -= len(message.get("body", b""))
            has_more_body = message.get("more_body", False)
            if remaining_bytes < 0:
                raise HTTPException(413, error_message)
            return message

        return receive_within_limits


def _is_cross_origin(request: Request) -> bool:
    """Browsers send Sec-Fetch-Site only over HTTPS and to loopback. Elsewhere, use Origin."""
    headers = request.headers
    if fetch_site := headers.get("sec-fetch-site"):
        return fetch_site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers["host"].lower()

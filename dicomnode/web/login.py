"""Signs a browser in and out: by token under `/api/session`, or by directory under `/login`."""

import hashlib
import logging
import math
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from html import escape
from typing import Annotated
from urllib.parse import urlencode

import msgspec
from anyio import to_thread
from cryptography.fernet import InvalidToken
from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field
from starlette.responses import HTMLResponse, RedirectResponse

from dicomnode.indexing.worker_tasks import warm_up_worker
from dicomnode.models import DISCLAIMER
from dicomnode.node import FOREGROUND_WORKERS, Node
from dicomnode.rendering.wording import capitalize_first
from dicomnode.util.errors import NotFoundError
from dicomnode.web import oidc
from dicomnode.web.api.schemas import RequestModel
from dicomnode.web.authentication import Caller
from dicomnode.web.context import PublicContext, ReaderContext, RequestContext
from retrieval.errors import ReportableError

CALLBACK_PATH = "/login/callback"
LOGIN_TIMEOUT_SECONDS = 900  # for the user to get through the provider's pages
MAX_PENDING_LOGINS = 5  # in one browser, so that their cookies fit a proxy's header limit

_DONE_PATH = "/login/done"
_SIGN_OUT_COOKIE = "signed-out"  # makes the next directory login ask for credentials
_SIGN_OUT_COOKIE_SECONDS = 30 * 86400  # the longest `session_hours`
# Printable ASCII without the backslash, which a browser reads as a slash. It fits a cookie.
_LOCAL_PATH = re.compile(r"/(?!/)[!-\[\]-~]{0,2000}")
_PAGE = """<!doctype html>
<html lang="en">
  <head>
    <meta charset="utf-8" />
    <meta name="viewport" content="width=device-width, initial-scale=1" />
    <title>dicomnode</title>
    <link rel="icon" href="/icon.svg" />
    <link rel="stylesheet" href="/styles/base.css" />
    <link rel="stylesheet" href="/styles/login.css" />
  </head>
  <body>
    <header><a class="brand" href="/"><img src="/icon.svg" alt="" />dicomnode</a></header>
    <main><section class="message-page">{content}</section></main>
    <footer>{disclaimer}</footer>
  </body>
</html>
"""

logger = logging.getLogger(__name__)
router = APIRouter(include_in_schema=False)
session_router = APIRouter(prefix="/api/session", tags=["session"])


class SignInRequest(RequestModel):
    token: str = Field(description="A token, or the secret of a sign-in link")


@dataclass(frozen=True)
class _PendingLogin:
    """Kept in an encrypted cookie, which binds the callback to the browser that started it."""

    request: oidc.AuthorizationRequest
    next_path: str
    previous_session_id: str  # the callback is cross-site, and so gets no session cookie


@session_router.post("")
def sign_in(body: SignInRequest, context: PublicContext, response: Response) -> Caller:
    """Exchange a token for a session cookie."""
    authenticator, secret = context.app.authenticator, body.token.strip()
    caller = authenticator.verify_token(secret) or authenticator.verify_ticket(secret)
    if caller is None:
        context.audit_action("sign-in refused")
        raise HTTPException(401, "the token is wrong, or the link has expired")
    context.app.sessions.close_session(_get_session_id(context))
    _start_session(context, response, caller)
    return caller


@session_router.get("", name="who_is_calling")
async def get_caller(context: ReaderContext, response: Response) -> Caller:
    """For a browser, the header Session-Expires-In gives the session's remaining seconds."""
    if session := context.request.state.session:
        remaining_seconds = context.app.sessions.get_remaining_seconds(session)
        response.headers["Session-Expires-In"] = str(math.ceil(remaining_seconds))
    caller: Caller = context.request.state.caller
    return caller


@session_router.delete("", status_code=204)
def sign_out(context: ReaderContext, response: Response) -> None:
    context.app.sessions.close_session(_get_session_id(context))
    response.delete_cookie(context.app.authenticator.cookie_name)
    if context.app.sessions.provider:
        _set_cookie(context, response, "1", _SIGN_OUT_COOKIE_SECONDS, _SIGN_OUT_COOKIE)
    context.audit_action("sign-out")


@router.get("/login/methods")
async def list_login_methods(context: PublicContext) -> dict[str, bool]:
    return {"oidc": context.app.sessions.provider is not None}


@router.get("/login")
async def start_login(
    context: PublicContext, next_path: Annotated[str, Query(alias="next")] = "/"
) -> Response:
    """After a sign-out or a refusal, and for a locked tab, the provider asks for credentials."""
    provider, cookies = _require_provider(context), context.request.cookies
    next_path = next_path if _LOCAL_PATH.fullmatch(next_path) else "/"
    force_prompt = next_path == _DONE_PATH or _get_cookie_name(context, _SIGN_OUT_COOKIE) in cookies
    redirect_uri = str(context.request.url.replace(path=CALLBACK_PATH, query=""))
    max_age_seconds = context.app.authenticator.session_seconds
    try:
        url, authorization = await provider.start_login(redirect_uri, max_age_seconds, force_prompt)
    except oidc.ProviderUnavailableError as error:
        return _report_failure(context, error, next_path)
    pending = msgspec.json.encode(_PendingLogin(authorization, next_path, _get_session_id(context)))
    value = context.app.sessions.create_cipher("login").encrypt(pending).decode()
    response = RedirectResponse(url, 302)
    names = [name for name in cookies if name.startswith(_get_cookie_name(context, "login-"))]
    for name in names[: 1 - MAX_PENDING_LOGINS]:
        response.delete_cookie(name, path="/login")
    _set_cookie(context, response, value, LOGIN_TIMEOUT_SECONDS, _hash_state(authorization.state))
    return response


@router.get(CALLBACK_PATH)
async def finish_login(
    context: PublicContext, state: str = "", code: str = "", error: str = ""
) -> Response:
    provider, sessions = _require_provider(context), context.app.sessions
    cookie_name = _get_cookie_name(context, _hash_state(state))
    pending, cookie = None, context.request.cookies.get(cookie_name, "")
    with suppress(InvalidToken, ValueError):
        encoded = sessions.create_cipher("login").decrypt(cookie, LOGIN_TIMEOUT_SECONDS)
        pending = msgspec.json.decode(encoded, type=_PendingLogin)
    if pending is None or pending.request.state != state:
        message = "It took too long, was already completed, or was started in another browser."
        return _render_failure(400, "This sign-in has expired", message, "/")
    try:
        if error or not code:
            raise oidc.build_provider_error(error)
        caller, grant = await provider.finish_login(pending.request, code)
    except (oidc.LoginRefusedError, oidc.ProviderUnavailableError) as failure:
        response = _report_failure(context, failure, pending.next_path)
    else:
        response = RedirectResponse(pending.next_path, 303)
        await to_thread.run_sync(sessions.close_session, pending.previous_session_id)
        await to_thread.run_sync(_start_session, context, response, caller, grant)
        response.delete_cookie(_get_cookie_name(context, _SIGN_OUT_COOKIE), path="/login")
    response.delete_cookie(cookie_name, path="/login")
    return response


@router.get(_DONE_PATH)
async def show_login_done() -> Response:
    """The end of a login in a second tab, which a locked OHIF opens so as to keep its page."""
    return _render_page(
        200,
        "<h1>You are signed in</h1><p>You can close this tab.</p>"
        '<script type="module" src="/pages/login-done.js"></script>',
    )


def _require_provider(context: RequestContext) -> oidc.IdentityProvider:
    if context.app.sessions.provider is None:
        raise NotFoundError("directory login is not configured: see [web.oidc]")
    return context.app.sessions.provider


def _start_session(
    context: RequestContext, response: Response, caller: Caller, grant: oidc.OidcGrant | None = None
) -> None:
    secret = context.app.sessions.open_session(caller, grant)
    _set_cookie(context, response, secret, context.app.authenticator.session_seconds)
    RequestContext(context.request, caller).audit_action("sign-in")
    _warm_workers(context.node)


@cache
def _warm_workers(node: Node) -> None:
    """The node starts one worker, but a browser's parallel requests will use them all."""

    def warm_one_worker() -> None:
        with suppress(ReportableError):  # stopped meanwhile
            node.foreground_workers.call(warm_up_worker, node.settings.index.methods)

    for _ in range(FOREGROUND_WORKERS):
        threading.Thread(target=warm_one_worker, daemon=True).start()


def _get_session_id(context: RequestContext) -> str:
    secret = context.request.cookies.get(_get_cookie_name(context), "")
    return context.app.sessions.get_session_id(secret)


def _hash_state(state: str) -> str:
    """Return the suffix of one login's cookie. Each has its own, so tabs can sign in at once."""
    return f"login-{hashlib.sha256(state.encode()).hexdigest()[:12]}"


def _get_cookie_name(context: RequestContext, suffix: str = "") -> str:
    return context.app.authenticator.cookie_name + (suffix and f"-{suffix}")


def _set_cookie(
    context: RequestContext, response: Response, value: str, max_age_seconds: int, suffix: str = ""
) -> None:
    """Set the session cookie, or with `suffix` one that the provider's redirect also carries."""
    origin = context.request.headers.get("origin", "")  # reveals HTTPS that a proxy terminates
    response.set_cookie(
        _get_cookie_name(context, suffix),
        value,
        max_age=max_age_seconds,
        path="/login" if suffix else "/",
        secure=context.request.scope["scheme"] == "https" or origin.startswith("https:"),
        httponly=True,
        samesite="lax" if suffix else "strict",
    )


def _report_failure(context: RequestContext, error: Exception, next_path: str) -> Response:
    cause = f"{capitalize_first(str(error))}."
    if not isinstance(error, oidc.LoginRefusedError):
        logger.warning("A directory login failed: %s", error)
        message = f"{cause} Try again shortly, or tell your PACS administrator."
        return _render_failure(502, "Directory login is unavailable", message, next_path)
    context.user = error.name
    context.audit_action("sign-in refused", cause=str(error))
    heading = "Your account has no access" if error.name else "Sign-in failed"
    response = _render_failure(403, heading, f"{cause} Ask your PACS administrator.", next_path)
    _set_cookie(context, response, "1", LOGIN_TIMEOUT_SECONDS, _SIGN_OUT_COOKIE)
    return response


def _render_failure(status: int, heading: str, message: str, next_path: str) -> Response:
    retry_url = f"/login?{urlencode({'next': next_path})}"
    token_url = "/" if next_path == _DONE_PATH else next_path
    return _render_page(
        status,
        f'<h1>{heading}</h1><p role="alert">{escape(message)}</p><div class="choices">'
        f'<a class="button primary" href="{escape(retry_url)}">Sign in again</a>'
        f'<a class="button" href="{escape(token_url)}">Use a token</a></div>',
    )


def _render_page(status: int, content: str) -> Response:
    return HTMLResponse(_PAGE.format(content=content, disclaimer=DISCLAIMER), status)

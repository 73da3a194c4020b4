"""The dependencies of routes: the application's state, and the authenticated caller."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.node import Node
from dicomnode.storage.store import Store
from dicomnode.web.authentication import Caller, TokenAuthenticator
from dicomnode.web.launch import StudyFetcher
from dicomnode.web.sessions import SessionManager

_AUDIT_INTERVAL_SECONDS = 300  # a view or refusal is audited once per interval


@dataclass(frozen=True)
class AppState:
    """The state that all requests share."""

    node: Node
    authenticator: TokenAuthenticator
    sessions: SessionManager
    study_fetcher: StudyFetcher
    is_stopping: Callable[[], bool]
    status_counts: Counter[int] = field(default_factory=Counter)  # of the responses so far


class RequestContext:
    """A request, its caller, and what serves it. `caller` is None on a public route."""

    def __init__(self, request: Request, caller: Caller | None = None) -> None:
        self.request = request
        self.app: AppState = request.app.state.shared
        self.node: Node = self.app.node
        self.store: Store = self.node.store
        self.workers: WorkerPool = self.node.foreground_workers
        self.user = caller.name if caller else ""
        self.is_administrator = caller is not None and caller.role == "administrator"
        self.client_address = request.client.host if request.client else ""

    @property
    def actor(self) -> str:
        return f"web:{self.user}@{self.client_address}"

    def audit_action(self, action: str, **fields: object) -> None:
        self.store.audit.record(self.actor, action, **fields)

    def audit_view(self, study_uid: str, action: str = "view") -> None:
        """Audit a view of a study: one record, however many slices and frames are requested."""
        _audit_once(self.store, self.actor, action, _get_audit_interval(), study=study_uid)

    def audit_refusal(self, cause: str) -> None:
        _audit_once(self.store, self.actor, "refuse", _get_audit_interval(), cause=cause)


def _get_audit_interval() -> int:
    return int(time.time() // _AUDIT_INTERVAL_SECONDS)


@lru_cache(maxsize=4096)
def _audit_once(store: Store, actor: str, action: str, _interval: int, **fields: str) -> None:
    store.audit.record(actor, action, **fields)


# These are coroutines since FastAPI would run each plain function in a thread.
async def _create_public_context(request: Request) -> RequestContext:
    return RequestContext(request)


async def _create_reader_context(request: Request) -> RequestContext:
    return RequestContext(request, request.state.caller)


async def _require_administrator(request: Request) -> RequestContext:
    context = RequestContext(request, request.state.caller)
    if not context.is_administrator:
        context.audit_refusal(cause := "that needs the administrator role")
        raise HTTPException(403, cause)
    return context


PublicContext = Annotated[RequestContext, Depends(_create_public_context)]
ReaderContext = Annotated[RequestContext, Depends(_create_reader_context)]
AdminContext = Annotated[RequestContext, Depends(_require_administrator)]

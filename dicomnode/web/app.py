"""The FastAPI application: its routes, middleware and static files."""

import json
import re
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from dicomnode.models import DISCLAIMER
from dicomnode.node import Node
from dicomnode.rendering.wording import PROVENANCES
from dicomnode.web import login, middleware, monitoring
from dicomnode.web.api import (
    admin,
    answers,
    cases,
    detections,
    exclusions,
    launch,
    outlines,
    reports,
    similar,
    slices,
    studies,
    tracks,
)
from dicomnode.web.authentication import TokenAuthenticator
from dicomnode.web.context import AppState
from dicomnode.web.dicomweb import json_model, qido, stow, upload, wado
from dicomnode.web.launch import StudyFetcher
from dicomnode.web.middleware import ErrorResponse, requires_authentication
from dicomnode.web.ohif import OhifFiles
from dicomnode.web.oidc import IdentityProvider
from dicomnode.web.sessions import SessionManager

CONSOLE_DIRECTORY = Path(__file__).parent / "console"

_ROUTERS = {
    "": (monitoring, login),
    "/api": (
        similar,
        cases,
        answers,
        outlines,
        studies,
        tracks,
        slices,
        detections,
        admin,
        exclusions,
        launch,
        reports,
    ),
    json_model.DICOMWEB_ROOT: (upload, stow, qido, wado),
}


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add what no route declares: bearer authentication, and the UIDs in DICOMweb's paths."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in schema["paths"].items():
            for method, operation in operations.items():
                is_protected = requires_authentication(method.upper(), path)
                operation["security"] = [{"token": []}] if is_protected else []
                parameters = operation.setdefault("parameters", [])
                declared = {parameter["name"] for parameter in parameters}
                parameters += [
                    {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                    for name in re.findall(r"{(\w+)}", path)
                    if name not in declared
                ]
        return schema


def _build_operation_id(route: APIRoute) -> str:
    """Return the route's name, on which generated clients depend, and for DICOMweb its path too."""
    words = re.findall(r"\w+", route.path_format) if "DICOMweb" in route.tags else []
    return "_".join([route.name, *words])


def create_application(
    node: Node, authenticator: TokenAuthenticator, is_stopping: Callable[[], bool]
) -> FastAPI:
    """Build the application. Requests that wait are cancelled once `is_stopping()` is true."""
    app = _Application(
        title="dicomnode",
        description=DISCLAIMER,
        version=version("dicomnode-retrieval"),
        docs_url=None,  # both pages load their scripts from a CDN
        redoc_url=None,
        responses={"default": {"model": ErrorResponse, "description": "The cause, in one line"}},
        exception_handlers={HTTPException: _handle_error, RequestValidationError: _handle_error},
        generate_unique_id_function=_build_operation_id,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # URLs name patients
    )
    oidc, tls_context = node.settings.web.oidc, authenticator.provider_tls_context
    provider = IdentityProvider(oidc, tls_context) if oidc and tls_context else None
    sessions = SessionManager(node.store, authenticator, provider, time.time)
    fetcher = StudyFetcher(node, is_stopping)
    app.state.shared = AppState(node, authenticator, sessions, fetcher, is_stopping)
    app.add_middleware(middleware.SecurityMiddleware, app.state.shared)
    for prefix, modules in _ROUTERS.items():
        for module in modules:
            app.include_router(module.router, prefix=prefix)
    app.include_router(login.session_router)
    app.include_router(launch.link_router)
    app.add_route("/label-wording.js", _get_label_wording, include_in_schema=False)
    console, ohif = StaticFiles(directory=CONSOLE_DIRECTORY, html=True), node.settings.web.ohif
    app.mount("/", OhifFiles(ohif, console) if ohif else console)
    return app


async def _get_label_wording(_: Request) -> Response:
    """Return a script module, so that the console and OHIF describe a label as its card does."""
    return Response(f"export default {json.dumps(PROVENANCES)};", media_type="text/javascript")


async def _handle_error(_: Request, error: Exception) -> Response:
    return middleware.build_error_response(error)

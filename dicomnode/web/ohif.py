"""Serves a prebuilt OHIF on the node's own origin, where the sign-in cookie holds.

OHIF's pages are under `/ohif/`. It was built to fetch its files from the root, so they are served
beside the console's. The modules that config/ohif.js imports are under `/ohif-extension/`, and
the console's modules that those import are under `/console/`, as in the source tree.
"""

import re
from base64 import b64encode
from hashlib import sha256
from pathlib import Path

from starlette.responses import RedirectResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

PAGE_PREFIX = "ohif"  # `routerBasename` in config/ohif.js
EXTENSION_PREFIX = "ohif-extension"
CONSOLE_PREFIX = "console"
EXTENSION_DIRECTORY = Path(__file__).parent / "ohif_extension"

_STOCK_PATH = "/viewer"  # of links to a stock OHIF; paths below it are the console's


class OhifFiles(StaticFiles):
    """An ASGI application that passes every path that is not OHIF's to `console`."""

    def __init__(self, directory: Path, console: StaticFiles) -> None:
        super().__init__(directory=directory)
        self._console = console
        self._extension = StaticFiles(directory=EXTENSION_DIRECTORY)
        self._root_names = {path.name for path in directory.iterdir()} - {"index.html"}
        self._root_names |= {PAGE_PREFIX, EXTENSION_PREFIX, CONSOLE_PREFIX}
        self._policy = _build_content_security_policy((directory / "index.html").read_bytes())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ohif = scope["path"] == _STOCK_PATH or _get_first_segment(scope) in self._root_names
        await (super().__call__ if is_ohif else self._console)(scope, receive, send)

    async def get_response(self, path: str, scope: Scope) -> Response:
        segment, query = _get_first_segment(scope), scope["query_string"].decode("latin-1")
        if scope["path"] == _STOCK_PATH:
            return RedirectResponse(f"/{PAGE_PREFIX}/viewer?{query}")
        if segment == EXTENSION_PREFIX:
            return await self._extension.get_response(Path(path).name, scope)
        if segment == CONSOLE_PREFIX:
            return await self._console.get_response(path.removeprefix(f"{CONSOLE_PREFIX}/"), scope)
        file = "index.html" if segment == PAGE_PREFIX else path
        response = await super().get_response(file, scope)
        response.headers["Content-Security-Policy"] = self._policy  # also for web workers
        response.headers["Cache-Control"] = "no-cache"  # 30 MB, and no patient data
        return response


def _get_first_segment(scope: Scope) -> str:
    return str(scope["path"]).lstrip("/").partition("/")[0]


def _build_content_security_policy(page: bytes) -> str:
    """Allow what OHIF needs, but no other host, and only the inline scripts of `page`."""
    scripts = re.findall(rb'<script(?: type="text/javascript")?>(.*?)</script>', page, re.DOTALL)
    digests = (b64encode(sha256(script).digest()).decode() for script in scripts)
    hashes = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'self' blob: data:; script-src 'self' 'unsafe-eval' {hashes}; "
        "worker-src 'self' blob:; style-src 'self' 'unsafe-inline'; object-src 'none'; "
        "frame-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    )

"""Who may ask, what they may change, and from where."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from asyncqueue.logs import log

Auth = Callable[[Request], bool | Awaitable[bool]]

_HEADERS = {
    # Job text is escaped; should that ever fail, the browser still runs and loads none of it.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


class Guard:
    """Stands before every route, so that a new one can't be left open."""

    def __init__(self, app: ASGIApp, *, auth: Auth, read_only: bool) -> None:
        self._app = app
        self._auth = auth
        self._read_only = read_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            handler = self._app if scope["type"] == "lifespan" else WebSocketClose()
            await handler(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["cache-control"] = "private, no-cache" if "etag" in headers else "no-store"
            await send(message)

        handler = self._app
        try:
            await self._admit(Request(scope))
        except HTTPException as refusal:
            handler = PlainTextResponse(str(refusal.detail), refusal.status_code, refusal.headers)
        await handler(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> None:
        if not await self._allows(request):
            raise HTTPException(403, "You may not use this dashboard.")
        if request.method in ("GET", "HEAD"):
            return
        if self._read_only:
            raise HTTPException(403, "This dashboard is read-only.")
        if not _same_origin(request.headers):
            raise HTTPException(
                403,
                "Changes are accepted only from the dashboard's own pages. Behind a proxy, "
                "use HTTPS or pass on the Host or X-Forwarded-Host header.",
            )

    async def _allows(self, request: Request) -> bool:
        verdict: object
        if inspect.iscoroutinefunction(self._auth):
            verdict = self._auth(request)
        else:  # it may block, and a worker may share this loop
            verdict = await run_in_threadpool(self._auth, request)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        return admits(verdict)


def admits(verdict: object) -> bool:
    """Only True does. A redirect to a login page is truthy too, and must not let anyone in."""
    if verdict and verdict is not True:
        log.error("the dashboard's access check must return a bool", got=type(verdict).__name__)
    return verdict is True


def _same_origin(headers: Headers) -> bool:
    """Browsers say where a request comes from, in headers that no page can set."""
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    # Over plain HTTP to anything but localhost, they send only Origin.
    try:
        origin = urlsplit(headers.get("origin", "")).netloc.lower()
    except ValueError:
        return False
    hosts = (headers.get("host", ""), headers.get("x-forwarded-host", "").partition(",")[0])
    return bool(origin) and origin in (host.strip().lower() for host in hosts)

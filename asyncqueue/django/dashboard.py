"""The dashboard as a Django view, behind the admin's login."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from asgiref.sync import async_to_sync
from django.contrib import admin
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import re_path
from django.views.decorators.csrf import csrf_exempt

from asyncqueue.client import blocking
from asyncqueue.dashboard import create_dashboard
from asyncqueue.dashboard.guard import admits
from asyncqueue.django.project import project_app

__all__ = ["dashboard_urls"]

Check = Callable[[HttpRequest], bool | Awaitable[bool]]


def dashboard_urls(
    *, site: Any = admin.site, can_view: Check | None = None, can_change: Check | None = None
) -> tuple[list[Any], str, str]:
    """For `path("admin/jobs/", dashboard_urls())`, which goes before the admin's own path.

    Of those who may log in to `site`, superusers and holders of `asyncqueue.change_job` may do
    everything, and holders of `asyncqueue.view_job` may look. The two functions replace those
    rules. They take the request, may be async, and return True to admit it.
    """

    def view(request: HttpRequest, page: str = "") -> HttpResponse:
        changes = _passes(can_change, request) if can_change else _permitted("change", request)
        views = _passes(can_view, request) if can_view else changes or _permitted("view", request)
        if not views:
            return HttpResponse("You may not use this dashboard.", "text/plain", status=403)
        dashboard = _dashboard(read_only=not changes)
        # On the process's one background loop, since under WSGI each request would otherwise get
        # a loop of its own, and with it new connections to the store.
        return blocking.run(_ask(dashboard, _scope(request, page), request.body))

    # The dashboard's forms carry no token: it checks each change's origin itself.
    guarded = site.admin_view(csrf_exempt(view), cacheable=True)
    guarded.login_required = False  # LoginRequiredMiddleware would send people to another login
    for alias in connections:
        # On SQLite the request's transaction would hold the lock that the store needs.
        guarded = transaction.non_atomic_requests(alias)(guarded)
    patterns = [re_path(r"^$", guarded, name="overview"), re_path(r"^(?P<page>.+)$", guarded)]
    return patterns, "asyncqueue", "asyncqueue"


def _permitted(verb: str, request: Any) -> bool:
    return bool(request.user.has_perm(f"asyncqueue.{verb}_job"))


def _passes(check: Check, request: HttpRequest) -> bool:
    verdict = check(request)
    return admits(async_to_sync(_awaited)(verdict) if inspect.isawaitable(verdict) else verdict)


async def _awaited(verdict: Awaitable[bool]) -> bool:
    return await verdict


@cache
def _dashboard(*, read_only: bool) -> Any:
    async def logged_in(request: object) -> bool:
        return True

    return create_dashboard(project_app(), auth=logged_in, read_only=read_only)


def _scope(request: HttpRequest, page: str) -> dict[str, Any]:
    """The dashboard's links are relative, so it needn't know where it is mounted."""
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "path": f"/{page}",
        "root_path": "",
        "query_string": request.GET.urlencode().encode(),
        "headers": [
            (name.lower().encode("latin-1"), str(value).encode("latin-1"))
            for name, value in request.headers.items()
        ],
        "client": (request.META.get("REMOTE_ADDR", ""), 0),
    }


async def _ask(dashboard: Any, scope: dict[str, Any], body: bytes) -> HttpResponse:
    response = HttpResponse()
    del response["Content-Type"]
    inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": body})

    async def send(message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            response.status_code = message["status"]
            for name, value in message["headers"]:
                response[name.decode("latin-1")] = value.decode("latin-1")
        else:
            response.write(message.get("body", b""))

    await dashboard(scope, inbox.get, send)
    if "Location" in response:  # middleware and Django's test client expect a redirect's `url`
        return HttpResponseRedirect(
            response["Location"], status=response.status_code, headers=dict(response.headers)
        )
    return response

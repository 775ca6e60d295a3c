"""The dashboard's routes, and what becomes of a request that can't be answered.

Every route is one segment deep and every link is relative, so the dashboard works under any path
without being told which. Names and ids travel in the query, where `/` and `..` mean nothing.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncqueue import App, AsyncQueueError, ConfigurationError, JobNotFound, StoreError
from asyncqueue.dashboard import actions, forms, job, listing, pages, workflows
from asyncqueue.dashboard.guard import Auth, Guard
from asyncqueue.dashboard.rendering import STATIC, Page, Renderer
from asyncqueue.operations.lookup import UnknownName

View = Callable[[App, Request], Awaitable[Page | Response]]


def create_dashboard(app: App, *, auth: Auth, read_only: bool = False) -> ASGIApp:
    """An ASGI app that shows and manages `app`'s queues. Mount it under any path.

    `auth` gets every request, may be async, and returns True to let it in. To ask for a login
    instead of refusing, it may raise Starlette's `HTTPException` with a status and headers.
    """
    if not isinstance(app, App):
        raise ConfigurationError(
            f"create_dashboard() takes an asyncqueue App, got a {type(app).__name__}"
        )
    if not callable(auth):
        raise ConfigurationError(
            "auth= takes a function from the request to a bool; the dashboard shows job "
            "arguments and can delete jobs, so it has no default"
        )
    renderer = Renderer(read_only=read_only)

    def route(path: str, view: View, *methods: str) -> Route:
        async def endpoint(request: Request) -> Response:
            answer = await view(app, request)
            return renderer.render(request, answer) if isinstance(answer, Page) else answer

        return Route(path, endpoint, methods=["GET", *methods])

    async def explain(request: Request, error: Exception) -> Response:
        return renderer.render(request, _problem(error, forms.back(request.query_params)))

    dashboard = Starlette(
        routes=[
            route("/", pages.overview),
            route("/jobs", listing.jobs),
            route("/job", job.job),
            route("/children", workflows.children),
            route("/tasks", pages.tasks),
            route("/task", pages.task),
            route("/workers", pages.workers),
            route("/schedules", pages.schedules),
            *(route(f"/{name}", partial(actions.act, name), "POST") for name in actions.ACTIONS),
            Mount("/static", StaticFiles(directory=STATIC)),
        ],
        middleware=[Middleware(Guard, auth=auth, read_only=read_only)],
        exception_handlers={AsyncQueueError: explain},
    )
    # Starlette's own redirects are absolute, and so point past a proxy that rewrites the path.
    dashboard.router.redirect_slashes = False
    dashboard.router.default = _add_slash
    return dashboard


async def _add_slash(scope: Scope, receive: Receive, send: Send) -> None:
    """Relative links need the root to end in a slash. Any other unknown path is just unknown."""
    path = scope["path"]
    if scope["type"] != "http" or path not in ("", scope.get("root_path")):
        raise HTTPException(404)
    last = (path or scope.get("root_path", "")).rpartition("/")[2]
    await RedirectResponse(f"./{quote(last)}/")(scope, receive, send)


def _problem(error: Exception, back: str) -> Page:
    status, title = 400, "That can't be done"
    if isinstance(error, JobNotFound):
        status, title = 404, "No such job"
    elif isinstance(error, UnknownName):
        status, title = 404, f"No such {error.kind}"
    elif isinstance(error, StoreError):
        status, title = 503, "The store can't be used"
    return Page("problem", {"title": title, "message": str(error), "back": back}, status)

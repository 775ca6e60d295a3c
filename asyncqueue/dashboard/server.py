"""The dashboard on a server of its own, for `asyncqueue dashboard`."""

from __future__ import annotations

import base64
import hmac
import ipaddress
import os
import signal
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp

from asyncqueue import App, ConfigurationError
from asyncqueue.dashboard.routes import create_dashboard
from asyncqueue.errors import missing_extra
from asyncqueue.logs import log
from asyncqueue.values import checks

try:
    import uvicorn
except ImportError:
    raise missing_extra("the dashboard", "dashboard") from None


def serve(
    app: App,
    *,
    host: str = "127.0.0.1",
    port: int = 8765,
    token: str | None = None,
    read_only: bool = False,
) -> None:
    """Serve the dashboard until the process is interrupted."""
    dashboard = standalone(app, host=host, token=token, read_only=read_only)
    config = uvicorn.Config(
        dashboard,
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=3,
    )
    with _listen(host, checks.integer("the port", port, 0, 65535)) as listener:
        address = f"[{host}]" if ":" in host else host
        # Once it has shut down, uvicorn raises the signal again; either one is a clean exit.
        with suppress(ValueError):  # not on the main thread, where no signal comes
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            log.info("dashboard started", url=f"http://{address}:{listener.getsockname()[1]}/")
            uvicorn.Server(config).run([listener])


def standalone(app: App, *, host: str, token: str | None, read_only: bool = False) -> ASGIApp:
    """The dashboard with the access rules for a server bound to `host`."""
    if not token and not _is_loopback(host):
        raise ConfigurationError(
            f"others could reach a dashboard on {checks.brief(host)}, so it needs a token; "
            "pass --token, or leave it on 127.0.0.1"
        )

    async def auth(request: Request) -> bool:
        if token:
            _check_token(request, token)
        else:
            _check_host(request)
        return True

    return create_dashboard(app, auth=auth, read_only=read_only)


def _check_token(request: Request, token: str) -> None:
    """A browser keeps Basic credentials to one origin and out of its history, unlike a link."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    given = b""
    if scheme.lower() == "bearer":
        given = value.encode("latin-1")
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            given = base64.b64decode(value).partition(b":")[2]
    if not hmac.compare_digest(given, os.fsencode(token)):
        raise HTTPException(
            401,
            "Sign in with any user name, and the dashboard's token as the password.",
            {"www-authenticate": 'Basic realm="asyncqueue", charset="UTF-8"'},
        )


def _check_host(request: Request) -> None:
    """Any web page can reach loopback by pointing a name of its own there; the name tells."""
    with suppress(ValueError):
        if _is_loopback(urlsplit(f"//{request.headers.get('host', '')}").hostname or ""):
            return
    raise HTTPException(400, "Without a token, this dashboard answers only to localhost.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror or error).partition(" (while")[0].lower()
        raise ConfigurationError(
            f"cannot serve the dashboard on {host}:{port} ({reason}); "
            "choose another --host or --port"
        ) from None

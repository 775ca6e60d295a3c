"""The dashboard on a server of its own, for `asyncqueue dashboard`."""

from __future__ import annotations

import base64
import hmac
import os
import secrets
import signal
import socket
from contextlib import suppress
from urllib.parse import quote, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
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
    """Serve the dashboard until the process is interrupted.

    Without a `token` it makes one, and logs a link that signs in with it.
    """
    secret = token or secrets.token_urlsafe(24)
    config = uvicorn.Config(
        standalone(app, token=secret, read_only=read_only),
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=3,
    )
    with _listen(host, checks.integer("the port", port, 0, 65535)) as listener:
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}/"
        # Once it has shut down, uvicorn raises the signal again; either one is a clean exit.
        with suppress(ValueError):  # not on the main thread, where no signal comes
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            log.info("dashboard started", url=url if token else f"{url}?token={secret}")
            uvicorn.Server(config).run([listener])


def standalone(app: App, *, token: str, read_only: bool = False) -> ASGIApp:
    """The dashboard, for those who have the token: as a password, or from a link."""
    secret = os.fsencode(token)
    # Cookies ignore ports, so each token has a cookie of its own, which doesn't reveal it.
    cookie = f"asyncqueue-{hmac.digest(secret, b'name', 'sha256').hex()[:8]}"
    session = hmac.digest(secret, b"session", "sha256").hex()

    async def auth(request: Request) -> bool:
        if _same(request.query_params.get("token", "").encode(), secret):
            raise _sign_in(request, cookie, session)
        if _same(request.cookies.get(cookie, "").encode(), session.encode()):
            return True
        if _same(_password(request), secret):
            return True
        raise HTTPException(
            401,
            "Open the link that `asyncqueue dashboard` printed, or sign in with any user name "
            "and the dashboard's token as the password.",
            {"www-authenticate": 'Basic realm="asyncqueue", charset="UTF-8"'},
        )

    return create_dashboard(app, auth=auth, read_only=read_only)


def _same(given: bytes, secret: bytes) -> bool:
    return bool(given) and hmac.compare_digest(given, secret)


def _sign_in(request: Request, cookie: str, session: str) -> HTTPException:
    """A redirect that sets the cookie, and takes the token out of the address bar."""
    response = Response()
    response.set_cookie(cookie, session, httponly=True, secure=request.url.scheme == "https")
    rest = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
    page = quote(request.scope["path"].rpartition("/")[2])
    location = f"./{page}?{rest}" if rest else f"./{page}"
    headers = {"location": location, "set-cookie": response.headers["set-cookie"]}
    return HTTPException(303, headers=headers)


def _password(request: Request) -> bytes:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return b""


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

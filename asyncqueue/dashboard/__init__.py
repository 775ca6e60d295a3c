"""A web dashboard, as an ASGI app. It needs the `dashboard` extra."""

from asyncqueue.errors import missing_extra

try:
    import jinja2  # noqa: F401
    import starlette  # noqa: F401
except ImportError:
    raise missing_extra("the dashboard", "dashboard") from None

from asyncqueue.dashboard.routes import create_dashboard

__all__ = ["create_dashboard"]

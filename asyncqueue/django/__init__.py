"""asyncqueue as a Django app: add "asyncqueue.django" to INSTALLED_APPS.

`app` is the project's `App`, and `Backend` is a backend for `django.tasks`. Each is made on first
use, since Django imports this package before its settings and models are ready.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from asyncqueue.errors import missing_extra

if find_spec("django") is None:
    raise missing_extra("asyncqueue.django", "django")

if TYPE_CHECKING:
    from asyncqueue.api.app import App
    from asyncqueue.django.backend import Backend

    app: App

__all__ = ["Backend", "app"]


def __getattr__(name: str) -> Any:
    if name == "app":
        from asyncqueue.django.project import project_app

        return project_app()
    if name == "Backend":
        from asyncqueue.django.backend import Backend

        return Backend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The app that shared tasks, signatures and results belong to unless they name one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol
from zoneinfo import ZoneInfo

from asyncqueue import App
from asyncqueue.celery.settings import Settings


class CeleryApp(Protocol):
    """What the rest of this package needs of a `Celery`."""

    conf: Settings

    @property
    def asyncqueue(self) -> App: ...

    @property
    def tasks(self) -> Mapping[str, Any]: ...

    @property
    def timezone(self) -> ZoneInfo: ...

    def is_native(self, name: str) -> bool: ...


class Current:
    app: CeleryApp | None = None
    make_default: Callable[[], CeleryApp]


def app_or_current(app: CeleryApp | None = None) -> CeleryApp:
    return app or Current.app or Current.make_default()

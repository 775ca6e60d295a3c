"""Importing a program's tasks, as Celery's worker does when it starts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType, ModuleType

from asyncqueue.celery.exceptions import unsupported

Packages = Iterable[str] | Callable[[], Iterable[str]] | None

_CELERYS = "celery", "kombu", "billiard"
"""The packages in which Celery's names are defined."""


def set_up_django() -> None:
    if os.environ.get("DJANGO_SETTINGS_MODULE") and find_spec("django"):
        import_module("django").setup()
        # The checks import the URLs and so the views, in which some programs declare tasks.
        if not os.environ.get("CELERY_SKIP_CHECKS"):
            import_module("django.core.checks").run_checks()


def discover(packages: Packages, related_name: str | None) -> list[ModuleType]:
    """Import the module with this name from each package that has one."""
    if packages is None:
        apps = import_module("django.apps").apps
        packages = [config.name for config in apps.get_app_configs()]
    found = []
    for package in packages() if callable(packages) else packages:
        module, name = import_module(package), f"{package}.{related_name}"
        if not related_name:
            found.append(module)
        elif hasattr(module, "__path__") and find_spec(name):
            found.append(import_module(name))
    return found


def check_imports(module: ModuleType) -> None:
    """Refuse a module of tasks that still imports from Celery itself. No worker would run its
    tasks, and its `except` clauses and signals' receivers would never be reached."""
    for name, value in vars(module).items():
        if (package := _origin(value).partition(".")[0]) in _CELERYS:
            raise unsupported(
                f"{name} in {module.__name__}, which comes from the package {package}",
                "import from asyncqueue.celery there",
            )


def _origin(value: object) -> str:
    """The module that a value comes from. `isinstance` would wake lazy proxies."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    return str(value.__module__ if issubclass(kind, type | FunctionType) else kind.__module__)

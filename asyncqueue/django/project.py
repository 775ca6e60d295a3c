"""The project's one `App`, as the TASKS setting describes it."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module
from typing import Any

import django
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import import_string

from asyncqueue.api.app import App, state_of
from asyncqueue.api.handlers import under_django_tests
from asyncqueue.django.databases import url_of

TASK_OPTIONS = ("retry", "timeout", "keep", "keep_failed", "isolate", "max_memory")
_APP_OPTIONS = ("prefix", "store_timeout", "max_payload", "replicas", "migrate")
_SHARED_OPTIONS = ("url", "database", "test_url", "lifespan", "middleware", *_APP_OPTIONS)


@cache
def project_app() -> App:
    options = _options()
    app = App(**{name: options[name] for name in _APP_OPTIONS if name in options})
    state = state_of(app)
    state.client.retarget(_store)
    state.loader = load_app
    state.task_defaults.update(_task_defaults())
    state.queues += [
        name for entry in backends().values() for name in entry.get("QUEUES", ["default"])
    ]
    return app


def _task_defaults() -> dict[str, Any]:
    """For the app's own decorators, which name no alias: those of "default", or of the first."""
    ours = backends()
    options = (ours.get("default") or next(iter(ours.values()), {})).get("OPTIONS", {})
    return {name: options[name] for name in TASK_OPTIONS if options.get(name) is not None}


def load_app() -> App:
    """The app with all its tasks, for a worker or a child of one."""
    if not apps.ready:
        django.setup()
    if urls := getattr(settings, "ROOT_URLCONF", None):
        import_module(urls)  # for tasks that are declared beside their views
    return project_app()


def import_hooks() -> None:
    """Apart from `project_app`, since the modules that hold these may import the app and models."""
    options, state = _options(), state_of(project_app())
    if "lifespan" in options:
        state.lifespan = _imported(options["lifespan"])
    state.middleware[:] = map(_imported, options.get("middleware", ()))


def store_database() -> str | None:
    """The alias of the database that holds the jobs; None if they are somewhere else."""
    return (
        None
        if _chosen_url() or under_django_tests()
        else _options().get("database", DEFAULT_DB_ALIAS)
    )


def configured_url() -> str:
    alias = store_database()
    if alias is None:
        return _chosen_url()
    if alias not in connections:
        raise ImproperlyConfigured(f"TASKS names the database {alias!r}, which DATABASES lacks")
    return url_of(connections[alias])


def _chosen_url() -> str:
    return _options().get("url") or os.environ.get("ASYNCQUEUE_URL", "").strip()


def _store() -> object:
    """Read on first use, which in a test run comes after the runner has set itself up."""
    if under_django_tests():  # as with mail, a test must not reach the real thing
        return _options().get("test_url") or _test_store()
    return configured_url()


@cache
def _test_store() -> object:
    from asyncqueue.testing.clock import VirtualBackend

    return VirtualBackend(state_of(project_app()).client.options, None)


def backends() -> dict[str, dict[str, Any]]:
    """The entries of TASKS that are ours."""
    return {
        alias: entry
        for alias, entry in getattr(settings, "TASKS", {}).items()
        if _is_ours(entry.get("BACKEND", ""))
    }


def _is_ours(path: str) -> bool:
    if path.startswith("asyncqueue."):
        return True
    try:
        return any(
            base.__module__.startswith("asyncqueue.") for base in import_string(path).__mro__
        )
    except ImportError:  # Django reports it, when that backend is used
        return False


@cache
def _options() -> dict[str, Any]:
    """The options that concern the store, which all the backends' aliases share."""
    shared: dict[str, Any] = {}
    for alias, entry in backends().items():
        for name, value in entry.get("OPTIONS", {}).items():
            if name not in (*_SHARED_OPTIONS, *TASK_OPTIONS):
                raise ImproperlyConfigured(
                    f"TASKS[{alias!r}] has the unknown option {name!r}; there are "
                    f"{', '.join((*_SHARED_OPTIONS, *TASK_OPTIONS))}"
                )
            if name in _SHARED_OPTIONS and shared.setdefault(name, value) != value:
                raise ImproperlyConfigured(
                    f"TASKS gives the option {name!r} two values, and a project has one store"
                )
    return shared


def _imported(value: Any) -> Any:
    return import_string(value) if isinstance(value, str) else value

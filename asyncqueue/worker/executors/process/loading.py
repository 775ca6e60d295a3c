"""How a child process loads the worker's app. The worker works that out, and sends it there."""

from __future__ import annotations

import logging
import os
import pickle
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from asyncqueue.api.app import App, state_of
from asyncqueue.api.state import AppState
from asyncqueue.errors import ConfigurationError

IN_CHILD = "ASYNCQUEUE_LOADING_CHILD"
"""An environment variable that is set while a child imports the program's modules."""
_RERUN = "__mp_main__"
"""The name under which a child runs the main script. It is multiprocessing's too."""
_MAIN = ("__main__", _RERUN)


@dataclass(frozen=True, kw_only=True, slots=True)
class AppLoader:
    tasks: dict[str, str]
    """The isolated tasks, each with the module of its function."""
    holders: list[tuple[str, str]]
    """The modules that hold the app, each with its name there. The one that made it is first."""
    factory: Callable[[], App] | None
    main: Callable[..., dict[str, object]] | None
    """Runs the main script again."""
    argv: list[str]
    django_settings: str | None
    url: str | None
    prefix: str
    private_store: bool
    """The store is in the worker's memory, so the child reaches it through the worker."""
    overrides: bytes
    """Pickled apart, because they can be read only once their modules have been imported."""
    log_levels: dict[str, int]

    @classmethod
    def of(cls, app: AppState) -> AppLoader:
        sys.modules.setdefault(_RERUN, sys.modules["__main__"])  # for a child's exceptions
        target = app.client.target
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        return cls(
            tasks={name: t.function.__module__ for name, t in app.tasks.items() if t.isolate},
            holders=_holders(app),
            factory=app.loader,
            main=_main(),
            argv=sys.argv,
            django_settings=_django_settings(),
            url=target if isinstance(target, str) else None,
            prefix=app.client.options.prefix,
            private_store=app.client.backend.description.startswith("memory:"),
            overrides=_pickle_overrides(app.overrides),
            log_levels={x.name: x.level for x in loggers if isinstance(x, logging.Logger)},
        )

    def load(self) -> App:
        """Import as little as gives the app with all its isolated tasks."""
        sys.argv[:] = self.argv
        os.environ[IN_CHILD] = "1"
        try:
            if self.django_settings:
                os.environ["DJANGO_SETTINGS_MODULE"] = self.django_settings
                import_module("django").setup()
            app = self.factory() if self.factory else self._import_holder()
            tasks = state_of(app).tasks
            for module in [*self.tasks.values(), *(module for module, _ in self.holders)]:
                if not self.tasks.keys() <= tasks.keys():
                    self._import(module)
        finally:
            del os.environ[IN_CHILD]
        for name in self.tasks.keys() - tasks.keys():
            raise ConfigurationError(
                f"importing {self.tasks[name]} doesn't register {name!r}; define the task, and "
                "include its TaskSet, at the top level of a module"
            )
        state_of(app).overrides.update(pickle.loads(self.overrides))
        return app

    def _import_holder(self) -> App:
        for module, name in self.holders:
            if isinstance(app := getattr(self._import(module), name, None), App):
                return app
        raise ConfigurationError(
            "no module gives the app when it is imported; make the App at the top level of one, "
            "outside any function and outside `if __name__ == '__main__':`"
        )

    def _import(self, module: str) -> ModuleType:
        if module not in _MAIN:
            return import_module(module)
        if not self.main:
            raise ConfigurationError(
                "it was defined in a notebook or a shell; move the app and the task to a module"
            )
        if getattr(sys.modules.get(_RERUN), "__name__", None) != _RERUN:
            main = ModuleType(_RERUN)
            vars(main).update(self.main(run_name=_RERUN))
            sys.modules["__main__"] = sys.modules[_RERUN] = main
        return sys.modules[_RERUN]


def _holders(app: AppState) -> list[tuple[str, str]]:
    """`sys.modules` is in the order in which imports ended, and the main script's has yet to."""
    found = [
        (module_name, name)
        for module_name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType)
        # `isinstance` and `vars` would wake lazy proxies and lazy modules.
        for name, value in object.__getattribute__(module, "__dict__").copy().items()
        if issubclass(type(value), App) and state_of(value) is app
    ]
    return sorted(found, key=lambda holder: holder[0] in _MAIN)


def _main() -> Callable[..., dict[str, object]] | None:
    main = sys.modules["__main__"]
    if (spec := getattr(main, "__spec__", None)) and spec.name != "__main__":
        return partial(runpy.run_module, spec.name, alter_sys=True)
    path = os.path.abspath(getattr(main, "__file__", ""))
    return partial(runpy.run_path, path) if os.path.isfile(path) else None


def _django_settings() -> str | None:
    if "django.apps" in sys.modules and sys.modules["django.apps"].apps.ready:
        name: str | None = sys.modules["django.conf"].settings.SETTINGS_MODULE
        return name or os.environ.get("DJANGO_SETTINGS_MODULE")
    return None


def _pickle_overrides(overrides: dict[Callable[..., Any], Callable[..., Any]]) -> bytes:
    try:
        return pickle.dumps(overrides)
    except Exception as error:
        raise ConfigurationError(
            f"an isolated task's overrides must reach its child process ({error}); "
            "use functions defined at the top level of a module"
        ) from None

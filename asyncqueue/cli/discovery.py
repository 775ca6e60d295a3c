"""Finding the user's app, and pointing it at the store that the command line names."""

from __future__ import annotations

import inspect
import os
import re
import sys
import tomllib
import traceback
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncqueue.api.app import App, state_of
from asyncqueue.errors import AsyncQueueError, ConfigurationError
from asyncqueue.stores import load_backend, package_for
from asyncqueue.stores.contract.store import Backend

_USUAL = ("tasks", "jobs", "main", "app")
_USES_US = re.compile(rb"^\s*(from|import) asyncqueue\b|^\s*@\w+\.(task|cron)\b", re.MULTILINE)
_MAKES_APP = re.compile(rb"^\w+(\s*:\s*[\w.]+)?\s*=\s*(asyncqueue\.)?App\(", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Target:
    """The app, and the values of `--url` and `--prefix`, which replace its own."""

    app: str | None
    url: str | None
    prefix: str | None

    def load(self) -> App:
        """The user's app, which must exist."""
        app = self.find(thorough=True)
        if app is None:
            raise ConfigurationError(
                "found no App in tasks.py, jobs.py, main.py or app.py; name one as module:app, "
                "set ASYNCQUEUE_APP, or set app under [tool.asyncqueue] in pyproject.toml"
            )
        return app

    def find(self, *, thorough: bool = False) -> App | None:
        """Unless `thorough`, a file that shows no sign of using asyncqueue isn't imported."""
        if self.url:
            package_for(self.url)
            os.environ["ASYNCQUEUE_URL"] = self.url  # for the module's own reading, and children
        if name := self.app or _configured():
            return _named(name)
        return _usual(thorough)

    def apply_to(self, app: App) -> App:
        """Apply the URL and the prefix in place, so that handles made on import follow too."""
        if self.prefix:
            App(prefix=self.prefix)  # raises if the prefix is invalid
        if self.url or self.prefix:
            state_of(app).client.retarget(self.url, prefix=self.prefix)
        if not self.url:
            _check_url_variable(app)
        if not self.prefix:
            _check_prefix_variable(app)
        return app


def _check_url_variable(app: App) -> None:
    """Producers follow the code. Obeying the variable instead would part a worker from them, and
    ignoring it would run the command on a store that whoever set it didn't mean."""
    client, url = state_of(app).client, os.environ.get("ASYNCQUEUE_URL", "").strip()
    if not url or client.target in (None, "", url) or isinstance(client.target, Backend):
        return
    named, own = load_backend(url, client.options).description, client.backend.description
    if named != own:
        raise ConfigurationError(
            f"ASYNCQUEUE_URL names {named}, but the app's code sends its jobs to {own}; "
            "unset the variable, take the URL out of the code, or choose with --url"
        )


def _check_prefix_variable(app: App) -> None:
    named = os.environ.get("ASYNCQUEUE_PREFIX", "").strip()
    if named and named != (own := state_of(app).client.options.prefix):
        raise ConfigurationError(
            f"ASYNCQUEUE_PREFIX is {named!r}, but the app's code has the prefix {own!r}; "
            "unset the variable, take the prefix out of the code, or choose with --prefix"
        )


def _configured() -> str | None:
    try:
        settings = tomllib.loads(Path("pyproject.toml").read_text("utf-8-sig"))
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"cannot read pyproject.toml: {error}") from None
    match settings:
        case {"tool": {"asyncqueue": {"app": str(name)}}}:
            return name
        case {"tool": {"asyncqueue": {"app": _}}}:
            raise ConfigurationError('[tool.asyncqueue] app must be text, such as "tasks:app"')
    return None


def _named(name: str) -> App:
    match = re.fullmatch(r"(.+?)(?::([\w.]+))?", name.strip())
    if match is None or "://" in name:
        raise ConfigurationError("name the app as module:app; a store's URL goes after --url")
    source, attribute = match.groups()
    module = _import(_module_name(source))
    if attribute is None:
        if app := _only_app(module):
            return app
        # Celery's `-A proj` means the app in proj/celery.py.
        if hasattr(module, "__path__") and find_spec(inner := f"{module.__name__}.celery"):
            return _named(inner)
        raise ConfigurationError(f"module {module.__name__!r} has no App")
    value: object = module
    try:
        for part in attribute.split("."):
            value = getattr(value, part)
    except AttributeError:
        problem = f"module {module.__name__!r} has no {attribute!r}"
    else:
        if app := _as_app(value):
            return app
        problem = f"{name} is a {type(value).__name__}, not an asyncqueue App"
    others = " or ".join(_apps(module).values())
    raise ConfigurationError(f"{problem}; did you mean {others}?" if others else problem)


def _module_name(source: str) -> str:
    """Tasks are named after their module, so a file gets the name that `import` would give it."""
    path = Path(source)
    if path.suffix != ".py" and path.name == source:
        return source
    if not path.exists():
        raise ConfigurationError(f"cannot find the app: there is no file {source}")
    path = Path(os.path.abspath(path)).with_suffix("")
    root = path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    sys.path.insert(0, str(root))
    return ".".join(path.relative_to(root).parts).removesuffix(".__init__")


def _usual(thorough: bool) -> App | None:
    sources = {
        name: path.read_bytes()
        for name in _USUAL
        for path in (Path(f"{name}.py"), Path(name, "__init__.py"))
        if path.is_file()
    }
    likely = [name for name, source in sources.items() if _USES_US.search(source)]
    # Read rather than imported: a second file may be a script that does its work on import.
    makers = [name for name in likely if _MAKES_APP.search(sources[name])]
    if len(makers) > 1:
        raise ConfigurationError(
            f"{' and '.join(f'{name}.py' for name in makers)} each make an App; "
            "name the one to use as module:app"
        )
    for name in dict.fromkeys([*likely, *(sources if thorough else ())]):
        if app := _only_app(_import(name)):
            return app
    return None


def _import(name: str) -> ModuleType:
    if not all(name.split(".")) or ":" in name:
        raise ConfigurationError(f"cannot read {name!r} as a module; name the app as module:app")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports isn't
        raise ConfigurationError(
            f"cannot find the app: no module {name!r} in {os.getcwd()} or on the Python path"
        ) from None
    except AsyncQueueError as error:
        ours = (str(Path(__file__).parents[1]) + os.sep, "<frozen")
        frames = traceback.extract_tb(error.__traceback__)
        places = [f" ({f.filename}:{f.lineno})" for f in frames if not f.filename.startswith(ours)]
        raise ConfigurationError(f"{error}{places[-1]}") from None


def _as_app(value: Any) -> App | None:
    """The value if it is an App, or else the App that it holds.

    A holder has an attribute `asyncqueue`, or a method `load_asyncqueue` if it must first import
    its tasks.
    """
    # `isinstance` and `hasattr` would wake lazy proxies, such as Django's settings.
    if inspect.getattr_static(type(value), "load_asyncqueue", None) is not None:
        value = value.load_asyncqueue()
    elif inspect.getattr_static(value, "asyncqueue", None) is not None:
        value = value.asyncqueue
    return value if issubclass(type(value), App) else None


def _apps(module: ModuleType) -> dict[App, str]:
    return {
        app: f"{module.__name__}:{name}"
        for name, value in list(vars(module).items())  # loading an app may import submodules
        if (app := _as_app(value))
    }


def _only_app(module: ModuleType) -> App | None:
    apps = _apps(module)
    if len(apps) > 1:
        raise ConfigurationError(f"there are several apps; choose {' or '.join(apps.values())}")
    return next(iter(apps), None)

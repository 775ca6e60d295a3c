"""Prints, as JSON, what the asyncqueue that it imports offers to programs and people."""

import dataclasses
import inspect
import json
import typing
from importlib import import_module
from importlib.util import find_spec

import click
from starlette.routing import Mount

import asyncqueue

PACKAGES = ["", ".testing", ".dashboard", ".telemetry", ".worker", ".errors", ".workflows"]
# These are handed out, and were never made by programs.
HANDLES = {
    "BatchTask",
    "Call",
    "Enqueuer",
    "Job",
    "JobContext",
    "Limiter",
    "Queue",
    "Step",
    "SyncTask",
    "Task",
}
PROTOCOLS = {"__aenter__", "__call__", "__enter__"}


def parameters(function):
    """Each parameter's position, whether it has a keyword, and its default."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return {}
    found = {}
    for position, (name, each) in enumerate(signature.parameters.items()):
        if each.kind is each.VAR_KEYWORD and "Unpack" in str(each.annotation):
            namespace = inspect.unwrap(function).__globals__
            (keywords,) = typing.get_args(eval(each.annotation, namespace))
            found |= {key: [None, True, "None"] for key in keywords.__annotations__}
        elif each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            found[name] = [
                None if each.kind is each.KEYWORD_ONLY else position,
                each.kind is not each.POSITIONAL_ONLY,
                None if each.default is each.empty else repr(each.default),
            ]
    return found


def names(path, value):
    if not isinstance(value, type):
        yield path, parameters(value) if inspect.isfunction(value) else {}
        return
    yield path, {} if value.__name__ in HANDLES else parameters(value)
    for base in value.__mro__[1:]:
        if base.__name__ in asyncqueue.__all__ or base.__module__ == "builtins":
            yield f"{path} is a {base.__name__}", {}
    fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for name in {*dir(value), *fields}:
        if not name.startswith("_") or name in PROTOCOLS:
            member = getattr(value, name, None)
            kind = "await " if inspect.iscoroutinefunction(member) else ""
            yield f"{kind}{path}.{name}", parameters(member) if inspect.isfunction(member) else {}


def public_names():
    for package in PACKAGES:
        if not find_spec(f"asyncqueue{package}"):
            continue
        module = import_module(f"asyncqueue{package}")
        errors = (name for name in asyncqueue.__all__ if hasattr(module, name))
        for name in getattr(module, "__all__", errors):
            yield from names(f"asyncqueue{package}.{name}", getattr(module, name))
    app = asyncqueue.App("memory://")
    task = app.task(name="task")(lambda: None)
    for path, value in {"task": task, "job": task.job("1"), "queue": app.queue()}.items():
        yield from ((f"{path}.{name}", {}) for name in dir(value) if not name.startswith("_"))


READ_BY_APP = ("ASYNCQUEUE_URL", "ASYNCQUEUE_PREFIX")
"""Every command gets these through `App()`, whether or not it declares them."""


def commands(command, context):
    for parameter in command.params:
        for flag in [*parameter.opts, *parameter.secondary_opts]:
            argument = isinstance(parameter, click.Argument)
            yield f"{context.command_path} {'<argument>' if argument else flag}", {}
        if parameter.envvar and parameter.envvar not in READ_BY_APP:
            yield f"{context.command_path} ${parameter.envvar}", {}
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            child = command.get_command(context, name)
            yield f"{context.command_path} {name}", {}
            yield from commands(child, click.Context(child, context, name))


def routes(app, prefix=""):
    while not hasattr(app, "routes") and (inner := getattr(app, "app", getattr(app, "_app", None))):
        app = inner
    for route in getattr(app, "routes", ()):
        if isinstance(route, Mount):
            yield f"mount {prefix}{route.path}", {}
            yield from routes(route.app, prefix + route.path)
        else:
            yield from ((f"{method} {prefix}{route.path}", {}) for method in route.methods or ())


def surface():
    cli, dashboard = import_module("asyncqueue.cli"), import_module("asyncqueue.dashboard")
    group = next(value for value in vars(cli).values() if isinstance(value, click.Group))
    return dict(
        [
            *public_names(),
            *commands(group, click.Context(group, info_name="asyncqueue")),
            *routes(dashboard.create_dashboard(asyncqueue.App("memory://"), auth=bool)),
        ]
    )


if __name__ == "__main__":
    print(json.dumps({"file": asyncqueue.__file__, "surface": surface()}))

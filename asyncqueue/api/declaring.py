"""From a function and a decorator's options to a task's definition."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from asyncqueue.api.definition import BatchPolicy, TaskDefinition, WorkflowPolicy
from asyncqueue.api.options import Options
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values import checks, signatures
from asyncqueue.values.checks import Duration
from asyncqueue.values.codec import Codec
from asyncqueue.values.model import JobInfo
from asyncqueue.values.retry import Requeue, Retry

MAX_HISTORY = 64 << 20
HOOK_PREFIX = "on_failure:"


class CommonOptions(TypedDict, total=False):
    name: str | None
    """By default the module and the function, as in `billing.tasks.charge`."""
    queue: str | None
    priority: int | None
    timeout: Duration | None
    retry: Retry | Requeue | None
    keep: Duration | None
    """How long a completed or cancelled job is kept."""
    keep_failed: Duration | None
    """How long a failed job is kept; by default, until someone deletes it."""


class TaskOptions(CommonOptions, total=False):
    """The keywords of `@app.task`."""

    isolate: bool
    """Run each attempt in a child process, which a timeout or a cancel kills."""
    max_memory: int | str | None
    """With `isolate`, the most memory that the child may use: bytes, or such as "1GB"."""


class WorkflowOptions(CommonOptions, total=False):
    """The keywords of `@app.workflow`."""

    max_history: int | str
    """The most that a run's history may hold: bytes, or such as "64MB", which is the default."""


class Declared:
    """What a decorator has made of a function."""

    name: str


def define_task(function: Callable[..., Any], options: TaskOptions) -> TaskDefinition:
    return _define(function, options, TaskOptions)


def define_batch(
    function: Callable[..., Any], options: TaskOptions, size: int, wait: Duration
) -> TaskDefinition:
    definition = _define(function, options, TaskOptions, batch=True)
    definition.batch = BatchPolicy(
        size=checks.integer("a batch's size", size, 1, BATCH), wait=checks.seconds("wait", wait)
    )
    definition.options = replace(definition.options, batch=True)
    return definition


def define_workflow(function: Callable[..., Any], options: WorkflowOptions) -> TaskDefinition:
    definition = _define(function, options, WorkflowOptions)
    if not definition.is_async:
        raise ConfigurationError(
            f"{definition.name}() must be an `async def` to be a workflow; its steps may be plain"
        )
    limit = checks.size("max_history", options.get("max_history", MAX_HISTORY))
    definition.workflow = WorkflowPolicy(max_history=limit)
    definition.options = replace(definition.options, workflow=True)
    return definition


def define_hook(function: Callable[..., Any]) -> TaskDefinition:
    """An `on_failure` hook, which workers run as a task."""
    _check_function(function)
    name = HOOK_PREFIX + name_of(function)
    definition = _define(function, {"name": name}, CommonOptions)
    definition.codec = Codec(name, _hook_shape)
    definition.is_hook = True
    try:
        checks.signature(function).bind_partial(None)
    except TypeError:
        raise ConfigurationError(
            f"{name_of(function)}() must take the failed job, as in `def alert(job: JobInfo)`"
        ) from None
    return definition


def _hook_shape(job: JobInfo, /) -> None:
    """What travels to a hook, however the hook names or annotates it."""


def _define(
    function: Callable[..., Any], options: CommonOptions, known: type, *, batch: bool = False
) -> TaskDefinition:
    _check_function(function)
    for key in options.keys() - known.__annotations__.keys():
        raise ConfigurationError(
            f"unknown task option {key!r}; there are {', '.join(known.__annotations__)}"
        )
    name = options.get("name")
    name = checks.name("a task's name", name_of(function) if name is None else name)
    definition = TaskDefinition(
        name=name,
        function=function,
        is_async=signatures.is_async(function),
        codec=Codec(name, function, batch=batch),
        options=Options().merge(
            {"queue": options.get("queue"), "priority": options.get("priority")}
        ),
        retry=Retry(),
        given=frozenset(options),
    )
    _configure(definition, options)
    if inspect.isfunction(function):
        _refuse_method(function)
    return definition


def apply_defaults(definition: TaskDefinition, defaults: Mapping[str, Any]) -> None:
    """Fill in the options that the task's decorator left out."""
    options = {name: value for name, value in defaults.items() if name not in definition.given}
    if definition.workflow is not None:
        options.pop("isolate", None)
    if not options.get("isolate", definition.isolate):
        options.pop("max_memory", None)
    _configure(definition, options)


def _configure(definition: TaskDefinition, options: Mapping[str, Any]) -> None:
    """Check and set the options that say how the task's jobs run, and how long they are kept."""
    if (retry := options.get("retry")) is not None:
        if not isinstance(retry, Retry | Requeue):
            raise ConfigurationError(
                f"retry= takes a policy, such as Retry(attempts=3), got {checks.brief(retry)}"
            )
        definition.retry = retry
    if (timeout := options.get("timeout")) is not None:
        definition.timeout = checks.seconds("timeout", timeout, positive=True)
    if (keep := options.get("keep")) is not None:
        definition.keep = checks.seconds("keep", keep)
        definition.options = replace(definition.options, keep=definition.keep)
    if (keep_failed := options.get("keep_failed")) is not None:
        definition.keep_failed = checks.seconds("keep_failed", keep_failed)
    definition.isolate = checks.boolean("isolate", options.get("isolate", definition.isolate))
    if (max_memory := options.get("max_memory")) is not None:
        if not definition.isolate:
            raise ConfigurationError(
                f"{definition.name}(): max_memory= limits a child process, so it needs isolate=True"
            )
        definition.max_memory = checks.size("max_memory", max_memory)


def _check_function(function: Callable[..., Any]) -> None:
    if isinstance(function, Declared):
        raise ConfigurationError(
            f"{function.name!r} is a task already; @app.cron goes above @app.task, or replaces it"
        )
    if not callable(function) or isinstance(function, type):
        raise ConfigurationError(
            f"a task is made from a function, got {checks.brief(function)}; "
            "options go by keyword, as in @app.task(name='send')"
        )
    if signatures.yields(function):
        raise ConfigurationError(f"{signatures.label(function)}() yields, and a task must return")


def _refuse_method(function: Callable[..., Any]) -> None:
    in_class = not function.__qualname__.endswith(f"<locals>.{function.__name__}")
    first = next(iter(checks.signature(function).parameters.values()), None)
    unbound = first and first.name in ("self", "cls") and first.annotation is first.empty
    if unbound and in_class and "." in function.__qualname__:
        raise ConfigurationError(
            f"{function.__qualname__}() is a method, and a job can't carry its instance; "
            f"use a function, or register a bound method: app.task(instance.{function.__name__})"
        )


def name_of(function: Callable[..., Any]) -> str:
    """`module.function`, with the name that the module has when it is imported rather than run."""
    function = signatures.named(function)
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        namespace = vars(sys.modules[module]) if module in sys.modules else {}
        namespace = getattr(inspect.unwrap(function), "__globals__", namespace)
        if spec := namespace.get("__spec__"):
            module = spec.name
        elif file := namespace.get("__file__"):
            path = Path(file).absolute()
            module = path.stem
            while (path := path.parent).name and (path / "__init__.py").exists():
                module = f"{path.name}.{module}"
    return f"{module}.{function.__name__}"

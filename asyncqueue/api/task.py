"""A registered function, and the ways to enqueue it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from asyncqueue.api.call import Call, JobOptions, Options
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.job import Job
from asyncqueue.api.producer import Producer
from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.codec import Codec
from asyncqueue.values.retry import Requeue, Retry

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class TaskOptions(TypedDict, total=False):
    """The keywords of `@app.task`."""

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
    isolate: bool
    """Run each attempt in a child process, which a timeout or a cancel kills."""
    max_memory: int | str | None
    """With `isolate`, the most memory that the child may use: bytes, or such as "1GB"."""


class Enqueuer(Generic[P, R]):
    """A task with options."""

    def __init__(self, definition: TaskDefinition, options: Options) -> None:
        self._definition = definition
        self._options = options

    def options(self, **options: Unpack[JobOptions]) -> Enqueuer[P, R]:
        """The same task with other options for its jobs. The original doesn't change."""
        return Enqueuer(self._definition, self._options.merge(options))

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Check and encode the arguments, for `app.enqueue_many` or `app.schedule`."""
        return Call(self._definition.spec(args, kwargs, self._options))

    async def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Add a job. Once this returns, the store has it."""
        return await self._producer().send_one(self._definition.spec(args, kwargs, self._options))

    def enqueue_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """`enqueue`, for synchronous code in any thread."""
        return self._producer().send_sync([self._definition.spec(args, kwargs, self._options)])[0]

    def job(self, id: str) -> Job[R]:
        """A handle on this task's job with that id."""
        id, decode = checks.name("a job's id", id), self._definition.codec.decode_result
        return Job(self._producer().client, self._options.queue, id, decode)

    def _producer(self) -> Producer:
        if self._definition.producer is None:
            raise ConfigurationError(
                f"task {self._definition.name!r} belongs to no app yet; "
                "call app.include() with its TaskSet"
            )
        return self._definition.producer


class _Setting(Generic[T]):
    """An attribute of a task that is kept in its definition, where workers read it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, task: None, owner: type) -> Self: ...
    @overload
    def __get__(self, task: Enqueuer[..., Any], owner: type) -> T: ...
    def __get__(self, task: Enqueuer[..., Any] | None, owner: type) -> Any:
        return self if task is None else getattr(definition_of(task), self._name)

    def __set__(self, task: Enqueuer[..., Any], value: T) -> None:
        setattr(definition_of(task), self._name, value)


class Task(Enqueuer[P, R]):
    """An async function that can be enqueued. Calling it runs the function, here and now."""

    __name__: str
    retry = _Setting[Retry | Requeue]()
    timeout = _Setting[float | None]()
    keep = _Setting[float | None]()
    keep_failed = _Setting[float | None]()

    def __init__(self, definition: TaskDefinition) -> None:
        super().__init__(definition, definition.options)
        functools.update_wrapper(self, definition.function, updated=())
        if sys.version_info >= (3, 12) and definition.is_async:
            inspect.markcoroutinefunction(self)
        self.name = definition.name
        self.queue = definition.queue

    # `async def`, because that is how frameworks such as Starlette tell what they must await.
    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = await self._definition.function(*args, **kwargs)
        return result

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return self._definition.function.__qualname__

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"


class SyncTask(Task[P, R]):
    """A plain function that can be enqueued. Workers run it in a thread."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:  # type: ignore[override]
        result: R = self._definition.function(*args, **kwargs)
        return result


def definition_of(task: Enqueuer[..., Any]) -> TaskDefinition:
    return task._definition


def define(function: Callable[..., Any], options: TaskOptions) -> TaskDefinition:
    _check_declaration(function, options)
    name, retry = options.get("name"), options.get("retry")
    name = checks.name("a task's name", _name_of(function) if name is None else name)
    keep = checks.optional_seconds("keep", options.get("keep"))
    definition = TaskDefinition(
        name=name,
        function=function,
        is_async=inspect.iscoroutinefunction(function),
        codec=Codec(name, function),
        options=Options(keep=keep).merge(
            {"queue": options.get("queue"), "priority": options.get("priority")}
        ),
        retry=Retry() if retry is None else retry,
        timeout=checks.optional_seconds("timeout", options.get("timeout"), positive=True),
        keep=keep,
        keep_failed=checks.optional_seconds("keep_failed", options.get("keep_failed")),
        isolate=checks.boolean("isolate", options.get("isolate", False)),
    )
    if (max_memory := options.get("max_memory")) is not None:
        if not definition.isolate:
            raise ConfigurationError(
                f"{name}(): max_memory= limits a child process, so it needs isolate=True"
            )
        definition.max_memory = checks.size("max_memory", max_memory)
    _refuse_method(function)
    return definition


def _check_declaration(function: Callable[..., Any], options: TaskOptions) -> None:
    if isinstance(function, Task):
        raise ConfigurationError(
            f"{function.name!r} is a task already; @app.cron goes above @app.task, or replaces it"
        )
    if not inspect.isroutine(function) or not callable(function):
        raise ConfigurationError(
            f"a task is made from a function, got {checks.brief(function)}; "
            "options go by keyword, as in @app.task(name='send')"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{function.__qualname__}() yields, and a task must return")
    known = TaskOptions.__annotations__
    for key in options.keys() - known.keys():
        raise ConfigurationError(f"unknown task option {key!r}; there are {', '.join(known)}")
    if not isinstance(options.get("retry"), Retry | Requeue | None):
        raise ConfigurationError(
            "retry= takes a policy, such as Retry(attempts=3), "
            f"got {checks.brief(options['retry'])}"
        )


def _refuse_method(function: Callable[..., Any]) -> None:
    in_class = not function.__qualname__.endswith(f"<locals>.{function.__name__}")
    first = next(iter(checks.signature(function).parameters.values()), None)
    unbound = first and first.name in ("self", "cls") and first.annotation is first.empty
    if unbound and in_class and "." in function.__qualname__:
        raise ConfigurationError(
            f"{function.__qualname__}() is a method, and a job can't carry its instance; "
            f"use a function, or register a bound method: app.task(instance.{function.__name__})"
        )


def _name_of(function: Callable[..., Any]) -> str:
    """`module.function`, with the name that the module has when it is imported rather than run."""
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

"""Tasks and the schedules declared for them, by name."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import tzinfo
from types import MappingProxyType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

from asyncqueue.api.declaring import (
    CommonOptions,
    TaskOptions,
    WorkflowOptions,
    define_batch,
    define_task,
    define_workflow,
)
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.task import BatchTask, SyncTask, Task, definition_of, wrap
from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks, signatures
from asyncqueue.values.checks import Duration
from asyncqueue.values.cron import CatchUp, Cron

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
OptionsT = TypeVar("OptionsT", bound=CommonOptions)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...  # type: ignore[overload-overlap, unused-ignore]
    @overload
    def __call__(self, function: Callable[P, R], /) -> SyncTask[P, R]: ...


class _WorkflowDecorator(Protocol):
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...


class _BatchDecorator(Protocol):
    @overload
    def __call__(
        self,
        function: Callable[Concatenate[list[T], ...], Coroutine[Any, Any, None] | None],
        /,
    ) -> BatchTask[T, None]: ...
    @overload
    def __call__(
        self,
        function: Callable[Concatenate[list[T], ...], Coroutine[Any, Any, Sequence[R | Exception]]],
        /,
    ) -> BatchTask[T, R]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[list[T], ...], Sequence[R | Exception]], /
    ) -> BatchTask[T, R]: ...


class TaskSet:
    """Tasks declared apart from an app, for `app.include()`. `queue` is their default queue."""

    def __init__(self, *, queue: str = "default") -> None:
        self._queue = checks.name("a queue's name", queue)
        self._tasks: dict[str, Task[..., Any]] = {}
        self._crons: dict[str, tuple[Cron, Task[..., Any]]] = {}
        self._parent: TaskSet | None = None

    @property
    def tasks(self) -> Mapping[str, Task[..., Any]]:
        """The tasks, by name."""
        return MappingProxyType(self._tasks)

    @overload
    def task(  # type: ignore[overload-overlap, unused-ignore]
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> Task[P, R]: ...
    @overload
    def task(
        self, function: Callable[P, R], /, **options: Unpack[TaskOptions]
    ) -> SyncTask[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> _Decorator: ...
    def task(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]
    ) -> Any:
        """Register a function as a task: `@app.task`, or `@app.task(queue="mail", timeout=30)`."""
        if function is None:
            return lambda function: self.task(function, **options)
        return self._declare(define_task(function, self._with_queue(options)))

    @overload
    def workflow(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[WorkflowOptions]
    ) -> Task[P, R]: ...
    @overload
    def workflow(self, /, **options: Unpack[WorkflowOptions]) -> _WorkflowDecorator: ...
    def workflow(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[WorkflowOptions]
    ) -> Any:
        """Register an async function as a task whose steps, sleeps, signals and children are
        recorded, so that it resumes where it was. See `asyncqueue.workflows`."""
        if function is None:
            return lambda function: self.workflow(function, **options)
        return self._declare(define_workflow(function, self._with_queue(options)))

    def batch(
        self, /, *, size: int, wait: Duration = 0, **options: Unpack[TaskOptions]
    ) -> _BatchDecorator:
        """Register a function that takes a list of up to `size` items, each of them a job.

        A batch that isn't full waits up to `wait` for more. The function returns None, or a result
        for each item; an exception in an item's place is that job's failure.
        """

        def declare(function: Callable[..., Any]) -> Task[..., Any]:
            return self._declare(define_batch(function, self._with_queue(options), size, wait))

        return cast(_BatchDecorator, declare)

    def cron(
        self,
        expression: str | None = None,
        /,
        *,
        every: Duration | None = None,
        tz: str | tzinfo = "UTC",
        catch_up: CatchUp = "once",
        overlap: bool = True,
        id: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> _Decorator:
        """Run a function, or a task, on a schedule. See `Cron`. `id` defaults to its name."""
        cron = Cron(expression, every=every, tz=tz, catch_up=catch_up, overlap=overlap)

        def declare(function: Callable[..., Any]) -> Task[..., Any]:
            if isinstance(function, Task) and options:
                raise ConfigurationError(f"give the options of {function.name!r} to @app.task")
            if not callable(function) or isinstance(function, type):
                raise ConfigurationError(
                    f"a cron task is made from a function, got {checks.brief(function)}"
                )
            handler = definition_of(function).function if isinstance(function, Task) else function
            name = signatures.label(handler)
            if required := signatures.Signature(name, handler).required():
                raise ConfigurationError(
                    f"a cron task is called without arguments, and {name}() is missing a required "
                    f"argument: {required[0]!r}; to pass some, use app.schedule()"
                )
            task = function if isinstance(function, Task) else self.task(function, **options)
            key = checks.name("a schedule's id", task.name if id is None else id)
            self._add({}, {key: (cron, task)})
            return task

        return cast(_Decorator, declare)

    def include(self, tasks: TaskSet) -> None:
        """Take in a set's tasks and schedules, and those that it gets later."""
        if type(tasks) is not TaskSet or tasks is self:
            raise ConfigurationError(f"include() takes another TaskSet, got {checks.brief(tasks)}")
        if tasks._parent is self:
            return
        if tasks._parent is not None:
            raise ConfigurationError(
                "this TaskSet is already included elsewhere, and a task enqueues to one app"
            )
        self._add(tasks._tasks, tasks._crons)
        tasks._parent = self

    def _with_queue(self, options: OptionsT) -> OptionsT:
        if options.get("queue") is None:
            options["queue"] = self._queue
        return options

    def _declare(self, definition: TaskDefinition) -> Task[..., Any]:
        task = wrap(definition)
        self._add({task.name: task}, {})
        return task

    def _add(
        self, tasks: dict[str, Task[..., Any]], crons: dict[str, tuple[Cron, Task[..., Any]]]
    ) -> None:
        for name in tasks.keys() & self._tasks.keys():
            raise ConfigurationError(f"two tasks are named {name!r}; give one another name=")
        for key in crons.keys() & self._crons.keys():
            raise ConfigurationError(f"two schedules have the id {key!r}; give one another id=")
        if self._parent is not None:
            self._parent._add(tasks, crons)
        self._tasks.update(tasks)
        self._crons.update(crons)

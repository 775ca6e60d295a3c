"""A registered function, and the ways to enqueue it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from asyncqueue.api.call import Call
from asyncqueue.api.declaring import Declared, apply_defaults, define_hook
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.dependencies import inject
from asyncqueue.api.job import Job
from asyncqueue.api.options import JobOptions, Options
from asyncqueue.api.spec import JobAddress, JobSpec
from asyncqueue.api.state import AppState, Membership
from asyncqueue.values import checks, signatures
from asyncqueue.values.retry import Requeue, Retry
from asyncqueue.values.sizes import LARGEST

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Hook = TypeVar("Hook", bound=Callable[..., Any])


class Enqueuer(Generic[P, R]):
    """A task with options."""

    def __init__(
        self, definition: TaskDefinition, options: Options, membership: Membership
    ) -> None:
        self._definition = definition
        self._options = options
        self._membership = membership

    def options(self, **options: Unpack[JobOptions]) -> Enqueuer[P, R]:
        """The same task with other options for its jobs. The original doesn't change."""
        return Enqueuer(self._definition, self._options.merge(options), self._membership)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Check and encode the arguments, for `app.enqueue_many` or `app.schedule`."""
        return Call(self._spec(args, kwargs), self._membership)

    async def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Add a job. Once this returns, the store has it."""
        app, spec = self._membership.require(), self._spec(args, kwargs)
        return Job(app, await app.producer.send_one(spec), spec.decode)

    def enqueue_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """`enqueue`, for synchronous code in any thread."""
        app, spec = self._membership.require(), self._spec(args, kwargs)
        return Job(app, app.producer.send_sync([spec])[0], spec.decode)

    def job(self, id: str) -> Job[R]:
        """A handle on this task's job with that id. It never finds another task's."""
        id, task = checks.name("a job's id", id), self._definition
        app = self._membership.require()
        address = JobAddress(self._options.queue, id, task.name, b"")
        return Job(app, address, task.codec.decode_result)

    def _spec(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JobSpec:
        app = self._membership.app
        limit = LARGEST if app is None else app.producer.max_payload
        return self._definition.spec(args, kwargs, self._options, limit)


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


class Task(Enqueuer[P, R], Declared):
    """An async function that can be enqueued. Calling it runs the function, here and now."""

    __name__: str
    retry = _Setting[Retry | Requeue]()
    timeout = _Setting[float | None]()
    keep = _Setting[float | None]()
    keep_failed = _Setting[float | None]()

    def __init__(self, definition: TaskDefinition) -> None:
        super().__init__(definition, definition.options, Membership(definition.name))
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = signatures.named(definition.function).__name__
        if sys.version_info >= (3, 12) and definition.is_async:
            inspect.markcoroutinefunction(self)
        self.name = definition.name
        self.queue = definition.queue

    # `async def`, because that is how frameworks such as Starlette tell what they must await.
    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = await self._direct(args, kwargs)
        return result

    def on_failure(self, hook: Hook, /) -> Hook:
        """Run `hook(job: JobInfo)`, as a job, for each of this task's jobs that becomes failed."""
        definition, added = self._definition, define_hook(hook)
        if app := self._membership.app:
            added = app.register_hook(added)
        if all(each.function != hook for each in definition.failure_hooks):
            definition.failure_hooks.append(added)
        return hook

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return str(signatures.named(self._definition.function).__qualname__)

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"

    def _direct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the function, with the dependencies that the caller hasn't passed."""
        app = self._membership.app
        function = inject(self._definition.function, app.overrides if app else {})
        return function(*args, **kwargs)


class SyncTask(Task[P, R]):
    """A plain function that can be enqueued. Workers run it in a thread."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:  # type: ignore[override]
        result: R = self._direct(args, kwargs)
        return result


class BatchTask(Task[[T], R]):
    """A function of many items, each enqueued as a job. Calling it takes the list, as written."""

    def __call__(self, items: list[T], /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._direct((items, *args), kwargs)


def definition_of(task: Enqueuer[..., Any]) -> TaskDefinition:
    return task._definition


def register(task: Task[..., Any], app: AppState) -> None:
    apply_defaults(task._definition, app.task_defaults)
    task._options, task._membership.app = task._definition.options, app
    app.register(task._definition)


def wrap(definition: TaskDefinition) -> Task[..., Any]:
    if definition.batch is not None:
        return BatchTask(definition)
    return Task(definition) if definition.is_async else SyncTask(definition)

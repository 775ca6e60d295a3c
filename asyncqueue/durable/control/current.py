"""How a workflow takes over the calls that its code makes to this library."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import StoredJob

P = ParamSpec("P")
R = TypeVar("R")

StepMiddleware = Callable[[str, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Runs around each attempt of the named step."""
Release = Callable[[], Awaitable[None]]
Acquire = Callable[[float | None, bool], Awaitable[Release]]
"""Takes a limiter's place within a timeout, or raises `TimeoutError`. The flag says that the cost
was paid before a suspension, so that only the place is needed."""


class Durable(Protocol):
    """A running workflow, as the library's lower layers see it."""

    async def enqueue(self, specs: Sequence[Any]) -> list[Any]:
        """Add a job for each `JobSpec`, once however often the workflow replays."""

    async def result(
        self, queue: str, id: str, decode: Callable[[bytes], Any], timeout: float | None
    ) -> Any:
        """Wait for a job, holding nothing meanwhile."""

    async def record(
        self, method: Callable[..., Awaitable[Any]], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """See `recorded`."""

    def report(self, progress: bytes) -> None:
        """Store the job's progress, unless a replay has reported it before."""

    def limited(
        self, name: str, timeout: float | None, acquire: Acquire
    ) -> AbstractAsyncContextManager[None]:
        """Hold a place of the named limiter. `acquire` is called on the worker's event loop."""

    def busy(self) -> AbstractContextManager[None]:
        """See the function `busy`."""


DURABLE: ContextVar[Durable | None] = ContextVar("asyncqueue_workflow", default=None)
"""Set while a workflow's own code runs, and unset again inside its steps."""
STEP_COMPLETION: ContextVar[Callable[[bytes], Append] | None] = ContextVar(
    "asyncqueue_step_completion", default=None
)
"""Set inside a workflow's step. Given the step's encoded result, it makes the entry that completes
the step from within the step's own transaction."""
STEP_OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The dependencies that test harnesses replace, for a step that is called outside any workflow and
so belongs to no app."""


@dataclass(kw_only=True, slots=True)
class WorkflowSettings:
    """What tracing and the test harness change in how an app's workflows run."""

    step_middleware: StepMiddleware | None = None
    virtual_time: bool = False
    """The store's clock stands still, so no wait ends by itself."""
    replay: bool = False
    """Replay after every entry of the history."""


class Runtime:
    """What `durable.runtime` provides when it is imported, for the layers below it."""

    replay: Callable[[Any, str, StoredJob], Awaitable[None]]
    """Replays a job of an app, given as its `AppState`, in the named queue."""


runtime = Runtime()


def recorded(method: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Coroutine[Any, Any, R]]:
    """Makes a call of an async method in a workflow's own code an entry of its history.

    The result is stored by the return annotation, and so is an error of this library. The call is
    known by the method's name, its arguments and the `repr` of its object.
    """

    @functools.wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if (workflow := DURABLE.get()) is None:
            return await method(*args, **kwargs)
        result: R = await workflow.record(method, args, kwargs)
        return result

    return call


class NotDurable(ConfigurationError):
    """A workflow's own code did something that a replay could not repeat."""

    def __init__(self, what: str) -> None:
        super().__init__(what)

    def __str__(self) -> str:
        return f"{self.args[0]} can't be replayed in a workflow's own code; move it into a step"


def refuse_in_workflow(what: str) -> None:
    if DURABLE.get() is not None:
        raise NotDurable(what)


def busy() -> AbstractContextManager[None]:
    """Wraps a wait that isn't durable, so that no workflow is suspended in the middle of it."""
    workflow = DURABLE.get()
    return nullcontext() if workflow is None else workflow.busy()

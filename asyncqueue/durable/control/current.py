"""How a workflow takes over the calls that its code makes to this library."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import StoredJob

StepMiddleware = Callable[[str, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Runs around each attempt of the named step."""
Release = Callable[[], Awaitable[None]]
Acquire = Callable[[float | None, bool], Awaitable[Release]]
"""Takes a limiter's place within a timeout, or raises `TimeoutError`. The flag says that the cost
was paid before a suspension, so that only the place is needed."""


class Durable(Protocol):
    """A running workflow, as the library's lower layers see it."""

    @property
    def replaying(self) -> bool:
        """Whether an earlier attempt has already run the code that is running now."""

    async def enqueue(self, specs: Sequence[Any]) -> Sequence[Any]:
        """Add a job for each `JobSpec`, once however often the workflow replays. Answers each with
        a `JobAddress`."""

    async def result(
        self,
        queue: str,
        id: str,
        decode: Callable[[bytes], Any],
        timeout: float | None,
        task: str | None = None,
    ) -> Any:
        """Wait for a job, holding nothing meanwhile. With `task`, the job must be that task's."""

    async def record(
        self, name: str, arguments: object, call: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        """Make a request on the worker's event loop, and answer replays from the history. The call
        is known by its name and by `arguments`, which is JSON data."""

    def report(self, progress: bytes) -> None:
        """Store the job's progress, unless a replay has reported it before."""

    def write(self, stream: str, keep_last: int | None, item: bytes) -> None:
        """Add an encoded item to one of the job's streams, once however often it replays."""

    def limited(
        self, name: str, timeout: float | None, acquire: Acquire
    ) -> AbstractAsyncContextManager[None]:
        """Hold a place of the named limiter. `acquire` is called on the worker's event loop."""


DURABLE: ContextVar[Durable | None] = ContextVar("asyncqueue_workflow", default=None)
"""Set while a workflow's own code runs, and unset again inside its steps."""
STEP_OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The dependencies that test harnesses replace, for a step that is called outside any workflow and
so belongs to no app."""


class VirtualClock(Protocol):
    """The clock of a test harness's store."""

    watching: int
    """How many workflows watch their own journals, and so aren't waiting for another job."""

    @property
    def now(self) -> int: ...

    def advance(self, ms: int) -> None: ...


@dataclass(kw_only=True, slots=True)
class WorkflowSettings:
    """What tracing and the test harness change in how an app's workflows run."""

    step_middleware: StepMiddleware | None = None
    clock: VirtualClock | None = None
    replay: bool = False
    """Replay after every entry of the history."""

    @property
    def virtual_time(self) -> bool:
        """Whether the store's clock stands still, so that no wait ends by itself."""
        return self.clock is not None


class Runtime:
    """What `durable.runtime` provides when it is imported, for the layers below it."""

    replay: Callable[[Any, str, StoredJob], Awaitable[None]]
    """Replays a job of an app, given as its `AppState`, in the named queue."""


runtime = Runtime()


class NotDurable(ConfigurationError):
    """A workflow's own code did something that a replay could not repeat."""

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(what, advice)

    def __str__(self) -> str:
        what, advice = self.args
        ways = f"{advice}, or move it into a step" if advice else "move it into a step"
        return f"{what} can't be replayed in a workflow's own code; {ways}"


def refuse_in_workflow(what: str, advice: str = "") -> None:
    if DURABLE.get() is not None:
        raise NotDurable(what, advice)

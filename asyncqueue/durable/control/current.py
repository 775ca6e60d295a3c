"""How a workflow takes over the enqueues and waits of the code that it runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from asyncqueue.api.call import JobSpec
    from asyncqueue.api.job import Job

StepMiddleware = Callable[[str, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Runs around each attempt of the named step."""


class Durable(Protocol):
    async def enqueue(self, specs: Sequence[JobSpec]) -> list[Job[Any]]:
        """Add the jobs once, however often the workflow replays."""

    async def result(
        self, queue: str, id: str, decode: Callable[[bytes], Any], timeout: float | None
    ) -> Any:
        """Wait for a job, holding nothing meanwhile."""

    def busy(self) -> AbstractContextManager[None]:
        """See the function `busy`."""


DURABLE: ContextVar[Durable | None] = ContextVar("asyncqueue_workflow", default=None)
"""Set while a workflow's own code runs, and unset again inside its steps."""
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


def busy() -> AbstractContextManager[None]:
    """Wraps a wait that isn't durable, so that no workflow is suspended in the middle of it."""
    workflow = DURABLE.get()
    return nullcontext() if workflow is None else workflow.busy()

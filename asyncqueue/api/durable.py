"""How a workflow takes over the enqueues and waits of the code that it runs."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from asyncqueue.api.call import JobSpec
    from asyncqueue.api.job import Job


class Durable(Protocol):
    async def enqueue(self, specs: Sequence[JobSpec]) -> list[Job[Any]]:
        """Add the jobs once, however often the workflow replays."""

    async def result(self, job: Job[Any], timeout: float | None) -> Any:
        """Wait for a job, holding nothing meanwhile."""


DURABLE: ContextVar[Durable | None] = ContextVar("asyncqueue_workflow", default=None)
"""Set while a workflow's own code runs, and unset again inside its steps."""

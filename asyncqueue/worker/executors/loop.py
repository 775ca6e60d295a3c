"""Runs an `async def` handler on the worker's own event loop."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from asyncqueue.api.definition import TaskDefinition

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt


class LoopExecutor:
    def run(
        self, attempt: Attempt, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        running: Awaitable[Any] = task.function(*args, **kwargs)
        return running

"""Runs an `async def` handler on the worker's own event loop."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.worker.executors.base import Caller


class LoopExecutor:
    def call(
        self, caller: Caller, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        running: Awaitable[Any] = task.function(*args, **kwargs)
        return running

    def release(self) -> None:
        pass

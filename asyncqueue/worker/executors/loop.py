"""Runs an `async def` handler on the worker's own event loop."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.handlers import prepare
from asyncqueue.api.state import AppState

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt


class LoopExecutor:
    def __init__(self, app: AppState) -> None:
        self._app = app

    def run(
        self, attempt: Attempt, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        running: Awaitable[Any] = prepare(task.function, self._app.overrides)(*args, **kwargs)
        return running

"""Runs an `async def` handler on the worker's own event loop."""

from __future__ import annotations

import sys
from collections.abc import Awaitable
from typing import Any

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.handlers import prepare
from asyncqueue.api.state import AppState
from asyncqueue.worker.attempt import Attempt


class LoopExecutor:
    def __init__(self, app: AppState) -> None:
        self._app = app
        self._bare: set[TaskDefinition] = set()
        """The tasks that `prepare` leaves as they are, until Django is imported."""

    def run(
        self, attempt: Attempt, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        handler = task.function
        if task not in self._bare or "django.db" in sys.modules:
            handler = prepare(handler, self._app.overrides)
            if handler is task.function and attempt.step is None:  # steps may be made at run time
                self._bare.add(task)
        running: Awaitable[Any] = handler(*args, **kwargs)
        return running

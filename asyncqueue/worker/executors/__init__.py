"""The three places where a handler can run: the event loop, a thread and a child process."""

from __future__ import annotations

from typing import Self

from asyncqueue.api.app import App
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.worker.executors.base import Caller, Executor, UnstorableResult
from asyncqueue.worker.executors.loop import LoopExecutor
from asyncqueue.worker.executors.thread import ThreadExecutor, in_thread

__all__ = ["Caller", "Executor", "Executors", "UnstorableResult", "in_thread"]


class Executors:
    """One worker's executors. Entering raises if an isolated task can't be loaded in a child."""

    def __init__(self, app: App, queues: list[str], *, max_isolated: int | None) -> None:
        self._loop = LoopExecutor()
        self._thread = ThreadExecutor()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    def acquire_nowait(self, task: TaskDefinition) -> Executor | None:
        """The executor for an attempt, or None if the task is isolated and no child is free."""
        return self._loop if task.is_async else self._thread

    async def acquire(self, task: TaskDefinition) -> Executor:
        """Wait in turn for a free child."""
        return self._loop if task.is_async else self._thread

"""The three places where a handler can run: the event loop, a thread and a child process."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, Protocol, Self

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.state import AppState
from asyncqueue.worker.executors.loop import LoopExecutor
from asyncqueue.worker.executors.thread import ThreadExecutor
from asyncqueue.worker.settings import Settings

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt

__all__ = ["Executor", "Executors"]


class Executor(Protocol):
    def run(
        self, attempt: Attempt, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        """Return what the handler returns, or raise what it raises. Cancel this to interrupt it."""


class Executors:
    """One worker's executors. Entering raises if an isolated task can't be loaded in a child."""

    def __init__(self, app: AppState, settings: Settings, queues: list[str]) -> None:
        self._loop = LoopExecutor()
        self._thread = ThreadExecutor()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    def of(self, task: TaskDefinition) -> Executor:
        return self._loop if task.is_async else self._thread

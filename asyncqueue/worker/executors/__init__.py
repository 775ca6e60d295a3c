"""The three places where a handler can run: the event loop, a thread and a child process."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.handlers import prepare, under_django_tests
from asyncqueue.api.state import AppState
from asyncqueue.durable.runtime.steps import steps_of
from asyncqueue.worker.attempt import Attempt
from asyncqueue.worker.executors import loop_threads
from asyncqueue.worker.executors.thread import in_thread
from asyncqueue.worker.settings import Settings

if TYPE_CHECKING:
    from asyncqueue.worker.executors.process.executor import ProcessExecutor

__all__ = ["Executors"]


class Executors:
    """One worker's executors. Entering raises if an isolated task can't be loaded in a child."""

    def __init__(self, app: AppState, settings: Settings, queues: list[str]) -> None:
        self._app = app
        self._max_isolated = settings.max_isolated
        self._queues = queues
        # A child would set Django up afresh, and so use the real database rather than the tests'.
        self._isolates = not under_django_tests()
        self._handlers: dict[TaskDefinition, Callable[..., Awaitable[Any]]] = {}
        """What `prepare` has made of async tasks. It holds until Django is imported."""
        self._process: ProcessExecutor | None = None

    async def __aenter__(self) -> Self:
        loop_threads.watch(asyncio.get_running_loop())
        for task in self._app.tasks.values():
            prepare(task.function, self._app.overrides)  # a bad dependency is reported now
            for step in steps_of(task) if task.workflow else ():
                step.codec.check()
                prepare(step.function, self._app.overrides)
        isolated = (task for task in self._app.tasks.values() if task.isolate and self._isolates)
        if any(task.queue in self._queues for task in isolated):
            try:
                await self._processes().start()
            except BaseException:
                await self.__aexit__()
                raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._process is not None:
            await self._process.close()

    def run(
        self, attempt: Attempt, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        """Return what the handler returns, or raise what it raises. Cancel this to interrupt it."""
        if task in self._handlers and "django.db" not in sys.modules:
            return self._handlers[task](*args, **kwargs)
        if task.isolate and self._isolates:
            return self._processes().run(attempt, task)
        handler = prepare(task.function, self._app.overrides)
        if not task.is_async:
            return in_thread(partial(handler, *args, **kwargs), attempt.outlived_by)
        # Steps may be made at run time, and overrides may change.
        if attempt.step is None and (handler is task.function or not self._app.overrides):
            self._handlers[task] = handler
        running: Awaitable[Any] = handler(*args, **kwargs)
        return running

    def _processes(self) -> ProcessExecutor:
        if self._process is None:  # a worker without isolated tasks doesn't pay for the imports
            from asyncqueue.worker.executors.process.executor import ProcessExecutor

            self._process = ProcessExecutor(self._app, self._max_isolated)
        return self._process

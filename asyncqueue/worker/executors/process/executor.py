"""Runs one attempt in a child: wait for one, send the job, watch its memory, read the reply."""

from __future__ import annotations

import asyncio
import itertools
import os
import sys
from typing import Any

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.state import AppState
from asyncqueue.errors import AsyncQueueError, ConfigurationError, MemoryLimitExceeded, ProcessDied
from asyncqueue.logs import log
from asyncqueue.worker import outcomes
from asyncqueue.worker.attempt import Attempt
from asyncqueue.worker.executors.process import errors
from asyncqueue.worker.executors.process.child import Child
from asyncqueue.worker.executors.process.loading import IN_CHILD
from asyncqueue.worker.executors.process.messages import Raised, Reply, Request
from asyncqueue.worker.executors.process.pool import Pool

_MEMORY_POLL = 0.02
_POLLS_PER_SCAN = 10
"""Finding what a child has started costs far more than reading its own size."""


class ProcessExecutor:
    def __init__(self, app: AppState, size: int) -> None:
        if sys.platform == "win32":
            raise ConfigurationError("isolate=True needs Linux, macOS or another POSIX system")
        if os.environ.get(IN_CHILD):
            raise ConfigurationError(
                "importing it starts a worker; put that under `if __name__ == '__main__':`"
            )
        self._app = app
        self._pool = Pool(app, size)

    async def start(self) -> None:
        try:
            await self._pool.warm()
        except (Exception, SystemExit) as error:
            failure = outcomes.describe(error)
            problem = failure.message
            if not isinstance(error, AsyncQueueError):
                problem = f"{failure.type}: {problem}"
                log.error("cannot start a child process", exception=failure.traceback.rstrip())
            names = ", ".join(name for name, task in self._app.tasks.items() if task.isolate)
            raise ConfigurationError(
                f"cannot load {names} in a child process, as isolate=True needs: {problem}"
            ) from None

    async def close(self) -> None:
        await self._pool.close()

    async def run(self, attempt: Attempt, task: TaskDefinition) -> Any:
        child = await self._acquire(attempt, task)
        request = Request(attempt.queue, attempt.locks, attempt.meta, attempt.last_attempt)
        child.used = True
        child.services.begin(attempt)
        try:
            if task.max_memory is None:
                reply: Reply = await child.ask(request)
            else:
                reply = await _ask_within(child, request, task.max_memory)
        except BaseException:
            await child.end()  # so that no retry runs beside what is left of this attempt
            await child.services.return_limiter_places()
            raise
        finally:
            child.services.end()
            self._pool.give_back(child)
        if isinstance(reply, Raised):
            raise errors.unpack(reply)
        if isinstance(reply, list):
            return [_decode(task, item) for item in reply]
        return None if reply is None else task.codec.decode_result(reply)

    async def _acquire(self, attempt: Attempt, task: TaskDefinition) -> Child:
        while True:
            if (child := self._pool.take()) is None:
                child = await self._wait_for_child(attempt)
            if task.max_memory is None or not _is_bloated(child, task.max_memory):
                return child
            self._pool.replace(child)

    async def _wait_for_child(self, attempt: Attempt) -> Child:
        """Other queues may use the slot meanwhile."""
        attempt.context.slots.count_queued(1)
        try:
            with attempt.waiting_for_turn():
                return await self._pool.wait(attempt.queue, attempt.claimed)
        finally:
            attempt.context.slots.count_queued(-1)


def _decode(task: TaskDefinition, item: bytes | Raised) -> Any:
    return errors.unpack(item) if isinstance(item, Raised) else task.codec.decode_result(item)


def _is_bloated(child: Child, limit: int) -> bool:
    """Whether earlier jobs left so much behind that this one might be killed for it."""
    room = limit - child.fresh_memory
    return child.used and child.memory() - child.fresh_memory > room / 10


async def _ask_within(child: Child, request: Request, limit: int) -> Reply:
    watch = asyncio.create_task(_kill_above(child, limit))
    try:
        reply: Reply = await child.ask(request)
    except ProcessDied:
        if not watch.done():
            raise
        raise MemoryLimitExceeded(
            f"the child process was killed for using {watch.result() / 2**20:,.0f} MB, "
            f"over its max_memory of {limit / 2**20:,.0f} MB"
        ) from None
    finally:
        watch.cancel()
    return reply


async def _kill_above(child: Child, limit: int) -> int:
    """Returns the bytes that the child and its descendants used when it was killed."""
    descendants = used = 0
    polls = itertools.count(1)
    while used <= limit:
        await asyncio.sleep(_MEMORY_POLL)
        if next(polls) % _POLLS_PER_SCAN == 0:
            descendants = await asyncio.to_thread(child.descendants_memory)
        used = child.memory() + descendants
    child.kill()
    return used

"""A worker's child processes, and the attempts that wait for one."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from itertools import chain, islice

from asyncqueue.api.state import AppState
from asyncqueue.errors import ProcessDied
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ClaimedJob
from asyncqueue.values.backoff import backoff
from asyncqueue.worker import outcomes
from asyncqueue.worker.executors.process.child import Child
from asyncqueue.worker.executors.process.loading import AppLoader
from asyncqueue.worker.executors.process.services import Services

_LEAVING_TIME = 2.0
"""Seconds for a child to leave its lifespan and exit."""


@dataclass(frozen=True, slots=True, eq=False)
class _Waiter:
    queue: str
    job: ClaimedJob
    child: asyncio.Future[Child]


class Pool:
    """Keeps one child warm, and starts more while attempts wait, up to `size`."""

    def __init__(self, app: AppState, size: int) -> None:
        self._app = app
        self._loader = AppLoader.of(app)
        self._size = size
        self._children: set[Child] = set()
        self._idle: list[Child] = []
        self._busy: set[Child] = set()
        self._starting: set[asyncio.Task[None]] = set()
        self._waiters: dict[str, deque[_Waiter]] = {}
        """By queue. The queues take turns, so one's backlog doesn't hold up another."""
        self._extra: _Waiter | None = None
        """The waiter that may have a child beyond `size`, because every child only waits."""
        self._extra_timer: asyncio.TimerHandle | None = None
        self._extra_pauses = _extra_pauses()
        self._pauses = backoff(0.5, 30)
        self._closed = False

    async def warm(self) -> None:
        """Start the first child, or raise why it can't be."""
        self._idle.append(await self._start())

    async def close(self) -> None:
        self._closed = True
        for task in self._starting:
            task.cancel()
        for child in self._children:
            if child in self._busy:
                child.kill()
            else:
                child.retire(_LEAVING_TIME)
        if ending := [*self._starting, *(child.ended for child in self._children)]:
            await asyncio.wait(ending)

    def take(self) -> Child | None:
        """A free child, if there is one."""
        while self._idle and len(self._busy) < self._size:
            if (child := self._idle.pop()).alive:
                self._busy.add(child)
                return child
        return None

    async def wait(self, queue: str, job: ClaimedJob) -> Child:
        waiter = _Waiter(queue, job, asyncio.get_running_loop().create_future())
        self._waiters.setdefault(queue, deque()).append(waiter)
        self._balance()
        try:
            return await waiter.child
        except asyncio.CancelledError:
            if waiter.child.cancelled():
                self._dismiss(waiter)
            elif waiter.child.exception() is None:
                self.give_back(waiter.child.result())
            raise

    def give_back(self, child: Child) -> None:
        if child in self._busy:  # an attempt has ended, so the children are not stuck
            self._extra_pauses = _extra_pauses()
        self._busy.discard(child)
        self._idle.append(child)
        self._balance()

    def replace(self, child: Child) -> None:
        child.retire(_LEAVING_TIME)
        self.give_back(child)

    def _next_waiter(self) -> _Waiter | None:
        while self._waiters:
            if urgent := self._beyond_size():
                waiter = urgent[0]
            elif len(self._busy) < self._size:
                waiter = next(iter(self._waiters.values()))[0]
            else:
                return None
            self._dismiss(waiter)
            if not waiter.child.done():
                return waiter
        return None

    def _dismiss(self, waiter: _Waiter) -> None:
        """Take a waiter out of its line, and send the line to the back."""
        line = self._waiters.pop(waiter.queue, deque())
        with suppress(ValueError):
            line.remove(waiter)
        if line:
            self._waiters[waiter.queue] = line

    def _beyond_size(self) -> list[_Waiter]:
        """The waiters that may have a child beyond `size`: above all, those that a child awaits."""
        awaited = {job for child in self._busy for job in child.services.awaited}
        if not awaited:
            return []
        return [
            waiter
            for waiter in chain.from_iterable(self._waiters.values())
            if (waiter.queue, waiter.job.id) in awaited or waiter is self._extra
        ]

    def _watch_for_deadlock(self) -> None:
        """Children that all wait may need a job that is queued here, through other jobs or other
        workers. It is most likely the newest, since handlers enqueue the jobs that they await."""
        all_wait = len(self._busy) >= self._size and all(c.services.awaited for c in self._busy)
        if not all_wait or not self._waiters or self._beyond_size():
            if self._extra_timer is not None:
                self._extra_timer.cancel()
            self._extra_timer = None
        elif self._extra_timer is None:
            loop, pause = asyncio.get_running_loop(), next(self._extra_pauses)
            self._extra_timer = loop.call_later(pause, self._allow_extra, context=Context())

    def _allow_extra(self) -> None:
        waiters = chain.from_iterable(self._waiters.values())
        self._extra = max(waiters, key=lambda waiter: waiter.job.enqueued_at, default=None)
        self._extra_timer = None
        self._balance()

    def _balance(self) -> None:
        """Hand idle children to waiters, and then retire or start some to suit the demand."""
        self._idle = [child for child in self._idle if child.alive]
        while self._idle and (waiter := self._next_waiter()):
            self._busy.add(child := self._idle.pop())
            waiter.child.set_result(child)
        most = self._size + sum(bool(child.services.awaited) for child in self._busy)
        while self._idle and len(self._busy) + len(self._idle) > most:
            self._idle.pop().retire(_LEAVING_TIME)
        self._grow(most)
        self._watch_for_deadlock()

    def _grow(self, most: int) -> None:
        busy, waiting = len(self._busy), sum(map(len, self._waiters.values()))
        wanted = max(1, min(busy + waiting, self._size))
        if urgent := len(self._beyond_size()):
            wanted = max(wanted, min(busy + urgent, most))
        while not self._closed and busy + len(self._idle) + len(self._starting) < wanted:
            # Not create_task: an eager task factory could end the task before it is listed.
            self._starting.add(asyncio.Task(self._add(), context=Context()))

    async def _add(self) -> None:
        child = None
        try:
            child = await self._start()
            self._pauses = backoff(0.5, 30)
        except (Exception, SystemExit) as error:
            self._report(error)
            await asyncio.sleep(next(self._pauses))
        finally:
            self._starting.discard(asyncio.current_task())
        if child is not None:
            self.give_back(child)
        elif self._waiters:
            self._balance()

    async def _start(self) -> Child:
        child = Child(Services(self._app, self._balance))
        self._children.add(child)
        child.ended.add_done_callback(lambda _: self._children.discard(child))
        try:
            await child.load(self._loader)
        except BaseException:
            child.kill()
            raise
        return child

    def _report(self, error: BaseException) -> None:
        """With no child left to wait for, the next attempt fails rather than hang unseen."""
        failure = outcomes.describe(error)
        problem = f"{failure.type}: {failure.message}"
        log.error("cannot start a child process", error=problem, exception=failure.traceback)
        if not self._busy and (waiter := self._next_waiter()):
            waiter.child.set_exception(ProcessDied(f"cannot start a child process: {problem}"))


def _extra_pauses() -> Iterator[float]:
    """While every child only waits, one more starts after each of these pauses."""
    return islice(backoff(0.25, 30), 1, None)

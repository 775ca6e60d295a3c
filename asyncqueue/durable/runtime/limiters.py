"""Limiters in a workflow's own code.

Getting a place is recorded, so a replay pays no cost again. A suspension gives up the places that
the code holds, and the next attempt takes them back before it starts any effect.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from asyncqueue.client.outages import persist
from asyncqueue.durable.control.current import Acquire, Release
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.identity import CallId, Digests
from asyncqueue.durable.runtime.call import Call, Conclusion
from asyncqueue.durable.runtime.runner import Runner
from asyncqueue.durable.runtime.scheduler import Scheduler
from asyncqueue.durable.runtime.waits import Wait
from asyncqueue.values import checks

_LEAST_PATIENCE = 500
"""Milliseconds in a limiter's line before the workflow may be suspended, and then away from it.
Both grow with the wait, so that the workflow gets to the front of a long line in the end."""
_LONGEST_PAUSE = 30_000


@dataclass(slots=True, eq=False)
class _Place:
    name: str
    acquire: Acquire
    release: Release | None = None
    """Set while this attempt really has the place."""


class Places:
    def __init__(self, scheduler: Scheduler) -> None:
        self.in_use = False
        """Whether the code has asked for any place in this attempt."""
        self._scheduler = scheduler
        self._entered: dict[_Place, None] = {}
        """Those whose blocks the code is in."""
        self._wanted: set[_Place] = set()
        self._held: set[_Place] = set()
        self._retaking: tuple[_Place, Call] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def limited(
        self, name: str, timeout: float | None, acquire: Acquire
    ) -> AsyncIterator[None]:
        scheduler, place = self._scheduler, _Place(checks.clean(name, checks.MAX_NAME), acquire)
        work = partial(self._enter, place, timeout)
        self.in_use = True
        self._wanted.add(place)
        try:
            record = await scheduler.make("limiter", place.name, Digests.plain(""), "", work)
            if record.state == "failed":
                raise scheduler.failure(record, TimeoutError(record.errors[-1]["message"]))
            self._entered[place] = None
            yield
        finally:
            self._wanted.discard(place)
            self._entered.pop(place, None)

    def are_held(self, runner: Runner) -> bool:
        """Whether the code has all its places. If not, start taking back the first it lacks."""
        place = next((each for each in self._entered if each.release is None), None)
        if place is not None and not (self._retaking and self._retaking[1] in runner.works):
            call = Call(CallId("limiter", place.name, "again"), partial(self._retake, place))
            self._retaking = place, call
            runner.begin(call)
        return place is None

    def release_unwanted(self, runner: Runner) -> None:
        if self._retaking and self._retaking[0] not in self._wanted:
            runner.stop(self._retaking[1])
            self._retaking = None
        for place in self._held - self._wanted if self._held else ():
            self._held.remove(place)
            self._keep(asyncio.ensure_future(self._release(place)))

    async def close(self) -> None:
        while self._tasks or self._held:
            for place in self._held:
                self._keep(asyncio.ensure_future(self._release(place)))
            self._held.clear()
            await asyncio.wait(self._tasks)

    async def _enter(
        self, place: _Place, timeout: float | None, runner: Runner, call: Call
    ) -> Conclusion:
        assert call.record is not None
        if timeout is not None and call.until is None:
            runner.note(call, {"until": runner.journal.latest() + checks.millis(timeout)})
        await runner.permit(call, "request")
        try:
            await self._take(runner, call, place, call.record.started_at, paid=False)
        except TimeoutError:
            late = TimeoutError(f"limiter {place.name!r} had no room within {timeout or 0:g} s")
            error = messages.error_of(late, runner.journal.now())
            return Conclusion({"outcome": "failed", "error": error})
        return Conclusion({"outcome": "completed"})

    async def _retake(self, place: _Place, runner: Runner, call: Call) -> Conclusion:
        runner.busy.discard(call)
        runner.running.add(call)
        runner.wake()
        latest = runner.journal.history.outcomes.values()
        since = next(reversed(latest)).finished_at or 0
        await self._take(runner, call, place, since, paid=True)
        return Conclusion({})

    async def _take(
        self, runner: Runner, call: Call, place: _Place, since: int, *, paid: bool
    ) -> None:
        journal, until = runner.journal, call.until

        async def acquire() -> None:
            left = None if until is None else max(0, until - journal.latest()) / 1000
            place.release = await place.acquire(left, paid)
            self._held.add(place)

        patience = max(_LEAST_PATIENCE, (journal.now() - since) // 4)
        seconds = min(patience / 1000, (journal.host.timeout or patience) / 4)
        task = self._keep(asyncio.ensure_future(persist(acquire)))
        try:
            virtual = journal.host.app.workflows.virtual_time
            await asyncio.wait([task], timeout=None if virtual else seconds)
            if not task.done():
                pause = min(patience, _LONGEST_PAUSE)
                if until is not None:
                    pause = min(pause, max(1, until - journal.now()))
                task.add_done_callback(lambda _: runner.resume(call))
                reason = messages.Reason(kind="limiter", name=place.name, until=None)
                await runner.wait(Wait(call, reason, pause=pause))
            task.result()
        finally:
            task.cancel()

    async def _release(self, place: _Place) -> None:
        release, place.release = place.release, None
        if release is not None:
            await release()

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # a place that couldn't be released lapses with its lease

"""A thread that keeps locks alive while a handler blocks the event loop, and names the culprit.

It needs the interpreter's lock, so it can't help against native code that holds it.
"""

from __future__ import annotations

import asyncio
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from asyncqueue.logs import log
from asyncqueue.stores.contract.store import Backend
from asyncqueue.stores.loop_thread import LoopThread
from asyncqueue.worker.consumer import QueueConsumer
from asyncqueue.worker.leases import Leases

_STACK_DEPTH = 12


class Watchdog:
    def __init__(
        self, backend: Backend, leases: Leases, consumers: Sequence[QueueConsumer], max_stall: float
    ) -> None:
        self._backend = backend
        self._leases = leases
        self._consumers = consumers
        self._max_stall = max_stall
        self._period = min(leases.lease / 8, 1.0)
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._answered = True
        """The worker's loop has run the last callback that it was sent."""
        self._covered_at = 0.0

    async def __aenter__(self) -> None:
        self._stopped = asyncio.Event()
        self._thread = LoopThread("asyncqueue-watchdog", asyncio.new_event_loop)
        self._thread.start(self._main)

    async def __aexit__(self, *exc_info: object) -> None:
        with suppress(RuntimeError):  # it has ended already
            self._thread.loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join(0.05)  # it ends at once, unless it is talking to a silent store

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._thread.loop) as runner:
            runner.run(self._watch())

    async def _watch(self) -> None:
        asked_at, warned, gave_up = monotonic(), False, False
        while await self._pause():
            stalled = 0.0 if self._answered else monotonic() - asked_at
            if not stalled:
                asked_at, warned, gave_up = monotonic(), False, False
                self._answered = False
                try:
                    self._loop.call_soon_threadsafe(self._answer)
                except RuntimeError:  # the loop was closed under the worker
                    return
            elif not warned:
                warned = True
                self._name_culprit(stalled)
            if stalled <= self._max_stall:
                await self._cover()
            elif not gave_up:
                gave_up = True
                log.error("event loop blocked past max_stall; letting its locks expire")

    async def _pause(self) -> bool:
        """Wait for one period, and say whether to go on."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), self._period)
        return not self._stopped.is_set()

    def _answer(self) -> None:
        self._answered = True

    def _name_culprit(self, stalled: float) -> None:
        frame = sys._current_frames().get(self._loop_thread)
        task = asyncio.current_task(self._loop)
        running = (job for job in self._leases.jobs() if (a := job.attempt) and a.runner is task)
        culprit = next(running, None) if task else None
        log.warning(
            "event loop blocked",
            seconds=round(stalled, 2),
            advice="await instead of blocking, or make the handler a plain def",
            stack="".join(traceback.format_stack(frame, _STACK_DEPTH) if frame else ()).rstrip(),
            **(culprit.log_fields() if culprit else {}),
        )

    async def _cover(self) -> None:
        """Step in whenever the worker's own refresh is late, whatever the reason."""
        now = monotonic()
        late = now - max(self._leases.refreshed_at, self._covered_at) > self._leases.lease / 2
        if late and (
            self._leases or any(consumer.protocol.claiming for consumer in self._consumers)
        ):
            with suppress(Exception):
                if await self._extend_all():
                    self._covered_at = now

    async def _extend_all(self) -> bool:
        store = self._backend.open()
        # A claim whose reply lies unread holds locks too, and replaying it renews them.
        calls = [
            store.exchange(consumer.queue, replace(request, count=0, replay=True))
            for consumer in self._consumers
            if (request := consumer.protocol.claiming)
        ]
        extends = [self._leases.extend(store, queue) for queue in self._leases.locked]
        try:
            async with asyncio.timeout(max(self._leases.lease / 3, 1)):
                results = await asyncio.gather(*extends, *calls, return_exceptions=True)
            return not any(isinstance(result, BaseException) for result in results)
        finally:
            await store.close()

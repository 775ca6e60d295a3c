"""One run of a worker: enter the lifespan, serve, drain, hand back."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from typing import Any

import anyio

from asyncqueue.api.app import App, state_of
from asyncqueue.client.presence import WorkerMetadata
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.store import Store
from asyncqueue.values import meta
from asyncqueue.worker.attempt import LockedJob
from asyncqueue.worker.consumer import QueueConsumer
from asyncqueue.worker.context import Outage, WorkerContext
from asyncqueue.worker.executors import Executors
from asyncqueue.worker.leases import Leases
from asyncqueue.worker.lifespan import lifespan_of
from asyncqueue.worker.loans import Loans
from asyncqueue.worker.polling import PollPolicy
from asyncqueue.worker.protocol import ExchangeProtocol
from asyncqueue.worker.settings import Settings
from asyncqueue.worker.slots import SlotAllocator
from asyncqueue.worker.stats import FLUSH_PERIOD
from asyncqueue.worker.suspects import Suspects
from asyncqueue.worker.watchdog import Watchdog
from asyncqueue.worker.workflows import sweep_outboxes

_LANDING_TIME = 0.5
"""Seconds for a round trip in flight to end before the tasks are cancelled."""
_LEAVING_TIME = 2.0
"""Seconds for the last outcomes to reach the store."""


class WorkerRun:
    """Runs in a task of its own, so that starting and stopping needn't share one."""

    def __init__(
        self, app: App, weights: dict[str, int], settings: Settings, *, burst: bool
    ) -> None:
        self.id = meta.new_id()[:12]
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once every queue has been joined, or its store found to be away."""
        self._app = app
        self._client = state_of(app).client
        self._weights = weights
        self._settings = settings
        self._burst = burst
        self._consumers: list[QueueConsumer] = []
        self._protocols: list[ExchangeProtocol[LockedJob]] = []
        self._allocator = SlotAllocator(weights, settings)
        self._executors = Executors(state_of(app), settings, list(weights))
        self._suspects = Suspects.of_this_loop()
        self._leases: Leases | None = None
        self._log_context = copy_context()
        self._deadline: float | None = None
        self._grace: asyncio.Timeout | None = None
        # Not create_task: an eager task factory would begin the run before `task` is set.
        self.task = asyncio.Task(self._run(), name="asyncqueue-worker")

    @property
    def healthy(self) -> bool:
        serving = bool(self._consumers) and self._deadline is None and not self.task.done()
        return serving and all(each.joined and each.problem is None for each in self._protocols)

    @property
    def running(self) -> int:
        """How many handlers are running."""
        filling = sum(consumer.launcher.batches.slots for consumer in self._consumers)
        return self._allocator.running - filling

    @property
    def filling(self) -> int:
        """How many claimed jobs are waiting for their batches to fill."""
        return sum(consumer.launcher.batches.items for consumer in self._consumers)

    def stop(self, grace: float) -> None:
        """Claim no more, and hand back what still runs after `grace`. The sooner stop wins."""
        deadline = self.task.get_loop().time() + grace
        if self.task.done() or (self._deadline is not None and self._deadline <= deadline):
            return
        # A signal handler runs in the context of whichever job it interrupts.
        self._log_context.copy().run(
            log.info,
            "worker stopping",
            worker=self.id,
            running=self._allocator.running,
            grace=grace,
        )
        self._deadline = deadline
        self._allocator.close()
        self.task.get_loop().call_soon(self._hand_back_unstarted, context=self._log_context.copy())
        self._allocator.allocate_soon()
        if self._grace is not None and not self._grace.expired():
            self._grace.reschedule(deadline)

    async def idle(self) -> None:
        """Look at every queue, and wait until whatever can run now has run."""
        self._look_everywhere()
        await self._allocator.until(
            lambda: not self.running and all(consumer.idle for consumer in self._consumers)
        )

    async def _run(self) -> None:
        session = await self._client.session().hold()
        try:
            async with AsyncExitStack() as stack:
                state = None
                async with self._within_grace():
                    state = await stack.enter_async_context(lifespan_of(self._app))
                    await stack.enter_async_context(self._executors)
                if self._deadline is None:
                    await self._serve(session.store, state)
        finally:
            await session.release()

    async def _serve(self, store: Store, state: Any) -> None:
        leases = self._leases = Leases(store, self._weights, self._settings.lease)
        context = self._assemble(store, leases, state)
        self._consumers = [QueueConsumer(context, queue) for queue in self._weights]
        self._protocols = [consumer.protocol for consumer in self._consumers]
        backend = self._client.backend
        log.info(
            "worker started",
            worker=self.id,
            store=backend.description,
            queues=list(self._weights),
            concurrency=self._settings.concurrency,
        )
        async with AsyncExitStack() as stack:
            loops, loop = state_of(self._app).worker_loops, asyncio.get_running_loop()
            loops.append(loop)
            stack.callback(loops.remove, loop)
            await stack.enter_async_context(
                Watchdog(backend, leases, self._consumers, self._settings.max_stall)
            )
            for consumer in self._consumers:
                stack.callback(consumer.close)
            stack.push_async_callback(self._leave, leases)
            for consumer in self._consumers:
                stack.callback(store.listen(consumer.queue, consumer.hear, worker=self.id))
            try:
                await self._supervise(context)
            except BaseExceptionGroup as group:
                raise group.exceptions[0] from None
        log.info("worker stopped", worker=self.id)

    async def _supervise(self, context: WorkerContext) -> None:
        leases = context.leases
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(leases.run)
            tasks.start_soon(self._announce_start, context.store)
            tasks.start_soon(self._flush_stats)
            tasks.start_soon(sweep_outboxes, context, list(self._weights))
            for consumer in self._consumers:
                tasks.start_soon(consumer.run)
                for background in consumer.maintenance.background_tasks:
                    tasks.start_soon(background.run)
            self._allocator.allocate_soon()
            async with self._within_grace():
                await self._allocator.until(lambda: self._has_finished() and not leases)
            await self._interrupt_handlers(leases)
            with suppress(TimeoutError):  # anyio's deadline never fires on a task woken each turn
                async with asyncio.timeout(_LANDING_TIME):
                    await self._allocator.until(
                        lambda: not any(each.in_flight for each in self._protocols)
                    )
            tasks.cancel_scope.cancel()

    def _has_finished(self) -> bool:
        if not self._allocator.allowance:
            return not any(protocol.has_unsettled_claims for protocol in self._protocols)
        if not self._burst or self._allocator.running:
            return False
        return all(consumer.drained for consumer in self._consumers)

    def _hand_back_unstarted(self) -> None:
        """Jobs that wait for a batch to fill, or for their turn, can start elsewhere now."""
        for consumer in self._consumers:
            consumer.launcher.hand_back_items()
        for job in self._leases.jobs() if self._leases else ():
            if job.attempt and job.attempt.queued:
                job.attempt.interrupt("shutdown")

    async def _interrupt_handlers(self, leases: Leases) -> None:
        self._allocator.close()
        self._hand_back_unstarted()
        # In the order of their claims, so that they return to the front in that order.
        for job in leases.jobs():
            if job.attempt:
                job.attempt.interrupt("shutdown")
        await self._allocator.until(lambda: not self._allocator.running)
        for consumer in self._consumers:
            consumer.settler.stop_waiting_for_code()

    async def _leave(self, leases: Leases) -> None:
        """Runs however the tasks ended, even if by a crash or a cancellation."""
        await self._interrupt_handlers(leases)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_TIME):
                # Outcomes go first: among many queues, the farewells might use up the time.
                for step in (QueueConsumer.settle_rest, QueueConsumer.leave):
                    await asyncio.gather(*map(step, self._consumers), return_exceptions=True)
        if leases:
            log.warning(
                "stopping without the store; these jobs run again when their locks expire",
                jobs=len(leases.jobs()),
            )
        for job in leases.jobs():
            self._suspects.leave(job)

    async def _announce_start(self, store: Store) -> None:
        """Tell `start()` that the worker is up, and then warn of risks in the store's set-up."""
        await self._allocator.until(
            lambda: all(each.joined or each.problem for each in self._protocols)
        )
        self.started.set_result(None)
        await self._allocator.until(lambda: self.healthy)
        with suppress(StoreError):
            for finding in await store.diagnose():
                if finding.level != "ok":
                    log.warning(finding.message, check=finding.check)

    async def _flush_stats(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_PERIOD)
            for consumer in self._consumers:
                await consumer.settler.stats.flush()

    @asynccontextmanager
    async def _within_grace(self) -> AsyncIterator[None]:
        """Leaves its block quietly when a stop's grace period ends."""
        grace = self._grace = asyncio.timeout_at(self._deadline)
        try:
            async with grace:
                yield
        except TimeoutError:
            if not grace.expired():
                raise
        finally:
            self._grace = None

    def _look_everywhere(self) -> None:
        for consumer in self._consumers:
            consumer.look()

    def _assemble(self, store: Store, leases: Leases, state: Any) -> WorkerContext:
        metadata = WorkerMetadata(
            host=socket.gethostname(),
            pid=os.getpid(),
            queues=tuple(self._weights),
            queue_count=len(self._weights),
            concurrency=self._settings.concurrency,
            started_at=int(time.time() * 1000),
        )
        tasks = state_of(self._app).tasks.values()
        return WorkerContext(
            worker=self.id,
            app=self._app,
            client=self._client,
            store=store,
            settings=self._settings,
            metadata=metadata,
            burst=self._burst,
            state=state,
            supervisor=self.task,
            allocator=self._allocator,
            leases=leases,
            executors=self._executors,
            loans=Loans(self._allocator, leases.lease),
            suspects=self._suspects,
            polling=PollPolicy(leases.lease, len(self._weights), burst=self._burst),
            batch_queues=frozenset(task.queue for task in tasks if task.batch),
            outage=Outage(),
            look_everywhere=self._look_everywhere,
        )

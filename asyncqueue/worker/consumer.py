"""Carries out one queue's exchanges with the store, and starts the jobs that they bring."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from asyncqueue.api.app import state_of
from asyncqueue.errors import IncompatibleStore, StoreAccessDenied, StoreError
from asyncqueue.stores.contract.records import Exchange, ExchangeResult, Notification
from asyncqueue.values.backoff import backoff
from asyncqueue.worker.attempt import LockedJob, QueueContext
from asyncqueue.worker.claim_size import ClaimSizer, pause_after
from asyncqueue.worker.context import WorkerContext
from asyncqueue.worker.launcher import Launcher
from asyncqueue.worker.maintenance import Maintenance
from asyncqueue.worker.pipeline import Pipeline
from asyncqueue.worker.polling import BUSY_POLL, Alarm
from asyncqueue.worker.protocol import ExchangeProtocol
from asyncqueue.worker.settler import Settler
from asyncqueue.worker.workflows import run_workflow

_STANDBY_DELAY = 0.25


class QueueConsumer:
    """Each round trip settles the attempts that have ended, and claims jobs for the free slots."""

    def __init__(self, context: WorkerContext, queue: str) -> None:
        self.queue = queue
        self.protocol = ExchangeProtocol[LockedJob](context.worker, context.leases.lease_ms)
        self._context = context
        self._slots = context.allocator.add_queue(queue, self.protocol)
        self.settler = Settler(context, self._slots)
        pipeline = Pipeline(
            queue,
            context.executors,
            partial(run_workflow, context.suspects),
            context.suspects,
            context.supervisor,
            self.settler.take,
        )
        shared = QueueContext(
            app=state_of(context.app),
            store=context.store,
            settings=context.settings,
            queue=queue,
            state=context.state,
            loop=asyncio.get_running_loop(),
            slots=self._slots,
            lending=context.loans.lending,
            abandon=pipeline.abandon,
        )
        self.launcher = Launcher(context, shared, pipeline, self.settler.hand_back, self.look)
        self.maintenance = Maintenance(context, queue, self.look)
        self._sizer = ClaimSizer(context.settings.concurrency)
        self._pause = 0.0
        self._alarm = Alarm(self.look)
        self._revoked = False  # a lock may be gone, of a claim that is still on its way here

    @property
    def idle(self) -> bool:
        return self.protocol.idle and not self.maintenance.busy and not self.settler.waits_for_code

    @property
    def drained(self) -> bool:
        """Nothing is due, as far as this worker can tell."""
        return self.idle and not self.protocol.backlog

    def look(self) -> None:
        self.protocol.prompt()
        self._slots.review()

    def hear(self, notification: Notification, jobs: Sequence[str]) -> None:
        if notification is Notification.STANDBY:
            self._alarm.bring_forward(_STANDBY_DELAY)
        if (
            notification is Notification.RESET
        ):  # the store may have restarted, and forgotten this worker
            self.maintenance.beat_soon()
        if notification in (Notification.ADDED, Notification.RESET):
            self.look()
        if notification is Notification.REVOKED and self.protocol.claiming:
            self._revoked = True
        if (
            notification in (Notification.REVOKED, Notification.RESET)
            and self._context.leases.locked[self.queue]
        ):
            self._context.leases.check_soon()

    async def run(self) -> None:
        slots = self._slots
        while True:
            while not slots.is_due:
                await slots.turn()
            try:
                await self._exchange()
            except StoreError as error:
                await self._outlast(error)
            if self._pause:
                await self._let_more_jobs_end()
            elif not self._sizer.halving:  # if it is, the other half's claim goes at once
                # The jobs that just started, and then an allocation, are ahead in the loop's queue.
                # So the next exchange settles those that return at once, and refills their slots.
                await asyncio.sleep(0)

    async def _let_more_jobs_end(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pause):
                await self._context.allocator.until(lambda: not self._slots.running)

    async def settle_rest(self) -> None:
        """Send whatever is left, once the worker has stopped claiming."""
        self._slots.give_back(self._slots.granted)
        while self.protocol.request or self.settler.has_outcomes:
            await self._exchange_before_leaving()

    async def leave(self) -> None:
        """Tell the store that this worker is gone."""
        if self.protocol.joined and not self.protocol.request:
            await self.settler.stats.flush()
            await self._context.store.exchange(self.queue, self.protocol.farewell())

    def close(self) -> None:
        self._alarm.cancel()

    async def _exchange_before_leaving(self) -> None:
        try:
            await self._exchange()
        except StoreError as error:
            if not self._context.leases.locked[self.queue]:
                raise  # nothing is known to be at stake, so an absent store isn't waited for
            await self._outlast(error)

    async def _outlast(self, error: StoreError) -> None:
        """Repeat the exchange that failed, for as long as the store is away."""
        for pause in backoff():
            refused = isinstance(error, StoreAccessDenied) and not self.protocol.joined
            if refused or isinstance(error, IncompatibleStore):
                raise error
            self._context.outage.began(self.queue, error)
            self.protocol.problem = error
            self._slots.give_back(self._slots.granted)
            self._slots.review()
            await asyncio.sleep(pause)
            # Our own locks may have run out meanwhile, and the exchange would take them over.
            await self._context.leases.refresh(self.queue)
            try:
                await self._exchange()
                break
            except StoreError as later:
                error = later
        self.protocol.problem = None
        self._context.outage.ended(self.queue)

    async def _exchange(self) -> None:
        protocol, store = self.protocol, self._context.store
        if protocol.request:
            request = protocol.replay()
        else:
            while self.settler.unprepared:
                await self.settler.prepare()
            request = self._compose()
        sent_at = monotonic()
        result = await store.exchange(self.queue, request)
        if request.presence and (result.joined or request.replay or not protocol.joined):
            await self.maintenance.join(result)
            protocol.joined = True
        if result.jobs and monotonic() - sent_at > self._context.leases.lease / 2:
            # These locks may be someone else's by now. The jobs keep their slots while that is
            # checked, or on a link that is always this slow none would ever start.
            result = await store.exchange(self.queue, protocol.replay())
        self._accept(request, result)

    def _compose(self) -> Exchange:
        context, batches = self._context, self.launcher.batches
        if context.burst and self.protocol.has_outcomes:
            # Those jobs may have enqueued on any queue, and a burst waits for no notification.
            context.look_everywhere()
        count = min(self._slots.granted, self._sizer.next_claim(), context.allocator.allowance)
        presence = self.maintenance.heartbeat()
        wanted = context.loans.wanted(self.queue) if self.queue in context.loans.waits else ()
        if not batches.in_use:
            return self.protocol.compose(count, presence, (), wanted)
        count = min(count, batches.claim_limit)
        return self.protocol.compose(count, presence, batches.fills(), wanted)

    def _accept(self, request: Exchange, result: ExchangeResult) -> None:
        context, slots = self._context, self._slots
        if settled := self.protocol.accept(result):
            self.settler.confirm(settled, result)
        # Slots that were granted during the round trip are this queue's turns, and stay with it.
        going_on = self.protocol.ready and context.allocator.allowance
        slots.give_back(min(request.count, slots.granted) if going_on else slots.granted)
        self.launcher.launch(request, result)
        self._pause = pause_after(result, slots.running)
        if self._revoked:
            self._revoked = False
            context.leases.check_soon()
        self.maintenance.notice(result)
        self._alarm.set(context.polling.pause_after(result))
        if request.wanted:
            self._follow_loans(result)
        slots.review()

    def _follow_loans(self, result: ExchangeResult) -> None:
        loans = self._context.loans
        loans.notice(self.queue, result.held_back, self._context.leases.locked[self.queue])
        if result.backlog and loans.has_more_to_ask(self.queue):
            self._alarm.bring_forward(BUSY_POLL)

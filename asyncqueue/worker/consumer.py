"""One queue's conversation with the store: each round trip settles a batch and claims the next."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic

from asyncqueue.api.app import state_of
from asyncqueue.errors import IncompatibleStore, StoreAccessDenied, StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import Exchange, ExchangeResult, Outcome, Signal
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.values import checks
from asyncqueue.values.backoff import backoff
from asyncqueue.worker import job_logs, outcomes
from asyncqueue.worker.attempt import Attempt, AttemptContext
from asyncqueue.worker.claim_size import ClaimSizer
from asyncqueue.worker.context import WorkerContext
from asyncqueue.worker.maintenance import Maintenance

_SAFETY_POLL = 6.0
"""The longest that a queue goes without a look, in seconds; the look is also the heartbeat."""
_BURST_POLL = 0.25
_STANDBY_DELAY = 0.25
_BUSY_POLL = 0.1
"""The least time between the looks of a worker that has no slot to fill."""
_REQUEUE_WEIGHT = 2048

_Ended = tuple[Outcome, Attempt | None]


class QueueConsumer:
    def __init__(self, context: WorkerContext, queue: str) -> None:
        self.queue = queue
        self.maintenance = Maintenance(context, queue, self.look)
        self.problem: StoreError | None = None
        """Why the last exchange failed, if it did."""
        self.joined = False
        self._context = context
        self._allocator = context.allocator
        self._held = context.leases.held[queue]
        self._attempt_context = AttemptContext(
            app=state_of(context.app),
            client=context.client,
            store=context.store,
            queue=queue,
            state=context.state,
            settings=context.settings,
            executors=context.executors,
            loop=asyncio.get_running_loop(),
            supervisor=context.supervisor,
            on_end=self._attempt_ended,
        )
        self._poll = min(_SAFETY_POLL, max(context.leases.lease, 0.5))
        self._sizer = ClaimSizer(context.settings.concurrency)
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._ready = True  # a claim might get a job
        self._told = True  # a signal came after the last exchange was composed
        self._revoked = False  # a lock may be gone, of a claim that is still on its way here
        self._backlog = False
        self._grant = 0
        self._ended: deque[_Ended] = deque()
        self._request: Exchange | None = None  # sent, and not yet answered
        self._settling: list[_Ended] = []
        self._sequence = 0
        self._present_at = float("-inf")

    @property
    def wants_slots(self) -> bool:
        return self._ready and self.problem is None

    @property
    def claiming(self) -> Exchange | None:
        request = self._request
        return request if request and (request.count or request.replay) else None

    @property
    def in_flight(self) -> bool:
        return self._request is not None and self.problem is None

    @property
    def has_unsettled_claims(self) -> bool:
        """The store is there, and may hold locks for this worker whose jobs never started."""
        return self.problem is None and bool(self.claiming or self._ended or self._settling)

    @property
    def idle(self) -> bool:
        """There is nothing to send, and nothing that may be claimed now."""
        return not (self._ready or self._ended or self._request or self.maintenance.busy)

    @property
    def drained(self) -> bool:
        """Nothing is due, as far as this worker can tell."""
        return self.idle and not self._backlog

    def offer(self, slots: int) -> None:
        self._grant += slots
        if self._has_business():
            self._wake.set()

    def look(self) -> None:
        self._ready = self._told = True
        self._allocator.allocate_soon()

    def hear(self, signal: Signal, jobs: Sequence[str]) -> None:
        if signal is Signal.STANDBY:
            self._look_in(_STANDBY_DELAY)
        if signal is Signal.RESET:  # the store may have restarted, and forgotten this worker
            self._present_at = float("-inf")
        if signal in (Signal.ADDED, Signal.RESET):
            self.look()
        if signal is Signal.REVOKED and self.claiming:
            self._revoked = True
        if signal in (Signal.REVOKED, Signal.RESET) and self._held:
            self._context.leases.check_soon()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            if self._has_business():
                await self._persist()

    async def leave(self) -> None:
        """Settle whatever is left, and tell the store that this worker is gone."""
        self._return_grant()
        try:
            while self._request or self._ended:
                if self._held:
                    await self._persist()
                else:  # nothing is known to be at stake, so an absent store isn't waited for
                    await self._exchange()
            if self.joined:
                farewell = Exchange(self._context.worker, self._sequence + 1, leaving=True)
                await self._context.store.exchange(self.queue, farewell)
        except StoreError:
            pass
        finally:
            if self._timer is not None:
                self._timer.cancel()

    def _has_business(self) -> bool:
        # A full worker answers a signal too, so that the store passes it on to another.
        return bool(self._grant or self._ended or (self._told and not self._allocator.granted))

    async def _persist(self) -> None:
        """Exchange, repeating the same request for as long as the store is away."""
        pauses = None
        while True:
            try:
                await self._exchange()
            except StoreError as error:
                fatal = isinstance(error, StoreAccessDenied) and not self.joined
                if fatal or isinstance(error, IncompatibleStore):
                    raise
                self._context.outage.began(self.queue, error)
                self.problem = error
                self._return_grant()
                pauses = pauses or backoff()
                await asyncio.sleep(next(pauses))
                # Our own locks may have run out meanwhile, and the exchange would take them over.
                await self._context.leases.refresh(self.queue)
            else:
                if self.problem is not None:
                    self.problem = None
                    self._context.outage.ended(self.queue)
                return

    async def _exchange(self) -> None:
        # A replay holds no slots, which other queues can use while this one's store is away.
        replay = self._request and replace(self._request, count=0, replay=True)
        request = self._request = replay or self._compose()
        sent_at = monotonic()
        claim = await self._context.store.exchange(self.queue, request)
        if request.presence and (claim.joined or request.replay or not self.joined):
            await self.maintenance.join(claim)
            self.joined = True
        if claim.jobs and monotonic() - sent_at > self._context.leases.lease / 2:
            # These locks may be someone else's by now. The jobs keep their slots while that is
            # checked, or on a link that is always this slow none would ever start.
            request = replace(request, replay=True)
            claim = await self._context.store.exchange(self.queue, replace(request, count=0))
        self._request = None
        self._record(claim)
        self._ready = claim.more or self._told or request.replay
        self._backlog = claim.backlog
        self._start(claim, request)
        if self._revoked:
            self._revoked = False
            self._context.leases.check_soon()
        self.maintenance.notice(claim)
        self._plan_next_look(claim)
        if self._sizer.halving:  # send the other half before these jobs run
            self._wake.set()
        else:  # wait for the deal, so that they can join the next batch
            self._wake.clear()
        self._allocator.allocate_soon()

    def _compose(self) -> Exchange:
        self._told = False
        self._sequence += 1
        self._settling, size = [], 0
        while self._ended and len(self._settling) < BATCH and size < BATCH_BYTES:
            self._settling.append(ended := self._ended.popleft())
            size += _weight(ended[0])
        presence = None
        if (now := monotonic()) - self._present_at >= self._poll / 2 or not self.joined:
            presence, self._present_at = self.maintenance.presence, now
        count = min(self._grant, self._sizer.next_claim(), self._allocator.allowance)
        return Exchange(
            self._context.worker,
            self._sequence,
            _latest(self._settling),
            count if self.joined else 0,  # limits are declared on joining, before any claim
            self._context.leases.lease_ms,
            presence,
        )

    def _record(self, claim: ExchangeResult) -> None:
        rejected, observers = set(claim.rejected), state_of(self._context.app).observers
        for outcome, attempt in self._settling:
            if attempt is not None:
                del self._held[attempt]
                if lost := outcome.id in rejected:
                    job_logs.lost(attempt)
                if observers:
                    self._observe(attempt, "lost" if lost else outcomes.name_of(outcome))
        self._settling = []

    def _start(self, claim: ExchangeResult, request: Exchange) -> None:
        # Slots that were dealt during the round trip are this queue's turns, and stay with it.
        going_on = self._ready and self._allocator.allowance
        slots = min(request.count, self._grant) if going_on else self._grant
        self._grant -= slots
        seated = self._allocator.admit(len(claim.jobs), slots)
        context, token, now = self._attempt_context, request.token, claim.now
        for job in claim.jobs[:seated]:
            self._held[attempt := Attempt(context, job, token, now)] = None
            attempt.start()
        # The rest came with a replay that found the slots taken, or after the order to stop.
        self._ended.extend((outcomes.released(job, token), None) for job in claim.jobs[seated:])

    def _attempt_ended(self, attempt: Attempt) -> None:
        if attempt.outcome is None:
            del self._held[attempt]
            self._observe(attempt, "lost")
        else:
            self._ended.append((attempt.outcome, attempt))
        self._ready = True
        if self._context.burst:  # the job may have enqueued on any queue, and no signal is awaited
            self._context.look_everywhere()
        self._allocator.release()

    def _observe(self, attempt: Attempt, outcome: str) -> None:
        waited = max(0, attempt.now - attempt.claimed.ready_at) / 1000
        for observer in state_of(self._context.app).observers:
            try:
                observer(attempt.handle, outcome, waited, attempt.took)
            except Exception as error:
                log.warning("telemetry failed", error=checks.brief(error, 200))

    def _return_grant(self) -> None:
        self._allocator.take_back(self._grant)
        self._grant = 0

    def _plan_next_look(self, claim: ExchangeResult) -> None:
        # Hurrying empty queues too would keep one of many always busy, and the burst from ending.
        poll = _BURST_POLL if self._context.burst and claim.backlog else self._poll
        wait = poll if claim.wait is None else min(claim.wait / 1000, poll)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._look_in(max(wait, _BUSY_POLL) if claim.more else wait)

    def _look_in(self, delay: float) -> None:
        at = self._loop.time() + delay
        if self._timer is None or at < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(at, self.look), at


def _weight(outcome: Outcome) -> int:
    """An outcome's cost to the store, as bytes. A requeue rewrites each job that it passes."""
    if outcome.error is None:
        return len(outcome.result)
    return len(outcome.error.traceback) + max(outcome.offset, 0) * _REQUEUE_WEIGHT


def _latest(ended: list[_Ended]) -> list[Outcome]:
    """One outcome for each job. A worker that took over its own expired lock can have two, and
    only the later claim's can count."""
    latest = {outcome.id: outcome for outcome, _ in ended}
    if len(latest) < len(ended):
        by_age = sorted((outcome for outcome, _ in ended), key=lambda o: (len(o.token), o.token))
        latest = {outcome.id: outcome for outcome in by_age}
    return list(latest.values())

"""Takes a queue's attempts from their end to the store's answer."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from asyncqueue.api.app import state_of
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ExchangeResult
from asyncqueue.values import checks
from asyncqueue.worker import hooks, job_logs, outcomes
from asyncqueue.worker.attempt import Attempt
from asyncqueue.worker.context import WorkerContext
from asyncqueue.worker.slots import QueueSlots
from asyncqueue.worker.tallies import Tallies


class Settler:
    def __init__(self, context: WorkerContext, slots: QueueSlots) -> None:
        self.tallies = Tallies(context.store, slots.queue)
        self.unprepared: list[Attempt] = []
        """Attempts whose outcomes need something from the store before they can be sent."""
        self._context = context
        self._slots = slots
        self._protocol = slots.protocol
        self._held = context.leases.held[slots.queue]
        self._observers = state_of(context.app).observers
        self._outlived: dict[Attempt, asyncio.TimerHandle] = {}

    @property
    def has_outcomes(self) -> bool:
        return bool(self.unprepared) or self._protocol.has_outcomes

    def take(self, attempt: Attempt) -> None:
        """An attempt has ended."""
        context, outcome = self._context, attempt.outcome
        if outcome is None:
            self._drop(attempt)
        elif outcome.verdict == "complete":
            self._protocol.settle(attempt)
        elif attempt.thread_end and outcome.verdict in ("retry", "requeue"):
            self._wait_for_thread(attempt, attempt.thread_end)
        elif outcome.verdict == "fail" and hooks.hooks_for(attempt):
            self.unprepared.append(attempt)
            self._protocol.urgent = True
        else:
            self._protocol.settle(attempt)
        if context.loans.lenders:
            context.loans.attempt_ended(attempt)
        if context.burst:  # the job may have enqueued on any queue, and no signal is awaited
            context.look_everywhere()
        self._protocol.ready = True  # the job's end may let another start under a limit
        self._slots.release(attempt.has_slot)

    async def prepare(self) -> None:
        """Add the hooks' jobs to the failures that have hooks."""
        attempts = self.unprepared.copy()
        await hooks.attach(attempts)
        del self.unprepared[: len(attempts)]
        for attempt in attempts:
            self._protocol.settle(attempt)

    def confirm(self, settled: Sequence[Attempt], result: ExchangeResult) -> None:
        """The store has answered the exchange that carried these attempts' outcomes."""
        for attempt in self._protocol.superseded:
            attempt.outcome = None
            if attempt.began:
                job_logs.lost(attempt)
                self._observe(attempt, "lost")
        rejected = set(result.rejected) if result.rejected else ()
        self.tallies.count(settled, rejected, result.now)
        for attempt in settled:
            del self._held[attempt]
            outcome, attempt.outcome = attempt.outcome, None
            if outcome is None or not attempt.began:
                continue
            if lost := outcome.id in rejected:
                job_logs.lost(attempt)
            if self._observers:
                self._observe(attempt, "lost" if lost else outcomes.name_of(outcome))

    def stop_waiting_for_threads(self) -> None:
        for attempt in list(self._outlived):
            self._thread_ended(attempt)

    def _drop(self, attempt: Attempt) -> None:
        """Forget an attempt that lost its lock. A batch has none, and was never listed."""
        if attempt in self._held:
            del self._held[attempt]
            self._observe(attempt, "lost")

    def _wait_for_thread(self, attempt: Attempt, thread_end: asyncio.Future[None]) -> None:
        """Keep the job's lock, but not its slot, so that no worker retries it beside the thread."""
        patience = self._context.settings.max_stall
        self._outlived[attempt] = attempt.loop.call_later(patience, self._give_up_on, attempt)
        thread_end.add_done_callback(lambda _: self._thread_ended(attempt))

    def _give_up_on(self, attempt: Attempt) -> None:
        log.warning(
            "thread still running past max_stall; retrying its job beside it",
            advice="poll current_job().interrupted, or give the task isolate=True",
            **attempt.log_fields(),
        )
        self._thread_ended(attempt)

    def _thread_ended(self, attempt: Attempt) -> None:
        if timer := self._outlived.pop(attempt, None):
            timer.cancel()
            self._protocol.settle(attempt)
            self._protocol.ready = True
            self._slots.review()

    def _observe(self, attempt: Attempt, outcome: str) -> None:
        waited = max(0, attempt.now - attempt.claimed.ready_at) / 1000
        for observer in self._observers:
            try:
                observer(attempt.handle, outcome, waited, attempt.took)
            except Exception as error:
                log.warning("telemetry failed", error=checks.brief(error, 200))

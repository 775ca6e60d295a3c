"""Takes a queue's jobs from the end of their attempts to the store's answer."""

from __future__ import annotations

import asyncio
from collections.abc import Container, Sequence
from contextvars import Context
from dataclasses import replace

from asyncqueue.api.app import state_of
from asyncqueue.api.context import DetachedJob
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ExchangeResult, Verdict
from asyncqueue.values import checks
from asyncqueue.worker import crashes, hooks, job_logs, leftovers, old_streams, outcomes
from asyncqueue.worker.attempt import Attempt, LockedJob
from asyncqueue.worker.context import WorkerContext
from asyncqueue.worker.slots import QueueSlots
from asyncqueue.worker.stats import StatsBuffer


class Settler:
    def __init__(self, context: WorkerContext, slots: QueueSlots) -> None:
        self.stats = StatsBuffer(context.store, slots.queue)
        self.unprepared: list[LockedJob] = []
        """Jobs whose outcomes must wait until failures have been given their hooks."""
        self._context = context
        self._loans = context.loans
        self._log_jobs = context.settings.log_jobs
        self._slots = slots
        self._protocol = slots.protocol
        self._locked = context.leases.locked[slots.queue]
        self._observers = state_of(context.app).observers
        self._outlived: dict[asyncio.Task[None], list[LockedJob]] = {}
        """The jobs whose locks are kept until the code that outlived their attempt has ended."""

    @property
    def has_outcomes(self) -> bool:
        return bool(self.unprepared) or self._protocol.has_outcomes

    @property
    def waits_for_code(self) -> bool:
        return bool(self._outlived)

    def take(self, attempt: Attempt) -> None:
        """An attempt has ended: log its outcomes, queue them for the store, and free its slot."""
        if attempt.leftovers and attempt.running_leftovers and attempt.interruption != "shutdown":
            self._send_when_code_ends(attempt)
        else:
            for job in attempt.jobs:
                if self._finish_outcome(job, attempt) == "complete":
                    self._protocol.settle(job)
                else:
                    self._send(job)
        if self._loans.waits:
            self._loans.ended(attempt.jobs, attempt)
        self._protocol.ready = True  # for the slot, and for whatever waited under a limit
        self._slots.release(1)

    def hand_back(self, job: LockedJob) -> None:
        """Return a job that was never started, and that has no slot."""
        job.outcome = outcomes.released(job.claimed, job.token)
        job.outcome.unstarted = True
        self._send(job)
        self._loans.ended([job])
        self._protocol.ready = True
        self._slots.review()

    async def prepare(self) -> None:
        """Add the hooks' jobs to the failures that have hooks."""
        jobs = self.unprepared.copy()
        await hooks.attach([job for job in jobs if hooks.are_due(job)])
        del self.unprepared[: len(jobs)]
        for job in jobs:
            self._protocol.settle(job)

    def confirm(self, settled: Sequence[LockedJob], result: ExchangeResult) -> None:
        """The store has answered the exchange that carried these jobs' outcomes."""
        rejected = set(result.rejected) if result.rejected else ()
        self.stats.count(settled, rejected, result.now)
        for job in settled:
            del self._locked[job]
            if job.crashes:
                self._context.suspects.leave(job)
        if rejected or self._observers:
            for job in settled:
                self._report(job, rejected)

    def stop_waiting_for_code(self) -> None:
        """The worker is stopping. Outcomes go now, and revoked locks are left to expire."""
        for waiting, jobs in self._outlived.items():
            waiting.cancel()
            for job in jobs:
                if job.lost:
                    del self._locked[job]
                    self._context.suspects.leave(job)
                else:
                    self._send(job)
        self._outlived.clear()

    def _finish_outcome(self, job: LockedJob, attempt: Attempt) -> Verdict:
        """Add what the store and the next claimant need to know, and log the outcome."""
        claimed, outcome = job.claimed, job.outcome
        assert outcome is not None
        if job.lost:
            outcome = job.outcome = outcomes.released(claimed, job.token)
        if (waited := job.claimed_at - claimed.ready_at) > 0:
            outcome.waited = waited
        if outcome.verdict == "complete":
            if self._log_jobs:
                job_logs.ended(job)
            return "complete"
        outcome.unstarted = job.refused
        if outcome.verdict not in ("fail", "cancel") and not outcomes.awaits_other_code(outcome):
            note = crashes.note_after(claimed, job.crashes, refund=outcome.refund)
            outcome.note = old_streams.noted(note, job, attempt)
        if not job.lost:
            job_logs.ended(job)
        job.cause = None
        return outcome.verdict

    def _send(self, job: LockedJob) -> None:
        # Behind any that are unprepared, since two outcomes for one lock must stay in order.
        if self.unprepared or hooks.are_due(job):
            self.unprepared.append(job)
            self._protocol.urgent = True
        else:
            self._protocol.settle(job)

    def _send_when_code_ends(self, attempt: Attempt) -> None:
        """Keep the locks, but not the slot, so that nothing starts that must wait for this code.

        A job that has ended for good is settled at once, and the store keeps its lock as a revoked
        one. A second outcome then ends that. But a store takes no outcome while a transaction with
        the job's completion is open.
        """
        kept = []
        for job in attempt.jobs:
            if self._finish_outcome(job, attempt) in ("fail", "cancel") and not attempt.completing:
                assert job.outcome is not None
                job.outcome.still_running = True
                self._send(job)
                release = outcomes.released(job.claimed, job.token)
                job = replace(job, outcome=release, lost=True, took=None, crashes=None)
                self._locked[job] = None
            kept.append(job)
        waiting = asyncio.Task(leftovers.wait_for(attempt), context=Context())
        self._outlived[waiting] = kept
        waiting.add_done_callback(self._code_ended, context=Context())

    def _code_ended(self, waiting: asyncio.Task[None]) -> None:
        for job in self._outlived.pop(waiting, ()):
            self._send(job)
        self._protocol.ready = True
        self._slots.review()

    def _report(self, job: LockedJob, rejected: Container[str]) -> None:
        if job.took is None or job.outcome is None:  # it had no attempt
            return
        lost = job.outcome.id in rejected
        if lost and not job.lost:
            job.log_lost_lock()
        if self._observers:
            self._observe(job, "lost" if lost else outcomes.name_of(job.outcome), job.took)

    def _observe(self, job: LockedJob, outcome: str, took: float) -> None:
        waited = max(0, job.claimed_at - job.claimed.ready_at) / 1000
        ended = DetachedJob(
            claimed=job.claimed,
            queue=job.context.queue,
            token=job.token,
            meta=job.meta,
            state=job.context.state,
            task=job.task,
            last_attempt=job.last_attempt,
        )
        for observer in self._observers:
            try:
                observer(ended.handle, outcome, waited, took)
            except Exception as error:
                log.warning("telemetry failed", error=checks.brief(error, 200))

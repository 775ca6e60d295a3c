"""Starts the jobs that a queue's exchanges bring: alone, in a batch, or in a borrowed slot."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from asyncqueue.stores.contract.records import Exchange, ExchangeResult
from asyncqueue.worker.attempt import Attempt, AttemptContext
from asyncqueue.worker.batch import Batch, Item
from asyncqueue.worker.collector import BatchCollector
from asyncqueue.worker.context import WorkerContext


class Launcher:
    def __init__(
        self, context: WorkerContext, attempts: AttemptContext, look: Callable[[], None]
    ) -> None:
        self.batches = BatchCollector(
            in_use=attempts.queue in context.batch_queues, patient=not context.burst
        )
        self._context = context
        self._attempts = attempts
        self._slots = attempts.slots
        self._held = context.leases.held[attempts.queue]
        self._look = look
        self._cancel_deadline: Callable[[], None] | None = None

    def launch(self, request: Exchange, result: ExchangeResult) -> None:
        if result.jobs:
            self._start(request, result)
        if self.batches.in_use:
            self._start_batches(request, result)

    def hand_back_items(self) -> None:
        """The worker is stopping, and a batch that is still filling is better run elsewhere."""
        if slots := self.batches.slots:
            self._slots.release(slots)
        for item in self.batches.give_up():
            item.hand_back()
        self._set_deadline(None)

    def _start(self, request: Exchange, result: ExchangeResult) -> None:
        context, token, now = self._attempts, request.token, result.now
        tasks, held = context.app.tasks, self._held
        free = self._context.allocator.free
        admitted = 0
        for job in result.jobs:
            task = tasks.get(job.task)
            is_item = task is not None and task.batch is not None
            attempt = (Item if is_item else Attempt)(context, job, token, now, task)
            held[attempt] = None
            if not job.in_batch and not (request.wanted and context.loans.lend_to(attempt)):
                if admitted == free:
                    # It came with a replay that found the slots taken, or after the order to stop.
                    attempt.hand_back()
                    continue
                admitted += 1
            if not is_item:
                attempt.start()
            elif not self.batches.add(cast(Item, attempt)):
                attempt.hand_back()
        if admitted:
            self._slots.admit(admitted)

    def _start_batches(self, request: Exchange, result: ExchangeResult) -> None:
        collected = self.batches.collect(request, result)
        if collected.freed:
            self._slots.release(collected.freed)
        for items in collected.batches:
            Batch(items).start()
        if self.batches.must_ask:
            self._slots.hurry()
        deadline = self.batches.deadline
        self._set_deadline(None if deadline is None else max(0, deadline - result.now) / 1000)

    def _set_deadline(self, delay: float | None) -> None:
        if self._cancel_deadline is not None:
            self._cancel_deadline()
        backend = self._context.client.backend
        self._cancel_deadline = None if delay is None else backend.call_later(delay, self._look)

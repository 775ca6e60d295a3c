"""Starts the jobs that a queue's exchanges bring: alone, in a batch, or in a borrowed slot."""

from __future__ import annotations

from collections.abc import Callable

from asyncqueue.stores.contract.records import Exchange, ExchangeResult
from asyncqueue.values import meta
from asyncqueue.worker import crashes
from asyncqueue.worker.attempt import LockedJob, QueueContext
from asyncqueue.worker.collector import BatchCollector
from asyncqueue.worker.context import WorkerContext
from asyncqueue.worker.pipeline import Pipeline

_NO_META: meta.Meta = {}


class Launcher:
    def __init__(
        self,
        worker: WorkerContext,
        context: QueueContext,
        pipeline: Pipeline,
        hand_back: Callable[[LockedJob], None],
        look: Callable[[], None],
    ) -> None:
        self.batches = BatchCollector(
            in_use=context.queue in worker.batch_queues, patient=not worker.burst
        )
        self._worker = worker
        self._context = context
        self._pipeline = pipeline
        self._slots = context.slots
        self._locked = worker.leases.locked[context.queue]
        self._hand_back = hand_back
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
            self._hand_back(item)
        self._set_deadline(None)

    def _start(self, request: Exchange, result: ExchangeResult) -> None:
        context, token, now = self._context, request.token, result.now
        tasks, locked, start = context.app.tasks, self._locked, self._pipeline.start
        free = self._worker.allocator.free
        admitted = 0
        for claimed in result.jobs:
            task = tasks.get(claimed.task)
            facts = meta.load(claimed.meta) if claimed.meta else _NO_META
            job = LockedJob(context, claimed, token, now, task, facts)
            locked[job] = None
            if not claimed.in_batch and not (request.wanted and self._worker.loans.lend_to(job)):
                if admitted == free:
                    # It came with a replay that found the slots taken, or after the order to stop.
                    self._hand_back(job)
                    continue
                admitted += 1
            if task is None or task.batch is None:
                start([job])
            else:
                self._collect(job)
        if admitted:
            self._slots.admit(admitted)

    def _collect(self, item: LockedJob) -> None:
        if not crashes.may_need_to_run_alone(item.claimed):
            if not self.batches.add(item):
                self._hand_back(item)
        elif item.claimed.in_batch:  # it has no slot, and a later claim gives it one
            self._hand_back(item)
        else:
            self._pipeline.start([item])

    def _start_batches(self, request: Exchange, result: ExchangeResult) -> None:
        collected = self.batches.collect(request, result)
        if collected.freed:
            self._slots.release(collected.freed)
        for items in collected.batches:
            self._pipeline.start(items)
        if self.batches.must_ask:
            self._slots.hurry()
        deadline = self.batches.deadline
        self._set_deadline(None if deadline is None else max(0, deadline - result.now) / 1000)

    def _set_deadline(self, delay: float | None) -> None:
        if self._cancel_deadline is not None:
            self._cancel_deadline()
        backend = self._worker.client.backend
        self._cancel_deadline = None if delay is None else backend.call_later(delay, self._look)

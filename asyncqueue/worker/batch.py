"""One call of a batch handler. Each of its items is a job, with an attempt of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from asyncqueue.api.context import CURRENT, Interruption
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.errors import InvalidResult
from asyncqueue.values import checks
from asyncqueue.worker import job_logs
from asyncqueue.worker.attempt import Attempt


class Item(Attempt):
    """One job's attempt, which a `Batch` runs together with others."""

    batch: Batch | None = None

    def interrupt(self, reason: Interruption) -> None:
        if reason == "lost":
            self.interruption = reason
        batch = None if self.ended else self.batch
        if batch and (reason != "lost" or all(item.interruption for item in batch.items)):
            batch.interrupt(reason)


class Batch(Attempt):
    """Has the slot and the timeout. Middleware and `current_job()` see its first item's job."""

    def __init__(self, items: Sequence[Item]) -> None:
        first = items[0]
        super().__init__(first.context, first.claimed, first.token, first.now, first.task)
        self.items = items
        """Once the handler is called, only those that it was given."""
        self._all = items
        self._refusals: list[Callable[[], None]] = []

    def start(self) -> None:
        super().start()
        for item in self.items:
            item.batch, item.runner, item.has_slot = self, self.runner, False

    @property
    def payloads(self) -> list[bytes]:
        return [item.claimed.payload for item in self.items]

    async def _run(self) -> None:
        self.began = monotonic()
        for item in self.items:
            item.began = self.began
        await self.review(self.items)
        task = self.task
        assert task is not None
        values = self._decode(task)
        if not values:
            self._finish()
            return
        first = self.items[0]
        self.claimed, self.token, self.meta = first.claimed, first.token, first.meta
        CURRENT.set(self)
        job_logs.bind(self)
        try:
            results = await self.call(task, (values,), {})
        except BaseException as error:
            self.fail(task, error)
            return
        self.complete(task, results)

    def _decode(self, task: TaskDefinition) -> list[Any]:
        """The values of the items that can run.

        The other items end only when the batch does, because one of them may be the job that holds
        the batch's place under the queue's limits.
        """
        values, runnable = [], []
        for item in self.items:
            item.interruption = item.interruption or self.interruption
            if refusal := item.refusal():
                self._refusals.append(partial(item.end, refusal))
                continue
            try:
                values.append(task.codec.decode_item(item.claimed.payload))
                runnable.append(item)
            except BaseException as error:
                self._refusals.append(partial(item.reject, error))
        self.items = runnable
        return values

    def complete(self, task: TaskDefinition, value: Any) -> None:
        results = [None] * len(self.items) if value is None else value
        if not isinstance(results, list | tuple) or len(results) != len(self.items):
            got = f"{len(value)}" if isinstance(value, list | tuple) else checks.brief(type(value))
            error = InvalidResult(
                f"{task.name}(): a batch handler returns a list with one result for each item, or "
                f"None; it was given {len(self.items)} and returned {got}"
            )
            if len(self.items) > 1:
                self.fail(task, error)
                return
            self.items[0].reject(error)
        else:
            for item, result in zip(self.items, results, strict=True):
                if isinstance(result, BaseException):
                    item.fail(task, result)
                else:
                    item.complete(task, result)
        self._finish()

    def fail(self, task: TaskDefinition, error: BaseException, *, shared: bool = False) -> None:
        for item in self.items:
            item.interruption = item.interruption or self.interruption
            item.timeout, item.thread_end = self.timeout, self.thread_end
            item.fail(task, error, shared=len(self.items) > 1)
        self._finish()

    def _finish(self) -> None:
        if self.ended:  # abandoned earlier
            return
        while self._refusals:
            self._refusals.pop(0)()
        for item in self._all:
            item.batch = None
        self.stop()
        self.context.on_end(self)

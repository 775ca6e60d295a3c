"""A running workflow, as its code and the worker see it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, cast

from pydantic_core import to_json

from asyncqueue.api.call import JobSpec
from asyncqueue.api.handlers import prepare
from asyncqueue.api.job import Job
from asyncqueue.durable.control.current import DURABLE, Acquire
from asyncqueue.durable.history.history import Parked
from asyncqueue.durable.history.identity import CallId
from asyncqueue.durable.runtime.children import Children
from asyncqueue.durable.runtime.errors import LockLost
from asyncqueue.durable.runtime.host import Host
from asyncqueue.durable.runtime.joins import Join
from asyncqueue.durable.runtime.journal import Journal, persist
from asyncqueue.durable.runtime.run import Run, until_cancelled
from asyncqueue.stores.contract.journal import Entry
from asyncqueue.stores.contract.records import Suspension
from asyncqueue.values import checks


class Workflow:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.run = Run(journal)
        self.calls = self.run.calls
        self.children = Children(self.run)
        self.mailboxes: dict[tuple[str, int], Entry] = {}
        """The signals that have been read but not taken, by name and position."""

    async def enqueue(self, specs: Sequence[JobSpec]) -> list[Job[Any]]:
        return await self.children.enqueue(specs)

    async def result(
        self, queue: str, id: str, decode: Callable[[bytes], Any], timeout: float | None
    ) -> Any:
        return await self.children.result(queue, id, decode, timeout)

    def busy(self) -> AbstractContextManager[None]:
        return self.calls.distraction()

    async def record(
        self, name: str, arguments: object, call: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        with self.busy():
            outside = DURABLE.set(None)
            try:
                return await call()
            finally:
                DURABLE.reset(outside)

    def report(self, progress: bytes) -> None:
        self.run.report(progress)

    def limited(
        self, name: str, timeout: float | None, acquire: Acquire
    ) -> AbstractAsyncContextManager[None]:
        return self._limited(timeout, acquire)

    @asynccontextmanager
    async def _limited(self, timeout: float | None, acquire: Acquire) -> AsyncIterator[None]:
        with self.busy():
            release = await acquire(timeout, False)
        try:
            yield
        finally:
            with self.busy():
                await release()

    async def add_waiting_children(self, parked: Parked) -> None:
        """If the job was woken only because a gather has room, fill it and suspend again."""
        now, counts = await self.journal.count(list(parked["wants"]))
        wants, until = parked["wants"].copy(), parked["until"]
        if (until and until <= now) or any(counts[topic] >= wants[topic] for topic in wants):
            return
        for id in parked["gathers"]:
            record = self.journal.history.records[CallId(*id)]
            join = Join(self.journal, self.children.launcher, record)
            wants[join.topic] = await self.run.errand(join.add_children(None))
        await self.run.suspend(Suspension(wants, until, to_json(parked["reason"])))


def current_workflow() -> Workflow | None:
    """None outside a workflow, and inside its steps."""
    return cast(Workflow | None, DURABLE.get())


async def execute(host: Host, code: Callable[[], Awaitable[Any]] | None = None) -> Any:
    """Run one attempt. It ends by returning, by raising, or by the host cancelling it."""
    if code is None:
        args, kwargs = host.task.codec.decode(host.claimed.payload)
        code = partial(prepare(host.task.function, host.app.overrides), *args, **kwargs)
    journal = Journal(host)
    await journal.load()
    if (stop := journal.history.stop) and await _has_failed(journal, stop["error"]):
        journal.add({"resume": stop["causes"] if stop["resumable"] else []})
    workflow = Workflow(journal)
    context = copy_context()
    context.run(DURABLE.set, workflow)
    try:
        if journal.unwritten:  # a step's key depends on these, so they precede any step
            await journal.flush()
        async with workflow.run:
            if parked := journal.history.parked:
                await workflow.add_waiting_children(parked)
            await workflow.run.start(code, context)
        return await workflow.run.outcome()
    except LockLost:
        host.lose_lock()
        await until_cancelled()


async def _has_failed(journal: Journal, error: str) -> bool:
    """Whether the job did fail and was then retried. Its worker may instead have died just before.

    The store's own retry, which bulk actions use too, tells the journal nothing.
    """
    queue, id = journal.host.queue, journal.host.claimed.id
    [job] = await persist(lambda: journal.store.find(queue, [id], bodies=True))
    since = checks.to_datetime(journal.history.stopped_at)
    return job is not None and any(each.type == error and each.at >= since for each in job.errors)

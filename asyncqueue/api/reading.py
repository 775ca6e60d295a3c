"""Reading one job, waiting for it, and describing it to users."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass
from operator import methodcaller

from asyncqueue.api.context import CURRENT
from asyncqueue.api.spec import JobAddress
from asyncqueue.client import Client
from asyncqueue.client.session import Read
from asyncqueue.durable.history.messages import Reason
from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    JobCancelled,
    JobFailed,
    JobNotFound,
    ResultTimeout,
    StoreError,
    StoreUnavailable,
)
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import EXPIRED, SUPERSEDED
from asyncqueue.values import checks, meta
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import FINISHED, AttemptError, JobInfo, JobRef, Progress, WaitingFor

SUMMARY, WHOLE, _RESULT = Read(), Read(bodies=True), Read(results=True)
AWAIT_CHANGE, _AWAIT_END = Read(bodies=True, watch=True), Read(results=True, watch=True)
_SHORT_WAIT = 0.5
"""With a shorter timeout, the first look doesn't wait for the subscription to start."""
_BLOCKED_POLL = 1.0
"""Seconds between looks at a blocked sequence, since nothing tells of a skip."""


@dataclass(slots=True)
class JobReader:
    """Finds one job, and keeps its address up to date."""

    client: Client
    address: JobAddress

    @property
    def queue(self) -> str:
        return self.address.queue

    @property
    def id(self) -> str:
        return self.address.id

    async def find(self, how: Read = SUMMARY) -> StoredJob | None:
        """Raises `JobNotFound` if the id is another task's."""
        job = await self._find_in(self.queue, self.id, how) or await self._find_moved(how)
        if job is None:
            return None
        address = self.address
        if address.task and job.task and job.task != address.task:  # a damaged record has no task
            raise other_task(self.queue, self.id, address.task, job.task)
        address.id, address.meta = job.id, job.meta
        return job

    async def read(self, how: Read = SUMMARY) -> StoredJob:
        """Raises `JobNotFound`."""
        job = await self.find(how)
        if job is None:
            raise no_result(self.queue, self.id, "deleted")
        return job

    async def result(self, timeout: float | None) -> bytes:
        """The encoded result of this job or, if it was superseded, of the one in its place."""
        reader = self
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout or None):
                while job := await reader._finished(timeout):
                    if job.state == "completed":
                        return job.result
                    if job.state != "cancelled" or job.superseded_by is None:
                        error = job.errors[-1] if job.errors else None
                        raise no_result(reader.queue, reader.id, job.state, error)
                    successor = JobAddress(reader.queue, job.superseded_by, job.task)
                    reader = JobReader(self.client, successor)
        raise too_slow(self.queue, self.id, timeout or 0)

    async def changes(self, how: Read, *, at_once: bool = False) -> AsyncGenerator[StoredJob]:
        """The job now, and again after each change."""
        last: StoredJob | None = None
        async with self.client.session() as session:
            while True:
                watched = self.queue, self.id
                with session.watchers.watch(*watched) as changed:
                    if at_once:
                        changed.set()
                    while (self.queue, self.id) == watched:
                        await changed.wait()
                        changed.clear()
                        try:
                            job = await self.read(how)
                        except StoreUnavailable:
                            if last is None:
                                raise
                            changed.set()  # the job outlasts an outage, and so does waiting for it
                            continue
                        if job != last:
                            yield (last := job)

    async def _finished(self, timeout: float | None) -> StoredJob | None:
        """Wait for the job's end. With a timeout of 0, look once: None if it is unfinished."""
        if timeout == 0:
            job = await self.read(_RESULT)
            return job if job.state in FINISHED else None
        running = CURRENT.get(None)
        at_once = timeout is not None and timeout < _SHORT_WAIT
        # A handler that waits for a job lends it its slot.
        with ExitStack() as loans:
            if running is not None:
                loans.enter_context(running.lending(self.queue, self.id))
            lends_ahead = False
            async with aclosing(self.changes(_AWAIT_END, at_once=at_once)) as changes:
                async for job in changes:
                    if job.state in FINISHED:
                        return job
                    if running is not None and running.queue == self.queue:
                        await self._refuse_deadlock(job, running.claimed.id)
                    if running is not None and job.behind_sequence and not lends_ahead:
                        lends_ahead = True
                        loans.callback(self.lend_to_jobs_ahead(job))
        return None

    def lend_to_jobs_ahead(self, job: StoredJob) -> Callable[[], object]:
        """The earlier jobs of its sequence must run first, so the running handler lends its slot to
        each while it has the turn. Call the result to stop."""
        return asyncio.create_task(self._wait_for_jobs_ahead(job.sequence or "")).cancel

    async def _wait_for_jobs_ahead(self, sequence: str) -> None:
        ask = methodcaller("sequences", self.queue, names=[sequence])
        while True:
            with suppress(StoreError, JobNotFound):
                found = await self.client.ask(ask)
                if not found or found[0].job == self.id:
                    return
                if not found[0].blocked:
                    first = JobReader(self.client, JobAddress(self.queue, found[0].job))
                    await first._finished(None)
                    continue
            await asyncio.sleep(_BLOCKED_POLL)

    async def _refuse_deadlock(self, job: StoredJob, waiter_id: str) -> None:
        if not (job.behind_sequence or job.behind_key):
            return
        waiter = await self._find_in(self.queue, waiter_id, SUMMARY)
        if waiter is None or waiter.state != "active":
            return
        if job.behind_sequence:
            stuck, what = waiter.sequence == job.sequence, f"sequence {job.sequence!r}"
        else:
            stuck = (waiter.task, waiter.group, waiter.key) == (job.task, job.group, job.key)
            what = f"key {job.key!r}"
        if stuck:
            raise ConfigurationError(
                f"job {waiter_id!r} would wait for ever for job {job.id!r}, which is behind it in "
                f"{what}; return without waiting for that job"
            )

    async def _find_moved(self, how: Read) -> StoredJob | None:
        """A generated id names one job in all queues. A chosen id does so with its nonce."""
        if self.address.meta is None:
            return None
        nonce = meta.load(self.address.meta).get("nonce")
        queues = [*{*await self.client.ask(lambda store: store.queues())} - {self.queue}]
        found = await asyncio.gather(*(self._find_in(queue, self.id, how) for queue in queues))
        for queue, job in zip(queues, found, strict=True):
            if job is not None and meta.load(job.meta).get("nonce") == nonce:
                self.address.queue = queue
                return job
        return None

    async def _find_in(self, queue: str, id: str, how: Read) -> StoredJob | None:
        return await self.client.with_retries(lambda session: session.read(queue, id, how))


def no_result(
    queue: str, id: str, state: str, error: AttemptError | None = None
) -> AsyncQueueError:
    """What waiting for a job raises when the job has failed, been cancelled or gone."""
    name = f"job {id!r} in queue {queue!r}"
    if state == "failed":
        return JobFailed(f"{name} failed: {error}", error)
    if state == "cancelled":
        by_store = error is not None and error.type in (EXPIRED.type, SUPERSEDED.type)
        return JobCancelled(f"{name} was cancelled" + (f" ({error})" if by_store else ""))
    return JobNotFound(f"no {name}; it may have been deleted or pruned")


def too_slow(queue: str, id: str, timeout: float) -> ResultTimeout:
    return ResultTimeout(f"job {id!r} in queue {queue!r} did not finish in {timeout:g} s")


def other_task(queue: str, id: str, wanted: str, found: str) -> JobNotFound:
    return JobNotFound(
        f"no job {id!r} of {wanted}() in queue {queue!r}; that id belongs to a job of {found}()"
    )


def describe(queue: str, job: StoredJob) -> JobInfo:
    arguments = decode_data(job.payload)
    reason: Reason | None = decode_data(job.waiting_for)
    facts = meta.load(job.meta)
    parent = facts.get("parent")
    return JobInfo(
        id=job.id,
        queue=queue,
        task=job.task,
        state=job.state,
        priority=job.priority,
        group=job.group or None,
        attempts=job.attempts,
        enqueued_at=checks.to_datetime(job.enqueued_at),
        run_at=checks.to_datetime(job.ready_at),
        started_at=checks.optional_datetime(job.started_at),
        finished_at=checks.optional_datetime(job.finished_at),
        worker=job.worker,
        progress=_progress(job, reason),
        errors=job.errors,
        arguments=arguments if isinstance(arguments, dict) else None,
        result=decode_data(job.result),
        headers=facts.get("headers", {}),
        key=job.key,
        expires_at=checks.optional_datetime(job.expires_at),
        waiting_for=_waiting_for(job, reason),
        parent=parent and JobRef(queue=parent[0], id=parent[1]),
        since=checks.to_datetime(job.since),
        sequence=job.sequence,
        blocks_sequence=job.blocks_sequence,
        superseded_by=job.superseded_by,
    )


def _progress(job: StoredJob, reason: Reason | None) -> Progress | None:
    if reason and (join := reason.get("join")):
        total = join["total"]
        ended = min(total, join["earlier"] + job.topics.get(join["topic"], 0))
        return Progress(fraction=ended / total, message=f"{ended:,} of {total:,} children ended")
    report = decode_data(job.progress)
    return Progress(fraction=report["fraction"], message=report["message"]) if report else None


def _waiting_for(job: StoredJob, reason: Reason | None) -> WaitingFor | None:
    if reason:
        until = checks.optional_datetime(reason["until"])
        return WaitingFor(kind=reason["kind"], name=reason["name"], until=until)
    if job.behind_sequence:
        return WaitingFor(kind="sequence", name=job.sequence or "")
    return WaitingFor(kind="key", name=job.key or "") if job.behind_key else None

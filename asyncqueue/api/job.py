"""A handle on one job."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any, Generic, TypeVar

from asyncqueue.client import Client, blocking
from asyncqueue.errors import (
    JobCancelled,
    JobFailed,
    JobNotFound,
    ResultTimeout,
    StoreUnavailable,
)
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import Action
from asyncqueue.values import checks, meta
from asyncqueue.values.checks import Duration
from asyncqueue.values.codec import decode_data
from asyncqueue.values.model import FINISHED, JobInfo, Progress

R_co = TypeVar("R_co", covariant=True)

_SAFETY_POLL = 3.0
"""Seconds between a waiter's own looks, in case a message was lost."""


class Job(Generic[R_co]):
    """A job's address, and what can be done with it. Making one asks nothing of the store."""

    __slots__ = ("_client", "_decode", "created", "id", "queue")

    def __init__(
        self, client: Client, queue: str, id: str, decode: Callable[[bytes], Any] = decode_data
    ) -> None:
        self._client = client
        self._decode = decode
        self.queue = queue
        self.id = id
        self.created = False
        """Whether the enqueue that returned this handle made the job; not if its id existed."""

    def __repr__(self) -> str:
        return f"<Job {self.id!r} in {self.queue!r}>"

    async def info(self) -> JobInfo:
        """The job as it is now. Raises `JobNotFound`."""
        return describe(self.queue, await self._read(bodies=True))

    async def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to finish, and return what its handler returned.

        Raises `JobFailed`, `JobCancelled`, `JobNotFound` or `TimeoutError`. A timeout of 0 looks
        once and doesn't wait.
        """
        limit = checks.optional_seconds("timeout", timeout)
        job = await self._read(bodies=True) if limit == 0 else None
        if job is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(limit):
                    job = await self._finish()
        name = f"job {self.id!r} in queue {self.queue!r}"
        if job is None or job.state not in FINISHED:
            raise ResultTimeout(f"{name} did not finish in {limit:g} s")
        if job.state == "cancelled":
            raise JobCancelled(f"{name} was cancelled")
        if job.state == "failed":
            error = job.errors[-1] if job.errors else None
            raise JobFailed(f"{name} failed: {error}", error)
        result: R_co = self._decode(job.result)
        return result

    def result_sync(self, timeout: Duration | None = None) -> R_co:
        """`result`, for synchronous code."""
        return blocking.run(self.result(timeout))

    async def watch(self) -> AsyncGenerator[JobInfo]:
        """Yield the job now and whenever it changes, until it has finished.

        Changes in quick succession may come as one.
        """
        async with aclosing(self._changes(bodies=True)) as changes:
            async for job in changes:
                yield describe(self.queue, job)
                if job.state in FINISHED:
                    return

    async def cancel(self) -> bool:
        """Cancel the job, and its handler if it is running. False if it had finished."""
        job = await self._read(bodies=False)
        return await self._change("cancel", keep=meta.retention(meta.load(job.meta)))

    async def retry(self) -> bool:
        """Run a failed or cancelled job afresh, or a scheduled one now. False for any other."""
        await self._read(bodies=False)
        return await self._change("retry")

    async def delete(self) -> bool:
        """Remove the job in any state, cancelling its handler. False if there was no such job."""
        return await self._change("delete")

    async def _change(self, action: Action, keep: int | None = None) -> bool:
        return bool(
            await self._client.ask(
                lambda store: store.change(self.queue, action, [self.id], keep=keep)
            )
        )

    async def _read(self, *, bodies: bool) -> StoredJob:
        job = await self._client.with_retries(
            lambda session: (session.full_reads if bodies else session.reads).submit(
                self.queue, self.id
            )
        )
        if job is None:
            raise JobNotFound(
                f"no job {self.id!r} in queue {self.queue!r}; it may have been deleted or pruned"
            )
        return job

    async def _finish(self) -> StoredJob | None:
        async with aclosing(self._changes(bodies=False)) as changes:
            async for job in changes:
                if job.state == "completed":
                    return await self._read(bodies=True)
                if job.state in FINISHED:
                    return job
        return None

    async def _changes(self, *, bodies: bool) -> AsyncGenerator[StoredJob]:
        last: StoredJob | None = None
        async with self._client.session() as session:
            with session.watch(self.queue, self.id) as changed:
                while True:
                    changed.clear()
                    try:
                        job = await self._read(bodies=bodies)
                    except StoreUnavailable:
                        if last is None:
                            raise
                        continue  # the job outlasts an outage, and so does waiting for it
                    if job != last:
                        yield (last := job)
                    timer = asyncio.get_running_loop().call_later(_SAFETY_POLL, changed.set)
                    try:
                        await changed.wait()
                    finally:
                        timer.cancel()


def describe(queue: str, job: StoredJob) -> JobInfo:
    progress, arguments = decode_data(job.progress), decode_data(job.payload)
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
        started_at=None if job.started_at is None else checks.to_datetime(job.started_at),
        finished_at=None if job.finished_at is None else checks.to_datetime(job.finished_at),
        worker=job.worker,
        progress=progress and Progress(fraction=progress["fraction"], message=progress["message"]),
        errors=job.errors,
        arguments=arguments if isinstance(arguments, dict) else None,
        result=decode_data(job.result),
    )

"""A handle on one job."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any, Generic, Self, TypeVar, cast

from asyncqueue.api.actions import change
from asyncqueue.api.reading import AWAIT_CHANGE, WHOLE, JobReader, describe
from asyncqueue.api.recording import recorded
from asyncqueue.api.spec import JobAddress
from asyncqueue.api.state import AppState
from asyncqueue.client import blocking
from asyncqueue.durable.control import actions
from asyncqueue.durable.control.current import DURABLE, refuse_in_workflow, runtime
from asyncqueue.durable.control.reading import steps
from asyncqueue.errors import ConfigurationError, JobNotFound, ResultTimeout
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import FINISHED, JobInfo, StepInfo

R_co = TypeVar("R_co", covariant=True)


class Job(Generic[R_co]):
    """A job's address, and what can be done with it. Making one asks nothing of the store."""

    __slots__ = ("_address", "_app", "_decode")

    def __init__(
        self, app: AppState, address: JobAddress, decode: Callable[[bytes], Any] = decode_data
    ) -> None:
        self._app = app
        self._address = address
        self._decode = decode

    def __repr__(self) -> str:
        return f"<Job {self.id!r} in {self.queue!r}>"

    def __copy__(self) -> Self:
        return type(self)(self._app, copy.copy(self._address), self._decode)

    @property
    def id(self) -> str:
        return self._address.id

    @property
    def queue(self) -> str:
        """The queue in which the job was last seen."""
        return self._address.queue

    @property
    def created(self) -> bool:
        """Whether the enqueue that returned this handle made the job; not if its id existed."""
        return self._address.created

    @property
    def _reader(self) -> JobReader:
        return JobReader(self._app.client, self._address)

    @recorded
    async def info(self) -> JobInfo:
        """The job as it is now. Raises `JobNotFound`."""
        job = await self._reader.read(WHOLE)
        return describe(self.queue, job)

    async def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to finish, and return what its handler returned.

        If a newer job with its key has taken the place of its retry, this is that job's result.
        Raises `JobFailed`, `JobCancelled`, `JobNotFound` or `TimeoutError`. A timeout of 0 looks
        once and doesn't wait.
        """
        limit = checks.optional_seconds("timeout", timeout)
        if workflow := DURABLE.get():
            task = self._address.task
            return cast(R_co, await workflow.result(self.queue, self.id, self._decode, limit, task))
        return cast(R_co, self._decode(await self._reader.result(limit)))

    def result_sync(self, timeout: Duration | None = None) -> R_co:
        """`result`, for synchronous code."""
        refuse_in_workflow("result_sync()", "use `await job.result()`")
        if timeout == 0 or not blocks_a_worker(self):
            return blocking.run(self.result(timeout))
        with suppress(ResultTimeout):
            return blocking.run(self.result(0))
        raise ConfigurationError(
            f"result_sync() would block the event loop of a worker that may have to run job "
            f"{self.id!r}; use `await job.result()`"
        )

    @recorded
    async def steps(self) -> list[StepInfo]:
        """A workflow's history, oldest first; empty for any other job. Raises `JobNotFound`."""
        await self._reader.read()
        return await steps(self._app.client, self.queue, self.id)

    @recorded
    async def streams(self) -> list[str]:
        """The names of the streams that the job has written to. Raises `JobNotFound`."""
        await self._reader.read()
        return await StoredStreams(self._app.client, self.queue, self.id).names()

    async def replay(self) -> None:
        """Run today's code of a workflow against the job's history. It runs no step, and changes
        nothing. Raises `Diverged` if the workflow could not resume, or `JobNotFound`."""
        refuse_in_workflow("replay()", "check the deploy with `asyncqueue replay`")
        job = await self._reader.read(WHOLE)
        await runtime.replay(self._app, self.queue, job)

    async def watch(self) -> AsyncGenerator[JobInfo]:
        """Yield the job now and whenever it changes, until it has finished.

        Changes in quick succession may come as one.
        """
        refuse_in_workflow("watch()", "use `await job.result()` or `await job.info()`")
        async with aclosing(self._reader.changes(AWAIT_CHANGE)) as changes:
            async for job in changes:
                yield describe(self.queue, job)
                if job.state in FINISHED:
                    return

    @recorded
    async def cancel(self, *, force: bool = False) -> bool:
        """Cancel the job, and its handler if it is running. False if it had finished.

        A workflow that has started gets `CancelledError`, may run steps to clean up, and then ends
        `cancelled`. With `force` it ends at once, as any other job does.
        """
        force = checks.boolean("force", force)
        job = await self._reader.read()
        return await actions.cancel_one(self._app.client, self.queue, job, force=force)

    @recorded
    async def retry(self, *, from_step: int | None = None) -> bool:
        """Run a failed or cancelled job afresh, or a scheduled one now. False for any other.

        A workflow resumes at its failure. If steps ran after that, such as a refund, this returns
        False unless it is given `from_step`, which forgets that step and all later ones. With
        `from_step`, a completed workflow can be retried too.
        """
        job = await self._reader.read()
        if from_step is not None:
            return await actions.retry_from(self._app.client, self.queue, job, from_step)
        return bool(await actions.retry(self._app.client, self.queue, [job], before=job.since))

    @recorded
    async def skip(self) -> bool:
        """Let the rest of a failed job's sequence go on. False if the job wasn't holding it up."""
        job = await self._reader.read()
        client, task = self._app.client, job.task or None
        return bool(
            await change(client, self.queue, Change("skip", [job.id], before=job.since, task=task))
        )

    @recorded
    async def delete(self) -> bool:
        """Remove the job in any state, cancelling its handler. False if there was no such job."""
        try:
            job = await self._reader.find()
        except JobNotFound:
            return False
        # A job whose record is lost may still have parts, which a queue's handle can delete.
        if job is None and self._address.task:
            return False
        task = job.task if job and job.task else None
        return bool(
            await change(self._app.client, self.queue, Change("delete", [self.id], task=task))
        )


def blocks_a_worker(job: Job[Any]) -> bool:
    try:
        return asyncio.get_running_loop() in job._app.worker_loops
    except RuntimeError:
        return False


def app_of_job(job: Job[Any]) -> AppState:
    return job._app


def task_of(job: Job[Any]) -> str | None:
    """The task that the handle is for; None for a handle that was asked of a queue."""
    return job._address.task


async def job_record(job: Job[Any]) -> StoredJob:
    """The job as it is stored, without its bodies. Raises `JobNotFound`."""
    return await job._reader.read()

"""A handle on one job."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext, suppress
from typing import Any, Generic, TypeVar, cast

from asyncqueue.api.context import CURRENT
from asyncqueue.client import Client, blocking
from asyncqueue.client.session import Read
from asyncqueue.durable.control import outbox
from asyncqueue.durable.control.current import DURABLE
from asyncqueue.durable.control.history import prepare_retry, read_history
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
from asyncqueue.stores.contract.store import EXPIRED, SUPERSEDED, Action
from asyncqueue.values import checks, meta
from asyncqueue.values.checks import Duration
from asyncqueue.values.codec import decode_data
from asyncqueue.values.model import (
    FINISHED,
    AttemptError,
    JobInfo,
    JobRef,
    Progress,
    State,
    StepInfo,
    WaitingFor,
)

R_co = TypeVar("R_co", covariant=True)

_SHORT_WAIT = 0.5
"""With a shorter timeout, the first look doesn't wait for the subscription to start."""
_SUMMARY, _WHOLE, _RESULT = Read(), Read(bodies=True), Read(results=True)
_AWAIT_END, _AWAIT_CHANGE = Read(results=True, watch=True), Read(bodies=True, watch=True)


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
        return describe(self.queue, await self._read(_WHOLE))

    async def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to finish, and return what its handler returned.

        Raises `JobFailed`, `JobCancelled`, `JobNotFound` or `TimeoutError`. A timeout of 0 looks
        once and doesn't wait.
        """
        limit = checks.optional_seconds("timeout", timeout)
        if workflow := DURABLE.get():
            return cast(R_co, await workflow.result(self.queue, self.id, self._decode, limit))
        job = await self._read(_RESULT) if limit == 0 else None
        if job is None:
            with suppress(TimeoutError), _lending(self.queue, self.id):
                async with asyncio.timeout(limit):
                    job = await self._finish(at_once=limit is not None and limit < _SHORT_WAIT)
        if job is None or job.state not in FINISHED:
            raise too_slow(self.queue, self.id, limit or 0)
        if job.state != "completed":
            raise no_result(self.queue, self.id, job.state, job.errors[-1] if job.errors else None)
        result: R_co = self._decode(job.result)
        return result

    def result_sync(self, timeout: Duration | None = None) -> R_co:
        """`result`, for synchronous code."""
        if DURABLE.get():
            raise ConfigurationError("in a workflow, use `await job.result()`, not result_sync()")
        return blocking.run(self.result(timeout))

    async def steps(self) -> list[StepInfo]:
        """A workflow's history, oldest first; empty for any other job. Raises `JobNotFound`."""
        await self._read(_SUMMARY)
        history, _ = await read_history(self._client, self.queue, self.id)
        return history.steps()

    async def watch(self) -> AsyncGenerator[JobInfo]:
        """Yield the job now and whenever it changes, until it has finished.

        Changes in quick succession may come as one.
        """
        async with aclosing(self._changes(_AWAIT_CHANGE)) as changes:
            async for job in changes:
                yield describe(self.queue, job)
                if job.state in FINISHED:
                    return

    async def cancel(self) -> bool:
        """Cancel the job, and its handler if it is running. False if it had finished."""
        job = await self._read(_SUMMARY)
        return await self._change("cancel", keep=meta.retention(meta.load(job.meta)))

    async def retry(self, *, from_step: int | None = None) -> bool:
        """Run a failed or cancelled job afresh, or a scheduled one now. False for any other.

        A workflow resumes at its failure. If steps ran after that, such as a refund, this returns
        False unless it is given `from_step`, which forgets that step and all later ones.
        """
        job = await self._read(_SUMMARY)
        allowed = await prepare_retry(self._client, self.queue, job, from_step)
        return allowed and await self._change("retry")

    async def delete(self) -> bool:
        """Remove the job in any state, cancelling its handler. False if there was no such job."""
        with suppress(JobNotFound):  # a job whose record is lost may still have parts to delete
            await self._read(_SUMMARY)
        return await self._change("delete")

    async def _change(self, action: Action, keep: int | None = None) -> bool:
        return bool(await change(self._client, self.queue, action, [self.id], keep=keep))

    async def _read(self, how: Read) -> StoredJob:
        job = await self._client.with_retries(
            lambda session: session.read(self.queue, self.id, how)
        )
        if job is None:
            raise no_result(self.queue, self.id, "deleted")
        self.id = job.id  # that of the job which absorbed this one, if one did
        return job

    async def _finish(self, *, at_once: bool) -> StoredJob | None:
        async with aclosing(self._changes(_AWAIT_END, at_once=at_once)) as changes:
            async for job in changes:
                if job.state in FINISHED:
                    return job
        return None

    async def _changes(self, how: Read, *, at_once: bool = False) -> AsyncGenerator[StoredJob]:
        last: StoredJob | None = None
        async with self._client.session() as session:
            while True:
                watched = self.id
                with session.watchers.watch(self.queue, watched) as changed:
                    if at_once:
                        changed.set()
                    while self.id == watched:
                        await changed.wait()
                        changed.clear()
                        try:
                            job = await self._read(how)
                        except StoreUnavailable:
                            if last is None:
                                raise
                            changed.set()  # the job outlasts an outage, and so does waiting for it
                            continue
                        if job != last:
                            yield (last := job)


async def change(
    client: Client,
    queue: str,
    action: Action,
    ids: Sequence[str],
    *,
    only: State | None = None,
    keep: int | None = None,
) -> int:
    """`Store.change`, as if sent once however often its reply is lost."""
    request = meta.new_id()
    changed = await client.ask(
        lambda store: store.change(queue, action, ids, only=only, keep=keep, request=request)
    )
    if changed and action != "retry":
        with suppress(StoreError):  # the change is made, and a worker delivers whatever is left
            await outbox.deliver(client, queue)
    return changed


def client_of(job: Job[Any]) -> Client:
    return job._client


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


def _lending(queue: str, id: str) -> AbstractContextManager[object]:
    """A handler that waits for a job lends it its slot."""
    running = CURRENT.get(None)
    return nullcontext() if running is None else running.lending(queue, id)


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
    return WaitingFor(kind="key", name=job.key or "") if job.behind_key else None

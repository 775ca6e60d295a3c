"""What a handler knows of the job that it is running."""

from __future__ import annotations

import asyncio
import concurrent.futures
import hashlib
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from types import MappingProxyType
from typing import Any, Literal, Protocol

from pydantic_core import to_json

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.client import Client
from asyncqueue.durable.control.current import DURABLE, refuse_in_workflow
from asyncqueue.errors import ConfigurationError, NoCurrentJob
from asyncqueue.stores.contract.records import ClaimedJob
from asyncqueue.streams.writers import StreamWriter
from asyncqueue.values import checks
from asyncqueue.values.meta import Meta

_MAX_MESSAGE = 1000

DEFAULT_MAX_STALL = 300

Interruption = Literal["timeout", "shutdown", "lost", "suspend", "cancel"]
"""Why an attempt is being stopped. A job that is cancelled or deleted has lost its lock. A workflow
stops its own attempt with `suspend`, and one of its steps with `cancel`."""


class Writer(Protocol):
    """Buffers what an attempt writes to the store."""

    async def flush(self) -> None:
        """Store all that has been written. It is called on the job's `loop`."""


class Completion(Protocol):
    """Writes an attempt's result in the handler's own transaction."""

    async def write(self, result: Any, tx: object) -> None: ...

    def write_sync(self, result: Any, tx: object) -> None: ...


class Storage(Protocol):
    """What a running job needs of its app to write to the store."""

    client: Client
    max_stream: int


class RunningJob(Protocol):
    """What the library knows of a running job. The `JobContext` that users hold wraps one."""

    meta: Meta
    task: TaskDefinition | None
    interruption: Interruption | None
    completing: bool
    """The job's handler has called `complete(tx=)`."""
    writers: dict[object, Writer]
    """Under keys of their owners' choice. They are flushed before the attempt gets its outcome."""
    cleanups: dict[object, Callable[[], None]]
    """Called if the attempt's code is still running `max_stall` after it was cancelled."""

    @property
    def claimed(self) -> ClaimedJob: ...

    @property
    def token(self) -> str: ...

    @property
    def locks(self) -> Sequence[tuple[ClaimedJob, str]]:
        """The job, or a batch's jobs in the order of its items, each with its token."""

    @property
    def app(self) -> Storage | None: ...

    @property
    def max_stall(self) -> float: ...

    @property
    def completion(self) -> Completion | None: ...

    @property
    def queue(self) -> str: ...

    @property
    def state(self) -> Any: ...

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop on which `report` and the writers must run, if it matters."""

    @property
    def last_attempt(self) -> bool: ...

    @property
    def handle(self) -> JobContext: ...

    async def report(self, progress: bytes) -> bool:
        """Record encoded progress, and say whether that was done."""

    @property
    def lending(self) -> Callable[[str, str], AbstractContextManager[None]]:
        """Given a queue and an id, wraps a wait for that job, which may use this job's slot
        meanwhile. Any thread may enter it."""


CURRENT: ContextVar[RunningJob] = ContextVar("asyncqueue_job")
STEP_KEY: ContextVar[str] = ContextVar("asyncqueue_step_key")
"""Set while a workflow's step runs."""


@dataclass(kw_only=True, eq=False)
class DetachedJob:
    """A running job with no worker at hand: in a child process, or in a test."""

    claimed: ClaimedJob
    queue: str
    token: str = ""
    locks: Sequence[tuple[ClaimedJob, str]] = ()
    app: Storage | None = None
    meta: Meta = field(default_factory=Meta)
    state: Any = None
    loop: asyncio.AbstractEventLoop | None = None
    task: TaskDefinition | None = None
    last_attempt: bool = False
    interruption: Interruption | None = None
    completing: bool = False
    max_stall: float = DEFAULT_MAX_STALL
    writers: dict[object, Writer] = field(default_factory=dict)
    cleanups: dict[object, Callable[[], None]] = field(default_factory=dict)
    completion: Completion | None = None
    lending: Callable[[str, str], AbstractContextManager[None]] = lambda queue, id: nullcontext()
    on_progress: Callable[[bytes], bool] | None = None
    """A blocking function that records progress."""

    @property
    def handle(self) -> JobContext:
        return JobContext(self)

    async def report(self, progress: bytes) -> bool:
        return self.on_progress is not None and self.on_progress(progress)


class JobContext:
    """The running job. Get it from `current_job()`."""

    __slots__ = ("_job",)

    def __init__(self, job: RunningJob) -> None:
        self._job = job

    def __repr__(self) -> str:
        return f"<JobContext of {self.id!r} in {self.queue!r}, attempt {self.attempt}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobContext) and running_job(other) is self._job

    def __hash__(self) -> int:
        return id(self._job)

    @property
    def id(self) -> str:
        return self._job.claimed.id

    @property
    def queue(self) -> str:
        return self._job.queue

    @property
    def task(self) -> str:
        return self._job.claimed.task

    @property
    def state(self) -> Any:
        """Whatever the app's lifespan yielded."""
        return self._job.state

    @property
    def attempt(self) -> int:
        """This attempt's number, from 1."""
        return self._job.claimed.attempt

    @property
    def last_attempt(self) -> bool:
        """Whether the job has no attempt left after this one."""
        return self._job.last_attempt

    @property
    def interrupted(self) -> bool:
        """Whether the attempt has timed out, or been cancelled or shut down.

        A thread can't be cancelled, so a long plain `def` handler should poll this.
        """
        return self._job.interruption is not None

    @property
    def priority(self) -> int:
        return self._job.claimed.priority

    @property
    def group(self) -> str | None:
        return self._job.claimed.group or None

    @property
    def enqueued_at(self) -> datetime:
        return checks.to_datetime(self._job.claimed.enqueued_at)

    @property
    def tick(self) -> datetime | None:
        """The nominal time of the schedule's tick that made this job, if one did."""
        tick = self._job.meta.get("tick")
        return None if tick is None else checks.to_datetime(tick)

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers that the job was enqueued with. The jobs that it enqueues inherit them.

        A batch has only the headers that all its items share.
        """
        return MappingProxyType(self._job.meta.get("headers", {}))

    @property
    def step_key(self) -> str:
        """An idempotency key: the same in every attempt of this step or, outside one, this job.

        A batch's key is the same only for the same items.
        """
        return STEP_KEY.get(None) or job_key(self._job)

    async def progress(self, fraction: float, message: str = "") -> bool:
        """Report how far the job has come, from 0 to 1.

        Returns whether it was recorded: not if the store is away, or the job's lock is lost.
        """
        report = _encode_progress(fraction, message)
        if workflow := DURABLE.get():
            workflow.report(report)
            return True
        if asyncio.get_running_loop() is not self._job.loop:
            # A plain handler may run a loop of its own, which can't use the worker's connections.
            return await asyncio.to_thread(self._report_from_thread, report)
        return await self._job.report(report)

    def progress_sync(self, fraction: float, message: str = "") -> bool:
        """`progress`, for a plain `def` handler or another thread."""
        report = _encode_progress(fraction, message)
        if workflow := DURABLE.get():
            workflow.report(report)
            return True
        try:
            on_loop = asyncio.get_running_loop() is self._job.loop
        except RuntimeError:
            on_loop = False
        if on_loop:
            raise ConfigurationError("in an async handler, use `await job.progress(...)`")
        return self._report_from_thread(report)

    async def complete(self, result: Any, *, tx: object) -> None:
        """Make this job's completion, or this step's, part of the handler's open transaction.

        Once `tx` commits, the job is completed with `result` and never runs again. If `tx` rolls
        back, the attempt ends as it would have without this call. A batch gives one result for each
        item, as it would return them. Raises `LockLost` in an attempt that has lost its job.
        """
        refuse_in_workflow("complete(tx=)")
        if completion := self._job.completion:
            if tx is not None and (writer := self._stream_writer()):
                await writer.flush_into(tx)
            await completion.write(result, tx)

    def complete_sync(self, result: Any, *, tx: object) -> None:
        """`complete`, for a blocking connection."""
        refuse_in_workflow("complete_sync(tx=)")
        if completion := self._job.completion:
            if tx is not None and (writer := self._stream_writer()):
                writer.flush_into_sync(tx)
            completion.write_sync(result, tx)

    def _stream_writer(self) -> StreamWriter | None:
        writer = self._job.writers.get(StreamWriter)
        return writer if isinstance(writer, StreamWriter) else None

    def _report_from_thread(self, progress: bytes) -> bool:
        job = self._job
        if isinstance(job, DetachedJob):
            return job.on_progress is not None and job.on_progress(progress)
        assert job.loop is not None
        return _run_on(job.loop, job.report(progress))


def _run_on(loop: asyncio.AbstractEventLoop, report: Coroutine[Any, Any, bool]) -> bool:
    """False if the loop closes first: a thread may outlive its attempt and its worker."""
    try:
        answer = asyncio.run_coroutine_threadsafe(report, loop)
    except RuntimeError:
        report.close()
        return False
    while not loop.is_closed() and not answer.done():
        with suppress(TimeoutError, concurrent.futures.CancelledError):
            answer.exception(timeout=1)
    return answer.done() and not answer.cancelled() and answer.result()


def _encode_progress(fraction: float, message: str) -> bytes:
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        raise ConfigurationError(f"progress runs from 0 to 1, got {checks.brief(fraction)}")
    text = checks.clean(str(message), _MAX_MESSAGE)
    return to_json({"fraction": float(fraction), "message": text})


def running_job(context: JobContext) -> RunningJob:
    return context._job


async def flush_writers(job: RunningJob) -> None:
    for writer in list(job.writers.values()):
        await writer.flush()


def job_key(job: RunningJob) -> str:
    """Names one job for life. A later job with its id has another nonce, and so another key."""
    identity = to_json([job.claimed.id, job.meta.get("nonce", "")])
    return hashlib.sha256(identity).hexdigest()[:32]


Middleware = Callable[[JobContext, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async def middleware(job, call_next)`: runs around each handler and returns its result."""


def current_job() -> JobContext:
    """The job that this code is running for."""
    try:
        return CURRENT.get().handle
    except LookupError:
        raise NoCurrentJob(
            "current_job() works only inside a job that a worker runs; "
            "enqueue the task rather than calling it"
        ) from None

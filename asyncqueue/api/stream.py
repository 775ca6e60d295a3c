"""Live output from jobs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import wait
from contextlib import aclosing, suppress
from copy import copy
from functools import cached_property
from time import monotonic
from typing import Any, Generic, TypeVar, get_args

from pydantic_core import from_json, to_json

from asyncqueue.api import stream_reading
from asyncqueue.api.context import CURRENT, RunningJob
from asyncqueue.api.job import Job, blocks_a_worker
from asyncqueue.api.stream_reading import Events, stored_streams
from asyncqueue.client import blocking
from asyncqueue.durable.control.current import DURABLE, refuse_in_workflow
from asyncqueue.errors import (
    ConfigurationError,
    InvalidArguments,
    InvalidResult,
    JobNotFound,
    NoCurrentJob,
    PayloadTooLarge,
)
from asyncqueue.streams import cursors
from asyncqueue.streams.cursors import Place
from asyncqueue.streams.output import Output
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.streams.writers import STEP_WRITER, StreamWriter, is_on
from asyncqueue.values import checks
from asyncqueue.values.codec import Codec
from asyncqueue.values.sets import with_stable_sets

T = TypeVar("T")

_MAX_ITEM = 1 << 20
_LONGEST_STRETCH = 0.001
"""Seconds for which a handler that awaits nothing but `write` keeps its items from being sent."""


class Stream(Generic[T]):
    """`Stream[str]("tokens")`. Each job has a stored list of items for each name.

    With `keep_last`, a job keeps only that many of the latest items.
    """

    Item = cursors.Item
    Rewind = cursors.Rewind

    def __init__(self, name: str, *, keep_last: int | None = None) -> None:
        self.name = checks.name("a stream's name", name)
        self.keep_last = None if keep_last is None else checks.integer("keep_last", keep_last, 1)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}>"

    async def write(self, value: T, *, item: int | None = None) -> None:
        """Add a value to the running job's stream. It is stored before the attempt's outcome.

        A batch writes to the stream of each of its items, or only of the one at index `item`.
        Raises `InvalidArguments`, `PayloadTooLarge`, `StreamFull` or `LockLost`.
        """
        data = self._encode(value)
        if workflow := DURABLE.get():
            if item is not None:
                checks.integer("item", item, 0, 0)
            workflow.write(self.name, self.keep_last, data)
            return
        writer = self._writer()
        for room in writer.write(self.name, self.keep_last, data, item):
            with suppress(Exception):  # the writer sees to it
                await asyncio.wrap_future(room)
        if (now := monotonic()) - writer.yielded_at > _LONGEST_STRETCH:
            writer.yielded_at = now
            await asyncio.sleep(0)

    def write_sync(self, value: T, *, item: int | None = None) -> None:
        """`write`, for a plain `def` handler or step."""
        refuse_in_workflow("write_sync()", "use `await stream.write()`")
        data, writer = self._encode(value), self._writer()
        _refuse_blocking(writer, "write")
        for room in writer.write(self.name, self.keep_last, data, item):
            wait([room])

    async def flush(self) -> None:
        """Wait until all that this attempt has written, to any stream, is stored."""
        if DURABLE.get() is None:  # a workflow stores its writes before it does anything else
            await self._writer().flush()

    def flush_sync(self) -> None:
        """`flush`, for a plain `def` handler or step."""
        refuse_in_workflow("flush_sync()", "use `await stream.flush()`")
        _refuse_blocking(writer := self._writer(), "flush")
        blocking.run(writer.flush())

    async def read(
        self, job: Job[Any], *, after: str | None = None, follow: bool = True
    ) -> AsyncGenerator[cursors.Item[T] | cursors.Rewind]:
        """Yield each event once, from the start or from `after`, until the job has ended.

        With `follow=False`, it stops when it has read all that there is now.
        Raises `JobNotFound`, `InvalidCursor`, `StreamTrimmed` or `InvalidResult`.
        """
        refuse_in_workflow("read()", "use `await stream.latest()` or a signal")
        async with aclosing(self._pages(job, after, follow)) as pages:
            async for page in pages:
                for event in page:
                    yield event

    def read_sync(
        self, job: Job[Any], *, after: str | None = None, follow: bool = True
    ) -> Generator[cursors.Item[T] | cursors.Rewind]:
        """`read`, for synchronous code."""
        refuse_in_workflow("read_sync()", "use `await stream.latest()` or a signal")
        pages = self._pages(job, after, follow)
        if follow and blocks_a_worker(job):
            raise ConfigurationError(
                f"read_sync() would block the event loop of a worker that may have to run job "
                f"{job.id!r}; use `async for event in stream.read(job)`"
            )
        try:
            while (page := blocking.run(_next_page(pages))) is not None:
                yield from page
        except GeneratorExit:
            # Not waited for: a garbage collection may close this on the background loop itself.
            asyncio.run_coroutine_threadsafe(_close(pages), blocking.background_loop())
            raise

    async def latest(self, job: Job[Any]) -> T | None:
        """The last value that stands, or None. Raises `JobNotFound`."""
        return next(iter(await self.tail(job, 1)), None)

    def latest_sync(self, job: Job[Any]) -> T | None:
        """`latest`, for synchronous code."""
        refuse_in_workflow("latest_sync()", "use `await stream.latest()`")
        return blocking.run(self.latest(job))

    async def tail(self, job: Job[Any], count: int) -> list[T]:
        """The last `count` values that stand, oldest first. Raises `JobNotFound`."""
        count, job = checks.integer("count", count, 1), self._checked(job)

        async def read(job: Job[Any]) -> list[bytes]:
            return (await (await stored_streams(job)).tail(self.name, count))[0]

        async def read_to_record() -> bytes:
            try:
                return to_json([item.decode() for item in await read(copy(job))])
            except JobNotFound as error:
                return to_json(str(error))

        if (workflow := DURABLE.get()) is None:
            return [self._decode(item) for item in await read(job)]
        found = from_json(
            await workflow.record("stream.tail", [self.name, job.id, count], read_to_record)
        )
        if isinstance(found, str):
            raise JobNotFound(found)
        return [with_stable_sets(self._decode(item.encode())) for item in found]

    @cached_property
    def _codec(self) -> Codec:
        def shape(value: Any) -> Any: ...

        # `Stream[T](...)` sets this attribute, though only after `__init__` has run.
        kind = (*get_args(getattr(self, "__orig_class__", None)), Any)[0]
        shape.__annotations__ = {"value": kind, "return": kind}
        return Codec(f"{self.name}.write", shape)

    def _encode(self, value: T) -> bytes:
        with suppress(InvalidResult):
            return self._codec.encode_result(value, _MAX_ITEM)
        # An item is stored as a result is. The same value as an argument gets the fitting error.
        try:
            self._codec.encode((value,), {}, _MAX_ITEM)
        except PayloadTooLarge:
            raise PayloadTooLarge(
                f"an item of stream {self.name!r} is over the limit of {_MAX_ITEM:,} bytes; "
                "split it, or write a reference to the data"
            ) from None
        raise InvalidArguments(f"stream {self.name!r} can't store a {type(value).__name__}")

    def _decode(self, data: bytes) -> T:
        try:
            value: T = self._codec.decode_result(data or b"null")
        except InvalidResult as error:
            reason = str(error).partition("the stored result ")[2]
            reason = reason.replace("the return annotation", "the stream's type")
            raise InvalidResult(f"an item of stream {self.name!r} {reason}") from None
        return value

    def _pages(self, job: Job[Any], after: str | None, follow: bool) -> AsyncGenerator[Events]:
        # A browser that has had no event sends an empty Last-Event-ID, or none.
        place = Place(self.name) if after in (None, "") else Place.parse(self.name, after)
        follow = checks.boolean("follow", follow)
        return stream_reading.pages(self._checked(job), place, self._decode, follow=follow)

    def _checked(self, job: Job[Any]) -> Job[Any]:
        if not isinstance(job, Job):
            raise ConfigurationError(
                f"stream {self.name!r} is read from a Job, such as task.job(id); "
                f"got {checks.brief(job)}"
            )
        return job

    def _writer(self) -> StreamWriter:
        job = CURRENT.get(None)
        if job is None:
            raise NoCurrentJob(
                f"stream {self.name!r} can be written only inside a job that a worker runs; "
                "enqueue the task rather than calling it"
            )
        if job.completing:
            raise ConfigurationError(
                f"complete() ends the job's streams; write to {self.name!r} before calling it"
            )
        writer = job.writers.get(StreamWriter) or job.writers.setdefault(
            StreamWriter, STEP_WRITER.get() or _new_writer(job)
        )
        assert isinstance(writer, StreamWriter)
        return writer


def _new_writer(job: RunningJob) -> StreamWriter:
    app, loop = job.app, job.loop
    if app is None or loop is None:  # a handler that a test calls has no store
        return StreamWriter(())
    if job.task and job.task.workflow:
        raise ConfigurationError(
            "a workflow's middleware and dependencies run on every replay, so they can't write to "
            "its streams; write in the workflow's code or in a step"
        )
    stores = (StoredStreams(app.client, job.queue, each.id, token) for each, token in job.locks)
    return StreamWriter([Output(each, loop, app.max_stream, resumes=False) for each in stores])


def _refuse_blocking(writer: StreamWriter, method: str) -> None:
    if writer.outputs and is_on(writer.outputs[0].loop):
        raise ConfigurationError(f"in an async handler, use `await stream.{method}(...)`")


async def _next_page(pages: AsyncGenerator[Events]) -> Events | None:
    return await anext(pages, None)


async def _close(pages: AsyncGenerator[Events]) -> None:
    await pages.aclose()

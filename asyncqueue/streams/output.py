"""All that the holder of one job's lock writes to its streams.

Any thread may write. Items go into a buffer, and one task on the job's event loop sends them: what
is written during one round trip shares the next.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, cast

from asyncqueue.client.outages import persist
from asyncqueue.client.session import Session
from asyncqueue.errors import LockLost, StreamFull
from asyncqueue.stores.contract.journal import Append, JournalWrite
from asyncqueue.streams import chunks
from asyncqueue.streams.chunks import Chunk, IsWithdrawn, topic_of
from asyncqueue.streams.ends import End
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.values import meta

MAX_STREAMS = 1000
_BUFFER = 1 << 20
"""Bytes that may wait for the store before writers have to."""
_CHUNK = 32 << 10
"""A chunk takes no more items once it has this many bytes."""

_Request = tuple[Callable[[], Awaitable[None]] | None, Future[None]]


class Output:
    """With `resumes`, earlier attempts' items stand, as they do in a workflow."""

    def __init__(
        self, stored: StoredStreams, loop: asyncio.AbstractEventLoop, limit: int, *, resumes: bool
    ) -> None:
        self.stored = stored
        self.loop = loop
        self.error: Exception | None = None
        """Why nothing more can be written."""
        self._limit = limit
        self._resumes = resumes
        # The writers' threads share these, under the lock.
        self._lock = threading.Lock()
        self._buffer: list[tuple[str, Chunk]] = []
        self._open: dict[str, Chunk] = {}
        """For each stream, the buffered chunk that may take more items."""
        self._requests: list[_Request] = []
        self._names: set[str] = set()
        self._buffered = self._size = 0
        """The bytes in the buffer, and the other bytes that count against the limit."""
        self._sending = False
        # The rest belongs to the loop.
        self._ends: dict[str, End] = {}
        self._loaded = False
        self._unsent: list[JournalWrite] = []
        self._changing = asyncio.Lock()

    def offer(self, name: str, item: bytes, like: Chunk) -> bool:
        """Buffer an item, with the `keep_last`, `source` and `checkpoint` of `like`. If False, wait
        for `make_room` and offer it again."""
        size = len(item) + 1
        with self._lock:
            if self.error is not None:
                raise self.error.with_traceback(None)
            if self._buffered >= _BUFFER or self._size + self._buffered + size > self._limit:
                return False
            chunk = self._open.get(name)
            if chunk is None or chunk.size >= _CHUNK or chunk.source != like.source:
                if self._resumes and not self._loaded:
                    return False
                chunk = self._new_chunk(name, like)
            chunk.items.append(item)
            chunk.size += size
            chunk.checkpoint = like.checkpoint
            self._buffered += size
        return True

    def make_room(self, item: bytes) -> Future[None]:
        """Fails with `StreamFull` if the job has no room for the item."""
        room: Future[None] = Future()

        def check(flushed: Future[None]) -> None:
            error = flushed.exception()
            if error is None and self._size + len(item) + 1 > self._limit:
                error = StreamFull(
                    f"the streams of job {self.stored.job!r} would pass their limit of "
                    f"{self._limit:,} bytes; give the stream keep_last=, or raise App(max_stream=)"
                )
            _resolve(room, error)

        self._request(None).add_done_callback(check)
        return room

    @property
    def is_idle(self) -> bool:
        """Whether all that has been written is stored."""
        return not self._sending and self.error is None

    async def flush(self) -> None:
        """Wait until all that has been written so far is stored. Any event loop may."""
        await asyncio.wrap_future(self._request(None))

    async def checkpoints(self) -> dict[str, Any]:
        """For each stream that the job has."""
        if not self._loaded or not self.is_idle:
            await self.flush()
        return {name: end.last.checkpoint for name, end in self._ends.items()}

    async def withdraw(self, name: str, is_withdrawn: IsWithdrawn, checkpoint: Any = None) -> None:
        """Once begun, it goes on even if the caller is cancelled."""
        work = partial(self._withdraw, name, is_withdrawn, checkpoint)
        await asyncio.wrap_future(self._request(work))

    async def unstored(self) -> list[Append]:
        """The entries that the store may still lack. They are sent all the same."""
        async with self._changing:
            await self._pack()
        return [write for write in self._unsent if isinstance(write, Append)]

    def _new_chunk(self, name: str, like: Chunk) -> Chunk:
        if name not in self._names and len(self._names) >= MAX_STREAMS:
            raise StreamFull(
                f"a job can have {MAX_STREAMS:,} streams, and {name!r} is one more; put what tells "
                "them apart in the items of one stream"
            )
        self._start_sending()
        self._names.add(name)
        chunk = self._open[name] = Chunk(keep_last=like.keep_last, source=like.source)
        self._buffer.append((name, chunk))
        return chunk

    def _request(self, work: Callable[[], Awaitable[None]] | None) -> Future[None]:
        """Done once what is in the buffer has been stored, and then the work."""
        answer: Future[None] = Future()
        with self._lock:
            if self.error is None:
                self._start_sending()
                self._requests.append((work, answer))
            else:
                answer.set_exception(self.error.with_traceback(None))
        return answer

    def _start_sending(self) -> None:
        if not self._sending:
            try:
                self.loop.call_soon_threadsafe(self._spawn, context=Context())
            except RuntimeError:  # a thread may outlive its worker's event loop
                raise self._stopped() from None
            self._sending = True

    def _spawn(self) -> None:
        _Senders.of(self.stored.client.session()).add(self.loop.create_task(self._send_all()))

    async def _send_all(self) -> None:
        requests: list[_Request] = []
        try:
            while True:
                with self._lock:
                    requests, self._requests = self._requests, []
                    if not (requests or self._buffer or self._unsent):
                        self._sending = False
                        return
                async with self._changing:
                    await self._pack()
                await self._send()
                if requests:  # the lock may be given up next, so a trim can't wait for more items
                    await self._send()
                for work, answer in requests:
                    if work:
                        async with self._changing:
                            await work()
                    _resolve(answer, None)
        except BaseException as error:
            with self._lock:
                self.error = error if isinstance(error, Exception) else self._stopped()
                requests += self._requests
            for _, answer in requests:
                _resolve(answer, self.error)
            if not isinstance(error, Exception):
                raise

    async def _pack(self) -> None:
        """Turn the buffer into entries."""
        if not self._loaded:
            await self._load()
        with self._lock:
            buffer, self._buffer, self._open = self._buffer, [], {}
        size = sum(chunk.size for _, chunk in buffer)
        for name, chunk in buffer:
            if (end := self._ends.get(name)) is None:
                end = self._ends[name] = End(topic_of(name), 0, Chunk(meta.new_id()))
                self._unsent.append(self.stored.declaration(name))
            if chunk.keep_last and end.window is None:
                read = partial(self.stored.chunks, name, 0, end.total)
                end.open_window(await persist(read), chunk.keep_last)
            end.extend(chunk)
            self._unsent.append(self.stored.entry(end.topic, chunk))
        self._count(packed=size)

    async def _send(self) -> None:
        while writes := self._unsent.copy():
            await persist(partial(self.stored.send, writes))
            del self._unsent[: len(writes)]
        # Only now: a store forgets a trimmed entry's id, and would take it again in a second try.
        for end in self._ends.values():
            if end.window and (before := end.window.drop()):
                self._unsent.append(self.stored.trim(end.topic, before))

    async def _load(self) -> None:
        for name, (position, last) in (await persist(self.stored.last_chunks)).items():
            self._ends[name] = End(topic_of(name), position + 1, last)
            if not self._resumes and last.end:
                await self._rewind(self._ends[name], [chunks.emptying(last)])
            elif last.more:
                await self._withdraw(name, lambda source: False, None)
        with self._lock:
            self._names.update(self._ends)
        self._count()
        self._loaded = True

    async def _withdraw(self, name: str, is_withdrawn: IsWithdrawn, checkpoint: Any) -> None:
        await self._send()
        end = self._ends[name]
        stored = await persist(partial(self.stored.chunks, name, 0, end.total))
        added = chunks.withdrawal(end.last, stored, is_withdrawn)
        if checkpoint is not None:
            added = added or [replace(end.last, index=end.last.end, rewind=False, items=[])]
            added[-1].checkpoint = checkpoint
        if added:
            await self._rewind(end, added)

    async def _rewind(self, end: End, added: list[Chunk]) -> None:
        self._unsent += [self.stored.entry(end.topic, chunk) for chunk in added]
        if added[0].rewind and added[0].index == 0:  # no reader needs what came before
            self._unsent.append(self.stored.trim(end.topic, end.total))
        end.total, end.last, end.window = end.total + len(added), added[-1], None
        self._count()
        await self._send()

    def _count(self, packed: int = 0) -> None:
        size = sum(end.last.size for end in self._ends.values())
        with self._lock:
            self._size, self._buffered = size, self._buffered - packed

    def _stopped(self) -> LockLost:
        return LockLost(f"the worker that ran job {self.stored.job!r} has stopped")


class _Senders:
    """The tasks that are sending, which may be waiting for an absent store when a worker stops."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def of(cls, session: Session) -> _Senders:
        if cls not in session.parts:
            session.parts[cls] = cls()
        return cast(_Senders, session.parts[cls])

    def add(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _resolve(answer: Future[None], error: BaseException | None) -> None:
    if not answer.done() and answer.set_running_or_notify_cancel():
        if error is None:
            answer.set_result(None)
        else:
            answer.set_exception(error)

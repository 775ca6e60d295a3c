"""What a worker does for its child, in the context of the attempt that the child is running."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from typing import Any

import structlog
from structlog.contextvars import bind_contextvars

from asyncqueue.api.state import AppState
from asyncqueue.client import limiting
from asyncqueue.errors import StoreError
from asyncqueue.worker.attempt import Attempt
from asyncqueue.worker.executors.process import errors
from asyncqueue.worker.executors.process.messages import Channel, Raised, WorkerCall

_RETURN_TIME = 1.0
"""Seconds for returning a dead child's places in limiters. Those left lapse with their lease."""


class Services:
    def __init__(self, app: AppState, on_waits: Callable[[], None]) -> None:
        self.awaited: list[tuple[str, str]] = []
        """The queue and the id of each job whose result the child is waiting for."""
        self._app = app
        self._on_waits = on_waits
        self._attempt: Attempt | None = None
        self._context = Context()
        self._loans: list[ExitStack] = []
        """One for each of `awaited`."""
        self._limiters: dict[str, limiting.LimiterKey] = {}
        """The limiters that the child is using, by the ids under which it uses them."""

    def begin(self, attempt: Attempt) -> None:
        self._attempt, self._context = attempt, copy_context()

    def end(self) -> None:
        self._attempt, self._context = None, Context()
        self.awaited.clear()
        while self._loans:
            self._loans.pop().close()

    async def return_limiter_places(self) -> None:
        """The child is dead, so nothing that it held is in use."""
        client = self._app.client
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_RETURN_TIME):
                while self._limiters:
                    await limiting.remove_client(client, *self._limiters.popitem())

    async def serve(self, channel: Channel) -> None:
        """Answer the child's calls, until it has gone."""
        while True:
            try:
                call: WorkerCall = await channel.receive()
                answer = await getattr(self, call.method)(*call.args)
            except EOFError:
                return
            except Exception as error:
                answer = errors.pack(error)
            channel.send(answer)

    async def report(self, token: str, job: str, progress: bytes) -> bool:
        attempt = self._attempt_of(token, job)
        return attempt is not None and await attempt.report(progress)

    async def note_completion(self, token: str, job: str) -> None:
        if attempt := self._attempt_of(token, job):
            attempt.note_completion()

    async def lend(self, queue: str, job: str) -> None:
        if self._attempt is not None:
            self.awaited.append((queue, job))
            self._loans.append(ExitStack())
            self._loans[-1].enter_context(self._attempt.lending(queue, job))
            self._on_waits()

    async def end_loan(self, queue: str, job: str) -> None:
        if (queue, job) in self.awaited:
            index = self.awaited.index((queue, job))
            del self.awaited[index]
            self._loans.pop(index).close()
            self._on_waits()

    async def note_limiter(self, id: str, key: limiting.LimiterKey | None) -> None:
        if key is None:
            self._limiters.pop(id, None)
        else:
            self._limiters[id] = key

    async def log_record(
        self, fields: dict[str, Any], raised: Raised | None, bound: dict[str, Any]
    ) -> None:
        record = logging.makeLogRecord(fields)
        if raised is not None:
            error = errors.unpack(raised)
            record.exc_info = type(error), error, error.__traceback__
            record.exc_text = raised.traceback.rstrip()
        context = self._context.copy()
        context.run(bind_contextvars, **bound)
        context.run(logging.getLogger(record.name).handle, record)

    async def log_event(self, names: tuple[Any, ...], method: str, event: dict[str, Any]) -> None:
        write = getattr(structlog.get_logger(*names), method)
        self._context.copy().run(write, event.pop("event", None), **event)

    async def ask(self, verb: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        async with self._app.client.session() as session:
            return await getattr(session.store, verb)(*args, **kwargs)

    def _attempt_of(self, token: str, job: str) -> Attempt | None:
        """A thread that an earlier job left behind must not speak for the present one."""
        attempt = self._attempt
        return attempt if attempt and (attempt.token, attempt.claimed.id) == (token, job) else None

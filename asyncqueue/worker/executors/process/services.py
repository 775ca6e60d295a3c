"""What a worker does for its child, in the context of the attempt that the child is running."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

import structlog
from structlog.contextvars import bind_contextvars

from asyncqueue.api.state import AppState
from asyncqueue.stores.contract.records import ClaimedJob
from asyncqueue.worker.executors.process import errors
from asyncqueue.worker.executors.process.messages import Call, Channel, Raised

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt

Lending = Callable[[ClaimedJob, str, str], AbstractContextManager[Any]]


class Services:
    def __init__(self, app: AppState, lend_child: Lending) -> None:
        self._app = app
        self._lend_child = lend_child
        self._attempt: Attempt | None = None
        self._context = Context()
        self._loans: list[tuple[tuple[str, str], ExitStack]] = []

    def begin(self, attempt: Attempt) -> None:
        self._attempt, self._context = attempt, copy_context()

    def end(self) -> None:
        self._attempt, self._context = None, Context()
        while self._loans:
            self._loans.pop()[1].close()

    async def serve(self, channel: Channel) -> None:
        """Answer the child's calls, until it has gone."""
        while True:
            try:
                call: Call = await channel.receive()
                answer = await getattr(self, call.method)(*call.args)
            except EOFError:
                return
            except Exception as error:
                answer = errors.pack(error)
            channel.send(answer)

    async def report(self, token: str, job: str, progress: bytes) -> bool:
        # A thread that an earlier job left behind must not report for the present one.
        attempt = self._attempt
        if attempt is None or (attempt.token, attempt.claimed.id) != (token, job):
            return False
        return await attempt.report(progress)

    async def lend(self, queue: str, job: str) -> None:
        if self._attempt is not None:
            loan = ExitStack()
            self._loans.append(((queue, job), loan))
            loan.enter_context(self._attempt.lending(queue, job))
            loan.enter_context(self._lend_child(self._attempt.claimed, queue, job))

    async def end_loan(self, queue: str, job: str) -> None:
        for index, (awaited, loan) in enumerate(self._loans):
            if awaited == (queue, job):
                del self._loans[index]
                loan.close()
                return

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

"""The child's side of what it asks of its worker: progress, loans, logging, a store in memory."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import structlog
from structlog.typing import EventDict

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.store import Backend, BlockingWrites, Listener, Store
from asyncqueue.worker.executors.process import errors
from asyncqueue.worker.executors.process.messages import BlockingChannel, Raised, WorkerCall

_POLL = 0.05


class WorkerLink:
    """Any thread may call. The methods that it can name are those of `Services`."""

    def __init__(self, channel: BlockingChannel) -> None:
        self._channel = channel
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._in_use = False

    def call(self, method: str, *args: Any) -> Any:
        """Raises `StoreUnavailable` where the worker is out of reach."""
        if os.getpid() != self._pid:
            raise StoreUnavailable("a process that an isolated job forked can't reach the worker")
        with self._lock:
            if self._in_use:
                raise StoreUnavailable("a finaliser or a signal handler can't reach the worker")
            self._in_use = True
            try:
                self._channel.send(WorkerCall(method, args))
                answer = self._channel.receive()
            except (EOFError, OSError):
                raise StoreUnavailable("the worker has gone") from None
            finally:
                self._in_use = False
        if isinstance(answer, Raised):
            raise errors.unpack(answer)
        return answer

    def report(self, token: str, job: str, progress: bytes) -> bool:
        try:
            return bool(self.call("report", token, job, progress))
        except StoreUnavailable:
            return False

    def tell(self, method: str, *args: Any) -> None:
        with suppress(StoreUnavailable):
            self.call(method, *args)

    @contextmanager
    def lending(self, queue: str, job: str) -> Iterator[None]:
        self.tell("lend", queue, job)
        try:
            yield
        finally:
            self.tell("end_loan", queue, job)


def forward_logs(link: WorkerLink, levels: dict[str, int]) -> None:
    """Have the worker write this process's lines, with whatever set-up it has.

    A program often configures logging, or Sentry, in code that a child doesn't run.
    """
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    handle_here = logging.Logger.callHandlers

    def forward_record(logger: logging.Logger, record: logging.LogRecord) -> None:
        try:
            fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
            error = record.exc_info[1] if record.exc_info else None
            bound = _portable(structlog.contextvars.get_contextvars())
            link.call("log_record", _portable(fields), error and errors.pack(error), bound)
        except Exception:
            handle_here(logger, record)

    def forward_event(names: Any, method: str, event: EventDict) -> Any:
        try:
            link.call("log_event", names, method, _portable(event))
        except StoreUnavailable:
            logging.getLogger(*names[:1]).warning("%s", event)
        raise structlog.DropEvent

    # Not a handler: this also takes the place of what Sentry hooks, which the worker's will see.
    logging.Logger.callHandlers = forward_record  # type: ignore[method-assign, assignment]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.format_exc_info,
            forward_event,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.NOTSET),
        logger_factory=lambda *names: names,
    )


def _portable(fields: EventDict) -> dict[str, Any]:
    return {
        key: value if isinstance(value, str | int | float | None) else errors.portable(value)
        for key, value in fields.items()
    }


class WorkersBackend(Backend):
    """The worker's `memory://` store, as under a `Harness`."""

    description = "memory://"

    def __init__(self, link: WorkerLink) -> None:
        self._link = link

    def open(self) -> Store:
        store: Any = _WorkersStore(self._link)
        return store  # type: ignore[no-any-return]


class _WorkersStore:
    """Has every verb of `Store`, by passing it on."""

    def __init__(self, link: WorkerLink) -> None:
        self._link = link

    def __getattr__(self, verb: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: asyncio.to_thread(self._link.call, "ask", verb, args, kwargs)

    # A transaction can't leave its process, and a store in memory could not join it anyway.
    async def add_in(self, tx: object, queue: str, jobs: Sequence[Any]) -> Any:
        return await self.add(queue, jobs)

    async def append_in(self, tx: object, queue: str, appends: Sequence[Any]) -> Any:
        return await self.append(queue, appends)

    async def complete_in(self, tx: object, queue: str, outcomes: Sequence[Any]) -> list[bool]:
        return [True] * len(outcomes)

    async def prepare_sync(self, tx: object) -> BlockingWrites:
        return BlockingWrites(
            add=lambda *args: self._link.call("ask", "add", args, {}),
            append=lambda *args: self._link.call("ask", "append", args, {}),
            complete=lambda queue, outcomes: [True] * len(outcomes),
        )

    def listen(self, queue: str, listener: Listener, **_: Any) -> Callable[[], object]:
        async def poll() -> None:
            while True:
                listener(Notification.CHANGED, ())
                await asyncio.sleep(_POLL)

        return asyncio.create_task(poll()).cancel

    async def close(self) -> None:
        pass

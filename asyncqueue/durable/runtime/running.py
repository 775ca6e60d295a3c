"""A running workflow, as its own code sees it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from functools import partial
from typing import Any

from pydantic_core import to_json

from asyncqueue.api.context import CURRENT
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.spec import JobAddress, JobSpec
from asyncqueue.api.state import AppState
from asyncqueue.client.outages import persist
from asyncqueue.durable.control.current import DURABLE, Acquire
from asyncqueue.durable.history import identity
from asyncqueue.durable.history.history import History
from asyncqueue.durable.history.identity import Digests
from asyncqueue.durable.runtime.call import Call, Conclusion
from asyncqueue.durable.runtime.children import Children
from asyncqueue.durable.runtime.limiters import Places
from asyncqueue.durable.runtime.runner import Runner
from asyncqueue.durable.runtime.scheduler import LIBRARY_CALL, Scheduler
from asyncqueue.durable.runtime.streams import Written
from asyncqueue.errors import ConfigurationError
from asyncqueue.streams.chunks import Chunk


class Workflow:
    def __init__(
        self, app: AppState, task: TaskDefinition, run_id: str, history: History, *, replaying: bool
    ) -> None:
        self.app = app
        self.task = task
        self.scheduler = Scheduler(history, self._enter, replaying=replaying)
        self.children = Children(app, run_id, self.scheduler)
        self.places = Places(self.scheduler)
        self.progress: bytes | None = None
        """The code's latest report, until the store has it."""
        self.written: Written = {}
        """What the code has written to streams, until the attempt takes it."""
        self._job = CURRENT.get()
        self._step_code: dict[str, object] = {}

    @property
    def replaying(self) -> bool:
        return self.scheduler.replaying

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.scheduler.start(partial(self.task.function, *args, **kwargs), copy_context())

    async def enqueue(self, specs: Sequence[JobSpec]) -> Sequence[JobAddress]:
        return await self.children.enqueue(specs)

    async def result(
        self,
        queue: str,
        id: str,
        decode: Callable[[bytes], Any],
        timeout: float | None,
        task: str | None = None,
    ) -> Any:
        return await self.children.result(queue, id, decode, timeout, task)

    async def record(
        self, name: str, arguments: object, call: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        digests = Digests.plain(LIBRARY_CALL + identity.digest(arguments))
        preview, work = identity.preview(to_json(arguments)), partial(_request, call)
        return (await self.scheduler.make("step", name, digests, preview, work)).result

    def report(self, progress: bytes) -> None:
        if not self.replaying:
            self.progress = progress

    def write(self, stream: str, keep_last: int | None, item: bytes) -> None:
        key = self.scheduler.turn, stream
        if key not in self.written:
            self.written[key] = Chunk(keep_last=keep_last)
        self.written[key].items.append(item)

    def limited(
        self, name: str, timeout: float | None, acquire: Acquire
    ) -> AbstractAsyncContextManager[None]:
        return self.places.limited(name, timeout, acquire)

    def check_name(self, name: str, code: object) -> None:
        """Refuse a second function under one name, since either could get the other's result."""
        if self._step_code.setdefault(name, code) is not code:
            error = ConfigurationError(
                f"two functions are steps named {name!r}; give one of them another name="
            )
            self.scheduler.fail(error)
            raise error

    def _enter(self) -> None:
        DURABLE.set(self)
        CURRENT.set(self._job)


def current_workflow() -> Workflow | None:
    """None outside a workflow, and inside its steps."""
    return DURABLE.get()  # type: ignore[return-value]


async def _request(call: Callable[[], Awaitable[bytes]], runner: Runner, made: Call) -> Conclusion:
    await runner.permit(made, "request")
    return Conclusion({"outcome": "completed"}, await persist(call))

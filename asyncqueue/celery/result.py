"""Handles on the results of tasks."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from asyncqueue import run_sync
from asyncqueue.celery import jobs, states
from asyncqueue.celery.current import CeleryApp, app_or_current
from asyncqueue.celery.exceptions import TimeoutError, refused_member, unsupported
from asyncqueue.celery.outcomes import Outcome
from asyncqueue.celery.request import in_worker

R_co = TypeVar("R_co", covariant=True)

allow_join_result = refused_member("allow_join_result()", "pass disable_sync_subtasks=False")


class _Result:
    id: str
    parent: AsyncResult[Any] | GroupResult | None = None
    """The result of the step before, in a chain or a chord."""

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.id}>"

    def __eq__(self, other: object) -> bool:
        return self.id == (other.id if isinstance(other, _Result) else other)

    def __hash__(self) -> int:
        return hash(self.id)

    def get(
        self,
        timeout: float | None = None,
        propagate: bool = True,
        interval: float = 0.5,
        *,
        disable_sync_subtasks: bool = True,
        no_ack: bool = True,
        **others: object,
    ) -> Any:
        """Wait for the value. With `propagate`, a failure's exception is raised, not returned."""
        for name in others:
            raise unsupported(f"get({name}=)", "poll `state`, or watch the native job")
        if disable_sync_subtasks and in_worker():
            raise RuntimeError("Never call result.get() within a task! Use a chain or a chord")

        async def wait() -> Any:
            try:
                async with asyncio.timeout(timeout or None):
                    return await self._wait(propagate)
            except _Failed as failed:
                return failed
            except builtins.TimeoutError:
                raise TimeoutError("The operation timed out.") from None

        value = run_sync(wait())
        if isinstance(value, _Failed):
            raise value.args[0]
        return value

    async def _wait(self, propagate: bool) -> Any:
        raise NotImplementedError


class _Failed(Exception):
    """Carries a task's exception out of the event loop, which treats some kinds specially."""


class AsyncResult(_Result, Generic[R_co]):
    """The state of the task with this id. An id that the store doesn't know is PENDING."""

    ignored = False
    children = collect = as_tuple = then = date_done = refused_member(
        "a result's children, collect, as_tuple, then and date_done",
        "keep the ids, or read the native job's info()",
    )

    def __init_subclass__(cls) -> None:
        """A subclass would override Celery's own methods, which nothing here calls."""
        super().__init_subclass__()
        if cls.__module__ != __name__:
            raise unsupported(f"{cls.__name__}, a subclass of AsyncResult", "wrap a result instead")

    def __init__(self, id: str, *, app: CeleryApp | None = None, queue: str | None = None) -> None:
        if not id:
            raise ValueError(f"AsyncResult needs a task's id, got {id!r}")
        self.id = self.task_id = str(id)
        self.app = app_or_current(app)
        self._queue = queue
        self._ready: tuple[str, Any, str | None] | None = None

    if TYPE_CHECKING:

        def get(self, timeout: float | None = None, *args: Any, **options: Any) -> R_co: ...

    wait = _Result.get

    @property
    def state(self) -> str:
        return self._read()[0]

    @property
    def result(self) -> Any:
        """The value, the exception, or the `meta` of `update_state`."""
        return self._read()[1]

    status, info = state, result

    @property
    def traceback(self) -> str | None:
        return self._read()[2]

    def ready(self) -> bool:
        return self.state in states.READY_STATES

    def successful(self) -> bool:
        return self.state == states.SUCCESS

    def failed(self) -> bool:
        return self.state == states.FAILURE

    def revoke(self, *, terminate: bool = False, signal: object = None) -> None:
        """Keep the task from starting. With `terminate`, also kill it if it is running."""
        if signal not in (None, "SIGTERM", "TERM", "SIGKILL", "KILL", 9, 15):
            raise unsupported(f"revoke(signal={signal!r})", "leave it out, to kill the task")
        run_sync(jobs.revoke(self.app.asyncqueue, self.id, self._queue, terminate=terminate))

    def forget(self) -> None:
        """Delete the stored result, and those of the steps before."""
        self._ready = None
        if self.parent is not None:
            self.parent.forget()
        run_sync(jobs.forget(self.app.asyncqueue, self.id, self._queue))

    def _read(self) -> tuple[str, Any, str | None]:
        return self._ready or self._keep(
            run_sync(jobs.read(self.app.asyncqueue, self.id, self._queue))
        )

    def _keep(self, outcome: Outcome) -> tuple[str, Any, str | None]:
        seen = outcome.state, outcome.value, outcome.traceback
        if outcome.state in states.READY_STATES:
            self._ready = seen
        return seen

    async def _wait(self, propagate: bool) -> Any:
        if self.ignored:
            return None
        state, value, _ = self._ready or self._keep(
            await jobs.wait(self.app.asyncqueue, self.id, self._queue)
        )
        if propagate and state in states.PROPAGATE_STATES:
            if self.parent is not None:
                await self.parent._raise_first_failure()
            raise _Failed(value if isinstance(value, BaseException) else Exception(value))
        return value

    async def _raise_first_failure(self) -> None:
        outcome = await jobs.read(self.app.asyncqueue, self.id, self._queue)
        if outcome.state in states.PROPAGATE_STATES:
            self._keep(outcome)
            await self._wait(propagate=True)


class EagerResult(AsyncResult[R_co]):
    """The result of a task that ran in the caller."""

    def __init__(self, id: str, value: Any, state: str, traceback: str | None = None) -> None:
        super().__init__(id)
        self._ready = state, value, traceback

    def get(
        self, timeout: float | None = None, propagate: bool = True, *args: Any, **options: Any
    ) -> R_co:
        if propagate and self.state in states.PROPAGATE_STATES:
            raise self.result
        return cast(R_co, self.result if self.state in states.READY_STATES else None)

    wait = get

    def ready(self) -> bool:
        return True

    def revoke(self, *, terminate: bool = False, signal: object = None) -> None:
        self._ready = states.REVOKED, self.result, self.traceback

    def forget(self) -> None:
        """Nothing was stored."""


class GroupResult(_Result):
    """The results of a group's tasks, in the group's order."""

    save = restore = as_tuple = refused_member(
        "storing a GroupResult", "keep the ids of its results, and make an AsyncResult of each"
    )

    def __init__(self, id: str, results: Sequence[AsyncResult[Any] | GroupResult]) -> None:
        self.id = id
        self.results = self.children = list(results)

    def __iter__(self) -> Iterator[AsyncResult[Any] | GroupResult]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> AsyncResult[Any] | GroupResult:
        return self.results[index]

    join = join_native = _Result.get

    def ready(self) -> bool:
        return all(each.ready() for each in self)

    def waiting(self) -> bool:
        return not self.ready()

    def successful(self) -> bool:
        return all(each.successful() for each in self)

    def failed(self) -> bool:
        return any(each.failed() for each in self)

    def completed_count(self) -> int:
        return sum(each.successful() for each in self)

    def revoke(self, **options: Any) -> None:
        for each in self:
            each.revoke(**options)

    def forget(self) -> None:
        for each in self:
            each.forget()

    async def _wait(self, propagate: bool) -> list[Any]:
        waits = [asyncio.ensure_future(each._wait(propagate)) for each in self]
        try:
            return list(await asyncio.gather(*waits))
        finally:
            for wait in waits:
                wait.cancel()

    async def _raise_first_failure(self) -> None:
        """A chord's result raises its header's own exception, though its state has ChordError."""
        for each in self:
            await each._raise_first_failure()


Result = AsyncResult[Any] | GroupResult

"""One attempt at a workflow: run its code, record what it does, and suspend it when it waits."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any, Literal, NoReturn, TypeVar

from asyncqueue.api.context import CURRENT
from asyncqueue.durable.runtime.calls import Calls
from asyncqueue.durable.runtime.errors import Diverged, WorkflowTooLarge
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.errors import Snooze
from asyncqueue.stores.contract.records import Suspension

T = TypeVar("T")

_SHORT_WAIT = 0.1
"""Seconds. A wait that ends sooner isn't worth a suspension."""
_REPLAY_COST = 50e-6
"""About how many seconds a replay takes for each entry. A workflow lingers for that long before it
suspends, or one that waits very often would spend its time replaying."""
_LINGER_BUDGET = 2.0
"""The most seconds that one attempt lingers, in all."""
_DIVERGENCE_GRACE = 0.25
"""Seconds for another branch to make the recorded call after all."""
_LAST_WRITES = 1.0
_AFTER_LOST_LOCK = 60.0
"""Seconds for which children that were being added may still be seen to, once the lock is lost."""


class Run:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._host = journal.host
        self._settings = self._host.app.workflows
        self._woken = asyncio.Event()
        self.calls = Calls(journal, self._woken.set)
        self.hold: tuple[Literal["group", "queue"], int] | None = None
        """What a step's `Snooze` has asked to hold, and until when."""
        self._code: asyncio.Task[None] | None = None
        self._value: Any = None
        self._errors: list[BaseException] = []
        self._errands: set[asyncio.Task[Any]] = set()
        self._awaiting_write: list[asyncio.Future[None]] = []
        self._must_replay = False
        self._idle_since = self._idle_until = math.inf
        self._linger_left = min(_LINGER_BUDGET, (self._host.timeout or math.inf) / 10)

    async def __aenter__(self) -> None:
        self._host.on_interrupt(self.calls.close)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Cancel whatever is left of the workflow's code, and wait for it."""
        calls = self.calls
        calls.close()
        for future in self._awaiting_write:
            future.cancel()
        if isinstance(error, Diverged | WorkflowTooLarge):
            self._host.make_final(error)
        if self._code is not None and self._code.cancel():
            await asyncio.wait([self._code])
        if branches := {call.task for call in calls.open.values() if call.task}:
            for branch in branches:
                if not branch.cancelling():
                    branch.cancel()
            await asyncio.wait(branches)
        if self._errands or self._journal.unwritten:
            await self._finish_writing()
        # These refer back to the run, whose history must not wait for a garbage collection.
        self._code = calls.fault = None
        if error is not None:
            self._errors.clear()
            calls.failures.clear()

    async def start(self, code: Callable[[], Awaitable[Any]], context: Context) -> None:
        """Run the workflow's code to its end, unless the attempt is cancelled first."""
        # Not create_task: an eager task factory would run the code before `_code` is set.
        self._code = asyncio.Task(self._run_code(code), context=context)
        self.calls.quiet.reset()
        await self._drive(self._code)

    async def outcome(self) -> Any:
        """Return what the code returned, or raise what it raised."""
        if not self._errors:
            self.calls.failures.clear()
            return self._value
        await self._note_failure(self._errors[0])
        self.calls.failures.clear()
        raise self._errors.pop()

    async def written(self) -> None:
        """Call after adding an event, to wait until the store has it."""
        if self.calls.closed:
            raise asyncio.CancelledError
        self._awaiting_write.append(asyncio.get_running_loop().create_future())
        await self._awaiting_write[-1]

    async def errand(self, work: Coroutine[Any, Any, T]) -> T:
        """Do work that must not be left half done, even if the branch that asked is cancelled."""
        task = asyncio.Task(work)
        self._errands.add(task)
        task.add_done_callback(self._errand_done)
        return await asyncio.shield(task)

    def report(self, progress: bytes) -> None:
        task = asyncio.Task(CURRENT.get().report(progress))
        self._errands.add(task)
        task.add_done_callback(self._errand_done)

    async def suspend(self, suspension: Suspension) -> NoReturn:
        self._host.suspend(suspension)
        await until_cancelled()

    async def _run_code(self, code: Callable[[], Awaitable[Any]]) -> None:
        try:
            self._value = await code()
        except BaseException as error:  # SystemExit would otherwise stop the event loop
            self._errors.append(error)
        self.calls.refusing = True
        self._woken.set()

    async def _drive(self, code: asyncio.Task[None]) -> None:
        calls = self.calls
        while True:
            self._woken.clear()
            if calls.fault is not None:
                raise calls.fault
            if self._journal.unwritten:
                await self._write()
            elif code.done():
                # A branch that the code has left behind may still be in a step, which is recorded.
                if not calls.working and not self._errands:
                    return
                await self._woken.wait()
            elif calls.waits.poll_at <= monotonic():
                if await calls.waits.poll():
                    calls.quiet.reset()
            elif not calls.quiet.reached or calls.advance() or self._busy:
                self._stop_idling()
                await self._rest(calls.waits.poll_at)
            else:
                await self._idle()

    @property
    def _busy(self) -> bool:
        calls = self.calls
        return bool(calls.working or self._errands or (calls.distracted and not calls.held))

    async def _write(self) -> None:
        concluded, self.calls.concluded = self.calls.concluded, []
        waiting = self._awaiting_write.copy()
        await self._journal.flush()
        del self._awaiting_write[: len(waiting)]
        for future in waiting:
            if not future.done():
                future.set_result(None)
        if concluded:
            self._host.progressed()
        for record in concluded:
            if self._settings.replay:
                self._must_replay = True
            else:
                self.calls.replay.add(record)

    async def _idle(self) -> None:
        """No branch can advance, and no step is running."""
        calls, now = self.calls, monotonic()
        if self._must_replay:
            await self.suspend(Suspension({}, self._journal.now(), b""))
        if not calls.held and not calls.waits.parked:  # the code awaits something of its own
            await self._woken.wait()
            return
        if self._idle_since > now:
            self._idle_since = now
            self._idle_until = now + (_DIVERGENCE_GRACE if calls.held else self._linger())
        if now < self._idle_until:
            await self._rest(min(self._idle_until, calls.waits.poll_at))
        elif calls.held and calls.distracted:
            # The branch with the recorded call may be waiting for a limiter that a held one has.
            calls.start(next(iter(calls.held.values())))
        elif calls.held:
            raise calls.divergence()
        elif self.hold and (left := self.hold[1] - self._journal.now()) > 0:
            raise Snooze(left / 1000, scope=self.hold[0])
        else:
            suspension, parked = calls.waits.suspension()
            if parked:
                self._journal.add({"parked": parked})
                await self._journal.flush()
            await self.suspend(suspension)

    def _linger(self) -> float:
        if self._settings.virtual_time or self.hold:
            return 0
        linger = self._journal.history.length * _REPLAY_COST
        if (left := self.calls.waits.seconds_to_deadline()) < max(linger, _SHORT_WAIT):
            linger = left + _SHORT_WAIT
        return min(linger, self._linger_left)

    def _stop_idling(self) -> None:
        if self._idle_since < math.inf:
            self._linger_left -= monotonic() - self._idle_since
            self._idle_since = math.inf

    async def _rest(self, until: float) -> None:
        if until == math.inf:
            await self._woken.wait()
            return
        timer = asyncio.get_running_loop().call_later(until - monotonic(), self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()

    async def _finish_writing(self) -> None:
        try:
            with suppress(Exception):  # what isn't recorded is done again
                async with asyncio.timeout(_LAST_WRITES):
                    if self._errands:
                        await asyncio.wait(self._errands)
                    await self._journal.flush()
        finally:
            for errand in self._errands:
                if self._host.lock_lost:
                    # If the job was cancelled, no other attempt follows, and only this errand can
                    # cancel the children that it is adding. It stops at its next write.
                    _cancel_later(errand, _AFTER_LOST_LOCK)
                else:
                    errand.cancel()

    def _errand_done(self, task: asyncio.Task[Any]) -> None:
        self._errands.remove(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.calls.fault = self.calls.fault or error
        self.calls.quiet.reset()

    async def _note_failure(self, error: BaseException) -> None:
        """If the job fails because of recorded failures, say which, for `job.retry()`."""
        raised = self.calls.failures
        if any(id(each) in raised for each in _members(error)):
            self._host.make_final(error)
        causes = [raised[id(each)] for each in _with_causes(error) if id(each) in raised]
        if not causes or (stored_as := self._host.final_error(error)) is None:
            return
        # Other branches' failures that were recorded meanwhile are retried too.
        unheard = [record.id for record in self.calls.replay.ready if record.state == "failed"]
        self._journal.add(
            {
                "stop": {
                    "causes": list({*(cause.id for cause in causes), *unheard}),
                    "resumable": all(cause.calls_before == self.calls.made for cause in causes),
                    "error": stored_as,
                }
            }
        )
        await self._journal.flush()


async def until_cancelled() -> NoReturn:
    await asyncio.get_running_loop().create_future()
    raise asyncio.CancelledError


def _members(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _members(member)
    else:
        yield error


def _with_causes(error: BaseException) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    unseen = [error]
    while unseen:
        for each in _members(unseen.pop()):
            if id(each) not in found:
                found[id(each)] = each
                unseen += filter(None, (each.__cause__, each.__context__))
    return list(found.values())


def _cancel_later(task: asyncio.Task[Any], seconds: float) -> None:
    timer = task.get_loop().call_later(seconds, task.cancel)
    task.add_done_callback(lambda _: timer.cancel())

"""Runs a workflow's code against its history. It does no I/O, so `job.replay()` needs nothing more.

The code is handed one outcome at a time, and then runs until all its branches wait. So what it does
depends only on the order of the outcomes, which is what the history holds.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from asyncqueue.durable.control.current import NotDurable
from asyncqueue.durable.history.history import History, Record
from asyncqueue.durable.history.identity import CANCEL, CallId, Digests, Kind
from asyncqueue.durable.history.matching import Matcher
from asyncqueue.durable.runtime.call import Call, Work
from asyncqueue.durable.runtime.errors import Diverged
from asyncqueue.durable.runtime.loop import WorkflowLoop
from asyncqueue.durable.runtime.timers import Timers
from asyncqueue.values.sets import with_stable_sets

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_CALLBACKS_AT_A_STRETCH = 1000
_TURNS_AT_A_STRETCH = 200
"""How much of the code runs before the worker's other jobs get a turn."""
_MOST_STRETCHES = 1000
LIBRARY_CALL = "@"
"""Begins the digest of a call of this library's handles, which format 2 didn't record."""


@dataclass(frozen=True, slots=True)
class RaisedFailure:
    error: BaseException | None
    id: CallId
    calls_before: int


class Scheduler:
    def __init__(
        self, history: History, on_context: Callable[[], None], *, replaying: bool
    ) -> None:
        now = history.started_at or 0
        self.history = history
        self.matcher = Matcher(history)
        self.timers = Timers(history, self.matcher)
        self.loop = WorkflowLoop(now / 1000, self.timers.add, self.fail, on_context)  # type: ignore[abstract]
        self.replaying = replaying
        """Whether an earlier attempt has run the code that is running now."""
        self.open: dict[CallId, Call] = {}
        self.unstarted: dict[CallId, Call] = {}
        """The calls whose work hasn't begun, in the order in which they were made."""
        self.abandoned: list[Call] = []
        """The calls that the code has cancelled, until the runner has seen to them."""
        self.answered: set[CallId] = set()
        self.made = 0
        self.turn = 0
        """The number of the latest outcome that the code has been given."""
        self.failures: dict[int, RaisedFailure] = {}
        """The recorded failures that the code has been given, by their `id()`."""
        self.timeout: RaisedFailure | None = None
        """The last of asyncio's timeouts to have fired."""
        self.restart: bytes | None = None
        """The new arguments, once the code has asked to restart."""
        self.fault: BaseException | None = None
        """What ends the attempt without the code hearing of it."""
        self.finished = False
        self.main: asyncio.Task[Any] | None = None
        self._unrecorded: dict[CallId, Call] = {}
        self._patches: dict[str, bool] = {}
        self._undelivered: dict[str, list[CallId]] = {}
        self._turns = 0

    # What the workflow's code calls, on the workflow's event loop.

    async def make(
        self,
        kind: Kind,
        name: str,
        identity: Digests | str,
        arguments: str,
        work: Work,
        *,
        direct: bool = False,
        old_name: str | None = None,
    ) -> Record:
        """The call's record, once its outcome is handed over. `identity` may be a chosen id."""
        if kind == "signal" and (undelivered := self._undelivered.get(name)):
            id = undelivered.pop(0)
            given = id.tag
        elif isinstance(identity, str):
            id = CallId(kind, name, given := f"={identity}")
            if old_name and id._replace(name=old_name) in self.history.records:
                id = id._replace(name=old_name)
        else:
            id, given = self.matcher.identify(kind, name, identity, old_name)
        if id in self.answered:
            return self.history.records[id]
        if (call := self.open.get(id)) is None:
            record = self.history.records.get(id)
            call = Call(id, work, given, arguments, record, copy_context(), direct)
            self.open[id] = self.unstarted[id] = call
            if record is None:
                self._unrecorded[id] = call
            self.made += 1
            self.matcher.claim(id)
        future = self.loop.create_own_future()
        call.waiters.append(future)
        try:
            await future
        except asyncio.CancelledError:
            self._abandon(call, future)
            raise
        return self.history.records[id]

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            id, matcher = CallId("patch", name, ""), self.matcher
            matcher.unasked.discard(id)
            is_recorded = id in self.history.records
            unplayed = self.history.unplayed
            is_first_run = unplayed is not None and unplayed <= self.turn and not matcher.unclaimed
            self._patches[name] = is_recorded or not self.replaying or is_first_run
            if self._patches[name] and not is_recorded:
                self.unstarted[id] = Call(id, None, id.tag)
        return self._patches[name]

    def failure(self, record: Record, error: E) -> E:
        """Note that an error is the recorded failure of this call."""
        self.failures[id(error)] = RaisedFailure(error, record.id, self.made)
        return error

    def decode(self, record: Record, decode: Callable[[bytes], T], data: bytes) -> T:
        """A recorded result that no longer fits its type ends the attempt, and so starts no
        compensation."""
        try:
            value = decode(data)
        except Exception as error:
            self.fail(error)
            raise
        return value if record.legacy or b"[" not in data else with_stable_sets(value)

    async def abort(self, error: Exception) -> NoReturn:
        self.fail(error)
        await self.wait_for_ever()

    async def wait_for_ever(self) -> NoReturn:
        await self.loop.create_future()
        raise AssertionError("nothing resolves that future")

    # What the attempt calls, on the worker's event loop.

    @property
    def error(self) -> BaseException | None:
        """What the code has ended with, unless that is a result or a cancellation."""
        main = self.main
        return main.exception() if main and main.done() and not main.cancelled() else None

    def start(self, code: Callable[[], Coroutine[Any, Any, Any]], context: Context) -> None:
        async def main() -> Any:
            return await code()

        def create() -> None:
            self.main = self.loop.create_task(main(), context=context)

        self.loop.post(create)

    async def advance(self) -> None:
        """Run the code, with the recorded outcomes that are left, until it needs a new one.

        Raises `Diverged`, and whatever else must end the attempt.
        """
        matcher = self.matcher
        while True:
            if self._run_code():
                await self._finish_running()
            if self.finished:
                break
            if matcher.unclaimed and self._unrecorded and not matcher.legacy:
                raise self._divergence()
            if matcher.legacy and self._skip_legacy_sleep():
                continue
            if matcher.caught_up and not matcher.legacy:
                break
            turn = matcher.next_turn()
            if matcher.legacy and not self._unrecorded:
                matcher.excuse_removed()
            if not turn:
                break
            self.hand_over(turn, replaying=True)
            self._turns += 1
            if not self._turns % _TURNS_AT_A_STRETCH:
                await asyncio.sleep(0)
        if not matcher.unclaimed or self._holds_up_legacy_replay():
            return
        if not self.finished or self.restart is not None or matcher.unasked:
            raise self._divergence()

    def hand_over(self, records: Sequence[Record], *, replaying: bool) -> None:
        self.replaying = replaying
        for record in records:
            id = record.id
            self.loop.now = max(self.loop.now, (record.finished_at or 0) / 1000)
            self.answered.add(id)
            self.turn = max(self.turn, record.turn)
            if call := self.open.get(id):
                self._close(call)
                self.loop.resolve(call.waiters)
            elif id == CANCEL:
                assert self.main is not None
                self.loop.post(self.main.cancel)
            elif timer := self.timers.take(id):
                if not timer.is_sleep:
                    self.timeout = RaisedFailure(None, id, self.made)
                self.loop.fire(timer)

    def take_startable(self) -> list[Call]:
        """The calls whose work may begin now."""
        calls = list(self.unstarted.values())
        if self.finished:
            calls = [call for call in calls if call.work is None]
        elif self.matcher.unclaimed:
            calls = list(filter(_was_unrecorded, calls))
        for call in calls:
            del self.unstarted[call.id]
            self._unrecorded.pop(call.id, None)
        return calls

    def fail(self, error: BaseException) -> None:
        self.fault = self.fault or error

    def close(self) -> None:
        self.replaying = True
        self.loop.unload(for_good=self.finished)
        # These refer back to the code, whose history must not wait for a garbage collection.
        self.main = self.fault = None
        self.failures.clear()
        self.open.clear()
        self.unstarted.clear()
        self._unrecorded.clear()
        self.timers.clear()
        self.answered.clear()
        del self.history, self.matcher, self.timers  # an unwound task is in a cycle with its future

    def _abandon(self, call: Call, waiter: asyncio.Future[None]) -> None:
        call.waiters.remove(waiter)
        if not call.waiters and self.open.get(call.id) is call:
            self._close(call)
            self.abandoned.append(call)
        record = call.record
        if record and record.legacy and record.signals and record.state == "completed":
            # In format 2 a wait could take a signal and be cancelled. The next wait got it.
            self._undelivered.setdefault(call.id.name, []).append(call.id)

    def _close(self, call: Call) -> None:
        del self.open[call.id]
        self.unstarted.pop(call.id, None)
        self._unrecorded.pop(call.id, None)

    def _run_code(self) -> bool:
        """Run a stretch of the code, and say whether some branch can still advance."""
        more = self.loop.run(_CALLBACKS_AT_A_STRETCH)
        if self.fault is not None:
            raise self.fault
        assert self.main is not None
        if not self.main.done():
            self.finished = self.restart is not None
        elif CANCEL in self.answered:
            more = more or self._cancel_branches()
        else:
            self.finished = True
        return more and not self.finished

    async def _finish_running(self) -> None:
        for _ in range(_MOST_STRETCHES):
            await asyncio.sleep(0)
            if not self._run_code():
                return
        raise NotDurable("a loop that never waits for anything")

    def _cancel_branches(self) -> bool:
        """Cancel what a cancelled workflow has left behind, and say whether there was any."""
        tasks = self.loop.unfinished()
        self.finished = not tasks
        uncancelled = [task for task in tasks if not task.cancelling()]
        for task in uncancelled:
            self.loop.post(task.cancel)
        return bool(uncancelled)

    def _skip_legacy_sleep(self) -> bool:
        """Format 2 didn't record `asyncio.sleep`. One that holds up its calls has been slept."""
        matcher = self.matcher
        if matcher.next_is_legacy or not any(each.legacy for each in matcher.unclaimed.values()):
            return False
        if timer := self.timers.take_first_sleep():
            self.loop.fire(timer)
        return timer is not None

    def _holds_up_legacy_replay(self) -> bool:
        """Whether the unclaimed calls may follow one that format 2 made without recording it."""
        waiting = () if self.finished else self.open.values()
        return self.matcher.legacy and any(map(_was_unrecorded, waiting))

    def _divergence(self) -> Diverged:
        call = next(iter(self._unrecorded.values()), None)
        recorded = self.matcher.likeliest(call.id if call else None)
        return Diverged(
            self.history.number_of(recorded),
            (recorded.id.name, recorded.arguments),
            (call.id.name, call.arguments) if call else None,
            newer_code=bool(self.matcher.unasked),
        )


def _was_unrecorded(call: Call) -> bool:
    return call.id.kind == "limiter" or call.id.tag.startswith(LIBRARY_CALL)

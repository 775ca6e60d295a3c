"""The durable calls of one attempt: each is identified, admitted, recorded and then answered."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar
from weakref import WeakSet

from asyncqueue.durable.history.history import MAX_CALLS, Event, Record
from asyncqueue.durable.history.identity import CallId, Kind, step_key
from asyncqueue.durable.history.order import Replay
from asyncqueue.durable.runtime.errors import Diverged, WorkflowTooLarge
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.durable.runtime.turns import Quiet, Turns
from asyncqueue.durable.runtime.waits import Wait, Waits

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_REPLAYED_AT_A_STRETCH = 200
"""Calls that are answered from the history before other jobs get a turn."""
_MOST_REFUSALS = 1000

Conclusion = tuple[Event, bytes]
"""A call's last event, which has its outcome, and its result."""


@dataclass(slots=True, eq=False)
class Call:
    id: CallId
    arguments: str
    began: int
    task: asyncio.Task[Any] | None
    record: Record | None
    parked: asyncio.Future[None] | None = None
    repeats: list[asyncio.Future[None]] = field(default_factory=list)
    """Later calls with the same chosen id, which wait for this one."""

    @property
    def until(self) -> int | None:
        """The recorded end of the call's wait."""
        return self.record.until if self.record else None


@dataclass(frozen=True, slots=True)
class RaisedFailure:
    error: BaseException
    id: CallId
    calls_before: int


class Calls:
    def __init__(self, journal: Journal, wake: Callable[[], None]) -> None:
        self.journal = journal
        self.waits = Waits(journal)
        self.replay = Replay(journal.history)
        self.quiet = Quiet(Turns.of(journal.session), wake)
        self.open: dict[CallId, Call] = {}
        self.held: dict[CallId, Call] = {}
        """Calls that may not start yet, because other branches can advance from the history."""
        self.concluded: list[Record] = []
        """The outcomes among the journal's unwritten events."""
        self.failures: dict[int, RaisedFailure] = {}
        """The recorded failures that the workflow's code has been given, by their `id()`."""
        self.made = 0
        self.working = 0
        """How many steps are running, and other calls are talking to the store."""
        self.distracted = 0
        """How many branches wait for something that isn't durable."""
        self.refusing = False
        self.closed = False
        self.fault: Exception | None = None
        """What ends the attempt without the workflow's code hearing of it."""
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._attempt = asyncio.current_task()
        self._size = len(journal.history.records)
        self._answered: set[CallId] = set()
        self._undelivered: dict[str, list[CallId]] = {}
        """By name, the waits that took a signal and were cancelled before they could return it."""
        self._branches: WeakSet[asyncio.Task[Any]] = WeakSet()
        """The tasks that have made a call."""
        self._was_alone = False
        self._refusals = 0

    # What the workflow's side calls.

    async def make(
        self,
        kind: Kind,
        name: str,
        fingerprint: str,
        arguments: str,
        work: Callable[[Call], Awaitable[Conclusion]],
        chosen_id: str | None = None,
    ) -> Record:
        """The call's record once it has ended. `work` runs only if the history has no outcome."""
        if kind == "signal" and (undelivered := self._undelivered.get(name)):
            id = undelivered.pop(0)
        elif chosen_id is None:
            id = self.replay.identify(kind, name, fingerprint)
        else:
            id = CallId(kind, name, f"={chosen_id}")
            while first := self.open.get(id):
                first.repeats.append(self._loop.create_future())
                await first.repeats[-1]
        if self._over:
            await self._refuse()
        history = self.journal.history
        if id in self._answered:
            return history.records[id]
        record = history.records.get(id)
        self.made += 1
        self.quiet.reset()
        self.replay.claim(id)
        task = asyncio.current_task()
        if task is not None and task not in self._branches:
            self._branches.add(task)  # it must park, so that the branches started with it can run
        elif record and not self.open and self.replay.take_alone(record):
            self._answered.add(id)
            if not self.made % _REPLAYED_AT_A_STRETCH:
                await asyncio.sleep(0)
            return record
        call = Call(id, arguments, self.journal.now(), task, record)
        self.open[id] = call
        try:
            if record is None or record.state == "waiting":
                if self.held or not self.replay.caught_up or self._suspect(call):
                    await self._hold(call)
                await self._perform(call, work)
            await self._park(call)
        except asyncio.CancelledError:
            if kind == "signal" and call.record and call.record.state == "completed":
                self._undelivered.setdefault(name, []).append(id)
            raise
        finally:
            del self.open[id]
            self.quiet.reset()
            for repeat in call.repeats:
                if not repeat.done():
                    repeat.set_result(None)
        return history.records[id]

    def note(self, call: Call, event: Event, result: bytes = b"") -> Record:
        """Add an event about a call. It reaches the store before any later outcome is answered."""
        journal, policy = self.journal, self.journal.host.task.workflow
        if policy and journal.history.size + len(result) > policy.max_history:
            raise WorkflowTooLarge(
                f"the history would pass its limit of {policy.max_history:,} bytes at "
                f"{call.id.name!r}; return references to large data, or raise max_history="
            )
        event["call"] = call.id
        if call.record is None:
            event["arguments"], event["began"] = call.arguments, call.began
        if self._was_alone:
            event["alone"], self._was_alone = True, False
        journal.add(event, result)
        self._wake()
        call.record = journal.history.records[call.id]
        return call.record

    async def wait(self, call: Call, wait: Wait) -> None:
        """Park a call's work. The workflow is suspended once every branch is parked."""
        future = self._loop.create_future()
        self.waits.add(future, wait)
        self.working -= 1
        self.quiet.reset()
        try:
            await self._park(call, future)
        finally:
            self.working += 1
            del self.waits.parked[future]

    async def wait_until(
        self, call: Call, kind: Literal["sleep", "retry"], name: str, until: int
    ) -> None:
        if until > self.journal.now():
            await self.wait(call, Wait({"kind": kind, "name": name, "until": until}))
        elif self.closed:
            await self._refuse()

    def key_of(self, call: Call) -> str:
        """An idempotency key, which only a rewind changes."""
        generation = (call.record or self.journal.history).generation
        return step_key(self.journal.run_id, generation, call.id)

    def failure(self, record: Record, error: E) -> E:
        """Mark an error as the recorded failure of this call."""
        self.failures[id(error)] = RaisedFailure(error, record.id, self.made)
        return error

    async def decode(self, decode: Callable[[bytes], T], data: bytes) -> T:
        """A recorded result that no longer fits its type is no reason to run a compensation."""
        try:
            return decode(data)
        except Exception as error:
            await self.abort(error)

    async def abort(self, error: Exception) -> NoReturn:
        self.fault = self.fault or error
        self.close()
        await self._refuse()

    @contextmanager
    def distraction(self) -> Iterator[None]:
        self.distracted += 1
        try:
            yield
        finally:
            self.distracted -= 1
            self.quiet.reset()

    # What the attempt's side calls.

    def advance(self) -> bool:
        """Answer the next calls from the history or, failing that, start the held ones."""
        if self.replay.ready or self.held:
            turn = self.replay.next_turn()
            if not turn:
                self.replay.pass_over()
                turn = self.replay.next_turn()
            if turn:
                self._answer(turn)
                return True
        starting = [call for call in self.held.values() if not self._suspect(call)]
        for call in starting:
            self.start(call)
        return bool(starting)

    def start(self, call: Call) -> None:
        del self.held[call.id]
        self._resume(call)

    def divergence(self) -> Diverged:
        """The error for a held call that can't start, because it may have been made before."""
        call = next(iter(self.held.values()))
        recorded = self.replay.unclaimed_namesake(call.id)
        assert recorded is not None
        number = list(self.journal.history.records).index(recorded.id) + 1
        error = Diverged(
            f"{call.id.name!r} was not called as it is recorded in step {number}. Take clocks, "
            "randomness and I/O out of the workflow's own code, or restore the call, and retry "
            f"the job; or retry it from step {number}"
        )
        error.details = f"recorded: {recorded.arguments}\nnow:      {call.arguments}"
        return error

    def close(self) -> None:
        """Refuse further calls, and cancel those that are parked."""
        self.closed = self.refusing = True
        for call in self.open.values():
            if call.parked is not None:
                call.parked.cancel()
        self._wake()

    async def _hold(self, call: Call) -> None:
        self.held[call.id] = call
        try:
            await self._park(call)
        finally:
            self.held.pop(call.id, None)
        if self._over:
            await self._refuse()

    async def _perform(self, call: Call, work: Callable[[Call], Awaitable[Conclusion]]) -> None:
        self.working += 1
        try:
            self._size += call.record is None
            if self._size > MAX_CALLS:
                raise WorkflowTooLarge(
                    f"a workflow can record {MAX_CALLS:,} steps, waits and children, and "
                    f"{call.id.name!r} is one more; use gather(), or carry on in a new job"
                )
            event, result = await work(call)
            # A failure is answered by itself, so that no other branch advances while it unwinds.
            if self.concluded and self.concluded[-1].state == event["outcome"] == "completed":
                event["together"] = True
            self.concluded.append(self.note(call, event, result))
        except Exception as error:
            await self.abort(error)
        finally:
            self.working -= 1

    def _answer(self, turn: list[Record]) -> None:
        last = self.journal.history.last_outcome
        self._was_alone = turn == [last] and len(self.open) == 1 and turn[0].id in self.open
        for record in turn:
            self._answered.add(record.id)
            if call := self.open.get(record.id):
                self._resume(call)
        self.quiet.reset()  # a cancelled branch takes no outcome, but the next turn must still come

    def _suspect(self, call: Call) -> bool:
        return call.record is None and self.replay.unclaimed_namesake(call.id) is not None

    def _resume(self, call: Call) -> None:
        if call.parked is not None and not call.parked.done():
            call.parked.set_result(None)
        self.quiet.reset()

    async def _park(self, call: Call, future: asyncio.Future[None] | None = None) -> None:
        if self.closed:
            await self._refuse()
        call.parked = future or self._loop.create_future()
        await call.parked

    @property
    def _over(self) -> bool:
        # When a program ends, asyncio cancels the attempt and the workflow's tasks all at once.
        return self.refusing or bool(self._attempt and self._attempt.cancelling())

    async def _refuse(self) -> NoReturn:
        """Code that swallows the cancellation and calls again must not hold the event loop."""
        self._refusals += 1
        await (asyncio.sleep(0) if self._refusals < _MOST_REFUSALS else self._loop.create_future())
        raise asyncio.CancelledError

"""Carries out a workflow's open calls, each in a task on the worker's event loop.

A call's work is in one of these states:

busy      it is finding out where it stands, so no outcome may be handed over yet
asking    it has an effect to start, and waits for its start to be stored
running   its effect is under way, so the workflow can't be suspended
waiting   it waits for the store or the clock, and the workflow may be suspended
"""

from __future__ import annotations

import asyncio
import heapq
from itertools import count
from typing import Literal

from asyncqueue.durable.control.current import DURABLE
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.history import MAX_CALLS, Record
from asyncqueue.durable.history.identity import step_key
from asyncqueue.durable.runtime.call import AFTER_ENTRIES, Call, Conclusion
from asyncqueue.durable.runtime.errors import WorkflowTooLarge
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.durable.runtime.waits import Wait, Waits

Effect = Literal["attempt", "request", "children"]
"""A step's attempt, whose start is recorded; a request that may take long; or adding children,
which must not be left half done."""


class Runner:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.waits = Waits(journal, self.resume)
        self.woken = asyncio.Event()
        self.tasks: dict[Call, asyncio.Task[None]] = {}
        self.busy: set[Call] = set()
        self.asking: dict[Call, Effect] = {}
        self.admitted: dict[Call, Effect] = {}
        """Those that were asking, and whose starts have been added to the journal."""
        self.running: set[Call] = set()
        self.stopping: set[Call] = set()
        """Those that were cancelled while running, and haven't ended yet."""
        self.just_ended: list[tuple[Call, Conclusion]] = []
        """Outcomes that must not be handed over before any that the store already has."""
        self.concluded: list[tuple[tuple[int, int, int], Call, Conclusion]] = []
        """A heap of the outcomes that are ready to be handed over."""
        self.hold: tuple[Literal["group", "queue"], int] | None = None
        """What a step's `Snooze` has asked to hold, and until when."""
        self.commits: dict[str, bytes] = {}
        """The entries of the commits topic that have been read."""
        self.progressed = False
        """The journal has news that makes the job's earlier crashes count no longer."""
        self.fault: Exception | None = None
        self.closed = False
        self._wakeups: dict[Call, asyncio.Future[None]] = {}
        self._numbers = count()
        self._loop = asyncio.get_running_loop()

    # What a call's work calls.

    def note(self, call: Call, event: Event, result: bytes = b"") -> Record:
        """Add an event about a call. It reaches the store before any later effect starts."""
        journal, history = self.journal, self.journal.history
        self.check_size(call, len(result))
        event["call"] = call.id
        if call.id not in history.records:
            if len(history.records) >= MAX_CALLS and call.id.kind != "cancel":
                raise WorkflowTooLarge(
                    f"a workflow can record {MAX_CALLS:,} steps, waits and children, and "
                    f"{call.id.name!r} is one more; use gather(), or restart()"
                )
            event["arguments"] = call.arguments
            event.setdefault("began", journal.latest())
            if call.given != call.id.tag:
                event["given"] = call.given
        journal.add(event, result)
        call.record = history.records[call.id]
        return call.record

    def check_size(self, call: Call, size: int) -> None:
        policy = self.journal.host.task.workflow
        if policy and self.journal.history.size + size > policy.max_history:
            raise WorkflowTooLarge(
                f"the history would pass its limit of {policy.max_history:,} bytes at "
                f"{call.id.name!r}; return references to large data, or raise max_history="
            )

    def key_of(self, call: Call) -> str:
        """An idempotency key, which only a rewind or a restart changes."""
        generation = (call.record or self.journal.history).generation
        return step_key(self.journal.run_id, generation, call.id)

    async def wait(self, wait: Wait) -> None:
        self.waits.add(wait)
        await self._park(wait.call)

    async def permit(self, call: Call, effect: Effect) -> None:
        """Wait until the store has the whole history, and the effect may start."""
        self.asking[call] = effect
        await self._park(call)

    # What the attempt calls.

    def begin(self, call: Call) -> None:
        call.context.run(DURABLE.set, None)
        self.busy.add(call)
        # Not create_task: an eager task factory would run the work before it is listed.
        self.tasks[call] = asyncio.Task(self._perform(call), loop=self._loop, context=call.context)

    def resume(self, call: Call) -> None:
        """End a call's wait."""
        if call in self.waits.all:
            self.waits.remove(call)
            self.busy.add(call)
            self._wake(call)

    def admit(self) -> None:
        for call, effect in self.asking.items():
            if effect == "attempt":
                self.note(call, {"attempt": self.journal.latest()})
        self.admitted.update(self.asking)
        self.asking.clear()

    def launch(self) -> None:
        """Start the effects that have been admitted. The journal must have been flushed."""
        for call, effect in self.admitted.items():
            (self.busy if effect == "children" else self.running).add(call)
            self._wake(call)
        self.admitted.clear()

    def stop(self, call: Call) -> None:
        """Cancel a call's work."""
        self.waits.remove(call)
        self.asking.pop(call, None)
        if self.admitted.pop(call, None) == "attempt":
            self.note(call, {"released": True})
        if call in self.running:
            self.stopping.add(call)
        if task := self.tasks.get(call):
            task.cancel()

    def enqueue(self, call: Call, conclusion: Conclusion) -> None:
        assert conclusion.at is not None
        key = conclusion.at, conclusion.order, next(self._numbers)
        heapq.heappush(self.concluded, (key, call, conclusion))

    async def _perform(self, call: Call) -> None:
        assert call.work is not None
        try:
            conclusion = await call.work(self, call)
            if conclusion.at is None:
                conclusion.at, conclusion.order = self.journal.latest(), AFTER_ENTRIES
                self.just_ended.append((call, conclusion))
            else:
                self.enqueue(call, conclusion)
        except Exception as error:
            self.fault = self.fault or error
        finally:
            del self.tasks[call]
            self._wakeups.pop(call, None)
            if call in self.busy or call in self.running or call in self.stopping:
                self.woken.set()
            self.busy.discard(call)
            self.running.discard(call)
            self.stopping.discard(call)

    async def _park(self, call: Call) -> None:
        if self.closed or call in self.stopping:
            self.stop(call)
        self.busy.discard(call)
        self.running.discard(call)
        self.woken.set()
        self._wakeups[call] = self._loop.create_future()
        await self._wakeups[call]

    def _wake(self, call: Call) -> None:
        wakeup = self._wakeups.pop(call)
        if not wakeup.done():
            wakeup.set_result(None)
        self.woken.set()

"""Carries out a workflow's open calls, on the worker's event loop.

A call's work is a coroutine, in one of these states:

busy      it is finding out where it stands, so no outcome may be handed over yet
asking    it has an effect to start, and waits for its start to be stored
running   its effect is under way, so the workflow can't be suspended
waiting   it waits for the store or the clock, and the workflow may be suspended

The work of a step, a sleep or a signal awaits only the methods of `Runner`, which resumes it
directly. That spares each of them a task and several turns of the loop. Other work gets a task.
"""

from __future__ import annotations

import asyncio
import heapq
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from itertools import count
from typing import Any, Literal, TypeVar

from asyncqueue.durable.control.current import DURABLE
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.history import MAX_CALLS, Record
from asyncqueue.durable.history.identity import step_key
from asyncqueue.durable.runtime.call import AFTER_ENTRIES, Call, Conclusion
from asyncqueue.durable.runtime.errors import WorkflowTooLarge
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.durable.runtime.streams import WorkflowStreams
from asyncqueue.durable.runtime.waits import Wait, Waits

Effect = Literal["attempt", "request", "children"]
"""A step's attempt, whose start is recorded; a request that may take long; or adding children,
which must not be left half done."""


T = TypeVar("T")


@types.coroutine
def _pause() -> Generator[None, Any, Any]:
    return (yield)


class Runner:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.waits = Waits(journal)
        self.streams = WorkflowStreams(journal)
        self.works: dict[Call, asyncio.Task[None] | Coroutine[Any, Any, Conclusion]] = {}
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
        self._stoppers: dict[Call, Callable[[], object]] = {}
        self._sleeper: asyncio.Future[None] | None = None
        self._numbers = count()
        assert journal.host.task.workflow is not None
        self._max_history = journal.host.task.workflow.max_history
        self._loop = asyncio.get_running_loop()

    # What a call's work calls.

    def note(self, call: Call, event: Event, result: bytes = b"") -> Record:
        """Add an event about a call. It reaches the store before any later effect starts."""
        journal, history = self.journal, self.journal.history
        if (result or call.record is None) and history.size + len(result) > self._max_history:
            self.check_size(call, len(result))
        event["call"] = call.id
        if call.record is None:
            if len(history.records) >= MAX_CALLS and call.id.kind != "cancel":
                raise WorkflowTooLarge(
                    f"a workflow can record {MAX_CALLS:,} steps, waits and children, and "
                    f"{call.id.name!r} is one more; use gather(), or restart()"
                )
            event["arguments"] = call.arguments
            if call.given != call.id.tag:
                event["given"] = call.given
        journal.add(event, result)
        call.record = history.records[call.id]
        return call.record

    def check_size(self, call: Call, size: int) -> None:
        if self.journal.history.size + size > self._max_history:
            raise WorkflowTooLarge(
                f"the history would pass its limit of {self._max_history:,} bytes at "
                f"{call.id.name!r}; return references to large data, or raise max_history="
            )

    def key_of(self, call: Call) -> str:
        """An idempotency key, which only a rewind or a restart changes."""
        generation = (call.record or self.journal.history).generation
        return step_key(self.journal.run_id, generation, call.id)

    def wait(self, wait: Wait) -> Awaitable[None]:
        parked = self._park(wait.call)
        self.waits.add(wait)
        return parked

    def permit(self, call: Call, effect: Effect) -> Awaitable[None]:
        """Wait until the store has the whole history, and the effect may start."""
        parked = self._park(call)
        self.asking[call] = effect
        return parked

    def until_resumed(self, call: Call, stop: Callable[[], object]) -> Awaitable[Any]:
        """For direct work: wait for `resume_with`, which must follow even if `stop` is called."""
        self._stoppers[call] = stop
        return _pause()

    def resume_with(self, call: Call, value: object) -> None:
        del self._stoppers[call]
        self._step(call, value)

    async def fetch(self, call: Call, request: Coroutine[Any, Any, T]) -> T:
        """For direct work: await anything else."""
        task = self._loop.create_task(request)
        task.add_done_callback(partial(self.resume_with, call))
        await self.until_resumed(call, task.cancel)
        return task.result()

    # What the attempt calls.

    def sleep(self) -> asyncio.Future[None]:
        """Done when some work has news, or at the next `wake`."""
        self._sleeper = self._loop.create_future()
        return self._sleeper

    def wake(self) -> None:
        if (sleeper := self._sleeper) is not None:
            self._sleeper = None
            if not sleeper.done():
                sleeper.set_result(None)

    def begin(self, call: Call) -> None:
        assert call.work is not None
        call.context.run(DURABLE.set, None)
        self.busy.add(call)
        if call.is_direct:
            self.works[call] = call.work(self, call)
            self._step(call, None)
        else:
            # Not create_task: an eager task factory would run the work before it is listed.
            task = asyncio.Task(self._perform(call), loop=self._loop, context=call.context)
            task.add_done_callback(lambda _: self._end(call, None))
            self.works[call] = task

    def resume(self, call: Call) -> None:
        """End a call's wait."""
        if call in self.waits.all:
            self.waits.remove(call)
            self.busy.add(call)
            self._unpark(call)

    def admit(self) -> None:
        for call, effect in self.asking.items():
            if effect == "attempt":
                if call.record and call.record.has_run:
                    self.streams.reruns.append(self.key_of(call))
                self.journal.add_start(call.id)
        self.admitted.update(self.asking)
        self.asking.clear()

    def launch(self) -> None:
        """Start the effects that have been admitted. The journal must have been flushed."""
        admitted, self.admitted = self.admitted, {}
        for call, effect in admitted.items():
            (self.busy if effect == "children" else self.running).add(call)
            self._unpark(call)

    def stop(self, call: Call) -> None:
        """Cancel a call's work."""
        self.waits.remove(call)
        self.asking.pop(call, None)
        if self.admitted.pop(call, None) == "attempt":
            self.note(call, {"released": True})
        if call in self.stopping or (work := self.works.get(call)) is None:
            return
        if call in self.running:
            self.stopping.add(call)
        if isinstance(work, asyncio.Task):
            work.cancel()
        elif call in self._stoppers:
            self._stoppers[call]()
        else:
            work.close()
            self._end(call, None)

    def enqueue(self, call: Call, conclusion: Conclusion) -> None:
        assert conclusion.at is not None
        key = conclusion.at, conclusion.order, next(self._numbers)
        heapq.heappush(self.concluded, (key, call, conclusion))

    def _step(self, call: Call, value: object) -> None:
        work: Any = self.works[call]
        try:
            call.context.run(work.send, value)
        except StopIteration as end:
            self._end(call, end.value)
        except asyncio.CancelledError:
            self._end(call, None)
        except Exception as error:
            self.fault = self.fault or error
            self._end(call, None)

    async def _perform(self, call: Call) -> None:
        assert call.work is not None
        try:
            self._end(call, await call.work(self, call))
        except Exception as error:
            self.fault = self.fault or error

    def _end(self, call: Call, conclusion: Conclusion | None) -> None:
        if conclusion is not None:
            if conclusion.at is None:
                conclusion.at, conclusion.order = self.journal.latest(), AFTER_ENTRIES
                self.just_ended.append((call, conclusion))
            else:
                self.enqueue(call, conclusion)
        self.works.pop(call, None)
        self._wakeups.pop(call, None)
        self.busy.discard(call)
        self.running.discard(call)
        self.stopping.discard(call)
        self.wake()

    def _park(self, call: Call) -> Awaitable[None]:
        if self.closed or call in self.stopping:
            raise asyncio.CancelledError
        self.busy.discard(call)
        self.running.discard(call)
        self.wake()
        if call.is_direct:
            return _pause()
        self._wakeups[call] = self._loop.create_future()
        return self._wakeups[call]

    def _unpark(self, call: Call) -> None:
        if call.is_direct:
            self._step(call, None)
        elif not (wakeup := self._wakeups.pop(call)).done():
            wakeup.set_result(None)
        self.wake()

"""One attempt at a workflow: hand its code each outcome in turn, write what that leads to, start
the effects that have been written, and suspend when every branch waits."""

from __future__ import annotations

import asyncio
import heapq
from contextlib import suppress

from pydantic_core import to_json

from asyncqueue.api.context import CURRENT
from asyncqueue.durable.control.current import NotDurable
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.identity import CANCEL
from asyncqueue.durable.runtime.call import DEADLINE, Call, Conclusion
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.durable.runtime.launcher import cancel_children
from asyncqueue.durable.runtime.resting import Resting
from asyncqueue.durable.runtime.runner import Runner
from asyncqueue.durable.runtime.running import Workflow
from asyncqueue.durable.runtime.waits import Wait
from asyncqueue.errors import Snooze
from asyncqueue.stores.contract.journal import Append, Entry
from asyncqueue.stores.contract.records import Suspension

_LAST_WRITES = 1.0
_AFTER_LOST_LOCK = 60.0
"""Seconds for which children that were being added may still be seen to, once the lock is lost."""


class Run:
    def __init__(self, workflow: Workflow, runner: Runner) -> None:
        self._workflow = workflow
        self._scheduler = workflow.scheduler
        self._runner = runner
        self._journal: Journal = runner.journal
        self._host = runner.journal.host
        self._waits = runner.waits
        self._resting = Resting(runner)
        self._must_replay = False
        self._children_cancelled = False
        self._in_new_turn = not self._scheduler.replaying
        """The code is in a turn that no attempt has had, and its calls are yet to be noted."""

    async def perform(self) -> Suspension | None:
        """Run the code until it has finished, or until it must be suspended."""
        runner, waits, scheduler = self._runner, self._waits, self._scheduler
        journal, workflow, streams = self._journal, self._workflow, runner.streams
        timers = scheduler.timers.heap
        await scheduler.advance()
        self._follow_code()
        while True:  # each step passes here five times, so the conditions make few calls
            if fault := runner.fault or scheduler.fault:
                raise fault
            if runner.busy:
                await runner.sleep()
            elif runner.just_ended or waits.unread or journal.cancel_unread:
                if self._collect():
                    await waits.poll(runner.resume)
            elif waits.all and waits.expire(runner.resume):
                continue
            elif (
                runner.concluded or waits.all or timers or journal.cancel
            ) and self._hand_over_next():
                if not scheduler.finished:
                    await scheduler.advance()
                self._follow_code()
            elif journal.history.cancelled and not self._children_cancelled:
                await journal.flush()
                await cancel_children(journal)
                self._children_cancelled = True
                waits.unread |= waits.on_store  # their endings come before the clean-up's steps
            elif workflow.progress is not None:
                progress, workflow.progress = workflow.progress, None
                await CURRENT.get().report(progress)
            elif (runner.asking and self._admit()) or journal.has_unwritten:
                await journal.flush(last=scheduler.finished and not runner.running)
                if runner.progressed:
                    runner.progressed = False
                    self._host.progressed()
            elif workflow.written or streams.reruns or streams.has_cuts:
                written, workflow.written = workflow.written, {}
                await streams.store(written)
            elif runner.admitted and self._may_start():
                runner.launch()
            elif runner.busy:  # with taking back a limiter's place
                continue
            elif waits.notified or (waits.all and self._is_due()):
                await waits.poll(runner.resume)
            elif runner.running or runner.stopping:
                await self._resting.while_running(self._deadline())
            elif self._must_replay:
                return Suspension({}, self._journal.now(), b"")
            elif scheduler.finished:
                return None
            elif not await self._resting.linger(self._deadline()):
                return await self._suspension()

    async def close(self) -> None:
        """Stop whatever is left of the work, and record how far it got."""
        runner, journal = self._runner, self._journal
        runner.closed = True
        self._resting.close()
        if self._in_new_turn:
            journal.add({"unplayed": self._scheduler.turn})
        try:
            adding = {
                c: work for c in runner.busy if isinstance(work := runner.works[c], asyncio.Task)
            }
            for call in runner.works.keys() - adding.keys():
                runner.stop(call)
            if adding:
                await self._let_finish(list(adding.values()))
            while runner.works.keys() - adding.keys():
                await runner.sleep()
            with suppress(Exception):  # what isn't recorded is done again
                for call, conclusion in (*runner.just_ended, *(c[1:] for c in runner.concluded)):
                    if call.id.kind == "step":
                        self._record(call, conclusion)
                if journal.has_unwritten and not self._host.lock_lost:
                    async with asyncio.timeout(_LAST_WRITES):
                        await journal.flush()
        finally:
            runner.fault = None
            await self._workflow.places.close()

    def _follow_code(self) -> None:
        """Stop the calls that the code has cancelled, and begin those that it has made."""
        runner, scheduler = self._runner, self._scheduler
        workflow = self._workflow
        while scheduler.abandoned:
            runner.stop(call := scheduler.abandoned.pop(0))
            if call.record and call.record.state in ("waiting", "running"):
                runner.note(call, {"abandoned": True})
        for call in scheduler.take_startable() if scheduler.unstarted else ():
            if call.work is None:
                runner.note(call, {"outcome": "completed"})
                continue
            if call.record is None or call.record.state == "cancelled":
                runner.note(call, {})
            runner.begin(call)
        was_new, self._in_new_turn = self._in_new_turn, False
        if scheduler.finished:
            if was_new and scheduler.error:
                self._journal.add({"unplayed": scheduler.turn})
            # A step that the code has left behind runs to its end, so that a retry won't repeat it.
            steps = {call for call in runner.running if call.id.kind == "step"}
            for call in runner.works.keys() - steps - runner.busy:
                runner.stop(call)
        if workflow.places.in_use:
            workflow.places.release_unwanted(runner)

    def _collect(self) -> bool:
        """Line up the steps that have just ended. Says whether the store must first be polled, for
        what reached it before they did."""
        runner, waits = self._runner, self._waits
        for call, conclusion in runner.just_ended:
            runner.enqueue(call, conclusion)
        runner.just_ended.clear()
        return waits.unread or self._journal.cancel_unread or (bool(waits.all) and waits.on_store)

    def _hand_over_next(self) -> bool:
        """Record the outcome that came about first, and give it to the code."""
        runner, journal, scheduler = self._runner, self._journal, self._scheduler
        if not (self._waits.all or scheduler.timers.heap or journal.cancel):
            return self._hand_over_concluded()
        timer = signal = cancel = None
        if not scheduler.finished and not scheduler.matcher.unclaimed:
            timer, signal = scheduler.timers.first(), self._waits.first_signal()
            cancel = journal.cancel[0] if journal.cancel and not journal.history.cancelled else None
        times = {
            "concluded": runner.concluded[0][0][:2] if runner.concluded else None,
            "signal": signal and (signal[1].at, signal[1].order),
            "cancel": cancel and (cancel.at, cancel.order),
            "timer": (timer.due, DEADLINE) if timer and timer.due <= self._waits.horizon else None,
        }
        ready = {source: time for source, time in times.items() if time}
        first = min(ready, key=ready.__getitem__, default=None)
        if first == "concluded":
            self._hand_over_concluded()
        elif first == "signal" and signal:
            self._hand_over_signal(*signal)
        elif first == "cancel" and cancel:
            clean_up = to_json(journal.history.next_child)
            job, token = self._host.claimed.id, self._host.token
            journal.attach(Append(job, messages.CANCEL, messages.CLEAN_UP, clean_up, token))
            cancelled: Event = {"outcome": "completed", "began": cancel.at}
            self._hand_over(Call(CANCEL, None), Conclusion(cancelled))
        elif first == "timer" and timer:
            call = Call(timer.id, None, timer.id.tag, f"{timer.span / 1000:g} s")
            fired: Event = {"outcome": "completed", "began": timer.began, "until": timer.due}
            self._hand_over(call, Conclusion(fired))
        return first is not None

    def _hand_over_concluded(self) -> bool:
        """A step's outcome is recorded even if the code no longer waits for it."""
        _, call, conclusion = heapq.heappop(self._runner.concluded)
        if call.id.kind == "step" or self._scheduler.open.get(call.id) is call:
            self._hand_over(call, conclusion)
        return True

    def _hand_over_signal(self, wait: Wait, entry: Entry) -> None:
        assert wait.check is not None
        name = wait.reason["name"]
        position = self._journal.history.taken_from(name).next
        if error := wait.check(entry.data):
            self._runner.note(wait.call, {"taken": True, "error": error})
        else:
            self._runner.stop(wait.call)
            taken: Event = {"outcome": "completed", "taken": True}
            self._hand_over(wait.call, Conclusion(taken, entry.data))
        self._waits.took_signal(name, position)

    def _hand_over(self, call: Call, conclusion: Conclusion) -> None:
        scheduler = self._scheduler
        self._record(call, conclusion)
        if call.record is not None and not scheduler.finished:
            if (again := scheduler.open.get(call.id)) and again is not call:
                self._runner.stop(again)  # the code made it anew, after cancelling it too late
            scheduler.hand_over([call.record], replaying=False)
            self._in_new_turn = True
            self._must_replay = self._host.app.workflows.replay

    def _record(self, call: Call, conclusion: Conclusion) -> None:
        runner, scheduler = self._runner, self._scheduler
        conclusion.event["now"] = self._journal.latest()
        record = runner.note(call, conclusion.event, conclusion.result)
        runner.progressed = True
        is_abandoned = call.id not in scheduler.open and call.id.kind == "step"
        if runner.closed or scheduler.finished or is_abandoned:
            self._journal.add({"unplayed": record.turn})

    def _admit(self) -> bool:
        """Add the starts of the effects that may start to the journal. False if none may."""
        if not self._may_start():
            return False
        self._runner.admit()
        return True

    def _may_start(self) -> bool:
        """Not beside a step that is still being cancelled, nor without a limiter's place."""
        runner, places = self._runner, self._workflow.places
        if runner.stopping or self._must_replay:
            return False
        return not places.in_use or places.are_held(runner)

    def _deadline(self) -> int | None:
        scheduler = self._scheduler
        if not (self._waits.all or scheduler.timers.heap):
            return None
        is_live = not scheduler.finished and not scheduler.matcher.unclaimed
        timer = scheduler.timers.first() if is_live else None
        return min(
            filter(None, (timer.due if timer else None, self._waits.deadline())), default=None
        )

    def _is_due(self) -> bool:
        """Whether a deadline has passed, which only a poll can put in order with other news."""
        deadline = self._deadline() if self._waits.on_store else None
        return deadline is not None and deadline <= self._journal.now()

    async def _suspension(self) -> Suspension:
        journal, hold = self._journal, self._runner.hold
        timer = self._scheduler.timers.first()
        if not self._waits.all and timer is None:
            self._scheduler.finished = True
            raise NotDurable(
                "waiting for a lock, an event or a future that no branch of the workflow will set",
                "use a signal or a limiter",
            )
        if hold and (left := hold[1] - journal.now()) > 0:
            raise Snooze(left / 1000, scope=hold[0])
        suspension, parked = self._waits.suspension(timer.due if timer else None)
        if parked:
            journal.add({"parked": parked})
            await journal.flush()
        return suspension

    async def _let_finish(self, tasks: list[asyncio.Task[None]]) -> None:
        try:
            await asyncio.wait(tasks, timeout=_LAST_WRITES)
        finally:
            for task in tasks:
                if self._host.lock_lost and not task.done():
                    # If the job was cancelled, no other attempt follows, and only this task can
                    # cancel the children that it is adding. It stops at its next write.
                    timer = task.get_loop().call_later(_AFTER_LOST_LOCK, task.cancel)
                    task.add_done_callback(lambda _, timer=timer: timer.cancel())  # type: ignore[misc]
                else:
                    task.cancel()

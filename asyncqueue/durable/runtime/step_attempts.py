"""The work of a step: its attempts, each recorded before it starts, and the waits between them."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from functools import partial

from asyncqueue.api.context import STEP_KEY
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.runtime.call import Call, Conclusion
from asyncqueue.durable.runtime.host import Arguments, Host
from asyncqueue.durable.runtime.runner import Runner
from asyncqueue.durable.runtime.waits import Wait
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import Failure, Outcome
from asyncqueue.streams.writers import STEP_WRITER

_INTERRUPTED = Failure(
    "Interrupted", "the step's end was not recorded: its worker died, stopped or was cut off"
)


@dataclass(slots=True)
class _Completion:
    """Makes the entry by which `complete(tx=)` records a step's result."""

    host: Host
    key: str
    was_used: bool = False

    def __call__(self, result: bytes) -> Append:
        self.was_used = True
        return Append(self.host.claimed.id, messages.COMMITS, self.key, result, self.host.token)


async def run_attempts(
    step: TaskDefinition, payload: bytes, arguments: Arguments, runner: Runner, call: Call
) -> Conclusion:
    journal, record = runner.journal, call.record
    assert record is not None
    if record.has_run and (committed := await runner.fetch(call, _committed(runner, call))):
        return committed
    if record.state == "running":
        crashed = _failure(runner, call, _INTERRUPTED)
        if record.failures + 1 >= step.retry.attempts:
            return Conclusion({**crashed, "outcome": "failed"})
        runner.note(call, crashed)
        runner.progressed = True  # the step's attempts bound its crashes, not the workflow's
    while True:
        if record.until is not None and record.until > journal.now():
            reason = messages.Reason(kind="retry", name=step.name, until=record.until)
            await runner.wait(Wait(call, reason))
        await runner.permit(call, "attempt")
        completion = _Completion(journal.host, runner.key_of(call))
        STEP_KEY.set(completion.key)
        STEP_WRITER.set(writer := runner.streams.writer_for(completion.key))
        on_end = partial(runner.resume_with, call)
        stop = journal.host.start_step(step, record.failures + 1, arguments, completion, on_end)
        outcome: Outcome | None = await runner.until_resumed(call, stop)
        writer.closed = True
        if completion.was_used and not runner.closed:
            committed = await runner.fetch(call, _committed(runner, call))
            if committed is not None:
                return committed
        if outcome is None:
            # A step that may run only once has had its run. Any other gets the attempt back.
            if runner.closed and record.state == "running" and step.retry.attempts > 1:
                runner.note(call, {"released": True})
            raise asyncio.CancelledError
        if outcome.verdict == "complete":
            return Conclusion({"outcome": "completed"}, outcome.result)
        event = _failure(runner, call, outcome.error) if outcome.error else Event(released=True)
        if outcome.verdict == "fail":
            return Conclusion({**event, "outcome": "failed"})
        event["until"] = journal.latest() + outcome.delay if outcome.delay else journal.now()
        runner.note(call, event)
        if outcome.hold:
            runner.hold = outcome.hold, event["until"]
        arguments = step.codec.decode(payload)


async def _committed(runner: Runner, call: Call) -> Conclusion | None:
    """The result of an attempt that completed the step inside its own transaction, if one did."""
    commits = runner.commits
    for entry in await runner.journal.read(messages.COMMITS, len(commits)):
        commits[entry.id] = entry.data
    result = commits.get(runner.key_of(call))
    return None if result is None else Conclusion({"outcome": "completed"}, result)


def _failure(runner: Runner, call: Call, failure: Failure) -> Event:
    assert call.record is not None
    return {
        "error": {
            "attempt": call.record.failures + 1,
            "at": runner.journal.now(),
            "type": failure.type,
            "message": failure.message,
            "traceback": failure.traceback,
        }
    }

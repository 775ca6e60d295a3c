"""`sleep`, `gather`, `now`, `patched` and `restart`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, Literal, NoReturn, TypeVar, overload

from asyncqueue.api.call import Call, spec_of
from asyncqueue.durable.history.identity import TIMER, Digests
from asyncqueue.durable.history.messages import Reason
from asyncqueue.durable.runtime import call as durable
from asyncqueue.durable.runtime.children import MAX_CHILDREN
from asyncqueue.durable.runtime.runner import Runner
from asyncqueue.durable.runtime.running import Workflow, current_workflow
from asyncqueue.durable.runtime.waits import Wait
from asyncqueue.errors import ConfigurationError, JobCancelled, JobFailed, JobNotFound
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration

R = TypeVar("R")


async def sleep(duration: Duration, *, name: str | None = None) -> None:
    """Wait, holding nothing meanwhile. Outside a workflow's own code this is `asyncio.sleep`.

    A sleep is known by its duration. Given a `name` it is known by that instead, so a deploy can
    change the duration, and runs that are already sleeping keep their time.
    """
    seconds = checks.seconds("a sleep", not_negative(duration))
    label = "sleep" if name is None else checks.name("a sleep's name", name)
    if label == TIMER:
        raise ConfigurationError(f"a sleep can't be named {TIMER!r}; choose another name")
    workflow = current_workflow()
    if workflow is None:
        await asyncio.sleep(seconds)
        return
    span = checks.millis(seconds)

    async def work(runner: Runner, call: durable.Call) -> durable.Conclusion:
        if (until := call.until) is None:
            until = runner.journal.latest() + span
            runner.note(call, {"until": until})
        await runner.wait(Wait(call, Reason(kind="sleep", name=name or "", until=until)))
        return durable.Conclusion({"outcome": "completed"}, at=until)

    digests = Digests.plain("" if name else str(span))
    await workflow.scheduler.make("sleep", label, digests, f"{seconds:g} s", work, direct=True)


def not_negative(duration: R) -> R | int:
    """A wait until a time that has just passed is over, rather than wrong."""
    if isinstance(duration, timedelta):
        return 0 if duration < timedelta() else duration
    return 0 if isinstance(duration, int | float) and duration < 0 else duration


def now() -> datetime:
    """The time, in UTC. In a workflow's own code it is the same on every replay: that at which the
    code was last handed an outcome."""
    workflow = current_workflow()
    if workflow is None:
        return datetime.now(UTC)
    return checks.to_datetime(round(workflow.scheduler.loop.time() * 1000))


def patched(name: str) -> bool:
    """False in a run that had passed this point before the call was deployed, and otherwise True.

    A run gets one answer for each name, until it restarts.
    """
    name = checks.name("a patch's name", name)
    workflow = current_workflow()
    return workflow is None or workflow.scheduler.patched(name)


async def restart(*args: Any, **kwargs: Any) -> NoReturn:
    """Begin this job again, with these arguments and an empty history. It never returns.

    The job keeps its id, its unread signals, its children and whoever awaits it.
    """
    workflow = _required("restart()")
    scheduler = workflow.scheduler
    payload = workflow.task.codec.encode(args, kwargs, workflow.app.producer.max_payload)
    if scheduler.restart is None:
        scheduler.restart = payload
    await scheduler.wait_for_ever()


@overload
async def gather(
    calls: Iterable[Call[R]],
    /,
    *,
    limit: int | None = None,
    return_exceptions: Literal[False] = False,
) -> list[R]: ...
@overload
async def gather(
    calls: Iterable[Call[R]], /, *, limit: int | None = None, return_exceptions: bool
) -> list[R | JobFailed | JobCancelled | JobNotFound]: ...
async def gather(
    calls: Iterable[Call[Any]], /, *, limit: int | None = None, return_exceptions: bool = False
) -> list[Any]:
    """Run calls as child jobs, wait until all have ended, and return their results in order.

    It then raises the first failure, unless `return_exceptions` puts each in its result's place.
    `limit` bounds how many of the children are unfinished at once.
    """
    workflow = _required("gather()", "; elsewhere, use app.enqueue_many() and await each result()")
    if not isinstance(calls, Iterable):
        raise ConfigurationError(
            f"gather() takes a list of calls, such as [task.call(1)], got {checks.brief(calls)}"
        )
    if limit is not None:
        checks.integer("limit", limit, 1)
    specs = [spec_of(call) for call in islice(calls, MAX_CHILDREN + 1)]
    return await workflow.children.gather(specs, limit, return_exceptions)


def _required(function: str, advice: str = "") -> Workflow:
    if (workflow := current_workflow()) is None:
        raise ConfigurationError(
            f"{function} works only in a workflow that a worker runs, and not inside a step{advice}"
        )
    return workflow

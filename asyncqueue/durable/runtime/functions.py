"""`sleep` and `gather`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from itertools import islice
from typing import Any, Literal, TypeVar, overload

from asyncqueue.api.call import Call, spec_of
from asyncqueue.durable.runtime import calls
from asyncqueue.durable.runtime.children import MAX_CHILDREN
from asyncqueue.durable.runtime.workflow import current_workflow
from asyncqueue.errors import ConfigurationError, JobCancelled, JobFailed, JobNotFound
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration

R = TypeVar("R")


async def sleep(duration: Duration, *, name: str | None = None) -> None:
    """Wait, holding nothing meanwhile. Outside a workflow's own code this is `asyncio.sleep`.

    A sleep is known by its duration. Given a `name` it is known by that instead, so a deploy can
    change the duration, and runs that are already sleeping keep their time.
    """
    seconds = checks.seconds("a sleep", duration)
    label = "sleep" if name is None else checks.name("a sleep's name", name)
    workflow = current_workflow()
    if workflow is None:
        await asyncio.sleep(seconds)
        return
    span = checks.millis(seconds)

    async def work(call: calls.Call) -> calls.Conclusion:
        until = call.until
        if until is None:
            until = await workflow.journal.exact_time() + span
            workflow.calls.note(call, {"until": until})
        await workflow.calls.wait_until(call, "sleep", name or "", until)
        return {"outcome": "completed"}, b""

    await workflow.calls.make("sleep", label, "" if name else str(span), f"{seconds:g} s", work)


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
    workflow = current_workflow()
    if workflow is None:
        raise ConfigurationError(
            "gather() works only in a workflow that a worker runs, and not inside a step; "
            "elsewhere, use app.enqueue_many() and await each job's result()"
        )
    if not isinstance(calls, Iterable):
        raise ConfigurationError(
            f"gather() takes a list of calls, such as [task.call(1)], got {checks.brief(calls)}"
        )
    if limit is not None:
        checks.integer("limit", limit, 1)
    specs = [spec_of(call) for call in islice(calls, MAX_CHILDREN + 1)]
    return await workflow.children.gather(specs, limit, return_exceptions)

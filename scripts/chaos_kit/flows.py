"""The run's workflows. Only their steps write records, since a workflow's code has no effects."""

import asyncio
import os
import time
import uuid

from asyncqueue import Retry, current_job
from asyncqueue.workflows import Signal, gather, patched, restart, sleep, step
from scripts.chaos_kit import records
from scripts.chaos_kit.plan import DEPLOYED
from scripts.chaos_kit.records import write
from scripts.chaos_kit.workload import KEEP, app, claimed_at, note_start, token

PARTS = 3
_STEP_TIME = 0.02
_PERSISTENT = Retry(attempts=100)
"""Each crash in a step uses one of its attempts."""

_claims = set()

approved = Signal[int]("approved")
never = Signal[int]("never")


@step(retry=_PERSISTENT)
async def effect(name: str, seen: dict[str, str]) -> str:
    """`seen` has what the workflow has got so far. It was all stored before this step began."""
    workflow = current_job().id
    for earlier, value in seen.items():
        write(records.StepReturned(workflow, earlier, value, time.time()))
    write(records.StepRan(workflow, name, claimed_at()))
    await asyncio.sleep(_STEP_TIME)
    return uuid.uuid4().hex


@app.task(name="part", queue="b", keep=KEEP)
async def part(workflow: str, number: int) -> int:
    note_start()
    write(records.ChildRan(workflow, number, current_job().id))
    await asyncio.sleep(_STEP_TIME)
    return int(workflow) * number


def _note_claim():
    """A restart runs the function again under the same claim."""
    if (claim := (current_job().id, token())) not in _claims:
        _claims.add(claim)
        note_start(retries=True)  # it suspends, and comes back


async def _race(seen):
    """A step against a timer of about its length, and then two timers against each other."""
    try:
        async with asyncio.timeout(1.2 * _STEP_TIME):
            winner = await effect("raced", seen)
    except TimeoutError:
        winner = "the timer"
    timers = {asyncio.create_task(asyncio.sleep(0.15)): name for name in ("left", "right")}
    done, rest = await asyncio.wait(timers, return_when=asyncio.FIRST_COMPLETED)
    for timer in rest:
        timer.cancel()
    return " and ".join([winner, *sorted(timers[each] for each in done)])


@app.workflow(name="flow", queue="a", keep=KEEP)
async def flow(seen: dict[str, str] | None = None) -> list[int]:
    _note_claim()
    if seen is None:
        left, right = await asyncio.gather(effect("left", {}), effect("right", {}))
        seen = {"left": left, "right": right}
        await restart(seen | {"race": await _race(seen)})
    parts = await gather(part.call(current_job().id, number) for number in range(PARTS))
    seen |= {"middle": await effect("middle", seen)}
    if os.environ.get(DEPLOYED) and patched("survey"):
        await effect("survey", seen)
    await sleep(0.2)
    approval = await approved.wait()  # it was sent before the restart
    await effect("last", seen)
    return [*parts, approval]


def result_of_flow(number):
    return [*(number * index for index in range(PARTS)), -number]


@app.workflow(name="saga", queue="a", keep=KEEP)
async def saga() -> None:
    """It is cancelled, wherever it has got to by then."""
    _note_claim()
    seen = {}
    try:
        seen["reserve"] = await effect("reserve", {})
        await never.wait()
    except asyncio.CancelledError:
        await effect("release", seen)
        raise


@app.task(name="cancel", queue="b", retry=_PERSISTENT)
async def cancel(id: str) -> None:
    await saga.job(id).cancel()

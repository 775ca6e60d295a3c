import asyncio
from collections import Counter

import pytest

from asyncqueue import Retry, StoreUnavailable, Worker
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.journal import JournalRead
from asyncqueue.workflows import Signal, step
from tests.durable.helpers import ONCE, forever, noting, one_store, states, store_of, working
from tests.support import eventually
from tests.support.jobs import WAIT, crash_with, drain, reaches


@one_store
@pytest.mark.parametrize("how", ["shutdown", "timeout", "cancel", "delete"])
async def test_no_interruption_runs_a_compensating_step(app, how):
    ran, ended = [], []
    refund = noting("refund", ran)
    state_of(app).observers.append(lambda job, outcome, *times: ended.append(outcome))

    @step
    async def ship() -> None:
        ran.append("ship")
        try:
            await forever()
        except asyncio.CancelledError:
            raise ConnectionError("as some clients do") from None

    async def branch():
        try:
            await ship()
        finally:
            await refund()

    @app.workflow(retry=ONCE, timeout=0.5 if how == "timeout" else None)
    async def flow() -> None:
        try:
            await asyncio.gather(branch(), return_exceptions=True)
        except BaseException:
            await refund()
            raise

    job = await flow.enqueue()
    async with working(app):
        await eventually(lambda: ran)
        if how in ("cancel", "delete"):
            await (job.cancel(force=True) if how == "cancel" else job.delete())
        if how != "shutdown":
            await eventually(lambda: ended)
    assert ran == ["ship"]
    assert ended == [{"shutdown": "released", "timeout": "failed"}.get(how, "lost")]
    if how != "delete":
        assert [(each.name, each.errors) for each in await job.steps()] == [(ship.name, ())]


def test_a_program_that_ends_without_stopping_its_worker_runs_no_compensation(local):
    ran = []
    refund = noting("refund", ran)

    @step
    async def ship() -> None:
        ran.append("ship")
        await forever()

    @local.workflow
    async def flow() -> None:
        try:
            await ship()
        finally:
            await refund()

    async def main():
        await flow.enqueue()
        await Worker(local).__aenter__()
        await eventually(lambda: ran)

    asyncio.run(main())
    assert ran == ["ship"]


async def test_a_stale_worker_records_no_step(app):
    ran, release, ended = [], asyncio.Event(), []
    state_of(app).observers.append(lambda job, outcome, *times: ended.append(outcome))
    after = noting("after", ran)

    @step(name="charge")
    async def charge() -> None:
        ran.append("charge")
        await release.wait()

    @app.workflow
    async def flow() -> None:
        await charge()
        await after()

    async def never_lost(queue, locks, lease):
        return []

    job = await flow.enqueue()
    async with working(app):
        await eventually(lambda: ran)
        store_of(app).extend = never_lost  # so that the worker doesn't hear of the loss
        await app.queue().pause()
        assert await job.cancel(force=True) and await job.retry()
        release.set()
        await eventually(lambda: ended, ["lost"])
    assert (ran, await states(job)) == (["charge"], [("charge", "waiting")])


async def test_history_and_mailbox_go_with_the_job(app):
    go = Signal[int]("go")

    @app.workflow
    async def flow() -> int:
        return await go.wait()

    job = await flow.options(id="again").enqueue()
    for value in (1, 2):
        await go.send(job, value)
    await drain(app)
    await job.delete()
    async with app:
        _, [page] = await store_of(app).read_journal("default", [JournalRead("again", "history")])
    assert page.total == 0
    await flow.options(id="again").enqueue()
    await drain(app)
    assert await states(job) == [("go", "waiting")]


@one_store
async def test_crashes_with_progress_between_them_do_not_add_up(app):
    reached = Counter()

    @step
    async def work(number: int) -> None:
        reached[number] += 1
        if reached[number] == 1 and number:
            await forever()

    @app.workflow(retry=Retry(attempts=2))
    async def flow() -> None:
        for number in range(6):
            await work(number)

    job = await flow.enqueue()
    for number in range(1, 6):
        async with working(app):
            await eventually(lambda number=number: reached[number])
        await crash_with(app, job)
    async with working(app):
        await job.result(WAIT)
    assert (await reaches(job, "completed")).attempts <= 2


@one_store
async def test_an_absent_store_never_reaches_the_workflows_code(app):
    ran = []
    charge, refund = noting("charge", ran), noting("refund", ran)

    @app.task(keep=0)
    async def child() -> None:
        ran.append("child")

    @app.workflow(retry=ONCE)
    async def flow() -> None:
        try:
            await charge()
            await (await child.enqueue()).result()
        except Exception:
            await refund()

    def lose_every_other_reply(store, verb):
        send, calls = getattr(store, verb), Counter()

        async def unreliable(*args):
            answer = await send(*args)
            calls[verb] += 1
            if calls[verb] % 2:
                if verb == "add":  # the child has run, and gone, by the time of the next try
                    await eventually(lambda: "child" in ran)
                    await eventually(lambda: app.queue().prune())
                raise StoreUnavailable("the reply was lost")
            return answer

        setattr(store, verb, unreliable)

    job = await flow.enqueue()
    async with app:
        for verb in ("append", "add", "add_callbacks"):
            lose_every_other_reply(store_of(app), verb)
        async with working(app):
            await job.result(WAIT)
    assert ran == ["charge", "child"]

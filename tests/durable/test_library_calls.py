"""What a workflow's own code may ask of the library, beside steps, waits and children."""

import asyncio

import pytest

from asyncqueue import IdConflict, JobNotFound, Retry, current_job
from asyncqueue.api.app import state_of
from asyncqueue.durable.control import reading
from asyncqueue.testing import Harness
from asyncqueue.workflows import NotDurable, Signal, gather, sleep
from tests.durable.helpers import DAY, ONCE, store_of
from tests.support.jobs import drain

go = Signal[int]("go")


async def test_a_look_at_a_job_or_a_queue_gets_one_answer_on_every_replay(local):
    @local.task
    async def child() -> None: ...

    @local.workflow
    async def flow() -> list[str | int]:
        job = await child.options(delay=60).enqueue()
        before, counts = await job.info(), await local.queue().counts()
        with pytest.raises(JobNotFound):
            await child.job("later").info()
        await child.options(id="later").enqueue()
        await sleep(DAY)
        return [before.state, counts["scheduled"], (await job.info()).state]

    with Harness(local, replay=True) as harness:
        job = await flow.enqueue()
        await harness.drain()
        assert await job.result(0) == ["scheduled", 1, "completed"]


async def test_what_is_not_recorded_is_refused(local, harness):
    @local.workflow
    async def flow() -> None:
        with pytest.raises(NotDurable, match="step"):
            await anext(flow.job("other").watch())
        with pytest.raises(NotDurable, match="step"):
            go.send_sync(flow.job("other"), 1)

    job = await flow.enqueue()
    await harness.drain()
    await job.result(0)


async def test_progress_never_goes_backwards(local, monkeypatch):
    reported = []

    @local.workflow
    async def flow() -> None:
        for number in range(4):
            await current_job().progress(number / 4)
            await sleep(DAY)

    with Harness(local) as harness:
        progress = type(store_of(local)).progress

        async def note(store, queue, job, token, data):
            reported.append(data)
            return await progress(store, queue, job, token, data)

        monkeypatch.setattr(type(store_of(local)), "progress", note)
        await flow.enqueue()
        await harness.drain()
    assert len(reported) == 4 and reported == sorted(reported)


async def test_a_parent_gets_the_result_of_the_job_that_superseded_its_child(app):
    @app.task(queue="children", retry=Retry(attempts=2, base=DAY, cap=DAY))
    async def render(version: int) -> int:
        assert version == 2
        return version

    @app.workflow
    async def parent() -> int:
        return await (await render.options(key="doc").enqueue(1)).result()

    @app.workflow
    async def latecomer(id: str) -> int:
        return await render.job(id).result()

    job = await parent.enqueue()
    await drain(app)
    [first] = (await job.steps())[0].children
    await render.options(key="doc").enqueue(2)
    late = await latecomer.enqueue(first.id)
    await drain(app)
    assert (await job.result(0), await late.result(0)) == (2, 2)


async def test_an_id_of_another_task_is_an_error_in_the_workflow(local, harness):
    @local.task
    async def charge() -> str:
        return "secret"

    @local.task
    async def ship() -> str:
        return "shipped"

    @local.workflow
    async def flow() -> None:
        with pytest.raises(IdConflict):
            await ship.options(id="order").enqueue()
        with pytest.raises(IdConflict):
            await gather([ship.options(id="order").call()])
        with pytest.raises(JobNotFound):
            await ship.job("order").result()
        await sleep(DAY)

    await charge.options(id="order").enqueue()
    job = await flow.enqueue()
    await harness.drain()
    await job.result(0)


async def test_a_wait_for_a_child_behind_the_workflow_in_its_sequence_is_refused(local, harness):
    @local.task
    async def child() -> None: ...

    @local.workflow
    async def flow() -> None:
        await gather([child.options(sequence="s").call()])

    await flow.options(sequence="s").enqueue()
    [info] = await harness.drain()
    assert info.state == "failed" and "would wait for ever" in info.error.message


async def test_results_past_the_limit_are_refused_before_they_are_all_read(
    local, harness, monkeypatch
):
    @local.task
    async def large() -> str:
        return "x" * 1_000_000

    @local.workflow(max_history="2MB")
    async def flow() -> None:
        await gather(large.call() for _ in range(16))

    read, sizes = type(store_of(local)).read_journal, []

    async def measure(store, queue, reads, **options):
        now, pages = await read(store, queue, reads, **options)
        sizes.extend(len(entry.data) for page in pages for entry in page.entries)
        return now, pages

    monkeypatch.setattr(type(store_of(local)), "read_journal", measure)
    job = await flow.enqueue()
    await harness.drain()
    assert (await job.info()).error.type == "WorkflowTooLarge"
    assert sum(sizes) < 8_000_000


async def test_many_waits_at_once_cost_few_requests(local, harness):
    @local.workflow
    async def flow() -> int:
        return sum(await asyncio.gather(*(go.wait() for _ in range(300))))

    job = await flow.enqueue()
    await harness.drain()
    for _ in range(300):
        await go.send(job, 1)
    backend = state_of(local).client.backend
    before = backend.transacted
    await harness.drain()
    assert await job.result(0) == 300
    assert backend.transacted - before < 100


async def test_an_operator_sees_children_by_state_and_the_awaited_signals(app):
    @app.task(queue="children", retry=ONCE, keep=0)
    async def child(number: int) -> int:
        assert number % 60 != 59
        return number

    @app.workflow
    async def flow() -> None:
        last = child.options(queue="nobody").call(0)
        await asyncio.gather(gather([*map(child.call, range(120)), last]), go.wait(timeout=DAY))

    job, client = await flow.enqueue(), state_of(app).client
    await drain(app, queues=["default", "children"], concurrency=20)
    info = await reading.describe(client, job.queue, job.id)
    [signal] = info.awaited
    assert (signal.name, signal.type, signal.schema) == ("go", "int", {"type": "integer"})
    page = await reading.children(client, info, 1, state="failed")
    assert {**page.counts, "completed": 118, "failed": 2, "unfinished": 1} == page.counts
    assert [each.index for each in page.children] == [59, 119]
    assert "AssertionError" in page.children[1].error
    [waiting] = (await reading.children(client, info, 1, state="unfinished")).children
    assert (await app.queue(waiting.job.queue).job(waiting.job.id).info()).state == "waiting"

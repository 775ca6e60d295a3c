"""A snooze that holds back its group or its queue, and a retry that a newer job supersedes."""

import pytest

from asyncqueue import Retry, Snooze, Worker
from tests.support.jobs import HOUR, WAIT, counts, drain, reaches, skip_ahead


def provider(app, scope, delay=HOUR):
    ran = []

    @app.task
    async def call(name: str) -> None:
        ran.append(name)
        if len(ran) == 1:
            raise Snooze(delay, scope=scope)

    return call, ran


async def enqueue(app, call):
    names = ["a1", "a2", "b1"]
    return await app.enqueue_many(call.options(group=name[0]).call(name) for name in names)


async def test_a_snooze_holds_back_its_own_group_alone(app):
    call, ran = provider(app, "group")
    *_, other = await enqueue(app, call)
    async with Worker(app, concurrency=1):
        await other.result(timeout=WAIT)
        assert await app.queue().counts() == counts(scheduled=1, waiting=1, completed=1)
    assert ran == ["a1", "b1"]


async def test_a_snooze_holds_back_its_queue_until_it_ends(app):
    call, _ = provider(app, "queue", delay=0.3)
    jobs = await enqueue(app, call)
    async with Worker(app, concurrency=1):
        infos = [await reaches(job, "completed", attempts=1) for job in jobs]
    assert min(info.started_at - infos[0].enqueued_at for info in infos).total_seconds() >= 0.3


@pytest.mark.stores("memory")
async def test_a_superseded_retry_is_kept_as_long_as_its_task_says(app):
    @app.task(keep=100, retry=Retry(base=HOUR))
    async def sync(version: int) -> None:
        if version == 1:
            await sync.options(key="k").enqueue(2)
            raise OSError

    job = await sync.options(key="k").enqueue(1)
    await drain(app)
    assert (await job.info()).error.type == "Superseded"

    skip_ahead(app, 90)
    assert await app.prune() == 0
    skip_ahead(app, 20)
    assert await app.prune() == 2

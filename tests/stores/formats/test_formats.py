"""What each format stored opens whole, and its jobs run."""

import json
import sqlite3
from contextlib import closing

import pytest

from asyncqueue import STATES, Cron, Limit, Worker
from tests.stores.formats.record import FOLDER, SEPARATOR
from tests.stores.formats.sample import FAR, FLOW, LARGE, QUEUE, add_workflow, make_app
from tests.support import RedisServer

SERVERS = {"postgres": "postgres_server", "mysql": "mariadb_server"}


@pytest.fixture(params=sorted(FOLDER.glob("*-[0-9]*.*")), ids=lambda path: path.stem)
def recording(request):
    return request.param


@pytest.fixture
def url(request, recording, tmp_path):
    text, kind = recording.read_text(), recording.stem.partition("-")[0]
    if kind == "sqlite":
        with closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
            database.executescript(text)
        yield f"sqlite:///{tmp_path}/jobs.db"
    elif kind == "redis":
        with RedisServer() as server:
            for line in text.splitlines():
                name, *parts = json.loads(line)
                server.command(name, *(part.encode("latin-1") for part in parts))
            yield server.url
    else:
        server = request.getfixturevalue(SERVERS[kind])
        url = server.create_database()
        with server.connect(url.rpartition("/")[2]) as connection, connection.cursor() as cursor:
            for statement in text.split(SEPARATOR):
                cursor.execute(statement)
        yield url


async def test_a_recorded_store_opens_whole_and_its_jobs_run(recording, url):
    app, echo = make_app(url)
    queue, *others = await app.queues()
    assert [other.name for other in others] == [FLOW] * (recording.stem[-1] != "1")
    info = await queue.info()
    assert (info.name, info.paused, info.counts) == (QUEUE, True, dict.fromkeys(STATES, 1))
    assert (info.limit, info.group_limit) == (Limit(rate="100/s"), Limit(concurrency=1))

    jobs = {state: await queue.job(state).info() for state in STATES}
    assert [job.state for job in jobs.values()] == list(STATES)
    assert (jobs["completed"].result, jobs["completed"].progress.message) == ("done", "half")
    assert str(jobs["failed"].error) == "Fail: on purpose"
    assert jobs["scheduled"].run_at == FAR
    assert (jobs["waiting"].priority, jobs["waiting"].group) == (5, "g")
    assert not (await echo.options(id="cancelled").enqueue("again")).created

    (schedule,) = await app.schedules()
    assert schedule.cron == Cron("0 3 * * *", tz="Europe/Paris")
    assert (schedule.id, schedule.arguments) == ("nightly", {"text": "tick"})

    await queue.resume()
    assert await queue.job("scheduled").retry()
    await Worker(app).run(burst=True)
    results = [await echo.job(id).result(0) for id in ("waiting", "active", "scheduled")]
    assert results == [LARGE, "held", "later"]


@pytest.mark.parametrize("recording", sorted(FOLDER.glob("*-[2-9].*")), ids=lambda path: path.stem)
async def test_a_recorded_workflow_key_and_limiter_carry_on(url):
    app, echo = make_app(url)
    fulfil, _ = add_workflow(app, echo, charges := [])
    queue, order = app.queue(FLOW), fulfil.job("order")
    assert (await order.info()).waiting_for.kind == "children"
    assert [(each.name, each.held_until.year > 2100) for each in await app.limiters()] == [
        ("provider", True)
    ]
    [info] = [await queue.job(job.id).info() async for job in queue.jobs("scheduled") if job.key]
    assert (info.arguments, info.expires_at, info.headers) == (
        {"text": "latest"},
        FAR,
        {"user": "7"},
    )
    keyed = await echo.options(queue=FLOW, key="k").enqueue("joins")
    assert (keyed.created, keyed.id) == (False, info.id)

    [child] = (await order.steps())[-1].children
    assert await queue.job(child.id).retry()
    async with Worker(app, queues=[FLOW]):
        assert await order.result(30) == [40, "packed", "yes"]
        assert await keyed.result(30) == "joins"
    assert charges == []

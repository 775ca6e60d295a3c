"""A store that a release's own code has filled is migrated whole, whatever happens meanwhile."""

import asyncio
from contextlib import ExitStack

import pytest

from asyncqueue import STATES, Cron, IncompatibleStore, JobCancelled, Limit, Worker
from asyncqueue.stores.contract.store import FORMAT
from tests.stores.formats import migrator, program
from tests.stores.formats.program import BACKLOG, FAR, LARGE, Program
from tests.support import Python, eventually, releases
from tests.support.ledger import VARIABLE
from tests.support.processes import PREFIX_VARIABLE

pytestmark = [pytest.mark.slow, pytest.mark.stores(exclude=["memory", "mssql"])]

FIRST, SECOND = releases.RELEASES
ORIGINS = {
    "format 1": {FIRST: ["basics"]},
    "format 2, unfinished": {FIRST: ["basics"], SECOND: ["additions"]},
    "format 2": {SECOND: ["basics", "flows", "additions", "undelivered"]},
}


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    return {
        each: releases.unpack(each, tmp_path_factory.mktemp(each)) for each in releases.RELEASES
    }


@pytest.fixture
def start(store_url, prefix, ledger, unpacked):
    """Run a module on this test's store, with a release's code or else with the current code."""
    env = {"ASYNCQUEUE_URL": store_url, PREFIX_VARIABLE: prefix, VARIABLE: ledger.path}
    with ExitStack() as stack:

        def start(module, *words, release=None):
            variables = env | unpacked.get(release, {})
            return stack.enter_context(Python("-m", module.__name__, *words, env=variables))

        yield start


@pytest.fixture
async def current(store_url, prefix, ledger):
    current = Program(store_url, prefix, ledger)
    async with current.app:
        yield current


async def fill(start, origin):
    for release, stages in ORIGINS[origin].items():
        process = start(program, *stages, release=release)
        assert await process.wait(60) == 0, process.output
    return [stage for stages in ORIGINS[origin].values() for stage in stages]


async def check_basics(current, ledger):
    app, echo, queue = current.app, current.echo, current.app.queue()
    info = await queue.info()
    assert (info.paused, info.counts) == (True, dict.fromkeys(STATES, 1))
    assert (info.limit, info.group_limit) == (Limit(rate="100/s"), Limit(concurrency=1))
    jobs = {state: await queue.job(state).info() for state in STATES}
    assert [job.state for job in jobs.values()] == list(STATES)
    assert (jobs["completed"].result, str(jobs["failed"].error)) == ("done", "Fail: on purpose")
    assert (jobs["scheduled"].run_at, jobs["waiting"].priority) == (FAR, 5)
    (schedule,) = await app.schedules()
    assert schedule.cron == Cron("0 3 1 7 *", tz="Europe/Paris")

    await queue.resume()
    await queue.job("scheduled").retry()
    async with Worker(app, queues=["default", "backlog"]):
        results = [await echo.job(id).result(30) for id in ("waiting", "active", "scheduled")]
        await eventually(lambda: app.queue("backlog").counts(), counted(completed=BACKLOG))
    assert results == [LARGE, "crash", "later"]
    texts = [entry["text"] for entry in ledger.entries("echo")]
    assert [text for text in texts if text.isdecimal()] == [*map(str, range(BACKLOG))]


async def check_additions(current, ledger):
    app = current.app
    assert (await app.queue("extras").job("headed").info()).headers == {"user": "7"}
    assert [each.name for each in await app.limiters() if each.held_until] == ["provider"]
    waiting = {
        queue.name: [
            (await queue.job(job.id).info()).arguments["text"]
            async for job in queue.jobs("waiting")
        ]
        for queue in map(app.queue, ["source", "target"])
    }
    assert waiting == {"source": ["clash"], "target": ["was there first", "moved 1", "moved 2"]}


async def check_flows(current, ledger):
    app, echo, order = current.app, current.echo, current.order
    keyed = echo.options(queue="keys", key="k")
    merged, apart = [await keyed.options(group=group).enqueue(group) for group in "gh"]
    assert (merged.created, apart.created) == (False, True)
    assert await current.approved.send(order.job("signalled"), "again", id="once")

    async with Worker(app, queues=["flow", "keys", "batches", "children of parent"]):
        assert await merged.result(30) == "g"
        assert await current.lengths.job("item").result(30) == 4
        with pytest.raises(JobCancelled, match="Expired"):
            await app.queue("keys").job("expired").result(30)
        names = ["sleeper", "signalled", "parent", "owed"]
        assert [await order.job(name).result(30) for name in names] == [
            ["charged sleeper"],
            ["charged signalled", "first", "second"],
            ["charged parent", "parent 1", "parent 2"],
            ["charged owed", "owed 1", "owed 2"],
        ]
    assert sorted(entry["name"] for entry in ledger.entries("charge")) == sorted(names)
    assert ledger.count("echo", text="owed 1") == 1


async def check(stages, current, ledger):
    checks = {"basics": check_basics, "additions": check_additions, "flows": check_flows}
    for stage in checks.keys() & stages:
        await checks[stage](current, ledger)


def counted(**counts):
    return dict.fromkeys(STATES, 0) | counts


@pytest.mark.parametrize("origin", ORIGINS)
async def test_a_migration_may_be_killed_again_and_again(origin, start, current, ledger):
    stages, kills = await fill(start, origin), 0

    while (code := await (run := start(migrator, 3 * 1.6**kills)).wait(60)) == migrator.KILLED:
        kills += 1

    assert (code, kills > 1) == (0, True), run.output
    await check(stages, current, ledger)


async def test_several_processes_may_migrate_at_once(start, current, ledger):
    stages = await fill(start, "format 2")

    runs = [start(migrator, "inf") for _ in range(3)]
    assert await current.app.migrate() == FORMAT

    assert await asyncio.gather(*(run.wait(60) for run in runs)) == [0] * 3
    await check(stages, current, ledger)


@pytest.mark.parametrize("release", releases.RELEASES)
async def test_first_use_refuses_beside_an_older_worker_and_migrate_stops_it(
    release, start, current, ledger
):
    echo = current.echo.options(queue="served")
    assert await start(program, "enqueue", release=release).wait() == 0
    worker = start(program, "serve", release=release)
    await eventually(lambda: ledger.count("echo", text="old"))

    with pytest.raises(IncompatibleStore, match=rf"{worker.pid}.*asyncqueue migrate"):
        await echo.enqueue("refused")
    assert await current.app.migrate() == FORMAT
    job = await echo.enqueue("new")

    producer = start(program, "enqueue", release=release)
    for process in (worker, producer):
        assert await process.wait(60) != 0
        assert "IncompatibleStore" in process.output
    assert ((await job.info()).attempts, ledger.count("echo")) == (0, 1)

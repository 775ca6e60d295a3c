"""Whose a schedule's id is, and how a schedule changes queues."""

import asyncio
from datetime import timedelta
from itertools import pairwise

import pytest

from asyncqueue import App, ConfigurationError, Cron, Fail, IdConflict, Retry, Worker, current_job
from asyncqueue.api.app import state_of
from tests.support import eventually
from tests.support.jobs import HOUR, drain, live_workers, recorder, skip_ahead

BEAT = timedelta(milliseconds=200)


class Deploy:
    """Versions of one program, whose schedule is in a different queue in each."""

    def __init__(self, make_app):
        self._make_app = make_app
        self.ticks = []

    def version(self, queue, name="beat"):
        app = self._make_app()

        @app.cron(every=BEAT, catch_up="all", id="beat", name=name, queue=queue)
        async def beat() -> None:
            self.ticks.append((current_job().tick, queue))

        return app

    async def fires_in(self, queue):
        seen = len(self.ticks)
        await eventually(lambda: [each for _, each in self.ticks[seen:]].count(queue) >= 2)


async def finish(deploy, make_app, queues):
    """Run the jobs that stopped workers left, and check that each tick made exactly one."""
    app = make_app()
    await app.unschedule("beat")

    @app.task(name="beat")
    async def beat() -> None:
        deploy.ticks.append((current_job().tick, current_job().queue))

    await drain(app, queues=queues)
    ticks = sorted(tick for tick, _ in deploy.ticks)
    assert {later - tick for tick, later in pairwise(ticks)} == {BEAT}


@pytest.mark.stores("sqlite", "cluster", "postgres")
async def test_a_schedule_that_changes_queues_fires_once_through_a_deploy_and_a_rollback(make_app):
    deploy = Deploy(make_app)
    old, new = deploy.version("old"), deploy.version("new")
    async with Worker(old, log_jobs=False):
        await deploy.fires_in("old")
        async with Worker(new, log_jobs=False):
            await deploy.fires_in("new")
            assert [each.queue for each in await old.schedules()] == ["new"]
        await deploy.fires_in("old")
    async with Worker(new, log_jobs=False):
        await deploy.fires_in("new")
    assert (await state_of(old).client.ask(lambda store: store.schedules("old")))[1] == []
    await finish(deploy, make_app, ["old", "new"])


@pytest.mark.stores("redis", "sqlite")
async def test_versions_that_start_together_agree_on_one_queue(make_app):
    deploy = Deploy(make_app)
    workers = [Worker(deploy.version(queue), log_jobs=False) for queue in "abc"]
    await asyncio.gather(*(worker.start() for worker in workers))
    try:
        await eventually(lambda: len(deploy.ticks) >= 6)
    finally:
        await asyncio.gather(*(worker.stop() for worker in workers))
    await finish(deploy, make_app, [*"abc"])


@pytest.mark.stores("sqlite")
async def test_other_tasks_schedules_with_one_id_are_not_one_schedule(make_app):
    deploy = Deploy(make_app)
    async with Worker(deploy.version("a", "one")), Worker(deploy.version("b", "another")):
        await asyncio.gather(deploy.fires_in("a"), deploy.fires_in("b"))
        assert sorted(each.task for each in await make_app().schedules()) == ["another", "one"]


@pytest.mark.stores("memory")
async def test_a_tick_that_is_owed_goes_with_its_schedule_to_another_queue(app):
    record, ran = recorder(app)
    await app.schedule("hourly", Cron(every=HOUR), record.call("old"))
    skip_ahead(app, HOUR)
    await app.schedule("hourly", Cron(every=HOUR), record.options(queue="new").call("new"))
    await drain(app, queues=["default", "new"])
    assert ran == ["new"]


@pytest.mark.stores("memory", "redis")
async def test_a_schedules_id_belongs_to_one_task(app):
    nightly = Cron("0 3 * * *")
    await app.schedule("user-7", nightly, app.call("digest"))
    for queue in ("default", "other"):
        with pytest.raises(IdConflict, match=r"belongs to digest\(\)"):
            await app.schedule("user-7", nightly, app.call("reminder", queue=queue))
    assert [each.task for each in await app.schedules()] == ["digest"]

    await app.unschedule("user-7")
    await app.schedule("user-7", nightly, app.call("reminder"))


@pytest.mark.stores("sqlite")
async def test_a_process_without_the_code_cannot_change_a_declared_schedule(make_app):
    deploy, other = Deploy(make_app), make_app()
    async with Worker(deploy.version("a")):
        await live_workers(other.queue("a"), 1)
        await deploy.fires_in("a")
        with pytest.raises(ConfigurationError, match="declared in the code"):
            await other.schedule("beat", Cron("0 3 * * *"), other.call("beat", queue="a"))
        with pytest.raises(ConfigurationError, match="declared in the code"):
            await other.unschedule("beat")


async def test_a_schedule_shows_its_latest_failure_until_a_run_succeeds():
    app, failing = App("memory://"), True

    @app.task(retry=Retry(attempts=1))
    async def report() -> None:
        if failing:
            raise Fail("no data")

    async def tick():
        skip_ahead(app, HOUR)
        await drain(app)
        return (await app.schedules())[0]

    async with app:
        await app.schedule("hourly", Cron(every=HOUR), report.call())
        failed = await tick()
        await app.queue().pause()
        pending = await tick()
        assert (pending.last_state, pending.error_job) == ("waiting", failed.last_job)
        assert pending.error.message == "no data"
        failing = False
        await app.queue().resume()
        assert (await tick()).error is None


@pytest.mark.stores("memory")
async def test_a_tick_that_was_merged_into_a_pending_job_shows_that_jobs_state(app):
    record, _ = recorder(app)
    await app.schedule("sync", Cron(every=HOUR), record.options(key="k", debounce=60).call(1))
    await record.options(key="k", delay=3 * HOUR).enqueue(0)
    skip_ahead(app, HOUR)
    await drain(app)
    assert [each.last_state for each in await app.schedules()] == ["scheduled"]

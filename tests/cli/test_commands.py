"""The commands that look into a store and repair it, given only its URL."""

import asyncio
import signal
import sqlite3
from contextlib import closing

import pytest

from asyncqueue import App, Cron, Limit, Retry, Worker, current_job
from tests.stores.formats.record import FOLDER
from tests.support import Port, Proxy, Python, eventually

on_sqlite = pytest.mark.stores("sqlite")
HOSTILE = "\x1b]0;title\x07[bold red]:smile:[/] \x9b2J\u202e"


async def fail(app, errors):
    """Dead-letter one job for each error, with the ids 0, 1, 2..."""

    @app.task(name="deliver", queue="hooks", retry=Retry(attempts=1))
    async def deliver(error: str) -> None:
        raise ConnectionError(error)

    await app.enqueue_many(deliver.options(id=str(n)).call(each) for n, each in enumerate(errors))
    await Worker(app).run(burst=True)


@pytest.mark.slow
@pytest.mark.stores(exclude=["memory"])
async def test_the_cause_of_dead_letters_is_found_and_they_are_replayed(app, cli):
    await fail(app, [*(f"HTTP 503 for order {n}" for n in range(95, 125)), "HTTP 404 for order 1"])
    (hooks,) = cli("status", "--json").json
    assert hooks["counts"]["failed"] == 31 and hooks["per_minute"]["failed"] > 0
    assert [cause["count"] for cause in hooks["failed_errors"]] == [30, 1]
    assert "30  deliver  ConnectionError: HTTP 503" in cli("status").out

    assert [job["id"] for job in cli("jobs", "--error", "http 404", "--json").json] == ["30"]
    shown = cli("show", "30").out
    assert '{"error": "HTTP 404 for order 1"}' in shown and "raise ConnectionError" in shown

    assert cli("retry", "--all", "--error", "HTTP 503").out == "Retried 30 jobs in hooks.\n"
    assert cli("retry", "--all", "--task", "other").out == "No failed jobs match.\n"
    assert cli("retry", "--all", "--error", "").out == "Retried 1 job in hooks.\n"
    assert (await app.queue("hooks").counts())["waiting"] == 31


@on_sqlite
@pytest.mark.slow
async def test_status_says_why_a_queue_is_not_moving(app, cli):
    @app.task(name="slow", queue="busy")
    async def slow() -> None:
        await current_job().progress(0.4, "encoding")
        await asyncio.Event().wait()

    @app.task(name="flaky", queue="retrying", retry=Retry(base=600))
    async def flaky() -> None:
        raise TimeoutError("smtp")

    app.queue("limited", limit=Limit(concurrency=1))
    await flaky.enqueue()
    await Worker(app, queues=["retrying"]).run(burst=True)
    await app.queue("paused").pause()
    for queue in ("busy", "limited", "paused", "unserved"):
        await app.enqueue_many([slow.options(queue=queue).call()] * 2)
    async with (
        Worker(app, queues=["busy"], concurrency=1, grace=0),
        Worker(app, queues=["limited", "paused"], grace=0),
    ):

        async def explained():
            shown = (await asyncio.to_thread(cli, "status")).out
            assert "one slot is busy" in shown and "at its limit of 1 at once" in shown
            return shown

        shown = await eventually(explained, interval=0.5)
        assert cli("jobs", "-s", "active").out.count("40% encoding") == 2
        assert [len(worker["running"]) for worker in cli("workers", "--json").json] == [1, 1]
        assert "1/50" in cli("workers").out
    assert "paused, with 2 jobs waiting" in shown
    assert "no worker serves it, and it has 2 unfinished jobs" in shown
    assert "1 job waiting to be retried" in shown and "TimeoutError: smtp" in shown


@on_sqlite
@pytest.mark.slow
async def test_watch_follows_the_queue_until_ctrl_c(app, store_url, prefix):
    await app.enqueue("a")
    words = ["status", "--watch", "--url", store_url, "--prefix", prefix]
    with Python("-m", "asyncqueue", *words) as watch:
        await eventually(lambda: "1 unfinished job" in watch.output)
        await app.enqueue("a")
        await eventually(lambda: "2 unfinished jobs" in watch.output)
        watch.signal(signal.SIGINT)
        assert await watch.wait() == 130
        assert "Traceback" not in watch.output


@on_sqlite
async def test_job_text_is_shown_rather_than_obeyed(app, cli):
    await fail(app, [HOSTILE])
    await app.enqueue("[/bold]", id="[link=x]", queue="[red]")
    for words in (["status"], ["jobs"], ["show", "0"], ["show", "0", "--json"]):
        shown = cli(*words).out
        assert "[bold red]:smile:[/]" in shown
        assert shown.replace("\n", "").isprintable()
    assert "[/bold]" in cli("show", "[link=x]").out
    assert cli("show", "0", "--json").json["error"]["message"] == HOSTILE


@on_sqlite
async def test_jobs_filters_and_says_when_there_are_more(app, cli):
    await app.enqueue_many(app.call("ab"[n % 2], id=str(n)) for n in range(30))
    await app.enqueue("a", id="later", delay=600, queue="other")

    def ids(*words):
        return [job["id"] for job in cli("jobs", "--json", *words).json]

    assert ids("--limit", "0") == [*map(str, range(30)), "later"]
    assert ids("--task", "b", "-n", "2") == ["1", "3"]
    assert ids("--state", "scheduled") == ids("-q", "other") == ["later"]
    assert "first 20" in cli("jobs").err
    assert cli("jobs", "-n", "31").err == ""
    assert "did you mean 'other'?" in cli("jobs", "-q", "othr", check=False).error


@on_sqlite
async def test_jobs_are_cancelled_retried_and_deleted_by_id(app, cli):
    job = await app.enqueue("a", id="x")
    twin = await app.enqueue("a", id="x", queue="other")
    assert "choose with --queue" in cli("cancel", "x", check=False).error
    assert "no job 'y'" in cli("cancel", "x", "y", "-q", "default", check=False).error
    assert "is waiting" in cli("retry", "x", "-q", "default", check=False).error
    assert "--all" in cli("retry", check=False).error
    cli("cancel", "x", "-q", "default")
    assert [(await each.info()).state for each in (job, twin)] == ["cancelled", "waiting"]
    cli("delete", "x", "-q", "other")
    cli("retry", "x")
    assert (await job.info()).state == "waiting"


@on_sqlite
async def test_purge_asks_first(app, cli):
    await app.enqueue_many(app.call(task) for task in "aabc")
    purge = ["purge", "default", "--state", "waiting"]
    for answer in (b"", b"\n", b"n\n"):
        outcome = cli(*purge, input=answer, check=False)
        assert outcome.code == 1 and "Delete 4 waiting jobs from default" in outcome.err
    assert "Deleted 2 waiting jobs" in cli(*purge, "--task", "a", input=b"y\n").out
    assert "Deleted 2 waiting jobs" in cli(*purge, "--yes").out
    assert (await app.queue().counts())["waiting"] == 0


@on_sqlite
async def test_pause_and_resume_warn_of_a_misspelt_queue(app, cli):
    await app.enqueue("a", queue="hooks")
    assert cli("pause", "hooks").err == ""
    assert (await app.queue("hooks").info()).paused
    cli("resume", "hooks")
    assert not (await app.queue("hooks").info()).paused
    assert "did you mean 'hooks'?" in cli("pause", "hoks").err


@on_sqlite
async def test_limits_are_overridden_one_at_a_time_and_reset(app, cli):
    hooks = app.queue("hooks", limit=Limit(concurrency=20, rate="100/s"))
    await Worker(app).run(burst=True)
    assert "20 at once and 100/s" in cli("limits").out
    cli("limits", "hooks", "--concurrency", "5", "--group-rate", "1/min")
    info = await hooks.info()
    assert (info.limit, info.group_limit) == (
        Limit(concurrency=5, rate="100/s"),
        Limit(rate="1/min"),
    )
    (shown,) = cli("limits", "hooks", "--rate", "none", "--json").json
    assert shown["limit"] == {"concurrency": 5, "rate": None} and shown["limits_overridden"]
    assert "cannot read the rate" in cli("limits", "hooks", "--rate", "fast", check=False).error
    assert "whole number" in cli("limits", "hooks", "--concurrency", "0", check=False).error
    cli("limits", "hooks", "--reset")
    assert (await hooks.info()).limit == Limit(concurrency=20, rate="100/s")


@on_sqlite
async def test_schedules_are_listed(app, cli):
    await app.schedule("weekly", Cron("0 9 * * MON", tz="Europe/Paris"), app.call("report"))
    await app.schedule("often", Cron(every=90), app.call("poll", {"n": 1}))
    shown = cli("schedules").out
    assert "0 9 * * MON Europe/Paris" in shown and "every 1m 30s" in shown
    assert cli("schedules", "--json").json[0]["arguments"] == {"n": 1}


@pytest.mark.slow
@pytest.mark.stores("redis")
async def test_health_is_that_of_the_worker_on_this_host(app, cli, spawn_worker, monkeypatch):
    def code(*words):
        return cli("health", *words, check=False).code

    assert (code(), code("--check", "any"), code("--check", "store")) == (1, 1, 0)
    monkeypatch.setattr("socket.gethostname", lambda: "another-container")
    async with Worker(app, queues=["other"]):
        assert (code(), code("--check", "any")) == (1, 0)
        worker = spawn_worker("tests.cli.tasks:app")
        await eventually(code, 0)
        assert (code("-q", "default"), code("-q", "other")) == (0, 1)
        worker.kill()
        assert (code(), code("--liveness")) == (1, 1)


@pytest.mark.stores("sqlite", "redis")
async def test_doctor_names_a_queue_that_nobody_serves(app, cli):
    await app.enqueue("a", queue="forgotten")
    findings = {each["check"]: each for each in cli("doctor", "--json").json}
    assert findings["wake-up"]["level"] == "ok"
    assert "'forgotten'" in findings["workers"]["message"]
    assert cli("doctor", "--strict", check=False).code == 1


@pytest.mark.parametrize("scheme", ["redis", "postgresql", "mysql"])
def test_an_unreachable_store_is_reported_without_its_password(run, refused, scheme):
    with Port() as nothing:
        url = f"{scheme}://user:secret@127.0.0.1:{nothing.number}/0"
        store = ["--url", url, "--store-timeout", "0.2"]
        said = [refused("status", *store), refused("enqueue", "a", *store)]
        for command in ("health", "doctor"):
            outcome = run(command, *store, check=False)
            assert outcome.code == 1
            said.append(outcome.out)
        run("health", "--liveness", *store)
    assert all(str(nothing.number) in line and "secret" not in line for line in said)


@pytest.mark.slow
def test_a_silent_store_is_given_up_on(refused, redis_server):
    with Proxy(redis_server) as proxy:
        proxy.silence()
        assert str(proxy.port) in refused("status", "--url", proxy.url)


@pytest.mark.parametrize("words", [["status"], ["jobs"], ["health"], ["doctor"], ["pause", "a"]])
def test_a_misspelt_sqlite_file_is_not_created(refused, tmp_path, words):
    assert "no SQLite store" in refused(*words, "--url", "sqlite:///typo.db")
    assert "no SQLite store" in refused(*words)
    assert list(tmp_path.iterdir()) == []


async def test_without_a_url_commands_use_the_store_of_the_app_in_the_folder(run, write, tmp_path):
    write("tasks.py", "from asyncqueue import App\napp = App('sqlite:///shop.db', prefix='shop')")
    async with App(f"sqlite:///{tmp_path}/shop.db", prefix="shop") as app:
        await app.enqueue("a")
    assert run("status", "--json").json[0]["counts"]["waiting"] == 1
    write("tasks.py", "from asyncqueue import App\nraise SystemExit('a broken deploy')")
    assert run("jobs", "--url", "sqlite:///shop.db", "--prefix", "shop", "--json").json


@on_sqlite
@pytest.mark.parametrize("by_hand", [False, True])
async def test_migrate_makes_the_schema_or_prints_it(make_app, cli, tmp_path, by_hand):
    if by_hand:
        statements = cli("migrate", "--sql").out
        assert not (tmp_path / "jobs.db").exists()
        with closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
            database.executescript(statements)
    else:
        assert "is at format" in cli("migrate").out
    assert (await make_app(migrate=False).enqueue("a")).created


@on_sqlite
async def test_a_pause_may_be_timed_and_an_empty_queue_removed(app, cli):
    job = await app.enqueue("a", queue="hooks")
    assert cli("pause", "hooks", "--for", "1h30m").out == "Paused hooks for 1h 30m.\n"
    assert "on hold for another 1h 30m" in cli("status").out
    assert "still has 1 waiting job" in cli("remove", "hooks", check=False).error
    cli("delete", f"{job.id}\t")
    cli("remove", "hooks")
    assert await app.queues() == []


@on_sqlite
async def test_tasks_are_listed_with_their_failure_rates(app, cli):
    await fail(app, ["a", "b"])
    (deliver,) = cli("tasks", "--json").json
    assert (deliver["task"], deliver["attempts"], deliver["failure_rate"]) == ("deliver", 2, 1)
    assert "100%" in cli("tasks").out


def test_migrate_upgrades_an_earlier_store_and_shows_its_progress(run, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as database:
        database.executescript((FOLDER / "sqlite-2.sql").read_text())
    outcome = run("migrate", "--url", "sqlite:///old.db")
    assert "migrating" in outcome.err and "is at format" in outcome.out


def test_the_printed_upgrade_fits_a_database_of_the_previous_format(run, tmp_path):
    statements = run("migrate", "--sql", "--from", "1", "--url", "sqlite:///old.db").out
    with closing(sqlite3.connect(tmp_path / "old.db")) as database:
        database.executescript((FOLDER / "sqlite-1.sql").read_text())
        database.executescript(statements)
    assert App(f"sqlite:///{tmp_path}/old.db", migrate=False).enqueue_sync("a").created

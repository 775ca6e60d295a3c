"""What the pages show and do, on every store."""

import asyncio
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import pytest

from asyncqueue import App, Cron, Fail, Limit, Retry, Snooze, Worker, current_job
from asyncqueue.dashboard import create_dashboard
from asyncqueue.stores.sql.dialects import postgres
from asyncqueue.testing import Harness
from tests.dashboard.helpers import anyone, client, confirm, links, press, shown, text
from tests.support import Proxy, eventually

ODD_NAMES = ["a/b", "..", "?x=1&y#z", "{x}%2F+", " é ", "<i>\"'"]


@pytest.fixture
def web(app):
    return client(create_dashboard(app, auth=anyone))


@pytest.fixture
def charge(app):
    @app.task(name="charge")
    async def charge(order: int, fail: bool = True) -> str:
        if fail:
            raise Fail(f"card declined for order {order}")
        return "receipt-9"

    return charge


def ids(response):
    return [parse_qs(urlsplit(link).query)["id"][0] for link in links(response, "./job?")]


async def test_the_overview_leads_from_a_failure_to_its_cause(app, web, charge):
    await app.enqueue_many([charge.call(7), charge.call(8, fail=False)])
    await Worker(app).run(burst=True)
    await app.enqueue("export", queue="orphan")

    for period in ("hour", "day"):
        overview = text(await web.get("", params={"range": period}))
        assert "default has 1 failed job" in overview
        assert "Fail card declined for order 7" in overview
        assert "orphan has 1 waiting job" in overview
        assert "No worker serves it, and it has 1 unfinished job." in overview
        assert "Throughput1 completed" in overview
        assert "Failures1 failed attempts, 1 of them final" in overview
    assert "Throughput0" in text(await web.get("", params={"queue": "orphan"}))

    listing = await web.get("jobs")
    assert "Why they failed 100%" in text(listing)
    job = text(await web.get(links(listing, "./job?")[0]))
    assert '"order": 7' in job
    assert "Traceback (most recent call last)" in job
    done = await web.get("jobs", params={"state": "completed"})
    assert 'Result"receipt-9"' in text(await web.get(links(done, "./job?")[0]))


async def test_a_running_job_shows_its_progress_and_worker_and_can_be_cancelled(app, web):
    reported, stopped = asyncio.Event(), asyncio.Event()

    @app.task(name="encode")
    async def encode() -> None:
        await current_job().progress(0.4, "second pass")
        reported.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with Worker(app, concurrency=7) as worker:
        job = await encode.enqueue()
        await reported.wait()
        for page in (f"job?id={job.id}", "workers", "jobs?state=active"):
            assert "40% second pass" in text(await web.get(page))
        workers = text(await web.get("workers"))
        assert worker.id in workers
        assert "1 of 7 slots" in workers
        answer = await web.post("cancel", data=await shown(app, "active", id=job.id))
        assert "Cancelled 1 job." in text(answer)
        await eventually(stopped.is_set)


async def test_any_name_and_id_can_be_listed_found_and_changed(app, web):
    for name in ODD_NAMES:
        job = await app.enqueue(name, queue=name, id=name)
        listing = await web.get("jobs", params={"queue": name, "state": "waiting", "task": name})
        assert ids(listing) == [name]
        followed = await web.get(links(listing, "./job?")[0])
        assert followed.status_code == 200
        assert (await web.get("job", params={"id": name})).url == followed.url
        await press(web, followed, "cancel")
        assert (await job.info()).state == "cancelled"


async def test_pages_cover_a_list_once_and_a_filter_reaches_past_other_tasks(app, web):
    calls = [app.call("common", id=f"{n:03}") for n in range(110)]
    await app.enqueue_many([*calls, app.call("rare", id="last")])
    seen, link = [], "jobs?queue=default&state=waiting"
    while link:
        page = await web.get(link)
        assert len(ids(page)) <= 50
        seen += ids(page)
        link = next(iter(links(page, "cursor=")), None)
    assert seen == [f"{n:03}" for n in range(110)] + ["last"]
    assert ids(await web.get("jobs?queue=default&state=waiting&task=rare")) == ["last"]


@pytest.mark.stores("memory", "redis")
async def test_a_task_is_found_and_counted_by_its_short_name_behind_a_flood(app, web):
    await app.enqueue_many([app.call("flood")] * 5500)
    await app.enqueue_many(app.call("shop.rare", id=f"rare-{n}") for n in range(3))
    page = await web.get("jobs?queue=default&state=waiting&task=rare")
    assert ids(page) == ["rare-0", "rare-1", "rare-2"]
    assert "3 waiting jobs of shop.rare" in text(page) and "so far" not in text(page)
    page = await web.get("jobs?queue=default&state=waiting&task=flood")
    assert len(ids(page)) == 50 and "5,500 waiting jobs of flood" in text(page)


@pytest.mark.stores("memory")
async def test_the_overview_blames_the_task_that_fails_most(app, web):
    @app.task(name="often")
    async def often(n: int) -> None:
        raise Fail(f"no user {chr(97 + n % 26)}{chr(97 + n // 26)}")

    @app.task(name="seldom")
    async def seldom() -> None:
        raise Fail("declined")

    for calls in (map(often.call, range(200)), [seldom.call()] * 60):
        await app.enqueue_many(calls)
        await Worker(app, log_jobs=False).run(burst=True)
    overview = text(await web.get(""))
    assert "often (200 of them)" in overview and "seldom" not in overview
    assert "default Failed jobs" in overview and "Idle" not in overview


@pytest.mark.stores("memory")
async def test_a_schedule_whose_every_run_fails_needs_attention_until_one_completes(app, web):
    broken = True

    @app.cron(every=60, name="report", retry=Retry(base=3600))
    async def report() -> None:
        if broken:
            raise OSError("disk full")

    with Harness(app) as harness:
        await harness.drain()
        for _ in range(3):
            await harness.advance(60)
        overview = text(await web.get(""))
        assert "default has a failing schedule" in overview and "OSError: disk full" in overview
        assert "report Failing OSError disk full" in text(await web.get("schedules"))
        broken = False
        await harness.advance(60)
        assert "ailing" not in text(await web.get("schedules"))


async def test_dead_letters_are_replayed_or_deleted_singly_by_task_or_all(app, web, charge):
    @app.task(name="other")
    async def other() -> None:
        raise Fail

    jobs = await app.enqueue_many([*(charge.call(n) for n in range(6)), other.call(), other.call()])
    await Worker(app).run(burst=True)

    async def waiting_and_failed():
        counts = await app.queue().counts()
        return counts["waiting"], counts["failed"]

    old_page = await shown(app, "failed")
    said = await web.post("retry", data={**old_page, "id": [jobs[0].id, jobs[1].id, "gone"]})
    assert "2 jobs will run again. 1 job had changed in the meantime." in text(said)
    # The first of these has been replayed since, and must survive.
    await web.post("delete", data={**old_page, "id": [jobs[0].id, jobs[2].id]})
    assert await waiting_and_failed() == (2, 5)
    for action, filters, counts in [
        ("retry-failed", {"state": "failed", "task": "other"}, (4, 3)),
        ("purge", {"state": "waiting", "task": "other"}, (2, 3)),
        ("retry-failed", {"state": "failed"}, (5, 0)),
    ]:
        _, agree = await confirm(web, action, **filters)
        await agree()
        assert await waiting_and_failed() == counts
    assert "Nothing changed" in await agree()


async def test_a_queue_is_paused_and_resumed(app, web):
    assert "Paused, with 0 jobs waiting." in text(await web.post("pause", data={"queue": "q"}))
    assert (await app.queue("q").info()).paused
    await web.post("resume", data={"queue": "q"})
    assert not (await app.queue("q").info()).paused


@pytest.mark.stores("memory", "redis")
async def test_schedules_are_listed_in_pages_and_filtered(app, web, charge):
    for n in range(51):
        await app.schedule(f"s{n:02}", Cron("0 9 * * MON", tz="Europe/Paris"), charge.call(n))
    await app.schedule("tail", Cron(every=90, overlap=False), charge.call(1))
    first = await web.get("schedules")
    assert 's49 charge {"order": 49} 0 9 * * MON Europe/Paris' in text(first)
    assert "s50" not in text(first)
    assert "s50" in text(await web.get(links(first, "after=")[0]))
    filtered = text(await web.get("schedules?match=TAI"))
    assert "every 1m 30s no overlap" in filtered
    assert "s00" not in filtered


@pytest.mark.stores("memory")
@pytest.mark.parametrize("pasted", [" x ", "x\t", "\tx\r\n", "\xa0x\u200b"])
async def test_an_id_is_found_in_several_queues_and_despite_pasted_spaces(app, web, pasted):
    for queue in "ab":
        await app.enqueue("t", queue=queue, id="x")
    assert links(await web.get("job", params={"id": pasted}), "./job?") == [
        "./job?queue=a&id=x",
        "./job?queue=b&id=x",
    ]
    assert (await web.get("job", params={"queue": "a", "id": pasted})).url.query == b"queue=a&id=x"


@pytest.mark.stores("memory")
async def test_a_huge_payload_makes_a_small_page(app, web):
    job = await app.enqueue("t", {"text": "x" * 3_000_000, "rows": list(range(100_000))})
    page = await web.get(f"job?id={job.id}")
    assert "xxx…" in page.text
    assert len(page.content) < 50_000


@pytest.mark.stores("memory")
async def test_every_page_of_an_empty_store_renders(web):
    for page in (
        "",
        "?range=day",
        "?range=x&did=retry&n=x",
        "jobs",
        "tasks",
        "workers",
        "schedules",
    ):
        assert (await web.get(page)).status_code == 200


async def test_bad_requests_are_explained(web):
    for link, status, words in [
        ("job?id=nope", 404, "No job 'nope' in"),
        ("job?queue=q&id=nope", 404, "deleted or pruned"),
        ("job?queue=q", 400, "printable text"),
        ("job?queue=q&id=%00%ff", 400, "printable text"),
        ("jobs?queue=q&state=lost", 400, "Unknown state"),
        ("jobs?queue=q&state=failed&cursor=%C3%A9!", 400, "ursor"),
        ("jobs?queue=nosuch", 404, "No such queue"),
        ("?queue=nosuch", 404, "No such queue"),
        ("tasks?queue=nosuch", 404, "No such queue"),
        ("task?name=nosuch", 404, "No such task"),
        ("jobs?queue=q&state=failed&where=order", 400, "NAME=VALUE"),
        ("nowhere", 404, "Not Found"),
    ]:
        page = await web.get(link)
        assert (page.status_code, words in text(page)) == (status, True), link
    for action, form in [("pause", {}), ("purge", {"queue": "q"})]:
        assert (await web.post(action, data=form)).status_code == 400
    assert (await web.post("pause", content=b"x" * 2_000_000)).status_code == 413


async def test_an_absent_store_is_named_without_its_password(redis_server):
    with Proxy(redis_server) as proxy:
        proxy.refuse()
        app = App(proxy.url.replace("://", "://user:hunter2@"), store_timeout=0.2)
        page = await client(create_dashboard(app, auth=anyone)).get("")
    assert page.status_code == 503
    assert "The store can't be used" in text(page)
    assert "hunter2" not in page.text


async def test_a_queue_that_fails_every_attempt_needs_attention(app, web):
    @app.task(name="send", retry=Retry(base=600))
    async def send(n: int) -> None:
        raise TimeoutError(f"smtp {n}")

    await app.enqueue_many(send.call(n) for n in range(10))
    await Worker(app).run(burst=True)
    async with Worker(app):

        async def explained():
            overview = text(await web.get(""))
            assert "All 10 attempts of the last 5 minutes failed." in overview
            return overview

        overview = await eventually(explained)
        listing = text(await web.get("jobs?queue=default&state=scheduled"))
    assert "default has 10 jobs waiting to be retried" in overview
    assert "TimeoutError smtp" in overview
    assert "Idle" not in overview + listing
    assert "Why they are retried" in listing


@pytest.mark.stores("memory")
async def test_every_job_of_a_worker_can_be_reached(app, web):
    @app.task(name="slow")
    async def slow() -> None:
        await current_job().progress(0.58)
        await asyncio.Event().wait()

    async def all_shown():
        page = await web.get("workers")
        return text(page).count("58%") == 8 and sorted(ids(page))

    jobs = await app.enqueue_many([slow.call()] * 8)
    async with Worker(app, grace=0):
        await eventually(all_shown, sorted(job.id for job in jobs))


@pytest.mark.stores("memory")
@pytest.mark.parametrize(("fail", "outcome"), [(True, "Failed"), (False, "Completed")])
async def test_a_daily_schedule_shows_its_last_run_hours_later(app, web, charge, fail, outcome):
    with Harness(app) as harness:
        await app.schedule("daily", Cron(every=timedelta(days=1)), charge.call(1, fail=fail))
        (schedule,) = await app.schedules()
        await harness.advance(schedule.next_at - (await app.queue().info()).at)
        await harness.advance(timedelta(hours=5))
        await app.prune()
        page = await web.get("schedules")
        assert f"{outcome} 5h ago" in text(page)
        assert (await web.get(links(page, "./job?")[0])).status_code == 200


async def test_a_tasks_page_gives_its_throughput_failure_rate_and_run_time(app, web, charge):
    await app.enqueue_many(charge.call(n, fail=n == 0) for n in range(4))
    await Worker(app).run(burst=True)

    listing = await web.get("tasks")
    assert "25%" in text(listing)
    page = await web.get(links(listing, "./task?")[0])
    assert "Throughput3 completed" in text(page)
    assert "Failure rate25% of 4 attempts; 1 failed for good" in text(page)
    assert "Run time" in text(page)
    assert (await web.get("task?name=charge")).url == page.url


@pytest.mark.stores("memory")
async def test_keys_holds_and_limiters_are_named_as_reasons(app, web):
    @app.task(name="sync")
    async def sync() -> None:
        raise Snooze(600, scope="group")

    async with Worker(app, concurrency=1):
        await sync.options(key="a", group="acme").enqueue()
        await eventually(lambda: app.queue().groups())
        await app.enqueue_many(sync.options(key=key, group="acme").call() for key in ("a", None))
        await app.limiter("openai", Limit(rate="5/s")).hold(600)
        listing = text(await web.get("jobs?queue=default&state=scheduled"))
        assert "Limiter 'openai' is on hold for another" in text(await web.get(""))
    assert "Group 'acme' is on hold for another" in listing
    assert "1 job waiting for a running job of the same key." in listing
    assert "Waiting for the running job with the key 'a'" in listing


@pytest.mark.stores("memory")
async def test_a_hopeless_wait_is_pointed_out_and_workflows_are_advised(app, web):
    app.queue(limit=Limit(concurrency=1))
    child = app.task(lambda: None, name="child")

    @app.task(name="parent")
    async def parent() -> None:
        await (await child.enqueue()).result()

    async def advised():
        overview = text(await web.get(""))
        return "Job 'stuck' waits for the result" in overview and "a workflow" in overview

    await parent.options(id="stuck").enqueue()
    async with Worker(app, lease=1, grace=0):
        await eventually(advised, interval=0.1)


@pytest.mark.stores("postgres")
async def test_a_long_open_transaction_is_named(app, web, postgres_server, monkeypatch):
    monkeypatch.setattr(postgres, "OLD_TRANSACTION", 0)
    await app.enqueue("t")
    with postgres_server.connect() as connection, connection.transaction():
        pid, _ = connection.execute("SELECT pg_backend_pid(), txid_current()").fetchone()
        assert f"The transaction of process {pid}" in text(await web.get(""))

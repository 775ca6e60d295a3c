"""Connections that are cut, go silent or lose a reply."""

import asyncio
import contextlib

import pytest

from asyncqueue import Retry, StoreUnavailable, Worker, current_job
from asyncqueue.api.app import state_of
from tests.stores.contract.driver import QUEUE, Claimer, add
from tests.support import eventually
from tests.support.faults import (
    Stopwatch,
    Stream,
    calls,
    echo,
    idle_workers,
    impatient,
    quiet,
    request,
    subscribers,
    wakes_promptly,
)
from tests.support.jobs import WAIT, Gate, counts, reaches

cut_or_silent = pytest.mark.parametrize(
    "cut", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["cut", "silent"]
)


@pytest.mark.slow
async def test_by_default_a_job_starts_within_15_s_of_a_silent_loss(redis, proxy, connect, prefix):
    app, producer = connect(proxy.url), connect(redis.url)
    _, runs = echo(app)
    async with Worker(app):
        await idle_workers(redis, prefix, 1)

        proxy.black_hole()
        await producer.enqueue("echo")

        await eventually(lambda: runs, timeout=15)
        await wakes_promptly(producer)


@pytest.mark.slow
async def test_wake_ups_return_when_only_the_subscription_went_silent(
    redis, proxy, connect, prefix
):
    app = connect(proxy.url)
    echo(app)
    async with Worker(app):
        await idle_workers(redis, prefix, 1)
        rule = proxy.drop_reply(b"PING", cut=False)
        await eventually(lambda: rule.hits)
        before = calls(redis, "subscribe")

        await eventually(lambda: calls(redis, "subscribe") > before, timeout=15)

        await wakes_promptly(connect(redis.url))


@pytest.mark.slow
async def test_a_waiter_gets_its_result_after_a_silent_loss(redis, proxy, connect):
    app = connect(redis.url)
    echo(app)
    job = await connect(impatient(proxy.url)).enqueue("echo", {"value": 5})
    waiting = asyncio.create_task(job.result(timeout=WAIT))
    await eventually(lambda: subscribers(redis), 1)

    proxy.black_hole()

    async with Worker(app):
        assert await waiting == 5


@pytest.mark.slow
async def test_a_read_of_a_jobs_body_gives_up_a_silent_connection_as_soon_as_any(proxy, connect):
    job = await connect(impatient(proxy.url, 0.5), store_timeout=8).enqueue("echo")
    proxy.black_hole()
    assert (await job.info()).state == "waiting"


@pytest.mark.slow
async def test_a_reply_that_trickles_in_is_not_taken_for_silence(redis, connect):
    async def trickle(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(4096):
                writer.write(data)
                await asyncio.sleep(0.05)

    async def relay(from_client, to_client):
        relays.append(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection(redis.host, redis.port)
        await asyncio.gather(trickle(from_client, to_server), trickle(from_server, to_client))

    relays, value = [], "x" * 200_000
    job = await connect(redis.url).enqueue("echo", {"value": value})
    await job.info()
    async with await asyncio.start_server(relay, redis.host) as slow_line:
        url = f"redis://{redis.host}:{slow_line.sockets[0].getsockname()[1]}"
        async with connect(impatient(url), store_timeout=WAIT) as app:
            assert (await app.queue().job(job.id).info()).arguments == {"value": value}
        await asyncio.wait(relays)
    assert len(relays) == 1


@pytest.mark.slow
async def test_twenty_cuts_lose_nothing_and_leave_one_subscription(redis, proxy, connect):
    app = connect(proxy.url)
    _, runs = echo(app)
    async with Worker(app):
        async with Stream(app).flowing() as stream:
            for _ in range(20):
                proxy.cut()
                await stream.advances()

        values = await stream.results()

        assert sorted(runs) == [(value, 1) for value in values]
        await eventually(lambda: subscribers(redis), 1)
        await wakes_promptly(app)


@cut_or_silent
@pytest.mark.parametrize("id", [None, "chosen"])
async def test_an_add_whose_reply_is_lost_makes_one_job(proxy, connect, cut, id):
    app = connect(impatient(proxy.url, 0.5))
    task, _ = echo(app)
    await task.options(queue="loads the script").enqueue()
    rule = proxy.drop_reply(request("short/add"), cut=cut)

    job = await task.options(id=id).enqueue()

    assert (rule.hits, job.created) == (1, True)
    assert not (await task.options(id=job.id).enqueue()).created
    assert await app.queue().counts() == counts(waiting=1)


@cut_or_silent
async def test_a_claim_whose_reply_is_lost_counts_one_attempt(proxy, connect, cut):
    app = connect(impatient(proxy.url, 0.5))
    task, runs = echo(app)
    job = await task.enqueue()
    rule = proxy.drop_reply(b"$2\r\n37\r\n$7\r\n3600000\r\n", cut=cut)  # a claim's count and lease

    async with Worker(app, concurrency=37, lease=3600):
        await eventually(lambda: rule.hits)
        await reaches(job, "completed", attempts=1, errors=())
    assert (rule.hits, runs) == (1, [(0, 1)])


@cut_or_silent
@pytest.mark.parametrize("verdict", ["retry", "complete"])
async def test_a_settle_whose_reply_is_lost_counts_once(proxy, connect, logs, cut, verdict):
    app = connect(impatient(proxy.url, 0.5))

    @app.task(retry=Retry(base=0))
    async def flaky() -> None:
        assert current_job().attempt == 2

    rule = proxy.drop_reply(f"\0{verdict}\0".encode(), cut=cut)
    async with Worker(app, lease=3600):
        info = await reaches(await flaky.enqueue(), "completed", attempts=2)

    history = await app.queue().history()
    assert (rule.hits, len(info.errors), logs("lock lost")) == (1, 1, [])
    assert sum(s.completed for s in history) == sum(s.retried for s in history) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refuse", "silence"])
async def test_outcomes_land_after_an_outage_of_half_a_lease(redis, proxy, connect, fault):
    app, rival = connect(impatient(proxy.url, 0.5)), connect(redis.url)
    started, away = [], asyncio.Event()

    async def handler(fail: bool) -> None:
        started.append(fail)
        await away.wait()
        assert not fail

    for each in (app, rival):
        each.task(handler, name="handler", retry=Retry(base=3600))
    async with Worker(app, lease=5):
        good, bad = [await rival.enqueue("handler", {"fail": fail}) for fail in (False, True)]
        await eventually(lambda: len(started), 2)
        async with Worker(rival, lease=1):
            getattr(proxy, fault)()
            away.set()
            await asyncio.sleep(2.5)
            proxy.restore()

            await reaches(good, "completed", attempts=1, errors=())
            info = await reaches(bad, "scheduled", attempts=1)
    assert ([error.type for error in info.errors], len(started)) == (["AssertionError"], 2)


@pytest.mark.slow
async def test_a_lone_worker_keeps_its_job_through_an_outage_longer_than_the_lease(
    redis, connect, logs
):
    app, started, done = connect(redis.url), [], asyncio.Event()

    @app.task
    async def long() -> None:
        started.append(current_job().attempt)
        await done.wait()

    async with Worker(app, lease=0.5) as worker:
        job = await long.enqueue()
        await eventually(lambda: started)
        redis.stop()
        await eventually(lambda: not worker.healthy)
        await asyncio.sleep(1)
        await asyncio.to_thread(redis.start)
        await eventually(lambda: worker.healthy)
        done.set()
        await reaches(job, "completed", attempts=1)
    assert len(logs("store unavailable")) == len(logs("store available")) == 1


@pytest.mark.slow
async def test_enqueues_ride_out_a_restart(redis, connect):
    app = connect(redis.url, store_timeout=WAIT)
    async with Stream(app).flowing() as stream:
        redis.kill()
        await asyncio.sleep(0.5)
        await asyncio.to_thread(redis.start)

    assert all(job.created for job in stream.jobs)
    assert await app.queue().counts() == counts(waiting=len(stream.jobs))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refuse", "silence"])
async def test_every_caller_gives_up_at_the_store_timeout(proxy, connect, fault):
    app = connect(impatient(proxy.url, 3600), store_timeout=1)
    task, _ = echo(app)
    job = await task.enqueue()
    getattr(proxy, fault)()
    watch = Stopwatch()

    errors = await asyncio.gather(
        *(task.enqueue(value) for value in range(50)),
        task.enqueue("x" * 10_000_000),
        app.enqueue_many([task.call(), task.call()]),
        asyncio.to_thread(task.enqueue_sync),
        job.result(),
        app.queue().counts(),
        return_exceptions=True,
    )

    assert 1 <= watch.seconds < 5
    assert {type(error) for error in errors} == {StoreUnavailable}
    assert all(proxy.address in str(error) for error in errors)


async def test_closing_does_not_wait_for_a_server_that_reads_nothing(redis, connect):
    def backlogs():
        with redis.client() as client:
            return [int(c["qbuf"]) for c in client.client_list() if c["flags"] != "U"]

    async with connect(redis.url, store_timeout=0.5) as app:
        await app.enqueue("echo")
        redis.freeze()
        with pytest.raises(StoreUnavailable):
            await app.enqueue("echo", {"value": "x" * 15_000_000})
    redis.thaw()

    await eventually(backlogs, [])
    assert await connect(redis.url).queue().counts() == counts(waiting=1)


@pytest.mark.slow
async def test_a_worker_started_before_its_store_waits_and_says_so(redis, connect, logs):
    redis.stop()
    app = connect(redis.url)
    task, _ = echo(app)
    async with Worker(app) as worker:
        (line,) = logs("store unavailable")
        assert f"cannot reach Redis at {redis.address} (connection refused)" in line["error"]
        assert not worker.healthy

        await asyncio.to_thread(redis.start)

        assert await (await task.enqueue(3)).result(timeout=WAIT) == 3
        assert worker.healthy
        assert logs("store available")


@pytest.mark.slow
async def test_jobs_run_though_every_claim_takes_over_half_a_lease(redis, proxy, connect, prefix):
    app, producer = connect(proxy.url), connect(redis.url)
    _, runs = echo(app)

    async with Worker(app, concurrency=1, lease=1):
        await idle_workers(redis, prefix, 1)
        proxy.delay = 0.3
        job = await producer.enqueue("echo")

        await job.result(timeout=WAIT)
        proxy.delay = 0
    assert runs == [(0, 1)]


async def test_a_cancel_that_overtakes_the_claims_reply_stops_the_handler(
    redis, proxy, connect, prefix
):
    app, producer = connect(proxy.url), connect(redis.url)
    gate = Gate(app)

    async with Worker(app, lease=3600, grace=0):
        await idle_workers(redis, prefix, 1)
        await quiet(redis)
        proxy.delay = 0.5
        # A large payload takes a second round trip, which the news of the cancel overtakes.
        job = await producer.enqueue("gate", {"value": "x" * 5000})
        await reaches(job, "active")
        assert await job.cancel()

        await eventually(lambda: gate.cancelled)
        proxy.delay = 0


@pytest.mark.slow
async def test_a_stop_waits_for_a_slow_claim_and_hands_its_jobs_back(redis, proxy, connect, prefix):
    app, producer = connect(proxy.url), connect(redis.url)
    echo(app)

    async with Worker(app, lease=3600):
        await idle_workers(redis, prefix, 1)
        await quiet(redis)
        proxy.delay = 0.7
        job = await producer.enqueue("echo", {"value": "x" * 5000})
        await reaches(job, "active")

    info = await job.info()
    assert (info.state, info.attempts) == ("waiting", 0)


@pytest.mark.slow
async def test_locks_last_while_payloads_take_over_a_lease_to_arrive(
    redis, proxy, connect, monkeypatch
):
    monkeypatch.setattr(
        "asyncqueue.stores.redis.verbs.work.BATCH_BYTES", 1
    )  # a round trip for each
    near, far = (state_of(connect(url)).client.session().store for url in (redis.url, proxy.url))
    await add(near, *range(40), payload=b"1" * 5000)
    rival = Claimer(near, "rival")
    proxy.delay = 0.05

    claim = asyncio.create_task(Claimer(far).take(40, lease=2000))

    async def arrived():
        await rival.exchange()  # takes over any lock that has expired
        return claim.done()

    await eventually(arrived)
    assert len(claim.result()) == (await near.inspect(QUEUE)).counts["active"] == 40

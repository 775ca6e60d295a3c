"""A Redis that answers, but not as it should."""

import asyncio
import contextlib
import threading

import pytest
from redis import ResponseError

from asyncqueue import (
    ConfigurationError,
    IncompatibleStore,
    StoreError,
    StoreFull,
    Worker,
    current_job,
)
from asyncqueue.api.app import state_of
from tests.support import RedisServer, eventually
from tests.support.faults import (
    Stream,
    calls,
    echo,
    idle_workers,
    key,
    quiet,
    request,
    subscribers,
    wakes_promptly,
)
from tests.support.jobs import WAIT, Gate, counts, drain


async def has_all_its_slots(app, gate, slots):
    await app.enqueue_many(gate.task.call(value) for value in range(slots))
    await gate.holds(slots)
    gate.open()


async def test_scripts_may_be_flushed_at_any_moment(redis, connect, logs):
    app = connect(redis.url)
    _, runs = echo(app)
    async with Worker(app, log_jobs=False), Stream(app).flowing() as stream:
        with redis.client() as client:
            for _ in range(200):
                client.script_flush()
                await asyncio.sleep(0.002)
        await stream.advances()
        await stream.jobs[-1].result(timeout=WAIT)

    await drain(app)
    assert sorted(runs) == [(value, 1) for value in await stream.results()]
    assert calls(redis, "eval") > 20
    assert logs("store unavailable") == []


@pytest.mark.slow
async def test_work_goes_on_after_redis_has_loaded_its_data(connect):
    slow = {"key_load_delay": 500, "loading_process_events_interval_bytes": 1024}
    with RedisServer(save="3600 1", rdbcompression="no", **slow) as redis:
        redis.command("EVAL", "for i = 1, 2000 do redis.call('SET', i, ARGV[1]) end", 0, "x" * 99)
        app = connect(redis.url, store_timeout=WAIT)
        (_, runs), gate = echo(app), Gate(app)
        async with Worker(app, concurrency=5):
            async with Stream(app).flowing() as stream:
                await asyncio.to_thread(redis.stop)
                redis.start(wait=False)

            assert redis.info("commandstats")["cmdstat_evalsha"]["rejected_calls"] > 0
            assert sorted(await stream.results()) == sorted(value for value, _ in runs)
            await has_all_its_slots(app, gate, 5)


@pytest.mark.slow
async def test_work_goes_on_after_another_clients_endless_script(redis, connect, logs):
    def hog():
        with contextlib.suppress(ResponseError):
            redis.command("EVAL", "while true do end", 0)

    redis.command("CONFIG", "SET", "busy-reply-threshold", 200)
    app = connect(redis.url, store_timeout=WAIT)
    (_, runs), gate = echo(app), Gate(app)
    async with Worker(app, concurrency=5, lease=1):
        async with Stream(app).flowing() as stream:
            threading.Thread(target=hog).start()
            (line,) = await eventually(lambda: logs("store unavailable"))
            redis.command("SCRIPT", "KILL")

        assert "BUSY" in line["error"]
        assert sorted(await stream.results()) == sorted(value for value, _ in runs)
        await has_all_its_slots(app, gate, 5)


@pytest.mark.parametrize(
    "reply", [b"-NOVEL never seen before\r\n", b"HTTP/1.1 400 Bad Request\r\n\r\n"]
)
async def test_a_reply_never_seen_before_costs_no_loop_and_no_slot(redis, proxy, connect, reply):
    app, producer = connect(proxy.url), connect(redis.url)
    gate = Gate(app)
    rules = [proxy.answer(b"SUBSCRIBE", reply, times=2)]

    async with Worker(app, concurrency=5, lease=2) as worker:
        await eventually(lambda: subscribers(redis))
        await quiet(redis)
        rules += [
            proxy.answer(each, reply, times=2) for each in (request("exchange"), b"\0complete")
        ]
        refresh = proxy.answer(request("extend"), reply)
        await producer.enqueue_many(gate.task.call(value) for value in range(5))
        await gate.holds(5)
        await eventually(lambda: refresh.hits)
        await quiet(redis)
        gate.open()

        await eventually(producer.queue().counts, counts(completed=5))
        await eventually(lambda: worker.healthy and subscribers(redis) == 1)
    assert [rule.hits for rule in rules] == [2] * 3
    assert sorted(gate.started) == [0, 1, 2, 3, 4]


async def test_an_error_never_seen_before_reaches_the_producer_by_name(proxy, connect):
    app = connect(proxy.url)
    proxy.answer(request("short/add"), b"-NOVEL never seen before\r\n")

    with pytest.raises(StoreError, match="NOVEL never seen before"):
        await app.enqueue("echo")

    assert (await app.enqueue("echo")).created


@pytest.mark.slow
@pytest.mark.parametrize("stale_reads", ["yes", "no"])
async def test_work_follows_the_address_when_its_primary_is_demoted(
    redis, proxy, connect, prefix, stale_reads
):
    redis.command("CONFIG", "SET", "replica-serve-stale-data", stale_reads)
    app = connect(proxy.url)
    echo(app)
    with RedisServer() as heir, RedisServer() as nobody:
        nobody.stop()
        async with Worker(app):
            await idle_workers(redis, prefix, 1)

            proxy.retarget(heir)
            redis.command("REPLICAOF", nobody.host, nobody.port)

            await (await app.enqueue("echo")).result(timeout=WAIT)
            await eventually(lambda: redis.info("clients")["connected_clients"], 1)
            await wakes_promptly(connect(heir.url))
        assert [queue.name for queue in await connect(heir.url).queues()] == ["default"]


async def test_readonly_inside_a_scripts_error_reopens_every_connection(
    redis, proxy, connect, prefix
):
    def connections():
        with redis.client() as client:
            return {each["id"] for each in client.client_list() if each["flags"] != "U"}

    app = connect(proxy.url)
    task, _ = echo(app)
    async with Worker(app):
        await idle_workers(redis, prefix, 1)
        await quiet(redis)
        before = connections()
        proxy.answer(
            request("short/add"),
            b"-ERR Error running script (call to f_1): @user_script:9: -READONLY You can't write "
            b"against a read only replica.\r\n",
        )

        assert await (await task.enqueue(1)).result(timeout=WAIT) == 1

        await eventually(lambda: connections() & before, set(), timeout=10)


@pytest.mark.slow
async def test_a_full_redis_refuses_jobs_whole_and_is_drained(redis, connect):
    app = connect(redis.url)

    @app.task(keep=0)
    async def heavy(load: str) -> None:
        assert await current_job().progress(0.5)

    await app.enqueue_many(heavy.call("x" * 10_000) for _ in range(1000))
    redis.command("CONFIG", "SET", "maxmemory", redis.info("memory")["used_memory"] - 5_000_000)
    keys = set(redis.command("KEYS", "*"))

    for queue in ["default", "new"]:
        with pytest.raises(StoreFull, match="maxmemory"):
            await heavy.options(queue=queue).enqueue("x")
        with pytest.raises(StoreFull):
            await app.enqueue_many(heavy.options(queue=queue).call("x") for _ in range(9))

    assert set(redis.command("KEYS", "*")) == keys
    assert await app.queue().counts() == counts(waiting=1000)
    async with Worker(app, log_jobs=False):
        await eventually(app.queue().counts, counts())
    assert sum(sample.completed for sample in await app.queue().history()) == 1000
    assert (await heavy.enqueue("x")).created


RISKS = {
    "eviction": ({"appendonly": "yes", "maxmemory_policy": "allkeys-lru"}, "deletes whole queues"),
    "no sync": ({"appendonly": "yes", "appendfsync": "no"}, "a power failure loses many jobs"),
    "no persistence": ({}, "a restart loses every job"),
    "snapshots": ({"save": "3600 1"}, "a crash loses the jobs since the last one"),
    "no config": ({"user": "-config allchannels"}, "CONFIG is denied"),
    "no info": ({"user": "-info allchannels"}, "INFO is denied"),
    "no channels": ({"appendonly": "yes", "user": "resetchannels"}, "no channel rights"),
}


@pytest.mark.parametrize(("config", "warning"), RISKS.values(), ids=RISKS)
async def test_a_risky_server_gets_a_warning_and_work_goes_on(connect, logs, config, warning):
    config = dict(config)
    user = f"user app on >secret ~* +@all {config.pop('user', 'allchannels')}"
    with RedisServer(user, **config) as redis:
        app = connect(f"redis://app:secret@{redis.address}")
        echo(app)
        async with Worker(app):
            lines = await eventually(lambda: logs(warning))
            await wakes_promptly(app)
    assert {line["log_level"] for line in lines} == {"warning"}


async def test_a_server_that_would_delete_jobs_is_refused_unless_the_url_allows_it(connect):
    with RedisServer(maxmemory="1gb", maxmemory_policy="allkeys-lru") as redis:
        app = connect(redis.url)
        task, _ = echo(app)
        for action in [task.enqueue, Worker(app).start]:
            with pytest.raises(ConfigurationError, match=r"noeviction, or add \?eviction=allow"):
                await action()
        assert redis.command("DBSIZE") == 0
        assert (await connect(f"{redis.url}?eviction=allow").enqueue("echo")).created


async def test_a_sound_server_gets_no_warning(redis, connect):
    findings = await state_of(connect(redis.url)).client.ask(lambda store: store.diagnose())
    assert {finding.level for finding in findings} == {"ok"}


@pytest.mark.slow
async def test_workers_poll_for_a_producer_that_may_not_publish(redis, connect, prefix):
    redis.command("ACL", "SETUSER", "mute", "on", ">secret", "~*", "+@all", "resetchannels")
    app, producer = connect(redis.url), connect(f"redis://mute:secret@{redis.address}")
    echo(app)
    async with Worker(app):
        await idle_workers(redis, prefix, 1)
        await (await producer.enqueue("echo")).result(timeout=WAIT)
        await wakes_promptly(producer)


async def test_a_newer_format_is_refused_by_name_and_left_alone(redis, connect, prefix):
    app = connect(redis.url)
    task, runs = echo(app)
    await task.enqueue()
    redis.command("HSET", key(prefix, "meta"), "format", 99)
    writes = redis.info("persistence")["rdb_changes_since_last_save"]

    for action in [task.enqueue, app.queue().counts, Worker(app).run, Worker(app).start]:
        with pytest.raises(IncompatibleStore, match=r"in format 99.*upgrade asyncqueue"):
            await action()

    assert (runs, redis.info("persistence")["rdb_changes_since_last_save"]) == ([], writes)


async def test_a_worker_carries_on_when_redis_has_lost_everything(redis, connect, prefix):
    app = connect(redis.url)
    echo(app)
    async with Worker(app, lease=1):
        await idle_workers(redis, prefix, 1)
        redis.command("FLUSHALL")
        await wakes_promptly(app)
        await eventually(lambda: app.workers())

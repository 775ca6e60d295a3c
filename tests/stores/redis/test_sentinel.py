"""Failovers under Sentinel, and enqueues that wait for replicas."""

import asyncio

import anyio
import pytest
from redis.asyncio import Sentinel

from asyncqueue import ConfigurationError, StoreUnavailable, Worker
from tests.support import Proxy, RedisSentinel, RedisServer, eventually
from tests.support.faults import (
    Stream,
    echo,
    idle_workers,
    impatient,
    request,
    wakes_promptly,
)
from tests.support.jobs import WAIT, counts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


@pytest.fixture
def group():
    with RedisSentinel(down_after=1.5, requirepass="s3cr@t/") as group:
        yield group


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_commands_and_subscriber_follow_a_failed_primary(group, connect, prefix, fault):
    app = connect(impatient(group.url, 2), store_timeout=3 * WAIT)
    echo(app)
    old, new = group.servers
    async with Worker(app, lease=2, log_jobs=False):
        before = await connect(group.url, replicas=1).enqueue("echo", {"value": 1}, delay=1)
        await idle_workers(old, prefix, 1)

        getattr(old, fault)()

        assert await (await app.enqueue("echo", {"value": 2})).result(timeout=WAIT) == 2
        assert await app.queue().job(before.id).result(timeout=WAIT) == 1
        await idle_workers(new, prefix, 1)
        old.thaw()  # it believes itself the primary for a while yet
        await wakes_promptly(app)
        assert await connect(new.url).queue().counts() == counts(completed=5)


async def test_a_manual_failover_loses_no_acknowledged_job(group, connect, prefix):
    app = connect(group.url, store_timeout=3 * WAIT)
    _, runs = echo(app)
    old = group.primary
    async with Worker(app, log_jobs=False):
        async with Stream(connect(group.url, store_timeout=3 * WAIT)).flowing() as stream:
            new = await asyncio.to_thread(group.failover)

        values = await stream.results()

        assert sorted(runs) == [(value, 1) for value in values]
        assert await connect(new.url).queue().counts() == counts(completed=len(values))
        await idle_workers(new, prefix, 1)
        await eventually(lambda: not any(name.startswith(prefix) for name in channels(old)))


def channels(server):
    return server.command("PUBSUB", "CHANNELS")


async def test_one_sentinel_is_enough_and_mistakes_are_named(group, connect):
    first, second, third = group.sentinels
    with pytest.raises(ConfigurationError, match="no sentinel for the service"):
        await connect(group.url + "-typo").enqueue("echo")
    with pytest.raises(ConfigurationError, match=r"use redis\+sentinel://"):
        await connect(first.url).enqueue("echo")

    first.kill()
    second.freeze()
    sentinels = Sentinel([(each.host, each.port) for each in (first, second, third)])
    client = sentinels.master_for(group.service, password="s3cr@t/")
    for target in [group.url, client]:
        app = connect(target)
        echo(app)
        async with Worker(app):
            await wakes_promptly(app)


@pytest.fixture
def replica(redis):
    with RedisServer(f"replicaof {redis.host} {redis.port}") as replica:
        yield replica


async def test_an_enqueue_waits_for_the_replica(redis, replica, connect):
    app = connect(redis.url, replicas=1, store_timeout=WAIT)
    await app.enqueue("echo")
    replica.freeze()

    enqueueing = asyncio.create_task(app.enqueue("echo"))

    await eventually(app.queue().counts, counts(waiting=2))  # nothing else waits behind it
    assert not (await asyncio.wait([enqueueing], timeout=0.3))[0]
    replica.thaw()
    assert (await enqueueing).created
    redis.kill()
    assert await connect(replica.url).queue().counts() == counts(waiting=2)


async def test_a_replay_is_not_confirmed_while_the_replica_lacks_it(redis, replica, connect):
    with Proxy(redis) as proxy:
        app = connect(proxy.url, replicas=1, store_timeout=WAIT)
        await app.enqueue("echo")
        replica.freeze()
        rule = proxy.drop_reply(request("short/add"))

        with pytest.raises(StoreUnavailable, match="0 of the 1 replicas"):
            await connect(proxy.url, replicas=1, store_timeout=3).enqueue("echo")

        assert rule.hits == 1


async def test_leaving_an_app_in_a_cancelled_scope_closes_every_connection(group, connect):
    app, before = connect(group.url), asyncio.all_tasks()

    with anyio.CancelScope() as scope:
        async with app:
            await app.enqueue("echo")
            scope.cancel()
            await anyio.sleep_forever()

    await eventually(lambda: asyncio.all_tasks() - before, set())


async def test_a_replica_that_enqueues_do_not_wait_for_gets_a_warning(redis, replica, connect):
    for replicas, warnings in [(0, ["replication"]), (1, [])]:
        findings = await connect(redis.url, replicas=replicas).diagnose()
        assert [each.check for each in findings if each.level != "ok"] == warnings

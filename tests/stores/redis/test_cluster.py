"""Redis Cluster: queues on several nodes, resharding and failures."""

import asyncio
from itertools import count

import pytest
from redis.asyncio import RedisCluster as ClusterClient

from asyncqueue import ConfigurationError, StoreUnavailable, Worker
from tests.support import RedisCluster, eventually
from tests.support.faults import Stream, echo, impatient, key, subscribers, wakes_promptly
from tests.support.jobs import WAIT, Gate, counts, reaches

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


def slot_of(cluster, prefix, queue):
    return cluster.slot(key(prefix, "meta", queue))


def queue_on(node, cluster, prefix):
    names = (f"q{number}" for number in count())
    return next(name for name in names if cluster.owner(slot_of(cluster, prefix, name)) is node)


def spread(cluster, prefix):
    """A queue's name for each of the first primaries."""
    return [queue_on(node, cluster, prefix) for node in cluster.nodes[:3]]


@pytest.mark.parametrize("given", ["url", "client"])
async def test_one_worker_serves_queues_on_every_node(redis_cluster, connect, prefix, given):
    seed = redis_cluster.nodes[0]
    targets = {
        "url": f"redis+cluster://{seed.address}",
        "client": ClusterClient(host=seed.host, port=seed.port),
    }
    app, queues = connect(targets[given]), spread(redis_cluster, prefix)
    echo(app)
    async with Worker(app, queues=queues):
        for queue, node in zip(queues, redis_cluster.nodes, strict=True):
            await wakes_promptly(app, queue=queue)
            assert node.command("EXISTS", key(prefix, "jobs", queue))
    await targets["client"].aclose()


async def test_the_wrong_scheme_is_named(redis_cluster, redis, connect, prefix):
    first, second, _ = redis_cluster.nodes
    with pytest.raises(ConfigurationError, match=r"use redis\+cluster://"):
        await connect(first.url).enqueue("echo", queue=queue_on(second, redis_cluster, prefix))
    with pytest.raises(ConfigurationError, match="not part of a cluster"):
        await connect(f"redis+cluster://{redis.address}").enqueue("echo")


async def test_every_primary_is_examined(connect):
    with RedisCluster(appendonly="yes") as cluster:
        for node in cluster.nodes:
            node.command("CONFIG", "SET", "appendfsync", "no")
            findings = await connect(cluster.url).diagnose()
            assert [each.check for each in findings if each.level != "ok"] == ["persistence"]
            node.command("CONFIG", "SET", "appendfsync", "everysec")


async def test_work_goes_on_through_resharding(connect, prefix):
    with RedisCluster() as cluster:
        app, queues = connect(cluster.url, store_timeout=WAIT), spread(cluster, prefix)
        (_, runs), gate = echo(app), Gate(app, queue=queues[0])
        slots = [cluster.slot(f"{prefix}:queues"), *(slot_of(cluster, prefix, q) for q in queues)]
        async with Worker(app, queues=queues, log_jobs=False):
            long = await gate.task.enqueue()
            await gate.holds(1)
            async with Stream(app, queues).flowing() as stream:
                for slot in slots * 2:
                    heir = cluster.nodes[(cluster.nodes.index(cluster.owner(slot)) + 1) % 3]
                    await asyncio.to_thread(cluster.move_slot, slot, heir)
                    await stream.advances()

            values = await stream.results()
            assert sorted(runs) == [(value, 1) for value in values]
            gate.open()
            await reaches(long, "completed", attempts=1)
            for queue in queues:
                await wakes_promptly(app, queue=queue)


async def test_work_goes_on_through_a_primarys_failover(connect, prefix):
    with RedisCluster(replicas=1, cluster_node_timeout=2000) as cluster:
        app, queues = connect(cluster.url, store_timeout=3 * WAIT), spread(cluster, prefix)
        echo(app)
        # A replica that has never had a write doesn't stand for election.
        safe = connect(cluster.url, replicas=1)
        kept = [await safe.enqueue("echo", {"value": 1}, queue=q, delay=2) for q in queues]
        async with Worker(app, queues=queues, lease=3, log_jobs=False):
            await eventually(lambda: any(map(subscribers, cluster.nodes)))
            victim = next(node for node in cluster.nodes[:3] if subscribers(node))

            victim.kill()

            for job in kept:
                fresh = await app.enqueue("echo", {"value": 2}, queue=job.queue)
                assert await fresh.result(timeout=2 * WAIT) == 2
                assert await app.queue(job.queue).job(job.id).result(timeout=2 * WAIT) == 1
            for queue in queues:
                await wakes_promptly(app, queue=queue)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_a_node_that_is_down_holds_up_only_its_own_queues(connect, prefix, fault):
    with RedisCluster(cluster_require_full_coverage="no") as cluster:
        url = impatient(cluster.url)
        app, queues = connect(url), spread(cluster, prefix)
        echo(app)
        victim = cluster.owner(cluster.slot(f"{prefix}:queues"))  # it has the list of queues too
        stranded = queues[cluster.nodes.index(victim)]
        async with Worker(app, queues=queues, grace=0) as worker:
            getattr(victim, fault)()

            with pytest.raises(StoreUnavailable):
                await connect(url, store_timeout=1).enqueue("echo", queue=stranded)
            await eventually(lambda: not worker.healthy)

            newcomer = connect(url)
            for queue in set(queues) - {stranded}:
                await (await newcomer.enqueue("echo", queue=queue)).result(timeout=WAIT)
                await wakes_promptly(app, queue=queue)
                assert await app.queue(queue).counts() == counts(completed=4)

            victim.thaw()
            await asyncio.to_thread(cluster.start)
            await (await app.enqueue("echo", queue=stranded)).result(timeout=WAIT)

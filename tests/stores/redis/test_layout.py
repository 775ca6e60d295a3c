"""What Redis is asked to do: the size of requests and replies, messages, writes and formats."""

import re

import pytest
from redis.asyncio.connection import AbstractConnection

from asyncqueue import ConfigurationError, IncompatibleStore
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead, Trim
from asyncqueue.stores.contract.records import (
    Amendment,
    Key,
    ScheduleWrite,
    StoredSchedule,
    TaskStats,
)
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from tests.stores.contract.driver import HOUR, LIVE, QUEUE, Claimer, add, job, listed
from tests.support.faults import calls, key

IDS = [str(number) for number in range(BATCH)]


@pytest.fixture
async def open_store(redis, prefix):
    stores = []

    def open_store():
        stores.append(load_backend(redis.url, StoreOptions(prefix=prefix)).open())
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


@pytest.fixture
def store(open_store):
    return open_store()


def scripts_run(redis):
    stats = redis.info("commandstats")
    ran = [stats.get(f"cmdstat_{name}", {}) for name in ("eval", "evalsha")]
    return sum(each.get("calls", 0) - each.get("failed_calls", 0) for each in ran)


async def test_no_request_has_more_arguments_than_hosted_servers_take(redis, store):
    redis.command("CONFIG", "SET", "slowlog-log-slower-than", 0, "slowlog-max-len", 100_000)
    worker = Claimer(store)
    await store.add(QUEUE, [job(id, key=Key(id), expires_in=HOUR, callback=b"1") for id in IDS])
    await worker.take(BATCH)
    await store.extend(QUEUE, list(worker.tokens.items()), HOUR)
    await store.amend(QUEUE, [Amendment(id, worker.tokens[id], "", 1) for id in IDS])
    await store.append(QUEUE, [Append(id, "topic", "1", b"{}") for id in IDS])
    await store.read_journal(QUEUE, [JournalRead(id, "topic") for id in IDS])
    hooks = {id: [job(f"{id}-{number}") for number in range(4)] for id in IDS}
    await worker.exchange(*(worker.outcome(id, "fail", followups=hooks[id]) for id in IDS))
    await store.restore("copies", await store.export(QUEUE, IDS))
    await store.move(QUEUE, "moved", IDS, only="failed")
    starts = [Append(id, "topic", "1", b"{}", start=job(id)) for id in IDS]
    await store.append("started", starts)
    await store.change("started", Change("cancel", IDS, journal=starts))
    await store.add_task_stats(QUEUE, [TaskStats(id, 1) for id in IDS])
    writes = [ScheduleWrite(id, None, StoredSchedule(id, "r", 0, b"{}"), hooks[id]) for id in IDS]
    assert await store.write_schedules("ticks", writes) == [True] * BATCH

    with redis.client(decode_responses=False) as client:
        logged = b"\n".join(entry["command"] for entry in client.slowlog_get(-1))
    # The log shows the first 31 arguments of a command, and counts the rest.
    most = 31 + max(map(int, re.findall(rb"\((\d+) more arguments\)", logged)))
    assert 3000 < most < 3999


async def test_large_bodies_are_read_a_few_at_a_time_and_only_when_asked_for(redis, store):
    ids, large = IDS[:6], b'"%s"' % (b"x" * (BATCH_BYTES // 2))
    await add(store, *ids, payload=large)
    worker = Claimer(store)
    await worker.settle(await worker.take(6), result=b"7")

    for read in (store.export(QUEUE, ids), store.find(QUEUE, ids, bodies=True)):
        before = scripts_run(redis)
        assert [getattr(each, "job", each).payload for each in await read] == [large] * 6
        assert scripts_run(redis) - before == 3

    before = redis.info("stats")["total_net_output_bytes"]
    found = await store.find(QUEUE, ids, bodies=False, results=True)
    assert [each.result for each in found] == [b"7"] * 6
    assert redis.info("stats")["total_net_output_bytes"] - before < 50_000


async def test_nothing_is_published_for_jobs_that_nobody_awaits(redis, store):
    worker = Claimer(store)
    await add(store, *range(12))
    await store.find(QUEUE, ["9"], bodies=False, results=True, watch=True)
    await worker.settle(await worker.take(11), "release")
    for id in map(str, range(10)):
        assert await worker.take() == [id]
        await store.progress(QUEUE, id, worker.tokens[id], b"{}")
        await worker.settle([id])
        assert calls(redis, "publish") == (id == "9")


async def test_a_requeue_writes_as_little_at_any_offset(redis, store):
    worker, writes = Claimer(store), {}
    await add(store, *range(100))
    for offset in (0, 0, 42):
        taken = await worker.take()
        before = redis.info("persistence")["rdb_changes_since_last_save"]
        await worker.settle(taken, "requeue", offset=offset)
        writes[offset] = redis.info("persistence")["rdb_changes_since_last_save"] - before
    assert writes[42] <= writes[0]


async def test_a_long_journal_goes_in_short_steps_and_leaves_nothing(redis, store, prefix):
    await add(store, "job")
    for page in range(10):
        await store.append(
            QUEUE, [Append("job", f"t{page % 3}", f"{page}-{id}", b"1") for id in IDS]
        )

    await store.change(QUEUE, Change("delete", ["job"]))

    assert redis.command("HLEN", key(prefix, "entries", QUEUE)) >= 8 * BATCH
    await add(store, "job")
    _, (page,) = await store.read_journal(QUEUE, [JournalRead("job", "t0")])
    assert page.total == 0
    assert (await Claimer(store).exchange(presence=LIVE)).prunable
    await store.prune(QUEUE)
    names = ("details", "topics", "entries", "entry_ids", "discarded")
    assert redis.command("EXISTS", *(key(prefix, name, QUEUE) for name in names)) == 0


async def test_removed_topics_leave_nothing_in_a_journal_that_lives_on(redis, store, prefix):
    await add(store, "job")
    for page in range(6):
        await store.append(QUEUE, [Append("job", "long", f"{page}-{id}", b"1") for id in IDS])
    await store.append(QUEUE, [Append("job", id, "1", b"1") for id in IDS])

    await store.append(QUEUE, [Trim("job", "long", None), Append("job", "long", "5-7", b"2")])
    await store.append(QUEUE, [Trim("job", topic, None) for topic in ["long", *IDS[1:]]])
    await store.append(QUEUE, [Trim("job", IDS[0], None)])
    await store.prune(QUEUE)

    names = ("topics", "entries", "entry_ids", "discarded")
    assert redis.command("EXISTS", *(key(prefix, name, QUEUE) for name in names)) == 0


async def test_jobs_that_wait_for_their_turn_cost_an_exchange_no_command(redis, store):
    commands = {}
    for length in (4, 4, 2000):  # the first round loads the scripts
        worker = Claimer(store, queue=f"q{len(commands)}-{length}")
        await add(store, *range(length), queue=worker.queue, sequence="s")
        await worker.take(10)
        before = redis.info("stats")["total_commands_processed"]
        claim = await worker.exchange(worker.outcome("0"), count=10, replay=True)
        assert [each.id for each in claim.jobs] == ["1"]
        commands[length] = redis.info("stats")["total_commands_processed"] - before
    assert commands[2000] == commands[4]


@pytest.mark.parametrize("lost", ["first", "second"])
async def test_a_lost_record_does_not_hold_up_its_sequence_for_ever(redis, store, prefix, lost):
    worker = Claimer(store)
    await add(store, "first", "second", "third", sequence="s")
    redis.command("HDEL", key(prefix, "jobs", QUEUE), lost)

    await worker.settle(await worker.take(5), "fail")
    assert await store.change(QUEUE, Change("skip", ["first"])) == 1

    assert await worker.take(5) == ["second" if lost == "first" else "third"]


async def test_a_process_follows_the_features_that_others_bring_to_a_queue(store, open_store):
    worker, other = Claimer(store), open_store()
    await add(store, "plain")
    await worker.settle(await worker.take())
    await other.add(QUEUE, [job("first", key=Key("k"), callback=b"1")])
    await worker.take()
    await other.add(QUEUE, [job("next", key=Key("k"))])

    assert (await worker.settle(["first"])).outbox
    assert await listed(store) == ["next"]


async def test_a_removed_queue_leaves_no_key_and_is_listed_when_used(redis, store, open_store):
    await store.add(QUEUE, [job("job", key=Key("k", throttle=HOUR), group="g")])
    await store.append(QUEUE, [Append("job", "topic", "1", b"{}")])
    await Claimer(store).take()
    await store.change(QUEUE, Change("delete", ["job"], request="one"))

    assert await open_store().remove(QUEUE)

    assert redis.command("KEYS", f"*{{{QUEUE}}}*") == []
    await add(store, "again")
    assert await store.queues() == [QUEUE]


async def test_a_store_of_a_newer_format_gets_no_new_queue(redis, store, prefix):
    redis.command("HSET", f"{prefix}:{{{prefix}:queues}}:format", "current", 9, "oldest", 9)
    with pytest.raises(IncompatibleStore, match="in format 9"):
        await add(store, "job")
    assert redis.command("DBSIZE") == 1


async def test_a_redis_py_that_keeps_its_transport_elsewhere_is_named(store, monkeypatch):
    connect = AbstractConnection.connect

    async def connect_and_hide(self):
        await connect(self)
        self._writer.close()
        self._writer = None

    monkeypatch.setattr(AbstractConnection, "connect", connect_and_hide)
    with pytest.raises(ConfigurationError, match=r"redis-py \d.*upgrade asyncqueue"):
        await store.queues()

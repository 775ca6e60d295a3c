"""What is particular to Redis in a migration. tests/stores/formats has what all stores share."""

import asyncio
import json
from pathlib import Path

import pytest

from asyncqueue import IncompatibleStore
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead
from asyncqueue.stores.contract.records import Key, Outcome
from tests.stores.contract.driver import HOUR, Claimer, add, find, job, listed
from tests.stores.redis.test_deployments import documented_rights
from tests.support import Python, releases
from tests.support.faults import key

pytestmark = pytest.mark.slow

FIRST, SECOND = releases.RELEASES
PREFIX = "asyncqueue"
OLD_KEYS = {
    *("badges", "behind_key", "followed", "followers", "history", "job_keys", "journals", "keys"),
    *("memo_ends", "memos", "parked", "riders", "tallied_tasks", "tallies", "tally_minutes"),
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return {each: releases.unpack(each, tmp_path_factory.mktemp(each)) for each in (FIRST, SECOND)}


@pytest.fixture
def older(redis, unpacked):
    async def older(release, *words, fails=False):
        program = str(Path(__file__).with_name("older_program.py"))
        with Python(program, redis.url, PREFIX, *words, env=unpacked[release]) as process:
            assert bool(await process.wait(60)) == fails, process.output
            return process.output

    return older


@pytest.fixture
async def open_store(redis):
    stores = []

    def open_store(url=redis.url, **options):
        stores.append(load_backend(url, StoreOptions(prefix=PREFIX, **options)).open())
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


def after_each_script(store, hook):
    send = store._runner.send

    async def send_and_hook(verb, *arguments):
        reply = await send(verb, *arguments)
        await hook(verb, reply)
        return reply

    store._runner.send = send_and_hook


async def test_every_feature_is_converted_in_batches_and_no_old_key_is_left(
    redis, older, open_store, logs
):
    await older(SECOND, "features")
    store, batches = open_store(), []

    async def note(verb, reply):
        if verb == "migrations/convert" and reply:
            batches.append(reply[1])

    after_each_script(store, note)

    assert await store.queues() == ["crowd", "keys", "limited"]

    assert max(batches) < 600 < 2000 < sum(batches)
    assert [line["event"] for line in logs("migrat")][-1] == "migrated"
    assert not OLD_KEYS & {name.rpartition(":")[2] for name in redis.command("KEYS", "*")}
    assert await store.add("crowd", [job("new", key=Key("1999"))]) == ["1999"]
    await check_keys(store)
    await check_limits(store)


async def check_keys(store):
    worker = Claimer(store, queue="keys")
    assert (await store.inspect("keys")).behind_key == 1
    assert (await find(store, "merged", queue="keys")).id == "together 2"
    await store.append("keys", [Append("together 1", "t", id, b"2") for id in ("first", "second")])
    _, [page] = await store.read_journal("keys", [JournalRead("together 1", "t")])
    assert [(each.id, each.order) for each in page.entries] == [("first", 0), ("second", 1)]

    await add(store, "retrying 2", queue="keys", group="a", key=Key("retrying"))
    await add(store, "throttled 2", queue="keys", group="a", key=Key("throttled", throttle=HOUR))
    assert (await find(store, "retrying 1", queue="keys")).superseded_by == "retrying 2"
    assert await worker.take(9) == ["apart 2", "retrying 2"]
    claim = await worker.exchange(Outcome("together 1", "old:1", "complete"), count=9)
    assert [each.id for each in claim.jobs] == ["together 2"]
    assert [each.completed for each in await store.queue_stats("keys", 60)] in ([2], [1, 1])


async def check_limits(store):
    worker = Claimer(store, queue="limited")
    assert [(each.waiting, each.active) for each in await store.groups("limited", 9)] == [(1, 2)]
    assert (await worker.exchange(Outcome("item", "old:2", "complete"), count=9)).jobs == []
    assert (await store.inspect("limited")).counts["active"] == 1
    claim = await worker.exchange(Outcome("leader", "old:1", "complete"), count=9)
    assert [each.id for each in claim.jobs] == ["next"]
    assert await store.tasks_with_stats("limited") == ["t"]
    assert [each.completed for each in await store.task_stats("limited", "t", 60)] == [7]


async def test_a_half_done_move_arrives_once_or_is_set_aside(redis, older, open_store):
    await older(SECOND, "half_done_moves")
    store, late, frozen, thaw = open_store(), open_store(), asyncio.Event(), asyncio.Event()

    async def freeze(verb, _):
        if verb == "migrations/old_moves":
            frozen.set()
            await thaw.wait()

    after_each_script(late, freeze)
    migration = asyncio.create_task(late.migrate())
    await frozen.wait()

    arrived = await find(store, "sound", queue="target")
    assert json.loads(arrived.payload) == {"value": "é?>" * 9}
    await store.change("target", Change("delete", ["sound"]))
    thaw.set()
    await migration

    assert [await listed(store, queue=each) for each in ("source", "target")] == [["homeless"]] * 2
    assert await store.endings("source") == []
    set_aside = redis.command("HKEYS", key(PREFIX, "damaged", "source"))
    assert sorted(name.split()[0] for name in set_aside) == ["garbled", "homeless"]
    assert [each.level for each in await store.diagnose() if each.check == "moves"] == ["warning"]


@pytest.mark.parametrize("was_used", [False, True], ids=["new", "migrated"])
@pytest.mark.parametrize("release", [FIRST, SECOND])
async def test_older_code_makes_no_new_queue(redis, older, open_store, release, was_used):
    if was_used:
        await older(release, "enqueue", "used")
    await add(open_store(), "job")
    writes = redis.info("persistence")["rdb_changes_since_last_save"]

    await older(release, "enqueue", "unheard of", fails=True)

    assert redis.info("persistence")["rdb_changes_since_last_save"] == writes


async def test_the_least_rights_migrate_a_store_and_then_any_queue_that_older_code_adds(
    redis, older, open_store, logs
):
    name, *rules = documented_rights()
    redis.command("ACL", "SETUSER", name, *rules)
    await older(FIRST, "enqueue", "early")
    store = open_store(f"redis://{name}:change-me@{redis.address}")

    assert await listed(store, queue="early") == ["old"]
    assert logs("may not run UNLINK")

    await older(FIRST, "enqueue", "late")
    assert await Claimer(store, queue="late").take() == ["old"]
    assert await store.queues() == ["early", "late"]


async def test_an_app_that_may_not_migrate_names_the_command(older, open_store):
    await older(FIRST, "enqueue", "used")
    store = open_store(migrate=False)
    with pytest.raises(IncompatibleStore, match="run: asyncqueue migrate"):
        await add(store, "job")
    await store.migrate()
    assert await listed(store, queue="used") == ["old"]

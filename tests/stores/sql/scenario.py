"""One history on the memory store in which every statement of the verbs is sent."""

from dataclasses import replace

from asyncqueue import Limit
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead, Trim
from asyncqueue.stores.contract.records import (
    Amendment,
    Failure,
    Fill,
    Key,
    ScheduleWrite,
    StoredSchedule,
    Suspension,
    TaskStats,
)
from asyncqueue.stores.contract.registers import RegisterWrite
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.verbs import change_log, holding, reclaiming
from asyncqueue.stores.sql.verbs.caller import Caller
from asyncqueue.values.limits import Limits
from tests.stores.contract.driver import HOUR, LIVE, Claimer, add, find, job, listed


async def as_caller(store, queue, verb, items):
    """Write as in a caller's transaction, which the memory store has no connection for."""
    return await store.run(
        lambda db: getattr(Caller(db, queue, lambda work: work(db)), verb)(items)
    )


async def use_every_verb(store, advance):
    """`advance` moves the store's clock."""
    await _work(store, advance)
    await _keys_and_holds(store, advance)
    await _workflow(store)
    await _sequences(store)
    await _long_journals(store)
    await _handlers_transaction(store)
    await _registers(store, advance)
    await _administer(store, advance)


async def _work(store, advance):
    limit = Limit(concurrency=400, rate="1000/s")
    await store.set_limits("q", "declared", Limits(limit=limit, group_limit=limit))
    await store.add("q", [job(str(n), group="g ") for n in range(500)])
    await store.add("q", [job("0"), job("later", delay=10), job("rated", group="h", priority=1)])
    await store.add("q", [job("large", payload=b"1" * 100_000, priority=1)])
    await as_caller(store, "q", "add", [job("in a transaction", sequence="s")])
    await store.inspect("q")
    claimer, peer = Claimer(store), Claimer(store, "peer")
    await peer.exchange(presence=LIVE)
    taken = await claimer.take(300, presence=LIVE)
    await claimer.replay()
    locks = [(id, claimer.tokens[id]) for id in taken]
    await store.extend("q", locks, HOUR)
    await store.extend("q", locks, 1000)
    await store.run(lambda db: holding.extend_in_turn(db, key_of("q"), locks[:1], 1000))
    await store.amend("q", [Amendment(*locks[0], "note", 1)])
    await store.find("q", taken[:1], bodies=False, watch=True)
    await store.progress("q", *locks[0], b"1")
    await claimer.settle(taken[:20], "requeue", offset=1, error=Failure("E", "e"))
    await claimer.settle(taken[20:40], keep=0)
    await claimer.take(30, fills=[Fill("t", 0, "g ", 0, 2)], wanted=["480"])
    await claimer.take()
    await store.add("q", [job(taken[20], meta=b"2")])
    advance(120_000)
    await claimer.settle(taken[40:41], "fail", followups=[job("hook")])
    await store.run(lambda db: db.execute("DELETE FROM {jobs@id} WHERE id = '499'"))
    await store.set_limits("q", "override", Limits())
    await peer.take(500, leaving=True)

    await add(store, *range(1000, 1600), delay=1, queue="due")
    await add(store, "urgent", delay=2, priority=9, queue="due")
    advance(10)
    await Claimer(store, queue="due").take()


async def _keys_and_holds(store, advance):
    claimer, key = Claimer(store, queue="k"), Key("k", debounce=1, throttle=10)
    await add(store, "first", queue="k", key=key, group="g", expires_in=HOUR)
    await add(store, "merged", queue="k", key=key, group="g")
    await as_caller(store, "k", "add", [job("joined", key=key, group="g")])
    await find(store, "joined", queue="k")
    advance(10)
    await claimer.settle(await claimer.take(), "retry", delay=10, hold="group")
    await add(store, "held", queue="k", group="g", expires_in=HOUR // 2)
    await claimer.take()
    await store.groups("k", 10)
    await store.change("k", Change("cancel", ["first"], request="r"))
    await store.change("k", Change("retry", ["first"]))
    await add(store, "plain key", queue="k", key=Key("p"))
    await store.change("k", Change("cancel", ["first", "plain key"]))
    advance(HOUR)
    await store.prune("k")


async def _workflow(store):
    claimer = Claimer(store, queue="w")
    await add(store, "parent", queue="w", callback=b"1")
    await store.queues_with_callbacks()
    await claimer.take()
    for id in "ab":
        await store.append("w", [Append("parent", "t", id, b"1")])
    await claimer.settle(["parent"], "suspend", suspension=Suspension({"t": 3}, None, b"1"))
    await store.read_journal("w", [JournalRead("parent", "t")])
    [copy] = await store.export("w", ["parent"])
    await store.restore("w", [replace(copy, job=replace(copy.job, id="twin"))])
    await store.change("w", Change("delete", ["parent"]))
    await store.add_callbacks("w", [("nobody", b"1")])
    await claimer.exchange()
    await store.acknowledge("w", [ending.id for ending in await store.endings("w")])
    await store.amend("unknown", [])


async def _sequences(store):
    claimer = Claimer(store, queue="s")
    await add(store, *"abc", queue="s", sequence="s")
    for reverse in (False, True):
        await listed(store, "scheduled", queue="s", sequence="s", limit=1, reverse=reverse)
    await claimer.settle(await claimer.take(), "fail", still_running=True)
    await store.inspect("s")
    await store.extend("s", [("a", claimer.tokens["a"])], 2 * HOUR)
    for names in (None, ["s"]):
        await store.sequences("s", names=names)
    await store.change("s", Change("skip", ["a"], before=2**50))
    await claimer.exchange(claimer.outcome("a", "fail"))
    await store.move("s", "elsewhere", ["a"], only="failed", request="r")


async def _long_journals(store):
    await add(store, "long", queue="j")
    for start in range(0, reclaiming.AT_ONCE + 1000, 500):
        entries = [Append("long", "t", str(n), b"1") for n in range(start, start + 500)]
        await store.append("j", entries)
    await store.append("j", [Trim("long", "t", 1), Append("long", "t", "0", b"1")])
    await store.append("j", [Trim("long", "empty", None)])
    await store.change("j", Change("delete", ["long"]))
    await store.prune("j")


async def _handlers_transaction(store):
    claimer = Claimer(store, queue="t")
    await add(store, "job", queue="t")
    await claimer.take()
    token = claimer.tokens["job"]
    await store.append("t", [Append("job", "t", "a", b"1", token)])
    await as_caller(store, "t", "append", [Append("job", "t", "b", b"1", token)])
    await as_caller(store, "t", "complete", [claimer.outcome("job")])
    await find(store, "job", queue="t")
    await claimer.settle(["job"])


async def _registers(store, advance):
    await store.swap("r", "", RegisterWrite("", "a", b"1", 10, signal=True))
    await store.swap("r", "", RegisterWrite("a", "b", b"1", 10, signal=True))
    advance(HOUR)
    await store.swap("other", "", RegisterWrite("", "a", b"1", 10, signal=True))
    await store.registers()
    await store.run(change_log.trim)


async def _administer(store, advance):
    await add(store, "x", "y", group="g")
    for state in ("waiting", "active"):
        for reverse in (False, True):
            await listed(store, state, limit=1 if state == "waiting" else 400, reverse=reverse)
            await listed(store, state, limit=1, reverse=reverse, group="g")
    await store.change("q", Change("delete", ["x"]))
    for options in ({"bodies": True}, {"bodies": False, "results": True}):
        await store.find("q", ["1", "large"], **options)
    schedule = StoredSchedule("s", "r", 1, b"")
    await store.write_schedules("q", [ScheduleWrite("s", None, schedule, [job("tick")])])
    for options in ({}, {"due": True}, {"ids": ["s"]}):
        await store.schedules("q", **options)
    await store.write_schedules("q", [ScheduleWrite("s", "r", None)])
    await store.prune("q")
    minute = (await store.inspect("q")).now // 60_000
    await store.add_task_stats("q", [TaskStats("t", minute, completed=1)])
    await store.task_stats("q", "t", 60)
    await store.tasks_with_stats("q")
    await store.queue_stats("q", 60)
    await store.remove("empty")
    await store.queues()

"""On PostgreSQL each verb is one statement, so a client that stops at any point holds nothing."""

import asyncio
import contextlib
import sys

import pytest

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
from asyncqueue.stores.sql.procedures.postgres import floors
from asyncqueue.values.limits import Limits
from tests.stores.contract.driver import HOUR, LIVE, Claimer, add, find, job, let_pass
from tests.stores.sql.helpers import with_procedures
from tests.support import Process, eventually
from tests.support.programs import ROOT

pytestmark = pytest.mark.stores("postgres")

# It uses every verb that locks, with requests and answers that fill many packets.
BUSY_WORKER = """
import asyncio, itertools, sys
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import Failure, Key
from tests.stores.contract.driver import HOUR, LIVE, Claimer, job
from tests.stores.sql.helpers import opened

async def work(store, name):
    claimer, large = Claimer(store, name), b"x" * 300_000
    for n in itertools.count():
        keyed = job(f"{name}{n}", key=Key(name), payload=large)
        await store.add("q", [keyed, job(f"{name}-{n}", callback=b"1")])
        taken = await claimer.take(2, presence=LIVE)
        await store.extend("q", [(id, claimer.tokens[id]) for id in taken], HOUR)
        entries = [Append(id, "t", str(n), large, claimer.tokens[id]) for id in taken]
        await store.append("q", entries)
        await store.change("q", Change("cancel", taken[1:], keep=0))
        error = Failure("E", "failed")
        await claimer.exchange(*(claimer.outcome(id, "fail", error=error, keep=0) for id in taken))
        await store.prune("q")
        print("round", flush=True)

async def main(url, prefix):
    async with opened(url, prefix=prefix) as store:
        await asyncio.gather(*(work(store, name) for name in "xyz"))

asyncio.run(main(*sys.argv[1:]))
"""


async def test_every_verb_takes_one_round_trip_with_every_feature_in_use(
    store, admin, trips, monkeypatch
):
    monkeypatch.setattr(floors, "JOBS", 10_000)
    worker, other, counts = Claimer(store), Claimer(store, "w2"), {}
    await other.exchange(presence=LIVE)

    async def once(name, verb):
        trips.clear()
        answer = await verb
        counts[name] = len(trips)
        return answer

    limit = Limit(concurrency=50, rate="1000/s")
    limits = Limits(limit=limit, group_limit=limit)
    await once("limits", store.set_limits("q", "declared", limits))
    await once("pause", store.set_paused("q", True, 1))
    verdicts = ["complete", "fail", "cancel", "retry", "requeue", "release", "suspend"]
    jobs = [job(name, group=name, callback=b"1", sequence=name) for name in verdicts]
    jobs += [job("behind", sequence="complete"), job("keyed", key=Key("k", throttle=HOUR))]
    jobs += [job("merged", key=Key("k")), job("late", delay=1), job("gone", expires_in=0)]
    assert (await once("add", store.add("q", jobs)))[-3] == "keyed"
    assert await once("add again", store.add("q", jobs[:1])) == [True]
    assert await once("add many", store.add("q", [job(f"n{n}", priority=-1) for n in range(300)]))
    await let_pass(store, 2)

    fills = [Fill("t", -1, "", 0, 2)]
    taken = await once("claim", worker.take(9, presence=LIVE, fills=fills, wanted=["n9"]))
    assert {*verdicts, "keyed", "late", "n0", "n1", "n9"} == set(taken)
    assert len((await once("replay", worker.replay())).jobs) == len(taken)
    token = worker.tokens["keyed"]
    assert await once("cancel", store.change("q", Change("cancel", ["late"], request="r"))) == 1
    locks = [("keyed", token), ("late", token)]
    await store.extend("q", locks, HOUR)  # renewals have a connection of their own
    assert await once("extend", store.extend("q", locks, HOUR)) == locks[1:]
    assert await once("shorten", store.extend("q", [("n9", token)], 0)) == []
    assert await once("amend", store.amend("q", [Amendment("keyed", token, "n", 1)])) == [True]
    reads = [JournalRead("keyed", "t")]
    await once("watch", store.read_journal("q", reads, watch=True))
    assert await once("progress", store.progress("q", "keyed", token, b"1"))
    writes = [Append("keyed", "t", "1", b"1", token), Trim("keyed", "u", 1, token)]
    assert await once("history", store.append("q", writes)) == ["added"] * 2
    assert len((await once("read", store.read_journal("q", reads)))[1][0].entries) == 1

    everything = {
        "error": Failure("E", "failed"),
        "delay": HOUR,
        "hold": "group",
        "offset": 1,
        "suspension": Suspension({"mail": 1}, None, b"1"),
        "keep": 0,
    }
    outcomes = [
        worker.outcome(name, name, followups=[job(f"after {name}")], **everything)
        for name in verdicts
    ]
    claim = await once("settle", worker.exchange(*outcomes, worker.outcome("late"), count=9))
    assert (claim.rejected, "behind" in [each.id for each in claim.jobs]) == (["late"], True)
    signals = [Append("suspend", "mail", "1", b"1"), Append("s", "t", "1", b"1", start=job("s"))]
    assert await once("signal", store.append("q", signals)) == ["added"] * 2
    await once("callbacks", store.add_callbacks("q", [("keyed", b"2"), ("none", b"2")]))
    endings = await once("endings", store.endings("q"))
    await once("acknowledge", store.acknowledge("q", [each.id for each in endings]))
    for action in ("skip", "retry", "delete"):
        assert await once(action, store.change("q", Change(action, ["fail"]))) == 1
    schedule = ScheduleWrite("cron", None, StoredSchedule("cron", "r1", 0, b"1"), [job("tick")])
    assert await once("schedules", store.write_schedules("q", [schedule])) == [True]
    await once("swap", store.swap("quota", "", RegisterWrite("", "r1", b"1", HOUR, True)))
    await once("stats", store.add_task_stats("q", [TaskStats("t", claim.now // 60_000, 1)]))
    assert await once("prune", store.prune("q")) == 2
    with contextlib.closing(admin.connect()) as connection:
        writes = await store.prepare_sync(connection)
        completing = asyncio.to_thread(writes.complete, "q", [worker.outcome("keyed")])
        assert await once("complete in a transaction", completing) == [True]
        connection.commit()
    await once("leave", worker.exchange(worker.outcome("keyed", "release"), leaving=True))

    assert counts == dict.fromkeys(counts, 1)


@pytest.mark.slow
async def test_a_worker_that_is_frozen_at_any_point_holds_no_lock(store, admin, prefix):
    await store.set_paused("q", False)
    command = [sys.executable, "-c", BUSY_WORKER, with_procedures(admin.url, "on"), prefix]
    # Only a statement that is still executing has a lock other than a reader's.
    locks = (
        "SELECT count(*) FROM pg_locks JOIN pg_class ON pg_class.oid = relation "
        f"WHERE relname LIKE '{prefix}%' AND mode NOT IN ('AccessShareLock') "
        "AND pid IN (SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Client')"
    )
    healthy = Claimer(store, "healthy")
    with Process(command, cwd=ROOT) as busy:
        await eventually(lambda: busy.output.count("round") > 3)
        for number in range(25):
            busy.freeze()
            try:
                await add(store, number, priority=9)
                await healthy.take(wanted=[str(number)], count=0)
                # An exchange that was already on its way may have claimed it instead.
                assert (await find(store, str(number))).state == "active"
                assert admin.sql(locks) == [(0,)]
            finally:
                busy.thaw()
            await asyncio.sleep(number % 7 / 200)  # so that the next stop comes at another point
        assert busy.alive, busy.output


async def test_an_exchange_says_how_long_it_waited_for_the_queue(store, admin, prefix):
    worker = Claimer(store)
    await worker.exchange()
    with contextlib.closing(admin.connect()) as holder:
        holder.execute(f"SELECT FROM {prefix}_queuestate FOR UPDATE")
        exchange = asyncio.create_task(worker.exchange())
        await eventually(lambda: admin.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        await let_pass(store, 20, queue="another")
        holder.commit()
        assert (await exchange).contention >= 19

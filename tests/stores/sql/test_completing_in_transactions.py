"""Completions, journal entries and jobs of sequences that are written in a caller's transaction."""

import asyncio
import contextlib
import sqlite3
from functools import partial
from random import Random

import pytest

from asyncqueue import ConfigurationError, StoreUnavailable
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead
from asyncqueue.stores.contract.records import IdTaken, Notification, Outcome, Suspension
from asyncqueue.stores.contract.store import UNDELIVERED_TASK
from asyncqueue.stores.sql import runner
from asyncqueue.stores.sql.verbs import promotion
from tests.stores.contract.driver import HOUR, Claimer, add, find, job, let_pass, listed
from tests.stores.sql.helpers import DATABASES, SERVERS, hearing
from tests.stores.sql.test_transactions import WAYS, settle, transaction
from tests.support import eventually

pytestmark = pytest.mark.stores(*DATABASES)
on_servers = pytest.mark.stores(*SERVERS)


class Tx:
    """A driver's blocking connection, whose calls run on a thread as a `def` handler's do."""

    def __init__(self, connection, writes):
        self.connection = connection
        for verb in ("add", "append", "complete"):
            setattr(self, verb, partial(asyncio.to_thread, getattr(writes, verb), "q"))

    def commit(self):
        self.connection.commit()

    def rollback(self):
        self.connection.rollback()


@pytest.fixture
async def begin(store, admin):
    await store.migrate()
    with contextlib.ExitStack() as stack:

        async def begin():
            if admin.kind == "sqlite":
                path = admin.url.removeprefix("sqlite:///")
                connection = sqlite3.connect(path, timeout=30, check_same_thread=False)
            else:
                connection = admin.connect()
            stack.callback(connection.close)
            return Tx(connection, await store.prepare_sync(connection))

        yield begin


@pytest.fixture
async def worker(store):
    """It runs the job "job"."""
    worker = Claimer(store)
    await add(store, "job", sequence="s", callback=b"1")
    await add(store, "next", sequence="s")
    assert await worker.take(5) == ["job"]
    return worker


def done(worker, **fields):
    return [worker.outcome("job", result=b"42", **fields)]


def record(worker, id="step"):
    return [Append("job", "t", id, b"1", worker.tokens["job"])]


async def entries(store):
    _, [page] = await store.read_journal("q", [JournalRead("job", "t")])
    return [each.id for each in page.entries]


async def expire(store, worker):
    await store.extend("q", [("job", worker.tokens["job"])], 1)
    await let_pass(store, 1)


@pytest.mark.stores("postgres")
async def test_an_async_psycopg_connection_may_return_dicts(store, admin, worker):
    await check_recording_and_completing(store, admin, worker, "psycopg")


@pytest.mark.parametrize("how", WAYS)
async def test_every_kind_of_connection_records_and_completes(store, admin, worker, how):
    await check_recording_and_completing(store, admin, worker, how)


async def check_recording_and_completing(store, admin, worker, how):
    loop = asyncio.get_running_loop()

    async def use():
        async with transaction(admin, how) as (tx, control):
            append, complete = partial(store.append_in, tx), partial(store.complete_in, tx)
            if how.startswith("sync"):
                writes = asyncio.run_coroutine_threadsafe(store.prepare_sync(tx), loop).result()
                append, complete = writes.append, writes.complete
            for id, end in ("undone", control.rollback), ("kept", control.commit):
                signal = Append("job", "t", f"{id} signal", b"1")
                assert await settle(append("q", [*record(worker, id), signal])) == ["added"] * 2
                assert await settle(complete("q", done(worker))) == [True]
                await settle(end())

    await (asyncio.to_thread(asyncio.run, use()) if how.startswith("sync") else use())

    stored = await find(store, "job")
    assert (stored.state, stored.result) == ("completed", b"42")
    assert await entries(store) == ["kept", "kept signal"]


@pytest.mark.parametrize("then", ["complete", "fail", "retry", "release", "crash", "cancel"])
async def test_a_committed_completion_stands_whatever_follows(store, begin, worker, then):
    tx = await begin()
    assert await tx.complete(done(worker, keep=HOUR, followups=[job("hook", delay=HOUR)])) == [True]
    tx.commit()
    assert (await store.export("q", ["job"]))[0].job.state == "completed"

    if then == "crash":
        await expire(store, worker)
    elif then == "cancel":
        assert await store.change("q", Change("cancel", ["job"])) == 0
        assert await worker.take(5) == []
    outcomes = [] if then == "crash" else [worker.outcome("job", then, result=b"0")]
    claim = await worker.exchange(*outcomes, count=5)

    assert [each.id for each in claim.jobs] == ["next"]
    assert claim.rejected == ["job"] * (then == "cancel")
    stored = await find(store, "job")
    assert (stored.state, stored.result, stored.errors) == ("completed", b"42", ())
    assert [(each.state, each.result) for each in await store.endings("q")] == [
        ("completed", b"42")
    ]
    assert await listed(store, "scheduled") == ["hook"]
    assert sum(each.completed for each in await store.queue_stats("q", 5)) == 1


async def test_after_a_rollback_the_attempt_ends_as_it_would_have(store, begin, worker):
    tx = await begin()
    assert (await tx.append(record(worker)), await tx.complete(done(worker))) == (["added"], [True])
    tx.rollback()
    assert (await find(store, "job")).state == "active"
    await worker.settle(["job"], "retry")
    assert (await worker.take(5), await entries(store)) == (["job"], [])


@pytest.mark.parametrize("lost_by", ["expiry", "cancel", "delete"])
async def test_a_stale_attempt_commits_nothing(store, begin, worker, prefix, admin, lost_by):
    tx = await begin()
    if admin.kind != "sqlite":
        tx.connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        tx.connection.cursor().execute(f"SELECT * FROM {prefix}_jobs")  # it sees the lock as held
    if lost_by == "expiry":
        await expire(store, worker)
        assert await Claimer(store, "w2").take() == ["job"]
    else:
        await store.change("q", Change(lost_by, ["job"]))
    before = await find(store, "job")

    assert await tx.complete(done(worker, followups=[job("hook")])) == [False]
    assert await tx.append(record(worker)) == ["missing" if lost_by == "delete" else "unlocked"]
    tx.commit()

    assert (await find(store, "job"), await find(store, "hook")) == (before, None)
    assert admin.sql(f"SELECT COUNT(*) FROM {prefix}_staged") == [(0,)]


@on_servers
@pytest.mark.parametrize("confirmed", [False, True])
async def test_a_completion_that_raises_leaves_nothing_for_the_commit(
    store, begin, worker, admin, prefix, monkeypatch, confirmed
):
    tx, aside = await begin(), store._aside

    async def cut_off(work):
        if confirmed:
            await aside(work)
        raise StoreUnavailable("the link was cut")

    monkeypatch.setattr(store, "_aside", cut_off)
    with pytest.raises(StoreUnavailable):
        await tx.complete(done(worker))
    tx.commit()

    assert admin.sql(f"SELECT COUNT(*) FROM {prefix}_staged") == [(0,)]
    await worker.settle(["job"], "retry")
    assert await worker.take(5) == ["job"]


@on_servers
async def test_a_snapshot_may_be_older_than_the_claim_and_its_renewals(store, begin, prefix):
    tx, worker = await begin(), Claimer(store)
    tx.connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    tx.connection.cursor().execute(f"SELECT * FROM {prefix}_jobs")
    await add(store, "job")
    await worker.take()
    assert await tx.append(record(worker)) == ["added"]
    assert await store.extend("q", [("job", worker.tokens["job"])], 2 * HOUR) == []
    assert await tx.complete(done(worker)) == [True]
    tx.commit()
    assert ((await find(store, "job")).state, await entries(store)) == ("completed", ["step"])


@on_servers
@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize("write", ["complete", "append"])
async def test_an_open_transaction_keeps_its_job_and_holds_up_no_other(
    store, begin, worker, monkeypatch, write, ending
):
    monkeypatch.setattr(runner, "LONG_WAIT", 0)
    monkeypatch.setattr(promotion, "LOCKED_ROW_RETRY", 1)
    tx, other = await begin(), Claimer(store, "w2")
    await (tx.complete(done(worker)) if write == "complete" else tx.append(record(worker)))

    assert await store.progress("q", "job", worker.tokens["job"], b"1")
    assert await store.append("q", [Append("job", "u", "1", b"1", worker.tokens["job"])]) == [
        "added"
    ]
    assert (await worker.exchange(worker.outcome("job", "retry"))).rejected == ["job"]
    with pytest.raises(StoreUnavailable, match="open transaction"):
        await store.change("q", Change("cancel", ["job"]))
    await expire(store, worker)
    await add(store, "plain")
    assert await other.take(5) == ["plain"]
    assert await other.take(5) == []
    await other.settle(["plain"])

    getattr(tx, ending)()
    completed = (write, ending) == ("complete", "commit")
    await eventually(lambda: other.take(5), ["next" if completed else "job"])
    assert await entries(store) == ["step"] * ((write, ending) == ("append", "commit"))


async def test_only_one_transaction_records_an_id_or_a_completion(store, begin, worker):
    first, second = await begin(), await begin()
    assert (await first.append(record(worker)), await first.complete(done(worker))) == (
        ["added"],
        [True],
    )
    first.commit()
    assert await second.append(record(worker)) == ["repeated"]
    assert await second.complete([worker.outcome("job", result=b"0")]) == [False]
    second.commit()
    assert await store.append("q", record(worker)) == ["repeated"]
    assert (await find(store, "job")).result == b"42"


@on_servers
@pytest.mark.parametrize(("ending", "answer"), [("commit", "repeated"), ("rollback", "added")])
async def test_a_second_transaction_with_the_same_id_waits(store, begin, worker, ending, answer):
    first, second = await begin(), await begin()
    await first.append(record(worker))
    waiting = asyncio.create_task(second.append(record(worker)))
    await asyncio.wait([waiting], timeout=0.2)
    assert not waiting.done()
    getattr(first, ending)()
    assert await waiting == [answer]
    second.commit()
    assert await entries(store) == ["step"]


async def test_an_entry_wakes_its_job_when_it_is_committed(store, begin, worker):
    await worker.settle(["job"], "suspend", suspension=Suspension({"t": 2}, None, b"1"))
    tx, heard = await begin(), await hearing(store)
    assert await tx.append([Append("job", "t", id, b"1") for id in "bab"]) == [
        *["added"] * 2,
        "repeated",
    ]
    tx.commit()
    await eventually(lambda: Notification.ADDED in heard)
    assert (await worker.take(5), await entries(store)) == (["job"], ["b", "a"])


async def test_an_entry_is_answered_by_what_its_transaction_sees(store, begin):
    await add(store, "done", "job")
    await store.change("q", Change("cancel", ["done"]))
    await store.append("q", [Append("job", "t", "a", b"1")])
    tx = await begin()
    answers = await tx.append(
        [
            Append("nobody", "t", "a", b"1"),
            Append("done", "t", "a", b"1"),
            Append("job", "t", "a", b"1"),
            Append("job", "t", "b", b"1", limit=1),
            Append("job", "u", "b", b"1", unless="t"),
            Append("job", "t", "b", b"1", start=job("job", task="other")),
            Append("new", "t", "a", b"1", start=job("new")),
        ]
    )
    tx.commit()
    assert answers == ["missing", "finished", "repeated", "full", "finished", "conflict", "added"]
    _, pages = await store.read_journal("q", [JournalRead(id, "t") for id in ("job", "new")])
    assert [(page.total, page.state) for page in pages] == [(1, "waiting")] * 2


@on_servers
@pytest.mark.parametrize(
    ("meanwhile", "error"), [("deleted", "JobNotFound"), ("full", "MailboxFull")]
)
async def test_an_entry_that_is_refused_after_its_commit_is_kept(store, begin, meanwhile, error):
    await add(store, "job")
    tx = await begin()
    assert await tx.append([Append("job", "t", "a", b'{"value":7}', limit=1)]) == ["added"]
    if meanwhile == "deleted":
        await store.change("q", Change("delete", ["job"]))
    else:
        await store.append("q", [Append("job", "t", "b", b"1")])
    tx.commit()

    assert (await store.inspect("q")).counts["failed"] == 1
    letter = await find(store, *await listed(store, "failed"))
    assert (letter.task, letter.payload) == (UNDELIVERED_TASK, b'{"value":7}')
    assert (letter.errors[0].type, "'job'" in letter.errors[0].message) == (error, True)


async def test_an_id_of_another_task_is_refused_and_an_owner_shared(store, begin, admin, prefix):
    tx = await begin()
    if admin.kind == "mariadb":
        tx.connection.cursor().execute(f"SELECT * FROM {prefix}_jobs")  # its snapshot has no jobs
    await add(store, "taken", "owned", owner="p1")
    jobs = [job("taken", task="other"), job("owned", meta=b"1")]
    jobs += [job("new", owner="p1"), job("new", meta=b"1", owner="p2", callback=b"1")]
    assert await tx.add(jobs) == [IdTaken("t"), False, True, False]
    tx.commit()
    copies = await store.export("q", ["taken", "owned", "new"])
    assert [(each.job.owner, each.callbacks) for each in copies] == [
        ("p1", ()),
        ("", ()),
        ("", (b"1",)),
    ]
    assert await store.endings("q") == []


@on_servers
async def test_a_job_is_counted_from_its_commit(store, begin):
    tx = await begin()
    await tx.add([job("late")])
    before = (await store.inspect("q")).now
    await let_pass(store, 1)
    tx.commit()
    assert await store.change("q", Change("cancel", ["late"], before=before)) == 0
    assert (
        await store.change("q", Change("cancel", ["late"], before=(await store.inspect("q")).now))
        == 1
    )


@on_servers
async def test_jobs_join_a_sequence_in_the_order_of_the_commits(store, begin, admin):
    first, second = await begin(), await begin()
    await first.add([job(f"a{n}", sequence="s") for n in range(3)])
    await add(store, "plain", sequence="s")
    await second.add([job("other", sequence="another", delay=HOUR)])
    adding = asyncio.create_task(second.add([job("b", sequence="s")]))
    if admin.kind == "postgres":
        await adding
        second.commit()
        first.commit()
        order = ["b", "a0", "a1", "a2"]
    else:
        await asyncio.wait([adding], timeout=0.2)
        assert not adding.done()
        first.commit()
        await adding
        second.commit()
        order = ["a0", "a1", "a2", "b"]
    assert await listed(store, sequence="s") == ["plain"]
    assert await listed(store, "scheduled", sequence="s") == order


@on_servers
async def test_a_completion_on_another_database_is_refused(store, admin, worker):
    other = admin.server.create_database().rpartition("/")[2]
    with admin.server.connect(other) as connection:
        writes = await store.prepare_sync(connection)
        with pytest.raises(ConfigurationError, match=other):
            writes.complete("q", [Outcome("job", worker.tokens["job"], "complete")])
        with pytest.raises(ConfigurationError, match=other):
            writes.append("q", record(worker))


@pytest.mark.slow
@on_servers
async def test_racing_attempts_that_keep_losing_their_locks_post_each_entry_once_and_in_order(
    store, begin, admin, prefix, monkeypatch
):
    monkeypatch.setattr(promotion, "LOCKED_ROW_RETRY", 1)
    table, ids, stale = f"{prefix}ledger", range(18), []
    admin.sql(f"CREATE TABLE {table} (place SERIAL, entry int)")
    await store.add("q", [job(str(n), sequence=str(n % 3)) for n in ids])

    async def work(name):
        random, worker, tx = Random(name), Claimer(store, name), await begin()
        while (await store.inspect("q")).counts["completed"] < len(ids):
            for id in await worker.take(lease=random.choice([1, 20, 100])):
                await asyncio.sleep(random.random() / 100)
                tx.connection.cursor().execute(f"INSERT INTO {table} (entry) VALUES ({id})")
                [held] = await tx.complete([worker.outcome(id)])
                stale.append(not held)
                await asyncio.sleep(random.random() / 100)
                tx.commit() if held and random.random() < 0.8 else tx.rollback()
                if random.random() < 0.5:
                    await worker.exchange(worker.outcome(id, "retry"))

    await asyncio.gather(*(work(f"w{n}") for n in range(4)))

    posted = [entry for (entry,) in admin.sql(f"SELECT entry FROM {table} ORDER BY place")]
    assert sorted(posted, key=lambda n: n % 3) == sorted(ids, key=lambda n: n % 3)
    assert any(stale)


@on_servers
async def test_an_id_that_only_the_snapshot_has_is_free(store, begin, prefix):
    await add(store, "gone", "kept", meta=b"1")
    tx = await begin()
    tx.connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    tx.connection.cursor().execute(f"SELECT * FROM {prefix}_jobs")
    await store.change("q", Change("delete", ["gone"]))
    jobs = [job(id, meta=b"2") for id in ("gone", "kept")]
    assert await tx.add(jobs) == [True, False]
    tx.commit()
    assert (await find(store, "gone")).meta == b"2"

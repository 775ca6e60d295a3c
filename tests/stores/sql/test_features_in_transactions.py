"""Keys, callbacks and freed ids, for jobs that are added in a caller's transaction."""

import asyncio
import contextlib

import pytest

from asyncqueue.stores.contract.records import Key
from tests.stores.contract.driver import HOUR, Claimer, add, find, job, let_pass, listed
from tests.stores.sql.helpers import DATABASES, SERVERS, opened, with_procedures
from tests.stores.sql.test_transactions import transaction

pytestmark = pytest.mark.stores(*DATABASES)

KEY = Key("k", debounce=0)


async def test_a_key_is_resolved_after_the_commit(store, admin):
    await add(store, "pending", key=KEY, payload=b"1")
    async with transaction(admin, "async session") as (tx, control):
        await store.add_in(tx, "q", [job("undone", key=KEY, payload=b"2")])
        await control.rollback()
        jobs = [job("first", key=KEY, payload=b"3"), job("last", key=KEY, payload=b"4")]
        assert await store.add_in(tx, "q", jobs) == [True, True]
        await control.commit()
    found = await store.find("q", ["undone", "first", "last"], bodies=True)
    assert [each and (each.id, each.payload) for each in found] == [None, *[("pending", b"4")] * 2]
    assert sum((await store.inspect("q")).counts.values()) == 1


@pytest.mark.stores(*SERVERS)
async def test_an_open_transaction_holds_up_no_key_and_its_trigger_is_not_lost(store, admin):
    claimer = Claimer(store)
    await add(store, "first", key=KEY)
    async with transaction(admin, "async session") as (tx, control):
        await store.add_in(tx, "q", [job("late", key=KEY)])
        assert await store.add("q", [job("other", key=KEY)]) == ["first"]
        assert await claimer.take(2) == ["first"]
        await control.commit()
    assert await claimer.take() == []
    assert (await find(store, "late")).behind_key
    await claimer.settle(["first"])
    assert await claimer.take() == ["late"]


async def test_concurrent_enqueues_of_new_keys_agree_on_one_job_each(store):
    batches = [[job(f"{n}{name}", key=Key(name)) for name in "abc"] for n in range(6)]
    await store.migrate()
    answers = await asyncio.gather(
        *(store.add("q", jobs[:: n % 2 or -1]) for n, jobs in enumerate(batches))
    )
    created = await listed(store)
    assert sorted(id[1] for id in created) == list("abc")
    assert sum(answer is True for each in answers for answer in each) == 3
    assert {answer for each in answers for answer in each} == {True, *created}


@pytest.mark.parametrize("how", ["async session", "sync driver"])
async def test_an_outlived_id_is_free_and_a_taken_one_gets_the_callback(store, admin, how):
    claimer = Claimer(store)
    await add(store, "outlived", "kept", meta=b"1")
    await claimer.take(2)
    await claimer.settle(["outlived"], keep=0)
    await claimer.settle(["kept"], keep=HOUR)
    await let_pass(store, 1)
    jobs = [job("outlived", meta=b"2"), job("kept", meta=b"2", callback=b"1")]

    if how == "sync driver":
        loop = asyncio.get_running_loop()

        def add_and_commit():
            with contextlib.closing(admin.connect()) as tx:
                add_in = asyncio.run_coroutine_threadsafe(store.prepare_sync(tx), loop).result().add
                assert add_in("q", jobs) == [True, False]
                tx.commit()

        await asyncio.to_thread(add_and_commit)
    else:
        async with transaction(admin, how) as (tx, control):
            assert await store.add_in(tx, "q", jobs) == [True, False]
            await control.commit()
    assert await claimer.take(2) == ["outlived"]
    assert [(each.job, each.state) for each in await store.endings("q")] == [("kept", "completed")]


@pytest.mark.parametrize("procedures", ["on", "off"])
async def test_jobs_that_commit_after_a_verb_has_read_the_clock_are_due_and_in_order(
    admin, prefix, procedures
):
    jobs = [
        job("child", callback=b"parent"),
        job("key", key=Key("a")),
        job("replaced", key=KEY),
        job("merged", key=KEY),
        job("plain"),
        job("sequence", sequence="s"),
        job("delayed", delay=1),
        job("debounced", key=Key("b", debounce=1)),
    ]
    async with opened(with_procedures(admin.url, procedures), prefix=prefix) as store:
        await store.migrate()
        async with transaction(admin, "async session") as (tx, control):
            await store.add_in(tx, "q", jobs)
            await control.commit()
        later = f"enqueued_at = enqueued_at + {HOUR}, ready_at = ready_at + {HOUR}"
        admin.sql(f"UPDATE {prefix}_jobs SET {later}")
        assert await Claimer(store).take(10) == ["child", "key", "replaced", "plain", "sequence"]

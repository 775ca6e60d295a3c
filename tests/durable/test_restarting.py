import asyncio
import gc
import json

import pytest

from asyncqueue import ConfigurationError, IdConflict, InvalidArguments, Retry, current_job
from asyncqueue.api.app import state_of
from asyncqueue.durable.control import access, reading
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.history import Record
from asyncqueue.durable.runtime import restarting
from asyncqueue.workflows import Signal, gather, restart, step
from tests.durable.helpers import DAY, ONCE, noting, states, store_of, working
from tests.support.jobs import WAIT, counts, drain

deposit = Signal[int]("deposit")


def ledger(app, keys, turns=2):
    @step(name="book")
    async def book(amount: int) -> int:
        keys.append(current_job().step_key)
        return amount

    @app.workflow
    async def account(balance: int) -> int:
        for _ in range(turns):
            if not (amount := await deposit.wait()):
                return balance
            balance += await book(amount)
        return await restart(balance)

    return account


async def kept(app, job, topic):
    [page] = await access.read_whole(state_of(app).client, job.queue, job.id, [topic])
    return len(page.entries)


async def test_a_restart_keeps_the_id_and_the_unread_signals_and_drops_the_history(app):
    keys = []
    account = ledger(app, keys)
    call = account.options(id="acct").call(0)
    for number in range(7):
        assert await deposit.send(call, 1, id=f"event-{number}")
    job = account.job("acct")
    await drain(app)
    assert (await job.info()).arguments == {"balance": 6}
    assert [name for name, _ in await states(job)] == ["deposit", "book", "deposit"]
    assert await kept(app, job, messages.HISTORY) <= 4
    assert (await reading.describe(state_of(app).client, job.queue, job.id)).restarts == 3
    await job.replay()

    assert await deposit.send(call, 1, id="event-0")  # a repeat from before the restarts
    await deposit.send(call, 0)
    await drain(app)
    assert (await job.result(0), len(set(keys))) == (7, 7)
    assert not await deposit.send(call, 1)
    assert await app.queue().counts() == counts(completed=1)


async def test_a_restart_makes_room_in_the_mailbox(local, harness, monkeypatch):
    monkeypatch.setattr(messages, "MAILBOX_SIZE", 6)
    monkeypatch.setattr(restarting, "REMEMBERED_SIGNALS", 2)
    job = await ledger(local, []).enqueue(0)
    for _ in range(4):
        for _ in range(4):
            await deposit.send(job, 1)
        await harness.drain()
    assert await kept(local, job, messages.mailbox("deposit")) == 2
    assert (await job.info()).arguments == {"balance": 16}


async def test_a_restart_that_was_stored_but_not_tidied_up_stands(local, harness, monkeypatch):
    job = await ledger(local, []).enqueue(0)
    for amount in (1, 2, 4):
        await deposit.send(job, amount)

    async def never(journal): ...

    with monkeypatch.context() as patch:
        patch.setattr(restarting, "reclaim", never)
        await harness.drain()
    assert (await job.info()).arguments == {"balance": 0}
    await deposit.send(job, 0)
    await harness.drain()
    assert (await job.result(0), (await job.info()).arguments) == (7, {"balance": 3})


async def test_each_history_has_children_of_its_own_and_leaves_no_topic(local, harness):
    ran = []

    @local.task
    async def child(number: int) -> int:
        ran.append(current_job().id)
        return number

    @local.workflow
    async def flow(left: int) -> None:
        assert await gather(map(child.call, range(2)), limit=1) == [0, 1]
        await (await child.enqueue(2)).result()
        if left:
            await restart(left - 1)

    job = await flow.enqueue(2)
    await harness.drain()
    await job.result(0)
    assert len(set(ran)) == len(ran) == 9
    run = ran[0].removesuffix("-0")
    for topic in (f"{run}-0.0", f"{run}-0.0 jobs", f"{run}-0.0 added", f"{run}-2.0"):
        assert await kept(local, job, topic) == 0
    assert await kept(local, job, f"{run}-6.0") == 2


async def test_each_history_has_attempts_of_its_own(app):
    attempts = []

    @app.workflow(retry=Retry(attempts=2, base=0))
    async def flow(turn: int) -> None:
        attempts.append(current_job().attempt)
        if len(attempts) % 2:
            raise ConnectionError
        if turn < 3:
            await restart(turn + 1)

    async with working(app):
        await (await flow.enqueue(1)).result(WAIT)
    assert attempts == [1, 2] * 3


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_history_leaves_memory_without_a_garbage_collection(local, harness, restarts):
    work = noting("work that is freed", [])

    @local.workflow
    async def flow(first: bool) -> None:
        if first:
            await work()
        if first and restarts:
            await restart(False)
        await asyncio.gather(deposit.wait(), asyncio.sleep(60))

    await flow.enqueue(True)
    gc.collect()
    gc.disable()
    try:
        await harness.advance(0)
        records = [each for each in gc.get_objects() if type(each) is Record]
    finally:
        gc.enable()
    assert work.name not in {each.id.name for each in records}


async def test_a_restart_with_wrong_arguments_changes_nothing(local, harness):
    work = noting("work", [])

    @local.workflow(retry=ONCE)
    async def flow(number: int) -> None:
        await work()
        await restart("seven")

    job = await flow.enqueue(1)
    [info] = await harness.drain()
    assert (info.error.type, await states(job)) == ("InvalidArguments", [("work", "completed")])
    with pytest.raises(ConfigurationError, match="only in a workflow"):
        await restart()


async def test_a_signal_starts_only_a_workflow_with_an_id(app):
    account = ledger(app, [])

    @app.task
    async def plain() -> None: ...

    job = await plain.options(id="taken").enqueue()
    with pytest.raises(IdConflict):
        await deposit.send(account.options(id="taken").call(0), 1)
    with pytest.raises(ConfigurationError, match="with an id"):
        await deposit.send(account.call(0), 1)
    with pytest.raises(InvalidArguments):
        await deposit.send(account.options(id="new").call(0), "one")
    for target in (job, app.queue().job("taken"), plain.options(id="new").call()):
        with pytest.raises(ConfigurationError, match="not a workflow's"):
            await deposit.send(target, 1)
    assert await app.queue().counts() == counts(waiting=1)


async def test_a_workflow_starts_another_by_a_signal_once(local, harness):
    account = ledger(local, [])

    @local.workflow
    async def payer() -> None:
        await deposit.send(account.options(id="acct").call(10), 5)
        await deposit.wait()
        await deposit.send(account.job("acct"), 0)

    job = await payer.enqueue()
    await harness.drain()
    harness.assert_enqueued(account.call(10), times=1)
    await deposit.send(job, 1)
    await harness.drain()
    assert await account.job("acct").result(0) == 15


async def test_a_workflow_that_ends_with_unread_signals_says_so(app, capfd, caplog):
    work = noting("work", [])

    @app.workflow
    async def flow() -> None:
        await work()

    quiet = await flow.enqueue()
    await drain(app)
    assert "unread" not in capfd.readouterr().err + caplog.text
    job = await flow.enqueue()
    for amount in (3, 4):
        await deposit.send(job, amount)
    await drain(app)
    assert "deposit (2)" in capfd.readouterr().err + caplog.text
    assert await states(job) == await states(quiet)
    [unread] = (await reading.describe(state_of(app).client, job.queue, job.id)).unread
    assert (unread.name, unread.count, unread.values) == ("deposit", 2, [3, 4])


async def test_a_restart_forgets_the_finished_children_and_still_cancels_the_others(app):
    @app.task
    async def child() -> None: ...

    @app.workflow
    async def entity(turn: int) -> None:
        if turn == 0:
            await child.options(id="slow", delay=DAY).enqueue()
        await (await child.options(id=f"quick-{turn}").enqueue()).result()
        await (restart(turn + 1) if turn < 5 else deposit.wait())

    job = await entity.enqueue(0)
    await drain(app)
    [stored] = await store_of(app).export(job.queue, [job.id])
    assert [json.loads(each)["ids"] for each in stored.callbacks] == [["slow"], ["quick-5"]]
    await job.cancel(force=True)
    assert (await child.job("slow").info()).state == "cancelled"

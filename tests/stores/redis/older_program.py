"""`python older_program.py URL PREFIX STAGE...` works on a store with an earlier release's code."""

import asyncio
import sys

from asyncqueue import App, Limit
from asyncqueue.stores import StoreOptions, load_backend

HOUR = 3_600_000


async def enqueue(url, prefix, queue):
    async with App(url, prefix=prefix) as app:
        await app.enqueue("echo", queue=queue, id="old")


async def features(url, prefix):
    from asyncqueue.stores.contract.journal import Append
    from asyncqueue.stores.contract.records import Exchange, Fill, Key, NewJob, Outcome, TaskTally
    from asyncqueue.values.limits import Limits

    store = load_backend(url, StoreOptions(prefix=prefix)).open()

    async def add(queue, id, **fields):
        await store.add(queue, [NewJob(id, "t", b"{}", **fields)])

    keys = {name: Key(name) for name in ("apart", "together", "retrying")}
    keys["throttled"] = Key("throttled", throttle=HOUR)
    for name, key in keys.items():
        await add("keys", f"{name} 1", key=key, group="a")
    await store.exchange("keys", Exchange("old", 1, count=4, lease=HOUR))
    outcomes = [
        Outcome("retrying 1", "old:1", "retry", delay=HOUR, keep=HOUR),
        Outcome("throttled 1", "old:1", "complete", keep=HOUR),
    ]
    await store.exchange("keys", Exchange("old", 2, outcomes))
    await add("keys", "apart 2", key=keys["apart"], group="b")
    for id in ("together 2", "merged"):
        await add("keys", id, key=keys["together"], group="a")
    await store.append("keys", [Append("together 1", "t", "first", b"1")])

    await store.set_limits("limited", "declared", Limits(group_limit=Limit(concurrency=1)))
    for id in ("leader", "item", "next"):
        await add("limited", id, group="g")
    await store.exchange("limited", Exchange("old", 1, count=2, lease=HOUR))
    fills = [Fill("t", 0, "g", 0, 1)]
    claim = await store.exchange("limited", Exchange("old", 2, lease=HOUR, fills=fills))
    await store.add_task_tallies("limited", [TaskTally("t", claim.now // 60_000, completed=7)])

    for first in range(0, 2000, 500):
        names = map(str, range(first, first + 500))
        await store.add("crowd", [NewJob(name, "t", b"{}", key=Key(name)) for name in names])
    await store.close()


async def half_done_moves(url, prefix):
    from asyncqueue.api.moving import start_moves

    from asyncqueue.api.app import state_of
    from asyncqueue.stores.contract.journal import Handover

    async with App(url, prefix=prefix) as app:
        client, ids = state_of(app).client, ["sound", "homeless", "garbled"]
        for id in ids:
            await app.enqueue("echo", {"value": "é?>" * 9}, queue="source", id=id)
        *copies, last = await client.ask(lambda store: store.export("source", ids))
        garbled = Handover("garbled", "waiting", 0, last.job.enqueued_at, b'{"to": 1')
        await client.ask(lambda store: store.hand_over("source", [garbled]))
        await start_moves(client, "source", "target", copies)
        for queue in ("source", "target"):
            await app.enqueue("echo", queue=queue, id="homeless")


if __name__ == "__main__":
    url, prefix, stage, *rest = sys.argv[1:]
    asyncio.run(globals()[stage](url, prefix, *rest))

"""Every verb at once, from separate connections, on the same few jobs."""

import asyncio
from collections import Counter
from functools import partial
from random import Random

import pytest

from asyncqueue.durable.runtime.journal import persist
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.values.limits import Limit, Limits
from asyncqueue.values.model import STATES
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, job, let_pass, listed

IDS = [str(number) for number in range(40)]
ROUNDS = 60
KEEPS = {id: 1 if number % 2 else HOUR for number, id in enumerate(IDS)}
"""Half of the jobs outlive their retention at once, and may then be pruned or replaced."""


def ids_kept_for(keep):
    return [id for id in IDS if KEEPS[id] == keep]


async def produce(store, random, counts):
    for turn in range(ROUNDS):
        jobs = [
            job(
                id,
                meta=b"[%d,%d]" % (turn, random.getrandbits(32)),
                group=random.choice(["", "a", "b"]),
                priority=random.choice([0, 0, 1]),
                delay=random.choice([0, 0, 1]),
            )
            for id in random.sample(IDS, 5)
        ]
        # On SQL, an add gives up after a second of meeting others' rows, and its caller resends.
        answers = await persist(partial(store.add, QUEUE, jobs))
        for each, created in zip(jobs, answers, strict=True):
            counts["added", KEEPS[each.id]] += created


async def work(store, random, counts):
    worker, held = Claimer(store, f"w{random.getrandbits(32)}"), []
    for _ in range(ROUNDS):
        verdicts = ["complete", "fail", "retry", "requeue", "release"]
        outcomes = [
            worker.outcome(id, random.choice(verdicts), keep=KEEPS[id], offset=2) for id in held
        ]
        claim = await worker.exchange(*outcomes, count=3, lease=random.choice([1, HOUR]))
        held = [claimed.id for claimed in claim.jobs]
        if held and random.random() < 0.5:
            await store.extend(QUEUE, [(id, worker.tokens[id]) for id in held], HOUR)
        assert (await store.inspect(QUEUE)).counts["active"] <= 5
    await worker.exchange(*(worker.outcome(id, "release") for id in held))


async def meddle(store, random, counts):
    for _ in range(ROUNDS):
        action = random.choice(["cancel", "retry", "delete", "prune"])
        keep = 1 if action == "prune" else random.choice([1, HOUR])
        if action == "prune":
            changed = await store.prune(QUEUE)
        else:
            changed = await store.change(
                QUEUE, Change(action, random.sample(ids_kept_for(keep), 4), keep=keep)
            )
        counts[action, keep] += changed


@pytest.mark.slow
@pytest.mark.stores(exclude=["memory"])
async def test_racing_verbs_leave_each_job_in_one_state_and_none_stuck(store, store_url, prefix):
    limits = Limits(limit=Limit(concurrency=5), group_limit=Limit(concurrency=1))
    await store.set_limits(QUEUE, "declared", limits)
    counts = Counter()

    async def act(seed, role):
        own = load_backend(store_url, StoreOptions(prefix=prefix)).open()
        try:
            await role(own, Random(seed), counts)
        finally:
            await own.close()

    async with asyncio.TaskGroup() as actors:
        for seed, role in enumerate([produce, produce, work, work, work, meddle, meddle]):
            actors.create_task(act(seed, role))

    listings = {state: await listed(store, state) for state in STATES}
    stored = {job.id: job.state for job in await store.find(QUEUE, IDS, bodies=False) if job}
    assert sorted((id, state) for state in STATES for id in listings[state]) == sorted(
        stored.items()
    )
    assert (await store.inspect(QUEUE)).counts == {state: len(listings[state]) for state in STATES}
    lasting, brief = (len(stored.keys() & ids_kept_for(keep)) for keep in (HOUR, 1))
    assert lasting == counts["added", HOUR] - counts["delete", HOUR]
    assert brief <= counts["added", 1] - counts["delete", 1] - counts["prune", 1]

    await let_pass(store, 1)
    last, ran = Claimer(store, "last"), []
    while taken := await last.take(5):
        await last.settle(taken)
        ran += taken
    assert sorted(ran) == sorted(listings["waiting"] + listings["scheduled"] + listings["active"])

"""Moves across a Cluster's slots, which take several scripts, and moves of large jobs."""

import asyncio
from collections import Counter
from itertools import count
from random import Random

import pytest

from asyncqueue import StoreUnavailable
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead
from asyncqueue.stores.contract.records import IdTaken
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from tests.stores.contract.driver import HOUR, LIVE, Claimer, add, find, job, let_pass, listed
from tests.support.faults import key

pytestmark = pytest.mark.stores("cluster")


class Killed(BaseException):
    pass


@pytest.fixture
async def mover(store_url, prefix):
    """`mover(hook)` is another process's store, which awaits `hook(verb)` after each script."""
    stores = []

    def mover(hook):
        store = load_backend(store_url, StoreOptions(prefix=prefix)).open()
        send = store._runner.send

        async def send_and_hook(verb, *arguments):
            reply = await send(verb, *arguments)
            await hook(verb)
            return reply

        store._runner.send = send_and_hook
        stores.append(store)
        return store

    yield mover
    for store in stores:
        await store.close()


@pytest.fixture
def interrupt(mover):
    async def interrupt(step, ids, *, queue="a", to="b", only="waiting", **options):
        async def die(verb):
            if verb == step:
                raise Killed

        with pytest.raises(Killed):
            await mover(die).move(queue, to, ids, only=only, **options)

    return interrupt


async def run_and_prune(store, queue, worker="w1"):
    claimer = Claimer(store, worker, queue)
    ids = await claimer.take(BATCH)
    await claimer.settle(ids, keep=0)
    await let_pass(store, 1)
    await store.prune(queue)
    return ids


@pytest.mark.parametrize("finisher", ["prune", "move", "repeat"])
@pytest.mark.parametrize("step", ["move/begin", "move/read", "move/receive", "move/finish"])
async def test_a_killed_move_is_finished_once_though_its_jobs_have_run(
    store, interrupt, step, finisher
):
    await add(store, *"xyz", queue="a")
    await interrupt(step, [*"zx"], request="r")
    assert await Claimer(store, queue="a").take(5) == ["y"]
    ran = await run_and_prune(store, "b")

    if finisher == "prune":
        await store.prune("a")
    elif finisher == "move":
        assert await store.move("a", "c", [], only="waiting") == []
    else:
        assert await store.move("a", "b", [*"zx"], only="waiting", request="r") == ["moved"] * 2

    assert ran + await run_and_prune(store, "b", "w2") == [*"zx"]
    assert await store.find("a", [*"zx"], bodies=False) == [None, None]


async def test_a_job_under_way_keeps_its_id_and_is_out_of_reach(store, interrupt):
    await add(store, "job", queue="a", meta=b"1", expires_in=HOUR)
    await interrupt("move/begin", ["job"])

    assert (await find(store, "job", queue="a")).state == "waiting"
    assert (await store.inspect("a")).counts["waiting"] == 1
    rivals = [job("job", meta=b"2"), job("job", task="other")]
    assert await store.add("a", rivals) == [False, IdTaken("t")]
    assert [await store.change("a", Change(each, ["job"])) for each in ("cancel", "delete")] == [
        0,
        0,
    ]
    assert await store.append("a", [Append("job", "t", "1", b"1")]) == ["missing"]
    assert not await store.remove("a")
    claim = await Claimer(store, queue="a").exchange(count=1, wanted=["job"], presence=LIVE)
    assert (claim.jobs, claim.prunable) == ([], True)

    await store.prune("a")
    arrived = await find(store, "job", queue="b")
    assert (arrived.meta, arrived.expires_at) == (b"1", arrived.enqueued_at + HOUR)


@pytest.mark.parametrize("state", ["waiting", "scheduled", "completed"])
async def test_a_job_whose_id_is_taken_meanwhile_goes_back_as_it_was(store, interrupt, state):
    delay = HOUR if state == "scheduled" else 0
    await add(store, *"xyz", queue="a", meta=b"1", delay=delay, expires_in=2 * HOUR, priority=1)
    if state == "completed":
        worker = Claimer(store, queue="a")
        await worker.settle(await worker.take(3), keep=HOUR)
    before = await store.export("a", [*"xyz"])
    await interrupt("move/begin", ["y"], only=state, request="r")
    await add(store, "y", queue="b", meta=b"2")

    assert await store.move("a", "b", ["y"], only=state, request="r") == ["taken"]

    assert await store.export("a", [*"xyz"]) == before
    assert await listed(store, state, queue="a") == [*"xyz"]
    assert (await find(store, "y", queue="b")).meta == b"2"


@pytest.mark.parametrize("since", ["nothing", "another move", "both queues were removed"])
async def test_a_frozen_mover_that_delivers_late_changes_nothing(store, mover, since):
    frozen, thaw = asyncio.Event(), asyncio.Event()

    async def freeze(verb):
        if verb == "move/read":
            frozen.set()
            await thaw.wait()

    await add(store, "job", queue="a")
    late = asyncio.create_task(mover(freeze).move("a", "b", ["job"], only="waiting"))
    await frozen.wait()
    await store.prune("a")
    assert await run_and_prune(store, "b") == ["job"]
    if since == "another move":
        await add(store, "job", queue="a")
        await store.move("a", "b", ["job"], only="waiting")
        assert await run_and_prune(store, "b", "w2") == ["job"]
    elif since != "nothing":
        assert await store.remove("a") and await store.remove("b")

    thaw.set()

    assert await late == ["changed" if "removed" in since else "moved"]
    assert await listed(store, queue="a") == await listed(store, queue="b") == []


async def test_a_job_may_move_on_before_its_first_move_is_finished(store, interrupt):
    await add(store, "job", queue="a")
    await interrupt("move/receive", ["job"])
    assert await store.move("b", "a", ["job"], only="waiting") == ["taken"]
    assert await store.move("b", "c", ["job"], only="waiting") == ["moved"]
    await store.prune("a")
    assert [await listed(store, queue=queue) for queue in "abc"] == [[], [], ["job"]]


@pytest.mark.parametrize("damaged", ["moves", "jobs"])
async def test_a_damaged_move_is_set_aside_and_reported_and_the_rest_go_on(
    store, interrupt, redis_cluster, prefix, damaged
):
    await add(store, *"xyz", queue="a")
    await interrupt("move/begin", [*"xyz"])
    name = key(prefix, damaged, "a")
    redis_cluster.owner(redis_cluster.slot(name)).command("HSET", name, "y", b"\xff{")

    await store.prune("a")

    assert await listed(store, queue="b") == [*"xz"]
    assert await listed(store, "failed", queue="a") == ["y"]
    assert (await find(store, "y", queue="a")).errors[-1].type == "DamagedMove"
    [finding] = [each for each in await store.diagnose() if each.check == "moves"]
    assert (finding.level, key(prefix, "damaged", "a") in finding.message) == ("warning", True)


async def test_a_target_that_is_down_holds_up_only_the_moves_to_it(store, interrupt, mover):
    async def unreachable(verb):
        if verb == "move/read" and next(reads) == 0:
            raise StoreUnavailable("the first target's node is down")

    reads = count()
    await add(store, *"xy", queue="a")
    await interrupt("move/begin", ["x"])
    assert await mover(unreachable).move("a", "c", ["y"], only="waiting") == ["moved"]


@pytest.mark.parametrize("seed", range(3))
async def test_movers_that_stall_and_die_at_random_lose_and_double_nothing(store, mover, seed):
    random, added, ran = Random(seed), Counter(), Counter()
    ids, workers = [*"uvwxyz"], {queue: Claimer(store, queue=queue) for queue in "abc"}

    async def misbehave(verb):
        await asyncio.sleep(random.choice([0, 0, 0, 0.01]))
        if verb.startswith("move/") and random.random() < 0.15:
            raise Killed

    async def move(flaky):
        for _ in range(25):
            with pytest.raises(Killed):
                await flaky.move(*random.sample("abc", 2), random.sample(ids, 4), only="waiting")
                raise Killed

    async def run(queue, most):
        jobs = (await workers[queue].exchange(count=most)).jobs
        ran.update(each.meta for each in jobs)
        await workers[queue].settle([each.id for each in jobs], keep=0)

    async def produce_and_run():
        for number in range(60):
            new = job(random.choice(ids), meta=b"%d" % number)
            added[new.meta] += (await store.add(random.choice("abc"), [new]))[0]
            await run(random.choice("abc"), number % 2)

    await asyncio.gather(produce_and_run(), *(move(mover(misbehave)) for _ in range(3)))
    for queue in "abc":
        await store.prune(queue)
    for queue in "abc":
        await run(queue, BATCH)
    assert ran == +added


@pytest.mark.stores("redis", "cluster")
async def test_large_jobs_move_a_few_at_a_time(store, mover):
    scripts = Counter()

    async def note(verb):
        scripts[verb] += 1

    large = b'"%s"' % (b"x" * (BATCH_BYTES // 2))
    await add(store, *range(5), queue="a", payload=large)
    ids = [*"01234"]
    assert await mover(note).move("a", "b", ids, only="waiting") == ["moved"] * 5
    assert scripts["move/at_once"] + scripts["move/receive"] == 3
    assert [each.payload for each in await store.find("b", ids, bodies=True)] == [large] * 5


@pytest.mark.stores("redis")
async def test_a_job_with_more_entries_than_one_script_should_copy_stays(store):
    await add(store, "job", queue="a")
    for first in range(0, 50_001, BATCH):
        await store.append("a", [Append("job", "t", str(first + n), b"1") for n in range(BATCH)])
    assert await store.move("a", "b", ["job"], only="waiting") == ["tied"]
    assert (await store.read_journal("a", [JournalRead("job", "t")]))[1][0].total == 50_500


@pytest.mark.stores("redis", "cluster")
async def test_a_job_that_has_left_its_sequence_joins_it_again_in_another_queue(store):
    await add(store, *"xy", queue="a", sequence="s")
    await store.change("a", Change("cancel", [*"xy"]))
    assert await store.move("a", "b", [*"xy"], only="cancelled") == ["moved"] * 2
    await store.change("b", Change("retry", [*"xy"]))
    assert [await run_and_prune(store, "b", worker) for worker in ("w1", "w2")] == [["x"], ["y"]]

"""A subscriber hears of whatever gives it something to do."""

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Notification, ScheduleWrite, StoredSchedule
from asyncqueue.values.limits import Limit, Limits
from tests.stores.contract.driver import HOUR, LIVE, QUEUE, Claimer, add
from tests.support import eventually

LOOK = {Notification.ADDED, Notification.STANDBY, Notification.RESET}


class Ear:
    def __init__(self, store, queue=QUEUE, **options):
        self.heard = []
        self.stop = store.listen(queue, lambda *signal: self.heard.append(signal), **options)

    async def hears(self, *signals, job=None):
        await eventually(
            lambda: any(s in signals and (not ids or job in ids) for s, ids in self.heard)
        )
        self.heard.clear()


async def idle(store, queue=QUEUE):
    """The ear of a worker that subscribed, looked and found nothing."""
    ear = Ear(store, queue, worker="idle")
    await ear.hears(Notification.RESET)
    claim = await Claimer(store, "idle", queue).exchange(count=1, presence=LIVE)
    assert (claim.jobs, claim.more) == ([], False)
    ear.heard.clear()
    return ear


@pytest.mark.parametrize("delay", [0, HOUR])
async def test_an_idle_worker_hears_of_a_new_job(store, delay):
    ear = await idle(store)
    await add(store, "job", delay=delay)
    await ear.hears(*LOOK)


@pytest.mark.parametrize("verdict", ["release", "requeue", "retry"])
async def test_an_idle_worker_hears_of_a_job_that_another_gave_back(store, verdict):
    other = Claimer(store)
    await add(store, "job")
    await other.take()
    ear = await idle(store)
    await other.settle(["job"], verdict)
    await ear.hears(*LOOK)


@pytest.mark.parametrize("scope", ["limit", "group_limit"])
@pytest.mark.parametrize("cause", ["complete", "cancel", "raise the limit"])
async def test_an_idle_worker_hears_of_a_freed_slot(store, scope, cause):
    other = Claimer(store)
    await store.set_limits(QUEUE, "declared", Limits(**{scope: Limit(concurrency=1)}))
    await add(store, "first", "second", group="g")
    await other.take()
    ear = await idle(store)

    if cause == "complete":
        await other.settle(["first"])
    elif cause == "cancel":
        await other.settle(["first"], "cancel")
    else:
        await store.set_limits(QUEUE, "override", Limits())

    await ear.hears(*LOOK)


async def test_an_idle_worker_hears_of_a_resume(store):
    await store.set_paused(QUEUE, True)
    await add(store, "job")
    ear = await idle(store)
    await store.set_paused(QUEUE, False)
    await ear.hears(*LOOK)


async def test_an_idle_worker_hears_of_a_retried_job_and_of_a_schedule(store):
    await add(store, "job", delay=HOUR)
    ear = await idle(store)
    await store.change(QUEUE, Change("retry", ["job"]))
    await ear.hears(*LOOK)

    ear = await idle(store, "other")
    await store.write_schedules(
        "other", [ScheduleWrite("s", None, StoredSchedule("s", "r", 0, b"{}"))]
    )
    await ear.hears(*LOOK)


@pytest.mark.parametrize("action", ["cancel", "delete"])
async def test_a_worker_hears_that_its_lock_is_revoked(store, action):
    ear = Ear(store, worker="w1")
    await ear.hears(Notification.RESET)
    await add(store, "job")
    await Claimer(store).take(presence=LIVE)
    ear.heard.clear()
    await store.change(QUEUE, Change(action, ["job"]))
    await ear.hears(Notification.REVOKED, job="job")


async def test_a_watcher_hears_of_each_change_to_a_job(store):
    id, worker = 'é "a", b', Claimer(store)
    await add(store, id)
    ear = Ear(store)
    await ear.hears(Notification.RESET)
    await store.find(QUEUE, [id], bodies=False, watch=True)
    for change in [
        worker.take,
        lambda: store.progress(QUEUE, id, worker.tokens[id], b"{}"),
        lambda: worker.settle([id], "fail"),
    ]:
        await change()
        await ear.hears(Notification.CHANGED, job=id)

    await store.change(QUEUE, Change("retry", [id]))
    await store.find(QUEUE, [id], bodies=False, watch=True)
    ear.heard.clear()
    await store.change(QUEUE, Change("delete", [id]))
    await ear.hears(Notification.CHANGED, job=id)


async def test_unsubscribing_silences_one_listener_only(store):
    await add(store, "job")
    gone, kept = Ear(store), Ear(store)
    await gone.hears(Notification.RESET)
    await kept.hears(Notification.RESET)
    await store.find(QUEUE, ["job"], bodies=False, watch=True)
    gone.stop()
    gone.heard.clear()

    await store.change(QUEUE, Change("cancel", ["job"]))

    await kept.hears(Notification.CHANGED, job="job")
    assert gone.heard == []

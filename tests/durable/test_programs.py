"""Generated programs do the same whether they never stop, or are suspended or crash at every point.

They run on the real store in memory, with a virtual clock. A small stand-in for the worker claims
and settles their jobs, so that a run takes milliseconds. `test_crash_anywhere.py` has the real one.

    WORKFLOW_PROGRAMS=10000 pytest tests/durable/test_programs.py --timeout 0

WORKFLOW_SEED sets the first seed.
"""

import asyncio
import itertools
import os
import random
from contextvars import Context

import pytest

from asyncqueue import StoreError
from asyncqueue.api.app import state_of
from asyncqueue.api.context import CURRENT, STEP_KEY, DetachedJob
from asyncqueue.durable.control import access, outbox
from asyncqueue.durable.history.identity import step_key
from asyncqueue.durable.runtime.resting import Resting
from asyncqueue.durable.runtime.workflow import execute
from asyncqueue.stores.contract.records import Exchange, Failure, Outcome
from asyncqueue.testing import Harness
from asyncqueue.values import checks
from asyncqueue.values.data import decode_data
from asyncqueue.values.retry import Retry
from tests.durable import programs
from tests.durable.programs import SIGNALS, app, program

FIRST = int(os.environ.get("WORKFLOW_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("WORKFLOW_PROGRAMS", 16)))
WRITES = ("append", "add", "add_callbacks", "acknowledge", "change")
START = checks.to_datetime(1_900_000_000_000)
LEASE = 10**9


class Host:
    """One attempt."""

    queue, timeout, lock_lost = "default", None, False

    def __init__(self, simulation, claimed, token):
        self.simulation, self.claimed, self.token = simulation, claimed, token
        self.app, self.now = state_of(app), simulation.clock.now
        self.task = self.app.tasks["program"]
        self.outcome = self.verdict("release", refund=True)

    def verdict(self, verdict, *args, **fields):
        return Outcome(self.claimed.id, self.token, verdict, *args, **fields)

    async def run(self):
        context = Context()
        context.run(CURRENT.set, DetachedJob(claimed=self.claimed, queue=self.queue))
        self.running = asyncio.create_task(execute(self), context=context)
        await asyncio.wait([self.running])
        if not self.running.cancelled() and not self.simulation.dead:
            return self.verdict("complete", self.task.codec.encode_result(self.running.result()))
        self.running.cancelled() or self.running.exception()
        return self.verdict("release", refund=True) if self.simulation.dead else self.outcome

    def start_step(self, step, attempt, arguments, on_end):
        asyncio.get_running_loop().call_soon(on_end, self.perform(arguments[1]))
        return lambda: None

    def perform(self, kwargs):
        simulation, key = self.simulation, STEP_KEY.get()
        assert key not in simulation.recorded, "a recorded step ran again"
        simulation.runs += 1
        first_run, _ = simulation.effects.setdefault(key, (simulation.clock.now, kwargs))
        error = Failure("ValueError", "")
        if kwargs["kind"] == "fail":
            return self.verdict("fail", error=error)
        if kwargs["kind"] == "flaky" and first_run == simulation.clock.now:
            return self.verdict("retry", error=error, delay=1013 + kwargs["number"])
        return self.verdict("complete", b"%d" % list(simulation.effects).index(key))

    def suspend(self, suspension):
        self.outcome = self.verdict("suspend", refund=True, suspension=suspension)
        self.running.cancel()

    def cancelled(self):
        self.outcome = self.verdict("cancel")
        self.running.cancel()

    def progressed(self): ...

    def make_final(self, error): ...

    def final_error(self, error): ...


class Simulation:
    def __init__(self, seed, mode):
        rng = random.Random(seed)
        self.mode, self.tree = mode, programs.generate(rng)
        times = rng.sample(range(1, 60_000), 7)
        self.script = sorted(
            [
                *((time, rng.choice(SIGNALS)) for time in times[1:]),
                (times[0] if rng.random() < 0.4 else 10**7, "cancel"),
                (2 * 10**7, "force"),  # its clean-up may wait for a signal that never comes
            ],
            key=lambda event: event[0],
        )
        self.effects, self.runs, self.recorded = {}, 0, set()
        self.dead, self.points_left, self.host = False, None, None
        self.numbers = itertools.count(1)

    async def run(self, patch):
        """Returns how the job ended, its result, its effects, and how many children it had."""
        with Harness(app, start=START, replay=self.mode == "suspending") as harness:
            self.client = state_of(app).client
            self.clock = self.client.backend
            async with app:
                self.store = self.client.session().store
                if self.mode == "unbroken":
                    patch.setattr(Resting, "linger", lambda *args: self.linger(*args))
                if self.mode == "crashing":
                    for name in WRITES:
                        setattr(self.store, name, self.mortal(getattr(self.store, name)))
                self.job = await program.enqueue(self.tree)
                while await self.work():
                    await self.pass_time(None)
                info = await self.job.info()
            made = [(each.arguments, each.enqueued_at) for each in harness.enqueued("child")]
        return info.state, info.result, list(self.effects.values()), made

    async def work(self):
        """Run the workflow for as long as it is due. False once it has ended."""
        points, known = 1, None
        while claimed := await self.claim("default"):
            self.host = Host(self, *claimed[0])
            self.points_left = points
            outcome = await self.host.run()
            crashed, self.dead, self.points_left = self.dead, False, None
            await self.settle("default", [outcome])
            if crashed:
                # The next attempt dies one point later; or at its first, if this one got anywhere.
                history = (await access.load(self.client, "default", self.job.id)).history
                points = points + 1 if known == len(history.outcomes) else 1
                known = len(history.outcomes)
                run = access.run_of("default", *await self.find())
                self.recorded = {step_key(run, 0, id) for id in history.outcomes}
        return (await self.find())[0].state == "scheduled"

    async def pass_time(self, deadline):
        """Move the clock to whatever happens next, and make that happen."""
        start, clock = int(START.timestamp() * 1000), self.clock
        due = [start + self.script[0][0], *filter(None, [deadline])]
        for queue in ("default", "children"):
            jobs, _ = await self.store.scan(queue, "scheduled", limit=1)
            due += [job.ready_at for job in jobs]
        clock.advance(min(due) - clock.now)
        if start + self.script[0][0] <= clock.now:
            time, event = self.script.pop(0)
            if event in SIGNALS:
                await event.send(self.job, time)
            elif event == "cancel":
                await self.job.cancel()
            elif self.mode == "unbroken":
                self.host.cancelled()
            else:
                await self.job.cancel(force=True)
        outcomes = []
        for job, token in await self.claim("children"):
            number = decode_data(job.payload)["number"]
            failure = Outcome(job.id, token, "fail", error=Failure("ValueError", ""))
            success = Outcome(job.id, token, "complete", b"%d" % number)
            outcomes.append(success if number % 5 else failure)
        if outcomes:
            await self.settle("children", outcomes)

    async def linger(self, resting, deadline):
        """Keep the workflow in memory while time passes."""
        await asyncio.create_task(self.pass_time(deadline), context=Context())
        resting._runner.waits.unread = True
        return True

    def mortal(self, verb):
        def reach_a_point():
            if self.points_left is not None:
                self.points_left -= 1
                self.dead |= self.points_left == 0
            if self.dead:
                raise StoreError("the worker has died")

        async def write(*args, **kwargs):
            reach_a_point()
            answer = await verb(*args, **kwargs)
            reach_a_point()
            return answer

        return write

    async def claim(self, queue):
        request = Exchange("simulation", next(self.numbers), count=100, lease=LEASE)
        return [(job, request.token) for job in (await self.store.exchange(queue, request)).jobs]

    async def settle(self, queue, outcomes):
        if (
            await self.store.exchange(queue, Exchange("simulation", next(self.numbers), outcomes))
        ).outbox:
            await outbox.deliver(self.client, queue)

    async def find(self):
        return await access.find(self.client, "default", [self.job.id])


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_suspension_or_a_crash_at_every_point_changes_nothing(seed, monkeypatch):
    monkeypatch.setattr(programs.effect._definition, "retry", Retry(attempts=1000))
    ends, runs = {}, {}
    for mode in ("unbroken", "suspending", "crashing"):
        with monkeypatch.context() as patch:
            simulation = Simulation(seed, mode)
            ends[mode] = await simulation.run(patch)
            runs[mode] = simulation.runs
    assert ends["unbroken"][0] in ("completed", "cancelled")
    assert ends["suspending"] == ends["unbroken"]
    assert ends["crashing"] == ends["unbroken"]
    assert runs["suspending"] == runs["unbroken"]

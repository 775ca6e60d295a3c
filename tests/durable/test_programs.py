"""Generated programs do the same whether they never stop, or are suspended or crash at every point.

They run with a virtual clock, and small stand-ins for the worker and the store, so that a run takes
milliseconds. A few also run on a real store. `test_crash_anywhere.py` has the real worker.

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
from asyncqueue.testing.clock import VirtualBackend
from asyncqueue.values import checks
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import FINISHED
from asyncqueue.values.retry import Retry
from tests.durable import programs
from tests.durable.plain_store import PlainStore
from tests.durable.programs import SIGNALS, app, program

FIRST = int(os.environ.get("WORKFLOW_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("WORKFLOW_PROGRAMS", 60)))
SEEDS_IN_A_TEST = 20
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
        # The outcome if the code ends with a `CancelledError` of its own.
        self.outcome = self.verdict("fail", error=Failure("CancelledError", ""))

    def verdict(self, verdict, *args, **fields):
        return Outcome(self.claimed.id, self.token, verdict, *args, **fields)

    async def run(self):
        context = Context()
        context.run(CURRENT.set, DetachedJob(claimed=self.claimed, queue=self.queue))
        self.running = asyncio.create_task(execute(self), context=context)
        await asyncio.gather(self.running, return_exceptions=True)
        if not self.running.cancelled() and not self.simulation.dead:
            return self.verdict("complete", self.task.codec.encode_result(self.running.result()))
        return self.verdict("release", refund=True) if self.simulation.dead else self.outcome

    def start_step(self, step, attempt, arguments, completion, on_end):
        asyncio.get_running_loop().call_soon(on_end, self.perform(arguments[1], attempt))
        return lambda: None

    def perform(self, kwargs, attempt):
        simulation, key = self.simulation, STEP_KEY.get()
        assert key not in simulation.recorded, "a recorded step ran again"
        assert (key, attempt) not in simulation.started, "a step ran before its start was stored"
        simulation.started.add((key, attempt))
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
        rng = random.Random(f"script {seed}")
        self.mode, self.seed = mode, seed
        times = rng.sample(range(1, 60_000), 7)
        self.script = sorted(
            [
                *((time, rng.choice(SIGNALS)) for time in times[1:]),
                (times[0] if rng.random() < 0.4 else 10**7, "cancel"),
                (2 * 10**7, "force"),  # its clean-up may wait for a signal that never comes
            ],
            key=lambda event: event[0],
        )
        self.effects, self.runs, self.writes, self.recorded = {}, 0, 0, set()
        self.started = set()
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
                self.job = await program.enqueue(self.seed)
                while await self.work():
                    await self.pass_time(None)
                [job] = await self.store.find("default", [self.job.id], bodies=True, results=True)
            made = [(each.arguments, each.enqueued_at) for each in harness.enqueued("child")]
        return job.state, job.result, list(self.effects.values()), made

    async def work(self):
        """Run the workflow for as long as it is due. False once it has ended."""
        points, known, writes = 1, None, None
        while claimed := await self.claim("default"):
            assert next(self.numbers) < 20_000, f"seed {self.seed} gets nowhere, {self.mode}"
            self.host = Host(self, *claimed[0])
            self.points_left, self.last_point = points, (self.writes, self.runs)
            outcome = await self.host.run()
            crashed, self.dead, self.points_left = self.dead, False, None
            await self.settle("default", [outcome])
            if crashed:
                if writes != self.writes:
                    writes = self.writes
                    await self.read_outcomes()
                # The next attempt dies one point later; or at its first, if this one got anywhere.
                points = points + 1 if known == len(self.recorded) else 1
                known = len(self.recorded)
        return (await self.find())[0].state == "scheduled"

    async def read_outcomes(self):
        history = (await access.load(self.client, "default", self.job.id)).history
        run = access.run_of("default", *await self.find())
        self.recorded = {step_key(run, 0, id) for id in history.outcomes}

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
            # To die with no write and no effect since the last point is to die at that point.
            if self.points_left is not None and self.last_point != (self.writes, self.runs):
                self.last_point = self.writes, self.runs
                self.points_left -= 1
                self.dead |= self.points_left == 0
            if self.dead:
                raise StoreError("the worker has died")

        async def write(*args, **kwargs):
            reach_a_point()
            answer = await verb(*args, **kwargs)
            self.writes += 1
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


async def simulate(seed, mode, *, real_store=False):
    """Returns what `Simulation.run` does, and how many times a step ran."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs.effect._definition, "retry", Retry(attempts=1000))
        # A step takes no time here, however slow the machine is, so nothing comes while it runs.
        patch.setattr(Resting, "_watch", lambda resting: None)
        patch.setattr(Resting, "_move_virtual_clock", lambda resting, deadline: lambda: None)
        if not real_store:
            patch.setattr(VirtualBackend, "open", lambda clock: PlainStore(clock))
        simulation = Simulation(seed, mode)
        return await simulation.run(patch), simulation.runs


async def compare(seed):
    end, runs = await simulate(seed, "unbroken")
    assert end[0] in FINISHED, f"seed {seed}"
    assert await simulate(seed, "suspending") == (end, runs), f"seed {seed}"
    assert (await simulate(seed, "crashing"))[0] == end, f"seed {seed}"


@pytest.mark.parametrize("first", SEEDS[::SEEDS_IN_A_TEST])
async def test_a_suspension_or_a_crash_at_every_point_changes_nothing(first):
    for seed in range(first, min(first + SEEDS_IN_A_TEST, SEEDS.stop)):
        await compare(seed)


@pytest.mark.parametrize("seed", [54, 216, 372, 432])
async def test_a_program_that_once_found_a_fault(seed):
    await compare(seed)


@pytest.mark.parametrize("mode", ["unbroken", "suspending", "crashing"])
async def test_a_program_does_the_same_on_a_real_store(mode):
    for seed in range(6):
        assert await simulate(seed, mode, real_store=True) == await simulate(seed, mode)

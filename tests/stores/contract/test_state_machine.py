"""Random histories of every verb, each step compared with the model."""

import asyncio
import itertools
import time
from collections import Counter
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Failure, Key, NewJob, Outcome
from asyncqueue.values.limits import Limit, Limits
from asyncqueue.values.model import STATES
from tests.stores.contract.driver import HOUR, Claimer, listed
from tests.stores.contract.model import SOON, Model

IDS = [f"j{number}" for number in range(20)]
VERDICTS = ["complete", "fail", "retry", "requeue", "release"]

# Each step draws its details from a seeded generator: hypothesis's own draws favour small and
# repeated values, and those rarely fill several lanes at once.
seeds = st.integers(0, 2**32)


class Machine(RuleBasedStateMachine):
    def __init__(self, run, store, queue):
        super().__init__()
        self.run, self.store, self.queue = run, store, queue
        self.workers = [Claimer(store, f"w{number}", queue) for number in range(3)]
        self.locks = []
        """Every (id, token) ever granted, so most of them are stale."""
        self.answers = {}
        self.serial = itertools.count()

    @initialize(seed=seeds)
    def start(self, seed):
        random = self.random = Random(seed)
        self.priorities = random.choice([[0], [0], [0, 0, 0, 100, -100]])
        self.groups = random.choice([[""], ["", "a"], ["", "a", "a", "b", "c"]])
        self.rates = random.choice([(None, None)] * 3 + [(25, None), (None, 5), (25, 8)])
        self.keys = random.choice([[], ["k1"], ["k1", "k2"]])
        self.sequences = random.choice([[], ["s1"], ["s1", "s2"]])
        self.expiries = random.choice([[None], [None] * 7 + [1]])
        self.ids = list(IDS)
        self.model = Model(*self.rates)
        self.model.begin_step()
        if any(self.rates) or random.random() < 0.5:
            self._set_limits(random, "declared")
        self._add(random, 14)

    @rule(seed=seeds)
    def step(self, seed):
        random = Random(seed + self.random.getrandbits(32))
        verbs = {
            self.exchange: 10,
            self.add: 4,
            self.change: 4,
            self.replay: 2,
            self.use_locks: 2,
            self.set_limits: 1,
            self.pause: 1,
            self.prune: 1,
        }
        self.model.begin_step()
        random.choices(list(verbs), list(verbs.values()))[0](random)
        if any(each.soon for each in [*self.model.jobs.values(), *self.model.revoked.values()]):
            time.sleep(3 * SOON / 1000)

    def add(self, random):
        self._add(random, random.randint(1, 6))

    def exchange(self, random):
        worker = random.choice(self.workers)
        request = {
            "count": random.choice([0, 1, 2, 3, 4, 6]),
            "lease": random.choice([HOUR, HOUR, HOUR, SOON]),
            # A first try that never arrived.
            "replay": random.random() < 0.1,
        }
        verdicts = random.sample(VERDICTS, random.choice([1, 2, 5]))
        outcomes = [
            self._outcome(random, *lock, random.choice(verdicts))
            for lock in self._some_locks(random)
        ]
        claim = self.run(worker.exchange(*outcomes, **request))
        taken = [job.id for job in claim.jobs]
        note(f"{worker.last} -> {taken}, rejected {claim.rejected}")

        assert sorted(claim.rejected) == sorted(self.model.exchange(worker.last, taken))
        for got in claim.jobs:
            job = self.model.jobs[got.id]
            assert (got.payload, got.meta, got.note) == (job.payload, job.meta, job.note)
            assert (got.attempt, got.priority, got.group) == (job.attempts, *job.lane)
        assert claim.backlog == bool(self.model.in_state("waiting") and not self.model.paused)
        assert claim.more or not self.model.open_lanes()
        self.locks += [(id, worker.last.token) for id in taken]
        took_effect = taken or len(claim.rejected) < len(outcomes)
        self.answers[worker.name] = claim if took_effect else None

    def replay(self, random):
        worker = random.choice(self.workers)
        first = self.answers.get(worker.name)
        # A replay may promote jobs or not, so it is tried only when none is due.
        timed = self.model.in_state("active") + self.model.in_state("scheduled")
        timed += self.model.revoked.values()
        if first and not any(job.soon for job in timed) and not self.model.expiring():
            note(f"replay {worker.last.token}")
            again = self.run(worker.replay(lease=HOUR))
            held = [job for job in first.jobs if self.model.holds(job.id, worker.last.token)]
            assert again.jobs == held
            assert sorted(again.rejected) == sorted(first.rejected)

    def use_locks(self, random):
        locks = self._some_locks(random)
        if not locks:
            return
        note(f"extend and report on {locks}")
        lost = self.run(self.store.extend(self.queue, locks, HOUR))
        assert sorted(lost) == sorted(lock for lock in locks if not self.model.holds(*lock))
        for id, token in locks:
            report = b"%d" % next(self.serial)
            held = self.model.holds(id, token)
            assert self.run(self.store.progress(self.queue, id, token, report)) == held
            (stored,) = self.run(self.store.find(self.queue, [id], bodies=False))
            assert (stored is not None and stored.progress == report) == held
            if held:
                self.model.jobs[id].soon = False
            elif lock := self.model.revoked.get((id, token)):
                lock.soon = False

    def change(self, random):
        action = random.choice(["cancel", "retry", "retry", "skip", "delete"])
        ids = random.sample(self.ids, random.randint(1, 5))
        if action == "skip":
            ids = [job.id for job in self.model.in_state("failed")]
        elif action == "retry":
            ids = [id for id in ids if id not in IDS or id not in self._revoked_ids()]
        if not ids:
            return
        only = random.choice([None] * 12 + list(STATES))
        keep = random.choice([None, HOUR, SOON])
        note(f"{action} {ids}, only {only}, keep {keep}")
        changed = self.run(self.store.change(self.queue, Change(action, ids, only=only, keep=keep)))
        assert changed == self.model.change(action, ids, only, keep)

    def set_limits(self, random):
        if random.random() < 0.3:
            note("clear the override")
            self.run(self.store.set_limits(self.queue, "override", None))
            self.model.layers["override"] = None
        else:
            self._set_limits(random, random.choice(["declared", "override"]))

    def pause(self, random):
        self.model.paused = not self.model.paused and random.random() < 0.4
        note(f"paused: {self.model.paused}")
        self.run(self.store.set_paused(self.queue, self.model.paused))

    def prune(self, random):
        note("prune")
        assert self.run(self.store.prune(self.queue)) == self.model.prune()

    @invariant()
    def agrees_with_the_model(self):
        self.run(self._compare())

    async def _compare(self):
        model = self.model
        found = await self.store.find(self.queue, self.ids, bodies=True)
        for id, got in zip(self.ids, found, strict=True):
            job = model.jobs.get(id)
            assert (got is None) == (job is None), f"{id} is {got}, not {job}"
            if job:
                assert (id, got.state, got.attempts) == (id, job.state, job.attempts)
                assert (got.payload, got.meta, got.result) == (job.payload, job.meta, job.result)
                assert [(error.attempt, error.type) for error in got.errors] == job.errors
                assert (id, got.key, got.sequence) == (id, job.key, job.sequence)
                assert (got.priority, got.group) == job.lane
                assert (id, got.blocks_sequence) == (id, model.blocks_sequence(job))
                if not model.waits_for_revoked_lock(job):
                    is_behind = job.held_back and job.state == "scheduled"
                    assert (id, got.behind_key or got.behind_sequence) == (id, is_behind)
                assert got.worker == (job.token and job.token.partition(":")[0])

        state = await self.store.inspect(self.queue)
        assert state.counts == {name: len(model.in_state(name)) for name in STATES}
        assert state.paused == model.paused
        assert state.blocked_sequences == sum(map(model.blocks_sequence, model.jobs.values()))
        assert state.declared == model.layers.get("declared")
        assert state.override == model.layers.get("override")

        waiting = [model.jobs[id] for id in await listed(self.store, queue=self.queue)]
        assert len(waiting) == len(model.in_state("waiting"))
        assert waiting == sorted(waiting, key=lambda job: -job.priority)
        for lane, jobs in model.lanes.items():
            assert [job.id for job in waiting if job.lane == lane] == [job.id for job in jobs]

    def teardown(self):
        if hasattr(self, "model"):
            self.run(self._compare_the_rest())

    async def _compare_the_rest(self):
        for state in STATES:
            ids = await listed(self.store, state, queue=self.queue, limit=3)
            assert sorted(ids) == sorted(job.id for job in self.model.in_state(state))
        history = Counter()
        for sample in await self.store.queue_stats(self.queue, 60):
            history.update(completed=sample.completed, failed=sample.failed, retried=sample.retried)
        assert history == self.model.history

    def _revoked_ids(self):
        """The contract leaves open the place in its lane of a job that waited for such a lock."""
        return {id for id, _ in self.model.revoked}

    def _add(self, random, count):
        free = sorted(set(IDS) - self._revoked_ids())
        jobs = [
            NewJob(
                id=random.choice(free),
                task="t",
                payload=b'{"n":%d}' % next(self.serial),
                meta=b'{"nonce":%d}' % next(self.serial),
                priority=random.choice(self.priorities),
                group=random.choice(self.groups),
                delay=random.choice([0, 0, 0, 0, SOON, HOUR]),
                at=random.choice([None] * 9 + [1]),
                expires_at=random.choice(self.expiries),
            )
            for _ in range(count)
        ]
        for job in jobs:
            if self.keys and random.random() < 0.4:
                # The contract leaves a successor's place open, so each key gets a lane to itself.
                job.id, job.group = f"trigger{next(self.serial)}", random.choice(self.keys)
                job.key = Key(job.group, debounce=random.choice([None, None, None, HOUR]))
                job.delay, job.at = 0, None
            elif self.sequences and random.random() < 0.4:
                job.id, job.group = f"turn{next(self.serial)}", random.choice(self.sequences)
                job.sequence, job.delay, job.at = job.group, random.choice([0] * 9 + [HOUR]), None
        note(f"add {jobs}")
        created = self.run(self.store.add(self.queue, jobs))
        assert created == [self.model.add(job) for job in jobs]
        self.ids += [job.id for job in jobs if job.id not in IDS and job.id in self.model.jobs]
        if random.random() < 0.3:
            assert self.run(self.store.add(self.queue, jobs)) == created

    def _set_limits(self, random, layer):
        rate, group_rate = (count and f"{count}/h" for count in self.rates)
        limits = Limits(
            limit=Limit(concurrency=random.choice([None, None, 3, 6]), rate=rate),
            group_limit=Limit(concurrency=random.choice([None, 1, 1, 2]), rate=group_rate),
        )
        note(f"{layer}: {limits}")
        self.run(self.store.set_limits(self.queue, layer, limits))
        self.model.layers[layer] = limits

    def _some_locks(self, random):
        live = [(job.id, job.token) for job in self.model.in_state("active")]
        live += self.model.revoked
        locks = [lock for lock in live if random.random() < 0.5]
        locks += random.sample(self.locks, min(len(self.locks), random.choice([0, 0, 1, 3])))
        random.shuffle(locks)
        return list(dict(locks).items())

    def _outcome(self, random, id, token, verdict):
        outcome = Outcome(id, token, verdict)
        if verdict in ("complete", "fail"):
            outcome.keep = random.choice([None, HOUR, SOON])
        else:
            outcome.refund = random.random() < 0.3
            outcome.note = random.choice(["", f"n{next(self.serial)}"])
        if verdict == "complete":
            outcome.result = b"%d" % next(self.serial)
        elif verdict == "fail" or random.random() < 0.7:
            outcome.error = Failure(f"E{next(self.serial)}", "it broke")
        outcome.still_running = verdict == "fail" and random.random() < 0.2
        if verdict == "retry":
            outcome.delay = random.choice([0, SOON, HOUR])
        if verdict == "requeue":
            outcome.offset = random.choice([-1, 0, 1, 1, 2, 42])
        return outcome


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_any_history_leaves_the_store_as_it_leaves_the_model(store_kind, store_url, prefix):
    async def open_store():
        return load_backend(store_url, StoreOptions(prefix=prefix)).open()

    queues = (f"q{number}" for number in itertools.count())
    with asyncio.Runner() as runner:
        store = runner.run(open_store())
        try:
            run_state_machine_as_test(
                lambda: Machine(runner.run, store, next(queues)),
                settings=settings(
                    max_examples=30 if store_kind in ("memory", "redis") else 12,
                    stateful_step_count=40,
                    derandomize=True,
                    deadline=None,
                    phases=[Phase.generate],
                    report_multiple_bugs=False,
                    suppress_health_check=list(HealthCheck),
                ),
            )
        finally:
            runner.run(store.close())

"""Random work with every feature, whose answers don't depend on the time."""

import dataclasses
import random

from asyncqueue import Limit
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead, Trim
from asyncqueue.stores.contract.records import Failure, Fill, Key, Suspension
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import STATES
from tests.stores.contract.driver import HOUR, LIVE, Claimer, job, listed

GROUPS, TOPICS = ["", "a", "a ", "ü"], ["t", "ü'"]
_ERROR = Failure("Böse", 'a "quoted" \\ message\n', "line 1\nline 2")


class Play:
    """Two workers and a producer. Each step is given to one of `stores`, which share their tables.

    With `plain`, few jobs use a feature.
    """

    def __init__(self, stores, seed, *, plain=False):
        self.pick, self.stores, self.seen = random.Random(seed), stores, []
        self.which = random.Random(seed)
        self.claimers = [Claimer(None, "one"), Claimer(None, "two")]
        self.held = {claimer: [] for claimer in self.claimers}
        self.ids, self.rarity = ["none"], 0.02 if plain else 1

    def maybe(self, chance):
        return self.pick.random() < chance * self.rarity

    def some_ids(self):
        return self.pick.choices(self.ids[-25:], k=3)

    def new_job(self):
        pick = self.pick
        self.ids.append(name := f"é'{len(self.ids)}")
        fields = {
            "priority": pick.choice([0, 0, 0, 1]),
            "group": pick.choice(GROUPS),
            "payload": pick.choice([b"", b'"\\\\"', b"\xff\x00"]),
            "meta": name.encode(),
            "delay": HOUR * self.maybe(0.05),
        }
        if self.maybe(0.2):
            fields["key"] = Key(pick.choice("kl"))
        elif self.maybe(0.25):
            fields["sequence"] = pick.choice(["s", "ß"])
        elif self.maybe(0.1):
            name, fields["task"] = pick.choice(self.ids[-9:]), pick.choice("tu")
        if self.maybe(0.2):
            fields |= {"callback": f'"é{pick.randint(1, 2)}"'.encode(), "owner": pick.choice("xy")}
        return job(name, **fields)

    def outcome(self, claimer, name):
        pick, fields = self.pick, {"keep": self.pick.choice([None, HOUR])}
        verdicts = ["fail", "cancel", "retry", "retry", "requeue", "release", "suspend"]
        verdict = pick.choice(verdicts) if self.maybe(0.5) else "complete"
        if verdict == "complete":
            fields["result"] = pick.choice([b"", name.encode(), b"\xfe"])
        elif verdict == "suspend":
            fields["suspension"] = Suspension({pick.choice(TOPICS): 2}, None, b'"why"')
        else:
            fields |= {"error": pick.choice([None, _ERROR]), "note": pick.choice(["", "n"])}
            fields |= {"refund": self.maybe(0.2), "offset": pick.randint(0, 2)}
            fields["delay"] = HOUR * self.maybe(0.2)
        if self.maybe(0.05):
            self.ids.append(followup := f"after {len(self.ids)}")
            fields["followups"] = [job(followup)]
        return claimer.outcome(name, verdict, waited=pick.randint(0, 9) * 1000, **fields)

    async def exchange(self, store):
        pick = self.pick
        claimer = pick.choice(self.claimers)
        claimer.store, held = store, self.held[claimer]
        ended = pick.sample(held, pick.randint(0, len(held)))
        claim = await claimer.exchange(
            *[self.outcome(claimer, name) for name in ended],
            count=pick.randint(0, 7),
            # Whether a job is passed over depends on the time, unless its worker is alone.
            presence=LIVE if claimer.name == "one" and pick.random() < 0.3 else None,
            fills=[Fill("t", 0, pick.choice(GROUPS), 0, 2)] if self.maybe(0.1) else [],
            wanted=self.some_ids() if self.maybe(0.1) else [],
        )
        if self.maybe(0.1):
            claimer.store = self.which.choice(self.stores)
            again = await claimer.replay()
            assert (again.jobs, again.rejected) == (claim.jobs, claim.rejected)
        taken = [each.id for each in claim.jobs]
        held[:] = [name for name in held if name not in ended + taken] + taken
        jobs = [dataclasses.replace(each, enqueued_at=0, ready_at=0) for each in claim.jobs]
        # `more` may be true in vain, and `wait` too short.
        return dataclasses.replace(claim, now=0, jobs=jobs, wait=None, more=None)

    async def write(self, store):
        pick, writes = self.pick, []
        tokens = self.claimers[0].tokens if self.maybe(0.5) else {}
        for name in pick.choices([*tokens][-4:] or self.ids[-25:], k=4):
            topic, token = pick.choice(TOPICS), tokens.get(name)
            if self.maybe(0.15):
                writes.append(Trim(name, topic, pick.choice([None, 1, 3]), token))
            else:
                entry = Append(name, topic, str(pick.randint(1, 4)), name.encode(), token, limit=3)
                writes.append(dataclasses.replace(entry, unless="t" if self.maybe(0.1) else None))
        return await store.append("q", writes)

    async def step(self, store):
        pick, step = self.pick, self.pick.random()
        if step < 0.25:
            return await store.add("q", [self.new_job() for _ in range(pick.randint(1, 8))])
        if step < 0.29:
            own, group = (Limit(concurrency=pick.choice([None, None, 2, 9])) for _ in range(2))
            return await store.set_limits("q", "declared", Limits(limit=own, group_limit=group))
        if self.maybe(0.2):
            action = pick.choice(["cancel", "retry", "retry", "skip", "delete"])
            return await store.change("q", Change(action, self.some_ids(), keep=HOUR))
        return await (self.write(store) if self.maybe(0.2) else self.exchange(store))

    async def run(self, steps):
        """All that was answered, and then all that is stored."""
        for _ in range(steps):
            self.seen.append(await self.step(self.which.choice(self.stores)))
        store, seen = self.stores[0], self.seen
        for state in STATES:
            ids = await listed(store, state)
            for found in await store.find("q", sorted(ids), bodies=True):
                errors = [(each.attempt, each.type, each.message) for each in found.errors]
                times = dict.fromkeys(["enqueued_at", "ready_at", "started_at", "finished_at"])
                seen.append(dataclasses.replace(found, errors=errors, since=0, **times))
            seen.append(ids if state == "waiting" else None)
        reads = [JournalRead(name, topic) for name in self.ids for topic in TOPICS]
        for page in (await store.read_journal("q", reads))[1]:
            entries = [(each.id, each.data, each.order) for each in page.entries]
            seen.append(dataclasses.replace(page, entries=entries))
        seen.append(sorted(repr(dataclasses.replace(e, id="")) for e in await store.endings("q")))
        minutes = await store.queue_stats("q", 10)
        for field in ("completed", "failed", "retried", "waited"):
            seen.append(sum(getattr(each, field) for each in minutes))
        times = dict.fromkeys(["now", "oldest_ready_at", "oldest_claimable_at", "workers"])
        return [*seen, dataclasses.replace(await store.inspect("q"), **times)]

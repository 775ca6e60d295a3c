"""The store contract for one queue, as plain lists.

Time has two values here: a duration is either `SOON`, and over by the next step, or outlasts the
test. The contract leaves the order of lanes open in two cases, when several join in one step and
when one returns from its limit, so the model checks a claim instead of predicting it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count
from math import inf

from asyncqueue.stores.contract.store import LOCK_EXPIRED, MAX_ERRORS

SOON = 1
UNFINISHED = ("scheduled", "waiting", "active")


def requeued(lane, job, offset):
    """The lane once `job` is back in it, behind the next `offset + 1`."""
    if offset <= 0 or len(lane) <= offset + 1:
        return [*lane, job]
    return [*lane[: offset + 1], job, *lane[offset + 1 :]]


@dataclass(eq=False)
class Job:
    id: str
    meta: bytes
    payload: bytes
    priority: int
    group: str
    state: str = "new"
    attempts: int = 0
    token: str | None = None
    soon: bool = False
    """Its delay, lease or retention, whichever its state has, is over by the next step."""
    entered: int = 0
    note: str = ""
    result: bytes = b""
    errors: list = field(default_factory=list)

    @property
    def lane(self):
        return self.priority, self.group


class Model:
    def __init__(self, rate=None, group_rate=None):
        self.jobs = {}
        self.lanes = defaultdict(list)
        self.turns = {}
        """For each lane, the earliest and latest moment at which it may have joined the line."""
        self.paused = False
        self.layers = {}
        self.rate, self.group_rate = rate or inf, group_rate or inf
        self.starts = Counter()
        self.history = Counter()
        self._clock = count()

    def in_state(self, state):
        return sorted((j for j in self.jobs.values() if j.state == state), key=lambda j: j.entered)

    def add(self, new):
        if old := self.jobs.get(new.id):
            outlived = old.soon and old.state not in UNFINISHED
            if old.meta == new.meta or not outlived:
                return old.meta == new.meta
        job = self.jobs[new.id] = Job(new.id, new.meta, new.payload, new.priority, new.group)
        self._delay(job, new.delay if new.at is None else 0, next(self._clock))
        return True

    def exchange(self, request, claimed):
        """Apply an exchange, check that it may have claimed these ids, and return the rejected."""
        # What this exchange makes SOON isn't over until the next one.
        overdue = [(job, job.entered) for job in self.jobs.values() if job.soon]
        rejected = self._settle(request.outcomes)
        self._tidy([job for job, entered in overdue if job.entered == entered])
        for id in claimed:
            self._take(self.jobs[id], request)
        assert len(claimed) <= request.count
        assert len(claimed) == request.count or not self.open_lanes(), "a ready job was left"
        return rejected

    def holds(self, id, token):
        return id in self.jobs and self.jobs[id].token == token

    def change(self, action, id, only, keep):
        job = self.jobs.get(id)
        fits = {"cancel": UNFINISHED, "retry": ("failed", "cancelled", "scheduled")}
        if job is None or only not in (None, job.state):
            return False
        if job.state not in fits.get(action, [job.state]):
            return False
        if action == "retry":
            if job.state != "scheduled":
                job.attempts, job.note = 0, ""
            self._delay(job, 0, self._now)
        else:
            self._move(job, "cancelled", keep == SOON)
            if action == "delete":
                del self.jobs[id]
        return True

    def prune(self):
        spent = [j for j in self.jobs.values() if j.soon and j.state not in UNFINISHED]
        for job in spent:
            del self.jobs[job.id]
        return len(spent)

    def begin_step(self):
        self._now = next(self._clock)
        self._excuse_blocked_lanes()

    def open_lanes(self):
        limit, _ = self._concurrency()
        full = len(self.in_state("active")) >= limit or self.starts.total() >= self.rate
        if self.paused or full:
            return []
        return [lane for lane, jobs in self.lanes.items() if jobs and not self._blocked(lane[1])]

    def _concurrency(self):
        limits = self.layers.get("override") or self.layers.get("declared")
        if limits is None:
            return inf, inf
        return limits.limit.concurrency or inf, limits.group_limit.concurrency or inf

    def _blocked(self, group):
        running = sum(job.group == group for job in self.in_state("active"))
        return group and (
            running >= self._concurrency()[1] or self.starts[group] >= self.group_rate
        )

    def _excuse_blocked_lanes(self):
        for lane, (earliest, _) in self.turns.items():
            if self._blocked(lane[1]):
                self.turns[lane] = (earliest, inf)

    def _move(self, job, state, soon=False):
        if job.state == "waiting":
            self.lanes[job.lane].remove(job)
        job.state, job.soon, job.token, job.entered = state, soon, None, next(self._clock)

    def _line_up(self, job, moment, place):
        self._move(job, "waiting")
        if not self.lanes[job.lane]:
            self.turns[job.lane] = (moment, moment)
        self.lanes[job.lane] = place(self.lanes[job.lane])
        self._excuse_blocked_lanes()

    def _delay(self, job, delay, moment):
        if delay:
            self._move(job, "scheduled", delay == SOON)
        else:
            self._line_up(job, moment, lambda lane: [*lane, job])

    def _to_front(self, jobs):
        for job in reversed(jobs):
            self._line_up(job, self._now, lambda lane, job=job: [job, *lane])

    def _settle(self, outcomes):
        rejected, released = [], []
        for outcome in outcomes:
            if not self.holds(outcome.id, outcome.token):
                rejected.append(outcome.id)
                continue
            job, verdict = self.jobs[outcome.id], outcome.verdict
            if outcome.error:
                self._blame(job, outcome.error)
            job.attempts -= outcome.refund
            job.note = outcome.note
            if verdict in ("complete", "fail"):
                state = "completed" if verdict == "complete" else "failed"
                self._move(job, state, outcome.keep == SOON)
                job.result = outcome.result
                self.history[state] += 1
            elif verdict == "release":
                released.append(job)
            else:
                self.history["retried"] += not outcome.refund
                if verdict == "retry":
                    self._delay(job, outcome.delay, self._now)
                else:
                    self._line_up(
                        job, self._now, lambda lane, j=job, o=outcome: requeued(lane, j, o.offset)
                    )
        self._to_front(released)
        return rejected

    def _tidy(self, overdue):
        overdue.sort(key=lambda job: job.entered)
        expired = [job for job in overdue if job.state == "active"]
        for job in expired:
            self._blame(job, LOCK_EXPIRED)
        self._to_front(expired)
        for job in overdue:
            if job.state == "scheduled":
                self._delay(job, 0, self._now)

    def _blame(self, job, failure):
        job.errors = [*job.errors, (job.attempts, failure.type)][-MAX_ERRORS:]

    def _take(self, job, request):
        lanes = self.open_lanes()
        assert job.state == "waiting", f"{job.id} was claimed while {job.state}"
        assert job.lane in lanes, f"{job.id} was claimed past a pause or a limit"
        assert job is self.lanes[job.lane][0], f"{job.id} jumped its lane"
        assert job.priority == max(lanes)[0], f"{job.id} went before a higher priority"
        for lane in lanes:
            earlier = self.turns[lane][1] < self.turns[job.lane][0]
            assert not (earlier and lane[0] == job.priority), f"{job.id} took the turn of {lane}"
        self._move(job, "active", request.lease == SOON)
        job.token = request.token
        job.attempts += 1
        self.starts[job.group] += 1
        self.turns[job.lane] = (job.entered, job.entered)
        self._excuse_blocked_lanes()

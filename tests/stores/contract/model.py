"""The store contract for one queue, as plain lists.

Time has two values here: a duration is either `SOON`, and over by the next step, or outlasts the
test; a job that expires has either expired already, or never does. The contract leaves the order of
lanes open in two cases, when several join in one step and when one returns from its limit, so the
model checks a claim instead of predicting it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count
from math import inf

from asyncqueue.stores.contract.store import EXPIRED, LOCK_EXPIRED, MAX_ERRORS, SUPERSEDED
from asyncqueue.values.model import STATES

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
    expired: bool = False
    key: str | None = None
    started: bool = False
    postponed: bool = False
    """A debounce or a delay has put it off for longer than the test."""
    retrying: bool = False
    """It is waiting out a retry that a successor supersedes."""
    sequence: str | None = None
    held_back: bool = False
    """It is scheduled until its key, its turn or its id is free."""
    brief: bool = False
    """Its retention is SOON, once that begins."""

    @property
    def lane(self):
        return self.priority, self.group


@dataclass(eq=False)
class RevokedLock:
    job: Job
    soon: bool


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
        self.sequences = defaultdict(list)
        self.revoked = {}
        """By (id, token)."""
        self._clock = count()
        self._interrupted = set()
        """Lanes that lost a job in this step, and may have been refilled before they closed."""

    def in_state(self, state):
        return sorted((j for j in self.jobs.values() if j.state == state), key=lambda j: j.entered)

    def add(self, new):
        if old := self.jobs.get(new.id):
            outlived = old.soon and old.state not in UNFINISHED
            if old.meta == new.meta or not outlived:
                return old.meta == new.meta
        job = Job(new.id, new.meta, new.payload, new.priority, new.group)
        job.expired = new.expires_at is not None
        if new.key:
            return self._trigger(job, new.key)
        self.jobs[new.id] = job
        if new.sequence:
            job.sequence, job.postponed = new.sequence, bool(new.delay)
            self.sequences[job.sequence].append(job)
            self._make_pending(job, next(self._clock))
            return True
        self._delay(job, new.delay if new.at is None else 0, next(self._clock))
        return True

    def holder(self, key, *, started):
        """The key's running job, or else its pending one."""
        jobs = [j for j in self.jobs.values() if key and j.key == key and j.state in UNFINISHED]
        found = [job for job in jobs if job.started == started]
        assert len(found) <= 1
        return found[0] if found else None

    def expiring(self):
        return [job for job in self.jobs.values() if job.expired and job.state in UNFINISHED]

    def exchange(self, request, claimed):
        """Apply an exchange, check that it may have claimed these ids, and return the rejected."""
        # What this exchange makes SOON isn't over until the next one.
        overdue = [(job, job.entered) for job in self.jobs.values() if job.soon]
        rejected = self._settle(request.outcomes)
        self.revoked = {name: lock for name, lock in self.revoked.items() if not lock.soon}
        self._promote([job for job, entered in overdue if job.entered == entered])
        for id in claimed:
            self._take(self.jobs[id], request)
        assert len(claimed) <= request.count
        assert len(claimed) == request.count or not self.open_lanes(), "a ready job was left"
        return rejected

    def holds(self, id, token):
        return id in self.jobs and self.jobs[id].token == token

    def change(self, action, ids, only, keep):
        fits = {"cancel": UNFINISHED, "retry": ("failed", "cancelled", "scheduled")}
        if only == "completed":
            fits["retry"] = STATES
        jobs = [self.jobs[id] for id in ids if id in self.jobs]
        jobs = [j for j in jobs if only in (None, j.state) and j.state in fits.get(action, STATES)]
        if action == "retry":
            return sum(map(self._retry, jobs))
        if action == "skip":
            jobs = [job for job in jobs if self.blocks_sequence(job)]
        for job in jobs:
            if job.state == "active":
                self._revoke(job)
            if action == "skip":
                self._leave_sequence(job)
                job.soon = job.brief
            else:
                self._move(job, "cancelled", keep == SOON)
            if action == "delete":
                del self.jobs[job.id]
        self._release_successors()
        return len(jobs)

    def blocks_sequence(self, job):
        return job.state == "failed" and job in self.sequences[job.sequence]

    def waits_for_revoked_lock(self, job):
        return any(
            lock.job.id == job.id
            or (job.key and job.key == lock.job.key)
            or (job.sequence and job.sequence == lock.job.sequence)
            for lock in self.revoked.values()
        )

    def prune(self):
        for job in self.expiring():
            self._cancel(job, EXPIRED)
        self._release_successors()
        spent = [j for j in self.jobs.values() if j.soon and j.state not in UNFINISHED]
        for job in spent:
            del self.jobs[job.id]
        return len(spent)

    def begin_step(self):
        self._now = next(self._clock)
        self._interrupted.clear()
        self._excuse_blocked_lanes()

    def open_lanes(self):
        limit, _ = self._concurrency()
        full = len(self._running()) >= limit or self.starts.total() >= self.rate
        if self.paused or full:
            return []
        return [lane for lane, jobs in self.lanes.items() if jobs and not self._blocked(lane[1])]

    def _trigger(self, job, key):
        job.key, job.postponed = key.name, bool(key.debounce)
        pending, running = (self.holder(key.name, started=started) for started in (False, True))
        if pending and pending.expired:
            self._cancel(pending, EXPIRED)
        elif pending:
            pending.payload, pending.meta = job.payload, job.meta
            if pending.postponed or job.postponed or job.priority > pending.priority:
                self._move(pending, "scheduled")
                pending.postponed = job.postponed
                pending.priority = max(job.priority, pending.priority)
                self._make_pending(pending, next(self._clock))
            return pending.id
        if running and running.retrying:
            self._cancel(running, SUPERSEDED)
        self.jobs[job.id] = job
        self._make_pending(job, next(self._clock))
        return True

    def _make_pending(self, job, moment):
        job.held_back = bool(
            self.holder(job.key, started=True)
            or (job.sequence and self.sequences[job.sequence][0] is not job)
            or self.waits_for_revoked_lock(job)
        )
        self._delay(job, inf if job.held_back or job.postponed else 0, moment)

    def _running(self):
        return self.in_state("active") + [lock.job for lock in self.revoked.values()]

    def _revoke(self, job):
        self.revoked[job.id, job.token] = RevokedLock(job, job.soon)

    def _leave_sequence(self, job):
        if job in self.sequences[job.sequence]:
            self.sequences[job.sequence].remove(job)

    def _release_successors(self):
        for job in self.in_state("scheduled"):
            if job.held_back:
                self._make_pending(job, self._now)

    def _retry(self, job):
        if job.state == "scheduled":
            if job.held_back:
                return False
            job.postponed = False
            self._delay(job, 0, self._now)
        elif self.holder(job.key, started=False):
            return False
        else:
            job.attempts, job.note, job.result = 0, "", b""
            if job.sequence and not self.blocks_sequence(job):
                self.sequences[job.sequence].append(job)
            job.expired = job.started = job.postponed = job.retrying = False
            self._make_pending(job, self._now)
        return True

    def _cancel(self, job, failure):
        self._blame(job, failure)
        self._move(job, "cancelled")

    def _concurrency(self):
        limits = self.layers.get("override") or self.layers.get("declared")
        if limits is None:
            return inf, inf
        return limits.limit.concurrency or inf, limits.group_limit.concurrency or inf

    def _blocked(self, group):
        running = sum(job.group == group for job in self._running())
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
            if job.key or job.sequence or state == "cancelled":
                self._interrupted.add(job.lane)
        job.state, job.soon, job.token, job.entered = state, soon, None, next(self._clock)
        if state in ("completed", "cancelled"):
            self._leave_sequence(job)
        elif self.blocks_sequence(job):
            job.brief, job.soon = soon, False

    def _line_up(self, job, moment, place):
        self._move(job, "waiting")
        if not self.lanes[job.lane]:
            earliest = self.turns[job.lane][0] if job.lane in self._interrupted else moment
            self.turns[job.lane] = (earliest, moment)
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
                if not outcome.still_running:
                    self.revoked.pop((outcome.id, outcome.token), None)
                continue
            job, verdict = self.jobs[outcome.id], outcome.verdict
            if outcome.error:
                self._blame(job, outcome.error)
            job.attempts -= outcome.refund
            job.note = outcome.note
            if outcome.still_running:
                self._revoke(job)
            if verdict in ("complete", "fail"):
                state = "completed" if verdict == "complete" else "failed"
                self._move(job, state, outcome.keep == SOON)
                job.result = outcome.result
                self.history[state] += 1
            elif verdict == "release":
                released.append(job)
            else:
                self.history["retried"] += not outcome.refund
                job.retrying = not outcome.refund
                if job.retrying and self.holder(job.key, started=False):
                    self._cancel(job, SUPERSEDED)
                elif verdict == "retry":
                    self._delay(job, outcome.delay, self._now)
                else:
                    self._line_up(
                        job, self._now, lambda lane, j=job, o=outcome: requeued(lane, j, o.offset)
                    )
        self._to_front(released)
        self._release_successors()
        return rejected

    def _promote(self, overdue):
        for job in self.expiring():
            self._cancel(job, EXPIRED)
        self._release_successors()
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
        job.started, job.retrying = True, False
        self.starts[job.group] += 1
        self.turns[job.lane] = (job.entered, job.entered)
        self._excuse_blocked_lanes()

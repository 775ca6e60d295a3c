"""Holds what the processes wrote down against the store, and against itself, job by job."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from asyncqueue.stores.contract.store import LOCK_EXPIRED
from asyncqueue.values.model import CRASHED
from scripts.chaos_kit import flows, records, workload
from scripts.chaos_kit.plan import STORE

LOST = "lost"
STUCK = "stuck"
TWICE = "run or settled after an accepted outcome"
UNEXPLAINED = "repeated with no fault to explain it"
WRONG = "stored differently from the records"
BYSTANDER = "dead letters that a neighbour caused"
OVERCHARGED = "jobs that one neighbour cost more than one attempt"
UNBLAMED = "poison jobs that were not named as the cause"
PROBLEMS = (LOST, STUCK, TWICE, UNEXPLAINED, WRONG, BYSTANDER, OVERCHARGED, UNBLAMED)

_FINAL = ("completed", "failed")
_CRASHES = (LOCK_EXPIRED.type, CRASHED)
_CAUSES = {"poison": {CRASHED}, "contained": {"ProcessDied", "TimeoutError", *_CRASHES}}


class End(NamedTuple):
    """What the store says of a job."""

    task: str
    state: str
    result: object = None
    error: str | None = None
    """The type of its last error."""
    attempts: int = 1


@dataclass
class Verdict:
    counts: Counter = field(default_factory=Counter)
    problems: dict = field(default_factory=lambda: defaultdict(list))


class Faults:
    """When each process was ended, poisoned or hindered."""

    def __init__(self, found):
        self._target = {each.pid: each.target for each in found[records.Spawned]}
        self.ended = {each.pid: each.at for each in reversed(found[records.Ended])}
        self.poisoned = {each.pid: each.at for each in reversed(found[records.Poisoned])}
        self._poison = {each.pid: each.job for each in reversed(found[records.Poisoned])}
        self._hindered = defaultdict(list)
        for each in found[records.Hindered]:
            self._hindered[each.target].append(each)

    def gone_at(self, pid):
        return min(self.ended.get(pid, math.inf), self.poisoned.get(pid, math.inf))

    def killer_of(self, pid):
        """The poison job that ended a process, if that is what ended it."""
        return self._poison[pid] if self.gone_at(pid) == self.poisoned.get(pid) else None

    def hindrance(self, pid, began, ended):
        """Seconds of a span in which a process, or with None every one, was kept from the store."""
        return sum(
            max(0, min(each.ended, ended) - max(each.began, began))
            for each in (*self._hindered[STORE], *self._hindered[self._target.get(pid)])
        )

    def was_long_hindered(self, pid, began, ended, lease):
        return self.hindrance(pid, began, ended) >= lease / 3

    def could_lose_lock(self, pid, began, ended, lease):
        """It died by the span's end, or was kept from the store for much of a lease."""
        return self.gone_at(pid) < ended or self.was_long_hindered(pid, began, ended, lease)


class Audit:
    def __init__(self, found, lease):
        self.lease = lease
        self.faults = Faults(found)
        self.runs = defaultdict(list)
        """Each job's runs, in the order of their claims."""
        for run in sorted(found[records.Started], key=lambda run: run.claimed):
            self.runs[run.job].append(run)
        self._outcomes = {(each.job, each.token): each.outcome for each in found[records.Settled]}

    def outcome(self, run):
        """What the worker heard from the store, if it lived to hear it."""
        return self._outcomes.get((run.job, run.token))

    def judge(self, ends):
        """`ends` has each job's id with its `End`, or with None if the store lacks it."""
        verdict = Verdict()
        for job, end in ends.items():
            runs = self.runs.get(job, [])
            verdict.counts["runs"] += len(runs)
            found = {*self._check_end(job, end, runs, verdict)}
            found.update(self._check_repeats(end, runs, verdict))
            if len(runs) > 2 and end and end.task not in _CAUSES and self._overcharged(end, runs):
                found.add(OVERCHARGED)
            for problem in found:
                story = [(*run[1:], self.outcome(run)) for run in runs]
                verdict.problems[problem].append(f"job {job}: {end}, {story}")
        return verdict

    def _check_end(self, job, end, runs, verdict):
        if end is None:
            yield LOST
        elif end.task in _CAUSES:
            verdict.counts["poison jobs"] += 1
            if end.state != "failed":
                yield STUCK
            elif end.error not in _CAUSES[end.task]:
                yield UNBLAMED
        elif end.state == "cancelled" and (end.task == "saga" or end.error == "Superseded"):
            return
        elif end.state not in _FINAL:
            yield STUCK
        elif end.state == "failed" and end.error in _CRASHES:
            if self._attempts_lost_to_faults(runs) < workload.work.retry.attempts:
                yield BYSTANDER
            else:
                verdict.counts["dead letters because faults used up their attempts"] += 1
        elif not runs:
            yield LOST
        elif self.outcome(runs[-1]) not in (end.state, None):
            yield WRONG
        elif end.state == "failed":
            if end.error != "Fail":
                yield WRONG
        elif end.task != "part" and end.result != _result_of(job, end.task, runs[-1]):
            yield WRONG

    def _attempts_lost_to_faults(self, runs):
        """Planned failures, and runs that were cut short by something other than a poison job."""
        return sum(
            self.outcome(run) in ("retried", "lost")
            or (self.outcome(run) is None and not self.faults.killer_of(run.pid))
            for run in runs
        )

    def _overcharged(self, end, runs):
        killers = {self.faults.killer_of(run.pid) for run in runs if not self.outcome(run)} - {None}
        return killers and end.attempts > 1 + self._attempts_lost_to_faults(runs) + len(killers)

    def _check_repeats(self, end, runs, verdict):
        for run, again in pairwise(runs):
            outcome, gone_at = self.outcome(run), self.faults.gone_at(run.pid)
            unheard = outcome is None and gone_at < math.inf
            if outcome in (*_FINAL, "cancelled") or run.token == again.token:
                yield TWICE
            elif run.retries and (outcome in ("retried", "suspended", "snoozed") or unheard):
                verdict.counts["planned retries and resumptions"] += 1
            elif (
                (outcome == "released" and gone_at < again.claimed)
                or (outcome == "retried" and self._missed_the_limiter(end, run, again))
                or self._lost_its_lock(run, again)
            ):
                verdict.counts["repeats explained by a fault"] += 1
            else:
                yield UNEXPLAINED

    def _lost_its_lock(self, run, again):
        if again.claimed - run.claimed < self.lease - 0.001:
            return False
        return self.faults.could_lose_lock(run.pid, run.claimed, again.claimed, self.lease)

    def _missed_the_limiter(self, end, run, again):
        """A handler that can't reach the store for its share fails, though its lock may last."""
        if end is None or (end.task, end.error) != ("metered", "StoreUnavailable"):
            return False
        return self.faults.was_long_hindered(run.pid, run.claimed, again.claimed, self.lease)


def _result_of(job, task, last_run):
    return flows.result_of_flow(int(job)) if task == "flow" else last_run.token

"""Holds the ledger, which the processes kept outside the store, against the store and itself."""

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from asyncqueue import App, JobNotFound
from scripts.chaos_kit.workload import QUEUES, queue_of, work

FINAL = ("completed", "failed")
LOST, STUCK, TWICE, UNEXPLAINED, WRONG = PROBLEMS = (
    "lost",
    "stuck",
    "run or settled after an accepted outcome",
    "repeated with no fault to explain it",
    "stored differently from the ledger",
)


@dataclass
class Run:
    token: str
    pid: int
    claimed: float
    retries: bool
    outcome: str | None = None
    """What the worker heard from the store, if it lived to hear it."""


@dataclass
class Verdict:
    acknowledged: int = 0
    runs: int = 0
    planned_repeats: int = 0
    fault_repeats: int = 0
    out_of_attempts: int = 0
    problems: dict = field(default_factory=lambda: {problem: [] for problem in PROBLEMS})


async def await_calm(url, patience):
    """Wait until no job is pending, or the count of finished ones has stood still too long."""
    loop, finished = asyncio.get_running_loop(), -1
    async with App(url) as app:
        while True:
            counts = [await app.queue(name).counts() for name in QUEUES]
            now_finished = sum(each[state] for each in counts for state in FINAL)
            if now_finished > finished:
                finished, deadline = now_finished, loop.time() + patience
            if finished == sum(sum(each.values()) for each in counts) or loop.time() > deadline:
                return
            await asyncio.sleep(0.2)


async def read_jobs(url, ids):
    """What the store says of each job, or None."""

    async def read(id):
        try:
            return await app.queue(queue_of(id)).job(id).info()
        except JobNotFound:
            return None

    async with App(url, store_timeout=60) as app:
        parts = [ids[first : first + 1000] for first in range(0, len(ids), 1000)]
        return [info for part in parts for info in await asyncio.gather(*map(read, part))]


class Audit:
    def __init__(self, ledger, lease):
        self.ids = sorted({str(n) for e in ledger.entries("acknowledged") for n in e["numbers"]})
        self._lease = lease
        self._target = {e["process"]: e["target"] for e in ledger.entries("spawned")}
        self._ended = {e["process"]: e["at"] for e in ledger.entries("ended")}
        self._hindered = ledger.entries("hindered")
        self._runs = defaultdict(dict)
        for e in ledger.entries("start"):
            run = Run(e["token"], e["pid"], e["claimed"], e["retries"])
            self._runs[e["id"]][run.token, e["at"]] = run
        for e in ledger.entries("outcome"):
            for run in self._runs[e["id"]].values():
                if run.token == e["token"]:
                    run.outcome = e["outcome"]

    def verdict(self, infos):
        verdict = Verdict(acknowledged=len(self.ids))
        for id, info in zip(self.ids, infos, strict=True):
            runs = sorted(self._runs[id].values(), key=lambda run: run.claimed)
            verdict.runs += len(runs)
            for problem in {*self._check_end(info, runs, verdict), *self._repeats(runs, verdict)}:
                verdict.problems[problem].append(f"job {id}: {info and info.state}, {runs}")
        return verdict

    def _check_end(self, info, runs, verdict):
        if info is None:
            yield LOST
        elif info.state not in FINAL:
            yield STUCK
        elif info.state == "failed" and info.errors[-1].type == "LockExpired":
            verdict.out_of_attempts += 1
            # The count can pass the limit: a fault may also hit the claim that would have failed
            # the job. Such a claim never calls the handler.
            charged = sum(run.outcome not in ("released", None) for run in runs)
            if not charged <= work.retry.attempts <= info.attempts == info.errors[-1].attempt:
                yield WRONG
        elif not runs:
            yield LOST
        elif runs[-1].outcome not in (info.state, None) or info.result not in (
            runs[-1].token,
            None,
        ):
            yield WRONG

    def _repeats(self, runs, verdict):
        for run, again in pairwise(runs):
            died = run.outcome is None and run.pid in self._ended
            if run.outcome in FINAL or run.token == again.token:
                yield TWICE
            elif run.retries and (run.outcome == "retried" or died):
                verdict.planned_repeats += 1
            elif self._handed_back(run, again) or self._lock_could_expire(run, again):
                verdict.fault_repeats += 1
            else:
                yield UNEXPLAINED

    def _handed_back(self, run, again):
        return run.outcome == "released" and self._ended.get(run.pid, math.inf) < again.claimed

    def _lock_could_expire(self, run, again):
        """A whole lease went by, and the worker died or was kept from Redis for much of one."""
        if again.claimed - run.claimed < self._lease - 0.001:
            return False
        hindered = sum(
            max(0, min(e["ended"], again.claimed) - max(e["began"], run.claimed))
            for e in self._hindered
            if e["target"] == self._target[run.pid]
        )
        return self._ended.get(run.pid, math.inf) < again.claimed or hindered >= self._lease / 3

"""What is stuck in a queue, and why. `status` and the dashboard both show this."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Queue, QueueInfo
from asyncqueue.api.schedules import ScheduleInfo, Schedules
from asyncqueue.operations import formats
from asyncqueue.operations.causes import Cause, group_by_cause
from asyncqueue.operations.formats import duration, plural
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values.model import GroupInfo, JobInfo, Sample, SequenceInfo, State

Level = Literal["error", "warning", "note"]

RECENT_MINUTES = 5
ERROR_SAMPLE = 2000
"""How many failed or retrying jobs it takes to say fairly which errors are commonest."""
_GLANCE = 50
_GROUPS = 100
_LISTED = 3
"""How many holds, sequences or schedules are named one by one."""
_SLOW = 5.0
"""Seconds of waiting from which a backlog is worth explaining."""
_LATE = 60.0
"""Seconds of waiting from which a backlog needs attention."""
_FAILING_ATTEMPTS = 5
"""It takes this many failed attempts, and none that completed, to call a queue failing."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Problem:
    label: str
    """A word or two that names it."""
    level: Level
    message: str
    state: State
    """The state of the jobs that it concerns."""
    reason: str | None = None
    """The part of the message that follows a count of those jobs, if it starts with one."""
    subject: str | None = None
    """What follows "the queue has", if that isn't a count of those jobs."""
    job: str | None = None
    group: str | None = None
    sequence: str | None = None
    """The sequence that `job` holds up."""
    causes: Sequence[Cause] | None = None
    """The errors behind it, if it is about jobs that failed."""
    sampled: int | None = None
    """How many jobs the causes were counted among, if there are more."""


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What was read of a queue, and what follows from it."""

    info: QueueInfo
    history: Sequence[Sample] = ()
    """The last `RECENT_MINUTES`."""
    groups: Sequence[GroupInfo] = ()
    """The largest backlogs first. The jobs that have no group are under an empty name."""
    active: Sequence[JobInfo] = ()
    scheduled: Sequence[JobInfo] = ()
    failed: Sequence[JobInfo] = ()
    """These three are samples: the longest running, the next due, and the latest to fail."""
    sequences: Sequence[SequenceInfo] = ()
    """The first few that are blocked."""
    schedules: Sequence[ScheduleInfo] = ()
    """Those whose latest run went wrong."""

    @cached_property
    def problems(self) -> list[Problem]:
        """What holds jobs up comes before what went wrong with them."""
        return [
            *self._stoppages(),
            *self._blocked_sequences(),
            *self._backlog(),
            *self._waits(),
            *self._failing_schedules(),
            *self._failures(),
        ]

    @property
    def headline(self) -> Problem | None:
        """The problem that best describes the queue now. Failed jobs are about its past."""
        current = (each for each in self.problems if each.state != "failed")
        return next((each for each in current if each.level != "note"), None)

    @property
    def status(self) -> tuple[Level | Literal["ok"], str]:
        """The queue in a word or two."""
        counts = self.info.counts
        if problem := self.headline:
            return problem.level, problem.label
        if counts["active"] or counts["waiting"]:
            return "ok", "Running"
        if self.retry_causes:
            return "note", "Retrying"
        return ("error", "Failed jobs") if counts["failed"] else ("note", "Idle")

    @property
    def backlogs(self) -> list[GroupInfo]:
        return [group for group in self.groups if group.name and group.waiting]

    @cached_property
    def failed_causes(self) -> list[Cause]:
        return group_by_cause(self.failed)

    @cached_property
    def retry_causes(self) -> list[Cause]:
        return group_by_cause(job for job in self.scheduled if job.waiting_for is None)

    @property
    def retryable(self) -> bool:
        """Whether there are dead letters besides those that crashed a worker."""
        crashes = sum(cause.count for cause in self.failed_causes if cause.crashed)
        return self.info.counts["failed"] > crashes

    @property
    def per_minute(self) -> dict[str, float]:
        # A queue that woke a minute ago isn't averaged over five.
        first = self.history[0].at if self.history else self.info.at
        minutes = max(1, (self.info.at - first).total_seconds() / 60)
        return {
            outcome: round(self._recent(outcome) / minutes, 1)
            for outcome in ("completed", "retried", "failed")
        }

    def _recent(self, outcome: str) -> int:
        return sum(getattr(sample, outcome) for sample in self.history)

    def _stoppages(self) -> Iterator[Problem]:
        info, counts = self.info, self.info.counts
        states: tuple[State, ...] = ("waiting", "active", "scheduled")
        state: State = next((each for each in states if counts[each]), "waiting")
        unfinished = sum(counts[each] for each in states)
        if info.paused:
            how = "paused"
            if info.paused_until:
                left = duration((info.paused_until - info.at).total_seconds())
                how = f"paused or on hold for another {left}"
            message = f"{how}, with {plural(counts['waiting'], 'job')} waiting"
            yield Problem(label="Paused", level="warning", message=message, state=state)
        if not info.workers:
            # With no worker, nothing reclaims an active job or promotes a scheduled one either.
            if unfinished:
                message = f"no worker serves it, and it has {plural(unfinished, 'unfinished job')}"
                yield Problem(label="No worker", level="error", message=message, state=state)
            return
        for wait in dict.fromkeys(wait for worker in info.workers for wait in worker.stuck_waits):
            yield Problem(label="Deadlocked", level="error", message=wait, state="active")
        live = {worker.id for worker in info.workers}
        if orphans := sum(job.worker not in live for job in self.active):
            least = "at least " if counts["active"] > len(self.active) else ""
            jobs = plural(orphans, "job")
            message = f"{least}{jobs} locked by a worker that is gone, until the lease ends"
            yield Problem(label="Orphaned", level="note", message=message, state="active")
        errors = self._recent("retried") + self._recent("failed")
        if unfinished and errors >= _FAILING_ATTEMPTS and not self._recent("completed"):
            message = f"all {errors:,} attempts of the last {RECENT_MINUTES} minutes failed"
            yield Problem(label="Failing", level="error", message=message, state=state)

    def _blocked_sequences(self) -> Iterator[Problem]:
        errors = {job.id: job.error for job in self.failed}
        for sequence in self.sequences:
            why = f" ({formats.first_line(error)})" if (error := errors.get(sequence.job)) else ""
            yield Problem(
                label="Blocked",
                level="error",
                message=f"job {sequence.job} has failed{why}, and holds up the sequence "
                f"{sequence.name!r} with {plural(sequence.behind, 'job')} waiting",
                subject="a blocked sequence",
                state="scheduled",
                job=sequence.job,
                sequence=sequence.name,
            )
        if (others := self.info.blocked_sequences - len(self.sequences)) > 0:
            subject = plural(others, "other blocked sequence")
            message = f"{subject}; a failed job holds up each"
            yield Problem(
                label="Blocked", level="error", message=message, subject=subject, state="failed"
            )

    def _failing_schedules(self) -> Iterator[Problem]:
        for schedule in self.schedules[:_LISTED]:
            assert schedule.error is not None
            yield Problem(
                label="Schedule failing",
                level="error",
                message=f"the latest run of the schedule {schedule.id!r} failed: "
                f"{formats.first_line(schedule.error)}",
                subject="a failing schedule",
                state="scheduled",
                job=schedule.error_job,
            )
        if others := len(self.schedules[_LISTED:]):
            subject = plural(others, "other failing schedule")
            yield Problem(
                label="Schedule failing",
                level="error",
                message=subject,
                subject=subject,
                state="failed",
            )

    def _backlog(self) -> Iterator[Problem]:
        info, age = self.info, self.info.oldest_age or 0
        if info.paused or not info.workers or not info.counts["waiting"] or age < _SLOW:
            return
        label, why = self._backlog_reason()
        reason = f"the oldest for {duration(age)}: {why}"
        yield Problem(
            label=label,
            level="warning" if age >= _LATE else "note",
            message=f"{plural(info.counts['waiting'], 'job')} waiting, {reason}",
            reason=reason,
            state="waiting",
        )
        for job in self.active[:1]:
            ran = (info.at - (job.started_at or info.at)).total_seconds()
            if ran >= _SLOW:
                message = f"job {job.id} ({job.task}) has been running for {duration(ran)}"
                yield Problem(
                    label="Long job", level="note", message=message, state="active", job=job.id
                )

    def _backlog_reason(self) -> tuple[str, str]:
        info, active = self.info, self.info.counts["active"]
        slots = sum(worker.concurrency for worker in info.workers)
        if sum(each.waiting for each in self.groups if each.held_until) >= info.counts["waiting"]:
            return "On hold", "their groups are on hold"
        if info.limit.concurrency and active >= info.limit.concurrency:
            return "At limit", f"it is at its limit of {info.limit.concurrency:,} at once"
        if active >= slots:
            if slots == 1:
                return "Behind", "its worker's one slot is busy"
            return "Behind", f"its workers' {slots:,} slots are busy"
        limits = [f"it is limited to {info.limit.rate}"] if info.limit.rate else []
        if each_group := formats.limit(info.group_limit):
            limits.append(f"each group is limited to {each_group}")
        if limits:
            return "Limited", ", and ".join(limits)
        if any(len(worker.queues) > 1 for worker in info.workers):
            return "Behind", "its workers are shared with other queues"
        return "Behind", "its workers aren't keeping up"

    def _waits(self) -> Iterator[Problem]:
        info = self.info
        holds = [(group, group.held_until) for group in self.groups if group.held_until]
        for group, until in holds[:_LISTED]:
            who = f"group {group.name!r} is" if group.name else "the jobs without a group are"
            left = duration((until - info.at).total_seconds())
            yield Problem(
                label="On hold",
                level="note",
                message=f"{who} on hold for another {left}, with {group.waiting:,} waiting",
                state="waiting",
                group=group.name or None,
            )
        if others := len(holds[_LISTED:]):
            message = f"{plural(others, 'other group')} on hold"
            yield Problem(label="On hold", level="note", message=message, state="waiting")
        if info.behind_key:
            message = f"{plural(info.behind_key, 'job')} waiting for a running job of the same key"
            yield Problem(label="Behind a key", level="note", message=message, state="scheduled")
        if info.behind_sequence and not info.blocked_sequences:
            message = f"{plural(info.behind_sequence, 'job')} waiting for a turn in a sequence"
            yield Problem(label="In sequence", level="note", message=message, state="scheduled")

    def _failures(self) -> Iterator[Problem]:
        counts = self.info.counts
        if retrying := sum(cause.count for cause in self.retry_causes):
            least = "at least " if counts["scheduled"] > len(self.scheduled) else ""
            # A few retries among many successes are a queue's ordinary life.
            ordinary = self._recent("completed") > max(retrying, self._recent("retried"))
            yield Problem(
                label="Retrying",
                level="note" if ordinary else "warning",
                message=f"{least}{plural(retrying, 'job')} waiting to be retried",
                state="scheduled",
                causes=self.retry_causes,
            )
        for cause in self.failed_causes:
            if cause.crashed:
                job, others = cause.example, cause.count - 1
                also = f" and {plural(others, 'other')}" if others else ""
                yield Problem(
                    label="Crashed",
                    level="error",
                    message=f"job {job.id} ({job.task}){also} crashed the workers that ran "
                    f"{'them' if others else 'it'}; fix the task, or give it isolate=True, "
                    "before a retry",
                    subject="a job that crashes workers",
                    state="failed",
                    job=job.id,
                )
        if counts["failed"]:
            yield Problem(
                label="Failed",
                level="error",
                message=plural(counts["failed"], "failed job"),
                state="failed",
                causes=self.failed_causes,
                sampled=len(self.failed) if len(self.failed) < counts["failed"] else None,
            )


async def diagnose_queue(app: App, queue: Queue, *, thorough: bool = True) -> Diagnosis:
    """Reads a bounded number of jobs, whatever the queue's size.

    Unless `thorough`, that is too few to rank the errors, though enough to find each problem.
    """
    info = await queue.info()

    async def sample(state: State, most: int) -> list[JobInfo]:
        jobs: list[JobInfo] = []
        cursor, limit = "" if info.counts[state] else None, _GLANCE
        while cursor is not None and limit > 0:
            page = await queue.page(state, cursor=cursor, limit=limit, reverse=state == "failed")
            jobs += page.jobs
            cursor, limit = page.cursor, min(most - len(jobs), BATCH)
            if not any(job.error for job in page.jobs):
                break
        return jobs

    most = ERROR_SAMPLE if thorough else _GLANCE
    scheduled, failed = await sample("scheduled", most), await sample("failed", most)
    # A queue may have thousands of schedules, and none is failing unless some job is.
    troubled = failed or any(job.error for job in scheduled)
    schedules = await Schedules(state_of(app).client, queue.name).describe() if troubled else ()
    unstarted = info.counts["waiting"] or info.counts["scheduled"]
    return Diagnosis(
        info=info,
        history=await queue.history(minutes=RECENT_MINUTES),
        groups=await queue.groups(limit=_GROUPS) if unstarted else (),
        active=await sample("active", _GLANCE),
        scheduled=scheduled,
        failed=failed,
        sequences=await queue.blocked_sequences(limit=_LISTED) if info.blocked_sequences else (),
        schedules=[schedule for schedule in schedules if schedule.error],
    )

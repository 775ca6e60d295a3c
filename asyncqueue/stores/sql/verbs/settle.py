"""Applying the outcomes of attempts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncqueue.logs import log
from asyncqueue.stores.contract.records import Exchange, Failure, NewJob, Outcome
from asyncqueue.stores.sql.schema.rows import JobRow
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs import adding, journal_reading, keys, limits, staged, stats
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.stores.sql.verbs.sequences import Sequences

Accepted = Sequence[tuple[JobRow, Outcome]]

_FINAL_STATES = {"complete": "completed", "fail": "failed", "cancel": "cancelled"}


async def settle(locked: LockedQueue, request: Exchange) -> list[str]:
    """Returns the ids of the outcomes that were rejected."""
    if not request.outcomes:
        return []
    tokens = {each.id: each.token for each in request.outcomes}
    if all(each.verdict == "complete" for each in request.outcomes):
        jobs = await locked.jobs_to_complete(tokens)
    else:
        jobs = await locked.jobs(list(tokens))
    accepted: list[tuple[JobRow, Outcome]] = []
    rejected = []
    for outcome in request.outcomes:
        job = jobs.get(outcome.id)
        if job is None or job.locked_by != outcome.token:
            rejected.append(outcome.id)
            if not outcome.still_running:
                locked.end_revoked_lock(outcome.id, outcome.token)
            continue
        del jobs[outcome.id]
        if reason := locked.db.dialect.refusal(outcome.result):
            # Refusing the exchange instead would hold up every other outcome for ever.
            error = Failure("InvalidResult", f"the result {reason}")
            accepted.append((job, replace(outcome, verdict="fail", error=error, keep=None)))
        else:
            accepted.append((job, outcome))
    if staging := [job for job, _ in accepted if job.tx_lock is not None]:
        running = [job for job, outcome in accepted if outcome.still_running]
        # A job whose handler's transaction is still open keeps its lock until that ends.
        undecided = await staged.conclude(locked, staging, still_running=running)
        rejected += [job.id for job in undecided]
        accepted = [(j, each) for j, each in accepted if j.state == "active" and j not in undecided]
    if accepted:
        stats.count(locked, [outcome for _, outcome in accepted])
        await _apply(locked, accepted, request.worker)
    if followups := [job for _, outcome in accepted for job in outcome.followups]:
        await _add_followups(locked, followups)
    return rejected


async def _apply(locked: LockedQueue, accepted: Accepted, worker: str) -> None:
    unfinished = [pair for pair in accepted if pair[1].verdict not in _FINAL_STATES]
    successors: dict[JobRow, JobRow] = {}
    satisfied: set[JobRow] = set()
    if unfinished:
        await locked.lanes.load(job.grp for job, _ in unfinished)
        await _start_holds(locked, unfinished)
        successors = await _successors(locked, unfinished)
        satisfied = await _satisfied(locked, unfinished)
    if running := [
        j for j, each in accepted if each.still_running and each.verdict in _FINAL_STATES
    ]:
        await locked.revoke(running)

    now = locked.now
    released: list[tuple[JobRow, dict[str, Any]]] = []
    for job, outcome in accepted:
        if outcome.error:
            locked.add_error(job, outcome.error)
        columns: dict[str, Any] = {"note": outcome.note.encode()}
        if outcome.refund:
            columns["attempts"] = max(0, job.attempts - 1)
        if outcome.verdict == "complete":
            locked.finish(job, "completed", outcome.keep, result=outcome.result, **columns)
        elif outcome.verdict in _FINAL_STATES:
            locked.finish(job, _FINAL_STATES[outcome.verdict], outcome.keep, **columns)
        elif outcome.verdict == "release":
            released.append((job, columns))
        elif job in successors:
            keys.supersede(locked, job, successors[job], **columns)
        elif outcome.verdict == "requeue":
            columns |= {"requeued_by": worker, "requeue_offset": outcome.offset}
            await locked.requeue(job, outcome.offset, ready_at=now, passed_at=None, **columns)
        elif outcome.verdict == "suspend" and outcome.suspension and job not in satisfied:
            locked.suspend(job, outcome.suspension, **columns)
        elif outcome.verdict == "retry" and outcome.delay > 0:
            locked.schedule(job, now + outcome.delay, ready_at=now + outcome.delay, **columns)
        else:
            locked.to_back(job, ready_at=now, **columns)
    for job, columns in reversed(released):
        locked.to_front(job, **columns)
    for job, outcome in unfinished:
        if job.start_by is not None and outcome.unstarted:
            locked.set_deadline(job, job.start_by)
        elif job.start_by is not None:
            locked.update(job, start_by=None)


async def _successors(locked: LockedQueue, accepted: Accepted) -> dict[JobRow, JobRow]:
    """For each retry that its key's pending job supersedes, that job. Other keyed retries are left
    so that a later job can supersede them."""
    retries = []
    for job, outcome in accepted:
        if job.key_name is not None and stats.is_retry(outcome) and not outcome.resumes:
            locked.update(job, keep_later=NEVER if outcome.keep is None else outcome.keep)
            retries.append(job)
    their_keys = await Sequences.of(locked, retries)
    their_keys.save()
    return {job: pending for job in retries if (pending := their_keys.pending(job))}


async def _satisfied(locked: LockedQueue, accepted: Accepted) -> set[JobRow]:
    """The jobs that already have what they ask to be suspended for."""
    waits = [(job, outcome.suspension) for job, outcome in accepted if outcome.suspension]
    lengths = await journal_reading.lengths(locked.db, {j.seq: list(w.wants) for j, w in waits})
    return {
        job
        for job, wait in waits
        if (wait.until is not None and wait.until <= locked.now)
        or any(lengths[job.seq][topic] >= length for topic, length in wait.wants.items())
    }


async def _start_holds(locked: LockedQueue, accepted: Accepted) -> None:
    groups: dict[str, int] = {}
    for job, outcome in accepted:
        if outcome.hold and outcome.verdict == "retry" and outcome.delay > 0:
            until = locked.now + outcome.delay
            if outcome.hold == "queue":
                locked.row.held_until = max(locked.row.held_until, until)
            else:
                groups[job.grp] = max(groups.get(job.grp, 0), until)
    await limits.hold_groups(locked, groups)


async def _add_followups(locked: LockedQueue, jobs: Sequence[NewJob]) -> None:
    fitting = []
    for job in jobs:
        if reason := locked.db.dialect.refusal(job.payload):
            # As with a result, refusing the exchange would hold up every other outcome for ever.
            log.error(f"a follow-up job was dropped: its payload {reason}", task=job.task)
        else:
            fitting.append(job)
    if fitting:
        await adding.add_locked(locked, fitting)

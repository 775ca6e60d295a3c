"""Applying the outcomes of attempts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncqueue.logs import log
from asyncqueue.stores.contract.records import Exchange, Failure, NewJob, Outcome
from asyncqueue.stores.contract.store import HISTORY_MINUTES
from asyncqueue.stores.sql.schema.encoding import Tally
from asyncqueue.stores.sql.schema.rows import JobRow
from asyncqueue.stores.sql.schema.tables import HISTORY
from asyncqueue.stores.sql.verbs import adding, journal_reading, keys, limits
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

Held = Sequence[tuple[JobRow, Outcome]]


async def settle(locked: LockedQueue, request: Exchange) -> list[str]:
    """Returns the ids of the outcomes that were rejected."""
    jobs = await locked.jobs([outcome.id for outcome in request.outcomes])
    held: list[tuple[JobRow, Outcome]] = []
    rejected = []
    for outcome in request.outcomes:
        job = jobs.pop(outcome.id, None)
        if job is None or job.token != outcome.token:
            rejected.append(outcome.id)
        elif reason := locked.db.dialect.refusal(outcome.result):
            # Refusing the exchange instead would hold up every other outcome for ever.
            error = Failure("InvalidResult", f"the result {reason}")
            held.append((job, replace(outcome, verdict="fail", error=error, keep=None)))
        else:
            held.append((job, outcome))
    if held:
        _count_in_history(locked, [outcome for _, outcome in held])
        await _apply(locked, held, request.worker)
    if followups := [job for _, outcome in held for job in outcome.followups]:
        await _add_followups(locked, followups)
    return rejected


def _is_retry(outcome: Outcome) -> bool:
    return outcome.verdict in ("retry", "requeue") and not outcome.refund


async def _apply(locked: LockedQueue, held: Held, worker: str) -> None:
    unfinished = [pair for pair in held if pair[1].verdict not in ("complete", "fail")]
    superseded: set[JobRow] = set()
    satisfied: set[JobRow] = set()
    if unfinished:
        await locked.lanes.load(job.grp for job, _ in unfinished)
        await _start_holds(locked, unfinished)
        superseded = await _superseded(locked, unfinished)
        satisfied = await _satisfied(locked, unfinished)

    now = locked.now
    released: list[tuple[JobRow, dict[str, Any]]] = []
    for job, outcome in held:
        if outcome.error:
            locked.add_error(job, outcome.error)
        columns: dict[str, Any] = {"note": outcome.note.encode()}
        if outcome.refund:
            columns["attempts"] = max(0, job.attempts - 1)
        if outcome.verdict == "complete":
            locked.finish(job, "completed", outcome.keep, result=outcome.result, **columns)
        elif outcome.verdict == "fail":
            locked.finish(job, "failed", outcome.keep, **columns)
        elif outcome.verdict == "release":
            released.append((job, columns))
        elif job in superseded:
            keys.supersede(locked, job, outcome.keep, **columns)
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


async def _superseded(locked: LockedQueue, held: Held) -> set[JobRow]:
    """The retries whose keys have a pending job. Other keyed ones are marked for a later one."""
    retries = []
    for job, outcome in held:
        if (extras := job.extras) and extras.key and not extras.has_journal and _is_retry(outcome):
            extras.retrying, extras.keep_if_superseded = True, outcome.keep
            locked.save_extras(job)
            retries.append(job)
    found = await keys.Keys.of(locked, retries)
    return {job for job in retries if found.row(job).pending}


async def _satisfied(locked: LockedQueue, held: Held) -> set[JobRow]:
    """The jobs that already have what they ask to be suspended for."""
    waits = [(job, outcome.suspension) for job, outcome in held if outcome.suspension]
    topics = [(job.seq, topic) for job, wait in waits for topic in wait.wants]
    lengths = await journal_reading.lengths(locked.db, topics)
    return {
        job
        for job, wait in waits
        if (wait.until is not None and wait.until <= locked.now)
        or any(lengths[job.seq, topic] >= length for topic, length in wait.wants.items())
    }


async def _start_holds(locked: LockedQueue, held: Held) -> None:
    groups: dict[str, int] = {}
    for job, outcome in held:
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


def _count_in_history(locked: LockedQueue, outcomes: Sequence[Outcome]) -> None:
    ended = [each for each in outcomes if each.verdict in ("complete", "fail") or _is_retry(each)]
    if not ended:
        return
    # The current minute is kept in the queue's row, which is written anyway.
    tally, minute = Tally.unpack(locked.row.tally), locked.now // 60_000
    if minute > tally.minute:
        oldest = minute - HISTORY_MINUTES
        locked.writes.execute(
            "DELETE FROM {history} WHERE queue_key = :key AND at_minute < :at", at=oldest
        )
        if tally.minute >= oldest:
            locked.writes.put(HISTORY, [{"at_minute": tally.minute, "tally": tally.pack()}])
        tally = Tally(minute)
    verdicts = [outcome.verdict for outcome in ended]
    tally.completed += verdicts.count("complete")
    tally.failed += verdicts.count("fail")
    tally.retried += verdicts.count("retry") + verdicts.count("requeue")
    tally.waited += sum(outcome.waited for outcome in ended)
    locked.row.tally = tally.pack()

"""A worker's verbs: the exchange, and the upkeep of its locks."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncqueue.stores.contract.records import Exchange, ExchangeResult, Failure, Outcome
from asyncqueue.stores.contract.store import BATCH, HISTORY_MINUTES, LOCK_EXPIRED
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import Tally, pack
from asyncqueue.stores.sql.schema.rows import JOB, JobRow
from asyncqueue.stores.sql.schema.tables import HISTORY, NEVER, WORKERS, key_of
from asyncqueue.stores.sql.verbs.claim import BODY, LOCKED_ROW_RETRY, Claimer, claimed
from asyncqueue.stores.sql.verbs.locked_queue import OPENING, LockedQueue

RECEIPT_TIME = 3_600_000
"""How long a silent worker's last exchange can still be replayed."""

Lock = tuple[str, str]

_OPEN = (
    f"SELECT {OPENING}, last_exchange, live_until, joined_in FROM (SELECT 1 AS one) AS one "
    "LEFT JOIN {workers} ON queue_key = :key AND id = :worker"
)
_SCHEDULED = "{jobs@timeline} WHERE queue_key = :key AND state = 'scheduled' AND state_at >= :due"
_LOCKED = "{jobs@locks} WHERE queue_key = :key AND locked_until >= :expiry"
_LOOK = (
    f"SELECT (SELECT state_at FROM {_SCHEDULED} ORDER BY state_at LIMIT 1), "
    f"(SELECT locked_until FROM {_LOCKED} ORDER BY locked_until LIMIT 1), "
    "(SELECT blocked_until FROM {lanes@blocked} WHERE queue_key = :key "
    "AND blocked_until >= :reopening ORDER BY blocked_until LIMIT 1), "
    "(SELECT due_at FROM {schedules@due} WHERE queue_key = :key AND due_at > :now "
    "ORDER BY due_at LIMIT 1), "
    "(SELECT due_at FROM {schedules@due} WHERE queue_key = :key AND due_at <= :now "
    "ORDER BY due_at DESC LIMIT 1), "
    "(SELECT COUNT(*) FROM {workers} WHERE queue_key = :key AND live_until > :now "
    "AND id <> :worker)"
)
EXPIRED = "{jobs@expiry} WHERE queue_key = :key AND expires_at <= :now ORDER BY expires_at"
SPENT = "{rates@spent} WHERE queue_key = :key AND spent_at <= :now ORDER BY spent_at"
_PRUNABLE = (
    f"SELECT (SELECT expires_at FROM {EXPIRED} LIMIT 1), (SELECT spent_at FROM {SPENT} LIMIT 1)"
)


async def exchange(db: Connection, queue: str, request: Exchange) -> ExchangeResult:
    locked = LockedQueue(db, queue)
    await locked.lock()
    [opening] = await locked.fetch(_OPEN, worker=request.worker)
    await locked.begin(opening[:3])
    last, live_until, joined_in = opening[3:]
    now, row = locked.now, locked.row
    answer = ExchangeResult(now)

    repeated = last is not None and request.sequence <= last
    if not repeated:
        await _settle(locked, request, answer)
    elif request.sequence == last:
        await _replay(locked, request, answer)
    untidy = await _tidy(locked)
    await locked.hand_on_slots()
    await locked.flush()

    next_schedule, peers = await _look(locked, request, answer)
    deadlines = [next_schedule, row.next_due]
    seqs: list[int] = []
    if row.waiting and not row.paused:
        claimer = Claimer(locked, request, answer, alone=not peers)
        await claimer.run(0 if repeated else request.count)
        deadlines += [claimer.look_again_at, row.next_reopening]
        seqs = claimer.seqs
    # A lock that tidying had to skip is in a row that somebody holds: no use hurrying back.
    skipped = row.next_expiry <= now and not untidy
    deadline = min(*deadlines, now + LOCKED_ROW_RETRY if skipped else row.next_expiry)
    answer.wait = None if deadline == NEVER else max(0, deadline - now)
    answer.backlog = row.waiting > 0 and not row.paused
    answer.more |= not row.paused and (locked.inbox_pending or deadline <= now)

    record: dict[str, Any] = {}
    # An exchange that changes nothing needs no receipt, and so costs no write. A replay
    # does, since its original may yet arrive, and claim jobs that nobody would run.
    changed = request.outcomes or seqs or request.presence or request.leaving
    if not repeated and (changed or request.replay):
        record |= {"last_exchange": request.sequence, "receipt": pack([answer.rejected, seqs])}
    if presence := request.presence:
        answer.joined = (live_until or 0) <= now or joined_in == request.sequence
        answer.peers = peers + (not request.leaving)
        [stale] = await locked.fetch(_PRUNABLE, now=now)
        answer.prunable = tuple(stale) != (None, None)
        record |= {"seen_at": now, "live_until": now + presence.ttl, "info": presence.info}
        if answer.joined:
            record["joined_in"] = request.sequence
            forget_workers(locked, but=request.worker)
    if request.leaving:
        record["live_until"] = 0
        locked.wake = True
    if record:
        locked.writes.put(
            WORKERS, [{"id": request.worker, "keep_until": now + RECEIPT_TIME, **record}]
        )
    await locked.close(request.worker)
    return answer


def forget_workers(locked: LockedQueue, but: str = "") -> None:
    locked.writes.execute(
        "DELETE FROM {workers} WHERE queue_key = :key AND id <> :but AND keep_until <= :now "
        "AND COALESCE(live_until, 0) <= :now",
        but=but,
        now=locked.now,
    )


async def _settle(locked: LockedQueue, request: Exchange, answer: ExchangeResult) -> None:
    jobs = await locked.jobs([outcome.id for outcome in request.outcomes])
    held: list[tuple[JobRow, Outcome]] = []
    for outcome in request.outcomes:
        job = jobs.pop(outcome.id, None)
        if job is None or job.token != outcome.token:
            answer.rejected.append(outcome.id)
        elif reason := locked.db.dialect.refusal(outcome.result):
            # Refusing the exchange instead would hold up every other outcome for ever.
            error = Failure("InvalidResult", f"the result {reason}")
            held.append((job, replace(outcome, verdict="fail", error=error, keep=None)))
        else:
            held.append((job, outcome))
    if not held:
        return
    await locked.add_errors([(job, outcome.error) for job, outcome in held if outcome.error])
    await locked.load_lanes(j.grp for j, o in held if o.verdict not in ("complete", "fail"))
    _count_in_history(locked, [outcome for _, outcome in held])

    now = locked.now
    released: list[tuple[JobRow, dict[str, Any]]] = []
    for job, outcome in held:
        columns: dict[str, Any] = {"note": outcome.note.encode()}
        if outcome.refund:
            columns["attempts"] = max(0, job.attempts - 1)
        if outcome.verdict == "complete":
            locked.finish(job, "completed", outcome.keep, result=outcome.result, **columns)
        elif outcome.verdict == "fail":
            locked.finish(job, "failed", outcome.keep, **columns)
        elif outcome.verdict == "release":
            released.append((job, columns))
        elif outcome.verdict == "requeue":
            columns |= {"requeued_by": request.worker, "requeue_offset": outcome.offset}
            await locked.requeue(job, outcome.offset, ready_at=now, passed_at=None, **columns)
        elif outcome.delay > 0:
            locked.schedule(job, now + outcome.delay, ready_at=now + outcome.delay, **columns)
        else:
            locked.to_back(job, ready_at=now, **columns)
    for job, columns in reversed(released):
        locked.to_front(job, **columns)


def _count_in_history(locked: LockedQueue, outcomes: Sequence[Outcome]) -> None:
    ended = [
        outcome
        for outcome in outcomes
        if outcome.verdict in ("complete", "fail")
        or (outcome.verdict != "release" and not outcome.refund)
    ]
    if not ended:
        return
    # The current minute rides on the queue's row, which is written anyway.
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


async def _replay(locked: LockedQueue, request: Exchange, answer: ExchangeResult) -> None:
    sql = "SELECT receipt FROM {workers} WHERE queue_key = :key AND id = :worker"
    [(receipt,)] = await locked.fetch(sql, worker=request.worker)
    answer.rejected, seqs = json.loads(receipt)
    if not seqs:
        return
    sql = f"SELECT {BODY} FROM {{jobs@seq}} WHERE seq IN :seqs AND token = :token"
    held = {row[0]: row for row in await locked.fetch(sql, seqs=seqs, token=request.token)}
    for seq in filter(held.__contains__, seqs):
        answer.jobs.append(claimed(held[seq], held[seq][5]))
        _renew(locked, seq, request.lease)


def _renew(locked: LockedQueue, seq: int, lease: int) -> None:
    locked.writes.update(seq, {"locked_until": locked.now + lease})
    locked.row.next_expiry = min(locked.row.next_expiry, locked.now + lease)


async def _tidy(locked: LockedQueue) -> bool:
    """Returns whether more locks had expired than fit in a batch."""
    row, now = locked.row, locked.now
    jobs: list[JobRow] = []
    if min(row.next_expiry, row.next_due, row.next_reopening) > now:
        return False
    await locked.flush()
    if row.next_reopening <= now:
        await locked.reopen_until(now)
    if row.next_expiry <= now:
        # A row that is locked is having its lease renewed.
        rows = await locked.fetch(
            f"SELECT {JOB}, pos FROM {_LOCKED} AND locked_until <= :now "
            f"ORDER BY locked_until LIMIT {BATCH} FOR UPDATE SKIP LOCKED",
            expiry=row.next_expiry,
            now=now,
        )
        jobs = [JobRow(*each[:7]) for each in sorted(rows, key=lambda each: -each[7])]
        await locked.add_errors([(job, LOCK_EXPIRED) for job in jobs])
        await locked.load_lanes(job.grp for job in jobs)
        for job in jobs:
            locked.revoke(job)
            locked.to_front(job, ready_at=now)
    if row.next_due <= now:
        rows = await locked.fetch(
            f"SELECT {JOB} FROM {_SCHEDULED} AND state_at <= :now "
            f"ORDER BY state_at, pos LIMIT {BATCH}",
            due=row.next_due,
            now=now,
        )
        await locked.load_lanes(each[4] for each in rows)
        for each in rows:
            locked.to_back(JobRow(*each))
    return len(jobs) == BATCH


async def _look(locked: LockedQueue, request: Exchange, answer: ExchangeResult) -> tuple[int, int]:
    """Refresh the queue's deadlines. Return the next schedule's, and the number of peers."""
    row = locked.row
    [found] = await locked.fetch(
        _LOOK,
        now=locked.now,
        due=row.next_due,
        expiry=row.next_expiry,
        reopening=row.next_reopening,
        worker=request.worker,
    )
    times = [NEVER if at is None else at for at in found[:4]]
    row.next_due, row.next_expiry, row.next_reopening, next_schedule = times
    answer.schedules_due = found[4] is not None
    if row.next_expiry == NEVER:
        row.active = 0  # so that no slot leaks, even if somebody deleted an active job's row
    return next_schedule, found[5]


async def extend(
    db: Connection, queue: str, locks: Sequence[Lock], lease: int
) -> tuple[list[Lock], list[Lock]]:
    """Renew locks without waiting for anyone. Return the lost ones, and those to try again."""
    rows = await db.fetch(
        "SELECT id, token, seq, locked_until, {now} FROM {jobs@id} "
        "WHERE id IN :ids AND queue_key = :key",
        key=key_of(queue),
        ids=[job for job, _ in locks],
    )
    wanted = set(locks)
    held = {(row[0], row[1]): row for row in rows if (row[0], row[1]) in wanted}
    lost = [lock for lock in locks if lock not in held]
    if not held:
        return lost, []
    until = max(row[4] for row in rows) + lease
    if any(row[3] > until for row in held.values()):
        return await _shorten(db, queue, locks, lease), []
    rows = await db.fetch(
        "SELECT id, token, seq, locked_until FROM {jobs@seq} WHERE seq IN :seqs "
        "FOR UPDATE SKIP LOCKED",
        seqs=[row[2] for row in held.values()],
    )
    # A later renewal may have overtaken this one, and an expiry must never be shortened here.
    seqs = [row[2] for row in rows if held.pop((row[0], row[1]), None) and row[3] < until]
    if seqs:
        sql = "UPDATE {jobs@seq} SET locked_until = :until WHERE seq IN :seqs"
        await db.execute(sql, until=until, seqs=seqs)
    return lost, list(held)


async def _shorten(db: Connection, queue: str, locks: Sequence[Lock], lease: int) -> list[Lock]:
    """Bringing an expiry forward changes the queue's deadline, so it takes the queue's lock."""
    locked = await LockedQueue.open(db, queue)
    jobs = await locked.jobs([job for job, _ in locks])
    lost = []
    for name, token in locks:
        if name in jobs and jobs[name].token == token:
            _renew(locked, jobs[name].seq, lease)
        else:
            lost.append((name, token))
    await locked.close()
    return lost


async def progress(db: Connection, queue: str, name: str, token: str, data: bytes) -> bool:
    locked = await LockedQueue.open_existing(db, queue)
    if locked is None:
        return False
    job = (await locked.jobs([name])).get(name)
    held = job is not None and job.token == token
    if job and held:
        locked.report(job, data)
    await locked.close()
    return held

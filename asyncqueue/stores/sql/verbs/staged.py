"""Applying the entries and completions that were written in callers' transactions.

A caller's transaction only inserts rows into `staged`, so it locks nothing that a worker needs, and
it may have any isolation level. `caller` is the other half of this.

An entry is applied by the next holder of the queue's lock. A completion is applied when its attempt
ends, in place of the outcome.

An attempt that has staged anything has a `tx_lock` in its job's row. It keeps the job's lock for as
long as the transaction is open, which the dialect can tell. So no two attempts can both commit.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import Failure, Outcome
from asyncqueue.stores.contract.store import BATCH, UNDELIVERED_TASK
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.rows import UNAPPLIED, JobRow, columns
from asyncqueue.stores.sql.schema.tables import JOBS, STAGED
from asyncqueue.stores.sql.verbs import finding, journal, stats
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values import meta

REASONS = {
    "missing": ("JobNotFound", "there is no such job"),
    "full": ("MailboxFull", "the job has as many as it can take"),
}


@dataclass(slots=True)
class _Entry:
    job: str
    topic: str
    id: str
    data: bytes
    locked_by: str | None
    finished_too: int
    most: int | None
    unless_topic: str | None
    staged_at: int

    def as_append(self) -> Append:
        return Append(
            *(self.job, self.topic, self.id, blob(self.data)),
            token=self.locked_by,
            finished_too=bool(self.finished_too),
            limit=self.most,
            unless=self.unless_topic,
            at=self.staged_at,
        )


async def apply_entries(locked: LockedQueue) -> bool:
    """Move a batch of committed entries to their journals, and say whether more are left."""
    sql = f"SELECT seq, LENGTH(data) FROM {UNAPPLIED} ORDER BY seq LIMIT {BATCH + 1}"
    sizes = await locked.fetch(sql)
    if not sizes:
        return False
    seqs = next(finding.capped(sizes[:BATCH]))
    sql = f"SELECT seq, {columns(_Entry)} FROM {{staged@seq}} WHERE seq IN :seqs"
    entries = {seq: _Entry(*rest) for seq, *rest in await locked.fetch(sql, seqs=seqs)}
    appends = [entries[seq].as_append() for seq in seqs]
    answers = await journal.write(locked, appends)
    locked.writes.send(*locked.db.dialect.delete(STAGED, seqs))
    for append, answer in zip(appends, answers, strict=True):
        if answer in REASONS and append.token is None:
            kind, reason = REASONS[answer]
            message = f"a signal that was sent with tx= to job {append.job!r} is refused: {reason}"
            await add_failed_job(locked, UNDELIVERED_TASK, append.data, Failure(kind, message))
    await locked.flush()
    return len(sizes) > len(seqs)


async def add_failed_job(locked: LockedQueue, task: str, payload: bytes, error: Failure) -> None:
    """Keep data that can't go where it should, as a dead letter, until someone deletes it."""
    name, now = meta.new_id(), locked.now
    row = {"queue_key": locked.key, "queue": locked.queue, "state": "new", "id": name}
    row |= {"task": task, "tier": 0, "grp": "", "attempts": 0, "enqueued_at": now, "ready_at": now}
    await locked.db.insert_new(JOBS, [*row, "payload"], [[*row.values(), payload]])
    job = (await locked.jobs([name]))[name]
    locked.add_error(job, error)
    locked.finish(job, "failed", None)


async def conclude(
    locked: LockedQueue, jobs: Sequence[JobRow], still_running: Collection[JobRow] = ()
) -> list[JobRow]:
    """Apply what these jobs' attempts have committed, before the jobs lose their locks.

    That may complete a job; one that is `still_running` then leaves a revoked lock. Returns the
    jobs whose attempts have a transaction open, and which must stay as they are.
    """
    db = locked.db
    undecided: list[JobRow] = []
    decided: list[JobRow] = []
    for job in jobs:
        if job.tx_lock is not None:
            is_open = await db.dialect.is_transaction_open(db, job.tx_lock)
            (undecided if is_open else decided).append(job)
    # A transaction may have committed since this one began.
    while decided and await apply_entries(locked):
        pass
    for job in decided:
        sql = f"SELECT seq, data, keep, waited FROM {finding.COMPLETION}"
        completions = await db.fetch(sql, lock=job.tx_lock)
        locked.update(job, tx_lock=None)
        for seq, result, keep, waited in completions:
            await locked.revoke([job] if job in still_running else [])
            stats.count(locked, [Outcome(job.id, "", "complete", waited=waited)])
            locked.finish(job, "completed", keep, result=blob(result), note=b"")
            locked.writes.send(*db.dialect.delete(STAGED, [seq]))
    return undecided

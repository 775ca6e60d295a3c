"""A queue under its lock: the one place where jobs change state.

Whoever moves jobs first locks the queue's row, so lanes, counts and limits are exact. Changes wait
in memory until a flush. `transaction` opens and closes one of these.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from asyncqueue.stores.contract.records import Failure, Notification, Suspension
from asyncqueue.stores.contract.store import EXPIRED, EXPIRED_KEEP, FAR_FUTURE
from asyncqueue.stores.sql.dialects.base import Connection, Row
from asyncqueue.stores.sql.schema import encoding
from asyncqueue.stores.sql.schema.rows import (
    BY_ID,
    BY_SEQ,
    IN_LANE,
    JOB,
    LANE,
    QUEUE_ROW,
    JobRow,
    Lane,
    QueueRow,
    Watch,
)
from asyncqueue.stores.sql.schema.tables import QUEUES, key_of
from asyncqueue.stores.sql.signals.subscribers import Notice
from asyncqueue.stores.sql.verbs import changes
from asyncqueue.stores.sql.verbs.lanes import Lanes
from asyncqueue.stores.sql.verbs.write_buffer import WriteBuffer
from asyncqueue.values.model import FINISHED

STRIDE = 1024
"""The gap between neighbours in a lane, which leaves room to requeue a job between them."""

_FIELDS = [field.name for field in fields(QueueRow)]
_values = attrgetter(*_FIELDS)
_LOCK = f"SELECT {QUEUE_ROW} FROM {{queues}} WHERE queue_key = :key FOR UPDATE"
_SAVE = f"UPDATE {{queues}} SET {', '.join(f'{f} = :{f}' for f in _FIELDS)} WHERE queue_key = :key"


@dataclass(frozen=True, slots=True)
class End:
    """A job with extras has finished or gone, which its key and its followers are yet to learn."""

    job: JobRow
    state: str
    result: bytes = b""
    was_unfinished: bool = True


class LockedQueue:
    def __init__(self, db: Connection, queue: str) -> None:
        self.db = db
        self.queue = queue
        self.key = key_of(queue)
        self.writes = WriteBuffer(db, self.key)
        self.lanes = Lanes(db, self.key)
        self.row = QueueRow()
        self.now = 0
        self.serves_format_1 = False
        """Whether older code may be listening, which expects a signal for every job's change."""
        self.inbox_pending = False
        self.wake = False
        """Whether other workers have something new to claim or to wait for."""
        self.posted = False
        """Whether an ending has gone into the outbox."""
        self.ends: list[End] = []
        self.absorbed: dict[str, str] = {}
        """For the id of each job that was absorbed as it was admitted, the absorbing job's."""
        self._stored: tuple[Any, ...] = ()
        self._freed: set[str] = set()
        self._failures: list[tuple[int, int, Failure]] = []
        self._changed: dict[str, None] = {}
        self._watched: dict[str, None] = {}
        self._revoked: set[str] = set()

    async def lock_existing(self) -> bool:
        """Lock the queue's row, if it has one."""
        rows = await self.fetch(_LOCK)
        if rows:
            self._stored = tuple(rows[0])
            self.row = QueueRow(*self._stored)
        return bool(rows)

    async def lock(self) -> None:
        while not await self.lock_existing():
            columns = ["queue_key", "name", *_FIELDS]
            fresh = [(self.key, self.queue, *_values(self.row))]
            await self.db.run_all([*self.db.dialect.insert(QUEUES, columns, fresh, replace=False)])

    async def fetch(self, sql: str, **params: Any) -> Sequence[Row]:
        return await self.db.fetch(sql, key=self.key, **params)

    async def select(self, source: str, **params: Any) -> list[JobRow]:
        """Read jobs, as they were at the last flush."""
        return [JobRow(*row) for row in await self.fetch(f"SELECT {JOB} FROM {source}", **params)]

    async def jobs(self, ids: Sequence[str]) -> dict[str, JobRow]:
        return {job.id: job for job in await self.select(BY_ID, ids=ids)} if ids else {}

    def tick(self) -> int:
        self.row.tick += STRIDE
        return self.row.tick

    def count(self, counter: str, change: int) -> None:
        setattr(self.row, counter, max(0, getattr(self.row, counter) + change))

    # Moving a job. Its lane must be loaded if it enters or leaves that.

    def withdraw(self, job: JobRow) -> dict[str, Any]:
        """Take a job out of its state, and return the columns that this clears."""
        state, job.state = job.state, "new"
        if state == "new":
            return {}
        cleared: dict[str, Any] = {"state_at": None}
        if count := getattr(self.row, state):
            setattr(self.row, state, count - 1)
        if state == "active":
            self._freed.add(job.grp)
            cleared["token"] = cleared["locked_until"] = None
            if job.rider:
                self.count("riders", -1)
                cleared["rider"] = job.rider = None
        elif state == "waiting":
            self.lanes.edit(job.tier, job.grp).size -= 1
        elif state == "scheduled" and (extras := job.extras):
            self.count("suspended", -(extras.suspension is not None))
            self.count("behind_key", -extras.behind_key)
            extras.suspension, extras.behind_key = None, False
            self.save_extras(job)
        return cleared

    def move(self, job: JobRow, state: str, columns: dict[str, Any]) -> None:
        # Users already see a job in the inbox as waiting or scheduled.
        if (job.watched or self.serves_format_1) and job.state != "new":
            self.report_change(job)
        changed = self.withdraw(job)
        changed["state"] = job.state = state
        changed.update(columns)
        self.writes.update(job.seq, changed)
        setattr(self.row, state, getattr(self.row, state) + 1)

    def _join_lane(self, job: JobRow) -> Lane:
        self.wake = True
        lane = self.lanes.edit(job.tier, job.grp)
        if not lane.size:
            lane.head = lane.turn = self.tick()
            lane.blocked_until = None
        lane.size += 1
        return lane

    def to_back(self, job: JobRow, **columns: Any) -> None:
        self._join_lane(job)
        columns["pos"] = self.tick()
        self.move(job, "waiting", columns)

    def to_front(self, job: JobRow, **columns: Any) -> None:
        lane = self._join_lane(job)
        columns["pos"] = lane.head = lane.head - STRIDE
        self.move(job, "waiting", columns)

    async def requeue(self, job: JobRow, offset: int, **columns: Any) -> None:
        """Put a job behind the first `offset + 1` of its lane, or else at the back."""
        lane = self.lanes.edit(job.tier, job.grp)
        where = {"tier": lane.tier, "grp": lane.grp, "head": lane.head}
        pair: Sequence[Row] = ()
        if 0 < offset < lane.size - 1:
            await self.writes.flush()
            sql = f"SELECT pos FROM {LANE} ORDER BY pos LIMIT 2 OFFSET :skip"
            pair = await self.fetch(sql, skip=offset, **where)
        if len(pair) < 2:
            self.to_back(job, **columns)
            return
        (before,), (after,) = pair
        if after - before < 2:
            await self.db.execute(
                f"UPDATE {{jobs@waiting}} SET pos = pos - {STRIDE} {IN_LANE} AND pos <= :before",
                key=self.key,
                before=before,
                **where,
            )
            lane.head -= STRIDE
            before -= STRIDE
        self._join_lane(job)
        self.move(job, "waiting", {**columns, "pos": (before + after) // 2})

    def schedule(self, job: JobRow, due: int, **columns: Any) -> None:
        self.move(job, "scheduled", {"state_at": due, "pos": self.tick(), **columns})
        if due < min(self.row.next_due, FAR_FUTURE):
            self.row.next_due = due
            self.wake = True

    def set_due(self, job: JobRow, due: int) -> None:
        """Schedule a job, or send it to the back of its lane if that time has come."""
        job.ready_at = due
        if due > self.now:
            self.schedule(job, due, ready_at=due)
        else:
            self.to_back(job, ready_at=due)

    def suspend(self, job: JobRow, suspension: Suspension, **columns: Any) -> None:
        due = FAR_FUTURE if suspension.until is None else suspension.until
        self.schedule(job, due, ready_at=due, **columns)
        job.with_extras().suspension = suspension
        self.count("suspended", 1)
        self.save_extras(job)

    def put_behind_key(self, job: JobRow, due: int) -> None:
        """Hold a job back until its key's running job ends, and until `due` at least."""
        job.ready_at = due
        self.schedule(job, FAR_FUTURE, ready_at=due)
        job.with_extras().behind_key = True
        self.count("behind_key", 1)
        self.save_extras(job)

    def finish(self, job: JobRow, state: str, keep: int | None, **columns: Any) -> None:
        columns["state_at"], columns["pos"] = self.now, self.tick()
        columns["expires_at"] = None if keep is None else self.now + keep
        if job.watched:
            self._watched[job.id] = columns["watched"] = None
        if job.extras:
            columns["locked_until"] = None
            job.extras.owns_key = job.extras.retrying = False
            self.save_extras(job)
            self.ends.append(End(job, state, columns.get("result", b"")))
        self.move(job, state, columns)

    def expire(self, job: JobRow) -> None:
        self.add_error(job, EXPIRED)
        self.finish(job, "cancelled", EXPIRED_KEEP)

    def delete(self, jobs: Sequence[JobRow], *, silently: bool = False) -> None:
        """Delete jobs. Their keys and followers learn of that unless it is done `silently`."""
        journals = []
        for job in jobs:
            if job.extras and not silently:
                self.ends.append(End(job, "deleted", was_unfinished=job.state not in FINISHED))
            self.withdraw(job)
            self._changed[job.id] = None
            if job.watched:
                self._watched[job.id] = None
            if job.extras and job.extras.has_journal:
                journals.append(job.seq)
        self.writes.delete([job.seq for job in jobs])
        if journals:
            sql = "DELETE FROM {entries@journal} WHERE job_seq IN :seqs AND number IS NOT NULL"
            self.writes.execute(sql, seqs=journals)

    # Other changes to a job.

    def save_extras(self, job: JobRow) -> None:
        self.writes.update(job.seq, {"extras": job.with_extras().pack()})

    def set_deadline(self, job: JobRow, at: int | None) -> None:
        """Set when an active job's lock expires, or when a job that has never started does."""
        self.writes.update(job.seq, {"locked_until": at})
        if at is not None and at < self.row.next_expiry:
            self.row.next_expiry = at

    def add_error(self, job: JobRow, failure: Failure) -> None:
        self._failures.append((job.seq, job.attempts, failure))

    def revoke(self, job: JobRow) -> None:
        """Tell a job's worker, if it has one, that the lock is going."""
        if job.state == "active" and job.token:
            self._revoked.add(job.token.partition(":")[0])

    def report_change(self, job: JobRow) -> None:
        if self.serves_format_1:
            self._changed[job.id] = None
        if job.watched == Watch.EVERY_CHANGE:
            self._watched[job.id] = None

    # Writing.

    async def flush(self) -> None:
        if failures := self._failures:
            self._failures, seqs = [], [seq for seq, _, _ in failures]
            errors = dict(await self.fetch(f"SELECT seq, errors FROM {BY_SEQ}", seqs=seqs))
            for seq, attempt, failure in failures:
                errors[seq] = encoding.append_error(errors.get(seq), failure, attempt, self.now)
                self.writes.update(seq, {"errors": errors[seq]})
        self.lanes.save(self.writes)
        await self.writes.flush()

    async def reopen_lanes(self, until: int) -> None:
        """Put back in the rotation the lanes that were blocked `until` then at the latest."""
        await self.flush()
        await self.lanes.reopen_between(self.row.next_reopening, until)

    async def hand_on_slots(self) -> None:
        """Let jobs that a concurrency limit held back have the slots that were freed."""
        limits, freed, self._freed = self.row.limits, self._freed, set()
        if freed and self.row.waiting:
            groups = freed - {""} if limits.group_limit.concurrency else set()
            await self.lanes.reopen(groups)
            self.wake |= bool(groups or limits.limit.concurrency)

    async def save(self, worker: str) -> None:
        """Write everything, and leave the notices. `worker` needs no telling to claim."""
        row, notices = self.row, self.db.notices
        if self.wake or self.inbox_pending:
            row.added += 1
            notices.append(Notice(self.key, Notification.ADDED, (worker,) if worker else ()))
        if self._revoked:
            row.revoked += 1
            notices.append(Notice(self.key, Notification.REVOKED, tuple(self._revoked)))
        if self.serves_format_1 and self._changed:
            row.changed += 1
            notices.append(
                Notice(self.key, Notification.CHANGED, tuple(self._changed | self._watched))
            )
        elif self._watched:
            notices.append(Notice(self.key, Notification.CHANGED, tuple(self._watched)))
        if self._watched:
            self.writes.send(*changes.entry(self.db, self.key, self._watched))
        if (values := _values(row)) != self._stored:
            self.writes.execute(_SAVE, **dict(zip(_FIELDS, values, strict=True)))
        await self.flush()

"""A queue under its lock: the one place where jobs change state.

Whoever moves jobs first locks the queue's row, so lanes, counts and limits are exact. Changes wait
in memory until a flush. `transaction` opens and closes one of these.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any

from asyncqueue.stores.contract.records import Failure, Notification, Suspension
from asyncqueue.stores.contract.store import EXPIRED, EXPIRED_KEEP, FAR_FUTURE
from asyncqueue.stores.sql.dialects.base import Connection, Row
from asyncqueue.stores.sql.notifications.subscribers import Notice
from asyncqueue.stores.sql.schema import encoding
from asyncqueue.stores.sql.schema.rows import (
    BY_ID,
    BY_SEQ,
    IN_LANE,
    JOB,
    LANE,
    QUEUE_ROW,
    Behind,
    JobRow,
    Lane,
    QueueRow,
    Watch,
)
from asyncqueue.stores.sql.schema.tables import NEVER, QUEUES, key_of
from asyncqueue.stores.sql.verbs import change_log, reclaiming
from asyncqueue.stores.sql.verbs.lanes import Lanes
from asyncqueue.stores.sql.verbs.revoked_locks import RevokedLocks
from asyncqueue.stores.sql.verbs.write_buffer import WriteBuffer

STRIDE = 1024
"""The gap between neighbours in a lane, which leaves room to requeue a job between them."""
LOCKED_ROW_RETRY = 1_000
"""How soon to look again at a job that another transaction keeps from changing."""

_FIELDS = [field.name for field in fields(QueueRow)]
_values = attrgetter(*_FIELDS)
_TO_COMPLETE = (
    "SELECT seq, id, grp, attempts, watched, locked_by, last_order, CASE WHEN callbacks IS NULL "
    f"AND COALESCE(in_batch, turn, tx_lock) IS NULL THEN 1 END FROM {BY_ID}"
)
_OWN_ROW = "WHERE queue_key = :key"
_LOCK = f"SELECT {QUEUE_ROW} FROM {{queuestate}} {_OWN_ROW} FOR UPDATE"


@lru_cache(maxsize=1024)
def _saving(columns: tuple[str, ...]) -> str:
    return f"UPDATE {{queuestate}} SET {', '.join(f'{c} = :{c}' for c in columns)} {_OWN_ROW}"


@dataclass(frozen=True, slots=True)
class End:
    """A job has finished or gone, which its key or sequence and its callbacks are yet to learn."""

    job: JobRow
    state: str
    result: bytes = b""


class LockedQueue:
    def __init__(self, db: Connection, queue: str) -> None:
        self.db = db
        self.queue = queue
        self.key = key_of(queue)
        self.writes = WriteBuffer(db, self.key)
        self.lanes = Lanes(db, self.key)
        self.revoked = RevokedLocks(self.writes)
        self.row = QueueRow()
        self.now = 0
        self.inbox_pending = False
        """Whether the inbox, or the staged entries, had more than a batch."""
        self.wake = False
        """Whether other workers have something new to claim or to wait for."""
        self.posted = False
        """Whether an ending has gone into the outbox."""
        self.ends: list[End] = []
        self.merged: dict[str, str] = {}
        """For the id of each job that was merged as it was admitted, the pending job's."""
        self._stored: tuple[Any, ...] = ()
        self._jobs: dict[int, JobRow] = {}
        self._freed: set[str] = set()
        self._failures: list[tuple[int, int, Failure]] = []
        self._journals_to_drop: list[int] = []
        self._watched: dict[str, None] = {}
        self._workers_to_tell: set[str] = set()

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
        """Read the jobs that fitted at the last flush. A job that was read before is the same
        object, with the changes made since."""
        rows = await self.fetch(f"SELECT {JOB} FROM {source}", **params)
        return [self._jobs.setdefault(row[0], JobRow(*row)) for row in rows]

    def adopt(self, job: JobRow) -> None:
        """Have later reads return this object, which was read in another way after a flush."""
        self._jobs[job.seq] = job

    async def jobs(self, ids: Sequence[str]) -> dict[str, JobRow]:
        return {job.id: job for job in await self.select(BY_ID, ids=ids)} if ids else {}

    async def jobs_to_complete(self, tokens: Mapping[str, str]) -> dict[str, JobRow]:
        """Like `jobs`, but of a plain job it reads only what it takes to complete that. A job that
        another token holds is read in full, since this exchange may yet take its lock over."""
        found, others = {}, []
        rows = await self.fetch(_TO_COMPLETE, ids=list(tokens))
        for seq, name, group, attempts, watched, token, last_order, plain in rows:
            if plain and token == tokens[name]:
                job = JobRow(seq, name, "", "active", 0, group, 0, attempts, 0, 0, watched, token)
                job.last_order = last_order
                found[name] = self._jobs.setdefault(seq, job)
            else:
                others.append(name)
        return found | await self.jobs(others) if others else found

    def tick(self) -> int:
        self.row.tick += STRIDE
        return self.row.tick

    def count(self, counter: str, change: int) -> None:
        setattr(self.row, counter, max(0, getattr(self.row, counter) + change))

    def update(self, job: JobRow, **columns: Any) -> None:
        """Set columns that are fields of `JobRow`."""
        for name, value in columns.items():
            setattr(job, name, value)
        self.writes.update(job.seq, columns)

    # Changing a job's state. Its lane must be loaded if it enters or leaves that.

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
            cleared["locked_by"] = cleared["locked_until"] = job.locked_by = None
            if job.in_batch:
                self.count("batch_items", -1)
                cleared["in_batch"] = job.in_batch = None
        elif state == "waiting":
            self.lanes.edit(job.tier, job.grp).size -= 1
        elif job.wants is not None:
            self.count("suspended", -1)
            cleared["wants"] = cleared["waiting_for"] = job.wants = None
        elif job.behind:
            self._set_behind(job, None)
        return cleared

    def move(self, job: JobRow, state: str, columns: dict[str, Any]) -> None:
        # Users already see a job in the inbox as waiting or scheduled.
        if job.state != "new":
            if job.watched:
                self.report_change(job)
            if state != job.state and state in ("waiting", "scheduled"):
                columns["entered_at"] = self.now
        changed = self.withdraw(job)
        changed["state"] = job.state = state
        changed.update(columns)
        self.writes.update(job.seq, changed)
        setattr(self.row, state, getattr(self.row, state) + 1)

    def _join_lane(self, tier: int, group: str) -> Lane:
        self.wake = True
        lane = self.lanes.edit(tier, group)
        if not lane.size:
            lane.head = lane.turn = self.tick()
            lane.blocked_until = None
        lane.size += 1
        return lane

    def to_back(self, job: JobRow, **columns: Any) -> None:
        self._join_lane(job.tier, job.grp)
        columns["pos"] = self.tick()
        self.move(job, "waiting", columns)

    def line_up(self, seq: int, tier: int, group: str) -> None:
        """`to_back` for a plain job in the inbox, which takes no `JobRow`."""
        self._join_lane(tier, group)
        self.writes.update(seq, {"state": "waiting", "pos": self.tick()})
        self.row.waiting += 1

    def to_front(self, job: JobRow, **columns: Any) -> None:
        lane = self._join_lane(job.tier, job.grp)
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
        self._join_lane(job.tier, job.grp)
        self.move(job, "waiting", {**columns, "pos": (before + after) // 2})

    def schedule(self, job: JobRow, due: int, **columns: Any) -> None:
        job.pos = self.tick()
        self.move(job, "scheduled", {"state_at": due, "pos": job.pos, **columns})
        if due < min(self.row.next_due, FAR_FUTURE):
            self.row.next_due = due
            self.wake = True

    def set_due(self, job: JobRow, due: int) -> None:
        """Schedule a job that isn't running, or send it to the back of its lane if that time has
        come. If a revoked lock is in its way, it waits for that too."""
        if reason := self.revoked.in_the_way_of(job):
            self.put_behind(job, reason, due)
        elif due > self.now:
            self.schedule(job, due, ready_at=due)
        else:
            self.to_back(job, ready_at=due)
        job.ready_at = due

    def suspend(self, job: JobRow, suspension: Suspension, **columns: Any) -> None:
        due = FAR_FUTURE if suspension.until is None else suspension.until
        self.schedule(job, due, ready_at=due, waiting_for=suspension.reason, **columns)
        self.update(job, wants=encoding.pack(dict(suspension.wants)))
        self.count("suspended", 1)

    def put_behind(self, job: JobRow, reason: Behind, due: int) -> None:
        """Keep a job scheduled until another lets it go, and until `due` at least."""
        if not job.behind:
            self.schedule(job, FAR_FUTURE)
        self._set_behind(job, reason)
        self.update(job, ready_at=due)

    def _set_behind(self, job: JobRow, reason: Behind | None) -> None:
        for each, change in (job.behind, -1), (reason, 1):
            if each in ("key", "sequence"):
                self.count(f"behind_{each}", change)
        self.update(job, behind=reason)

    def finish(self, job: JobRow, state: str, keep: int | None, **columns: Any) -> None:
        columns["state_at"], columns["pos"] = self.now, self.tick()
        columns["keep_until"] = None if keep is None else self.now + keep
        if job.watched:
            self._watched[job.id] = columns["watched"] = None
        if job.start_by is not None:
            columns["locked_until"] = None
        if job.turn is not None or job.callbacks:
            self.ends.append(End(job, state, columns.get("result", b"")))
        self.move(job, state, columns)
        if job.turn is not None and job.blocks_sequence:
            self.writes.update(job.seq, {"keep_until": None})
            self.update(job, keep_later=NEVER if keep is None else keep)

    def expire(self, job: JobRow) -> None:
        self.add_error(job, EXPIRED)
        self.finish(job, "cancelled", EXPIRED_KEEP)

    def delete(self, jobs: Sequence[JobRow], *, silently: bool = False) -> None:
        """Delete jobs. Their callbacks get an ending, unless it is done `silently`."""
        for job in jobs:
            if not silently and (job.turn is not None or job.callbacks):
                self.ends.append(End(job, "deleted"))
            # An active job's first entry may be on its way, without the queue's lock.
            if job.last_order is not None or job.state == "active":
                self._journals_to_drop.append(job.seq)
            self.remove(job)
        self.writes.delete([job.seq for job in jobs])

    def remove(self, job: JobRow) -> dict[str, Any]:
        """`withdraw` a job that is leaving this queue."""
        if job.watched:
            self._watched[job.id] = None
        self._jobs.pop(job.seq, None)
        return self.withdraw(job)

    # Other changes to a job.

    def set_deadline(self, job: JobRow, at: int | None) -> None:
        """Set when an active job's lock expires, or when a job that has never started does."""
        self.writes.update(job.seq, {"locked_until": at})
        if at is not None and at < self.row.next_expiry:
            self.row.next_expiry = at

    def add_error(self, job: JobRow, failure: Failure) -> None:
        self._failures.append((job.seq, job.attempts, failure))

    def report_change(self, job: JobRow) -> None:
        if job.watched == Watch.EVERY_CHANGE:
            self._watched[job.id] = None

    # Locks.

    def tell_worker(self, job: JobRow) -> None:
        """Tell an active job's worker that it is losing the lock."""
        self._workers_to_tell.add((job.locked_by or "").partition(":")[0])

    async def revoke(self, jobs: Iterable[JobRow]) -> None:
        """Keep the locks of those of these jobs that are active, and about to be stopped."""
        if active := {job.seq: job for job in jobs if job.state == "active"}:
            sql = f"SELECT seq, locked_until FROM {BY_SEQ}"
            for seq, until in await self.fetch(sql, seqs=list(active)):
                self.revoked.add(active[seq], until)
                self.tell_worker(active[seq])

    def end_revoked_lock(self, name: str, token: str) -> None:
        if lock := self.revoked.end(name, token):
            self._freed.add(lock.grp)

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
        if seqs := self._journals_to_drop:
            self._journals_to_drop = []
            await reclaiming.drop_journals(self.db, self.key, seqs)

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
        if self._workers_to_tell:
            row.revoked += 1
            notices.append(Notice(self.key, Notification.REVOKED, tuple(self._workers_to_tell)))
        if self._watched:
            self.writes.send(*change_log.note(self.db, self.key, self._watched))
        if row.revoked_locks or self.revoked.locks:
            row.revoked_locks = self.revoked.save()
            row.next_expiry = min(row.next_expiry, self.revoked.next_expiry)
        columns = zip(_FIELDS, _values(row), self._stored, strict=True)
        if changed := {name: value for name, value, stored in columns if value != stored}:
            self.writes.execute(_saving(tuple(changed)), **changed)
        await self.flush()

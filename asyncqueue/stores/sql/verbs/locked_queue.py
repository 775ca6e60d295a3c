"""A queue under its lock: the one place where jobs change state.

Whoever moves jobs first locks the queue's row, so lanes, counts and limits are exact. Changes
wait in `pending` until a flush.

Producers stay out of this. They insert jobs as 'new', into the queue's inbox, and the next holder
of the lock admits them. So a caller's open transaction holds nothing that a worker needs, and a
job that commits late is admitted like any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from asyncqueue.stores.contract.records import Failure, Signal
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection, Row
from asyncqueue.stores.sql.schema import encoding, migrations
from asyncqueue.stores.sql.schema.rows import INBOX, JOB, LANE, QUEUE_ROW, JobRow, Lane, QueueRow
from asyncqueue.stores.sql.schema.tables import LANES, NEVER, QUEUES, key_of
from asyncqueue.stores.sql.signals.subscribers import Notice
from asyncqueue.stores.sql.verbs.write_buffer import WriteBuffer
from asyncqueue.values.limits import Limits

STRIDE = 1024
"""The gap between neighbours in a lane, which leaves room to requeue a job between them."""
ADMIT = 2 * BATCH
"""More than a producer can leave in the inbox, unless it used the caller's transaction."""

_NO_LIMITS = Limits()


_FIELDS = [field.name for field in fields(QueueRow)]
_values = attrgetter(*_FIELDS)
_LOCK = f"SELECT {QUEUE_ROW} FROM {{queues}} WHERE queue_key = :key FOR UPDATE"
_SAVE = f"UPDATE {{queues}} SET {', '.join(f'{f} = :{f}' for f in _FIELDS)} WHERE queue_key = :key"
OPENING = f"{{now}}, {migrations.VERSION}, (SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1)"


class LockedQueue:
    def __init__(self, db: Connection, queue: str) -> None:
        self.db = db
        self.queue = queue
        self.key = key_of(queue)
        self.writes = WriteBuffer(db, self.key)
        self.row = QueueRow()
        self.now = 0
        self.inbox_pending = False
        self.wake = False
        """Whether other workers have something new to claim or to wait for."""
        self.freed: set[str] = set()
        """The groups, "" included, in which a job stopped being active."""
        self._stored: tuple[Any, ...] = ()
        self._lanes: dict[str, dict[int, Lane]] = {}
        self._touched: dict[Lane, None] = {}
        self._changed: dict[str, None] = {}
        self._revoked: set[str] = set()

    @classmethod
    async def open(cls, db: Connection, queue: str) -> LockedQueue:
        """Lock a queue, creating it if need be, and admit its inbox."""
        locked = cls(db, queue)
        await locked.lock()
        [opening] = await db.fetch(f"SELECT {OPENING}", key=locked.key)
        await locked.begin(opening)
        return locked

    @classmethod
    async def open_existing(cls, db: Connection, queue: str) -> LockedQueue | None:
        [found] = await db.fetch(
            "SELECT (SELECT paused FROM {queues} WHERE queue_key = :key), "
            f"(SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1)",
            key=key_of(queue),
        )
        return None if tuple(found) == (None, None) else await cls.open(db, queue)

    async def lock(self) -> None:
        while not (rows := await self.db.fetch(_LOCK, key=self.key)):
            columns = ["queue_key", "name", *_FIELDS]
            fresh = [(self.key, self.queue, *_values(self.row))]
            await self.db.run_all([*self.db.dialect.insert(QUEUES, columns, fresh, replace=False)])
        self._stored = tuple(rows[0])
        self.row = QueueRow(*self._stored)

    async def begin(self, opening: Sequence[Any]) -> None:
        """Take in the columns of `OPENING`, which must have been read after the lock was won."""
        self.now, version, first_new = opening
        migrations.refuse_newer(version)
        if first_new is not None:
            await self._admit(first_new)

    async def _admit(self, first: int) -> None:
        rows = await self.db.fetch(
            f"SELECT {JOB}, enqueued_at, ready_at FROM {INBOX} AND seq >= :first "
            f"ORDER BY seq LIMIT {ADMIT}",
            key=self.key,
            first=first,
        )
        jobs = [JobRow(*row[:7]) for row in rows]
        await self.load_lanes(job.grp for job in jobs)
        for job, row in zip(jobs, rows, strict=True):
            if row[8] > row[7]:
                self.schedule(job, row[8])
            else:
                self.to_back(job)
        self.inbox_pending = len(rows) == ADMIT
        # The producer has signalled. Only a listener that polls may have missed the inbox.
        self.row.added += 1
        self.wake = False
        self._changed.clear()
        await self.flush()

    @property
    def limits(self) -> Limits:
        row = self.row
        return encoding.unpack_limits(row.override_limits or row.declared_limits) or _NO_LIMITS

    async def fetch(self, sql: str, **params: Any) -> Sequence[Row]:
        return await self.db.fetch(sql, key=self.key, **params)

    async def jobs(self, ids: Sequence[str]) -> dict[str, JobRow]:
        sql = f"SELECT {JOB} FROM {{jobs@id}} WHERE id IN :ids AND queue_key = :key"
        return {row[1]: JobRow(*row) for row in await self.fetch(sql, ids=ids)} if ids else {}

    def tick(self) -> int:
        self.row.tick += STRIDE
        return self.row.tick

    def count(self, state: str, change: int) -> None:
        if state != "new":
            setattr(self.row, state, max(0, getattr(self.row, state) + change))

    # Lanes

    async def load_lanes(self, groups: Iterable[str]) -> None:
        """Read these groups' lanes, as is needed before a job enters or leaves one."""
        missing = list(set(groups) - self._lanes.keys())
        if not missing:
            return
        self._lanes.update({group: {} for group in missing})
        for row in await self.fetch(
            "SELECT tier, grp, size, head, turn, blocked_until FROM {lanes} "
            "WHERE grp IN :groups AND queue_key = :key",
            groups=missing,
        ):
            self._lanes[row[1]][row[0]] = Lane(*row)

    def lane(self, tier: int, group: str) -> Lane:
        """A lane that is about to change."""
        lanes = self._lanes[group]
        lane = lanes.get(tier)
        if lane is None:
            lane = lanes[tier] = Lane(tier, group)
        self._touched[lane] = None
        return lane

    def adopt(self, lane: Lane) -> None:
        """Take over a lane that a claim has just read. No other may be loaded from then on."""
        self._lanes.setdefault(lane.grp, {})[lane.tier] = lane

    async def reopen(self, groups: set[str]) -> None:
        """Put back in the rotation the lanes that waited for a slot in these groups."""
        await self.load_lanes(groups)
        for group in groups:
            for lane in self._lanes[group].values():
                if lane.blocked_until == NEVER:
                    self.lane(lane.tier, group).blocked_until = None

    async def reopen_until(self, time: int) -> None:
        """Put back in the rotation the lanes that were blocked until `time` at the latest."""
        await self.flush()
        await self.db.execute(
            "UPDATE {lanes@blocked} SET blocked_until = NULL WHERE queue_key = :key "
            "AND blocked_until >= :reopening AND blocked_until <= :time",
            key=self.key,
            reopening=self.row.next_reopening,
            time=time,
        )
        self._lanes.clear()

    def _enter(self, job: JobRow, columns: dict[str, Any]) -> Lane:
        self.move(job, "waiting", columns)
        self.wake = True
        lane = self.lane(job.tier, job.grp)
        if not lane.size:
            lane.head = lane.turn = self.tick()
            lane.blocked_until = None
        lane.size += 1
        return lane

    def to_back(self, job: JobRow, **columns: Any) -> None:
        self._enter(job, columns)
        self.writes.update(job.seq, {"pos": self.tick()})

    def to_front(self, job: JobRow, **columns: Any) -> None:
        lane = self._enter(job, columns)
        lane.head -= STRIDE
        self.writes.update(job.seq, {"pos": lane.head})

    async def requeue(self, job: JobRow, offset: int, **columns: Any) -> None:
        """Put a job behind the first `offset + 1` of its lane, or else at the back."""
        lane = self.lane(job.tier, job.grp)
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
                f"UPDATE {{jobs@waiting}} SET pos = pos - {STRIDE} "
                f"{LANE.partition(' ')[2]} AND pos <= :before",
                key=self.key,
                before=before,
                **where,
            )
            lane.head -= STRIDE
            before -= STRIDE
        self._enter(job, {**columns, "pos": (before + after) // 2})

    # Jobs

    def withdraw(self, job: JobRow) -> dict[str, Any]:
        """Take a job out of its state, and return the columns that this clears."""
        state, job.state = job.state, "new"
        self.count(state, -1)
        if state == "active":
            self.freed.add(job.grp)
            return {"token": None, "locked_until": None, "state_at": None}
        if state == "waiting":
            self.lane(job.tier, job.grp).size -= 1
        return {"state_at": None}

    def move(self, job: JobRow, state: str, columns: dict[str, Any]) -> None:
        self.writes.update(job.seq, {**self.withdraw(job), "state": state, **columns})
        job.state = state
        self.count(state, 1)
        self._changed[job.id] = None

    def schedule(self, job: JobRow, due: int, **columns: Any) -> None:
        self.move(job, "scheduled", {"state_at": due, "pos": self.tick(), **columns})
        if due < self.row.next_due:
            self.row.next_due = due
            self.wake = True

    def finish(self, job: JobRow, state: str, keep: int | None, **columns: Any) -> None:
        expiry = None if keep is None else self.now + keep
        self.move(
            job, state, {"state_at": self.now, "pos": self.tick(), "expires_at": expiry, **columns}
        )

    def delete(self, jobs: Sequence[JobRow]) -> None:
        for job in jobs:
            self.withdraw(job)
            self._changed[job.id] = None
        self.writes.delete([job.seq for job in jobs])

    def revoke(self, job: JobRow) -> None:
        """Tell a job's worker, if it has one, that the lock is going."""
        if job.state == "active" and job.token:
            self._revoked.add(job.token.partition(":")[0])

    def report(self, job: JobRow, progress: bytes) -> None:
        self.writes.update(job.seq, {"progress": progress})
        self._changed[job.id] = None

    async def add_errors(self, failures: Sequence[tuple[JobRow, Failure]]) -> None:
        if not failures:
            return
        sql = "SELECT seq, errors FROM {jobs@seq} WHERE seq IN :seqs"
        rows = await self.fetch(sql, seqs=[job.seq for job, _ in failures])
        earlier = {row[0]: row[1] for row in rows}
        for job, failure in failures:
            errors = encoding.append_error(earlier.get(job.seq), failure, job.attempts, self.now)
            self.writes.update(job.seq, {"errors": errors})

    # Writing

    async def flush(self) -> None:
        touched, self._touched = self._touched, {}
        columns = [field.name for field in fields(Lane)]
        kept = [lane for lane in touched if lane.size > 0]
        self.writes.put(LANES, [{name: getattr(lane, name) for name in columns} for lane in kept])
        emptied = defaultdict(list)
        for lane in touched:
            if lane.size <= 0:
                emptied[lane.tier].append(lane.grp)
        for tier, groups in emptied.items():
            self.writes.execute(
                "DELETE FROM {lanes} WHERE grp IN :groups AND queue_key = :key AND tier = :tier",
                groups=groups,
                tier=tier,
            )
        await self.writes.flush()

    async def hand_on_slots(self) -> None:
        """Let jobs that a concurrency limit held back have the slots that were freed."""
        limits, freed, self.freed = self.limits, self.freed, set()
        if freed and self.row.waiting:
            groups = freed - {""} if limits.group_limit.concurrency else set()
            await self.reopen(groups)
            self.wake |= bool(groups or limits.limit.concurrency)

    async def close(self, worker: str = "") -> None:
        """Write everything, and leave the notices. `worker` needs no telling to claim."""
        await self.hand_on_slots()
        row, notices = self.row, self.db.notices
        if self.wake or self.inbox_pending:
            row.added += 1
            notices.append(Notice(self.key, Signal.ADDED, (worker,) if worker else ()))
        if self._revoked:
            row.revoked += 1
            notices.append(Notice(self.key, Signal.REVOKED, tuple(self._revoked)))
        if self._changed:
            row.changed += 1
            notices.append(Notice(self.key, Signal.CHANGED, tuple(self._changed)))
        if (values := _values(row)) != self._stored:
            self.writes.execute(_SAVE, **dict(zip(_FIELDS, values, strict=True)))
        await self.flush()

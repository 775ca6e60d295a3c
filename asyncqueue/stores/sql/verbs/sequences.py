"""Whose turn it is in each sequence.

A key is a sequence too. Its job with the turn is its running job if that has started, and then at
most one more waits: its pending job. `keys` keeps to that by merging.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.rows import SEQUENCE_ROW, JobRow, SequenceRow, values_of
from asyncqueue.stores.sql.schema.tables import SEQUENCES, TURNS
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

_BY_ID = "{sequences} WHERE id IN :ids AND queue_key = :key"
_OF_SEQUENCE = "{turns} WHERE sequence_id = :id AND queue_key = :key"
# The lower bound spares PostgreSQL a walk over the turns that await vacuuming.
TURNS_OF = f"{_OF_SEQUENCE} AND turn > :after"


async def read_sequences(db: Connection, key: int, ids: Sequence[str]) -> dict[str, SequenceRow]:
    sql = f"SELECT {SEQUENCE_ROW} FROM {_BY_ID}"
    rows = await db.fetch(sql, key=key, ids=ids) if ids else ()
    return {row[0]: SequenceRow(*row) for row in rows}


class Sequences:
    """Some sequences of a locked queue, with the first two jobs of each."""

    def __init__(self, locked: LockedQueue) -> None:
        self._locked = locked
        self._rows: dict[str | None, SequenceRow] = {}
        self._stored: dict[str, dict[str, Any]] = {}
        self._current: dict[SequenceRow, JobRow] = {}
        """The job with the turn."""
        self._next: dict[SequenceRow, JobRow] = {}
        """For a key, the job that waits."""
        self._new_turns: dict[tuple[str, int], str] = {}

    @classmethod
    async def of(
        cls, locked: LockedQueue, jobs: Iterable[JobRow], others: Iterable[str] = ()
    ) -> Sequences:
        """Read the sequences of these jobs, and those with the `others` ids."""
        sequences = cls(locked)
        wanted = dict.fromkeys(others) | {job.sequence_id: job.sequence_name for job in jobs}
        if ids := [each for each in wanted if each is not None]:
            await locked.flush()
            found = await read_sequences(locked.db, locked.key, ids)
            sequences._stored = {row.id: values_of(row) for row in found.values()}
            sequences._rows = {at: found.get(at) or SequenceRow(at, wanted[at]) for at in ids}
            await sequences._read_jobs()
        return sequences

    async def _read_jobs(self) -> None:
        locked, rows = self._locked, self._rows.values()
        jobs = await locked.jobs([row.job for row in rows if row.job])
        jobs |= {end.job.id: end.job for end in locked.ends if end.job.turn is not None}
        for row in rows:
            if row.keep_until is not None and row.keep_until <= locked.now:
                row.started_at = None
            if (job := jobs.get(row.job or "")) and job.turn == row.turn:
                self._current[row] = job
            elif row.job:
                self._vacate(row)  # somebody has deleted the job's row by hand
        await locked.lanes.load(job.grp for job in self._current.values())
        abandoned = [row for row in rows if row.behind and not row.job]
        for job in await self._hand_on(abandoned):
            locked.set_due(job, max(job.ready_at, locked.now))
        self._next = await self._read_next([row for row in rows if row.name is None])

    async def _read_next(self, rows: Sequence[SequenceRow]) -> dict[SequenceRow, JobRow]:
        """The first job that waits in each of these sequences."""
        locked, found = self._locked, {}
        while rows := [row for row in rows if row.behind and row not in found]:
            await locked.flush()
            turns = await locked.db.fetch_each(
                f"SELECT sequence_id, turn, job FROM {TURNS_OF} ORDER BY turn LIMIT 1",
                [{"key": locked.key, "id": row.id, "after": row.turn} for row in rows],
            )
            jobs = await locked.jobs([name for _, _, name in turns])
            jobs |= {end.job.id: end.job for end in locked.ends if end.job.turn is not None}
            for row in {*rows} - {self._rows[each] for each, _, _ in turns}:
                row.behind = 0
            for each, turn, name in turns:
                if name in jobs and jobs[name].turn == turn:
                    found[self._rows[each]] = jobs[name]
                else:
                    self._remove_turn(self._rows[each], turn)
        await locked.lanes.load(job.grp for job in found.values())
        return found

    # Asking. The job that is given only names the sequence.

    def current(self, job: JobRow) -> JobRow | None:
        return self._current.get(self._rows[job.sequence_id])

    def running(self, job: JobRow) -> JobRow | None:
        current = self.current(job)
        return current if current and current.key_started_at is not None else None

    def pending(self, job: JobRow) -> JobRow | None:
        row = self._rows[job.sequence_id]
        return self._next.get(row) if self.running(job) else self._current.get(row)

    def last_start(self, job: JobRow) -> int | None:
        """When a job of this key last started its first attempt."""
        running = self.running(job)
        return running.key_started_at if running else self._rows[job.sequence_id].started_at

    # Changing.

    def join(self, job: JobRow) -> bool:
        """Put a job at the back, and say whether it has the turn. The caller sets its state."""
        row, turn = self._rows[job.sequence_id], self._locked.tick()
        self._locked.update(job, turn=turn)
        if row.job is None:
            self._give_turn(row, job)
            return True
        self._new_turns[row.id, turn] = job.id
        self._next.setdefault(row, job)
        row.behind += 1
        return False

    def join_as_running(self, job: JobRow) -> None:
        """Give the turn to a keyed job that has started elsewhere, ahead of any pending job."""
        if pending := self.pending(job):
            self.leave(pending)
        self.join(job)
        if pending:
            self.join(pending)
            self.set_due(pending, pending.ready_at)

    def set_due(self, job: JobRow, due: int) -> None:
        """Let a job that has joined wait for its turn, and for this time."""
        if self.current(job) is job:
            self._locked.set_due(job, due)
        else:
            self._locked.put_behind(job, "sequence" if job.key_name is None else "key", due)

    def leave(self, job: JobRow) -> None:
        """Take a job out. If it had the turn, nobody has that until `advance` or `join`."""
        row = self._rows[job.sequence_id]
        if self._current.get(row) is job:
            self._vacate(row)
            if job.key_started_at is not None:
                row.started_at = job.key_started_at
        elif job.turn is not None:
            self._remove_turn(row, job.turn)
        if job.throttle and row.started_at is not None:
            row.keep_until = max(row.keep_until or 0, row.started_at + job.throttle)
        if job.state == "new":  # it is deleted, or about to be placed
            job.turn = None
        else:
            self._locked.update(job, turn=None, key_started_at=None, keep_later=None)

    def set_blocked(self, job: JobRow, at: int | None) -> None:
        """Record since when the job with the turn has been failed, or that it no longer is."""
        self._set_blocked(self._rows[job.sequence_id], at)

    async def advance(self) -> list[JobRow]:
        """Hand on each turn that nobody has. Returns the jobs that now have one, and still wait."""
        await self._hand_on([row for row in self._rows.values() if not row.job])
        return [job for job in self._current.values() if job.behind]

    async def _hand_on(self, rows: Sequence[SequenceRow]) -> list[JobRow]:
        found = await self._read_next(rows)
        for row, job in found.items():
            self._remove_turn(row, job.turn or 0)
            self._give_turn(row, job)
        return list(found.values())

    def _give_turn(self, row: SequenceRow, job: JobRow) -> None:
        row.job, row.turn, self._current[row] = job.id, job.turn or 0, job

    def _vacate(self, row: SequenceRow) -> None:
        row.job = None
        self._current.pop(row, None)
        self._set_blocked(row, None)

    def _set_blocked(self, row: SequenceRow, at: int | None) -> None:
        self._locked.count("blocked_sequences", (at is not None) - (row.blocked_at is not None))
        row.blocked_at = at

    def _remove_turn(self, row: SequenceRow, turn: int) -> None:
        row.behind = max(0, row.behind - 1)
        self._next.pop(row, None)
        if self._new_turns.pop((row.id, turn), None) is None:
            sql = f"DELETE FROM {_OF_SEQUENCE} AND turn = :turn"
            self._locked.writes.execute(sql, id=row.id, turn=turn)

    def save(self) -> None:
        writes, kept, dropped = self._locked.writes, [], []
        for row in self._rows.values():
            if row.job:
                row.keep_until = None
            elif (row.keep_until or 0) <= self._locked.now:
                dropped += [row.id] if row.id in self._stored else []
                continue
            if (values := values_of(row)) != self._stored.get(row.id):
                kept.append(values)
        writes.put(SEQUENCES, kept)
        if dropped:
            writes.execute(f"DELETE FROM {_BY_ID}", ids=dropped)
        turns = self._new_turns.items()
        writes.put(TURNS, [{"sequence_id": at, "turn": n, "job": job} for (at, n), job in turns])


async def release(locked: LockedQueue) -> None:
    """Let go the jobs that waited for those in `locked.ends`, or for revoked locks that ended."""
    ends = [end for end in locked.ends if end.job.turn is not None]
    locks, locked.revoked.ended = locked.revoked.ended, []
    await locked.flush()
    found = await locked.jobs([lock.id for lock in locks])
    same_ids = [job for job in found.values() if job.behind]
    sequences = await Sequences.of(
        locked,
        [*(end.job for end in ends), *same_ids],
        [lock.sequence_id for lock in locks if lock.sequence_id],
    )
    for end in ends:
        if end.job.blocks_sequence:
            sequences.set_blocked(end.job, locked.now)
        else:
            sequences.leave(end.job)
    await let_go(locked, [*await sequences.advance(), *(j for j in same_ids if j.turn is None)])
    sequences.save()


async def let_go(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    """Make due the jobs that have just got their turn, in the order in which they began to wait."""
    await locked.lanes.load(job.grp for job in jobs)
    for job in sorted(jobs, key=attrgetter("pos")):
        locked.set_due(job, max(job.ready_at, locked.now))

"""The revoked locks of a locked queue.

There are never more of them than running handlers, and as a rule none. So a transaction on a queue
that has any begins by reading them all.
"""

from __future__ import annotations

from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.rows import REVOKED_LOCKS, Behind, JobRow, RevokedLock, values_of
from asyncqueue.stores.sql.schema.tables import NEVER, REVOKED
from asyncqueue.stores.sql.verbs.write_buffer import WriteBuffer

ONE = "WHERE queue_key = :key AND id = :id AND locked_by = :token"


class RevokedLocks:
    def __init__(self, writes: WriteBuffer) -> None:
        self.locks: dict[tuple[str, str], RevokedLock] = {}
        """By job id and token."""
        self.ended: list[RevokedLock] = []
        """The locks whose end the jobs that waited for them are yet to learn."""
        self._writes = writes
        self._unsaved: set[tuple[str, str]] = set()
        self._taken: set[tuple[str, str | None]] | None = None
        """The ids and the sequences that the locks have, once that has been asked."""

    async def load(self, db: Connection, key: int) -> None:
        locks = [RevokedLock(*row) for row in await db.fetch(REVOKED_LOCKS, key=key)]
        self.locks = {(lock.id, lock.locked_by): lock for lock in locks}

    @property
    def next_expiry(self) -> int:
        return min(lock.locked_until for lock in self.locks.values()) if self.locks else NEVER

    def expired_by(self, now: int) -> list[RevokedLock]:
        return [lock for lock in self.locks.values() if lock.locked_until <= now]

    def in_the_way_of(self, job: JobRow) -> Behind | None:
        """What a revoked lock shares with this job, if that keeps the job from starting."""
        if not self.locks:
            return None
        if self._taken is None:
            self._taken = {("id", lock.id) for lock in self.locks.values()}
            self._taken |= {("sequence", lock.sequence_id) for lock in self.locks.values()}
        if job.turn is not None and ("sequence", job.sequence_id) in self._taken:
            return "sequence" if job.key_name is None else "key"
        return "id" if ("id", job.id) in self._taken else None

    def add(self, job: JobRow, until: int) -> None:
        token = job.locked_by or ""
        lock = RevokedLock(job.id, token, job.grp, job.sequence_id, job.in_batch, until)
        self.locks[job.id, token], self._taken = lock, None
        self._unsaved.add((job.id, token))

    def renew(self, name: str, token: str, until: int) -> None:
        if lock := self.locks.get((name, token)):
            lock.locked_until = until
            self._unsaved.add((name, token))

    def end(self, name: str, token: str) -> RevokedLock | None:
        if lock := self.locks.pop((name, token), None):
            self.ended.append(lock)
            self._taken = None
            self._unsaved.add((name, token))
        return lock

    def save(self) -> int:
        """Returns how many locks there are."""
        unsaved, self._unsaved = sorted(self._unsaved), set()
        self._writes.put(REVOKED, [values_of(self.locks[at]) for at in unsaved if at in self.locks])
        for name, token in unsaved:
            if (name, token) not in self.locks:
                self._writes.execute(f"DELETE FROM {{revoked}} {ONE}", id=name, token=token)
        return len(self.locks)

"""Limits and holds, as a claim meets them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import pack
from asyncqueue.stores.sql.schema.rows import (
    JobRow,
    Lane,
    QueueRow,
    RevokedLock,
    columns,
    values_of,
)
from asyncqueue.stores.sql.schema.tables import GROUPS, NEVER
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.limits import Limit, window_of

_NO_LIMIT = Limit()
_BUSY = (
    "SELECT grp, COUNT(*) FROM {jobs@busy} WHERE queue_key = :key AND state = 'active' "
    "AND grp <> '' AND grp IN :groups"
)


@dataclass(slots=True)
class _GroupRow:
    grp: str
    keep_until: int = 0
    starts: bytes | None = None
    held_until: int | None = None


async def _read_groups(db: Connection, key: int, groups: Collection[str]) -> dict[str, _GroupRow]:
    """A row for each group, whether or not it has one stored."""
    sql = f"SELECT {columns(_GroupRow)} FROM {{groups}} WHERE grp IN :groups AND queue_key = :key"
    stored = await db.fetch(sql, key=key, groups=[*groups]) if groups else ()
    return {group: _GroupRow(group) for group in groups} | {r[0]: _GroupRow(*r) for r in stored}


class LimitCheck:
    """How many more jobs one limit lets start now."""

    def __init__(
        self,
        limit: Limit,
        now: int,
        active: int = 0,
        starts: bytes | None = None,
        held_until: int = 0,
    ) -> None:
        self.started = 0
        self.held = held_until > now
        self._held_until = held_until
        self._now = now
        self._slots = limit.concurrency - active if limit.concurrency else NEVER
        count, period = window_of(limit)
        self._span = period + min(50, -(-period // 50))
        self._grain = max(1, period // 50)
        # Starts within one grain share an entry, [time of the last, how many], so a window has
        # about fifty entries whatever the rate.
        entries = json.loads(starts) if starts and count else []
        self._window = [(at, n) for at, n in entries if at + self._span > now]
        self._tokens: int = count - sum(n for _, n in self._window) if count else NEVER
        self.has_rate = count > 0

    @property
    def room(self) -> int:
        return 0 if self.held else min(self._slots, self._tokens) - self.started

    @property
    def out_of_slots(self) -> bool:
        return self._slots <= self.started

    def reopens_at(self) -> int:
        """When a check without room may have some again; `NEVER` if that takes a freed slot."""
        if self.held:
            return self._held_until
        if self.out_of_slots:
            return NEVER
        tokens = self._tokens - self.started
        for at, count in self._window:
            tokens += count
            if tokens > 0:
                return int(at + self._span)
        return self.spent_at

    @property
    def spent_at(self) -> int:
        return self._now + self._span

    def starts(self) -> bytes:
        """The window, with the starts of this claim."""
        *earlier, (at, count) = self._window or [(0, 0)]
        if count and at // self._grain >= self._now // self._grain:
            return pack([*earlier, [max(at, self._now), count + self.started]])
        return pack([*self._window, [self._now, self.started]])


class LimitChecks:
    """The queue's own check, and those of the groups that a claim has come to."""

    def __init__(
        self, db: Connection, key: int, row: QueueRow, now: int, revoked: Iterable[RevokedLock]
    ) -> None:
        self._revoked = [lock.grp for lock in revoked if not lock.in_batch]
        running = row.active - row.batch_items + len(self._revoked)
        self.queue = LimitCheck(row.limits.limit, now, running, row.starts)
        self._db = db
        self._key = key
        self._row = row
        self._now = now
        self._group_limit = row.limits.group_limit
        self._groups: dict[str, LimitCheck] = {}
        self._stored: dict[str, _GroupRow] = {}
        self._open = LimitCheck(_NO_LIMIT, now)

    @classmethod
    def of_queue(cls, locked: LockedQueue) -> LimitChecks:
        return cls(locked.db, locked.key, locked.row, locked.now, locked.revoked.locks.values())

    def of(self, group: str) -> LimitCheck:
        return self._groups.get(group, self._open)

    async def load(self, groups: Iterable[str]) -> None:
        limit, any_held = self._group_limit, self._row.groups_held_until > self._now
        if not (limit.concurrency or limit.rate or any_held):
            return
        missing = set(groups) - self._groups.keys()
        if any_held or limit.rate:
            self._stored |= await _read_groups(self._db, self._key, missing)
        active = {}
        if limit.concurrency and (limited := missing - {""}):
            but_batch_items = " AND in_batch IS NULL" if self._row.batch_items else ""
            sql = f"{_BUSY}{but_batch_items} GROUP BY grp"
            active = dict(await self._db.fetch(sql, key=self._key, groups=[*limited]))
        revoked = Counter(self._revoked)
        for group in missing:
            stored = self._stored.get(group) or _GroupRow(group)
            self._groups[group] = LimitCheck(
                limit if group else _NO_LIMIT,
                self._now,
                active.get(group, 0) + revoked[group],
                stored.starts,
                stored.held_until or 0,
            )

    def save(self, locked: LockedQueue) -> None:
        if self.queue.has_rate and self.queue.started:
            locked.row.starts = self.queue.starts()
        # A group in which a job has started has no hold to keep its row for.
        locked.writes.put(
            GROUPS,
            [
                values_of(_GroupRow(group, check.spent_at, check.starts()))
                for group, check in self._groups.items()
                if check.has_rate and check.started
            ],
        )


def block(locked: LockedQueue, lane: Lane | JobRow, check: LimitCheck) -> None:
    """Take a lane, or a job's, out of the rotation until its group has room again."""
    until = check.reopens_at()
    locked.lanes.edit(lane.tier, lane.grp).blocked_until = until
    if until < locked.row.next_reopening:
        locked.row.next_reopening = until
        locked.wake = True


async def block_lanes(locked: LockedQueue, arrivals: Sequence[JobRow]) -> None:
    """Block the lanes of these jobs now if their groups have no room, so no claim has to."""
    checks = LimitChecks.of_queue(locked)
    await checks.load(job.grp for job in arrivals)
    for job in arrivals:
        check = checks.of(job.grp)
        # Only a claim waits for a slot: one may have been freed earlier in this transaction.
        if check.room <= 0 and not check.out_of_slots:
            block(locked, job, check)


async def count_active(db: Connection, key: int, groups: Sequence[str]) -> dict[str, int]:
    return dict(await db.fetch(f"{_BUSY} GROUP BY grp", key=key, groups=groups))


async def hold_groups(locked: LockedQueue, untils: Mapping[str, int]) -> None:
    """Start nothing in these groups before these times. No hold is shortened."""
    if untils:
        rows = (await _read_groups(locked.db, locked.key, untils)).values()
        for row in rows:
            row.held_until = max(row.held_until or 0, untils[row.grp])
            row.keep_until = max(row.keep_until, row.held_until)
        locked.writes.put(GROUPS, [values_of(row) for row in rows])
        locked.row.groups_held_until = max(locked.row.groups_held_until, *untils.values())

"""Limits and holds, as a claim meets them."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import pack
from asyncqueue.stores.sql.schema.rows import JobRow, Lane, QueueRow
from asyncqueue.stores.sql.schema.tables import HOLDS, NEVER, RATES
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.limits import Limit, window_of

_NO_LIMIT = Limit()
_BUSY = (
    "SELECT grp, COUNT(*) FROM {jobs@busy} WHERE queue_key = :key AND state = 'active' "
    "AND grp <> '' AND grp IN :groups"
)
_HELD = "SELECT grp, held_until FROM {holds} WHERE grp IN :groups AND queue_key = :key"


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

    def __init__(self, db: Connection, key: int, row: QueueRow, now: int) -> None:
        limits = row.limits
        self.queue = LimitCheck(limits.limit, now, row.active - row.riders, row.starts)
        self._db = db
        self._key = key
        self._row = row
        self._now = now
        self._group_limit = limits.group_limit
        self._groups: dict[str, LimitCheck] = {}
        self._open = LimitCheck(_NO_LIMIT, now)

    def of(self, group: str) -> LimitCheck:
        return self._groups.get(group, self._open)

    async def load(self, groups: Iterable[str]) -> None:
        limit, any_held = self._group_limit, self._row.groups_held_until > self._now
        if not (limit.concurrency or limit.rate or any_held):
            return
        missing = set(groups) - self._groups.keys()
        limited = missing - {""}
        held = await self._read(_HELD, missing if any_held else ())
        but_riders = " AND rider IS NULL" if self._row.riders else ""
        active = await self._read(
            f"{_BUSY}{but_riders} GROUP BY grp", limited if limit.concurrency else ()
        )
        starts = await self._read(
            "SELECT grp, starts FROM {rates} WHERE grp IN :groups AND queue_key = :key",
            limited if limit.rate else (),
        )
        for group in missing:
            self._groups[group] = LimitCheck(
                limit if group else _NO_LIMIT,
                self._now,
                active.get(group, 0),
                starts.get(group),
                held.get(group, 0),
            )

    async def _read(self, sql: str, groups: Collection[str]) -> dict[str, Any]:
        return dict(await self._db.fetch(sql, key=self._key, groups=[*groups])) if groups else {}

    def save(self, locked: LockedQueue) -> None:
        if self.queue.has_rate and self.queue.started:
            locked.row.starts = self.queue.starts()
        locked.writes.put(
            RATES,
            [
                {"grp": group, "spent_at": check.spent_at, "starts": check.starts()}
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
    checks = LimitChecks(locked.db, locked.key, locked.row, locked.now)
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
        held = dict(await locked.fetch(_HELD, groups=list(untils)))
        later = {group: until for group, until in untils.items() if until > held.get(group, 0)}
        locked.writes.put(HOLDS, [{"grp": grp, "held_until": at} for grp, at in later.items()])
        locked.row.groups_held_until = max(locked.row.groups_held_until, *untils.values())

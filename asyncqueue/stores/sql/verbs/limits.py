"""Limits, as a claim meets them."""

from __future__ import annotations

import json
from collections.abc import Iterable

from asyncqueue.stores.sql.schema.encoding import pack
from asyncqueue.stores.sql.schema.tables import NEVER, RATES
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.limits import Limit

_NO_LIMIT = Limit()


class LimitCheck:
    """How many more jobs one limit lets start now."""

    def __init__(self, limit: Limit, now: int, active: int = 0, starts: bytes | None = None):
        self.started = 0
        self._now = now
        self._slots = limit.concurrency - active if limit.concurrency else NEVER
        count, period = limit._window
        self._span = period + min(50, -(-period // 50))
        self._grain = max(1, period // 50)
        # Starts within one grain share an entry, [time of the last, how many], so a window has
        # about fifty entries whatever the rate.
        entries = json.loads(starts) if starts and count else []
        self._window: list[list[int]] = [e for e in entries if e[0] + self._span > now]
        self._tokens = count - sum(n for _, n in self._window) if count else NEVER
        self.has_rate = count > 0

    @property
    def room(self) -> int:
        return min(self._slots, self._tokens) - self.started

    def reopens_at(self) -> int:
        """When a check without room has some again; `NEVER` if that takes a freed slot."""
        if self._slots <= self.started:
            return NEVER
        tokens = self._tokens - self.started
        for at, count in self._window:
            tokens += count
            if tokens > 0:
                return at + self._span
        return self.spent_at

    @property
    def spent_at(self) -> int:
        return self._now + self._span

    def starts(self) -> bytes:
        """The window, with the starts of this claim."""
        *earlier, (at, count) = self._window or [[0, 0]]
        if count and at // self._grain >= self._now // self._grain:
            return pack([*earlier, [max(at, self._now), count + self.started]])
        return pack([*self._window, [self._now, self.started]])


class LimitChecks:
    """The queue's own check, and those of the groups that a claim has come to."""

    def __init__(self, locked: LockedQueue) -> None:
        limits, row = locked.limits, locked.row
        self.queue = LimitCheck(limits.limit, locked.now, row.active, row.starts)
        self._locked = locked
        self._group_limit = limits.group_limit
        self._groups: dict[str, LimitCheck] = {}
        self._open = LimitCheck(_NO_LIMIT, locked.now)

    def of(self, group: str) -> LimitCheck:
        return self._groups.get(group, self._open)

    async def load(self, groups: Iterable[str]) -> None:
        locked, limit = self._locked, self._group_limit
        if limit == _NO_LIMIT or not (missing := list({*groups} - {"", *self._groups})):
            return
        active: dict[str, int] = {}
        starts: dict[str, bytes] = {}
        if limit.concurrency:
            rows = await locked.fetch(
                "SELECT grp, COUNT(*) FROM {jobs@busy} WHERE queue_key = :key "
                "AND state = 'active' AND grp <> '' AND grp IN :groups GROUP BY grp",
                groups=missing,
            )
            active = {row[0]: row[1] for row in rows}
        if limit.rate:
            sql = "SELECT grp, starts FROM {rates} WHERE grp IN :groups AND queue_key = :key"
            starts = {row[0]: row[1] for row in await locked.fetch(sql, groups=missing)}
        for group in missing:
            self._groups[group] = LimitCheck(
                limit, locked.now, active.get(group, 0), starts.get(group)
            )

    def save(self) -> None:
        if self.queue.has_rate and self.queue.started:
            self._locked.row.starts = self.queue.starts()
        self._locked.writes.put(
            RATES,
            [
                {"grp": group, "spent_at": check.spent_at, "starts": check.starts()}
                for group, check in self._groups.items()
                if check.has_rate and check.started
            ],
        )

"""The lanes of a locked queue: those that have been read, and what has changed in them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields

from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.rows import LANE_ROW, Lane
from asyncqueue.stores.sql.schema.tables import LANES, NEVER
from asyncqueue.stores.sql.verbs.write_buffer import WriteBuffer

OF_GROUPS = f"SELECT {LANE_ROW} FROM {{lanes}} WHERE grp IN :groups AND queue_key = :key"
OPEN = (
    f"SELECT {LANE_ROW} FROM {{lanes@rotation}} WHERE queue_key = :key AND blocked_until IS NULL "
    "ORDER BY tier, turn LIMIT :most OFFSET :skip"
)
_FIELDS = [field.name for field in fields(Lane)]


class Lanes:
    def __init__(self, db: Connection, key: int) -> None:
        self._db = db
        self._key = key
        self._known: defaultdict[str, dict[int, Lane]] = defaultdict(dict)
        self._loaded: set[str] = set()
        self._changed: dict[Lane, None] = {}

    async def load(self, groups: Iterable[str]) -> None:
        """Read these groups' lanes, as is needed before a job enters or leaves one."""
        if missing := list(set(groups) - self._loaded):
            self._loaded.update(missing)
            for row in await self._db.fetch(OF_GROUPS, key=self._key, groups=missing):
                self._remember(Lane(*row))

    async def read_open(self, most: int, skip: int) -> list[Lane]:
        """A page of the rotation, as it was at the last flush."""
        rows = await self._db.fetch(OPEN, key=self._key, most=most, skip=skip)
        return [self._remember(Lane(*row)) for row in rows]

    def _remember(self, lane: Lane) -> Lane:
        return self._known[lane.grp].setdefault(lane.tier, lane)

    def edit(self, tier: int, group: str) -> Lane:
        """A lane that is about to change."""
        lane = self._known[group].get(tier) or self._remember(Lane(tier, group))
        self._changed[lane] = None
        return lane

    async def reopen(self, groups: set[str]) -> None:
        """Put back in the rotation the lanes that waited for a slot in these groups."""
        await self.load(groups)
        for group in groups:
            for lane in self._known[group].values():
                if lane.blocked_until == NEVER:
                    self.edit(lane.tier, group).blocked_until = None

    async def reopen_between(self, first: int, last: int) -> None:
        """Reopen the lanes that were blocked until a time in this range. Flush beforehand."""
        await self._db.execute(
            "UPDATE {lanes@blocked} SET blocked_until = NULL WHERE queue_key = :key "
            "AND blocked_until >= :first AND blocked_until <= :last",
            key=self._key,
            first=first,
            last=last,
        )
        self._known.clear()
        self._loaded.clear()

    def save(self, writes: WriteBuffer) -> None:
        if not self._changed:
            return
        changed, self._changed = self._changed, {}
        kept = [lane for lane in changed if lane.size > 0]
        writes.put(LANES, [{name: getattr(lane, name) for name in _FIELDS} for lane in kept])
        emptied = defaultdict(list)
        for lane in changed:
            if lane.size <= 0:
                emptied[lane.tier].append(lane.grp)
        for tier, groups in emptied.items():
            writes.execute(
                "DELETE FROM {lanes} WHERE grp IN :groups AND queue_key = :key AND tier = :tier",
                groups=groups,
                tier=tier,
            )

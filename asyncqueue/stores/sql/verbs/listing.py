"""Listing jobs a page at a time, which takes no lock."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import pack
from asyncqueue.stores.sql.schema.rows import LANE, Lane
from asyncqueue.stores.sql.schema.tables import JOBS, NEVER
from asyncqueue.stores.sql.verbs import finding, lanes
from asyncqueue.stores.sql.verbs.finding import SUMMARY, FoundRow
from asyncqueue.values import checks
from asyncqueue.values.model import State

_ROOM = BATCH_BYTES // BATCH
_WAITING = "{jobs@waiting} WHERE queue_key = :key AND state = 'waiting'"
_TIMELINE = "{jobs@timeline} WHERE queue_key = :key AND state = :state AND state_at IS NOT NULL"


@dataclass(frozen=True)
class Scan:
    key: int
    state: State
    task: str | None
    group: str | None
    cursor: str | None
    limit: int
    reverse: bool

    async def run(self, db: Connection) -> tuple[list[StoredJob], str | None]:
        order = ("tier", "grp", "pos") if self.state == "waiting" else ("state_at", "pos")
        after = {} if self.cursor is None else _read_cursor(self.cursor, order)
        by_lane = self.state == "waiting" and self.group is not None
        filtered = self.task is not None or (self.group is not None and not by_lane)
        most = max(self.limit, BATCH) if filtered else self.limit
        if by_lane:
            rows = await self._read_group(db, after, most + 1)
        else:
            rows = await self._read_all(db, order, after, most + 1)

        page: list[FoundRow] = []
        cursor = None
        for seen, row in enumerate(rows, 1):
            if self.task in (None, row.task) and self.group in (None, row.grp):
                page.append(row)
            if (len(page) == self.limit or seen == most) and seen < len(rows):
                place = [getattr(row, column) for column in order]
                cursor = base64.urlsafe_b64encode(pack(place)).decode()
                break
        whole = await finding.complete(db, self.key, page, SUMMARY, _ROOM)
        # A job that had to be read again may have moved on meanwhile.
        page = [whole[row.id] for row in page if row.id in whole]
        page = [row for row in page if row.state == self.state]
        return await finding.describe(db, page, SUMMARY), cursor

    async def _read_all(
        self, db: Connection, order: Sequence[str], after: dict[str, Any], most: int
    ) -> list[FoundRow]:
        source = _WAITING if self.state == "waiting" else _TIMELINE
        if after:
            source += f" AND {db.dialect.past(order, '<' if self.reverse else '>')}"
        sorting = ", ".join(f"{column} DESC" if self.reverse else column for column in order)
        source += f" ORDER BY {sorting} LIMIT :most"
        return await finding.select(
            db, source, SUMMARY, _ROOM, key=self.key, state=self.state, most=most, **after
        )

    async def _read_group(self, db: Connection, after: dict[str, Any], most: int) -> list[FoundRow]:
        """Read a group's own lanes, so that no other group's jobs cost anything."""
        found = await db.fetch(lanes.OF_GROUPS, key=self.key, groups=[self.group])
        tiers = sorted((Lane(*row).tier for row in found), reverse=self.reverse)
        source = f"{LANE} AND pos <= :tail ORDER BY pos{' DESC' * self.reverse} LIMIT :most"
        rows: list[FoundRow] = []
        for tier in tiers:
            span = {"tier": tier, "grp": self.group, "head": -NEVER, "tail": NEVER}
            if after and tier == after["tier"]:
                span |= {"tail": after["pos"] - 1} if self.reverse else {"head": after["pos"] + 1}
            elif after and (tier > after["tier"]) == self.reverse:
                continue
            rows += await finding.select(
                db, source, SUMMARY, _ROOM, key=self.key, most=most - len(rows), **span
            )
            if len(rows) == most:
                break
        return rows


def _read_cursor(cursor: str, order: Sequence[str]) -> dict[str, Any]:
    try:
        values = json.loads(base64.b64decode(cursor, altchars=b"-_", validate=True))
        place = dict(zip(order, values, strict=True))
        for column, value in place.items():
            if JOBS.columns[column] == "int":
                checks.integer(column, value, -NEVER, NEVER)
            elif value != "":
                checks.name(column, value)
    except (ValueError, TypeError, RecursionError):
        raise ConfigurationError(
            f"{checks.brief(cursor)} is not a cursor of this listing; pass one from an earlier page"
        ) from None
    return place

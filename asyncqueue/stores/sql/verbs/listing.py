"""Listing jobs a page at a time, which takes no lock."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import pack
from asyncqueue.stores.sql.schema.rows import LANE, Lane, sequence_id
from asyncqueue.stores.sql.schema.tables import JOBS, NEVER
from asyncqueue.stores.sql.verbs import finding, lanes
from asyncqueue.stores.sql.verbs.finding import SUMMARY, FoundRow
from asyncqueue.stores.sql.verbs.sequences import TURNS_OF, read_sequences
from asyncqueue.values import checks
from asyncqueue.values.model import FINISHED, State

_ROOM = BATCH_BYTES // BATCH
_WAITING = "{jobs@waiting} WHERE queue_key = :key AND state = 'waiting'"
_TIMELINE = "{jobs@timeline} WHERE queue_key = :key AND state = :state AND state_at IS NOT NULL"


@dataclass(frozen=True)
class Scan:
    key: int
    state: State
    task: str | None
    group: str | None
    sequence: str | None
    cursor: str | None
    limit: int
    reverse: bool

    async def run(self, db: Connection) -> tuple[list[StoredJob], str | None]:
        by_turn = self.sequence is not None and self.state not in FINISHED
        by_lane = not by_turn and self.state == "waiting" and self.group is not None
        order: Sequence[str] = ("state_at", "pos")
        if by_turn or self.state == "waiting":
            order = ("turn",) if by_turn else ("tier", "grp", "pos")
        after = {} if self.cursor is None else _read_cursor(self.cursor, order)
        filtered = (
            self.task is not None
            or (self.group is not None and not by_lane)
            or (self.sequence is not None and not by_turn)
        )
        most = max(self.limit, BATCH) if filtered else self.limit
        if by_turn:
            rows = await self._read_sequence(db, after, most + 1)
        elif by_lane:
            rows = await self._read_group(db, after, most + 1)
        else:
            rows = await self._read_all(db, order, after, most + 1)

        page: list[FoundRow] = []
        cursor = None
        for seen, row in enumerate(rows, 1):
            if self._selects(row):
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

    def _selects(self, row: FoundRow) -> bool:
        return (
            row.state == self.state
            and self.task in (None, row.task)
            and self.group in (None, row.grp)
            and self.sequence in (None, row.sequence_name)
        )

    async def _read_sequence(
        self, db: Connection, after: dict[str, Any], most: int
    ) -> list[FoundRow]:
        """Read the job that has the turn and, for scheduled jobs, those that wait for it."""
        name = sequence_id(self.sequence or "")
        sequence = (await read_sequences(db, self.key, [name])).get(name)
        if sequence is None or sequence.job is None:
            return []
        low, high = (
            (-1, after.get("turn", NEVER)) if self.reverse else (after.get("turn", -1), NEVER)
        )
        turns = [(sequence.turn, sequence.job)] if low < sequence.turn < high else []
        if self.state == "scheduled":
            turns += map(
                tuple,
                await db.fetch(
                    f"SELECT turn, job FROM {TURNS_OF} AND turn < :before "
                    f"ORDER BY turn{' DESC' * self.reverse} LIMIT :most",
                    key=self.key,
                    id=name,
                    after=max(low, sequence.turn),
                    before=high,
                    most=most,
                ),
            )
        turns = sorted(turns, reverse=self.reverse)[:most]
        jobs = await finding.read(db, self.key, [job for _, job in turns], SUMMARY)
        # A job that has left meanwhile still counts, as a stand-in, towards the page's cursor.
        gone = FoundRow(0, "", "", "deleted", 0, "", 0, 0, 0, 0)
        return [replace(jobs.get(job, gone), turn=turn) for turn, job in turns]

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

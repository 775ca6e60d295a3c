"""Where a search of a queue's inbox may start, on PostgreSQL.

While any transaction stays open, PostgreSQL keeps the index entries of admitted jobs, and a search
from the start walks over them all. It can't simply start after the last job admitted, since a job
with a lower `seq` may commit later. But whoever inserts a job locks the table before drawing a
`seq`. So once the transactions that had that lock at some moment are over, no job can appear below
the highest `seq` of that moment.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from time import monotonic

from asyncqueue.stores.sql.dialects.postgres import INBOX_BLOCK, INBOX_KEY, Postgres
from asyncqueue.stores.sql.engines.connection import ServerConnection
from asyncqueue.stores.sql.schema.rows import INBOX

JOBS, SECONDS = 200, 0.5
"""A floor is raised after this many jobs, and no sooner than this."""

# A prepared transaction has no process, and no longer the id that it had.
_WRITERS = (
    "SELECT (SELECT MAX(seq) FROM {jobs}), ARRAY(SELECT CASE WHEN pid IS NULL THEN 'prepared' "
    "ELSE virtualtransaction END FROM pg_locks WHERE relation = to_regclass(:jobs) "
    "AND mode = 'RowExclusiveLock')"
)
_FIRST = f"SELECT seq FROM {INBOX} AND {INBOX_KEY} >= :block ORDER BY seq LIMIT 1"


@dataclass(slots=True)
class Floor:
    seq: int = 0
    """The inbox has no job below this, and never will."""
    jobs: int = 0
    """How many jobs have gone by since the last look."""
    _looked_at: float = 0
    _highest: int = 0
    _writers: Set[str] = frozenset()

    @property
    def block(self) -> int:
        """The floor as a key of the inbox's index."""
        return self.seq // INBOX_BLOCK

    async def raise_if_due(self, db: ServerConnection, dialect: Postgres, key: int) -> None:
        if self.jobs < JOBS or monotonic() < self._looked_at + SECONDS:
            return
        self.jobs, self._looked_at = 0, monotonic()
        earlier, earlier_writers = self._highest, self._writers
        [(highest, writers)] = await db.call(
            dialect.bind(_WRITERS, {"jobs": dialect.table("jobs")})
        )
        highest = highest or 0
        if highest < self.seq:  # the server has lost its last writes, or the jobs were deleted
            self.seq = earlier = 0
        elif earlier_writers & {*writers} or "prepared" in writers:
            return
        self._highest, self._writers = highest, {*writers}
        settled = earlier if writers else highest
        first = await db.call(dialect.bind(_FIRST, {"key": key, "block": self.block}))
        self.seq = min([settled, *(row["seq"] for row in first)])

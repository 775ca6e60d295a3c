"""Bringing a database to the current format. Nothing outside this folder knows of earlier ones.

A migration first raises the version in `format`, which stops older code. It then changes the tables
(`reshaping`), and last the rows (`converting`). Each transaction records how far it has come in
that same row, so any process can carry on from there.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from time import monotonic

from asyncqueue.errors import ConfigurationError, IncompatibleStore
from asyncqueue.logs import log
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, Statement
from asyncqueue.stores.sql.schema import tables
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.migrations import converting, reshaping
from asyncqueue.stores.sql.schema.rows import VERSION
from asyncqueue.stores.sql.schema.version import refuse_newer

LOG_INTERVAL = 2
"""Seconds between reports of progress."""

_RESHAPING, _DROPPING = "tables", "old tables"
_STAGES = [_RESHAPING, *converting.STAGES, _DROPPING]


@dataclass(frozen=True, slots=True)
class _Progress:
    version: int | None
    """None if there is no schema, and 0 if its creation was cut short."""
    stage: str | None = None
    reached: int = 0

    @property
    def is_complete(self) -> bool:
        return self.version == FORMAT and self.stage is None


async def _read_progress(db: Connection) -> _Progress:
    if not await reshaping.has_table(db, "format"):
        return _Progress(None)
    [(version,)] = await db.fetch(f"SELECT {VERSION}")
    refuse_newer(version)
    if version != FORMAT:
        return _Progress(version or 0)
    [row] = await db.fetch(f"SELECT stage, reached FROM {{format}} WHERE version = {FORMAT}")
    return _Progress(version, *row)


async def is_current(db: Connection) -> bool:
    return (await _read_progress(db)).is_complete


def _require_tables(progress: _Progress) -> None:
    if progress.version == FORMAT and progress.stage != _RESHAPING:
        return
    problem = f"has format {progress.version}" if progress.version else "is missing"
    raise IncompatibleStore(
        f"the database's asyncqueue schema {'is half migrated' if progress.stage else problem}, "
        f"this release needs format {FORMAT}, and migrate=False; run: asyncqueue migrate"
    )


class Migration:
    """`forced` goes ahead while older workers are alive. Without the right to change tables, it
    only converts the rows of tables that the printed statements have changed."""

    def __init__(self, *, forced: bool, may_change_tables: bool) -> None:
        self._forced = forced
        self._may_change_tables = may_change_tables
        self._report_at = 0.0

    async def advance(self, db: Connection) -> bool:
        """Do as much as one transaction should, and say whether the schema is now current."""
        if not self._may_change_tables:
            _require_tables(await _read_progress(db))
        await db.dialect.lock_schema(db)
        progress = await _read_progress(db)
        if progress.version is None:
            await _run(db, statements(db.dialect, 0))
            return True
        if progress.version < FORMAT:
            await self._stop_older_code(db, progress.version)
            return False
        if progress.stage is None:
            await self._drop_old_tables(db)
            return True
        await self._take_step(db, progress.stage, progress.reached)
        return False

    async def _stop_older_code(self, db: Connection, version: int) -> None:
        if version and not self._forced:
            await _refuse_beside_workers(db, version)
        await _run(db, await reshaping.changes_to(db, tables.FORMAT))
        await _run(db, [_record(db.dialect, _RESHAPING)])

    async def _take_step(self, db: Connection, stage: str, reached: int) -> None:
        if monotonic() >= self._report_at:
            self._report_at = monotonic() + LOG_INTERVAL
            place = f"step {_STAGES.index(stage) + 1} of {len(_STAGES)}"
            log.info(f"migrating to format {FORMAT}: {stage} ({place}), at {reached:,}")
        further: int | None = None
        if stage == _DROPPING:
            await self._drop_old_tables(db)
        elif stage != _RESHAPING:
            further = await converting.STAGES[stage](db, reached)
        elif reached < len(reshaping.ORDER):
            # One table at a time, so that it never waits for one while it has locked another.
            await _run(db, await reshaping.changes_to(db, reshaping.ORDER[reached]))
            further = reached + 1
        following = stage if further is not None else [*_STAGES, None][_STAGES.index(stage) + 1]
        await db.execute(
            f"UPDATE {{format}} SET stage = :stage, reached = :reached WHERE version = {FORMAT}",
            stage=following,
            reached=further or 0 if following else None,
        )
        if following is None:
            log.info(f"migrated to format {FORMAT}")

    async def _drop_old_tables(self, db: Connection) -> None:
        for name in reshaping.OLD_TABLES if self._may_change_tables else ():
            if await reshaping.has_table(db, name):
                await db.dialect.limit_lock_wait(db)
                await _run(db, [reshaping.drop(db.dialect, name)])


async def on_first_use(db: Connection, *, may_change_tables: bool) -> None:
    """The whole of a migration in one transaction, for a caller that has SQLite's write lock."""
    migration = Migration(forced=False, may_change_tables=may_change_tables)
    while not await migration.advance(db):
        pass


async def _refuse_beside_workers(db: Connection, version: int) -> None:
    sql = "SELECT id, info FROM {workers} WHERE live_until > {now} ORDER BY id LIMIT 1"
    for worker, info in await db.fetch(sql):
        try:
            facts = json.loads(blob(info))
            name = f"{worker} (process {facts['pid']} on {facts['host']})"
        except (ValueError, TypeError, KeyError):
            name = worker
        raise IncompatibleStore(
            f"the store has format {version}, this release needs format {FORMAT}, and worker "
            f"{name} of an earlier release is still running; stop the earlier release's workers, "
            "or have them stopped by running: asyncqueue migrate"
        )


def statements(dialect: Dialect, since: int) -> list[str]:
    """What changes the tables of format `since`, where 0 is an empty database.

    First use then converts the rows. What follows the current format drops the old tables, which
    that has emptied.
    """
    if since not in range(FORMAT + 1):
        raise ConfigurationError(f"there is no format {since}; give one from 0 to {FORMAT}")
    if since == FORMAT:
        return [reshaping.drop(dialect, name) for name in reshaping.OLD_TABLES]
    first, *rest = (
        reshaping.changes_since(dialect, table, since)
        for table in (tables.FORMAT, *reshaping.ORDER)
    )
    changes = [text for each in rest for text in each]
    if not since:
        return [*first, *changes, _record(dialect, None)]
    reshaped = (
        f"UPDATE {dialect.name('format')} SET stage = '{_STAGES[1]}' WHERE version = {FORMAT}"
    )
    return [*first, _record(dialect, _RESHAPING), *changes, reshaped]


def _record(dialect: Dialect, stage: str | None) -> str:
    progress = f"'{stage}', 0" if stage else "NULL, NULL"
    target = f"{dialect.name('format')} (version, stage, reached)"
    return f"INSERT INTO {target} VALUES ({FORMAT}, {progress})"


async def _run(db: Connection, texts: list[str]) -> None:
    for text in texts:
        await db.run(Statement(text))

"""The statements that give the tables of an earlier format their present shape.

They create, rename and add, and so rewrite no row and build no index on one. Each follows from the
table's definition and what it has so far, so a step that was cut short can be taken again.
"""

from __future__ import annotations

from collections.abc import Collection

from asyncqueue.stores.sql.dialects.base import Connection, Dialect
from asyncqueue.stores.sql.schema import tables
from asyncqueue.stores.sql.schema.tables import Table

# The queues come first. Running code of an earlier format that finds their table gone looks at the
# version again, and says why it stops.
ORDER = [tables.QUEUES, *(t for t in tables.TABLES if t not in (tables.FORMAT, tables.QUEUES))]
OLD_TABLES = ("history", "holds", "keys", "layout")

_OLD_NAMES = {"queuestate": "queues", "groups": "rates", "stats": "tallies"}
_OLD_COLUMNS = {
    "queuestate": {
        "stats": "tally",
        "batch_items": "riders",
        "has_callbacks": "followed",
        # SQLite before 3.35 can't drop a column, so this one is zeroed and used anew.
        "revoked_locks": "changed",
    },
    "jobs": {
        # This also keeps older code from renewing a lock or reporting progress.
        "locked_by": "token",
        "keep_until": "expires_at",
        "in_batch": "rider",
        # `converting` spreads its JSON over the new columns.
        "callbacks": "extras",
    },
    "groups": {"keep_until": "spent_at"},
    "outbox": {"id": "receipt", "callback": "follower"},
}
# What each format added, by present names: whole tables, and columns of earlier ones.
_ADDED = {
    1: "format jobs queuestate lanes groups workers schedules",
    2: """receipts entries outbox registers stats changes workers.idle_since
        jobs.callbacks jobs.in_batch jobs.watched
        queuestate.paused_until queuestate.held_until queuestate.groups_held_until
        queuestate.batch_items queuestate.suspended queuestate.behind_key
        queuestate.has_callbacks queuestate.outbox queuestate.lookahead""",
    3: """sequences turns revoked topics staged
        format.stage format.reached groups.held_until entries.ordinal stats.waited
        queuestate.behind_sequence queuestate.blocked_sequences
        jobs.arrival jobs.entered_at jobs.start_by jobs.key_name jobs.debounce jobs.max_wait
        jobs.throttle jobs.key_started_at jobs.keep_later jobs.first_meta jobs.superseded_by
        jobs.sequence_name jobs.turn jobs.behind jobs.owner jobs.wants jobs.waiting_for
        jobs.last_order jobs.tx_lock""",
}


async def has_table(db: Connection, name: str) -> bool:
    return bool(await db.fetch(db.dialect.has_table, name=db.dialect.name(name)))


async def changes_to(db: Connection, table: Table) -> list[str]:
    """What this database's table still needs. Running it then waits only briefly for the table."""
    await db.dialect.limit_lock_wait(db)
    for name in dict.fromkeys([table.name, _OLD_NAMES.get(table.name, table.name)]):
        if await has_table(db, name):
            candidates = [*table.columns, *_OLD_COLUMNS.get(table.name, {}).values()]
            sql, physical = db.dialect.has_column, db.dialect.name(name)
            columns = [c for c in candidates if await db.fetch(sql, name=physical, column=c)]
            return _alter(db.dialect, table, name, columns)
    return _create(db.dialect, table)


def changes_since(dialect: Dialect, table: Table, since: int) -> list[str]:
    """What the table needs in a database of this format."""
    missing = {name for number, names in _ADDED.items() if number > since for name in names.split()}
    if table.name in missing:
        return _create(dialect, table)
    old = _OLD_COLUMNS.get(table.name, {})
    columns = [
        old.get(each, each) for each in table.columns if f"{table.name}.{each}" not in missing
    ]
    return _alter(dialect, table, _OLD_NAMES.get(table.name, table.name), columns)


def drop(dialect: Dialect, name: str) -> str:
    return f"DROP TABLE IF EXISTS {dialect.name(name)}"


def _create(dialect: Dialect, table: Table) -> list[str]:
    return dialect.create(table) + (dialect.commit_order_trigger() if table is tables.JOBS else [])


def _alter(dialect: Dialect, table: Table, name: str, columns: Collection[str]) -> list[str]:
    texts = [] if name == table.name else [dialect.rename_table(name, table.name)]
    renamed = {new: old for new, old in _OLD_COLUMNS.get(table.name, {}).items() if old in columns}
    texts += [dialect.rename_column(table, old, new) for new, old in renamed.items()]
    added = [each for each in table.columns if each not in columns and each not in renamed]
    texts += dialect.add_columns(table, added)
    return texts + (dialect.commit_order_trigger() if "sequence_name" in added else [])

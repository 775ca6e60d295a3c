"""PostgreSQL's spelling of statements, and what can be wrong with its set-up."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.sql.dialects.base import (
    Connection,
    Rows,
    RowValues,
    Statement,
    finding,
    on_conflict,
)
from asyncqueue.stores.sql.notifications import channels
from asyncqueue.stores.sql.notifications.subscribers import Notice
from asyncqueue.stores.sql.schema.tables import Index, Table, Type, key_of
from asyncqueue.values.model import Finding

OLD_TRANSACTION = 60
"""Seconds after which an open transaction is reported."""

# Equal keys share an index entry, so a batch fits in one page, which the next batch reuses. Keyed
# by `seq` itself, the inbox left a dead page for every 500 jobs, which each verb then walked over.
INBOX_BLOCK = 128
INBOX_KEY = f"(seq / {INBOX_BLOCK})"
# A routine's work can be seen before it is durable. A transaction that only finds such work, as a
# duplicate enqueue does, must wait for it, and only a commit that has written something waits.
WRITE_TO_THE_LOG = (
    "INSERT INTO {changes} (queue_key, noted_at) SELECT 0, {now} "
    "WHERE txid_current_if_assigned() IS NULL"
)
_ARRAYS = {"serial": "int8[]", "int": "int8[]", "name": "text[]", "word": "text[]"}
_VISIBLE = "pg_table_is_visible(pg_class.oid)"
# A user without the right to read others' statistics sees no start time, only the age in
# transactions. Vacuums hold nothing back, though they have a snapshot.
_OLDEST_TRANSACTION = """
SELECT pid, usename::text, application_name, state,
    date_part('epoch', clock_timestamp() - xact_start)::int8
FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL
    AND COALESCE(backend_xid, backend_xmin) IS NOT NULL
    AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    AND COALESCE(
        xact_start < clock_timestamp() - :seconds * interval '1 second',
        GREATEST(age(backend_xid), age(backend_xmin)) > 10000
    )
ORDER BY GREATEST(age(backend_xid), age(backend_xmin)) DESC LIMIT 1
"""
# Format 2 put a comment on the tables that it made, wherever it was asked to make them.
_STRAY_TABLES = f"""
SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = $1 AND nspname <> $2 AND {_VISIBLE} AND has_table_privilege(pg_class.oid, 'SELECT')
    AND COALESCE(obj_description(pg_class.oid, 'pg_class'), '') NOT LIKE 'asyncqueue: made in %'
"""
_DURABILITY = ("fsync", "full_page_writes", "synchronous_commit")


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Postgres(RowValues):
    title = "PostgreSQL"
    now = "floor(date_part('epoch', clock_timestamp()) * 1000)::int8"
    types: ClassVar[Mapping[Type, str]] = {
        "serial": "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "int": "bigint",
        "name": 'text COLLATE "C"',
        "word": 'text COLLATE "C"',
        "bytes": "bytea",
    }
    marker = "$"
    orders_commits = True
    has_table = (
        "SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace "
        f"WHERE relname = :name AND {_VISIBLE}"
    )
    has_column = (
        f"{has_table} AND EXISTS "
        "(SELECT FROM pg_attribute WHERE attrelid = pg_class.oid AND attname = :column)"
    )
    whereabouts = "SELECT current_database()::text"
    schema: str | None = None
    """Where the tables are. With none, the connection's search path finds them."""

    def within(self, schema: str) -> Postgres:
        """The same dialect for a connection whose search path may be anything."""
        other = copy.copy(self)
        other.schema, other._parsed = schema, {}
        return other

    def table(self, word: str, index: str | None = None) -> str:
        return f"{identifier(self.schema)}.{self.name(word)}" if self.schema else self.name(word)

    def translate(self, sql: str) -> str:
        if self.schema:
            sql = sql.replace(_VISIBLE, f"nspname = {channels.literal(self.schema)}")
        if "{jobs@inbox}" in sql:
            sql = sql.replace("ORDER BY seq", f"ORDER BY {INBOX_KEY}, seq")
        return sql

    def create_index(self, table: Table, index: Index) -> str:
        if index.name == "inbox":
            index = dataclasses.replace(index, columns=f"queue_key, {INBOX_KEY}")
        return super().create_index(table, index)

    def value(self, value: Any, args: list[Any]) -> str:
        args.append(value)
        return f"${len(args)}"

    def one_of(self, values: Sequence[Any], args: list[Any]) -> str:
        return f"= ANY({self.value(list(values), args)})"

    def _array(self, kind: Type, values: Sequence[Any], args: list[Any]) -> str:
        return f"{self.value(list(values), args)}::{_ARRAYS.get(kind, 'bytea[]')}"

    def pick(self, kind: Type, seqs: Sequence[int], values: Sequence[Any], args: list[Any]) -> str:
        # Not a join with unnest(), whose plan would depend on statistics.
        array = self._array(kind, values, args)
        return f"({array})[array_position({self._array('int', seqs, args)}, seq)]"

    def insert(
        self, table: Table, columns: Sequence[str], rows: Rows, *, replace: bool
    ) -> Iterator[Statement]:
        args: list[Any] = []
        if len(rows) == 1:
            source = f"VALUES {self.row(rows[0], args)}"
        else:
            arrays = [
                self._array(table.columns[column], values, args)
                for column, values in zip(columns, zip(*rows, strict=True), strict=True)
            ]
            source = f"SELECT * FROM unnest({', '.join(arrays)})"
        ending = on_conflict(table, columns, replace=replace)
        yield Statement(
            f"INSERT INTO {self.table(table.name)} ({', '.join(columns)}) {source} {ending}", args
        )

    def delete(self, table: Table, seqs: Sequence[int]) -> Iterator[Statement]:
        yield self.bind(f"DELETE FROM {{{table.name}}} WHERE seq IN :seqs", {"seqs": seqs})

    def table_options(self, table: Table) -> str:
        # Every job leaves dead rows behind, and the default waits for a fifth of the table.
        return " WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000)"

    def announce(self, notices: Sequence[Notice]) -> list[str]:
        keys = {str(each.queue_key) for each in notices if each.kind is Notification.ADDED}
        others = [each for each in notices if each.kind is not Notification.ADDED]
        # The write shares its round trip with the first wake-up.
        wakes = [channels.wake(self.prefix, key) for key in keys] or ["SELECT"]
        wakes[0] = f"WITH written AS ({WRITE_TO_THE_LOG}) SELECT 1 FROM ({wakes[0]}) AS told"
        return [*wakes, *(text for each in others for text in channels.notify(self.prefix, each))]

    async def hold_for_transaction(self, db: Connection, lock: int) -> None:
        await db.fetch("SELECT 1 FROM pg_advisory_xact_lock_shared(:key)", key=lock)

    async def is_transaction_open(self, db: Connection, lock: int) -> bool:
        [(free,)] = await db.fetch("SELECT pg_try_advisory_xact_lock(:key)", key=lock)
        return not free

    def commit_order_trigger(self) -> list[str]:
        name = self.name("renumber")
        return [
            f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            "EXECUTE format('UPDATE %s SET seq = DEFAULT WHERE seq = $1', TG_RELID::regclass) "
            "USING NEW.seq; RETURN NULL; END $$",
            f"CREATE CONSTRAINT TRIGGER {name} AFTER INSERT ON {self.name('jobs')} "
            "DEFERRABLE INITIALLY DEFERRED FOR EACH ROW "
            f"WHEN (NEW.arrival = 2 AND NEW.sequence_name IS NOT NULL) EXECUTE FUNCTION {name}()",
        ]

    async def lock_schema(self, db: Connection) -> None:
        await db.fetch("SELECT pg_advisory_xact_lock(:key)", key=key_of(self.name("format")))
        if self.schema:
            await self._refuse_to_hide_tables(db)
            # Migrations name their tables without a schema. IF NOT EXISTS would ask for the right
            # to create schemas even if this one is there.
            sql = "SELECT FROM pg_namespace WHERE nspname = :name"
            if not await db.fetch(sql, name=self.schema):
                await db.run(Statement(f"CREATE SCHEMA IF NOT EXISTS {identifier(self.schema)}"))
            await db.run(Statement(f"SET LOCAL search_path = {identifier(self.schema)}"))

    async def _refuse_to_hide_tables(self, db: Connection) -> None:
        is_new = not await db.fetch(self.has_table, name=self.name("format"))
        if is_new and (problem := await self._stray_tables(db)):
            raise ConfigurationError(problem)

    async def _stray_tables(self, db: Connection) -> str | None:
        """Format 1 ignored `schema=`, so its jobs may be in tables on the search path."""
        assert self.schema is not None
        name = self.name("format")
        for (other,) in await db.query(Statement(_STRAY_TABLES, [name, self.schema])):
            sql = f"SELECT MAX(version) FROM {identifier(other)}.{name}"
            [(version,)] = await db.query(Statement(sql))
            if (version or 0) < 3:
                return (
                    f"the URL asks for the schema {self.schema}, but an earlier release left "
                    f"{self.name('*')} tables in the schema {other}; to go on with their jobs, put "
                    f"schema={other} in the URL, or move each table with ALTER TABLE ... SET "
                    "SCHEMA. If they are another app's, upgrade that app first"
                )
        return None

    async def limit_lock_wait(self, db: Connection) -> None:
        await db.run(Statement("SET LOCAL lock_timeout = 500"))

    async def diagnose(self, db: Connection) -> list[Finding]:
        names = ["server_version", "autovacuum", *_DURABILITY]
        sql = "SELECT name, setting FROM pg_settings WHERE name IN :names"
        settings = {row[0]: row[1] for row in await db.fetch(sql, names=names)}
        unsafe = [name for name in _DURABILITY if settings[name] == "off"]
        return [
            Finding(
                check="version", level="ok", message=f"PostgreSQL {settings['server_version']}"
            ),
            finding(
                "persistence",
                unsafe and f"{' and '.join(unsafe)} off: a crash can lose acknowledged jobs",
                "commits reach the disk before they are acknowledged",
            ),
            finding(
                "vacuum",
                settings["autovacuum"] == "off" and "autovacuum is off: the tables will only grow",
                "autovacuum is on",
            ),
            finding("transactions", await _old_transaction(db), "none has been open for long"),
            finding(
                "tables",
                self.schema and await self._stray_tables(db),
                f"in the schema {self.schema}" if self.schema else "on the search path",
            ),
        ]


async def _old_transaction(db: Connection) -> str | None:
    for pid, user, program, state, seconds in await db.fetch(
        _OLDEST_TRANSACTION, seconds=OLD_TRANSACTION
    ):
        who = ", ".join(filter(None, [f"user {user}", program, state]))
        how_long = "long" if seconds is None else f"{seconds} s"
        return (
            f"the transaction of process {pid} ({who}) has been open for {how_long}, which keeps "
            "PostgreSQL from clearing old rows and slows the queues; end it, if need be with "
            f"SELECT pg_terminate_backend({pid})"
        )
    return None

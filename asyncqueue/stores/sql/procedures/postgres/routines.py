"""Installing and calling the routines. In their text, `@name` is one of them, or of their types."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cache
from importlib.resources import files
from typing import Any, Self

from pydantic_core import from_json, to_json

from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.sql.dialects.base import Connection, Row, Statement
from asyncqueue.stores.sql.dialects.postgres import Postgres, identifier
from asyncqueue.stores.sql.engines.postgres_connection import PostgresConnection
from asyncqueue.stores.sql.notifications.subscribers import Notice
from asyncqueue.stores.sql.procedures.postgres.encoding import Request
from asyncqueue.stores.sql.procedures.postgres.floors import Floor
from asyncqueue.stores.sql.procedures.postgres.terms import terms
from asyncqueue.stores.sql.procedures.routines import Routines, digest, earlier_names, spell
from asyncqueue.stores.sql.schema.tables import key_of

_OWN_NAME = re.compile(r"@([a-z_]+)")
_NAMED = (
    "FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace "
    "WHERE nspname = :schema AND proname ~ :names"
)


@cache
def _source(*folder: str) -> str:
    """The files of a folder, those that define types first."""
    found = [each for each in files(__package__).joinpath(*folder).iterdir() if each.is_file()]
    found.sort(key=lambda each: (each.name != "types.sql", each.name))
    return "\n".join(each.read_text("ascii") for each in found if each.name.endswith(".sql"))


class PostgresRoutines(Routines):
    def __init__(self, dialect: Postgres, schema: str) -> None:
        # A routine outlives this connection's search path, so it names everything in full.
        self._dialect = dialect.within(schema)
        self._schema = schema
        own, stable = (
            spell(source, self._dialect, terms(self._dialect))
            for source in (_source("sql") + _source("sql", "lib"), _source("sql", "stable"))
        )
        # The digest covers the whole prefix, which leaves room for the rest in 63 bytes.
        self._stem = f"{dialect.prefix[:32]}_{digest(own + stable)}_"
        self._own, self._stable = own, stable
        self._count = len(re.findall("^CREATE (?:FUNCTION|PROCEDURE)", own, re.MULTILINE))
        self._floors: defaultdict[int, Floor] = defaultdict(Floor)

    @classmethod
    async def of(cls, db: Connection) -> Self | None:
        dialect = db.dialect
        assert isinstance(dialect, Postgres)
        [(schema, encoding)] = await db.fetch(
            f"SELECT ({dialect.has_table}), current_setting('server_encoding')",
            name=dialect.name("format"),
        )
        # The routines read JSON, whose escapes need Unicode.
        return cls(dialect, schema) if schema and encoding == "UTF8" else None

    def _name(self, word: str) -> str:
        return f"{identifier(self._schema)}.{self._stem}{word}"

    async def _installed(self, db: Connection) -> list[bool]:
        """For each routine that is there, whether this user may call it."""
        sql = f"SELECT has_function_privilege(pg_proc.oid, 'EXECUTE') {_NAMED}"
        return [may for (may,) in await db.fetch(sql, schema=self._schema, names=f"^{self._stem}")]

    async def are_usable(self, db: Connection) -> bool:
        return sum(await self._installed(db)) == self._count

    async def install(self, db: Connection) -> None:
        assert isinstance(db, PostgresConnection)
        await db.dialect.lock_schema(db)
        if len(await self._installed(db)) == self._count:
            return
        # Some may be left, if others were dropped by hand.
        await self._drop(db, f"^{self._stem}")
        types = ", ".join(re.findall(r"^CREATE TYPE (@\w+)", self._own, re.MULTILINE))
        own = _OWN_NAME.sub(
            lambda at: self._name(at[1]), f"DROP TYPE IF EXISTS {types};{self._own}"
        )
        # Unchecked, a routine may call one that is defined after it.
        await db.script(f"SET LOCAL check_function_bodies = off; {own}{self._stable}")

    async def drop_earlier(self, db: Connection) -> None:
        await db.dialect.lock_schema(db)
        await self._drop(db, earlier_names(self._dialect))
        await db.run(Statement(f"DROP SEQUENCE IF EXISTS {self._dialect.table('flush')}"))

    async def _drop(self, db: Connection, names: str) -> None:
        sql = f"SELECT pg_proc.oid::regprocedure::text {_NAMED}"
        if found := await db.fetch(sql, schema=self._schema, names=names):
            await db.run(Statement(f"DROP ROUTINE {', '.join([name for (name,) in found])}"))

    async def call(
        self, db: Connection, verb: str, queue: str, request: Request, *, may_repeat: bool = True
    ) -> Row:
        """The row that a verb answers. Its first column is its `answer`, still as JSON."""
        assert isinstance(db, PostgresConnection)
        key = key_of(queue)
        floor = self._floors[key]
        await floor.raise_if_due(db, self._dialect, key)
        floor.jobs += request.jobs
        # A heartbeat searches the whole inbox, in case a failover has set the numbering back.
        block = 0 if "ttl" in request.fields else floor.block
        args: list[Any] = [db.commit_level, key, queue, block, to_json(request.fields).decode()]
        args += [request.blobs, *request.columns]
        marks = ", ".join([f"${number}" for number in range(1, len(args) + 1)])
        send = db.call if may_repeat else db.query
        [row] = await send(Statement(f"CALL {self._name(verb)}({marks})", args))
        if row["notices"] is not None:
            notices = from_json(row["notices"]).items()
            db.notices += [Notice(key, Notification(kind), names) for kind, names in notices]
        return row

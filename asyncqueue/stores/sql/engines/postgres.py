"""Reaching PostgreSQL, through asyncpg."""

from __future__ import annotations

import asyncio
import re
import ssl
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import asyncpg

from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    StoreAccessDenied,
    StoreError,
    StoreFull,
)
from asyncqueue.stores.contract.records import Signal
from asyncqueue.stores.contract.store import Store, StoreOptions
from asyncqueue.stores.sql.dialects.base import (
    Connection,
    Row,
    RowLocked,
    Statement,
    Work,
    finding,
    rows_changed,
)
from asyncqueue.stores.sql.dialects.postgres import Postgres, identifier
from asyncqueue.stores.sql.engines.base import Engine, MissingSchema, Mode
from asyncqueue.stores.sql.engines.connection import (
    ABANDONED,
    LOCK_WAIT,
    NOWAIT_MS,
    PATIENCE,
    Conflict,
    ServerConnection,
)
from asyncqueue.stores.sql.engines.postgres_options import PostgresOptions
from asyncqueue.stores.sql.engines.server import ServerBackend, ServerEngine
from asyncqueue.stores.sql.engines.urls import Url
from asyncqueue.stores.sql.procedures.base import NoProcedure
from asyncqueue.stores.sql.procedures.postgres import PLANNER, PostgresProcedures
from asyncqueue.stores.sql.procedures.store import ProcedureStore
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.signals import channels, listening
from asyncqueue.stores.sql.signals.polling import Read
from asyncqueue.stores.sql.signals.subscribers import Subscribers
from asyncqueue.values.backoff import backoff
from asyncqueue.values.model import Finding

_SETTINGS = {
    **PLANNER,
    "lock_timeout": LOCK_WAIT * 1000,
    "idle_in_transaction_session_timeout": ABANDONED * 1000,
}
_OWN_TRANSACTION = key_of("asyncqueue transaction")
"""An advisory lock that each of the store's transactions shares, so that others can tell it from
an application's."""
_START = "BEGIN ISOLATION LEVEL READ COMMITTED"
# The session of a pooled connection goes on to other applications, so nothing is set there.
_LOCAL_SETTINGS = "".join(f"; SET LOCAL {name} = {value}" for name, value in _SETTINGS.items())
_SESSION_SETTINGS = "; ".join(f"SET {name} = {value}" for name, value in _SETTINGS.items())
_SESSION_SETTINGS += "; SET default_transaction_isolation = 'read committed'"
_MARK = f"; SELECT pg_advisory_xact_lock_shared({_OWN_TRANSACTION})"
_FOR_MIGRATION = (
    "; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; "
    f"SET LOCAL idle_in_transaction_session_timeout = {ABANDONED * 1000}"
)
_NOWAIT = f"SET LOCAL lock_timeout = {NOWAIT_MS}"
_PATIENT = f"SET LOCAL lock_timeout = {LOCK_WAIT * 1000}"
# The idle timeout doesn't run while the server waits for the rest of a request, or for its client
# to take a reply. Such a transaction is ended in time for those that it blocks to have waited less
# than `ABANDONED`, and otherwise once its own client would have given up.
_END_STALLED = f"""
WITH stalled AS MATERIALIZED (
    SELECT pid, clock_timestamp() - state_change AS age FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND state = 'active'
        AND wait_event IN ('ClientRead', 'ClientWrite')
        AND state_change < clock_timestamp() - interval '{ABANDONED - 1} seconds'
)
SELECT pg_terminate_backend(pid) FROM stalled
WHERE EXISTS (
    SELECT FROM pg_locks WHERE pg_locks.pid = stalled.pid AND locktype = 'advisory'
        AND ((classid::int8 << 32) | objid::int8) = {_OWN_TRANSACTION}
) AND (age > interval '{PATIENCE} seconds' OR EXISTS (
    SELECT FROM pg_locks WHERE NOT granted AND stalled.pid = ANY(pg_blocking_pids(pg_locks.pid))
))
"""
# One time is as good as another, so a worker that stays idle writes nothing.
_NOTE_IDLE = (
    "UPDATE {{workers}} SET idle_since = {since} WHERE queue_key = {key} AND id = {worker} "
    "AND (idle_since IS NULL OR LEAST(idle_since, 2) <> LEAST({since}, 2))"
)
# Format 1 ignored ?schema= and used the search path. Tables that were made later carry a comment,
# and those belong to an app that meant to have them there.
_FIRST_MADE = "asyncqueue: made in format 2 or later"
_TABLES_ON_SEARCH_PATH = f"""
SELECT FROM pg_class WHERE relname = $1 AND pg_table_is_visible(oid)
    AND obj_description(oid, 'pg_class') IS DISTINCT FROM '{_FIRST_MADE}'
    AND NOT EXISTS (
        SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = $1 AND nspname = $2
    )
"""
_CANNOT_LISTEN = (
    "a connection pooler such as PgBouncer sits in front of PostgreSQL, and LISTEN doesn't pass "
    "through it; polling instead, so wake-ups take up to a quarter of a second"
)


@lru_cache(maxsize=1024)
def _as_one(texts: tuple[str, ...], sizes: tuple[int, ...]) -> str:
    """Several writes as one statement, with their parameters renumbered."""
    parts: list[str] = []
    shift = 0
    for text, size in zip(texts, sizes, strict=True):
        pieces = re.split(r"(?<=\$)(\d+)", text)
        pieces[1::2] = [str(int(number) + shift) for number in pieces[1::2]]
        parts.append(f"w{len(parts)} AS ({''.join(pieces)})")
        shift += size
    return f"WITH {', '.join(parts)} SELECT"


class PostgresConnection(ServerConnection):
    dialect: Postgres

    def __init__(self, dialect: Postgres, raw: asyncpg.Connection[Any], *, pooled: bool) -> None:
        super().__init__(dialect)
        self.raw = raw
        self.pooled = pooled
        self._in_transaction = False
        self._nowait = False
        self._turn: list[str] = []
        """What an exchange has left to be done with its commit."""
        self._passing_on: dict[int, str] = {}

    async def begin(self, mode: Mode) -> None:
        self._nowait = mode == "nowait"
        self._turn, self._passing_on = [], {}
        self._in_transaction = mode != "autocommit" and (mode != "read" or self.pooled)
        if mode == "schema":
            await self._script(_START + _FOR_MIGRATION)
        elif self._in_transaction:
            settings = _LOCAL_SETTINGS if self.pooled else ""
            await self._script(_START + settings + _MARK + f"; {_NOWAIT}" * self._nowait)

    async def set_nowait(self, nowait: bool) -> None:
        self._nowait = nowait
        await self._script(_NOWAIT if nowait else _PATIENT)

    def note_turn(self, key: int, worker: str, *, spare_slots: bool, more: bool) -> None:
        since = channels.BUSY if more else "{now}" if spare_slots else channels.FULL
        name = channels.literal(worker)
        self._turn.append(self._spell(_NOTE_IDLE.format(since=since, key=key, worker=name)))
        if more:
            self._passing_on[key] = name

    async def commit(self) -> None:
        # Commits that notify take turns on a lock.
        script = [_PATIENT] if self._nowait else []
        script += [] if self.called else [*self._turn, *self._signals()]
        script += ["COMMIT"] if self._in_transaction else []
        if script:
            await self._script("; ".join(script))

    def _signals(self) -> list[str]:
        prefix, statements = self.dialect.prefix, []
        for notice in self.notices:
            if notice.signal is Signal.ADDED and len(notice.names) <= 1:
                self._passing_on.pop(notice.queue_key, None)
                but = channels.literal("".join(notice.names))
                statements.append(self._spell(channels.wake(prefix, str(notice.queue_key), but)))
            else:
                statements += channels.notify(prefix, notice)
        for key, worker in self._passing_on.items():
            statements.append(self._spell(channels.pass_on(prefix, str(key), worker)))
        return statements

    def _spell(self, sql: str) -> str:
        """Not by `bind`, which would keep each text, and these differ by queue and worker."""
        dialect = self.dialect
        return sql.replace("{workers}", dialect.table("workers")).replace("{now}", dialect.now)

    async def rollback(self) -> None:
        if self._in_transaction:
            await self._script("ROLLBACK")

    async def close(self) -> None:
        self.raw.terminate()

    def is_closed(self) -> bool:
        return self.raw.is_closed()

    async def _script(self, statements: str) -> None:
        await self.in_time(self.raw.execute(statements))

    async def query(self, statement: Statement) -> Sequence[Row]:
        return await self.in_time(self.raw.fetch(statement.text, *statement.args))

    async def run(self, statement: Statement) -> int:
        return rows_changed(await self.in_time(self.raw.execute(statement.text, *statement.args)))

    async def query_all(self, statements: Sequence[Statement]) -> list[Row]:
        if len(statements) < 2:
            return await super().query_all(statements)
        arguments = [statement.args for statement in statements]
        return await self.in_time(self.raw.fetchmany(statements[0].text, arguments))

    async def run_all(self, statements: Sequence[Statement]) -> None:
        if len(statements) < 2:
            await super().run_all(statements)
            return
        texts, arguments, _ = zip(*statements, strict=True)
        text = _as_one(texts, tuple(map(len, arguments)))
        await self.run(Statement(text, [value for args in arguments for value in args]))


class PostgresBackend(ServerBackend):
    dialect: Postgres

    def __init__(self, url: Url, options: StoreOptions) -> None:
        super().__init__(Postgres(options.prefix), url, options)
        self.given = PostgresOptions(url)
        self.end_stalled = _end_stalled
        self._can_listen: bool | None = None
        self._on_search_path = self.dialect
        if self.given.schema:
            self.dialect = self.dialect.within(self.given.schema)

    def open(self) -> Store:
        return _PostgresStore(self, PostgresProcedures if self.url.uses_procedures else None)

    def engine(self) -> Engine:
        return _PostgresEngine(self)

    def migration_sql(self, since: int = 0) -> str:
        script = super().migration_sql(since)
        if not self.given.schema:
            return script
        schema = identifier(self.given.schema)
        creation = "" if since else f"CREATE SCHEMA IF NOT EXISTS {schema};\n\n"
        return f"{creation}SET search_path = {schema};\n\n{script}"

    async def connect(self) -> PostgresConnection:
        raw = await self.given.log_in(cache=512)
        try:
            # A pooler makes up the process id that it greets a client with.
            same = await raw.execute(f"SELECT WHERE pg_backend_pid() = {raw.get_server_pid():d}")
            if pooled := same != "SELECT 1":
                # Behind a pooler, a prepared statement may not outlast its transaction.
                raw.terminate()
                raw = await self.given.log_in(cache=0)
                await _learn_array_types(raw)
            else:
                await raw.execute(_SESSION_SETTINGS)
            dialect = self.dialect
            if dialect.schema and await raw.fetch(
                _TABLES_ON_SEARCH_PATH, dialect.name("format"), dialect.schema
            ):
                dialect = self._on_search_path
        except BaseException:
            raw.terminate()
            raise
        return PostgresConnection(dialect, raw, pooled=pooled)

    async def can_listen(self, connection: PostgresConnection, read: Read) -> bool:
        if not connection.pooled:
            return True
        if self._can_listen is None:
            async with asyncio.timeout(PATIENCE):
                self._can_listen = await listening.passes_notifications(connection.raw, read)
        return self._can_listen

    async def diagnose(self, read: Read) -> list[Finding]:
        """What the way to the server, and the URL, put at risk."""
        pooled, schema = await read(_route)
        if pooled and self._can_listen is None:
            await self._try_listening(read)
        findings = [
            finding(
                "wake-ups",
                pooled and not self._can_listen and _CANNOT_LISTEN,
                "by LISTEN and NOTIFY",
            ),
            *(finding("security", warning, "") for warning in self.given.warnings),
        ]
        if self.given.schema:
            misplaced = (
                f"the URL asks for the schema {self.given.schema}, but an earlier release made the "
                "tables on the search path, and those are used; take schema= out of the URL"
            )
            findings.append(finding("tables", not schema and misplaced, f"in the schema {schema}"))
        return findings

    async def _try_listening(self, read: Read) -> None:
        try:
            async with asyncio.timeout(PATIENCE):
                connection = await self.connect()
            try:
                await self.can_listen(connection, read)
            finally:
                await connection.close()
        except Exception as error:
            raise self.explain(error) from None

    async def prepare_validation(self, own: Connection) -> Work[None]:
        check = await super().prepare_validation(own)
        [(schema,)] = await own.fetch(own.dialect.has_table, name=own.dialect.name("format"))
        dialect = self.dialect.within(schema)

        async def validate(db: Connection) -> None:
            await check(db)
            db.dialect = dialect

        return validate

    def classify(self, error: Exception) -> AsyncQueueError | Conflict | None:
        problem = f"{self.description}: {self.url.one_line(error)}"
        if isinstance(error, asyncpg.ClientConfigurationError | ssl.SSLCertVerificationError):
            return ConfigurationError(problem)
        if "unsupported startup parameter" in problem:
            return ConfigurationError(
                f"{problem}; a connection pooler doesn't pass this on. Take it out of the URL, and "
                "choose a schema with ?schema=NAME"
            )
        if "rejected SSL upgrade" in problem:
            return ConfigurationError(f"{problem}; the URL asks for TLS, and the server has none")
        if not isinstance(error, asyncpg.PostgresError):
            lost = isinstance(error, asyncpg.InterfaceError | asyncpg.InternalClientError)
            return self.unreachable(error) if lost and not isinstance(error, ValueError) else None
        code = getattr(error, "sqlstate", None) or ""
        if code in ("40001", "40P01"):
            return Conflict()
        if code == "53100":
            return StoreFull(f"{problem}; free some disk space on the server")
        if code.startswith("28") or code == "42501" or "authentication failed" in str(error):
            return StoreAccessDenied(f"{problem}; check the URL's user, password and rights")
        if code in ("3D000", "3F000", "42704"):
            return ConfigurationError(problem)
        if code == "42P01":
            return MissingSchema(problem)
        if code == "42883":
            return NoProcedure(problem)
        if code == "55P03":
            return RowLocked.at(self.description)
        if code.startswith(("08", "25", "53", "57", "58")):
            return self.unreachable(error)
        return StoreError(problem)


async def _learn_array_types(raw: asyncpg.Connection[Any]) -> None:
    """asyncpg sets `jit` for the session while it looks up a type. A rollback undoes that."""
    await raw.execute("BEGIN")
    await raw.fetch("SELECT NULL::int8[], NULL::bytea[]")
    await raw.execute("ROLLBACK")


async def _end_stalled(db: Connection) -> None:
    await db.run(Statement(_END_STALLED))


async def _route(db: Connection) -> tuple[bool, str | None]:
    assert isinstance(db, PostgresConnection)
    return db.pooled, db.dialect.schema


class _PostgresStore(ProcedureStore):
    _backend: PostgresBackend

    async def migrate(self, *, finish: bool = False) -> int:
        was_empty = await self._send(migrations.read_format, "read") is None
        number = await super().migrate(finish=finish)
        if was_empty:
            await self._send(_mark_as_made_now, "schema")
        return number

    async def diagnose(self) -> list[Finding]:
        return [*await super().diagnose(), *await self._backend.diagnose(self._read)]


async def _mark_as_made_now(db: Connection) -> None:
    await db.dialect.lock_schema(db)
    await db.execute(f"COMMENT ON TABLE {{format}} IS '{_FIRST_MADE}'")


class _PostgresEngine(ServerEngine):
    _backend: PostgresBackend

    async def signal(self, listeners: Subscribers, read: Read) -> None:
        backend, pauses = self._backend, backoff()
        failing = False
        while True:
            connection = None
            try:
                async with asyncio.timeout(listening.PING_DEADLINE):
                    connection = await backend.connect()
                if not await backend.can_listen(connection, read):
                    break
                failing, pauses = False, backoff()
                next(pauses)  # a server that ends each connection at once must cause no spinning
                prefix = backend.dialect.prefix
                await listening.ChannelListener(connection.raw, prefix, listeners).run()
            except Exception:
                # Listeners meet the error themselves when they react to this.
                self.distrust_idle_connections()
                topics, newcomers = listeners.survey()
                listeners.reset(newcomers if failing else topics)
                failing = True
            finally:
                if connection is not None:
                    await connection.close()
            await asyncio.sleep(next(pauses))
        await super().signal(listeners, read)


def load(scheme: str, rest: str, options: StoreOptions) -> PostgresBackend:
    return PostgresBackend(Url.parse(scheme, rest), options)

"""PostgreSQL, through asyncpg."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import os
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar
from urllib.parse import quote, urlencode

import asyncpg

from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    StoreAccessDenied,
    StoreError,
    StoreFull,
)
from asyncqueue.stores.contract.store import StoreOptions
from asyncqueue.stores.sql.dialects.base import (
    Connection,
    Row,
    RowLocked,
    Rows,
    RowValues,
    Statement,
    Work,
    finding,
    on_conflict,
    rows_changed,
)
from asyncqueue.stores.sql.engines.server import (
    ABANDONED,
    LOCK_WAIT,
    NOWAIT_MS,
    Conflict,
    ServerBackend,
    ServerConnection,
    ServerEngine,
)
from asyncqueue.stores.sql.engines.urls import Url
from asyncqueue.stores.sql.schema.tables import Index, Table, Type, key_of
from asyncqueue.stores.sql.signals import channels
from asyncqueue.stores.sql.signals.polling import Read
from asyncqueue.stores.sql.signals.subscribers import Notice, Subscribers
from asyncqueue.stores.sql.store import Engine, MissingSchema, Mode
from asyncqueue.values.model import Finding

# A queue's tables swing between empty and huge faster than statistics follow, so the planner is
# left only the index that each query was written for. LOCAL settings are safe behind a pooler.
_PLANNER = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
_LIMITS = {
    "idle_in_transaction_session_timeout": ABANDONED * 1000,
    "lock_timeout": LOCK_WAIT * 1000,
}
_START = "BEGIN ISOLATION LEVEL READ COMMITTED"
_BEGIN = _START + "".join(f"; SET LOCAL {k} = {v}" for k, v in (_PLANNER | _LIMITS).items())
_BEGIN_MIGRATION = (
    f"{_START}; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; "
    f"SET LOCAL idle_in_transaction_session_timeout = {ABANDONED * 1000}"
)
_NOWAIT = f"SET LOCAL lock_timeout = {NOWAIT_MS}"
_PATIENT = f"SET LOCAL lock_timeout = {LOCK_WAIT * 1000}"
_BEGIN_NOWAIT = f"{_BEGIN}; {_NOWAIT}"
# Equal keys share an index entry, so a batch fits in one page, which the next batch reuses. Keyed
# by `seq` itself, the inbox left a dead page for every 500 jobs, which each verb then walked over.
_INBOX_KEY = "(seq / 128)"
_ARRAYS = {"serial": "int8[]", "int": "int8[]", "name": "text[]", "word": "text[]"}
# Options meant for other clients. asyncpg would pass them to the server, which would refuse them.
_FOREIGN_OPTIONS = re.compile(
    "connect_timeout|keepalives.*|tcp_user_timeout|gssencmode|channel_binding|pgbouncer|schema|"
    "connection_limit|pool_.*|prepared_statement_.*|statement_cache_size|async_fallback|supa|"
    "fallback_application_name|load_balance_hosts|sslsni|sslcompression|gssdelegation"
)
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_POOLED = (
    "a connection pooler such as PgBouncer sits in front of PostgreSQL, and LISTEN doesn't pass "
    "through one; polling instead, so wake-ups take up to a quarter of a second"
)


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
    has_table = (
        "SELECT relnamespace::regnamespace::text FROM pg_class "
        "WHERE relname = :name AND pg_table_is_visible(oid)"
    )
    whereabouts = "SELECT current_database()::text"
    _schema = ""

    def within(self, schema: str) -> Postgres:
        """The same dialect for a connection whose search path may be anything."""
        other = copy.copy(self)
        other._schema, other._parsed = f"{schema}.", {}
        return other

    def table(self, word: str, index: str | None = None) -> str:
        return self._schema + self.name(word)

    def translate(self, sql: str) -> str:
        return sql.replace("ORDER BY seq", f"ORDER BY {_INBOX_KEY}, seq")

    def create_index(self, table: Table, index: Index) -> str:
        if index.name == "inbox":
            index = dataclasses.replace(index, columns=f"queue_key, {_INBOX_KEY}")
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

    def table_options(self, table: Table) -> str:
        # Every job leaves dead rows behind, and the default waits for a fifth of the table.
        return " WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000)"

    def announce(self, notices: Sequence[Notice]) -> list[str]:
        return [statement for each in notices for statement in channels.notify(self.prefix, each)]

    async def lock_schema(self, db: Connection) -> None:
        await db.fetch("SELECT pg_advisory_xact_lock(:key)", key=key_of(self.name("format")))

    async def diagnose(self, db: Connection) -> list[Finding]:
        names = ["server_version", "fsync", "synchronous_commit", "autovacuum"]
        sql = "SELECT name, setting FROM pg_settings WHERE name IN :names"
        settings = {row[0]: row[1] for row in await db.fetch(sql, names=names)}
        unsafe = [name for name in ("fsync", "synchronous_commit") if settings[name] == "off"]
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
            finding("wake-ups", getattr(db, "pooled", False) and _POOLED, "by LISTEN and NOTIFY"),
        ]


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
    def __init__(self, dialect: Postgres, raw: asyncpg.Connection[Any], *, pooled: bool) -> None:
        super().__init__(dialect)
        self.raw = raw
        self.pooled = pooled
        self._nowait = False

    async def begin(self, mode: Mode) -> None:
        self._nowait = mode == "nowait"
        script = _BEGIN_MIGRATION if mode == "schema" else _BEGIN_NOWAIT if self._nowait else _BEGIN
        await self.in_time(self.raw.execute(script))

    async def set_nowait(self, nowait: bool) -> None:
        self._nowait = nowait
        await self.in_time(self.raw.execute(_NOWAIT if nowait else _PATIENT))

    async def commit(self) -> None:
        # Commits that notify take turns on a lock.
        patience = [_PATIENT] if self._nowait else []
        script = "; ".join([*patience, *self.dialect.announce(self.notices), "COMMIT"])
        await self.in_time(self.raw.execute(script))

    async def rollback(self) -> None:
        await self.in_time(self.raw.execute("ROLLBACK"))

    async def close(self) -> None:
        self.raw.terminate()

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


def _system_trust(query: dict[str, str]) -> ssl.SSLContext:
    """What libpq makes of `sslrootcert=system`, which asyncpg would take for a file."""
    del query["sslrootcert"]
    if query.pop("sslmode", "verify-full") != "verify-full":
        raise ConfigurationError("the URL's sslrootcert=system needs sslmode=verify-full")
    context = ssl.create_default_context()
    if certificate := query.get("sslcert"):
        try:
            context.load_cert_chain(certificate, query.get("sslkey"), query.get("sslpassword", ""))
        except OSError as error:
            raise ConfigurationError(f"cannot load the URL's TLS files: {error}") from None
    return context


class PostgresBackend(ServerBackend):
    dialect: Postgres

    def __init__(self, url: Url, options: StoreOptions) -> None:
        super().__init__(Postgres(options.prefix), url, options)
        query = {k: v for k, v in url.options.items() if not _FOREIGN_OPTIONS.fullmatch(k)}
        if mode := query.pop("ssl", None):
            query.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode, mode))
        self._tls = _system_trust(query) if query.get("sslrootcert") == "system" else None
        query.setdefault("application_name", "asyncqueue")
        login = quote(url.user, safe="")
        login += f":{quote(url.password, safe='')}" if url.password else ""
        # To asyncpg a bare slash names a database, which hides `dbname=` and PGDATABASE.
        path = f"/{quote(url.database, safe='')}" if url.database else ""
        self._dsn = (
            f"postgresql://{login}{'@' if login else ''}{url.hosts}{path}?{urlencode(query)}"
        )
        self._files = [query[name] for name in _TLS_FILES if name in query]

    async def _log_in(self, cache: int) -> asyncpg.Connection[Any]:
        try:
            return await asyncpg.connect(self._dsn, ssl=self._tls, statement_cache_size=cache)
        except (FileNotFoundError, PermissionError):  # which a socket may raise too
            for path in self._files:
                if not os.access(path, os.R_OK):
                    raise ConfigurationError(f"cannot read the URL's TLS file {path}") from None
            raise

    async def connect(self) -> PostgresConnection:
        raw = await self._log_in(cache=512)
        try:
            # A pooler makes up the process id that it greets a client with.
            same = await raw.execute(f"SELECT WHERE pg_backend_pid() = {raw.get_server_pid():d}")
        except BaseException:
            raw.terminate()
            raise
        if same == "SELECT 1":
            return PostgresConnection(self.dialect, raw, pooled=False)
        # Behind a pooler, a prepared statement doesn't outlast its transaction.
        raw.terminate()
        raw = await self._log_in(cache=0)
        return PostgresConnection(self.dialect, raw, pooled=True)

    def engine(self) -> Engine:
        return _PostgresEngine(self)

    async def prepare_validation(self, own: Connection) -> Work[None]:
        check = await super().prepare_validation(own)
        [(schema,)] = await own.fetch(self.dialect.has_table, name=self.dialect.name("format"))
        dialect = self.dialect.within(schema)

        async def validate(db: Connection) -> None:
            await check(db)
            db.dialect = dialect

        return validate

    def classify(self, error: Exception) -> AsyncQueueError | Conflict | None:
        problem = f"{self.description}: {self.url.one_line(error)}"
        if isinstance(error, asyncpg.ClientConfigurationError | ssl.SSLCertVerificationError):
            return ConfigurationError(problem)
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
        if code == "55P03":
            return RowLocked.at(self.description)
        if code.startswith(("08", "25", "53", "57", "58")):
            return self.unreachable(error)
        return StoreError(problem)


class _PostgresEngine(ServerEngine):
    _backend: PostgresBackend

    async def signal(self, listeners: Subscribers, read: Read) -> None:
        backend, pause = self._backend, 0.0
        while True:
            connection = None
            try:
                async with asyncio.timeout(channels.PING_DEADLINE):
                    connection = await backend.connect()
                if connection.pooled:
                    break
                pause = 0
                await channels.listen(connection.raw, backend.dialect.prefix, listeners)
            except Exception:
                # Listeners meet the error themselves when they react to this.
                self.distrust_idle_connections()
                topics, newcomers = listeners.survey()
                listeners.reset(newcomers if pause else topics)
            finally:
                if connection is not None:
                    await connection.close()
            pause = min(1.0, pause * 2 or 0.05)
            await asyncio.sleep(pause)
        await super().signal(listeners, read)


def load(scheme: str, rest: str, options: StoreOptions) -> PostgresBackend:
    return PostgresBackend(Url.parse(scheme, rest), options)

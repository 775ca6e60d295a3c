"""Reaching PostgreSQL, through asyncpg."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Sequence
from typing import Any

import asyncpg

from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    IncompatibleStore,
    StoreAccessDenied,
    StoreError,
    StoreFull,
)
from asyncqueue.stores.contract.store import Store, StoreOptions
from asyncqueue.stores.sql.dialects.base import (
    Connection,
    RowLocked,
    Work,
    finding,
    rows_changed,
)
from asyncqueue.stores.sql.dialects.postgres import Postgres, identifier
from asyncqueue.stores.sql.engines.base import Engine, MissingSchema, Mode
from asyncqueue.stores.sql.engines.connection import (
    PATIENCE,
    Conflict,
)
from asyncqueue.stores.sql.engines.postgres_connection import (
    SESSION_SETTINGS,
    PostgresConnection,
)
from asyncqueue.stores.sql.engines.postgres_options import PostgresOptions
from asyncqueue.stores.sql.engines.server import ServerBackend, ServerEngine
from asyncqueue.stores.sql.engines.urls import Url
from asyncqueue.stores.sql.notifications import listening
from asyncqueue.stores.sql.notifications.polling import Read
from asyncqueue.stores.sql.notifications.subscribers import Subscribers
from asyncqueue.stores.sql.procedures.postgres.routines import PostgresRoutines
from asyncqueue.stores.sql.procedures.postgres.store import PostgresStore
from asyncqueue.stores.sql.procedures.postgres.terms import NEWER_FORMAT
from asyncqueue.stores.sql.schema.version import refuse_newer
from asyncqueue.values.backoff import backoff
from asyncqueue.values.model import Finding

_WITHOUT_LOCKS: Sequence[Mode] = ("read", "autocommit", "urgent call")
_DURABLE_LEVELS = ("on", "local", "remote_write", "remote_apply")
_COMMIT_LEVEL = (
    f"SELECT FROM generate_series(1, array_position(ARRAY{list(_DURABLE_LEVELS[1:])}, "
    "current_setting('synchronous_commit')))"
)
_CANNOT_LISTEN = (
    "a connection pooler such as PgBouncer sits in front of PostgreSQL, and LISTEN doesn't pass "
    "through it; polling instead, so wake-ups take up to a quarter of a second"
)


class PostgresBackend(ServerBackend):
    dialect: Postgres

    def __init__(self, url: Url, options: StoreOptions) -> None:
        super().__init__(Postgres(options.prefix), url, options)
        self.given = PostgresOptions(url)
        self._can_listen: bool | None = None
        if self.given.schema:
            self.dialect = self.dialect.within(self.given.schema)

    def open(self) -> Store:
        return _PostgresStore(self, PostgresRoutines if self.url.uses_procedures else None)

    def engine(self) -> Engine:
        return _PostgresEngine(self, _WITHOUT_LOCKS if self.url.uses_procedures else ())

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
            commit_level = await self._commit_level(raw)
            if pooled := same != "SELECT 1":
                # Behind a pooler, a prepared statement may not outlast its transaction.
                raw.terminate()
                raw = await self.given.log_in(cache=0)
                await _learn_array_types(raw)
            else:
                await raw.execute(f"{SESSION_SETTINGS}; SET synchronous_commit = {commit_level}")
        except BaseException:
            raw.terminate()
            raise
        return PostgresConnection(self.dialect, raw, pooled=pooled, commit_level=commit_level)

    async def _commit_level(self, raw: asyncpg.Connection[Any]) -> str:
        """The `synchronous_commit` to work with. Only the URL can turn that off."""
        if self.given.synchronous_commit:
            return self.given.synchronous_commit
        # The count of rows is the one answer that needs no prepared statement, which a pooler may
        # not keep.
        status = await raw.execute(_COMMIT_LEVEL)
        return _DURABLE_LEVELS[rows_changed(status)]

    async def can_listen(self, connection: PostgresConnection, read: Read) -> bool:
        if not connection.pooled:
            return True
        if self._can_listen is None:
            async with asyncio.timeout(PATIENCE):
                self._can_listen = await listening.passes_notifications(connection.raw, read)
        return self._can_listen

    async def diagnose(self, read: Read) -> list[Finding]:
        """What the way to the server, and the URL, put at risk."""
        pooled = await read(_is_pooled)
        if pooled and self._can_listen is None:
            await self._try_listening(read)
        return [
            finding(
                "wake-ups",
                pooled and not self._can_listen and _CANNOT_LISTEN,
                "by LISTEN and NOTIFY",
            ),
        ]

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

    async def identity_query(self, own: Connection) -> str:
        # A cluster keeps its identifier through restarts, and its standbys share it.
        [(may,)] = await own.fetch(
            "SELECT has_function_privilege('pg_control_system()', 'EXECUTE')"
        )
        cluster = ", system_identifier FROM pg_control_system()" if may else ""
        return self.dialect.whereabouts + cluster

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
        if code == NEWER_FORMAT:
            try:
                refuse_newer(int(error.args[0]))
            except IncompatibleStore as refusal:
                return refusal
        # A table, or a routine. A prepared call of one that was dropped fails in its own way.
        if code in ("42P01", "42883") or "cache lookup failed" in problem:
            return MissingSchema(problem)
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


async def _is_pooled(db: Connection) -> bool:
    assert isinstance(db, PostgresConnection)
    return db.pooled


class _PostgresStore(PostgresStore):
    _backend: PostgresBackend

    async def diagnose(self) -> list[Finding]:
        return [*await super().diagnose(), *await self._backend.diagnose(self._read)]


class _PostgresEngine(ServerEngine):
    _backend: PostgresBackend

    async def notify(self, listeners: Subscribers, read: Read) -> None:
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
        await super().notify(listeners, read)


def load(scheme: str, rest: str, options: StoreOptions) -> PostgresBackend:
    return PostgresBackend(Url.parse(scheme, rest), options)

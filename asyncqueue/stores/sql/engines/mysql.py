"""Reaching MySQL and MariaDB, through asyncmy."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import asyncmy

from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    IncompatibleStore,
    StoreAccessDenied,
    StoreError,
    StoreFull,
)
from asyncqueue.stores.contract.store import Store, StoreOptions
from asyncqueue.stores.sql.dialects.base import Connection, Row, RowLocked, Statement, Work
from asyncqueue.stores.sql.dialects.mysql import AFTER_TRANSACTION, ROW_LOCKED, MySql, packets
from asyncqueue.stores.sql.engines.asyncmy_private import QuietCursor, lacks_tls, transport_of
from asyncqueue.stores.sql.engines.base import MissingSchema, Mode
from asyncqueue.stores.sql.engines.connection import (
    ABANDONED,
    LOCK_WAIT,
    Conflict,
    ServerConnection,
)
from asyncqueue.stores.sql.engines.mysql_options import (
    Tls,
    refuse_unknown_logins,
    socket_of,
    tls_context,
    tls_mode,
    word,
)
from asyncqueue.stores.sql.engines.server import ServerBackend
from asyncqueue.stores.sql.engines.urls import Url, is_false, is_true
from asyncqueue.stores.sql.procedures.mysql.routines import MySqlRoutines
from asyncqueue.stores.sql.procedures.mysql.store import MySqlStore

# The network timeouts end a transaction whose client falls silent in the middle of a packet.
_SET_UP = (
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; "
    f"SET SESSION sql_mode = 'STRICT_ALL_TABLES', lock_wait_timeout = {LOCK_WAIT}, "
    f"innodb_lock_wait_timeout = {LOCK_WAIT}, net_read_timeout = {ABANDONED}, "
    f"net_write_timeout = {ABANDONED}; SELECT VERSION(), @@max_allowed_packet"
)
# Should the server roll a transaction back without its error reaching us, the statements after that
# must not take effect alone. Without autocommit they start another, which lacks the savepoint.
_START_GUARDED = ", autocommit = 0; START TRANSACTION; SAVEPOINT whole"
_COMMIT_GUARDED = "RELEASE SAVEPOINT whole; COMMIT"
_DENIED = {1044, 1045, 1130, 1142, 1143, 1227, 1524, 1698, 1820, 1862, 2059, 3118, 4151}
"""MySQL 8.4 answers some unknown users with 1524, that a login plugin isn't loaded."""
_NEEDS_TLS = 3159
_NEEDS_TLS_OR_KEY = 2061
"""MySQL takes a password that it hasn't cached only over TLS, or encrypted with its public key."""
_MISSING = {1146, 1305, 1370}
"""A table; or a routine, or the right to call it."""
_FULL = {1021, 1114, 3675}
_AWAY = {1040, 1047, 1053, 1180, 1203, 1226, 1290, 1317, 1792, 1836, 1927, 3024, 4031}


class _NoTls(Exception):
    """The server doesn't offer TLS."""


class MySqlConnection(ServerConnection):
    dialect: MySql

    def __init__(self, dialect: MySql, raw: Any) -> None:
        super().__init__(dialect)
        self._raw = raw
        self._cursor = raw.cursor(QuietCursor)
        self._mode: Mode = "read"

    async def begin(self, mode: Mode) -> None:
        self._mode = mode
        if mode not in ("read", "autocommit"):
            # MySQL can limit how long a connection idles, but not how long a transaction does.
            wait = LOCK_WAIT if mode == "schema" else self._lock_wait(nowait=mode == "nowait")
            limits = f"wait_timeout = {self.max_idle}, innodb_lock_wait_timeout = {wait}"
            start = "; START TRANSACTION" if mode == "schema" else _START_GUARDED
            await self.query(Statement(f"SET SESSION {limits}{start}"))

    async def set_nowait(self, nowait: bool) -> None:
        wait = self._lock_wait(nowait=nowait)
        await self.query(Statement(f"SET SESSION innodb_lock_wait_timeout = {wait}"))

    def _lock_wait(self, *, nowait: bool) -> int:
        self.may_wait = not nowait
        return self.dialect.least_wait if nowait else self.lock_wait

    async def commit(self) -> None:
        await self._end("COMMIT" if self._mode == "schema" else _COMMIT_GUARDED)

    async def rollback(self) -> None:
        await self._end("ROLLBACK")

    async def _end(self, how: str) -> None:
        # A call that fails may leave a transaction open, and its settings in force.
        if how == "ROLLBACK" or self._mode not in ("read", "autocommit"):
            unlock = "; DO RELEASE_ALL_LOCKS()" if self._mode == "schema" else ""
            await self.query(Statement(f"{how}; {AFTER_TRANSACTION}{unlock}"))

    def is_closed(self) -> bool:
        transport = transport_of(self._raw)
        return transport is not None and transport.is_closing()

    async def close(self) -> None:
        transport = transport_of(self._raw)
        with suppress(Exception):
            # Without a goodbye the server logs an aborted connection.
            async with asyncio.timeout(0.1):
                await self._raw.ensure_closed()
        self._raw.close()
        if transport is not None:
            transport.abort()  # or it would wait to send what a silent server never took

    async def _send(self, statement: Statement) -> list[Row]:
        cursor = self._cursor
        await cursor.execute(statement.text, statement.args or None)
        rows = list(await cursor.fetchall() or ())
        while await cursor.nextset():
            rows += await cursor.fetchall() or ()
        return rows

    async def query(self, statement: Statement) -> Sequence[Row]:
        return await self.in_time(self._send(statement))

    async def run(self, statement: Statement) -> int:
        return int(await self.in_time(self._cursor.execute(statement.text, statement.args or None)))

    async def query_all(self, statements: Sequence[Statement]) -> list[Row]:
        rows: list[Row] = []
        for part in packets([statement.args for statement in statements]) if statements else ():
            text = "; ".join(statement.text for statement in statements[part])
            args = [value for statement in statements[part] for value in statement.args]
            rows += await self.query(Statement(text, args))
        return rows

    async def run_all(self, statements: Sequence[Statement]) -> None:
        await self.query_all(statements)


class MySqlBackend(ServerBackend):
    dialect: MySql

    def __init__(self, url: Url, options: StoreOptions) -> None:
        super().__init__(MySql(options.prefix), url, options)
        if not url.database:
            raise ConfigurationError(f"{self.description} names no database; add one after the /")
        # ssl-mode, ssl_mode and sslMode are all in use.
        given = {word(name): value for name, value in url.options.items()}
        refuse_unknown_logins(given)
        host, port = url.address(3306)
        self._arguments: dict[str, Any] = {
            "host": host,
            "port": port,
            "unix_socket": socket_of(given),
            "user": url.user or given.get("user"),
            "password": (url.password or given.get("password", "")).encode(),
            "database": url.database,
            "charset": "utf8mb4",
            "autocommit": True,
            "allow_public_key_retrieval": is_true(given.get("allowpublickeyretrieval")),
        }
        self._tls = tls_mode(given)
        self._context = tls_context(given, self._tls) if self._tls > Tls.DISABLED else None
        self._may_fetch_key = not is_false(given.get("allowpublickeyretrieval"))

    def open(self) -> Store:
        return MySqlStore(self, MySqlRoutines if self.url.uses_procedures else None)

    async def _log_in(self) -> Any:
        if self._context is None:
            return await self._try_login(secure=False)
        try:
            return await self._try_login(secure=True)
        except _NoTls:
            if self._tls >= Tls.REQUIRED:
                raise ConfigurationError(
                    f"{self.description}: the URL asks for TLS, and the server has none; set it "
                    "up there, or put ssl-mode=PREFERRED in the URL"
                ) from None
        # To trust the key that the server sends is no worse than the TLS that was tried, which
        # would have checked no certificate.
        return await self._try_login(secure=False, allow_public_key_retrieval=self._may_fetch_key)

    async def _try_login(self, *, secure: bool, **arguments: object) -> Any:
        context = self._context if secure else None
        arguments = {**self._arguments, **arguments, "ssl": context}
        raw: Any = asyncmy.Connection(**arguments)  # type: ignore[no-untyped-call]
        try:
            await raw.connect()
        except asyncmy.errors.MySQLError:
            if secure and lacks_tls(raw):
                raise _NoTls from None
            raise
        return raw

    async def connect(self) -> MySqlConnection:
        connection = MySqlConnection(self.dialect, await self._log_in())
        try:
            [(version, self.dialect.max_packet)] = await connection.query(Statement(_SET_UP))
            self.dialect.least_wait = 0 if "MariaDB" in version else 1
            number = tuple(map(int, re.findall(r"\d+", version)[:3]))
            if number < ((10, 6) if "MariaDB" in version else (8, 0, 17)):
                raise IncompatibleStore(
                    f"{self.description} is version {version}; asyncqueue needs MySQL 8.0.17 or "
                    "MariaDB 10.6, or later"
                )
        except BaseException:
            await connection.close()
            raise
        return connection

    async def identity_query(self, own: Connection) -> str:
        # The servers of a cluster share their data, and nothing that would tell them from others.
        settings = await own.fetch(
            "SHOW VARIABLES WHERE Variable_name IN ('wsrep_on', 'group_replication_group_name')"
        )
        is_cluster = any(value not in (None, "", "OFF") for _, value in settings)
        return self.dialect.whereabouts + ("" if is_cluster else ", @@hostname, @@port")

    async def prepare_validation(self, own: Connection) -> Work[None]:
        check = await super().prepare_validation(own)

        async def validate(db: Connection) -> None:
            await check(db)
            [(charset,)] = await db.fetch("SELECT @@character_set_connection")
            if charset != "utf8mb4":
                raise ConfigurationError(
                    f"tx= is a connection that speaks {charset}, which would garble a job's text; "
                    "open it with charset=utf8mb4"
                )

        return validate

    def classify(self, error: Exception) -> AsyncQueueError | Conflict | None:
        if not isinstance(error, asyncmy.errors.MySQLError):
            return None
        code = error.args[0] if error.args and isinstance(error.args[0], int) else 0
        problem = f"{self.description}: {self.url.one_line(error)}"
        if code in (1020, 1213) or (code == 1305 and "whole" in str(error).split()):
            return Conflict()
        if code in _FULL or "No space left" in problem:
            return StoreFull(f"{problem}; free some disk space on the server")
        if code in (_NEEDS_TLS, _NEEDS_TLS_OR_KEY):
            other = ", or allowPublicKeyRetrieval=true" if code == _NEEDS_TLS_OR_KEY else ""
            return StoreAccessDenied(
                f"{self.description} needs TLS; put ssl-mode=REQUIRED in the URL{other}"
            )
        if code in _DENIED:
            return StoreAccessDenied(f"{problem}; check the URL's user, password and rights")
        if "CERTIFICATE_VERIFY_FAILED" in problem:
            cure = (
                "a certificate that MySQL made itself names no host, and needs ssl-mode=VERIFY_CA"
                if "mismatch" in problem
                else "name the certificate of the server's authority in ssl_ca="
            )
            return ConfigurationError(f"{problem}; {cure}")
        if "[SSL" in problem and "EOF" not in problem:
            return ConfigurationError(
                f"{problem}; mend the server's TLS, or do without by ssl-mode=DISABLED"
            )
        if code == 1049:
            return ConfigurationError(problem)
        if code in _MISSING:
            return MissingSchema(problem)
        if code in ROW_LOCKED:
            return RowLocked.at(self.description)
        if code in _AWAY or code == 0 or 2000 <= code < 3000:
            return self.unreachable(error)
        return StoreError(problem)


def load(scheme: str, rest: str, options: StoreOptions) -> MySqlBackend:
    return MySqlBackend(Url.parse(scheme, rest), options)

"""MySQL and MariaDB, through asyncmy."""

from __future__ import annotations

import asyncio
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import asyncmy
from asyncmy.cursors import Cursor

from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    IncompatibleStore,
    StoreAccessDenied,
    StoreError,
    StoreFull,
    StoreUnavailable,
)
from asyncqueue.stores.contract.store import BATCH, StoreOptions
from asyncqueue.stores.sql.dialects.base import (
    Connection,
    Dialect,
    Row,
    RowLocked,
    Rows,
    Statement,
    Work,
    finding,
)
from asyncqueue.stores.sql.dialects.mysql_options import is_true, tls_context, word
from asyncqueue.stores.sql.engines.server import (
    ABANDONED,
    LOCK_WAIT,
    MIGRATION_PATIENCE,
    Conflict,
    ServerBackend,
    ServerConnection,
)
from asyncqueue.stores.sql.engines.urls import Url
from asyncqueue.stores.sql.schema.tables import Table, Type, key_of
from asyncqueue.stores.sql.store import MissingSchema, Mode
from asyncqueue.values.model import Finding

PACKET = 1 << 20
"""Rows and statements share a packet up to this size."""
MAX_STATEMENT = 32 << 20
"""asyncmy 0.3 garbles a longer one."""
_OVERHEAD = 64 << 10
# Each server reads only its own comment. Both collations compare bytes, and heed trailing spaces.
_EXACT = (
    "CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */"
)
_SET_UP = (
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; "
    f"SET SESSION sql_mode = 'STRICT_ALL_TABLES', lock_wait_timeout = {LOCK_WAIT}, "
    f"net_write_timeout = {LOCK_WAIT}; "
    "SELECT VERSION(), @@max_allowed_packet"
)
_DENIED = {1044, 1045, 1130, 1142, 1143, 1227, 1698, 1820, 1862, 2059, 3118, 4151}
_NEEDS_TLS = (2061, 3159)
_REFUSED = 1045
"""A wrong password; but also a lack of TLS, to MariaDB and to an account with REQUIRE SSL."""
_FULL = {1021, 1114, 3675}
_AWAY = {1040, 1047, 1053, 1180, 1203, 1226, 1290, 1317, 1792, 1836, 1927, 3024, 4031}


def _as_text(value: bytes) -> int:
    """The length of a value in a statement, once it is escaped."""
    return len(value) + sum(map(value.count, b"\"'\\\n\r\0\x1a"))


def _as_base64(value: bytes) -> int:
    return len(value) * 4 // 3


def _packets(rows: Rows) -> Iterator[slice]:
    start = size = 0
    for at, row in enumerate(rows):
        more = sum([2 * len(value) if isinstance(value, bytes | str) else 24 for value in row])
        if at > start and (size + more > PACKET or at - start == BATCH):
            yield slice(start, at)
            start, size = at, 0
        size += more
    yield slice(start, None)


class MySql(Dialect):
    title = "MySQL"
    now = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)"
    types: ClassVar[Mapping[Type, str]] = {
        "serial": "BIGINT AUTO_INCREMENT PRIMARY KEY",
        "int": "BIGINT",
        "name": "VARCHAR(255)",
        "word": "VARCHAR(64)",
        "bytes": "LONGBLOB",
    }
    marker = "%s"
    has_table = (
        "SELECT 1 FROM information_schema.tables "
        "WHERE table_schema = DATABASE() AND table_name = :name"
    )
    whereabouts = "SELECT DATABASE()"
    max_packet = 1 << 30
    """The server's `max_allowed_packet`, as of the latest connection."""
    least_wait = 1
    """The lowest `innodb_lock_wait_timeout` that the server takes, likewise."""

    def table(self, word: str, index: str | None = None) -> str:
        if index is None:
            return self.name(word)
        name = {"seq": "PRIMARY", "id": "id"}.get(index) or self.name(index)
        return f"{self.name(word)} FORCE INDEX ({name})"

    def value(self, value: Any, args: list[Any]) -> str:
        if isinstance(value, bytes):
            # Drivers send bytes in hex, at twice the size.
            if len(value) < _OVERHEAD or _as_text(value) <= _as_base64(value):
                with suppress(UnicodeDecodeError):
                    return super().value(value.decode(), args)
            return f"FROM_BASE64({super().value(b64encode(value).decode(), args)})"
        return super().value(value, args)

    def delete(self, table: Table, seqs: Sequence[int]) -> Iterator[Statement]:
        # Given a list, MySQL may scan a small table, and wait for rows in callers' transactions.
        for seq in seqs:
            yield Statement(f"DELETE FROM {self.name(table.name)} WHERE seq = %s", [seq])

    def chunks(self, rows: Rows) -> Iterator[Rows]:
        return (rows[part] for part in _packets(rows))

    def insert(
        self, table: Table, columns: Sequence[str], rows: Rows, *, replace: bool
    ) -> Iterator[Statement]:
        changes = ", ".join(f"{name} = VALUES({name})" for name in columns if name not in table.key)
        # Unlike an update that changes nothing, IGNORE leaves the row that is there unlocked.
        verb, ending = ("", f" ON DUPLICATE KEY UPDATE {changes}") if replace else (" IGNORE", "")
        for chunk in self.chunks(rows):
            args: list[Any] = []
            values = ", ".join([self.row(row, args) for row in chunk])
            target = f"{self.name(table.name)} ({', '.join(columns)})"
            yield Statement(f"INSERT{verb} INTO {target} VALUES {values}{ending}", args)

    def refusal(self, value: bytes) -> str | None:
        room = min(self.max_packet, MAX_STATEMENT) - _OVERHEAD
        if _as_base64(value) < room or _as_text(value) < room:
            return None
        if self.max_packet > MAX_STATEMENT:
            return f"of {len(value):,} bytes doesn't fit in a MySQL statement of 32 MiB"
        return (
            f"of {len(value):,} bytes doesn't fit the server's max_allowed_packet of "
            f"{self.max_packet:,}; raise that setting"
        )

    def create(self, table: Table) -> list[str]:
        # One statement that can be repeated, because a schema change here can't be rolled back.
        lines = self.definitions(table)
        for index in table.indexes:
            lines.append(f"KEY {self.name(index.name)} ({index.without_where or index.columns})")
        body = ",\n    ".join(lines)
        return [
            f"CREATE TABLE IF NOT EXISTS {self.name(table.name)} (\n    {body}\n) "
            f"ENGINE = InnoDB ROW_FORMAT = DYNAMIC {_EXACT}"
        ]

    async def refuse_held(self, db: Connection, key: int, ids: Sequence[str]) -> None:
        if self.least_wait:
            # One by one: given a list, MySQL may scan a small index, and meet other held ids.
            sql = "SELECT 1 FROM {jobs@id} WHERE id = :id AND queue_key = :key FOR SHARE NOWAIT"
            await db.query_all([self.bind(sql, {"id": name, "key": key}) for name in ids])

    async def undeletable(self, db: Connection, key: int, ids: Sequence[str]) -> set[str]:
        # An insert that meets its id in the index, even deleted, locks entries there to the end.
        sql = (
            "SELECT id FROM {jobs@id} WHERE id IN :ids AND queue_key = :key FOR UPDATE SKIP LOCKED"
        )
        return (
            set(ids) - {row[0] for row in await db.fetch(sql, ids=ids, key=key)} if ids else set()
        )

    def is_too_new(self, error: Exception) -> bool:
        return getattr(error, "orig", error).args[:1] == (1412,)  # SQLAlchemy wraps the driver's

    async def lock_schema(self, db: Connection) -> None:
        [(database,)] = await db.fetch(self.whereabouts)
        name = f"asyncqueue_{key_of(f'{database}.{self.prefix}'):x}"
        [(won,)] = await db.fetch(f"SELECT GET_LOCK(:name, {MIGRATION_PATIENCE})", name=name)
        if not won:
            raise StoreUnavailable("another process is still migrating the asyncqueue schema")

    async def diagnose(self, db: Connection) -> list[Finding]:
        [(version, flush, packet)] = await db.fetch(
            "SELECT VERSION(), @@innodb_flush_log_at_trx_commit, @@max_allowed_packet"
        )
        return [
            finding("version", None, version if "MariaDB" in version else f"MySQL {version}"),
            finding(
                "persistence",
                flush in (0, 2)
                and f"innodb_flush_log_at_trx_commit is {flush}: a crash of the server's machine "
                "can lose acknowledged jobs",
                "commits reach the disk before they are acknowledged",
            ),
            finding(
                "sizes",
                None,
                f"max_allowed_packet limits a payload or result to {packet >> 20} MiB",
            ),
        ]


class _QuietCursor(Cursor):
    async def _show_warnings(self, conn: object) -> None:
        """asyncmy would fetch and log one for each duplicate id, and on MySQL for each upsert."""


class MySqlConnection(ServerConnection):
    dialect: MySql

    def __init__(self, dialect: MySql, raw: Any) -> None:
        super().__init__(dialect)
        self._raw = raw
        self._cursor = raw.cursor(_QuietCursor)
        self._ending = ""

    async def begin(self, mode: Mode) -> None:
        # MySQL can limit how long a connection idles, but not how long a transaction does.
        wait = self.dialect.least_wait if mode == "nowait" else LOCK_WAIT
        limits = f"wait_timeout = {ABANDONED}, innodb_lock_wait_timeout = {wait}"
        await self.query(Statement(f"SET SESSION {limits}; START TRANSACTION"))
        self._ending = "; DO RELEASE_ALL_LOCKS()" if mode == "schema" else ""

    async def set_nowait(self, nowait: bool) -> None:
        wait = self.dialect.least_wait if nowait else LOCK_WAIT
        await self.query(Statement(f"SET SESSION innodb_lock_wait_timeout = {wait}"))

    async def commit(self) -> None:
        await self._end("COMMIT")

    async def rollback(self) -> None:
        await self._end("ROLLBACK")

    async def _end(self, how: str) -> None:
        await self.query(Statement(f"{how}; SET SESSION wait_timeout = 28800{self._ending}"))

    async def close(self) -> None:
        transport = getattr(self._raw, "_transport", None)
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
        for part in _packets([statement.args for statement in statements]) if statements else ():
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
        host, port = url.address(3306)
        self._arguments: dict[str, Any] = {
            "host": host,
            "port": port,
            "unix_socket": given.get("unixsocket") or given.get("socket"),
            "user": url.user or given.get("user"),
            "password": (url.password or given.get("password", "")).encode(),
            "database": url.database,
            "charset": "utf8mb4",
            "autocommit": True,
            "ssl": tls_context(given),
        }
        self._may_start_tls = not given.get("sslmode", "").lower().startswith("disable")
        if is_true(given.get("allowpublickeyretrieval")):
            self._arguments["allow_public_key_retrieval"] = True

    async def _log_in(self) -> Any:
        plain = self._arguments["ssl"] is None
        try:
            return await asyncmy.connect(**self._arguments)
        except asyncmy.errors.MySQLError as error:
            if not (plain and self._may_start_tls and error.args[0] in (*_NEEDS_TLS, _REFUSED)):
                raise
            refusal = error
        # MySQL takes a password only over TLS by default, and its own client obliges unasked.
        secure = {**self._arguments, "ssl": tls_context({"sslmode": "required"})}
        try:
            raw = await asyncmy.connect(**secure)
        except asyncmy.errors.MySQLError:
            if refusal.args[0] == _REFUSED:
                raise refusal from None
            raise
        self._arguments = secure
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
        if code in (1020, 1213):
            return Conflict()
        if code in _FULL or "No space left" in problem:
            return StoreFull(f"{problem}; free some disk space on the server")
        if code in _NEEDS_TLS:
            return StoreAccessDenied(
                f"{self.description} needs TLS; put ssl-mode=REQUIRED in the URL"
            )
        if code in _DENIED:
            return StoreAccessDenied(f"{problem}; check the URL's user, password and rights")
        if code == 1049 or "CERTIFICATE_VERIFY_FAILED" in problem:
            return ConfigurationError(problem)
        if code == 1146:
            return MissingSchema(problem)
        if code in (1205, 3572):
            return RowLocked.at(self.description)
        if code in _AWAY or code == 0 or 2000 <= code < 3000:
            return self.unreachable(error)
        return StoreError(problem)


def load(scheme: str, rest: str, options: StoreOptions) -> MySqlBackend:
    return MySqlBackend(Url.parse(scheme, rest), options)

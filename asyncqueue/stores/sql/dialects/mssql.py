"""SQL Server, through aioodbc. Experimental: written from the manual, never run on a server."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    StoreAccessDenied,
    StoreError,
    StoreFull,
    missing_extra,
)
from asyncqueue.logs import log
from asyncqueue.stores.contract.store import Store, StoreOptions
from asyncqueue.stores.sql.dialects.base import (
    Connection,
    Dialect,
    Row,
    RowLocked,
    Rows,
    Statement,
    finding,
)
from asyncqueue.stores.sql.engines.base import MissingSchema, Mode
from asyncqueue.stores.sql.engines.connection import (
    LOCK_WAIT,
    NOWAIT_MS,
    PATIENCE,
    Conflict,
    ServerConnection,
)
from asyncqueue.stores.sql.engines.server import ServerBackend
from asyncqueue.stores.sql.engines.urls import Url
from asyncqueue.stores.sql.schema.tables import Table, Type
from asyncqueue.values.model import Finding

EXPERIMENTAL = "the SQL Server store is experimental and has not been run against a server"
MAX_PARAMETERS = 2000
# Every collation ignores trailing spaces, so text that ends in one is stored with this after it.
# It isn't printable, so no name can end in it by itself.
_END = "\x01"
_SET_UP = (
    "SET XACT_ABORT ON",
    "SET NOCOUNT OFF",
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
)
_SNAPSHOTS = "SELECT is_read_committed_snapshot_on FROM sys.databases WHERE name = DB_NAME()"


class SqlServer(Dialect):
    title = "SQL Server"
    # GETDATE() rounds to 3 ms, sometimes upwards, which would hide a job that was just added.
    now = "DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS DATETIME2), SYSUTCDATETIME())"
    types: ClassVar[Mapping[Type, str]] = {
        "serial": "BIGINT IDENTITY(1, 1) PRIMARY KEY",
        "int": "BIGINT",
        # A character may take two UTF-16 units.
        "name": "NVARCHAR(511) COLLATE Latin1_General_100_BIN2",
        "word": "NVARCHAR(64) COLLATE Latin1_General_100_BIN2",
        "bytes": "VARBINARY(MAX)",
    }
    has_table = "SELECT 1 WHERE OBJECT_ID(:name, 'U') IS NOT NULL"
    has_column = "SELECT 1 WHERE COL_LENGTH(:name, :column) IS NOT NULL"
    whereabouts = "SELECT DB_NAME(), @@SERVERNAME"

    def translate(self, sql: str) -> str:
        sql, locking, skip = re.match(r"(.*?)( FOR UPDATE( SKIP LOCKED)?)?$", sql, re.S).groups()  # type: ignore[union-attr]
        if locking:
            hints = "UPDLOCK, READPAST, ROWLOCK" if skip else "UPDLOCK, ROWLOCK"
            sql = re.sub(r".*FROM \{[\w@]+\}", rf"\g<0> WITH ({hints})", sql)  # the outermost
        sql = sql.replace("LENGTH(", "DATALENGTH(")
        return re.sub(
            r"LIMIT (:?\w+)(?: OFFSET (:?\w+))?",
            lambda m: f"OFFSET {m[2] or 0} ROWS FETCH NEXT {m[1]} ROWS ONLY",
            sql,
        )

    def value(self, value: Any, args: list[Any]) -> str:
        if value is None:
            return "NULL"  # ODBC would send it as text, which doesn't convert to VARBINARY
        padded = isinstance(value, str) and value.endswith(" ")
        return super().value(value + _END if padded else value, args)

    def read(self, row: Row) -> Row:
        return [value.removesuffix(_END) if isinstance(value, str) else value for value in row]

    def chunks(self, rows: Rows) -> Iterator[Rows]:
        most = MAX_PARAMETERS // len(rows[0])
        return (rows[start : start + most] for start in range(0, len(rows), most))

    def insert(
        self, table: Table, columns: Sequence[str], rows: Rows, *, replace: bool
    ) -> Iterator[Statement]:
        target, names = self.name(table.name), ", ".join(columns)
        same = " AND ".join(f"stored.{name} = given.{name}" for name in table.key)
        # Without the cast, a column of nothing but NULL would be an INT.
        typed = {
            name: f"CAST(given.{name} AS VARBINARY(MAX))"
            if table.columns[name] == "bytes"
            else f"given.{name}"
            for name in columns
        }
        fresh = ", ".join(typed.values())
        for chunk in self.chunks(rows):
            args: list[Any] = []
            values = ", ".join(f"({n}, {self.row(row, args)[1:]}" for n, row in enumerate(chunk))
            given = f"(VALUES {values}) AS given (place, {names})"
            if replace:
                changes = ", ".join(f"{n} = {typed[n]}" for n in columns if n not in table.key)
                text = (
                    f"MERGE INTO {target} WITH (HOLDLOCK) AS stored USING {given} ON {same} "
                    f"WHEN MATCHED THEN UPDATE SET {changes} "
                    f"WHEN NOT MATCHED THEN INSERT ({names}) VALUES ({fresh});"
                )
            else:
                # Unlike MERGE, this hands out identities in the order of the rows.
                text = (
                    f"INSERT INTO {target} ({names}) SELECT {fresh} FROM {given} WHERE NOT EXISTS "
                    f"(SELECT 1 FROM {target} AS stored WITH (UPDLOCK, HOLDLOCK) WHERE {same}) "
                    "ORDER BY given.place"
                )
            yield Statement(text, args)

    def rename_table(self, old: str, new: str) -> str:
        return f"EXEC sp_rename '{self.name(old)}', '{self.name(new)}'"

    def rename_column(self, table: Table, old: str, new: str) -> str:
        return f"EXEC sp_rename '{self.name(table.name)}.{old}', '{new}', 'COLUMN'"

    async def is_transaction_open(self, db: Connection, lock: int) -> bool:
        # The dirty read comes first: a row that commits in between is then counted by both.
        sql = "SELECT COUNT(*) FROM {staged}%s WHERE tx_lock = :lock"
        [(written,)] = await db.fetch(sql % " WITH (READUNCOMMITTED)", lock=lock)
        [(committed,)] = await db.fetch(sql % "", lock=lock)
        return bool(written > committed)

    async def limit_lock_wait(self, db: Connection) -> None:
        await db.run(Statement("SET LOCK_TIMEOUT 500"))

    async def lock_schema(self, db: Connection) -> None:
        await db.execute(
            "EXEC sp_getapplock @Resource = :name, @LockMode = 'Exclusive', "
            "@LockOwner = 'Transaction'",
            name=self.name("format"),
        )

    async def diagnose(self, db: Connection) -> list[Finding]:
        [(version,)] = await db.fetch(
            "SELECT CAST(SERVERPROPERTY('ProductVersion') AS NVARCHAR(64))"
        )
        return [finding("version", f"SQL Server {version}; {EXPERIMENTAL}", "")]


class SqlServerConnection(ServerConnection):
    def __init__(self, dialect: SqlServer, raw: Any) -> None:
        super().__init__(dialect)
        self._raw = raw

    async def set_up(self) -> None:
        for text in _SET_UP:
            await self.run(Statement(text))
        [(snapshots,)] = await self.fetch(_SNAPSHOTS)
        if not snapshots:
            raise ConfigurationError(
                "in this SQL Server database, workers would wait for every open transaction; "
                "run: ALTER DATABASE CURRENT SET READ_COMMITTED_SNAPSHOT ON"
            )

    async def begin(self, mode: Mode) -> None:
        wait = {"schema": -1, "nowait": NOWAIT_MS}.get(mode, LOCK_WAIT * 1000)
        await self.run(Statement(f"SET LOCK_TIMEOUT {wait}"))
        await self.run(Statement("BEGIN TRANSACTION"))

    async def set_nowait(self, nowait: bool) -> None:
        wait = NOWAIT_MS if nowait else LOCK_WAIT * 1000
        await self.run(Statement(f"SET LOCK_TIMEOUT {wait}"))

    async def rollback(self) -> None:
        await self.run(Statement("IF @@TRANCOUNT > 0 ROLLBACK TRANSACTION"))

    async def commit(self) -> None:
        await self.run(Statement("COMMIT TRANSACTION"))

    async def close(self) -> None:
        with suppress(Exception):
            async with asyncio.timeout(1):
                # The driver manager may keep the session, so closing alone needn't roll back.
                await self.rollback()
        with suppress(Exception):
            async with asyncio.timeout(1):
                await self._raw.close()

    async def _send(self, statement: Statement) -> tuple[list[Row], int]:
        cursor = await self._raw.cursor()
        await cursor.execute(statement.text, *statement.args)
        answer = await cursor.fetchall() if cursor.description else [], cursor.rowcount
        await cursor.close()
        return answer

    async def query(self, statement: Statement) -> Sequence[Row]:
        rows, _ = await self.in_time(self._send(statement))
        return [self.dialect.read(row) for row in rows]

    async def run(self, statement: Statement) -> int:
        _, count = await self.in_time(self._send(statement))
        return count


class SqlServerBackend(ServerBackend):
    dialect: SqlServer

    def __init__(self, url: Url, options: StoreOptions) -> None:
        super().__init__(SqlServer(options.prefix), url, options)
        host, port = url.address(0)
        parts = {
            "driver": "ODBC Driver 18 for SQL Server",
            "server": f"{host},{port}" if port else host,
            "database": url.database,
            "uid": url.user,
            "pwd": url.password,
            **{name.lower(): value for name, value in url.options.items()},
        }
        self._dsn = parts.pop("odbc_connect", "") or ";".join(
            f"{name}={{{value.replace('}', '}}')}}}" for name, value in parts.items() if value
        )
        self._warned = False

    def open(self) -> Store:
        if not self._warned:
            self._warned = True
            log.warning(EXPERIMENTAL, store=self.description)
        return super().open()

    async def connect(self) -> SqlServerConnection:
        try:
            import aioodbc
        except ModuleNotFoundError:
            raise missing_extra("SQL Server", "mssql") from None
        except ImportError as error:
            raise ConfigurationError(f"SQL Server needs unixODBC and a driver ({error})") from None
        raw = await aioodbc.connect(dsn=self._dsn, autocommit=True, timeout=PATIENCE)
        connection = SqlServerConnection(self.dialect, raw)
        try:
            await connection.set_up()
        except BaseException:
            await connection.close()
            raise
        return connection

    def classify(self, error: Exception) -> AsyncQueueError | Conflict | None:
        if type(error).__module__ != "pyodbc":
            return None
        state = str(error.args[0]) if error.args else ""
        numbers = set(map(int, re.findall(r"\((\d+)\)", str(error))))
        problem = f"{self.description}: {self.url.one_line(error)}"
        if state == "40001":
            return Conflict()
        if numbers & {1101, 1105, 9002, 40544}:
            return StoreFull(f"{problem}; make room in the database")
        if state == "28000" or numbers & {229, 262, 4060}:
            return StoreAccessDenied(f"{problem}; check the URL's user, password and rights")
        if state.startswith("IM") or state == "01000":
            return ConfigurationError(f"{problem}; install an ODBC driver, and name it in ?driver=")
        if state == "42S02":
            return MissingSchema(problem)
        if 1222 in numbers:
            return RowLocked.at(self.description)
        if state.startswith(("08", "HYT")) or numbers & {3906, 40197, 40501, 40613}:
            return self.unreachable(error)
        return StoreError(problem)


def load(scheme: str, rest: str, options: StoreOptions) -> SqlServerBackend:
    return SqlServerBackend(Url.parse(scheme, rest), options)

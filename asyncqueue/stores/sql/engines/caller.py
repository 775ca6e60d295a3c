"""A caller's own connection, used to write inside the caller's transaction.

Connections are recognised by the package of their class, so that none has to be imported. The
driver's errors pass through untouched: the caller's code for retrying a transaction knows them.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, Row, Statement, rows_changed

_DATABASES = {
    **dict.fromkeys(["postgresql", "asyncpg", "psycopg", "psycopg2"], "PostgreSQL"),
    **dict.fromkeys(["mysql", "mariadb", "asyncmy", "aiomysql", "pymysql", "MySQLdb"], "MySQL"),
    **dict.fromkeys(["sqlite", "sqlite3", "aiosqlite"], "SQLite"),
    **dict.fromkeys(["mssql", "microsoft", "aioodbc", "pyodbc"], "SQL Server"),
}
_ASYNC_PACKAGES = {"asyncpg", "asyncmy", "aiomysql", "aiosqlite", "aioodbc"}
_ALCHEMY = {
    *("session", "scoped_session", "connection"),
    *("asyncsession", "async_scoped_session", "asyncconnection"),
}
_MARKER = re.compile(r"\$(\d+)|\?|%s")


async def _ready(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class CallerConnection(Connection):
    """A DB-API connection, or the asynchronous likeness of one."""

    def __init__(self, tx: Any, dialect: Dialect, marker: str) -> None:
        super().__init__(dialect)
        self._tx = tx
        self._marker = marker

    async def open(self) -> None:
        """Get ready for the first statement."""

    async def query(self, statement: Statement) -> Sequence[Row]:
        rows, _ = await self._send(self._respell(statement), fetch=True)
        # The caller may have asked its driver for dicts, and some return bytes as memoryviews.
        rows = [row.values() if isinstance(row, dict) else row for row in rows]
        rows = [[bytes(v) if isinstance(v, memoryview) else v for v in row] for row in rows]
        return [self.dialect.read(row) for row in rows]

    async def run(self, statement: Statement) -> int:
        _, count = await self._send(self._respell(statement), fetch=False)
        return count

    def _respell(self, statement: Statement) -> Statement:
        if self._marker == self.dialect.marker:
            return statement
        args: list[Any] = []

        def respell(match: re.Match[str]) -> str:
            args.append(statement.args[int(match[1]) - 1 if match[1] else len(args)])
            return self._marker

        return Statement(_MARKER.sub(respell, statement.text), args)

    def _cursor(self) -> Any:
        return self._tx.cursor()

    async def _send(self, statement: Statement, *, fetch: bool) -> tuple[Sequence[Any], int]:
        cursor = await _ready(self._cursor())
        try:
            send = cursor.executemany if statement.many else cursor.execute
            await _ready(send(statement.text, statement.args))
            return await _ready(cursor.fetchall()) if fetch else (), cursor.rowcount
        finally:
            await _ready(cursor.close())


class _Asyncpg(CallerConnection):
    async def _send(self, statement: Statement, *, fetch: bool) -> tuple[Sequence[Any], int]:
        if fetch:
            return await self._tx.fetch(statement.text, *statement.args), 0
        return (), rows_changed(await self._tx.execute(statement.text, *statement.args))


class _Alchemy(CallerConnection):
    """Goes through SQLAlchemy, which begins its transaction only on a statement that it sees."""

    async def open(self) -> None:
        connection = self._tx
        if not hasattr(connection, "exec_driver_sql"):
            connection = await _ready(connection.connection())
        _check_database(connection.dialect.name, self.dialect)
        markers = {"qmark": "?", "numeric_dollar": "$"}
        self._marker = markers.get(connection.dialect.paramstyle, "%s")
        self._connection = connection

    async def _send(self, statement: Statement, *, fetch: bool) -> tuple[Sequence[Any], int]:
        args = [*map(tuple, statement.args)] if statement.many else tuple(statement.args)
        result = await _ready(self._connection.exec_driver_sql(statement.text, args))
        return (result.fetchall(), 0) if fetch else ((), result.rowcount)


class _Django(CallerConnection):
    """`django.db.connection`, or one of `connections`. Statements go to the driver's connection
    inside it, so that with DEBUG on, Django doesn't log the jobs' arguments."""

    async def open(self) -> None:
        if not hasattr(self._tx, "vendor"):  # Django's caches are behind the same kind of proxy
            raise _unusable(self._tx)
        _check_database(self._tx.vendor, self.dialect)
        self._tx.validate_thread_sharing()
        self._tx.validate_no_broken_transaction()
        self._tx.close_if_health_check_failed()
        self._tx.ensure_connection()

    def _cursor(self) -> Any:
        return self._tx.connection.cursor()

    async def _send(self, statement: Statement, *, fetch: bool) -> tuple[Sequence[Any], int]:
        with self._tx.wrap_database_errors:
            return await super()._send(statement, fetch=fetch)


def _check_database(name: str, dialect: Dialect) -> None:
    database = _DATABASES.get(name, name)
    if database != dialect.title:
        raise ConfigurationError(
            f"tx= is a connection to {database}, but the app's store is {dialect.title}; "
            "pass a transaction on the database that holds the queue"
        )


def wrap_connection(tx: object, dialect: Dialect, *, blocking: bool) -> CallerConnection:
    """Wrap `tx` without touching it, since it may belong to another thread."""
    kind = type(tx)
    marker = "?" if dialect.title in ("SQLite", "SQL Server") else "%s"
    wrapped: CallerConnection
    for base in kind.__mro__:
        package, name = base.__module__.partition(".")[0], base.__name__.lower()
        if package == "sqlalchemy" and name in _ALCHEMY:
            wrapped = _Alchemy(tx, dialect, "")
        elif package == "django" and name in ("connectionproxy", "basedatabasewrapper"):
            wrapped = _Django(tx, dialect, marker)
        elif package in _DATABASES and name.endswith(("connection", "connectionproxy")):
            _check_database(package, dialect)
            asyncpg = package == "asyncpg"
            wrapped = (
                _Asyncpg(tx, dialect, "$") if asyncpg else CallerConnection(tx, dialect, marker)
            )
        else:
            continue
        asynchronous = package in _ASYNC_PACKAGES or name.startswith("async")
        if asynchronous == blocking:
            nature, call = (
                ("asynchronous", "that is awaited")
                if blocking
                else ("blocking", "that ends in _sync")
            )
            raise ConfigurationError(
                f"tx= is a {package} {kind.__name__}, which is {nature}; "
                f"pass it to the method {call}"
            )
        return wrapped
    raise _unusable(tx)


def _unusable(tx: object) -> ConfigurationError:
    return ConfigurationError(
        "tx= takes a SQLAlchemy session or connection, django.db.connection, or a connection of a "
        f"driver such as asyncpg, psycopg or sqlite3, got {type(tx).__name__}"
    )

"""SQLite's dialect, and transactions on the standard library's driver."""

from __future__ import annotations

import json
import os
import re
import sqlite3
import stat
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from shlex import quote
from typing import Any, ClassVar

from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    StoreAccessDenied,
    StoreError,
    StoreFull,
    StoreUnavailable,
)
from asyncqueue.stores.sql.dialects.base import (
    PARAMETER,
    Connection,
    Row,
    Rows,
    RowValues,
    Statement,
    T,
    Work,
    drive,
    finding,
    on_conflict,
)
from asyncqueue.stores.sql.engines.base import MissingSchema, Mode
from asyncqueue.stores.sql.notifications import subscribers
from asyncqueue.stores.sql.schema.tables import Table, Type
from asyncqueue.values.model import Finding

_FULL = 2
"""The value of `PRAGMA synchronous` from which each commit is synced."""
_IN_LIST = "IN (SELECT value FROM json_each(?))"
_to_json = json.JSONEncoder(ensure_ascii=False).encode
_BY_SEQS = "WHERE seq IN :seqs"
"""Where a query has this, no other parameter follows."""


@lru_cache(maxsize=1024)
def _insert_text(target: str, table: Table, columns: tuple[str, ...], replace: bool) -> str:
    values = f"({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
    return f"INSERT INTO {target} {values} {on_conflict(table, columns, replace=replace)}"


@lru_cache(maxsize=1024)
def _update_text(target: str, columns: tuple[str, ...]) -> str:
    return f"UPDATE {target} SET {', '.join(f'{column} = ?' for column in columns)} WHERE seq = ?"


class Sqlite(RowValues):
    title = "SQLite"
    orders_commits = True
    now = "CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER)"
    types: ClassVar[Mapping[Type, str]] = {
        "serial": "INTEGER PRIMARY KEY",
        "int": "INTEGER",
        "name": "TEXT",
        "word": "TEXT",
        "bytes": "BLOB",
    }
    has_table = "SELECT 1 FROM main.sqlite_master WHERE name = :name"
    has_column = "SELECT 1 FROM pragma_table_info(:name) WHERE name = :column"
    whereabouts = "PRAGMA database_list"  # unlike a query, it starts no snapshot

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self._prepared: dict[str, tuple[str, list[tuple[str, str]]]] = {}

    def table(self, word: str, index: str | None = None) -> str:
        name = self.name(word)
        if index in (None, "seq"):
            return name
        return f"{name} INDEXED BY " + (
            f"sqlite_autoindex_{name}_1" if index == "id" else self.name(index)
        )

    def table_to_delete_from(self, word: str, index: str | None) -> str:
        return self.table(word, index)

    def translate(self, sql: str) -> str:
        # A writer has the whole database to itself.
        return re.sub(r" FOR UPDATE( SKIP LOCKED)?", "", sql)

    def bind(self, sql: str, params: Mapping[str, Any]) -> Statement:
        prepared = self._prepared.get(sql)
        if prepared is None:
            # A list is one parameter, so the text is the same whatever the values.
            text = self.spell(sql)
            marked = PARAMETER.sub(lambda m: _IN_LIST if m[1] else "?", text)
            prepared = self._prepared[sql] = marked, PARAMETER.findall(text)
        text, names = prepared
        return Statement(text, [_to_json(params[n]) if many else params[n] for many, n in names])

    def insert(
        self, table: Table, columns: Sequence[str], rows: Rows, *, replace: bool
    ) -> Iterator[Statement]:
        text = _insert_text(self.name(table.name), table, tuple(columns), replace)
        yield Statement(text, rows, many=True)

    def update(self, table: Table, columns: Sequence[str], rows: Rows) -> Iterator[Statement]:
        yield Statement(_update_text(self.name(table.name), tuple(columns)), rows, many=True)

    def delete(self, table: Table, seqs: Sequence[int]) -> Iterator[Statement]:
        text = f"DELETE FROM {self.name(table.name)} WHERE seq = ?"
        yield Statement(text, [(seq,) for seq in seqs], many=True)

    def table_options(self, table: Table) -> str:
        return "" if "seq" in table.columns else " WITHOUT ROWID"

    async def diagnose(self, db: Connection) -> list[Finding]:
        [(journal,)] = await db.fetch("PRAGMA journal_mode")
        [(level,)] = await db.fetch("PRAGMA synchronous")
        path = (await db.fetch(self.whereabouts))[0][2]
        risk = None
        if journal == "memory":
            risk = "jobs are kept in this process's memory, and end with it"
        elif journal != "wal":
            risk = f"journal_mode is {journal}, not wal; keep the file on a local disk"
        elif level < _FULL:
            risk = "the URL's synchronous= is below FULL: a power cut can lose acknowledged jobs"
        findings = [
            finding("version", None, f"SQLite {sqlite3.sqlite_version}"),
            finding("persistence", risk, "commits reach the disk before they are acknowledged"),
        ]
        if path and os.name == "posix":
            exposed = _is_open_to_all(path) and (
                f"every local user can read the jobs' arguments; run: chmod o= {quote(path)}*"
            )
            findings.append(finding("access", exposed, "the file is closed to other users"))
        return findings


def _is_open_to_all(path: str) -> bool:
    file = Path(path)
    try:
        reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in file.parents)
        return reachable and bool(file.stat().st_mode & stat.S_IROTH)
    except OSError:
        return False


class Busy(Exception):
    """Another connection holds a lock. Nothing was changed."""


class SqliteConnection(Connection):
    def __init__(self, dialect: Sqlite, raw: sqlite3.Connection, place: object) -> None:
        super().__init__(dialect)
        self.raw = raw
        self._place = place
        self._data_version = None

    async def query(self, statement: Statement) -> Sequence[Row]:
        return self.raw.execute(statement.text, statement.args).fetchall()

    async def fetch(self, sql: str, **params: Any) -> Sequence[Row]:
        if "seqs" not in params or _BY_SEQS not in sql:
            return await self.query(self.dialect.bind(sql, params))
        # With statistics from when a table was small, SQLite would scan it for a list of row ids,
        # and no hint can forbid that. It always seeks a single one.
        one = sql.replace(_BY_SEQS, "WHERE seq = :seq")
        text, (*others, _), _ = self.dialect.bind(one, {**params, "seq": 0})
        return [row for seq in params["seqs"] for row in self.raw.execute(text, (*others, seq))]

    async def run(self, statement: Statement) -> int:
        send = self.raw.executemany if statement.many else self.raw.execute
        return send(statement.text, statement.args).rowcount

    async def may_have_news(self) -> bool:
        [(version,)] = self.raw.execute("PRAGMA data_version").fetchall()
        changed, self._data_version = version != self._data_version, version
        return bool(changed)

    def transact(self, work: Work[T], mode: Mode) -> T:
        self.notices = []
        self.raw.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
        try:
            result = drive(work(self))
            self.raw.execute("COMMIT")
        finally:
            if self.raw.in_transaction:
                self.raw.execute("ROLLBACK")
        subscribers.publish(self._place, self.notices)
        return result


def explain(error: sqlite3.Error, description: str) -> AsyncQueueError | Busy:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
        return Busy()
    if code == sqlite3.SQLITE_FULL:
        return StoreFull(f"no room left for {description}; free some disk space")
    if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
        return StoreAccessDenied(f"cannot write to {description}; check the file and its folder")
    if code == sqlite3.SQLITE_CANTOPEN:
        return ConfigurationError(
            f"cannot open {description}; it must name a file in a folder that exists and is "
            "writable"
        )
    if code == sqlite3.SQLITE_NOTADB:
        return ConfigurationError(f"{description} is not a SQLite database")
    if code == sqlite3.SQLITE_IOERR:
        return StoreUnavailable(f"cannot read or write {description} ({error}); check the disk")
    if str(error).startswith("no such table"):
        return MissingSchema(f"{description} has lost its tables ({error})")
    return StoreError(f"{description}: {error}")

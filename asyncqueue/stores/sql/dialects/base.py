"""What differs between databases: how a statement is spelled, and how it is sent.

Verbs are written in one portable SQL, in which

    {jobs}           is a table, with the app's prefix
    {jobs@waiting}   is the same, to be read through the named index; `seq` and `id` are its keys
    {now}            is the store's clock, in milliseconds
    :name            is a parameter, and `IN :name` takes a list that isn't empty

and a query may end in `LIMIT`, `OFFSET`, `FOR UPDATE` and `SKIP LOCKED`.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from hashlib import blake2b
from typing import Any, ClassVar, NamedTuple, TypeVar

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.sql.notifications.subscribers import Notice
from asyncqueue.stores.sql.schema.tables import Index, Table, Type
from asyncqueue.values.model import Finding

T = TypeVar("T")
Row = Any
"""A driver's row: it can be indexed and unpacked."""
Rows = Sequence[Sequence[Any]]
Work = Callable[["Connection"], Coroutine[Any, Any, T]]
"""The body of one transaction. It may be run again after a rollback, and awaits only SQL."""

_PLACE = re.compile(r"(DELETE FROM )?\{(\w+)(?:@(\w+))?\}")
PARAMETER = re.compile(r"(\bIN )?(?<![:\w]):([a-z_]+)")


class RowLocked(StoreUnavailable):
    """Another transaction has locked a row, and this one didn't wait for it to the end."""

    @classmethod
    def at(cls, place: str) -> RowLocked:
        return cls(
            f"{place}: an open transaction holds a row that this needs, as one does that has "
            "enqueued the same id with tx="
        )


class Statement(NamedTuple):
    """SQL as the driver takes it. With `many`, it runs once for each row of `args`."""

    text: str
    args: Sequence[Any] = ()
    many: bool = False


class Dialect(ABC):
    """Builds statements. The defaults suit a server that takes many rows in `VALUES`."""

    title: ClassVar[str]
    """The database's name, in messages."""
    now: ClassVar[str]
    types: ClassVar[Mapping[Type, str]]
    marker: ClassVar[str] = "?"
    shared: ClassVar[bool] = True
    """Whether other processes can reach the database."""
    orders_commits: ClassVar[bool] = False
    """Whether the jobs that callers add to a sequence have their `seq` in the order of commits."""
    has_table: ClassVar[str]
    """A query that returns a row if the table `:name` exists."""
    has_column: ClassVar[str] = (
        "SELECT 1 FROM information_schema.columns "
        "WHERE table_schema = DATABASE() AND table_name = :name AND column_name = :column"
    )
    """A query that returns a row if the table `:name` has `:column`."""
    whereabouts: ClassVar[str]
    """A query for the name of the connection's database."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        if not re.fullmatch(r"(?!sqlite)[a-z][a-z0-9_]*", prefix):
            # Identifiers are plain and ignore case, so a digest tells such prefixes apart.
            digest = blake2b(prefix.encode(), digest_size=4).hexdigest()
            self.prefix = f"q{re.sub('[^a-z0-9]', '_', prefix.lower())}_{digest}"
        self._parsed: dict[str, list[Any]] = {}

    def name(self, word: str) -> str:
        return f"{self.prefix}_{word}"

    def table(self, word: str, index: str | None = None) -> str:
        """A table as a statement refers to it."""
        return self.name(word)

    def table_to_delete_from(self, word: str, index: str | None) -> str:
        """Like `table`, but most databases take no hint in a `DELETE`."""
        return self.table(word)

    def translate(self, sql: str) -> str:
        """Respell the clauses that this database lacks."""
        return sql

    def bind(self, sql: str, params: Mapping[str, Any]) -> Statement:
        parts = self._parsed.get(sql)
        if parts is None:
            parts = self._parsed[sql] = PARAMETER.split(self.spell(sql))
        text = parts[0]
        args: list[Any] = []
        for at in range(1, len(parts), 3):
            spell = self.one_of if parts[at] else self.value
            text += spell(params[parts[at + 1]], args) + parts[at + 2]
        return Statement(text, args)

    def spell(self, sql: str) -> str:
        """Portable SQL in this dialect, apart from its parameters."""
        return _PLACE.sub(self._spell_place, self.translate(sql))

    def _spell_place(self, place: re.Match[str]) -> str:
        deleting, word, index = place.groups()
        if deleting:
            return deleting + self.table_to_delete_from(word, index)
        return self.now if word == "now" else self.table(word, index)

    def value(self, value: Any, args: list[Any]) -> str:
        """Add a parameter to `args`, and return what stands for it."""
        args.append(value)
        return self.marker

    def one_of(self, values: Sequence[Any], args: list[Any]) -> str:
        return "IN " + self.row(values, args)

    def row(self, values: Sequence[Any], args: list[Any]) -> str:
        return f"({', '.join([self.value(value, args) for value in values])})"

    def past(self, columns: Sequence[str], operator: str) -> str:
        """The condition that rows sort after (>) or before (<) parameters named as `columns`."""
        first, *rest = columns
        beyond = f"{first} {operator} :{first}"
        if not rest:
            return beyond
        return f"({beyond} OR ({first} = :{first} AND {self.past(rest, operator)}))"

    @abstractmethod
    def insert(
        self, table: Table, columns: Sequence[str], rows: Rows, *, replace: bool
    ) -> Iterator[Statement]:
        """Insert rows in order. Where the key exists, `replace` these columns or leave the row."""

    def update(self, table: Table, columns: Sequence[str], rows: Rows) -> Iterator[Statement]:
        """Set `columns` in rows given as their values followed by their `seq`."""
        for chunk in self.chunks(rows):
            *values, seqs = zip(*chunk, strict=True)
            args: list[Any] = []
            assignments = ", ".join(
                f"{column} = {self.value(each[0], args)}"
                if each.count(each[0]) == len(each)
                else f"{column} = {self.pick(table.columns[column], seqs, each, args)}"
                for column, each in zip(columns, values, strict=True)
            )
            target = self.table(table.name, "seq")
            yield Statement(
                f"UPDATE {target} SET {assignments} WHERE seq {self.one_of(seqs, args)}", args
            )

    def delete(self, table: Table, seqs: Sequence[int]) -> Iterator[Statement]:
        args: list[Any] = []
        yield Statement(
            f"DELETE FROM {self.table(table.name)} WHERE seq {self.one_of(seqs, args)}", args
        )

    def pick(self, kind: Type, seqs: Sequence[int], values: Sequence[Any], args: list[Any]) -> str:
        """An expression for the value that belongs to the current row's `seq`."""
        cases = " ".join(
            f"WHEN {seq:d} THEN {self.value(value, args)}"
            for seq, value in zip(seqs, values, strict=True)
        )
        return f"CASE seq {cases} END"

    def chunks(self, rows: Rows) -> Iterator[Rows]:
        """Split rows so that each part fits in one statement."""
        yield rows

    def refusal(self, value: bytes) -> str | None:
        """Why the database can't take a value of this size, if it can't."""
        return None

    def read(self, row: Row) -> Row:
        """Undo whatever `value` does to what is stored."""
        return row

    def create(self, table: Table) -> list[str]:
        """The statements that create a table and its indexes."""
        lines = ",\n    ".join(self.definitions(table))
        return [
            f"CREATE TABLE {self.name(table.name)} (\n    {lines}\n){self.table_options(table)}",
            *(self.create_index(table, index) for index in table.indexes),
        ]

    def definitions(self, table: Table) -> list[str]:
        lines = [self.definition(table, column) for column in table.columns]
        constraint = "UNIQUE" if "seq" in table.columns else "PRIMARY KEY"
        return [*lines, f"{constraint} ({', '.join(table.key)})"] if table.key else lines

    def definition(self, table: Table, column: str) -> str:
        text = f"{column} {self.types[table.columns[column]]}"
        if column in table.zeroed:
            return f"{text} NOT NULL DEFAULT 0"
        return f"{text} NOT NULL" if column in table.key else text

    def table_options(self, table: Table) -> str:
        return ""

    def create_index(self, table: Table, index: Index) -> str:
        return (
            f"CREATE INDEX {self.name(index.name)} ON {self.name(table.name)} ({index.columns}) "
            f"WHERE {index.where}"
        )

    def add_columns(self, table: Table, columns: Sequence[str]) -> list[str]:
        target = self.name(table.name)
        return [f"ALTER TABLE {target} ADD {self.definition(table, each)}" for each in columns]

    def rename_table(self, old: str, new: str) -> str:
        return f"ALTER TABLE {self.name(old)} RENAME TO {self.name(new)}"

    def rename_column(self, table: Table, old: str, new: str) -> str:
        return f"ALTER TABLE {self.name(table.name)} RENAME COLUMN {old} TO {new}"

    def commit_order_trigger(self) -> list[str]:
        """The statements that make `orders_commits` true, if it takes any."""
        return []

    def announce(self, notices: Sequence[Notice]) -> list[str]:
        """Statements by which the server tells other processes, once the transaction commits."""
        return []

    async def refuse_held(self, db: Connection, key: int, ids: Sequence[str]) -> None:
        """Fail at once where inserting these ids would wait, if a `nowait` insert doesn't."""
        return

    async def undeletable(self, db: Connection, key: int, ids: Sequence[str]) -> set[str]:
        """Those of these jobs that a caller's open transaction may keep from being deleted."""
        return set()

    async def hold_for_transaction(self, db: Connection, lock: int) -> None:
        """Let `is_transaction_open` see this caller's transaction, if its staged row doesn't."""
        return

    async def is_transaction_open(self, db: Connection, lock: int) -> bool:
        """Whether another transaction has staged a row with this `tx_lock`, and is still open.

        Where a writer has the whole database to itself, there is no other.
        """
        return False

    def is_duplicate(self, error: Exception) -> bool:
        """Whether a write broke a unique key. These are the DB-API's name for it, and asyncpg's."""
        return type(error).__name__ in ("IntegrityError", "UniqueViolationError")

    def is_too_new(self, error: Exception) -> bool:
        """Whether a read failed, harmlessly, because the table is newer than its snapshot."""
        return False

    async def lock_schema(self, db: Connection) -> None:
        """Keep other migrations out until this one is over."""
        return

    async def limit_lock_wait(self, db: Connection) -> None:
        """Have this migration raise `RowLocked` rather than wait long for a table.

        Every worker queues up behind a waiting `ALTER TABLE`, which in turn waits for each open
        transaction that has used the table.
        """
        return

    @abstractmethod
    async def diagnose(self, db: Connection) -> list[Finding]: ...


class RowValues(Dialect):
    """For databases that can seek an index by comparing whole rows."""

    def past(self, columns: Sequence[str], operator: str) -> str:
        return f"({', '.join(columns)}) {operator} ({', '.join(f':{name}' for name in columns)})"


def on_conflict(table: Table, columns: Sequence[str], *, replace: bool) -> str:
    """The ending of an insert, as SQLite and PostgreSQL spell it."""
    changes = ", ".join(f"{name} = excluded.{name}" for name in columns if name not in table.key)
    action = f"UPDATE SET {changes}" if replace else "NOTHING"
    return f"ON CONFLICT ({', '.join(table.key)}) DO {action}"


def rows_changed(status: str) -> int:
    """The count in a PostgreSQL command's status, such as `INSERT 0 3`."""
    count = status.rpartition(" ")[2]
    return int(count) if count.isdigit() else 0


def finding(check: str, warning: object, otherwise: str) -> Finding:
    """A warning if there is one to give."""
    if warning:
        return Finding(check=check, level="warning", message=str(warning))
    return Finding(check=check, level="ok", message=otherwise)


class Connection(ABC):
    """A connection with a transaction open on it."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.notices: list[Notice] = []
        """What listeners must be told if the transaction commits."""

    @abstractmethod
    async def query(self, statement: Statement) -> Sequence[Row]: ...

    @abstractmethod
    async def run(self, statement: Statement) -> int:
        """Run a statement, and return how many rows it changed."""

    async def query_all(self, statements: Sequence[Statement]) -> list[Row]:
        """The rows of several queries that differ only in their arguments."""
        return [row for statement in statements for row in await self.query(statement)]

    async def run_all(self, statements: Sequence[Statement]) -> None:
        """Run statements that touch different rows, in any order or all at once."""
        for statement in statements:
            await self.run(statement)

    async def fetch(self, sql: str, **params: Any) -> Sequence[Row]:
        return await self.query(self.dialect.bind(sql, params))

    async def execute(self, sql: str, **params: Any) -> int:
        return await self.run(self.dialect.bind(sql, params))

    async def fetch_each(self, sql: str, each: Sequence[Mapping[str, Any]]) -> list[Row]:
        """The rows of one statement for each set of parameters, in order, and in one round trip."""
        return await self.query_all([self.dialect.bind(sql, p) for p in each]) if each else []

    async def insert_new(self, table: Table, columns: Sequence[str], rows: Rows) -> int:
        """Insert the rows whose keys are free, and return how many those were."""
        statements = self.dialect.insert(table, columns, rows, replace=False) if rows else ()
        return sum([await self.run(statement) for statement in statements])

    async def now(self) -> int:
        [(now,)] = await self.fetch("SELECT {now}")
        return int(now)

    @asynccontextmanager
    async def impatient(self, key: int, ids: Sequence[str]) -> AsyncIterator[None]:
        """Within this, inserting these jobs raises `RowLocked` rather than wait for a caller's
        open transaction, as it must not with a queue locked."""
        await self.set_nowait(True)
        await self.dialect.refuse_held(self, key, ids)
        yield
        await self.set_nowait(False)

    async def set_nowait(self, nowait: bool) -> None:
        """Set whether the rest of the transaction raises `RowLocked` rather than wait for a row."""
        return

    async def may_have_news(self) -> bool:
        """Whether another connection may have committed since this was last asked."""
        return True


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run work to its end on a blocking connection, which never suspends it."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    coroutine.close()
    raise RuntimeError("a SQL verb awaited something other than its connection")

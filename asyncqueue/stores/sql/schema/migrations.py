"""Numbered changes to the schema, and the steps that apply them in place.

The text of each is kept in a folder named for its format, and never changes once it is released.
From format 2 on, a comment begins each step, and names the last table or column that it adds.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.resources import files
from string import Template

from asyncqueue.errors import ConfigurationError, IncompatibleStore
from asyncqueue.stores.contract.records import StoreFormat
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, Statement
from asyncqueue.stores.sql.schema import tables

VERSION = "(SELECT MAX(version) FROM {format})"
"""The oldest format whose code may work on the store."""

_STEP = re.compile(r"^-- Adds (\w+)(?:\.(\w+))?\n(.*?)(?=^-- Adds|\Z)", re.M | re.S)


@dataclass(frozen=True)
class Step:
    """Statements that take effect together, even where a change of schema commits by itself."""

    statements: list[str]
    table: str
    column: str
    """The step has been taken if the table exists, and has this column if one is named."""

    async def is_taken(self, db: Connection) -> bool:
        sql = db.dialect.has_column if self.column else db.dialect.has_table
        return bool(await db.fetch(sql, name=db.dialect.name(self.table), column=self.column))


def _script(dialect: Dialect, number: int) -> str:
    name = dialect.title.lower().replace(" ", "")
    text = files(__package__).joinpath(f"format{number}", f"{name}.sql").read_text("ascii")
    return Template(text).substitute(prefix=dialect.prefix)


def _split(script: str) -> list[str]:
    return script.rstrip().removesuffix(";").split(";\n\n")


def _format_1(dialect: Dialect) -> list[str]:
    return _split(_script(dialect, 1))


def _format_2(dialect: Dialect) -> list[Step]:
    steps = _STEP.findall(_script(dialect, 2))
    return [Step(_split(script), table, column) for table, column, script in steps]


def _record(dialect: Dialect, table: tables.Table, *versions: int) -> str:
    name = dialect.name(table.name)
    return f"INSERT INTO {name} (version) VALUES " + ", ".join(f"({each})" for each in versions)


def statements(dialect: Dialect, since: int = 0) -> list[str]:
    """What leads on from format `since`, where 0 is an empty database.

    An empty database ends up finished. One at format 1 goes on admitting the code of format 1, and
    what follows the current format is the statement that ends that.
    """
    if since == FORMAT:
        return [_record(dialect, tables.FORMAT, FORMAT)]
    if since not in range(FORMAT):
        raise ConfigurationError(f"there is no format {since}; give one from 0 to {FORMAT}")
    added = [text for step in _format_2(dialect) for text in step.statements]
    added.append(_record(dialect, tables.LAYOUT, FORMAT))
    if since:
        return added
    return [*_format_1(dialect), *added, _record(dialect, tables.FORMAT, 1, FORMAT)]


def refuse_newer(oldest: int | None) -> None:
    if oldest is not None and oldest > FORMAT:
        raise IncompatibleStore(
            f"the database's asyncqueue schema has format {oldest}, and this release knows formats "
            f"up to {FORMAT}; upgrade asyncqueue"
        )


async def _highest(db: Connection, table: tables.Table) -> int:
    if not await db.fetch(db.dialect.has_table, name=db.dialect.name(table.name)):
        return 0
    [(version,)] = await db.fetch(f"SELECT MAX(version) FROM {{{table.name}}}")
    return int(version or 0)


async def read_format(db: Connection) -> StoreFormat | None:
    """None if there is no schema."""
    oldest = await _highest(db, tables.FORMAT)
    if not oldest:
        return None
    return StoreFormat(max(oldest, await _highest(db, tables.LAYOUT)), oldest)


async def is_current(db: Connection, *, required: bool) -> bool:
    found = await read_format(db)
    refuse_newer(found.oldest if found else None)
    if found and found.current >= FORMAT:
        return True
    if required:
        has = f"has format {found.current}" if found else "is missing"
        raise IncompatibleStore(
            f"the database's asyncqueue schema {has}, this release needs format {FORMAT}, and "
            "migrate=False; run: asyncqueue migrate"
        )
    return False


async def advance(db: Connection) -> bool:
    """Do as much as one transaction should, and say whether the schema is now current.

    In a store that is in use, a transaction alters one table at most. It then never waits for one
    table while it has locked another, and workers are held up only for a moment.
    """
    dialect = db.dialect
    await dialect.lock_schema(db)
    if await is_current(db, required=False):
        return True
    in_use = await read_format(db) is not None
    if in_use:
        await dialect.limit_lock_wait(db)
    else:
        await _run(db, _format_1(dialect))
    for step in _format_2(dialect):
        if not await step.is_taken(db):
            await _run(db, step.statements)
            if in_use and step.column:
                return False
    if not await _highest(db, tables.LAYOUT):
        await _run(db, [_record(dialect, tables.LAYOUT, FORMAT)])
    if not in_use:
        await _run(db, [_record(dialect, tables.FORMAT, 1, FORMAT)])
    return True


async def finish(db: Connection) -> None:
    """Stop the code of older formats."""
    await db.dialect.lock_schema(db)
    if await _highest(db, tables.FORMAT) < FORMAT:
        await _run(db, statements(db.dialect, FORMAT))


async def _run(db: Connection, texts: list[str]) -> None:
    for text in texts:
        await db.run(Statement(text))

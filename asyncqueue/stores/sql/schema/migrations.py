"""Numbered changes to the schema, and the runner that applies them in place."""

from __future__ import annotations

from collections.abc import Callable

from asyncqueue.errors import IncompatibleStore
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, Statement
from asyncqueue.stores.sql.schema.tables import FORMAT, TABLES


def _create_tables(dialect: Dialect) -> list[str]:
    return [statement for table in (FORMAT, *TABLES) for statement in dialect.create(table)]


# The n-th entry leads to format n. MySQL commits each change to a schema by itself, so there an
# entry must bear being run again after it was cut short.
MIGRATIONS: list[Callable[[Dialect], list[str]]] = [_create_tables]

VERSION = "(SELECT MAX(version) FROM {format})"


def statements(dialect: Dialect, found: int = 0) -> list[str]:
    """What leads from format `found` to the current one."""
    steps = []
    for number, migration in enumerate(MIGRATIONS[found:], found + 1):
        steps += migration(dialect)
        steps.append(f"INSERT INTO {dialect.name('format')} (version) VALUES ({number})")
    return steps


def refuse_newer(found: int | None) -> None:
    if found is not None and found > len(MIGRATIONS):
        raise IncompatibleStore(
            f"the database's asyncqueue schema has format {found}, and this release knows formats "
            f"up to {len(MIGRATIONS)}; upgrade asyncqueue"
        )


async def read_format(db: Connection) -> int:
    """The schema's format, or 0 if there is no schema."""
    if not await db.fetch(db.dialect.has_table, name=db.dialect.name("format")):
        return 0
    [(found,)] = await db.fetch(f"SELECT {VERSION}")
    refuse_newer(found)
    return int(found or 0)


async def is_current(db: Connection, *, required: bool) -> bool:
    found = await read_format(db)
    if found < len(MIGRATIONS) and required:
        has = f"has format {found}" if found else "is missing"
        raise IncompatibleStore(
            f"the database's asyncqueue schema {has}, this release needs format "
            f"{len(MIGRATIONS)}, and migrate=False; run: asyncqueue migrate"
        )
    return found == len(MIGRATIONS)


async def migrate(db: Connection) -> int:
    await db.dialect.lock_schema(db)
    for text in statements(db.dialect, await read_format(db)):
        await db.run(Statement(text))
    return len(MIGRATIONS)

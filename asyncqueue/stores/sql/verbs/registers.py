"""Registers. Each statement may commit by itself, so no lock is held between round trips."""

from __future__ import annotations

from asyncqueue.stores.contract.registers import Register, RegisterWrite, register_topic
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.tables import REGISTERS, key_of
from asyncqueue.stores.sql.verbs import change_log

RECLAIM = 20
"""How many lapsed registers one write deletes."""

_READ = (
    "SELECT {now}, (SELECT keep_until FROM {registers@lapse} WHERE keep_until > 0 "
    "ORDER BY keep_until LIMIT 1), revision, written_at, keep_until, data "
    "FROM (SELECT 1 AS one) AS one LEFT JOIN {registers} ON name = :name AND grp = :grp"
)
_REPLACE = (
    "UPDATE {registers} SET revision = :revision, written_at = :written_at, "
    "keep_until = :keep_until, data = :data WHERE name = :name AND grp = :grp AND revision = :seen"
)


async def swap(db: Connection, name: str, group: str, write: RegisterWrite | None) -> Register:
    while True:
        [(now, first_lapse, seen, written_at, keep_until, data)] = await db.fetch(
            _READ, name=name, grp=group
        )
        register = Register(name, group, now)
        if seen is not None and keep_until > now:
            register = Register(name, group, now, seen, written_at, blob(data))
        if write is None or write.expect != register.revision:
            return register
        if await _write(db, register, write, seen):
            break
    if write.signal:
        key = key_of(register_topic(name))
        await db.run_all(change_log.note(db, key, [group]))
    if first_lapse is not None and first_lapse <= now:
        await _reclaim(db, now)
    if write.keep <= 0:
        return Register(name, group, now)
    return Register(name, group, now, write.revision, now, write.data)


async def _write(db: Connection, old: Register, write: RegisterWrite, seen: str | None) -> bool:
    """Write unless somebody else has since the row was `seen` with this revision, or absent."""
    row = {
        "name": old.name,
        "grp": old.group,
        "revision": write.revision,
        "written_at": old.now,
        "keep_until": old.now + write.keep,
        "data": write.data,
    }
    if seen is None:
        return await db.insert_new(REGISTERS, list(row), [list(row.values())]) == 1
    return await db.execute(_REPLACE, seen=seen, **row) == 1


async def _reclaim(db: Connection, now: int) -> None:
    lapsed = await db.fetch(
        "SELECT name, grp, revision FROM {registers@lapse} WHERE keep_until <= :now "
        f"ORDER BY keep_until LIMIT {RECLAIM}",
        now=now,
    )
    await db.fetch_each(
        "DELETE FROM {registers} WHERE name = :name AND grp = :grp AND revision = :seen",
        [
            {"name": name, "grp": group, "seen": seen}
            for name, group, seen in sorted(map(tuple, lapsed))
        ],
    )


async def current(db: Connection) -> list[Register]:
    now = await db.now()
    rows = await db.fetch(
        "SELECT name, grp, revision, written_at, data FROM {registers@lapse} "
        f"WHERE keep_until > :now ORDER BY keep_until DESC LIMIT {BATCH}",
        now=now,
    )
    return [
        Register(name, group, now, revision, written_at, blob(data))
        for name, group, revision, written_at, data in sorted(map(tuple, rows))
    ]

"""The log of changes to watched jobs and registers, which listeners that poll read."""

from __future__ import annotations

from collections.abc import Iterable

from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.sql.dialects.base import Connection, Statement
from asyncqueue.stores.sql.notifications.subscribers import Notice

KEEP = 60_000


def note(db: Connection, key: int, names: Iterable[str]) -> list[Statement]:
    """Leave the notice of a change, and return what logs it, unless nobody polls this database."""
    names = tuple(names)
    db.notices.append(Notice(key, Notification.CHANGED, names))
    if not db.dialect.shared:
        return []
    sql = "INSERT INTO {changes} (queue_key, noted_at, names) VALUES (:key, {now}, :names)"
    return [db.dialect.bind(sql, {"key": key, "names": "\n".join(names).encode()})]


async def trim(db: Connection) -> None:
    """Delete old entries. The newest stays, or SQLite would hand out its `seq` again."""
    [(oldest, recent, newest)] = await db.fetch(
        "SELECT (SELECT MIN(seq) FROM {changes}), "
        f"(SELECT MIN(seq) FROM {{changes}} WHERE noted_at >= {{now}} - {KEEP}), "
        "(SELECT MAX(seq) FROM {changes})"
    )
    if (kept := recent or newest) != oldest:
        await db.execute("DELETE FROM {changes} WHERE seq < :kept", kept=kept)

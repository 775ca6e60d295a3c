"""Holds back what is written with `tx=` until the caller's transaction commits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

Add = Callable[[], object]


class _Held:
    """One connection's adds, and where in them each open savepoint began."""

    def __init__(self, connection: object) -> None:
        self.connection = connection  # kept alive, so that its `id()` stays its own
        self.adds: list[Add] = []
        self._savepoints: list[int] = []

    def commit(self, *event: object) -> None:
        adds = self.adds.copy()
        self.rollback()
        for add in adds:
            add()

    def rollback(self, *event: object) -> None:
        self.adds.clear()
        self._savepoints.clear()

    def savepoint(self, *event: object) -> None:
        self._savepoints.append(len(self.adds))

    def release_savepoint(self, *event: object) -> None:
        del self._savepoints[-1:]

    def rollback_savepoint(self, *event: object) -> None:
        # A savepoint that isn't listed began before the first add.
        del self.adds[self._savepoints.pop() if self._savepoints else 0 :]


class Transactions:
    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}

    async def defer(self, tx: Any, add: Add) -> None:
        if _is_from(tx, "sqlalchemy"):
            if not hasattr(tx, "exec_driver_sql"):
                tx = await _ready(tx.connection())
            if not tx.in_transaction():
                await _ready(tx.begin())
            tx = getattr(tx, "sync_connection", tx)
        self.defer_sync(tx, add)

    def defer_sync(self, tx: Any, add: Add) -> None:
        if _is_from(tx, "django"):
            tx.on_commit(add)
            return
        if alchemy := _is_from(tx, "sqlalchemy"):
            tx = tx if hasattr(tx, "exec_driver_sql") else tx.connection()
            if not tx.in_transaction():
                tx.begin()
        if id(tx) not in self._held:
            self._held[id(tx)] = _Held(tx)
            if alchemy:
                _listen(self._held[id(tx)])
        self._held[id(tx)].adds.append(add)

    def commit(self, tx: object) -> None:
        if held := self._held.get(id(tx)):
            held.commit()

    def rollback(self, tx: object) -> None:
        if held := self._held.get(id(tx)):
            held.rollback()


def _listen(held: _Held) -> None:
    from sqlalchemy import event

    for name in ("commit", "rollback", "savepoint", "release_savepoint", "rollback_savepoint"):
        event.listen(held.connection, name, getattr(held, name))


def _is_from(tx: object, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(tx).__mro__)


async def _ready(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value

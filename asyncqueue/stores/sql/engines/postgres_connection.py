"""Transactions on one connection to PostgreSQL."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import asyncpg

from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.sql.dialects.base import (
    Row,
    Statement,
    rows_changed,
)
from asyncqueue.stores.sql.dialects.postgres import WRITE_TO_THE_LOG, Postgres
from asyncqueue.stores.sql.engines.base import Mode
from asyncqueue.stores.sql.engines.connection import (
    ABANDONED,
    LOCK_WAIT,
    NOWAIT_MS,
    ServerConnection,
)
from asyncqueue.stores.sql.notifications import channels

# A queue's tables swing between empty and huge faster than statistics follow, so the planner is
# left only the index that each query was written for.
_PLANNER = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
SETTINGS = {
    **_PLANNER,
    "lock_timeout": LOCK_WAIT * 1000,
    "idle_in_transaction_session_timeout": ABANDONED * 1000,
}
_START = "BEGIN ISOLATION LEVEL READ COMMITTED"
# The session of a pooled connection goes on to other applications, so nothing is set there.
_LOCAL_SETTINGS = "".join(f"; SET LOCAL {name} = {value}" for name, value in SETTINGS.items())
SESSION_SETTINGS = "; ".join(f"SET {name} = {value}" for name, value in SETTINGS.items())
SESSION_SETTINGS += "; SET default_transaction_isolation = 'read committed'"
_MAX_IDLE = "; SET LOCAL idle_in_transaction_session_timeout = {}"
_FOR_MIGRATION = "; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0"
_FOR_MIGRATION += _MAX_IDLE.format(ABANDONED * 1000)
_NOWAIT = f"SET LOCAL lock_timeout = {NOWAIT_MS}"
_PATIENT = f"SET LOCAL lock_timeout = {LOCK_WAIT * 1000}"
# One time is as good as another, so a worker that stays idle writes nothing.
_NOTE_IDLE = (
    "UPDATE {{workers}} SET idle_since = {since} WHERE queue_key = {key} AND id = {worker} "
    "AND (idle_since IS NULL OR LEAST(idle_since, 2) <> LEAST({since}, 2))"
)


@lru_cache(maxsize=1024)
def _as_one(texts: tuple[str, ...], sizes: tuple[int, ...]) -> str:
    """Several writes as one statement, with their parameters renumbered."""
    parts: list[str] = []
    shift = 0
    for text, size in zip(texts, sizes, strict=True):
        pieces = re.split(r"(?<=\$)(\d+)", text)
        pieces[1::2] = [str(int(number) + shift) for number in pieces[1::2]]
        parts.append(f"w{len(parts)} AS ({''.join(pieces)})")
        shift += size
    return f"WITH {', '.join(parts)} SELECT"


class PostgresConnection(ServerConnection):
    dialect: Postgres

    def __init__(
        self, dialect: Postgres, raw: asyncpg.Connection[Any], *, pooled: bool, commit_level: str
    ) -> None:
        super().__init__(dialect)
        self.raw = raw
        self.pooled = pooled
        self.commit_level = commit_level
        """The value of `synchronous_commit` for whatever this connection acknowledges."""
        self._in_transaction = False
        self._writes = False
        self._idleness: list[str] = []
        """What an exchange has left to be done with its commit."""
        self._passing_on: dict[int, str] = {}

    async def begin(self, mode: Mode) -> None:
        self._idleness, self._passing_on = [], {}
        self._in_transaction = (
            self.pooled if mode == "read" else mode not in ("autocommit", "urgent call")
        )
        self._writes = mode in ("write", "nowait")
        durable = f"; SET LOCAL synchronous_commit = {self.commit_level}"
        if mode == "schema":
            await self.script(_START + _FOR_MIGRATION + durable)
        elif self._in_transaction:
            settings = _LOCAL_SETTINGS + durable if self.pooled else ""
            wait = self._lock_wait(nowait=mode == "nowait")
            if self.max_idle != ABANDONED:
                settings += _MAX_IDLE.format(self.max_idle * 1000)
            await self.script(f"{_START}{settings}; {wait}")

    async def set_nowait(self, nowait: bool) -> None:
        await self.script(self._lock_wait(nowait=nowait))

    def _lock_wait(self, *, nowait: bool) -> str:
        self.may_wait = not nowait
        return _NOWAIT if nowait else f"SET LOCAL lock_timeout = {self.lock_wait * 1000}"

    def note_idleness(self, key: int, worker: str, *, spare_slots: bool, more: bool) -> None:
        """Take note of how a worker's exchange ends, so that workers can be woken one by one."""
        since = channels.BUSY if more else "{now}" if spare_slots else channels.FULL
        name = channels.literal(worker)
        self._idleness.append(self._spell(_NOTE_IDLE.format(since=since, key=key, worker=name)))
        if more:
            self._passing_on[key] = name

    async def commit(self) -> None:
        script = [] if self.called else [*self._idleness, *self._signals()]
        if self._writes:
            script.append(self.dialect.spell(WRITE_TO_THE_LOG))
        if self._in_transaction:
            # Commits that notify take turns on a lock.
            script = [_PATIENT, *script, "COMMIT"] if script else ["COMMIT"]
        if script:
            await self.script("; ".join(script))

    def _signals(self) -> list[str]:
        prefix, statements = self.dialect.prefix, []
        for notice in self.notices:
            if notice.kind is Notification.ADDED and len(notice.names) <= 1:
                self._passing_on.pop(notice.queue_key, None)
                but = channels.literal("".join(notice.names))
                statements.append(self._spell(channels.wake(prefix, str(notice.queue_key), but)))
            else:
                statements += channels.notify(prefix, notice)
        for key, worker in self._passing_on.items():
            statements.append(self._spell(channels.pass_on(prefix, str(key), worker)))
        return statements

    def _spell(self, sql: str) -> str:
        """Not by `bind`, which would keep each text, and these differ by queue and worker."""
        dialect = self.dialect
        return sql.replace("{workers}", dialect.table("workers")).replace("{now}", dialect.now)

    async def rollback(self) -> None:
        if self._in_transaction:
            await self.script("ROLLBACK")

    async def close(self) -> None:
        self.raw.terminate()

    def is_closed(self) -> bool:
        return self.raw.is_closed()

    async def script(self, statements: str) -> None:
        """Run several statements in one round trip."""
        await self.in_time(self.raw.execute(statements))

    async def query(self, statement: Statement) -> Sequence[Row]:
        return await self.in_time(self.raw.fetch(statement.text, *statement.args))

    async def run(self, statement: Statement) -> int:
        return rows_changed(await self.in_time(self.raw.execute(statement.text, *statement.args)))

    async def query_all(self, statements: Sequence[Statement]) -> list[Row]:
        if len(statements) < 2:
            return await super().query_all(statements)
        arguments = [statement.args for statement in statements]
        return await self.in_time(self.raw.fetchmany(statements[0].text, arguments))

    async def run_all(self, statements: Sequence[Statement]) -> None:
        if len(statements) < 2:
            await super().run_all(statements)
            return
        texts, arguments, _ = zip(*statements, strict=True)
        text = _as_one(texts, tuple(map(len, arguments)))
        await self.run(Statement(text, [value for args in arguments for value in args]))

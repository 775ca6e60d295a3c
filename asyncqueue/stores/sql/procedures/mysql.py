"""Calling the procedures on MySQL and MariaDB."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from asyncmy.errors import IntegrityError

from asyncqueue.stores.contract.records import (
    Exchange,
    ExchangeResult,
    NewJob,
    Notification,
    Outcome,
)
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.sql.dialects.base import Connection, Statement
from asyncqueue.stores.sql.dialects.mysql import AFTER_TRANSACTION, EXACT, PACKET, MySql
from asyncqueue.stores.sql.engines.connection import ABANDONED, ServerConnection
from asyncqueue.stores.sql.procedures.base import (
    NewRow,
    Procedures,
    Summary,
    claimed_job,
    exchange_result,
)
from asyncqueue.stores.sql.schema.migrations import VERSION
from asyncqueue.stores.sql.schema.rows import INBOX
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.signals.subscribers import Notice
from asyncqueue.stores.sql.verbs.adding import CROWD

MOST_JOBS = 24
"""MySQL plans a procedure's statements anew for each job. For a larger batch than this, the
portable verb's round trips cost less."""
_MOST_BYTES = PACKET // 4
"""More than this in payloads or results takes the portable verb, which splits and checks them."""
_INSTALLED = (
    "SELECT routine_name FROM information_schema.routines "
    "WHERE routine_schema = DATABASE() AND routine_name IN :names"
)
# Adding needs no procedure, only statements in one packet. If the portable verb is needed, the
# queue's key is null, which an insert refuses as it does a duplicate.
_BEFORE_ADDING = (
    f"SET SESSION innodb_lock_wait_timeout = :wait, wait_timeout = {ABANDONED}; SELECT {{now}}, "
    f"IF({VERSION} <= {FORMAT} AND (SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1 OFFSET {CROWD}) "
    "IS NULL, :key, NULL) INTO @asyncqueue_now, @asyncqueue_key; "
)
# An id that has a receipt may belong to an enqueue that was absorbed, and is now resent.
_BEFORE_KEYS = (
    "SELECT IF(COUNT(*), NULL, @asyncqueue_key) INTO @asyncqueue_key FROM {receipts} "
    "FORCE INDEX (PRIMARY) WHERE id IN :ids AND queue_key = :key; START TRANSACTION; "
)
_KEY_COLUMNS = "queue_key, task, name, pending"
_JOB_COLUMNS = (
    "queue_key, state, attempts, enqueued_at, ready_at, queue, id, task, tier, grp, meta, payload, "
    "extras"
)


def _pack(outcomes: Sequence[Outcome]) -> bytes:
    """Outcomes as `exchange` reads them. JSON would need base64, and a table on disk."""
    parts = []
    for outcome in outcomes:
        name, token, result = outcome.id.encode(), outcome.token.encode(), outcome.result
        keep = -1 if outcome.keep is None else outcome.keep
        header = b"%4d%4d%8d%20d" % (len(name), len(token), len(result), keep)
        parts += [header, name, token, result]
    return b"".join(parts)


class MySqlProcedures(Procedures):
    server = "mysql"
    verbs = ("exchange", "watch")
    dialect: MySql

    def terms(self) -> Mapping[str, object]:
        return {**super().terms(), "EXACT": EXACT, "MOST_JOBS": MOST_JOBS}

    async def _installed(self, db: Connection, names: Sequence[str]) -> set[str]:
        return {row[0] for row in await db.fetch(_INSTALLED, names=names)}

    def _call(self, verb: str, *values: object) -> Statement:
        args: list[Any] = []
        return Statement(f"CALL {self.name(verb)}{self.dialect.row(values, args)}", args)

    async def add(self, db: ServerConnection, queue: str, jobs: Sequence[NewJob]) -> bool | None:
        if sum([len(job.payload) + len(job.meta) for job in jobs]) > _MOST_BYTES:
            return None
        try:
            await db.call(self._adding(queue, jobs))
        except IntegrityError:
            await db.rollback()
            return None
        db.notices.append(Notice(key_of(queue), Notification.ADDED))
        return True

    def _adding(self, queue: str, jobs: Sequence[NewJob]) -> Statement:
        dialect = self.dialect
        keys = [(job.task, job.key.name, job.id) for job in jobs if job.key]
        opening = dialect.bind(
            _BEFORE_ADDING + _BEFORE_KEYS if keys else _BEFORE_ADDING,
            {"key": key_of(queue), "wait": dialect.least_wait, "ids": [job.id for job in jobs]},
        )
        text, args = opening.text, list(opening.args)

        def marks(values: Sequence[object]) -> str:
            return ", ".join([dialect.value(value, args) for value in values])

        if keys:
            rows = [f"(@asyncqueue_key, {marks(key)})" for key in keys]
            text += (
                f"INSERT INTO {dialect.table('keys')} ({_KEY_COLUMNS}) VALUES {', '.join(rows)}; "
            )
        rows = [
            f"(@asyncqueue_key, 'new', 0, @asyncqueue_now, "
            f"GREATEST(@asyncqueue_now + {delay:d}, {at:d}), {marks([queue, *values])})"
            for *values, delay, at in map(NewRow.of, jobs)
        ]
        text += f"INSERT INTO {dialect.table('jobs')} ({_JOB_COLUMNS}) VALUES {', '.join(rows)}; "
        return Statement(f"{text}{'COMMIT; ' if keys else ''}{AFTER_TRANSACTION}", args)

    async def exchange(
        self, db: ServerConnection, key: int, request: Exchange
    ) -> ExchangeResult | None:
        outcomes, presence = request.outcomes, request.presence
        if len(outcomes) > MOST_JOBS or sum([len(each.result) for each in outcomes]) > _MOST_BYTES:
            return None
        rows = await db.call(
            self._call(
                "exchange",
                *(key, request.worker, request.number, request.token),
                *(request.count, request.lease, _pack(outcomes)),
                sum([outcome.waited for outcome in outcomes]),
                *((presence.info, presence.ttl) if presence else (None, None)),
            )
        )
        if not rows:
            return None
        summary, *claimed = rows
        jobs = [claimed_job(*row) for row in claimed]
        return exchange_result(db, key, request.worker, Summary(*summary), jobs)

    async def watch(
        self, db: ServerConnection, key: int, ids: Sequence[str], level: int
    ) -> bool | None:
        names = "".join([f"{name}\n" for name in ids]).encode()
        return bool(await db.call(self._call("watch", key, names, level))) or None

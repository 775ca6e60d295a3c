"""Calling the procedures on MySQL and MariaDB."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from asyncmy.errors import IntegrityError

from asyncqueue.stores.contract.records import Exchange, ExchangeResult, NewJob, Outcome, Signal
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.sql.dialects.base import Connection, Statement
from asyncqueue.stores.sql.dialects.mysql import EXACT, PACKET, MySql
from asyncqueue.stores.sql.engines.connection import LOCK_WAIT, ServerConnection
from asyncqueue.stores.sql.procedures.base import Procedures, Summary, claimed_job, exchange_result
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
# Adding needs no procedure. With a newer format or a crowded inbox the key is null, which the
# insert refuses as it does a duplicate id.
_BEFORE_ADDING = (
    "SET SESSION innodb_lock_wait_timeout = :wait; "
    f"SELECT {{now}}, IF((SELECT MAX(version) FROM {{format}}) <= {FORMAT} AND (SELECT seq FROM "
    f"{{jobs@inbox}} WHERE state = 'new' AND queue_key = :key ORDER BY seq LIMIT 1 OFFSET {CROWD}) "
    "IS NULL, :key, NULL) INTO @asyncqueue_now, @asyncqueue_key; INSERT INTO {jobs} (queue_key, "
    "state, attempts, enqueued_at, ready_at, queue, id, task, tier, grp, meta, payload) VALUES "
)
_AFTER_ADDING = f"SET SESSION innodb_lock_wait_timeout = {LOCK_WAIT}"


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
        dialect, key = self.dialect, key_of(queue)
        opening = dialect.bind(_BEFORE_ADDING, {"key": key, "wait": dialect.least_wait})
        args, rows = list(opening.args), []
        for job in jobs:
            due = f"@asyncqueue_now + {job.delay:d}" if job.at is None else f"{job.at:d}"
            values = (queue, job.id, job.task, -job.priority, job.group, job.meta, job.payload)
            rows.append(
                f"(@asyncqueue_key, 'new', 0, @asyncqueue_now, GREATEST(@asyncqueue_now, {due}), "
                f"{', '.join([dialect.value(value, args) for value in values])})"
            )
        try:
            await db.call(Statement(f"{opening.text}{', '.join(rows)}; {_AFTER_ADDING}", args))
        except IntegrityError:
            await db.run(Statement(_AFTER_ADDING))
            return None
        db.notices.append(Notice(key, Signal.ADDED))
        return True

    async def exchange(
        self, db: ServerConnection, key: int, request: Exchange
    ) -> ExchangeResult | None:
        outcomes, presence = request.outcomes, request.presence
        if len(outcomes) > MOST_JOBS or sum([len(each.result) for each in outcomes]) > _MOST_BYTES:
            return None
        rows = await db.call(
            self._call(
                "exchange",
                *(key, request.worker, request.sequence, request.token),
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

"""Installing and calling the routines. Each call returns None if it declines."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Self

from asyncmy.errors import IntegrityError

from asyncqueue.stores.contract.records import (
    ClaimedJob,
    Exchange,
    ExchangeResult,
    NewJob,
    Notification,
    Outcome,
)
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.sql.dialects.base import Connection, Row, Statement
from asyncqueue.stores.sql.dialects.mysql import AFTER_TRANSACTION, EXACT, PACKET, MySql
from asyncqueue.stores.sql.engines.connection import ServerConnection
from asyncqueue.stores.sql.notifications.subscribers import Notice
from asyncqueue.stores.sql.procedures.routines import TERMS, Routines, digest, earlier_names, spell
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.rows import INBOX, VERSION
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.verbs.adding import CROWD

MOST_JOBS = 24
"""MySQL plans a procedure's statements anew for each job. For a larger batch than this, the
portable verb's round trips cost less."""
_MOST_BYTES = PACKET // 4
"""More than this in payloads or results takes the portable verb, which splits and checks them."""
_LAPSING = ("{jobs@expiry}", "{groups@spent}", "{sequences@unused}", "{receipts@outdated}")
_TERMS = {
    **TERMS,
    "EXACT": EXACT,
    "MOST_JOBS": MOST_JOBS,
    "PRUNABLE": " OR ".join(
        f"EXISTS (SELECT 1 FROM {table} WHERE queue_key = in_key AND keep_until <= clock)"
        for table in _LAPSING
    )
    + " OR EXISTS (SELECT 1 FROM {topics@dead} WHERE reclaim_in = in_key)",
}
_NAMED = (
    "SELECT routine_name FROM information_schema.routines "
    "WHERE routine_schema = DATABASE() AND routine_name REGEXP :names"
)
# Adding needs no procedure, only statements in one packet. If the portable verb is needed, the
# queue's key is null, which an insert refuses as it does a duplicate.
_BEFORE_ADDING = (
    "SET SESSION innodb_lock_wait_timeout = :wait; SELECT {now}, "
    f"IF({VERSION} <= {FORMAT} AND (SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1 OFFSET {CROWD}) "
    "IS NULL, :key, NULL) INTO @asyncqueue_now, @asyncqueue_key; INSERT INTO {jobs} (queue_key, "
    "state, attempts, enqueued_at, ready_at, queue, id, task, tier, grp, meta, payload) VALUES "
)


class MySqlRoutines(Routines):
    def __init__(self, dialect: MySql) -> None:
        self._dialect = dialect
        self._texts = {
            verb: spell(
                files(__package__).joinpath(f"{verb}.sql").read_text("ascii"), dialect, _TERMS
            )
            for verb in ("exchange", "watch")
        }
        # The digest covers the whole prefix, which leaves room for the rest in 64 characters.
        self._stem = f"{dialect.prefix[:32]}_{digest(''.join(self._texts.values()))}_"

    @classmethod
    async def of(cls, db: Connection) -> Self:
        assert isinstance(db.dialect, MySql)
        return cls(db.dialect)

    async def _missing(self, db: Connection) -> list[str]:
        found = {name for (name,) in await db.fetch(_NAMED, names=f"^{self._stem}")}
        return [verb for verb in self._texts if self._stem + verb not in found]

    async def are_usable(self, db: Connection) -> bool:
        return not await self._missing(db)

    async def install(self, db: Connection) -> None:
        await db.dialect.lock_schema(db)
        for verb in await self._missing(db):
            await db.run(Statement(f"CREATE PROCEDURE {self._stem}{verb}\n{self._texts[verb]}"))

    async def drop_earlier(self, db: Connection) -> None:
        for (name,) in await db.fetch(_NAMED, names=earlier_names(self._dialect)):
            await db.run(Statement(f"DROP PROCEDURE IF EXISTS {name}"))

    async def _call(self, db: ServerConnection, verb: str, *values: object) -> Sequence[Row]:
        args: list[Any] = []
        text = f"CALL {self._stem}{verb}{self._dialect.row(values, args)}"
        return await db.call(Statement(text, args))

    async def add(self, db: ServerConnection, queue: str, jobs: Sequence[NewJob]) -> bool | None:
        """Add jobs that use no feature but a delay, if all their ids are new."""
        if sum([len(job.payload) + len(job.meta) for job in jobs]) > _MOST_BYTES:
            return None
        dialect, key, rows = self._dialect, key_of(queue), []
        opening = dialect.bind(_BEFORE_ADDING, {"key": key, "wait": dialect.least_wait})
        args = list(opening.args)
        for job in jobs:
            delay = max(0, job.delay) if job.at is None else 0
            own = (queue, job.id, job.task, -job.priority, job.group, job.meta, job.payload)
            rows.append(
                "(@asyncqueue_key, 'new', 0, @asyncqueue_now, "
                f"GREATEST(@asyncqueue_now + {delay:d}, {job.at or 0:d}), "
                f"{', '.join([dialect.value(value, args) for value in own])})"
            )
        try:
            await db.call(Statement(f"{opening.text}{', '.join(rows)}; {AFTER_TRANSACTION}", args))
        except IntegrityError:
            await db.rollback()
            return None
        db.notices.append(Notice(key, Notification.ADDED))
        return True

    async def exchange(
        self, db: ServerConnection, queue: str, request: Exchange
    ) -> ExchangeResult | None:
        """An exchange whose outcomes all complete their jobs, and ask for nothing else."""
        key, outcomes, presence = key_of(queue), request.outcomes, request.presence
        if len(outcomes) > MOST_JOBS or sum([len(each.result) for each in outcomes]) > _MOST_BYTES:
            return None
        rows = await self._call(
            db,
            "exchange",
            *(key, request.worker, request.number, request.token),
            *(request.count, request.lease, _pack(outcomes)),
            sum([outcome.waited for outcome in outcomes]),
            *((presence.info, presence.ttl) if presence else (None, None)),
        )
        if not rows:
            return None
        (now, more, backlog, wait, prunable, peers, freed, changed), *claimed = rows
        if freed:
            db.notices.append(Notice(key, Notification.ADDED, (request.worker,)))
        if changed:
            db.notices.append(Notice(key, Notification.CHANGED, changed.decode().split("\n")))
        # A job that is cancelled while the answer is being sent comes twice.
        jobs = {job.id: job for job in map(_claimed_job, claimed)}
        return ExchangeResult(
            now,
            list(jobs.values()),
            more=bool(more),
            backlog=bool(backlog),
            wait=wait,
            prunable=bool(prunable),
            peers=peers,
        )

    async def watch(
        self, db: ServerConnection, queue: str, ids: Sequence[str], level: int
    ) -> bool | None:
        names = "".join([f"{name}\n" for name in ids]).encode()
        return bool(await self._call(db, "watch", key_of(queue), names, int(level))) or None


def _pack(outcomes: Sequence[Outcome]) -> bytes:
    """Outcomes as `exchange` reads them. JSON would need base64, and a table on disk."""
    parts = []
    for outcome in outcomes:
        name, token, result = outcome.id.encode(), outcome.token.encode(), outcome.result
        keep = -1 if outcome.keep is None else outcome.keep
        header = b"%4d%4d%8d%20d" % (len(name), len(token), len(result), keep)
        parts += [header, name, token, result]
    return b"".join(parts)


def _claimed_job(row: Row) -> ClaimedJob:
    name, task, payload, meta, attempt, tier, group, enqueued_at, ready_at, note = row
    bodies, text = (blob(payload), blob(meta)), blob(note).decode(errors="replace")
    return ClaimedJob(name, task or "", *bodies, attempt, -tier, group, enqueued_at, ready_at, text)

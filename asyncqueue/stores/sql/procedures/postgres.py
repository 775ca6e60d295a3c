"""Calling the procedures on PostgreSQL."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

from asyncqueue.stores.contract.records import Exchange, ExchangeResult, NewJob, Notification
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, Row, Statement
from asyncqueue.stores.sql.dialects.postgres import INBOX_KEY, Postgres
from asyncqueue.stores.sql.engines.connection import LOCK_WAIT, NOWAIT_MS, ServerConnection
from asyncqueue.stores.sql.procedures.base import (
    NewRow,
    Procedures,
    Summary,
    claimed_job,
    exchange_result,
)
from asyncqueue.stores.sql.procedures.floors import Floor
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.signals import channels
from asyncqueue.stores.sql.signals.subscribers import Notice

# A queue's tables swing between empty and huge faster than statistics follow, so the planner is
# left only the index that each query was written for.
PLANNER = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
_BEGIN = """IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    PERFORM {}"""
_INSTALLED = (
    "SELECT proname::text FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace "
    "WHERE proname::text IN :names AND nspname = :schema "
    "AND has_function_privilege(pg_proc.oid, 'EXECUTE')"
)


def _begin(lock_timeout: int) -> str:
    """What starts a transaction whose commit doesn't wait for the disk."""
    settings = {**PLANNER, "lock_timeout": lock_timeout, "synchronous_commit": "off"}
    calls = (f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    return _BEGIN.format(", ".join(calls))


class PostgresProcedures(Procedures):
    server = "postgres"
    verbs = ("add", "exchange", "watch")
    dialect: Postgres

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self._floors: defaultdict[int, Floor] = defaultdict(Floor)

    @classmethod
    async def of(cls, db: Connection) -> Self:
        # A procedure outlives this connection's search path, so it names its tables in full.
        dialect = db.dialect
        assert isinstance(dialect, Postgres)
        [(schema,)] = await db.fetch(dialect.has_table, name=dialect.name("format"))
        return cls(dialect.within(schema))

    def terms(self) -> Mapping[str, object]:
        prefix = self.dialect.prefix
        # Setting a sequence writes to the log and locks nothing. The commit that follows then
        # waits until the log is safe, and with it the transaction before.
        flush = f"PERFORM setval({channels.literal(self.dialect.table('flush'))}, 1);\n    COMMIT"
        return {
            **super().terms(),
            "BEGIN": _begin(LOCK_WAIT * 1000),
            "BEGIN_NOWAIT": _begin(NOWAIT_MS),
            "BUSY": channels.BUSY,
            "FULL": channels.FULL,
            "FLUSH": flush,
            "INBOX_KEY": INBOX_KEY,
            "LINE": key_of(self.dialect.table("queues")) >> 32,
            "LOCK_WAIT_MS": LOCK_WAIT * 1000,
            "MAX_NAMES": channels.MAX_NAMES,
            "PASS_ON": channels.pass_on(prefix, "in_key", "in_worker", news="out_freed"),
            "WAKE": channels.wake(prefix, "in_key"),
            "WATCHERS": channels.shared_stem(prefix, watching=True),
        }

    async def install(self, db: Connection) -> None:
        await db.dialect.lock_schema(db)
        flush = self.dialect.table("flush")
        if not await db.fetch(self.dialect.has_table, name=self.dialect.name("flush")):
            await db.run(Statement(f"CREATE SEQUENCE {flush}; GRANT UPDATE ON {flush} TO PUBLIC"))
        await super().install(db)

    async def _installed(self, db: Connection, names: Sequence[str]) -> set[str]:
        return {
            row[0] for row in await db.fetch(_INSTALLED, names=names, schema=self.dialect.schema)
        }

    async def _call(self, db: ServerConnection, verb: str, *args: Any) -> Row:
        marks = ", ".join([f"${number}" for number in range(1, len(args) + 1)])
        [row] = await db.call(Statement(f"CALL {self.name(verb)}({marks})", args))
        return row

    async def add(self, db: ServerConnection, queue: str, jobs: Sequence[NewJob]) -> bool | None:
        key = key_of(queue)
        floor = self._floors[key]
        await floor.raise_if_due(db, self.dialect, key)
        floor.jobs += len(jobs)
        columns = zip(*map(NewRow.of, jobs), strict=True)
        keys = [job.key and job.key.name for job in jobs]
        row = await self._call(
            db, "add", key, floor.block, queue, *columns, keys if any(keys) else None
        )
        if not row["out_added"]:
            return None
        db.notices.append(Notice(key, Notification.ADDED))
        return True

    async def exchange(
        self, db: ServerConnection, key: int, request: Exchange
    ) -> ExchangeResult | None:
        outcomes, presence = request.outcomes, request.presence
        floor = self._floors[key]
        await floor.raise_if_due(db, self.dialect, key)
        floor.jobs += len(outcomes)
        # A heartbeat searches the whole inbox, in case a failover has set the numbering back.
        block = 0 if presence else floor.block
        row = await self._call(
            db,
            "exchange",
            *(key, block, request.worker, request.number, request.token),
            *(request.count, request.lease),
            [outcome.id for outcome in outcomes],
            [outcome.token for outcome in outcomes],
            [outcome.result for outcome in outcomes],
            [outcome.keep for outcome in outcomes],
            sum([outcome.waited for outcome in outcomes]),
            *((presence.info, presence.ttl) if presence else (None, None)),
        )
        if row["out_now"] is None:
            return None
        summary, columns = row[: len(Summary._fields)], row[len(Summary._fields) :]
        jobs = list(map(claimed_job, *columns)) if row["out_ids"] else []
        return exchange_result(db, key, request.worker, Summary(*summary), jobs)

    async def watch(
        self, db: ServerConnection, key: int, ids: Sequence[str], level: int
    ) -> bool | None:
        return (await self._call(db, "watch", key, ids, level))["out_marked"] or None

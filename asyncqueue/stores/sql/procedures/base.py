"""What every server's procedures share: their names, and what they take and answer."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import blake2b
from importlib.resources import files
from typing import ClassVar, NamedTuple, Self

from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.records import (
    ClaimedJob,
    Exchange,
    ExchangeResult,
    NewJob,
    Notification,
)
from asyncqueue.stores.contract.store import BATCH, FAR_FUTURE, FORMAT
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, Statement
from asyncqueue.stores.sql.engines.connection import ServerConnection
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.extras import Extras
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.signals.subscribers import Notice
from asyncqueue.stores.sql.verbs.adding import CROWD
from asyncqueue.stores.sql.verbs.exchange import RECEIPT_TIME
from asyncqueue.stores.sql.verbs.keys import debounced
from asyncqueue.stores.sql.verbs.locked_queue import STRIDE
from asyncqueue.stores.sql.verbs.taking import CLAIM_BYTES
from asyncqueue.stores.sql.verbs.transaction import ADMIT

_LAPSING = {
    "{jobs@expiry}": "expires_at",
    "{rates@spent}": "spent_at",
    "{holds@held}": "held_until",
    "{keys@vacant}": "keep_until",
    "{receipts@outdated}": "keep_until",
}
_TERMS = {
    "ADMIT": ADMIT,
    "CLAIM_BYTES": CLAIM_BYTES,
    "CROWD": CROWD,
    "FAR_FUTURE": FAR_FUTURE,
    "FORMAT": FORMAT,
    "MOST_BLOCKED": 2 * BATCH,
    "NEVER": NEVER,
    "PRUNABLE": " OR ".join(
        f"(SELECT true FROM {table} WHERE queue_key = in_key AND {time} <= clock ORDER BY {time} "
        "LIMIT 1)"
        for table, time in _LAPSING.items()
    ),
    "RECEIPT_TIME": RECEIPT_TIME,
    "STRIDE": STRIDE,
}
_TERM = re.compile(r"\{([A-Z_]+)\}")
_TABLE = re.compile(r"\{([a-z]+)(?:@(\w+))?\}")


class NoProcedure(StoreError):
    """A procedure has gone since the store last looked, or this user may not call it."""


class Summary(NamedTuple):
    """What the procedure `exchange` answers, apart from the jobs."""

    now: int
    more: bool
    backlog: bool
    wait: int | None
    prunable: bool
    peers: int
    freed: bool
    """A limit's slot was freed, and this worker has left the job that may have it."""
    changed: bytes | None
    """The ids that watchers are owed, with a newline between them."""


@cache
def _source(file: str) -> str:
    return files(__package__).joinpath("sql", file).read_text("ascii")


class Procedures(ABC):
    """One release's procedures on one app's tables.

    A name ends in a digest of the text, so each release calls the procedures that it was written
    for, and leaves other releases' alone.
    """

    server: ClassVar[str]
    verbs: ClassVar[Sequence[str]]
    """`sql/<server>-<verb>.sql` holds each one's text after its name. There, `{jobs@inbox}` and
    `{now}` are as in portable SQL, and `{CAPITALS}` are constants and `terms`."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._texts = {
            verb: self._spell(_source(f"{self.server}-{verb}.sql")) for verb in self.verbs
        }
        self._words = {
            verb: f"{verb[:4]}_{blake2b(text.encode(), digest_size=4).hexdigest()[:7]}"
            for verb, text in self._texts.items()
        }

    @classmethod
    async def of(cls, db: Connection) -> Self:
        """The procedures for a connection's tables, whether or not they are installed."""
        return cls(db.dialect)

    def terms(self) -> Mapping[str, object]:
        return _TERMS

    def _spell(self, source: str) -> str:
        terms, dialect = self.terms(), self.dialect
        text = _TERM.sub(lambda term: str(terms[term[1]]), source).replace("{now}", dialect.now)
        return _TABLE.sub(lambda table: dialect.table(table[1], table[2]), text)

    def name(self, verb: str) -> str:
        """A procedure as a statement refers to it."""
        return self.dialect.table(self._words[verb])

    async def missing(self, db: Connection) -> list[str]:
        """The verbs whose procedures this user can't call."""
        names = {self.dialect.name(word): verb for verb, word in self._words.items()}
        found = await self._installed(db, list(names))
        return [verb for name, verb in names.items() if name not in found]

    async def install(self, db: Connection) -> None:
        await db.dialect.lock_schema(db)
        for verb in await self.missing(db):
            await db.run(Statement(f"CREATE PROCEDURE {self.name(verb)}\n{self._texts[verb]}"))

    @abstractmethod
    async def _installed(self, db: Connection, names: Sequence[str]) -> set[str]: ...

    # Each of these returns None if it declines, and has then changed nothing.

    @abstractmethod
    async def add(self, db: ServerConnection, queue: str, jobs: Sequence[NewJob]) -> bool | None:
        """Add jobs that don't expire, if all their ids and keys are new."""

    @abstractmethod
    async def exchange(
        self, db: ServerConnection, key: int, request: Exchange
    ) -> ExchangeResult | None:
        """An exchange whose outcomes all complete their jobs, and ask for nothing else."""

    async def watch(
        self, db: ServerConnection, key: int, ids: Sequence[str], level: int
    ) -> bool | None:
        """Mark the unfinished ones among these jobs as watched."""
        return None


class NewRow(NamedTuple):
    """A job as `add` inserts it. It falls due after `delay`, but not before `at`."""

    id: str
    task: str
    tier: int
    group: str
    meta: bytes
    payload: bytes
    extras: bytes | None
    delay: int
    at: int

    @classmethod
    def of(cls, job: NewJob) -> NewRow:
        delay, extras = max(0, job.delay) if job.at is None else 0, None
        if job.key or job.callback:
            extras = Extras(key=job.key, callbacks=[job.callback] if job.callback else []).pack()
            delay = max(delay, debounced(job.key, 0, 0)) if job.key else delay
        return cls(
            job.id,
            job.task,
            -job.priority,
            job.group,
            job.meta,
            job.payload,
            extras,
            delay,
            job.at or 0,
        )


def claimed_job(
    name: str,
    task: str | None,
    payload: bytes | None,
    meta: bytes | None,
    attempt: int,
    tier: int,
    group: str,
    enqueued_at: int,
    ready_at: int,
    note: bytes | None,
) -> ClaimedJob:
    """A job from the columns that the procedure `exchange` answers for it."""
    text = note.decode(errors="replace") if note else ""
    return ClaimedJob(
        name,
        task or "",
        blob(payload),
        blob(meta),
        attempt,
        -tier,
        group,
        enqueued_at,
        ready_at,
        text,
    )


def exchange_result(
    db: Connection, key: int, worker: str, summary: Summary, jobs: list[ClaimedJob]
) -> ExchangeResult:
    """The answer to an exchange. It leaves the notices for this process's own listeners."""
    if summary.freed:
        db.notices.append(Notice(key, Notification.ADDED, (worker,)))
    if summary.changed:
        db.notices.append(Notice(key, Notification.CHANGED, summary.changed.decode().split("\n")))
    return ExchangeResult(
        summary.now,
        jobs,
        more=bool(summary.more),
        backlog=bool(summary.backlog),
        wait=summary.wait,
        prunable=bool(summary.prunable),
        peers=summary.peers,
    )

"""Followers, and the outbox in which their endings wait to be delivered."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from asyncqueue.stores.contract.journal import Ending
from asyncqueue.stores.contract.records import Failure
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import blob, pack, unpack_errors
from asyncqueue.stores.sql.schema.rows import JobRow
from asyncqueue.stores.sql.schema.tables import OUTBOX
from asyncqueue.stores.sql.verbs import finding
from asyncqueue.stores.sql.verbs.locked_queue import End, LockedQueue
from asyncqueue.values.model import FINISHED

OLDEST = "{outbox} WHERE queue_key = :key ORDER BY receipt"
_BETWEEN = "{outbox} WHERE queue_key = :key AND receipt >= :first AND receipt <= :last"


@dataclass(frozen=True, slots=True)
class Message:
    """An ending that has no receipt yet."""

    callback: bytes
    job: str
    state: str
    result: bytes | None = b""
    """None if it has to be read from the job."""


def messages(ends: Sequence[End]) -> list[Message]:
    return [
        Message(callback, end.job.id, end.state, end.result)
        for end in ends
        for callback in end.job.with_extras().callbacks
    ]


async def post(locked: LockedQueue, posted: Sequence[Message]) -> None:
    """Put endings in the outbox. Their jobs' errors and results must have been flushed."""
    if not posted:
        return
    ids = {m.job for m in posted if m.result is None or m.state in ("failed", "cancelled")}
    found = await finding.read(locked.db, locked.key, list(ids), finding.RESULT)
    rows = []
    for message in posted:
        job, error = found.get(message.job), None
        if job and message.state in ("failed", "cancelled"):
            for last in unpack_errors(job.errors, last_only=True):
                error = pack(astuple(Failure(last.type, last.message, last.traceback)))
        rows.append(
            {
                # The tick alone would start again in a queue that was removed.
                "receipt": f"{locked.now:012x}{locked.tick():016x}",
                "state": message.state,
                "job": message.job,
                "error": error,
                "follower": message.callback,
                "result": blob(job and job.result) if message.result is None else message.result,
            }
        )
    locked.writes.put(OUTBOX, rows)
    locked.row.followed = locked.row.outbox = 1
    locked.posted = True


async def follow(locked: LockedQueue, follows: Sequence[tuple[str, bytes]]) -> None:
    if not follows:
        return
    await locked.flush()
    jobs = await locked.jobs(list({name for name, _ in follows}))
    at_once = []
    gained: dict[JobRow, None] = {}
    for name, callback in follows:
        job = jobs.get(name)
        if job is None:
            at_once.append(Message(callback, name, "deleted"))
            continue
        if callback not in (callbacks := job.with_extras().callbacks):
            callbacks.append(callback)
            gained[job] = None
        if job.state in FINISHED:
            result = None if job.state == "completed" else b""
            at_once.append(Message(callback, name, job.state, result))
    for job in gained:
        locked.save_extras(job)
    locked.row.followed = 1
    await post(locked, at_once)


async def endings(db: Connection, key: int) -> list[Ending]:
    size = "LENGTH(result) + LENGTH(follower) + COALESCE(LENGTH(error), 0)"
    sizes = await db.fetch(f"SELECT receipt, {size} FROM {OLDEST} LIMIT {BATCH}", key=key)
    if not sizes:
        return []
    receipts = next(finding.capped(sizes))
    rows = await db.fetch(
        f"SELECT receipt, follower, job, state, result, error FROM {_BETWEEN} "
        f"ORDER BY receipt LIMIT {BATCH}",
        key=key,
        first=receipts[0],
        last=receipts[-1],
    )
    return [
        Ending(
            receipt, blob(callback), job, state, blob(result), error and Failure(*json.loads(error))
        )
        for receipt, callback, job, state, result, error in rows
    ]


async def acknowledge(db: Connection, key: int, receipts: Sequence[str]) -> None:
    # Given only the list, PostgreSQL may read the whole of the queue's outbox.
    await db.execute(
        f"DELETE FROM {_BETWEEN} AND receipt IN :receipts",
        key=key,
        first=min(receipts),
        last=max(receipts),
        receipts=receipts,
    )


async def queues_with_callbacks(db: Connection) -> list[str]:
    # The inbox comes first: a queue whose jobs leave it meanwhile is marked by the second query.
    arriving = "SELECT DISTINCT queue FROM {jobs@inbox} WHERE state = 'new' AND extras IS NOT NULL"
    rows = [
        *await db.fetch(arriving),
        *await db.fetch("SELECT name FROM {queues} WHERE followed = 1"),
    ]
    return sorted({name for (name,) in rows})

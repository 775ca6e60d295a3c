"""Callbacks, and the outbox in which their endings wait to be delivered."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from asyncqueue.stores.contract.journal import Ending
from asyncqueue.stores.contract.records import Failure
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import (
    blob,
    pack,
    pack_callbacks,
    unpack_callbacks,
    unpack_errors,
)
from asyncqueue.stores.sql.schema.rows import JobRow
from asyncqueue.stores.sql.schema.tables import OUTBOX
from asyncqueue.stores.sql.verbs import finding
from asyncqueue.stores.sql.verbs.locked_queue import End, LockedQueue
from asyncqueue.values.model import FINISHED

OLDEST = "{outbox} WHERE queue_key = :key ORDER BY id"
_BETWEEN = "{outbox} WHERE queue_key = :key AND id >= :first AND id <= :last"


@dataclass(frozen=True, slots=True)
class Message:
    """An ending that has no id yet."""

    callback: bytes
    job: str
    state: str
    result: bytes | None = b""
    """None if it has to be read from the job."""


def messages(ends: Sequence[End]) -> list[Message]:
    return [
        Message(callback, end.job.id, end.state, end.result)
        for end in ends
        for callback in unpack_callbacks(end.job.callbacks)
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
                "id": f"{locked.now:012x}{locked.tick():016x}",
                "state": message.state,
                "job": message.job,
                "error": error,
                "callback": message.callback,
                "result": blob(job and job.result) if message.result is None else message.result,
            }
        )
    locked.writes.put(OUTBOX, rows)
    locked.row.has_callbacks = locked.row.outbox = 1
    locked.posted = True


def give_callbacks(locked: LockedQueue, job: JobRow, callbacks: Sequence[bytes]) -> None:
    """Add to a job's callbacks those that it lacks."""
    own = unpack_callbacks(job.callbacks)
    if new := [each for each in dict.fromkeys(callbacks) if each not in own]:
        locked.update(job, callbacks=pack_callbacks(own + new))
        locked.row.has_callbacks = 1


async def add_callbacks(locked: LockedQueue, callbacks: Sequence[tuple[str, bytes]]) -> None:
    if not callbacks:
        return
    await locked.flush()
    jobs = await locked.jobs(list({name for name, _ in callbacks}))
    at_once = []
    gained: defaultdict[JobRow, list[bytes]] = defaultdict(list)
    for name, callback in callbacks:
        job = jobs.get(name)
        if job is None:
            at_once.append(Message(callback, name, "deleted"))
            continue
        gained[job].append(callback)
        if job.state in FINISHED:
            result = None if job.state == "completed" else b""
            at_once.append(Message(callback, name, job.state, result))
    for job, new in gained.items():
        give_callbacks(locked, job, new)
    await post(locked, at_once)


async def endings(db: Connection, key: int) -> list[Ending]:
    size = "LENGTH(result) + LENGTH(callback) + COALESCE(LENGTH(error), 0)"
    sizes = await db.fetch(f"SELECT id, {size} FROM {OLDEST} LIMIT {BATCH}", key=key)
    if not sizes:
        return []
    ids = next(finding.capped(sizes))
    rows = await db.fetch(
        f"SELECT id, callback, job, state, result, error FROM {_BETWEEN} ORDER BY id LIMIT {BATCH}",
        key=key,
        first=ids[0],
        last=ids[-1],
    )
    return [
        Ending(
            name, blob(callback), job, state, blob(result), error and Failure(*json.loads(error))
        )
        for name, callback, job, state, result, error in rows
    ]


async def acknowledge(db: Connection, key: int, ids: Sequence[str]) -> None:
    # Given only the list, PostgreSQL may read the whole of the queue's outbox.
    sql = f"DELETE FROM {_BETWEEN} AND id IN :ids"
    await db.execute(sql, key=key, first=min(ids), last=max(ids), ids=ids)


async def queues_with_callbacks(db: Connection) -> list[str]:
    # The inbox comes first: a queue whose jobs leave it meanwhile is found by the second query.
    arriving = "{jobs@inbox} WHERE state = 'new' AND callbacks IS NOT NULL"
    rows = [
        *await db.fetch(f"SELECT DISTINCT queue FROM {arriving}"),
        *await db.fetch("SELECT name FROM {queuestate} WHERE has_callbacks = 1"),
    ]
    return sorted({name for (name,) in rows})

"""What format 2 sent by way of the outbox: signals from callers' transactions, and moved jobs."""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from asyncqueue.logs import log
from asyncqueue.stores.contract.records import Failure
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.tables import STAGED
from asyncqueue.stores.sql.verbs import staged, transaction, transfer

FEW = 32
"""How many of these one transaction converts. Each may hold a large payload."""
SIGNAL_PREFIX = b'{"do":"deliver"'
"""How the callback begins of a job that stood for a signal."""
MAILBOX_SIZE = 10_000
LOST_MOVE_TASK = "asyncqueue.move"

_DELETE = "DELETE FROM {outbox} WHERE queue_key = :key AND id = :id"


async def stage_signals(db: Connection, signals: Sequence[tuple[int, int, bytes]]) -> None:
    """Stage the signals that are given as a queue's key, a time, and a callback."""
    rows = []
    for key, at, callback in signals:
        try:
            signal = json.loads(callback)
            name = blake2b(json.dumps(signal["name"]).encode(), digest_size=12).hexdigest()
            entry = (signal["job"], f"signal {name}", signal["id"], signal["payload"].encode())
            rows.append((signal["sent"], key, at, *entry))
        except (ValueError, TypeError, KeyError, AttributeError):
            log.warning("the migration left out a signal whose record is damaged")
    await db.insert_new(
        STAGED,
        ["tx_lock", "most", "queue_key", "staged_at", "job", "topic", "id", "data"],
        [(secrets.randbits(63), MAILBOX_SIZE, *row) for _, *row in sorted(rows)],
    )


async def convert_signals(db: Connection, reached: int) -> int | None:
    rows = await db.fetch(
        "SELECT queue_key, id, callback FROM {outbox} WHERE callback > :low AND callback < :high "
        f"ORDER BY queue_key, id LIMIT {FEW}",
        low=SIGNAL_PREFIX,
        high=SIGNAL_PREFIX + b"~",
    )
    # An ending's id begins with its time.
    await stage_signals(db, [(key, int(name[:12], 16), blob(data)) for key, name, data in rows])
    await db.fetch_each(_DELETE, [{"key": key, "id": name} for key, name, _ in rows])
    return reached + len(rows) if rows else None


@dataclass(frozen=True, slots=True)
class _Move:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    to: str
    copy: JobCopy


async def finish_moves(db: Connection, reached: int) -> int | None:
    """A job that was being moved is in neither queue, but in the source's outbox as JSON."""
    rows = await db.fetch(
        "SELECT queue_key, id, job, callback, "
        "(SELECT name FROM {queuestate} AS source WHERE source.queue_key = moved.queue_key) "
        f"FROM {{outbox}} AS moved WHERE state = 'moved' ORDER BY queue_key, id LIMIT {FEW}"
    )
    if not rows:
        return None
    adapter = TypeAdapter(_Move)
    for key, name, job, data, source in rows:
        if problem := await _finish_move(db, source, adapter, blob(data)):
            message = f"job {job!r} was being moved from queue {source!r}, and {problem}"
            log.warning(f"{message}; it is kept there as a failed job of {LOST_MOVE_TASK}")
            error = Failure("MoveFailed", message)
            keep = partial(
                staged.add_failed_job, task=LOST_MOVE_TASK, payload=blob(data), error=error
            )
            await transaction.locking(source, keep)(db)
        await db.execute(_DELETE, key=key, id=name)
    return reached + len(rows)


async def _finish_move(
    db: Connection, source: str, adapter: TypeAdapter[_Move], data: bytes
) -> str | None:
    """Restore the job in its target, or else where it was. Returns why neither could be done."""
    try:
        record: Any = json.loads(data)
        record["copy"]["callbacks"] = record["copy"].pop("followers", [])
        move = adapter.validate_json(json.dumps(record))
    except (ValueError, TypeError, KeyError, AttributeError):
        return "its record is damaged"
    for queue in move.to, source:
        if await transaction.locking(queue, partial(transfer.restore, copies=[move.copy]))(db) == [
            True
        ]:
            return None
    return "other jobs have taken its id in both queues"

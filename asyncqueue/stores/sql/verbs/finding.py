"""Reading jobs by id, in replies that are capped however large the jobs are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import BATCH_BYTES
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import blob, unpack_errors, unpack_wants
from asyncqueue.stores.sql.schema.rows import BY_ID, JobRow, columns, public_state, since
from asyncqueue.stores.sql.verbs import journal_reading, receipts
from asyncqueue.stores.sql.verbs.reading import Reading
from asyncqueue.values.model import FINISHED

Item = TypeVar("Item")
Bodies = tuple[str, ...]
"""Which of the large columns to read."""

SUMMARY: Bodies = ("errors",)
RESULT: Bodies = ("errors", "result")
PAYLOAD: Bodies = ("payload",)
WHOLE: Bodies = ("errors", "payload", "result")

COMPLETION = "{staged} WHERE tx_lock = :lock AND topic = '' AND id = ''"


@dataclass(slots=True, eq=False)
class FoundRow(JobRow):
    state_at: int | None = None
    started_at: int | None = None
    entered_at: int | None = None
    keep_until: int | None = None
    debounce: int | None = None
    max_wait: int | None = None
    superseded_by: str | None = None
    waiting_for: bytes | None = None
    note: bytes | None = None
    meta: bytes | None = None
    progress: bytes | None = None
    errors: bytes | None = None
    payload: bytes | None = None
    result: bytes | None = None
    body_size: int = 0
    """The size of the bodies that were asked for. They are None if that was too much."""


@cache
def selection(bodies: Bodies) -> str:
    """The columns of a `FoundRow`, with its bodies only if they come to `:room` bytes at most."""
    size = " + ".join(f"COALESCE(LENGTH({body}), 0)" for body in bodies)
    chosen = {body: f"CASE WHEN {size} <= :room THEN {body} END" for body in bodies}
    return columns(FoundRow, **{**dict.fromkeys(WHOLE, "NULL"), **chosen}, body_size=size)


def capped(sized: Iterable[tuple[Item, int]]) -> Iterator[list[Item]]:
    """Split items into batches, each closed once the sizes in it pass `BATCH_BYTES`."""
    batch: list[Item] = []
    total = 0
    for item, size in sized:
        batch.append(item)
        total += size
        if total >= BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


async def select(
    db: Connection, source: str, bodies: Bodies, room: int, **params: Any
) -> list[FoundRow]:
    rows = await db.fetch(f"SELECT {selection(bodies)} FROM {source}", room=room, **params)
    return [FoundRow(*row) for row in rows]


async def complete(
    db: Connection, key: int, rows: Iterable[FoundRow], bodies: Bodies, room: int
) -> dict[str, FoundRow]:
    """Read again, whole and a few at a time, the rows whose bodies didn't fit in `room`."""
    found = {row.id: row for row in rows}
    large = [(row.id, row.body_size) for row in found.values() if row.body_size > room]
    for ids in capped(large):
        for name in ids:
            del found[name]
        # A LENGTH is a 32-bit number on PostgreSQL, and so is what it is compared with.
        again = await select(db, BY_ID, bodies, 2**31 - 1, key=key, ids=ids)
        found |= {row.id: row for row in again}
    return found


async def read(db: Connection, key: int, ids: Sequence[str], bodies: Bodies) -> dict[str, FoundRow]:
    if not ids:
        return {}
    room = BATCH_BYTES // len(ids)
    rows = await select(db, BY_ID, bodies, room, key=key, ids=ids)
    return await complete(db, key, rows, bodies, room)


async def read_as_committed(
    db: Connection, key: int, ids: Sequence[str], bodies: Bodies
) -> dict[str, FoundRow]:
    """Like `read`, but a job that its handler's transaction has completed reads as completed."""
    found = await read(db, key, ids, bodies)
    locks = {row.id: row.tx_lock for row in found.values() if row.tx_lock is not None}
    if not locks:
        return found
    result = "data" if "result" in bodies else "NULL"
    completions = {}
    for name, lock in locks.items():
        sql = f"SELECT staged_at, keep, {result} FROM {COMPLETION}"
        completions[name] = await db.fetch(sql, lock=lock)
        del found[name]
    # A completion that has just been applied is no longer staged, so the jobs are read again.
    for name, row in (await read(db, key, list(locks), bodies)).items():
        found[name] = row
        for at, keep, data in completions[name] if row.tx_lock == locks[name] else ():
            row.state, row.state_at, row.result, row.locked_by = "completed", at, data, None
            row.keep_until = None if keep is None else at + keep
    return found


async def describe(db: Connection, rows: Sequence[FoundRow], bodies: Bodies) -> list[StoredJob]:
    wanted = {row.seq: list(unpack_wants(row.wants)) for row in rows if row.wants}
    lengths = await journal_reading.lengths(db, wanted) if wanted else {}
    return [_stored(row, lengths.get(row.seq, {}), all_errors=bodies == WHOLE) for row in rows]


def _stored(row: FoundRow, topics: dict[str, int], *, all_errors: bool) -> StoredJob:
    state = public_state(row.state, row.enqueued_at, row.ready_at)
    return StoredJob(
        id=row.id,
        task=row.task or "",
        state=state,
        meta=blob(row.meta),
        priority=-row.tier,
        group=row.grp,
        attempts=row.attempts,
        enqueued_at=row.enqueued_at,
        ready_at=row.ready_at,
        started_at=row.started_at,
        finished_at=row.state_at if state in FINISHED else None,
        worker=row.locked_by.partition(":")[0] if row.locked_by else None,
        progress=blob(row.progress),
        errors=unpack_errors(row.errors, last_only=not all_errors),
        payload=blob(row.payload),
        result=blob(row.result),
        key=row.key_name,
        expires_at=row.start_by if state in ("waiting", "scheduled") else None,
        behind_key=row.behind == "key",
        waiting_for=blob(row.waiting_for),
        topics=topics,
        since=since(state, row.enqueued_at, row.entered_at, row.state_at),
        sequence=row.sequence_name,
        behind_sequence=row.behind == "sequence",
        blocks_sequence=row.blocks_sequence,
        owner=row.owner or "",
        superseded_by=row.superseded_by,
    )


async def find(
    db: Connection, key: int, ids: Sequence[str], bodies: Bodies, watch: int
) -> Reading[list[StoredJob | None]]:
    found = await read_as_committed(db, key, ids, bodies)
    # The id of a job that was merged leads to the job that it was merged into.
    if missing := [name for name in ids if name not in found]:
        merged = await receipts.merged_into(db, key, missing)
        others = await read_as_committed(db, key, list(set(merged.values())), bodies)
        found |= {name: others[into] for name, into in merged.items() if into in others}
    rows = list(found.values())
    stored = dict(zip(found, await describe(db, rows, bodies), strict=True))
    return Reading(
        [stored.get(name) for name in ids],
        any(row.state == "new" and row.sequence_id for row in rows),
        [row.id for row in rows if row.state not in FINISHED and (row.watched or 0) < watch],
    )

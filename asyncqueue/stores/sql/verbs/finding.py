"""Reading jobs by id, in replies that are capped however large the jobs are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import BATCH_BYTES
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import blob, unpack_errors
from asyncqueue.stores.sql.schema.rows import BY_ID, JobRow, job_columns
from asyncqueue.stores.sql.verbs import journal_reading, receipts
from asyncqueue.values.model import FINISHED

Item = TypeVar("Item")
Bodies = tuple[str, ...]
"""Which of the large columns to read."""

SUMMARY: Bodies = ("errors",)
RESULT: Bodies = ("errors", "result")
PAYLOAD: Bodies = ("payload",)
WHOLE: Bodies = ("errors", "payload", "result")


@dataclass(slots=True, eq=False)
class FoundRow(JobRow):
    state_at: int | None
    started_at: int | None
    expires_at: int | None
    note: bytes | None
    meta: bytes | None
    progress: bytes | None
    errors: bytes | None
    payload: bytes | None
    result: bytes | None
    body_size: int
    """The size of the bodies that were asked for. They are None if that was too much."""


@cache
def selection(bodies: Bodies) -> str:
    """The columns of a `FoundRow`, with its bodies only if they come to `:room` bytes at most."""
    size = " + ".join(f"COALESCE(LENGTH({body}), 0)" for body in bodies)
    chosen = {body: f"CASE WHEN {size} <= :room THEN {body} END" for body in bodies}
    return job_columns(FoundRow, **{**dict.fromkeys(WHOLE, "NULL"), **chosen}, body_size=size)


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


async def read_or_absorbing(
    db: Connection, key: int, ids: Sequence[str], bodies: Bodies
) -> dict[str, FoundRow]:
    """Like `read`, but the id of a job that was absorbed leads to the absorbing job."""
    found = await read(db, key, ids, bodies)
    absorbed = await receipts.absorbing_jobs(db, key, [name for name in ids if name not in found])
    others = await read(db, key, list(set(absorbed.values())), bodies)
    return found | {name: others[into] for name, into in absorbed.items() if into in others}


async def describe(db: Connection, rows: Sequence[FoundRow], bodies: Bodies) -> list[StoredJob]:
    wanted = [
        (row.seq, topic)
        for row in rows
        if row.extras and row.extras.suspension
        for topic in row.extras.suspension.wants
    ]
    lengths = await journal_reading.lengths(db, wanted)
    return [_stored(row, lengths, all_errors=bodies == WHOLE) for row in rows]


def _stored(row: FoundRow, lengths: dict[tuple[int, str], int], *, all_errors: bool) -> StoredJob:
    state: Any = row.state
    if state == "new":
        state = "scheduled" if row.ready_at > row.enqueued_at else "waiting"
    features: dict[str, Any] = {}
    if extras := row.extras:
        features["key"] = extras.key.name if extras.key else None
        features["expires_at"] = extras.expires_at
        features["behind_key"] = extras.behind_key
        if suspension := extras.suspension:
            features["waiting_for"] = suspension.reason
            features["topics"] = {topic: lengths[row.seq, topic] for topic in suspension.wants}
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
        worker=row.token.partition(":")[0] if row.token else None,
        progress=blob(row.progress),
        errors=unpack_errors(row.errors, last_only=not all_errors),
        payload=blob(row.payload),
        result=blob(row.result),
        **features,
    )


@dataclass(frozen=True, slots=True)
class Found:
    jobs: list[StoredJob | None]
    unresolved: bool
    """One of the jobs may yet be absorbed, once the inbox is admitted."""
    unwatched: list[str]
    """The unfinished jobs that aren't watched as closely as was asked."""


async def find(db: Connection, key: int, ids: Sequence[str], bodies: Bodies, watch: int) -> Found:
    found = await read_or_absorbing(db, key, ids, bodies)
    rows = list(found.values())
    stored = dict(zip(found, await describe(db, rows, bodies), strict=True))
    return Found(
        [stored.get(name) for name in ids],
        any(row.extras and row.extras.unresolved for row in rows),
        [row.id for row in rows if row.state not in FINISHED and (row.watched or 0) < watch],
    )

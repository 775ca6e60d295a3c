"""What the Lua returns, as the contract's records; see lua/lib/."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from asyncqueue.stores.contract.journal import Ending, Entry, JournalPage
from asyncqueue.stores.contract.records import (
    ClaimedJob,
    Failure,
    Key,
    StoredJob,
    StoredSchedule,
    Suspension,
)
from asyncqueue.stores.contract.registers import Register
from asyncqueue.stores.contract.store import FAR_FUTURE
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.redis.encoding import CODES, TOP_LANE
from asyncqueue.values import checks
from asyncqueue.values.limits import Limit, Limits
from asyncqueue.values.model import FINISHED, AttemptError, State

T = TypeVar("T")

_STATES = {code.encode(): state for state, code in CODES.items()}
_IN_BATCH, _BEHIND_KEY, _BEHIND_SEQUENCE = b"R", b"B", b"T"
"""Some of the flags in lua/lib/flag.lua."""
_POINT = b"\xff"
_POSITION_SIZE = 12


class Found(NamedTuple):
    """A job's parts, as lua/lib/reading.lua returns them."""

    id: bytes
    record: bytes
    errors: bytes | None
    progress: bytes | None
    payload: bytes | None
    result: bytes | None
    place: bytes | None = None
    owner: bytes | None = None
    successor: bytes | None = None
    expires_at: bytes | None = None
    suspension: bytes | None = None
    topics: Sequence[Any] = ()


class _Place(NamedTuple):
    """See lua/lib/lines.lua."""

    key: Key | None = None
    sequence: str | None = None
    is_in_line: bool = False


class _Record(NamedTuple):
    """See lua/lib/records.lua. One whose body alone is damaged still tells where its job is."""

    state_and_flags: bytes
    attempts: bytes
    position: bytes
    ready_at: bytes
    started_at: bytes
    since: bytes
    extra: bytes
    note: bytes
    lane: bytes
    enqueued_at: bytes = b""
    task: bytes = b""
    meta: bytes = b""
    payload: bytes = b""


_SPLITS = len(_Record._fields) - 1


def pairs(flat: Sequence[T]) -> Iterator[tuple[T, T]]:
    items = iter(flat)
    return zip(items, items, strict=True)


def claimed(id: bytes, record: bytes, now: int) -> ClaimedJob:
    fields = record.split(b"\0", _SPLITS)
    try:
        flags, attempt, _, ready_at, _, _, _, note, lane, enqueued_at, task, meta, payload = fields
        return ClaimedJob(
            id.decode(),
            task.decode(),
            payload,
            meta,
            int(attempt),
            TOP_LANE - lane[0],
            lane[1:].decode(),
            int(enqueued_at),
            int(ready_at or enqueued_at),
            note.decode(),
            len(flags) > 1 and _IN_BATCH in flags,
        )
    except ValueError:
        return ClaimedJob(id.decode(), "", b"", b"", 1, 0, "", now, now, "")


def stored(found: Found, *, bodies: bool) -> StoredJob | None:
    """None if the record's head is unreadable."""
    try:
        record = _Record(*found.record.split(b"\0", _SPLITS))
        state = _STATES[record.state_and_flags[:1]]
        enqueued_at = int(record.enqueued_at) if record.enqueued_at.isdigit() else 0
        started_at, place = _number(record.started_at), _place(found.place)
        since = _number(record.since) or (state == "active" and started_at) or enqueued_at
        finished_at = int(record.extra) if record.extra.isdigit() else since
        return StoredJob(
            id=found.id.decode(),
            task=record.task.decode(errors="replace"),
            state=state,
            meta=record.meta,
            priority=TOP_LANE - record.lane[0],
            group=record.lane[1:].decode(errors="replace"),
            attempts=int(record.attempts),
            enqueued_at=enqueued_at,
            ready_at=int(record.ready_at or enqueued_at),
            started_at=started_at,
            finished_at=finished_at if state in FINISHED else None,
            worker=record.extra.partition(b":")[0].decode() if state == "active" else None,
            progress=found.progress or b"",
            errors=_errors(found.errors or b""),
            payload=(found.payload or record.payload) if bodies else b"",
            result=found.result or b"",
            key=place.key.name if place.key else None,
            expires_at=_number(found.expires_at),
            behind_key=_BEHIND_KEY in record.state_and_flags,
            waiting_for=(found.suspension or b"").partition(b"\0")[0],
            topics=_counts(found.topics),
            since=since,
            sequence=place.sequence,
            behind_sequence=_BEHIND_SEQUENCE in record.state_and_flags,
            blocks_sequence=state == "failed" and place.is_in_line,
            owner=(found.owner or b"").decode(),
            superseded_by=found.successor.decode() if found.successor else None,
        )
    except (ValueError, LookupError, TypeError):
        return None


def unreadable(id: str, state: State) -> StoredJob:
    """What is shown for a job whose record can't be read."""
    return StoredJob(
        id=id,
        task="",
        state=state,
        meta=b"",
        priority=0,
        group="",
        attempts=0,
        enqueued_at=0,
        ready_at=0,
        started_at=None,
        finished_at=None,
        worker=None,
        progress=b"",
        errors=(),
        payload=b"",
        result=b"",
    )


def copy(exported: Sequence[Any]) -> JobCopy:
    parts, keep_until, callbacks, lengths = exported
    found = Found(*parts)
    job = stored(found, bodies=True)
    if job is None:
        return JobCopy(job=unreadable(found.id.decode(), "waiting"))
    key = _place(found.place).key if job.state not in FINISHED else None
    suspension = None
    if found.suspension:
        reason, *wants, _ = found.suspension.split(b"\0")
        until = job.ready_at if job.ready_at < FAR_FUTURE else None
        suspension = Suspension(_counts(wants), until, reason)
    return JobCopy(
        job=job,
        note=_Record(*found.record.split(b"\0", _SPLITS)).note.decode(),
        keep_until=_number(keep_until),
        key=key,
        owns_key=key is not None and job.started_at is not None,
        suspension=suspension,
        callbacks=tuple(filter(None, callbacks.split(b"\0"))),
        journal=_counts(lengths),
    )


def limits(data: bytes | None) -> Limits | None:
    if data is None:
        return None
    numbers, bracket, rates = data.partition(b"[")
    limit, group_limit = (
        Limit(concurrency=int(concurrency) or None, rate=rate)
        for concurrency, rate in zip(numbers.split()[::3], json.loads(bracket + rates), strict=True)
    )
    return Limits(limit=limit, group_limit=group_limit)


def schedule(id: bytes, value: bytes) -> StoredSchedule:
    revision, due_at, data = value.split(b" ", 2)
    return StoredSchedule(id.decode(), revision.decode(), int(due_at), data)


def register(name: str, group: str, now: int, value: bytes | None) -> Register:
    if value is None:
        return Register(name, group, now)
    revision, written_at, _, data = value.split(b"\0", 3)
    return Register(name, group, now, revision.decode(), int(written_at), data)


def page(total: int, first: int, state: bytes | None, entries: list[bytes]) -> JournalPage:
    return JournalPage(list(map(_entry, entries)), total, first, _STATES.get(state or b""))


def ending(id: bytes, value: bytes) -> Ending:
    callback, job, state, error_line, result = value.split(b"\0", 4)
    errors = (Failure(each.type, each.message, each.traceback) for each in _errors(error_line))
    how = cast(Any, state.decode())
    return Ending(id.decode(), callback, job.decode(), how, result, next(errors, None))


def id_in(state: State, entry: bytes) -> str:
    """The job's id in an entry of a state's index."""
    if state in ("waiting", "active"):
        entry = entry.rpartition(b"\0")[2]
    if state in ("waiting", "scheduled"):
        entry = entry.rpartition(_POINT)[2][_POSITION_SIZE:]
    return entry.decode()


def _number(text: bytes | None) -> int | None:
    return int(float(text)) if text else None


def _counts(flat: Sequence[Any]) -> dict[str, int]:
    return {name.decode(): int(count) for name, count in pairs(flat)}


def _entry(value: bytes) -> Entry:
    stamp, id, data = value.split(b"\0", 2)
    at, _, order = stamp.partition(b" ")
    return Entry(id.decode(), data, int(at), int(order or 0))


def _place(value: bytes | None) -> _Place:
    if not value:
        return _Place()
    task, _, name, position, debounce, max_wait, throttle, *_ = value.split(b"\0")
    if not task:
        return _Place(None, name.decode(), bool(position))
    key = Key(name.decode(), _number(debounce), _number(max_wait), _number(throttle))
    return _Place(key, None, bool(position))


def _errors(lines: bytes) -> tuple[AttemptError, ...]:
    errors = []
    for line in reversed(lines.splitlines()):
        try:
            attempt, at, failure = line.split(b" ", 2)
            kind, message, traceback = json.loads(failure)
            when = checks.to_datetime(int(at))
            errors.append(
                AttemptError(
                    attempt=int(attempt), at=when, type=kind, message=message, traceback=traceback
                )
            )
        except ValueError:
            continue
    return tuple(errors)

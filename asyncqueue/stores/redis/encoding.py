"""Jobs, outcomes and limits in the forms that the Lua takes and returns; see lua/lib/."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from asyncqueue.stores.contract.records import (
    ClaimedJob,
    Failure,
    NewJob,
    Outcome,
    StoredJob,
    StoredSchedule,
)
from asyncqueue.stores.contract.registers import Register
from asyncqueue.values import checks
from asyncqueue.values.limits import Limit, Limits
from asyncqueue.values.model import AttemptError, State

CODES: dict[State, str] = {
    "waiting": "w",
    "scheduled": "s",
    "active": "a",
    "completed": "d",
    "failed": "f",
    "cancelled": "c",
}
_STATES = {code.encode(): state for state, code in CODES.items()}

_INLINE = 2048
"""A larger payload is kept apart, so that changing a job's state never copies it. Its record then
holds `ELSEWHERE` and its size."""
ELSEWHERE = b"@"
_TOP_LANE = 101
_SPLITS = 12


def pack_jobs(jobs: Sequence[NewJob]) -> list[bytes]:
    packed: list[bytes] = []
    for job in jobs:
        large = len(job.payload) > _INLINE
        header = b"%b\0%c%b\0%d\0%b\0%b\0%b\0%b" % (
            job.id.encode(),
            _TOP_LANE - job.priority,
            job.group.encode(),
            job.delay,
            b"" if job.at is None else b"%d" % job.at,
            job.task.encode(),
            job.meta,
            b"%b%d" % (ELSEWHERE, len(job.payload)) if large else job.payload,
        )
        packed += (header, job.payload if large else b"")
    return packed


def pack_outcome(outcome: Outcome) -> bytes:
    verdict = outcome.verdict
    amount: int | None = outcome.keep
    if verdict in ("retry", "requeue"):
        amount = outcome.delay if verdict == "retry" else outcome.offset
    return (
        f"{outcome.id}\0{outcome.token}\0{verdict}\0{'' if amount is None else amount}\0"
        f"{'1' if outcome.refund else ''}\0{outcome.waited}\0{outcome.note}\0"
        f"{pack_failure(outcome.error) if outcome.error else ''}\0"
    ).encode() + outcome.result


def pack_failure(failure: Failure) -> str:
    return json.dumps([failure.type, failure.message, failure.traceback], separators=(",", ":"))


def pack_limits(limits: Limits) -> str:
    """Six numbers for the Lua, and the rates as they were written."""
    both = (limits.limit, limits.group_limit)
    numbers = (number for limit in both for number in (limit.concurrency or 0, *limit._window))
    return " ".join(map(str, numbers)) + json.dumps([limit.rate for limit in both])


def unpack_limits(data: bytes | None) -> Limits | None:
    if data is None:
        return None
    numbers, bracket, rates = data.partition(b"[")
    limit, group_limit = (
        Limit(concurrency=int(concurrency) or None, rate=rate)
        for concurrency, rate in zip(numbers.split()[::3], json.loads(bracket + rates), strict=True)
    )
    return Limits(limit=limit, group_limit=group_limit)


def unpack_claimed(id: bytes, record: bytes, now: int) -> ClaimedJob:
    fields = record.split(b"\0", _SPLITS)
    try:
        _, attempt, _, ready_at, _, _, _, note, lane, enqueued_at, task, meta, payload = fields
        return ClaimedJob(
            id.decode(),
            task.decode(),
            payload,
            meta,
            int(attempt),
            _TOP_LANE - lane[0],
            lane[1:].decode(),
            int(enqueued_at),
            int(ready_at or enqueued_at),
            note.decode(),
        )
    except ValueError:
        return ClaimedJob(id.decode(), "", b"", b"", 1, 0, "", now, now, "")


def unpack_stored(id: str, found: Sequence[Any], *, bodies: bool) -> StoredJob | None:
    """None if the record is missing or its head is unreadable."""
    record, errors, progress, payload, result = found
    try:
        # A record whose body alone is damaged still tells where its job is.
        fields = [*(record or b"").split(b"\0", _SPLITS), b"", b"", b""]
        state, attempts, _, ready_at, started_at, finished_at, holder, _, lane = fields[:9]
        enqueued_at, task, meta, inline = fields[9:13]
        enqueued = int(enqueued_at) if enqueued_at.isdigit() else 0
        return StoredJob(
            id=id,
            task=task.decode(errors="replace"),
            state=_STATES[state],
            meta=meta,
            priority=_TOP_LANE - lane[0],
            group=lane[1:].decode(errors="replace"),
            attempts=int(attempts),
            enqueued_at=enqueued,
            ready_at=int(ready_at or enqueued),
            started_at=int(started_at) if started_at else None,
            finished_at=int(finished_at) if finished_at else None,
            worker=holder.partition(b":")[0].decode() if state == b"a" else None,
            progress=progress or b"",
            errors=_unpack_errors(errors or b""),
            payload=(payload or inline) if bodies else b"",
            result=result or b"",
        )
    except (ValueError, LookupError):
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


def unpack_schedule(id: bytes, value: bytes) -> StoredSchedule:
    revision, due_at, data = value.split(b" ", 2)
    return StoredSchedule(id.decode(), revision.decode(), int(due_at), data)


def unpack_register(name: str, group: str, now: int, value: bytes | None) -> Register:
    if value is None:
        return Register(name, group, now)
    revision, written_at, _, data = value.split(b"\0", 3)
    return Register(name, group, now, revision.decode(), int(written_at), data)


def id_in(state: State, entry: bytes) -> str:
    """The job's id in an entry of a state's index."""
    if state in ("waiting", "active"):
        entry = entry.rpartition(b"\0")[2]
    return (entry[12:] if state in ("waiting", "scheduled") else entry).decode()


def _unpack_errors(lines: bytes) -> tuple[AttemptError, ...]:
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

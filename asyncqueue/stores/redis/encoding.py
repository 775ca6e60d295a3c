"""Requests in the forms that the Lua takes; see lua/lib/.

Most are fields that each end in NUL, with empty for none. No name or JSON text has a NUL. A part
that may have one is framed instead: its length goes before it.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable
from typing import Any

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import JournalWrite, Trim
from asyncqueue.stores.contract.records import (
    Amendment,
    Exchange,
    Failure,
    Key,
    NewJob,
    Outcome,
    Suspension,
)
from asyncqueue.stores.contract.store import FAR_FUTURE
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.values.limits import Limits, window_of
from asyncqueue.values.model import FINISHED, AttemptError, State

CODES: dict[State, str] = {
    "waiting": "w",
    "scheduled": "s",
    "active": "a",
    "completed": "d",
    "failed": "f",
    "cancelled": "c",
}
INLINE = 2048
"""A larger payload is kept apart, so that changing a job's state never copies it. Its record then
holds `ELSEWHERE` and its size."""
ELSEWHERE = b"@"
TOP_LANE = 101
"""A lane's first byte is this less the priority."""
FIVE_DOUBLES = struct.Struct(">5d")

_EMPTY_FRAME = bytes(4)


def frame(*parts: bytes) -> bytes:
    return b"".join(len(part).to_bytes(4) + part for part in parts)


def has_options(job: NewJob) -> bool:
    return bool(
        job.delay
        or job.key
        or job.callback
        or job.sequence
        or job.owner
        or not (job.at is job.expires_in is job.expires_at is None)
    )


def pack_jobs(jobs: Iterable[NewJob]) -> list[bytes]:
    """Two strings for each job: a header, and its payload if that is kept apart.

    The header is: id, lane, the framed options, task, meta, and the payload or its stand-in.
    """
    packed: list[bytes] = []
    for job in jobs:
        large = len(job.payload) > INLINE
        header = b"%b\0%c%b\0%b%b\0%b\0%b" % (
            job.id.encode(),
            TOP_LANE - job.priority,
            job.group.encode(),
            frame(_pack_options(job)) if has_options(job) else _EMPTY_FRAME,
            job.task.encode(),
            job.meta,
            _stand_in(job.payload) if large else job.payload,
        )
        packed += (header, job.payload if large else b"")
    return packed


def pack_short_job(job: NewJob) -> tuple[bytes | str | int, ...] | None:
    """The arguments of short/add.lua; None for a job that it can't add."""
    is_timed = not (job.at is job.expires_in is job.expires_at is None)
    if is_timed or job.callback or job.sequence or job.owner or len(job.payload) > INLINE:
        return None
    lane = b"%c%b" % (TOP_LANE - job.priority, job.group.encode())
    body = b"%b\0%b\0%b" % (job.task.encode(), job.meta, job.payload)
    if job.key:
        return (job.id, lane, body, job.delay, _pack_place(job.task, job.group, job.key))
    return (job.id, lane, body, job.delay) if job.delay else (job.id, lane, body)


def is_plain(outcome: Outcome) -> bool:
    return outcome.verdict == "complete" and not (
        outcome.error or outcome.refund or outcome.followups
    )


def is_still_running(outcome: Outcome) -> bool:
    return outcome.still_running and outcome.verdict in ("fail", "cancel")


def pack_outcome(outcome: Outcome) -> bytes:
    """id, token, verdict, keep, waited, note, the framed details of all but a plain completion,
    and the result."""
    keep = "" if outcome.keep is None else outcome.keep
    head = f"{outcome.id}\0{outcome.token}\0{outcome.verdict}\0{keep}\0{outcome.waited}\0"
    details = _EMPTY_FRAME if is_plain(outcome) else frame(_pack_details(outcome))
    return b"%b\0%b%b" % ((head + outcome.note).encode(), details, outcome.result)


def pack_request(request: Exchange) -> str:
    """The parts that most exchanges lack."""
    rest: dict[str, Any] = {}
    if presence := request.presence:
        rest["presence"] = {"ttl": presence.ttl, "info": presence.info.decode()}
    if request.leaving:
        rest["leaving"] = True
    if request.fills or request.wanted:
        fills = [
            {
                "task": fill.task,
                "priority_byte": TOP_LANE - fill.priority,
                "group": fill.group,
                "attempts": fill.attempts,
                "count": fill.count,
            }
            for fill in request.fills
        ]
        rest["picks"] = {"fills": fills, "wanted": list(request.wanted)}
    return json.dumps(rest) if rest else ""


def pack_failure(failure: Failure | AttemptError) -> str:
    return json.dumps([failure.type, failure.message, failure.traceback], separators=(",", ":"))


def pack_limits(limits: Limits) -> str:
    """Six numbers for the Lua, and the rates as they were written."""
    both = (limits.limit, limits.group_limit)
    numbers = (number for limit in both for number in (limit.concurrency or 0, *window_of(limit)))
    return " ".join(map(str, numbers)) + json.dumps([limit.rate for limit in both])


def pack_journal_write(write: JournalWrite) -> bytes:
    """Job, topic, token and kind. A trim then has its position, and an append its options."""
    address = _fields(write.job, write.topic, write.token)
    if isinstance(write, Trim):
        return address + _fields("trim", write.before)
    finished_too = "1" if write.finished_too else None
    options = _fields(write.id, finished_too, write.limit, write.unless, write.at, write.order)
    return b"%bappend\0%b%b" % (address, options, write.data)


def pack_change(change: Change) -> tuple[str | bytes | int, ...]:
    """The arguments of change.lua."""
    return (
        change.action,
        CODES[change.only] if change.only else "",
        "" if change.keep is None else change.keep,
        change.request,
        "" if change.before is None else change.before,
        "" if change.owner is None else f"={change.owner}",
        change.task or "",
        frame(*map(pack_journal_write, change.journal)),
        *change.ids,
    )


def pack_amendment(amendment: Amendment) -> tuple[str | bytes, ...]:
    """The seven arguments that amend.lua takes for a job."""
    payload, in_record, apart = amendment.payload, b"", b""
    if payload is not None:
        apart = payload if len(payload) > INLINE else b""
        in_record = b"=" + (_stand_in(apart) if apart else payload)
    changes = ("" if each is None else f"={each}" for each in (amendment.note, amendment.attempts))
    spent = b"\0".join(amendment.spent_callbacks)
    return (amendment.id, amendment.token, *changes, in_record, apart, spent)


def pack_copy(copy: JobCopy) -> tuple[bytes, ...]:
    """The six arguments that lua/lib/copies.lua takes for a job."""
    job, large = copy.job, len(copy.job.payload) > INLINE
    ready_at = job.ready_at
    was_held = job.behind_key or job.behind_sequence
    if was_held and ready_at >= FAR_FUTURE:
        ready_at = job.enqueued_at
    record = b"%b%c%b%b\0%b" % (
        _fields(
            CODES["waiting" if job.state == "active" else job.state],
            job.attempts,
            "0" * 12,  # an unfinished job gets its position as it is put in an index
            ready_at,
            job.started_at,
            (job.finished_at or 0) if job.state in FINISHED else None,
            None,
            copy.note,
        ),
        TOP_LANE - job.priority,
        _fields(job.group, job.enqueued_at, job.task),
        job.meta,
        _stand_in(job.payload) if large else job.payload,
    )
    errors = "".join(
        f"{error.attempt} {round(error.at.timestamp() * 1000)} {pack_failure(error)}\n"
        for error in reversed(job.errors)
    )
    rest: dict[str, Any] = {
        "id": job.id,
        "keep_until": copy.keep_until,
        "expires_at": job.expires_at,
        "is_first": copy.owns_key or job.blocks_sequence,
        "was_held": was_held,
        "suspension": copy.suspension and _pack_suspension(copy.suspension).decode(),
        "callbacks": b"\0".join(copy.callbacks).decode(),
        "owner": job.owner,
        "successor": job.superseded_by,
    }
    key = copy.key or (Key(job.key) if job.key else None)
    rest["place"] = _pack_place(job.task, job.group, key, job.sequence or "").decode() or None
    given = json.dumps({name: value for name, value in rest.items() if value is not None})
    payload = job.payload if large else b""
    return record, payload, job.result, errors.encode(), job.progress, given.encode()


def _fields(*values: str | int | None) -> bytes:
    return "".join(["\0" if value is None else f"{value}\0" for value in values]).encode()


def _stand_in(payload: bytes) -> bytes:
    return b"%b%d" % (ELSEWHERE, len(payload))


def _pack_place(task: str, group: str, key: Key | None, sequence: str = "") -> bytes:
    """A job's place before it has joined its line, or empty; see lua/lib/lines.lua."""
    if key:
        return _fields(task, group, key.name, "", key.debounce, key.max_wait, key.throttle, "", "")
    return _fields("", "", sequence, *[""] * 6) if sequence else b""


def _pack_options(job: NewJob) -> bytes:
    times = _fields(job.delay, job.at, job.expires_in, job.expires_at)
    place = _pack_place(job.task, job.group, job.key, job.sequence)
    return b"%b%b\0%b\0%b" % (times, job.callback, job.owner.encode(), place)


def _pack_suspension(suspension: Suspension) -> bytes:
    wants = (part for want in suspension.wants.items() for part in want)
    return suspension.reason + b"\0" + _fields(*wants)


def _pack_details(outcome: Outcome) -> bytes:
    suspension = outcome.suspension
    until = suspension.until if suspension else 0
    return _fields(
        "1" if is_still_running(outcome) else None,
        pack_failure(outcome.error) if outcome.error else None,
        "1" if outcome.refund else None,
        "1" if outcome.resumes else None,
        "1" if outcome.unstarted else None,
        outcome.delay,
        outcome.offset,
        outcome.hold if outcome.verdict == "retry" else None,
        FAR_FUTURE if until is None else until,
    ) + frame(
        _pack_suspension(suspension) if suspension else b"", frame(*pack_jobs(outcome.followups))
    )

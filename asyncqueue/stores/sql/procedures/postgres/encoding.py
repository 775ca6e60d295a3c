"""What the routines take and answer.

A request is a JSON object, without the fields that are unset, and an array of blobs. In the JSON, a
blob is its number, from 1.
"""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import astuple
from itertools import islice
from typing import Any

from pydantic_core import from_json

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import (
    Append,
    Ending,
    Entry,
    JournalPage,
    JournalWrite,
)
from asyncqueue.stores.contract.records import (
    Added,
    Amendment,
    ClaimedJob,
    Exchange,
    ExchangeResult,
    Failure,
    IdTaken,
    NewJob,
    Outcome,
    ScheduleWrite,
)
from asyncqueue.stores.sql.dialects.base import Row
from asyncqueue.stores.sql.procedures.routines import only_completes
from asyncqueue.stores.sql.schema.encoding import pack

Fields = dict[str, Any]


def given(**fields: Any) -> Fields:
    """Those fields that are neither None nor False."""
    return {name: v for name, v in fields.items() if v is not None and v is not False}


class Request:
    def __init__(self, **fields: Any) -> None:
        self.fields = given(**fields)
        self.blobs: list[bytes] = []
        self.columns: Sequence[Sequence[Any]] = ()
        """Further arguments, for a verb whose JSON would cost too much."""
        self.jobs = 0
        """How many jobs it adds or settles."""

    def set(self, **fields: Any) -> Request:
        self.fields |= given(**fields)
        return self

    def blob(self, data: bytes | None) -> int | None:
        if data is None:
            return None
        self.blobs.append(data)
        return len(self.blobs)

    def new_jobs(self, jobs: Sequence[NewJob]) -> list[Fields]:
        self.jobs += len(jobs)
        return [self._new_job(job) for job in jobs]

    def _new_job(self, job: NewJob) -> Fields:
        fields = {"id": job.id, "task": job.task, "blob": len(self.blobs) + 1}
        self.blobs += job.meta, job.payload
        if job.priority or job.group:
            fields |= {"tier": -job.priority, "grp": job.group}
        if job.at is not None:
            fields["at"] = job.at
        elif job.delay > 0:
            fields["delay"] = job.delay
        if job.expires_in is not None or job.expires_at is not None:
            fields |= given(expires_in=job.expires_in, expires_at=job.expires_at)
        if key := job.key:
            fields |= given(
                key=key.name, debounce=key.debounce, max_wait=key.max_wait, throttle=key.throttle
            )
        if job.sequence:
            fields["sequence"] = job.sequence
        if job.owner or job.callback:
            fields |= given(owner=job.owner or None, callback=job.callback.decode() or None)
        return fields

    def journal_write(self, write: JournalWrite) -> Fields:
        fields = given(job=write.job, topic=write.topic, token=write.token)
        if not isinstance(write, Append):
            return fields | given(before=write.before)
        return fields | given(
            id=write.id,
            blob=self.blob(write.data),
            finished_too=write.finished_too,
            most=write.limit,
            unless=write.unless,
            at=write.at,
            ordinal=write.order,
        )

    def amendment(self, amendment: Amendment) -> Fields:
        return given(
            id=amendment.id,
            token=amendment.token,
            note=amendment.note,
            attempts=amendment.attempts,
            payload=self.blob(amendment.payload),
            spent=[each.decode() for each in amendment.spent_callbacks] or None,
        )

    def schedule_write(self, write: ScheduleWrite) -> Fields:
        fields = given(id=write.id, expect=write.expect, jobs_to_add=self.new_jobs(write.jobs))
        if kept := write.schedule:
            fields |= given(revision=kept.revision, due_at=kept.due_at, data=self.blob(kept.data))
        return fields

    def outcome(self, outcome: Outcome) -> Fields:
        delay = outcome.delay if outcome.verdict == "retry" and outcome.delay > 0 else None
        fields = given(
            verdict=outcome.verdict,
            note=outcome.note,
            error=outcome.error and pack(astuple(outcome.error)).decode(),
            delay=delay,
            hold=delay and outcome.hold,
            offset=outcome.offset,
            refund=outcome.refund,
            resumes=outcome.resumes,
            unstarted=outcome.unstarted,
            still_running=outcome.still_running,
            followups=self.new_jobs(outcome.followups),
        )
        if outcome.verdict == "suspend" and (wait := outcome.suspension):
            reason = b64encode(wait.reason).decode()
            fields |= given(wants=pack(dict(wait.wants)).decode(), until=wait.until, reason=reason)
        return fields


def added(answers: Sequence[Any]) -> list[Added]:
    return [IdTaken(each["task"]) if isinstance(each, dict) else each for each in answers]


def appending(writes: Sequence[JournalWrite]) -> Request:
    request, encoded = Request(), []
    starts: list[NewJob] = []
    for write in writes:
        encoded.append(request.journal_write(write))
        if isinstance(write, Append) and write.start:
            encoded[-1]["start"] = len(starts)
            starts.append(write.start)
    if starts:
        request.set(starts=request.new_jobs(starts))
    elif all(write.token is not None for write in writes):
        request.set(holders=list({write.job for write in writes}))
    return request.set(writes=encoded)


def changing(change: Change) -> Request:
    request = Request(action=change.action, ids=list(change.ids), keep=change.keep)
    request.set(only=change.only, before=change.before, owner=change.owner, task=change.task)
    journal = [request.journal_write(each) for each in change.journal]
    return request.set(request=change.request or None, journal=journal or None)


def exchanging(exchange: Exchange) -> Request:
    outcomes = exchange.outcomes
    request = Request(
        worker=exchange.worker,
        number=exchange.number,
        count=int(exchange.count),
        lease=exchange.lease,
        leaving=exchange.leaving,
        replay=exchange.replay,
        wanted=list(exchange.wanted) or None,
    )
    request.jobs = len(outcomes)
    request.columns = (
        [each.id for each in outcomes],
        [each.token for each in outcomes],
        [each.result for each in outcomes],
        [each.keep for each in outcomes],
        [each.waited for each in outcomes],
    )
    if details := {o.id: request.outcome(o) for o in outcomes if not only_completes(o)}:
        request.set(outcomes=details)
    if presence := exchange.presence:
        request.set(ttl=presence.ttl, info=request.blob(presence.info))
    if exchange.fills:
        fills = [
            given(task=f.task, tier=-f.priority, grp=f.group, attempts=f.attempts, most=f.count)
            for f in exchange.fills
        ]
        request.set(fills=fills)
    return request


def exchange_result(row: Row) -> ExchangeResult:
    answer, _, *columns, notes, in_batch = row
    result = ExchangeResult(**given(**from_json(answer)))
    if notes:
        notes = [note.decode(errors="replace") if note else "" for note in notes]
        result.jobs = list(map(ClaimedJob, *columns, notes, map(bool, in_batch)))
    return result


def journal_pages(row: Row) -> tuple[int, list[JournalPage]]:
    answer, _, *columns = row
    read, entries = from_json(answer), map(Entry, *[column or () for column in columns])
    return read["now"], [
        JournalPage(list(islice(entries, size)), total, first, state)
        for total, first, state, size in read["pages"]
    ]


def endings(row: Row) -> list[Ending]:
    *columns, errors = (column or () for column in row[2:])
    return list(map(Ending, *columns, map(_failure, errors)))


def _failure(packed: bytes | None) -> Failure | None:
    try:
        return Failure(*json.loads(packed)) if packed else None
    except (ValueError, TypeError):  # the job's errors were garbled
        return None

"""Admitting keyed jobs: each becomes its key's pending job, or is merged into that."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from asyncqueue.stores.contract.store import SUPERSEDED
from asyncqueue.stores.sql.schema.encoding import blob, unpack_callbacks
from asyncqueue.stores.sql.schema.rows import BY_SEQ, Arrival, JobRow
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs import finding, outbox, receipts
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.stores.sql.verbs.sequences import Sequences


@dataclass(slots=True, eq=False)
class ArrivingJob(JobRow):
    """A job in the inbox, with what only its admission needs."""

    arrival: int | None = None
    debounce: int | None = None
    max_wait: int | None = None


class Merger:
    def __init__(self, locked: LockedQueue, keys: Sequences, earlier: dict[str, str]) -> None:
        """`earlier` has the ids that were merged before, and have now been sent again."""
        self.callbacks: list[tuple[str, bytes]] = []
        """The callbacks of merged jobs, with the ids of the jobs that are to have them."""
        self._locked = locked
        self._keys = keys
        self._earlier = earlier
        self._merged: list[ArrivingJob] = []
        self._latest: dict[JobRow, JobRow] = {}
        """For each pending job, the last job that was merged into it."""

    def admit(self, job: ArrivingJob) -> None:
        pending = self._keys.pending(job)
        if job.id in self._earlier:
            self._drop(job, self._earlier[job.id])
        elif pending and not pending.has_expired(self._locked.now):
            self._drop(job, pending.id)
            self._merge(job, pending)
        else:
            if pending:
                self._locked.expire(pending)
                self._keys.leave(pending)
            self._make_pending(job)

    def _drop(self, job: ArrivingJob, into: str) -> None:
        self._merged.append(job)
        self._locked.merged[job.id] = into
        self.callbacks += [(into, callback) for callback in unpack_callbacks(job.callbacks)]

    def _make_pending(self, job: ArrivingJob) -> None:
        locked, keys = self._locked, self._keys
        running = keys.running(job)
        if running and running.keep_later is not None:
            supersede(locked, running, job)
            keys.leave(running)
        locked.set_deadline(job, job.start_by)
        keys.join(job)
        keys.set_due(job, self._due(job, job))

    def _due(self, job: ArrivingJob, pending: JobRow) -> int:
        if job.debounce is None:
            due = min(job.ready_at, pending.ready_at)
        else:
            longest = NEVER if job.max_wait is None else pending.enqueued_at + job.max_wait
            due = max(job.ready_at, min(job.enqueued_at + job.debounce, longest))
        started_at = self._keys.last_start(job)
        return max(due, started_at + job.throttle) if job.throttle and started_at else due

    def _merge(self, job: ArrivingJob, pending: JobRow) -> None:
        locked = self._locked
        self._latest[pending] = job
        start_by = None
        if job.start_by is not None and pending.start_by is not None:
            start_by = max(job.start_by, pending.start_by)
        owner = job.owner if job.owner == pending.owner else None
        locked.update(pending, start_by=start_by, owner=owner, throttle=job.throttle)
        locked.writes.update(pending.seq, {"debounce": job.debounce, "max_wait": job.max_wait})
        locked.set_deadline(pending, start_by)
        locked.report_change(pending)
        due = self._due(job, pending)
        if job.tier < pending.tier:
            locked.writes.update(
                pending.seq, {**locked.withdraw(pending), "entered_at": locked.now}
            )
            locked.update(pending, tier=job.tier)
            self._keys.set_due(pending, due)
        # A job that is waiting, and is still due, keeps its place in the lane.
        elif due != pending.ready_at and (pending.state != "waiting" or due > locked.now):
            self._keys.set_due(pending, due)

    async def save(self) -> None:
        locked = self._locked
        if not self._merged:
            return
        await self._copy_arguments()
        locked.delete(self._merged, silently=True)
        answers: defaultdict[receipts.Kind, dict[str, str]] = defaultdict(dict)
        for job in self._merged:
            if job.id not in self._earlier:
                kind: receipts.Kind = "alias" if job.arrival == Arrival.FROM_CALLER else "merged"
                answers[kind][job.id] = locked.merged[job.id]
        for kind, each in answers.items():
            receipts.write(locked, kind, each)

    async def _copy_arguments(self) -> None:
        locked = self._locked
        if not self._latest:
            return
        sql = f"SELECT seq, COALESCE(first_meta, meta) FROM {BY_SEQ}"
        first_metas = dict(await locked.fetch(sql, seqs=[job.seq for job in self._latest]))
        ids = [job.id for job in self._latest.values()]
        rows = await finding.read(locked.db, locked.key, ids, finding.PAYLOAD)
        for pending, job in self._latest.items():
            arguments = {
                "first_meta": blob(first_metas[pending.seq]),
                "meta": blob(rows[job.id].meta),
                "payload": blob(rows[job.id].payload),
            }
            locked.writes.update(pending.seq, arguments)


def supersede(locked: LockedQueue, job: JobRow, successor: JobRow, **columns: Any) -> None:
    """Cancel a key's running job, which is between attempts, in favour of its pending one."""
    if job.callbacks:
        outbox.give_callbacks(locked, successor, unpack_callbacks(job.callbacks))
        locked.update(job, callbacks=None)
        if successor.owner != job.owner:
            locked.update(successor, owner=None)
    locked.add_error(job, SUPERSEDED)
    columns |= {"requeued_by": None, "passed_at": None, "superseded_by": successor.id}
    locked.finish(job, "cancelled", None if job.keep_later == NEVER else job.keep_later, **columns)

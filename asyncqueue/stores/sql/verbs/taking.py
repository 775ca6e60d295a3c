"""Locking the jobs that an exchange takes, and taking batch items and wanted jobs out of turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from asyncqueue.stores.contract.records import ClaimedJob, Exchange, ExchangeResult, Fill
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES, FILL_LOOKAHEAD
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.rows import BY_SEQ, LANE, JobRow, columns
from asyncqueue.stores.sql.verbs import finding
from asyncqueue.stores.sql.verbs.limits import LimitChecks
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

READ_AHEAD = 32 << 10
"""A larger payload is read only once its job is taken."""
CLAIM_BYTES = 4 * BATCH_BYTES
"""A claim stops once such payloads pass this size, so that no answer outlasts its deadline."""


@dataclass(slots=True, eq=False)
class Candidate(JobRow):
    """A job with what it takes to hand it to a worker."""

    meta: bytes | None = None
    note: bytes | None = None
    requeued_by: str | None = None
    requeue_offset: int = 0
    passed_at: int | None = None
    payload: bytes | None = None
    payload_size: int | None = None


CANDIDATE = columns(
    Candidate,
    payload=f"CASE WHEN LENGTH(payload) <= {READ_AHEAD} THEN payload END",
    payload_size="LENGTH(payload)",
)
_BATCH_ITEMS = (
    f"SELECT seq FROM (SELECT seq, pos, task, attempts FROM {LANE} ORDER BY pos "
    f"LIMIT {FILL_LOOKAHEAD}) AS front WHERE task = :task AND attempts = :attempts "
    "ORDER BY pos LIMIT :most"
)


class Taker:
    """Puts jobs in the answer to one exchange."""

    def __init__(self, locked: LockedQueue, request: Exchange, answer: ExchangeResult) -> None:
        self.seqs: list[int] = []
        self.checks = LimitChecks.of_queue(locked)
        self._locked = locked
        self._answer = answer
        self._token = request.token
        self._locked_until = locked.now + request.lease
        self._large: dict[int, tuple[ClaimedJob, int]] = {}
        self._large_bytes = 0
        self._expired = 0

    @property
    def exhausted(self) -> bool:
        """Whether this exchange has done all the work that one may."""
        return self._large_bytes >= CLAIM_BYTES or self._expired >= BATCH

    def take(self, job: Candidate, *, in_batch: bool = False) -> bool:
        """Lock a waiting job, or cancel it if it turns out to have expired."""
        locked, now = self._locked, self._locked.now
        locked.adopt(job)
        if job.has_expired(now):
            locked.expire(job)
            self._expired += 1
            return False
        if job.key_name is not None:
            locked.update(job, key_started_at=job.key_started_at or now, keep_later=None)
        job.attempts += 1
        changed = {
            "state_at": now,
            "started_at": now,
            "pos": locked.tick(),
            "attempts": job.attempts,
            "locked_by": self._token,
            "locked_until": self._locked_until,
        }
        if job.requeued_by is not None:
            locked.writes.update(job.seq, {"requeued_by": None, "passed_at": None})
        if in_batch:
            changed["in_batch"] = job.in_batch = 1
            locked.count("batch_items", 1)
        else:
            self.checks.queue.started += 1
            self.checks.of(job.grp).started += 1
        locked.move(job, "active", changed)
        self._hand_out(job)
        return True

    def _hand_out(self, job: Candidate) -> None:
        claimed = ClaimedJob(
            job.id,
            job.task or "",
            blob(job.payload),
            blob(job.meta),
            job.attempts,
            -job.tier,
            job.grp,
            job.enqueued_at,
            job.ready_at,
            blob(job.note).decode(errors="replace") if job.note else "",
            bool(job.in_batch),
        )
        self._answer.jobs.append(claimed)
        self.seqs.append(job.seq)
        if job.payload is None and job.payload_size:
            self._large[job.seq] = claimed, job.payload_size
            self._large_bytes += job.payload_size

    async def take_again(self, seqs: Sequence[int]) -> None:
        """Hand out, with fresh leases, those of an earlier answer's jobs that are still held."""
        for job in await self._read(seqs):
            if job.locked_by == self._token:
                self._locked.set_deadline(job, self._locked_until)
                self._hand_out(job)

    async def fill(self, fill: Fill) -> None:
        locked = self._locked
        await self.checks.load([fill.group])
        if self.checks.of(fill.group).held or fill.count <= 0:
            return
        await locked.lanes.load([fill.group])
        lane = locked.lanes.edit(-fill.priority, fill.group)
        where = {"tier": lane.tier, "grp": lane.grp, "head": lane.head}
        left = fill.count
        # Jobs that have expired are cancelled instead of taken, and then others are looked for.
        while left and lane.size > 0 and not self.exhausted:
            expired = self._expired
            rows = await locked.fetch(
                _BATCH_ITEMS, task=fill.task, attempts=fill.attempts, most=left, **where
            )
            for job in await self._read([seq for (seq,) in rows], " FOR UPDATE SKIP LOCKED"):
                if not self.exhausted:
                    left -= self.take(job, in_batch=True)
            await locked.flush()
            if expired == self._expired:
                break

    async def take_wanted(self, ids: Sequence[str]) -> None:
        locked, checks = self._locked, self.checks
        found = await locked.jobs(ids)
        waiting = [found[name] for name in dict.fromkeys(ids) if name in found]
        waiting = [job for job in waiting if job.state == "waiting"]
        await locked.lanes.load(job.grp for job in waiting)
        await checks.load(job.grp for job in waiting)
        for job in await self._read([job.seq for job in waiting], " FOR UPDATE SKIP LOCKED"):
            own, group = checks.queue, checks.of(job.grp)
            if (own.out_of_slots or group.out_of_slots) and not group.held:
                self._answer.held_back.append(job.id)
            elif own.room > 0 and group.room > 0 and not self.exhausted:
                self.take(job)
        await locked.flush()

    async def _read(self, seqs: Sequence[int], locking: str = "") -> list[Candidate]:
        if not seqs:
            return []
        rows = await self._locked.fetch(f"SELECT {CANDIDATE} FROM {BY_SEQ}{locking}", seqs=seqs)
        jobs = {job.seq: job for job in (Candidate(*row) for row in rows)}
        return [jobs[seq] for seq in seqs if seq in jobs]

    async def save(self) -> None:
        locked = self._locked
        self.checks.save(locked)
        if self.seqs:
            locked.row.next_expiry = min(locked.row.next_expiry, self._locked_until)
        for seqs in finding.capped((seq, size) for seq, (_, size) in self._large.items()):
            for seq, payload in await locked.fetch(f"SELECT seq, payload FROM {BY_SEQ}", seqs=seqs):
                claimed, _ = self._large[seq]
                claimed.payload = blob(payload)

"""Taking jobs from the lanes in turn."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import chain

from asyncqueue.stores.contract.records import ClaimedJob, Exchange, ExchangeResult
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES, PASS_OVER_COUNT, PASS_OVER_TIME
from asyncqueue.stores.sql.dialects.base import Row
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.rows import LANE, JobRow, Lane
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs.limits import LimitCheck, LimitChecks
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

READ_AHEAD = 32 << 10
"""A larger payload is read only once its job is taken."""
CLAIM_BYTES = 4 * BATCH_BYTES
"""A claim stops once such payloads pass this size, so that no answer outlasts its deadline."""

_AFTER_PAYLOAD = "meta, attempts, tier, grp, enqueued_at, ready_at, note"
BODY = f"seq, id, task, payload, {_AFTER_PAYLOAD}"
# The last column is where the lane really starts, which may be at a row that somebody has locked.
_FRONT = (
    f"SELECT seq, id, task, CASE WHEN LENGTH(payload) <= {READ_AHEAD} THEN payload END, "
    f"{_AFTER_PAYLOAD}, pos, requeued_by, requeue_offset, passed_at, LENGTH(payload), "
    f"(SELECT pos FROM {LANE} ORDER BY pos LIMIT 1) AS lowest FROM {LANE} "
    "ORDER BY pos LIMIT :most FOR UPDATE SKIP LOCKED"
)
_OPEN_LANES = (
    "SELECT tier, grp, size, head, turn FROM {lanes@rotation} "
    "WHERE queue_key = :key AND blocked_until IS NULL ORDER BY tier, turn LIMIT :most OFFSET :skip"
)
LOCKED_ROW_RETRY = 1_000


def claimed(row: Row, attempt: int) -> ClaimedJob:
    """A job from a row that starts with the columns of `BODY`."""
    note = blob(row[10]).decode(errors="replace") if row[10] else ""
    payload, meta = blob(row[3]), blob(row[4])
    return ClaimedJob(
        row[1], row[2] or "", payload, meta, attempt, -row[6], row[7], row[8], row[9], note
    )


@dataclass(slots=True)
class _Reader:
    """A lane in the rotation, and the jobs read ahead from its front."""

    lane: Lane
    check: LimitCheck
    position: int
    rows: deque[Row] = field(default_factory=deque)
    read: int = 0
    dry: bool = False
    """The last read came short."""


class Claimer:
    """One claim. It plays the rotation in memory, and reads lanes and jobs a batch at a time."""

    def __init__(
        self, locked: LockedQueue, request: Exchange, answer: ExchangeResult, *, alone: bool
    ) -> None:
        self.seqs: list[int] = []
        self.look_again_at = NEVER
        self._locked = locked
        self._request = request
        self._token = request.token
        self._answer = answer
        self._alone = alone
        self._checks = LimitChecks(locked)
        self._wanted = 0
        # The rotation is the lanes not yet served, in stored order, and then those served.
        self._unserved: deque[_Reader] = deque()
        self._served: deque[_Reader] = deque()
        self._lanes_read = 0
        self._all_lanes_read = False
        self._passed: list[tuple[JobRow, int]] = []
        self._passed_anew = False
        self._large: dict[int, ClaimedJob] = {}
        self._large_bytes = 0

    async def run(self, count: int) -> None:
        locked, check = self._locked, self._checks.queue
        self._wanted = max(0, min(count, check.room))
        more = check.room > 0
        while more:
            if not self._unserved and not self._all_lanes_read:
                if self._lanes_read > 2 * BATCH:
                    break
                await self._read_lanes()
            elif not self._unserved and not self._served:
                more = False
            elif not self._wanted or self._large_bytes >= CLAIM_BYTES:
                break
            elif len(self._passed) == PASS_OVER_COUNT:
                # Meeting only the same jobs again is no reason to set_nowait back.
                more = self._passed_anew
                break
            else:
                await self._serve_next()
        if check.room <= 0:
            more = False
            if locked.row.waiting:
                self.look_again_at = min(self.look_again_at, check.reopens_at())
        self._answer.more |= more
        self._checks.save()
        if self._large:
            sql = "SELECT seq, payload FROM {jobs@seq} WHERE seq IN :seqs"
            for seq, payload in await locked.fetch(sql, seqs=list(self._large)):
                self._large[seq].payload = blob(payload)
        if self.seqs:
            locked.row.next_expiry = min(locked.row.next_expiry, locked.now + self._request.lease)
        wake = locked.wake or self._passed_anew
        for job, offset in self._passed:
            await locked.requeue(job, offset)
        # Two workers must not keep waking each other over jobs that both have seen.
        locked.wake = wake

    async def _read_lanes(self) -> None:
        # Pages double, in case the lanes turn out to be blocked.
        most = min(max(self._wanted + 1, self._lanes_read), BATCH + 1)
        rows = await self._locked.fetch(_OPEN_LANES, most=most, skip=self._lanes_read)
        self._lanes_read += len(rows)
        self._all_lanes_read = len(rows) < most
        await self._checks.load(row[1] for row in rows)
        for row in rows:
            lane = Lane(*row)
            self._locked.adopt(lane)
            reader = _Reader(lane, self._checks.of(lane.grp), lane.head)
            if self._stays_open(reader):
                self._unserved.append(reader)

    def _stays_open(self, reader: _Reader) -> bool:
        """Whether a lane belongs in the rotation. One at its group's limit is blocked here."""
        if reader.lane.size <= 0:
            return False
        if reader.check.room > 0:
            return True
        locked, until = self._locked, reader.check.reopens_at()
        locked.lane(reader.lane.tier, reader.lane.grp).blocked_until = until
        if until < locked.row.next_reopening:
            locked.row.next_reopening = until
            locked.wake = True
        return False

    async def _serve_next(self) -> None:
        unserved, served = self._unserved, self._served
        fresh = unserved and (not served or unserved[0].lane.tier == served[0].lane.tier)
        line = unserved if fresh else served
        reader = line[0]
        if not self._stays_open(reader):
            line.popleft()
        elif reader.rows:
            taken = self._take(reader, reader.rows.popleft())
            line.popleft()
            if taken:
                reader.lane.turn = self._locked.tick()
            if self._stays_open(reader):
                served.append(reader) if taken else line.appendleft(reader)
        elif reader.dry:
            await self._recount(line.popleft())
        else:
            await self._read_jobs(reader.lane.tier)

    async def _read_jobs(self, tier: int) -> None:
        """Read ahead each lane's share of the jobs still wanted."""
        locked = self._locked
        ring = [each for each in chain(self._unserved, self._served) if each.lane.tier == tier]
        share, extra = divmod(self._wanted, len(ring))
        asked: dict[str, tuple[_Reader, int]] = {}
        statements = []
        for place, reader in enumerate(ring):
            lane = reader.lane
            most = min(share + (place < extra), lane.size, reader.check.room) - len(reader.rows)
            if most > 0 and not reader.dry:
                asked[lane.grp] = reader, reader.read + most
                where = {"key": locked.key, "tier": tier, "grp": lane.grp, "head": reader.position}
                statements.append(locked.db.dialect.bind(_FRONT, {**where, "most": most}))
        for row in await locked.db.query_all(statements):
            reader = asked[row[7]][0]
            if not reader.read:
                reader.lane.head = min(row[11], row[16])
            reader.rows.append(row)
            reader.read += 1
            reader.position = row[11] + 1
        for reader, expected in asked.values():
            reader.dry = reader.read < expected

    async def _recount(self, reader: _Reader) -> None:
        """A lane has fewer jobs than it should: somebody else has locked or deleted its rows."""
        locked = self._locked
        lane = locked.lane(reader.lane.tier, reader.lane.grp)
        sql = f"SELECT COUNT(*) FROM {LANE}"
        [(stored,)] = await locked.fetch(sql, tier=lane.tier, grp=lane.grp, head=lane.head)
        locked.count("waiting", stored - reader.read - lane.size)
        lane.size = stored - reader.read
        if lane.size:
            self.look_again_at = min(self.look_again_at, locked.now + LOCKED_ROW_RETRY)

    def _take(self, reader: _Reader, row: Row) -> bool:
        locked, now = self._locked, self._locked.now
        job = JobRow(row[0], row[1], "waiting", row[6], row[7], row[5] + 1, None)
        if row[12] is not None:
            if self._pass_over(job, row):
                return False
            locked.writes.update(job.seq, {"requeued_by": None, "passed_at": None})
        columns = {
            "state_at": now,
            "started_at": now,
            "pos": locked.tick(),
            "attempts": job.attempts,
            "token": self._token,
            "locked_until": now + self._request.lease,
        }
        locked.move(job, "active", columns)
        self._answer.jobs.append(claimed(row, job.attempts))
        self.seqs.append(job.seq)
        if row[3] is None and row[15]:
            self._large[job.seq] = self._answer.jobs[-1]
            self._large_bytes += row[15]
        self._wanted -= 1
        self._checks.queue.started += 1
        reader.check.started += 1
        return True

    def _pass_over(self, job: JobRow, row: Row) -> bool:
        locked = self._locked
        requeued_by, offset, passed_at = row[12:15]
        since = locked.now if passed_at is None else passed_at
        until = since + PASS_OVER_TIME
        if self._alone or requeued_by != self._request.worker or until <= locked.now:
            return False
        self._passed_anew |= passed_at is None
        self.look_again_at = min(self.look_again_at, until)
        # Without a position it isn't counted among the jobs that others are put back behind.
        locked.withdraw(job)
        locked.writes.update(job.seq, {"pos": None, "passed_at": since})
        self._passed.append((job, offset))
        return True

"""Taking jobs from the lanes in turn."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import chain

from asyncqueue.stores.contract.store import BATCH, PASS_OVER_COUNT, PASS_OVER_TIME
from asyncqueue.stores.sql.schema.rows import LANE, Lane
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs.limits import LimitCheck, block
from asyncqueue.stores.sql.verbs.locked_queue import LOCKED_ROW_RETRY, LockedQueue
from asyncqueue.stores.sql.verbs.taking import CANDIDATE, Candidate, Taker

# The first column is where the lane really starts, which may be at a row that somebody has locked.
_FRONT = (
    f"SELECT (SELECT pos FROM {LANE} ORDER BY pos LIMIT 1) AS lowest, {CANDIDATE} FROM {LANE} "
    "ORDER BY pos LIMIT :most FOR UPDATE SKIP LOCKED"
)


@dataclass(slots=True)
class _Reader:
    """A lane in the rotation, and the jobs read ahead from its front."""

    lane: Lane
    check: LimitCheck
    position: int
    jobs: deque[Candidate] = field(default_factory=deque)
    read: int = 0
    dry: bool = False
    """The last read returned fewer jobs than it asked for."""


class Claimer:
    """One claim. It plays the rotation in memory, and reads lanes and jobs a batch at a time."""

    def __init__(self, locked: LockedQueue, taker: Taker, worker: str, *, alone: bool) -> None:
        self.look_again_at = NEVER
        self._locked = locked
        self._taker = taker
        self._worker = worker
        self._alone = alone
        self._wanted = 0
        # The rotation is the lanes not yet served, in stored order, and then those served.
        self._unserved: deque[_Reader] = deque()
        self._served: deque[_Reader] = deque()
        self._lanes_read = 0
        self._all_lanes_read = False
        self._passed: list[Candidate] = []
        self._passed_anew = False

    async def run(self, count: int) -> bool:
        """Take up to `count` jobs, and say whether another claim right now might get one."""
        locked, check = self._locked, self._taker.checks.queue
        self._wanted = max(0, min(count, check.room))
        more = check.room > 0
        while more:
            if not self._unserved and not self._all_lanes_read:
                if self._lanes_read > 2 * BATCH:
                    break
                await self._read_lanes()
            elif not self._unserved and not self._served:
                more = False
            elif not self._wanted or self._taker.exhausted:
                break
            elif len(self._passed) == PASS_OVER_COUNT:
                # Another claim would only meet these same jobs, unless some were new to this one.
                more = self._passed_anew
                break
            else:
                await self._serve_next()
        if check.room <= 0:
            more = False
            if locked.row.waiting:
                self.look_again_at = min(self.look_again_at, check.reopens_at())
        wake = locked.wake or self._passed_anew
        for job in self._passed:
            await locked.requeue(job, job.requeue_offset)
        # Two workers must not keep waking each other over jobs that both have seen.
        locked.wake = wake
        return more

    async def _read_lanes(self) -> None:
        # Pages double, in case the lanes turn out to be blocked.
        most = min(max(self._wanted + 1, self._lanes_read), BATCH + 1)
        lanes = await self._locked.lanes.read_open(most, self._lanes_read)
        self._lanes_read += len(lanes)
        self._all_lanes_read = len(lanes) < most
        checks = self._taker.checks
        await checks.load(lane.grp for lane in lanes)
        for lane in lanes:
            reader = _Reader(lane, checks.of(lane.grp), lane.head)
            if self._stays_open(reader):
                self._unserved.append(reader)

    def _stays_open(self, reader: _Reader) -> bool:
        """Whether a lane belongs in the rotation. One whose group has no room is blocked here."""
        if reader.lane.size <= 0:
            return False
        if reader.check.room > 0:
            return True
        block(self._locked, reader.lane, reader.check)
        return False

    async def _serve_next(self) -> None:
        unserved, served = self._unserved, self._served
        fresh = unserved and (not served or unserved[0].lane.tier == served[0].lane.tier)
        line = unserved if fresh else served
        reader = line[0]
        if not self._stays_open(reader):
            line.popleft()
        elif reader.jobs:
            job = reader.jobs.popleft()
            passed = job.requeued_by is not None and self._pass_over(job)
            taken = not passed and self._taker.take(job)
            line.popleft()
            if taken:
                self._wanted -= 1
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
        readers: dict[str, _Reader] = {}
        expected: dict[str, int] = {}
        asked = []
        for place, reader in enumerate(ring):
            lane = reader.lane
            most = min(share + (place < extra), lane.size, reader.check.room) - len(reader.jobs)
            if most > 0 and not reader.dry:
                readers[lane.grp], expected[lane.grp] = reader, reader.read + most
                where = {"key": locked.key, "tier": tier, "grp": lane.grp, "head": reader.position}
                asked.append({**where, "most": most})
        for lowest, *columns in await locked.db.fetch_each(_FRONT, asked):
            job = Candidate(*columns)
            reader = readers[job.grp]
            if not reader.read:
                reader.lane.head = min(job.pos, lowest)
            reader.jobs.append(job)
            reader.read += 1
            reader.position = job.pos + 1
        for group, reader in readers.items():
            reader.dry = reader.read < expected[group]

    async def _recount(self, reader: _Reader) -> None:
        """A lane has fewer jobs than it should: somebody else has locked or deleted its rows."""
        locked = self._locked
        lane = locked.lanes.edit(reader.lane.tier, reader.lane.grp)
        sql = f"SELECT COUNT(*) FROM {LANE}"
        [(stored,)] = await locked.fetch(sql, tier=lane.tier, grp=lane.grp, head=lane.head)
        locked.count("waiting", stored - reader.read - lane.size)
        lane.size = stored - reader.read
        if lane.size:
            self.look_again_at = min(self.look_again_at, locked.now + LOCKED_ROW_RETRY)

    def _pass_over(self, job: Candidate) -> bool:
        locked = self._locked
        since = locked.now if job.passed_at is None else job.passed_at
        until = since + PASS_OVER_TIME
        if self._alone or job.requeued_by != self._worker or until <= locked.now:
            return False
        self._passed_anew |= job.passed_at is None
        self.look_again_at = min(self.look_again_at, until)
        # Without a position it isn't counted among the jobs that others are put back behind.
        locked.withdraw(job)
        locked.writes.update(job.seq, {"pos": None, "passed_at": since})
        self._passed.append(job)
        return True

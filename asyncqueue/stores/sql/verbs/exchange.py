"""A worker's round trip: settle, promote, claim, and say when to come back."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from asyncqueue.stores.contract.records import Exchange, ExchangeResult
from asyncqueue.stores.contract.store import FAR_FUTURE
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import pack
from asyncqueue.stores.sql.schema.tables import NEVER, WORKERS
from asyncqueue.stores.sql.verbs import outbox, pruning, transaction
from asyncqueue.stores.sql.verbs.claim import Claimer
from asyncqueue.stores.sql.verbs.locked_queue import LOCKED_ROW_RETRY, LockedQueue
from asyncqueue.stores.sql.verbs.promotion import DEADLINES, SCHEDULED, promote
from asyncqueue.stores.sql.verbs.settle import settle
from asyncqueue.stores.sql.verbs.taking import Taker

RECEIPT_TIME = 3_600_000
"""How long a silent worker's last exchange can still be replayed."""

_OPEN = (
    f"SELECT {transaction.OPENING}, last_exchange, live_until, joined_in "
    "FROM (SELECT 1 AS one) AS one LEFT JOIN {workers} ON queue_key = :key AND id = :worker"
)
_LOOK = (
    f"SELECT (SELECT state_at FROM {SCHEDULED} AND state_at < {FAR_FUTURE} "
    "ORDER BY state_at LIMIT 1), "
    f"(SELECT locked_until FROM {DEADLINES} ORDER BY locked_until LIMIT 1), "
    "(SELECT blocked_until FROM {lanes@blocked} WHERE queue_key = :key "
    "AND blocked_until >= :reopening ORDER BY blocked_until LIMIT 1), "
    "(SELECT due_at FROM {schedules@due} WHERE queue_key = :key AND due_at > :now "
    "ORDER BY due_at LIMIT 1), "
    "(SELECT due_at FROM {schedules@due} WHERE queue_key = :key AND due_at <= :now "
    "ORDER BY due_at DESC LIMIT 1), "
    "(SELECT COUNT(*) FROM {workers} WHERE queue_key = :key AND live_until > :now "
    "AND id <> :worker)"
)


@dataclass(frozen=True, slots=True)
class _WorkerRow:
    last_exchange: int | None
    live_until: int | None
    joined_in: int | None


async def exchange(db: Connection, queue: str, request: Exchange) -> ExchangeResult:
    locked = LockedQueue(db, queue)
    await locked.lock()
    [(*opening, last, live_until, joined_in)] = await locked.fetch(_OPEN, worker=request.worker)
    await transaction.begin(locked, opening)
    return await _Exchange(locked, request, _WorkerRow(last, live_until, joined_in)).run()


class _Exchange:
    def __init__(self, locked: LockedQueue, request: Exchange, worker: _WorkerRow) -> None:
        self._locked = locked
        self._request = request
        self._worker = worker
        self._answer = ExchangeResult(locked.now)
        last = worker.last_exchange
        self._repeated = last is not None and request.number <= last
        self._peers = 0
        self._deadline = NEVER
        self._taken: list[int] = []

    async def run(self) -> ExchangeResult:
        locked, request, answer = self._locked, self._request, self._answer
        if not self._repeated:
            answer.rejected = await settle(locked, request)
        elif request.number == self._worker.last_exchange:
            await self._replay()
        if locked.ends or locked.revoked.ended:
            # A job that gets its turn by an outcome comes before those that fall due.
            await transaction.follow_through(locked)
        more_expired = await promote(locked)
        await transaction.follow_through(locked)
        await locked.flush()
        await self._look()
        if locked.row.waiting and locked.row.resumes_at <= locked.now:
            await self._claim()
        self._say_when_to_return(more_expired=more_expired)
        await self._check_outbox()
        await self._record_worker()
        await transaction.end(locked, request.worker)
        return answer

    async def _replay(self) -> None:
        locked, request = self._locked, self._request
        sql = "SELECT receipt FROM {workers} WHERE queue_key = :key AND id = :worker"
        [(receipt,)] = await locked.fetch(sql, worker=request.worker)
        self._answer.rejected, seqs = json.loads(receipt)
        taker = Taker(locked, request, self._answer)
        await taker.take_again(seqs)
        await taker.save()

    async def _look(self) -> None:
        """Refresh the queue's deadlines, and count the other workers."""
        locked, row = self._locked, self._locked.row
        [(*times, overdue_schedule, self._peers)] = await locked.fetch(
            _LOOK,
            now=locked.now,
            due=row.next_due,
            expiry=row.next_expiry,
            reopening=row.next_reopening,
            worker=self._request.worker,
        )
        row.next_due, row.next_expiry, row.next_reopening, self._deadline = (
            NEVER if at is None else at for at in times
        )
        self._answer.schedules_due = overdue_schedule is not None
        if row.next_expiry == NEVER:
            # No slot may leak, even if somebody has deleted an active job's row.
            row.active = row.batch_items = 0
        row.next_expiry = min(row.next_expiry, locked.revoked.next_expiry)

    async def _claim(self) -> None:
        locked, request = self._locked, self._request
        taker = Taker(locked, request, self._answer)
        if not self._repeated:
            for fill in request.fills:
                await taker.fill(fill)
            if request.wanted:
                await taker.take_wanted(request.wanted)
        claimer = Claimer(locked, taker, request.worker, alone=not self._peers)
        self._answer.more = await claimer.run(0 if self._repeated else request.count)
        await taker.save()
        if locked.ends:
            await transaction.follow_through(locked)
        self._taken = taker.seqs
        self._deadline = min(self._deadline, claimer.look_again_at, locked.row.next_reopening)

    def _say_when_to_return(self, *, more_expired: bool) -> None:
        locked, answer = self._locked, self._answer
        row, now = locked.row, locked.now
        # A lock doesn't expire while another transaction has its row, so returning at once is vain.
        skipped = row.next_expiry <= now and not more_expired
        expiry = now + LOCKED_ROW_RETRY if skipped else row.next_expiry
        paused = row.resumes_at > now
        deadline = min(self._deadline, row.next_due, expiry, row.resumes_at if paused else NEVER)
        answer.wait = None if deadline == NEVER else max(0, deadline - now)
        answer.backlog = row.waiting > 0 and not paused
        answer.more |= not paused and (locked.inbox_pending or deadline <= now)

    async def _check_outbox(self) -> None:
        locked = self._locked
        if locked.row.outbox:
            found = await locked.fetch(f"SELECT id FROM {outbox.OLDEST} LIMIT 1")
            locked.row.outbox = len(found)
            self._answer.outbox = bool(found)

    async def _record_worker(self) -> None:
        locked, request, answer, now = self._locked, self._request, self._answer, self._locked.now
        record: dict[str, Any] = {}
        # An exchange that changes nothing needs no receipt, and so costs no write. A replay
        # does, since its original may yet arrive, and claim jobs that nobody would run.
        changed = request.outcomes or self._taken or request.presence or request.leaving
        if not self._repeated and (changed or request.replay):
            record["last_exchange"] = request.number
            record["receipt"] = pack([answer.rejected, self._taken])
        if presence := request.presence:
            was_live = (self._worker.live_until or 0) > now
            answer.joined = not was_live or self._worker.joined_in == request.number
            answer.peers = self._peers + (not request.leaving)
            answer.prunable = await pruning.is_needed(locked)
            record |= {"seen_at": now, "live_until": now + presence.ttl, "info": presence.info}
            if answer.joined:
                record["joined_in"] = request.number
                pruning.forget_workers(locked, but=request.worker)
        if request.leaving:
            record["live_until"] = 0
            locked.wake = True
        if record:
            record = {"id": request.worker, "keep_until": now + RECEIPT_TIME, **record}
            locked.writes.put(WORKERS, [record])

"""What a worker asks: exchanges, locks and notifications."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from asyncqueue.stores.contract.records import (
    Amendment,
    ClaimedJob,
    Exchange,
    ExchangeResult,
    Notification,
)
from asyncqueue.stores.contract.store import BATCH_BYTES, Listener
from asyncqueue.stores.redis import decoding, encoding
from asyncqueue.stores.redis.catalog import ANY_JOB, Feature, features_of
from asyncqueue.stores.redis.connection.pipeline import Argument, Command
from asyncqueue.stores.redis.verbs.base import Verbs

_NOTIFICATIONS = {each.value.encode(): each for each in Notification}
_EARLY = 0.05
"""An exchange brings the code for promoting from this many seconds before it may be needed."""


class WorkVerbs(Verbs):
    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        """Send the smallest script that is likely to do, and a larger one if it declines."""
        needs, parts = _requirements(request)
        known, sent_at, result = self._catalog.known(queue), monotonic(), None
        if known and sent_at < known.quiet_until and "upkeep" not in parts:
            if parts or "limits" in known.features or not known.short_exchange.is_worth_trying():
                result = await self._exchange_any(queue, request, needs, parts)
            else:
                result = await self._exchange_short(queue, request)
                known.short_exchange.record(served=result is not None)
        if result is None:
            result = await self._exchange_any(queue, request, needs, {*parts, "upkeep"})
            assert result is not None

        if known := self._catalog.known(queue):
            wait = inf if result.wait is None else result.wait / 1000
            known.quiet_until = 0 if result.schedules_due else sent_at + wait - _EARLY
        if large := [job for job in result.jobs if job.payload[:1] == encoding.ELSEWHERE]:
            await self._fetch_payloads(queue, large, request, result.jobs)
        return result

    async def extend(
        self, queue: str, locks: Sequence[tuple[str, str]], lease: int
    ) -> list[tuple[str, str]]:
        arguments: list[Argument] = [lease, *(part for lock in locks for part in lock)]
        lost = await self._runner.script("extend", queue, arguments, purpose="locks")
        return [locks[number - 1] for number in lost]

    async def amend(self, queue: str, amendments: Sequence[Amendment]) -> list[bool]:
        arguments = [part for each in amendments for part in encoding.pack_amendment(each)]
        return list(map(bool, await self._runner.script("amend", queue, arguments)))

    async def progress(self, queue: str, job: str, token: str, data: bytes) -> bool:
        return bool(await self._runner.script("progress", queue, (job, token, data)))

    def listen(self, queue: str, listener: Listener, *, worker: str = "") -> Callable[[], None]:
        def hear(message: bytes | None) -> None:
            if message is None:
                listener(Notification.RESET, ())
            elif worker:
                listener(_NOTIFICATIONS.get(message, Notification.ADDED), ())
            else:
                ids = message.decode(errors="replace").split("\0") if message else ()
                listener(Notification.CHANGED, ids)

        channel = f"added:{worker}" if worker else "changed"
        subscriber = self._runner.router.subscriber
        return subscriber.listen(self._runner.stem(queue) + channel.encode(), hear)

    async def _exchange_short(self, queue: str, request: Exchange) -> ExchangeResult | None:
        outcomes = map(encoding.pack_outcome, request.outcomes)
        arguments: Command = (request.worker, request.number, request.count, request.lease)
        reply = await self._catalog.write("short/exchange", queue, (*arguments, *outcomes))
        if reply is None:
            return None
        now, more, wait, outbox, *claimed = reply
        return ExchangeResult(
            now,
            [decoding.claimed(id, record, now) for id, record in decoding.pairs(claimed)],
            more=bool(more),
            backlog=bool(more),
            wait=None if wait < 0 else wait,
            outbox=bool(outbox),
        )

    async def _exchange_any(
        self, queue: str, request: Exchange, needs: set[Feature], parts: set[str]
    ) -> ExchangeResult | None:
        arguments: Command = (
            request.worker,
            request.number,
            request.count,
            request.lease,
            encoding.pack_request(request),
            *map(encoding.pack_outcome, request.outcomes),
        )
        reply = await self._catalog.write(
            "exchange", queue, arguments, needs=needs, parts=frozenset(parts)
        )
        if reply is None:
            return None
        now, claimed, rejected, more, backlog, wait, outbox, held_back, *upkeep = reply
        schedules_due, prunable, peers, joined = upkeep
        return ExchangeResult(
            now,
            [decoding.claimed(id, record, now) for id, record in decoding.pairs(claimed)],
            [id.decode() for id in rejected],
            more=bool(more),
            backlog=bool(backlog),
            wait=None if wait < 0 else wait,
            schedules_due=bool(schedules_due),
            held_back=[id.decode() for id in held_back or ()],
            outbox=bool(outbox),
            prunable=bool(prunable),
            peers=peers,
            joined=bool(joined),
        )

    async def _fetch_payloads(
        self, queue: str, jobs: list[ClaimedJob], request: Exchange, claimed: list[ClaimedJob]
    ) -> None:
        """Large payloads come by plain commands, a few at a time, and never pass through Lua.

        The worker doesn't know of the claim's locks until then, so they are refreshed here.
        """
        refreshed_at = monotonic()
        while jobs:
            if (monotonic() - refreshed_at) * 1000 > request.lease / 3:
                refreshed_at = monotonic()
                locks = [(job.id, request.token) for job in claimed]
                await self.extend(queue, locks, request.lease)
            size = count = 0
            while count < len(jobs) and size < BATCH_BYTES:
                digits = jobs[count].payload[1:]
                size += int(digits) if digits.isdigit() else 0
                count += 1
            batch, jobs = jobs[:count], jobs[count:]
            payloads = await self._runner.command(
                "HMGET", queue, "payloads", *(j.id for j in batch)
            )
            for job, payload in zip(batch, payloads, strict=True):
                job.payload = payload or b""


def _requirements(request: Exchange) -> tuple[set[Feature], set[str]]:
    """The features that an exchange makes its queue use, and the parts that its script needs."""
    needs: set[Feature] = set()
    parts: set[str] = set()
    if request.presence or request.leaving or request.replay:
        parts.add("upkeep")
    if request.fills or request.wanted:
        parts.add("picks")
    if request.fills:
        needs.add("batches")
    for outcome in request.outcomes:
        if encoding.is_plain(outcome):
            continue
        parts.add("verdicts")
        if outcome.verdict == "requeue":
            needs.add("requeue")
        if outcome.suspension:
            needs.add("suspension")
        if encoding.is_still_running(outcome):
            needs.add("lines")
        if outcome.hold:
            needs.add("limits")
        if outcome.followups:
            needs |= features_of(outcome.followups)
            parts |= {"followups", *ANY_JOB}
    return needs, parts

"""What a worker asks: exchanges, locks and signals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from asyncqueue.stores.contract.records import (
    Amendment,
    ClaimedJob,
    Exchange,
    ExchangeResult,
    Signal,
)
from asyncqueue.stores.contract.store import BATCH_BYTES, Listener
from asyncqueue.stores.redis import decoding, encoding
from asyncqueue.stores.redis.catalog import Feature
from asyncqueue.stores.redis.connection.pipeline import Argument, Command
from asyncqueue.stores.redis.runner import Runner
from asyncqueue.stores.redis.verbs.base import Verbs
from asyncqueue.stores.redis.verbs.jobs import ANY_INSERT, features_of

_SIGNALS = {signal.value.encode(): signal for signal in Signal}
_EARLY = 0.05
"""An exchange brings the code for tidying from this many seconds before it may be needed."""
_AFTER_SURPRISE = 1.0
"""And for this long after one was sent back for lack of it."""


class WorkVerbs(Verbs):
    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._tidy_from: dict[str, float] = {}
        self._tidy_until: dict[str, float] = {}

    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        sent_at = monotonic()
        reply = await self._send_exchange(queue, request, sent_at)
        now, claimed, rejected, more, backlog, wait, outbox, held_back, *upkeep = reply
        schedules_due, prunable, peers, joined = upkeep
        quiet_for = 0 if schedules_due else wait / 1000 if wait >= 0 else float("inf")
        self._tidy_from[queue] = sent_at + quiet_for - _EARLY

        jobs = [decoding.claimed(id, record, now) for id, record in decoding.pairs(claimed)]
        if large := [job for job in jobs if job.payload[:1] == encoding.ELSEWHERE]:
            await self._fetch_payloads(queue, large, request, jobs)
        return ExchangeResult(
            now,
            jobs,
            [id.decode() for id in rejected],
            more=bool(more),
            backlog=bool(backlog),
            wait=None if wait < 0 else wait,
            schedules_due=bool(schedules_due),
            held_back=[id.decode() for id in held_back] if held_back else [],
            outbox=bool(outbox),
            prunable=bool(prunable),
            peers=peers,
            joined=bool(joined),
        )

    async def extend(
        self, queue: str, locks: Sequence[tuple[str, str]], lease: int
    ) -> list[tuple[str, str]]:
        arguments: list[Argument] = [lease, *(part for lock in locks for part in lock)]
        lost = await self._runner.script("extend", queue, arguments, purpose="locks")
        return [locks[number - 1] for number in lost]

    async def amend(self, queue: str, amendments: Sequence[Amendment]) -> list[bool]:
        arguments: list[Argument] = []
        for each in amendments:
            arguments += (each.id, each.token, each.note, each.attempts)
        return list(map(bool, await self._runner.script("amend", queue, arguments)))

    async def progress(self, queue: str, job: str, token: str, data: bytes) -> bool:
        return bool(await self._runner.script("progress", queue, (job, token, data)))

    def listen(self, queue: str, listener: Listener, *, worker: str = "") -> Callable[[], None]:
        def hear(message: bytes | None) -> None:
            if message is None:
                listener(Signal.RESET, ())
            elif worker:
                listener(_SIGNALS.get(message, Signal.ADDED), ())
            else:
                ids = message.decode(errors="replace").split("\0") if message else ()
                listener(Signal.CHANGED, ids)

        channel = f"added:{worker}" if worker else "changed"
        subscriber = self._runner.router.subscriber
        return subscriber.listen(self._runner.stem(queue) + channel.encode(), hear)

    async def _send_exchange(self, queue: str, request: Exchange, now: float) -> Any:
        """Send the smallest script that is likely to do, and a larger one if it doesn't."""
        arguments: Command = (
            request.worker,
            request.sequence,
            request.count,
            request.lease,
            encoding.pack_request(request),
            *map(encoding.pack_outcome, request.outcomes),
        )
        needs, parts = _requirements(request)
        is_quiet = self._tidy_until.get(queue, 0) < now < self._tidy_from.get(queue, 0)
        if is_quiet and "upkeep" not in parts:
            reply = await self._catalog.write(
                "exchange", queue, arguments, needs=needs, parts=frozenset(parts)
            )
            if reply is not None:
                return reply
            self._tidy_until[queue] = now + _AFTER_SURPRISE
        return await self._catalog.write(
            "exchange", queue, arguments, needs=needs, parts=frozenset({*parts, "upkeep"})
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
        needs.add("riders")
    for outcome in request.outcomes:
        if encoding.is_plain(outcome):
            continue
        parts.add("verdicts")
        if outcome.verdict == "requeue":
            needs.add("requeue")
        if outcome.suspension:
            needs.add("suspension")
        if outcome.hold:
            needs.add("limits")
        if outcome.followups:
            needs |= features_of(outcome.followups)
            parts |= {"followups", *ANY_INSERT}
    return needs, parts

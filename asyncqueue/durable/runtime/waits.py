"""What a workflow's branches are waiting for: polled while it runs, and left to the store after."""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass
from time import monotonic

from pydantic_core import to_json

from asyncqueue.durable.history.history import Parked
from asyncqueue.durable.history.identity import CallId
from asyncqueue.durable.history.messages import Reason
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.stores.contract.records import Suspension
from asyncqueue.values.backoff import backoff

_FIRST_POLL = 0.004
_SHOWN_FIRST = ("signal", "children", "retry", "sleep")


@dataclass(slots=True)
class Wait:
    """It ends when `topic` has `count` entries, or at the reason's `until`."""

    reason: Reason
    topic: str | None = None
    count: int = 0
    gather: tuple[CallId, int] | None = None
    """A gather that waits only to add more children, and the count at which it is complete."""


class Waits:
    def __init__(self, journal: Journal) -> None:
        self.parked: dict[asyncio.Future[None], Wait] = {}
        self.poll_at = math.inf
        self._journal = journal
        self._pauses = backoff(_FIRST_POLL)

    def add(self, future: asyncio.Future[None], wait: Wait) -> None:
        self.parked[future] = wait
        self._pauses = backoff(_FIRST_POLL)
        self._plan_poll(wait, _FIRST_POLL)

    def seconds_to_deadline(self) -> float:
        return min(map(self._seconds_left, self.parked.values()), default=math.inf)

    async def poll(self) -> bool:
        """End the waits that are over, and say whether there were any."""
        self.poll_at = math.inf
        waits = self.parked.copy()
        if not waits:
            return False
        now, counts = await self._journal.count(list({w.topic for w in waits.values() if w.topic}))
        ended, pause = False, max(next(self._pauses), _FIRST_POLL)
        for future, wait in waits.items():
            if future.done():
                continue
            until = wait.reason["until"]
            if (wait.topic and counts[wait.topic] >= wait.count) or (until and until <= now):
                future.set_result(None)
                ended = True
            else:
                self._plan_poll(wait, pause)
        return ended

    def suspension(self) -> tuple[Suspension, Parked | None]:
        """How to suspend; and, if a gather has children left to add, what else is waited for."""
        waits = sorted(self.parked.values(), key=lambda w: _SHOWN_FIRST.index(w.reason["kind"]))
        reason = waits[0].reason.copy()
        if joins := [wait.reason["join"] for wait in waits if "join" in wait.reason]:
            reason["join"] = joins[0]
        until = min(filter(None, (wait.reason["until"] for wait in waits)), default=None)
        wants: dict[str, int] = {}
        for wait in waits:
            if wait.topic:
                wants[wait.topic] = min(wait.count, wants.get(wait.topic, wait.count))
        suspension = Suspension(wants, until, to_json(reason))
        limited = {wait.topic: wait.gather for wait in waits if wait.topic and wait.gather}
        if not limited:
            return suspension, None
        return suspension, {
            "wants": wants | {topic: count for topic, (_, count) in limited.items()},
            "until": until,
            "reason": reason,
            "gathers": [id for id, _ in limited.values()],
        }

    def _plan_poll(self, wait: Wait, pause: float) -> None:
        delay = min(max(self._seconds_left(wait), _FIRST_POLL), pause if wait.topic else math.inf)
        self.poll_at = min(self.poll_at, monotonic() + delay)

    def _seconds_left(self, wait: Wait) -> float:
        until = wait.reason["until"]
        return math.inf if until is None else (until - self._journal.now()) / 1000

"""asyncio's timers in a workflow's code.

A timer's deadline follows from the recorded clock, so setting one writes nothing. Only its firing
is recorded, and on a replay only that record fires it.
"""

from __future__ import annotations

import heapq
import math
from dataclasses import dataclass, field
from itertools import count

from asyncqueue.durable.history.history import History
from asyncqueue.durable.history.identity import TIMER, CallId, Digests
from asyncqueue.durable.history.matching import Matcher
from asyncqueue.durable.runtime.loop import Handle
from asyncqueue.stores.contract.store import FAR_FUTURE


@dataclass(frozen=True, order=True, slots=True)
class Timer:
    due: int
    number: int
    id: CallId = field(compare=False)
    began: int = field(compare=False)
    span: int = field(compare=False)


class Timers:
    def __init__(self, history: History, matcher: Matcher) -> None:
        self._history = history
        self._matcher = matcher
        self._handles: dict[CallId, Handle] = {}
        self.heap: list[Timer] = []
        self._numbers = count()

    def add(self, handle: Handle, now: float) -> None:
        seconds = min(handle.due - now, FAR_FUTURE / 1000)
        began, span = round(now * 1000), math.ceil(round(seconds * 1000, 2))
        id, _ = self._matcher.identify("sleep", TIMER, Digests.plain(str(span)))
        self._matcher.claim(id)
        if began + span <= self._history.retried_at:  # or a retry would time out again at once
            began = self._history.retried_at
        self._handles[id] = handle
        timer = Timer(min(began + span, FAR_FUTURE), next(self._numbers), id, began, span)
        heapq.heappush(self.heap, timer)

    def first(self) -> Timer | None:
        """The pending timer that is due first."""
        while self.heap:
            handle = self._handles.get(self.heap[0].id)
            if handle is not None and not handle.cancelled():
                return self.heap[0]
            self._handles.pop(heapq.heappop(self.heap).id, None)
        return None

    def clear(self) -> None:
        self._handles.clear()

    def take(self, id: CallId) -> Handle | None:
        return self._handles.pop(id, None)

    def take_first_sleep(self) -> Handle | None:
        sleeps = (t for t in self.heap if (each := self._handles.get(t.id)) and each.is_sleep)
        timer = min(sleeps, default=None)
        return self.take(timer.id) if timer else None

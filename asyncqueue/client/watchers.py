"""Those on one event loop who wait for news of jobs, and the subscriptions that they share."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context

from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.store import BATCH, Store

_SAFETY_POLL = 3.0
"""Seconds between looks at a batch of the watched jobs, in case a notification was lost. It is also
how long a subscription may outlast its last watcher, which spares the next one a round trip."""
_SUBSCRIBE_TIME = 0.1
"""How long a first look waits for a new subscription, whose start calls for a look anyway."""


class Watchers:
    def __init__(self, store: Store) -> None:
        self.count = 0
        self._store = store
        self._queues: dict[str, _Subscription] = {}

    @contextmanager
    def watch(self, queue: str, job: str) -> Iterator[asyncio.Event]:
        """An event that is set when it is time for a first look, and whenever the job may have
        changed."""
        subscription = self._queues.get(queue)
        if subscription is None or subscription.closed:
            self._queues = {name: each for name, each in self._queues.items() if not each.closed}
            subscription = self._queues[queue] = _Subscription(self._store, queue)
        changed = asyncio.Event()
        if subscription.started:
            changed.set()
        events = subscription.events.setdefault(job, set())
        events.add(changed)
        self.count += 1
        try:
            yield changed
        finally:
            self.count -= 1
            events.remove(changed)
            if not events:
                del subscription.events[job]

    def close(self) -> None:
        for subscription in self._queues.values():
            subscription.close()


class _Subscription:
    def __init__(self, store: Store, queue: str) -> None:
        self.events: dict[str, set[asyncio.Event]] = {}
        self.started = False
        self.closed = False
        self._unpolled: deque[str] = deque()
        self._unsubscribe = store.listen(queue, self._hear)
        self._later(_SUBSCRIBE_TIME, self._start_anyway)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._timer.cancel()
            self._unsubscribe()

    def _hear(self, kind: Notification, jobs: Sequence[str]) -> None:
        self.started = True
        for job in jobs or self.events:
            for event in self.events.get(job, ()):
                event.set()

    def _later(self, delay: float, callback: Callable[[], None]) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay, callback, context=Context())

    def _start_anyway(self) -> None:
        if not self.started:
            self._hear(Notification.RESET, ())
        self._later(_SAFETY_POLL, self._poll)

    def _poll(self) -> None:
        if not self.events:
            self.close()
            return
        # A batch at a time, so that the cost of waiting doesn't grow with the waiters.
        self._unpolled = self._unpolled or deque(self.events)
        turn = [self._unpolled.popleft() for _ in range(min(BATCH, len(self._unpolled)))]
        self._hear(Notification.CHANGED, turn)
        self._later(_SAFETY_POLL, self._poll)

"""What a transaction has to tell listeners, and its delivery within this process."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.store import Listener


class Notice(NamedTuple):
    queue_key: int
    kind: Notification
    names: Sequence[str] = ()
    """CHANGED: the jobs. REVOKED: the workers. ADDED: workers that know already."""


class Topic(NamedTuple):
    queue_key: int
    watching: bool
    """Watchers hear of changes to jobs; workers hear everything else."""


class Subscribers:
    """The listeners of one store, all on its event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.topics: dict[Topic, dict[object, tuple[Listener, str]]] = {}
        self.changed = asyncio.Event()
        """Set when somebody comes or goes."""
        self._newcomers: set[Topic] = set()

    def add(self, queue_key: int, listener: Listener, worker: str) -> Callable[[], None]:
        topic, ticket = Topic(queue_key, not worker), object()
        self.topics.setdefault(topic, {})[ticket] = listener, worker
        self._newcomers.add(topic)
        self.changed.set()

        def remove() -> None:
            if self.topics.get(topic, {}).pop(ticket, None) and not self.topics[topic]:
                del self.topics[topic]
                self.changed.set()

        return remove

    def survey(self) -> tuple[set[Topic], set[Topic]]:
        """The topics wanted now, and those that have gained a listener since the last survey."""
        self.changed.clear()
        newcomers, self._newcomers = self._newcomers, set()
        return set(self.topics), newcomers

    def workers(self) -> set[str]:
        """The workers that listen, on whatever queue."""
        return {worker for each in self.topics.values() for _, worker in each.values() if worker}

    def reset(self, topics: Iterable[Topic]) -> None:
        for topic in list(topics):
            for listener, _ in list(self.topics.get(topic, {}).values()):
                listener(Notification.RESET, ())

    def tell(self, notices: Iterable[Notice]) -> None:
        for queue_key, kind, names in notices:
            listeners = self.topics.get(Topic(queue_key, kind is Notification.CHANGED), {})
            for listener, worker in list(listeners.values()):
                if kind is Notification.CHANGED:
                    listener(kind, names)
                elif not names or (worker in names) == (kind is Notification.REVOKED):
                    listener(kind, ())

    def tell_worker(self, queue_key: int, worker: str, kind: Notification) -> None:
        for listener, name in list(self.topics.get(Topic(queue_key, False), {}).values()):
            if name == worker:
                listener(kind, ())


# Each step on this list is atomic, so threads need no lock that a fork could leave held.
_local: list[tuple[object, Subscribers]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_local.clear)


def join(place: object, listeners: Subscribers) -> None:
    """Let a store's listeners hear at once of what this process commits in `place`."""
    _local.append((place, listeners))


def leave(place: object, listeners: Subscribers) -> None:
    with suppress(ValueError):
        _local.remove((place, listeners))


def subscribers_at(place: object) -> list[Subscribers]:
    return [listeners for where, listeners in _local.copy() if where == place]


def publish(place: object, notices: Sequence[Notice]) -> None:
    """Tell this process's listeners, from any thread."""
    for listeners in subscribers_at(place) if notices else ():
        topics = listeners.topics
        if any((key, kind is Notification.CHANGED) in topics for key, kind, _ in notices):
            try:
                listeners.loop.call_soon_threadsafe(listeners.tell, notices)
            except RuntimeError:  # its loop was closed with the store still open
                leave(place, listeners)

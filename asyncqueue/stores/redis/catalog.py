"""Which queues there are, and which features each of them uses.

A queue is opened before this process first writes to it: its name is listed, and the features that
the write needs are added to its own. Scripts are then built for exactly those features. One that
finds others refuses to run, and the queue is opened again. That also covers a queue that was
removed, and a server that has lost its data.

Building for features pays. With the code for all of them, a requeued job costs Redis a tenth more
instructions, and a claim under a limit a fifth more.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, Literal

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.contract.records import NewJob
from asyncqueue.stores.redis import scripts
from asyncqueue.stores.redis.connection import doctor
from asyncqueue.stores.redis.connection.errors import FeaturesChanged
from asyncqueue.stores.redis.connection.pipeline import Argument
from asyncqueue.stores.redis.connection.router import Purpose
from asyncqueue.stores.redis.runner import Runner
from asyncqueue.stores.redis.scripts import Build
from asyncqueue.stores.redis.short_path import ShortPath

Feature = Literal[
    "batches", "callbacks", "expiry", "keys", "limits", "lines", "requeue", "suspension"
]
"""`lines` is for all that makes a job wait for another: keys, sequences and revoked locks."""

ANY_JOB = frozenset({"options"})
"""The part with which a script can add any job; see lua/lib/insert.lua."""

_LIST_AGAIN = 300.0
_LIST_RETRY = 20.0
_MOST_REMEMBERED = 10_000
_TRIES = 8


def features_of(jobs: Iterable[NewJob]) -> set[Feature]:
    features: set[Feature] = set()
    for job in jobs:
        if job.key:
            features.update(("keys", "lines"))
        if job.sequence:
            features.add("lines")
        if job.expires_in is not None or job.expires_at is not None:
            features.add("expiry")
        if job.callback:
            features.add("callbacks")
    return features


@dataclass(slots=True)
class OpenQueue:
    """What this process knows of a queue that it writes to."""

    stored: str
    """Its features, as Redis holds them."""
    features: frozenset[str]
    until: float
    """When to list it again, by `time.monotonic`."""
    short_add: ShortPath = field(default_factory=ShortPath)
    short_exchange: ShortPath = field(default_factory=ShortPath)
    quiet_until: float = 0
    """By the last exchange, nothing falls due before this moment."""


class Catalog:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._open_queues: dict[str, OpenQueue] = {}
        self._registers_listed_until: dict[str, float] = {}
        self._may_write = runner.allows_eviction

    def known(self, queue: str) -> OpenQueue | None:
        return self._open_queues.get(queue)

    async def write(
        self,
        verb: str,
        queue: str,
        arguments: Sequence[Argument],
        *,
        needs: Collection[Feature] = (),
        parts: frozenset[str] = frozenset(),
        purpose: Purpose = "main",
        tailored: bool = True,
        other_queue: str | None = None,
    ) -> Any:
        """Run a script that may bring a queue into being, or make it use the features `needs`.

        A script that isn't `tailored` to the queue has the code for every feature.
        """
        for _ in range(_TRIES):
            known = self._open_queues.get(queue)
            if known is None or monotonic() > known.until or not known.features.issuperset(needs):
                if scripts.needs_room(verb):  # or a full server would be left with an empty queue
                    await self._runner.script("store/room", queue)
                known = await self._open(queue, needs)
            build = Build(known.stored if tailored else None, parts)
            try:
                return await self._runner.script(
                    verb, queue, arguments, build=build, purpose=purpose, other_queue=other_queue
                )
            except FeaturesChanged:
                self._open_queues.pop(queue, None)
        raise StoreUnavailable(f"queue {queue!r} at {self._runner.description} keeps being removed")

    async def names(
        self, key: Literal["queues", "queues_with_callbacks", "register_names"]
    ) -> list[str]:
        return sorted(name.decode() for name in await self._runner.command("SMEMBERS", None, key))

    async def list_register(self, name: str) -> None:
        if monotonic() > self._registers_listed_until.get(name, 0):
            self._registers_listed_until[name] = _next_listing(await self._list(name, "registers"))

    async def remove(self, queue: str) -> bool:
        if not await self._runner.script("remove", queue):
            return False
        self._open_queues.pop(queue, None)
        await self._runner.command("SREM", None, "queues", queue)
        await self._runner.command("SREM", None, "queues_with_callbacks", queue)
        # Someone may have brought the queue back, and listed it, just before that.
        if await self._runner.command("EXISTS", queue, "meta"):
            await self._open(queue, ())
        return True

    async def _open(self, queue: str, needs: Collection[Feature]) -> OpenQueue:
        await self._runner.check_rights(queue)
        if not self._may_write:
            ask = partial(self._runner.router.call, self._runner.stem(queue))
            await doctor.refuse_eviction(ask, self._runner.description)
            self._may_write = True
        is_listed = await self._list(queue, *_lists_for(needs))
        # An outbox that no list names might never be read, so a first callback must wait for that.
        allowed = [feature for feature in needs if is_listed or feature != "callbacks"]
        stored, is_new = await self._runner.script("open_queue", queue, (" ".join(allowed),))
        features = frozenset(stored.decode().split())
        if not features.issuperset(needs):
            raise StoreUnavailable(
                f"the node of {self._runner.description} that lists its queues isn't answering"
            )
        # A removal may have struck the name off since it was listed.
        if is_listed and (is_new or "callbacks" in features):
            is_listed = await self._list(queue, *_lists_for(features))

        if len(self._open_queues) > _MOST_REMEMBERED:
            self._open_queues.clear()
        known = OpenQueue(stored.decode(), features, _next_listing(is_listed))
        self._open_queues[queue] = known
        return known

    async def _list(self, name: str, *lists: str) -> bool:
        """Add a name to some of the store's lists, and say whether that worked. They are on a slot
        of their own, and if its node is down, the queues on other nodes must go on."""
        listing = partial(self._runner.script, "store/list", None, (name, *lists))
        return bool(await self._runner.router.attempt(listing))


def _lists_for(features: Collection[str]) -> list[str]:
    return ["queues", "callbacks"] if "callbacks" in features else ["queues"]


def _next_listing(is_listed: bool) -> float:
    return monotonic() + (_LIST_AGAIN if is_listed else _LIST_RETRY)

"""Which queues there are, in what format, and which features each of them uses.

A queue is enrolled before this process first writes to it: its name is listed, its format is raised
to the store's oldest, and the features that the write needs are added to its own. Scripts are then
built for exactly those features. One that finds others refuses to run, and the queue is enrolled
again. That also covers a queue that was removed, and a server that has lost its data.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal

from asyncqueue.errors import StoreAccessDenied, StoreUnavailable
from asyncqueue.stores.contract.records import StoreFormat
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.redis import scripts
from asyncqueue.stores.redis.connection.errors import FeaturesChanged
from asyncqueue.stores.redis.connection.pipeline import Argument
from asyncqueue.stores.redis.connection.router import Purpose
from asyncqueue.stores.redis.runner import Runner
from asyncqueue.stores.redis.scripts import Build
from asyncqueue.stores.redis.short_path import ShortPath

Feature = Literal["expiry", "followers", "keys", "limits", "requeue", "riders", "suspension"]

_SHARED = "shared"
_UNDECLARED = frozenset({"limits", "requeue"})
"""The code of format 1 uses these features without saying so."""
_LIST_AGAIN = 300.0
_LIST_RETRY = 20.0
_MOST_REMEMBERED = 10_000
_TRIES = 8


@dataclass(slots=True)
class Enrolment:
    """What this process knows of a queue that it writes to."""

    stored: str
    features: frozenset[str]
    until: float
    short_add: ShortPath = field(default_factory=ShortPath)
    short_exchange: ShortPath = field(default_factory=ShortPath)
    quiet_until: float = 0
    """By the last exchange, nothing falls due before this moment of `time.monotonic`."""

    @property
    def is_shared(self) -> bool:
        return _SHARED in self.features


class Catalog:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._enrolled: dict[str, Enrolment] = {}
        self._registers_listed_until: dict[str, float] = {}
        self._oldest = 1
        """The store's oldest format, as last seen. A queue's format is never lowered to it."""
        self._has_rights = False

    def known(self, queue: str) -> Enrolment | None:
        return self._enrolled.get(queue)

    async def write(
        self,
        verb: str,
        queue: str,
        arguments: Sequence[Argument],
        *,
        needs: Collection[Feature] = (),
        parts: frozenset[str] = frozenset(),
        purpose: Purpose = "main",
    ) -> Any:
        """Run a script that may bring a queue into being, or make it use the features `needs`."""
        for _ in range(_TRIES):
            known = self._enrolled.get(queue)
            if known is None or monotonic() > known.until or not known.features.issuperset(needs):
                if scripts.needs_room(verb):  # or a full server would be left with an empty queue
                    await self._runner.script("store/room", queue)
                known = await self._enrol(queue, needs)
            build = Build(known.stored, parts | _UNDECLARED if known.is_shared else parts)
            try:
                return await self._runner.script(
                    verb, queue, arguments, build=build, purpose=purpose
                )
            except FeaturesChanged:
                self._enrolled.pop(queue, None)
        raise StoreUnavailable(f"queue {queue!r} at {self._runner.description} keeps being removed")

    async def check_rights(self, queue: str) -> None:
        if self._has_rights:
            return
        if refused := await self._runner.script("store/rights", queue, scripts.key_commands()):
            raise StoreAccessDenied(
                f"the user of {self._runner.description} may not run "
                f"{b', '.join(refused).decode()} on {self._runner.prefix}:*, which asyncqueue needs"
            )
        self._has_rights = True

    async def names(self, key: Literal["queues", "followed", "register_names"]) -> list[str]:
        return sorted(name.decode() for name in await self._runner.command("SMEMBERS", None, key))

    async def list_register(self, name: str) -> None:
        if monotonic() > self._registers_listed_until.get(name, 0):
            self._registers_listed_until[name] = _next_listing(await self._list(name, "registers"))

    async def format(self) -> StoreFormat:
        found = StoreFormat(*await self._runner.script("store/format", None))
        self._learn(found.oldest)
        return found

    async def migrate(self, *, finish: bool) -> None:
        self._learn(await self._runner.script("store/list", None, (0,)))
        # The queues go first, so that the store never says that older code has stopped before it
        # has. A queue that appears meanwhile is raised by whoever first uses a new feature on it.
        for queue in await self.names("queues"):
            await self._runner.script("enrol", queue, (FORMAT if finish else self._oldest,))
        if finish:
            self._learn(await self._runner.script("store/list", None, (1,)))

    async def remove(self, queue: str) -> bool:
        # An old store without its last queue must not look like a new one.
        await self._runner.script("store/list", None, (0,))
        if not await self._runner.script("remove", queue):
            return False
        self._enrolled.pop(queue, None)
        await self._runner.command("SREM", None, "queues", queue)
        await self._runner.command("SREM", None, "followed", queue)
        # Someone may have brought the queue back, and listed it, just before that.
        if await self._runner.command("EXISTS", queue, "meta"):
            await self._enrol(queue, ())
        return True

    def _learn(self, oldest: int) -> None:
        if oldest != self._oldest:
            self._oldest = oldest
            self._enrolled.clear()

    async def _enrol(self, queue: str, needs: Collection[Feature]) -> Enrolment:
        await self.check_rights(queue)
        lists = ["queues", "followed"] if "followers" in needs else ["queues"]
        is_listed = await self._list(queue, *lists)
        # An outbox that no list names might never be read, so a first follower must wait for that.
        allowed = [feature for feature in needs if is_listed or feature != "followers"]
        stored, is_new = await self._runner.script("enrol", queue, (self._oldest, *allowed))
        features = frozenset(stored.decode().split())
        if not features.issuperset(needs):
            raise StoreUnavailable(
                f"the node of {self._runner.description} that lists its queues isn't answering"
            )
        # A removal may have struck the name off since it was listed.
        if is_listed and (is_new or "followers" in features):
            lists = ["queues", "followed"] if "followers" in features else ["queues"]
            is_listed = await self._list(queue, *lists)

        if len(self._enrolled) > _MOST_REMEMBERED:
            self._enrolled.clear()
        known = Enrolment(stored.decode(), features, _next_listing(is_listed))
        self._enrolled[queue] = known
        return known

    async def _list(self, name: str, *lists: str) -> bool:
        """Add a name to some of the store's lists, and say whether that worked. They are on a slot
        of their own, and if its node is down, the queues on other nodes must go on."""
        oldest = await self._runner.router.attempt(
            self._runner.script("store/list", None, (0, name, *lists))
        )
        if oldest is not None:
            self._learn(oldest)
        return oldest is not None


def _next_listing(is_listed: bool) -> float:
    return monotonic() + (_LIST_AGAIN if is_listed else _LIST_RETRY)

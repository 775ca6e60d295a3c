"""One round of waiting for children: adding them, at most `limit` at once, and reading their ends.

A round has three topics. The first has an entry for each child that has ended. The second says how
many children have been added, before and after each addition. With a limit, the third holds the
jobs to add, so that the workflow's code needn't run each time that there is room for more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypedDict

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from asyncqueue.durable.history import messages
from asyncqueue.durable.history.history import Record
from asyncqueue.durable.history.messages import Ended, JoinProgress
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.durable.runtime.launcher import Child, Launcher


class _Progress(TypedDict):
    added: int
    adding: int
    """The children from `added` up to this may have been added too."""


@cache
def _child_codec() -> TypeAdapter[Child]:
    return TypeAdapter(Child)


class Join:
    def __init__(self, journal: Journal, launcher: Launcher, record: Record) -> None:
        assert record.children is not None
        self._journal = journal
        self._launcher = launcher
        self._limit = record.limit
        self.first, self._count = record.children["first"], record.children["count"]
        self._topics = [messages.join_topic(journal.run_id, self.first, r) for r in record.rounds]
        self.topic = self._topics[-1]
        self.retried = len(self._topics) > 1
        self.members: Sequence[int] = (
            range(self._count) if record.members is None else record.members
        )
        self._progress: _Progress | None = None

    @property
    def shown(self) -> JoinProgress:
        earlier = self._count - len(self.members)
        return {"topic": self.topic, "earlier": earlier, "total": self._count}

    async def unfinished(self) -> list[int]:
        """The children that no round has a result of."""
        endings = await self.endings()
        return [index for index in range(self._count) if not isinstance(endings.get(index), str)]

    async def endings(self) -> dict[int, str | Ended]:
        """By index, each child's result as JSON text, or else its ending in this round."""
        topics = [*map(messages.recovered, self._topics), *self._topics]
        _, pages = await self._journal.read(topics)
        endings: dict[int, str | Ended] = {}
        for topic, entries in zip(topics, pages, strict=True):
            for entry in entries:
                ended, result = messages.unpack(entry.data)
                if ended["state"] == "completed":
                    endings[int(entry.id)] = result.decode()
                elif topic == self.topic:
                    if "error" in ended and not ended["error"]["at"]:
                        ended["error"]["at"] = entry.at
                    endings.setdefault(int(entry.id), ended)
        return endings

    async def add_children(self, make: Callable[[Sequence[int]], list[Child]] | None) -> int:
        """Add as many as there is room for. Returns how many endings to wait for next.

        Without `make`, the first ones must have been added by an earlier call.
        """
        size, sent_topic = len(self.members), f"{self.topic} added"
        _, counts = await self._journal.count([self.topic, sent_topic])
        if self._progress is None:
            self._progress = {"added": 0, "adding": 0}
            if total := counts[sent_topic]:
                _, [[last]] = await self._journal.read([sent_topic], total - 1, total)
                self._progress = from_json(last.data)
            elif self._limit is not None and make is not None:
                await self._keep(make(self.members))
        added, adding = self._progress["added"], self._progress["adding"]
        ended = counts[self.topic]
        upto = size if self._limit is None else min(size, max(adding, ended + self._limit))
        if upto > added:
            if self._limit is None and make is not None:
                children = make(self.members[added:upto])
            else:
                children = await self._kept(added, upto)
            await self._mark(sent_topic, {"added": added, "adding": upto})
            again = self.unfinished if self.retried else None
            await self._launcher.launch(children, unsure=adding > added, again=again)
            await self._mark(sent_topic, {"added": upto, "adding": upto})
        return size if max(upto, added) == size else ended + 1

    async def _keep(self, children: Sequence[Child]) -> None:
        entries = [(str(child.index), _child_codec().dump_json(child)) for child in children]
        await self._journal.write(f"{self.topic} jobs", entries)

    async def _kept(self, start: int, stop: int) -> list[Child]:
        _, [entries] = await self._journal.read([f"{self.topic} jobs"], start, stop)
        return [_child_codec().validate_json(entry.data) for entry in entries]

    async def _mark(self, topic: str, progress: _Progress) -> None:
        id = f"{progress['added']}-{progress['adding']}"
        await self._journal.write(topic, [(id, to_json(progress))])
        self._progress = progress

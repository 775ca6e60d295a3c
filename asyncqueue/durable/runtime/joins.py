"""One round of waiting for children: adding them, at most `limit` at once, and reading their ends.

A round has three topics. The first has an entry for each child that has ended. The second says how
many children have been added, before and after each addition. With a limit, the third holds the
jobs to add, so that the workflow's code needn't run each time that there is room for more.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import TypedDict

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from asyncqueue.durable.history.children import add_ending, join_topics
from asyncqueue.durable.history.history import Record
from asyncqueue.durable.history.messages import Ended, JoinProgress
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.durable.runtime.launcher import Child, Launcher

Make = Callable[[Sequence[int]], list[Child]]
"""Builds the children with these indices."""
Permit = Callable[[], Awaitable[None]]


class _Progress(TypedDict):
    added: int
    adding: int
    """The children from `added` up to this may have been added too."""


@cache
def _child_codec() -> TypeAdapter[Child]:
    return TypeAdapter(Child)


class Join:
    def __init__(self, journal: Journal, record: Record) -> None:
        assert record.children is not None
        self._journal = journal
        self.launcher = Launcher(journal)
        self._limit = record.limit
        self.first, self._count = record.children["first"], record.children["count"]
        self._topics = join_topics(journal.run_id, self.first, record)
        self.topic = self._topics[-1]
        self._added_topic, self._jobs_topic = side_topics(self.topic)
        self.retried = len(record.rounds) > 1
        self.last = 0, 0
        """The time and the order of the latest ending that has been read."""
        self.members: Sequence[int] = (
            range(self._count) if record.members is None else record.members
        )
        self.size = len(self.members)
        """How many of them will end. A cancel of the workflow leaves some that are never added."""
        self._record = record
        self._progress: _Progress | None = None

    @property
    def shown(self) -> JoinProgress:
        earlier = self._count - len(self.members)
        return {"topic": self.topic, "earlier": earlier, "total": self._count}

    async def unfinished(self) -> list[int]:
        """The children that no round has a result of."""
        endings = await self.endings()
        return [index for index in range(self._count) if not isinstance(endings.get(index), str)]

    async def endings(
        self, check_size: Callable[[int], None] | None = None
    ) -> dict[int, str | Ended]:
        """By index, each child's result as text, or else its ending in this round.

        `check_size` is given their size after each page, so that too many are never in memory.
        """
        endings: dict[int, str | Ended] = {}
        size = 0
        async for topic, entries in self._journal.entries(self._topics):
            for entry in entries:
                add_ending(endings, entry, latest_round=topic == self.topic)
                if topic == self.topic:
                    self.last = entry.at, entry.order
                if isinstance(result := endings.get(int(entry.id)), str):
                    size += len(result)
            if check_size:
                check_size(size)
        return endings

    async def add_children(self, make: Make | None, permit: Permit | None) -> int:
        """Add as many as there is room for. Returns how many endings to wait for next.

        Without `make`, the first ones must have been added by an earlier call. `permit` is awaited
        before anything is written.
        """
        journal = self._journal
        ended, marks = await journal.count([self.topic, self._added_topic])
        if self._progress is None and marks:
            [last] = await journal.read(self._added_topic, marks - 1, marks)
            self._progress = from_json(last.data)
        progress = self._progress or {"added": 0, "adding": 0}
        added, adding = progress["added"], progress["adding"]
        if self._limit and not self.retried and journal.history.precedes_cancel(self._record):
            self.size = adding
        size = self.size
        upto = size if self._limit is None else min(size, max(adding, ended + self._limit))
        if upto > added:
            if permit is not None:
                await permit()
            if self._limit is not None and self._progress is None and make is not None:
                await self._keep(make(self.members))
            if self._limit is None and make is not None:
                children = make(self.members[added:upto])
            else:
                children = await self._kept(added, upto)
            await self._note({"added": added, "adding": upto})
            again = self.unfinished if self.retried else None
            await self.launcher.launch(children, unsure=adding > added, again=again)
            await self._note({"added": upto, "adding": upto})
        return size if max(upto, added) == size else ended + 1

    async def _keep(self, children: Sequence[Child]) -> None:
        entries = [(str(child.index), _child_codec().dump_json(child)) for child in children]
        await self._journal.write(self._jobs_topic, entries)

    async def _kept(self, start: int, stop: int) -> list[Child]:
        entries = await self._journal.read(self._jobs_topic, start, stop)
        children = [_child_codec().validate_json(entry.data) for entry in entries]
        for child in children:  # format 2 had another name for the callback, and no owner
            child.job.callback = self.launcher.callback(child.topic, child.index)
            child.job.owner = self._journal.run_id
        return children

    async def _note(self, progress: _Progress) -> None:
        id = f"{progress['added']}-{progress['adding']}"
        await self._journal.write(self._added_topic, [(id, to_json(progress))])
        self._progress = progress


def side_topics(topic: str) -> tuple[str, str]:
    """A round's second and third topics."""
    return f"{topic} added", f"{topic} jobs"

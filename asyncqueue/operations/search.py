"""Listing and counting the jobs that a filter matches, for someone who is waiting for the answer.

A store finds a task's or an error's jobs by reading through a state's, so each search here gives up
after a while, and says so.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Filters, Queue
from asyncqueue.api.selection import Selection
from asyncqueue.api.selector import Selector
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations import parsing
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values.model import FINISHED, JobInfo, JobPage, State

_LEAST_READS = 20
_SECONDS = 1.0


class _Budget:
    """A search may make `_LEAST_READS` reads, and more until `_SECONDS` have passed."""

    def __init__(self) -> None:
        self._reads = 0
        self._end = time.monotonic() + _SECONDS

    def spend(self) -> bool:
        """Count a read, and return whether another is allowed."""
        self._reads += 1
        return self._reads <= _LEAST_READS or time.monotonic() < self._end


async def find_page(
    queue: Queue, state: State, filters: Filters, cursor: str | None, rows: int
) -> JobPage:
    """About `rows` matching jobs, finished ones latest first. Fewer if they are far apart."""
    found: list[JobInfo] = []
    budget, limit = _Budget(), rows
    while budget.spend():
        page = await queue.page(
            state, cursor=cursor, limit=limit, reverse=state in FINISHED, **filters
        )
        if len(page.jobs) > rows:  # a long read met many matches, so a short one will do
            limit = rows
            continue
        found += page.jobs
        if (cursor := page.cursor) is None or len(found) >= rows:
            break
        # A store may apply the limit before a filter, so rare matches need long reads.
        limit = BATCH if len(page.jobs) * BATCH <= limit * rows else rows
    return JobPage(jobs=tuple(found), cursor=cursor)


async def count_matches(app: App, queue: Queue, selector: Selector) -> tuple[int, bool]:
    """How many jobs match, and whether that is all of them."""
    selection, budget = Selection(state_of(app), queue.name, selector), _Budget()
    if selector == Selector(states=selector.states):
        return (await selection.count()).jobs, True
    count = 0
    async for page in selection.pages():
        count += len(page)
        if not budget.spend():
            return count, False
    return count, True


async def whole_task_name(
    name: str, known: Iterable[str], queues: Sequence[Queue], states: Sequence[State]
) -> str:
    """The task that `name` stands for: `send` will do for `shop.send`.

    A task that has never run is known only from its jobs, so these are searched too.
    """
    names, budget = parsing.full_names(name, known), _Budget()
    for queue in queues:
        for state in states:
            cursor: str | None = ""
            while not names and cursor is not None and budget.spend():
                page = await queue.page(state, cursor=cursor, limit=BATCH)
                names = parsing.full_names(name, (job.task for job in page.jobs))
                cursor = page.cursor
    if len(names) > 1:
        raise ConfigurationError(f"{name!r} may be {' or '.join(names)}; give the whole name")
    return names[0] if names else name

"""Choosing a queue's jobs, and acting on all that are chosen, a bounded batch at a time."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import compress
from typing import Any

from pydantic_core import to_jsonable_python

from asyncqueue.api.job import change
from asyncqueue.client import Client
from asyncqueue.durable.control.history import prepare_retry
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import BATCH, Action
from asyncqueue.values import checks, meta
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import CRASHED, STATES, State

UNFINISHED: tuple[State, ...] = ("scheduled", "waiting", "active")
"""In the order in which jobs usually pass through them."""

BULK_BATCH = 100
"""A bulk action's batch: small, since a store's other clients wait while it is applied."""
_BODIES_BATCH = 50
_ABSENT = object()

OnProgress = Callable[[int], object]
"""Hears how many jobs have been dealt with so far."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Selector:
    """A job is chosen if it meets every condition that is given."""

    states: tuple[State, ...] = STATES
    task: str | None = None
    group: str | None = None
    where: Mapping[str, Any] | None = None
    """Arguments and their values. `order.id` names a field of the argument `order`."""
    error: str | None = None
    """Text in the latest error, written as `Type: message`, in any case."""
    skip_crashes: bool = False
    """Leave out the jobs that failed by killing their workers."""
    before: datetime | None = None
    """Only jobs that had been enqueued by then, and finished ones that had finished by then."""

    def __post_init__(self) -> None:
        for state in self.states:
            if state not in STATES:
                raise ConfigurationError(
                    f"unknown state {checks.brief(state)}; there are {', '.join(STATES)}"
                )
        if self.task is not None:
            checks.name("a task's name", self.task)
        if self.group is not None:
            checks.name("a group's name", self.group)
        # An empty text would match every error, which a destructive caller is unlikely to mean.
        if self.error is not None and not (isinstance(self.error, str) and self.error):
            raise ConfigurationError(f"error= takes some text, got {checks.brief(self.error)}")
        if self.where is not None:
            object.__setattr__(self, "where", _as_json(self.where))

    def admits(self, job: StoredJob, before: int | None) -> bool:
        """Every condition but `where`, and those that a store's scan applies."""
        if before is not None:
            # A job that has fallen due since was not among the waiting ones then.
            since = job.ready_at if self.states == ("waiting",) else job.enqueued_at
            if (job.finished_at or since) > before:
                return False
        last = job.errors[-1] if job.errors else None
        if self.skip_crashes and last is not None and last.type == CRASHED:
            return False
        return self.error is None or (
            last is not None and self.error.casefold() in str(last).casefold()
        )


@dataclass(frozen=True, slots=True)
class Count:
    jobs: int
    complete: bool
    """False if counting stopped early, so that there may be more."""


class Selection:
    """The jobs of one queue that a selector chooses."""

    def __init__(self, client: Client, queue: str, selector: Selector) -> None:
        self._client = client
        self._queue = queue
        self._selector = selector
        before = selector.before
        self._before = None if before is None else checks.instant("before", before)

    async def page(
        self, state: State, cursor: str | None, limit: int, reverse: bool = False
    ) -> tuple[list[StoredJob], str | None]:
        selector = self._selector
        jobs, cursor = await self._client.ask(
            lambda store: store.scan(
                self._queue,
                state,
                task=selector.task,
                group=selector.group,
                cursor=cursor,
                limit=limit,
                reverse=reverse,
            )
        )
        jobs = [job for job in jobs if selector.admits(job, self._before)]
        return await self._with_arguments(jobs, selector.where) if selector.where else jobs, cursor

    async def pages(
        self, *, size: int = BATCH, reverse: bool = False
    ) -> AsyncIterator[list[StoredJob]]:
        """Each page has jobs of one state, and may be empty."""
        for state in self._selector.states:
            async for page in self._pages_of(state, size, reverse):
                yield page

    async def count(self, *, most_pages: int | None = None) -> Count:
        """How many jobs are chosen. Each page that is read has up to `BATCH` candidates."""
        selector = self._selector
        if selector == Selector(states=selector.states):
            state = await self._client.ask(lambda store: store.inspect(self._queue))
            return Count(sum(state.counts[each] for each in selector.states), True)
        total = read = 0
        async for page in self.pages():
            if read == most_pages:
                return Count(total, False)
            total, read = total + len(page), read + 1
        return Count(total, True)

    async def existing(self, most: int | None = None) -> AsyncIterator[list[StoredJob]]:
        """Pages for a bulk action: of jobs that exist now, so that it ends under any inflow."""
        left = await self._fix_scope(most)
        async for page in self.pages(size=BULK_BATCH):
            if page:
                yield page[:left]
            if (left := left - len(page)) <= 0:
                return

    async def apply(
        self, action: Action, *, most: int | None = None, progress: OnProgress | None = None
    ) -> int:
        """Act on the chosen jobs that exist now, `most` at most, and return how many changed."""
        most, changed = await self._fix_scope(most), 0
        # Workers move unfinished jobs from state to state, so a pass can miss some.
        chase = action == "cancel" and len(self._selector.states) > 1
        while True:
            before_pass = changed
            async for page in self.pages(size=BULK_BATCH):
                if changed >= most:
                    return changed
                if jobs := page[: most - changed]:
                    only = None if chase else jobs[0].state
                    changed += await _change(self._client, self._queue, action, jobs, only)
                    if progress:
                        progress(changed)
            if not chase or changed == before_pass:
                return changed

    async def _fix_scope(self, most: int | None) -> int:
        """Shut out the jobs that come later, and return the most that may be touched.

        The count shuts out those that come within the same millisecond.
        """
        state = await self._client.ask(lambda store: store.inspect(self._queue))
        self._before = state.now if self._before is None else min(self._before, state.now)
        present = sum(state.counts[each] for each in self._selector.states)
        return present if most is None else min(most, present)

    async def _pages_of(
        self, state: State, size: int, reverse: bool
    ) -> AsyncIterator[list[StoredJob]]:
        cursor = None
        while True:
            jobs, cursor = await self.page(state, cursor, size, reverse)
            yield jobs
            if cursor is None:
                return

    async def _with_arguments(
        self, jobs: list[StoredJob], where: Mapping[str, Any]
    ) -> list[StoredJob]:
        chosen = []
        for start in range(0, len(jobs), _BODIES_BATCH):
            some = jobs[start : start + _BODIES_BATCH]
            found = await _find(self._client, self._queue, [job.id for job in some], bodies=True)
            for job, whole in zip(some, found, strict=True):
                arguments = decode_data(whole.payload) if whole else None
                if all(_same(_look_up(arguments, path), value) for path, value in where.items()):
                    chosen.append(job)
        return chosen


async def change_listed(
    client: Client, queue: str, action: Action, ids: Sequence[str], *, only: State
) -> int:
    """Act on those of these jobs that are still in the state in which they were seen."""
    changed = 0
    for start in range(0, len(ids), BULK_BATCH):
        some = ids[start : start + BULK_BATCH]
        if action != "delete":
            jobs = [job for job in await _find(client, queue, some, bodies=False) if job]
            changed += await _change(client, queue, action, jobs, only)
        else:
            changed += await change(client, queue, action, some, only=only)
    return changed


async def _change(
    client: Client, queue: str, action: Action, jobs: Sequence[StoredJob], only: State | None
) -> int:
    if action == "retry":  # a workflow that has compensated for its failure must not resume
        allowed = await asyncio.gather(*(prepare_retry(client, queue, job, None) for job in jobs))
        jobs = list(compress(jobs, allowed))
    by_retention: dict[int | None, list[str]] = defaultdict(list)
    for job in jobs:
        keep = meta.retention(meta.load(job.meta)) if action == "cancel" else None
        by_retention[keep].append(job.id)
    return sum(
        [
            await change(client, queue, action, ids, only=only, keep=keep)
            for keep, ids in by_retention.items()
        ]
    )


async def _find(
    client: Client, queue: str, ids: Sequence[str], *, bodies: bool
) -> list[StoredJob | None]:
    return await client.ask(lambda store: store.find(queue, ids, bodies=bodies))


def _as_json(where: object) -> dict[str, Any]:
    problem = f"where= must map arguments' names to JSON values, got {checks.brief(where)}"
    if not isinstance(where, Mapping) or not all(isinstance(name, str) for name in where):
        raise ConfigurationError(problem)
    try:
        values: dict[str, Any] = to_jsonable_python(
            dict(where), by_alias=False, bytes_mode="base64"
        )
    except (ValueError, TypeError, RecursionError):
        raise ConfigurationError(problem) from None
    return values


def _look_up(data: Any, path: str) -> Any:
    for name in [path] if isinstance(data, dict) and path in data else path.split("."):
        data = data.get(name, _ABSENT) if isinstance(data, dict) else _ABSENT
    return data


def _same(found: Any, wanted: Any) -> bool:
    """Python calls True equal to 1, and JSON doesn't."""
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)

"""Choosing a queue's jobs, and acting on all that are chosen, a bounded batch at a time."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import groupby

from asyncqueue.api.actions import change
from asyncqueue.api.selector import Selector
from asyncqueue.api.state import AppState
from asyncqueue.client import Client
from asyncqueue.durable.control import access, actions
from asyncqueue.stores.contract.changes import Action, Change
from asyncqueue.stores.contract.records import QueueState, StoredJob
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values import checks, meta
from asyncqueue.values.model import STATES, State

UNFINISHED: tuple[State, ...] = ("scheduled", "waiting", "active")
"""In the order in which jobs usually pass through them."""

BULK_BATCH = 100
"""A bulk action's batch: small, since a store's other clients wait while it is applied."""
_BODIES_BATCH = 50

OnProgress = Callable[[int], object]
"""Hears how many jobs have been dealt with so far."""


@dataclass(frozen=True, slots=True)
class Count:
    jobs: int
    complete: bool
    """False if counting stopped early, so that there may be more."""
    at: datetime
    """The store's time. As a selector's `before`, it confines an action to these jobs."""


class Selection:
    """The jobs of one queue that a selector chooses."""

    def __init__(self, app: AppState, queue: str, selector: Selector) -> None:
        self._app = app
        self._client = app.client
        self._queue = queue
        self._selector = selector
        self.before = None if selector.before is None else checks.instant("before", selector.before)
        """Jobs that entered their state later are left out. The store checks this again."""
        self._existed_at: int | None = None
        """Jobs that were enqueued later, or finished later, are left out."""
        self.out_of_sequence = 0
        """How many jobs a retry has left out, because they are no longer in their sequences."""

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
                sequence=selector.sequence,
                cursor=cursor,
                limit=limit,
                reverse=reverse,
            )
        )
        jobs = [job for job in jobs if self._in_time(job) and selector.admits(job)]
        return await self._matching_arguments(jobs) if selector.where else jobs, cursor

    async def pages(
        self, *, size: int = BATCH, reverse: bool = False
    ) -> AsyncIterator[list[StoredJob]]:
        """Each page has jobs of one state, and may be empty."""
        for state in sorted(self._selector.states, key=STATES.index):
            cursor = None
            while True:
                jobs, cursor = await self.page(state, cursor, size, reverse)
                yield jobs
                if cursor is None:
                    break

    async def count(self, *, most_pages: int | None = None) -> Count:
        """How many jobs are chosen. Each page that is read has up to `BATCH` candidates."""
        selector, state = self._selector, await self._inspect()
        at = checks.to_datetime(state.now)
        if selector == Selector(states=selector.states):
            return Count(sum(state.counts[each] for each in selector.states), True, at)
        total = read = 0
        as_of_now = replace(selector, before=selector.before or at)
        async for page in Selection(self._app, self._queue, as_of_now).pages():
            if read == most_pages:
                return Count(total, False, at)
            total, read = total + len(page), read + 1
        return Count(total, True, at)

    async def existing(self, most: int | None = None) -> AsyncIterator[list[StoredJob]]:
        """Pages for a bulk action: of jobs that exist now, so that it ends under any inflow."""
        left = await self._fix_scope(most)
        async for page in self.pages(size=BULK_BATCH):
            if left <= 0:
                return
            if page:
                yield page[:left]
            left -= len(page)

    async def apply(
        self,
        action: Action,
        *,
        most: int | None = None,
        progress: OnProgress | None = None,
        force: bool = False,
    ) -> int:
        """Act on the chosen jobs that exist now, `most` at most, and return how many changed."""
        most, changed = await self._fix_scope(most), 0
        # Workers move unfinished jobs from state to state, so one pass can miss some.
        repeat = action == "cancel" and self.before is None
        # A workflow stays unfinished while it cleans up, so a later pass would count it again.
        cleaning_up: set[str] = set()
        while True:
            changed_before = changed
            async for page in self._pages_for(action):
                if changed >= most:
                    return changed
                if jobs := [job for job in page if job.id not in cleaning_up][: most - changed]:
                    only = None if repeat else jobs[0].state
                    changed += await _act(
                        self._client, self._queue, action, jobs, only, self.before, force
                    )
                    if action == "cancel":
                        cleaning_up.update(job.id for job in jobs if _may_clean_up(job))
                    if progress:
                        progress(changed)
            if not repeat or changed == changed_before:
                return changed

    async def _pages_for(self, action: Action) -> AsyncIterator[list[StoredJob]]:
        """The chosen jobs, in an order in which the action keeps each sequence's own."""
        emptied: set[str] = set()
        async for page in self.pages(size=BULK_BATCH):
            if action == "retry":
                self.out_of_sequence += sum(map(_has_left_its_sequence, page))
                page = [job for job in page if not _has_left_its_sequence(job)]
            elif page and page[0].state == "scheduled":
                # From the back: otherwise the turn could pass to a job whose predecessors are gone.
                for name in await self._with_jobs_behind(page, emptied):
                    emptied.add(name)
                    async for jobs in self._of_sequence(name).pages(size=BULK_BATCH, reverse=True):
                        yield jobs
                page = [job for job in page if job.sequence not in emptied]
            yield page

    async def _with_jobs_behind(self, jobs: Sequence[StoredJob], but: set[str]) -> list[str]:
        """Those of the jobs' sequences in which some job waits for its turn."""
        names = sorted({job.sequence for job in jobs if job.sequence} - but)
        if not names:
            return []
        found = await self._client.ask(lambda store: store.sequences(self._queue, names=names))
        return [sequence.name for sequence in found if sequence.behind]

    def _of_sequence(self, name: str) -> Selection:
        selector = replace(self._selector, states=("scheduled",), sequence=name)
        part = Selection(self._app, self._queue, selector)
        part.before, part._existed_at = self.before, self._existed_at
        return part

    async def _fix_scope(self, most: int | None) -> int:
        """Shut out the jobs that come later, and return the most that may be touched.

        The count shuts out those that come within the same millisecond.
        """
        state, selector = await self._inspect(), self._selector
        if self.before is None and len(selector.states) > 1:
            self._existed_at = state.now
        else:
            self.before = state.now if self.before is None else min(self.before, state.now)
        if selector.where and selector.before is None:  # else they have been counted already
            async for _ in self.pages():  # a refusal must come before any job is changed
                pass
        present = sum(state.counts[each] for each in selector.states)
        return present if most is None else min(most, present)

    def _in_time(self, job: StoredJob) -> bool:
        if self.before is not None:
            return job.since <= self.before
        return self._existed_at is None or (job.finished_at or job.enqueued_at) <= self._existed_at

    async def _inspect(self) -> QueueState:
        return await self._client.ask(lambda store: store.inspect(self._queue))

    async def _matching_arguments(self, jobs: list[StoredJob]) -> list[StoredJob]:
        chosen = []
        for start in range(0, len(jobs), _BODIES_BATCH):
            some = jobs[start : start + _BODIES_BATCH]
            found = await _find(self._client, self._queue, [job.id for job in some], bodies=True)
            for job, whole in zip(some, found, strict=True):
                task = self._app.tasks.get(job.task)
                if whole and self._selector.matches_arguments(whole, task.codec if task else None):
                    chosen.append(job)
        return chosen


async def change_listed(
    app: AppState,
    queue: str,
    action: Action,
    ids: Sequence[str],
    *,
    only: State,
    before: datetime | None = None,
    force: bool = False,
) -> int:
    """Act on those of these jobs that are still in the state in which they were seen."""
    client = app.client
    limit = None if before is None else checks.instant("before", before)
    changed = 0
    for start in range(0, len(ids), BULK_BATCH):
        some = ids[start : start + BULK_BATCH]
        if action == "delete":  # a job whose record is lost may still have parts to delete
            changed += await change(client, queue, Change(action, some, only=only, before=limit))
        else:
            jobs = [job for job in await _find(client, queue, some, bodies=False) if job]
            changed += await _act(client, queue, action, jobs, only, limit, force)
    return changed


def _may_clean_up(job: StoredJob) -> bool:
    """A workflow that was enqueued by its name alone looks like any other job that has started."""
    return job.started_at is not None or "workflow" in meta.load(job.meta)


def _has_left_its_sequence(job: StoredJob) -> bool:
    """It was cancelled or skipped, so it would now run after jobs that were stored later."""
    return bool(job.sequence) and job.finished_at is not None and not job.blocks_sequence


def _in_cancelling_order(jobs: Sequence[StoredJob]) -> Iterator[list[StoredJob]]:
    """A cancel sends one request for each kind of job, which must not reorder a sequence's jobs."""

    def kind(job: StoredJob) -> tuple[int, bool]:
        facts = meta.load(job.meta)
        return meta.retention(facts), "workflow" in facts

    behind = (job for job in jobs if job.behind_sequence)
    for _, run in groupby(behind, kind):
        yield list(run)
    if others := [job for job in jobs if not job.behind_sequence]:
        yield others


async def _act(
    client: Client,
    queue: str,
    action: Action,
    jobs: Sequence[StoredJob],
    only: State | None,
    before: int | None,
    force: bool,
) -> int:
    if action == "cancel":
        cancel = partial(actions.cancel, client, queue, force=force, only=only, before=before)
        return sum([await cancel(part) for part in _in_cancelling_order(jobs)])
    if action == "retry":
        return await actions.retry(client, queue, jobs, only=only, before=before)
    ids, task = [job.id for job in jobs], access.task_of(jobs)
    return await change(client, queue, Change(action, ids, only=only, before=before, task=task))


async def _find(
    client: Client, queue: str, ids: Sequence[str], *, bodies: bool
) -> list[StoredJob | None]:
    return await client.ask(lambda store: store.find(queue, ids, bodies=bodies))

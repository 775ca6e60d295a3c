"""A handle on one queue: looking inside it, and acting on it as a whole."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypedDict, Unpack

from asyncqueue.api import transfer
from asyncqueue.api.job import Job
from asyncqueue.api.reading import describe
from asyncqueue.api.recording import recorded
from asyncqueue.api.selection import UNFINISHED, Selection
from asyncqueue.api.selector import Selector
from asyncqueue.api.spec import JobAddress
from asyncqueue.api.state import AppState
from asyncqueue.api.transfer import Transferred
from asyncqueue.client.presence import describe_workers
from asyncqueue.errors import ConfigurationError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import QueueState
from asyncqueue.stores.contract.store import BATCH, HISTORY_MINUTES
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.limits import Limit, Limits
from asyncqueue.values.model import (
    FINISHED,
    STATES,
    GroupInfo,
    JobInfo,
    JobPage,
    Sample,
    SequenceInfo,
    State,
    TaskSample,
    WorkerInfo,
)


@dataclass(frozen=True, kw_only=True, slots=True)
class QueueInfo:
    """One queue at one moment."""

    name: str
    at: datetime
    """The store's time."""
    counts: dict[State, int]
    oldest_age: float | None
    """For how many seconds the longest-waiting job at the front of the queue has been due."""
    paused: bool
    limit: Limit
    group_limit: Limit
    limits_overridden: bool
    """Whether the limits come from `set_limits()` rather than from the code."""
    workers: tuple[WorkerInfo, ...]
    paused_until: datetime | None = None
    """When a timed pause, or a hold by `Snooze(scope="queue")`, ends."""
    suspended: int = 0
    """How many of the scheduled jobs are waiting workflows."""
    behind_key: int = 0
    """How many of the scheduled jobs wait for a running job with their key."""
    claimable_age: float | None = None
    """Like `oldest_age`, among the jobs that only want a free worker."""
    behind_sequence: int = 0
    """How many of the scheduled jobs wait for their turn in a sequence."""
    blocked_sequences: int = 0
    """How many sequences are held up by a failed job."""


class Filters(TypedDict, total=False):
    """The keywords that choose jobs. A job must meet all that are given."""

    task: str | None
    group: str | None
    sequence: str | None
    where: Mapping[str, Any] | None
    """Arguments and their values, such as `{"order": 7}` or `{"order.id": 7}`."""
    error: str | None
    """Text in the latest error, written as `Type: message`, in any case."""


class Queue:
    """Get one from `app.queue(name)`."""

    def __init__(self, app: AppState, name: str) -> None:
        self._app = app
        self._client = app.client
        self.name = checks.name("a queue's name", name)

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    def job(self, id: str) -> Job[Any]:
        """A handle on any job in this queue. Its result is plain JSON data."""
        return Job(self._app, JobAddress(self.name, checks.name("a job's id", id)))

    @recorded
    async def counts(self) -> dict[State, int]:
        """How many jobs are in each state."""
        return (await self._inspect()).counts

    @recorded
    async def info(self) -> QueueInfo:
        """Counts, settings and live workers."""
        state = await self._inspect()
        limits = state.override or state.declared or Limits()
        return QueueInfo(
            name=self.name,
            at=checks.to_datetime(state.now),
            counts=state.counts,
            oldest_age=_age(state.oldest_ready_at, state.now),
            paused=state.paused,
            limit=limits.limit,
            group_limit=limits.group_limit,
            limits_overridden=state.override is not None,
            workers=await describe_workers(self._client, state.workers),
            paused_until=checks.optional_datetime(state.paused_until),
            suspended=state.suspended,
            behind_key=state.behind_key,
            claimable_age=_age(state.oldest_claimable_at, state.now),
            behind_sequence=state.behind_sequence,
            blocked_sequences=state.blocked_sequences,
        )

    @recorded
    async def history(self, *, minutes: int = 60) -> list[Sample]:
        """What happened in each of the last minutes, up to a day's. Quiet ones are left out."""
        checks.integer("minutes", minutes, 1, HISTORY_MINUTES)
        return await self._client.ask(lambda store: store.queue_stats(self.name, minutes))

    @recorded
    async def tasks(self) -> list[str]:
        """The names of the tasks that have had attempts here in the last day."""
        return await self._client.ask(lambda store: store.tasks_with_stats(self.name))

    @recorded
    async def task_history(self, task: str, *, minutes: int = 60) -> list[TaskSample]:
        """Like `history`, for one task and with its run times. Workers report every few seconds."""
        task = checks.name("a task's name", task)
        checks.integer("minutes", minutes, 1, HISTORY_MINUTES)
        rows = await self._client.ask(lambda store: store.task_stats(self.name, task, minutes))
        return [
            TaskSample(
                at=checks.to_datetime(row.minute * 60_000),
                completed=row.completed,
                failed=row.failed,
                retried=row.retried,
                ran=row.ran / 1e6,
                longest=row.longest / 1e6,
            )
            for row in rows
        ]

    @recorded
    async def groups(self, *, limit: int = 10) -> list[GroupInfo]:
        """The groups with the largest backlogs, largest first."""
        checks.integer("limit", limit, 1, BATCH)
        groups = await self._client.ask(lambda store: store.groups(self.name, limit))
        now = (await self._inspect()).now if groups else 0
        return [
            GroupInfo(
                name=group.name,
                waiting=group.waiting,
                active=group.active,
                oldest=_age(group.oldest_ready_at, now),
                held_until=checks.optional_datetime(group.held_until),
            )
            for group in groups
        ]

    @recorded
    async def sequence(self, name: str) -> SequenceInfo | None:
        """Whose turn it is in a sequence, and how many jobs wait. None if it has no jobs."""
        found = await self._sequences([checks.name("a sequence's name", name)], 1)
        return found[0] if found else None

    @recorded
    async def blocked_sequences(self, *, limit: int = 50) -> list[SequenceInfo]:
        """The sequences that a failed job holds up, longest blocked first."""
        return await self._sequences(None, checks.integer("limit", limit, 1, BATCH))

    async def jobs(
        self, state: State | None = None, *, reverse: bool = False, **filters: Unpack[Filters]
    ) -> AsyncIterator[JobInfo]:
        """The jobs in one state or in all, read a page at a time. See `page`."""
        for each in STATES if state is None else (state,):
            cursor = None
            while True:
                page = await self.page(each, cursor=cursor, limit=BATCH, reverse=reverse, **filters)
                for job in page.jobs:
                    yield job
                if (cursor := page.cursor) is None:
                    break

    @recorded
    async def page(
        self,
        state: State,
        *,
        cursor: str | None = None,
        limit: int = 50,
        reverse: bool = False,
        **filters: Unpack[Filters],
    ) -> JobPage:
        """One page of jobs: waiting ones by priority, the others oldest first.

        Each call reads a bounded number of jobs, so with a filter a page may be short, or empty,
        and still have a cursor.
        """
        checks.integer("limit", limit, 1, BATCH)
        if not isinstance(cursor, str | None):
            raise ConfigurationError(
                f"{checks.brief(cursor)} is not a cursor; pass one from an earlier page"
            )
        selection = self._select((state,), filters)
        jobs, cursor = await selection.page(state, cursor or None, limit, reverse)
        return JobPage(jobs=tuple(describe(self.name, job) for job in jobs), cursor=cursor)

    @recorded
    async def pause(self, *, duration: Duration | None = None) -> None:
        """Stop every worker from starting this queue's jobs, for `duration` or until `resume()`.

        Running ones finish.
        """
        span = None
        if duration is not None:
            span = checks.millis(checks.seconds("duration", duration, positive=True))
        await self._client.ask(lambda store: store.set_paused(self.name, True, span))

    @recorded
    async def resume(self) -> None:
        await self._client.ask(lambda store: store.set_paused(self.name, False))

    @recorded
    async def cancel_jobs(
        self, state: State | None = None, *, force: bool = False, **filters: Unpack[Filters]
    ) -> int:
        """Cancel the unfinished jobs, in one state or in all, and return how many there were.

        Workflows clean up first, unless `force` is given; see `Job.cancel`.
        """
        if state in FINISHED:
            raise ConfigurationError(f"{state} jobs have finished; to delete them, use purge()")
        states = UNFINISHED if state is None else (state,)
        return await self._select(states, filters).apply(
            "cancel", force=checks.boolean("force", force)
        )

    @recorded
    async def retry_failed(self, **filters: Unpack[Filters]) -> int:
        """Run the dead letters afresh, each once, and return how many there were.

        A job that was skipped stays failed, since it would now run out of its sequence's order.
        """
        selection = self._select(("failed",), filters)
        retried = await selection.apply("retry")
        if selection.out_of_sequence:
            log.warning(
                "jobs that were skipped stay failed, since they would run out of order",
                jobs=selection.out_of_sequence,
                queue=self.name,
                advice="to run one at the back of its sequence, retry it by its id",
            )
        return retried

    @recorded
    async def purge(self, state: State, **filters: Unpack[Filters]) -> int:
        """Delete the jobs in a state, and return how many there were."""
        if state == "active":
            raise ConfigurationError("active jobs can't be purged; cancel them, or let them finish")
        return await self._select((state,), filters).apply("delete")

    @recorded
    async def move(
        self, to: str | Queue, /, state: State | None = None, **filters: Unpack[Filters]
    ) -> Transferred:
        """Move jobs, in one state or in all, to another queue as they are; return how many.

        Jobs that are active, keyed or in a sequence stay, and so do workflows, their children, and
        jobs whose ids the other queue has. The result's `skipped` counts them.
        """
        name = checks.name("a queue's name", to.name if isinstance(to, Queue) else to)
        selector = _selector(STATES if state is None else (state,), filters)
        return transfer.reported(await transfer.move(self._app, self.name, name, selector))

    @recorded
    async def remove(self) -> bool:
        """Forget the queue. False if it has a job, a schedule or a live worker."""
        return await self._client.ask(lambda store: store.remove(self.name))

    @recorded
    async def prune(self) -> int:
        """Delete the jobs that outlived their retention, as workers do. Returns how many."""
        total = 0
        while True:
            pruned = await self._client.ask(lambda store: store.prune(self.name))
            total += pruned
            if pruned < BATCH:
                return total
            await asyncio.sleep(0)

    @recorded
    async def set_limits(
        self, *, limit: Limit | None = None, group_limit: Limit | None = None
    ) -> None:
        """Override the limits in the code until `reset_limits()`.

        One that isn't given stays as it is now; `Limit()` lifts it.
        """
        now = await self.info()
        limits = Limits(
            limit=now.limit if limit is None else limit,
            group_limit=now.group_limit if group_limit is None else group_limit,
        )
        await self._client.ask(lambda store: store.set_limits(self.name, "override", limits))

    @recorded
    async def reset_limits(self) -> None:
        """Return to the limits in the code."""
        await self._client.ask(lambda store: store.set_limits(self.name, "override", None))

    async def _sequences(self, names: list[str] | None, limit: int) -> list[SequenceInfo]:
        found = await self._client.ask(
            lambda store: store.sequences(self.name, names=names, limit=limit)
        )
        return [
            SequenceInfo(name=each.name, job=each.job, blocked=each.blocked, behind=each.behind)
            for each in found
        ]

    async def _inspect(self) -> QueueState:
        return await self._client.ask(lambda store: store.inspect(self.name))

    def _select(self, states: tuple[State, ...], filters: Filters) -> Selection:
        return Selection(self._app, self.name, _selector(states, filters))


def _selector(states: tuple[State, ...], filters: Filters) -> Selector:
    known = Filters.__annotations__
    for name in filters.keys() - known.keys():
        raise ConfigurationError(f"unknown filter {name!r}; there are {', '.join(known)}")
    return Selector(states=states, **filters)


def _age(since: int | None, now: int) -> float | None:
    return None if since is None else max(0, now - since) / 1000

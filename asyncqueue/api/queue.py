"""A handle on one queue: looking inside it, and acting on it as a whole."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from asyncqueue.api.job import Job, describe
from asyncqueue.client import Client
from asyncqueue.client.presence import WorkerMetadata
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import QueueState, StoredJob
from asyncqueue.stores.contract.store import BATCH, HISTORY_MINUTES, Action
from asyncqueue.values import checks
from asyncqueue.values.limits import Limit, Limits
from asyncqueue.values.model import STATES, JobInfo, JobPage, Sample, State, WorkerInfo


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


class Queue:
    """Get one from `app.queue(name)`."""

    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self.name = checks.name("a queue's name", name)

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    def job(self, id: str) -> Job[Any]:
        """A handle on any job in this queue. Its result is plain JSON data."""
        return Job(self._client, self.name, checks.name("a job's id", id))

    async def counts(self) -> dict[State, int]:
        """How many jobs are in each state."""
        return (await self._inspect()).counts

    async def info(self) -> QueueInfo:
        """Counts, settings and live workers."""
        state = await self._inspect()
        limits = state.override or state.declared or Limits()
        oldest = state.oldest_ready_at
        return QueueInfo(
            name=self.name,
            at=checks.to_datetime(state.now),
            counts=state.counts,
            oldest_age=None if oldest is None else max(0, state.now - oldest) / 1000,
            paused=state.paused,
            limit=limits.limit,
            group_limit=limits.group_limit,
            limits_overridden=state.override is not None,
            workers=tuple(WorkerMetadata.of(worker).describe(worker) for worker in state.workers),
        )

    async def history(self, *, minutes: int = 60) -> list[Sample]:
        """What happened in each of the last minutes, up to a day's. Quiet ones are left out."""
        checks.integer("minutes", minutes, 1, HISTORY_MINUTES)
        return await self._client.ask(lambda store: store.history(self.name, minutes))

    async def jobs(
        self, state: State | None = None, *, task: str | None = None, reverse: bool = False
    ) -> AsyncIterator[JobInfo]:
        """The jobs in one state or in all, read a page at a time. See `page`."""
        for each in STATES if state is None else (state,):
            async for page in self._pages(each, task, reverse):
                for job in page:
                    yield describe(self.name, job)

    async def page(
        self,
        state: State,
        *,
        task: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
        reverse: bool = False,
    ) -> JobPage:
        """One page of jobs: waiting ones by priority, the others oldest first.

        Each call reads a bounded number of jobs, so with `task` a page may be short, or empty,
        and still have a cursor.
        """
        checks.integer("limit", limit, 1, BATCH)
        if not isinstance(cursor, str | None):
            raise ConfigurationError(
                f"{checks.brief(cursor)} is not a cursor; pass one from an earlier page"
            )
        jobs, cursor = await self._scan(state, task, cursor or None, limit, reverse)
        return JobPage(jobs=tuple(describe(self.name, job) for job in jobs), cursor=cursor)

    async def pause(self) -> None:
        """Stop every worker from starting this queue's jobs. Running ones finish."""
        await self._client.ask(lambda store: store.set_paused(self.name, True))

    async def resume(self) -> None:
        await self._client.ask(lambda store: store.set_paused(self.name, False))

    async def retry_failed(self, *, task: str | None = None) -> int:
        """Run the dead letters afresh, each once, and return how many there were."""
        return await self._change_all("retry", "failed", task)

    async def purge(self, state: State, *, task: str | None = None) -> int:
        """Delete the jobs in a state, and return how many there were."""
        if state == "active":
            raise ConfigurationError("active jobs can't be purged; cancel them, or let them finish")
        return await self._change_all("delete", state, task)

    async def prune(self) -> int:
        """Delete the jobs that outlived their retention, as workers do. Returns how many."""
        total = 0
        while True:
            pruned = await self._client.ask(lambda store: store.prune(self.name))
            total += pruned
            if pruned < BATCH:
                return total
            await asyncio.sleep(0)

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

    async def reset_limits(self) -> None:
        """Return to the limits in the code."""
        await self._client.ask(lambda store: store.set_limits(self.name, "override", None))

    async def _inspect(self) -> QueueState:
        return await self._client.ask(lambda store: store.inspect(self.name))

    async def _scan(
        self, state: State, task: str | None, cursor: str | None, limit: int, reverse: bool
    ) -> tuple[list[StoredJob], str | None]:
        if state not in STATES:
            raise ConfigurationError(
                f"unknown state {checks.brief(state)}; there are {', '.join(STATES)}"
            )
        if task is not None:
            checks.name("a task's name", task)
        return await self._client.ask(
            lambda store: store.scan(
                self.name, state, task=task, cursor=cursor, limit=limit, reverse=reverse
            )
        )

    async def _pages(
        self, state: State, task: str | None, reverse: bool = False
    ) -> AsyncIterator[list[StoredJob]]:
        cursor = None
        while True:
            jobs, cursor = await self._scan(state, task, cursor, BATCH, reverse)
            yield jobs
            if cursor is None:
                return

    async def _change_all(self, action: Action, state: State, task: str | None) -> int:
        """Jobs that enter the state meanwhile are left alone, so this ends under any inflow."""
        began = await self._inspect()
        changed = 0
        async for page in self._pages(state, task):
            ids = [job.id for job in page if (job.finished_at or job.enqueued_at) <= began.now]
            changed += await self._change(action, ids, state) if ids else 0
            if changed >= began.counts[state]:
                break
        return changed

    async def _change(self, action: Action, ids: list[str], state: State) -> int:
        return await self._client.ask(
            lambda store: store.change(self.name, action, ids, only=state)
        )

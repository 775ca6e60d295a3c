"""The worker, as users hold it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Self

import anyio

from asyncqueue.api.app import App, state_of
from asyncqueue.api.context import DEFAULT_MAX_STALL
from asyncqueue.errors import AsyncQueueError, ConfigurationError
from asyncqueue.logs import log
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.worker import outcomes
from asyncqueue.worker.run import WorkerRun
from asyncqueue.worker.settings import Settings, available_cores, header_names, weigh

_SHORTEST_LEASE = 0.1


class Worker:
    """Runs an app's jobs on the current event loop. It installs no signal handlers.

    queues        names, or names with weights; by default, every queue that the app names
    concurrency   how many jobs run at once
    lease         how long a lock outlives a crashed worker; not a limit on a job's length
    grace         how long a stop lets running jobs finish before it hands them back
    max_stall     how long locks are kept for a blocked event loop, or for cancelled code
    max_tasks     stop after this many jobs
    max_isolated  how many child processes run isolated jobs at once; by default, one for each core
    log_jobs      whether to log jobs that go well; failures are always logged
    log_headers   the names of headers to show in every line about a job
    """

    def __init__(
        self,
        app: App,
        *,
        queues: Iterable[str] | Mapping[str, int] | None = None,
        concurrency: int = 50,
        lease: Duration = 15,
        grace: Duration = 25,
        max_stall: Duration = DEFAULT_MAX_STALL,
        max_tasks: int | None = None,
        max_isolated: int | None = None,
        log_jobs: bool = True,
        log_headers: Iterable[str] = (),
    ) -> None:
        if not isinstance(app, App):
            raise ConfigurationError(f"a worker needs an App, got {checks.brief(app)}")
        self._app = app
        self._weights = None if queues is None else weigh(queues)
        self._settings = Settings(
            concurrency=checks.integer("concurrency", concurrency, 1),
            lease=checks.seconds("lease", lease),
            grace=checks.seconds("grace", grace),
            max_stall=checks.seconds("max_stall", max_stall),
            max_tasks=None if max_tasks is None else checks.integer("max_tasks", max_tasks, 1),
            max_isolated=checks.integer(
                "max_isolated", available_cores() if max_isolated is None else max_isolated, 1
            ),
            log_jobs=log_jobs,
            log_headers=header_names(log_headers),
        )
        if self._settings.lease < _SHORTEST_LEASE:
            raise ConfigurationError(f"lease must be at least {_SHORTEST_LEASE} seconds")
        self._current: WorkerRun | None = None

    @property
    def id(self) -> str | None:
        """The id under which the worker is listed, new with each start; None before the first."""
        return self._current.id if self._current else None

    @property
    def healthy(self) -> bool:
        """False while the worker can't claim: not started, stopping, dead, or without its store."""
        return self._current is not None and self._current.healthy

    async def run(self, *, burst: bool = False) -> None:
        """Work until stopped or, with `burst`, until nothing is due.

        Cancelling this hands running jobs back at once.
        """
        await _wait_for_end(self._begin(burst))

    async def start(self) -> None:
        """Begin working in the background.

        This raises if the lifespan fails or the store refuses the worker. If the store is merely
        away it returns, and the worker waits for it.
        """
        run = self._begin(burst=False)
        await _wait_for_end(run, unless=run.started)
        run.task.add_done_callback(_announce_death)

    async def stop(self, *, grace: Duration | None = None) -> None:
        """Stop claiming, let jobs finish within the grace period, and hand the rest back.

        If the worker had died in the background, this raises what killed it.
        """
        self.request_stop(grace=grace)
        if self._current is not None:
            await _wait_for_end(self._current)

    def request_stop(self, *, grace: Duration | None = None) -> None:
        """`stop` without waiting, for a callback on the worker's loop. The sooner stop wins."""
        seconds = self._settings.grace if grace is None else checks.seconds("grace", grace)
        if self._current is not None:
            self._current.stop(seconds)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    @asynccontextmanager
    async def lifespan(self, host: object = None, /) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=worker.lifespan)`: the worker runs while the server does."""
        async with self:
            yield

    def _begin(self, burst: bool) -> WorkerRun:
        if self._current is not None and not self._current.task.done():
            raise ConfigurationError("this worker is already running; stop it first")
        for task in state_of(self._app).tasks.values():
            task.codec.check()
        weights = self._weights or weigh(state_of(self._app).queue_names())
        self._current = WorkerRun(self._app, weights, self._settings, burst=burst)
        return self._current


def run_of(worker: Worker) -> WorkerRun:
    """The current or last run of a worker that has been started."""
    assert worker._current is not None
    return worker._current


async def _wait_for_end(run: WorkerRun, unless: asyncio.Future[None] | None = None) -> None:
    """Wait for a run to end, and raise what ended it. A caller that is cancelled ends it."""
    events = [run.task] if unless is None else [run.task, unless]
    try:
        if not run.task.done():
            await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        run.stop(0)
        with anyio.CancelScope(shield=True):
            await asyncio.wait([run.task])
        raise
    if run.task.done() and not run.task.cancelled():
        run.task.result()


def _announce_death(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        failure = outcomes.describe(error, trace=not isinstance(error, AsyncQueueError))
        log.critical(
            "worker died; no jobs are running in this process",
            error=f"{failure.type}: {failure.message}",
            exception=failure.traceback or None,
        )

"""The `App` underneath a Celery app: its tasks and schedules, and how its workers run."""

from __future__ import annotations

import asyncio
import functools
import json
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from time import monotonic
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from asyncqueue import App, Finding, JobContext, JobInfo, ProcessDied, Retry, current_job, run_sync
from asyncqueue.celery import attempts, jobs, plans, schedules, sending, signals
from asyncqueue.celery.attempts import HOSTNAME, Retrying
from asyncqueue.celery.canvas import Signature
from asyncqueue.celery.current import CeleryApp
from asyncqueue.celery.exceptions import unsupported
from asyncqueue.celery.execution import call_errbacks
from asyncqueue.celery.outcomes import Outcome
from asyncqueue.celery.pacing import Pace
from asyncqueue.celery.request import Context
from asyncqueue.celery.task import Task
from asyncqueue.celery.workflow import CanvasRun

_WORKER = "ASYNCQUEUE_CELERY_WORKER"
"""An environment variable with the worker's process id, by which a child knows that it is one."""
_ANY_NUMBER = 1_000_000_000
_FOR_EVER = timedelta(days=36_500)
_KEEP_UNREAD = timedelta(hours=1)
"""How long a completed job stays, for the dashboard, where Celery would store no result."""
_KEEP_NOTES = timedelta(days=7)
"""A note must outlast its task's wait in the queue, however soon results expire."""
_WARM_SHUTDOWN = 86_400
"""Celery's worker waits for its running tasks, however long they take."""
_NOT_INHERITED = (
    "tasks don't see what the receivers of %s set up, since their processes are not forks of the "
    "worker; connect such a receiver to worker_process_init"
)
_log = logging.getLogger("celery.worker")


class NativeApp(App):
    def __init__(self, celery: CeleryApp) -> None:
        conf = celery.conf
        conf.fix()
        super().__init__(conf.broker_url, lifespan=self._lifespan, middleware=[self._around])
        self._celery = celery
        self._declared: dict[str, Task[..., Any]] = {}
        self._paces: dict[str, Pace] = {}
        self._process_is_new = False
        keep, queue = conf.result_expires or _FOR_EVER, conf.task_default_queue
        self._keep = keep if isinstance(keep, timedelta) else timedelta(seconds=keep)
        self.task(self._note, name=jobs.NOTE, queue=queue, keep=max(self._keep, _KEEP_NOTES))
        self.workflow(
            self._canvas, name=plans.CANVAS, queue=queue, keep=_KEEP_UNREAD, max_history="1GB"
        )

    def declare(self, task: Task[..., Any]) -> None:
        conf = self._celery.conf
        isolate = conf.worker_pool == "prefork"
        if not isolate and (task.time_limit or task.soft_time_limit):
            raise unsupported("time limits in the threads pool", "use prefork")
        if task.rate_limit:
            self._paces[task.name] = Pace(task.name, task.rate_limit)

        def handler(args: list[Any], kwargs: Any, request: dict[str, Any]) -> Any:
            if self._process_is_new:  # here, since the lifespan doesn't run in the tasks' thread
                self._process_is_new = False
                signals.worker_process_init.send(None)
            return attempts.attempt(task, {"args": args, "kwargs": kwargs, "request": request})

        handler.__module__ = type(task).__module__  # a child process imports it
        again = (ProcessDied,) if task.acks_late and task.reject_on_worker_lost else ()
        is_read = conf.result_backend and not task.ignore_result
        self.task(
            handler,
            name=task.name,
            retry=Retry(_ANY_NUMBER, on=(Retrying, *again), delay=_retry_delay),
            timeout=task.time_limit or None,
            isolate=isolate,
            queue=conf.task_default_queue,
            keep=self._keep if is_read else min(self._keep, _KEEP_UNREAD),
            keep_failed=self._keep,
        ).on_failure(self._after_failure)
        self._declared[task.name] = task

    def declare_schedule(self, name: str, entry: Mapping[str, Any]) -> None:
        """Each tick is a job that sends the entry's task, as Celery's beat would."""
        celery, options = self._celery, entry.get("options") or {}
        if entry.get("relative"):
            raise unsupported(f"relative in the schedule {name!r}", "use a crontab")
        call = Signature(entry["task"], entry.get("args"), entry.get("kwargs"), options, app=celery)
        zone = celery.timezone.key
        cron = schedules.timing(entry["schedule"], zone)

        def tick() -> None:
            job = current_job()
            id = str(UUID(job.step_key, version=4))
            if job.tick and not schedules.is_tick(entry["schedule"], zone, job.tick):
                return
            if job.attempt == 1 or not run_sync(jobs.find(self, id, None)):
                call.apply_async(task_id=id)

        # The task's own queue has a worker, which the default queue may lack.
        queue = sending.options_for(celery, call.task, call.args, call.kwargs, options)["queue"]
        task = self.task(tick, name=f"celery.beat:{name}", queue=queue, priority=jobs.URGENT)
        self.cron(cron.expression, every=cron.every, tz=cron.tz, id=name)(task)

    def worker_options(self, **given: Any) -> dict[str, Any]:
        """Celery's meaning for the command line's options. A worker has as many slots as
        processes, since its crash also fails the jobs that it had claimed and not begun."""
        conf = self._celery.conf
        size = int(given.get("concurrency") or conf.worker_concurrency or os.cpu_count() or 1)
        own = (task.queue for name, task in self.tasks.items() if not name.startswith("celery."))
        return {
            "queues": given.get("queues") or list(dict.fromkeys([conf.task_default_queue, *own])),
            "concurrency": size,
            "max_isolated": size,
            "grace": given.get("grace", _WARM_SHUTDOWN),
        }

    async def diagnose(self) -> list[Finding]:
        findings = await super().diagnose()
        if ignored := self._celery.conf.ignored():
            message = f"these settings have no meaning here: {', '.join(ignored)}"
            findings.append(Finding(check="celery", level="ok", message=message))
        return findings

    async def _canvas(self, plan: str) -> str:
        return await CanvasRun(self._celery, json.loads(plan)).run()

    def _note(
        self, result: Any = None, failed: Any = None, revoked: Any = None, arguments: Any = None
    ) -> Any:
        """Holds the `result` of a task that never ran, or a retry's `arguments`. It also calls the
        errbacks of a task that `failed` so, and sends the signal for one that was `revoked`."""
        if failed:
            request = attempts.make_request(failed["task"], failed["id"], failed["queue"], failed)
            call_errbacks(self._celery, request, Outcome.of_result(result).value)
        if revoked:
            signals.task_revoked.send(
                self._declared.get(revoked["task"]),
                request=Context(id=revoked["id"], task=revoked["task"]),
                terminated=revoked["terminated"],
                signum=None,
                expired=False,
            )
        return result

    def _after_failure(self, job: JobInfo) -> None:
        attempts.report_death(self._declared[job.task], job)

    async def _around(self, job: JobContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        if pace := self._paces.get(job.task):
            await pace.wait()
        began = monotonic()
        try:
            return await call_next()
        except asyncio.CancelledError:
            # A worker that is told to stop at once hands its jobs back, and this must not rerun.
            task = self._declared.get(job.task)
            if task and not task.acks_late and not _timed_out(task, monotonic() - began):
                await self.queue(job.queue).job(job.id).cancel()
            raise

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        pid, conf = os.getpid(), self._celery.conf
        if os.environ.setdefault(_WORKER, str(pid)) != str(pid):
            self._process_is_new = True
            yield
            if not self._process_is_new:
                await _send(signals.worker_process_shutdown, None, pid=pid, exitcode=0)
            return
        for signal in signals.celeryd_init, signals.worker_init, signals.celeryd_after_setup:
            if signal.receivers and conf.worker_pool == "prefork":
                _log.warning(_NOT_INHERITED, signal.name)
        worker = SimpleNamespace(app=self._celery, hostname=HOSTNAME)
        await _send(signals.celeryd_init, HOSTNAME, instance=worker, conf=conf, options={})
        await _send(signals.worker_init, worker)
        await _send(signals.celeryd_after_setup, HOSTNAME, instance=worker, conf=conf)
        await _send(signals.worker_ready, worker)
        try:
            yield
        finally:
            os.environ.pop(_WORKER, None)
            await _send(signals.worker_shutdown, worker)


async def _send(signal: signals.Signal, sender: object, **details: Any) -> None:
    """In a thread, since receivers block, and Django's ORM refuses an event loop's."""
    if signal.receivers:
        await asyncio.to_thread(functools.partial(signal.send, sender, **details))


def _retry_delay(attempt: int, error: BaseException) -> float:
    return error.delay if isinstance(error, Retrying) else 0


def _timed_out(task: Task[..., Any], seconds: float) -> bool:
    """An event loop's timer may ring a millisecond early."""
    return bool(task.time_limit) and seconds > task.time_limit - 0.05

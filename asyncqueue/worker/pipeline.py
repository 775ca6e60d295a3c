"""The steps of an attempt. A job, a batch and a workflow's step all go through `Pipeline._run`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any

from asyncqueue.api.context import CURRENT, flush_writers
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.handlers import prepare_middleware
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.values import checks
from asyncqueue.worker import completion, crashes, judging, old_streams, variables
from asyncqueue.worker.attempt import Attempt, LockedJob, StepCall
from asyncqueue.worker.executors import Executors
from asyncqueue.worker.suspects import Suspects

_NAME = "asyncqueue-job"
"""One name for every attempt's task, which spares asyncio making one up."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
RunWorkflow = Callable[..., Awaitable[Any]]
"""Takes the pipeline, and then what `Executors.run` does."""


class Pipeline:
    """Runs one queue's attempts, each in a plain asyncio task. That costs a third of what an anyio
    task does, and lets a cancelled handler's `finally` await."""

    def __init__(
        self,
        queue: str,
        executors: Executors,
        run_workflow: RunWorkflow,
        suspects: Suspects,
        supervisor: asyncio.Task[Any],
        settle: Callable[[Attempt], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._executors = executors
        self._run_workflow: RunWorkflow = partial(run_workflow, self)
        self._suspects = suspects
        self._supervisor = supervisor
        self._settle = settle
        self._variables = variables.StartingContexts(queue)

    def start(self, jobs: list[LockedJob], step: StepCall | None = None) -> Attempt:
        """Run one job, or the items of a batch, in a slot that they have been given; or a step, for
        which the job is a copy of its workflow's, with the step's task and attempt number."""
        attempt = Attempt(jobs, step)
        for job in jobs:
            job.attempt = attempt
        if step is None:
            context = self._variables.copy_for(attempt.task)
        else:
            context = variables.separate(copy_context())
        # Not create_task: an eager task factory would run the handler before its lock is listed.
        attempt.runner = asyncio.Task(
            self._run(attempt), loop=self._loop, name=_NAME, context=context
        )
        return attempt

    def abandon(self, attempt: Attempt) -> None:
        """End an attempt whose handler ignores its cancellation."""
        if attempt.runner is not None:
            fields = attempt.jobs[0].log_fields()
            log.warning("handler ignored cancellation; going on without it", **fields)
            attempt.outlived_by(attempt.runner)
            _abandoned.add(attempt.runner)
            attempt.runner.add_done_callback(_abandoned.discard)
            judging.raised(attempt, asyncio.CancelledError())
            self._end(attempt)

    async def _run(self, attempt: Attempt) -> None:
        attempt.began = monotonic()
        first, task = attempt.jobs[0], attempt.task
        is_batch = task is not None and task.batch is not None
        has_old_streams = False
        try:
            if first.claimed.attempt > 1 or first.claimed.note or is_batch:
                has_old_streams = old_streams.notice(attempt)
                await self._review_crashes(attempt)
            arguments = self._decode_batch(attempt) if is_batch else self._decode(attempt, first)
            if arguments and task:
                if has_old_streams:
                    await old_streams.withdraw(attempt)
                CURRENT.set(attempt)
                variables.name_job(attempt)
                try:
                    value = await self._call(attempt, task, arguments)
                finally:
                    if attempt.writers:
                        await flush_writers(attempt)
                if is_batch:
                    judging.returned_batch(attempt, task, value)
                else:
                    judging.returned(first, value)
        except BaseException as error:  # even SystemExit is only this attempt's failure
            self._notice_end_of_program(attempt, error)
            judging.raised(attempt, error)
        if attempt.completing:
            await self._look_for_commit(attempt)
        if first.crashes:
            await self._suspects.wait_until_stored(first)
        self._end(attempt)

    async def _review_crashes(self, attempt: Attempt) -> None:
        """Charge or refund the crashes that its jobs have been in, and wait for their turn."""
        jobs = [job for job in attempt.jobs if crashes.needs_review(job.claimed)]
        if jobs and attempt.task and not attempt.step and not attempt.interruption:
            await self._suspects.review(attempt, jobs)

    def _decode(self, attempt: Attempt, job: LockedJob) -> Any:
        """The job's arguments, or its item in a list. None if it has an outcome instead."""
        if refusal := judging.refusal(attempt, job):
            job.outcome = refusal
        elif attempt.step:
            return attempt.step.arguments
        elif task := job.task:
            try:
                if task.batch is None:
                    return task.codec.decode(job.claimed.payload)
                return [task.codec.decode_item(job.claimed.payload)]
            except BaseException as error:
                judging.reject(job, error)
        job.refused = True
        return None

    def _decode_batch(self, attempt: Attempt) -> Arguments | None:
        decoded = [item for job in attempt.jobs for item in self._decode(attempt, job) or ()]
        if not decoded:
            return None
        # Refused items are settled with the rest: one of them may hold the batch's place under the
        # queue's limits.
        attempt.jobs.sort(key=lambda job: job.refused)
        attempt.meta = variables.shared_meta(attempt.items)
        return (decoded,), {}

    def _call(self, attempt: Attempt, task: TaskDefinition, arguments: Arguments) -> Awaitable[Any]:
        """Start the timeout, and call the handler inside the middleware."""
        app = attempt.context.app
        if timeout := attempt.meta.get("timeout") or task.timeout:
            attempt.set_timer(timeout, attempt.interrupt, "timeout")
        run = self._run_workflow if task.workflow else self._executors.run
        args, kwargs = arguments
        if not app.middleware and attempt.step is None:
            return run(attempt, task, args, kwargs)
        call: Callable[[], Awaitable[Any]] = partial(run, attempt, task, args, kwargs)
        if attempt.step is None:
            for middleware in reversed(app.middleware):
                call = partial(prepare_middleware(middleware), attempt.handle, call)
        elif app.workflows.step_middleware:
            call = partial(app.workflows.step_middleware, task.name, call)
        return call()

    def _notice_end_of_program(self, attempt: Attempt, error: BaseException) -> None:
        """When a program ends without stopping its worker, asyncio cancels every task at once."""
        if isinstance(error, asyncio.CancelledError) and self._supervisor.cancelling():
            attempt.interruption = attempt.interruption or "shutdown"

    async def _look_for_commit(self, attempt: Attempt) -> None:
        """What `complete(tx=)` has committed stands, whatever the handler did afterwards."""
        unsure = [job for job in attempt.items if job.outcome and job.outcome.verdict != "complete"]
        if not unsure or attempt.interruption in ("lost", "shutdown"):
            return
        ids, client = [job.claimed.id for job in unsure], attempt.context.app.client
        with suppress(StoreError, asyncio.CancelledError):
            # A refusal for any other reason would come again, so it must use an attempt.
            if any(map(judging.met_lost_lock, unsure)) and await _has_lost_a_lock(attempt):
                judging.rolled_back(attempt)
            # The store applies a commit in any case. This is for the logs, the stats and the hooks.
            results = await completion.committed_results(client, attempt.queue, ids)
            if attempt.runner is not None:
                judging.committed(attempt, results)

    def _end(self, attempt: Attempt) -> None:
        if attempt.runner is None:  # it was abandoned earlier
            return
        # The runner and the jobs refer back to the attempt, which must not wait for a collection.
        attempt.runner = None
        if attempt.timer is not None:
            attempt.cancel_timer()
        took = monotonic() - attempt.began
        for job in attempt.jobs:
            job.attempt, job.took = None, took
        if attempt.step is None:
            self._settle(attempt)
        else:
            attempt.step.on_end()


async def _has_lost_a_lock(attempt: Attempt) -> bool:
    """False too if the attempt has been abandoned meanwhile, and so has its outcomes."""
    context, locks = attempt.context, [(job.id, token) for job, token in attempt.locks]
    lost = await context.store.extend(context.queue, locks, checks.millis(context.settings.lease))
    return bool(lost) and attempt.runner is not None


_abandoned: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

"""Where the worker meets workflows: it runs their attempts and steps, and delivers endings."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from asyncqueue.api.app import state_of
from asyncqueue.api.context import STEP_KEY
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.durable.control import outbox
from asyncqueue.durable.control.current import STEP_COMPLETION
from asyncqueue.durable.runtime.errors import Diverged
from asyncqueue.durable.runtime.workflow import execute
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.records import Outcome, Suspension
from asyncqueue.values import checks
from asyncqueue.worker import job_logs, leftovers, outcomes
from asyncqueue.worker.attempt import Attempt, LockedJob, StepCall
from asyncqueue.worker.context import WorkerContext
from asyncqueue.worker.pipeline import Pipeline
from asyncqueue.worker.suspects import Suspects

_SWEEP_PAUSE = 5.0
_SWEPT_AT_ONCE = 50
_MAX_DETAILS = 2_000


async def run_workflow(suspects: Suspects, pipeline: Pipeline, attempt: Attempt, *_: object) -> Any:
    """The workflow decodes its own arguments, since a replay must get the very same ones."""
    return await execute(_Host(suspects, pipeline, attempt))


async def deliver_outbox(context: WorkerContext, queue: str) -> None:
    if await outbox.deliver(context.client, queue) and context.burst:
        context.look_everywhere()  # a parent may now be due, and no notification is awaited


async def sweep_outboxes(context: WorkerContext, served: Sequence[str]) -> None:
    """Expire the children, and deliver the endings, of the queues that no worker serves."""
    app, store = state_of(context.app), context.store
    if app.workflows.virtual_time or not any(task.workflow for task in app.tasks.values()):
        return
    while True:
        with suppress(StoreError):  # the consumers report an absent store
            others = list(set(await store.queues_with_callbacks()).difference(served))
            for queue in random.sample(others, min(len(others), _SWEPT_AT_ONCE)):
                if not (await store.inspect(queue)).workers:
                    await store.prune(queue)
                    await deliver_outbox(context, queue)
        await asyncio.sleep(_SWEEP_PAUSE)


class _Host:
    """The `Host` of `durable/runtime/host.py`, for one attempt at a workflow."""

    def __init__(self, suspects: Suspects, pipeline: Pipeline, attempt: Attempt) -> None:
        assert attempt.task is not None
        self._suspects = suspects
        self._pipeline = pipeline
        self._attempt = attempt
        self._job = job = attempt.jobs[0]
        self._step_meta = job.meta.copy()
        self._step_meta.pop("timeout", None)  # a step has its own
        self.app = attempt.context.app
        self.task = attempt.task
        self.queue = attempt.queue
        self.claimed = job.claimed
        self.token = job.token
        self.now = job.claimed_at
        self.timeout = attempt.timeout

    @property
    def lock_lost(self) -> bool:
        return self._job.lost

    async def try_step(
        self, step: TaskDefinition, attempt: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Outcome:
        workflow, ended = self._attempt, asyncio.Event()
        claimed = replace(self.claimed, attempt=attempt)
        job = LockedJob(workflow.context, claimed, self.token, self.now, step, self._step_meta)

        def on_end() -> None:
            job_logs.step_ended(job)
            job.cause = None
            ended.set()

        call = StepCall(workflow, (args, kwargs), STEP_KEY.get(None), STEP_COMPLETION.get(), on_end)
        running = self._pipeline.start([job], call)
        try:
            await _code_ends(running, ended)
        except asyncio.CancelledError:
            await self._cancel_step(running, ended)
            if job.outcome is None or job.outcome.verdict != "complete":
                raise
        if job.outcome is None or job.outcome.verdict == "release":  # the program is ending
            raise asyncio.CancelledError
        return job.outcome

    async def _cancel_step(self, step: Attempt, ended: asyncio.Event) -> None:
        """A workflow that goes on waits for all the step's code. One that is stopping leaves the
        step's threads to the settler."""
        workflow = self._attempt
        step.interrupt("shutdown" if workflow.interruption == "shutdown" else "cancel")
        workflow.outlived_by(rest := asyncio.Task(_code_ends(step, ended)))
        await ended.wait()
        if not workflow.interruption or not step.running_leftovers:
            await asyncio.wait([rest])

    def suspend(self, suspension: Suspension) -> None:
        self._stop_with(outcomes.suspended(self.claimed, self.token, suspension))

    def cancelled(self) -> None:
        self._stop_with(outcomes.cancelled(self.claimed, self.token, self.task, self._job.meta))

    def hand_back(self, error: Exception) -> None:
        self.make_final(error)
        failure, job = outcomes.describe(error), self.claimed
        outcome = outcomes.for_other_code(job, self.token, self.now, self.task, failure, failure)
        self._stop_with(outcome, error)

    def lose_lock(self) -> None:
        self._job.lose_lock()

    def progressed(self) -> None:
        if self._attempt.runner:
            self._suspects.forgive(self._job)

    def make_final(self, error: BaseException) -> None:
        error = outcomes.unwrapped(error)
        failure = outcomes.describe(error)
        attached = {"final": True, "stored_failure": failure}
        if isinstance(error, Diverged):  # its details show arguments, so they are never logged
            # Not in the message, which whoever awaits the job gets in a `JobFailed`, and may log.
            logged = attached["logged_failure"] = outcomes.loggable(failure, error)
            details = checks.clean(error.details, _MAX_DETAILS)
            attached["stored_failure"] = replace(logged, traceback=logged.traceback + details)
        vars(error).update(attached)

    def final_error(self, error: BaseException) -> str | None:
        outcome = outcomes.raised(self.claimed, self.token, self.task, error)
        return outcome.error.type if outcome.verdict == "fail" and outcome.error else None

    def _stop_with(self, outcome: Outcome, cause: BaseException | None = None) -> None:
        """Cancel the attempt, which then has this outcome whatever it raises or returns."""
        if self._attempt.interruption is None:
            self._job.outcome, self._job.cause = outcome, cause
            self._attempt.interrupt("suspend")


async def _code_ends(step: Attempt, ended: asyncio.Event) -> None:
    await ended.wait()
    if step.leftovers:  # no other attempt at the step may run beside this one's thread
        await leftovers.wait_for(step)

"""Where the worker meets workflows: it runs their attempts and steps, and delivers endings."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from asyncqueue.api.app import state_of
from asyncqueue.api.context import STEP_KEY
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.durable.control import outbox
from asyncqueue.durable.runtime.errors import Diverged
from asyncqueue.durable.runtime.host import Arguments
from asyncqueue.durable.runtime.workflow import execute
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.journal import Append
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


def run_workflow(
    suspects: Suspects, pipeline: Pipeline, attempt: Attempt, *_: object
) -> Awaitable[Any]:
    """The workflow decodes its own arguments, since a replay must get the very same ones."""
    return execute(_Host(suspects, pipeline, attempt))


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

    def start_step(
        self,
        step: TaskDefinition,
        attempt: int,
        arguments: Arguments,
        completion: Callable[[bytes], Append],
        on_end: Callable[[Outcome | None], None],
    ) -> Callable[[], None]:
        claimed = self.claimed
        if attempt != claimed.attempt:
            claimed = replace(claimed, attempt=attempt)
        job = LockedJob(self._attempt.context, claimed, self.token, self.now, step, self._step_meta)
        return _RunningStep(self._pipeline, self._attempt, job, arguments, completion, on_end).stop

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
        if self._job.crashes and self._attempt.runner:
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


class _RunningStep:
    """One attempt at a step, from its start until all its code has ended."""

    __slots__ = ("_ended", "_job", "_on_end", "_step", "_workflow")

    def __init__(
        self,
        pipeline: Pipeline,
        workflow: Attempt,
        job: LockedJob,
        arguments: Arguments,
        completion: Callable[[bytes], Append],
        on_end: Callable[[Outcome | None], None],
    ) -> None:
        self._workflow, self._job, self._on_end = workflow, job, on_end
        self._ended: asyncio.Future[None] | None = None
        """Set once the step has been stopped, and done when all its code has ended."""
        call = StepCall(workflow, arguments, STEP_KEY.get(None), completion, self._end)
        self._step: Attempt | None = pipeline.start([job], call)

    def stop(self) -> None:
        workflow = self._workflow
        self._ended = workflow.context.loop.create_future()
        workflow.outlived_by(self._ended)
        if self._step is not None:
            self._step.interrupt("shutdown" if workflow.interruption == "shutdown" else "cancel")
        elif workflow.interruption:  # only its threads are left
            workflow.context.loop.call_soon(self._report)

    def _end(self) -> None:
        """A workflow that goes on waits for all the step's code, so that no other attempt runs
        beside this one's thread. One that is stopping leaves the threads to the settler."""
        step = self._step
        job_logs.step_ended(self._job)
        assert step is not None
        self._step = self._job.cause = None  # these refer back to it
        if not step.leftovers:
            self._code_has_ended()
            return
        _waiting.add(waiting := asyncio.Task(leftovers.wait_for(step)))
        waiting.add_done_callback(_waiting.discard)
        waiting.add_done_callback(self._code_has_ended)
        if self._workflow.interruption and step.running_leftovers:
            self._report()

    def _code_has_ended(self, waiting: object = None) -> None:
        if self._ended is not None and not self._ended.done():
            self._ended.set_result(None)
        self._report()

    def _report(self) -> None:
        on_end, self._on_end, outcome = self._on_end, _ignore, self._job.outcome
        # A step is released when the program is ending.
        stopped = self._ended is not None or (outcome is not None and outcome.verdict == "release")
        on_end(None if stopped and outcome and outcome.verdict != "complete" else outcome)


def _ignore(outcome: Outcome | None) -> None:
    pass


_waiting: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

"""Where the worker meets workflows: it runs their attempts and steps, and delivers endings."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from asyncqueue.api.app import state_of
from asyncqueue.api.context import CURRENT, Interruption, JobContext, RunningJob
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.handlers import prepare
from asyncqueue.durable.control import outbox
from asyncqueue.durable.runtime.errors import Diverged
from asyncqueue.durable.runtime.workflow import execute
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ClaimedJob, Outcome, Suspension
from asyncqueue.worker import outcomes
from asyncqueue.worker.executors.thread import in_thread

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt
    from asyncqueue.worker.context import WorkerContext

_SWEEP_PAUSE = 5.0
_SWEPT_AT_ONCE = 50


async def run_workflow(
    attempt: Attempt, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    function = prepare(task.function, attempt.context.app.overrides)
    return await execute(_Host(attempt, task), partial(function, *args, **kwargs))


async def deliver_outbox(context: WorkerContext, queue: str) -> None:
    if await outbox.deliver(context.client, queue) and context.burst:
        context.look_everywhere()  # a parent may now be due, and no signal is awaited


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
    def __init__(self, attempt: Attempt, task: TaskDefinition) -> None:
        self._attempt = attempt
        self.app = attempt.context.app
        self.task = task
        self.queue = attempt.queue
        self.claimed = attempt.claimed
        self.token = attempt.token
        self.now = attempt.now
        self.timeout = attempt.meta.get("timeout") or task.timeout

    @property
    def lock_lost(self) -> bool:
        return self._attempt.interruption == "lost"

    async def try_step(
        self, step: TaskDefinition, attempt: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Outcome:
        running, branch = _StepAttempt(self._attempt, step, attempt), asyncio.current_task()
        assert branch is not None
        cancels, call = branch.cancelling(), partial(running.call, args, kwargs)
        middleware = self.app.workflows.step_middleware
        outside = CURRENT.set(cast(RunningJob, running))
        try:
            value = await (middleware(step.name, call) if middleware else call())
        except GeneratorExit:
            raise
        except BaseException as error:
            if self._attempt.interruption or branch.cancelling() > cancels:
                raise asyncio.CancelledError from None
            outcome = outcomes.raised(running.claimed, self.token, step, error)
        else:
            outcome = self._encode(step, value)
        finally:
            CURRENT.reset(outside)
        if failure := outcome.error:
            log.warning(
                "step failed" if outcome.verdict == "fail" else "step will retry",
                **{**self._attempt.log_fields(), "step": step.name, "attempt": attempt},
                error=f"{failure.type}: {failure.message}",
                **({"exception": failure.traceback.rstrip()} if failure.traceback else {}),
            )
        return outcome

    def on_interrupt(self, callback: Callable[[], None]) -> None:
        self._attempt.on_interrupt = callback

    def suspend(self, suspension: Suspension) -> None:
        self._attempt.suspend(suspension)

    def lose_lock(self) -> None:
        self._attempt.lose_lock()

    def progressed(self) -> None:
        self._attempt.progressed()

    def make_final(self, error: BaseException) -> None:
        error = outcomes.unwrapped(error)
        failure = outcomes.describe(error)
        marks = {"final": True, "stored_failure": failure}
        if isinstance(error, Diverged):
            marks["stored_failure"] = replace(failure, message=f"{error}\n{error.details}")
            marks["logged_failure"] = failure
        vars(error).update(marks)

    def final_error(self, error: BaseException) -> str | None:
        outcome = outcomes.raised(self.claimed, self.token, self.task, error)
        return outcome.error.type if outcome.verdict == "fail" and outcome.error else None

    def _encode(self, step: TaskDefinition, value: Any) -> Outcome:
        try:
            result = step.codec.encode_result(value)
            if len(result) > (limit := self.app.producer.max_payload):
                raise outcomes.too_large(step, result, limit)
        except Exception as error:
            failure = outcomes.describe(error, trace=False)
            return Outcome(self.claimed.id, self.token, "fail", error=failure)
        return Outcome(self.claimed.id, self.token, "complete", result)


class _StepAttempt:
    """What `current_job()` is inside a step: the workflow's job, with the step's own attempts."""

    def __init__(self, attempt: Attempt, step: TaskDefinition, number: int) -> None:
        self._attempt = attempt
        self._step = step
        self._number = number
        self._timed_out = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attempt, name)

    @property
    def claimed(self) -> ClaimedJob:
        return replace(self._attempt.claimed, attempt=self._number)

    @property
    def last_attempt(self) -> bool:
        return self._number >= self._step.retry.attempts

    @property
    def interruption(self) -> Interruption | None:
        return self._attempt.interruption or ("timeout" if self._timed_out else None)

    @property
    def handle(self) -> JobContext:
        return JobContext(cast(RunningJob, self))

    async def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, context = self._step, self._attempt.context
        function = partial(prepare(step.function, context.app.overrides), *args, **kwargs)
        if step.is_async and step.timeout is None:
            return await function()
        threads: list[asyncio.Future[Any]] = []
        timeout = asyncio.timeout(step.timeout)
        try:
            async with timeout:
                return await (function() if step.is_async else in_thread(function, threads.append))
        except TimeoutError as error:
            if not timeout.expired():
                raise
            self._timed_out = True
            if threads:  # the next attempt must not run beside this one's thread
                await asyncio.wait(threads, timeout=context.settings.max_stall)
                threads.clear()
            late = TimeoutError(f"the attempt exceeded its timeout of {step.timeout:g} s")
            raise late.with_traceback((error.__cause__ or error).__traceback__) from None
        finally:
            for thread in threads:
                self._attempt.outlived_by(thread)

"""The workflow that carries out a canvas's plan. Each task is one of its children."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncqueue import Call, ConfigurationError, IdConflict, InvalidArguments, JobFailed
from asyncqueue.celery import jobs, sending, states
from asyncqueue.celery.current import CeleryApp
from asyncqueue.celery.exceptions import ChordError
from asyncqueue.celery.outcomes import Outcome
from asyncqueue.celery.plans import Plan, ends, is_plain
from asyncqueue.celery.sending import Message
from asyncqueue.workflows import gather, now


@dataclass(frozen=True, slots=True)
class _Ending:
    """How a part of the plan ended, and the id of the task that decided it."""

    outcome: Outcome
    id: str | None

    @property
    def succeeded(self) -> bool:
        return self.outcome.state == states.SUCCESS and not self.outcome.stopped


class CanvasRun:
    def __init__(self, app: CeleryApp, plan: Plan) -> None:
        self._app, self._native, self._plan = app, app.asyncqueue, plan
        self._root = next((first["id"] for first in ends(plan, 0)), None)
        self._links: list[asyncio.Task[_Ending]] = []

    async def run(self) -> str:
        """Returns the state in which the canvas ended."""
        ending = await self._run(self._plan, None)
        while self._links:
            await self._links.pop()
        return ending.outcome.state

    async def _run(self, plan: Plan, before: _Ending | None) -> _Ending:
        if "chain" in plan:
            return await self._chain(plan["chain"], before)
        if "group" in plan:
            return await self._group(plan["group"], before)
        [ending] = await self._tasks([plan], before)
        if ending.succeeded:
            self._links += [asyncio.create_task(self._run(x, ending)) for x in plan.get("link", ())]
        return ending

    async def _chain(self, steps: list[Plan], before: _Ending | None) -> _Ending:
        for number, step in enumerate(steps, 1):
            before = await self._run(step, before)
            outcome, rest = before.outcome, steps[number:]
            if before.succeeded:
                continue
            # After `Ignore`, the rest stays pending.
            if rest and outcome.state in states.PROPAGATE_STATES and not outcome.stopped:
                if "group" in step:
                    error = ChordError(f"Dependency {before.id} raised {outcome.value!r}")
                    outcome = Outcome.of_exception(states.FAILURE, error)
                await self._skip(rest, outcome, call_errbacks="group" in step)
            return _Ending(outcome, before.id)
        assert before is not None
        return before

    async def _group(self, members: list[Plan], before: _Ending | None) -> _Ending:
        others = [asyncio.create_task(self._run(x, before)) for x in members if not is_plain(x)]
        plain = iter(await self._tasks([*filter(is_plain, members)], before))
        rest = iter(await asyncio.gather(*others))
        endings = [next(plain if is_plain(member) else rest) for member in members]
        if unsuccessful := [ending for ending in endings if not ending.succeeded]:
            return unsuccessful[0]
        values = [ending.outcome.data for ending in endings]
        return _Ending(Outcome(states.SUCCESS, values), endings[-1].id if endings else None)

    async def _tasks(self, tasks: list[Message], before: _Ending | None) -> list[_Ending]:
        try:
            calls = [self._call(task, before) for task in tasks]
            results = await gather(calls, return_exceptions=True)
        except (IdConflict, InvalidArguments, ConfigurationError) as error:
            if len(tasks) > 1:  # each half finds its own refused tasks, and joins its added ones
                halves = tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :]
                first, second = await asyncio.gather(*(self._tasks(x, before) for x in halves))
                return first + second
            outcome = Outcome.revoked()  # `revoke` has taken the id
            if not isinstance(error, IdConflict):
                outcome = Outcome.of_exception(states.FAILURE, error)
                await self._skip(tasks, outcome, call_errbacks=True)
            return [_Ending(outcome, tasks[0]["id"])]
        return [_Ending(_outcome(r), task["id"]) for task, r in zip(tasks, results, strict=True)]

    def _call(self, task: Message, before: _Ending | None) -> Call[Any]:
        task = task.copy()
        task["request"] = {"root_id": self._root, **task["request"]}
        if before is not None:
            task["request"]["parent_id"] = before.id
            sending.start_clock(task, now())
            if not task.get("immutable"):
                task["args"] = [before.outcome.data, *task["args"]]
        return sending.as_call(self._native, task, native=self._app.is_native(task["task"]))

    async def _skip(self, steps: list[Plan], outcome: Outcome, *, call_errbacks: bool) -> None:
        """Give the tasks that will never run this outcome, so that nobody waits for them."""
        told = {task["id"] for task in ends(steps[0], 0)} if call_errbacks else set()
        result = Outcome(outcome.state, outcome.data).as_result()
        notes = [
            jobs.note(
                self._native,
                task["id"],
                task["queue"],
                result=result,
                failed=task if task["id"] in told and "errbacks" in task["request"] else None,
            )
            for task in _all_tasks(steps)
        ]
        with suppress(IdConflict):
            await self._native.enqueue_many(notes)


def _outcome(result: object) -> Outcome:
    if isinstance(result, JobFailed):
        return Outcome.of_error(result.error)
    return Outcome.revoked() if isinstance(result, Exception) else Outcome.of_result(result)


def _all_tasks(plans: list[Plan]) -> Iterator[Message]:
    for plan in plans:
        yield from [plan] if "task" in plan else _all_tasks(plan.get("chain") or plan["group"])

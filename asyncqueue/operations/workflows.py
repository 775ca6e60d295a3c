"""What a workflow has done and waits for, and what a retry from one of its steps would repeat."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from asyncqueue.api.app import App, state_of
from asyncqueue.api.job import Job, job_record
from asyncqueue.durable.control import actions, reading
from asyncqueue.durable.control.reading import ChildInfo, ChildState, WorkflowInfo
from asyncqueue.errors import ConfigurationError, JobNotFound
from asyncqueue.operations.formats import plural
from asyncqueue.operations.lookup import look_up, read_each
from asyncqueue.values.model import FINISHED, JobInfo, JobRef, State, StepInfo

CHILD_STATES: tuple[ChildState, ...] = ("failed", "cancelled", "deleted", "unfinished", "completed")
"""Those that someone on call looks for come first."""
REWINDABLE: tuple[State, ...] = ("failed", "cancelled", "completed", "scheduled")
"""The states from which a workflow can go back to a step."""
_NAMED_CHILDREN = 5
_SHOWN_RESULTS = 200
_BOTH_CALLS = re.compile(r"recorded: (.*)\nnow: *(.*)\s*\Z")


@dataclass(frozen=True, slots=True)
class Divergence:
    """A call in the history, and the one that today's code makes in its place."""

    recorded: str
    made: str


@dataclass(frozen=True, slots=True)
class Child:
    index: int
    """Its place among the step's calls, from 0."""
    job: JobRef | None
    state: str
    """How it ended, or else its job's state; "unfinished" if it has no job yet."""
    error: str | None


@dataclass(frozen=True, slots=True)
class Children:
    """Some of a step's children, and the counts of all."""

    counts: dict[str, int]
    """In the order of `CHILD_STATES`, without those that no child is in."""
    children: list[Child]

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {state}" for state, count in self.counts.items())


async def read_workflow(app: App, job: JobInfo, *, whole: bool = False) -> WorkflowInfo | None:
    """None for a job that has no history. Unless `whole`, a gather has only its first results."""
    results = None if whole else _SHOWN_RESULTS
    return await reading.describe(state_of(app).client, job.queue, job.id, results=results)


def seconds_taken(step: StepInfo, until: datetime) -> float:
    return max(0, ((step.finished_at or until) - step.started_at).total_seconds())


def divergence(job: JobInfo) -> Divergence | None:
    """A diverged workflow's traceback ends with the two calls, as `Diverged.details` has them."""
    if job.error is None or job.error.type != "Diverged":
        return None
    found = _BOTH_CALLS.search(job.error.traceback)
    return Divergence(found[1], found[2] or "(no call)") if found else None


async def read_parent(app: App, job: JobInfo, number: int) -> tuple[WorkflowInfo, StepInfo]:
    """A workflow, and the step of it whose children are asked for."""
    workflow = await read_workflow(app, job)
    parents = {step.number: step for step in workflow.steps if step.child_count} if workflow else {}
    if workflow is None or number not in parents:
        some = ", ".join(map(str, list(parents)[-8:])) or "none"
        raise ConfigurationError(
            f"step {number} of job {job.id!r} has no children; the steps that have are: {some}"
        )
    return workflow, parents[number]


async def list_children(
    app: App, workflow: WorkflowInfo, step: int, state: str | None, offset: int = 0, limit: int = 50
) -> Children:
    if state not in (None, *CHILD_STATES):
        raise ConfigurationError(f"unknown state; a child is {', '.join(CHILD_STATES)}")
    page = await reading.children(
        state_of(app).client,
        workflow,
        step,
        state=state,
        offset=offset,
        limit=limit,
    )
    counts: dict[str, int] = {each: n for each in CHILD_STATES if (n := page.counts[each])}
    refs = [child.job for child in page.children if child.job and child.state == "unfinished"]
    jobs = {
        queue: await look_up(app, queue, [ref.id for ref in refs if ref.queue == queue])
        for queue in {ref.queue for ref in refs}
    }

    def current(child: ChildInfo) -> Child:
        found = child.job and jobs.get(child.job.queue, {}).get(child.job.id)
        if not found:
            return Child(child.index, child.job, child.state, child.error)
        return Child(child.index, child.job, found.state, str(found.error) if found.error else None)

    return Children(counts, [current(child) for child in page.children])


async def summarize_children(
    app: App, workflow: WorkflowInfo, steps: Sequence[StepInfo]
) -> dict[int, Children]:
    """By step number: its children's counts, and the first few that failed or else are there."""

    async def read(step: StepInfo) -> Children:
        few = step.child_count <= _NAMED_CHILDREN
        state = None if few else "failed"
        return await list_children(app, workflow, step.number, state, limit=_NAMED_CHILDREN)

    parents = [step for step in steps if step.child_count]
    pages = await read_each(parents, read)
    return {step.number: page for step, page in zip(parents, pages, strict=True)}


def steps_to_repeat(workflow: WorkflowInfo, number: int) -> Sequence[StepInfo]:
    """What a retry from this step forgets, so that the workflow's code does it again."""
    if not 1 <= number <= len(workflow.steps) + 1:
        raise ConfigurationError(
            f"there is no step {number}; the workflow has {plural(len(workflow.steps), 'step')}"
        )
    return workflow.steps[number - 1 :]


def repetition(step: StepInfo) -> str:
    """What forgetting this step leads to, in a few words."""
    if step.child_count:
        return f"runs {plural(step.child_count, 'job')} afresh"
    if step.kind == "signal" and step.state == "completed":
        return "takes the same signal again"
    return "runs again" if step.kind == "step" else "waits again"


async def is_cleaning_up(cancelled: Job[Any]) -> bool:
    """Whether a job whose cancel was accepted has yet to end, as only a workflow may."""
    try:
        return (await job_record(cancelled)).state not in FINISHED
    except JobNotFound:
        return False


async def retry_from(app: App, job: JobInfo, number: int, version: int) -> bool:
    """False, with nothing changed, unless the history is still the one that had `version`."""
    stored = await job_record(app.queue(job.queue).job(job.id))
    return await actions.retry_from(
        state_of(app).client, job.queue, stored, number, version=version
    )

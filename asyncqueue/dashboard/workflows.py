"""The parts of the dashboard that are about a workflow: its steps, children and questions."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from starlette.datastructures import QueryParams
from starlette.requests import Request

from asyncqueue.api.app import App
from asyncqueue.dashboard import forms
from asyncqueue.dashboard.rendering import ROWS, Page
from asyncqueue.dashboard.timeline import Timeline, lay_out
from asyncqueue.durable.control.reading import WorkflowInfo
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations import signals, workflows
from asyncqueue.operations.lookup import find_job
from asyncqueue.values import meta
from asyncqueue.values.model import JobInfo

_STEPS = 100
_OFFERED = 12
"""How many steps a question lists."""


@dataclass(frozen=True, slots=True)
class Steps:
    """One page of a workflow's steps."""

    timeline: Timeline
    children: dict[int, workflows.Children]
    counts: Counter[str]
    """Of all its steps, by state."""
    state: str | None
    """The only state that is shown."""
    earlier: int | None
    later: int | None
    """The values of `until` that lead to the pages before and after this one."""


async def steps_shown(
    app: App, job: JobInfo, workflow: WorkflowInfo, query: QueryParams, now: datetime
) -> Steps:
    state, until = query.get("steps") or None, forms.whole_number(query, "until")
    chosen = [step for step in workflow.steps if state in (None, step.state)]
    end = sum(step.number <= until for step in chosen) if until else len(chosen)
    start = max(0, end - _STEPS)
    return Steps(
        timeline=lay_out(chosen[start:end], job.finished_at or now),
        children=await workflows.summarize_children(app, workflow, chosen[start:end]),
        counts=Counter(step.state for step in workflow.steps),
        state=state,
        earlier=chosen[start - 1].number if start else None,
        later=chosen[: end + _STEPS][-1].number if end < len(chosen) else None,
    )


async def children(app: App, request: Request) -> Page:
    query = request.query_params
    (job,) = await find_job([app.queue(query.get("queue", ""))], query.get("id", ""))
    number, state = forms.whole_number(query, "step") or 0, query.get("state") or None
    workflow, step = await workflows.read_parent(app, job, number)
    offset = forms.whole_number(query, "offset") or 0
    page = await workflows.list_children(app, workflow, number, state, offset, ROWS)
    total = page.counts.get(state, 0) if state else step.child_count
    values = {"job": job, "step": step, "page": page, "state": state, "offset": offset}
    return Page("children", values | {"following": offset + ROWS if offset + ROWS < total else 0})


def question(job: JobInfo, workflow: WorkflowInfo | None, query: QueryParams) -> Page:
    """The form that precedes a signal, or a retry from a step."""
    if workflow is None:
        raise ConfigurationError(f"job {job.id!r} has no steps")
    if query["confirm"] == "signal":
        return signal_form(job, workflow, query)
    number = forms.whole_number(query, "step")
    current = (job.state, workflow.version) == (
        query.get("state"),
        forms.whole_number(query, "version"),
    )
    # The usual choice is the step that failed or one shortly before it, not a later refund.
    failed = [step.number for step in workflow.steps if step.state in ("failed", "cancelled")]
    last = min(workflow.causes or failed[-1:] or [len(workflow.steps)])
    repeated = workflows.steps_to_repeat(workflow, number) if number else ()
    values = {
        "job": job,
        "version": workflow.version,
        "current": current and job.state in workflows.REWINDABLE,
        "number": number,
        "offered": workflow.steps[:last][-_OFFERED:],
        "repeated": repeated[:_OFFERED],
        "more": len(repeated[_OFFERED:]),
    }
    return Page("rerun", values, live=False)


def signal_form(
    job: JobInfo, workflow: WorkflowInfo, fields: QueryParams, error: str | None = None
) -> Page:
    awaited = signals.find_awaited(workflow, fields.get("signal", ""))
    schema = awaited.schema if awaited else None
    values = {
        "job": job,
        "signal": awaited,
        "shape": schema and signals.shape(schema),
        "choices": signals.choices(schema),
        "before": forms.shown_at(fields).isoformat(),
        "once": meta.new_id(),  # so that a form which is sent twice sends one signal
        "value": fields.get("value", ""),
        "error": error,
    }
    return Page("signal", values, 400 if error else 200, live=False)

"""The `show` command."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import zip_longest

import click
from rich.console import RenderableType
from rich.text import Text

from asyncqueue.api.app import App
from asyncqueue.cli import output, text
from asyncqueue.cli.options import json_option, queues_option, with_app
from asyncqueue.cli.output import STATE_STYLES, cell
from asyncqueue.cli.selecting import locate
from asyncqueue.durable.control.reading import WorkflowInfo
from asyncqueue.operations import formats, signals, workflows
from asyncqueue.operations.lookup import choose_queues, store_time
from asyncqueue.operations.workflows import Children
from asyncqueue.values.model import AttemptError, JobInfo, StepInfo

_LONGEST_VALUE = 2000
_LONGEST_RESULT = 60
_STEPS = 200
_JSON_FIELDS = (
    "started_at",
    "restarts",
    "cancel_requested_at",
    "needs_from_step",
    "awaited",
    "unread",
)


@click.command()
@click.argument("id")
@queues_option
@json_option
@with_app(reads=True)
async def show(app: App, id: str, names: Sequence[str], as_json: bool) -> None:
    """Show a job's arguments, result and errors, and a workflow's steps."""
    job = await locate(await choose_queues(app, names), id)
    workflow = await workflows.read_workflow(app, job, whole=as_json)
    streams = await app.queue(job.queue).job(job.id).streams()
    steps = workflow.steps if workflow else []
    children = (
        await workflows.summarize_children(app, workflow, steps[-_STEPS:]) if workflow else {}
    )
    if as_json:
        counts = {number: page.counts for number, page in children.items()}
        about = workflow and {name: getattr(workflow, name) for name in _JSON_FIELDS} | {
            "children": counts
        }
        output.print_json(
            {**output.job_data(job), "steps": steps, "workflow": about, "streams": streams}
        )
        return
    parts = [_facts(job, workflow, streams)]
    if workflow:
        parts += _timeline(steps, children, job.finished_at or await store_time(app))
        parts += _next_moves(job, workflow, children)
    output.show(*parts, *_errors(job.errors, "attempt"))


def _facts(job: JobInfo, workflow: WorkflowInfo | None, streams: Sequence[str]) -> RenderableType:
    awaited = job.waiting_for
    due = awaited.until if awaited else job.run_at
    started = workflow.started_at if workflow else job.started_at
    cancelled = workflow and not job.finished and workflow.cancel_requested_at
    facts = {
        "id": job.id,
        "queue": job.queue,
        "task": job.task,
        "state": cell(job.state, STATE_STYLES.get(job.state, "")),
        "waiting for": awaited and formats.awaited(awaited),
        "parent": job.parent and f"{job.parent.id} in {job.parent.queue}",
        "attempts": str(job.attempts),
        "priority": job.priority,
        "group": job.group,
        "key": job.key,
        "sequence": job.sequence and job.sequence + (", which it holds up" * job.blocks_sequence),
        "enqueued": output.timestamp(job.enqueued_at),
        "due": job.state == "scheduled" and due and output.timestamp(due),
        "expires": job.expires_at and output.timestamp(job.expires_at),
        "started": started and output.timestamp(started),
        "restarts": workflow and workflow.restarts,
        "cleaning up": cancelled and f"cancelled at {output.timestamp(cancelled)}",
        "finished": job.finished_at and output.timestamp(job.finished_at),
        "worker": job.worker,
        "progress": formats.progress(job.progress),
        "streams": ", ".join(streams),
        "headers": job.headers and _value(dict(job.headers)),
        "arguments": "(unreadable)" if job.arguments is None else _value(job.arguments),
        "result": job.state == "completed" and _value(job.result),
    }
    rows = ([cell(name, "dim"), value] for name, value in facts.items() if value)
    return output.table(["", ""], rows)


def _timeline(
    steps: Sequence[StepInfo], children: dict[int, Children], now: datetime
) -> Iterator[RenderableType]:
    if not steps:
        return
    yield Text()
    if earlier := len(steps) - len(steps[-_STEPS:]):
        yield cell(f"{formats.plural(earlier, 'earlier step')}; --json has all", "dim")
    headings = [">#", "kind", "name", "state", "started", ">took", ""]
    rows = (_step_row(step, children.get(step.number), now) for step in steps[-_STEPS:])
    yield output.table(headings, rows)
    for number, page in children.items():
        for child in page.children:
            if child.state == "failed" and child.job:
                where = f"{child.job.id} in {child.job.queue}"
                yield cell(f"step {number}, child {where}: {formats.clip(child.error or '', 200)}")
    troubled = [step for step in steps if step.errors and step.state != "completed"]
    for step in troubled[-3:]:
        yield from _errors(step.errors[-1:], f"step {step.number} ({step.name}), attempt")


def _step_row(step: StepInfo, children: Children | None, now: datetime) -> list[object]:
    details = [step.arguments]
    if step.state == "completed" and step.result is not None:
        details.append(f"-> {formats.data(step.result, _LONGEST_RESULT, None)}")
    elif step.state != "completed" and step.errors:
        details.append(formats.clip(str(step.errors[-1]), _LONGEST_RESULT))
    if step.attempts > 1:
        details.append(f"({formats.plural(step.attempts, 'attempt')})")
    if children and step.child_count == 1:
        details += (f"({child.id} in {child.queue})" for child in step.children)
    elif children:
        details.append(f"({children})")
    return [
        step.number,
        step.kind,
        step.name,
        cell(step.state, STATE_STYLES.get(step.state, "")),
        formats.timestamp(step.started_at),
        formats.duration(workflows.seconds_taken(step, now)),
        " ".join(filter(None, details)),
    ]


def _next_moves(
    job: JobInfo, workflow: WorkflowInfo, children: dict[int, Children]
) -> Iterator[RenderableType]:
    """The signals that it has not taken, and the commands that would move it on."""
    target = f"{shlex.quote(job.id)} -q {shlex.quote(job.queue)}"
    lines = [
        f"unread: {formats.plural(each.count, 'signal')} named {each.name!r}: "
        + formats.data(each.values, 200, None)
        for each in workflow.unread
    ]
    for signal in () if job.finished else workflow.awaited:
        value = signals.shape(signal.schema) if signal.schema else signal.type
        lines.append(f"send: asyncqueue signal {target} {shlex.quote(signal.name)} JSON  # {value}")
    for number, page in children.items():
        if page.counts.get("failed", 0) > 1:
            lines.append(f"list: asyncqueue children {target} {number} --state failed")
    if job.state in ("failed", "cancelled"):
        step = "--from-step N" if workflow.needs_from_step else "[--from-step N]"
        lines.append(f"resume: asyncqueue retry {target} {step}")
    if lines:
        yield Text()
        yield from (cell(line, "dim") for line in dict.fromkeys(lines))


def _errors(errors: Sequence[AttemptError], what: str) -> Iterator[RenderableType]:
    for error, later in zip_longest(errors, errors[1:]):
        yield Text()
        yield cell(f"{what} {error.attempt} failed at {output.timestamp(error.at)}", "bold")
        # A traceback that the next attempt repeats is printed once, at the end.
        repeated = later is not None and later.traceback == error.traceback
        yield Text(text.block(str(error) if repeated else error.traceback or str(error)))


def _value(value: object) -> str:
    shown = json.dumps(value, ensure_ascii=False)
    if len(shown) > _LONGEST_VALUE:
        return f"{shown[:_LONGEST_VALUE]} ... ({len(shown):,} characters; --json has all)"
    return shown

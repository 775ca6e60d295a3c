"""The `show` command."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import click
from rich.console import RenderableType
from rich.text import Text

from asyncqueue.api.app import App
from asyncqueue.cli import output, text
from asyncqueue.cli.options import json_option, queues_option, with_app
from asyncqueue.cli.output import STATE_STYLES, cell
from asyncqueue.cli.selecting import locate
from asyncqueue.operations import formats
from asyncqueue.operations.lookup import choose_queues
from asyncqueue.values.model import AttemptError, JobInfo, StepInfo

_LONGEST_VALUE = 2000
_LONGEST_RESULT = 60
_STEPS = 200
_CHILDREN = 5


@click.command()
@click.argument("id")
@queues_option
@json_option
@with_app(reads=True)
async def show(app: App, id: str, names: Sequence[str], as_json: bool) -> None:
    """Show a job's arguments, result and errors, and a workflow's steps."""
    job = await locate(await choose_queues(app, names), id)
    steps = await app.queue(job.queue).job(job.id).steps()
    if as_json:
        output.print_json({**output.job_data(job), "steps": steps})
    else:
        output.show(_facts(job), *_timeline(job, steps), *_errors(job.errors, "attempt"))


def _facts(job: JobInfo) -> RenderableType:
    awaited = job.waiting_for
    due = awaited.until if awaited else job.run_at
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
        "started": job.started_at and output.timestamp(job.started_at),
        "finished": job.finished_at and output.timestamp(job.finished_at),
        "worker": job.worker,
        "progress": formats.progress(job.progress),
        "headers": job.headers and _value(dict(job.headers)),
        "arguments": "(unreadable)" if job.arguments is None else _value(job.arguments),
        "result": job.state == "completed" and _value(job.result),
    }
    rows = ([cell(name, "dim"), value] for name, value in facts.items() if value)
    return output.table(["", ""], rows)


def _timeline(job: JobInfo, steps: Sequence[StepInfo]) -> Iterator[RenderableType]:
    if not steps:
        return
    yield Text()
    if earlier := len(steps) - len(steps[-_STEPS:]):
        yield cell(f"{formats.plural(earlier, 'earlier step')}; --json has all", "dim")
    headings = [">#", "kind", "name", "state", "started", ">took", ""]
    yield output.table(headings, map(_step_row, steps[-_STEPS:]))
    troubled = [step for step in steps if step.errors and step.state != "completed"]
    for step in troubled[-3:]:
        yield from _errors(step.errors[-1:], f"step {step.number} ({step.name}), attempt")
    if job.state in ("failed", "cancelled"):
        command = f"asyncqueue retry {shlex.quote(job.id)} -q {shlex.quote(job.queue)}"
        yield Text()
        yield cell(f"resume: {command} [--from-step N]", "dim")


def _step_row(step: StepInfo) -> list[object]:
    details = [step.arguments]
    if step.state == "completed" and step.result is not None:
        details.append(f"-> {formats.data(step.result, _LONGEST_RESULT, None)}")
    elif step.state != "completed" and step.errors:
        details.append(formats.clip(str(step.errors[-1]), _LONGEST_RESULT))
    if listed := step.children[:_CHILDREN]:
        more = step.child_count - len(listed)
        ids = ", ".join(f"{child.id} in {child.queue}" for child in listed)
        details.append(f"({ids}{f' and {more:,} more' if more > 0 else ''})")
    took = (step.finished_at - step.started_at).total_seconds() if step.finished_at else None
    return [
        step.number,
        step.kind,
        step.name,
        cell(step.state, STATE_STYLES.get(step.state, "")),
        formats.timestamp(step.started_at),
        "" if took is None else formats.duration(took),
        " ".join(filter(None, details)),
    ]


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

"""The commands that look at jobs and act on them: `jobs`, `show`, `retry`, `cancel`, `delete`."""

from __future__ import annotations

import json
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import click
from rich.cells import cell_len, set_cell_size
from rich.console import RenderableType
from rich.text import Text

from asyncqueue.api.app import App
from asyncqueue.api.job import Job
from asyncqueue.api.queue import Queue
from asyncqueue.cli import output, text
from asyncqueue.cli.options import (
    STATE,
    choose_queues,
    error_option,
    json_option,
    queues_option,
    task_option,
    with_app,
)
from asyncqueue.cli.output import STATE_STYLES, cell
from asyncqueue.errors import JobNotFound
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values.model import FINISHED, JobInfo, State

_TELLING_FIRST: tuple[State, ...] = (
    "active",
    "failed",
    "waiting",
    "scheduled",
    "cancelled",
    "completed",
)
_LONGEST_VALUE = 2000


@click.command()
@queues_option
@click.option("--state", "-s", "states", type=STATE, multiple=True, help="Only in this state.")
@task_option
@error_option
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(min=0),
    default=20,
    show_default=True,
    metavar="N",
    help="The most to list; 0 for all.",
)
@json_option
@with_app(reads=True)
async def jobs(
    app: App,
    names: Sequence[str],
    states: Sequence[State],
    task: str | None,
    error: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """List jobs by queue, state, task or error.

    Running and failed jobs come first. Finished ones are listed latest first.
    """
    queues = await choose_queues(app, names)
    found: list[JobInfo] = []
    for state in dict.fromkeys(states or _TELLING_FIRST):
        for queue in queues:
            if not limit or len(found) <= limit:
                most = limit + 1 - len(found) if limit else None
                found += await _matching(queue, state, task, error, most)
    more = 0 < limit < len(found)
    found = found[: limit or None]
    if as_json:
        output.print_json([_as_data(job, omit=("arguments", "result")) for job in found])
    elif found:
        _print_rows(found, with_queue=len(queues) > 1)
    else:
        output.say("No jobs match.")
    if more:
        output.say(f"These are the first {limit:,}; --limit 0 lists all.", err=True)


async def _matching(
    queue: Queue, state: State, task: str | None, error: str | None, most: int | None = None
) -> list[JobInfo]:
    found: list[JobInfo] = []
    cursor = None
    size = BATCH if task or error or not most else min(most, BATCH)
    while True:
        page = await queue.page(
            state, task=task, cursor=cursor, limit=size, reverse=state in FINISHED
        )
        found += (
            job
            for job in page.jobs
            if not error or (job.error and error.casefold() in str(job.error).casefold())
        )
        cursor = page.cursor
        if cursor is None or (most and len(found) >= most):
            return found[:most]


def _print_rows(found: Sequence[JobInfo], *, with_queue: bool) -> None:
    """Laid out by hand: rich takes a millisecond a row, and can't put a long error below one."""
    rows = [["id", "queue", "task", "state", "attempts", "when", ""], *map(_row, found)]
    columns = [column for column in range(6) if with_queue or column != 1]
    widths = {column: max(cell_len(row[column]) for row in rows) for column in columns}
    screen = output.console().width
    room = screen - sum(widths.values()) - 2 * len(widths)
    for row in rows:
        words = [
            click.style(
                set_cell_size(row[column], width),
                fg=STATE_STYLES.get(row[column]) if column == 3 else None,
                bold=row is rows[0],
            )
            for column, width in widths.items()
        ]
        line = "  ".join(words)
        if detail := row[6]:
            gap, fits = ("  ", room) if room >= 60 else ("\n  ", screen - 2)
            if cell_len(detail) > fits:
                detail = set_cell_size(detail, fits - 3) + "..."
            line += gap + click.style(detail, dim=True)
        click.echo(line, color=False if "NO_COLOR" in os.environ else None)


def _row(job: JobInfo) -> list[str]:
    when = job.finished_at or (job.state == "active" and job.started_at) or job.run_at
    detail = _progress(job) if job.state == "active" else str(job.error or "")[:300]
    values = [job.id, job.queue, job.task, job.state, job.attempts, output.relative(when), detail]
    return [text.line(str(value)) for value in values]


def _progress(job: JobInfo) -> str:
    return f"{job.progress.fraction:.0%} {job.progress.message}".strip() if job.progress else ""


def _as_data(job: JobInfo, omit: Sequence[str] = ()) -> dict[str, object]:
    data = {**output.fields(job), "error": job.error}
    return {key: value for key, value in data.items() if key not in omit}


async def _locate(queues: Sequence[Queue], id: str) -> JobInfo:
    """Ids are scoped to a queue, and people rarely have the queue at hand."""
    found = []
    for queue in queues:
        with suppress(JobNotFound):
            found.append(await queue.job(id).info())
    if len(found) > 1:
        names = " and ".join(repr(job.queue) for job in found)
        raise click.ClickException(f"queues {names} each have a job {id!r}; choose with --queue")
    if not found:
        where = f"queue {queues[0].name!r}" if len(queues) == 1 else "any queue"
        raise JobNotFound(f"no job {id!r} in {where}; it may have been deleted or pruned")
    return found[0]


@click.command()
@click.argument("id")
@queues_option
@json_option
@with_app(reads=True)
async def show(app: App, id: str, names: Sequence[str], as_json: bool) -> None:
    """Show a job's arguments, result and errors."""
    job = await _locate(await choose_queues(app, names), id)
    if as_json:
        output.print_json(_as_data(job))
    else:
        output.show(*_describe(job))


def _describe(job: JobInfo) -> Iterator[RenderableType]:
    facts = {
        "id": job.id,
        "queue": job.queue,
        "task": job.task,
        "state": cell(job.state, STATE_STYLES.get(job.state, "")),
        "attempts": str(job.attempts),
        "priority": job.priority,
        "group": job.group,
        "enqueued": output.timestamp(job.enqueued_at),
        "due": job.state == "scheduled" and output.timestamp(job.run_at),
        "started": job.started_at and output.timestamp(job.started_at),
        "finished": job.finished_at and output.timestamp(job.finished_at),
        "worker": job.worker,
        "progress": _progress(job),
        "arguments": "(unreadable)" if job.arguments is None else _value(job.arguments),
        "result": job.state == "completed" and _value(job.result),
    }
    yield output.table(["", ""], ([cell(k, "dim"), v] for k, v in facts.items() if v))
    for error, later in zip_longest(job.errors, job.errors[1:]):
        yield Text()
        yield cell(f"attempt {error.attempt} failed at {output.timestamp(error.at)}", "bold")
        # A traceback that the next attempt repeats is printed once, at the end.
        repeated = later is not None and later.traceback == error.traceback
        yield Text(text.block(str(error) if repeated else error.traceback or str(error)))


def _value(value: object) -> str:
    shown = json.dumps(value, ensure_ascii=False)
    if len(shown) > _LONGEST_VALUE:
        return f"{shown[:_LONGEST_VALUE]} ... ({len(shown):,} characters; --json has all)"
    return shown


async def _act(
    app: App,
    ids: Sequence[str],
    names: Sequence[str],
    action: Callable[[Job[Any]], Awaitable[bool]],
    done: str,
) -> int:
    """Every id is looked up first, so that a slip in one changes nothing."""
    queues = await choose_queues(app, names)
    code = 0
    for info in [await _locate(queues, id) for id in dict.fromkeys(ids)]:
        if await action(app.queue(info.queue).job(info.id)):
            output.say(f"{done.capitalize()} {info.id} in {info.queue}.")
        else:
            output.say(f"error: job {info.id!r} is {info.state} and can't be {done}", err=True)
            code = 1
    return code


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "--failed", "every", is_flag=True, help="Every failed job that matches.")
@queues_option
@task_option
@error_option
@with_app()
async def retry(
    app: App,
    ids: Sequence[str],
    every: bool,
    names: Sequence[str],
    task: str | None,
    error: str | None,
) -> int:
    """Run failed or cancelled jobs afresh, or scheduled ones now."""
    if bool(ids) == every:
        raise click.UsageError("give either the ids of jobs, or --all for every failed job")
    if ids:
        if task or error:
            raise click.UsageError("--task and --error go with --all, not with ids")
        return await _act(app, ids, names, Job.retry, "retried")
    total = 0
    for queue in await choose_queues(app, names):
        if error:
            chosen = [job.id for job in await _matching(queue, "failed", task, error)][::-1]
            retried = 0
            for start in range(0, len(chosen), BATCH):
                retried += await queue._change("retry", chosen[start : start + BATCH], "failed")
        else:
            retried = await queue.retry_failed(task=task)
        if retried:
            output.say(f"Retried {text.count(retried, 'job')} in {queue.name}.")
        total += retried
    if not total:
        output.say("No failed jobs match.")
    return 0


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@queues_option
@with_app()
async def cancel(app: App, ids: Sequence[str], names: Sequence[str]) -> int:
    """Cancel jobs, running ones included. `retry` brings them back."""
    return await _act(app, ids, names, Job.cancel, "cancelled")


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@queues_option
@with_app()
async def delete(app: App, ids: Sequence[str], names: Sequence[str]) -> int:
    """Delete jobs for good, and so free their ids."""
    return await _act(app, ids, names, Job.delete, "deleted")

"""The `jobs` command."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import click
from rich.cells import cell_len, set_cell_size

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Filters, Queue
from asyncqueue.api.selection import Selection
from asyncqueue.api.selector import Selector
from asyncqueue.cli import output, text
from asyncqueue.cli.options import json_option, queues_option, with_app
from asyncqueue.cli.output import STATE_STYLES
from asyncqueue.cli.selecting import (
    explain_no_match,
    filter_options,
    read_filters,
    states_option,
    task_name,
)
from asyncqueue.operations import formats
from asyncqueue.operations.lookup import choose_queues
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values.model import FINISHED, STATES, JobInfo, State

_TELLING_FIRST: tuple[State, ...] = (
    "active",
    "failed",
    "waiting",
    "scheduled",
    "cancelled",
    "completed",
)


class _Row(NamedTuple):
    cells: dict[str, str]
    detail: str


@click.command()
@queues_option
@states_option(STATES, "Only jobs in this state; repeatable.")
@filter_options
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(min=0),
    default=20,
    show_default=True,
    metavar="N",
    help="The most to list; 0 for all.",
)
@click.option("--count", is_flag=True, help="Print only how many jobs match.")
@json_option
@with_app(reads=True)
async def jobs(
    app: App,
    names: Sequence[str],
    states: Sequence[State],
    limit: int,
    count: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """List jobs by queue, state, task, group, sequence, argument or error.

    Running and failed jobs come first. Finished ones are listed latest first.
    """
    if options["error"] == "":  # only looking, so an empty text may as well match every job
        options["error"] = None
    queues, filters = await choose_queues(app, names), read_filters(options)
    states = tuple(dict.fromkeys(states or _TELLING_FIRST))
    if task := filters.get("task"):
        filters["task"] = await task_name(app, queues, states, task)
    if count:
        selector = Selector(states=states, **filters)
        counts = [await Selection(state_of(app), queue.name, selector).count() for queue in queues]
        click.echo(sum(each.jobs for each in counts))
        return
    found: list[JobInfo] = []
    for state in states:
        for queue in queues:
            if not limit or len(found) <= limit:
                most = limit + 1 - len(found) if limit else None
                found += await _matching(queue, state, filters, most)
    more = 0 < limit < len(found)
    found = found[: limit or None]
    if as_json:
        output.print_json([output.job_data(job, omit=("arguments", "result")) for job in found])
    elif found:
        _print_rows(found, with_queue=len(queues) > 1)
    else:
        output.say("No jobs match.")
        await explain_no_match(app, queues, states, filters)
    if more:
        output.say(f"These are the first {limit:,}; --limit 0 lists all.", err=True)


async def _matching(
    queue: Queue, state: State, filters: Filters, most: int | None
) -> list[JobInfo]:
    found: list[JobInfo] = []
    cursor = None
    size = BATCH if filters or not most else min(most, BATCH)
    while True:
        page = await queue.page(
            state, cursor=cursor, limit=size, reverse=state in FINISHED, **filters
        )
        found += page.jobs
        cursor = page.cursor
        if cursor is None or (most and len(found) >= most):
            return found[:most]


def _print_rows(found: Sequence[JobInfo], *, with_queue: bool) -> None:
    """Laid out by hand: rich takes a millisecond a row, and can't put a long error below one."""
    rows = [_row(job) for job in found]
    wanted = {
        "queue": with_queue,
        "group": any(job.group for job in found),
        "sequence": any(job.sequence for job in found),
    }
    heading = _Row({name: name for name in rows[0].cells if wanted.get(name, True)}, "")
    rows.insert(0, heading)
    widths = {name: max(cell_len(row.cells[name]) for row in rows) for name in heading.cells}
    screen = output.console().width
    room = screen - sum(widths.values()) - 2 * len(widths)
    for row in rows:
        words = [
            click.style(
                set_cell_size(row.cells[name], width),
                fg=STATE_STYLES.get(row.cells[name]) if name == "state" else None,
                bold=row is heading,
            )
            for name, width in widths.items()
        ]
        line = "  ".join(words)
        if detail := row.detail:
            gap, fits = ("  ", room) if room >= 60 else ("\n  ", screen - 2)
            if cell_len(detail) > fits:
                detail = set_cell_size(detail, fits - 3) + "..."
            line += gap + click.style(detail, dim=True)
        click.echo(line, color=False if "NO_COLOR" in os.environ else None)


def _row(job: JobInfo) -> _Row:
    when = job.finished_at or (job.state == "active" and job.started_at) or job.run_at
    detail = formats.progress(job.progress) if job.state == "active" else str(job.error or "")[:300]
    if job.waiting_for:
        detail = f"waiting for {formats.awaited(job.waiting_for)}"
    undated = job.waiting_for is not None and job.waiting_for.until is None
    cells = {
        "id": job.id,
        "queue": job.queue,
        "task": job.task,
        "group": job.group or "",
        "sequence": job.sequence or "",
        "state": job.state,
        "attempts": str(job.attempts),
        "when": "-" if undated else output.relative(when),
    }
    return _Row({name: text.line(value) for name, value in cells.items()}, text.line(detail))

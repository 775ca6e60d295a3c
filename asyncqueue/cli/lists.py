"""The commands that list one kind of thing: `workers`, `schedules`, `tasks` and `groups`."""

from __future__ import annotations

from collections.abc import Sequence

import click
from rich.text import Text

from asyncqueue.api.app import App
from asyncqueue.api.schedules import ScheduleInfo
from asyncqueue.cli import output
from asyncqueue.cli.options import json_option, queues_option, with_app
from asyncqueue.cli.output import STATE_STYLES, cell, number
from asyncqueue.operations import formats
from asyncqueue.operations.lookup import choose_queues, store_time
from asyncqueue.operations.tasks import TaskFigures, all_task_figures
from asyncqueue.stores.contract.store import BATCH, HISTORY_MINUTES


@click.command()
@json_option
@with_app(reads=True)
async def workers(app: App, as_json: bool) -> None:
    """List the live workers, and what each has been running longest."""
    found = await app.workers()
    if as_json:
        output.print_json(found)
        return
    rows = []
    for worker in found:
        job = min(worker.running, key=lambda job: job.started_at or job.run_at, default=None)
        rows.append(
            [
                worker.host,
                worker.pid,
                " ".join(worker.queues),
                f"{len(worker.running)}/{worker.concurrency}",
                formats.duration((worker.seen_at - worker.started_at).total_seconds()),
                f"{job.task} {job.id}, {output.relative(job.started_at or job.run_at)}"
                if job
                else "",
            ]
        )
    headings = ["host", ">pid", "queues", ">busy", ">up", "longest running"]
    output.print_table(headings, rows, empty="No worker is live.")


@click.command()
@json_option
@with_app(reads=True)
async def schedules(app: App, as_json: bool) -> None:
    """List the schedules, with each one's next run and how its last went."""
    found = await app.schedules()
    if as_json:
        output.print_json(found)
        return
    output.print_table(
        ["id", "when", "task", "queue", "next", "last", "from", ""],
        [_schedule_row(schedule) for schedule in found],
        empty="No schedules. Those declared in code are stored when a worker starts.",
    )


def _schedule_row(schedule: ScheduleInfo) -> list[str | Text]:
    cron, state = schedule.cron, schedule.last_state or ""
    due = output.relative(schedule.next_at)
    last = output.relative(schedule.last_at) if schedule.last_at else ""
    return [
        schedule.id,
        formats.cron(cron) + (f" {cron.tz}" if cron.expression else ""),
        schedule.task,
        schedule.queue,
        cell(f"due {due}", "yellow") if due.endswith("ago") else due,
        cell(", ".join(filter(None, [last, state])) or "-", STATE_STYLES.get(state, "")),
        "code" if schedule.declared else "run time",
        cell(f"failing: {formats.first_line(schedule.error)}" if schedule.error else "", "red"),
    ]


@click.command()
@queues_option
@click.option(
    "--minutes",
    type=click.IntRange(1, HISTORY_MINUTES),
    default=60,
    show_default=True,
    metavar="N",
    help="How far to look back, up to a day.",
)
@json_option
@with_app(reads=True)
async def tasks(app: App, names: Sequence[str], minutes: int, as_json: bool) -> None:
    """List each task's throughput, failure rate and run time.

    The tasks that have slowed down come first.
    """
    now = await store_time(app)
    found = await all_task_figures(await choose_queues(app, names), minutes, now)
    if as_json:
        output.print_json(found)
        return
    output.print_table(
        ["task", "queue", ">attempts", ">done/min", ">failing", ">mean", ">longest", "change"],
        [_task_row(figures) for figures in found],
        empty=f"No attempts in the last {formats.plural(minutes, 'minute')}.",
    )


def _task_row(figures: TaskFigures) -> list[str | Text]:
    change = cell("steady" if figures.steady else "-", "dim")
    if found := figures.change:
        style = "yellow" if found.factor > 1 else ""
        change = cell(f"{found} since {found.at:%H:%M} UTC", style)
    return [
        figures.task,
        figures.queue,
        number(figures.attempts),
        number(figures.per_minute),
        cell(formats.percent(figures.failure_rate), "red" if figures.failure_rate else "dim"),
        formats.duration(figures.mean_seconds),
        formats.duration(figures.longest_seconds),
        change,
    ]


@click.command()
@queues_option
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(1, BATCH),
    default=20,
    show_default=True,
    metavar="N",
    help="The most to list for each queue.",
)
@json_option
@with_app(reads=True)
async def groups(app: App, names: Sequence[str], limit: int, as_json: bool) -> None:
    """List the groups with the largest backlogs."""
    found = [
        (queue.name, group)
        for queue in await choose_queues(app, names)
        for group in await queue.groups(limit=limit)
    ]
    if as_json:
        output.print_json([{"queue": queue, **output.fields(group)} for queue, group in found])
        return
    rows = [
        [
            queue,
            group.name or cell("(none)", "dim"),
            number(group.waiting),
            number(group.active),
            "-" if group.oldest is None else formats.duration(group.oldest),
            f"ends {output.relative(group.held_until)}" if group.held_until else "",
        ]
        for queue, group in found
    ]
    headings = ["queue", "group", ">waiting", ">active", ">oldest", "hold"]
    output.print_table(headings, rows, empty="No group has waiting jobs.")

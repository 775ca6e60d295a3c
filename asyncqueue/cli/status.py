"""The commands that give an overview: `status`, `workers` and `schedules`."""

from __future__ import annotations

import asyncio
import shlex
import time
from collections.abc import Iterator, Sequence

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from asyncqueue.api.app import App, state_of
from asyncqueue.cli import output, text
from asyncqueue.cli.options import choose_queues, json_option, queues_option, with_app
from asyncqueue.cli.output import cell, number
from asyncqueue.errors import StoreUnavailable
from asyncqueue.operations.diagnosis import SAMPLE, Cause, Survey, survey
from asyncqueue.values import checks

_REFRESH = 2.0
_CAUSES = 3


@click.command()
@queues_option
@click.option("--watch", "-w", is_flag=True, help="Refresh every 2 seconds, until Ctrl-C.")
@json_option
@with_app(reads=True)
async def status(app: App, names: Sequence[str], watch: bool, as_json: bool) -> None:
    """Show the queues, and what is stuck and why."""
    console = output.console()

    async def look() -> list[Survey]:
        return await asyncio.gather(*map(survey, await choose_queues(app, names)))

    def show(surveys: list[Survey]) -> None:
        if as_json:
            output.print_json([_as_data(each) for each in surveys], one_line=watch)
        elif live.is_started:
            live.update(Group(*_report(app, surveys)), refresh=True)
        else:
            output.show(*_report(app, surveys))

    live = Live(console=console, auto_refresh=False, screen=True)
    surveys = await look()
    try:
        if watch and console.is_terminal and not as_json:
            live.start()
        show(surveys)
        while watch:
            await asyncio.sleep(_REFRESH)
            try:
                show(await look())
            except StoreUnavailable as error:
                if live.is_started:
                    live.update(cell(f"{time.strftime('%X')}  {error}", "red"), refresh=True)
                else:
                    output.say(f"error: {error}", err=True)
    finally:
        live.stop()


def _as_data(survey: Survey) -> dict[str, object]:
    return {
        **output.fields(survey.info),
        "per_minute": survey.per_minute,
        "problems": survey.problems,
        "failed_errors": survey.failed[:10],
        "retrying_errors": survey.retrying[:10],
    }


def _report(app: App, surveys: list[Survey]) -> Iterator[RenderableType]:
    client = state_of(app).client
    workers = {worker.id for each in surveys for worker in each.info.workers}
    facts = [client.backend.description, text.count(len(workers), "worker"), time.strftime("%X")]
    yield cell("  ".join(facts), "dim")
    if not surveys:
        yield cell(f"No queues under the prefix {client.options.prefix!r}; --prefix sets another.")
        return
    yield output.table(
        [
            "queue",
            ">waiting",
            ">oldest",
            ">active",
            ">scheduled",
            ">failed",
            ">done/min",
            ">workers",
        ],
        map(_row, surveys),
    )
    for each in surveys:
        if notes := list(_notes(each)):
            yield Text()
            yield cell(each.info.name, "bold")
            yield Padding(Group(*notes), (0, 0, 0, 2), expand=False)


def _row(survey: Survey) -> list[Text]:
    info, counts = survey.info, survey.info.counts
    alarm = "yellow" if survey.problems else ""
    return [
        cell(info.name, alarm),
        number(counts["waiting"], alarm),
        cell("-", "dim")
        if info.oldest_age is None
        else cell(text.duration(info.oldest_age), alarm),
        number(counts["active"]),
        number(counts["scheduled"]),
        number(counts["failed"], "red"),
        number(survey.per_minute["completed"]),
        cell(len(info.workers), "" if info.workers else alarm or "dim"),
    ]


def _notes(survey: Survey) -> Iterator[RenderableType]:
    info = survey.info
    queue = shlex.quote(info.name)
    for problem in survey.problems:
        yield cell(problem, "yellow")
    if retrying := sum(cause.count for cause in survey.retrying):
        least = "at least " if info.counts["scheduled"] > SAMPLE else ""
        yield cell(f"{least}{text.count(retrying, 'job')} waiting to be retried:", "yellow")
        yield from _causes(survey.retrying)
    if failed := info.counts["failed"]:
        among = f"; of the latest {SAMPLE}" if failed > SAMPLE else ""
        yield cell(f"{text.count(failed, 'failed job')}{among}:", "red")
        yield from _causes(survey.failed)
    if causes := survey.failed or survey.retrying:
        yield cell(f"inspect: asyncqueue show {shlex.quote(causes[0].example)} -q {queue}", "dim")
    if failed:
        yield cell(f"replay:  asyncqueue retry --all -q {queue}", "dim")
    if info.paused:
        yield cell(f"resume:  asyncqueue resume {queue}", "dim")


def _causes(causes: list[Cause]) -> Iterator[RenderableType]:
    rows = [
        [f"{cause.count:5,}", cause.task, f"{cause.type}: {cause.message}".removesuffix(": ")]
        for cause in causes[:_CAUSES]
    ]
    if others := causes[_CAUSES:]:
        rest = sum(cause.count for cause in others)
        rows.append([f"{rest:5,}", "", text.count(len(others), "other error")])
    yield output.table([">", "", ""], rows)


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
                text.duration((worker.seen_at - worker.started_at).total_seconds()),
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
    """List the schedules, and when each runs next."""
    found = await app.schedules()
    if as_json:
        output.print_json(found)
        return
    rows = []
    for each in found:
        every = checks.optional_seconds("every", each.cron.every)
        when = (
            f"every {text.duration(every)}" if every else f"{each.cron.expression} {each.cron.tz}"
        )
        next = output.relative(each.next_at)
        overdue = cell(f"due {next}", "yellow") if next.endswith("ago") else None
        source = "code" if each.declared else "run time"
        rows.append([each.id, when, each.task, each.queue, overdue or next, source])
    output.print_table(
        ["id", "when", "task", "queue", "next", "from"],
        rows,
        empty="No schedules. Those declared in code are stored when a worker starts.",
    )

"""The `status` command."""

from __future__ import annotations

import asyncio
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from asyncqueue.api.app import App, state_of
from asyncqueue.cli import output
from asyncqueue.cli.options import json_option, queues_option, with_app
from asyncqueue.cli.output import cell, number
from asyncqueue.errors import StoreUnavailable
from asyncqueue.operations.causes import Cause
from asyncqueue.operations.diagnosis import Diagnosis, diagnose_queue
from asyncqueue.operations.formats import duration, plural
from asyncqueue.operations.lookup import choose_queues, read_each
from asyncqueue.operations.notices import store_notices
from asyncqueue.values.model import Finding

_REFRESH = 2.0
_CAUSES = 3
_GROUPS = 3
_JSON_ITEMS = 10
_STYLES = {"error": "red", "warning": "yellow", "note": ""}


@dataclass(frozen=True, slots=True)
class _Status:
    queues: list[Diagnosis]
    notices: list[Finding]


@click.command()
@queues_option
@click.option("--watch", "-w", is_flag=True, help="Refresh every 2 seconds, until Ctrl-C.")
@json_option
@with_app(reads=True)
async def status(app: App, names: Sequence[str], watch: bool, as_json: bool) -> None:
    """Show the queues, and what is stuck and why."""
    console = output.console()
    live = Live(console=console, auto_refresh=False, screen=True)

    def show(found: _Status) -> None:
        if as_json:
            output.print_json([_as_data(each) for each in found.queues], one_line=watch)
        elif live.is_started:
            live.update(Group(*_report(app, found)), refresh=True)
        else:
            output.show(*_report(app, found))

    first = await _read(app, names)
    for notice in first.notices if as_json else ():
        output.say(f"warning: {notice.message}", err=True)
    try:
        if watch and console.is_terminal and not as_json:
            live.start()
        show(first)
        while watch:
            await asyncio.sleep(_REFRESH)
            try:
                show(await _read(app, names))
            except StoreUnavailable as error:
                if live.is_started:
                    live.update(cell(f"{time.strftime('%X')}  {error}", "red"), refresh=True)
                else:
                    output.say(f"error: {error}", err=True)
    finally:
        live.stop()


async def _read(app: App, names: Sequence[str]) -> _Status:
    queues = await read_each(await choose_queues(app, names), partial(diagnose_queue, app))
    now = queues[-1].info.at if queues else datetime.now(UTC)
    return _Status(queues, await store_notices(app, now))


def _as_data(diagnosis: Diagnosis) -> dict[str, object]:
    def causes(found: Sequence[Cause]) -> list[dict[str, object]]:
        return [
            {**output.fields(cause), "task": cause.example.task, "example": cause.example.id}
            for cause in found[:_JSON_ITEMS]
        ]

    return {
        **output.fields(diagnosis.info),
        "per_minute": diagnosis.per_minute,
        "problems": [each.message for each in diagnosis.problems if each.causes is None],
        "failed_errors": causes(diagnosis.failed_causes),
        "retrying_errors": causes(diagnosis.retry_causes),
        "sequences": diagnosis.sequences,
        "groups": diagnosis.backlogs[:_JSON_ITEMS],
    }


def _report(app: App, found: _Status) -> Iterator[RenderableType]:
    client = state_of(app).client
    workers = {worker.id for each in found.queues for worker in each.info.workers}
    facts = [client.backend.description, plural(len(workers), "worker"), time.strftime("%X")]
    yield cell("  ".join(facts), "dim")
    if found.queues:
        rows = [_row(each) for each in found.queues]
        suspended = any(each.info.suspended for each in found.queues)
        columns = [name for name in rows[0] if suspended or name != ">suspended"]
        yield output.table(columns, ([row[name] for name in columns] for row in rows))
    else:
        yield cell(f"No queues under the prefix {client.options.prefix!r}; --prefix sets another.")
    for each in found.queues:
        if notes := [*_notes(each), *_commands(each)]:
            yield Text()
            yield cell(each.info.name, "bold")
            yield Padding(Group(*notes), (0, 0, 0, 2), expand=False)
    if found.notices:
        yield Text()
        yield from (cell(notice.message, "yellow") for notice in found.notices)


def _row(diagnosis: Diagnosis) -> dict[str, Text]:
    info, counts = diagnosis.info, diagnosis.info.counts
    alarm = "yellow" if diagnosis.headline else ""
    age = info.oldest_age
    return {
        "queue": cell(info.name, alarm),
        ">waiting": number(counts["waiting"], alarm),
        ">oldest": cell("-", "dim") if age is None else cell(duration(age), alarm),
        ">active": number(counts["active"]),
        ">scheduled": number(counts["scheduled"] - info.suspended),
        ">suspended": number(info.suspended),
        ">failed": number(counts["failed"], "red"),
        ">done/min": number(diagnosis.per_minute["completed"]),
        ">workers": cell(len(info.workers), "" if info.workers else alarm or "dim"),
    }


def _notes(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    for problem in diagnosis.problems:
        if problem.causes:
            among = f"; of the latest {problem.sampled:,}" if problem.sampled else ""
            yield cell(f"{problem.message}{among}:", _STYLES[problem.level])
            yield _causes(problem.causes)
        else:
            yield cell(problem.message, _STYLES[problem.level])
    if backlogs := diagnosis.backlogs[:_GROUPS]:
        yield cell("largest backlogs, by group:")
        rows = (
            [f"{group.waiting:5,}", group.name, f"the oldest for {duration(group.oldest or 0)}"]
            for group in backlogs
        )
        yield output.table([">", "", ""], rows)


def _causes(causes: Sequence[Cause]) -> RenderableType:
    rows = [[f"{cause.count:5,}", cause.example.task, str(cause)] for cause in causes[:_CAUSES]]
    if others := causes[_CAUSES:]:
        rest = sum(cause.count for cause in others)
        rows.append([f"{rest:5,}", "", plural(len(others), "other error")])
    return output.table([">", "", ""], rows)


def _commands(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    queue = shlex.quote(diagnosis.info.name)
    crashes = [cause for cause in diagnosis.failed_causes if cause.crashed]
    if causes := crashes or diagnosis.failed_causes or diagnosis.retry_causes:
        example = shlex.quote(causes[0].example.id)
        yield cell(f"inspect: asyncqueue show {example} -q {queue}", "dim")
    for sequence in diagnosis.sequences:
        job = f"{shlex.quote(sequence.job)} -q {queue}"
        yield cell(f"unblock: asyncqueue retry {job}    # or: asyncqueue skip {job}", "dim")
    if diagnosis.retryable:
        but = "    # leaves out the jobs that crashed a worker" if crashes else ""
        yield cell(f"retry:   asyncqueue retry --all -q {queue}{but}", "dim")
    if diagnosis.info.paused:
        yield cell(f"resume:  asyncqueue resume {queue}", "dim")

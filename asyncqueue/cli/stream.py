"""The `stream` command."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import click

from asyncqueue.api.app import App
from asyncqueue.api.stream import Stream
from asyncqueue.cli import output, text
from asyncqueue.cli.options import json_option, queues_option, with_app
from asyncqueue.cli.selecting import locate
from asyncqueue.operations import parsing
from asyncqueue.operations.formats import plural
from asyncqueue.operations.lookup import choose_queues


@click.command()
@click.argument("id")
@click.argument("name", required=False)
@queues_option
@click.option("--follow/--no-follow", default=True, help="Go on until the job ends; the default.")
@click.option("--text", "run_on", is_flag=True, help="Print text items without line breaks.")
@click.option("--after", metavar="CURSOR", help="Begin after this cursor, which --json prints.")
@json_option
@with_app()
async def stream(
    app: App,
    id: str,
    name: str | None,
    names: Sequence[str],
    follow: bool,
    run_on: bool,
    after: str | None,
    as_json: bool,
) -> None:
    """Print a job's stream as it is written. NAME may be left out if the job has only one."""
    info = await locate(await choose_queues(app, names), id)
    job = app.queue(info.queue).job(info.id)
    known = await job.streams()
    chosen = Stream[Any](_choose(info.id, name, known, may_come=follow and not info.finished))
    if as_json:
        async for event in chosen.read(job, after=after, follow=follow):
            kind = (
                {"keep": event.keep} if isinstance(event, Stream.Rewind) else {"value": event.value}
            )
            output.print_json({**kind, "cursor": event.cursor}, one_line=True)
        return
    if after is None:
        # What earlier attempts wrote and a retry has withdrawn is left out.
        standing: list[Any] = []
        async for event in chosen.read(job, follow=False):
            if isinstance(event, Stream.Rewind):
                del standing[event.keep :]
            else:
                standing.append(event.value)
            after = event.cursor
        for value in standing:
            _print(value, run_on)
    async for event in chosen.read(job, after=after, follow=follow):
        if isinstance(event, Stream.Rewind):
            output.say(
                f"A retry began; only the first {plural(event.keep, 'item')} stand.", err=True
            )
        else:
            _print(event.value, run_on)
    if run_on:
        click.echo()


def _choose(id: str, name: str | None, known: Sequence[str], *, may_come: bool) -> str:
    if name is None:
        if len(known) == 1:
            return known[0]
        problem = f"has the streams {', '.join(known)}" if known else "has written no stream"
        raise click.ClickException(f"job {id!r} {problem}; name the one to read")
    if name not in known:
        problem = f"job {id!r} has written no stream {name!r}"
        if not may_come:
            raise click.ClickException(f"{problem}{parsing.suggest(name, known)}")
        output.say(f"warning: {problem} so far{parsing.suggest(name, known)}", err=True)
    return name


def _print(value: object, run_on: bool) -> None:
    if not isinstance(value, str):
        output.say(json.dumps(value, ensure_ascii=False))
    elif run_on:
        click.echo("\n".join(map(text.line, value.split("\n"))), nl=False)
    else:
        output.say(value.removesuffix("\n"))

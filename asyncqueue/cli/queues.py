"""The commands that act on a whole queue: `pause`, `resume`, `limits` and `purge`."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Queue
from asyncqueue.cli import output, text
from asyncqueue.cli.options import choose_queues, json_option, suggest, task_option, with_app
from asyncqueue.values.limits import Limit
from asyncqueue.values.model import STATES, State


async def _maybe_new(app: App, name: str) -> Queue:
    """A queue may be set up before its first job, so an unknown name only earns a warning."""
    queue, known = app.queue(name), [queue.name for queue in await app.queues()]
    if name not in known:
        output.say(f"warning: queue {name!r} is new{suggest(name, known)}", err=True)
    return queue


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="QUEUE...")
@with_app()
async def pause(app: App, names: Sequence[str]) -> None:
    """Stop all workers from starting a queue's jobs. Running ones finish."""
    for queue in [await _maybe_new(app, name) for name in names]:
        await queue.pause()
        output.say(f"Paused {queue.name}.")


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="QUEUE...")
@with_app()
async def resume(app: App, names: Sequence[str]) -> None:
    """Let a paused queue's jobs start again."""
    for queue in await choose_queues(app, names):
        await queue.resume()
        output.say(f"Resumed {queue.name}.")


@click.command()
@click.argument("name", required=False, metavar="[QUEUE]")
@click.option("--concurrency", metavar="N|none", help="Jobs at once, across all workers.")
@click.option("--rate", metavar="RATE|none", help="Starts in a period, such as 100/s or 5/10min.")
@click.option("--group-concurrency", metavar="N|none", help="Jobs at once in each group.")
@click.option("--group-rate", metavar="RATE|none", help="Starts in a period in each group.")
@click.option("--reset", is_flag=True, help="Return to the limits in the code.")
@json_option
@with_app(reads=True)
async def limits(app: App, name: str | None, reset: bool, as_json: bool, **given: Any) -> None:
    """Show limits, or override a queue's until --reset. What isn't given stays as it is."""
    own = _changes(given["concurrency"], given["rate"])
    group = _changes(given["group_concurrency"], given["group_rate"])
    if own or group or reset:
        if name is None:
            raise click.UsageError("name the queue whose limits are to change")
        if reset and (own or group):
            raise click.UsageError("give either --reset or new limits, not both")
        if reset:
            await (await choose_queues(app, [name]))[0].reset_limits()
        else:
            queue = await _maybe_new(app, name)
            now = await queue.info()
            await queue.set_limits(
                limit=replace(now.limit, **own), group_limit=replace(now.group_limit, **group)
            )
    infos = [await queue.info() for queue in await choose_queues(app, [name] if name else [])]
    if as_json:
        keys = ("name", "limit", "group_limit", "limits_overridden")
        output.print_json([{key: getattr(info, key) for key in keys} for info in infos])
        return
    rows = [
        [
            info.name,
            text.limit(info.limit),
            text.limit(info.group_limit),
            output.cell("override", "yellow") if info.limits_overridden else "code",
        ]
        for info in infos
    ]
    output.print_table(["queue", "limit", "each group", "from"], rows, empty="No queues.")


def _changes(concurrency: str | None, rate: str | None) -> dict[str, Any]:
    changes: dict[str, Any] = {
        key: None if value.lower() == "none" else value
        for key, value in (("concurrency", concurrency), ("rate", rate))
        if value is not None
    }
    if concurrency and concurrency.isdecimal():
        changes["concurrency"] = int(concurrency)
    Limit(**changes)  # for its checks
    return changes


@click.command()
@click.argument("name", metavar="QUEUE")
@click.option(
    "--state",
    "-s",
    type=click.Choice([state for state in STATES if state != "active"]),
    required=True,
    help="The jobs to delete.",
)
@task_option
@click.option("--yes", "-y", is_flag=True, help="Don't ask first.")
@with_app()
async def purge(app: App, name: str, state: State, task: str | None, yes: bool) -> int:
    """Delete all of a queue's jobs in one state. Asks first."""
    (queue,) = await choose_queues(app, [name])
    if task is None:
        number = (await queue.counts())[state]
    else:
        number = sum([1 async for _ in queue.jobs(state, task=task)])
    if number and not yes:
        which = text.count(number, f"{state} job") + (f" of {task}" if task else "")
        question = (
            f"Delete {which} from {queue.name} at {state_of(app).client.backend.description}?"
        )
        if not _confirm(text.line(question)):
            raise click.ClickException("nothing was deleted; answer y, or pass --yes")
    deleted = await queue.purge(state, task=task) if number else 0
    output.say(f"Deleted {text.count(deleted, f'{state} job')} from {queue.name}.")
    return 0


def _confirm(question: str) -> bool:
    # asyncio's own handler would only note a Ctrl-C, and leave the question waiting.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        click.echo(err=True)
        return False
    finally:
        signal.signal(signal.SIGINT, before)

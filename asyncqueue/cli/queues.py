"""The commands that act on a whole queue: `pause`, `resume`, `limits` and `remove`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from asyncqueue.api.app import App
from asyncqueue.cli import output
from asyncqueue.cli.options import json_option, warn_if_new, with_app
from asyncqueue.operations import formats, parsing
from asyncqueue.operations.lookup import choose_queues
from asyncqueue.operations.refusals import why_not_removed
from asyncqueue.values.limits import Limit


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="QUEUE...")
@click.option(
    "--duration", "--for", metavar="TIME", help="Resume after this long, such as 600 or 10m."
)
@with_app()
async def pause(app: App, names: Sequence[str], duration: str | None) -> None:
    """Stop all workers from starting a queue's jobs. Running ones finish."""
    seconds = None if duration is None else parsing.seconds("--duration", duration)
    for queue in [await warn_if_new(app, name) for name in names]:
        await queue.pause(duration=seconds)
        output.say(f"Paused {queue.name}{f' for {formats.duration(seconds)}' if seconds else ''}.")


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
            queue = await warn_if_new(app, name)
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
            formats.limit(info.limit) or "none",
            formats.limit(info.group_limit) or "none",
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
    Limit(**changes)  # raises if a value is invalid
    return changes


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="QUEUE...")
@with_app()
async def remove(app: App, names: Sequence[str]) -> int:
    """Forget an empty queue, with its pause, limits and history."""
    code = 0
    for queue in await choose_queues(app, names):
        if await queue.remove():
            output.say(f"Removed {queue.name}.")
        else:
            output.say(f"error: {await why_not_removed(app, queue)}", err=True)
            code = 1
    return code

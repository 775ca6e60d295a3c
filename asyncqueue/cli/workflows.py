"""The commands for workflows alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from asyncqueue.api.app import App
from asyncqueue.cli import output
from asyncqueue.cli.options import queues_option, with_app
from asyncqueue.cli.selecting import locate
from asyncqueue.errors import InvalidArguments
from asyncqueue.operations import parsing
from asyncqueue.operations.lookup import choose_queues
from asyncqueue.values import checks
from asyncqueue.workflows import Signal


@click.command()
@click.argument("id")
@click.argument("name")
@click.argument("value", default="null", metavar="[JSON]")
@queues_option
@click.option("--id", "signal_id", metavar="ID", help="A signal with the same id is ignored.")
@with_app()
async def signal(
    app: App, id: str, name: str, value: str, names: Sequence[str], signal_id: str | None
) -> None:
    """Send a signal to a workflow.

    \b
      asyncqueue signal order-7 approved '{"ok": true}'
    """
    try:
        data = parsing.json_value(value)
    except ValueError as error:
        raise InvalidArguments(
            f"a signal's value must be JSON, with quotes around text ({error}): "
            f"{checks.brief(value)}"
        ) from None
    job = await locate(await choose_queues(app, names), id)
    if not await Signal[Any](name).send(app.queue(job.queue).job(job.id), data, id=signal_id):
        raise click.ClickException(f"job {job.id!r} has finished, so it takes no signal")
    output.say(f"Sent {name} to {job.id} in {job.queue}.")
    if job.waiting_for and job.waiting_for.kind == "signal" and job.waiting_for.name != name:
        output.say(f"warning: it is waiting for the signal {job.waiting_for.name!r}", err=True)

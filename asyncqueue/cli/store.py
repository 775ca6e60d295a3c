"""The commands that act on a whole store: `migrate` and `copy`."""

from __future__ import annotations

import click

from asyncqueue.api import transfer
from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Queue
from asyncqueue.cli import output, prompts
from asyncqueue.cli.options import with_app
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations.formats import plural
from asyncqueue.operations.lookup import read_each
from asyncqueue.stores.contract.store import FORMAT


@click.command()
@click.option("--sql", is_flag=True, help="Print the statements instead, without connecting.")
@click.option(
    "--from",
    "since",
    type=click.IntRange(0, FORMAT),
    metavar="FORMAT",
    help="With --sql: for a database at this format, rather than an empty one.",
)
@with_app(creates=True, log_level="info")
async def migrate(app: App, sql: bool, since: int | None) -> None:
    """Create the store's schema, or bring it up to this release's format.

    Workers of an earlier format stop, without touching a job. If it is interrupted, run it again.
    """
    backend = state_of(app).client.backend
    if since is not None and not sql:
        raise click.UsageError("--from goes with --sql; otherwise the store's own format is used")
    if sql:
        click.echo(backend.migration_sql(since or 0).rstrip())
    else:
        output.say(f"{backend.description} is at format {await app.migrate()}.")


@click.command()
@click.argument("target_url", metavar="URL")
@click.option("--to-prefix", metavar="PREFIX", help="The prefix there; by default, the one here.")
@prompts.yes_option
@with_app()
async def copy(app: App, target_url: str, to_prefix: str | None, yes: bool) -> int:
    """Copy every job, schedule, pause and limit to the store at URL.

    Stop the workers first. This store keeps its jobs. If the copy is interrupted, run it again. On
    a terminal, it asks first.
    """
    source = state_of(app).client
    prefix = source.options.prefix if to_prefix is None else to_prefix
    other = App(target_url, prefix=prefix, store_timeout=source.timeout)
    target = state_of(other).client
    here, there = source.backend.description, target.backend.description
    if there.startswith("memory:"):
        raise ConfigurationError("memory:// ends with this command; copy to a store that lasts")
    counts = await read_each(await app.queues(), Queue.counts)
    total = sum(sum(each.values()) for each in counts)
    # A copy removes no job, so a deployment's script may run it without --yes.
    if not yes and prompts.on_terminal():
        question = f"Copy {plural(total, 'job')} from {here} to {there}?"
        prompts.confirm(question, "nothing was copied")
    async with other:
        with prompts.progress("Copying", total) as show:
            copied = await transfer.copy_store(source, target, progress=show)
    for reason, count in copied.skipped.items():
        output.say(f"Skipped {plural(count, 'job')}: {reason}.", err=True)
    output.say(f"Copied {plural(copied, 'job')} to {there}.")
    output.say(f"{here} still has them too, so start no worker on it again.", err=True)
    return 1 if copied.skipped else 0

"""The commands that change jobs: `retry`, `cancel`, `skip`, `delete`, `purge` and `move`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import click

from asyncqueue.api.app import App
from asyncqueue.api.job import Job
from asyncqueue.api.queue import Filters
from asyncqueue.api.selection import UNFINISHED
from asyncqueue.api.selector import Selector
from asyncqueue.cli import output, prompts
from asyncqueue.cli.options import queues_option, with_app
from asyncqueue.cli.prompts import yes_option
from asyncqueue.cli.selecting import (
    count_and_run,
    explain_no_match,
    filter_options,
    locate,
    read_filters,
    states_option,
)
from asyncqueue.operations import workflows
from asyncqueue.operations.bulk import FITTING_STATES, PAST_TENSE, BulkAction, Verb, states_in_words
from asyncqueue.operations.formats import plural
from asyncqueue.operations.lookup import choose_queues, why_unserved
from asyncqueue.operations.refusals import NEEDS_A_STEP, why_refused
from asyncqueue.values.model import State

_PREVIEWED = 20
_ids_argument = click.argument("ids", nargs=-1, metavar="[ID]...")


@click.command()
@_ids_argument
@click.option("--all", "--failed", "every", is_flag=True, help="Every failed job that matches.")
@queues_option
@states_option(FITTING_STATES["retry"], "Instead of failed jobs, those in this state.")
@filter_options
@click.option(
    "--from-step",
    type=click.IntRange(min=1),
    metavar="N",
    help="For one workflow: forget step N and those after it. `show` numbers them.",
)
@yes_option
@with_app()
async def retry(
    app: App,
    ids: Sequence[str],
    every: bool,
    names: Sequence[str],
    states: Sequence[State],
    from_step: int | None,
    yes: bool,
    **options: Any,
) -> int:
    """Run failed or cancelled jobs afresh, or scheduled ones now.

    With --state cancelled or scheduled, it asks first.
    """
    if every and options["error"] == "":  # scripts pass an optional text this way
        options["error"] = None
    filters = read_filters(options)
    if from_step is not None and len(ids) != 1:
        raise click.UsageError("--from-step goes with the id of one workflow")
    if _by_id(ids, every or bool(states or filters), "failed"):
        if from_step is not None:
            return await _retry_from(app, ids[0], names, from_step, yes)
        return await _change_each(app, ids, names, Job.retry, "retry")
    states = states or ("failed",)
    ask = not yes and set(states) != {"failed"}
    return await _change_matching(app, "retry", names, states, filters, ask=ask)


@click.command()
@_ids_argument
@click.option("--all", "every", is_flag=True, help="Every unfinished job that matches.")
@queues_option
@states_option(UNFINISHED, "Only jobs in this state; repeatable.")
@filter_options
@click.option("--force", is_flag=True, help="End workflows at once, without their clean-up.")
@yes_option
@with_app()
async def cancel(
    app: App,
    ids: Sequence[str],
    every: bool,
    names: Sequence[str],
    states: Sequence[State],
    force: bool,
    yes: bool,
    **options: Any,
) -> int:
    """Cancel jobs, running ones included. `retry` brings them back.

    A workflow first runs its `except` and `finally` blocks. Without ids, the command counts the
    jobs that match and asks first.
    """
    filters = read_filters(options)
    if _by_id(ids, every or bool(states or filters), "unfinished"):
        return await _change_each(app, ids, names, lambda job: job.cancel(force=force), "cancel")
    return await _change_matching(
        app, "cancel", names, states or UNFINISHED, filters, ask=not yes, force=force
    )


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@queues_option
@with_app()
async def skip(app: App, ids: Sequence[str], names: Sequence[str]) -> int:
    """Let a sequence go on past a failed job, which stays failed. `status` names such jobs."""
    return await _change_each(app, ids, names, Job.skip, "skip")


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@queues_option
@with_app()
async def delete(app: App, ids: Sequence[str], names: Sequence[str]) -> int:
    """Delete jobs for good, and so free their ids. For many, see `purge`."""
    return await _change_each(app, ids, names, Job.delete, "delete")


@click.command()
@click.argument("name", metavar="QUEUE")
@click.option(
    "--state",
    "-s",
    type=click.Choice(FITTING_STATES["delete"], case_sensitive=False),
    required=True,
    help="The jobs to delete.",
)
@filter_options
@yes_option
@with_app()
async def purge(app: App, name: str, state: State, yes: bool, **options: Any) -> None:
    """Delete a queue's jobs in one state. Asks first."""
    (queue,), filters = await choose_queues(app, [name]), read_filters(options)
    action = BulkAction(verb="delete", queue=queue.name, selector=_selector([state], filters))
    deleted = await count_and_run(app, [action], ask=not yes)
    output.say(f"Deleted {plural(sum(deleted.values()), f'{state} job')} from {queue.name}.")
    if not deleted:
        await explain_no_match(app, [queue], [state], filters)


@click.command()
@click.argument("name", metavar="QUEUE")
@click.argument("to", metavar="TO")
@states_option(FITTING_STATES["move"], "Only jobs in this state; repeatable.")
@filter_options
@yes_option
@with_app()
async def move(
    app: App, name: str, to: str, states: Sequence[State], yes: bool, **options: Any
) -> None:
    """Move jobs to another queue, with their attempts, errors and order. Asks first.

    Active jobs stay, as do those with a key or a sequence, workflows and their children, and jobs
    whose ids the other queue has. If it is interrupted, run it again.
    """
    (queue,), filters = await choose_queues(app, [name]), read_filters(options)
    target = app.queue(to)
    if warning := await why_unserved(app, target.name):
        output.say(f"warning: {warning}", err=True)
    selector = _selector(states or FITTING_STATES["move"], filters)
    action = BulkAction(verb="move", queue=queue.name, selector=selector, to=target.name)
    moved = await count_and_run(app, [action], ask=not yes)
    if not moved:
        await explain_no_match(app, [queue], selector.states, filters)
    output.say(f"Moved {plural(sum(moved.values()), 'job')} from {queue.name} to {target.name}.")


async def _retry_from(app: App, id: str, names: Sequence[str], number: int, yes: bool) -> int:
    """Says what will run again, and on a terminal asks first."""
    job = await locate(await choose_queues(app, names), id)
    workflow = await workflows.read_workflow(app, job)
    if workflow is None:
        raise click.ClickException(f"job {job.id!r} has no steps; retry it without --from-step")
    if job.state not in workflows.REWINDABLE:
        raise click.ClickException(f"job {job.id!r} is {job.state}; cancel it, or let it stop")
    steps = workflows.steps_to_repeat(workflow, number)
    for step in steps[:_PREVIEWED]:
        output.say(
            f"  {step.number}  {step.name or step.kind}: {workflows.repetition(step)}", err=True
        )
    if more := len(steps[_PREVIEWED:]):
        output.say(f"  and {plural(more, 'later step')}", err=True)
    if not yes and prompts.on_terminal():
        prompts.confirm(f"Go back to step {number}?", "nothing was retried")
    if not await workflows.retry_from(app, job, number, workflow.version):
        raise click.ClickException(f"job {job.id!r} was not retried: it has changed meanwhile")
    output.say(f"Retried {job.id} in {job.queue}.")
    return 0


def _by_id(ids: Sequence[str], selects: bool, kind: str) -> bool:
    if ids and selects:
        raise click.UsageError("give either the ids of jobs, or --all and filters, not both")
    if not ids and not selects:
        raise click.UsageError(f"give the ids of jobs, a filter, or --all for every {kind} job")
    return bool(ids)


def _selector(states: Sequence[State], filters: Filters) -> Selector:
    return Selector(states=tuple(dict.fromkeys(states)), **filters)


async def _change_each(
    app: App,
    ids: Sequence[str],
    names: Sequence[str],
    change: Callable[[Job[Any]], Awaitable[bool]],
    verb: Verb,
) -> int:
    """Every id is looked up first, so that a slip in one changes nothing."""
    queues, done = await choose_queues(app, names), PAST_TENSE[verb]
    code = 0
    for info in [await locate(queues, id) for id in dict.fromkeys(ids)]:
        job = app.queue(info.queue).job(info.id)
        if await change(job):
            output.say(await _report(job, verb))
            continue
        why = await why_refused(app, verb, info)
        advice = f": {why}" if why else ""
        if why == NEEDS_A_STEP:
            advice += " (--from-step)"
        output.say(f"error: job {info.id!r} is {info.state} and can't be {done}{advice}", err=True)
        code = 1
    return code


async def _report(job: Job[Any], verb: Verb) -> str:
    where = f"{job.id} in {job.queue}"
    if verb == "cancel" and await workflows.is_cleaning_up(job):
        return f"Cancelling {where}, which first runs its clean-up; --force ends it now."
    return f"{PAST_TENSE[verb].capitalize()} {where}."


async def _change_matching(
    app: App,
    verb: Verb,
    names: Sequence[str],
    states: Sequence[State],
    filters: Filters,
    *,
    ask: bool,
    force: bool = False,
) -> int:
    queues, selector = await choose_queues(app, names), _selector(states, filters)
    actions = [
        BulkAction(verb=verb, queue=queue.name, selector=selector, force=force) for queue in queues
    ]
    changed = await count_and_run(app, actions, ask=ask)
    for name, count in changed.items():
        output.say(f"{PAST_TENSE[verb].capitalize()} {plural(count, 'job')} in {name}.")
    if not changed:
        output.say(f"No {states_in_words(selector.states)} jobs match.")
        await explain_no_match(app, queues, states, filters)
    return 0

"""How commands choose jobs: by id, or by the options that every bulk command shares."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import click

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Filters, Queue
from asyncqueue.cli import output, prompts
from asyncqueue.errors import StoreError
from asyncqueue.operations import parsing
from asyncqueue.operations.bulk import PAST_TENSE, BulkAction
from asyncqueue.operations.formats import plural
from asyncqueue.operations.lookup import find_job, read_each
from asyncqueue.operations.search import whole_task_name
from asyncqueue.values.model import CRASHED, JobInfo, State

_FILTER_OPTIONS = (
    click.option("--task", metavar="NAME", help="Only this task's jobs."),
    click.option("--group", metavar="NAME", help="Only this group's jobs."),
    click.option("--sequence", metavar="NAME", help="Only this sequence's jobs."),
    click.option(
        "--where",
        multiple=True,
        metavar="NAME=VALUE",
        help="Only jobs with this argument, such as order=7 or order.id=7; repeatable.",
    ),
    click.option("--error", metavar="TEXT", help="Only jobs whose last error contains this text."),
)


def filter_options(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_FILTER_OPTIONS):
        function = option(function)
    return function


def states_option(states: Sequence[State], help: str) -> Callable[..., Any]:
    choice = click.Choice(states, case_sensitive=False)
    return click.option("--state", "-s", "states", type=choice, multiple=True, help=help)


def read_filters(options: dict[str, Any]) -> Filters:
    """An empty value is passed on to be refused: an unset shell variable must not select all."""
    filters = Filters()
    for name in ("task", "group", "sequence", "error"):
        if options[name] is not None:
            filters[name] = options[name]
    if options["where"]:
        filters["where"] = parsing.arguments(options["where"])
    return filters


async def locate(queues: Sequence[Queue], id: str) -> JobInfo:
    """Ids are scoped to a queue, and people rarely have the queue at hand."""
    found = await find_job(queues, id)
    if len(found) > 1:
        names = " and ".join(repr(job.queue) for job in found)
        raise click.ClickException(f"queues {names} each have a job {id!r}; choose with --queue")
    return found[0]


async def task_name(app: App, queues: Sequence[Queue], states: Sequence[State], typed: str) -> str:
    known = {*app.tasks, *chain.from_iterable(await read_each(queues, Queue.tasks))}
    return await whole_task_name(typed, known, queues, states)


async def explain_no_match(
    app: App, queues: Sequence[Queue], states: Sequence[State], filters: Filters
) -> None:
    """Point out the two slips that silently match nothing."""
    if (task := filters.get("task")) and (
        name := await task_name(app, queues, states, task)
    ) != task:
        output.say(f"--task takes the whole name here, such as {name}", err=True)
    for name, value in (filters.get("where") or {}).items():
        if type(value) is int:
            output.say(
                f"{name}={value} is a number; for text, write '{name}=\"{value}\"'", err=True
            )


async def count_and_run(app: App, actions: Sequence[BulkAction], *, ask: bool) -> dict[str, int]:
    """Returns how many jobs were changed in each queue that had a match."""
    with prompts.progress("Counting"):
        counted = [await action.counted(app) for action in actions]
    if crashes := sum(action.crashes for action in counted):
        output.say(
            f"Leaving out {plural(crashes, 'job')} that crashed a worker; once that is fixed, "
            f"retry by id or with --error {CRASHED}.",
            err=True,
        )
    counted = [action for action in counted if action.count]
    if ask and counted:
        _ask(counted, state_of(app).client.backend.description)
    return {each.queue: await _run(app, each, confirmed=ask) for each in counted}


def _ask(actions: Sequence[BulkAction], store: str) -> None:
    verb, question = actions[0].verb, str(actions[0])
    if len(actions) > 1:
        for action in actions:
            output.say(f"  {action}", err=True)
        total = sum(action.count or 0 for action in actions)
        question = f"{verb.capitalize()} these {total:,} jobs"
    prompts.confirm(f"{question} at {store}?", f"nothing was {PAST_TENSE[verb]}")


async def _run(app: App, action: BulkAction, *, confirmed: bool) -> int:
    done = 0
    try:
        with prompts.progress(action.queue, action.count) as show:

            def note(count: int) -> None:
                nonlocal done
                show(done := count)

            outcome = await (action if confirmed else action.unconfirmed()).run(app, note)
    except (StoreError, asyncio.CancelledError):
        output.say(
            f"Stopped after at least {done:,} of {plural(action.count or 0, 'job')} in "
            f"{action.queue}; run the command again for the rest.",
            err=True,
        )
        raise
    for sentence in outcome.exceptions(action.verb):
        output.say(sentence, err=True)
    return outcome.changed

"""The `enqueue` command."""

from __future__ import annotations

import asyncio
import io
import re
import select
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, cast

import click

from asyncqueue.api.app import App, state_of
from asyncqueue.api.call import Call, spec_of
from asyncqueue.cli import jobfile, output, prompts
from asyncqueue.cli.options import json_option, open_app, run, store_options
from asyncqueue.errors import AsyncQueueError, ConfigurationError, InvalidArguments, StoreError
from asyncqueue.operations import parsing
from asyncqueue.operations.formats import plural
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values import checks

_MOST_PROBLEMS = 1000
"""Checking stops after this many bad lines, since the file is then of the wrong kind."""

MakeCall = Callable[[dict[str, Any]], Call[Any]]


def _name(what: str, value: object) -> object:
    """An export from a database has numbers for ids and tenants."""
    return str(value) if type(value) is int else value


def _whole_number(what: str, value: object) -> object:
    """Spreadsheets and data frames write 3 as 3.0, or as text."""
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,9}(\.0*)?\s*", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _expiry(what: str, value: object) -> float | datetime:
    is_time = isinstance(value, str) and re.match(r"\s*[0-9]{4}-", value)
    return parsing.moment(what, value) if is_time else parsing.seconds(what, value)


_READERS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(["id", "queue", "group", "key", "sequence"], _name),
    **dict.fromkeys(["delay", "timeout", "debounce", "max_wait", "throttle"], parsing.seconds),
    "at": parsing.moment,
    "priority": _whole_number,
    "expires": _expiry,
    "headers": lambda what, value: value,
}
"""How each option is read, whether it comes from a flag or from a line of a file."""
_KEYS = ["task", "arguments", *_READERS]
_EXCLUSIVE = [{"delay", "at", "debounce"}, {"debounce", "throttle"}]
"""Options that exclude each other. A line that has one of a set ignores the flags for the rest."""


@click.command()
@click.argument("task", required=False)
@click.argument("arguments", required=False)
@click.option("--file", "-f", metavar="PATH", help="JSON Lines or an array; - is standard input.")
@click.option("--queue", "-q", metavar="NAME", help="By default the task's own, or `default`.")
@click.option("--id", metavar="ID", help="An id that the queue already has adds nothing.")
@click.option("--delay", metavar="SECONDS", help="Run after this long, such as 600 or 10m.")
@click.option("--at", metavar="TIME", help="Run at this time, such as 2030-01-31T09:00Z.")
@click.option("--priority", metavar="N", help="From -100 to 100; higher runs first.")
@click.option("--group", metavar="NAME", help="The group, for fairness and limits.")
@click.option("--sequence", metavar="NAME", help="Run after the earlier jobs of this sequence.")
@click.option("--timeout", metavar="SECONDS", help="The limit on each attempt.")
@click.option("--key", metavar="KEY", help="Join the task's pending job with this key, if any.")
@click.option("--debounce", metavar="SECONDS", help="With --key: run this long after the last.")
@click.option("--max-wait", metavar="SECONDS", help="With --debounce: but no later than this.")
@click.option("--throttle", metavar="SECONDS", help="With --key: start once in this time at most.")
@click.option("--expires", metavar="SECONDS|TIME", help="Never start after this.")
@click.option("--header", "headers", multiple=True, metavar="NAME=VALUE", help="Repeatable.")
@click.option("--wait", is_flag=True, help="Wait for the job, and print its result as JSON.")
@click.option("--unchecked", is_flag=True, help="Allow a task that the app here doesn't have.")
@json_option
@store_options
def enqueue(
    task: str | None,
    arguments: str | None,
    file: str | None,
    headers: Sequence[str],
    wait: bool,
    unchecked: bool,
    as_json: bool,
    **options: Any,
) -> int | None:
    """Add one job, or one for each line of a file.

    \b
      asyncqueue enqueue add '{"a": 1, "b": 2}'
      asyncqueue enqueue add --file sums.jsonl    lines like {"a": 1, "b": 2}
      asyncqueue enqueue --file jobs.jsonl        lines like {"task": "add", "arguments": {...}}

    A line of the last kind may also have any of the job's options, such as id, max_wait or headers.
    Every line is checked before any job is added, against the app's tasks if there is an app.
    """
    if file is None and "-" in (task, arguments):
        file, task, arguments = "-", None if task == "-" else task, None
    if file is None and arguments is None and _input_is_waiting():
        if task is not None:
            raise click.UsageError("to read standard input add --file -, or to ignore it add '{}'")
        file = "-"
    if file is None and task is None:
        raise click.UsageError("name a task, or give --file")
    if file is not None and (arguments is not None or options["id"] is not None or wait):
        raise click.UsageError("ARGUMENTS, --id and --wait are for one job, not for --file")

    app = open_app(options, creates=True, tasks=not unchecked)
    if state_of(app).client.backend.description.startswith("memory:"):
        raise ConfigurationError("memory:// ends with this command; use sqlite:///jobs.db")

    options["headers"] = dict(parsing.pair("--header", each) for each in headers) or None
    flags = _read_options(options)

    def call(job: dict[str, Any]) -> Call[Any]:
        name = checks.name("a task's name", job.get("task"))
        if app.tasks and name not in app.tasks and not unchecked:
            name = _full_name(name, app)
        return app.call(name, job.get("arguments"), **_merge(flags, _read_options(job)))

    if file is None:
        one = call({"task": task, "arguments": jobfile.parse(arguments or "{}")})
        return run(app, _add_one(app, one, wait, as_json))
    try:
        with click.open_file(file, "rb") as stream:
            max_payload = state_of(app).producer.max_payload
            keys = () if task else ("task", *_READERS)
            entries = jobfile.JobFile(cast(io.BufferedReader, stream), max_payload, keys)
            calls = _check_all(entries, task, call)
    except OSError as error:
        raise ConfigurationError(f"cannot read {file}: {error.strerror}") from None
    return run(app, _add_all(app, calls, as_json))


def _read_options(given: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _READERS[name](name, value)
        for name, value in given.items()
        if name in _READERS and value is not None
    }


def _merge(flags: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    displaced = {name for names in _EXCLUSIVE if names & own.keys() for name in names}
    if "debounce" in displaced - own.keys():
        displaced.add("max_wait")
    merged = {name: value for name, value in flags.items() if name not in displaced} | own
    if "headers" in flags and isinstance(own.get("headers"), dict):
        merged["headers"] = flags["headers"] | own["headers"]
    return merged


def _full_name(name: str, app: App) -> str:
    matches = parsing.full_names(name, app.tasks)
    if len(matches) > 1:
        raise ConfigurationError(f"{name!r} may be {' or '.join(matches)}; give the whole name")
    if not matches:
        advice = parsing.suggest(name, app.tasks)
        raise ConfigurationError(f"the app has no task {name!r} (--unchecked allows that){advice}")
    return matches[0]


def _input_is_waiting() -> bool:
    with suppress(OSError, ValueError, AttributeError):  # closed, or Windows
        if not sys.stdin.isatty() and select.select([sys.stdin], [], [], 0)[0]:
            return bool(sys.stdin.buffer.peek(1))  # type: ignore[union-attr, attr-defined, unused-ignore]
    return False


def _check_all(
    entries: Iterable[jobfile.Entry], task: str | None, call: MakeCall
) -> list[Call[Any]]:
    calls: list[Call[Any]] = []
    bad_lines: list[int] = []
    problem = ""
    with prompts.progress("Checking") as show:
        try:
            for entry in entries:
                try:
                    value = jobfile.parse(entry.text)
                    calls.append(call({"task": task, "arguments": value} if task else _job(value)))
                    show(len(calls))
                except AsyncQueueError as error:
                    problem = problem or f"{entry.place}: {error}"
                    bad_lines.append(entry.line)
                if len(bad_lines) == _MOST_PROBLEMS:
                    break
        except InvalidArguments as error:
            problem = problem or str(error)
    if problem:
        raise InvalidArguments(f"nothing was enqueued; {problem}{_other_lines(bad_lines)}")
    return calls


def _other_lines(bad_lines: list[int]) -> str:
    others = [str(line) for line in dict.fromkeys(bad_lines)][1:]
    least = "at least " if len(bad_lines) == _MOST_PROBLEMS else ""
    listed = ", ".join(others[:5]) + (f" and {least}{len(others) - 5:,} more" if others[5:] else "")
    return f" (also bad: line{'s' if others[1:] else ''} {listed})" if others else ""


def _job(value: dict[str, Any]) -> dict[str, Any]:
    if "task" not in value:
        raise InvalidArguments(
            'it has no "task"; if lines are arguments, name the task before --file'
        )
    for key in value:
        if key not in _KEYS:
            raise InvalidArguments(f"unknown key {key!r}{parsing.suggest(key, _KEYS)}")
    return value


async def _add_one(app: App, call: Call[Any], wait: bool, as_json: bool) -> None:
    (job,) = await app.enqueue_many([call])
    note = f"Enqueued in {job.queue}."
    if not job.created:
        keyed = spec_of(call).options.key is not None
        note = (
            f"Joined the key's pending job in {job.queue}."
            if keyed
            else f"Already in {job.queue}; nothing added."
        )
    if wait:
        output.say(f"{note} Waiting for {job.id}.", err=True)
        # By queue and id the result stays JSON, whatever type the task returns.
        output.print_json(await app.queue(job.queue).job(job.id).result())
    elif as_json:
        output.print_json({"id": job.id, "queue": job.queue, "created": job.created})
    else:
        output.say(note, err=True)
        output.say(job.id)


async def _add_all(app: App, calls: list[Call[Any]], as_json: bool) -> None:
    sent = created = 0
    try:
        with prompts.progress("Enqueueing", len(calls)) as show:
            while batch := calls[sent : sent + BATCH]:
                created += sum(job.created for job in await app.enqueue_many(batch))
                sent += len(batch)
                show(sent)
    except (StoreError, asyncio.CancelledError) as error:
        raise click.ClickException(
            f"{str(error) or 'interrupted'}; the first {sent:,} of {len(calls):,} jobs were "
            f"enqueued, and up to {len(batch):,} more may have been"
        ) from None
    if as_json:
        output.print_json({"enqueued": created, "existing": sent - created})
    else:
        existing = f"; {sent - created:,} already existed" if sent > created else ""
        output.say(f"Enqueued {plural(created, 'job')}{existing}.")

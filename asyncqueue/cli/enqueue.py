"""The `enqueue` command."""

from __future__ import annotations

import asyncio
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from asyncqueue.api.app import App, state_of
from asyncqueue.api.call import Call, JobOptions
from asyncqueue.cli import jobfile, output, text
from asyncqueue.cli.options import json_option, open_app, run, store_options, suggest
from asyncqueue.errors import AsyncQueueError, ConfigurationError, InvalidArguments, StoreError
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values import checks

_OPTIONS = [name for name in JobOptions.__annotations__ if name != "tx"]
_KEYS = ["task", "arguments", *_OPTIONS]


@click.command()
@click.argument("task", required=False)
@click.argument("arguments", required=False)
@click.option("--file", "-f", metavar="PATH", help="Read JSON Lines; - is standard input.")
@click.option("--queue", "-q", metavar="NAME", help="By default the task's own, or `default`.")
@click.option("--id", metavar="ID", help="An id that the queue already has adds nothing.")
@click.option("--delay", type=float, metavar="SECONDS", help="Run after this long.")
@click.option("--at", metavar="TIME", help="Run at this time, such as 2030-01-31T09:00Z.")
@click.option("--priority", type=int, metavar="N", help="From -100 to 100; higher runs first.")
@click.option("--group", metavar="NAME", help="The group, for fairness and limits.")
@click.option("--timeout", type=float, metavar="SECONDS", help="The limit on each attempt.")
@click.option("--wait", is_flag=True, help="Wait for the job, and print its result as JSON.")
@click.option("--unchecked", is_flag=True, help="Allow a task that the app here doesn't have.")
@json_option
@store_options
def enqueue(
    task: str | None,
    arguments: str | None,
    file: str | None,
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

    A line of the last kind may also have id, queue, delay, at, priority, group and timeout.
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

    def call(job: dict[str, Any]) -> Call[Any]:
        name = checks.name("a task's name", job.get("task"))
        if app.tasks and name not in app.tasks and not unchecked:
            name = _full_name(name, app)
        own = {key: job[key] for key in _OPTIONS if job.get(key) is not None}
        timing = {"delay": None, "at": None} if "delay" in own or "at" in own else {}
        merged: Any = {**options, **timing, **own}
        merged["at"] = _moment(merged["at"])
        return app.call(name, job.get("arguments"), **merged)

    if file is None:
        one = call({"task": task, "arguments": jobfile.parse(arguments or "{}")})
        return run(app, _add_one(app, one, wait, as_json))
    return run(app, _add_all(app, _check_all(_read(file), task, call), as_json))


def _full_name(name: str, app: App) -> str:
    """`add` will do for `tasks.add`, if no other task ends that way."""
    matches = [each for each in app.tasks if each.endswith(f".{name}")]
    if len(matches) > 1:
        raise ConfigurationError(f"{name!r} may be {' or '.join(matches)}; give the whole name")
    if not matches:
        raise ConfigurationError(
            f"the app has no task {name!r} (--unchecked allows that){suggest(name, app.tasks)}"
        )
    return matches[0]


def _input_is_waiting() -> bool:
    with suppress(OSError, ValueError, AttributeError):  # closed, or Windows
        if not sys.stdin.isatty() and select.select([sys.stdin], [], [], 0)[0]:
            return bool(sys.stdin.buffer.peek(1))  # type: ignore[union-attr, attr-defined, unused-ignore]
    return False


def _read(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise ConfigurationError(f"cannot read {file}: {error.strerror}") from None


def _moment(value: object) -> datetime | None:
    if value is None:
        return None
    with suppress(ValueError, TypeError):
        moment = datetime.fromisoformat(str(value))
        if moment.tzinfo is not None:
            return moment
    raise ConfigurationError(
        "`at` must be an ISO time with a zone, such as 2030-01-31T09:00Z or "
        f"2030-01-31T09:00+01:00, got {checks.brief(value)}"
    )


def _progress() -> Progress:
    return Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=output.console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )


def _check_all(
    data: bytes, task: str | None, call: Callable[[dict[str, Any]], Call[Any]]
) -> list[Call[Any]]:
    calls, problems = [], []
    with _progress() as progress:
        for number, line in progress.track(list(jobfile.lines(data)), description="Checking"):
            try:
                value = jobfile.parse(line)
                calls.append(call({"task": task, "arguments": value} if task else _job(value)))
            except AsyncQueueError as error:
                problems.append((number, str(error)))
    if problems:
        (number, problem), others = problems[0], [str(number) for number, _ in problems[1:]]
        listed = ", ".join(others[:5]) + (f" and {len(others) - 5:,} more" if others[5:] else "")
        also = f" (also bad: line{'s' if others[1:] else ''} {listed})" if others else ""
        raise InvalidArguments(f"nothing was enqueued; line {number}: {problem}{also}")
    return calls


def _job(value: dict[str, Any]) -> dict[str, Any]:
    if "task" not in value:
        raise InvalidArguments(
            'it has no "task"; if lines are arguments, name the task before --file'
        )
    for key in value:
        if key not in _KEYS:
            raise InvalidArguments(f"unknown key {key!r}{suggest(key, _KEYS)}")
    return value


async def _add_one(app: App, call: Call[Any], wait: bool, as_json: bool) -> None:
    (job,) = await app.enqueue_many([call])
    note = f"Enqueued in {job.queue}." if job.created else f"Already in {job.queue}; nothing added."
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
        with _progress() as progress:
            bar = progress.add_task("Enqueueing", total=len(calls))
            while batch := calls[sent : sent + BATCH]:
                created += sum(job.created for job in await app.enqueue_many(batch))
                sent += len(batch)
                progress.update(bar, completed=sent)
    except (StoreError, asyncio.CancelledError) as error:
        raise click.ClickException(
            f"{str(error) or 'interrupted'}; the first {sent:,} of {len(calls):,} jobs were "
            f"enqueued, and up to {len(batch):,} more may have been"
        ) from None
    if as_json:
        output.print_json({"enqueued": created, "existing": sent - created})
    else:
        existing = f"; {sent - created:,} already existed" if sent > created else ""
        output.say(f"Enqueued {text.count(created, 'job')}{existing}.")

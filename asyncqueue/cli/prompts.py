"""Questions and progress bars. Both go to standard error, apart from a command's results."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from asyncqueue.cli import output, text

yes_option = click.option("--yes", "-y", is_flag=True, help="Don't ask first.")


def on_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm(question: str, refusal: str) -> None:
    """Ends the command with `refusal` unless the answer is yes."""
    # asyncio's own handler would only note a Ctrl-C, and leave the question waiting.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if click.confirm(text.line(question), err=True):
            return
    except click.Abort:
        click.echo(err=True)
    finally:
        signal.signal(signal.SIGINT, before)
    raise click.ClickException(f"{refusal}; answer y, or pass --yes")


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar, on a terminal only. Call what it yields with how many are done."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()]
    console = output.console(stderr=True)
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True) as bars:
        bar = bars.add_task(text.line(label), total=total)
        yield lambda done: bars.update(bar, completed=done)

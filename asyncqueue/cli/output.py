"""Tables and JSON. Every string passes through `cell`, so none is read as markup or an escape."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from asyncqueue.cli import text
from asyncqueue.operations import formats
from asyncqueue.values.model import JobInfo

STATE_STYLES = {"failed": "red", "active": "cyan", "running": "cyan", "completed": "green"}
LEVEL_STYLES = {"ok": "green", "warning": "yellow", "error": "red"}
_UNWRAPPED = 10_000
"""The width of output that goes to a file or a pipe, where a cut line would defeat grep."""


def console(*, stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNWRAPPED
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def cell(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(text.line(str(value)), style)


def number(value: float, style: str = "") -> Text:
    return cell(formats.number(value), style if value else "dim")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with > is that of a column of figures. Headings may be blank."""
    titles = [heading.lstrip(">") for heading in headings]
    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(titles))
    for heading, title in zip(headings, titles, strict=True):
        made.add_column(title, justify="left" if heading == title else "right", overflow="fold")
    for row in rows:
        made.add_row(*map(cell, row))
    return made


def show(*parts: RenderableType) -> None:
    """Print without the padding that rich leaves at the end of a table's lines."""
    out = console()
    with out.capture() as capture:
        for part in parts:
            out.print(part, soft_wrap=isinstance(part, Text))
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()), color=True)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], *, empty: str) -> None:
    show(table(headings, rows) if rows else cell(empty))


def say(message: str, *, err: bool = False) -> None:
    click.echo(text.line(message), err=err)


def relative(moment: datetime) -> str:
    return formats.relative(moment, datetime.now(UTC))


def timestamp(moment: datetime) -> str:
    return f"{formats.timestamp(moment)} ({relative(moment)})"


def print_json(value: object, *, one_line: bool = False) -> None:
    """ASCII only, so that no terminal finds an escape in it."""
    click.echo(json.dumps(value, default=_plain, indent=None if one_line else 2))


def fields(value: Any) -> dict[str, object]:
    """A dataclass's public fields."""
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if not name.startswith("_")}


def job_data(job: JobInfo, omit: Sequence[str] = ()) -> dict[str, object]:
    data = {**fields(job), "error": job.error}
    return {key: value for key, value in data.items() if key not in omit}


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    return value.total_seconds() if isinstance(value, timedelta) else fields(value)

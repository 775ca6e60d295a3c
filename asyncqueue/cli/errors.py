"""How a command ends on bad input: one line, and an exit code."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from asyncqueue.cli.text import line
from asyncqueue.errors import AsyncQueueError


@contextmanager
def reporting(code: int = 1) -> Iterator[None]:
    """Other errors keep their traceback: they come from the user's code, or are our bugs."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _say(error.format_message())
        sys.exit(error.exit_code)
    except AsyncQueueError as error:
        _say(str(error))
        sys.exit(code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)


def _say(message: str) -> None:
    click.echo(f"error: {line(message)}", err=True)

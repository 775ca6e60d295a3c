"""The command line. Each command's module is imported when it is asked for."""

from __future__ import annotations

import difflib
import io
import os
import sys
from importlib import import_module
from typing import NoReturn

import click

from asyncqueue.cli.errors import reporting

__all__ = ["main"]

_MODULES = {
    "worker": "worker",
    "status": "status",
    **dict.fromkeys(["workers", "schedules", "tasks", "groups"], "lists"),
    "enqueue": "enqueue",
    "jobs": "jobs",
    "show": "show",
    "stream": "stream",
    **dict.fromkeys(["retry", "cancel", "skip", "delete", "purge", "move"], "changes"),
    **dict.fromkeys(["signal", "children", "replay"], "workflows"),
    **dict.fromkeys(["pause", "resume", "limits", "remove"], "queues"),
    **dict.fromkeys(["migrate", "copy"], "store"),
    **dict.fromkeys(["health", "doctor", "dashboard"], "deployment"),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            close = difflib.get_close_matches(cmd_name, _MODULES, n=1)
            advice = f"did you mean {close[0]!r}?" if close else "see `asyncqueue --help`"
            raise click.UsageError(f"there is no command {cmd_name!r}; {advice}")
        module = import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="asyncqueue", message="asyncqueue %(version)s")
@click.option("--app", "-A", metavar="MODULE:APP", help="The app, for whichever command follows.")
def _commands(app: str | None) -> None:
    """Run workers, see what is stuck and why, and put it right."""
    if app:
        os.environ["ASYNCQUEUE_APP"] = app


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # job text may not fit its encoding
    with reporting():
        code = _commands.main(prog_name="asyncqueue", standalone_mode=False, max_content_width=100)
    sys.exit(code)

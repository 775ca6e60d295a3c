"""`manage.py asyncqueue ...`: the command line, on the project's app."""

from __future__ import annotations

import argparse
import os
import site
import sys
from contextlib import redirect_stdout
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from asyncqueue import cli


class Command(BaseCommand):
    help = "Run workers, see what is stuck and why, and put it right."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("words", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Django has acted on its own two options by now. The rest are not its to parse."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        _, words = parser.parse_known_args(argv[2:])
        if words[:1] == ["worker"]:
            try:
                self.check()
            except CommandError as error:
                sys.exit(str(error))
        _run(words)

    def handle(self, *args: str, words: list[str], **options: Any) -> None:
        """For `call_command("asyncqueue", "status", "--json")`."""
        try:
            with redirect_stdout(options.get("stdout") or sys.stdout):
                _run(words)
        except SystemExit as exit:
            if exit.code:
                code = exit.code if isinstance(exit.code, int) else 1
                raise CommandError(f"asyncqueue exited with {exit.code}", returncode=code) from None


def _run(words: list[str]) -> None:
    # In the environment, so that the processes that a worker starts find the project too.
    variables = {
        "ASYNCQUEUE_APP": "asyncqueue.django.entry:app",
        "PYTHONPATH": os.pathsep.join(_project_paths()),
    }
    argv, environment = sys.argv, dict(os.environ)
    sys.argv = [argv[0], *words]
    os.environ.update(variables)
    try:
        cli.main()
    finally:
        sys.argv = argv
        for name in (*variables, "ASYNCQUEUE_URL"):
            os.environ.pop(name, None)
        os.environ.update(environment)


def _project_paths() -> list[str]:
    """Without Python's own folders, which would break another Python that a handler runs."""
    pythons = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    folders = filter(os.path.isdir, map(os.path.abspath, sys.path))
    return [folder for folder in folders if not folder.startswith(pythons)]

"""`manage.py asyncqueue ...`: the command line, on the project's app."""

from __future__ import annotations

import argparse
import os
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
        try:
            if words[:1] == ["worker"]:
                self.check()
            _run(words)
        except CommandError as error:
            self.stderr.write(str(error), lambda text: text)
            sys.exit(error.returncode)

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
    os.environ["ASYNCQUEUE_APP"] = "asyncqueue.django.entry:app"
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    argv, sys.argv = sys.argv, [sys.argv[0], *words]
    try:
        cli.main()
    finally:
        sys.argv = argv

"""Installing a program from `programs`, for Celery or for asyncqueue."""

import re
import shutil
from pathlib import Path

from tests.support import Python

PROGRAMS = Path(__file__).with_name("programs")
SIDES = ("celery", "asyncqueue")


class Installed:
    """A copy of a program in a folder of its own. For asyncqueue, only its imports are changed."""

    def __init__(self, program, side, folder, **env):
        self.program, self.side, self.folder, self._env = program, side, folder, env
        shutil.copytree(PROGRAMS / program, folder / program)
        for path in folder.rglob("*.py") if side == "asyncqueue" else ():
            path.write_text(
                re.sub(r"(?m)^from celery\b", "from asyncqueue.celery", path.read_text())
            )

    def python(self, *words):
        return Python(*words, cwd=self.folder, env=self._env, fresh=True)

    def command(self, *words):
        words = "-m", self.side, "-A", self.program, *words
        return Python(*words, cwd=self.folder, env=self._env, fresh=self.side == "celery")

    def worker(self, *flags):
        extras = ["--without-mingle", "--without-gossip"] if self.side == "celery" else []
        return self.command("worker", "-l", "info", *extras, *flags)

import json
import multiprocessing
import os
import sys
import textwrap
from dataclasses import dataclass

import pytest

# Each command gets a real process, forked from one that has already paid for the imports.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pytest", "redis.asyncio", "asyncqueue.cli.status", "asyncqueue.cli.worker", __name__]
)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def logs(self):
        return [json.loads(line) for line in self.err.splitlines()]

    @property
    def error(self):
        """The one line that a refusal is."""
        assert self.code != 0
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        return self.err


def _main(words, folder, streams, env):
    from asyncqueue.cli import main

    os.chdir(folder)
    os.environ.update(env)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), number)
    sys.stdin = os.fdopen(0)
    sys.argv = ["asyncqueue", *words]
    main()


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    """Run a command in `tmp_path`. It must succeed unless `check` is false."""
    folder = tmp_path_factory.mktemp("streams")
    streams = [folder / name for name in ("in", "out", "err")]

    def run(*words, input=b"", env=None, check=True):
        for path, content in zip(streams, (input, b"", b""), strict=True):
            path.write_bytes(content)
        child = FORKS.Process(target=_main, args=([*map(str, words)], tmp_path, streams, env or {}))
        child.start()
        child.join(60)
        child.kill()
        outcome = Outcome(child.exitcode, streams[1].read_text(), streams[2].read_text())
        assert outcome.code is not None and not (check and outcome.code), outcome
        return outcome

    return run


@pytest.fixture
def refused(run):
    """Run a command that must fail with one line, and return the line."""
    return lambda *words, **options: run(*words, check=False, **options).error


@pytest.fixture
def cli(run, store_url, prefix):
    """`run`, given only this test's store."""
    # The usual few seconds of patience may not be enough on a loaded machine.
    store = ["--url", store_url, "--prefix", prefix, "--store-timeout", "30"]
    return lambda *words, **options: run(*words, *store, **options)


@pytest.fixture
def write(tmp_path):
    def write(name, source):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return write

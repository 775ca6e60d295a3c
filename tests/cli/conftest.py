import json
import os
import signal
import textwrap
from dataclasses import dataclass

import pytest

from tests.support.forks import Fork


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


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    """Run a command in `tmp_path`. It must succeed unless `check` is false."""
    folder = tmp_path_factory.mktemp("streams")
    streams = [folder / name for name in ("in", "out", "err")]

    def run(*words, input=b"", env=None, check=True):
        for path, content in zip(streams, (input, b"", b""), strict=True):
            path.write_bytes(content)
        env = {**os.environ, **(env or {})}
        child = Fork(["-m", "asyncqueue", *words], streams=streams, env=env, cwd=tmp_path)
        try:
            code = child.wait(60)
        finally:
            child.send_signal(signal.SIGKILL)
        outcome = Outcome(code, streams[1].read_text(), streams[2].read_text())
        assert not (check and code), outcome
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

"""Following a job's stream."""

import asyncio
import json

import pytest

from asyncqueue import Retry, Stream, Worker, current_job
from tests.support import eventually
from tests.support.processes import Python

pytestmark = pytest.mark.stores("sqlite")

tokens = Stream[str]("tokens")


async def test_a_stream_is_followed_until_its_job_ends(app, cli, store_url, prefix):
    go_on = asyncio.Event()

    @app.task(name="answer", retry=Retry(base=0))
    async def answer() -> None:
        if current_job().attempt == 1:
            await tokens.write("withdrawn")
            raise ConnectionError
        await tokens.write("Hel")
        await go_on.wait()
        await tokens.write("lo\x1b")

    async with Worker(app):
        job = await answer.options(id="q").enqueue()
        await eventually(lambda: tokens.latest(job), "Hel")
        words = ["stream", "q", "--url", store_url, "--prefix", prefix]
        with Python("-m", "asyncqueue", *words) as command:
            await eventually(lambda: command.output, "Hel\n")
            go_on.set()
            assert await command.wait(30) == 0
            assert command.output == "Hel\nlo\\x1b\n"

    assert cli("stream", "q", "tokens", "--text").out == "Hello\\x1b\n"
    *_, first, last = map(json.loads, cli("stream", "q", "--json").out.splitlines())
    assert (first["value"], last["value"]) == ("Hel", "lo\x1b")
    assert cli("stream", "q", "--after", first["cursor"]).out == "lo\\x1b\n"
    assert "did you mean 'tokens'?" in cli("stream", "q", "token", check=False).error
    assert "cursor" in cli("stream", "q", "--after", "nonsense", check=False).error
    assert cli("show", "q", "--json").json["streams"] == ["tokens"]

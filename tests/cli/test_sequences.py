"""Enqueueing into a sequence, finding what holds it up, and letting it go on."""

import pytest

from asyncqueue import Fail
from tests.support.jobs import drain

pytestmark = pytest.mark.stores("sqlite")


async def test_status_names_the_job_that_blocks_a_sequence_and_skip_lets_it_go_on(app, cli):
    ran = []

    @app.task(name="post")
    async def post(n: int) -> None:
        ran.append(n)
        if n == 0:
            raise Fail("no such account")

    cli("enqueue", "post", '{"n": 0}', "--id", "p0", "--sequence", "acct-7")
    lines = b'{"task": "post", "arguments": {"n": 1}, "sequence": "acct-7"}\n' * 2
    cli("enqueue", "--file", "-", input=lines)
    await app.enqueue("post", {"n": 9}, id="other", sequence="acct-8")
    await drain(app)

    status = cli("status").out
    assert "job p0 has failed (Fail: no such account), and holds up the sequence 'acct-7'" in status
    assert "with 2 jobs waiting" in status and "asyncqueue skip p0 -q default" in status
    assert cli("jobs", "--sequence", "acct-7", "--count").out == "3\n"
    assert "holds up no sequence" in cli("skip", "other", check=False).error
    assert cli("skip", "p0").out == "Skipped p0 in default.\n"
    await drain(app)
    assert ran == [0, 9, 1, 1]

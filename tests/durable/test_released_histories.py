import asyncio
import os
import sys
from collections import Counter

import pytest

from tests.durable import released_program
from tests.durable.helpers import working
from tests.durable.released_program import KINDS, go, other
from tests.support import releases
from tests.support.jobs import WAIT, reaches


@pytest.mark.slow
@pytest.mark.stores("redis", "sqlite")
async def test_what_format_2_left_half_done_finishes_and_repeats_no_step(
    store_url, prefix, tmp_path
):
    ledger = tmp_path / "effects"
    environment = {**os.environ, **releases.unpack("1900c18", tmp_path / "release")}
    arguments = [released_program.__file__, store_url, prefix, str(ledger)]
    old = await asyncio.create_subprocess_exec(sys.executable, *arguments, env=environment)
    assert await old.wait() == 0

    app, flow, _ = released_program.build(store_url, prefix, ledger, old=False)
    async with app:
        await app.migrate()
        jobs = {kind: flow.job(kind) for kind in KINDS}
        jobs["in flight"] = flow.options(queue="dying").job("in flight")
        for job in jobs.values():
            await job.replay()
        for kind in ("failed", "failed child", "cancelled"):
            assert await jobs[kind].retry()
        await other.send(jobs["timeout"], 0)
        await go.send(jobs["in flight"], 0)
        cancelled = jobs.pop("to cancel")
        assert await cancelled.cancel()
        async with working(app, queues=["default"]):
            await reaches(cancelled, "cancelled")
        async with working(app, queues=["default", "dying", "later"]):
            for kind, job in jobs.items():
                if kind != "signal":
                    assert await go.send(job, 7)
            assert [await job.result(WAIT) for job in jobs.values()] == [7] * len(jobs)

    effects = Counter(ledger.read_text().splitlines())
    [key] = [each for each in effects if each.startswith("key ")]
    assert {each for each, count in effects.items() if count > 1} == {key, "rewound forgotten"}
    assert {f"{kind} last" for kind in jobs} | {"to cancel clean-up"} <= effects.keys()
    children = {each.removeprefix("child ") for each in effects if each.startswith("child ")}
    assert children == {*"abcdefgh", "cancelled", "reopened"}

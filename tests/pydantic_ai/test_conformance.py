"""pydantic-ai's own suite for durable engines, under a harness, which skips retries' waits."""

import pytest
from pydantic_ai import UserError
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from asyncqueue import App
from asyncqueue.pydantic_ai import AsyncQueueDurability
from asyncqueue.testing import Harness
from tests.support.jobs import ONCE


class Engine:
    name = "asyncqueue"

    def __init__(self, app, harness):
        self.harness = harness

        @app.workflow(retry=ONCE)
        async def answer(prompt: str) -> str:
            try:
                return (await self.agent.run(prompt)).output
            except UserError as error:
                self.refusal = error
                raise

        self.answer = answer

    def durability(self):
        return AsyncQueueDurability()

    async def run(self, agent, prompt):
        self.agent = agent
        return await self._finish(await self.answer.enqueue(prompt))

    async def recover(self, run, *, after=None):
        """A retry from the entry after the last one kept replays all those before it."""
        job = self.answer.job(run.id)
        entries = await job.steps()
        steps = [each for each in entries if each.kind == "step"]
        first_lost = len(entries) + 1 if after is None else steps[after].number
        assert await job.retry(from_step=first_lost)
        return await self._finish(job)

    async def _finish(self, job):
        self.refusal = None
        await self.harness.drain()
        info = await job.info()
        names = {"completed": [], "failed": []}
        for each in await job.steps():
            if each.kind == "step":
                names[each.state].append(each.name.removeprefix(f"{self.agent.name}__"))
        failure = self.refusal or (info.error and RuntimeError(info.error.traceback))
        output = info.result if info.state == "completed" else failure
        return EngineRun(job.id, output, names["completed"], failed=names["failed"])


class TestAsyncQueue(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self):
        with Harness(app := App("memory://")) as harness:
            yield Engine(app, harness)

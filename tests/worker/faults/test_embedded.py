"""A worker inside a web server's event loop."""

import asyncio
import signal

import uvicorn
from fastapi import FastAPI
from fastapi.testclient import TestClient

from asyncqueue import Worker
from tests.support import eventually
from tests.support.faults import echo, local_stores
from tests.support.jobs import WAIT
from tests.support.servers import HOST

pytestmark = local_stores


def signal_handlers():
    return {number: signal.getsignal(number) for number in signal.valid_signals()}


async def test_under_uvicorn_a_worker_leaves_signals_alone_stops_and_starts_again(app):
    task, _ = echo(app)
    worker = Worker(app)
    config = uvicorn.Config(FastAPI(lifespan=worker.lifespan), HOST, 0, log_config=None)

    for value in range(2):
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve())
        await eventually(lambda: worker.healthy)
        assert await (await task.enqueue(value)).result(WAIT) == value
        handlers = signal_handlers()
        assert handlers[signal.SIGINT] == handlers[signal.SIGTERM] == server.handle_exit

        server.should_exit = True
        await serving
        assert not worker.healthy
        assert await app.workers() == []


def test_under_a_threaded_test_client_a_worker_stops_and_starts_again(app):
    task, _ = echo(app)
    worker = Worker(app)
    api = FastAPI(lifespan=worker.lifespan)

    @api.get("/{value}")
    async def round_trip(value: int) -> int | str:
        return await (await task.enqueue(value)).result(WAIT)

    for value in range(2):
        with TestClient(api) as client:
            assert client.get(f"/{value}").json() == value
        assert not worker.healthy

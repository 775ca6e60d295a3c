"""The examples, and the ways of running a worker inside FastAPI."""

import asyncio
import json
import signal
import sys
import threading
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from asyncqueue import App, Worker
from tests.support import Port, Process, Python, eventually

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


@pytest.mark.slow
async def test_the_quickstart_needs_no_server(tmp_path):
    with Python(EXAMPLES / "quickstart.py", cwd=tmp_path, fresh=True) as script:
        assert await script.wait(60) == 0, script.output
    assert "'apple': 4975" in script.output
    assert "published 3 numbers on attempt 3" in script.output
    assert (tmp_path / "asyncqueue.db").exists()


@pytest.fixture
def receiver():
    """Answers each path's first request with the status that the path names, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            first = all(path != self.path for path, _, _ in server.heard)
            server.heard.append((self.path, self.headers["idempotency-key"], body))
            server.open.wait(60)
            self.send_response(int(self.path[1:]) if first else 200)
            self.send_header("Retry-After", "1")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.open = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.open.set()
        server.shutdown()


@asynccontextmanager
async def webhook_service(url):
    with Port() as port:
        command = [sys.executable, "-m", "uvicorn", "examples.webhooks:api", "--port", port.number]
        with Process(command, cwd=ROOT, env={"ASYNCQUEUE_URL": url, "no_proxy": "*"}) as server:
            base = f"http://127.0.0.1:{port.number}"
            async with httpx.AsyncClient(base_url=base, timeout=30, trust_env=False) as client:

                async def healthy():
                    return (await client.get("/health")).is_success

                await eventually(healthy, ignore=[httpx.ConnectError], interval=0.1, timeout=60)
                yield server, client


@pytest.mark.slow
@pytest.mark.stores("redis")
async def test_the_webhook_service_delivers_retries_and_reports(store_url, receiver):
    receiver.open.set()
    async with webhook_service(store_url) as (_, client):

        async def send(status):
            hook = {"id": f"h{status}", "url": f"{receiver.url}/{status}", "body": {"paid": True}}
            return (await client.post("/hooks", json=hook)).json()["created"]

        async def outcome(status):
            info = (await client.get(f"/hooks/h{status}")).json()
            return info["state"], info["attempts"], info["receipt"]

        assert [await send(status) for status in (204, 204, 503, 429, 410)] == [
            True,
            False,
            True,
            True,
            True,
        ]
        await eventually(lambda: outcome(204), ("completed", 1, {"status": 204}))
        await eventually(lambda: outcome(503), ("completed", 2, {"status": 200}))
        await eventually(lambda: outcome(429), ("completed", 1, {"status": 200}))
        await eventually(lambda: outcome(410), ("failed", 1, None))
        assert (await client.get("/hooks/unknown")).status_code == 404
    assert receiver.heard.count(("/204", "h204", {"paid": True})) == 1


@pytest.mark.slow
@pytest.mark.stores("sqlite")
async def test_under_uvicorn_the_worker_drains_and_stops_with_the_server(store_url, receiver):
    async with webhook_service(store_url) as (server, client):
        await client.post("/hooks", json={"id": "slow", "url": f"{receiver.url}/200", "body": {}})
        await eventually(lambda: receiver.heard)
        server.terminate()
        await eventually(lambda: "worker stopping" in server.output)
        receiver.open.set()
        await server.wait()
        assert "Application shutdown complete" in server.output
    async with App(store_url, prefix="webhooks") as app:
        assert await app.queue("hooks").job("slow").result(0) == {"status": 200}
        assert await app.workers() == []


def as_the_lifespan(worker):
    return FastAPI(lifespan=worker.lifespan)


def inside_another_lifespan(worker):
    @asynccontextmanager
    async def lifespan(api):
        async with worker:
            yield {"database": object()}

    return FastAPI(lifespan=lifespan)


def in_startup_hooks(worker):
    return FastAPI(on_startup=[worker.start], on_shutdown=[worker.stop])


def signal_handlers():
    return {number: signal.getsignal(number) for number in signal.valid_signals()}


@pytest.mark.stores("memory", "sqlite", "redis")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("embed", [as_the_lifespan, inside_another_lifespan, in_startup_hooks])
def test_an_embedded_worker_stops_with_its_server_and_starts_again(store_url, prefix, embed):
    app = App(store_url, prefix=prefix)

    @app.task
    async def double(n: int) -> int:
        return 2 * n

    worker = Worker(app)
    api = embed(worker)

    @api.get("/async/{n}")
    async def from_the_loop(n: int) -> int:
        return await (await double.enqueue(n)).result(30)

    @api.get("/sync/{n}")
    def from_a_thread(n: int) -> int:
        return double.enqueue_sync(n).result_sync(30)

    for n in range(2):
        with TestClient(api) as client:
            assert worker.healthy
            assert client.get(f"/async/{n}").json() == client.get(f"/sync/{n}").json() == 2 * n
        assert not worker.healthy
        assert asyncio.run(app.workers()) == []


async def test_a_worker_on_the_main_thread_leaves_signals_to_its_host():
    before = signal_handlers()
    async with Worker(App("memory://"), queues=["default"]).lifespan(FastAPI()):
        assert signal_handlers() == before


@pytest.mark.slow
async def test_a_suite_is_spread_over_workers_and_its_flaky_file_is_told_apart(tmp_path):
    suite = tmp_path / "suite"
    suite.mkdir()
    (suite / "test_flaky.py").write_text(
        "import os\ndef test():\n    assert os.path.exists('ran') or os.mkdir('ran')"
    )
    (suite / "test_good.py").write_text("def test(): assert True")
    (suite / "test_bad.py").write_text("def test(): assert 1 == 2")
    command = [sys.executable, EXAMPLES / "spread_tests.py", "suite", "--workers", "2"]
    plain_pytest = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    with Process(command, cwd=tmp_path, env=plain_pytest) as script:
        assert await script.wait(100) == 1, script.output
    assert "passed suite/test_good.py: 1 passed" in script.output
    assert "flaky  suite/test_flaky.py: attempt 2" in script.output
    assert "FAILED suite/test_bad.py" in script.output and "assert 1 == 2" in script.output

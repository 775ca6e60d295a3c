"""The blocking calls under real WSGI servers, and under gevent."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncqueue import Worker
from tests.support.processes import PREFIX_VARIABLE

pytestmark = pytest.mark.slow


def test_under_gevent_a_blocking_call_blocks_only_its_greenlet(run, store_url, prefix):
    assert "Traceback" not in run("-m", "tests.client.greenlets", store_url, prefix)


@pytest.mark.stores("sqlite", "redis")
@pytest.mark.parametrize(
    "flags", ["-k sync --preload", "-k gthread --threads 4", "-k gevent --preload"]
)
async def test_flask_enqueues_and_waits_under_gunicorn(serve, app, store_url, prefix, flags):
    @app.task(name="double")
    async def double(n: int) -> int:
        return 2 * n

    def visit():
        env = {"ASYNCQUEUE_URL": store_url, PREFIX_VARIABLE: prefix}
        with serve("gunicorn", "tests.client.flask_site:site", *flags.split(), **env) as client:
            with ThreadPoolExecutor(8) as pool:
                answers = [*pool.map(lambda n: client.get(f"/double/{n}").json(), range(16))]
            client.close()  # or the server would wait for its idle connections
            client.server.terminate()
            assert client.server.wait_sync() == 0
            assert "Traceback" not in client.server.output
        return [answer["result"] for answer in answers]

    async with Worker(app):
        assert await asyncio.to_thread(visit) == [2 * n for n in range(16)]

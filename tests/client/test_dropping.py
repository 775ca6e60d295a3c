"""An app that is dropped without being closed."""

import gc

import pytest

from asyncqueue import App
from tests.support import RedisServer, eventually


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
async def test_a_dropped_app_closes_its_connections_quietly():
    with RedisServer() as server:
        client = server.client()

        def connections():
            gc.collect()
            return client.info("clients")["connected_clients"]

        alone = connections()
        await App(server.url).enqueue("from a coroutine")
        App(server.url).enqueue_sync("from a thread")
        await eventually(connections, alone)

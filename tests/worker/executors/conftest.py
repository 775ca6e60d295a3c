import pytest

from asyncqueue.api.app import state_of
from tests.support.ledger import VARIABLE
from tests.worker.executors import tasks


@pytest.fixture
async def app(store_url, prefix, ledger, monkeypatch):
    """The app of `tasks`, on this test's store."""
    monkeypatch.setenv(VARIABLE, str(ledger.path))
    restore = state_of(tasks.app).client.retarget(store_url, prefix=prefix)
    async with tasks.app:
        yield tasks.app
    restore()

import pytest

from asyncqueue.stores.sql.engines.connection import ServerConnection
from tests.stores.sql.helpers import opened, with_procedures


@pytest.fixture
async def store(store_url, prefix):
    async with opened(with_procedures(store_url, "on"), prefix=prefix) as store:
        yield store


@pytest.fixture
def trips(monkeypatch):
    """Gains an item for each round trip."""
    made, in_time = [], ServerConnection.in_time
    monkeypatch.setattr(ServerConnection, "in_time", lambda *args: made.append(1) or in_time(*args))
    return made
